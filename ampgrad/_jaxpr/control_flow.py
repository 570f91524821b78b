"""Entering loops, branches, checkpoints and sharded calls.

Operands and results keep their traced dtypes, so a loop's carry stays in fp32, and its constants
are cast inside the body: their gradients then add up over the steps in fp32.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from ampgrad._base.versions import is_closed, opened
from ampgrad._jaxpr.steps import FP32, Step, Value

Evaluate: TypeAlias = Callable[..., list[Any]]  # From a body and its inputs to its outputs.

# The parameters that hold each primitive's bodies.
_BODIES = {
    "cond": ("branches",),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}


def _with_new_bodies(evaluate: Evaluate, step: Step, arrays: list[Any]) -> Sequence[Any]:
    """Binds the same primitive again, which keeps every other parameter, whatever it is called."""

    def rewritten(body: Any) -> Any:
        if isinstance(body, tuple):
            return tuple(map(rewritten, body))
        avals = [var.aval for var in opened(body)[0].invars]
        if step.is_widened:
            avals = [
                x.update(dtype=FP32, weak_type=False) if Value.typed(x).is_half else x
                for x in avals
            ]
        if step.name == "remat2":
            avals = [
                aval.update(dtype=x.dtype, weak_type=False) if x.is_narrowed else aval
                for aval, x in zip(avals, step.operands, strict=True)
            ]
        closed = _without_constants(lambda *inputs: evaluate(body, inputs), avals)
        return closed if is_closed(body) else closed.jaxpr

    # A scan's derivative refers to its inputs, but copies those that are NumPy arrays.
    arrays = [jnp.asarray(x) if isinstance(x, np.ndarray) and x.ndim else x for x in arrays]
    return step.bind(arrays, **{name: rewritten(step.params[name]) for name in _BODIES[step.name]})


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


RULES = {**dict.fromkeys(_BODIES, _with_new_bodies), "shard_map": _shard_map}


def _without_constants(fn: Callable[..., Any], avals: list[Any]) -> Any:
    """A body may hold no constants, but inlining a `jit` brings in its own. Another hides them."""
    closed = jax.make_jaxpr(fn)(*avals)
    if not closed.consts:
        return closed
    return jax.make_jaxpr(jax.jit(jaxpr_as_fun(closed)))(*avals)
