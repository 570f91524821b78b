"""Moves sensitive operations on values that were traced in 16 bits to fp32.

The result is a program as if those operations had been written for fp32. A value is rounded to its
traced dtype only where a step, or the output, needs it so.
"""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ampgrad._autocast import recompute
from ampgrad._autocast.matmuls import is_sum_of_products, names_an_algorithm
from ampgrad._autocast.policy import FOLLOWING, HAVE_BODIES, TAKE_ANY_FLOAT, Policy
from ampgrad._base.dataflow import nested_equations
from ampgrad._jaxpr.primitives import ARITHMETIC, MATMULS
from ampgrad._jaxpr.steps import FP32, HALF, Program, Step, Value, cast


def widened(program: Program, policy: Policy, kept: Collection[Step], *, ends: bool) -> Program:
    """`kept` are the steps of fp32 regions. With `ends`, inputs and outputs are widened too."""
    given = [*program.inputs, *program.outputs]
    if not (any(x.is_half for x in given) or any(map(_has_half, program.steps))):
        return program
    sensitive = {step for step in program.steps if _is_sensitive(step, policy, step in kept)}
    chosen = sensitive | _feeders(program, sensitive, policy)
    followers = _followers(program.steps, chosen, policy)
    needless = _needless_roundings(program.steps, sensitive, kept)

    steps: list[Step] = []
    # The fp32 twin of each value that has one, those whose twin was never rounded, and those among
    # them that so far have nothing else.
    twins = {x: _twin(x) for x in program.inputs if ends and x.is_half}
    exact, only_wide = set(twins), set(twins)
    inputs = [twins.get(x, x) for x in program.inputs]

    def wide(value: Value, user: Step) -> Value:
        if value.is_half and value not in twins:
            twins[value] = _twin(value)
            if value.literal is None:
                steps.append(cast(value, twins[value], user))
        return twins.get(value, value)

    def rounded(value: Value, user: Step) -> Value:
        if value in only_wide:
            only_wide.remove(value)
            steps.append(cast(twins[value], value, user))
        return value

    for step in program.steps:
        follows = step in followers and not exact.isdisjoint(step.operands)
        if follows or step in needless or (step in chosen and _has_half(step)):
            step.operands = [wide(x, step) for x in step.operands]
            made = {x: _twin(x) for x in step.results if x.is_half}
            twins.update(made)
            exact.update(made)
            only_wide.update(made)
            step.results = [made.get(x, x) for x in step.results]
            step.params, step.is_widened = _for_fp32(step), True
        else:
            step.operands = [rounded(x, step) for x in step.operands]
        steps.append(step)

    if ends:  # The interpreter casts those that have no twin.
        outputs = [twins.get(x, x) for x in program.outputs]
    else:
        outputs = [rounded(x, steps[-1]) if x in only_wide else x for x in program.outputs]
    return Program(inputs, program.constants, steps, outputs)


def _has_half(step: Step) -> bool:
    return any(x.is_half for x in (*step.operands, *step.results))


def _twin(value: Value) -> Value:
    twin = Value.typed(value.aval.update(dtype=FP32, weak_type=False))
    if value.literal is not None:
        twin.literal = np.asarray(value.literal).astype(FP32)
        twin.fill = None if twin.literal.ndim else float(twin.literal)
    return twin


def _for_fp32(step: Step) -> dict[str, Any]:
    changed: dict[str, Any] = {
        name: FP32
        for name in ("dtype", "new_dtype", "preferred_element_type")
        if step.params.get(name) is not None and step.params[name] in HALF
    }
    if step.name == "scatter-add":
        zero = FP32.type(0)
        changed["update_jaxpr"] = jax.make_jaxpr(lax.add)(zero, zero).jaxpr
    return step.params | changed


def _can_widen(step: Step, policy: Policy) -> bool:
    """Outside a region."""
    if step.name == "convert_element_type":
        return step.results[0].is_fp32
    if step.name == "custom_jvp_call":
        return recompute.is_cheap(step)
    return step.name in TAKE_ANY_FLOAT and step.name not in policy.half


def _is_sensitive(step: Step, policy: Policy, is_kept: bool) -> bool:
    if step.name in MATMULS:
        shapes = [x.aval.shape for x in step.operands]
        is_wanted = is_kept or is_sum_of_products(step.name, step.params, shapes)
        return is_wanted and not names_an_algorithm(step.params)
    if is_kept and step.name in HAVE_BODIES:
        return True
    if not _can_widen(step, policy):
        return False
    if is_kept:
        return True
    if step.name == "custom_jvp_call":
        inner = {eqn.primitive.name for eqn in nested_equations(step.params)}
        return not inner.isdisjoint(policy.sensitive)
    is_square = step.name == "mul" and step.operands[0] is step.operands[1]
    return is_square or step.name in policy.sensitive


def _feeders(program: Program, sensitive: set[Step], policy: Policy) -> set[Step]:
    """Arithmetic that only leads to a sensitive step, as in `sum(x * y)`.

    A value with other uses is left alone, or a whole residual stream would move to fp32.
    """
    uses = collections.Counter(x for step in program.steps for x in set(step.operands))
    uses.update(program.outputs)
    leading, feeders = set(), set()
    for step in reversed(program.steps):
        leads = step.name in FOLLOWING and leading.issuperset(step.results)
        if leads or step in sensitive:
            leading.update(x for x in step.operands if uses[x] == 1)
        if leads and step.name in ARITHMETIC and step.name not in policy.moved:
            feeders.add(step)
    return feeders


def _followers(steps: Sequence[Step], chosen: set[Step], policy: Policy) -> set[Step]:
    """Steps that run in fp32 if an operand does.

    One that only moves or selects values does so on the way to more arithmetic, but not on the
    way to a matmul: that would widen a whole cache for the sake of one new entry.
    """
    computed_on, followers = set(), set()
    for step in reversed(steps):
        if step not in chosen and not _can_widen(step, policy):
            continue
        only_moves = step.name in FOLLOWING - ARITHMETIC and any(x.is_half for x in step.results)
        if step in chosen or not only_moves or not computed_on.isdisjoint(step.results):
            followers.add(step)
            computed_on.update(step.operands)
    return followers


def _needless_roundings(
    steps: Sequence[Step], sensitive: set[Step], kept: Collection[Step]
) -> set[Step]:
    """`jnp.sum` and its like cast 16-bit values up, and their result down again.

    Any other cast to 16 bits may be meant to round, and stays.
    """
    from_half, computed, needless = set(), set(), set()
    for step in steps:
        if step.name == "convert_element_type" and step.results[0].is_half:
            (source,) = step.operands
            is_given = not source.is_float or source.fill is not None
            if source in computed or (is_given and step in kept):
                needless.add(step)
            continue
        ours = [x for x in step.operands if x.is_half or x in from_half]
        others = [x for x in step.operands if x.is_float and x not in ours and x.size > 1]
        if ours and not others and step.name in TAKE_ANY_FLOAT:
            results = [x for x in step.results if x.is_fp32]
            from_half.update(results)
            if step in sensitive or not computed.isdisjoint(ours):
                computed.update(results)
    return needless
