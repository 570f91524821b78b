"""Casts each weight of an 8-bit matmul once for the whole window."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
from jax import lax

from ampgrad._base import axes
from ampgrad._jaxpr.dot_axes import sort_axes
from ampgrad._jaxpr.eight_bit_math import (
    FORMATS,
    WEIGHT,
    Coded,
    find_block,
    find_row,
    find_scale,
    make_codes,
    multiply,
    rotate,
)
from ampgrad._jaxpr.eight_bits import dot_p
from ampgrad._jaxpr.graph import Graph, prune
from ampgrad._jaxpr.loops import Loop, is_barrier, trace_ops, walk
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.primitives import parse_names

_RETYPING = parse_names("convert_element_type copy name stop_gradient")
_VIEWS = _RETYPING | parse_names("pvary reshape slice split squeeze transpose unstack")
_DECIDING = parse_names("all_gather convert_element_type")  # What a scale is.
_PLACING = parse_names("all_gather reshard sharding_constraint")


class _Cast(NamedTuple):
    """A function of an array. Those with equal keys are equal."""

    run: Callable[[Any], Any]
    key: tuple[Any, ...]

    def after(self, op: Op, result: Value, is_stacked: bool = False) -> "_Cast":
        """Returns the function that first makes `result` by `op`, or a stack of such results."""
        index = op.results.index(result)
        bind = jax.vmap(op.bind) if is_stacked else op.bind
        key = op.name, str(op.params), index, is_stacked, self.key
        return _Cast(lambda x: self.run(bind([x])[index]), key)

    def for_each(self) -> "_Cast":
        return _Cast(jax.vmap(self.run), ("each", self.key))


class _Matmul(NamedTuple):
    """An 8-bit matmul in two parts: what only its weight decides, and the rest."""

    params: dict[str, Any]
    side: int
    steps: list[Op]  # That cast or place the weight before the matmul.
    ndim: int
    block: tuple[int, int]
    holds_codes: bool

    @property
    def key(self) -> tuple[Any, ...]:
        casts = tuple(str(op.params) for op in self.steps if op.name in _DECIDING)
        row = find_row(self.ndim, self.side, self.params)
        return self.params["format"], casts, row, self.block, self.holds_codes and self._order

    def prepare(self, weight: Any) -> list[Any]:
        weight = self._retype(weight)
        scale = find_scale(weight, self.side, self.params)
        for op in self._list_gathers(within_rows=True):
            groups = op.params["axis_index_groups"]
            scale = lax.pmax(scale, op.params["axis_name"], axis_index_groups=groups)
        if not self.holds_codes:
            return [scale]
        return [make_codes(weight, scale, self.side, self.params).transpose(self._order), scale]

    def run(self, op: Op, arrays: list[Any]) -> list[Any]:
        other, weight, scale = arrays
        if self.holds_codes:
            codes = lax.transpose(weight, [self._order.index(axis) for axis in range(self.ndim)])
        else:
            codes = make_codes(self._retype(weight), scale, self.side, self.params)
        for gather in self._list_gathers(within_rows=False):
            (scale,) = gather.bind([axes.vary(scale, gather.operands[0].aval.mat.varying)])
        coded = Coded(self._follow(codes, _PLACING), scale)
        lhs, rhs = (other, coded) if self.side else (coded, other)
        return [multiply(lhs, rhs, self.params, op.results[0].dtype)]

    @property
    def _order(self) -> tuple[int, ...]:
        """The weight's axes as the hardware reads them, with the contracted ones last."""
        return sum(sort_axes(self.ndim, self.side, self.params), ())

    def _list_gathers(self, within_rows: bool) -> list[Op]:
        """Lists the collectives that join the parts of each row, or else those that join rows."""
        row = find_row(self.ndim, self.side, self.params)
        gathers = (op for op in self.steps if op.name == "all_gather")
        return [op for op in gathers if (op.params["all_gather_dimension"] in row) == within_rows]

    def _retype(self, weight: Any) -> Any:
        return rotate(self._follow(weight, _RETYPING), self.side, self.params)

    def _follow(self, x: Any, names: Collection[str]) -> Any:
        for op in self.steps:
            (x,) = op.bind([x]) if op.name in names else [x]
        return x


def cast_weights_first(program: Program, holds_codes: bool) -> tuple[Program, Program]:
    """Returns a program that casts the weights, and the rest, which has its outputs as constants.

    Without `holds_codes` only the scales come first. That saves the codes' memory, and costs
    nothing in a window of one group, which reads each weight once in each pass.

    A weight that the model computes is cast where it is.
    """
    prelude = Program([], dict(program.constants), [], [])
    if any(map(_codes_a_weight, walk(program.ops))):
        program = prune(program)
        _Scope(program, None, prelude, holds_codes).rewrite()
        program = prune(program)
    return prune(prelude), program


