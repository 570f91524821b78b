"""Fits the saved state of one local SGD to that of another with other settings.

It works on a state's own leaves by name, as `adopt` hands them over.
"""

import jax.numpy as jnp
import numpy as np

from ampgrad._base import names
from ampgrad._base.trees import Leaves, Name
from ampgrad._sharding.processes import is_zero
from ampgrad._state.errors import CarryError, require_alike
from ampgrad._state.slots import OPTIONS
from ampgrad._sync.fragments import divide
from ampgrad._sync.outer import index_params

Division = tuple[int, bool]  # The number of fragments, and whether they are strided.

_ANCHOR, _OUTER, _ROUNDS, _SENT = ((OPTIONS, x) for x in ("anchor", "outer", "rounds", "sent"))


def convert(old: Leaves, new: Leaves, discard: list[str]) -> tuple[Leaves, Leaves]:
    """Returns the old leaves in the new form, and the new ones that may take an old value."""
    before, after, afresh = _read_division(old), _read_division(new), []
    anchors = names.select_under(old, _ANCHOR)
    if _needs_first_anchor(old, new):  # As in a fresh state, the next step takes it.
        afresh += [("replicas",), ("lost_replicas",)]
    if _list_rules(new) - _list_rules(old):
        afresh += [("period",)]
    # A param that `mask` now keeps local needs no anchor.
    old = {name: x for name, x in old.items() if name in new or not names.is_under(name, _ANCHOR)}
    if before != after:
        afresh += [(OPTIONS, key) for key in ("sent", "wait", "applied_weight", "usual_change")]
        if (
            names.select_under(old, _OUTER)
            and names.select_under(new, _OUTER)
            and "outer" not in discard
        ):
            lead = np.ndim(old[("steps",)])
            recut = _recut_outer(names.select_under(old, _OUTER), anchors, before, after, lead)
            old = _drop(old, _OUTER) | names.add_prefix(_OUTER, recut)
    # An elastic run tells by the rounds received which state is the newest.
    if _ROUNDS in new and not (_ROUNDS in old and before[0] == after[0]):
        afresh += [(OPTIONS, "wait")]  # Nothing would deliver a fragment that is on its way.
        sent = jnp.asarray((old if before == after else new).get(_SENT, [False]))
        old[_ROUNDS] = jnp.asarray(old[("syncs",)]) * after[0] + sent.sum(-1, dtype=jnp.int32)
    return old, _drop(new, *afresh)


def _drop(leaves: Leaves, *prefixes: Name) -> Leaves:
    return {name: x for name, x in leaves.items() if not names.is_under(name, *prefixes)}


def _list_rules(own: Leaves) -> set[str]:
    """Returns the rules for the period that keep state here."""
    return {key for key in ("adaptive", "measured") if names.select_under(own, (OPTIONS, key))}


def _read_division(own: Leaves) -> Division:
    return np.shape(own.get(_SENT, [0]))[-1], (OPTIONS, "strided") in own


def _needs_first_anchor(old: Leaves, new: Leaves) -> bool:
    saved, wanted = (names.select_under(own, _ANCHOR) for own in (old, new))
    shared = {name: leaf for name, leaf in saved.items() if name in wanted}
    require_alike(shared, {name: wanted[name] for name in shared})
    is_missing = bool(wanted.keys() - saved.keys())
    if is_missing and shared and not is_zero(old[("replicas",)]):
        raise CarryError(
            "opt_state needs an anchor for some params that plain_state lacks, and local SGD takes "
            "all its anchors at once, so it would lose the others",
            "Keep `mask`",
            "local_sgd",
        )
    return is_missing


def _recut_outer(
    outer: Leaves, anchors: Leaves, before: Division, after: Division, lead: int
) -> Leaves:
    """Divides the outer optimizer's state into other fragments. It has `lead` replica axes.

    What is not shaped like its piece of a param, such as a count, is taken from the first fragment.
    """
    shapes = {name: np.shape(anchor)[lead:] for name, anchor in anchors.items()}
    find_owner = index_params(anchors)
    wholes, others = {}, {}
    for index, fragment in enumerate(divide(shapes, *before)):
        for (key,), leaf in names.select_under(outer, (str(index),)).items():
            if (name := find_owner(key)) in fragment:
                piece, anchor = fragment[name].shift(lead), jnp.asarray(anchors[name])
                if np.shape(leaf) == piece.cut(anchor).shape:
                    whole = wholes[key] if key in wholes else jnp.zeros_like(anchor, leaf.dtype)
                    wholes[key] = piece.paste(whole, jnp.asarray(leaf))
                    continue
            others.setdefault(key, leaf)

    recut = {}
    for index, fragment in enumerate(divide(shapes, *after)):
        own = {key: fragment[name] for key in wholes if (name := find_owner(key)) in fragment}
        pieces = {key: piece.shift(lead).cut(wholes[key]) for key, piece in own.items()}
        recut |= {(str(index), key): leaf for key, leaf in (pieces | others).items()}
    return recut
