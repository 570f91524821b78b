"""Carrying an optimizer's state over into one with other wrappers or settings."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad import _wrappers
from ampgrad._base import arguments, dtypes, names, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._checkpoints import carry, forms, numbers, options
from ampgrad._parts.sync import local
from ampgrad._replicas import merging, roles
from ampgrad._sharding import processes
from ampgrad._state import (
    AccumulateState,
    LocalSGDState,
    MasterWeightsState,
    StateOrHolder,
    all_states,
    optimizer_state,
    outermost_states,
)


def adopt(
    opt_state: StateOrHolder, plain_state: StateOrHolder, *, discard: str | Iterable[str] = ()
) -> optax.OptState:
    """Returns `opt_state` with all that it can take over from another state of the same optimizer.

    From plain Optax, that is the moments and counts. From other wrappers, it is also the masters,
    the loss scale, the counters, an open window, anchors, outer momentum and residuals. Arrays are
    copied, and given the dtype, bits and sharding that they have in `opt_state`. Replicas that
    leave local SGD all get the mean of their states, so that they take the same steps, except for
    params that `mask` kept local.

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
    discard = [arguments.one_of("discard", part, carry.PARTS) for part in parts]
    opt_state = optimizer_state(opt_state)
    if not outermost_states(opt_state):
        raise ValueError(
            "opt_state holds no ampgrad wrapper. Call adopt(tx.init(params), plain_state), with "
            "the wrapped optimizer as tx."
        )
    new, fresh = _Parts.of(opt_state), trees.by_name(opt_state)
    wrapped = [_wrappers.place_of(state, new.wrappers) or () for state in new.wrappers]
    old = _Parts.of(optimizer_state(plain_state), [*new.places(), *wrapped])

    inner, taken, losses = _inner(old, new), None, []
    while taken is None:  # So that one error names every part that would be lost.
        try:
            taken = inner | _of_wrappers(old, new, _wide_params(opt_state), discard)
        except carry.CarryError as error:
            losses.append(str(error))
            discard.append(error.part)
    if losses:
        raise ValueError("\n".join(losses))
    if _leaving_local_sgd(old, new):
        taken |= _merged(taken, new, local.among(taken, optimizer_state(plain_state)))
    taken = forms.converted(taken, fresh, trees.by_name(optimizer_state(plain_state)))
    return trees.replaced(opt_state, {n: _like(n, x, fresh[n]) for n, x in taken.items()})


class _Parts(NamedTuple):
    leaves: Leaves
    wrappers: _wrappers.Wrappers

    @classmethod
    def of(cls, state: Tree, plain: Collection[Name] | None = None) -> "_Parts":
        """`plain` is given for the old state. Of the new one's codes, only the shapes matter."""
        leaves = forms.plain(trees.by_name(state), decode=plain is not None)
        return cls(leaves, _wrappers.find(state, plain))

    def places(self) -> dict[Name, Name]:
        """The names of the inner optimizer's leaves, by those that they have without wrappers."""
        places = {name: _wrappers.place_of(name, self.wrappers) for name in self.leaves}
        return {place: name for name, place in places.items() if place is not None}

    def states(self, kind: type) -> dict[Name | None, list[Name]]:
        """The wrappers of one kind, by their place in the inner optimizer."""
        found: dict[Name | None, list[Name]] = {}
        for state in (state for state, other in self.wrappers.items() if other is kind):
            found.setdefault(_wrappers.place_of(state, self.wrappers), []).append(state)
        return found

    def own(self, state: Name) -> Leaves:
        return _wrappers.own_leaves(self.leaves, state)


def _inner(old: _Parts, new: _Parts) -> Leaves:
    places = new.places()
    saved = names.unboxed({place: old.leaves[n] for place, n in old.places().items()}, places)
    wanted = {place: new.leaves[name] for place, name in places.items()}
    if found := names.differences(saved, wanted, "opt_state"):
        raise carry.misfit(found)
    return {name: saved[place] for place, name in places.items()}


def _of_wrappers(old: _Parts, new: _Parts, wide: set[Name], discard: Collection[str]) -> Leaves:
    taken = {} if "masters" in discard else _masters(old, new, wide)
    for kind in _wrappers.COUNTED:
        if kind is AccumulateState or carry.PART_OF_KIND[kind] not in discard:
            for before, after in _pairs(kind, old, new, discard):
                fresh = {} if after is None else new.own(after)
                own = carry.carried(kind, old.own(before), fresh, discard)
                taken |= names.prefixed(after or (), own)
    if "local_sgd" not in discard and not all(map(options.is_zero, _leaving_local_sgd(old, new))):
        raise carry.CarryError(
            "plain_state is between two syncs, and without local SGD its replicas would never meet",
            "Take a step with sync=True first",
            "local_sgd",
        )
    return taken


