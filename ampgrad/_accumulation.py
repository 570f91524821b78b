"""Gradient accumulation, with the optimizer and the all-reduce run once per window."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ampgrad._core import arguments, axes, counters, dtypes, trees
from ampgrad._core.arguments import AxisName, Schedule
from ampgrad._core.gate import gate
from ampgrad._core.stage import Call, Proposal
from ampgrad._core.state import AccumulateState, WindowSums
from ampgrad._core.trees import Tree
from ampgrad._core.wrapper import Wrapper, as_stage


def accumulate(
    inner: optax.GradientTransformation,
    every: int | Schedule,
    *,
    average: bool = True,
    axis_name: AxisName | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Sums micro-batch gradients in fp32, and runs `inner` once per window.

    Other calls return zero updates. `update` takes three optional scalars:

    - `weight`, such as a token count, makes the window's gradient Σwg / Σw. Weight 0 ignores a
      micro-batch, even a NaN one, and a window with no weight does not run `inner`.
    - `flush=True` closes the window with this call. It must be the same on all replicas.
    - `value`, the loss, reaches `inner` as the window's weighted mean.

    Args:
        inner: Any Optax transformation. Chain clipping inside it.
        every: Micro-batches per window, or a schedule of the number of completed windows.
        average: If false, `inner` gets Σwg.
        axis_name: The data-parallel axis or axes. The sums then also run over replicas, with one
            all-reduce per window. Do not `pmean` the gradients yourself.

    Example:
        >>> import ampgrad, optax
        >>> tx = ampgrad.accumulate(optax.sgd(1.0), every=2)
        >>> _, opt_state = tx.update(1.0, tx.init(0.0), weight=1)
        >>> update, opt_state = tx.update(3.0, opt_state, weight=9)
        >>> print(update)
        -2.8
    """
    return Accumulate(
        as_stage(inner),
        every=arguments.integer_or_schedule("every", every),
        average=arguments.boolean("average", average),
        axis_names=arguments.axis_names("axis_name", axis_name, optional=True),
    ).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulate(Wrapper):
    every: Any
    average: bool
    axis_names: axes.Axes
    state_type = AccumulateState

    @property
    def keeps_sums(self) -> bool:
        return not (isinstance(self.every, int) and self.every == 1)

    def replica_axes(self) -> axes.Axes:
        return self.axis_names

    def around_own_kind(self, inner: "Accumulate") -> "Accumulate":
        if self.keeps_sums and inner.keeps_sums:
            raise ValueError(
                f"accumulate(every={self.every!r}) wraps another accumulate(every={inner.every!r})."
                " Keep one, with the whole window as `every`; mixed_precision includes one."
            )
        return Accumulate(
            inner.inner,
            every=self.every if self.keeps_sums else inner.every,
            average=self.average and inner.average,
            axis_names=tuple(sorted({*self.axis_names, *inner.axis_names}, key=repr)),
        )

    def initial_state(self, params: Tree) -> AccumulateState:
        options = {}
        if self.keeps_sums:
            zeros = jax.tree.map(_zero_sum, params)
            dtype = _scalar_dtype(zeros)
            options["window"] = WindowSums(zeros, *(jnp.zeros((), dtype) for _ in range(3)))
        return AccumulateState(
            micro_step=counters.zero(),
            windows=counters.zero(),
            applied=jnp.array(False),
            options=options,
            inner_state=self.inner.initial_state(params),
        )

    def step(self, call: Call, state: AccumulateState) -> tuple[Proposal, AccumulateState]:
        if "window" in state.options:
            return self._step_in_window(call, state)
        if self.keeps_sums:
            raise ValueError(
                f"This state was made with every=1 and has no accumulator, but every is now "
                f"{self.every!r}. Keep every=1, or start from a new init()."
            )
        sums, weighted = _micro_batch(call)
        if self.average and not self.axis_names:  # wg / w would only add rounding errors.
            grads = trees.zero_unless(sums.weight_sum != 0 if weighted else True, call.grads)
            sums = sums._replace(gradient_sum=grads)
        updates, applied, inner_state = self._close(call, sums, weighted, state.inner_state)
        return Proposal(updates), state._replace(
            micro_step=counters.zero(),
            windows=counters.incremented(state.windows),
            applied=applied,
            inner_state=inner_state,
        )

    def _step_in_window(
        self, call: Call, state: AccumulateState
    ) -> tuple[Proposal, AccumulateState]:
        micro_step = counters.incremented(state.micro_step)
        closes = micro_step >= counters.length_at(self.every, state.windows)
        if (flush := call.extra_args.get("flush")) is not None:
            closes |= arguments.scalar_argument("flush", flush, bool)

        stored = state.options["window"]
        addend, weighted = _micro_batch(call)
        with jax.named_scope("accumulate"):
            sums = _added(addend, stored, state.micro_step > 0)
            if self.average and not self.axis_names:
                # Here the division shares the addition's pass over memory.
                mean = _divided(sums.gradient_sum, sums.weight_sum, when=closes)
                sums = sums._replace(gradient_sum=mean)

        # The accumulator's buffer carries the update out of the gate.
        buffer, applied, inner_state = gate(
            closes,
            lambda carry: self._close(
                call, sums._replace(gradient_sum=carry[0]), weighted, carry[2]
            ),
            (sums.gradient_sum, jnp.array(False), state.inner_state),
        )
        kept = trees.map_all(lambda leaf: None if trees.is_absent(leaf) else leaf, buffer)
        return Proposal(trees.zero_unless(closes, buffer)), AccumulateState(
            micro_step=jnp.where(closes, 0, micro_step),
            windows=counters.incremented(state.windows, closes),
            applied=applied,
            options=state.options | {"window": sums._replace(gradient_sum=kept)},
            inner_state=inner_state,
        )

    def _close(
        self, call: Call, sums: WindowSums, weighted: bool, inner_state: Tree
    ) -> tuple[Tree, jax.Array, Tree]:
        """Runs `inner` on a window. Without replicas, the caller has already averaged it."""
        if self.axis_names:
            with jax.named_scope("reduce_window"):
                sums = axes.total(sums, self.axis_names)
            if self.average:
                sums = sums._replace(gradient_sum=_divided(sums.gradient_sum, sums.weight_sum))

        extra_args = dict(call.extra_args)
        if extra_args.get("weight") is not None:
            extra_args["weight"] = sums.weight_sum
        if extra_args.get("value") is not None:
            mean = _divided(sums.value_sum, sums.value_weight_sum)
            extra_args["value"] = jnp.where(sums.value_weight_sum != 0, mean, jnp.nan)
        active = sums.weight_sum != 0 if weighted else True
        # A leaf that the whole window left without a gradient is frozen, and must not decay.
        has_gradient = trees.map_present(
            lambda total, grad: jnp.any(total != 0) if trees.is_absent(grad) else True,
            sums.gradient_sum,
            call.grads,
        )
        window = Call(
            sums.gradient_sum, call.params, extra_args, active, self.axis_names, has_gradient
        )
        proposal, inner_state = self.inner.step(window, inner_state)
        return proposal.updates(call.params), jnp.asarray(active), inner_state


