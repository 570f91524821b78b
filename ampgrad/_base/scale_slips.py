"""Refuses gradients that did not pass through the state's current loss scale.

Gradients are plain arrays, so they cannot say how they were made. The functions that make them
leave a note here instead, while tracing. It counts only as long as its subject lives.
"""

import enum
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from ampgrad._base import dtypes, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.notes import Notes
from ampgrad._base.trees import Tree

_USE_OURS = (
    "Use ampgrad.value_and_grad(loss_fn, opt_state) in place of JAX's, and pass its fp32 gradients "
    "on as they are. To train with no loss scale, pass loss_scale=1."
)
_STALE = (
    "The gradients were made with the loss scale of an earlier opt_state. Call "
    "ampgrad.value_and_grad or scale_loss inside the step, with the state that the step is given."
)


class Lifetime:
    """Shows whether the function that holds it may be called again, and where that was made."""

    def __init__(self) -> None:
        self._trace = get_opaque_trace_state()

    def is_from_outside(self) -> bool:
        """Whether a traced loop or call has begun since it was made."""
        return self._trace != get_opaque_trace_state()


class _Event(enum.Enum):
    NOT_SCALED = enum.auto()  # The subject is the ids of what was differentiated through fp16.
    STILL_SCALED = enum.auto()  # The subject is the scale that `scale_loss` took.
    FIXED = enum.auto()  # The subject is the `Lifetime` of a function whose scale cannot move.


class _Note(NamedTuple):
    event: _Event
    subject: Callable[[], Any]
    is_compiled_in: bool = False  # Whether a scale is a constant of a traced program.
    scale: Any = None
    shapes: Any = None  # Of the gradients.


class _Captured(NamedTuple):
    """Records that a trace has made gradients with a scale that it closes over."""

    trace: Any
    scale: Callable[[], Any]
    shapes: Any


class _Last(threading.local):
    note: _Note | None = None
    captured: _Captured | None = None

    def get_subject(self, event: _Event) -> Any:
        """Returns the subject of the last note, if that is of this `event` and it still lives."""
        return self.note.subject() if self.note and self.note.event is event else None


_LAST = _Last()
_UNSCALED = Notes()


def forget() -> None:
    _LAST.note = _LAST.captured = None


def mark_unscaled(grads: Tree) -> None:
    for first in jax.tree.leaves(grads)[:1]:
        _UNSCALED.add(first, True)


def are_unscaled(grads: Tree) -> bool:
    return any(map(_UNSCALED.get, jax.tree.leaves(grads)[:1]))


def note_fp16_pass(arrays: Tree) -> None:
    """Notes that a function of `arrays` computes in fp16, but only if it is differentiated."""

    def take_note(primals: Any, tangents: Any) -> tuple[None, None]:
        pairs = zip(primals, tangents, strict=True)
        if refs := [weakref.ref(x[0]) for x in pairs if all(isinstance(y, jax.Array) for y in x)]:
            _LAST.note = _Note(_Event.NOT_SCALED, lambda: {id(ref()) for ref in refs})
        return None, None

    watch = jax.custom_jvp(lambda *_: None)
    watch.defjvp(take_note, symbolic_zeros=True)
    if floats := [x for x in jax.tree.leaves(arrays) if is_traced(x) and dtypes.is_inexact(x)]:
        watch(*floats)


def note_scaled_loss(scale: Any, scaled: Any) -> None:
    """Notes that `scale_loss` has run.

    `scale` is the state's array, `scaled` what it read there.
    """
    is_array = isinstance(scale, jax.Array)
    is_compiled_in = is_traced(scaled) and not is_traced(scale)
    _LAST.note = (
        _Note(_Event.STILL_SCALED, weakref.ref(scale), is_compiled_in) if is_array else None
    )


def refuse_scaled_loss(scale: Any) -> None:
    """Refuses a loss that has just called `scale_loss`, before `value_and_grad` scales it again."""
    if _LAST.get_subject(_Event.STILL_SCALED) is scale:
        forget()
        raise ValueError(
            "The loss calls scale_loss, and ampgrad.value_and_grad would scale it again. Return "
            "the loss as it is."
        )


def note_unscaled(scale: Any) -> None:
    """Clears the notes for `unscale`, and refuses a loss that was scaled with an earlier state."""
    note, was_scaled = _LAST.note, _LAST.get_subject(_Event.STILL_SCALED) is not None
    forget()
    if note and was_scaled and note.is_compiled_in and is_traced(scale):
        raise ValueError(_STALE)


def note_fixed_scale(lifetime: Lifetime, scale: Any, is_compiled_in: bool, grads: Tree) -> None:
    """Notes that a function made `grads` through fp16, and will reuse `scale` if it is kept."""
    _LAST.note = _Note(
        _Event.FIXED, weakref.ref(lifetime), is_compiled_in, scale, _list_shapes(grads)
    )


def note_captured_scale(scale: Any, grads: Tree) -> None:
    """Notes that the running trace made `grads` through fp16, with a `scale` from outside it."""
    if isinstance(scale, jax.Array):
        _LAST.captured = _Captured(
            get_opaque_trace_state(), weakref.ref(scale), _list_shapes(grads)
        )


def require_scaled(scale: Any, is_dynamic: bool, grads: Tree, params: Tree) -> None:
    """Refuses `grads` that missed the loss scale, are still scaled, or met an earlier scale.

    `scale` is the array in the state that `grads` are to step.
    """
    for name, grad in trees.name_leaves(grads).items():
        if dtypes.get_dtype(grad) == jnp.float16:
            raise TypeError(
                f"The gradient {'/'.join(name)!r} is float16, so it has missed the loss scale, "
                f"and its small values have become 0. {_USE_OURS}"
            )
    sources = None if are_unscaled(grads) else _LAST.get_subject(_Event.NOT_SCALED)
    if sources and not sources.isdisjoint(map(id, jax.tree.leaves(params))):
        raise ValueError(
            "The gradients came through autocast's float16 without the loss scale, so their small "
            f"values have become 0. {_USE_OURS}"
        )
    if _LAST.get_subject(_Event.STILL_SCALED) is scale:
        raise ValueError(
            "scale_loss has scaled the loss, but the gradients were not unscaled. Pass "
            "ampgrad.unscale(grads, opt_state)."
        )
    if is_dynamic and (_was_fixed(scale, grads) or _was_captured(scale, grads)):
        raise ValueError(_STALE)


def _was_fixed(scale: Any, grads: Tree) -> bool:
    """Whether `grads` come from a function that holds on to another scale than `scale`."""
    note = _LAST.note
    if not note or _LAST.get_subject(_Event.FIXED) is None or note.shapes != _list_shapes(grads):
        return False
    if not note.is_compiled_in:  # Each call of the function leaves a new one.
        _LAST.note = None
    has_moved = note.is_compiled_in if is_traced(scale) else jnp.any(scale != note.scale)
    return not is_traced(has_moved) and bool(has_moved)


def _was_captured(scale: Any, grads: Tree) -> bool:
    """Whether the running trace made `grads` with a captured scale, and not with `scale`."""
    note = _LAST.captured
    if not (note and is_traced(scale) and note.trace == get_opaque_trace_state()):
        return False
    return note.scale() is not scale and note.shapes == _list_shapes(grads)


def _list_shapes(grads: Tree) -> list[Any]:
    return [jnp.shape(x) for x in jax.tree.leaves(grads)]
