"""Finds the saved trees in one of Orbax's folders, and reads their leaves."""

import os
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from ampgrad._base import names, trees
from ampgrad._base.trees import Leaves, Name, Tree

_TREE_MARK = "_METADATA"
_STEP_MARK = "_CHECKPOINT_METADATA"


class Checkpoint(NamedTuple):
    """One saved tree, or several items of a step as one dict."""

    stored: Tree  # Orbax's metadata in place of each leaf.
    folders: dict[Name, Any]  # By the place of their trees in `stored`.

    def read(self, requested: Leaves) -> Leaves:
        """Reads leaves straight onto the devices of the `requested` abstract arrays."""
        import orbax.checkpoint as ocp

        return self._restore(requested, ocp.checkpoint_utils.construct_restore_args)

    def read_on_host(self, requested: Iterable[Name]) -> Leaves:
        import orbax.checkpoint as ocp

        def as_numpy(item: Tree) -> Tree:
            return jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)

        return self._restore(dict.fromkeys(requested, 0), as_numpy)

    def _restore(self, requested: Leaves, arguments_for: Any) -> Leaves:
        import orbax.checkpoint as ocp

        leaves = {}
        for place, folder in self.folders.items():
            if own := names.select_under(requested, place):
                # Orbax reads nothing in the place of a placeholder.
                item = jax.tree.map_with_path(
                    lambda path, _, own=own: own.get(trees.to_stored_name(path), ocp.PLACEHOLDER),
                    self.stored[place[0]] if place else self.stored,
                )
                with ocp.PyTreeCheckpointer() as checkpointer:
                    args = ocp.args.PyTreeRestore(item, arguments_for(item))
                    read = names.name_stored_leaves(checkpointer.restore(folder, args=args))
                leaves |= names.add_prefix(place, {name: read[name] for name in own})
        return leaves


def open_checkpoint(
    path: str | os.PathLike[str], wanted: Collection[Name], with_all: bool
) -> tuple[Checkpoint, Name]:
    """Returns what a target with the `wanted` leaves refers to, and the target's place in that.

    `with_all` adds the step's other items, since one of them may hold the optimizer's state.
    """
    from etils import epath  # Orbax's paths, which may be in cloud storage.

    name = os.fspath(path)
    folder = epath.Path(name if "://" in name else os.path.abspath(os.path.expanduser(name)))
    if (folder / _TREE_MARK).exists():
        items = _list_items(folder.parent) if with_all else {}
        if len(items) > 1 and folder.name in items:
            return _open_items(items), (folder.name,)
        return _open_tree(folder), ()

    items, keys = _list_items(folder), {key for name in wanted for key in name[:1]}
    if (folder / "default" / _TREE_MARK).exists():
        items["default"] = folder / "default"
    if not items:
        raise FileNotFoundError(
            f"{name} holds no Orbax checkpoint of a tree. Pass the folder that was given to "
            "save(), or that of one step or item of a CheckpointManager."
        )
    names_items = bool(keys) and keys <= items.keys()
    if len(items) == 1 or "default" in items:
        main = _open_tree(items.get("default") or next(iter(items.values())))
        if not names_items or names.name_stored_leaves(main.stored).keys() >= set(wanted):
            return main, ()
    if names_items:
        return _open_items({key: x for key, x in items.items() if with_all or key in keys}), ()
    whole = _open_items(items)
    saved = names.name_stored_leaves(whole.stored)
    fitting = [key for key in items if all(names.find((key, *x), saved) for x in wanted)]
    if len(fitting) != 1:
        raise ValueError(
            f"{name} holds several items: {', '.join(sorted(items))}. Pass a target with those "
            f"that you want under their names, such as {{{max(items)!r}: ...}}."
        )
    return open_checkpoint(folder / fitting[0], wanted, with_all)


def _list_items(folder: Any) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    # Without the mark, the folders in it would be steps. An unfinished step may lack items.
    if not (folder / _STEP_MARK).exists() or ocp.utils.TMP_DIR_SUFFIX in folder.name:
        return {}
    return {x.name: x for x in folder.iterdir() if x.is_dir() and (x / _TREE_MARK).exists()}


def _open_tree(folder: Any) -> Checkpoint:
    import orbax.checkpoint as ocp

    return Checkpoint(ocp.StandardCheckpointHandler().metadata(folder).tree, {(): folder})


def _open_items(items: dict[str, Any]) -> Checkpoint:
    keys = sorted(items)  # All processes must read them in one order.
    stored = {key: _open_tree(items[key]).stored for key in keys}
    return Checkpoint(stored, {(key,): items[key] for key in keys})
