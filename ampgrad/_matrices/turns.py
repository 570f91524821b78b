"""Orders a whole step by its deals, so that the temporaries of only a few are alive together.

Left alone, the compiler starts every transfer as early as it can, and holds all their buffers.
Here each deal takes three phases: what leads to it, the deal, and what follows from it. A barrier
keeps a phase from reading its arguments until the one before has stored its results.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.core
from jax import lax
from jax.extend import source_info_util

from ampgrad._base import axes, gate
from ampgrad._base.dataflow import is_in_scope
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.graph import Graph, find_reached, prune
from ampgrad._jaxpr.loops import derive, make_alias
from ampgrad._jaxpr.ops import Op, Program, Value, flatten, inline, read
from ampgrad._matrices.travel import count_dealt

# Deals of up to this many values for each owner overlap: one travels while another is stepped.
_MOST_OVERLAPPING = 2**26

_stage = jax.jit(gate.stage)  # So that leaves of one shape are traced once.


def run(step: Callable[[], Any]) -> Any:
    """Returns `step()`, computed in turns."""
    traced, results = jax.make_jaxpr(step, return_shape=True)()
    as_written = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    body = jax.make_jaxpr(as_written)(traced.consts)

    @jax.custom_jvp  # The turns lose the rules of the step's own custom derivatives.
    def in_turns(captured: list[Any]) -> list[Any]:
        return _run_body(body, captured)

    in_turns.defjvp(functools.partial(jax.jvp, as_written))
    return jax.tree.structure(results).unflatten(jax.jit(in_turns)([*traced.consts]))


def _run_body(body: Any, arrays: Sequence[Any]) -> list[Any]:
    program = prune(_open_calls(flatten(body)))
    graph, sizes = Graph(program), {op: count_dealt(op) for op in program.ops}
    env, names = program.make_env(arrays), source_info_util.current_name_stack()
    finished: list[Value] = []
    for ops in _assign_phases(program, graph, sizes):
        inputs = [x for op in ops for x in op.operands if sizes[op] or x not in graph.maker]
        if finished and (waiting := [x for x in dict.fromkeys(inputs) if _can_wait(x)]):
            env |= _tie({x: env[x] for x in (*finished, *waiting) if x in env})
            finished = []
        for op in ops:
            if op.name in control_flow.RULES and _holds_deals(op):
                op = dataclasses.replace(op, rule=_run_call)
            op.run(env, names)
        stored = (x for op in ops for x in op.results if sizes[op] or None in graph.users[x])
        finished += filter(_can_wait, stored)
    return read(env, program.outputs)


def _tie(arrays: dict[Value, Any]) -> dict[Value, Any]:
    """Passes the arrays through one barrier, less those that it would type as more varying."""
    most = max(map(axes.get_varying, arrays.values()), key=len)
    own = {value: x for value, x in arrays.items() if axes.get_varying(x) == most}
    return dict(zip(own, lax.optimization_barrier([*own.values()]), strict=True))


def _open_calls(program: Program) -> Program:
    """Takes apart the calls that would tie all params together: gates, and `gate.stage`."""
    new = dataclasses.replace(program, constants=dict(program.constants), ops=[])
    pending = program.ops[::-1]
    while pending:
        op = pending.pop()
        if op.name == "custom_jvp_call":
            inlined = Program([], new.constants, [], [])
            results = inline(inlined, op.params["call_jaxpr"], op.operands, op.names)
            aliases = map(make_alias, results, op.results, itertools.repeat(op))
            pending += reversed([*inlined.ops, *aliases])
        elif op.name == "cond" and is_in_scope(op.origin, gate.STAGE):
            plain, operands = control_flow.list_bodies(op)[-1]
            sources = inline(new, plain, operands, op.names)
            for source, result in zip(sources, op.results, strict=True):
                staged = derive(lax.copy_p, _stage, [source], result.aval, op)
                new.ops.append(dataclasses.replace(staged, results=[result]))
        else:
            new.ops.append(op)
    return new


def _run_call(op: Op, arrays: list[Any]) -> Sequence[Any]:
    return control_flow.RULES[op.name](_run_body, op, arrays)


def _holds_deals(op: Op) -> bool:
    bodies = () if count_dealt(op) else control_flow.list_bodies(op)
    inner = (x for body, _ in bodies for x in flatten(body).ops)
    return any(count_dealt(x) or (x.name in control_flow.BODIES and _holds_deals(x)) for x in inner)


def _can_wait(value: Value) -> bool:
    """Whether a value is an array in the device's memory, and more than a number."""
    return (
        value.size > 1 and not value.is_key and value.aval.memory_space == jax.memory.Space.Device
    )


def _makes_numbers(op: Op) -> bool:
    return all(x.size == 1 for x in op.results)


def _assign_phases(program: Program, graph: Graph, sizes: dict[Op, int]) -> list[list[Op]]:
    """Returns the ops of each phase, in an order in which they can run. Only deals have a size."""
    phase: dict[Op, int] = {}

    def list_ends(values: Iterable[Value]) -> list[int]:
        """Returns from which phase on each value is there, as far as that is settled."""
        return [phase[x] + bool(sizes[x]) for x in map(graph.maker.get, values) if x in phase]

    def put_before_users(ops: Sequence[Op]) -> None:
        for op in reversed(ops):
            users = (x for value in op.results for x in graph.users[value] if x in phase)
            if op not in phase and (starts := [phase[x] - bool(sizes[x]) for x in users]):
                phase[op] = min(starts)

    last, was_small = 0, False
    for op in program.ops:
        if size := sizes[op]:
            is_small = size <= _MOST_OVERLAPPING
            soonest = last + (1 if is_small and was_small else 3)
            last = phase[op] = max([soonest, *(x + 1 for x in list_ends(op.operands))])
            was_small = is_small
        elif ends := list_ends(op.operands):
            phase[op] = max(ends)
    needed = find_reached(program.ops, {op for op in program.ops if sizes[op]}, backward=True)
    # Other numbers, such as the overflow check's, come first, since every phase may need them.
    numbers = {op for op in {*program.ops} - needed - phase.keys() if _makes_numbers(op)}
    phase |= dict.fromkeys(numbers, 0)
    needed |= find_reached(program.ops, numbers, backward=True)
    put_before_users([op for op in program.ops if op in needed])
    # A momentum is stored one phase after a deal has read it, so that it need not be copied.
    for op in program.ops:
        makers = (graph.maker.get(x) for x in op.operands if x.size > 1)
        if op not in phase and (ends := [phase[x] + (x in needed) for x in makers if x in phase]):
            phase[op] = max(ends)
    put_before_users(program.ops)

    phases = collections.defaultdict(list)
    for op in program.ops:
        phase[op] = max([phase.get(op, 0), *list_ends(op.operands)])
        phases[phase[op]].append(op)
    return [phases[index] for index in sorted(phases)]
