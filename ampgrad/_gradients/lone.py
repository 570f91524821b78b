"""A call without micro-batches, which is traced so that its sums and logits can be rewritten."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from ampgrad._base import dtypes
from ampgrad._base.arguments import is_traced
from ampgrad._base.models import Crossing, nnx_objects
from ampgrad._base.trees import Tree
from ampgrad._jaxpr.calls import trace_call
from ampgrad._window.running import Together, run_once


def call_once(
    differentiate: Callable[..., Any], scale: jax.Array, together: Together, args: Any, kwargs: Any
) -> tuple[Any, Tree]:
    """What `differentiate` returns. Its first argument is the loss scale."""
    # Only what holds NNX objects goes through the trace, which would rebuild lists and sort dicts.
    given = [*args, *kwargs.values()]
    holders = [index for index, x in enumerate(given) if _holds_objects(x)]
    counts = []

    def loss_and_gradients(scale: Any, *copies: Any) -> tuple[Any, Tree]:
        own = [*(dict(enumerate(given)) | dict(zip(holders, copies, strict=True))).values()]
        keywords = dict(zip(kwargs, own[len(args) :], strict=True))
        result, grads = differentiate(scale, *own[: len(args)], **keywords)
        counts.append(sum(map(is_traced, jax.tree.leaves(grads))))
        return result, grads

    # Outside `jit`, a loss may look at its values. Then only the backward pass can be traced, and
    # under an outer `jax.grad` not even that.
    ways: list[contextlib.AbstractContextManager[Any]] = [contextlib.nullcontext()]
    if not is_traced(scale) and any(map(dtypes.is_narrow, jax.tree.leaves(args[:1]))):
        ways.append(jax.ensure_compile_time_eval())
    for way in ways:
        crossing, inputs = Crossing(), (scale, *(given[index] for index in holders))
        with crossing.opened():
            try:
                with way:
                    call = trace_call(
                        loss_and_gradients, inputs, {}, crossing, lambda x: x is scale
                    )
            except Exception:
                if is_traced(scale):
                    raise
            else:
                return call.finish(run_once(call.jaxpr, counts[-1], scale, together))
    return differentiate(scale, *args, **kwargs)


def _holds_objects(argument: Any) -> bool:
    with contextlib.suppress(ValueError):  # JAX cannot flatten a dict with keys of several types.
        return bool(nnx_objects(argument))
    return False
