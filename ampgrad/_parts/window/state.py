"""The settings of a window, and the state that they need."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import counters, dtypes, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._comm import compressed
from ampgrad._forms import shares
from ampgrad._leaves import LeafTable
from ampgrad._parts.window.reduction import Reduction, WindowSums
from ampgrad._state import slots
from ampgrad._state.nesting import find_states, make_settings_error, unbox
from ampgrad._state.slots import Heal, Like, Loss, Merge, Metrics, Option, Place, Slot

TRACKABLE = "value", "weight", "grad_norm", "update_norm", "noise_scale"

_DTYPES = {"float32", "bfloat16"}
_TRACKED: Any = {"label": "tracked numbers", "starts_at": 0}
_SUM: Any = {"merge": Merge.SUM, "starts_at": 0, "may_stack": True}
_OF_OPEN_WINDOW: Any = _SUM | {
    "like": Like.PARAMS,
    "label": "window sums",
    "discard": "window",
    # Between windows, the sums are stale.
    "loss": Loss("an open window", "Close it first, with flush=True", shown_by="micro_step"),
}


@slots.allow_pickling
class NoiseSums(NamedTuple):
    """Sums over the micro-batches of the open window that had weight."""

    square_sum: jax.Array  # Of weight times squared gradient norm.
    batches: jax.Array
    weight_sum: jax.Array


@slots.allow_pickling
class NoiseEstimate(NamedTuple):
    """Moving averages from 0, whose ratio is the gradient noise scale."""

    noise: jax.Array
    signal: jax.Array

    def compute_scale(self) -> jax.Array:
        """Returns 0 before there is an estimate, and inf while the noise hides the signal."""
        noise, signal = (jnp.maximum(unbox(x), 0) for x in self)
        return noise / jnp.where(noise > 0, signal, 1)


class AccumulateState(NamedTuple):
    micro_step: Annotated[jax.Array, Slot(discard="window")]
    windows: jax.Array
    applied: jax.Array  # The last call closed a window that had weight.
    options: dict[str, Any]
    inner_state: Tree

    # A WindowSums, unless every=1.
    sums = Option("window", may_be_narrow=True, signed_flag="value_weight_sum", **_OF_OPEN_WINDOW)
    maxima = Option("maxima", **_OF_OPEN_WINDOW)  # Of the FP8 statistics in the open window.
    noise_sums = Option("noise_sums", **_TRACKED | _SUM)
    # What a codec has not sent yet. That of a wild gradient would ruin a healed replica again.
    residual = Option(
        "residual",
        like=Like.PARAMS,
        label="error feedback",
        on_heal=Heal.RESET,
        discard="residual",
        loss=Loss("residuals of error feedback", "Keep the codec, mask and mesh"),
        **_SUM,
    )
    shards = shares.RECORD
    tracked_value = Option("tracked_value", **_TRACKED)
    tracked_weight = Option("tracked_weight", **_TRACKED)
    tracked_grad_norm = Option("tracked_grad_norm", **_TRACKED)
    tracked_update_norm = Option("tracked_update_norm", **_TRACKED)
    tracked_noise_scale = Option("tracked_noise_scale", **_TRACKED)  # A NoiseEstimate.

    @property
    def tracked(self) -> dict[str, Any]:
        """The figures of the last closed window, by their names in `track`."""
        found = {name: getattr(self, f"tracked_{name}") for name in TRACKABLE}
        return {name: x for name, x in found.items() if x is not None}


def _report(state: AccumulateState, inner: Metrics) -> Metrics:
    own = {
        name: x.compute_scale() if isinstance(x, NoiseEstimate) else unbox(x)
        for name, x in state.tracked.items()
    }
    # Inner wrappers do not run in mid-window, so their flags are from an earlier call.
    if "finite" in inner:
        own["finite"] = inner["finite"] | ~unbox(state.applied)
    if "synced" in inner:
        own["synced"] = inner["synced"] & (unbox(state.micro_step) == 0)
    return own


slots.declare(
    AccumulateState,
    "accumulate",
    Place.WINDOW,
    discard="window",
    metrics={
        **dict.fromkeys(("micro_step", "value", "weight", "noise_scale"), jnp.maximum),
        **dict.fromkeys(("grad_norm", "update_norm"), jnp.hypot),
        "windows": jnp.minimum,
        "applied": jnp.logical_and,
    },
    report=_report,
)


class Window(NamedTuple):
    every: Any
    average: bool
    reduction: Reduction
    track: tuple[str, ...] = ()
    trainable: Any = None
    dtype: Any = jnp.dtype(jnp.float32)  # Of the gradients' sums.
    seed: Any = 0
    shards_state: bool = False

    state_type = AccumulateState

    @property
    def keeps_sums(self) -> bool:
        return not (isinstance(self.every, int) and self.every == 1)

    @property
    def averages_locally(self) -> bool:
        """Whether it divides as it adds. With replicas, that has to wait for the reduction."""
        return self.average and not self.reduction.has_replicas

    def name_key(self, option: Option) -> str:
        """Returns the key that an option which may be stacked has with these settings."""
        return slots.STACKED * bool(self.reduction.stack) + option.key


def merge(outer: Window, inner: Window) -> Window:
    """Makes one window of two that are directly nested."""
    if outer.keeps_sums and inner.keeps_sums:
        raise ValueError(
            f"accumulate(every={outer.every!r}) wraps another accumulate(every={inner.every!r})."
            " Keep one, with the whole window as `every`; mixed_precision includes one."
        )
    if outer.trainable is not None and inner.trainable is not None:
        raise ValueError("Two nested accumulate each have `trainable`. Give it to only one.")
    summing = outer if outer.keeps_sums else inner
    return Window(
        every=summing.every,
        average=outer.average and inner.average,
        reduction=outer.reduction.merge(inner.reduction),
        track=tuple(sorted({*outer.track, *inner.track})),
        trainable=inner.trainable if outer.trainable is None else outer.trainable,
        dtype=min(outer.dtype, inner.dtype, key=lambda dtype: dtype.itemsize),
        seed=summing.seed,
        shards_state=outer.shards_state or inner.shards_state,
    )


def init(window: Window, params: Tree, statistics: Tree, inner_state: Tree) -> AccumulateState:
    def make_numbers(count: int, dtype: Any = jnp.float32) -> list[jax.Array]:
        return [jnp.zeros((), dtype) for _ in range(count)]

    reduction, tracks_noise, own = window.reduction, "noise_scale" in window.track, {}
    if tracks_noise and not (window.keeps_sums or reduction.has_replicas):
        raise ValueError(
            "track has 'noise_scale', which compares the gradients within a window, but with "
            "every=1 and no axis_name there is only one. Pass every=k, and make one call for "
            "each micro-batch in place of value_and_grad(..., microbatches=k)."
        )
    if window.keeps_sums:
        zeros = _make_zeros(params, window.dtype)
        sums = WindowSums(zeros, *make_numbers(3, choose_scalar_dtype(zeros)))
        own[AccumulateState.sums] = params, sums
        if tracks_noise:
            own[AccumulateState.noise_sums] = None, NoiseSums(*make_numbers(3))
        if jax.tree.leaves(statistics):
            own[AccumulateState.maxima] = statistics, _make_zeros(statistics, jnp.float32)
    if reduction.keeps_residual:
        own[AccumulateState.residual] = params, compressed.init_residuals(params)
    options = {window.name_key(option): reduction.add_rows(*x) for option, x in own.items()}
    for name in window.track:
        first = NoiseEstimate(*make_numbers(2)) if name == "noise_scale" else make_numbers(1)[0]
        options[f"tracked_{name}"] = first
    return AccumulateState(
        counters.make_zero(), counters.make_zero(), jnp.array(False), options, inner_state
    )


def require_fit(window: Window, state: AccumulateState, leaves: LeafTable) -> None:
    """Refuses a state that was made with other settings, or for other params."""

    def has(option: Option) -> bool:
        return window.name_key(option) in state.options

    if set(state.tracked) != set(window.track):
        raise make_settings_error(f"with track={tuple(sorted(state.tracked))}, not {window.track}")
    if not has(AccumulateState.sums) and (window.keeps_sums or state.sums):
        raise make_settings_error("with every=1, or with another `mesh` setting")
    if window.reduction.keeps_residual != has(AccumulateState.residual):
        raise make_settings_error("with another setting of the codec's error feedback")
    if (totals := read_totals(state)) is None:
        return
    if leaves.statistics and state.maxima is None:
        raise ValueError(
            "The gradients hold FP8 statistics, but the params given to init() did not. Call "
            "init() with the whole tree that you differentiate."
        )
    if others := {x.dtype.name for x in totals.values()} & _DTYPES - {window.dtype.name}:
        raise make_settings_error(f"with accumulator_dtype={others.pop()}")
    trees.require_all(totals, leaves.params, "an accumulator")
    for name, grad in leaves.trained.items():
        if name not in totals or totals[name].shape != grad.shape:
            raise ValueError(
                f"A gradient of shape {grad.shape} has no accumulator of that shape. Call init() "
                "with the params that you differentiate."
            )


def read_totals(state: AccumulateState) -> Leaves | None:
    """Returns the gradients' sums, or `None` if this state keeps none."""
    return state.sums and trees.name_leaves(state.sums.gradient_sum)


def has_window_sums(tree: Tree) -> bool:
    return any(state.sums for state in find_states(tree, Place.WINDOW))


def choose_scalar_dtype(tree: Tree) -> Any:
    """Returns fp32, or float64 beside float64 gradients."""
    floats = filter(dtypes.is_inexact, jax.tree.leaves(tree))
    doubles = any(jnp.finfo(jnp.result_type(leaf)).bits == 64 for leaf in floats)
    return jnp.float64 if doubles else jnp.float32


def _make_zeros(params: Tree, dtype: Any) -> Tree:
    def make_zero(param: Any) -> jax.Array | None:
        if not dtypes.is_inexact(param):
            return None
        return jnp.zeros_like(param, dtype if dtypes.is_single(param) else param.dtype)

    return jax.tree.map(make_zero, params)
