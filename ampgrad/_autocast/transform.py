"""The public transformation."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.typing import DTypeLike

from ampgrad._autocast import regions
from ampgrad._autocast.interpreter import Interpreter
from ampgrad._autocast.policy import Policy
from ampgrad._autocast.survey import Survey
from ampgrad._autocast.tracing import trace
from ampgrad._base import arguments, scale_slips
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
    matmuls: Literal["fp8", "int8"] | None = None,
    half_scopes: str | Iterable[str] = (),
    half_ops: Primitives = (),
    follow_ops: Primitives = (),
    fp32_ops: Primitives = (),
    fp32_scopes: str | Iterable[str] = (),
    recompute: bool = True,
) -> Callable[Arguments, Result]:
    """Runs an fp32 function with its matmuls and convolutions in 16 bits.

    Softmax, norms, sums and losses stay in fp32. Results and gradients keep their dtypes, so the
    model and its params need no change. fp16 needs a loss scale, such as `mixed_precision`'s.
    Each call traces `fn`, so put `jax.jit` outside.

    Every JAX primitive is in one of three classes, which the `_ops` arguments change:

    - Matmuls and convolutions run in `dtype`, forward and backward. Those with an explicit
      `precision`, mere inner or outer products, and products of two quantized arrays do not. Nor
      do a loss's picks, sums and distances, unless the primitive is named in `half_ops`.
    - Data movement, comparisons, selection, `add`, `sub`, `mul`, `div`, `tanh`, `logistic` and
      `erf` follow their operands. An fp32 array is never rounded to match its neighbour, since it
      may be a mask or a position; nor is a constant beyond 1,024 or too small for `dtype`.
      Arithmetic that leads to an fp32 operation stays in fp32, and so does `x * x`.
    - Everything else runs as traced, including random draws and linear algebra. If an input is in
      16 bits already, exponentials, logarithms, powers, roots and sums of it run in fp32.

    The gradients of broadcasts, embeddings and reused weights are summed in fp32, and so is a
    loop's running sum, even if the params are in 16 bits.

    Under fp16, a matmul's result stays in fp32 if it is returned, is only scaled down (as
    attention's scores are), only goes on to a sum, a root, a logarithm or a division, or has a
    quantized operand. So does that of a convolution or `ragged_dot` that asks for fp32 with
    `preferred_element_type`. Any other result is rounded, and overflows beyond 65,504.

    Autocast reaches inside `jit`, `scan`, `while_loop`, `cond`, `checkpoint`, `shard_map`,
    `custom_jvp` and `custom_vjp`. A custom rule is kept, but must take traced arrays as arguments
    rather than close over them, and a `custom_vjp` saves its residuals in their traced dtypes. An
    elementwise `custom_jvp`, such as `softplus`, is never lowered. Inner `jit` calls without
    shardings are inlined, so they save no tracing time. Pallas kernels, `custom_linear_solve`,
    `custom_vmap`, `custom_root` on JAX 0.12, and the calls that JAX's experimental `jax_remat3`,
    `jax_custom_jvp3` and `jax_custom_vjp3` flags produce run as traced.

    A loss's own matmuls are told from layers by their operands and by what follows. These always
    stay in fp32: those in a distance or a covariance, before a factorization, or of exponentials
    before a logarithm. These stay in fp32 if no layer follows: those of logits, log-probabilities
    or errors; of probabilities and a vector; for cosines, contrastive scores, a subtracted Gram
    matrix, a diagonal or a trace; and by a one-hot, a mask, a triangle of ones or a fixed filter.
    The last kind also does if it gives angles or exponents, or takes log-probabilities.

    Sums are in fp32 with any gradient function, except in a second derivative through a long loop.
    So is a `psum`, unless you cast an fp32 array just before it. Before GELU and tanh, a bias's
    gradient is rounded to 16 bits before it is summed, which lets the compiler fuse it;
    `fp32_ops="add"` turns that off.

    In `fp32_scopes`, Equinox's layers have names such as `"eqx.nn.MultiheadAttention"`. If your
    loss calls `nnx.merge`, wrap the part that comes after it.

    Args:
        fn: A function, or an NNX or Equinox module, written for fp32.
        dtype: `jnp.bfloat16` or `jnp.float16`. `jnp.float32` or `None` turns autocast off.
        matmuls: `"fp8"`, for an H100 or newer, or `"int8"`, for a TPU or an older GPU. The matmuls
            of a weight whose sides are 256 or more then run in 8 bits, in both passes. Each row
            gets its scale from its own values, so there is no state. Attention, routers,
            embeddings, the output layer, convolutions, ragged matmuls and those within a custom
            derivative stay in `dtype`. In int8, so does the forward pass after a gated unit.
        half_scopes: Parts of the model whose matmuls stay in `dtype` under `matmuls`. They are
            named as in `fp32_scopes`.
        half_ops: More primitives whose operands are cast to `dtype`. Give the primitives, or their
            names as `jax.make_jaxpr` prints them.
        follow_ops: More primitives that run in `dtype` if their operands already are in it.
        fp32_ops: Primitives to run in fp32.
        fp32_scopes: Parts of the model to run as under `keep_fp32`. Each is the name of a
            `jax.named_scope`, the name or class name of a Flax module, or a path such as
            `"block0/attention"`. An NNX module must be among the arguments of `fn`.
        recompute: Whether the backward pass recomputes fp32 stretches, such as a softmax, from
            their inputs, which saves memory. Matmuls, random draws, collectives and callbacks never
            run twice. Inside your own `jax.checkpoint`, you decide what is saved.

    Returns:
        A function with the arguments and results of `fn`, or `fn` itself if autocast is off.
        Arguments that are not arrays stay Python values, and changes to NNX arguments are kept.

    Raises:
        ValueError: If a primitive is unknown or in two classes. The new function raises if a name
            in `fp32_scopes` matches nothing, and lists the names that it found.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp
        >>> def loss_fn(w, x):
        ...     return jnp.exp(x @ w).sum()  # Beyond fp16's largest number, 65504.
        >>> w, x = jnp.full((4, 4), 3.0), jnp.ones((2, 4))
        >>> loss = jax.jit(ampgrad.autocast(loss_fn, jnp.float16))(w, x)
        >>> print(round(loss), loss.dtype)
        1302038 float32

    References:
        Micikevicius et al., [Mixed Precision Training](https://arxiv.org/abs/1710.03740), 2018.
    """
    if not callable(fn) or isinstance(fn, type(jnp.float16)):
        raise TypeError(f"fn={fn!r} is not a function. Call autocast(fn, dtype).")
    policy = Policy.from_arguments(
        dtype,
        matmuls,
        half_scopes,
        fp32_scopes,
        half_ops=half_ops,
        follow_ops=follow_ops,
        fp32_ops=fp32_ops,
    )
    recomputes = arguments.parse_boolean("recompute", recompute)
    if policy.dtype == jnp.float32:
        return fn
    scopes = policy.fp32_scopes + policy.half_scopes

    # The attributes of a module or of a compiled function would not describe the new function.
    @functools.wraps(fn, updated=("__dict__",) if inspect.isfunction(fn) else ())
    def mixed(*args: Any, **kwargs: Any) -> Any:
        crossing = Crossing()
        with crossing.open():
            with _explain_cudnn_errors(policy.dtype.name):
                closed, finish, modules = trace(fn, args, kwargs, crossing, scopes)
            for argument in "fp32_scopes", "half_scopes":
                regions.require_scopes(argument, closed.jaxpr, getattr(policy, argument), modules)
            if closed.jaxpr.invars:
                raise TypeError("An argument holds a ShapeDtypeStruct. Use jax.eval_shape.")
            if policy.dtype == jnp.float16:
                scale_slips.note_fp16_pass(closed.consts)
            survey = Survey(closed, policy, jax.tree.leaves((args, [*kwargs.values()])))
            interpreter = Interpreter(survey, {id(closed): survey.flow.program}, recomputes)
            return finish(interpreter.evaluate(closed, []))

    return mixed


@contextlib.contextmanager
def _explain_cudnn_errors(dtype: str) -> Iterator[None]:
    """Adds the fix to the error with which cuDNN attention refuses fp32."""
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
