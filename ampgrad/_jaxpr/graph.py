"""What depends on what, in a program with opened loops."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from ampgrad._base.arguments import is_traced
from ampgrad._jaxpr.loops import Loop, is_barrier
from ampgrad._jaxpr.ops import Op, Program, Value

# Says which results of an op count as dependent, or leaves that to its operands with `None`.
Overrule = Callable[[Op], Sequence[Value] | None]


class Graph:
    """The op that makes each value and those that use it, outside the bodies of loops.

    Among the users, `None` stands for an output of the program.
    """

    def __init__(self, program: Program) -> None:
        self.maker = {x: op for op in program.ops for x in op.results}
        self.position = {op: index for index, op in enumerate(program.ops)}
        self.users: dict[Value, list[Op | None]] = collections.defaultdict(list)
        for op in program.ops:
            for operand in op.operands:
                self.users[operand].append(op)
        for output in program.outputs:
            self.users[output].append(None)

    def find_maker(self, value: Value, *names: str) -> Op | None:
        """Returns the op that makes `value`, if its primitive is one of `names`."""
        op = self.maker.get(value)
        return op if op and op.name in names else None

    def find_only_user(self, value: Value) -> Op | None:
        """Returns the op that uses `value`, if there is no other use."""
        return self.users[value][0] if len(self.users[value]) == 1 else None

    def is_zero(self, value: Value) -> bool:
        """Whether `value` is known to hold nothing but zeros."""
        while op := self.find_maker(value, "broadcast_in_dim", "convert_element_type", "pvary"):
            value = op.operands[0]
        is_known = value.literal is not None and not value.shape and not is_traced(value.literal)
        return is_known and bool(value.literal == 0)


def has_effects(op: Op) -> bool:
    """Whether an op prints, calls back or writes to a ref. Using a named axis does not count."""
    if isinstance(op, Loop):
        return any(map(has_effects, op.body.ops))
    is_own = op.origin.primitive is op.primitive
    return is_own and any(type(x).__name__ != "NamedAxisEffect" for x in op.origin.effects)


def find_dependents(
    program: Program, sources: Iterable[Value], overrule: Overrule = lambda _: None
) -> set[Value]:
    """Returns `sources` and all values that depend on them, in the bodies of loops too."""
    found = set(sources)
    for op in program.ops:
        if (chosen := overrule(op)) is not None:
            found.update(chosen)
        elif isinstance(op, Loop):
            inside = follow_loop(op, [x in found for x in op.operands], overrule)
            found |= inside | {x for x, y in _pair_outputs(op) if not inside.isdisjoint(y)}
        elif is_barrier(op):
            found.update(y for x, y in zip(op.operands, op.results, strict=True) if x in found)
        elif not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def follow_loop(loop: Loop, flags: Sequence[bool], overrule: Overrule) -> set[Value]:
    """Returns the values in a loop's body that depend on the flagged operands, in any trip."""
    sources = set(itertools.compress(loop.body.inputs, flags))
    carried = loop.split(loop.body.inputs)[1]
    while True:
        found = find_dependents(loop.body, sources, overrule)
        again = {x for x, y in zip(carried, loop.body.outputs, strict=False) if y in found}
        if again <= sources:
            return found
        sources |= again


def find_needed(program: Program, outputs: Iterable[Value]) -> set[Value]:
    """Returns `outputs` and all values that they or an effect depend on, in loops too."""
    found = set(outputs)
    for op in reversed(program.ops):
        if found.isdisjoint(op.results) and not has_effects(op):
            continue
        if isinstance(op, Loop):
            inside = _find_needed_inside(op, found)
            found |= inside | {x for x, y in _pair_inputs(op) if y in inside}
        elif is_barrier(op):
            found.update(x for x, y in zip(op.operands, op.results, strict=True) if y in found)
        else:
            found.update(op.operands)
    return found


def prune(program: Program) -> Program:
    """Returns a copy without unused ops, and without unused operands of loops and barriers."""
    return _keep(program, find_needed(program, program.outputs))


def sort(ops: Sequence[Op]) -> list[Op]:
    """Orders ops so that each follows the makers of its operands, and otherwise as they came."""
    maker = {x: op for op in ops for x in op.results}
    done: dict[Op, None] = {}
    for first in ops:
        path = {first: iter(first.operands)}
        while path:
            op = next(reversed(path))
            missing = next(
                (maker[x] for x in path[op] if x in maker and maker[x] not in done), None
            )
            if missing is None:
                done[op] = None
                del path[op]
            elif missing in path:
                raise ValueError(f"a {missing.name} would depend on its own result")
            else:
                path[missing] = iter(missing.operands)
    return [*done]


