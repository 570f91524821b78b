"""Moves sensitive operations on values that were traced in 16 bits to fp32.

The result is a program as if those operations had been written for fp32. A value is rounded to its
traced dtype only where an op, or the output, needs it so.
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
from ampgrad._autocast.matmuls import has_algorithm, is_layer
from ampgrad._autocast.policy import FOLLOWING, HAVE_BODIES, TAKE_ANY_FLOAT, Policy
from ampgrad._autocast.sums import FEW_TERMS
from ampgrad._autocast.survey import Survey
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.ops import FP32, HALF, Op, Program, Value, make_cast
from ampgrad._jaxpr.primitives import ARITHMETIC, LINEAR_COLLECTIVES, MATMULS, SCATTERED_SUMS


def widen_program(
    program: Program,
    survey: Survey,
    kept: Collection[Op],
    wide_inputs: Collection[Value],
    wide_outputs: Sequence[bool],
) -> Program:
    """Returns `program` with its sensitive 16-bit ops in fp32, and the casts that this takes.

    `kept` are the ops of fp32 regions. `wide_inputs` arrive in fp32, and the outputs that
    `wide_outputs` flags may leave so.
    """
    given = [*program.inputs, *program.outputs]
    if not (any(x.is_half for x in given) or any(map(_has_half, program.ops))):
        return program
    policy = survey.policy
    sensitive = {op for op in program.ops if _is_sensitive(op, policy, op in kept)}
    sensitive -= _find_cast_collectives(program.ops, kept)
    sensitive |= _find_long_chains(program, policy)
    chosen = sensitive | _find_feeders(program, sensitive, policy)
    chosen |= _find_loss_ops(program, sensitive, survey)
    followers = _find_followers(program.ops, chosen, survey)
    needless = _find_needless_roundings(program.ops, sensitive, kept)

    ops: list[Op] = []
    # The fp32 twin of each value that has one, those whose twin was never rounded, and those among
    # them that so far have nothing else.
    twins = {x: _make_twin(x) for x in wide_inputs}
    exact, only_wide = set(twins), set(twins)
    inputs = [twins.get(x, x) for x in program.inputs]

    def widen(value: Value, user: Op) -> Value:
        """Returns `value` in fp32, and casts it if that is its first such use."""
        if value.is_half and value not in twins:
            twins[value] = _make_twin(value)
            if value.literal is None:
                ops.append(make_cast(value, twins[value], user))
        return twins.get(value, value)

    def round_back(value: Value, user: Op) -> Value:
        """Returns `value` in its traced dtype, and casts it if so far it exists only in fp32."""
        if value in only_wide:
            only_wide.remove(value)
            ops.append(make_cast(twins[value], value, user))
        return value

    def widen_results(results: list[Value], among: Collection[Value]) -> list[Value]:
        """Returns `results`, with an fp32 twin for each 16-bit one that is in `among`."""
        made = {x: _make_twin(x) for x in among if x.is_half}
        twins.update(made)
        exact.update(made)
        only_wide.update(made)
        return [made.get(x, x) for x in results]

    for op in program.ops:
        follows = op in followers and not exact.isdisjoint(op.operands)
        if follows or op in needless or (op in chosen and _has_half(op)):
            op.operands = [widen(x, op) for x in op.operands]
            op.results = widen_results(op.results, op.results)
            op.params, op.is_widened = _widen_params(op), True
        elif op.name in control_flow.RULES:
            takes, gives = _choose_wide_ends(op, survey)
            pairs = zip(op.operands, takes, strict=True)
            op.operands = [widen(x, op) if is_wide else round_back(x, op) for x, is_wide in pairs]
            op.results = widen_results(op.results, gives)
        else:
            op.operands = [round_back(x, op) for x in op.operands]
        ops.append(op)

    # The interpreter casts those that have no twin, and inputs that no op has rounded.
    outputs = [
        twins.get(x, x) if is_wide or (x in only_wide and not ops) else x
        for x, is_wide in zip(program.outputs, wide_outputs, strict=True)
    ]
    outputs = [round_back(x, ops[-1]) if x in only_wide else x for x in outputs]
    return Program(inputs, program.constants, ops, outputs)


def _choose_wide_ends(call: Op, survey: Survey) -> tuple[list[bool], list[Value]]:
    """Returns whether a call takes each operand in fp32, and the results that it gives in fp32."""
    takes = [x in survey.unrounded for x in call.operands]
    gives = [x in survey.unrounded for x in call.results]
    carries = control_flow.locate_carries(call)
    first = len(takes) - len(carries) if call.name == "while" else carries.start
    takes[first : first + len(carries)] = gives[: len(carries)]
    if call.name == "shard_map" and not call.params["check_vma"]:
        # No op shows the sum over the devices that share an operand.
        axes = call.params["newly_manual_axes"]
        for index, spec in enumerate(call.params["in_specs"]):
            is_shared = not axes <= set(jax.tree.leaves(tuple(spec)))
            takes[index] |= is_shared and call.operands[index] in survey.learned
    return takes, [*itertools.compress(call.results, gives)]


def _has_half(op: Op) -> bool:
    return any(x.is_half for x in (*op.operands, *op.results))


def _make_twin(value: Value) -> Value:
    """Returns a new fp32 value that stands for a 16-bit one, with its literal if it has one."""
    twin = value.make_fp32_twin()
    if value.literal is not None:
        twin.literal = np.asarray(value.literal).astype(FP32)
        twin.fill = None if twin.literal.ndim else float(twin.literal)
    return twin


def _widen_params(op: Op) -> dict[str, Any]:
    """Returns the op's params, with fp32 in place of each 16-bit dtype."""
    changed: dict[str, Any] = {
        name: FP32
        for name in ("dtype", "new_dtype", "preferred_element_type")
        if op.params.get(name) is not None and op.params[name] in HALF
    }
    if op.name in SCATTERED_SUMS:
        zero, combine = FP32.type(0), lax.add if op.name == "scatter-add" else lax.sub
        changed["update_jaxpr"] = jax.make_jaxpr(combine)(zero, zero).jaxpr
    return op.params | changed


