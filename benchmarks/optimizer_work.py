"""The optimizer's share of a step, with no model: a window of 8, and `every=1`.

It has 16.8M fp32 params.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import ampgrad
from benchmarks import steps
from benchmarks.measure import Contender, Step, compare_times, pick_fastest, race
from benchmarks.report import Result, print_times
from benchmarks.steps import (
    CLIPPED_ADAMW,
    WINDOW,
    aggregate,
    skip_unless_finite,
    wrap_in_multi_steps,
)

LEAVES = 16


def draw_tree(seed: int, side: int) -> list[jax.Array]:
    """Draws fp32 values that fp16 holds exactly, so that all contenders start alike."""
    values = 0.02 * jax.random.normal(jax.random.key(seed), (LEAVES, side, side))
    return list(values.astype(jnp.float16).astype(jnp.float32))


def _make_floors() -> dict[str, list[Step]]:
    """Makes programs that the host chooses among, with no overflow check and no counter."""

    def start(state: Any, grads: Any) -> Any:
        # Reading the old sum, though never choosing it, lets the new one reuse its buffer.
        return *state[:2], optax.tree.where(optax.tree.get(state[1], "count") < 0, state[2], grads)

    def add(state: Any, grads: Any) -> Any:
        return *state[:2], optax.tree.add(state[2], grads)

    def apply(state: Any, _: Any) -> Any:
        mean = optax.tree.scale(1 / WINDOW, state[2])
        updates, opt_state = CLIPPED_ADAMW.update(mean, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state, state[2]

    def add_and_apply(state: Any, grads: Any) -> Any:
        return apply(add(state, grads), None)

    def add_apply_and_clear(state: Any, grads: Any) -> Any:
        return *add_and_apply(state, grads)[:2], optax.tree.zeros_like(state[2])

    return {
        "floor: add, apply": [start, *[add] * (WINDOW - 1), apply],
        "floor: last add fused into apply": [start, *[add] * (WINDOW - 2), add_and_apply],
        "floor: fused, and clearing the sum": [*[add] * (WINDOW - 1), add_apply_and_clear],
    }


def time_window(rounds: int, side: int = 1024) -> list[Result]:
    params, grads = draw_tree(0, side), draw_tree(1, side)

    def contender(tx: Any, dtype: Any = jnp.float32) -> Contender:
        step, state = steps.prepare_optimizer(tx, optax.tree.cast(params, dtype))
        return Contender.compile([step] * WINDOW, state, grads)

    inner, mean = CLIPPED_ADAMW, optax.chain(optax.scale(1 / WINDOW), CLIPPED_ADAMW)
    tx = ampgrad.mixed_precision(inner, every=WINDOW)
    floor_state = params, inner.init(params), optax.tree.zeros_like(params)
    contenders = {
        "ampgrad, fp32 params": contender(tx),
        "ampgrad, fp16 params with masters": contender(tx, jnp.float16),
        "ampgrad, fp32 params, by update": Contender.compile(
            [steps.step_by_update(tx)] * WINDOW, (params, tx.init(params)), grads
        ),
        "MultiSteps(apply_if_finite)": contender(wrap_in_multi_steps(skip_unless_finite(inner))),
        "apply_if_finite(MultiSteps)": contender(skip_unless_finite(wrap_in_multi_steps(inner))),
        "MultiSteps(apply_if_finite), summing": contender(
            wrap_in_multi_steps(skip_unless_finite(mean), use_grad_mean=False)
        ),
        "apply_if_finite(MultiSteps), summing": contender(
            skip_unless_finite(wrap_in_multi_steps(mean, use_grad_mean=False))
        ),
        "aggregating(apply_if_finite)": contender(aggregate(skip_unless_finite(inner))),
        "apply_if_finite(aggregating)": contender(skip_unless_finite(aggregate(inner))),
    } | {name: Contender.compile(plan, floor_state, grads) for name, plan in _make_floors().items()}
    race(contenders, rounds)
    steps.require_same_params({name: c.state for name, c in contenders.items()}, params, 1e-3)

    size = optax.tree.size(params)
    print_times(f"One window of {WINDOW}, clip + AdamW, {size:,} params", contenders, size)
    ours = contenders["ampgrad, fp32 params"]
    return [
        Result(
            "Window: times faster than MultiSteps",
            compare_times(pick_fastest(contenders, "MultiSteps"), ours),
            at_least=7,
        ),
        Result(
            "Window: times faster than aggregating",
            compare_times(pick_fastest(contenders, "aggregating"), ours),
            at_least=3,
        ),
        Result(
            "Window: time over the floor's",
            compare_times(ours, pick_fastest(contenders, "floor")),
            at_most=1.2,
        ),
        Result(
            "Window: temporaries, bytes/param", ours.temporary_bytes / size, at_most=4, decimals=4
        ),
    ]


def _compute_linear_loss(params: Any, slopes: Any) -> jax.Array:
    """Computes a loss whose backward pass only scales fp16 gradients. DynamicScale needs one."""
    products = jax.tree.map(lambda p, slope: jnp.vdot(p.astype(slope.dtype), slope), params, slopes)
    return jnp.asarray(optax.tree.sum(optax.tree.cast(products, jnp.float32)))


def time_single_step(rounds: int, side: int = 1024) -> list[Result]:
    params, slopes = draw_tree(0, side), optax.tree.cast(draw_tree(1, side), jnp.float16)
    size, results = optax.tree.size(params), []
    for label, inner in ("clip + AdamW", CLIPPED_ADAMW), ("AdamW", steps.ADAMW):
        contenders = {
            name: Contender.compile([step], state, slopes)
            for name, (step, state) in steps.prepare_scalers(
                inner, _compute_linear_loss, params
            ).items()
        }
        race(contenders, 4 * rounds)
        steps.require_same_params({name: c.state for name, c in contenders.items()}, params, 1e-3)
        print_times(f"One step with every=1, {label}, {size:,} params", contenders, size)
        for peer in "DynamicScale", "jmp":
            speedup = compare_times(
                pick_fastest(contenders, peer), contenders["ampgrad, fp32 params"]
            )
            results.append(
                Result(f"every=1, {label}: times faster than {peer}", speedup, at_least=1)
            )
    return results
