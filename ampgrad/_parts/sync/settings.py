"""The settings of one local SGD, and the state that they need."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad import _compact
from ampgrad._base import axes, counters, dtypes, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._comm import compressed
from ampgrad._compact import Compaction
from ampgrad._parts.sync import eager, local, moments, outer, what
from ampgrad._parts.sync.how import Merge
from ampgrad._parts.sync.measured import MeasuredPeriod
from ampgrad._parts.sync.what import Fragment
from ampgrad._parts.sync.when import AdaptivePeriod, GivenPeriod, Timetable
from ampgrad._sharding import placement
from ampgrad._state import ROUNDS, LocalSGDState, all_states, other_settings_error

When = GivenPeriod | AdaptivePeriod | MeasuredPeriod


class Sync(NamedTuple):
    when: When
    warmup_steps: Any
    timetable: Timetable
    mask: Any
    is_strided: bool
    sync_state: dict[str, Any]
    merge: Merge
    is_detached: bool = False  # Whether the other replicas are other programs.

    @property
    def axis_names(self) -> axes.Axes:
        return self.merge.axis_names

    @property
    def keeps_anchor(self) -> bool:
        merge = self.merge
        needs_changes = merge.outer is not None or merge.sends_only_changes or self.is_detached
        return needs_changes or merge.rules.is_guarded or self.timetable.delays

    @property
    def overlaps(self) -> bool:
        """Whether steps can run beside a transfer."""
        return self.timetable.delays or self.merge.is_eager

    def detached(self) -> "Sync":
        return self._replace(merge=self.merge._replace(axis_names=()), is_detached=True)


def init(sync: Sync, params: Tree, inner_state: Tree) -> LocalSGDState:
    shared = what.shared_part(sync.mask, params)
    fragments = fragments_of(sync, trees.by_name(shared))
    period, options = sync.when.initial()
    options |= sync.timetable.initial_options() | sync.merge.rules.initial_options(len(fragments))
    if sync.is_strided:  # The outer state's shapes alone may not tell.
        options["strided"] = jnp.array(True)
    if sync.merge.is_eager:
        options["late"] = eager.nothing_late(shared)
    if sync.keeps_anchor:
        options["anchor"] = jax.tree.map(lambda param: jnp.copy(dtypes.widened(param)), shared)
        options["anchors_differ"] = jnp.array(False)
    if sync.merge.outer is not None:
        options["outer"] = tuple(
            outer.initial_state(
                sync.merge.outer, sync.merge.compaction, fragment, options["anchor"]
            )
            for fragment in fragments
        )
    if sync.merge.keeps_residual:
        options["residual"] = _initial_residuals(shared, sync.merge.compaction)
    if sync.keeps_anchor and sync.merge.anchor_dtype != jnp.float32:
        options["anchor_rounded"] = (
            ~fit_in(sync.merge.anchor_dtype, trees.by_name(options["anchor"]))
            if sync.is_detached
            else jnp.array(False)
        )
        options["anchor"] = jax.tree.map(
            lambda x: as_anchor(x, sync.merge.anchor_dtype) if dtypes.is_single(x) else x,
            options["anchor"],
        )
    if sync.is_detached:  # No step will take its anchor, so this is it.
        options |= {ROUNDS: counters.zero(), "broken_replicas": counters.zero()}
    if not sync.keeps_anchor:
        options |= local.record(params, shared)

    _refuse_inner_anchor(inner_state)
    for field in sync.sync_state:  # A wrong name fails here, not in the step.
        moments.fragments_of(field, inner_state, trees.by_name(params), fragments)
    return LocalSGDState(
        steps=counters.zero(),
        steps_since_sync=counters.zero(),
        syncs=counters.zero(),
        period=period,
        lost_replicas=counters.zero(),
        replicas=jnp.array(sync.is_detached, jnp.int32),
        options=options,
        inner_state=local.without_records(inner_state),
    )


def as_anchor(param: Any, dtype: Any) -> jax.Array:
    """A mask of fp32's `finfo.min` must not round to -inf."""
    if jnp.finfo(dtype).bits < 32:
        param = dtypes.unless_inf(param, dtypes.saturated(param, dtype))
    return jnp.asarray(param, dtype)


def fit_in(dtype: Any, leaves: Leaves) -> jax.Array:
    singles = (jnp.asarray(x) for x in leaves.values() if dtypes.is_single(x))
    flags = (dtypes.unless_inf(x, dtypes.rounded(x, dtype)) == x for x in singles)
    return jnp.array([flag.all() for flag in flags], bool).all()


def fragments_of(sync: Sync, shared: Leaves) -> list[Fragment]:
    shapes = {name: jnp.shape(x) for name, x in shared.items()}
    return what.divided(shapes, sync.timetable.fragments, sync.is_strided)


def require_own_options(sync: Sync, options: dict[str, Any], shared: Leaves) -> None:
    anchored = trees.by_name(options["anchor"]) if "anchor" in options else shared
    fragments = len(options["sent"]) if "sent" in options else 1
    single = [x.dtype for x in jax.tree.leaves(options.get("anchor")) if dtypes.is_single(x)]
    compaction, rules = sync.merge.compaction, sync.merge.rules
    fits = {
        "ampgrad.elastic": (ROUNDS in options) == sync.is_detached,
        "outer, codec or delay": ("anchor" in options) == sync.keeps_anchor,
        "mask": anchored.keys() == shared.keys(),
        "outer": ("outer" in options) == (sync.merge.outer is not None),
        "error feedback": ("residual" in options) == sync.merge.keeps_residual,
        "fragments": fragments == sync.timetable.fragments,
        "state_bits": _compact.has_bits(options, compaction.bits if compaction else None),
        "anchor_dtype": not any(x != sync.merge.anchor_dtype for x in single),
        "delay": ("wait" in options) == sync.timetable.delays,
        "fragment_pattern": ("strided" in options) == sync.is_strided,
        "eager": ("late" in options) == sync.merge.is_eager,
        "weighted": ("applied_weight" in options) == rules.weighted,
        "reject_outliers": ("usual_change" in options) == (rules.outlier_factor is not None),
        "heal": ("healed" in options) == rules.heals,
    }
    if others := "; ".join(setting for setting, is_same in fits.items() if not is_same):
        raise other_settings_error(f"by a local SGD with other settings ({others})")


def _initial_residuals(shared: Tree, compaction: Compaction | None) -> Tree:
    zeros = compressed.zero_residuals(shared)
    if compaction is None:
        return zeros
    arrays = trees.by_name(shared)
    _, formats, _ = compaction.formats_for(compressed.zero_residuals, arrays, shared)
    return _compact.pack(placement.tied(shared, zeros), formats, {()}, compaction.seed)


def _refuse_inner_anchor(inner_state: Tree) -> None:
    for state in all_states(inner_state):
        if isinstance(state, LocalSGDState) and "anchor" in state.options:
            raise ValueError(
                "A local_sgd with `outer`, `codec` or `delay` is inside another local_sgd, whose "
                "syncs it would take for the replicas' own progress. Give these to the outer one, "
                "and also `eager`, `heal` and `reject_outliers`."
            )