def _can_widen(op: Op, policy: Policy) -> bool:
    """Whether an op that was traced in 16 bits can take fp32 operands, and the policy lets it."""
    if op.name == "convert_element_type":
        return op.results[0].is_fp32
    if op.name == "custom_jvp_call":
        return recompute.is_cheap(op)
    return op.name in TAKE_ANY_FLOAT and op.name not in policy.half


def _is_sensitive(op: Op, policy: Policy, is_kept: bool) -> bool:
    """Whether an op must run in fp32: 16 bits would spoil it, or it lies in an fp32 region."""
    if op.name in MATMULS:
        return (is_kept or not is_layer(op)) and not has_algorithm(op.params)
    if is_kept and op.name in HAVE_BODIES:
        return True
    if not _can_widen(op, policy):
        return False
    if is_kept:
        return True
    if op.name == "custom_jvp_call":
        return not op.inner_primitives.isdisjoint(policy.sensitive)
    is_square = op.name == "mul" and op.operands[0] is op.operands[1]
    return is_square or op.name in policy.sensitive


def _find_cast_collectives(ops: Sequence[Op], kept: Collection[Op]) -> set[Op]:
    """Returns the collectives whose operands were just cast down from fp32.

    Whoever casts an array just before it is sent asks for a 16-bit message.
    """
    casts = {
        op.results[0] for op in ops if op.name == "convert_element_type" and op.operands[0].is_fp32
    }
    sums = {x for op in ops if op.name == "reduce_sum" for x in op.results}
    casts -= {x for op in ops if not sums.isdisjoint(op.operands) for x in op.results}
    collectives = (op for op in ops if op.name in LINEAR_COLLECTIVES and op not in kept)
    return {op for op in collectives if casts.issuperset(op.operands)}


def _find_long_chains(program: Program, policy: Policy) -> set[Op]:
    """Returns the additions that form a long sum, as a Python loop writes one.

    A value with other uses ends a chain, so a residual stream is none.
    """
    uses = collections.Counter(x for op in program.ops for x in op.operands)
    chains: dict[Value, list[Op]] = {}
    for op in program.ops:
        if op.name in ("add", "add_any", "sub") and op.name not in policy.reclassed:
            parts = [chains.pop(x) for x in op.operands if x in chains and uses[x] == 1]
            chain = chains[op.results[0]] = parts.pop(0) if parts else []
            chain += [*itertools.chain(*parts), op]
    return {op for chain in chains.values() if len(chain) >= FEW_TERMS for op in chain}


