"""A call without micro-batches, which is traced so that its sums and logits can be rewritten."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.models import Crossing, list_nnx_objects
from ampgrad._base.trees import Tree
from ampgrad._fp8 import find_statistics
from ampgrad._jaxpr.calls import trace_call
from ampgrad._window.running import Together, run_once
from ampgrad._window.schedule import Signature


def call_once(
    differentiate: Callable[..., Any], scale: jax.Array, together: Together, args: Any, kwargs: Any
) -> tuple[Any, Tree, Any]:
    """Runs `differentiate(scale, *args, **kwargs)`, through a trace that may be rewritten.

    Returns its result, its gradients, and its jaxpr, which is `None` if it could not be traced.
    """
    # Only what holds NNX objects goes through the trace, which would rebuild lists and sort dicts.
    given = [*args, *kwargs.values()]
    holders = [index for index, x in enumerate(given) if _has_objects(x)]
    signatures = []

    def differentiate_copies(scale: Any, *copies: Any) -> tuple[Any, Tree]:
        own = [*(dict(enumerate(given)) | dict(zip(holders, copies, strict=True))).values()]
        keywords = dict(zip(kwargs, own[len(args) :], strict=True))
        result, grads = differentiate(scale, *own[: len(args)], **keywords)
        statistics, named = find_statistics(grads), trees.name_leaves(grads)
        constant = {  # A custom rule may return one, which the trace would not show.
            name: dtypes.widen(jnp.asarray(x)) * scale
            for name, x in named.items()
            if dtypes.is_inexact(x) and not is_traced(x) and name not in statistics
        }
        traced = [name for name, x in (named | constant).items() if is_traced(x)]
        positions = [index for index, name in enumerate(traced) if name in statistics]
        signatures.append(Signature(0, len(traced), statistics=positions))
        return result, trees.replace_leaves(grads, constant) if constant else grads

    # Outside `jit`, a loss may look at its values. Then only the backward pass can be traced, and
    # under an outer `jax.grad` not even that.
    ways: list[contextlib.AbstractContextManager[Any]] = [contextlib.nullcontext()]
    if not is_traced(scale):
        ways.append(jax.ensure_compile_time_eval())
    for way in ways:
        crossing, inputs = Crossing(), (scale, *(given[index] for index in holders))
        with crossing.open():
            try:
                with way:
                    call = trace_call(
                        differentiate_copies, inputs, {}, crossing, lambda x: x is scale
                    )
            except Exception:
                if is_traced(scale):
                    raise
            else:
                results = run_once(call.jaxpr, signatures[-1], scale, together)
                return *call.finish(results), call.jaxpr
    return *differentiate(scale, *args, **kwargs), None


def _has_objects(argument: Any) -> bool:
    """Whether an argument holds NNX objects."""
    with contextlib.suppress(ValueError):  # JAX cannot flatten a dict with keys of several types.
        return bool(list_nnx_objects(argument))
    return False
