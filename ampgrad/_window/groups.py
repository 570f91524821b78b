"""Runs one micro-batch's program on a group of them.

A value that differs between the micro-batches is *stacked*: its array has a leading axis for the
group. Each step takes the whole group before the next begins, so a weight is read once for all.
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
from ampgrad._jaxpr.primitives import COLLECTIVES, ELEMENTWISE, MOVEMENT, REDUCTIONS, names
from ampgrad._jaxpr.steps import Program, Step, Value, read
from ampgrad._window import attention

# `vmap` keeps the meaning and the cost of these. It would run both sides of a branch, and a kernel
# may have no rule for it, or a wrong one.
_MAPPABLE = (
    COLLECTIVES
    | ELEMENTWISE
    | MOVEMENT
    | REDUCTIONS
    | names("""
        conv_general_dilated cumlogsumexp cummax cummin cumprod cumsum device_put dot_general
        layout_constraint reduce_window_max reduce_window_min reduce_window_sum scatter scatter-add
        select_and_scatter_add sort tile top_k
    """)
)
# Under `vmap`, other generators draw all the group's numbers from its first key.
_RANDOM = names("random_bits random_clone random_fold_in random_split random_unwrap random_wrap")
_MAPPABLE_KEY = "key<fry>"


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Across(Step):
    """A sum over the group. Its rule gets all but the first `totals` operands stacked."""

    totals: int

    def run(self, env: dict[Value, Any], outer_names: Any) -> None:
        """For a group of one, which has no axis."""
        arrays = read(env, self.operands)
        with self.context(outer_names):
            arrays[self.totals :] = [_stack(x, 1) for x in arrays[self.totals :]]
        self.run_on(arrays, env, outer_names)


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class InTurn(Loop):
    """Runs its body for one micro-batch after another, and passes its carries along."""

    def bind(self, arrays: Sequence[Any], **changed_params: Any) -> Sequence[Any]:
        return self.body.run(arrays)


def in_turn(
    steps: Sequence[Step],
    outputs: Sequence[Value],
    at: Step,
    carried: dict[Value, Value] | None = None,
) -> InTurn:
    """`steps` as one. `carried` maps some of their inputs to the next values of these."""
    carried = carried or {}
    constants = [
        x for x in graph.find_inputs(steps, [*carried.values(), *outputs]) if x not in carried
    ]
    body = graph.clone(Program([*constants, *carried], {}, [*steps], [*carried.values(), *outputs]))
    results = [*(Value.typed(x.aval) for x in carried), *outputs]
    fields = lax.scan_p, {}, [*constants, *carried], results, at.names, at.origin
    return InTurn(*fields, body=body, constants=len(constants), carries=len(carried))


def isolate_unmappable(program: Program, stacked: Collection[Value]) -> Program:
    """A copy in which each step that `vmap` might change runs in turn."""

    def isolate(step: Step) -> Step:
        if isinstance(step, InTurn) or not any(x in stacked for x in step.results):
            return step
        if isinstance(step, Loop):
            return dataclasses.replace(step, body=isolate_unmappable(step.body, stacked))
        keys = {x.dtype.name for x in (*step.operands, *step.results) if _is_key(x)}
        is_random = step.name in _RANDOM and keys <= {_MAPPABLE_KEY}
        is_mappable = is_random or step.name in _MAPPABLE or is_barrier(step)
        return (
            step if is_mappable or attention.can_join(step) else in_turn([step], step.results, step)
        )

    return dataclasses.replace(program, steps=[*map(isolate, program.steps)])


def find_stacked(program: Program, sources: Iterable[Value]) -> set[Value]:
    return graph.find_dependents(program, sources, _stacked_results)


def run_group(
    program: Program,
    arrays: Sequence[Any],
    given: Sequence[bool],
    wanted: Sequence[bool],
    size: int,
) -> list[Any]:
    """`given` says which inputs are stacked, and `wanted` which outputs must be."""
    stacked = find_stacked(program, itertools.compress(program.inputs, given))
    env, outer_names = program.start(arrays), source_info_util.current_name_stack()
    users = graph.Graph(program)

    def is_mapped(step: Step) -> bool:
        return not (isinstance(step, Across | Loop) or is_barrier(step) or attention.can_join(step))

    for are_mapped, steps in itertools.groupby(program.steps, is_mapped):
        if are_mapped:
            _run_mapped([*steps], users, stacked, env, outer_names)
            continue
        for step in steps:
            operands, flags = read(env, step.operands), [x in stacked for x in step.operands]
            if isinstance(step, Across):
                needs = [index >= step.totals for index in range(len(flags))]
                with step.context(outer_names):
                    operands = _stack_where(needs, flags, operands, size)
                step.run_on(operands, env, outer_names)
            elif isinstance(step, Loop):
                run = _run_in_turn if isinstance(step, InTurn) else _run_loop
                with step.context(outer_names):
                    env.update(zip(step.results, run(step, operands, flags, size), strict=True))
            elif attention.can_join(step) and any(flags):
                with step.context(outer_names):
                    stacks = _stack_where([True] * len(flags), flags, operands, size)
                    env.update(zip(step.results, attention.run_joined(step, stacks), strict=True))
            else:
                step.run(env, outer_names)
    flags = [x in stacked for x in program.outputs]
    return _stack_where(wanted, flags, read(env, program.outputs), size)


def _run_mapped(
    steps: list[Step], users: graph.Graph, stacked: set[Value], env: dict[Value, Any], names: Any
) -> None:
    mapped = []
    for step in steps:
        if stacked.isdisjoint(step.results):
            step.run(env, names)
        else:
            mapped.append(step)
    inputs, outputs = graph.find_inputs(mapped), graph.find_outputs(mapped, users)
    if outputs:
        run = Program(inputs, {}, mapped, outputs).run
        axes = [0 if x in stacked else None for x in inputs]
        env.update(zip(outputs, jax.vmap(run, (axes,))(read(env, inputs)), strict=True))


def _run_loop(loop: Loop, arrays: list[Any], flags: list[bool], size: int) -> list[Any]:
    """The loop's own axis comes before the group's, so that each trip reads one block."""
    inside = graph.follow_loop(loop, flags, _stacked_results)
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
    constants, carries, _ = loop.split(arrays)
    stacks = {index: x for index, x in enumerate(constants) if flags[index]}

    def body(carries: list[Any], own: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        outputs = loop.body.run([*(own.get(i, x) for i, x in enumerate(constants)), *carries])
        return outputs[: loop.carries], outputs[loop.carries :]

    return [*itertools.chain(*lax.scan(body, carries, stacks, length=size))]


def _stacked_results(step: Step) -> Sequence[Value] | None:
    if isinstance(step, InTurn):
        return step.results[step.carries :]
    return () if isinstance(step, Across) else None


def _stack_where(
    wanted: Sequence[bool], flags: Sequence[bool], arrays: Sequence[Any], size: int
) -> list[Any]:
    entries = zip(wanted, flags, arrays, strict=True)
    return [_stack(x, size) if want and not flag else x for want, flag, x in entries]


def _stack(array: Any, size: int) -> Any:
    return lax.broadcast(array, (size,))


def _is_key(value: Value) -> bool:
    return value.dtype is not None and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
