"""Averages chosen fields of the inner optimizer's state, at slower periods than the params."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import arguments, axes, dtypes, gate, trees
from ampgrad._base.owners import find_owners
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives
from ampgrad._forms import compact
from ampgrad._forms.compact import Stored
from ampgrad._state import finding
from ampgrad._sync.fragments import Fragment, Piece, cut, paste
from ampgrad._sync.settings import Shared, Sync
from ampgrad._sync.state import LocalSGDState
from ampgrad._sync.timetable import Events


def parse_periods(sync_state: Any) -> dict[str, Any]:
    if sync_state is None:
        return {}
    if not isinstance(sync_state, Mapping) or not all(isinstance(key, str) for key in sync_state):
        raise TypeError(
            f"sync_state={sync_state!r} is not a dict. Pass field names with the syncs between "
            "their averages, such as {'mu': 3, 'nu': 6}."
        )
    return {
        field: arguments.parse_integer(f"sync_state[{field!r}]", syncs, minimum=1)
        for field, syncs in sync_state.items()
    }


def divide_field(field: str, state: Tree, params: Leaves, plan: list[Fragment]) -> list[Fragment]:
    """Divides a field as its params are. What belongs to a local param stays local."""
    shared = {name for fragment in plan for name in fragment}
    has_local = any(dtypes.is_inexact(x) and name not in shared for name, x in params.items())
    fragments: list[Fragment] = [{} for _ in plan]
    leaves = _find_leaves(field, jax.eval_shape(compact.unpack_all, state), params)
    for name, (leaf, owner) in leaves.items():
        if owner is None and has_local and leaf.ndim:
            raise ValueError(
                f"sync_state cannot tell which part of {'/'.join(name)} belongs to the params "
                f"that `mask` keeps local. Remove {field!r}, or whatever restructures the params."
            )
        homes = [index for index, fragment in enumerate(plan) if owner in fragment]
        if owner in shared and leaf.shape == jnp.shape(params[owner]):
            for index in homes:
                fragments[index][name] = plan[index][owner]
        elif homes or owner is None:  # Such as a factored moment.
            fragments[homes[-1] if homes else -1][name] = Piece()
    return fragments


def _find_leaves(field: str, state: Tree, params: Leaves) -> dict[Name, tuple[Any, Any]]:
    """Returns the field's floating leaves, each with the name of its param."""
    owned, leaves = find_owners(state, params), trees.name_leaves(state)
    of_wrappers = finding.find_slots(leaves, finding.find_by_type(state))
    floats = {n: x for n, x in leaves.items() if dtypes.is_inexact(x) and n not in of_wrappers}
    fields = {name: name[: len(name) - len(owned.get(name, ()))] for name in floats}
    found = {name: (x, owned.get(name)) for name, x in floats.items() if field in fields[name]}
    if not found:
        keys = {key for path in fields.values() for key in path} - {"inner_state"}
        raise ValueError(
            f"sync_state names {field!r}, which is no floating field of the inner optimizer's "
            f"state. It has {sorted(key for key in keys if not key.isdigit()) or 'none'}."
        )
    return found


def average_due(
    sync: Sync, shared: Shared, events: Events, state: LocalSGDState, counts: jax.Array
) -> Tree:
    """Returns the inner state, with each field averaged whose turn has come."""
    inner, scope = state.inner_state, (sync.axis_names, shared.model_axes)
    for field, syncs in sync.sync_state.items():
        due = events.sends & (state.syncs % syncs == syncs - 1)
        fragments = divide_field(field, inner, shared.params, shared.fragments)
        inner = _average(inner, fragments, due, counts, state.steps, *scope)
    return inner


def _average(
    state: Tree,
    fragments: list[Fragment],
    due: jax.Array,
    is_live: jax.Array,
    step: jax.Array,
    names: axes.Axes,
    model_axes: axes.Axes,
) -> Tree:
    """Averages each fragment of a field that is due.

    Coded fields are averaged as values, and rounded alike on all replicas at this `step`.
    """

    def average(fragment: Fragment, held: dict[Name, Stored]) -> dict[Name, Stored]:
        leaves = compact.load(held)
        pieces = cut(fragment, leaves)
        is_sound = is_live & collectives.are_finite(pieces, model_axes)
        means, _ = collectives.average_live(pieces, is_sound, names)
        return compact.store(held, paste(fragment, leaves, means), step)

    held = compact.get_stored(state)
    for index, fragment in enumerate(fragments):
        if fragment:
            own = {name: held[name] for name in fragment}
            held |= gate.branch(due[index], functools.partial(average, fragment), own)
    return compact.replace_stored(state, held)
