"""Adds up the replicas' windows.

Under plain `jit` no axis is bound, and the gradients come stacked, with a row for each
data-parallel device. A row never leaves its device until the window closes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from ampgrad._base import axes, dtypes, finite, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives, compressed
from ampgrad._comm.codecs import Codec
from ampgrad._sharding import annotations, partition, placement
from ampgrad._sharding.layout import Layout, replace_empty
from ampgrad._state.nesting import unbox
from ampgrad._state.slots import allow_pickling

NO_GRADIENT = -0.0  # It adds nothing to any float, and a sum of gradients is never stored as it.


@allow_pickling
class WindowSums(NamedTuple):
    """Sums over the open window. They are stale while `micro_step` is 0, and never cleared."""

    gradient_sum: Tree  # NO_GRADIENT throughout, for a leaf that no call has given one.
    weight_sum: jax.Array
    value_sum: jax.Array
    # Of the micro-batches that came with a `value`. Its sign is a flag: the last had no weight.
    value_weight_sum: jax.Array

    @property
    def last_had_weight(self) -> jax.Array:
        return ~jnp.signbit(unbox(self.value_weight_sum))

    def set_flag(self, weight: jax.Array | None) -> "WindowSums":
        """Records whether this call had weight. The format has no field for that."""
        if weight is None:
            return self
        sign = jnp.where(weight == 0, -1, 1).astype(self.value_weight_sum.dtype)
        return self._replace(value_weight_sum=self.value_weight_sum * sign)

    def clear_flag(self) -> "WindowSums":
        return self._replace(value_weight_sum=jnp.abs(self.value_weight_sum))

    def compute_mean_value(self) -> jax.Array:
        """Returns the window's loss. One that has weight, but no `value` at all, gives NaN."""
        return self.value_sum / jnp.where(self.weight_sum != 0, self.value_weight_sum, 1)


class Reduction(NamedTuple):
    axis_names: axes.Axes  # Bound axes.
    stack: Layout | None  # Mesh axes over which the gradients come stacked.
    codec: Codec | None

    @property
    def has_replicas(self) -> bool:
        return bool(self.axis_names or self.stack)

    @property
    def keeps_residual(self) -> bool:
        return self.codec is not None and self.codec.keeps_residual

    @property
    def rows(self) -> tuple[int, ...]:
        """The leading axis of the gradients, if any."""
        return (self.stack.replicas,) if self.stack else ()

    def add_rows(self, params: Tree, zeros: Tree) -> Tree:
        """Returns `zeros`, with a row for each replica if the gradients come stacked."""
        if (stack := self.stack) is None:
            return zeros

        def stack_zeros(zero: jax.Array) -> jax.Array:
            shape, spec = (stack.replicas, *zero.shape), stack.read_inner_spec(zero)
            if is_traced(zero):
                return stack.place(jnp.broadcast_to(zero, shape), stack.axes, *spec)
            return jnp.zeros(shape, zero.dtype, device=stack.make_sharding(stack.axes, *spec))

        return annotations.add_axis(
            jax.tree.map(stack_zeros, placement.tie_state(params, zeros)), stack.axes
        )

    def place_rows(self, sums: Tree) -> Tree:
        """Puts each row of stacked sums on its replica's devices."""
        return jax.tree.map(self.stack.place_rows, sums) if self.stack else sums

    def make_zero_updates(self, stacked: Leaves, params: Leaves) -> Leaves:
        """Returns zeros like the sums, but without the rows, and sharded like the params."""

        def make_zero(rows: jax.Array, param: Any) -> jax.Array:
            dtype = jnp.float32 if dtypes.is_narrow(rows) else rows.dtype
            if param is None:
                return (
                    jnp.zeros(rows.shape[1:], dtype) if self.stack else jnp.zeros_like(rows, dtype)
                )
            return placement.tie_to_param(param, jnp.zeros_like(param, dtype))

        return {name: make_zero(rows, params[name]) for name, rows in stacked.items()}

    def merge(self, other: "Reduction") -> "Reduction":
        for name, mine, theirs in (
            ("mesh", self.stack, other.stack),
            ("codec", self.codec, other.codec),
        ):
            if mine and theirs and mine != theirs:
                raise ValueError(
                    f"Two nested accumulate each have a `{name}`. Give it to only one."
                )
        stack = self.stack or other.stack
        bound = {*self.axis_names, *other.axis_names} - set(stack.axes if stack else ())
        return Reduction(tuple(sorted(bound, key=repr)), stack, self.codec or other.codec)

    def add_up(
        self, sums: WindowSums, residuals: Leaves, params: Leaves, scattered: dict[Name, int]
    ) -> tuple[WindowSums, Leaves]:
        """Adds up the replicas' sums, and returns them with the new residuals.

        Of a gradient in `scattered`, each replica gets only its share along that axis.
        """
        if scattered:
            return self._scatter(sums, residuals, params, scattered)
        like = self.make_zero_updates(sums.gradient_sum, params) if self.stack else None
        if self.codec and self.stack:
            sums, residuals = _sum_compressed_rows(
                sums, residuals, self.codec, self.axis_names, self.stack
            )
        elif self.codec:
            sums, residuals = _sum_compressed(sums, residuals, self.codec, self.axis_names)
        else:
            sums = collectives.sum_rows(sums, self.stack) if self.stack else sums
            sums = collectives.sum_over_replicas(sums, self.axis_names) if self.axis_names else sums
        if self.stack:
            sums = sums._replace(gradient_sum=trees.cast_like(sums.gradient_sum, like))
        return sums, residuals

    def _scatter(
        self, sums: WindowSums, residuals: Leaves, params: Leaves, scattered: dict[Name, int]
    ) -> tuple[WindowSums, Leaves]:
        names, grads = self.axis_names, sums.gradient_sum
        direct = {} if self.codec else scattered
        others = sums._replace(gradient_sum={n: x for n, x in grads.items() if n not in direct})
        sums, residuals = self.add_up(others, residuals, params, {})
        shares = {
            name: lax.psum_scatter(grads[name], names, scatter_dimension=axis, tiled=True)
            if name in direct
            else partition.resplit(names, partition.Slice(sums.gradient_sum[name]), axis)
            for name, axis in scattered.items()
        }
        return sums._replace(gradient_sum=sums.gradient_sum | shares), residuals

    def take_largest(self, statistics: Leaves) -> Leaves:
        """Returns the replicas' maximum of each FP8 statistic."""
        if self.stack:
            statistics = jax.tree.map(lambda rows: collectives.replace_nan(rows).max(0), statistics)
        return collectives.take_maximum(statistics, self.axis_names)