@dataclasses.dataclass
class _Scope:
    """Brings codes into a program, or into the body of a loop of the `outer` scope."""

    program: Program
    outer: tuple["_Scope", Loop] | None
    prelude: Program
    holds_codes: bool

    def __post_init__(self) -> None:
        self.graph = Graph(self.program)
        self._fetched: dict[tuple[Value, Any], list[Value]] = {}

    def rewrite(self) -> None:
        for op in self.program.ops:
            if isinstance(op, Loop):
                _Scope(op.body, (self, op), self.prelude, self.holds_codes).rewrite()
            elif _codes_a_weight(op):
                self._take_codes(op, op.params["roles"].index(WEIGHT))

    def _take_codes(self, op: Op, side: int) -> None:
        """Has a matmul take what comes first. If the model gathers its weight, the codes travel."""
        weight, steps = op.operands[side], []
        block = find_block(weight.shape, side, op.params)
        while (maker := self.graph.maker.get(weight)) and _keeps_elements(maker):
            (weight,), steps = maker.operands, [maker, *steps]
        if block != find_block(weight.shape, side, op.params):  # A shard holds part of a block.
            return
        matmul = _Matmul(op.params, side, steps, len(weight.shape), block, self.holds_codes)
        if made := self._fetch(weight, _Cast(matmul.prepare, matmul.key)):
            op.operands = [op.operands[1 - side], *([] if self.holds_codes else [weight]), *made]
            op.rule = matmul.run

    def _fetch(self, value: Value, cast: _Cast) -> list[Value]:
        """Returns the values here that hold `cast` of `value`, or none if it cannot come first."""
        if (value, cast.key) not in self._fetched:
            op = self.graph.maker.get(value)
            found = self._fetch_made(op, value, cast) if op else self._fetch_given(value, cast)
            self._fetched[value, cast.key] = found
        return self._fetched[value, cast.key]

    def _fetch_made(self, op: Op, value: Value, cast: _Cast) -> list[Value]:
        if is_barrier(op):  # Or the compiler would keep what the forward pass has gathered.
            before = self._fetch(op.operands[op.results.index(value)], cast)
            after = [Value.from_aval(x.aval) for x in before]
            op.operands, op.results = op.operands + before, op.results + after
            op.rule = _bind_barrier
            return after
        if op.name in _VIEWS and not op.rule:
            return self._fetch(op.operands[0], cast.after(op, value))
        if type(op) is Loop and (index := op.results.index(value)) >= op.carries:
            return self._fetch_saved(op, op.body.outputs[index], cast)
        return []

    def _fetch_saved(self, loop: Loop, saved: Value, cast: _Cast) -> list[Value]:
        """Fetches for a stack of the weights that a loop read, as a forward pass may save them."""
        graph = Graph(loop.body)
        while (op := graph.find_maker(saved, *_VIEWS)) and not op.rule:
            saved, cast = op.operands[0], cast.after(op, saved, is_stacked=True)
        if saved not in loop.split(loop.body.inputs)[2]:
            return []
        return self._fetch(loop.operands[loop.body.inputs.index(saved)], cast)

    def _fetch_given(self, value: Value, cast: _Cast) -> list[Value]:
        if self.outer is None:
            return self._add_to_prelude(value, cast) if value in self.program.constants else []
        scope, loop = self.outer
        constants, _, stacks = loop.split(loop.body.inputs)
        if value not in constants + stacks:
            return []
        operand = loop.operands[loop.body.inputs.index(value)]
        if value in constants:
            return [*map(loop.add_constant, scope._fetch(operand, cast))]
        return [*map(loop.add_stack, scope._fetch(operand, cast.for_each()))]

    def _add_to_prelude(self, value: Value, cast: _Cast) -> list[Value]:
        ops, results = trace_ops(cast.run, [value], self.prelude, self.program.ops[0])
        self.prelude.ops += ops
        self.prelude.outputs += results
        self.program.constants |= dict.fromkeys(results)
        return results


def _codes_a_weight(op: Op) -> bool:
    params = op.params if op.primitive is dot_p else {}
    return params.get("format") in FORMATS and WEIGHT in params["roles"]


def _bind_barrier(_: Op, arrays: list[Any]) -> list[Any]:
    """Lets JAX 0.10 make the scales vary over the mesh as the other operands do."""
    return lax.optimization_barrier(arrays)


def _keeps_elements(op: Op) -> bool:
    """Whether an op only casts or places an array, so that its codes may be made before it."""
    return op.name in _RETYPING | _PLACING and op.params.get("tiled", True) and not op.rule
