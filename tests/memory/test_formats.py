"""Lean state of each format opens in every way, and trains on.

Each folder in `saved/` holds a run, and its moments and masters as the version that saved it read
them. Never change one. Save a new format with `python -m tests.memory.test_formats NAME`.
"""

import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import ampgrad
from tests.support import assert_same_bits, normal

FOLDER = Path(__file__).parent / "saved"
# Format 2 has other blocks for all but the first.
SHAPES = {"wide": (2, 512), "table": (128, 16), "odd": (3, 131)}
PARAMS = {name: jnp.asarray(normal(0, *shape), jnp.bfloat16) for name, shape in SHAPES.items()}
ADAM = optax.adam(1e-3)
OPTIMIZERS = {
    str(bits): ampgrad.mixed_precision(
        ampgrad.compact_state(ADAM, bits, min_size=0), storage=storage
    )
    for bits, storage in {8: "remainder8", 4: "kahan"}.items()
}
FORMATS = pytest.mark.parametrize(
    "name", ["format_1", pytest.param("format_2", marks=pytest.mark.exhaustive)]
)


def fresh():
    return {bits: (PARAMS, tx.init(PARAMS)) for bits, tx in OPTIMIZERS.items()}


@jax.jit
def stepped(runs):
    grads = jax.tree.map(lambda x: x.at[..., 0].multiply(30), PARAMS)
    grads["wide"] = jnp.abs(grads["wide"]).at[0, 1].set(1e6)
    return {
        bits: ampgrad.apply_gradients(OPTIMIZERS[bits], grads, state, params)
        for bits, (params, state) in runs.items()
    }


@jax.jit
def values(runs):
    def of(params, state):
        adam = ampgrad.inner_state(state)[0]
        return {"mu": adam.mu, "nu": adam.nu, "masters": ampgrad.master_params(state, params)}

    return {bits: of(*run) for bits, run in runs.items()}


def recorded(name):
    return flax.serialization.msgpack_restore((FOLDER / name / "values.msgpack").read_bytes())


def assert_migrated(name, runs):
    """A leaf in new blocks is rounded once, to 3 mantissa bits or to its row's lowest level."""
    assert jax.tree.map(jnp.shape, runs) == jax.tree.map(jnp.shape, jax.eval_shape(fresh))
    found, expected = values(runs), recorded(name)
    for bits, level in ("8", 2**-7), ("4", 2**-3):
        assert_same_bits(found[bits]["masters"], expected[bits]["masters"])
        for field in "mu", "nu":
            for leaf, x in expected[bits][field].items():
                is_exact = leaf == "wide" or name != "format_1"
                limit = 0 if is_exact else level * np.abs(x).max(1, keepdims=True) + abs(x) / 16
                assert (np.abs(found[bits][field][leaf] - x) <= limit).all(), (bits, field, leaf)


@pytest.mark.slow
@FORMATS
def test_restore_migrates(name):
    assert_migrated(name, ampgrad.restore(FOLDER / name / "orbax", jax.eval_shape(fresh)))


@pytest.mark.exhaustive
@FORMATS
def test_flax_keeps_the_saved_blocks_until_adopt(name):
    runs = flax.serialization.from_bytes(fresh(), (FOLDER / name / "run.msgpack").read_bytes())
    assert_same_bits(values(runs), recorded(name))
    adopted = {b: (runs[b][0], ampgrad.adopt(run[1], runs[b][1])) for b, run in fresh().items()}
    assert_migrated(name, adopted)
    later = stepped(runs)
    assert jax.tree.map(jnp.shape, later) == jax.tree.map(jnp.shape, runs)
    # The gradients repeat, so Adam takes a step of its rate.
    step = values(later)["8"]["masters"]["table"] - recorded(name)["8"]["masters"]["table"]
    assert np.median(np.abs(step)) == pytest.approx(1e-3, rel=0.1)


if __name__ == "__main__":
    (folder := FOLDER.resolve() / sys.argv[1]).mkdir(parents=True)
    runs = jax.device_get(stepped(stepped(fresh())))
    (folder / "run.msgpack").write_bytes(flax.serialization.to_bytes(runs))
    (folder / "values.msgpack").write_bytes(flax.serialization.to_bytes(values(runs)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", jax.tree.map(jnp.asarray, runs))
    (folder / "orbax" / "commit_success.txt").write_text("")  # It holds the absolute path.
