"""What Optax, Flax and `jax.pmap` have put around the running call.

A few slips outside a wrapper give wrong numbers, and neither its arguments nor their types show
them. So this file alone reads the variables of the calling frames, and changes none. If a release
renames those, it finds nothing, and the tests of the slips fail.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Variables = dict[str, Any]


class Link(NamedTuple):
    update: Callable[..., Any]
    state: Any


class Running(NamedTuple):
    """A chain, of which one link is being called with these `updates` and `params`."""

    before: list[Link]
    after: list[Link]
    updates: Any
    params: Any
    extra_args: dict[str, Any]


class Hyperparam(NamedTuple):
    name: str
    given: Any  # A number or a schedule.
    kept: Any  # The array that `factory` gets in its place.
    factory: Callable[..., Any]


def list_links(update: Callable[..., Any], state: Any) -> list[Link]:
    """Returns the links of an `optax.chain` or `named_chain`, and none for anything else."""
    if not (inspect.isfunction(update) and update.__module__.startswith("optax.")):
        return []
    return _read_links({**inspect.getclosurevars(update).nonlocals, "state": state})


def join_states(update: Callable[..., Any], old: Any, states: list[Any]) -> Any:
    """Returns the state of such a chain, in the form of `old`, from the `states` of its links."""
    if isinstance(old, tuple):
        return tuple(states)
    names = [name for name, _ in inspect.getclosurevars(update).nonlocals["transforms"]]
    return type(old)(zip(names, states, strict=True))


def find_chains() -> Iterator[Running]:
    """Yields the Optax chains that are calling into this package, from the innermost outwards."""
    for found in _walk_optax_frames():
        if links := _read_links(found):
            index = len(found["new_state"])
            given = (found[name] for name in ("updates", "params", "extra_args"))
            yield Running(links[:index], links[index + 1 :], *given)


def find_hyperparams() -> Iterator[Hyperparam]:
    """Yields the hyperparams of an enclosing `optax.inject_hyperparams`, while it initialises."""
    for found in _walk_optax_frames():
        if {"inner_factory", "numeric_hps", "sched_hps", "hparams"} <= found.keys():
            schedules = {n: getattr(x, "schedule_fn", x) for n, x in found["sched_hps"].items()}
            for name, given in (found["numeric_hps"] | schedules).items():
                yield Hyperparam(name, given, found["hparams"][name], found["inner_factory"])


def find_optimizers() -> set[str]:
    """Returns the names of Optax's files that are calling this package, such as "lookahead"."""
    return {found["__name__"].rpartition(".")[2].lstrip("_") for found in _walk_optax_frames()}


def find_pmap_axes() -> Any:
    """Returns the arguments of the enclosing `pmap`, with each array's axis or `None` for it."""
    for module, found in _walk_frames():
        if module.endswith(".pmap") and {"in_tree", "in_axes_flat"} <= (own := found()).keys():
            return own["in_tree"].unflatten(own["in_axes_flat"])
    return None


def find_train_state_grads() -> Any:
    """Returns all gradients given to the enclosing method of Flax's `TrainState`, or `None`."""
    own = (found for module, found in _walk_frames() if module == "flax.training.train_state")
    return next(own, dict)().get("grads")


def _read_links(found: Variables) -> list[Link]:
    """Returns the links of the chain whose variables are `found`, or none if it is no chain."""
    state = found.get("state")
    if "update_fns" in found and isinstance(state, tuple):
        return [Link(*pair) for pair in zip(found["update_fns"], state, strict=False)]
    if isinstance(found.get("transforms"), list) and isinstance(state, dict):
        return [Link(tx.update, state[name]) for name, tx in found["transforms"]]
    return []


def _walk_optax_frames() -> Iterator[Variables]:
    """Yields the variables of Optax's frames that call this package, up to any other code's."""
    outside = itertools.dropwhile(lambda frame: frame[0].startswith("ampgrad."), _walk_frames())
    own = itertools.takewhile(lambda frame: frame[0].startswith("optax."), outside)
    return (found() | {"__name__": module} for module, found in own)


def _walk_frames() -> Iterator[tuple[str, Callable[[], Variables]]]:
    """Yields each caller's module, and a function that reads its variables."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame.f_globals.get("__name__", ""), lambda frame=frame: dict(frame.f_locals)
