"""Makes each term of a gradient add straight into the window's sum.

The sum travels backwards from a gradient, through the ops that are only summed, to the matmuls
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
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.primitives import COLLECTIVES, DOTS
from ampgrad._window import terms
from ampgrad._window.editing import Editor, Subarray, transpose_type, widen_type
from ampgrad._window.groups import InTurn
from ampgrad._window.linear import Linearity, is_real
from ampgrad._window.widening import is_addition, is_running_sum

Order = tuple[int, ...] | None  # A transposition that is still to be applied.
Total = Value | None  # `None` is zero.

_BF16 = np.dtype(jnp.bfloat16)
_SMALLEST_NARROWED = 2**16  # To round a smaller gradient saves no memory to speak of.


@dataclasses.dataclass(frozen=True)
class SumOptions(Linearity):
    """How `sum_gradients` adds up the terms."""

    in_place: bool  # Otherwise each gradient is made whole, and then added.
    may_be_split: bool  # Whether devices may add up their parts of a matmul, in its result's dtype.
    is_alone: bool  # Whether the group is one micro-batch.
    has_8_bit_floats: bool  # XLA knows an FP8 matmul by its operands, so those take no weight.


class Sums(NamedTuple):
    """A program that gives sums in place of gradients."""

    program: Program  # Its last outputs are the sums, and so are its last inputs if it has totals.
    orders: list[Order]  # That turn each sum into its gradient.


def sum_gradients(
    program: Program, dtypes: Sequence[Any], options: SumOptions, has_totals: bool
) -> Sums:
    """Rewrites `program` to give the weighted sum of each gradient over the group.

    Its last outputs are the gradients of params with these `dtypes`. With `has_totals` it also
    takes the sums so far, and adds to them. Without, a sum is complete, and may be rounded once to
    bf16.
    """
    program = prune(program)
    first = len(program.outputs) - len(dtypes)
    kept = find_needed(program, program.outputs[:first])
    if any(map(_may_communicate, walk(program.ops))):  # Another replica may weigh it otherwise.
        kept.update(x for op in walk(program.ops) for x in op.results)
    adder = _Adder(program, [index >= first for index in range(len(program.outputs))], options)
    orders, sums = [], []
    for gradient, dtype in zip(program.outputs[first:], dtypes, strict=True):
        value, order = adder.find_stack(gradient)
        total = Value.from_aval(widen_type(value.aval)) if has_totals else None
        program.inputs += [total] if total else []
        narrows = not has_totals and dtype == _BF16 and value.size >= _SMALLEST_NARROWED
        sums.append(adder.add(total, value, None, narrows) or adder.make_zeros(value))
        orders.append(order)
    program.outputs[first:] = sums
    adder.finish(kept)
    return Sums(prune(program), orders)


class _Adder(Editor):
    """Inserts the ops that add each term of a gradient to a total.

    `flags` says which of the program's outputs are only summed. The `_add` methods each do what
    `add` does, for one kind of value.
    """

    def __init__(
        self,
        program: Program,
        flags: list[bool],
        options: SumOptions,
        outer: tuple[Editor, Loop] | None = None,
    ) -> None:
        """Starts from `flags`, which say which outputs are only summed."""
        super().__init__(program, options.weight, outer)
        self.options = options
        self.summed = options.find_summed(program, self.graph, flags) if options.in_place else set()
        self.starts: set[Value] = set()  # Of running sums. The adder outside accounts for them.
        self._bodies: dict[Loop, _Adder] = {}
        self._totals: dict[Value, Value] = {}

    def add(self, total: Total, value: Value, order: Order = None, narrows: bool = False) -> Total:
        """Returns `total` plus the weighted sum of `value` over the group, transposed by `order`.

        With `narrows`, the sum is complete and may be in bf16.
        """
        if value in self.starts or self.graph.is_zero(value):
            return total
        if value not in self.summed:
            return self._add_in_order(self._add_plain, total, value, order)
        if len(self.graph.users[value]) > 1:
            return self._add_in_order(self._add_once, total, value, order)
        op = self.graph.maker[value]
        if self._is_view(op):
            return self.add(total, op.operands[0], _compose(op, order), narrows)
        if is_addition(op):
            for operand in sorted(op.operands, key=self._rank_term):
                total = self.add(total, operand, order)
            return total
        if order and self._is_product(op, DOTS) and order == _find_swapped_order(op):
            return self._add_product(total, op, order, narrows)
        return self._add_in_order(
            functools.partial(self._add_made, narrows=narrows), total, value, order
        )

    def find_stack(self, gradient: Value) -> tuple[Value, Order]:
        """Returns the value to sum for `gradient`, and the transposition to apply at the end.

        A scan's stack that is only transposed is summed as the scan makes it. Any other gradient is
        summed as it is.
        """
        value, order = gradient, None
        while value in self.summed and len(self.graph.users[value]) == 1:
            op = self.graph.maker[value]
            if type(op) is Loop:
                return value, order
            if not self._is_view(op):
                break
            value, order = op.operands[0], _compose(op, order)
        return gradient, None

    def finish(self, kept: Collection[Value]) -> None:
        for body in self._bodies.values():
            body.finish(kept)
        super().finish(kept)

    def _add_in_order(
        self, add: Callable[[Total, Value], Total], total: Total, value: Value, order: Order
    ) -> Total:
        """Calls `add`, which knows no `order`, by transposing the total there and back."""
        if order is None:
            return add(total, value)
        new = add(total and self.transpose(total, np.argsort(order).tolist(), value), value)
        return new and self.transpose(new, order, value)

    def _add_plain(self, total: Total, value: Value) -> Value:
        """Adds `value` as it is, without looking at how it is made."""
        return self._add_term(
            total, value, lax.reduce_sum_p, terms.sum_values, [self.weigh(value, value)]
        )

    def _add_once(self, total: Total, value: Value) -> Value:
        """Adds a value that several gradients are made from, and sums it only once for all.

        A LoRA's two gradients, for example, both come from that of its merged weight.
        """
        if value not in self._totals:
            self._totals[value] = self._add_made(None, value) or self.make_zeros(value)
        return self.add_up(total, self._totals[value], value)

    def _add_made(self, total: Total, value: Value, narrows: bool = False) -> Total:
        """Adds a value that is only summed, in the way that suits the op that makes it."""
        op = self.graph.maker[value]
        if isinstance(op, Loop):
            return self._add_in_loop(total, value, op, narrows)
        if self._is_view(op):
            return self.add(total, op.operands[0], _compose(op, None), narrows)
        if chosen := self.options.find_linear_operands(op, self.graph):
            return self._add_linear(total, op, chosen, narrows)
        if self._is_product(op, DOTS):
            return self._add_product(total, op, None, narrows)
        if self._is_product(op, {"conv_general_dilated"}) and _can_join_rows(op):
            convolve = functools.partial(terms.sum_convolutions, op)
            return self._add_term(total, value, op.primitive, convolve, self.weigh_factors(op))
        if op.name == "reduce_sum":
            reduce = functools.partial(terms.sum_values, summed=op.params["axes"])
            return self._add_term(
                total, value, op.primitive, reduce, [self.weigh(op.operands[0], value)]
            )
        if op.name == "scatter-add":
            start, indices, updates = op.operands
            operands = [
                self.add(total, start) or self.make_zeros(value),
                indices,
                self.weigh(updates, value),
            ]
            scatter = functools.partial(terms.scatter_into, op)
            return self.derive_across(
                op.primitive, scatter, operands, widen_type(value.aval), value, totals=1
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
        """Adds the result of `fn`, which sums `operands` over the group."""
        return self.add_up(
            total, self.derive_across(primitive, fn, operands, widen_type(value.aval), value), value
        )

    def _add_product(self, total: Total, op: Op, order: Order, narrows: bool) -> Value:
        """Adds a matmul's result, and swaps its operands if `order` asks for a transposition.

        XLA fuses a matmul with the addition after it, but not across a transposition.
        """
        (value,) = op.results
        aval = transpose_type(widen_type(value.aval), order) if order else widen_type(value.aval)
        is_bf16 = all(x.dtype == _BF16 for x in op.operands)
        # Devices add up a group's product in fp32. To do so for each micro-batch would send twice
        # the bytes of the plain loop, so there the model's own dtype stays.
        is_split = self.options.may_be_split
        if is_bf16 and (self.options.is_alone if is_split else narrows and total is None):
            aval = aval.update(dtype=_BF16)
        multiply = functools.partial(terms.sum_products, op, aval=aval, is_swapped=bool(order))
        product = self.derive_across(op.primitive, multiply, self.weigh_factors(op), aval, value)
        if is_split and self.options.is_alone and self.outer and total:
            # XLA would move its all-reduce out of the scan, for which it makes a second sum.
            product = self.derive(lax.copy_p, lax.optimization_barrier, [product], aval, value)
        return self.add_up(total, product, value)

    def _add_linear(self, total: Total, op: Op, chosen: list[int], narrows: bool) -> Total:
        """Adds the result of a linear op, by summing its `chosen` operands and then applying it."""
        (value,), source = op.results, op.operands[0]
        if op.name == "sharding_constraint":
            new = self.add(total, source, None, narrows)
            return new and self.apply(op, [new], new.dtype)
        if op.name == "squeeze" or (op.name == "reshape" and op.params["dimensions"] is None):
            new = self.add(total and self.reshape(total, source, value), source, None, narrows)
            return new and self.reshape(new, value, value)
        if total and (subarrays := self._find_subarrays(op)):
            for subarray in sorted(subarrays, key=lambda subarray: self._rank_term(subarray.value)):
                total = self._add_subarray(total, subarray)
            return total
        operands = [*op.operands]
        for index in chosen:
            operands[index] = self.add(None, operands[index]) or self.make_zeros(operands[index])
        return self.add_up(total, self.apply(op, operands, widen_type(value.aval).dtype), value)

    def _add_subarray(self, total: Value, subarray: Subarray) -> Value:
        """Adds a value into its own subarray of `total`."""
        old = self.read_subarray(total, subarray, subarray.value)
        return self.write_subarray(
            total, self.add(old, subarray.value) or old, subarray, subarray.value
        )

    def _add_in_loop(self, total: Total, value: Value, loop: Loop, narrows: bool) -> Value:
        """Adds a result of `loop`, by carrying the total through it and adding in each trip."""
        index, body = loop.results.index(value), self._enter(loop)
        is_carry, output = index < loop.carries, loop.body.outputs[index]
        if is_carry and output not in body.summed and output not in body.starts:
            return self._add_plain(total, value)
        if is_carry:
            total = self.add(total, loop.operands[loop.constants + index])
        is_stack, position = not (is_carry or isinstance(loop, InTurn)), self.graph.position[loop]
        # A total that may depend on this loop cannot enter it.
        apart, total = (
            (total, None) if total and self.find_position(total) >= position else (None, total)
        )
        if is_stack and total is None:
            new = body.add(None, output, None, narrows) or body.make_zeros(output)
            loop.body.outputs.append(body.cast(new, _BF16, output) if narrows else new)
            result = Value.from_aval(value.aval.update(dtype=loop.body.outputs[-1].dtype))
            loop.results.append(result)
        else:
            start = (
                self.cast(total, widen_type(value.aval).dtype, value)
                if total
                else self.make_zeros(value)
            )
            inside = Value.from_aval(start.aval)
            if is_stack:
                new = body._add_subarray(
                    inside, Subarray(output, [body.trip, *[0] * len(output.shape)], 0)
                )
            else:
                new = body.add(inside, output) or inside
            result = loop.add_carry(start, inside, new)
        self.ready[result] = position
        return self.add_up(apart, result, value)

    def _enter(self, loop: Loop) -> "_Adder":
        """Returns the adder for the body of `loop`."""
        if loop not in self._bodies:
            flags = [
                x in self.summed and (index >= loop.carries or is_running_sum(loop, index))
                for index, x in enumerate(loop.results)
            ]
            body = self._bodies[loop] = _Adder(loop.body, flags, self.options, (self, loop))
            body.starts.update(itertools.compress(loop.split(loop.body.inputs)[1], flags))
        return self._bodies[loop]

    def _find_subarrays(self, op: Op) -> list[Subarray]:
        """Returns where each operand lies in the result, if an op only joins or zero-pads them."""
        (result,), first = op.results, op.operands[0]
        if any(result.aval.sharding.spec):
            return []
        if op.name == "dynamic_update_slice" and self.graph.is_zero(first):
            return [Subarray(op.operands[1], op.operands[2:])]
        if op.name == "pad" and self.graph.is_zero(op.operands[1]):
            config = op.params["padding_config"]
            is_plain = all(low >= 0 and high >= 0 and not gap for low, high, gap in config)
            return [Subarray(first, [low for low, _, _ in config])] if is_plain else []
        if op.name not in ("concatenate", "stack"):
            return []
        axis = op.params["axis" if op.name == "stack" else "dimension"]
        new_axis, start, subarrays = (
            axis if op.name == "stack" else None,
            [0] * len(result.shape),
            [],
        )
        for operand in op.operands:
            subarrays.append(Subarray(operand, [*start], new_axis))
            start[axis] += operand.shape[axis] if new_axis is None else 1
        return subarrays

    def _is_view(self, op: Op) -> bool:
        """Whether an op's result holds its operand's numbers, but for rounding and their order."""
        is_in_place = op.name == "reshard" and op.operands[0].aval == op.results[0].aval
        is_view = is_in_place or op.name in ("convert_element_type", "copy", "name", "transpose")
        return is_view and bool(self.options.find_linear_operands(op, self.graph))

    def _is_product(self, op: Op, names: Collection[str]) -> bool:
        """Whether an op is one of `names` whose factors both differ between the micro-batches."""
        if op.name not in names or (self.options.has_8_bit_floats and self.options.weight):
            return False
        return all(x in self.options.stacked and is_real(x) for x in op.operands)

    def _rank_term(self, value: Value) -> int:
        """Returns the position of the op that computes `value`, behind any views of it.

        Terms are added in the order in which they are made.
        """
        while (op := self.graph.maker.get(value)) and self.options.find_linear_operands(
            op, self.graph
        ) == [0]:
            value = op.operands[0]
        return self.find_position(value)


def _may_communicate(op: Op) -> bool:
    """Whether an op is or holds a collective.

    Any effect means so, since the only one that a rewritten program has is to use a named axis.
    """
    return op.name in COLLECTIVES or (bool(op.origin.effects) and op.name != "pvary")


def _compose(view: Op, order: Order) -> Order:
    """Returns the one transposition that does that of `view` and then `order`, or `None`."""
    if view.name != "transpose":
        return order
    own = tuple(map(int, view.params["permutation"]))
    composed = tuple(own[axis] for axis in order) if order else own
    return None if composed == tuple(sorted(composed)) else composed


def _find_swapped_order(matmul: Op) -> tuple[int, ...]:
    """Returns the transposition of a matmul's result that exchanging its operands gives."""
    (contracted, _), (batch, _) = matmul.params["dimension_numbers"]
    axes, split = (
        range(len(matmul.results[0].shape)),
        len(matmul.operands[0].shape) - len(contracted),
    )
    return *axes[: len(batch)], *axes[split:], *axes[len(batch) : split]


def _can_join_rows(convolution: Op) -> bool:
    """Whether one convolution can sum a kernel's gradient over the group.

    Not in fp16: its result keeps its dtype, which may not hold the sum.
    """
    is_dense = (
        convolution.params["feature_group_count"] == convolution.params["batch_group_count"] == 1
    )
    is_sharded = any(any(x.aval.sharding.spec) for x in convolution.operands)
    return is_dense and not is_sharded and convolution.results[0].dtype != jnp.float16