def _sum_compressed(
    sums: WindowSums, residuals: Leaves, codec: Codec, names: axes.Axes
) -> tuple[WindowSums, Leaves]:
    """Sums the windows through a codec.

    Codes cannot carry an overflow, so it is counted, and put back after the exchange.
    """
    sound = {name: finite.is_all_finite(grad) for name, grad in sums.gradient_sum.items()}
    grads = {name: trees.zero_unless(sound[name], x) for name, x in sums.gradient_sum.items()}
    totals, new, *_ = compressed.exchange(grads, residuals, jnp.array(True), codec, names)
    faults = {name: (~is_sound).astype(jnp.float32) for name, is_sound in sound.items()}
    scalars, faults = collectives.sum_over_replicas(
        (sums._replace(gradient_sum=None), faults), names
    )
    totals = {
        name: x + finite.make_nan_unless(faults[name] == 0, x.dtype) for name, x in totals.items()
    }
    # A leaf that is not applied has delivered nothing.
    delivered = {name: (faults[name] == 0) & (scalars.weight_sum != 0) for name in totals}
    fed = sorted(residuals.keys() & totals.keys())
    kept = {name: jnp.where(delivered[name], new[name], residuals[name]) for name in fed}
    return scalars._replace(gradient_sum=totals), residuals | kept


def _sum_compressed_rows(
    sums: WindowSums, residuals: Leaves, codec: Codec, names: axes.Axes, stack: Layout
) -> tuple[WindowSums, Leaves]:
    def sum_row(rows: tuple[WindowSums, Leaves]) -> tuple[WindowSums, Leaves]:
        sums, residuals = jax.tree.map(lambda x: jnp.squeeze(x, 0), replace_empty(rows))
        sums, residuals = _sum_compressed(sums, residuals, codec, (*stack.axes, *names))
        return sums, jax.tree.map(lambda x: x[None], residuals)

    return jax.shard_map(
        sum_row,
        mesh=stack.make_sharding().mesh,
        in_specs=PartitionSpec(stack.axes),
        out_specs=(PartitionSpec(), PartitionSpec(stack.axes)),
        axis_names=set(stack.axes),
        check_vma=False,
    )((sums, residuals))
