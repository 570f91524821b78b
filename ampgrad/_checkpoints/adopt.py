"""Carrying an optimizer's state over into one with other wrappers or settings."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, dtypes, names, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._checkpoints import carry, numbers
from ampgrad._checkpoints.masters import carry_master
from ampgrad._forms import plain
from ampgrad._replicas import merging, roles
from ampgrad._sharding import processes
from ampgrad._state import finding
from ampgrad._state.errors import CarryError, require_alike
from ampgrad._state.nesting import StateOrHolder, find_outermost_states, get_opt_state
from ampgrad._state.slots import Kind, Place, Role, list_kinds
from ampgrad._sync import local


def adopt(
    opt_state: StateOrHolder, plain_state: StateOrHolder, *, discard: str | Iterable[str] = ()
) -> optax.OptState:
    """Returns `opt_state` with all that it can take over from another state of the same optimizer.

    From plain Optax, that is the moments and counts. From other wrappers, it is also the masters,
    the loss scale, the counters, an open window, anchors, outer momentum and residuals. Arrays are
    copied, and given the dtype, bits and sharding that they have in `opt_state`. Replicas that
    leave local SGD all get the mean of their states, so that they take the same steps, except for
    params that `mask` kept local.

    After a static scale of 1, a dynamic scale starts at its `initial_scale`.

    Args:
        opt_state: From the wrapped optimizer's `init` on the restored params, or the
            `nnx.Optimizer` or `TrainState` that holds it.
        plain_state: The state of the same inner optimizer, with or without wrappers; its holder;
            or the nested dicts that Orbax restores without a target.
        discard: What to start afresh instead: any of `"window"`, `"masters"`, `"loss_scale"`,
            `"local_sgd"`, `"outer"`, `"residual"`, `"average"` and `"spikes"`.

    Returns:
        A state with the structure of the wrapped optimizer's. If you passed a holder, put this in
        its `opt_state`.

    Raises:
        ValueError: The inner optimizers differ, or `opt_state` has no place for a part that
            training would miss, and `discard` does not name it.

    Examples:
        >>> import ampgrad, optax
        >>> adam = optax.adam(0.1)
        >>> _, plain_state = adam.update(5.0, adam.init(1.0))
        >>> tx = ampgrad.mixed_precision(adam, every=4)
        >>> opt_state = ampgrad.adopt(tx.init(1.0), plain_state)
        >>> print(optax.tree.get(opt_state, "count"), optax.tree.get(opt_state, "mu"))
        1 0.5
    """
    parts = discard if isinstance(discard, Iterable) and not isinstance(discard, str) else [discard]
    discard = [arguments.parse_choice("discard", part, carry.list_parts()) for part in parts]
    opt_state = get_opt_state(opt_state)
    if not find_outermost_states(opt_state):
        raise ValueError(
            "opt_state holds no ampgrad wrapper. Call adopt(tx.init(params), plain_state), with "
            "the wrapped optimizer as tx."
        )
    fresh, old_state = trees.name_leaves(opt_state), get_opt_state(plain_state)
    new = _Named(plain.to_plain(fresh, decode=False), finding.find(opt_state))
    wrapped = [finding.strip_wrappers(state, new.wrappers) or () for state in new.wrappers]
    old_wrappers = finding.find(old_state, [*new.find_inner(), *wrapped])
    old = _Named(plain.to_plain(trees.name_leaves(old_state)), old_wrappers)

    inner, taken, losses = _carry_inner(old, new), None, []
    while taken is None:  # So that one error names every part that would be lost.
        try:
            taken = inner | _carry_wrappers(old, new, _find_wide_params(opt_state, new), discard)
        except CarryError as error:
            losses.append(str(error))
            discard.append(error.part)
    if losses:
        raise ValueError("\n".join(losses))
    if _find_last_sync(old, new):
        taken |= _merge_replicas(taken, new, local.find(taken, old_state))
    taken = plain.from_plain(taken, fresh, trees.name_leaves(old_state))
    return trees.replace_leaves(
        opt_state, {n: _copy_like(n, x, fresh[n]) for n, x in taken.items()}
    )


class _Named(NamedTuple):
    """A state as plain leaves by name, and the wrappers among them."""

    leaves: Leaves
    wrappers: finding.Wrappers

    def find_inner(self) -> dict[Name, Name]:
        """Returns the names of the inner optimizer's leaves, by those without the wrappers."""
        bare = {name: finding.strip_wrappers(name, self.wrappers) for name in self.leaves}
        return {stripped: name for name, stripped in bare.items() if stripped is not None}

    def locate(self, kind: Kind) -> dict[Name | None, list[Name]]:
        """Returns the wrappers of one kind, by where they sit in the inner optimizer."""
        found: dict[Name | None, list[Name]] = {}
        for state in (state for state, other in self.wrappers.items() if other is kind):
            found.setdefault(finding.strip_wrappers(state, self.wrappers), []).append(state)
        return found

    def select(self, state: Name | None) -> Leaves:
        return {} if state is None else finding.select_own(self.leaves, state)


def _carry_inner(old: _Named, new: _Named) -> Leaves:
    homes = new.find_inner()
    saved = names.unbox({bare: old.leaves[n] for bare, n in old.find_inner().items()}, homes)
    require_alike(saved, {bare: new.leaves[name] for bare, name in homes.items()})
    return {name: saved[bare] for bare, name in homes.items()}


