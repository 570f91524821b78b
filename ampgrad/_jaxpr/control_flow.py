"""Reads the bodies of loops, branches, checkpoints and sharded calls, and runs new ones.

A new body takes the dtypes of its call's operands. A loop's operands are never narrowed, so its
carry stays in fp32, and its constants are cast inside the body: their gradients then add up in
fp32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from ampgrad._base.versions import is_closed, split_body
from ampgrad._jaxpr.ops import Op, Value

Evaluate: TypeAlias = Callable[..., list[Any]]  # From a body and its inputs to its outputs.
Run: TypeAlias = Callable[[Sequence[Any]], list[Any]]  # A body, from its inputs to its outputs.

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


def list_bodies(op: Op) -> list[tuple[Any, list[Value]]]:
    """Returns each jaxpr that a call runs, with those of the call's operands that it takes."""
    params, operands = op.params, op.operands
    if op.name == "cond":
        return [(branch, operands[1:]) for branch in params["branches"]]
    if op.name == "while":
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        tested = operands[:first] + operands[last:]
        return [(params["cond_jaxpr"], tested), (params["body_jaxpr"], operands[first:])]
    return [(params[name], operands) for name in BODIES[op.name]]


def locate_carries(op: Op) -> range:
    """Returns the positions of a loop's carries among its body's inputs; none for other ops.

    The carries are also the loop's first results. JAX's versions name a scan's counts differently,
    so they are found from the shapes: only a stack has one axis more outside the body than inside.
    """
    if op.name == "while":
        return range(op.params["body_nconsts"], len(op.operands) - op.params["cond_nconsts"])
    if op.name != "scan":
        return range(0)

    def count_unstacked(outside: list[Value], inside: Sequence[Any]) -> int:
        pairs = zip(outside, inside, strict=True)
        return sum(len(x.shape) == len(Value.from_aval(y.aval).shape) for x, y in pairs)

    body = split_body(op.params["jaxpr"])[0]
    end = count_unstacked(op.operands, body.invars)
    return range(end - count_unstacked(op.results, body.outvars), end)


def bind_resized(op: Op, bodies: Sequence[Run], arrays: list[Any]) -> Sequence[Any]:
    """Runs a call with new `bodies`, on `arrays` whose shapes and mesh may be new too."""
    given = dict(zip(op.operands, map(jax.typeof, arrays), strict=True))

    def retype(old: Any, operand: Value) -> Any:
        new, lost = given[operand], len(operand.shape) - old.ndim  # A scan takes the first axis.
        sharding = new.sharding.update(spec=jax.P())
        return new.update(shape=new.shape[lost:], sharding=sharding, weak_type=old.weak_type)

    return _bind_anew(op, bodies, arrays, retype)


def _bind_with_new_bodies(evaluate: Evaluate, op: Op, arrays: list[Any]) -> Sequence[Any]:
    """Runs a call, with each of its bodies replaced by what `evaluate` makes of it."""

    def retype(old: Any, x: Value) -> Any:
        is_new = x.is_float and x.dtype != old.dtype
        return old.update(dtype=x.dtype, weak_type=False) if is_new else old

    bodies = [functools.partial(evaluate, body) for body, _ in list_bodies(op)]
    return _bind_anew(op, bodies, arrays, retype)


def _bind_anew(
    op: Op, bodies: Sequence[Run], arrays: list[Any], retype: Callable[[Any, Value], Any]
) -> Sequence[Any]:
    """Binds a call's primitive with new `bodies`, and keeps every other parameter.

    `retype` gives the type of a body's input, from its old type and the call's operand.
    """

    def retrace(run: Run, body: Any, operands: list[Value]) -> Any:
        pairs = zip(split_body(body)[0].invars, operands, strict=True)
        closed = _trace_without_constants(lambda *x: run(x), [retype(x.aval, y) for x, y in pairs])
        return closed if is_closed(body) else closed.jaxpr

    new: list[Any] = [retrace(run, *old) for run, old in zip(bodies, list_bodies(op), strict=True)]
    new = [tuple(new)] if op.name == "cond" else new
    # A scan's derivative refers to its inputs, but copies those that are NumPy arrays.
    arrays = [jnp.asarray(x) if isinstance(x, np.ndarray) and x.ndim else x for x in arrays]
    return op.bind(arrays, **dict(zip(BODIES[op.name], new, strict=True)))


def _run_shard_map(evaluate: Evaluate, op: Op, arrays: list[Any]) -> Sequence[Any]:
    """Runs a `shard_map` with its own mesh and specs, and its body through `evaluate`."""
    params = op.params
    return jax.shard_map(
        lambda *blocks: tuple(evaluate(params["jaxpr"], blocks)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*arrays)


RULES = {
    **dict.fromkeys(("cond", "jit", "remat2", "scan", "while"), _bind_with_new_bodies),
    "shard_map": _run_shard_map,
}


def _trace_without_constants(fn: Callable[..., Any], avals: list[Any]) -> Any:
    """Traces `fn` to a jaxpr that holds no constants, as a primitive's body must be.

    Inlining a `jit` brings in that one's constants. Wrapping the whole in a new `jit` hides them.
    """
    closed = jax.make_jaxpr(fn)(*avals)
    if not closed.consts:
        return closed
    return jax.make_jaxpr(jax.jit(jaxpr_as_fun(closed)))(*avals)
