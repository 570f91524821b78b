"""Moves sensitive operations on values that were traced in 16 bits to fp32.

The result is a program as if those operations had been written for fp32. A value is rounded to its
traced dtype only where a step, or the output, needs it so.
"""

import collections
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._autocast import recompute
from ampgrad._autocast.matmuls import is_layer, names_an_algorithm
from ampgrad._autocast.policy import FOLLOWING, HAVE_BODIES, TAKE_ANY_FLOAT, Policy
from ampgrad._autocast.sums import FEW_TERMS
from ampgrad._autocast.survey import Survey
from ampgrad._base.dataflow import nested_equations
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.primitives import ARITHMETIC, LINEAR_COLLECTIVES, MATMULS, SCATTERED_SUMS
from ampgrad._jaxpr.steps import FP32, HALF, Program, Step, Value, cast


def widened(
    program: Program,
    survey: Survey,
    kept: Collection[Step],
    wide_inputs: Collection[Value],
    wide_outputs: Sequence[bool],
) -> Program:
    """`kept` are the steps of fp32 regions. The `wide_` ends come and go in fp32."""
    given = [*program.inputs, *program.outputs]
    if not (any(x.is_half for x in given) or any(map(_has_half, program.steps))):
        return program
    policy = survey.policy
    sensitive = {step for step in program.steps if _is_sensitive(step, policy, step in kept)}
    sensitive -= _collectives_of_casts(program.steps, kept)
    sensitive |= _long_chains(program, policy)
    chosen = sensitive | _feeders(program, sensitive, policy)
    chosen |= _loss_steps(program, sensitive, survey)
    followers = _followers(program.steps, chosen, survey)
    needless = _needless_roundings(program.steps, sensitive, kept)

    steps: list[Step] = []
    # The fp32 twin of each value that has one, those whose twin was never rounded, and those among
    # them that so far have nothing else.
    twins = {x: _twin(x) for x in wide_inputs}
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

    def made_wide(results: list[Value], among: Collection[Value]) -> list[Value]:
        made = {x: _twin(x) for x in among if x.is_half}
        twins.update(made)
        exact.update(made)
        only_wide.update(made)
        return [made.get(x, x) for x in results]

    for step in program.steps:
        follows = step in followers and not exact.isdisjoint(step.operands)
        if follows or step in needless or (step in chosen and _has_half(step)):
            step.operands = [wide(x, step) for x in step.operands]
            step.results = made_wide(step.results, step.results)
            step.params, step.is_widened = _for_fp32(step), True
        elif step.name in control_flow.RULES:
            takes, gives = _wide_ends(step, survey)
            pairs = zip(step.operands, takes, strict=True)
            step.operands = [wide(x, step) if is_wide else rounded(x, step) for x, is_wide in pairs]
            step.results = made_wide(step.results, gives)
        else:
            step.operands = [rounded(x, step) for x in step.operands]
        steps.append(step)

    # The interpreter casts those that have no twin, and inputs that no step has rounded.
    outputs = [
        twins.get(x, x) if is_wide or (x in only_wide and not steps) else x
        for x, is_wide in zip(program.outputs, wide_outputs, strict=True)
    ]
    outputs = [rounded(x, steps[-1]) if x in only_wide else x for x in outputs]
    return Program(inputs, program.constants, steps, outputs)


def _wide_ends(call: Step, survey: Survey) -> tuple[list[bool], list[Value]]:
    """Whether a call takes each operand in fp32, and the results that it gives so."""
    takes = [x in survey.unrounded for x in call.operands]
    gives = [x in survey.unrounded for x in call.results]
    carries = control_flow.carries(call)
    first = len(takes) - len(carries) if call.name == "while" else carries.start
    takes[first : first + len(carries)] = gives[: len(carries)]
    if call.name == "shard_map" and not call.params["check_vma"]:
        # No step shows the sum over the devices that share an operand.
        axes = call.params["newly_manual_axes"]
        for index, spec in enumerate(call.params["in_specs"]):
            is_shared = not axes <= set(jax.tree.leaves(tuple(spec)))
            takes[index] |= is_shared and call.operands[index] in survey.learned
    return takes, [*itertools.compress(call.results, gives)]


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
    if step.name in SCATTERED_SUMS:
        zero, combine = FP32.type(0), lax.add if step.name == "scatter-add" else lax.sub
        changed["update_jaxpr"] = jax.make_jaxpr(combine)(zero, zero).jaxpr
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
        return (is_kept or not is_layer(step)) and not names_an_algorithm(step.params)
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