def find_reached(ops: Sequence[Op], sources: set[Op], *, backward: bool = False) -> set[Op]:
    """Returns `sources` and those of `ops` that depend on them, or lead to them if `backward`."""
    values, found = set(), set()
    for op in reversed(ops) if backward else ops:
        near, far = (op.results, op.operands) if backward else (op.operands, op.results)
        if op in sources or not values.isdisjoint(near):
            found.add(op)
            values.update(far)
    return found


def find_inputs(ops: Sequence[Op], outputs: Sequence[Value] = ()) -> list[Value]:
    """Returns the values that `ops` use or give as `outputs` but do not make, less literals."""
    made = {x for op in ops for x in op.results}
    used = dict.fromkeys(itertools.chain(*(op.operands for op in ops), outputs))
    return [x for x in used if x not in made and x.literal is None]


def replace_ops(program: Program, old: Collection[Op], new: Sequence[Op]) -> Program:
    """Returns a copy of `program` without `old`, and with `new` where the last of those stood."""
    last = max(index for index, op in enumerate(program.ops) if op in old)
    before = (op for op in program.ops[:last] if op not in old)
    return dataclasses.replace(program, ops=sort([*before, *new, *program.ops[last + 1 :]]))


def find_outputs(ops: Collection[Op], graph: Graph) -> list[Value]:
    """Returns the values that `ops` make and the rest of the program uses."""
    inside = set(ops)
    return [x for op in ops for x in op.results if not inside.issuperset(graph.users[x])]


def clone(program: Program) -> Program:
    """Returns a copy that shares no value with `program`, so that one program can hold both."""
    copies: dict[Value, Value] = {}

    def copy(values: Iterable[Value]) -> list[Value]:
        return [copies.get(x) or copies.setdefault(x, dataclasses.replace(x)) for x in values]

    ops = [
        dataclasses.replace(op, operands=copy(op.operands), results=copy(op.results))
        for op in program.ops
    ]
    for op in ops:
        if isinstance(op, Loop):
            op.body = clone(op.body)
    constants = dict(zip(copy(program.constants), program.constants.values(), strict=True))
    return Program(copy(program.inputs), constants, ops, copy(program.outputs))


def _pair_inputs(loop: Loop) -> Iterator[tuple[Value, Value]]:
    """Pairs each operand of a loop with the input of the body that receives it."""
    return zip(loop.operands, loop.body.inputs, strict=True)


def _pair_outputs(loop: Loop) -> Iterator[tuple[Value, list[Value]]]:
    """Pairs each result of a loop with its sources in the body: an output, and a carry's input."""
    carried = loop.split(loop.body.inputs)[1]
    for index, (result, output) in enumerate(zip(loop.results, loop.body.outputs, strict=True)):
        yield result, [output, *carried[index : index + 1]]


def _find_needed_inside(loop: Loop, needed: Collection[Value]) -> set[Value]:
    """Returns the values in a loop's body that its `needed` results depend on, in any trip."""
    wanted = {y for x, sources in _pair_outputs(loop) if x in needed for y in sources}
    while True:
        found = find_needed(loop.body, wanted)
        carried = loop.split(loop.body.inputs)[1]
        again = {y for x, y in zip(carried, loop.body.outputs, strict=False) if x in found}
        if again <= wanted:
            return found
        wanted |= again


def _keep(program: Program, needed: set[Value]) -> Program:
    """Returns a copy with only the ops that make a `needed` value or have an effect."""
    ops = []
    for op in program.ops:
        if needed.isdisjoint(op.results) and not has_effects(op):
            continue
        if isinstance(op, Loop):
            op = _keep_in_loop(op, needed)
        elif is_barrier(op):
            flags = [x in needed for x in op.results]
            operands, results = ([*itertools.compress(x, flags)] for x in (op.operands, op.results))
            op = dataclasses.replace(op, operands=operands, results=results)
        else:
            op = dataclasses.replace(op, operands=[*op.operands])
        ops.append(op)
    constants = {x: array for x, array in program.constants.items() if x in needed}
    return Program([*program.inputs], constants, ops, [*program.outputs])


def _keep_in_loop(loop: Loop, needed: set[Value]) -> Loop:
    """Returns a copy of `loop` with only the `needed` operands, results and ops."""
    takes = [x in needed for x in loop.body.inputs]
    constants, carries, _ = loop.split(takes)
    gives = [*carries, *(x in needed for x in loop.results[loop.carries :])]
    body = _keep(loop.body, needed)
    body.inputs = [*itertools.compress(body.inputs, takes)]
    body.outputs = [*itertools.compress(body.outputs, gives)]
    return dataclasses.replace(
        loop,
        operands=[*itertools.compress(loop.operands, takes)],
        results=[*itertools.compress(loop.results, gives)],
        body=body,
        constants=sum(constants),
        carries=sum(carries),
    )
