"""Keeps a batch that overflows out of the statistics that `value_and_grad` can reach."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ampgrad import _fp8
from ampgrad._base import dtypes, finite, model_statistics, trees
from ampgrad._base.models import is_equinox_state
from ampgrad._base.trees import Tree
from ampgrad._fp8 import find_statistics
from ampgrad._sharding import unreduced
from ampgrad._state.nesting import get_opt_state


def guard_statistics(
    differentiate: Callable[..., Any], holder: Any, has_aux: bool, has_state: bool
) -> Callable[..., Any]:
    """Wraps `differentiate` so that statistics change only if all that it made is finite.

    They are those of NNX arguments, the state of `has_state`, Linen's `batch_stats` or a `State` of
    NNX or Equinox among the auxiliary outputs, and FP8 statistics.
    """

    @functools.wraps(differentiate)
    def run_guarded(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        given = [*args, *kwargs.values()]
        watched = model_statistics.Watched.from_objects(given)
        before = watched.read()
        result, grads = differentiate(
            *map(_copy_if_state, args), **{name: _copy_if_state(x) for name, x in kwargs.items()}
        )
        grads = guard_fp8(grads, args[0] if args else None, holder)
        states = args[1:2] if has_state else _find_states(given, holder)
        old_state, new_state = _pair_states(states, result, has_aux, has_state)
        returned, passed = model_statistics.split_statistics(given, result)

        old, new = (before, old_state, passed), (watched.read(), new_state, returned.read())
        if any(map(operator.is_not, *map(jax.tree.leaves, (old, new)))):
            loss = result[0] if has_aux or has_state else result
            rows = unreduced.to_rows(grads, unreduced.find_shardings(grads))
            is_sound = finite.is_all_finite((loss, rows)) & model_statistics.have_stayed_finite(
                new, old
            )
            new = model_statistics.keep_if(is_sound, new, old)
        if new_state is not None:
            result = _replace_state(result, new[1], has_aux, has_state)
        watched.write(new[0], model_statistics.recall_before_batch(before))
        model_statistics.split_statistics(given, result)[0].write(new[2], passed)
        return result, grads

    return run_guarded


def guard_fp8(grads: Tree, params: Tree, holder: Any) -> Tree:
    """Returns `grads` with the old FP8 statistics after an overflow, unless `tx` will see to that.

    Flax's own `TrainState` assigns those statistics whatever they are, and hides them from `tx`. So
    an overflow among them is passed on as a NaN in a gradient.
    """
    if not (isinstance(grads, Mapping) and "params" in grads):
        return grads
    proposed, old = find_statistics(grads), trees.name_leaves(params)
    if not proposed or not proposed.keys() <= old.keys() or unreduced.find_shardings(grads):
        return grads
    collections = {name[0] for name in proposed}
    if any(collections.intersection(name) for name in trees.list_places(get_opt_state(holder))):
        return grads
    new = _fp8.choose(finite.is_all_finite(grads), proposed, old)
    _fp8.mark_as_checked(new)
    others = {name: x for name, x in trees.name_leaves(grads).items() if name not in proposed}
    if floats := [name for name, x in others.items() if dtypes.is_inexact(x) and x.size]:
        name = min(floats, key=lambda name: others[name].size)
        spoiler = finite.make_nan_unless(finite.is_all_finite(proposed), others[name].dtype)
        new[name] = others[name] + spoiler
    return trees.replace_leaves(grads, new)


def _copy_if_state(argument: Any) -> Any:
    """Copies an Equinox `State`, which is void once a layer has set it but is still needed."""
    return jax.tree.map(lambda x: x, argument) if is_equinox_state(argument) else argument


def _find_states(arguments: list[Any], holder: Any) -> list[Tree]:
    """Returns the arguments that are model state, or else the `batch_stats` of `holder`.

    A loss that takes no statistics closes over those of its `TrainState`.
    """
    found = [x for x in arguments[1:] if is_equinox_state(x) or _is_batch_stats(x)]
    held = getattr(holder, "batch_stats", None)
    return found or ([held] if isinstance(held, Mapping) and held else [])


def _is_batch_stats(node: Any) -> bool:
    """Whether `node` is a tree of dicts that each end in just a `mean` and a `var`."""
    if not isinstance(node, Mapping) or not all(isinstance(key, str) for key in node):
        return False
    return node.keys() == {"mean", "var"} or (
        bool(node) and all(map(_is_batch_stats, node.values()))
    )


def _pair_states(given: Any, result: Any, has_aux: bool, has_state: bool) -> tuple[Tree, Tree]:
    """Returns the state that was passed and the one that came back, or `None`s if in doubt."""
    if len(given) != 1 or not (has_aux or has_state):
        return None, None
    is_alike = functools.partial(_are_alike, given[0])
    if not has_state:
        found = jax.tree.leaves(result[1], is_leaf=is_alike)
    elif has_aux:
        found = result[1][:1] if isinstance(result[1], tuple | list) else ()
    else:
        found = result[1:]
    found = [*filter(is_alike, found)]
    return (given[0], found[0]) if len(found) == 1 else (None, None)


def _are_alike(state: Tree, node: Any) -> bool:
    """Whether `node` has the structure and the shapes of `state`."""
    if jax.tree.structure(state) != jax.tree.structure(node):
        return False
    return jax.tree.all(jax.tree.map(lambda x, y: np.shape(x) == np.shape(y), state, node))


def _replace_state(result: Any, state: Tree, has_aux: bool, has_state: bool) -> Any:
    """Returns `result` with `state` in place of the state that it holds."""
    loss, rest = result
    if has_state:
        return loss, ((state, *rest[1:]) if has_aux else state)
    is_alike = functools.partial(_are_alike, state)
    return loss, jax.tree.map(lambda x: state if is_alike(x) else x, rest, is_leaf=is_alike)