def _leaving_local_sgd(old: _Parts, new: _Parts) -> list[Any]:
    """If several replicas will sync no more, the steps since their last sync."""
    syncs = [] if new.states(LocalSGDState) else _wrappers.of_kind(old.wrappers, LocalSGDState)
    steps = [names.unboxed(old.own(state), ())[("steps_since_sync",)] for state in syncs[:1]]
    return [x for x in steps if jnp.size(x) > 1]


def _merged(taken: Leaves, new: _Parts, unshared: set[Name]) -> Leaves:
    """Moments or loss scales that differ would drive data-parallel replicas apart for good."""
    own = roles.window_sums(taken, new.wrappers) | unshared
    stacked = {name: x for name, x in taken.items() if name not in own and jnp.ndim(x)}
    single = merging.merged(stacked, new.wrappers)
    return {name: jnp.broadcast_to(x, stacked[name].shape) for name, x in single.items()}


def _masters(old: _Parts, new: _Parts, wide: Collection[Name]) -> Leaves:
    """Masters go by their params, so they may move into or out of a partition's branches."""
    homes: dict[Name, dict[Name | None, Name]] = {}
    for place, (state, *_) in new.states(MasterWeightsState).items():
        for param in names.under(new.leaves, (*state, "masters")):
            homes.setdefault(param, {})[place] = (*state, "masters", *param)

    taken, known = {}, {*homes, *wide}
    for place, (state, *_) in old.states(MasterWeightsState).items():
        saved = names.unboxed(names.under(old.leaves, (*state, "masters")), known)
        for param, kept in saved.items():
            found = homes.get(param, {})
            home = next(iter(found.values())) if len(found) == 1 else found.get(place)
            if home is not None:
                taken[home] = carry.master(param, kept, new.leaves[home])
            elif param not in wide:
                carry.master(param, kept, None)
        for successor in new.states(MasterWeightsState).get(place, []):
            wanted = names.under(new.leaves, (*successor, "options"))
            saved = names.unboxed(names.under(old.leaves, (*state, "options")), wanted)
            if not names.differences(saved, wanted, "opt_state"):
                taken |= names.prefixed((*successor, "options"), saved)
    return taken


def _wide_params(opt_state: Tree) -> set[Name]:
    """Those that are their own masters."""
    return {
        trees.leaf_name(path)
        for state in all_states(opt_state)
        if isinstance(state, MasterWeightsState)
        for path, kept in jax.tree.leaves_with_path(state.masters, is_leaf=trees.is_none)
        if kept is None
    }


def _pairs(
    kind: type, old: _Parts, new: _Parts, discard: Collection[str]
) -> Iterator[tuple[Name, Name | None]]:
    """Each old wrapper with its successor: the one at its place, or the only one of its kind."""
    before, after = old.states(kind), new.states(kind)
    if len(before) == len(after) == 1:
        after = dict.fromkeys(before, *after.values())
    part = carry.PART_OF_KIND[kind]
    for place, states in before.items():
        if len(successors := after.get(place, [])) == len(states):
            yield from zip(states, successors, strict=True)
        elif (successors or after.keys() - before.keys()) and part not in discard:
            raise carry.CarryError(
                f"Cannot tell which {_wrappers.TITLES[kind]} in opt_state continues the one at "
                f"{names.shown(states[0])}",
                "Keep the wrappers where they were",
                part,
            )
        else:
            yield from ((state, None) for state in states)


def _like(name: Name, saved: Any, fresh: Any) -> Any:
    if not isinstance(fresh, jax.Array):
        return saved
    if dtypes.is_inexact(saved) and not dtypes.is_inexact(fresh) and processes.is_local(saved):
        saved = numbers.exactly(name, saved, fresh.dtype, "opt_state")
    # A copy, so that donating the new state leaves the old one whole.
    is_key = dtypes.is_key(fresh)
    copy = saved.copy() if is_key else jnp.array(saved, fresh.dtype)
    if arguments.is_traced(fresh) or not fresh.committed:
        return copy
    return processes.placed(copy, fresh.sharding)
