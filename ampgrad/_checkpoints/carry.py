"""What each wrapper takes over from an old state, and what it cannot.

All work on a wrapper's own leaves, by their names within its state, and return those to replace.
"""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from ampgrad import _wrappers
from ampgrad._base import names
from ampgrad._base.trees import Leaves, Name
from ampgrad._checkpoints import conversions, options
from ampgrad._parts.storage import storage_of
from ampgrad._state import (
    ROUNDS,
    AccumulateState,
    AverageState,
    LocalSGDState,
    LossScaleState,
    MasterWeightsState,
    SpikeState,
)

# What `discard` calls each kind of wrapper, and then the options that it can name apart.
PART_OF_KIND: dict[type, str] = {
    AccumulateState: "window",
    MasterWeightsState: "masters",
    AverageState: "average",
    LocalSGDState: "local_sgd",
    LossScaleState: "loss_scale",
    SpikeState: "spikes",
}
PARTS = (*PART_OF_KIND.values(), "outer", "residual")


class CarryError(Exception):
    """`part` cannot be carried over, and training would miss it."""

    def __init__(self, problem: str, remedy: str, part: str) -> None:
        super().__init__(f"{problem}. {remedy}, or pass discard={part!r} to start that afresh.")
        self.part = part


def misfit(found: list[str]) -> ValueError:
    return ValueError(
        f"plain_state does not fit the wrapped optimizer: {names.summary(found)}. Wrap the same "
        "chain, and initialise it on the same params. Replicate both states alike, or neither."
    )


def carried(kind: type, old: Leaves, new: Leaves, discard: Collection[str]) -> Leaves:
    """For a wrapper with counters. `new` is empty if it has no successor."""
    old = names.unboxed(old, new)
    taken: Leaves = {(field,): old[(field,)] for field in _wrappers.counters(kind) if new}
    if found := names.differences(taken, {name: new[name] for name in taken}, "opt_state"):
        raise misfit(found)
    if new and kind is LocalSGDState:
        if _needs_first_anchor(old, new):  # As in a fresh state, the next step takes it.
            del taken[("replicas",)], taken[("lost_replicas",)]
        added = set(_wrappers.option_keys(new)) - set(_wrappers.option_keys(old))
        if added & {"adaptive", "measured"}:
            del taken[("period",)]
        if (weights := ("options", "applied_weight")) in new:  # Unless the old ones fit, below.
            taken[weights] = new[weights] + options.first_value(weights)
    if new and kind is LossScaleState:
        taken[("loss_scale",)] = _scale(old, new)
    if new and kind is AccumulateState and "window" in discard:
        del taken[("micro_step",)]
    if new and kind is SpikeState:
        taken |= _recent(old, new)
    if kind is AverageState:
        taken |= _average(old, new)

    for key in _wrappers.option_keys(old):
        if options.part_of(key) in discard:
            continue
        saved, wanted = (names.under(own, ("options", key)) for own in (old, new))
        if key == "anchor":  # A param that `mask` now keeps local needs none.
            saved = {name: leaf for name, leaf in saved.items() if name in wanted}
        if key == "outer" and wanted:
            saved = _outer(old, new)
        is_recut = key in options.PER_FRAGMENT and _division(old) != _division(new)
        if not (is_recut or names.differences(saved, wanted, "opt_state")):
            taken |= names.prefixed(("options", key), saved)
        elif lost := options.loss(key, old):
            problem = f"plain_state holds {lost.what}, which opt_state has no place for"
            raise CarryError(problem, lost.remedy, lost.part)
    if ("options", ROUNDS) in new:
        taken[("options", ROUNDS)] = _rounds(old, new | taken)
    return taken


def _rounds(old: Leaves, new: Leaves) -> Any:
    """Those received, by which an elastic run tells which state is the newest."""
    if ("options", ROUNDS) in old and _division(old)[0] == _division(new)[0]:
        return old[("options", ROUNDS)]
    if "wait" in _wrappers.option_keys(old) and (lost := options.loss("wait", old)):
        problem = f"plain_state holds {lost.what}, which an elastic run cannot deliver"
        raise CarryError(problem, lost.remedy, lost.part)
    sent = jnp.asarray(new.get(("options", "sent"), [False]))
    return jnp.asarray(new[("syncs",)]) * sent.shape[-1] + sent.sum(-1, dtype=jnp.int32)


