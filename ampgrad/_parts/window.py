"""Gradient accumulation: the weighted sums of a window, and when it closes.

With stacked gradients, each sum has a leading replica axis.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ampgrad._base import arguments, axes, counters, dtypes, noise, trees
from ampgrad._base.derivatives import differentiated_as
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives, compressed
from ampgrad._comm.reduction import Reduction
from ampgrad._leaves import LeafTable
from ampgrad._sharding import processes
from ampgrad._state import (
    NO_GRADIENT,
    AccumulateState,
    LocalSGDState,
    LossScaleState,
    SpikeState,
    WindowSums,
    all_states,
    other_settings_error,
)

_SUMS = "window", "maxima", "noise_sums"
_DTYPES = "float32", "bfloat16"
_HAS_GRADIENT = "has_gradient"


class Window(NamedTuple):
    every: Any
    average: bool
    reduction: Reduction
    track: tuple[str, ...] = ()
    trainable: Any = None
    dtype: Any = jnp.dtype(jnp.float32)  # Of the gradients' sums.
    seed: Any = 0
    shards_state: bool = False

    @property
    def keeps_sums(self) -> bool:
        return not (isinstance(self.every, int) and self.every == 1)

    @property
    def averages_locally(self) -> bool:
        """With replicas, the division has to wait for the reduction."""
        return self.average and not self.reduction.has_replicas


class Tally(NamedTuple):
    """The window with this call counted, in all but the gradients' sums."""

    sums: WindowSums
    statistics: Leaves  # The largest that were proposed. None is negative.
    weight: jax.Array | None  # Of this call; `None` if it is known to be 1.
    continues: jax.Array | None  # Earlier calls belong to the window; `None` without sums.
    closes: Any
    # More sums that join the window's reduction. Those whose key the state has are kept in it.
    riders: dict[str, Tree]
    has_batch: bool = True  # False for a call that only closes the window.


def merge(outer: Window, inner: Window) -> Window:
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
        reduction=outer.reduction.merged(inner.reduction),
        track=tuple(sorted({*outer.track, *inner.track})),
        trainable=inner.trainable if outer.trainable is None else outer.trainable,
        dtype=min(outer.dtype, inner.dtype, key=lambda dtype: dtype.itemsize),
        seed=summing.seed,
        shards_state=outer.shards_state or inner.shards_state,
    )


def init(
    window: Window, params: Tree, statistics: Tree, riders: dict[str, Tree], inner_state: Tree
) -> AccumulateState:
    reduction, options = window.reduction, {}
    if window.keeps_sums:
        zeros = _zeros(params, window.dtype)
        sums = WindowSums(zeros, *(jnp.zeros((), _scalar_dtype(zeros)) for _ in range(3)))
        options["window"] = reduction.zeros_like(params, sums)
        options |= {key: reduction.zeros_like(None, zeros) for key, zeros in riders.items()}
        if jax.tree.leaves(statistics):
            options["maxima"] = reduction.zeros_like(statistics, _zeros(statistics, jnp.float32))
    if reduction.keeps_residual:
        options["residual"] = reduction.zeros_like(params, compressed.zero_residuals(params))
    options = {reduction.key(option): tree for option, tree in options.items()}
    return AccumulateState(counters.zero(), counters.zero(), jnp.array(False), options, inner_state)


