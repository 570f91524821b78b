"""Takes the state that passes between micro-batches out of a group's way.

Batch statistics are only written, so their updates can run in turn after the group. A dropout
counter is read, but its next value is cheap, so all of its values can be made before the group.
"""

import dataclasses
from collections.abc import Sequence

from jax.extend.core import unmapped_aval

from ampgrad._jaxpr import graph
from ampgrad._jaxpr.loops import Loop, walk
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.primitives import MATMULS
from ampgrad._window.groups import wrap_in_turn
from ampgrad._window.notes import CannotRewrite


def carry_state(program: Program, count: int, sums: int) -> Program:
    """Returns `program` with its state made in turn, before and after the ops that run together.

    The first `count` inputs and outputs are the state, and the last `sums` outputs are sums.
    """
    following = dict(zip(program.inputs[:count], program.outputs, strict=False))
    written = _find_only_written(program, following, program.outputs[len(program.outputs) - sums :])
    read = {x: new for x, new in following.items() if x not in written}
    first = {x: Value.from_aval(x.aval) for x in following}  # Before and after the whole group.
    last: dict[Value, Value] = {}

    def pass_along(ops: list[Op], outputs: list[Value], state: dict[Value, Value]) -> Op:
        loop = wrap_in_turn(ops, outputs, program.ops[0], state)
        loop.operands[loop.constants :] = [first[x] for x in state]
        last.update(zip(state, loop.results, strict=False))
        return loop

    early = graph.prune(dataclasses.replace(program, outputs=[*read.values()])).ops
    if _has_matmuls(early):
        raise CannotRewrite("a micro-batch reads model state that the one before it computes")
    program = _split_loops(program, graph.find_dependents(program, written))
    dependents = graph.find_dependents(program, written)
    main = [op for op in program.ops if dependents.isdisjoint(op.results)]
    late = [op for op in program.ops if not dependents.isdisjoint(op.results)]
    others = [x for x in dict.fromkeys(program.outputs[count:]) if x in dependents]
    ops = [pass_along(early, [*read], read), *main, pass_along(late, others, written)]
    inputs = [*first.values(), *program.inputs[count:]]
    outputs = [*(last[x] for x in following), *program.outputs[count:]]
    return graph.prune(Program(inputs, program.constants, graph.sort(ops), outputs))


def _find_only_written(
    program: Program, following: dict[Value, Value], sums: Sequence[Value]
) -> dict[Value, Value]:
    """Returns the entries of `following` on which no gradient, matmul, carry or read state depends.

    `following` maps each input of the state to its next value.
    """
    read = [*sums]
    for op in program.ops:
        if type(op) is Loop:
            read += op.results[: op.carries]
        elif isinstance(op, Loop) or _has_matmuls([op]):
            read += op.operands
    while True:
        needed = graph.find_needed(program, read)
        again = [new for x, new in following.items() if x in needed and new not in needed]
        if not again:
            return {x: new for x, new in following.items() if x not in needed}
        read += again


def _split_loops(program: Program, dependents: set[Value]) -> Program:
    """Moves the `dependents` in each scan's body to a second scan, which runs after the first.

    So scanned layers update their statistics from the means that the first scan has stacked.
    """
    ops = []
    for op in program.ops:
        if type(op) is not Loop or dependents.isdisjoint(op.results):
            ops.append(op)
            continue
        late = [x for x in op.body.ops if not dependents.isdisjoint(x.results)]
        pairs = [*zip(op.results, op.body.outputs, strict=True)]
        updates = {result: output for result, output in pairs if result in dependents}
        outside = dict(zip(op.body.inputs, op.operands, strict=True))
        used = graph.find_inputs(late, [*updates.values()])
        constants = [x for x in op.split(op.body.inputs)[0] if x in used]
        stacks = {x: outside[x] for x in op.split(op.body.inputs)[2] if x in used}
        made = {x: _make_stack(x, op) for x in used if x not in constants and x not in stacks}
        kept = [pair for pair in pairs if pair[0] not in updates] + [
            (y, x) for x, y in made.items()
        ]
        body = dataclasses.replace(op.body, outputs=[output for _, output in kept])
        ops.append(dataclasses.replace(op, results=[result for result, _ in kept], body=body))
        body = graph.clone(Program([*constants, *stacks, *made], {}, late, [*updates.values()]))
        operands = [*(outside[x] for x in constants), *stacks.values(), *made.values()]
        changes = {"body": body, "constants": len(constants), "carries": 0}
        ops.append(dataclasses.replace(op, operands=operands, results=[*updates], **changes))
    return graph.prune(dataclasses.replace(program, ops=ops))


def _make_stack(value: Value, loop: Loop) -> Value:
    """Returns a new value for the stack of `value` over all trips of `loop`."""
    return Value.from_aval(unmapped_aval(loop.params["length"], 0, value.aval))


def _has_matmuls(ops: Sequence[Op]) -> bool:
    plain = [op for op in walk(ops) if not isinstance(op, Loop)]
    return any(not MATMULS.isdisjoint([op.name, *op.inner_primitives]) for op in plain)
