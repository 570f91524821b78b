"""Runs one micro-batch's program on a group of them.

A value that differs between the micro-batches is *stacked*: its array has a leading axis for the
group. Each op takes the whole group before the next begins, so a weight is read once for all.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from ampgrad._jaxpr import graph
from ampgrad._jaxpr.loops import Loop, is_barrier
from ampgrad._jaxpr.ops import Op, Program, Value, read
from ampgrad._jaxpr.primitives import COLLECTIVES, ELEMENTWISE, MOVEMENT, REDUCTIONS, parse_names
from ampgrad._window import attention

# `vmap` keeps the meaning and the cost of these. It would run both sides of a branch, and a kernel
# may have no rule for it, or a wrong one.
_MAPPABLE = (
    COLLECTIVES
    | ELEMENTWISE
    | MOVEMENT
    | REDUCTIONS
    | parse_names("""
        conv_general_dilated cumlogsumexp cummax cummin cumprod cumsum device_put dot_general
        eight_bit_dot layout_constraint reduce_window_max reduce_window_min reduce_window_sum
        scatter scatter-add select_and_scatter_add sort tile top_k
    """)
)
# Under `vmap`, other generators draw all the group's numbers from its first key.
_RANDOM = parse_names(
    "random_bits random_clone random_fold_in random_split random_unwrap random_wrap"
)
_MAPPABLE_KEY = "key<fry>"


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Across(Op):
    """An op that sums over the group. Its rule gets all but the first `totals` operands stacked."""

    totals: int

    def run(self, env: dict[Value, Any], outer_names: Any) -> None:
        """Runs it for a group of one micro-batch, whose arrays first get the group's axis."""
        arrays = read(env, self.operands)
        with self.restore_context(outer_names):
            arrays[self.totals :] = [_stack(x, 1) for x in arrays[self.totals :]]
        self.run_on(arrays, env, outer_names)


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class InTurn(Loop):
    """An op that runs its body for one micro-batch after another, and passes its carries along."""

    def bind(self, arrays: Sequence[Any], **changed_params: Any) -> Sequence[Any]:
        return self.body.run(arrays)


def wrap_in_turn(
    ops: Sequence[Op],
    outputs: Sequence[Value],
    at: Op,
    carried: dict[Value, Value] | None = None,
) -> InTurn:
    """Returns one `InTurn` op that runs `ops` and gives `outputs`.

    `carried` maps some of their inputs to the values that the next micro-batch gets for them.
    """
    carried = carried or {}
    constants = [
        x for x in graph.find_inputs(ops, [*carried.values(), *outputs]) if x not in carried
    ]
    body = graph.clone(Program([*constants, *carried], {}, [*ops], [*carried.values(), *outputs]))
    results = [*(Value.from_aval(x.aval) for x in carried), *outputs]
    fields = lax.scan_p, {}, [*constants, *carried], results, at.names, at.origin
    return InTurn(*fields, body=body, constants=len(constants), carries=len(carried))


def isolate_unmappable(program: Program, stacked: Collection[Value]) -> Program:
    """Returns a copy of `program` in which each op that `vmap` might change runs in turn."""

    def isolate(op: Op) -> Op:
        if isinstance(op, InTurn) or not any(x in stacked for x in op.results):
            return op
        if isinstance(op, Loop):
            return dataclasses.replace(op, body=isolate_unmappable(op.body, stacked))
        keys = {x.dtype.name for x in (*op.operands, *op.results) if x.is_key}
        is_random = op.name in _RANDOM and keys <= {_MAPPABLE_KEY}
        is_mappable = is_random or op.name in _MAPPABLE or is_barrier(op)
        return op if is_mappable or attention.can_join(op) else wrap_in_turn([op], op.results, op)

    return dataclasses.replace(program, ops=[*map(isolate, program.ops)])


def find_stacked(program: Program, sources: Iterable[Value]) -> set[Value]:
    """Returns the values that are stacked if `sources` are."""
    return graph.find_dependents(program, sources, _find_stacked_results)


