"""Finds the saved tree in one of Orbax's folders."""

import os
from typing import Any

_TREE_MARK = "_METADATA"
_STEP_MARK = "_CHECKPOINT_METADATA"


def tree_folder(path: str | os.PathLike[str]) -> Any:
    """`path` itself, or its one item that is a tree."""
    import orbax.checkpoint as ocp
    from etils import epath  # Orbax's paths, which may be in cloud storage.

    name = os.fspath(path)
    folder = epath.Path(name if "://" in name else os.path.abspath(os.path.expanduser(name)))
    for candidate in folder, folder / "default":
        if (candidate / _TREE_MARK).exists():
            return candidate
    # Without the mark, the folders in it would be steps. An unfinished step may lack items.
    is_step = (folder / _STEP_MARK).exists() and ocp.utils.TMP_DIR_SUFFIX not in folder.name
    items = [item for item in folder.iterdir() if _is_tree(item)] if is_step else []
    if len(items) > 1:
        listed = sorted(item.name for item in items)
        raise ValueError(
            f"{name} holds several items: {', '.join(listed)}. Restore each from its own folder, "
            f"such as {folder / listed[0]}."
        )
    if not items:
        raise FileNotFoundError(
            f"{name} holds no Orbax checkpoint of a tree. Pass the folder that was given to "
            "save(), or that of one step or item of a CheckpointManager."
        )
    return items[0]


def _is_tree(item: Any) -> bool:
    return item.is_dir() and (item / _TREE_MARK).exists()
