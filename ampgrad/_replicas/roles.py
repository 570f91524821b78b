"""What the stacked leaves of a run are, as far as their names, shapes and dtypes tell."""

import collections

from ampgrad._base import dtypes, names
from ampgrad._base.trees import Leaves, Name
from ampgrad._parts.storage import identify_storage
from ampgrad._state import finding
from ampgrad._state.finding import Wrappers
from ampgrad._state.slots import Merge, Role


def find_window_sums(leaves: Leaves, states: Wrappers) -> set[Name]:
    """Returns the leaves of which each replica holds one term."""
    slots = finding.find_slots(leaves, states)
    return {name for name, (_, slot) in slots.items() if slot.merge is Merge.SUM}


def find_shared_sums(leaves: Leaves, states: Wrappers) -> set[Name]:
    """Returns the sums that make one window over all replicas. Under local SGD each has its own."""
    syncs = finding.find_numbers(leaves, states, Role.REPLICAS)
    shared = {
        state: kind
        for state, kind in states.items()
        if not any(names.is_under(sync, state) for sync in syncs)
    }
    return find_window_sums(leaves, shared)


def find_model(leaves: Leaves, states: Wrappers) -> list[Name]:
    """Returns the leaves in which NaN or inf means a lost replica, unlike a loss or a gradient.

    A tuple, or a node that holds an optimizer or the key "params" or "model", is a bundle. Its
    model is the item under such a key, or else the one that looks most like one, and in a tuple the
    first of several such trees. If that leaves a doubt, each leaf is judged by itself.
    """
    optimizers = finding.find_optimizers(leaves, states)
    floats = {name: x for name, x in leaves.items() if dtypes.is_inexact(x)}
    outside = [name for name in floats if not names.is_under(name, *optimizers)]
    named = {x[: i + 1] for x in outside for i, key in enumerate(x) if key in names.MODEL_KEYS}
    bundles = {x[:depth] for x in (*optimizers, *named) for depth in range(len(x))}
    bundles |= {() for name in outside if name and name[0].isdigit()}

    items = collections.defaultdict(list)
    for name in outside:
        ends = (name[:depth] for depth in range(len(name) + 1))
        items[next((end for end in ends if end not in bundles), name)].append(name)

    def rate(item: Name) -> tuple[int, ...]:
        count = sum(floats[name].ndim > 1 for name in items[item])
        following = (*item[:-1], str(int(item[-1]) + 1)) if item and item[-1].isdigit() else None
        has_state = following is not None and any(names.is_under(x, following) for x in optimizers)
        return count, count and has_state, count and item not in floats

    found = [name for name in outside if names.is_under(name, *named)]
    if not found and items:
        most = max(map(rate, items))
        first, *tied = (item for item in items if rate(item) == most)
        # A lone array may be a batch's logits, and the order of a dict's keys tells nothing.
        is_clear = not tied or (first not in floats and first[-1].isdigit())
        found = items[first] if is_clear else []
    # A number for each replica may be a metric, unless the tree is nothing but such numbers.
    arrays = [name for name in found if floats[name].ndim > 1] or ([] if bundles else found)
    masters = finding.find_role(states, Role.MASTERS).values()
    arrays = [name for name in arrays if "loss" not in "".join(name)]
    return arrays + [name for name in floats if names.is_under(name, *masters)]


def match_masters(leaves: Leaves, states: Wrappers) -> dict[Name, list[Name]]:
    """Maps what each master keeps to the 16-bit leaves that may be its param, likeliest first."""
    optimizers = finding.find_optimizers(leaves, states)
    narrow = {
        name: x
        for name, x in leaves.items()
        if dtypes.is_narrow(x) and not names.is_under(name, *optimizers)
    }
    masters, roots = {}, {}
    homes = finding.find_role(states, Role.MASTERS)
    for state, home in homes.items():
        kept = names.select_under(leaves, home)
        if kept and all(identify_storage(x) != "stochastic" for x in kept.values()):
            masters[state] = kept
            roots[state] = [
                root
                for root in names.find_roots(narrow, kept)
                if all(root + n in narrow and narrow[root + n].shape == kept[n].shape for n in kept)
            ]

    found = {}
    for state, own in roots.items():
        best = names.choose_likeliest(own, state)
        rivals = [other for other in roots if roots[other] == own]
        tied = [other for other in rivals if names.choose_likeliest(own, other) == best]
        if len(rivals) == 1:
            best += [root for root in own if root not in best]
        elif len(tied) == len(best):  # As in (params, state, other_params, other_state).
            best = [best[tied.index(state)]]
        found |= {homes[state] + n: [root + n for root in best] for n in masters[state]}
    return found
