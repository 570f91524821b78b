"""`finish` syncs what is left, so that all replicas return one model with every step in it."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.elastic.support import join, side_by_side
from tests.support import AXIS, INF, NAN, SGD, assert_close, assert_same_bits, make_mesh

START = jnp.zeros(8)


def stepping(tx):
    return jax.jit(
        lambda p, s, grad, **more: ampgrad.apply_gradients(tx, grad + jnp.zeros(8), s, p, **more)
    )


def alone(address, tx, grads, params=START, **extra_args):
    step = stepping(tx)
    with join(address, tx, params) as run:
        now = run.start()
        for index, grad in enumerate(grads):
            now = run.exchange(*step(*now, grad, **{k: x[index] for k, x in extra_args.items()}))
        return *run.finish(*now), run


@pytest.mark.slow
def test_a_run_shorter_than_its_period_returns_the_trained_model(tmp_path):
    params, state, run = alone(tmp_path, ampgrad.diloco(SGD, AXIS), [0.25] * 400)
    assert_close(params, -0.7 * 1.9 * 100)
    assert_same_bits(ampgrad.anchor_params(state, params), params)
    assert run.rounds == 1


@pytest.mark.parametrize("steps", [1, 5, 8, 9])
@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.exhaustive
def test_every_fragment_takes_every_step(tmp_path, delay, steps):
    tx = ampgrad.local_sgd(SGD, AXIS, 8, fragments=4, delay=delay, mix=0.999999 if delay else 0)
    assert_close(alone(tmp_path, tx, [1.0] * steps)[0], -steps, atol=1e-4)


@pytest.mark.exhaustive
def test_a_bad_batch_a_constant_and_an_open_window(tmp_path):
    tx = ampgrad.local_sgd(ampgrad.accumulate(optax.sgd(1.0, 0.5), 2), AXIS, 2)
    params, *_ = alone(tmp_path, tx, [1, 1, NAN, 1, 4.0], START.at[0].set(-INF))
    assert params.tolist() == [-INF] + [-1 - 4.5] * 7


@pytest.mark.exhaustive
def test_the_rows_of_a_replica_close_their_window_together(tmp_path):
    tx, mesh = ampgrad.local_sgd(ampgrad.accumulate(SGD, 4, axis_name=AXIS), "far", 8), make_mesh()
    with join(tmp_path, tx, START) as run:
        now = ampgrad.replicate(run.start(), mesh, AXIS)
        now = ampgrad.per_replica(stepping(tx), mesh, AXIS)(*now, jnp.float32([1, 2, 3, 6]))
        assert_close(run.finish(*run.exchange(*now))[0], -3)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.exhaustive
def test_padding_and_a_second_finish_take_no_outer_step(tmp_path, dtype):
    tx = ampgrad.diloco(ampgrad.accumulate(SGD, 1), AXIS, 4)
    weight = [1.0] * 4 + [0.0] * 2
    *ended, run = alone(tmp_path, tx, [1.0] * 6, START.astype(dtype), weight=weight)
    assert run.rounds == 1
    assert_close(ended[0], np.float32(dtype(-5.32)))
    with join(tmp_path, tx, START.astype(dtype)) as run:
        assert_same_bits(run.finish(*run.start(ended)), tuple(ended))


@pytest.mark.parametrize("ends", ["by the clock", "with sync", "by its own count"])
@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.exhaustive
def test_unequal_speeds_end_with_one_model(tmp_path, caplog, delay, ends):
    """Only the slow replica trains one half of each fragment, and only in its last step."""
    tx = ampgrad.local_sgd(SGD, AXIS, 40, fragments=4, delay=delay)
    step, total, own = stepping(tx), 25, np.float32([[1, 0] * 4, [0, 1] * 4])

    def replica(number, seconds):
        with join(tmp_path, tx, START, min_replicas=2) as run:
            now, taken, rounds_at_last_step = run.start(), 0, 0
            while (taken if ends == "by its own count" else run.steps) < total:
                time.sleep(seconds)
                taken, rounds_at_last_step = taken + 1, run.rounds
                counts = number == 0 or ends != "by its own count" or taken == total
                is_last = ends == "with sync" and run.steps == total - 1
                now = run.exchange(*step(*now, counts * own[number], sync=is_last))
            return run.finish(*now)[0], rounds_at_last_step

    (fast, _), (slow, seen) = side_by_side(lambda: replica(0, 0), lambda: replica(1, 0.03))
    assert_same_bits(fast, slow)
    assert (fast < 0).all()
    # Two fragments sync early. If the slow one takes no step after that, it halves no later ones.
    unshared = [max(total - 10 * (index + 1), 0) * (seen <= index) for index in range(4)]
    assert delay or fast[::2].tolist() == [-(total + steps) / 2 for steps in unshared]
    assert "WARNING" not in caplog.text


@pytest.mark.exhaustive
def test_it_waits_for_a_replica_that_steps_for_longer_than_the_grace(tmp_path, caplog):
    tx = ampgrad.local_sgd(SGD, AXIS, 1000)
    step = stepping(tx)

    def replica(steps):
        with join(tmp_path, tx, START, min_replicas=2, grace=3) as run:
            now = run.start()
            for index in range(steps):
                now = run.exchange(*step(*now, float(index == steps - 1)))
                time.sleep(0.1)
            return run.finish(*now)[0]

    short, long = side_by_side(lambda: replica(1), lambda: replica(70))
    assert short.tolist() == long.tolist() == [-1.5] * 8
    assert "WARNING" not in caplog.text
