"""The ways to run a window, each with clip + AdamW.

A step takes `(params, opt_state, loss)` and `(batch, key)`, and returns the next state. The peers
have fp32 params and no overflow check; the others have the model's dtype, and ampgrad's masters.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import ampgrad
from benchmarks.measure import Step
from benchmarks.steps import CLIPPED_ADAMW, WINDOW, make_lean, step_by_update, step_directly
from benchmarks.window.cases import Case
from benchmarks.window.model import Batch, Model

MICROBATCH, SCAN, ONE_BATCH = "optax.microbatch", "scan", "one-batch"
PLAIN, AMPGRAD, TOGETHER = "plain", "ampgrad", f"together={WINDOW}"
AUTOCAST, FP8, INT8 = "autocast", "fp8", "int8"
NAMES = MICROBATCH, SCAN, ONE_BATCH, PLAIN, AMPGRAD, TOGETHER, AUTOCAST, FP8, INT8

Differentiate = Callable[[Any, Any, Batch, jax.Array], tuple[jax.Array, Any]]


class Method(NamedTuple):
    init: Callable[[jax.Array], Any]
    step: Step


def choose_usual(case: Case) -> list[str]:
    """Chooses the contenders. Only a target may fix `together`, which trades memory for time."""
    is_used = {TOGETHER: case.contender == TOGETHER, AUTOCAST: bool(case.fp8_target)}
    return [x for x in NAMES if is_used.get(x, True)]


def build(name: str, case: Case, model: Model) -> Method:
    if name in (AUTOCAST, FP8, INT8) or model.needs_autocast:
        matmuls: Any = name if name in (FP8, INT8) else None
        model = model._replace(loss=ampgrad.autocast(model.loss, matmuls=matmuls))
    name = case.contender if name in (AUTOCAST, FP8, INT8) else name
    if name in (MICROBATCH, SCAN):
        differentiate = functools.partial(
            _build_microbatch if name == MICROBATCH else _build_scan, model
        )
        return _make_method(model, jnp.float32, CLIPPED_ADAMW, step_by_update, differentiate)
    if case.is_lean:
        tx = make_lean(CLIPPED_ADAMW, 8, loss_scale=1)
    else:
        tx = ampgrad.mixed_precision(CLIPPED_ADAMW, loss_scale=1)
    if name == ONE_BATCH:
        differentiate = functools.partial(_build_one_batch, model)
    else:
        settings = {PLAIN: {"together": None}, AMPGRAD: {}, TOGETHER: {"together": WINDOW}}[name]
        if name == PLAIN and case.is_lean:  # With fp32 sums, the plain loop does not fit.
            settings = settings | {"accumulator_dtype": jnp.bfloat16}
        differentiate = functools.partial(_build_ampgrad, model, settings)
    return _make_method(model, model.dtype, tx, step_directly, differentiate)


def _make_method(
    model: Model, dtype: Any, tx: Any, apply: Any, differentiate: Differentiate
) -> Method:
    def init(key: jax.Array) -> Any:
        params = optax.tree.cast(model.init(key), dtype)
        return params, tx.init(params), jnp.float32(0)

    def step(state: Any, inputs: Any) -> Any:
        loss, grads = differentiate(*state[:2], *inputs)
        return *apply(tx)(state, grads), loss

    return Method(init, step)


def _build_ampgrad(model: Model, settings: Any, params: Any, opt_state: Any, *inputs: Any) -> Any:
    return ampgrad.value_and_grad(
        model.loss, opt_state, microbatches=WINDOW, weight=model.weight, **settings
    )(params, *inputs)


def _build_one_batch(model: Model, params: Any, opt_state: Any, *inputs: Any) -> Any:
    """Builds the pace to match. JAX differentiates it, so that ampgrad rewrites nothing."""
    loss, grads = jax.value_and_grad(model.loss)(params, *inputs)
    return loss, optax.tree.cast(grads, jnp.float32)


def _build_microbatch(
    model: Model, params: Any, opt_state: Any, batch: Batch, key: jax.Array
) -> Any:
    def differentiate(batch: Batch, keys: jax.Array) -> Any:
        return _weigh(model, params, batch, keys[0])

    rows = len(batch["labels"])
    summed = optax.microbatch(differentiate, (0, 1), rows // WINDOW)
    return _divide(*summed(batch, jax.random.split(key, rows)))


def _build_scan(model: Model, params: Any, opt_state: Any, batch: Batch, key: jax.Array) -> Any:
    """Builds a loop that casts the params once, sums in fp32, and moves no rows."""
    narrow = optax.tree.cast(params, model.dtype)

    def add(sums: Any, inputs: Any) -> tuple[Any, None]:
        return optax.tree.add(sums, _weigh(model, narrow, *inputs)), None

    pieces = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(-1, WINDOW, *x.shape[1:]), 1, 0), batch)
    zeros = (jnp.float32(0), optax.tree.zeros_like(params)), jnp.float32(0)
    return _divide(*jax.lax.scan(add, zeros, (pieces, jax.random.split(key, WINDOW)))[0])


def _weigh(model: Model, params: Any, batch: Batch, key: jax.Array) -> Any:
    """Multiplies the loss and its gradient by the micro-batch's weight, and returns that too."""
    weight = jnp.float32(model.weight(batch, key) if model.weight else 1)
    return jax.value_and_grad(lambda p: weight * model.loss(p, batch, key))(params), weight


def _divide(sums: Any, weight: jax.Array) -> Any:
    return jax.tree.map(lambda x: x / weight, sums)
