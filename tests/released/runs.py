"""Runs whose results are pinned to those of the released commit.

The data files beside this one were written by `python -m tests.released.runs`, with the package of
commit 2ed7da074905f8108bff7359e2a2c7ca661d6a62. Never record them from a later one.
"""

import inspect
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ampgrad
from tests.support import AXIS, INF, NAN, launch, stacked

FOLDER = Path(__file__).parent
REPLICAS, CALLS = 2, 13  # The runs end in mid-window, where the sums are not stale.
# Its arithmetic is exact on these gradients, so no rounding depends on the compiler.
MOMENTUM = optax.sgd(0.25, momentum=0.5)
ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
STREAMING = {"fragments": 3, "delay": 1, "mix": 0.5}


def amp(inner=MOMENTUM, **settings):
    return ampgrad.mixed_precision(inner, growth_interval=2, **settings)


def diloco(inner, period, **settings):
    return ampgrad.diloco(
        inner, AXIS, period, outer_learning_rate=0.5, outer_momentum=0.5, **settings
    )


OPTIMIZERS = {
    "single_step": amp(track_overflows=True),
    "window": amp(every=3),
    "adamw": amp(ADAMW, every=2, axis_name=AXIS),
    "sum": ampgrad.accumulate(MOMENTUM, 2, average=False),
    "compressed_window": amp(every=2, axis_name=AXIS, codec=ampgrad.quantize(4, block_size=8)),
    "remainder": ampgrad.local_sgd(amp(storage="remainder"), AXIS, 2),
    "kahan": ampgrad.local_sgd(amp(storage="kahan", every=2), AXIS, 2),
    "stochastic": ampgrad.local_sgd(amp(storage="stochastic"), AXIS, 3),
    "no_masters": ampgrad.local_sgd(ampgrad.static_loss_scale(MOMENTUM, 4), AXIS, 2, mix=0.5),
    "adaptive": ampgrad.adaptive_local_sgd(
        amp(), AXIS, 4, warmup_steps=1, sync_state={"trace": 2}, rule="adacomm"
    ),
    "streaming": diloco(amp(), 4, codec=ampgrad.quantize(4, block_size=8), **STREAMING),
    "bf16_codec": diloco(amp(every=2), 2, codec="bf16"),
    "nested": diloco(ampgrad.local_sgd(amp(), AXIS, 2, mask=lambda p: masked(p, "single")), 3),
    "hidden": ampgrad.accumulate(optax.chain(optax.scale(2), amp()), 2),
}


def masked(params, local):
    return {name: name != local for name in params}


def inputs(name):
    rng = np.random.default_rng(0)

    def dyadic(*shape):
        return rng.integers(-512, 512, shape).astype(np.float32) / 1024

    shapes = {"half": (5, 7), "single": (9,), "scalar": (), "frozen": (2,)}
    params = {key: dyadic(*shape) for key, shape in shapes.items()} | {"index": np.int32(3)}
    params["half"] = params["half"].astype(jnp.bfloat16)
    grads = {key: dyadic(REPLICAS, CALLS, *shape) for key, shape in shapes.items()}
    grads |= {"frozen": None, "index": np.zeros((REPLICAS, CALLS), np.float32)}
    if name != "hidden":
        params["input_amax_history"] = np.ones(2, np.float32)
        grads["input_amax_history"] = 1 + dyadic(REPLICAS, CALLS, 2)
    weight = np.full((REPLICAS, CALLS), 2, np.float32)
    if name != "no_masters":  # With no window, the released commit stepped on a weight of 0.
        weight[1, 6:9] = 0
        grads["half"][1, 7] = NAN
    if name != "sum":
        grads["single"][0, 3, 1] = INF
    value = np.float32([16 / (1 + np.arange(CALLS))] * REPLICAS)
    return stacked(params, REPLICAS), grads, {"weight": weight, "value": value}


def by_update(tx, grads, state, params, **extra_args):
    updates, state = tx.update(grads, state, params, **extra_args)
    return optax.apply_updates(params, updates), state


def results(name, apply=by_update, launcher="per_replica"):
    """The params and metrics after every call, and the last state, by the paths of their leaves."""
    tx, (params, grads, extra_args) = OPTIMIZERS[name], inputs(name)

    def train(params, grads, extra_args):
        def call(carry, inputs):
            params, state = apply(tx, inputs[0], carry[1], carry[0], **inputs[1])
            return (params, state), {"params": params, "metrics": ampgrad.metrics(state)}

        (_, state), history = jax.lax.scan(call, (params, tx.init(params)), (grads, extra_args))
        return history | {"state": state}

    found = jax.tree.leaves_with_path(launch(train, REPLICAS, launcher)(params, grads, extra_args))
    return {
        f"{name}{jax.tree_util.keystr(path)} {leaf.dtype}": np.asarray(leaf).astype(np.float64)
        for path, leaf in found
    }


def assert_as_released(name, actual):
    with np.load(FOLDER / "results.npz") as saved:
        expected = {key: saved[key] for key in saved if key.startswith(f"{name}[")}
    assert actual.keys() == expected.keys()
    for key, leaf in actual.items():
        np.testing.assert_allclose(leaf, expected[key], 2e-6, 2e-7, err_msg=key, strict=True)


def every_kind_of_state():
    stateless = optax.GradientTransformation(lambda _: (), optax.identity().update)
    tx = ampgrad.adaptive_local_sgd(amp(stateless, every=2), AXIS, 2)
    return jax.tree.map(lambda x: x.item(), tx.init(jnp.bfloat16(1)))


def signatures():
    """The name, kind and default of every public argument."""

    def shown(default):
        return getattr(default, "__name__", repr(default))

    def described(function):
        return [
            [p.name, p.kind.name, None if p.default is p.empty else shown(p.default)]
            for p in inspect.signature(function).parameters.values()
        ]

    public = {name: getattr(ampgrad, name) for name in ampgrad.__all__}
    return {name: described(x) for name, x in public.items() if callable(x)}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", REPLICAS)
    everything = {key: x for name in OPTIMIZERS for key, x in results(name).items()}
    np.savez_compressed(FOLDER / "results.npz", **everything)
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in signatures().items())
    (FOLDER / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (FOLDER / "state.pickle").write_bytes(pickle.dumps(every_kind_of_state()))
