"""Recomputes fp32 intermediates in the backward pass, rather than saving them.

A softmax, a norm or an activation between two 16-bit matmuls would save several fp32 arrays of the
size of its input. Under a `jax.checkpoint` of its own it saves that input alone. Matmuls, random
draws, collectives and calls are never in such a stretch, so none of them runs twice.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.source_info_util import NameStack

from ampgrad._autocast.biases import add_bias
from ampgrad._autocast.sums import bind_with_fp32_tangents
from ampgrad._jaxpr.ops import FP32, Op, Program, Value, read
from ampgrad._jaxpr.primitives import (
    ARITHMETIC,
    COMPARISONS,
    ELEMENTWISE_MATHS,
    MOVEMENT,
    SELECTION,
    parse_names,
)

# Linear, or constant wherever they have a derivative.
_LINEAR = (
    MOVEMENT
    | COMPARISONS
    | parse_names(
        "add add_any sub neg reduce_sum reduce_window_sum cumsum iota pvary sign floor ceil"
    )
    | parse_names("and or not xor reduce_and reduce_or round tile")
)
_CHEAP = _LINEAR | ARITHMETIC | SELECTION | ELEMENTWISE_MATHS

_CHEAP_RULES = None, add_bias, bind_with_fp32_tangents

Checkpoints = dict[Hashable, Callable[..., Any]]


@dataclasses.dataclass(eq=False)
class Stretch:
    """Cheap ops that feed only the last of them, and run under one checkpoint."""

    ops: list[Op]
    inputs: list[Value]
    checkpoints: Checkpoints

    def run(self, env: dict[Value, Any], outer_names: NameStack) -> None:
        # Layers differ only in the start of their names. With that set aside they share one
        # function, which JAX traces, differentiates and transposes once.
        prefix = _find_common_prefix(self.ops)
        ops = [dataclasses.replace(op, names=op.names[len(prefix) :]) for op in self.ops]
        key = _make_key(ops, self.inputs)
        if key not in self.checkpoints:
            self.checkpoints[key] = _make_checkpoint(ops, self.inputs)
        last = self.ops[-1]
        with source_info_util.set_name_stack(outer_names + prefix), last.origin.ctx.manager:
            results = self.checkpoints[key](*read(env, self.inputs))
        env.update(zip(last.results, results, strict=True))


def is_cheap(op: Op) -> bool:
    """Whether an op may run twice: it has no effect, and is no matmul, draw, collective or loop."""
    if (op.rule not in _CHEAP_RULES and not op.is_widened) or op.origin.effects:
        return False
    if op.name != "custom_jvp_call":
        return op.name in _CHEAP
    return op.inner_primitives - {"jit", "custom_jvp_call"} <= _CHEAP


def gather_stretches(program: Program, checkpoints: Checkpoints) -> list[Op | Stretch]:
    """Returns the ops of `program`, gathered into stretches wherever that saves memory.

    A cheap op joins the stretch of its users if they are all in the same one.
    """
    masks = _find_masks(program.ops)
    users: dict[Value, set[Op | None]] = collections.defaultdict(set)  # Each by its last op.
    for value in program.outputs:
        users[value].add(None)
    members: dict[Op, list[Op]] = {}
    for op in reversed(program.ops):
        last = None
        if is_cheap(op):
            ends = set().union(*(users[result] for result in op.results))
            if not ends:  # Dead, and it would split the stretch that makes its operands.
                continue
            last = (ends.pop() if len(ends) == 1 and op not in masks else None) or op
        members.setdefault(last or op, []).append(op)
        for operand in op.operands:
            users[operand].add(last)

    schedule: list[Op | Stretch] = []
    for ops in reversed(members.values()):
        ops.reverse()
        made = {result for op in ops for result in op.results}
        used = dict.fromkeys(operand for op in ops for operand in op.operands)
        # Literals with a `fill` stay inside, so that they are not saved.
        inputs = [x for x in used if x not in made and (x.literal is None or x.fill is None)]
        if is_cheap(ops[-1]) and _is_worth_recomputing(ops, inputs):
            schedule.append(Stretch(ops, inputs, checkpoints))
        else:
            schedule += ops
    return schedule


def _find_masks(ops: list[Op]) -> set[Op]:
    """Returns the comparisons that turn values without a gradient into a smaller mask.

    Each ends a stretch, since a dropout mask takes less memory than its random bits.
    """
    inert: set[Value] = set()
    masks = set()
    for op in ops:
        if all(x in inert or not x.is_float or x.size == 1 for x in op.operands):
            inert.update(op.results)
            if op.name in COMPARISONS and _count_bytes(op.operands) > _count_bytes(op.results):
                masks.add(op)
    return masks


def _is_worth_recomputing(ops: list[Op], inputs: list[Value]) -> bool:
    """Whether `inputs` take less memory than what the derivatives of `ops` would save.

    It is an estimate: which inputs will be differentiated is not known yet.
    """
    if not ops[-1].results[0].is_float or not any(value.is_float for value in inputs):
        return False
    saved = (
        x.size * (FP32 if op.rule is bind_with_fp32_tangents else x.dtype).itemsize
        for op in ops
        if not _is_linear(op)
        for x in op.operands
        if x.fill is None
    )
    return _count_bytes(inputs) < sum(saved)


def _is_linear(op: Op) -> bool:
    """Whether an op's derivative needs no saved array of the op's own size."""
    factors = {"mul": op.operands, "div": op.operands[1:]}.get(op.name, [])
    is_scaling = not op.rule and any(x.size == 1 or x.fill is not None for x in factors)
    return op.name in _LINEAR or is_scaling


def _count_bytes(values: list[Value]) -> int:
    return sum(value.size * value.dtype.itemsize for value in values)


def _find_common_prefix(ops: list[Op]) -> NameStack:
    """Returns the outer scopes that all of `ops` lie in."""
    prefix = ops[0].names
    for op in ops:
        while op.names.stack[: len(prefix)] != prefix.stack:
            prefix = prefix[:-1]
    return prefix


def _make_key(ops: list[Op], inputs: list[Value]) -> Hashable:
    """Returns a key that is equal for stretches that compute one function in the same scopes."""
    values = inputs + [result for op in ops for result in op.results]
    positions = {value: position for position, value in enumerate(values)}

    def identify(value: Value) -> Hashable:
        if value in positions:
            return positions[value]
        return value.dtype, value.aval, np.asarray(value.literal).tobytes()

    return tuple(
        (
            op.primitive,
            tuple(op.params.items()),
            tuple(map(identify, op.operands)),
            op.is_widened,
            op.rule in _CHEAP_RULES and op.rule,
            op.names.stack,
            op.origin.ctx,
        )
        for op in ops
    )


def _make_checkpoint(ops: list[Op], inputs: list[Value]) -> Callable[..., Any]:
    """Returns a checkpointed function from `inputs` to the results of the last of `ops`."""

    def recomputed(*arrays: Any) -> list[Any]:
        env = dict(zip(inputs, arrays, strict=True))
        outer_names = source_info_util.current_name_stack()
        for op in ops:
            op.run(env, outer_names)
        return read(env, ops[-1].results)

    return jax.checkpoint(recomputed)
