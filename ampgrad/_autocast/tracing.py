"""Traces a function or a module for autocast."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._autocast.module_scopes import open_module_scopes
from ampgrad._base.models import Crossing, get_nnx, list_nnx_objects
from ampgrad._jaxpr.calls import trace_call


class Trace(NamedTuple):
    """A `Call`, with the names of the Flax modules that took part in it."""

    jaxpr: Any  # Its inputs are the `ShapeDtypeStruct`s among the arguments.
    finish: Callable[[Sequence[Any]], Any]  # From the jaxpr's outputs to the call's result.
    module_names: set[str]  # Only gathered if there are scopes to find.


def trace(
    fn: Callable[..., Any], args: Any, kwargs: Any, crossing: Crossing, scopes: Sequence[str] = ()
) -> Trace:
    """Traces a call as `trace_call` does, in a named scope for each Flax module in `scopes`."""
    fn, args, kwargs = _unbind(fn, args, kwargs)
    module_names: set[str] = set()

    def call_in_scopes(*args: Any, **kwargs: Any) -> Any:
        with open_module_scopes(list_nnx_objects((args, list(kwargs.values()))), scopes) as known:
            result = fn(*args, **kwargs)
        module_names.update(known)
        return result

    call_in_scopes.__name__ = getattr(fn, "__name__", "fn")
    return Trace(
        *trace_call(call_in_scopes, args, kwargs, crossing, _is_abstract, _convert_numpy),
        module_names,
    )


def _unbind(fn: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Any], Any, Any]:
    """Returns the same call, with any NNX object that `fn` is, or is bound to, as an argument."""
    if isinstance(fn, functools.partial):
        return _unbind(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if not (nnx := get_nnx()):
        return fn, args, kwargs
    if isinstance(fn, nnx.Pytree):
        return operator.call, (fn, *args), kwargs
    if inspect.ismethod(fn) and isinstance(fn.__self__, nnx.Pytree):
        return fn.__func__, (fn.__self__, *args), kwargs
    return fn, args, kwargs


def _is_abstract(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _convert_numpy(leaf: Any) -> Any:
    """Converts a NumPy array to JAX's, since NumPy would multiply two outside the trace."""
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm"
    return jnp.asarray(leaf) if is_numeric else leaf