def _carry_wrappers(old: _Named, new: _Named, wide: set[Name], discard: list[str]) -> Leaves:
    taken = {}
    for kind in (x for x in list_kinds() if not carry.is_discarded(x, discard)):
        if kind.place is Place.MASTERS:
            taken |= _carry_masters(kind, old, new, wide)
            continue
        for before, after in _pair_up(kind, old, new, discard):
            own = carry.carry_over(kind, old.select(before), new.select(after), discard)
            taken |= names.add_prefix(after or (), own)
    for state, steps in _find_last_sync(old, new).items():
        if (part := old.wrappers[state].discard) not in discard and not processes.is_zero(steps):
            raise CarryError(
                "plain_state is between two syncs, and without local SGD its replicas would never "
                "meet",
                "Take a step with sync=True first",
                part,
            )
    return taken


def _find_last_sync(old: _Named, new: _Named) -> Leaves:
    """Returns the steps since the last sync, by its name, if several replicas sync no more."""
    if finding.find_at(new.wrappers, Place.SYNC):
        return {}
    outermost = list(finding.find_numbers(old.leaves, old.wrappers, Role.STEPS_APART).items())[:1]
    return {state: old.leaves[name] for state, name in outermost if jnp.size(old.leaves[name]) > 1}


def _merge_replicas(taken: Leaves, new: _Named, unshared: set[Name]) -> Leaves:
    """Gives every replica the merged state, except for window sums and local leaves.

    Moments or loss scales that differ would drive data-parallel replicas apart for good.
    """
    own = roles.find_window_sums(taken, new.wrappers) | unshared
    stacked = {name: x for name, x in taken.items() if name not in own and jnp.ndim(x)}
    single = merging.merge_leaves(stacked, new.wrappers)
    return {name: jnp.broadcast_to(x, stacked[name].shape) for name, x in single.items()}


def _carry_masters(kind: Kind, old: _Named, new: _Named, wide: Collection[Name]) -> Leaves:
    """Matches masters by their params, so they may move into or out of a partition's branches."""
    (path,) = (slot.path for slot in kind.slots if slot.role is Role.MASTERS)
    homes: dict[Name, dict[Name | None, Name]] = {}
    for where, (state, *_) in new.locate(kind).items():
        for param in names.select_under(new.leaves, state + path):
            homes.setdefault(param, {})[where] = state + path + param

    taken, known = {}, {*homes, *wide}
    for where, (state, *_) in old.locate(kind).items():
        for param, kept in names.unbox(names.select_under(old.leaves, state + path), known).items():
            found = homes.get(param, {})
            home = next(iter(found.values())) if len(found) == 1 else found.get(where)
            if home is not None:
                taken[home] = carry_master(param, kept, new.leaves[home])
            elif param not in wide:
                carry_master(param, kept, None)
        for successor in new.locate(kind).get(where, []):
            others = (
                {name: x for name, x in own.items() if not names.is_under(name, path)}
                for own in (old.select(state), new.select(successor))
            )
            taken |= names.add_prefix(successor, carry.carry_over(kind, *others, discard=[]))
    return taken


def _find_wide_params(opt_state: Tree, new: _Named) -> set[Name]:
    """Returns the params that are their own masters, and so leave a gap among the others'."""
    entries = jax.tree.leaves_with_path(opt_state, is_leaf=trees.is_none)
    gaps = {trees.to_name(path): None for path, x in entries if x is None}
    homes = finding.find_role(new.wrappers, Role.MASTERS).values()
    return {param for home in homes for param in names.select_under(gaps, home)}


def _pair_up(
    kind: Kind, old: _Named, new: _Named, discard: Collection[str]
) -> Iterator[tuple[Name, Name | None]]:
    """Yields each old wrapper with its successor: the one in its position, or the only one."""
    before, after = old.locate(kind), new.locate(kind)
    if len(before) == len(after) == 1:
        after = dict.fromkeys(before, *after.values())
    part = kind.discard
    for where, states in before.items():
        if len(successors := after.get(where, [])) == len(states):
            yield from zip(states, successors, strict=True)
        elif (successors or after.keys() - before.keys()) and part not in discard:
            raise CarryError(
                f"Cannot tell which {kind.title} in opt_state continues the one at "
                f"{names.show(states[0])}",
                "Keep the wrappers where they were",
                part,
            )
        else:
            yield from ((state, None) for state in states)


def _copy_like(name: Name, saved: Any, fresh: Any) -> Any:
    """Returns a copy of `saved` with the dtype and the sharding of `fresh`."""
    if not isinstance(fresh, jax.Array):
        return saved
    if dtypes.is_inexact(saved) and not dtypes.is_inexact(fresh) and processes.is_local(saved):
        saved = numbers.cast_exactly(name, saved, fresh.dtype, "opt_state")
    # A copy, so that donating the new state leaves the old one whole.
    is_key = dtypes.is_key(fresh)
    copy = saved.copy() if is_key else jnp.array(saved, fresh.dtype)
    if arguments.is_traced(fresh) or not fresh.committed:
        return copy
    return processes.place(copy, fresh.sharding)