def stored_sums(window: Window, state: AccumulateState, leaves: LeafTable) -> Leaves | None:
    """The gradients' sums, or `None` if this state keeps none. Refuses a state that cannot fit."""
    reduction, options = window.reduction, state.options
    stored = options.get(reduction.key("window"))
    if stored is None and (window.keeps_sums or any(key.endswith("window") for key in options)):
        raise other_settings_error("with every=1, or with another `mesh` setting")
    if reduction.keeps_residual != (reduction.key("residual") in options):
        raise other_settings_error("with another setting of the codec's error feedback")
    if stored is None:
        return None
    if leaves.statistics and reduction.key("maxima") not in options:
        raise ValueError(
            "The gradients hold FP8 statistics, but the params given to init() did not. Call "
            "init() with the whole tree that you differentiate."
        )
    totals = trees.by_name(stored.gradient_sum)
    if others := {x.dtype.name for x in totals.values()} & {*_DTYPES} - {window.dtype.name}:
        raise other_settings_error(f"with accumulator_dtype={others.pop()}")
    trees.require_all(totals, leaves.params, "an accumulator")
    for name, grad in leaves.trained.items():
        if name not in totals or totals[name].shape != grad.shape:
            raise ValueError(
                f"A gradient of shape {grad.shape} has no accumulator of that shape. Call init() "
                "with the params that you differentiate."
            )
    return totals


def count(
    window: Window,
    state: AccumulateState,
    leaves: LeafTable,
    active: Any,
    extra_args: dict[str, Any],
    rows_are_terms: bool,
) -> Tally:
    """With `rows_are_terms`, stacked gradients add up to one, whose weight counts once."""
    reduction = window.reduction
    dtype = _scalar_dtype([leaves.trained, [leaves.params[name] for name in leaves.trained]])
    given, value = extra_args.get("weight"), extra_args.get("value")
    read = functools.partial(_argument, rows=reduction.rows, dtype=dtype, is_scalar=rows_are_terms)
    weight = read("weight", 1 if given is None else given)
    require_valid_weight(given)
    weight = jnp.where(active, weight, 0)
    factor = None if given is None and active is True else weight
    if value is None:
        value_sums = jnp.zeros_like(weight), jnp.zeros_like(weight)
    else:
        value_sums = _weighted(read("value", value), factor), weight
    sums = WindowSums(None, weight, *value_sums)
    if rows_are_terms:
        sums = trees.zero_unless(jnp.arange(len(weight)) == 0, sums)
    sums = reduction.placed(sums)
    statistics = {
        name: jnp.maximum(jnp.where(_by_row(weight != 0, proposed), proposed, 0), 0)
        for name, proposed in leaves.statistics.items()
    }
    if (stored := state.options.get(reduction.key("window"))) is None:
        return Tally(sums, statistics, factor, continues=None, closes=True, riders={})

    continues = state.micro_step > 0
    stored = _unmarked(stored)._replace(gradient_sum=None)
    sums = jax.tree.map(lambda new, old: _added(new, old, continues), sums, stored)
    maxima = trees.by_name(state.options.get(reduction.key("maxima")))
    statistics = {
        name: jnp.maximum(proposed, jnp.where(continues, maxima[name], 0))
        for name, proposed in statistics.items()
    }
    length = counters.length_at(window.every, state.windows)
    closes = counters.incremented(state.micro_step) >= length
    for name in "flush", "sync":  # A forced sync can only happen at the end of a window.
        if extra_args.get(name) is not None:
            closes |= _flag(extra_args, name)
    return Tally(sums, statistics, factor, continues, closes, riders={})


def count_nothing(
    window: Window, state: AccumulateState, extra_args: dict[str, Any], has_syncs: bool
) -> Tally:
    """For a call with no micro-batch. A sync must happen even if the window is empty."""
    rows, stored = window.reduction.rows, state.sums
    zeros = window.reduction.placed(WindowSums(None, *[jnp.zeros(rows, jnp.float32)] * 3))
    if stored is None:
        closes = has_syncs and extra_args.get("sync") is not None
        return Tally(zeros, {}, zeros.weight_sum, None, closes, {}, has_batch=False)
    continues = state.micro_step > 0
    closes = (continues | has_syncs) & _flag(extra_args, "sync")
    closes |= continues & _flag(extra_args, "flush")
    scalars = _unmarked(stored)._replace(gradient_sum=None)
    kept = scalars, state.options.get(window.reduction.key("maxima"))
    sums, maxima = jax.tree.map(lambda x: jnp.where(continues, x, 0), kept)
    return Tally(sums, trees.by_name(maxima), zeros.weight_sum, continues, closes, {}, False)


