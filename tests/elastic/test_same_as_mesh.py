"""With everyone present, the two halves give the numbers of the sync inside a step."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from ampgrad import quantize
from tests.elastic.support import INNER, PARAMS, batches, on_mesh, through_halves
from tests.support import AXIS, INF, NAN, assert_close, assert_same_bits, at

SIGNS = ampgrad.Codec(
    encode=lambda x: (x > 0, jnp.abs(x).mean(1, keepdims=True)),
    decode=lambda codes: (2.0 * codes[0] - 1) * codes[1],
    block_size=8,
    error_feedback=0.5,
)
RATE = optax.linear_schedule(0.25, 0.1, 12)
CASES = {
    "plain": ampgrad.local_sgd(INNER, AXIS, 3),
    "streaming": ampgrad.diloco(INNER, AXIS, 4, fragments=2, delay=3, mix=0.5, codec=quantize(4)),
    "strided": ampgrad.diloco(
        INNER, AXIS, 3, fragments=3, fragment_pattern="strided", codec="bf16", warmup_steps=2
    ),
    "sparse": ampgrad.sparse_loco(INNER, AXIS, 2, density=1 / 128, mask={"b": False, "w": True}),
    "own codec": ampgrad.local_sgd(INNER, AXIS, 2, codec=SIGNS, mix=0.25),
    "schedules": ampgrad.slowmo(
        optax.sgd(RATE), AXIS, lambda step: jnp.where(step < 6, 4, 2), learning_rate=RATE, delay=1
    ),
    "weighted": ampgrad.diloco(INNER, AXIS, 4, weighted=True, fragments=2),
    "window": ampgrad.diloco(ampgrad.mixed_precision(INNER, every=2), AXIS, 2, weighted=True),
}


def assert_same_as_mesh(tx, params=PARAMS, data=None, tolerance=2e-5, **settings):
    """With three replicas, the last bit of a third could tip a code."""
    data = batches(4, 12, params) if data is None else data
    (history, state), (expected, on_a_mesh) = (
        through_halves(tx, params, data, **settings),
        on_mesh(tx, params, data),
    )
    for name, leaf in history.items():
        np.testing.assert_allclose(
            np.asarray(leaf, np.complex64), np.asarray(expected[name], np.complex64), 0, tolerance
        )
    for key in "syncs", "period", "live_replicas":
        assert_same_bits(ampgrad.metrics(state)[key], ampgrad.metrics(on_a_mesh)[key])
    anchors = ampgrad.anchor_params(state, at(history, slice(None), -1))
    assert_same_bits(anchors["w"][0], anchors["w"][2])
    return history, state


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_cases("schedules", "weighted")
def test_each_option(name):
    assert_same_as_mesh(CASES[name])


@pytest.mark.exhaustive
def test_weights_before_the_codec():
    tx = ampgrad.diloco(INNER, AXIS, 3, weighted=True, codec=quantize(4))
    data = batches(4, 12)
    data["weight"] = data["weight"].round()  # So that no last bit of their mean tips a code.
    history, _ = assert_same_as_mesh(tx, data=data, knows_weights=True)
    # Weighing afterwards codes other values, and comes as close to the sync without a codec.
    after, _ = through_halves(tx, PARAMS, data)
    exact, _ = on_mesh(ampgrad.diloco(INNER, AXIS, 3, weighted=True), PARAMS, data)
    before, after = (np.abs(x["w"] - exact["w"]).mean() for x in (history, after))
    assert after != before
    assert after < 1.2 * before


@pytest.mark.exhaustive
def test_lean_state_rounds_as_on_a_mesh():
    tx = ampgrad.diloco(INNER, AXIS, 2, state_bits=16, anchor_dtype="bfloat16", codec=quantize(8))
    params = {"w": jnp.tile(PARAMS["w"], (4, 8))}
    data = batches(4, 4, params)
    (history, _), (expected, _) = through_halves(tx, params, data), on_mesh(tx, params, data)
    # The last bit of a mean may tip a rounding.
    assert np.mean(np.abs(history["w"] - expected["w"]) < 1e-5) > 0.99


@pytest.mark.slow
def test_masters_and_leaves_of_every_kind():
    tx = ampgrad.diloco(ampgrad.master_weights(INNER), AXIS, 2, codec="bf16")
    params = {"w": PARAMS["w"].astype(jnp.bfloat16), "z": 1j * PARAMS["b"], "e": jnp.zeros((0, 2))}
    data = batches(4, 6, params)
    data["goal"]["z"] = data["goal"]["z"] * np.complex64(1 + 1j)
    assert_same_as_mesh(tx, params, data)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [1e4, NAN])
def test_a_wild_or_broken_replica_is_left_out(fault, unguarded):
    data = batches(4, 8)
    data["goal"]["w"][1, 2] = fault
    tx = ampgrad.diloco(unguarded(INNER), AXIS, 2, reject_outliers=3, weighted=True)
    history, state = assert_same_as_mesh(tx, data=data, tolerance=2e-3)
    assert np.abs(history["w"][0]).max() < 10
    ampgrad.check_health(at(state, 0))
    if fault is NAN:  # Its momentum stays spoiled.
        with pytest.raises(RuntimeError, match="1 of 4 replicas had non-finite params"):
            ampgrad.check_health(at(state, 1))


@pytest.mark.slow
def test_a_broken_replica_is_healed():
    data = batches(4, 8)
    data["goal"]["w"][1, 2] = NAN
    tx = ampgrad.diloco(optax.sgd(0.25), AXIS, 2, heal=True, codec=quantize(8))
    history, state = assert_same_as_mesh(tx, data=data)
    assert np.isfinite(history["w"][1, -1]).all()
    assert ampgrad.metrics(state)["healed"].tolist() == [0, 1, 0, 0]


@pytest.mark.slow
def test_a_frozen_leaf_keeps_its_bits():
    inner = optax.partition({"on": INNER, "off": optax.set_to_zero()}, {"w": "on", "b": "off"})
    outer = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0))
    tx = ampgrad.local_sgd(inner, AXIS, 2, outer=outer, anchor_dtype="bfloat16", codec=quantize(4))
    params = PARAMS | {"b": PARAMS["b"].at[0].set(-INF)}
    history, state = through_halves(tx, params, batches(2, 6))
    assert_same_bits(history["b"][0, -1], params["b"])
    assert ampgrad.metrics(state)["live_replicas"].tolist() == [2, 2]
    assert_close(history["w"][0, -1], history["w"][1, -1], 0, 0)
