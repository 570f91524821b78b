"""Takes the state that passes between micro-batches out of a group's way.

Batch statistics are only written, so their updates can run in turn after the group. A dropout
counter is read, but its next value is cheap, so all of its values can be made before the group.
"""

import dataclasses
from collections.abc import Sequence

from jax.extend.core import unmapped_aval

from ampgrad._base.dataflow import nested_equations
from ampgrad._jaxpr import graph
from ampgrad._jaxpr.loops import Loop, walk
from ampgrad._jaxpr.primitives import MATMULS
from ampgrad._jaxpr.steps import Program, Step, Value
from ampgrad._window.groups import in_turn
from ampgrad._window.notes import CannotRewrite


def carry_state(program: Program, count: int, sums: int) -> Program:
    """The first `count` inputs and outputs are the state, and the last `sums` outputs are sums."""
    following = dict(zip(program.inputs[:count], program.outputs, strict=False))
    written = _find_only_written(program, following, program.outputs[len(program.outputs) - sums :])
    read = {x: new for x, new in following.items() if x not in written}
    first = {x: Value.typed(x.aval) for x in following}  # Before and after the whole group.
    last: dict[Value, Value] = {}

    def pass_along(steps: list[Step], outputs: list[Value], state: dict[Value, Value]) -> Step:
        loop = in_turn(steps, outputs, program.steps[0], state)
        loop.operands[loop.constants :] = [first[x] for x in state]
        last.update(zip(state, loop.results, strict=False))
        return loop

    early = graph.prune(dataclasses.replace(program, outputs=[*read.values()])).steps
    if _has_matmuls(early):
        raise CannotRewrite("a micro-batch reads model state that the one before it computes")
    program = _split_loops(program, graph.find_dependents(program, written))
    dependents = graph.find_dependents(program, written)
    main = [step for step in program.steps if dependents.isdisjoint(step.results)]
    late = [step for step in program.steps if not dependents.isdisjoint(step.results)]
    others = [x for x in dict.fromkeys(program.outputs[count:]) if x in dependents]
    steps = [pass_along(early, [*read], read), *main, pass_along(late, others, written)]
    inputs = [*first.values(), *program.inputs[count:]]
    outputs = [*(last[x] for x in following), *program.outputs[count:]]
    return graph.prune(Program(inputs, program.constants, graph.sort(steps), outputs))


def _find_only_written(
    program: Program, following: dict[Value, Value], sums: Sequence[Value]
) -> dict[Value, Value]:
    """The state on which no gradient, matmul, carry or other kind of state depends."""
    read = [*sums]
    for step in program.steps:
        if type(step) is Loop:
            read += step.results[: step.carries]
        elif isinstance(step, Loop) or _has_matmuls([step]):
            read += step.operands
    while True:
        needed = graph.find_needed(program, read)
        again = [new for x, new in following.items() if x in needed and new not in needed]
        if not again:
            return {x: new for x, new in following.items() if x not in needed}
        read += again


def _split_loops(program: Program, dependents: set[Value]) -> Program:
    """Where scanned layers update their statistics, a second scan does that from stacked means."""
    steps = []
    for step in program.steps:
        if type(step) is not Loop or dependents.isdisjoint(step.results):
            steps.append(step)
            continue
        late = [x for x in step.body.steps if not dependents.isdisjoint(x.results)]
        pairs = [*zip(step.results, step.body.outputs, strict=True)]
        updates = {result: output for result, output in pairs if result in dependents}
        outside = dict(zip(step.body.inputs, step.operands, strict=True))
        used = graph.find_inputs(late, [*updates.values()])
        constants = [x for x in step.split(step.body.inputs)[0] if x in used]
        stacks = {x: outside[x] for x in step.split(step.body.inputs)[2] if x in used}
        made = {x: _stack_of(x, step) for x in used if x not in constants and x not in stacks}
        kept = [pair for pair in pairs if pair[0] not in updates] + [
            (y, x) for x, y in made.items()
        ]
        body = dataclasses.replace(step.body, outputs=[output for _, output in kept])
        steps.append(dataclasses.replace(step, results=[result for result, _ in kept], body=body))
        body = graph.clone(Program([*constants, *stacks, *made], {}, late, [*updates.values()]))
        operands = [*(outside[x] for x in constants), *stacks.values(), *made.values()]
        changes = {"body": body, "constants": len(constants), "carries": 0}
        steps.append(dataclasses.replace(step, operands=operands, results=[*updates], **changes))
    return graph.prune(dataclasses.replace(program, steps=steps))


def _stack_of(value: Value, loop: Loop) -> Value:
    return Value.typed(unmapped_aval(loop.params["length"], 0, value.aval))


def _has_matmuls(steps: Sequence[Step]) -> bool:
    plain = [step for step in walk(steps) if not isinstance(step, Loop)]
    inner = (eqn.primitive.name for step in plain for eqn in nested_equations(step.params))
    return not MATMULS.isdisjoint([*(step.name for step in plain), *inner])