def with_rider(
    window: Window, state: AccumulateState, tally: Tally, key: str, terms: Tree
) -> Tally:
    """Adds this call's `terms` to the sums that are kept under `key`."""
    terms = window.reduction.placed(terms)
    if (stored := state.options.get(window.reduction.key(key))) is not None:
        terms = jax.tree.map(lambda new, old: _added(new, old, tally.continues), terms, stored)
    return tally._replace(riders=tally.riders | {key: terms})


def with_gradient_flags(window: Window, tally: Tally, totals: Leaves) -> Tally:
    """Adds a rider that tells which of these sums a call has added to."""

    def flag(total: jax.Array) -> jax.Array:
        real = lax.stop_gradient(total).real
        is_given = (total != NO_GRADIENT) | (jnp.signbit(real) != np.signbit(NO_GRADIENT))
        return is_given.any(range(len(window.reduction.rows), total.ndim)).astype(jnp.float32)

    flags = window.reduction.placed(jax.tree.map(flag, totals))
    return tally._replace(riders=tally.riders | {_HAS_GRADIENT: flags})


def leaves_with_gradient(riders: dict[str, Tree]) -> Leaves:
    """Of the leaves that the closing call gave no gradient, which had one earlier in the window."""
    return {name: count > 0 for name, count in riders[_HAS_GRADIENT].items()}


def require_valid_weight(weight: Any) -> None:
    known = np.asarray(weight if processes.is_local(weight) else 1)
    if not (np.isfinite(known) & (known >= 0)).all():
        raise ValueError(f"weight={weight!r} is out of range. Pass a finite weight of at least 0.")


def alone(window: Window, tally: Tally, grads: Leaves) -> Leaves:
    """The sums of a window of one call. Without replicas, wg / w would only add rounding errors."""
    return grads if window.averages_locally else _shares(window, tally, grads)


def add(
    window: Window,
    state: AccumulateState,
    tally: Tally,
    totals: Leaves,
    grads: Leaves,
    names: set[Name],
) -> Leaves:
    """Adds this call to the sums in `names`. A window's first call overwrites them.

    That saves a pass to clear them, and without replicas the closing call also divides them, which
    saves another.
    """
    shares = _shares(window, tally, {name: grads[name] for name in grads if name in names})
    new = {
        # An earlier call of the window may have had a gradient where this one has none.
        name: _as_given(_added(shares[name], total, tally.continues), tally.weight)
        if name in shares
        else trees.zero_unless(tally.continues if tally.has_batch else True, total)
        for name, total in jax.tree.map(dtypes.widened, totals).items()
        if name in names
    }
    if window.averages_locally:
        new = _divided(new, tally.sums.weight_sum, when=tally.closes)
    if window.dtype != jnp.float32:
        seed = noise.leaf_seed((), state.windows) + noise.leaf_seed((), window.seed)
        seed ^= state.micro_step.astype(seed.dtype)
        new = {name: noise.stored_like(totals[name], x, name, seed) for name, x in new.items()}
    return totals | new


def idle(window: Window, state: AccumulateState) -> AccumulateState:
    """What closing a window may change, as a call in mid-window leaves it."""
    sums = set(map(window.reduction.key, _SUMS))
    options = {key: x for key, x in state.options.items() if key not in sums}
    return state._replace(applied=jnp.array(False), options=options)


