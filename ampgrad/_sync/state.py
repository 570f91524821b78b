"""What local SGD stores."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import counters
from ampgrad._base.trees import Tree
from ampgrad._state import slots
from ampgrad._state.nesting import unbox
from ampgrad._state.slots import Like, Loss, Metrics, Option, Place, Role, Slot
from ampgrad._sync import conversion

# As `steps_since_sync`: the period has ended, and `whole_round` has yet to send its last fragment.
OWED = counters.LARGEST_COUNT
SOME_WEIGHT = 1e-20  # For steps whose weight is unknown, which must not read as none.

_SYNC_FIRST = "Take a step with sync=True first"
_EACH: Any = {"like": Like.FRAGMENTS, "starts_at": 0}


class LocalSGDState(NamedTuple):
    steps: jax.Array
    steps_since_sync: Annotated[jax.Array, Slot(role=Role.STEPS_APART)]  # Or OWED.
    syncs: jax.Array
    period: jax.Array
    lost_replicas: jax.Array  # It holds two counts. Read it as `left_out` or `own_skips`.
    # 0 until the first step takes the anchor, since `init` sees no mapped axis.
    replicas: Annotated[jax.Array, Slot(role=Role.REPLICAS)]
    options: dict[str, Any]
    inner_state: Tree

    # When. A rule's own state, and for each fragment whether it was sent and when it arrives.
    adaptive = Option("adaptive")
    measured = Option("measured")
    sent = Option(
        "sent", loss=Loss("a period in which only some fragments were sent", _SYNC_FIRST), **_EACH
    )
    wait = Option("wait", loss=Loss("a fragment that has not arrived", _SYNC_FIRST), **_EACH)

    # What. With `mask` and no anchor, a key for each local param, as `local.py` describes.
    local = Option("local", like=Like.RECORD, starts_at=0)
    strided = Option("strided")  # A constant True.

    # The shared params as last agreed on, and two flags for the first period.
    anchor = Option("anchor", Like.PARAMS, "anchor", role=Role.ANCHOR, may_be_narrow=True)
    anchors_differ = Option("anchors_differ")
    anchor_rounded = Option("anchor_rounded", starts_at=0)

    # How. With `state_bits`, `residual` and each fragment's `outer` are inside a CompactState.
    late = Option(
        "late",
        Like.PARAMS,
        "late changes",
        loss=Loss("the other replicas' last changes", _SYNC_FIRST),
        starts_at=0,
    )
    outer = Option(
        "outer",
        Like.PIECES,
        "outer optimizer",
        loss=Loss("the outer optimizer's state", "Keep `outer` and `mask`"),
        discard="outer",
    )
    residual = Option(
        "residual",
        Like.PARAMS,
        "error feedback",
        loss=Loss("residuals of error feedback", "Keep the codec, mask and mesh"),
        discard="residual",
        starts_at=0,
    )

    # Who counts. `broken_replicas` are those lost for good, where others are left out too.
    applied_weight = Option("applied_weight", Like.FRAGMENTS, starts_at=SOME_WEIGHT)
    usual_change = Option("usual_change", **_EACH)
    broken_replicas = Option("broken_replicas", starts_at=0)
    healed = Option("healed", starts_at=0)

    # How many fragments were received, if the syncs are left to `ampgrad.elastic`. Such a state
    # always has an anchor, and its `broken_replicas` tells only of itself.
    rounds = Option("rounds")
    # Never saved. With it, a step leaves its syncs to `whole_round`.
    in_round = Option("in_round")

    @property
    def left_out(self) -> jax.Array:
        """How many replicas the last sync left out."""
        return jnp.maximum(unbox(self.lost_replicas), 0)

    @property
    def own_skips(self) -> jax.Array:
        """The steps in a row that local SGD itself has skipped, unless replicas were left out."""
        return jnp.maximum(-unbox(self.lost_replicas), 0)

    def set_left_out(self, count: Any) -> "LocalSGDState":
        return self._replace(lost_replicas=jnp.where(count > 0, count, -self.own_skips))

    def count_own_skip(self, is_sound: Any, has_weight: Any) -> "LocalSGDState":
        if is_sound is True:
            return self
        skips = jnp.where(is_sound, 0, counters.increment(self.own_skips))
        counts = has_weight & (self.left_out == 0)
        return self._replace(lost_replicas=jnp.where(counts, -skips, self.lost_replicas))


def is_detached(state: Any) -> bool:
    """Whether this is the state of a replica whose syncs are left to `ampgrad.elastic`."""
    return isinstance(state, LocalSGDState) and state.rounds is not None


def _report(state: LocalSGDState, _: Metrics) -> Metrics:
    position, syncs = unbox(state.steps_since_sync), unbox(state.syncs)
    own = {
        "syncs": counters.increment(syncs, position == OWED),
        "live_replicas": unbox(state.replicas) - state.left_out,
        "synced": (position == OWED) | ((position == 0) & (syncs > 0)),
    }
    if state.healed is not None:
        own["healed"] = unbox(state.healed)
    if seen := state.measured:
        own |= {"sync_cost": unbox(seen.sync_cost), "drift": unbox(seen.relative_drift)}
    return own


slots.declare(
    LocalSGDState,
    "local_sgd",
    Place.SYNC,
    discard="local_sgd",
    metrics={
        **dict.fromkeys(("period", "healed", "sync_cost", "drift"), jnp.maximum),
        **dict.fromkeys(("syncs", "live_replicas"), jnp.minimum),
        "synced": jnp.logical_and,
    },
    report=_report,
    convert=conversion.convert,
)
