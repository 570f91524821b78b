"""Carries one wrapper's own leaves over into a new state, slot by slot.

The leaves go by their names within the wrapper's state.
"""

from ampgrad._base import names
from ampgrad._base.trees import Leaves
from ampgrad._sharding.processes import is_zero
from ampgrad._state.errors import CarryError, require_alike
from ampgrad._state.slots import Kind, Like, Loss, Slot, list_kinds


def list_parts() -> tuple[str, ...]:
    """Returns the names that `discard` takes."""
    wrappers = [kind.discard for kind in list_kinds()]
    slots = sorted({x.discard for kind in list_kinds() for x in kind.slots if x.discard})
    return tuple(dict.fromkeys([*wrappers, *slots]))


def is_discarded(kind: Kind, discard: list[str]) -> bool:
    """Whether all of a wrapper starts afresh. If some slots have its name, only those do."""
    return kind.discard in discard and all(slot.discard != kind.discard for slot in kind.slots)


def carry_over(kind: Kind, old: Leaves, new: Leaves, discard: list[str]) -> Leaves:
    """Returns the leaves to replace in `new`, which is empty if the wrapper has no successor."""
    old = names.unbox(old, new)
    counters = [(field,) for field in kind.counters if new]
    require_alike(*({name: own[name] for name in counters} for own in (old, new)))
    taken = {
        name: x + option.starts_at
        for option in kind.options
        for name, x in new.items()
        if option.starts_at and names.is_under(name, option.path)
    }
    if new and kind.convert:
        old, new = kind.convert(old, new, discard)
    # Those with a name of their own go first, since dropping the wrapper would hide their loss.
    for slot in sorted(kind.slots, key=lambda slot: slot.discard is None):
        saved, wanted = (names.select_under(own, slot.path) for own in (old, new))
        if not saved or slot.discard in discard:
            continue
        if not names.list_differences(saved, wanted, "opt_state"):
            taken |= names.add_prefix(slot.path, saved)
        elif lost := find_loss(slot, old):
            problem = f"plain_state holds {lost.what}, which opt_state has no place for"
            raise CarryError(problem, lost.remedy, slot.discard or kind.discard)
        elif wanted and slot.like is Like.HISTORY:  # Its counters would not fit an empty one.
            problem = f"The {slot.key} of {kind.title} has another length in opt_state"
            raise CarryError(problem, "Keep that length", slot.discard or kind.discard)
    return taken


def find_loss(slot: Slot, own: Leaves) -> Loss | None:
    """Returns what training would miss without this slot, if anything."""
    if slot.loss is None:
        return None
    evidence = names.select_under(own, (slot.loss.shown_by,) if slot.loss.shown_by else slot.path)
    return None if all(map(is_zero, evidence.values())) else slot.loss