def _micro_batch(call: Call) -> tuple[WindowSums, bool]:
    """This call's share of each sum, and whether its weight could be 0."""
    dtype = _scalar_dtype(call.grads)
    given, value = call.extra_args.get("weight"), call.extra_args.get("value")
    weight = arguments.scalar_argument("weight", 1 if given is None else given, dtype)
    if given is not None and not arguments.is_traced(given) and not 0 <= given < float("inf"):
        raise ValueError(f"weight={given!r} is out of range. Pass a finite weight of at least 0.")
    weighted = given is not None or call.active is not True
    weight = jnp.where(call.active, weight, 0)

    def share(tree: Tree) -> Tree:
        if not weighted:
            return tree
        return trees.zero_unless(
            weight != 0, jax.tree.map(lambda x: x * weight.astype(x.dtype), tree)
        )

    if value is None:
        value_sums = jnp.zeros_like(weight), jnp.zeros_like(weight)
    else:
        value_sums = share(arguments.scalar_argument("value", value, dtype)), weight
    return WindowSums(share(call.grads), weight, *value_sums), weighted


def _added(addend: WindowSums, stored: WindowSums, in_window: jax.Array) -> WindowSums:
    """The first micro-batch overwrites the sums, which saves a pass to clear them."""

    def add(new: Any, old: jax.Array | None) -> Any:
        if trees.is_absent(new):  # An earlier call of the window may have had a gradient here.
            return new if old is None else trees.zero_unless(in_window, old)
        if old is None or old.shape != new.shape:
            raise ValueError(
                f"A gradient of shape {new.shape} has no accumulator of that shape. Call init() "
                "with the params that you differentiate."
            )
        new = trees.typed_like(new, old)
        return jnp.where(in_window, old + new, new)

    return trees.map_all(add, addend, stored)


def _divided(tree: Tree, weight: jax.Array, when: Any = True) -> Tree:
    divisor = jnp.where(when & (weight != 0), weight, 1)
    return jax.tree.map(lambda x: x / divisor.astype(x.dtype), tree)


def _zero_sum(param: Any) -> jax.Array | None:
    if not dtypes.is_inexact(param):
        return None
    return jnp.zeros_like(param, jnp.float32 if dtypes.is_narrow(param) else param.dtype)


def _scalar_dtype(tree: Tree) -> Any:
    """fp32, or float64 beside float64 gradients."""
    doubles = any(jnp.finfo(leaf.dtype).bits == 64 for leaf in jax.tree.leaves(tree))
    return jnp.float64 if doubles else jnp.float32
