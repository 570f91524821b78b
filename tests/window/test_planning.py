"""`plan_window` against the peaks that the compiler reports."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import ampgrad
from benchmarks.common.program import read_peak
from tests.support import SGD

TX = ampgrad.static_loss_scale(SGD, 1)
W, ROWS = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(16, 16), (12, 512, 16)])
ARGS = W, jax.eval_shape(TX.init, W), ROWS


def deep(w, x):
    return jnp.tanh(jnp.tanh(jnp.tanh(x @ w) @ w) @ w).mean()


def make_step(loss_fn=deep, jit=jax.jit, **settings):
    def step(w, state, x):
        _, grads = ampgrad.value_and_grad(loss_fn, state, **settings)(w, x)
        return ampgrad.apply_gradients(TX, grads, state, w)

    return jit(step)


def peak(**settings):
    return read_peak(make_step(**settings).lower(*ARGS).compile())


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 1, 12])
def test_it_takes_the_fewest_passes_that_fit_and_prints_their_peak(count, capsys):
    needed = peak(microbatches=count, together=1)
    plan = ampgrad.plan_window(make_step, *ARGS, memory=needed)
    assert plan == {"microbatches": count, "together": 1}
    printed = capsys.readouterr().out
    size, unit = re.search(rf"={count}, together=1: a peak of (\S+) (.B) fits", printed).groups()
    assert float(size) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(needed, 0.01)
    assert ("does not fit" in printed) == (count > 1)


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit, eqx.filter_jit], ids=["jax", "nnx", "equinox"])
def test_by_default_it_has_the_devices_memory_and_runs_nothing(jit, capsys):
    runs = []

    def noisy(w, x):
        jax.debug.callback(lambda: runs.append(None))
        return deep(w, x)

    args = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), ARGS)
    assert ampgrad.plan_window(functools.partial(make_step, noisy, jit), *args)["microbatches"] == 1
    assert "the loss has a side effect" in capsys.readouterr().out
    assert not runs


def test_logits_that_stay_whole_get_small_micro_batches_that_run_together(capsys):
    def coupled(w, x):
        logits = x @ jnp.tile(w, 64)
        return optax.softmax_cross_entropy(logits, logits[::-1, ::-1]).mean()

    plan = ampgrad.plan_window(functools.partial(make_step, coupled), *ARGS, memory=2e7)
    assert plan == {"microbatches": 12, "together": 12}
    assert re.search(
        r"Logits \[12, 512, 1024\] stay whole.*mix their rows", capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("make", "memory", "message"),
    [
        (make_step, 1000, r"No setting fits in 1.00 kB. The least is .* microbatches=12"),
        (make_step, "80GB", "memory='80GB' is not a number"),
        (make_step, 0, "memory=0 is out of range"),
        (3, None, "make_step is a int"),
        (lambda **_: deep, None, r"Return jax.jit\(step\)"),
        (lambda **_: make_step(microbatches=2), None, "pass both keywords on"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_mistakes_are_named(make, memory, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ampgrad.plan_window(make, *ARGS, memory=memory)
