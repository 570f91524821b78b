"""What is known about an array, kept beside it where a saved tree has no field for it."""

import weakref
from typing import Any

import jax
import numpy as np

from ampgrad._base.arguments import is_traced


class Notes:
    """Keeps a note for as long as its array lives. It does not cross into or out of a `jit`."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def add(self, array: Any, note: Any) -> None:
        would_leak = not is_traced(array) and is_traced(note)
        if isinstance(array, jax.Array | np.ndarray) and not would_leak:
            key = id(array)
            self._notes[key] = weakref.ref(array, lambda _: self._notes.pop(key, None)), note

    def get(self, array: Any, default: Any = None) -> Any:
        return self._notes.get(id(array), (None, default))[1]
