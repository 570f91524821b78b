"""Recomputes fp32 intermediates in the backward pass, rather than saving them.

A softmax, a norm or an activation between two 16-bit matmuls would save several fp32 arrays of the
size of its input. Under a `jax.checkpoint` of its own it saves that input alone. Matmuls, random
draws, collectives and calls are never in such a group, so none of them runs twice.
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
from ampgrad._base.dataflow import nested_equations
from ampgrad._jaxpr.primitives import (
    ARITHMETIC,
    COMPARISONS,
    ELEMENTWISE_MATHS,
    MOVEMENT,
    SELECTION,
    names,
)
from ampgrad._jaxpr.steps import FP32, Program, Step, Value, read

# Linear, or constant wherever they have a derivative.
_LINEAR = (
    MOVEMENT
    | COMPARISONS
    | names("add add_any sub neg reduce_sum reduce_window_sum cumsum iota pvary sign floor ceil")
    | names("and or not xor reduce_and reduce_or round tile")
)
_CHEAP = _LINEAR | ARITHMETIC | SELECTION | ELEMENTWISE_MATHS

_CHEAP_RULES = None, add_bias, bind_with_fp32_tangents

Checkpoints = dict[Hashable, Callable[..., Any]]


@dataclasses.dataclass(eq=False)
class Group:
    """Cheap steps that feed only their last one."""

    steps: list[Step]
    inputs: list[Value]
    checkpoints: Checkpoints

    def run(self, env: dict[Value, Any], outer_names: NameStack) -> None:
        # Layers differ only in the start of their names. With that set aside they share one
        # function, which JAX traces, differentiates and transposes once.
        prefix = _common_prefix(self.steps)
        steps = [dataclasses.replace(step, names=step.names[len(prefix) :]) for step in self.steps]
        key = _structure(steps, self.inputs)
        if key not in self.checkpoints:
            self.checkpoints[key] = _checkpoint(steps, self.inputs)
        last = self.steps[-1]
        with source_info_util.set_name_stack(outer_names + prefix), last.origin.ctx.manager:
            results = self.checkpoints[key](*read(env, self.inputs))
        env.update(zip(last.results, results, strict=True))


def is_cheap(step: Step) -> bool:
    if (step.rule not in _CHEAP_RULES and not step.is_widened) or step.origin.effects:
        return False
    if step.name != "custom_jvp_call":
        return step.name in _CHEAP
    inner = {eqn.primitive.name for eqn in nested_equations(step.params)}
    return inner - {"jit", "custom_jvp_call"} <= _CHEAP


def grouped(program: Program, checkpoints: Checkpoints) -> list[Step | Group]:
    """A cheap step joins the group of its users if they all have the same one."""
    masks = _masks(program.steps)
    users: dict[Value, set[Step | None]] = collections.defaultdict(set)  # Each by its last step.
    for value in program.outputs:
        users[value].add(None)
    members: dict[Step, list[Step]] = {}
    for step in reversed(program.steps):
        last = None
        if is_cheap(step):
            ends = set().union(*(users[result] for result in step.results))
            if not ends:  # Dead, and it would split the group that makes its operands.
                continue
            last = (ends.pop() if len(ends) == 1 and step not in masks else None) or step
        members.setdefault(last or step, []).append(step)
        for operand in step.operands:
            users[operand].add(last)

    schedule: list[Step | Group] = []
    for steps in reversed(members.values()):
        steps.reverse()
        made = {result for step in steps for result in step.results}
        used = dict.fromkeys(operand for step in steps for operand in step.operands)
        # Literals with a `fill` stay inside, so that they are not saved.
        inputs = [x for x in used if x not in made and (x.literal is None or x.fill is None)]
        if is_cheap(steps[-1]) and _saves_memory(steps, inputs):
            schedule.append(Group(steps, inputs, checkpoints))
        else:
            schedule += steps
    return schedule


def _masks(steps: list[Step]) -> set[Step]:
    """Comparisons of values without a gradient. A dropout mask is smaller than its random bits."""
    inert: set[Value] = set()
    masks = set()
    for step in steps:
        if all(x in inert or not x.is_float or x.size == 1 for x in step.operands):
            inert.update(step.results)
            if step.name in COMPARISONS and _bytes(step.operands) > _bytes(step.results):
                masks.add(step)
    return masks


def _saves_memory(steps: list[Step], inputs: list[Value]) -> bool:
    """An estimate: which inputs will be differentiated is not known yet."""
    if not steps[-1].results[0].is_float or not any(value.is_float for value in inputs):
        return False
    saved = (
        x.size * (FP32 if step.rule is bind_with_fp32_tangents else x.dtype).itemsize
        for step in steps
        if not _is_linear(step)
        for x in step.operands
        if x.fill is None
    )
    return _bytes(inputs) < sum(saved)


def _is_linear(step: Step) -> bool:
    """Whether its derivative needs no array of its own size."""
    factors = {"mul": step.operands, "div": step.operands[1:]}.get(step.name, [])
    is_scaling = not step.rule and any(x.size == 1 or x.fill is not None for x in factors)
    return step.name in _LINEAR or is_scaling


def _bytes(values: list[Value]) -> int:
    return sum(value.size * value.dtype.itemsize for value in values)


def _common_prefix(steps: list[Step]) -> NameStack:
    prefix = steps[0].names
    for step in steps:
        while step.names.stack[: len(prefix)] != prefix.stack:
            prefix = prefix[:-1]
    return prefix


def _structure(steps: list[Step], inputs: list[Value]) -> Hashable:
    """Equal for groups that compute the same function under the same names."""
    values = inputs + [result for step in steps for result in step.results]
    positions = {value: position for position, value in enumerate(values)}

    def source(value: Value) -> Hashable:
        if value in positions:
            return positions[value]
        return value.dtype, value.aval, np.asarray(value.literal).tobytes()

    return tuple(
        (
            step.primitive,
            tuple(step.params.items()),
            tuple(map(source, step.operands)),
            step.is_widened,
            step.rule in _CHEAP_RULES and step.rule,
            step.names.stack,
            step.origin.ctx,
        )
        for step in steps
    )


def _checkpoint(steps: list[Step], inputs: list[Value]) -> Callable[..., Any]:
    def recomputed(*arrays: Any) -> list[Any]:
        env = dict(zip(inputs, arrays, strict=True))
        outer_names = source_info_util.current_name_stack()
        for step in steps:
            step.run(env, outer_names)
        return read(env, steps[-1].results)

    return jax.checkpoint(recomputed)
