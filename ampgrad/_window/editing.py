"""Adds the steps that sums need to a program, or to the body of one of its loops."""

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
from ampgrad._jaxpr.graph import Graph, sort
from ampgrad._jaxpr.loops import Loop, derive
from ampgrad._jaxpr.steps import FP32, Program, Step, Value
from ampgrad._sharding.layout import explicit_sharding
from ampgrad._window import terms
from ampgrad._window.groups import Across


class Part(NamedTuple):
    """Where `value` lies in a larger array, which may have one axis more."""

    value: Value
    start: Sequence[int | Value]
    new_axis: int | None = None


class Editor:
    """A new step goes behind the step that makes the value `at`, and takes its names."""

    def __init__(
        self, program: Program, weight: Value | None, outer: tuple["Editor", Loop] | None
    ) -> None:
        self.program, self.graph, self.outer = program, Graph(program), outer
        self.ready: dict[Value, int] = {}  # For new values.
        self._outermost_weight = weight
        self._added: dict[Step | None, list[Step]] = collections.defaultdict(list)
        self._masked: dict[Value, Value] = {}
        self._scaled: dict[Value, Value] = {}

    def finish(self, kept: Collection[Value]) -> None:
        """`kept` is what the loss, the state, `aux` or another replica may depend on.

        All else reads a masked array in place of the original, so that only one is stored.
        """
        steps = self._added[None]
        for step in self.program.steps:
            if not any(x in kept for x in step.results):
                step.operands = [self._masked.get(x, x) for x in step.operands]
            steps += [step, *self._added[step]]
        self.program.steps = sort(steps)

    def ready_at(self, value: Value) -> int:
        """The position of the last of the program's own steps that `value` may depend on."""
        maker = self.graph.maker.get(value)
        return self.graph.position[maker] if maker else self.ready.get(value, -1)

    def zeros(self, like: Value) -> Value:
        weight, aval = self._outermost_weight, widen(like.aval)
        varying = frozenset() if weight is None else weight.aval.mat.varying
        return self.derive(
            lax.broadcast_in_dim_p, lambda: terms.zeros(aval, varying), [], aval, like
        )

    def plus(self, total: Value | None, term: Value, at: Value) -> Value:
        if total is None:
            return term
        return self.derive(lax.add_p, terms.add, [total, term], widen(total.aval), at)

    def cast(self, value: Value, dtype: Any, at: Value) -> Value:
        if value.dtype == dtype:
            return value
        aval = value.aval.update(dtype=np.dtype(dtype))
        return self.derive(lax.convert_element_type_p, lambda x: x.astype(dtype), [value], aval, at)

    def transpose(self, value: Value, order: Sequence[int], at: Value) -> Value:
        aval = transposed(value.aval, order)
        return self.derive(lax.transpose_p, lambda x: lax.transpose(x, order), [value], aval, at)

    def reshape(self, value: Value, like: Value, at: Value) -> Value:
        sharding, aval = explicit_sharding(like.aval), like.aval.update(dtype=value.dtype)
        reshape = functools.partial(lax.reshape, new_sizes=like.shape, out_sharding=sharding)
        return self.derive(lax.reshape_p, reshape, [value], aval, at)

    def apply(self, step: Step, operands: list[Value], dtype: Any) -> Value:
        """A linear `step` on sums, in their `dtype`."""
        (at,) = step.results
        operands = [self.cast(x, dtype, at) if x.is_half else x for x in operands]
        wanted = {"preferred_element_type": dtype} if step.name == "dot_general" else {}

        def run(*arrays: Any) -> Any:
            if step.name == "pvary":  # The weights may have done that.
                return axes.vary(arrays[0], step.params["axes"])
            return step.bind(arrays, **wanted)[0]

        return self.derive(step.primitive, run, operands, at.aval.update(dtype=dtype), at)

    def read_part(self, total: Value, part: Part, at: Value) -> Value:
        shape = [*part.value.shape]
        new_axes = () if part.new_axis is None else (part.new_axis,)
        for axis in new_axes:
            shape.insert(axis, 1)

        def read(total: Any, *indices: Any) -> Any:
            block = lax.dynamic_slice(
                total, _start(part, indices), shape, allow_negative_indices=False
            )
            return lax.squeeze(block, new_axes)

        operands, aval = [total, *_indices(part)], part.value.aval.update(dtype=total.dtype)
        return self.derive(lax.dynamic_slice_p, read, operands, aval, at)

    def write_part(self, total: Value, new: Value, part: Part, at: Value) -> Value:
        def write(total: Any, new: Any, *indices: Any) -> Any:
            block = new if part.new_axis is None else jnp.expand_dims(new, part.new_axis)
            start = _start(part, indices)
            return lax.dynamic_update_slice(
                dtypes.widened(total), block, start, allow_negative_indices=False
            )

        operands = [total, self.cast(new, widen(total.aval).dtype, at), *_indices(part)]
        return self.derive(lax.dynamic_update_slice_p, write, operands, widen(total.aval), at)

    def weigh(self, value: Value, at: Value) -> Value:
        if self._outermost_weight is None:
            return value
        return self.derive(lax.mul_p, terms.weigh, [value, self._weight], widen(value.aval), at)

    def weigh_factors(self, step: Step) -> list[Value]:
        """The smaller factor of a product takes the weight, and the other is only masked."""
        if self._outermost_weight is None:
            return step.operands
        factors = [*step.operands]
        small = int(factors[1].size < factors[0].size)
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
        return self._add(derive(primitive, fn, operands, aval, self._step_of(at)), at)

    def across(
        self,
        primitive: Any,
        fn: Callable[..., Any],
        operands: Sequence[Value],
        aval: Any,
        at: Value,
        totals: int = 0,
    ) -> Value:
        step = derive(primitive, fn, operands, aval, self._step_of(at))
        fields = (getattr(step, field.name) for field in dataclasses.fields(step))
        return self._add(Across(*fields, totals=totals), at)

    @functools.cached_property
    def trip(self) -> Value:
        """The index of the slices that the loop around this body is at.

        XLA has a matmul add into a slice only if it can work out the index, so it is a count.
        """
        assert self.outer
        editor, loop = self.outer
        aval, last = jax.core.ShapedArray((), jnp.int32), loop.params["length"] - 1
        at, count = next(x for x in loop.results if x in editor.graph.maker), Value.typed(aval)
        start = editor.derive(lax.iota_p, lambda: jnp.int32(0), [], aval, at)
        loop.add_carry(start, count, self.derive(lax.add_p, lambda i: i + 1, [count], aval, count))
        if loop.params["reverse"]:
            return self.derive(lax.sub_p, lambda i: last - i, [count], aval, count)
        return count

    @functools.cached_property
    def _weight(self) -> Value:
        if self.outer is None:
            assert self._outermost_weight
            return self._outermost_weight
        editor, loop = self.outer
        return loop.add_constant(editor._weight)

    def _step_of(self, at: Value) -> Step:
        return self.graph.maker.get(at) or (self.outer[1] if self.outer else self.program.steps[0])

    def _add(self, step: Step, at: Value) -> Value:
        self._added[self.graph.maker.get(at)].append(step)
        self.ready[step.results[0]] = max(map(self.ready_at, step.operands), default=-1)
        return step.results[0]


def widen(aval: Any) -> Any:
    """The type of a sum of such values."""
    return aval.update(dtype=FP32 if Value.typed(aval).is_half else aval.dtype, weak_type=False)


def transposed(aval: Any, order: Sequence[int]) -> Any:
    spec = jax.P(*(aval.sharding.spec[axis] for axis in order))
    shape = tuple(aval.shape[axis] for axis in order)
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))


def _indices(part: Part) -> list[Value]:
    return [x for x in part.start if isinstance(x, Value)]


def _start(part: Part, indices: Sequence[Any]) -> list[Any]:
    remaining = iter(indices)
    return [
        jnp.asarray(next(remaining) if isinstance(x, Value) else x, jnp.int32) for x in part.start
    ]