def close(
    window: Window,
    tally: Tally,
    totals: Leaves,
    state: AccumulateState,
    params: Leaves,
    scattered: dict[Name, int],
) -> tuple[WindowSums, dict[str, Tree], AccumulateState]:
    """Adds up the replicas' windows. The gradients' sum is then what the optimizer gets."""
    key = window.reduction.key("residual")
    residuals = trees.by_name(state.options.get(key))
    packed: Any = tally.sums.value_sum, tally.riders  # One exchange carries them all.
    sums = tally.sums._replace(gradient_sum=jax.tree.map(dtypes.widened, totals), value_sum=packed)
    sums, residuals = window.reduction.total(sums, residuals, params, scattered)
    packed = sums.value_sum
    sums, riders = sums._replace(value_sum=packed[0]), packed[1]
    if key in state.options:
        kept = trees.replaced(state.options[key], residuals)
        state = state._replace(options=state.options | {key: kept})
    if window.average and window.reduction.has_replicas:
        sums = sums._replace(gradient_sum=_divided(sums.gradient_sum, sums.weight_sum))
    return sums, riders, state


def undeliver_if_skipped(
    window: Window, closed: AccumulateState, before: AccumulateState
) -> AccumulateState:
    """A codec's miss on a dropped window must not be sent with the next."""
    key = window.reduction.key("residual")
    guards = [
        closed if isinstance(x, LocalSGDState) else x
        for x in all_states(closed.inner_state)
        if isinstance(x, LossScaleState | SpikeState | LocalSGDState)
    ]
    if not (guards and key in closed.options):
        return closed
    is_kept = jnp.stack([guard.applied for guard in guards]).all()
    residuals = optax.tree.where(is_kept, closed.options[key], before.options[key])
    return closed._replace(options=closed.options | {key: residuals})


def forget_if_healed(
    window: Window, closed: AccumulateState, before: AccumulateState
) -> AccumulateState:
    """What a codec missed of a wild gradient would ruin the healed replica again."""
    key = window.reduction.key("residual")
    if key not in closed.options:
        return closed
    for old, new in zip(*map(all_states, (before, closed)), strict=True):
        if "healed" in old.options:
            is_kept = old.options["healed"] == new.options["healed"]
            residuals = trees.zero_unless(is_kept, closed.options[key])
            return closed._replace(options=closed.options | {key: residuals})
    return closed


def summarize(extra_args: dict[str, Any], sums: WindowSums) -> dict[str, Any]:
    """The extra arguments, with `weight` and `value` as those of the whole window."""
    extra_args = dict(extra_args)
    if extra_args.get("weight") is not None:
        extra_args["weight"] = sums.weight_sum
    if extra_args.get("value") is not None:
        # A window with no weight is not applied. In any other, no value at all gives NaN.
        divisor = jnp.where(sums.weight_sum != 0, sums.value_weight_sum, 1)
        extra_args["value"] = sums.value_sum / divisor
    return extra_args


def advance(
    window: Window, state: AccumulateState, tally: Tally, totals: Leaves
) -> AccumulateState:
    options = dict(state.options)
    if (key := window.reduction.key("window")) in options:
        kept = trees.replaced(options[key].gradient_sum, totals)
        sums = _marked(tally.sums, tally.weight) if tally.has_batch else options[key]
        options[key] = sums._replace(gradient_sum=kept)
    if tally.has_batch:
        if (key := window.reduction.key("maxima")) in options:
            options[key] = trees.replaced(options[key], tally.statistics)
        riders = {window.reduction.key(key): sums for key, sums in tally.riders.items()}
        options |= {key: sums for key, sums in riders.items() if key in options}
    micro_step = counters.incremented(state.micro_step, tally.has_batch)
    return state._replace(
        micro_step=jnp.where(tally.closes, 0, micro_step),
        windows=counters.incremented(state.windows, tally.closes),
        options=options,
    )


