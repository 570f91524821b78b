"""Which param each value in an optimizer's program is about, and which ops need whole matrices."""

import enum
import math
from collections.abc import Iterable, Iterator, Sequence

from ampgrad._base.trees import Name
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.dot_axes import measure_axes
from ampgrad._jaxpr.loops import is_barrier
from ampgrad._jaxpr.ops import Op, Program, Value, flatten
from ampgrad._jaxpr.primitives import FACTORISATIONS


class Mixed(enum.Enum):
    SEVERAL = enum.auto()


Source = Name | Mixed | None  # `None` is for what all params share, such as the learning rate.


class Nest:
    """A program, with a nest for each body of its loops, branches and calls."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.bodies = {
            op: [(Nest(flatten(body)), operands) for body, operands in control_flow.list_bodies(op)]
            for op in program.ops
            if op.name in control_flow.BODIES and op.name != "shard_map"
        }

    def walk(self, ops: Iterable[Op] | None = None) -> Iterator[Op]:
        """Yields each of its `ops`, by default all, and those in their bodies."""
        for op in self.program.ops if ops is None else ops:
            yield op
            for body, _ in self.bodies.get(op, ()):
                yield from body.walk()

    def list_products(self, ops: Iterable[Op] | None = None) -> list[Op]:
        return [op for op in self.walk(ops) if is_product(op)]

    def find_sources(self, given: Sequence[Source]) -> dict[Value, Source]:
        """Returns the source of each value at any depth, from those `given` for the inputs."""
        found = dict(zip(self.program.inputs, given, strict=True))
        for op in self.program.ops:
            if is_barrier(op):
                results = [*map(found.get, op.operands)]
            elif bodies := self.bodies.get(op):
                for body, operands in bodies:
                    found |= body.find_sources([*map(found.get, operands)])
                ends = (body.program.outputs for body, _ in bodies[op.name == "while" :])
                results = [_merge(map(found.get, own)) for own in zip(*ends, strict=True)]
            else:
                results = [find_source(op, found)] * len(op.results)
            found.update(zip(op.results, results, strict=True))
        return found


def find_source(op: Op, sources: dict[Value, Source]) -> Source:
    """Returns an op's source. A number that is about several params, as a clip's, is shared."""
    is_scalar = all(x.size == 1 for x in op.results)
    counted = (x for x in op.operands if is_scalar or x.size > 1 or is_one(sources.get(x)))
    return _merge(map(sources.get, counted))


def is_one(source: Source) -> bool:
    return isinstance(source, tuple)


def is_product(op: Op) -> bool:
    """Whether an op multiplies by a matrix or factorises one. Inner and outer products do not."""
    if op.name != "dot_general":
        return op.name in FACTORISATIONS and op.operands[0].size > 0
    is_empty = not all(x.size for x in op.operands)
    return not is_empty and any(min(_measure(op, side)[1:]) > 1 for side in (0, 1))


def count_work(product: Op) -> int:
    """Returns the multiplications of a matmul, or about those of a factorisation."""
    if product.name == "dot_general":
        *_, contracted = _measure(product, 0)
        return product.results[0].size * contracted
    matrices = product.operands[0]
    return matrices.size * min(matrices.shape[-2:])


def count_batch(product: Op) -> int:
    """Returns how many matrices a matmul or a factorisation takes at once."""
    if product.name == "dot_general":
        return _measure(product, 0)[0]
    return math.prod(product.operands[0].shape[:-2])


def _measure(matmul: Op, side: int) -> tuple[int, int, int]:
    return measure_axes(matmul.operands[side].shape, side, matmul.params)


def _merge(sources: Iterable[Source]) -> Source:
    own = set(sources) - {None}
    return Mixed.SEVERAL if len(own) > 1 else next(iter(own), None)
