"""The public transformation."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.typing import DTypeLike

from ampgrad._autocast import regions
from ampgrad._autocast.interpreter import Interpreter
from ampgrad._autocast.policy import Policy
from ampgrad._autocast.tracing import trace
from ampgrad._base import arguments
from ampgrad._base.models import Crossing

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Primitives: TypeAlias = str | Primitive | Iterable[str | Primitive]

# How JAX's messages begin, without and with a mask.
_CUDNN_REFUSALS = "Q must be fp16/bf16", "Unsupported dtype for inputs."


def autocast(
    fn: Callable[Arguments, Result],
    dtype: DTypeLike | None = jnp.bfloat16,
    *,
    half_ops: Primitives = (),
    follow_ops: Primitives = (),
    fp32_ops: Primitives = (),
    fp32_scopes: str | Iterable[str] = (),
    recompute: bool = True,
) -> Callable[Arguments, Result]:
    """Runs an fp32 function with its matmuls and convolutions in 16 bits.

    Softmax, norms, sums and losses stay in fp32, as does any primitive that has no class. Results
    and gradients keep their dtypes. With fp16, use a loss scale, such as `mixed_precision`'s.

    The new function takes the arguments of `fn`: pytrees, keywords, and Python values, which stay
    static. Changes to NNX arguments are kept. Each call traces `fn`, so put `jax.jit` outside.

    Args:
        fn: A function or a module, written for fp32.
        dtype: `jnp.bfloat16` or `jnp.float16`. With `jnp.float32` or `None`, `fn` is returned.
        half_ops: More primitives, or their names, whose operands are cast to `dtype`.
        follow_ops: More primitives that run in `dtype` if their operands already are in it.
        fp32_ops: Primitives to run in fp32.
        fp32_scopes: Regions to run in fp32. Each is the name of a `jax.named_scope` or a Linen
            module, the attribute or class name of an NNX module, or a path such as
            `"block0/attention"`. The call raises if one of them never occurs.
        recompute: Whether the backward pass recomputes fp32 stretches, such as a softmax, from
            their inputs, which saves memory. Matmuls never run twice.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp
        >>> def loss_fn(w, x):
        ...     return jnp.exp(x @ w).sum()  # Beyond fp16's largest number, 65504.
        >>> w, x = jnp.full((4, 4), 3.0), jnp.ones((2, 4))
        >>> loss = jax.jit(ampgrad.autocast(loss_fn, jnp.float16))(w, x)
        >>> print(round(loss), loss.dtype)
        1302038 float32
    """
    if not callable(fn) or isinstance(fn, type(jnp.float16)):
        raise TypeError(f"fn={fn!r} is not a function. Call autocast(fn, dtype).")
    policy = Policy.checked(
        dtype, half_ops=half_ops, follow_ops=follow_ops, fp32_ops=fp32_ops, fp32_scopes=fp32_scopes
    )
    recomputes = arguments.boolean("recompute", recompute)
    if policy.dtype == jnp.float32:
        return fn

    # The attributes of a module or of a compiled function would not describe the new function.
    @functools.wraps(fn, updated=("__dict__",) if inspect.isfunction(fn) else ())
    def mixed(*args: Any, **kwargs: Any) -> Any:
        crossing = Crossing()
        with crossing.opened():
            with _explaining_cudnn(policy.dtype.name):
                closed, finish, modules = trace(fn, args, kwargs, crossing, policy.fp32_scopes)
            regions.require_scopes(closed.jaxpr, policy.fp32_scopes, modules)
            if closed.jaxpr.invars:
                raise TypeError("An argument holds a ShapeDtypeStruct. Use jax.eval_shape.")
            return finish(Interpreter(policy, recomputes).evaluate(closed, []))

    return mixed


@contextlib.contextmanager
def _explaining_cudnn(dtype: str) -> Iterator[None]:
    try:
        yield
    except (NotImplementedError, ValueError) as error:
        if str(error).startswith(_CUDNN_REFUSALS):
            error.add_note(
                "cuDNN attention refuses fp32 in Python, before autocast can lower anything. Cast "
                f"its query, key, value and bias with .astype(jnp.{dtype}), and its result with "
                ".astype(jnp.float32). The rest of the function needs no change."
            )
        raise
