"""A step that is not applied costs nothing."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import ampgrad
from tests.support import (
    INF,
    SGD,
    assert_close,
    instructions,
    make_step,
)

SIZE = 128 * 128
CLIPPED_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))


@functools.cache
def compiled_step(inner, dtype):
    tx, params = ampgrad.mixed_precision(inner, every=8), [jnp.ones((128, 128), dtype)] * 3
    grads = optax.tree.cast(params, jnp.float32)
    step = jax.jit(make_step(tx), donate_argnums=(0, 1))
    return step.lower(params, tx.init(params), grads).compile()


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_inner_runs_only_on_applied_steps(wrap):
    seen = []

    def spy(updates, _):
        jax.debug.callback(lambda grad: seen.append(float(grad)), updates)
        return updates

    tx = ampgrad.mixed_precision(optax.stateless(spy), every=2)
    step, state = wrap(make_step(tx)), tx.init(0.0)
    for grad, weight in (1.0, 1), (3.0, 1), (INF, 1), (1.0, 1), (9.0, 0), (9.0, 0), (5.0, 1):
        _, state = step(0.0, state, grad, weight=weight)
    jax.effects_barrier()
    assert seen == [2.0]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_outside_the_gate_a_leaf_is_only_accumulated_and_applied(dtype):
    large = [
        op
        for op in instructions(compiled_step(CLIPPED_ADAMW, dtype))
        if op.opcode in ("fusion", "copy") and op.results[0][1] == SIZE
    ]
    assert [op.opcode for op in large if not op.gated] == ["fusion"] * 2 * 3
    assert all(op.opcode != "copy" for op in large)


def test_gate_is_not_compiled_as_a_small_loop():
    assert "xla_cpu_small_call" not in compiled_step(optax.adam(0.1), jnp.float32).as_text()


def test_inner_is_traced_once_under_nested_gates():
    traces = []
    inner = optax.stateless(lambda updates, _: traces.append(None) or updates)
    tx = ampgrad.mixed_precision(inner, every=2)
    jax.jit(tx.update).lower(1.0, tx.init(1.0), 1.0)
    assert len(traces) == 1


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_training_can_be_differentiated(differentiate, platform):
    def final_param(rate):
        tx = ampgrad.mixed_precision(optax.chain(SGD, optax.scale(rate)), every=2)

        def body(carry, _):
            return make_step(tx)(*carry, carry[0]), None

        return jax.lax.scan(body, (jnp.float32(3), tx.init(3.0)), length=5)[0][0]

    # Two windows close, so the param ends at 3 (1 - rate)².
    assert_close(jax.jit(differentiate(final_param))(0.25), -6 * 0.75)


def exported(tx, step, platform):
    params = jnp.ones(8, jnp.bfloat16)
    exported = jax.export.export(jax.jit(step), platforms=[platform])
    return exported(params, tx.init(params), params).mlir_module()


@pytest.mark.parametrize(
    ("target", "every", "loops"),
    [("cpu", 1, 1), ("cpu", 8, 2), ("cuda", 1, 0), ("tpu", 1, 0), ("cuda", 8, 0)],
)
def test_the_form_follows_the_platform_compiled_for(target, every, loops):
    tx = ampgrad.mixed_precision(optax.adam(0.1), every=every)
    module = exported(tx, lambda p, s, g: ampgrad.apply_gradients(tx, g, s, p), target)
    assert module.count("stablehlo.while") == loops
    # A barrier keeps the window's gate a branch.
    if target != "cpu":
        assert ("stablehlo.optimization_barrier" in module) == (every > 1)


def test_a_discarded_step_gives_a_loop_in_the_optimizer_no_nan(platform):
    def halve_until_small(updates, _):
        # Bounded, so that a failure shows. A real line search would never end.
        small, turns = jax.lax.while_loop(
            lambda x: ~(x[0] < 1) & (x[1] < 50), lambda x: (x[0] / 2, x[1] + 1), (updates, 0)
        )
        jax.debug.callback(lambda turns: seen.append(int(turns)), turns)
        return small

    seen, tx = [], ampgrad.static_loss_scale(optax.stateless(halve_until_small), 1)
    step = jax.jit(make_step(tx))
    assert [step(0.0, tx.init(0.0), grad)[0] for grad in (INF, 3.0)] == [0, 0.75]
    jax.effects_barrier()
    assert seen == ([2] if platform == "cpu" else [0, 2])


def test_a_skipped_step_does_not_spoil_a_derivative(platform):
    def final_param(rate):
        tx = ampgrad.mixed_precision(optax.sgd(rate))
        carry = jnp.float32(0), tx.init(0.0)
        for grad in INF, 3.0:
            carry = ampgrad.apply_gradients(tx, grad, carry[1], carry[0])
        return carry[0]

    assert jax.jit(jax.grad(final_param))(0.5) == -3
