"""Entering loops, branches, checkpoints and sharded calls.

A body takes the dtypes of its call's operands. A loop's are never narrowed, so its carry stays in
fp32, and its constants are cast inside the body: their gradients then add up in fp32.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from ampgrad._base.versions import is_closed, opened
from ampgrad._jaxpr.steps import Step, Value

Evaluate: TypeAlias = Callable[..., list[Any]]  # From a body and its inputs to its outputs.

# The parameters that hold each primitive's bodies.
BODIES = {
    "cond": ("branches",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}


def bodies(step: Step) -> list[tuple[Any, list[Value]]]:
    """Each with the operands that it takes."""
    params, operands = step.params, step.operands
    if step.name == "cond":
        return [(branch, operands[1:]) for branch in params["branches"]]
    if step.name == "while":
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        tested = operands[:first] + operands[last:]
        return [(params["cond_jaxpr"], tested), (params["body_jaxpr"], operands[first:])]
    return [(params[name], operands) for name in BODIES[step.name]]


def carries(step: Step) -> range:
    """Their positions among the inputs of a loop's body. They are its first results.

    JAX's versions name a scan's counts differently, but only a stack has an axis more outside.
    """
    if step.name == "while":
        return range(step.params["body_nconsts"], len(step.operands) - step.params["cond_nconsts"])
    if step.name != "scan":
        return range(0)

    def count_unstacked(outside: list[Value], inside: Sequence[Any]) -> int:
        pairs = zip(outside, inside, strict=True)
        return sum(len(x.shape) == len(Value.typed(y.aval).shape) for x, y in pairs)

    body = opened(step.params["jaxpr"])[0]
    end = count_unstacked(step.operands, body.invars)
    return range(end - count_unstacked(step.results, body.outvars), end)


def _with_new_bodies(evaluate: Evaluate, step: Step, arrays: list[Any]) -> Sequence[Any]:
    """Binds the same primitive again, which keeps every other parameter, whatever it is called."""

    def rewritten(body: Any, operands: list[Value]) -> Any:
        avals = [
            var.aval.update(dtype=x.dtype, weak_type=False)
            if x.is_float and x.dtype != var.aval.dtype
            else var.aval
            for var, x in zip(opened(body)[0].invars, operands, strict=True)
        ]
        closed = _without_constants(lambda *inputs: evaluate(body, inputs), avals)
        return closed if is_closed(body) else closed.jaxpr

    new: list[Any] = [rewritten(*entry) for entry in bodies(step)]
    new = [tuple(new)] if step.name == "cond" else new
    # A scan's derivative refers to its inputs, but copies those that are NumPy arrays.
    arrays = [jnp.asarray(x) if isinstance(x, np.ndarray) and x.ndim else x for x in arrays]
    return step.bind(arrays, **dict(zip(BODIES[step.name], new, strict=True)))


def _shard_map(evaluate: Evaluate, step: Step, arrays: list[Any]) -> Sequence[Any]:
    params = step.params
    return jax.shard_map(
        lambda *blocks: tuple(evaluate(params["jaxpr"], blocks)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*arrays)


RULES = {
    **dict.fromkeys(("cond", "jit", "remat2", "scan", "while"), _with_new_bodies),
    "shard_map": _shard_map,
}


def _without_constants(fn: Callable[..., Any], avals: list[Any]) -> Any:
    """A body may hold no constants, but inlining a `jit` brings in its own. Another hides them."""
    closed = jax.make_jaxpr(fn)(*avals)
    if not closed.consts:
        return closed
    return jax.make_jaxpr(jax.jit(jaxpr_as_fun(closed)))(*avals)