def _find_feeders(program: Program, sensitive: set[Op], policy: Policy) -> set[Op]:
    """Returns the arithmetic and the masks that only lead to a sensitive op, as in `sum(x * y)`.

    A value with other uses is left alone, or a whole residual stream would move to fp32.
    """
    leading, others, feeders = set(), set(program.outputs), set()
    for op in reversed(program.ops):
        results = op.results
        leads = op.name in FOLLOWING and leading.issuperset(results) and others.isdisjoint(results)
        (leading if leads or op in sensitive else others).update(op.operands)
        if (
            leads
            and op.name not in policy.reclassed
            and (op.name in ARITHMETIC or _is_overflowing_cast(op))
        ):
            feeders.add(op)
    return feeders


def _is_overflowing_cast(op: Op) -> bool:
    """Whether an op casts a constant to a dtype that cannot hold it, such as -1e9 to fp16."""
    if op.name != "convert_element_type" or not op.results[0].is_half:
        return False
    return float(jnp.finfo(op.results[0].dtype).max) < abs(op.operands[0].fill or 0) < math.inf


def _find_loss_ops(program: Program, sensitive: set[Op], survey: Survey) -> set[Op]:
    """Returns the 16-bit ops after the last layer that lead to an fp32 value.

    That includes picks, so that the logits' gradient is complete before it is rounded.
    """
    policy, leading, found = survey.policy, set(), set()
    for op in reversed(program.ops):
        if op in sensitive:
            leading.update(op.operands)
        elif not _has_half(op) or op.name in policy.reclassed or op.name in LINEAR_COLLECTIVES:
            continue
        elif any(x in leading or x.is_fp32 for x in op.results) or (
            op.name in ARITHMETIC and op.results[0] in survey.unrounded
        ):
            if op.name == "convert_element_type":  # The user may mean to round.
                can_widen = op.results[0].is_fp32 or (
                    op.operands[0] not in survey.learned and not op.operands[0].is_quantized
                )
            elif op.name == "custom_jvp_call":
                can_widen = MATMULS.isdisjoint(op.inner_primitives)
            else:
                can_widen = _can_widen(op, policy)
            if can_widen and all(map(survey.is_last, op.results)):
                leading.update(op.operands)
                found.add(op)
    return found


def _find_followers(ops: Sequence[Op], chosen: set[Op], survey: Survey) -> set[Op]:
    """Returns the ops that run in fp32 if one of their operands does.

    One that only moves or selects values does so on the way to more arithmetic, but not on the way
    to a matmul: that would widen a whole cache for the sake of one new entry.
    """
    computed_on, followers = set(), set()
    for op in reversed(ops):
        if op not in chosen and not _can_widen(op, survey.policy):
            continue
        only_moves = op.name in FOLLOWING - ARITHMETIC and any(x.is_half for x in op.results)
        is_wanted = any(x in computed_on or x in survey.unrounded for x in op.results)
        if op in chosen or not only_moves or is_wanted:
            followers.add(op)
            computed_on.update(op.operands)
    return followers


def _find_needless_roundings(
    ops: Sequence[Op], sensitive: set[Op], kept: Collection[Op]
) -> set[Op]:
    """Returns the casts to 16 bits that only undo a cast up, as at the end of `jnp.sum`.

    Any other cast to 16 bits may be meant to round, and stays.
    """
    from_half, computed, needless = set(), set(), set()
    for op in ops:
        if op.name == "convert_element_type" and op.results[0].is_half:
            (source,) = op.operands
            is_given = not source.is_float or source.fill is not None
            if source in computed or (is_given and op in kept):
                needless.add(op)
            continue
        ours = [x for x in op.operands if x.is_half or x in from_half]
        others = [x for x in op.operands if x.is_float and x not in ours and x.size > 1]
        if ours and not others and op.name in TAKE_ANY_FLOAT:
            results = [x for x in op.results if x.is_fp32]
            from_half.update(results)
            if op in sensitive or not computed.isdisjoint(ours):
                computed.update(results)
    return needless
