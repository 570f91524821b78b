"""The wrappers' states.

Users keep these in checkpoints, so field names and nesting are a file format: never add, remove or
rename a field. State that only some settings need goes under a key of `options`, which is absent
otherwise. No field or key may be called `count`, `value`, `grad`, `scale` or `learning_rate`:
`optax.tree.get` must find the inner optimizer's.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import optax

from ampgrad._base.trees import Tree

TRACKED = "tracked_"
NO_GRADIENT = -0.0  # It adds nothing to any float, and a sum of gradients is never stored as it.
ROUNDS = "rounds"
LAST_STEP = "last_step"


class WindowSums(NamedTuple):
    """Sums over the open window. They are stale while `micro_step` is 0, and never cleared."""

    gradient_sum: Tree  # NO_GRADIENT throughout, for a leaf that no call has given one.
    weight_sum: jax.Array
    value_sum: jax.Array
    # Of the micro-batches that came with a `value`. Its sign bit is set if the last had no weight.
    value_weight_sum: jax.Array


class NoiseSums(NamedTuple):
    """Over the micro-batches of the open window that had weight."""

    square_sum: jax.Array  # Of weight times squared gradient norm.
    batches: jax.Array
    weight_sum: jax.Array


class NoiseEstimate(NamedTuple):
    """Moving averages from 0, whose ratio is the gradient noise scale."""

    noise: jax.Array
    signal: jax.Array


class AccumulateState(NamedTuple):
    micro_step: jax.Array
    windows: jax.Array
    applied: jax.Array  # The last call closed a window that had weight.
    # "window": WindowSums, unless every=1. "residual": like the params, with error feedback.
    # "maxima": the FP8 statistics proposed in the open window.
    # "noise_sums": NoiseSums, to track the noise scale unless every=1.
    # With `mesh`, those keys start with "stacked_", and their arrays with a replica axis.
    # "shards": with `shard_state`, which arrays inside are split. `_shares.py` describes it.
    # TRACKED + name: a number, or a NoiseEstimate, for each name in `track`.
    options: dict[str, Any]
    inner_state: Tree

    @property
    def sums(self) -> WindowSums | None:
        return self.options.get("window") or self.options.get("stacked_window")


class MasterWeightsState(NamedTuple):
    # Like the params, with None for each leaf that needs no master. By storage: an fp32 copy, an
    # int16 or int8 remainder, a 16-bit compensation, or one uint32 that seeds the rounding.
    masters: Tree
    # "rounding_steps": with "remainder8" or "kahan", unless a state inside counts the steps.
    options: dict[str, Any]
    inner_state: Tree


class LastStep(NamedTuple):
    """What the average took in last, so that a later edit of the params can take its place."""

    share: jax.Array  # Of the average. 0 leaves nothing to amend.
    was_skipped: jax.Array  # The very last step did not enter it.
    reached: Tree  # Like the average, with None where an fp32 master holds the same.


class AverageState(NamedTuple):
    steps: jax.Array
    averaged_steps: jax.Array  # Those that moved the params.
    average: Tree  # Like the params in at least fp32, with None for what is not trained.
    options: dict[str, Any]  # LAST_STEP: LastStep.
    inner_state: Tree


class PeriodReference(NamedTuple):
    """The first finite, positive loss and learning rate; zeros until there is such a pair."""

    reference_loss: jax.Array
    reference_rate: jax.Array


class PeriodMeasures(NamedTuple):
    """Of the last period, and the host's clock in this one. Each is 0 until it is known."""

    relative_drift: jax.Array
    sync_cost: jax.Array  # In steps.
    first_tick: jax.Array
    ticks_in_syncs: jax.Array


class LocalSGDState(NamedTuple):
    steps: jax.Array
    # The largest count, if `whole_round` has left the period's last sending to its next call.
    steps_since_sync: jax.Array
    syncs: jax.Array
    period: jax.Array
    # Left out of the last sync. With none, minus the steps in a row that local SGD itself skipped.
    lost_replicas: jax.Array
    replicas: jax.Array  # 0 until the first step takes the anchor; `init` sees no mapped axis.
    # "adaptive": PeriodReference. "measured": PeriodMeasures.
    # "anchor" and "residual": like the shared params.
    # "anchors_differ" and, for a bf16 anchor, "anchor_rounded": flags for the first period.
    # "late": like the shared params, with `eager`. "strided": a constant True.
    # "broken_replicas": those lost for good, where others are left out too. "healed": a count.
    # "local": with `mask` and no anchor, a key for each local param. See `_parts/sync/local.py`.
    # Per fragment: "outer", a flat state; "sent"; "wait"; "applied_weight"; and "usual_change".
    # ROUNDS: how many fragments were received, if the syncs are left to `ampgrad.elastic`. Such a
    # state always has an anchor, and its "broken_replicas" tells only of itself.
    # With `state_bits`, "residual" and each "outer" are inside a CompactState.
    options: dict[str, Any]
    inner_state: Tree


