"""What the wrappers store, and how to find it in a tree.

Users keep states in checkpoints, so field names and nesting are a file format: never add, remove or
rename a field. Each part declares its own state with `slots.declare`.
"""

from ampgrad._state import slots


def __getattr__(name: str) -> type:
    """Finds a stored class for `pickle`, which knows them all by this module."""
    if name not in slots.STORED_CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return slots.STORED_CLASSES[name]
