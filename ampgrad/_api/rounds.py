"""A whole period of local SGD as one program, in which transfers run beside the steps."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
import optax

from ampgrad._base.trees import Tree
from ampgrad._state.nesting import get_layer
from ampgrad._step import rounds
from ampgrad._step.plan import check_state
from ampgrad._step.stack import Stack
from ampgrad._step.transformation import to_stack
from ampgrad._sync.state import LocalSGDState, is_detached

Step = TypeVar("Step", bound=Callable[..., tuple[object, ...]])


def whole_round(step: Step, tx: optax.GradientTransformation) -> Step:
    """Turns a training step into one period of steps, whose syncs overlap with the compute.

    A step must finish any transfer that it starts. A round knows while it is compiled when each
    fragment leaves and arrives, so the transfer runs beside the `delay` steps in between, or with
    `eager=True` until the next fragment leaves. The numbers are those of calling `step` in a loop.

    With `delay` or `eager`, the sync that ends a period is sent at the start of the next call, or
    by the `apply_gradients(tx, None, opt_state, params, sync=True)` that ends the training. If a
    single step follows such a round, that sync takes in the step too. The step is compiled once
    for each stretch between two events: up to twice for each fragment.

    `metrics` counts a round's last sync at once, but the anchor moves only when it is sent.

    Args:
        step: `step(params, opt_state, *batch)`, which calls `tx` once. It returns the params, the
            state, and optionally more, such as the loss. It cannot pass `sync` or `flush`.
        tx: The optimizer, with the wrappers outermost. Its `period`, `delay` and `every` must be
            Python ints, and it must have no `warmup_steps`.

    Returns:
        A function like `step`, to be run where the replica axis is bound. Each array of its batch
        has a leading axis of `period` * `every` calls, and so have the further results.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp, optax
        >>> tx = ampgrad.local_sgd(optax.sgd(1.0), "replica", period=4, delay=2, mix=0.5)
        >>> def step(params, opt_state, grad):
        ...     return *ampgrad.apply_gradients(tx, grad, opt_state, params), params
        >>> run = jax.vmap(ampgrad.whole_round(step, tx), axis_name="replica")
        >>> params, grads = jnp.zeros(2), jnp.array([[1.0] * 4, [3.0] * 4])
        >>> params, opt_state, _ = run(params, jax.vmap(tx.init)(params), grads)
        >>> params, opt_state, seen = run(params, opt_state, grads)
        >>> print(seen[0])
        [-4. -5. -7. -8.]
    """
    if not callable(step):
        raise TypeError(f"step={step!r} is not callable. Call whole_round(step, tx).")
    stack = to_stack(tx, "tx")
    period, every = _read_lengths(stack)

    def run(params: Tree, opt_state: Tree, *batch: Tree) -> tuple[Any, ...]:
        check_state(stack, opt_state, params)
        if is_detached(get_layer(opt_state, LocalSGDState)):
            raise ValueError(
                "whole_round syncs on a mesh, but this state is from ampgrad.elastic. Call the "
                "step itself, or a scan of it, between the calls of exchange."
            )
        for path, leaf in jax.tree.leaves_with_path(batch):
            if np.shape(leaf)[:1] != (period * every,):
                raise ValueError(
                    f"batch{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}, but a round "
                    f"takes {period * every} calls. Stack that many batches along a new first axis."
                )
        return rounds.run(stack, step, period, every, params, opt_state, batch)

    result: Any = run
    return result


def _read_lengths(stack: Stack) -> tuple[int, int]:
    """Returns the steps of a round and the calls of a step, and refuses what no round can hold."""
    sync = stack.get_outermost_sync()
    settings: dict[str, Any] = {
        "period": getattr(sync.when, "period", None),
        "every": stack.window.every if stack.window else 1,
        "delay": sync.timetable.delay,
    }
    if unknown := [name for name, value in settings.items() if not isinstance(value, int)]:
        raise ValueError(
            f"whole_round lays out its steps while it is compiled, so `{unknown[0]}` must be a "
            "Python int. To change it in a run, make a new tx, which takes the same state."
        )
    if not isinstance(sync.warmup_steps, int) or sync.warmup_steps:
        raise ValueError(
            "A round cannot hold warmup_steps. Take those with the step itself, and then go on "
            "with a tx that has none, which takes the same state."
        )
    if stack.window and stack.window.shards_state:
        raise ValueError("whole_round cannot sync the state of shard_state=True. Remove either.")
    return settings["period"], settings["every"]
