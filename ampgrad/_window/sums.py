"""Makes each term of a gradient add straight into the window's sum.

The sum travels backwards from a gradient, through the steps that are only summed, to the matmuls
and scatters that make its terms. It enters a scan as a carry. What it passed is then pruned.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._jaxpr.graph import find_needed, prune
from ampgrad._jaxpr.loops import Loop, walk
from ampgrad._jaxpr.primitives import COLLECTIVES
from ampgrad._jaxpr.steps import Program, Step, Value
from ampgrad._window import terms
from ampgrad._window.editing import Editor, Part, transposed, widen
from ampgrad._window.groups import InTurn
from ampgrad._window.linear import Linearity, is_real
from ampgrad._window.widening import is_addition, is_running_sum

Order = tuple[int, ...] | None  # A transposition that is still to be applied.
Total = Value | None  # `None` is zero.

_BF16 = np.dtype(jnp.bfloat16)
_SMALLEST_NARROWED = 2**16  # To round a smaller gradient saves no memory to speak of.


@dataclasses.dataclass(frozen=True)
class Settings(Linearity):
    in_place: bool  # Otherwise each gradient is made whole, and then added.
    may_be_split: bool  # Whether devices may add up their parts of a matmul, in its result's dtype.
    is_alone: bool  # Whether the group is one micro-batch.
    has_8_bit_floats: bool  # XLA knows an FP8 matmul by its operands, so those take no weight.


class Sums(NamedTuple):
    program: Program  # Its last outputs are the sums, and so are its last inputs if it has totals.
    orders: list[Order]  # That turn each sum into its gradient.


def sum_gradients(
    program: Program, dtypes: Sequence[Any], settings: Settings, has_totals: bool
) -> Sums:
    """The last outputs are the gradients of params with these `dtypes`.

    Unless there are totals to add to, a gradient is complete, and may be rounded once to bf16.
    """
    program = prune(program)
    first = len(program.outputs) - len(dtypes)
    kept = find_needed(program, program.outputs[:first])
    if any(map(_may_communicate, walk(program.steps))):  # Another replica may weigh it otherwise.
        kept.update(x for step in walk(program.steps) for x in step.results)
    adder = _Adder(program, [index >= first for index in range(len(program.outputs))], settings)
    orders, sums = [], []
    for gradient, dtype in zip(program.outputs[first:], dtypes, strict=True):
        value, order = adder.find_stack(gradient)
        total = Value.typed(widen(value.aval)) if has_totals else None
        program.inputs += [total] if total else []
        narrows = not has_totals and dtype == _BF16 and value.size >= _SMALLEST_NARROWED
        sums.append(adder.add(total, value, None, narrows) or adder.zeros(value))
        orders.append(order)
    program.outputs[first:] = sums
    adder.finish(kept)
    return Sums(prune(program), orders)


class _Adder(Editor):
    def __init__(
        self,
        program: Program,
        flags: list[bool],
        settings: Settings,
        outer: tuple[Editor, Loop] | None = None,
    ) -> None:
        """`flags` says which outputs are only summed."""
        super().__init__(program, settings.weight, outer)
        self.settings = settings
        self.summed = (
            settings.find_summed(program, self.graph, flags) if settings.in_place else set()
        )
        self.starts: set[Value] = set()  # Of running sums. The adder outside accounts for them.
        self._bodies: dict[Loop, _Adder] = {}
        self._totals: dict[Value, Value] = {}

    def add(self, total: Total, value: Value, order: Order = None, narrows: bool = False) -> Total:
        """`total` plus the weighted sum of `value` over the group, transposed by `order`."""
        if value in self.starts or self.graph.is_zero(value):
            return total
        if value not in self.summed:
            return self._add_in_order(self._add_plain, total, value, order)
        if len(self.graph.users[value]) > 1:
            return self._add_in_order(self._add_once, total, value, order)
        step = self.graph.maker[value]
        if self._is_view(step):
            return self.add(total, step.operands[0], _compose(step, order), narrows)
        if is_addition(step):
            for operand in sorted(step.operands, key=self._position):
                total = self.add(total, operand, order)
            return total
        if order and self._is_product(step, "dot_general") and order == _swapping(step):
            return self._add_product(total, step, order, narrows)
        return self._add_in_order(
            functools.partial(self._add_made, narrows=narrows), total, value, order
        )

    def find_stack(self, gradient: Value) -> tuple[Value, Order]:
        """A stack along another axis is summed as its scan makes it, and transposed at the end."""
        value, order = gradient, None
        while value in self.summed and len(self.graph.users[value]) == 1:
            step = self.graph.maker[value]
            if type(step) is Loop:
                return value, order
            if not self._is_view(step):
                break
            value, order = step.operands[0], _compose(step, order)
        return gradient, None

    def finish(self, kept: Collection[Value]) -> None:
        for body in self._bodies.values():
            body.finish(kept)
        super().finish(kept)

    def _add_in_order(
        self, add: Callable[[Total, Value], Total], total: Total, value: Value, order: Order
    ) -> Total:
        if order is None:
            return add(total, value)
        new = add(total and self.transpose(total, np.argsort(order).tolist(), value), value)
        return new and self.transpose(new, order, value)

    def _add_plain(self, total: Total, value: Value) -> Value:
        return self._add_term(
            total, value, lax.reduce_sum_p, terms.sum_values, [self.weigh(value, value)]
        )

    def _add_once(self, total: Total, value: Value) -> Value:
        """Several gradients are made from `value`, as a LoRA's two are from its merged weight's."""
        if value not in self._totals:
            self._totals[value] = self._add_made(None, value) or self.zeros(value)
        return self.plus(total, self._totals[value], value)

    def _add_made(self, total: Total, value: Value, narrows: bool = False) -> Total:
        """By the kind of step that makes `value`, which is only summed."""
        step = self.graph.maker[value]
        if isinstance(step, Loop):
            return self._add_in_loop(total, value, step, narrows)
        if self._is_view(step):
            return self.add(total, step.operands[0], _compose(step, None), narrows)
        if chosen := self.settings.linear_operands(step, self.graph):
            return self._add_linear(total, step, chosen, narrows)
        if self._is_product(step, "dot_general"):
            return self._add_product(total, step, None, narrows)
        if self._is_product(step, "conv_general_dilated") and _can_join_rows(step):
            convolve = functools.partial(terms.sum_convolutions, step)
            return self._add_term(total, value, step.primitive, convolve, self.weigh_factors(step))
        if step.name == "reduce_sum":
            reduce = functools.partial(terms.sum_values, summed=step.params["axes"])
            return self._add_term(
                total, value, step.primitive, reduce, [self.weigh(step.operands[0], value)]
            )
        if step.name == "scatter-add":
            start, indices, updates = step.operands
            operands = [
                self.add(total, start) or self.zeros(value),
                indices,
                self.weigh(updates, value),
            ]
            scatter = functools.partial(terms.scatter_into, step)
            return self.across(
                step.primitive, scatter, operands, widen(value.aval), value, totals=1
            )
        return self._add_plain(total, value)

    def _add_term(
        self,
        total: Total,
        value: Value,
        primitive: Any,
        fn: Callable[..., Any],
        operands: list[Value],
    ) -> Value:
        return self.plus(
            total, self.across(primitive, fn, operands, widen(value.aval), value), value
        )

    def _add_product(self, total: Total, step: Step, order: Order, narrows: bool) -> Value:
        """XLA makes one matmul of a product and an addition, unless a transposition parts them."""
        (value,) = step.results
        aval = transposed(widen(value.aval), order) if order else widen(value.aval)
        is_bf16 = all(x.dtype == _BF16 for x in step.operands)
        # Devices add up a group's product in fp32. To do so for each micro-batch would send twice
        # the bytes of the plain loop, so there the model's own dtype stays.
        is_split = self.settings.may_be_split
        if is_bf16 and (self.settings.is_alone if is_split else narrows and total is None):
            aval = aval.update(dtype=_BF16)
        multiply = functools.partial(terms.sum_products, step, aval=aval, is_swapped=bool(order))
        product = self.across(step.primitive, multiply, self.weigh_factors(step), aval, value)
        if is_split and self.settings.is_alone and self.outer and total:
            # XLA would move its all-reduce out of the scan, for which it makes a second sum.
            product = self.derive(lax.copy_p, lax.optimization_barrier, [product], aval, value)
        return self.plus(total, product, value)

    def _add_linear(self, total: Total, step: Step, chosen: list[int], narrows: bool) -> Total:
        (value,), source = step.results, step.operands[0]
        if step.name == "sharding_constraint":
            new = self.add(total, source, None, narrows)
            return new and self.apply(step, [new], new.dtype)
        if step.name == "squeeze" or (step.name == "reshape" and step.params["dimensions"] is None):
            new = self.add(total and self.reshape(total, source, value), source, None, narrows)
            return new and self.reshape(new, value, value)
        if total and (parts := self._find_parts(step)):
            for part in sorted(parts, key=lambda part: self._position(part.value)):
                total = self._add_part(total, part)
            return total
        operands = [*step.operands]
        for index in chosen:
            operands[index] = self.add(None, operands[index]) or self.zeros(operands[index])
        return self.plus(total, self.apply(step, operands, widen(value.aval).dtype), value)

    def _add_part(self, total: Value, part: Part) -> Value:
        old = self.read_part(total, part, part.value)
        return self.write_part(total, self.add(old, part.value) or old, part, part.value)

    def _add_in_loop(self, total: Total, value: Value, loop: Loop, narrows: bool) -> Value:
        index, body = loop.results.index(value), self._enter(loop)
        is_carry, output = index < loop.carries, loop.body.outputs[index]
        if is_carry and output not in body.summed and output not in body.starts:
            return self._add_plain(total, value)
        if is_carry:
            total = self.add(total, loop.operands[loop.constants + index])
        is_stack, position = not (is_carry or isinstance(loop, InTurn)), self.graph.position[loop]
        # A total that may depend on this loop cannot enter it.
        apart, total = (
            (total, None) if total and self.ready_at(total) >= position else (None, total)
        )
        if is_stack and total is None:
            new = body.add(None, output, None, narrows) or body.zeros(output)
            loop.body.outputs.append(body.cast(new, _BF16, output) if narrows else new)
            result = Value.typed(value.aval.update(dtype=loop.body.outputs[-1].dtype))
            loop.results.append(result)
        else:
            start = self.cast(total, widen(value.aval).dtype, value) if total else self.zeros(value)
            inside = Value.typed(start.aval)
            if is_stack:
                new = body._add_part(inside, Part(output, [body.trip, *[0] * len(output.shape)], 0))
            else:
                new = body.add(inside, output) or inside
            result = loop.add_carry(start, inside, new)
        self.ready[result] = position
        return self.plus(apart, result, value)

    def _enter(self, loop: Loop) -> "_Adder":
        if loop not in self._bodies:
            flags = [
                x in self.summed and (index >= loop.carries or is_running_sum(loop, index))
                for index, x in enumerate(loop.results)
            ]
            body = self._bodies[loop] = _Adder(loop.body, flags, self.settings, (self, loop))
            body.starts.update(itertools.compress(loop.split(loop.body.inputs)[1], flags))
        return self._bodies[loop]

    def _find_parts(self, step: Step) -> list[Part]:
        """The operands of a step that only lays them side by side, or among zeros."""
        (result,), first = step.results, step.operands[0]
        if any(result.aval.sharding.spec):
            return []
        if step.name == "dynamic_update_slice" and self.graph.is_zero(first):
            return [Part(step.operands[1], step.operands[2:])]
        if step.name == "pad" and self.graph.is_zero(step.operands[1]):
            config = step.params["padding_config"]
            is_plain = all(low >= 0 and high >= 0 and not gap for low, high, gap in config)
            return [Part(first, [low for low, _, _ in config])] if is_plain else []
        if step.name not in ("concatenate", "stack"):
            return []
        axis = step.params["axis" if step.name == "stack" else "dimension"]
        new_axis, start, parts = axis if step.name == "stack" else None, [0] * len(result.shape), []
        for operand in step.operands:
            parts.append(Part(operand, [*start], new_axis))
            start[axis] += operand.shape[axis] if new_axis is None else 1
        return parts

    def _is_view(self, step: Step) -> bool:
        """Whether its result holds the numbers of its operand, but for rounding and their order."""
        is_in_place = step.name == "reshard" and step.operands[0].aval == step.results[0].aval
        is_view = is_in_place or step.name in ("convert_element_type", "copy", "name", "transpose")
        return is_view and bool(self.settings.linear_operands(step, self.graph))

    def _is_product(self, step: Step, name: str) -> bool:
        """Of two factors that both differ between the micro-batches."""
        if step.name != name or (self.settings.has_8_bit_floats and self.settings.weight):
            return False
        return all(x in self.settings.stacked and is_real(x) for x in step.operands)

    def _position(self, value: Value) -> int:
        """Of the step that computes it. Terms are added in the order in which they are made."""
        while (step := self.graph.maker.get(value)) and self.settings.linear_operands(
            step, self.graph
        ) == [0]:
            value = step.operands[0]
        return self.ready_at(value)


def _may_communicate(step: Step) -> bool:
    """The only effect that a rewritten program has is to use a named axis."""
    return step.name in COLLECTIVES or (bool(step.origin.effects) and step.name != "pvary")


def _compose(view: Step, order: Order) -> Order:
    if view.name != "transpose":
        return order
    own = tuple(map(int, view.params["permutation"]))
    composed = tuple(own[axis] for axis in order) if order else own
    return None if composed == tuple(sorted(composed)) else composed


def _swapping(matmul: Step) -> tuple[int, ...]:
    """The transposition of its result that exchanging its operands gives."""
    (contracted, _), (batch, _) = matmul.params["dimension_numbers"]
    axes, split = (
        range(len(matmul.results[0].shape)),
        len(matmul.operands[0].shape) - len(contracted),
    )
    return *axes[: len(batch)], *axes[split:], *axes[len(batch) : split]


def _can_join_rows(convolution: Step) -> bool:
    """Its result keeps its dtype, and fp16 may not hold the sum of a group."""
    is_dense = (
        convolution.params["feature_group_count"] == convolution.params["batch_group_count"] == 1
    )
    is_sharded = any(any(x.aval.sharding.spec) for x in convolution.operands)
    return is_dense and not is_sharded and convolution.results[0].dtype != jnp.float16
