"""States saved by released versions must always load, and train on.

Never change a folder in `saved/`. For a new layout, add an entry to `WRAPPERS`, and save it with
`python -m tests.checkpoints.test_released`.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import ampgrad
from tests.support import AXIS, INF, assert_close, assert_same_bits, at, run_replicas, stacked

FOLDER = Path(__file__).parent / "saved"
INNER = optax.sgd(0.25, momentum=0.5)
WRAPPERS = {
    "accumulate": ampgrad.accumulate(INNER, 2),
    "master_weights": ampgrad.master_weights(INNER),
    "remainder": ampgrad.master_weights(INNER, storage="remainder"),
    "kahan": ampgrad.master_weights(INNER, storage="kahan"),
    "stochastic": ampgrad.master_weights(INNER, storage="stochastic"),
    "tracking_loss_scale": ampgrad.static_loss_scale(INNER, 8, track_overflows=True),
    "dynamic_loss_scale": ampgrad.dynamic_loss_scale(INNER, growth_interval=2),
    "static_loss_scale": ampgrad.static_loss_scale(INNER, 8),
    "mixed_precision": ampgrad.mixed_precision(INNER, every=2, axis_name=AXIS),
    "checked_result": ampgrad.mixed_precision(
        optax.chain(ampgrad.clip_by_global_norm(1.0), INNER), every=2, average=False, check="result"
    ),
    "local_sgd": ampgrad.local_sgd(INNER, AXIS, 2),
    "adaptive_local_sgd": ampgrad.adaptive_local_sgd(INNER, AXIS, 2, rule="adacomm"),
    "streaming_diloco": ampgrad.diloco(
        INNER, AXIS, 2, fragments=2, delay=1, mix=0.5, codec=ampgrad.quantize(4)
    ),
    "slowmo": ampgrad.slowmo(INNER, AXIS, 2, sync_state={"trace": 2}),
    "compressed_accumulate": ampgrad.accumulate(
        INNER, 2, axis_name=AXIS, codec=ampgrad.quantize(4)
    ),
    "tracked": ampgrad.accumulate(
        INNER, 2, track=["value", "weight", "grad_norm", "update_norm", "noise_scale"]
    ),
    "trainable": ampgrad.mixed_precision(INNER, every=2, trainable={"w": True, "b": False}),
    "hysteresis_scale": ampgrad.dynamic_loss_scale(INNER, hysteresis=2),
    "skip_spikes": ampgrad.skip_spikes(INNER, sigmas=1.0, window=4),
    "average_params": ampgrad.average_params(ampgrad.master_weights(INNER), 0.5),
    "settled_average": ampgrad.average_params(ampgrad.master_weights(INNER), 0.75),
    "remainder8": ampgrad.master_weights(INNER, storage="remainder8"),
    **{f"compact_{bits}": ampgrad.compact_state(INNER, bits, min_size=0) for bits in (16, 8, 4)},
    "bf16_sums": ampgrad.accumulate(INNER, 2, accumulator_dtype=jnp.bfloat16),
    "shard_state": ampgrad.mixed_precision(INNER, every=2, axis_name=AXIS, shard_state=True),
    "lean_diloco": ampgrad.diloco(
        INNER, AXIS, 2, codec=ampgrad.quantize(4), state_bits=8, anchor_dtype=jnp.bfloat16
    ),
    "weighted": ampgrad.local_sgd(INNER, AXIS, 2, weighted=True),
    "masked": ampgrad.local_sgd(INNER, AXIS, 2, mask={"w": True, "b": False}),
    "masked_without_record": ampgrad.local_sgd(INNER, AXIS, 2, mask={"w": True, "b": False}),
    "masked_diloco": ampgrad.diloco(INNER, AXIS, 2, mask={"w": True, "b": False}),
    "guarded": ampgrad.diloco(INNER, AXIS, 2, reject_outliers=3, heal=True),
    "eager": ampgrad.diloco(INNER, AXIS, 2, eager=True),
    "strided": ampgrad.diloco(INNER, AXIS, 2, fragments=2, fragment_pattern="strided"),
    "sparse_loco": ampgrad.sparse_loco(INNER, AXIS, 2, density=1 / 4096),
    "measured": ampgrad.adaptive_local_sgd(INNER, AXIS, 2, rule="measured", sync_cost=0.25),
}
# These lack the masters' count of steps, which starts at 0 as they open.
UNCOUNTED = "kahan", "remainder8"
WRAPPERS |= {f"counted_{name}": WRAPPERS[name] for name in UNCOUNTED}
# Three values are too few to split in two, or for the codes of these.
WIDTHS = {"compact_4": 32, "shard_state": 4, "lean_diloco": 4096}
REPLICAS = {"guarded": 3}
SAVED_AFTER = 3


def start(name):
    params = {"w": jnp.ones(WIDTHS.get(name, 3), jnp.bfloat16), "b": jnp.ones(())}
    params = stacked(params, REPLICAS.get(name, 2))
    return params, jax.vmap(WRAPPERS[name].init, axis_name=AXIS)(params)


def trained(name, calls, restored=None):
    params, state = restored or start(name)
    ramp = np.arange(6 * len(params["b"]), dtype=np.float32).reshape(-1, 6)
    grads = {"w": (ramp[..., None] - np.arange(WIDTHS.get(name, 3)) % 5) / 64, "b": ramp / 8}
    if "scale" in name:
        grads["b"][1, 1] = INF
    grads, value = at((grads, 16 - ramp), slice(None), calls)
    result = run_replicas(
        WRAPPERS[name], params, grads, state, "vmap", name == "guarded", value=value
    )
    return at(result.params, slice(None), -1), result.state


@pytest.mark.parametrize("name", sorted({*WRAPPERS, *(path.name for path in FOLDER.glob("*"))}))
def test_a_released_state_loads_and_trains_on(name):
    restored = ampgrad.restore(FOLDER / name, start(name))
    # All three runs take equally many calls from arrays on the host, so they share one program.
    fresh = trained(name, slice(SAVED_AFTER), jax.device_get(start(name)))
    if name in UNCOUNTED:
        fresh = fresh[0], fresh[1]._replace(options=start(name)[1].options)
    rest = slice(SAVED_AFTER, 2 * SAVED_AFTER)
    assert_close(trained(name, rest, jax.device_get(restored)), trained(name, rest, fresh))


@pytest.mark.parametrize("name", ["masked_diloco", "masked_without_record"])
def test_a_released_masked_state_opens_from_flax_and_keeps_its_local_params(name):
    target, data = start(name), (FOLDER / name / "flax.msgpack").read_bytes()
    restored = ampgrad.restore(FOLDER / name, target)
    assert_same_bits(
        ampgrad.adopt(target[1], serialization.msgpack_restore(data)["1"]), restored[1]
    )
    with pytest.raises(ValueError, match="0/b is kept local"):
        ampgrad.restore(FOLDER / name, at(target, slice(1)), resize=True)


def test_a_masked_state_with_an_anchor_has_the_released_format():
    target, folder = start("masked_diloco"), FOLDER.resolve() / "masked_diloco"
    data = (folder / "flax.msgpack").read_bytes()
    with ocp.StandardCheckpointer() as checkpointer:
        restored = jax.device_get(checkpointer.restore(folder, target))
    assert_same_bits(serialization.from_bytes(target, data), restored)
    assert_same_bits(*map(serialization.msgpack_restore, (serialization.to_bytes(restored), data)))
    with pytest.raises(ValueError, match="0/b is kept local"):
        ampgrad.restore(folder, at(target[:1], 0), resize=True, only="params")


if __name__ == "__main__":
    with ocp.StandardCheckpointer() as checkpointer:
        for name in WRAPPERS:
            if not (FOLDER / name).exists():
                checkpointer.save(FOLDER.resolve() / name, trained(name, slice(SAVED_AFTER)))
    for marker in FOLDER.glob("*/commit_success.txt"):
        marker.write_text("")  # It holds the folder's absolute path.
