"""Adds the ops that sums need to a program, or to the body of one of its loops."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import axes, dtypes
from ampgrad._jaxpr.eight_bit_math import OUTPUT
from ampgrad._jaxpr.graph import Graph, sort
from ampgrad._jaxpr.loops import Loop, derive
from ampgrad._jaxpr.ops import FP32, Op, Program, Value
from ampgrad._sharding.layout import choose_out_sharding
from ampgrad._window import terms
from ampgrad._window.groups import Across


class Subarray(NamedTuple):
    """Where `value` lies in a larger array, which may have one axis more."""

    value: Value
    start: Sequence[int | Value]
    new_axis: int | None = None


class Editor:
    """Inserts new ops into a program, or into the body of a loop of the `outer` editor.

    A method that adds an op returns its result. The op goes behind the one that makes the value
    `at`, and takes its scopes. `weight` is the micro-batch's, if it has one.
    """

    def __init__(
        self, program: Program, weight: Value | None, outer: tuple["Editor", Loop] | None
    ) -> None:
        self.program, self.graph, self.outer = program, Graph(program), outer
        self.ready: dict[Value, int] = {}  # For new values.
        self._outermost_weight = weight
        self._added: dict[Op | None, list[Op]] = collections.defaultdict(list)
        self._masked: dict[Value, Value] = {}
        self._scaled: dict[Value, Value] = {}

    def finish(self, kept: Collection[Value]) -> None:
        """Puts the new ops into the program.

        `kept` is what the loss, the state, `aux` or another replica may depend on. All else reads a
        masked array in place of the original, so that only one of the two is stored.
        """
        ops = self._added[None]
        for op in self.program.ops:
            if not any(x in kept for x in op.results):
                op.operands = [self._masked.get(x, x) for x in op.operands]
            ops += [op, *self._added[op]]
        self.program.ops = sort(ops)

    def find_position(self, value: Value) -> int:
        """Returns the position of the last of the program's own ops that `value` may depend on."""
        maker = self.graph.maker.get(value)
        return self.graph.position[maker] if maker else self.ready.get(value, -1)

    def make_zeros(self, like: Value) -> Value:
        """Makes an empty sum for values such as `like`."""
        weight, aval = self._outermost_weight, widen_type(like.aval)
        varying = frozenset() if weight is None else weight.aval.mat.varying
        return self.derive(
            lax.broadcast_in_dim_p, lambda: terms.make_zeros(aval, varying), [], aval, like
        )

    def add_up(self, total: Value | None, term: Value, at: Value) -> Value:
        """Makes `total + term` in at least fp32. A `total` of `None` is zero."""
        if total is None:
            return term
        return self.derive(lax.add_p, terms.add, [total, term], widen_type(total.aval), at)

    def cast(self, value: Value, dtype: Any, at: Value) -> Value:
        if value.dtype == dtype:
            return value
        aval = value.aval.update(dtype=np.dtype(dtype))
        return self.derive(lax.convert_element_type_p, lambda x: x.astype(dtype), [value], aval, at)

    def transpose(self, value: Value, order: Sequence[int], at: Value) -> Value:
        aval = transpose_type(value.aval, order)
        return self.derive(lax.transpose_p, lambda x: lax.transpose(x, order), [value], aval, at)

    def reshape(self, value: Value, like: Value, at: Value) -> Value:
        sharding, aval = choose_out_sharding(like.aval), like.aval.update(dtype=value.dtype)
        reshape = functools.partial(lax.reshape, new_sizes=like.shape, out_sharding=sharding)
        return self.derive(lax.reshape_p, reshape, [value], aval, at)

    def apply(self, op: Op, operands: list[Value], dtype: Any) -> Value:
        """Applies a linear op to `operands`, which are sums, in `dtype`."""
        (at,) = op.results
        operands = [self.cast(x, dtype, at) if x.is_half else x for x in operands]
        wanted = {"preferred_element_type": dtype} if op.name == "dot_general" else {}

        def run(*arrays: Any) -> Any:
            if op.name == "pvary":  # The weights may have done that.
                return axes.vary(arrays[0], op.params["axes"])
            return op.bind(arrays, **wanted)[0]

        return self.derive(op.primitive, run, operands, at.aval.update(dtype=dtype), at)

    def read_subarray(self, total: Value, subarray: Subarray, at: Value) -> Value:
        """Reads `subarray` from `total`."""
        shape = [*subarray.value.shape]
        new_axes = () if subarray.new_axis is None else (subarray.new_axis,)
        for axis in new_axes:
            shape.insert(axis, 1)

        def read(total: Any, *indices: Any) -> Any:
            block = lax.dynamic_slice(
                total, _fill_start(subarray, indices), shape, allow_negative_indices=False
            )
            return lax.squeeze(block, new_axes)

        operands, aval = (
            [total, *_list_indices(subarray)],
            subarray.value.aval.update(dtype=total.dtype),
        )
        return self.derive(lax.dynamic_slice_p, read, operands, aval, at)

    def write_subarray(self, total: Value, new: Value, subarray: Subarray, at: Value) -> Value:
        """Makes a copy of `total` with `new` in place of `subarray`."""

        def write(total: Any, new: Any, *indices: Any) -> Any:
            block = new if subarray.new_axis is None else jnp.expand_dims(new, subarray.new_axis)
            start = _fill_start(subarray, indices)
            return lax.dynamic_update_slice(
                dtypes.widen(total), block, start, allow_negative_indices=False
            )

        operands = [
            total,
            self.cast(new, widen_type(total.aval).dtype, at),
            *_list_indices(subarray),
        ]
        return self.derive(lax.dynamic_update_slice_p, write, operands, widen_type(total.aval), at)

    def weigh(self, value: Value, at: Value) -> Value:
        """Makes `value` times the micro-batch's weight, if it has one."""
        if self._outermost_weight is None:
            return value
        return self.derive(
            lax.mul_p, terms.weigh, [value, self._weight], widen_type(value.aval), at
        )

    def weigh_factors(self, op: Op) -> list[Value]:
        """Returns the two factors of a product, changed so that it carries the weight.

        The smaller is multiplied by the weight. The larger is only set to zero where the weight is
        zero, since it may hold NaN there. In 8 bits the cotangent takes the weight, so that the
        input keeps the codes of the forward pass.
        """
        if self._outermost_weight is None:
            return op.operands
        factors = [*op.operands]
        small = int(factors[1].size < factors[0].size)
        if OUTPUT in (roles := op.params.get("roles", ())):
            small = roles.index(OUTPUT)
        lesser, greater = factors[small], factors[1 - small]
        if lesser not in self._scaled:
            self._scaled[lesser] = self.cast(self.weigh(lesser, lesser), lesser.dtype, lesser)
        if greater not in self._masked:
            operands = [greater, self._weight]
            self._masked[greater] = self.derive(
                lax.select_n_p, terms.mask, operands, greater.aval, greater
            )
        factors[small], factors[1 - small] = self._scaled[lesser], self._masked[greater]
        return factors

    def derive(
        self,
        primitive: Any,
        fn: Callable[..., Any],
        operands: Sequence[Value],
        aval: Any,
        at: Value,
    ) -> Value:
        """Adds an op that runs `fn` on one micro-batch's `operands`, with a result like `aval`."""
        return self._add(derive(primitive, fn, operands, aval, self._find_neighbour(at)), at)

    def derive_across(
        self,
        primitive: Any,
        fn: Callable[..., Any],
        operands: Sequence[Value],
        aval: Any,
        at: Value,
        totals: int = 0,
    ) -> Value:
        """Adds an op whose `fn` sums over the group, as `Across` describes."""
        op = derive(primitive, fn, operands, aval, self._find_neighbour(at))
        fields = (getattr(op, field.name) for field in dataclasses.fields(op))
        return self._add(Across(*fields, totals=totals), at)

    @functools.cached_property
    def trip(self) -> Value:
        """The index of the slices that the loop around this body is at.

        It is counted in a carry, since XLA has a matmul add into a slice only if it can work out
        the index.
        """
        assert self.outer
        editor, loop = self.outer
        aval, last = jax.core.ShapedArray((), jnp.int32), loop.params["length"] - 1
        at, count = next(x for x in loop.results if x in editor.graph.maker), Value.from_aval(aval)
        start = editor.derive(lax.iota_p, lambda: jnp.int32(0), [], aval, at)
        loop.add_carry(start, count, self.derive(lax.add_p, lambda i: i + 1, [count], aval, count))
        if loop.params["reverse"]:
            return self.derive(lax.sub_p, lambda i: last - i, [count], aval, count)
        return count

    @functools.cached_property
    def _weight(self) -> Value:
        """The micro-batch's weight here. It is passed into each loop on first use."""
        if self.outer is None:
            assert self._outermost_weight
            return self._outermost_weight
        editor, loop = self.outer
        return loop.add_constant(editor._weight)

    def _find_neighbour(self, at: Value) -> Op:
        """Returns the op whose scopes a new op at `at` takes."""
        return self.graph.maker.get(at) or (self.outer[1] if self.outer else self.program.ops[0])

    def _add(self, op: Op, at: Value) -> Value:
        self._added[self.graph.maker.get(at)].append(op)
        self.ready[op.results[0]] = max(map(self.find_position, op.operands), default=-1)
        return op.results[0]


def widen_type(aval: Any) -> Any:
    """Returns the type of a sum of values of the type `aval`: at least fp32."""
    return aval.update(dtype=FP32 if Value.from_aval(aval).is_half else aval.dtype, weak_type=False)


def transpose_type(aval: Any, order: Sequence[int]) -> Any:
    """Returns `aval` with its shape and its sharding transposed by `order`."""
    spec = jax.P(*(aval.sharding.spec[axis] for axis in order))
    shape = tuple(aval.shape[axis] for axis in order)
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))


def _list_indices(subarray: Subarray) -> list[Value]:
    """Returns those of a subarray's start indices that the program computes."""
    return [x for x in subarray.start if isinstance(x, Value)]


def _fill_start(subarray: Subarray, indices: Sequence[Any]) -> list[Any]:
    """Returns a subarray's start, with the arrays `indices` in place of the computed ones."""
    remaining = iter(indices)
    return [
        jnp.asarray(next(remaining) if isinstance(x, Value) else x, jnp.int32)
        for x in subarray.start
    ]