def run_group(
    program: Program,
    arrays: Sequence[Any],
    given: Sequence[bool],
    wanted: Sequence[bool],
    size: int,
) -> list[Any]:
    """Runs `program` on a group of `size` micro-batches, and returns its outputs.

    `given` says which inputs are stacked, and `wanted` which outputs must be.
    """
    stacked = find_stacked(program, itertools.compress(program.inputs, given))
    env, outer_names = program.make_env(arrays), source_info_util.current_name_stack()
    users = graph.Graph(program)

    def is_mapped(op: Op) -> bool:
        return not (isinstance(op, Across | Loop) or is_barrier(op) or attention.can_join(op))

    for are_mapped, ops in itertools.groupby(program.ops, is_mapped):
        if are_mapped:
            _run_mapped([*ops], users, stacked, env, outer_names)
            continue
        for op in ops:
            operands, flags = read(env, op.operands), [x in stacked for x in op.operands]
            if isinstance(op, Across):
                needs = [index >= op.totals for index in range(len(flags))]
                with op.restore_context(outer_names):
                    operands = _stack_where(needs, flags, operands, size)
                op.run_on(operands, env, outer_names)
            elif isinstance(op, Loop):
                run = _run_in_turn if isinstance(op, InTurn) else _run_loop
                with op.restore_context(outer_names):
                    env.update(zip(op.results, run(op, operands, flags, size), strict=True))
            elif attention.can_join(op) and any(flags):
                with op.restore_context(outer_names):
                    stacks = _stack_where([True] * len(flags), flags, operands, size)
                    env.update(zip(op.results, attention.run_joined(op, stacks), strict=True))
            else:
                op.run(env, outer_names)
    flags = [x in stacked for x in program.outputs]
    return _stack_where(wanted, flags, read(env, program.outputs), size)


def _run_mapped(
    ops: list[Op], users: graph.Graph, stacked: set[Value], env: dict[Value, Any], names: Any
) -> None:
    """Runs consecutive ops on `env`: once if they are shared, and else under one `vmap`."""
    mapped = []
    for op in ops:
        if stacked.isdisjoint(op.results):
            op.run(env, names)
        else:
            mapped.append(op)
    inputs, outputs = graph.find_inputs(mapped), graph.find_outputs(mapped, users)
    if outputs:
        run = Program(inputs, {}, mapped, outputs).run
        axes = [0 if x in stacked else None for x in inputs]
        env.update(zip(outputs, jax.vmap(run, (axes,))(read(env, inputs)), strict=True))


def _run_loop(loop: Loop, arrays: list[Any], flags: list[bool], size: int) -> list[Any]:
    """Runs a scan with the whole group in each trip. `flags` says which operands are stacked.

    The loop's own axis comes before the group's, so that each trip reads one block.
    """
    inside = graph.follow_loop(loop, flags, _find_stacked_results)
    given = [x in inside for x in loop.body.inputs]
    wanted = [*loop.split(given)[1], *(x in inside for x in loop.body.outputs[loop.carries :])]

    def swap(arrays: Sequence[Any], flags: Sequence[bool], first: int) -> list[Any]:
        pairs = enumerate(zip(arrays, flags, strict=True))
        return [
            jnp.swapaxes(x, 0, 1) if flag and index >= first else x for index, (x, flag) in pairs
        ]

    arrays = swap(_stack_where(given, flags, arrays, size), given, loop.constants + loop.carries)
    run_body = functools.partial(run_group, loop.body, given=given, wanted=wanted, size=size)
    return swap(loop.scan(run_body, arrays), wanted, loop.carries)


def _run_in_turn(loop: Loop, arrays: list[Any], flags: list[bool], size: int) -> list[Any]:
    """Runs an `InTurn` as a scan over the group. `flags` says which operands are stacked."""
    constants, carries, _ = loop.split(arrays)
    stacks = {index: x for index, x in enumerate(constants) if flags[index]}

    def body(carries: list[Any], own: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        outputs = loop.body.run([*(own.get(i, x) for i, x in enumerate(constants)), *carries])
        return outputs[: loop.carries], outputs[loop.carries :]

    return [*itertools.chain(*lax.scan(body, carries, stacks, length=size))]


def _find_stacked_results(op: Op) -> Sequence[Value] | None:
    """Returns the stacked results of an `InTurn` or an `Across`, and `None` for any other op."""
    if isinstance(op, InTurn):
        return op.results[op.carries :]
    return () if isinstance(op, Across) else None


def _stack_where(
    wanted: Sequence[bool], flags: Sequence[bool], arrays: Sequence[Any], size: int
) -> list[Any]:
    """Adds the group's axis to each array that is `wanted` stacked and, by `flags`, is not yet."""
    entries = zip(wanted, flags, arrays, strict=True)
    return [_stack(x, size) if want and not flag else x for want, flag, x in entries]


def _stack(array: Any, size: int) -> Any:
    return lax.broadcast(array, (size,))
