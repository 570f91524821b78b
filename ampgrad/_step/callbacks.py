"""Optimizers that evaluate the model again, such as a line search or SAM.

They call a function among the extra arguments. Written in the usual way, it knows only one call's
batch, where the gradient is that of several calls or replicas.
"""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import jax

from ampgrad._base.trees import Tree

_NAMES = "value_fn", "grad_fn", "obj_fn"  # As Optax's optimizers ask for them.
_FIX = "To keep the whole batch in one call, use value_and_grad(..., microbatches=k) under jit."


def for_a_window(extra_args: dict[str, Any], grads: Tree) -> dict[str, Any]:
    given, own = jax.tree.leaves(extra_args.get("grad")), jax.tree.leaves(grads)
    is_one_calls = bool(given) and all(map(operator.is_, given, own))
    functions = {name: x for name in _NAMES if callable(x := extra_args.get(name))}
    return extra_args | {name: _guarded(name, x, is_one_calls) for name, x in functions.items()}


def _guarded(name: str, function: Callable[..., Any], is_one_calls: bool) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if name == "value_fn" and is_one_calls:
            raise ValueError(
                "`grad` is one call's gradient, but a line search needs that of the whole window, "
                f"over all replicas, and likewise `value_fn`. {_FIX}"
            )
        warnings.warn(
            f"The optimizer calls `{name}` once per window. Unless that function covers all of the "
            f"window's micro-batches and replicas, it steps on only a part of them. {_FIX}",
            stacklevel=2,
        )
        return function(*args, **kwargs)

    return guarded