def equalize(window: Window, state: AccumulateState, unmapped: axes.Axes) -> AccumulateState:
    """Gives each replica an equal part of the sums, where the caller keeps only one's state."""
    if not (names := tuple(axis for axis in window.reduction.axis_names if axis in unmapped)):
        return state
    own = {key: x for key, x in state.options.items() if key in (*_SUMS, "residual")}
    if "window" in own:
        own["window"] = _unmarked(own["window"])
    if maxima := own.pop("maxima", None):
        maxima = {"maxima": trees.replaced(maxima, window.reduction.largest(trees.by_name(maxima)))}
    totals = collectives.total(jax.tree.map(dtypes.widened, own), names)

    def mean(total: jax.Array, old: jax.Array) -> jax.Array:
        part = (total / axes.size(names)).astype(old.dtype)
        return jnp.where((part == 0) & (old == 0), old, part)  # Which may be NO_GRADIENT.

    return state._replace(options=state.options | jax.tree.map(mean, totals, own) | (maxima or {}))


def _marked(sums: WindowSums, weight: jax.Array | None) -> WindowSums:
    """Records a call of no weight for `update_model_state`, in a sign that is otherwise unused."""
    if weight is None:
        return sums
    total = sums.value_weight_sum
    return sums._replace(value_weight_sum=total * jnp.where(weight == 0, -1, 1).astype(total.dtype))


def _unmarked(sums: WindowSums) -> WindowSums:
    return sums._replace(value_weight_sum=jnp.abs(sums.value_weight_sum))


def _flag(extra_args: dict[str, Any], name: str) -> jax.Array:
    given = extra_args.get(name)
    return arguments.scalar_argument(name, False if given is None else given, bool)


def _as_given(total: jax.Array, weight: jax.Array | None) -> jax.Array:
    """Turns a zero of either sign positive, so that a sum of gradients is never NO_GRADIENT."""
    is_zero = total == 0 if weight is None else (total == 0) & (_by_row(weight, total) != 0)
    return differentiated_as(jnp.where(is_zero, 0, total), total)


def _zeros(params: Tree, dtype: Any) -> Tree:
    def zero(param: Any) -> jax.Array | None:
        if not dtypes.is_inexact(param):
            return None
        return jnp.zeros_like(param, dtype if dtypes.is_single(param) else param.dtype)

    return jax.tree.map(zero, params)


def _scalar_dtype(tree: Tree) -> Any:
    """fp32, or float64 beside float64 gradients."""
    floats = filter(dtypes.is_inexact, jax.tree.leaves(tree))
    doubles = any(jnp.finfo(jnp.result_type(leaf)).bits == 64 for leaf in floats)
    return jnp.float64 if doubles else jnp.float32


def _argument(
    name: str, given: Any, rows: tuple[int, ...], dtype: Any, is_scalar: bool
) -> jax.Array:
    if is_scalar or not rows:
        return jnp.broadcast_to(arguments.scalar_argument(name, given, dtype), rows)
    if np.shape(given) not in ((), rows):
        raise ValueError(
            f"`{name}` has shape {np.shape(given)}. Pass update() one for each of the "
            f"{rows[0]} stacked gradients, or one scalar for all."
        )
    return jnp.asarray(given, dtype) + jnp.zeros(rows, dtype)


def _by_row(scalars: jax.Array, leaf: jax.Array) -> jax.Array:
    """`scalars`, one or one for each stacked row, shaped to broadcast against `leaf`."""
    return jnp.expand_dims(scalars, tuple(range(scalars.ndim, leaf.ndim)))


def _weighted(leaf: jax.Array, weight: jax.Array | None) -> jax.Array:
    if weight is None:
        return leaf
    factor = _by_row(weight, leaf)
    return trees.zero_unless(factor != 0, leaf * factor.astype(leaf.dtype))


def _shares(window: Window, tally: Tally, grads: Leaves) -> Leaves:
    return window.reduction.placed({n: _weighted(x, tally.weight) for n, x in grads.items()})


def _added(new: jax.Array, old: jax.Array, continues: Any) -> jax.Array:
    new = trees.typed_like(new, old)
    return lax.select(continues, old + new, new)


def _divided(tree: Tree, weight: jax.Array, when: Any = True) -> Tree:
    divisor = jnp.where(when & (weight != 0), weight, 1)
    return jax.tree.map(lambda x: x / divisor.astype(x.dtype), tree)
