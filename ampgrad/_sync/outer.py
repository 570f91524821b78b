"""The outer optimizer, which steps each fragment's anchors and keeps a state for each."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax

from ampgrad._base import axes, fresh, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._forms import compact
from ampgrad._forms.compact import Compaction
from ampgrad._sharding import annotations, placement
from ampgrad._state.nesting import make_settings_error
from ampgrad._sync.fragments import Fragment, cut


def init(outer: Any, compaction: Compaction | None, fragment: Fragment, anchor_tree: Tree) -> Tree:
    """Returns the outer optimizer's first state for one fragment, flat and perhaps coded."""
    pieces = trees.arrange_like(anchor_tree, cut(fragment, trees.name_leaves(anchor_tree)))
    first = functools.partial(fresh.init_state, outer)
    state = placement.tie_state(pieces, first(pieces))
    if len(_seal(state)) < len(jax.tree.leaves(state)):
        raise ValueError(
            "Two params have paths that read alike when joined by dots, as 'a.b' and 'b' within "
            "'a' do, so they would share their state of `outer`. Rename one."
        )
    flat = annotations.flatten_state(state, anchor_tree, _to_key)
    if compaction is None:
        return flat
    _, formats, _ = compaction.choose_formats(first, trees.name_leaves(pieces), pieces)
    formats = {(_to_key(name),): form for name, form in formats.items()}
    return compact.pack(flat, formats, {()}, compaction.seed)


def step(
    outer: Any,
    deltas: Leaves,
    anchors: Leaves,
    state: Tree,
    anchor_tree: Tree,
    completed_steps: jax.Array,
    model_axes: axes.Axes,
) -> tuple[Leaves, Tree]:
    """Steps a fragment's anchors by the mean change. Returns them, and the new outer state."""
    delta_tree = trees.arrange_like(anchor_tree, deltas)
    anchor_tree = trees.arrange_like(anchor_tree, anchors)
    with jax.named_scope("outer_optimizer"), axes.skip_together(model_axes or None):
        updates, stepped = outer.update(
            delta_tree,
            _unseal(state, jax.eval_shape(outer.init, anchor_tree)),
            anchor_tree,
            completed_steps=completed_steps,
        )
    moved = trees.name_leaves(optax.apply_updates(anchor_tree, updates))
    stepped = trees.replace_leaves(
        state, trees.name_leaves(_seal(stepped))
    )  # It may hold annotations.
    return moved, trees.cast_like(stepped, state)


def index_params(params: Iterable[Name]) -> Callable[[str], Name | None]:
    """Returns a function that finds the param of a key in the flat state, by its longest ending."""
    owners = {".".join(("", *name)) if name else "": name for name in params}

    def find_owner(key: str) -> Name | None:
        endings = (key[start:] for start in range(len(key) + 1))
        return next((owners[ending] for ending in endings if ending in owners), None)

    return find_owner


def _to_key(name: Name) -> str:
    return ".".join(("outer", *name))


def _seal(state: Tree) -> dict[str, Any]:
    """Flattens a state, so that `optax.tree.get` finds only the inner one's `count` or `trace`."""
    return {_to_key(name): leaf for name, leaf in trees.name_leaves(state).items()}


def _unseal(sealed: dict[str, Any], like: Tree) -> Tree:
    if sealed.keys() != _seal(like).keys():
        raise make_settings_error("with another `outer`")
    return jax.tree.map_with_path(lambda path, _: sealed[_to_key(trees.to_name(path))], like)
