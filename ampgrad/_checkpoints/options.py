"""What it costs to change a setting that keeps state under a wrapper's `options`."""

from typing import Any, NamedTuple

import numpy as np

from ampgrad._base import names
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name
from ampgrad._parts.sync import local
from ampgrad._parts.sync.vote import SOME_WEIGHT
from ampgrad._sharding import processes
from ampgrad._state import TRACKED


class Loss(NamedTuple):
    what: str
    remedy: str
    part: str  # As `adopt` calls it in `discard`.


_SYNC_FIRST = "Take a step with sync=True first"
_OPEN_WINDOW = Loss("an open window", "Close it first, with flush=True", "window")
_LOSSES = {
    "window": _OPEN_WINDOW,
    "maxima": _OPEN_WINDOW,
    "residual": Loss("residuals of error feedback", "Keep the codec, mask and mesh", "residual"),
    "outer": Loss("the outer optimizer's state", "Keep `outer` and `mask`", "outer"),
    "sent": Loss("a period in which only some fragments were sent", _SYNC_FIRST, "local_sgd"),
    "late": Loss("the other replicas' last changes", _SYNC_FIRST, "local_sgd"),
    "wait": Loss("a fragment that has not arrived", _SYNC_FIRST, "local_sgd"),
}
# These are all zeros after `init`, and may begin at any step.
_START_AT_ZERO = (
    "window",
    "maxima",
    "noise_sums",
    "residual",
    "sent",
    "wait",
    "overflows",
    "anchor_rounded",
    "late",
    "applied_weight",
    "usual_change",
    "broken_replicas",
    "healed",
    "last_step",
    "rounding_steps",
    local.OPTION,
)
PER_FRAGMENT = "sent", "wait", "applied_weight", "usual_change"
_JUDGED_BY_VALUE = "residual", "outer", "sent", "wait", "late"


def starts_at_zero(key: str) -> bool:
    return _option(key) in _START_AT_ZERO or key.startswith(TRACKED)


def first_value(name: Name) -> float:
    """Of a leaf of such an option. The steps since the last sync must not count as weightless."""
    return SOME_WEIGHT if "applied_weight" in name[-2:] else 0


def is_judged_by_value(key: str) -> bool:
    """Whether `loss` reads the option's own arrays."""
    return _option(key) in _JUDGED_BY_VALUE


def part_of(key: str) -> str | None:
    return found.part if (found := _LOSSES.get(_option(key))) else None


def loss(key: str, own: Leaves) -> Loss | None:
    """What training would miss without the option `key` of a wrapper's state."""
    found = _LOSSES.get(_option(key))
    if found is _OPEN_WINDOW:  # Between windows, the sums are stale.
        return None if is_zero(own[("micro_step",)]) else found
    if found and not all(map(is_zero, names.under(own, ("options", key)).values())):
        return found
    return None


def is_zero(leaf: Any) -> bool:
    """False where that cannot be known."""
    if processes.is_local(leaf):
        return not np.asarray(leaf).any()
    return not is_traced(leaf) and hasattr(leaf, "any") and not leaf.any()


def _option(key: str) -> str:
    return key.removeprefix("stacked_")