def _collectives_of_casts(steps: Sequence[Step], kept: Collection[Step]) -> set[Step]:
    """Whoever casts an array just before it is sent asks for a 16-bit message."""
    casts = {
        step.results[0]
        for step in steps
        if step.name == "convert_element_type" and step.operands[0].is_fp32
    }
    sums = {x for step in steps if step.name == "reduce_sum" for x in step.results}
    casts -= {x for step in steps if not sums.isdisjoint(step.operands) for x in step.results}
    collectives = (step for step in steps if step.name in LINEAR_COLLECTIVES and step not in kept)
    return {step for step in collectives if casts.issuperset(step.operands)}


def _long_chains(program: Program, policy: Policy) -> set[Step]:
    """The additions of a Python loop's sum. A value with other uses, as a residual is, ends one."""
    uses = collections.Counter(x for step in program.steps for x in step.operands)
    chains: dict[Value, list[Step]] = {}
    for step in program.steps:
        if step.name in ("add", "add_any", "sub") and step.name not in policy.moved:
            parts = [chains.pop(x) for x in step.operands if x in chains and uses[x] == 1]
            chain = chains[step.results[0]] = parts.pop(0) if parts else []
            chain += [*itertools.chain(*parts), step]
    return {step for chain in chains.values() if len(chain) >= FEW_TERMS for step in chain}


def _feeders(program: Program, sensitive: set[Step], policy: Policy) -> set[Step]:
    """Arithmetic that only leads to a sensitive step, as in `sum(x * y)`, and masks for it.

    A value with other uses is left alone, or a whole residual stream would move to fp32.
    """
    leading, others, feeders = set(), set(program.outputs), set()
    for step in reversed(program.steps):
        results = step.results
        leads = (
            step.name in FOLLOWING and leading.issuperset(results) and others.isdisjoint(results)
        )
        (leading if leads or step in sensitive else others).update(step.operands)
        if (
            leads
            and step.name not in policy.moved
            and (step.name in ARITHMETIC or _overflows(step))
        ):
            feeders.add(step)
    return feeders


def _overflows(step: Step) -> bool:
    """Whether it casts a number such as -1e9 to fp16."""
    if step.name != "convert_element_type" or not step.results[0].is_half:
        return False
    return float(jnp.finfo(step.results[0].dtype).max) < abs(step.operands[0].fill or 0) < math.inf


def _loss_steps(program: Program, sensitive: set[Step], survey: Survey) -> set[Step]:
    """After the last layer, all that leads to fp32.

    That includes picks, so that the logits' gradient is complete before it is rounded.
    """
    policy, leading, found = survey.policy, set(), set()
    for step in reversed(program.steps):
        if step in sensitive:
            leading.update(step.operands)
        elif not _has_half(step) or step.name in policy.moved or step.name in LINEAR_COLLECTIVES:
            continue
        elif any(x in leading or x.is_fp32 for x in step.results) or (
            step.name in ARITHMETIC and step.results[0] in survey.unrounded
        ):
            if step.name == "convert_element_type":  # The user may mean to round.
                can_widen = step.results[0].is_fp32 or (
                    step.operands[0] not in survey.learned and not step.operands[0].is_quantized
                )
            elif step.name == "custom_jvp_call":
                can_widen = MATMULS.isdisjoint(
                    x.primitive.name for x in nested_equations(step.params)
                )
            else:
                can_widen = _can_widen(step, policy)
            if can_widen and all(map(survey.is_last, step.results)):
                leading.update(step.operands)
                found.add(step)
    return found


def _followers(steps: Sequence[Step], chosen: set[Step], survey: Survey) -> set[Step]:
    """Steps that run in fp32 if an operand does.

    One that only moves or selects values does so on the way to more arithmetic, but not on the
    way to a matmul: that would widen a whole cache for the sake of one new entry.
    """
    computed_on, followers = set(), set()
    for step in reversed(steps):
        if step not in chosen and not _can_widen(step, survey.policy):
            continue
        only_moves = step.name in FOLLOWING - ARITHMETIC and any(x.is_half for x in step.results)
        is_wanted = any(x in computed_on or x in survey.unrounded for x in step.results)
        if step in chosen or not only_moves or is_wanted:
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