def master(name: Name, kept: Any, fresh: Any | None) -> Any:
    """What to keep beside one 16-bit param. `fresh` is `None` if the new state keeps nothing."""
    old, shown = storage_of(kept), names.shown(name)
    if fresh is None and old == "stochastic":
        return None
    if fresh is None or (new := storage_of(fresh)) == "stochastic" != old:
        problem = f"plain_state holds a master of {shown}, which opt_state has no place for"
        raise CarryError(problem, "Keep master weights with a storage that holds them", "masters")
    if old == "stochastic" != new:
        return fresh  # The param was its own master.
    if found := names.differences({name: kept}, {name: fresh}, "opt_state"):
        raise misfit(found)
    if (converted := conversions.converted_master(kept, fresh)) is None:
        problem = f"The master of {shown} cannot move from storage={old!r} straight to {new!r}"
        raise CarryError(problem, "Adopt it into a state with storage='float32' first", "masters")
    return converted


def _recent(old: Leaves, new: Leaves) -> Leaves:
    """With another `window`, the newest numbers that fit."""
    taken, size = {}, np.shape(new[("recent_norms",)])[-1]
    for kind in "norms", "losses":
        recent = jnp.asarray(old[(f"recent_{kind}",)])[..., :size]
        padding = [(0, 0)] * (recent.ndim - 1) + [(0, size - recent.shape[-1])]
        taken[(f"recent_{kind}",)] = jnp.pad(recent, padding)
        taken[(f"{kind}_seen",)] = jnp.minimum(old[(f"{kind}_seen",)], size)
    return taken


def _average(old: Leaves, new: Leaves) -> Leaves:
    saved, wanted = (names.under(own, ("average",)) for own in (old, new))
    if not names.differences(saved, wanted, "opt_state"):
        return names.prefixed(("average",), saved)
    if not options.is_zero(old[("averaged_steps",)]):
        problem = "plain_state holds an average of the params, which opt_state has no place for"
        raise CarryError(problem, "Keep average_params and `trainable`", "average")
    return {}


def _scale(old: Leaves, new: Leaves) -> Any:
    """A static scale of 1 means none. A dynamic one would take 30,000 steps to recover from it."""
    scale = old[("loss_scale",)]
    is_static = (old[("good_steps",)] == 0) & (old[("consecutive_skips",)] == 0)
    if options.is_zero((scale == 1) & is_static):
        return scale
    return jnp.where((scale == 1) & is_static, new[("loss_scale",)], scale)


def _needs_first_anchor(old: Leaves, new: Leaves) -> bool:
    saved, wanted = (names.under(own, ("options", "anchor")) for own in (old, new))
    shared = {name: leaf for name, leaf in saved.items() if name in wanted}
    if found := names.differences(shared, {name: wanted[name] for name in shared}, "opt_state"):
        raise misfit(found)
    is_missing = bool(wanted.keys() - saved.keys())
    if is_missing and shared and not options.is_zero(old[("replicas",)]):
        raise CarryError(
            "opt_state needs an anchor for some params that plain_state lacks, and local SGD takes "
            "all its anchors at once, so it would lose the others",
            "Keep `mask`",
            "local_sgd",
        )
    return is_missing


def _division(own: Leaves) -> conversions.Division:
    return np.shape(own.get(("options", "sent"), [0]))[-1], ("options", "strided") in own


def _outer(old: Leaves, new: Leaves) -> Leaves:
    outer = names.under(old, ("options", "outer"))
    before, after = _division(old), _division(new)
    if before == after:
        return outer
    anchors = names.under(old, ("options", "anchor"))
    return conversions.recut_outer(outer, anchors, before, after, np.ndim(old[("steps",)]))
