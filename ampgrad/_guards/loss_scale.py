"""The loss scale: a guard that skips a step which is not finite, and moves the scale."""

import dataclasses
import math
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, counters, dtypes, finite, scale_slips, trees
from ampgrad._base.arguments import AxisName, Scalar, is_traced
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts.checks import Checks
from ampgrad._parts.guard import Evidence, Guard
from ampgrad._sharding.processes import is_zero
from ampgrad._state import slots
from ampgrad._state.nesting import make_settings_error, unbox
from ampgrad._state.slots import Heal, Merge, Metrics, Option, Place, Slot
from ampgrad._step.transformation import wrap

_SMALLEST_SCALE = 2.0**-126
_LARGEST_SCALE = float(jnp.finfo(jnp.float32).max)

# A replica takes over the scale and its course from another, and keeps its own count of skips.
_Copied = Annotated[jax.Array, Slot(on_heal=Heal.COPY)]


def dynamic_loss_scale(
    inner: optax.GradientTransformation,
    *,
    initial_scale: Scalar = 2.0**15,
    growth_interval: int = 2000,
    growth_factor: Scalar = 2.0,
    backoff_factor: Scalar = 0.5,
    backoff_after: int = 1,
    min_scale: Scalar | None = 1.0,
    max_scale: Scalar | None = 2.0**32,
    model_axis_name: AxisName | None = None,
    check: str = "gradient",
    track_overflows: bool = False,
    hysteresis: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Skips steps with a non-finite gradient, and keeps the loss scale as high as it can be.

    Take gradients with `ampgrad.value_and_grad`, which reads the scale from the state. `update`
    expects them unscaled. A skipped step changes nothing in `inner`.

    Args:
        inner: Any Optax transformation.
        initial_scale: The first scale, within the bounds.
        growth_interval: Clean steps in a row that multiply the scale by `growth_factor`.
        growth_factor: At least 1.
        backoff_factor: Above 0 and at most 1.
        backoff_after: Skips in a row that multiply the scale by `backoff_factor`.
        min_scale: The floor. With `None`, a change that would leave fp32's range is not made.
        max_scale: The ceiling, likewise.
        model_axis_name: The axis or axes over which the model is split by hand. All its shards
            then skip together. Clip with `ampgrad.clip_by_global_norm`: Optax's sees one shard.
        check: `"gradient"` skips a gradient whose squared norm is not finite, as it is not with
            NaN, with inf, or from a norm of about 2e19 on. `"result"` also skips any step whose
            new params or state would not be finite, which costs a second pass.
        track_overflows: Whether to count overflows by leaf, for `overflow_counts`.
        hysteresis: Megatron's rule, in place of `backoff_after`. The scale falls at this many
            overflows since it last grew, in a row or not, and at every further one until it grows.

    Returns:
        The wrapped transformation.

    References:
        Micikevicius et al., "Mixed Precision Training", 2018, arXiv:1710.03740.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.dynamic_loss_scale(optax.sgd(1.0), initial_scale=4, growth_interval=2)
        >>> opt_state = tx.init(0.0)
        >>> for grad in 1.0, 1.0, jnp.nan:
        ...     update, opt_state = tx.update(grad, opt_state)
        ...     print(update, ampgrad.metrics(opt_state)["loss_scale"])
        -1.0 4.0
        -1.0 8.0
        -0.0 4.0
    """
    overflows = arguments.parse_integer("backoff_after", backoff_after, minimum=1)
    if hysteresis is not None:
        if not arguments.is_traced(overflows) and overflows != 1:
            raise ValueError(
                f"hysteresis={hysteresis!r} and backoff_after={backoff_after!r} are two rules for "
                "when the scale falls. Pass only one."
            )
        overflows = arguments.parse_integer("hysteresis", hysteresis, minimum=1)
    rule = DynamicRule(
        initial_scale=check_scale("initial_scale", initial_scale),
        growth_interval=arguments.parse_integer("growth_interval", growth_interval, minimum=1),
        growth_factor=arguments.parse_number(
            "growth_factor", growth_factor, lambda x: 1 <= x < math.inf, "a factor of at least 1"
        ),
        backoff_factor=arguments.parse_number(
            "backoff_factor", backoff_factor, lambda x: 0 < x <= 1, "a factor above 0, up to 1"
        ),
        backoff_after=overflows,
        is_cumulative=hysteresis is not None,
        min_scale=None if min_scale is None else check_scale("min_scale", min_scale),
        max_scale=None if max_scale is None else check_scale("max_scale", max_scale),
    )
    arguments.require_order("min_scale", rule.min_scale, "max_scale", rule.max_scale)
    arguments.require_order("min_scale", rule.min_scale, "initial_scale", rule.initial_scale)
    arguments.require_order("initial_scale", rule.initial_scale, "max_scale", rule.max_scale)
    return _wrap(inner, rule, model_axis_name, check, track_overflows)


def static_loss_scale(
    inner: optax.GradientTransformation,
    scale: Scalar,
    *,
    model_axis_name: AxisName | None = None,
    check: str = "gradient",
    track_overflows: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Like `dynamic_loss_scale`, with a scale that never moves. A scale of 1 suits bf16.

    Args:
        inner: Any Optax transformation.
        scale: The scale. It wins over that of a restored state.
        model_axis_name: As for `dynamic_loss_scale`.
        check: As for `dynamic_loss_scale`.
        track_overflows: Whether to count overflows by leaf, for `overflow_counts`.

    Returns:
        The wrapped transformation.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.static_loss_scale(optax.sgd(1.0), 128)
        >>> _, opt_state = tx.update(jnp.inf, tx.init(0.0))
        >>> report = ampgrad.metrics(opt_state)
        >>> print(report["loss_scale"], report["skipped_steps"])
        128.0 1
    """
    rule = StaticRule(check_scale("scale", scale))
    return _wrap(inner, rule, model_axis_name, check, track_overflows)


def check_scale(name: str, scale: Any) -> Any:
    return arguments.parse_number(
        name,
        scale,
        lambda x: _SMALLEST_SCALE <= x <= _LARGEST_SCALE,
        "a positive scale in fp32's normal range, such as 2**15",
    )


def _wrap(
    inner: Any, rule: "DynamicRule | StaticRule", model_axis_name: Any, check: Any, track: Any
) -> optax.GradientTransformationExtraArgs:
    model_axes = arguments.parse_axes("model_axis_name", model_axis_name, optional=True)
    tracks_overflows = arguments.parse_boolean("track_overflows", track)
    covers_result = arguments.parse_choice("check", check, ("gradient", "result")) == "result"
    return wrap(inner, LossScale(rule, tracks_overflows, Checks(model_axes, covers_result)))


class LossScaleState(NamedTuple):
    loss_scale: Annotated[jax.Array, Slot(merge=Merge.SMALLEST, on_heal=Heal.COPY)]
    good_steps: _Copied  # Toward the next growth.
    bad_steps: _Copied  # Toward the next back-off.
    skipped_steps: jax.Array
    consecutive_skips: _Copied
    skips_at_minimum: _Copied  # In a row, with no lower scale left. Format 1 may hold -1 for 0.
    at_maximum: _Copied
    applied: jax.Array
    options: dict[str, Any]
    inner_state: Tree

    overflows = Option("overflows", starts_at=0)  # A count for each leaf.


def _report(state: LossScaleState, _: Metrics) -> Metrics:
    return {"finite": unbox(state.consecutive_skips) == 0}


def _drop_unit_scale(old: Leaves, new: Leaves, _: list[str]) -> tuple[Leaves, Leaves]:
    """Starts afresh after a static scale of 1, from which a dynamic one takes 30,000 steps."""
    scale = old[key := ("loss_scale",)]
    is_unit = (scale == 1) & (old[("good_steps",)] == 0) & (old[("consecutive_skips",)] == 0)
    return old | {key: scale if is_zero(is_unit) else jnp.where(is_unit, new[key], scale)}, new


slots.declare(
    LossScaleState,
    "dynamic_loss_scale or static_loss_scale",
    Place.SCALE,
    discard="loss_scale",
    title="loss scale",
    metrics={
        "loss_scale": jnp.minimum,
        "consecutive_skips": jnp.maximum,
        "finite": jnp.logical_and,
    },
    report=_report,
    convert=_drop_unit_scale,
    skips="skipped_steps",
    skips_non_finite=True,
)


class DynamicRule(NamedTuple):
    initial_scale: Any
    growth_interval: Any
    growth_factor: Any
    backoff_factor: Any
    backoff_after: Any
    is_cumulative: bool  # Whether overflows count until the scale grows, and not only in a row.
    min_scale: Any
    max_scale: Any

    def grow(self, scale: jax.Array) -> jax.Array:
        higher = scale * self.growth_factor
        if self.max_scale is None:
            return jnp.where(finite.is_finite(higher), higher, scale)
        return jnp.minimum(higher, self.max_scale)

    def back_off(self, scale: jax.Array) -> jax.Array:
        lower = scale * self.backoff_factor
        if self.min_scale is None:
            return jnp.where(lower >= _SMALLEST_SCALE, lower, scale)
        return jnp.maximum(lower, self.min_scale)

    def is_at_maximum(self, scale: jax.Array) -> jax.Array:
        return (self.grow(scale) <= scale) & (self.growth_factor > 1)

    def move(self, state: LossScaleState, is_finite: jax.Array) -> LossScaleState:
        good_steps = jnp.where(is_finite, counters.increment(state.good_steps), 0)
        bad_steps = counters.increment(state.bad_steps, ~is_finite)
        grows = good_steps >= self.growth_interval
        backs_off = ~is_finite & (bad_steps >= self.backoff_after)
        forgives = grows if self.is_cumulative else is_finite | backs_off
        scale = jnp.where(grows, self.grow(state.loss_scale), state.loss_scale)
        return state._replace(
            loss_scale=jnp.where(backs_off, self.back_off(scale), scale),
            good_steps=jnp.where(grows, 0, good_steps),
            bad_steps=jnp.where(forgives, 0, bad_steps),
        )


class StaticRule(NamedTuple):
    initial_scale: Any

    def back_off(self, scale: jax.Array) -> jax.Array:
        return scale

    def is_at_maximum(self, scale: jax.Array) -> jax.Array:
        return jnp.zeros_like(scale, bool)

    def move(self, state: LossScaleState, is_finite: jax.Array) -> LossScaleState:
        # The setting wins over a restored state's scale.
        return state._replace(loss_scale=jnp.full_like(state.loss_scale, self.initial_scale))


@dataclasses.dataclass(frozen=True, eq=False)
class LossScale(Guard):
    rule: DynamicRule | StaticRule
    tracks_overflows: bool
    checks: Checks | None

    state_type = LossScaleState

    def init(self, params: Tree) -> LossScaleState:
        def start_count(param: Any) -> jax.Array | None:
            return counters.make_zero() if dtypes.is_inexact(param) else None

        initial, options = jnp.array(self.rule.initial_scale, jnp.float32), {}
        if self.tracks_overflows:
            options[LossScaleState.overflows.key] = jax.tree.map(start_count, params)
        return LossScaleState(
            loss_scale=initial,
            good_steps=counters.make_zero(),
            bad_steps=counters.make_zero(),
            skipped_steps=counters.make_zero(),
            consecutive_skips=counters.make_zero(),
            skips_at_minimum=counters.make_zero(),
            at_maximum=self.rule.is_at_maximum(initial),
            applied=jnp.array(False),
            options=options,
            inner_state=None,
        )

    def refuse_slips(self, state: LossScaleState, grads: Tree, params: Tree) -> None:
        """Refuses gradients of a loss that was not scaled. A static scale of 1 takes any."""
        is_dynamic, setting = isinstance(self.rule, DynamicRule), self.rule.initial_scale
        if grads is not None and (is_dynamic or (not is_traced(setting) and setting > 1)):
            scale_slips.require_scaled(state.loss_scale, is_dynamic, grads, params)

    def judge(self, state: LossScaleState, evidence: Evidence) -> tuple[Any, LossScaleState]:
        if self.tracks_overflows and not LossScaleState.overflows.find_key(state):
            raise make_settings_error("without track_overflows")
        rule, is_finite = self.rule, evidence.check.is_sound
        is_stuck = ~is_finite & (rule.back_off(state.loss_scale) >= state.loss_scale)
        moved = rule.move(state, is_finite)
        at_minimum = counters.increment(state.skips_at_minimum.clip(0))
        return is_finite, slots.put(
            moved,
            skipped_steps=counters.increment(state.skipped_steps, ~is_finite),
            consecutive_skips=jnp.where(is_finite, 0, counters.increment(state.consecutive_skips)),
            skips_at_minimum=jnp.where(is_stuck, at_minimum, 0),
            at_maximum=rule.is_at_maximum(moved.loss_scale),
            overflows=self._count_overflows(state.overflows, evidence),
        )

    def _count_overflows(self, counts: Tree, evidence: Evidence) -> Tree:
        if counts is None or self.checks is None:
            return counts
        flags, old = evidence.check.by_leaf(), trees.name_leaves(counts)
        faults = ~axes.holds_everywhere(
            jnp.array(list(flags.values()), bool), self.checks.model_axes
        )
        new = {name: counters.increment(old[name], faults[i]) for i, name in enumerate(flags)}
        return trees.replace_leaves(counts, new)
