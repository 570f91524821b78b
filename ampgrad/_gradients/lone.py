"""A call without micro-batches, which is traced so that its sums and logits can be rewritten."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from ampgrad._base.arguments import is_traced
from ampgrad._base.models import Crossing
from ampgrad._base.trees import Tree
from ampgrad._jaxpr.calls import trace_call
from ampgrad._window.running import Together, run_once


def call_once(
    differentiate: Callable[..., Any], scale: jax.Array, together: Together, args: Any, kwargs: Any
) -> tuple[Any, Tree]:
    """What `differentiate` returns. Its first argument is the loss scale."""
    counts = []

    def counting(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        result, grads = differentiate(*args, **kwargs)
        counts.append(sum(map(is_traced, jax.tree.leaves(grads))))
        return result, grads

    # Outside `jit` a loss may branch on its values, so only its backward pass is traced.
    eagerly = contextlib.nullcontext() if is_traced(scale) else jax.ensure_compile_time_eval()
    crossing = Crossing()
    try:
        with crossing.opened():
            with eagerly:
                call = trace_call(counting, (scale, *args), kwargs, crossing, lambda x: x is scale)
            return call.finish(run_once(call.jaxpr, counts[0], scale, together))
    except jax.errors.JAXTypeError:
        if is_traced(scale):
            raise
    return differentiate(scale, *args, **kwargs)  # It branches under an outer `jax.grad`.