class LossScaleState(NamedTuple):
    loss_scale: jax.Array
    good_steps: jax.Array  # Toward the next growth.
    bad_steps: jax.Array  # Toward the next back-off.
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    # In a row, with no lower scale left to try. Released states may hold -1 for 0.
    skips_at_minimum: jax.Array
    at_maximum: jax.Array
    applied: jax.Array
    options: dict[str, Any]  # "overflows": a count for each leaf, with track_overflows.
    inner_state: Tree


class SpikeState(NamedTuple):
    spikes: jax.Array
    applied: jax.Array
    norms_seen: jax.Array  # How many of the recent ones are filled.
    losses_seen: jax.Array
    recent_norms: jax.Array  # The newest first.
    recent_losses: jax.Array
    options: dict[str, Any]
    inner_state: Tree


class CompactState(NamedTuple):
    """A tree whose large arrays are coded in blocks. To the wrappers it is an optimizer's state."""

    rounding_seed: jax.Array  # Advances with each rounding.
    # For each field that has codes, under "scales." + its dotted path: a tree like that field,
    # with an `optax.MaskedNode` for each leaf that is not coded.
    block_scales: dict[str, Tree]
    coded_state: Tree  # With the codes in place of their arrays.


class Holder(Protocol):
    """A `TrainState` or an `nnx.Optimizer`."""

    @property
    def opt_state(self) -> optax.OptState: ...


StateOrHolder: TypeAlias = optax.OptState | Holder
WrapperState = (
    AccumulateState
    | MasterWeightsState
    | AverageState
    | LocalSGDState
    | LossScaleState
    | SpikeState
)

# From the outermost to the innermost, as they run.
WRAPPER_NAMES: dict[type, str] = {
    AccumulateState: "accumulate",
    MasterWeightsState: "master_weights",
    AverageState: "average_params",
    LocalSGDState: "local_sgd",
    LossScaleState: "dynamic_loss_scale or static_loss_scale",
    SpikeState: "skip_spikes",
}


def is_wrapper_state(node: Any) -> bool:
    return isinstance(node, WrapperState)


def optimizer_state(holder: Any) -> Tree:
    """Lets users pass an `nnx.Optimizer` or a `TrainState` in place of its state."""
    return getattr(holder, "opt_state", holder)


def outermost_states(tree: Tree) -> list[Any]:
    return list(filter(is_wrapper_state, jax.tree.leaves(tree, is_leaf=is_wrapper_state)))


def has_window_sums(tree: Tree) -> bool:
    return any(isinstance(x, AccumulateState) and x.sums for x in all_states(tree))


def all_states(tree: Tree) -> Iterator[Any]:
    """Every wrapper's state in `tree`, each before those inside it."""
    for state in outermost_states(tree):
        yield state
        yield from all_states(state.inner_state)


def layer(state: Any, kind: type) -> Any:
    """The outermost of its kind among directly nested states."""
    return state if isinstance(state, kind) else layer(state.inner_state, kind)


def with_layer(state: Any, new: Any) -> Any:
    if isinstance(state, type(new)):
        return new
    return state._replace(inner_state=with_layer(state.inner_state, new))


def is_detached(state: Any) -> bool:
    return isinstance(state, LocalSGDState) and ROUNDS in state.options


def without_wrappers(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda node: without_wrappers(node.inner_state) if is_wrapper_state(node) else node,
        tree,
        is_leaf=is_wrapper_state,
    )


def required_states(opt_state: Any, kind: type, missing: str) -> list[Any]:
    found = [state for state in all_states(optimizer_state(opt_state)) if isinstance(state, kind)]
    if not found:
        others = "" if kind is AverageState else "or in mixed_precision, "
        raise ValueError(
            f"opt_state holds no {missing}; it is a {type(opt_state).__name__}. Check the order of "
            f"the arguments. Wrap the optimizer in {WRAPPER_NAMES[kind]}, {others}"
            "and pass the state from its init(). Restore a checkpoint with that state as the "
            "target: plain dicts are not recognised."
        )
    return found


def other_settings_error(made: str) -> ValueError:
    """For a state whose layout does not fit the optimizer that it was given to."""
    return ValueError(
        f"This state was made {made}. Keep the old settings, or carry the optimizer over with "
        "ampgrad.adopt(tx.init(params), opt_state)."
    )


def unboxed(field: Any) -> jax.Array:
    """The array in a field, which `nnx.Optimizer` keeps inside a variable."""
    (array,) = jax.tree.leaves(field)
    return array
