"""Makes the state that a local SGD's settings need, and refuses one that was made for others."""

import jax
import jax.numpy as jnp

from ampgrad._base import counters, dtypes, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._comm import compressed
from ampgrad._forms import compact
from ampgrad._sharding import placement
from ampgrad._state.nesting import find_states, make_settings_error
from ampgrad._state.slots import Place
from ampgrad._sync import anchor, local, moments, outer
from ampgrad._sync.fragments import Fragment, select_shared
from ampgrad._sync.settings import Sync
from ampgrad._sync.state import LocalSGDState


def init(sync: Sync, params: Tree, inner_state: Tree) -> LocalSGDState:
    shared = select_shared(sync.mask, params)
    fragments = sync.divide(trees.name_leaves(shared))
    period, options = sync.when.init()
    options |= _make_counters(sync) | _make_copies(sync, shared, fragments)
    if not sync.keeps_anchor:
        options |= local.record(params, shared)

    if any(state.anchor is not None for state in find_states(inner_state, Place.SYNC)):
        raise ValueError(
            "A local_sgd with `outer`, `codec` or `delay` is inside another local_sgd, whose "
            "syncs it would take for the replicas' own progress. Give these to the outer one, "
            "and also `eager`, `heal` and `reject_outliers`."
        )
    for field in sync.sync_state:  # A wrong name fails here, not in the step.
        moments.divide_field(field, inner_state, trees.name_leaves(params), fragments)
    return LocalSGDState(
        steps=counters.make_zero(),
        steps_since_sync=counters.make_zero(),
        syncs=counters.make_zero(),
        period=period,
        lost_replicas=counters.make_zero(),
        replicas=jnp.array(sync.is_detached, jnp.int32),
        options=options,
        inner_state=local.drop_records(inner_state),
    )


def require_fit(sync: Sync, state: LocalSGDState, shared: Leaves) -> None:
    """Refuses a state that was made with other settings, and names those."""
    method, rules, options = sync.method, sync.method.rules, state.options
    anchored = trees.name_leaves(state.anchor) if "anchor" in options else shared
    single = [x.dtype for x in jax.tree.leaves(state.anchor) if dtypes.is_single(x)]
    bits = method.compaction.bits if method.compaction else None
    fits = {
        "ampgrad.elastic": ("rounds" in options) == sync.is_detached,
        "outer, codec or delay": ("anchor" in options) == sync.keeps_anchor,
        "mask": anchored.keys() == shared.keys(),
        "outer": ("outer" in options) == (method.outer is not None),
        "error feedback": ("residual" in options) == method.keeps_residual,
        "fragments": len(options.get("sent", [0])) == sync.timetable.fragments,
        "state_bits": compact.has_bits(options, bits),
        "anchor_dtype": not any(x != method.anchor_dtype for x in single),
        "delay": ("wait" in options) == sync.timetable.delays,
        "fragment_pattern": ("strided" in options) == sync.is_strided,
        "eager": ("late" in options) == method.is_eager,
        "weighted": ("applied_weight" in options) == rules.weighted,
        "reject_outliers": ("usual_change" in options) == (rules.outlier_factor is not None),
        "heal": ("healed" in options) == rules.heals,
    }
    if others := "; ".join(setting for setting, is_same in fits.items() if not is_same):
        raise make_settings_error(f"by a local SGD with other settings ({others})")


def _make_counters(sync: Sync) -> dict[str, jax.Array]:
    """Returns the small options."""
    count, rules = sync.timetable.fragments, sync.method.rules
    zeros = {
        "sent": (count > 1, count, bool),
        "wait": (sync.timetable.delays, count, jnp.int32),
        "applied_weight": (rules.weighted, count, jnp.float32),
        "usual_change": (rules.outlier_factor is not None, count, jnp.float32),
        "broken_replicas": (rules.is_guarded or sync.is_detached, (), jnp.int32),
        "healed": (rules.heals, (), jnp.int32),
        "rounds": (sync.is_detached, (), jnp.int32),
        "anchors_differ": (sync.keeps_anchor, (), bool),
    }
    options = {
        key: jnp.zeros(shape, dtype) for key, (is_on, shape, dtype) in zeros.items() if is_on
    }
    # The outer state's shapes alone may not tell the pattern.
    return options | ({"strided": jnp.array(True)} if sync.is_strided else {})


def _make_copies(sync: Sync, shared: Tree, fragments: list[Fragment]) -> dict[str, Tree]:
    """Returns the options that are as large as the shared params."""
    if not sync.keeps_anchor:
        return {}
    method, dtype = sync.method, sync.method.anchor_dtype
    wide = jax.tree.map(lambda param: jnp.copy(dtypes.widen(param)), shared)
    options = {"anchor": wide}
    if method.is_eager:
        options["late"] = jax.tree.map(jnp.zeros_like, wide)
    if method.outer is not None:
        settings = method.outer, method.compaction
        options["outer"] = tuple(outer.init(*settings, x, wide) for x in fragments)
    if method.keeps_residual:
        options["residual"] = _make_residuals(shared, method.compaction)
    if dtype != jnp.float32:  # No step takes a detached replica's anchor, so this is it.
        is_rounded = sync.is_detached and ~anchor.fits_in(dtype, trees.name_leaves(wide))
        options["anchor_rounded"] = jnp.asarray(is_rounded)
        options["anchor"] = jax.tree.map(
            lambda x: anchor.cast(x, dtype) if dtypes.is_single(x) else x, wide
        )
    return options


def _make_residuals(shared: Tree, compaction: compact.Compaction | None) -> Tree:
    zeros = compressed.init_residuals(shared)
    if compaction is None:
        return zeros
    arrays = trees.name_leaves(shared)
    _, formats, _ = compaction.choose_formats(compressed.init_residuals, arrays, shared)
    return compact.pack(placement.tie_state(shared, zeros), formats, {()}, compaction.seed)
