"""Differentiating a scaled loss."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, dtypes, finite, scale_slips, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.dataflow import walk_equations
from ampgrad._base.trees import Tree
from ampgrad._fp8 import find_statistics
from ampgrad._gradients import cutting
from ampgrad._gradients.lone import call_once
from ampgrad._gradients.microbatches import Settings, average_microbatches
from ampgrad._gradients.statistics import guard_fp8, guard_statistics
from ampgrad._guards.loss_scale import LossScaleState
from ampgrad._parts.window.state import has_window_sums
from ampgrad._sharding import unreduced
from ampgrad._state.nesting import StateOrHolder, get_opt_state, require_states, unbox
from ampgrad._window.running import Together
from ampgrad._window.terms import match_context

Result = TypeVar("Result")
Grads = TypeVar("Grads")


def value_and_grad(
    fun: Callable[..., Result],
    opt_state: StateOrHolder,
    *,
    has_aux: bool = False,
    using: Callable[..., Callable[..., tuple[object, object]]] = jax.value_and_grad,
    microbatches: int | None = None,
    together: int | Literal["auto"] | None = "auto",
    weight: Callable[..., jax.typing.ArrayLike] | None = None,
    in_axes: int | Sequence[object] | Mapping[str, object] | None = 0,
    has_state: bool = False,
    accumulator_dtype: jax.typing.DTypeLike = "float32",
    **kwargs: object,
) -> Callable[..., tuple[Result, optax.Updates]]:
    """`jax.value_and_grad` with the loss scaled during the backward pass.

    Make the new function inside the step, so that it reads the current scale. The scale does not
    show in the gradients, even if a `custom_vjp` adds one of its own, or clips.

    With `microbatches=k`, one call runs a whole window. The arguments after the first are the
    batch. Each array in them is cut into k runs of rows, a key from `jax.random.key` is split, and
    the rest is shared. A key in the closure of `fun` is split too, if numbers are drawn from it for
    each row. Changes to NNX objects pass from one micro-batch to the next.

    The numbers are those of a plain loop, up to rounding, but the work is reordered: gradients add
    straight into their fp32 sums, micro-batches pass a layer together, and logits are made a few
    rows at a time. What cannot be proved equal runs as it was written. `plan_window` shows which is
    which. The gradient of an embedding, a bias or a reused weight is always summed in fp32.

    If the loss, a gradient or a statistic is not finite, the model's statistics stay as they were:
    those of NNX arguments, the state of `has_state`, Linen's `batch_stats` in `aux`, an Equinox
    `State` and FP8 histories.

    A key in the closure that draws nothing for each row is refused, so pass it as an argument. A
    fixed seed, or a key among the params, then gives all micro-batches the same numbers. A custom
    kernel, and a `while_loop` or callback in fp16, must have a backward pass that is linear.

    If one group is the whole window, a large bf16 param's gradient is rounded to bf16 once, when it
    is complete. Devices add up a group's gradient in fp32. For a group of one, a bf16 matmul's
    result on a mesh or a CPU is rounded first and devices add it up in bf16, as in the plain loop.
    Outside `autocast`, a collective that you write keeps its dtype.

    Args:
        fun: Returns a scalar loss, or `(loss, aux)` with `has_aux`.
        opt_state: A state that holds a loss scale, or the `nnx.Optimizer` or `TrainState` around
            it. Of several scales, the smallest is used.
        has_aux: As for `jax.value_and_grad`.
        using: The differentiator, such as `nnx.value_and_grad` or `eqx.filter_value_and_grad`.
        microbatches: The number of micro-batches. The loss and the gradients are their means,
            and `aux` is stacked.
        together: How many micro-batches pass each layer before the next begins, so that its
            weights are read, gathered and reduced once for all of them. It divides `microbatches`.
            `"auto"` takes the most that need no more memory than the plain loop. `None` is the
            plain loop, in which logits stay whole and each gradient is made before it is added.
        weight: A function of one micro-batch's arguments, without the params, such as its token
            count. The means are then Σwg / Σw, or 0 if there is no weight at all. Weight 0 ignores
            a micro-batch, even a NaN one.
        in_axes: The axis to cut, or `None` for what the micro-batches share. As for `jax.vmap`, it
            may be a tuple with an entry for each positional argument of the batch; keyword
            arguments are then cut along axis 0. Arrays that share an entry must be equally long.
        has_state: Whether the second argument is model state, such as Linen's `batch_stats`, which
            passes from one micro-batch to the next. `fun` then returns `(loss, state)`, or with
            `has_aux`, `(loss, (state, aux))`, and the batch starts at the third argument.
        accumulator_dtype: Of the micro-batches' sum. `jnp.bfloat16` halves its memory, and rounds
            each addition at random, without bias. The bits come from the losses. Under plain `jit`,
            a sharded batch is then reduced for each group.
        **kwargs: Passed to `using`, such as `argnums`.

    Returns:
        A function that takes the arguments of `fun`. It returns what `fun` does, unscaled, and
        unscaled gradients of at least fp32.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> param = jnp.float16(1)
        >>> opt_state = ampgrad.mixed_precision(optax.sgd(0.1)).init(param)
        >>> loss_fn = lambda p: p.astype(jnp.float32) * 2**-30  # Its gradient underflows fp16.
        >>> loss, grad = ampgrad.value_and_grad(loss_fn, opt_state)(param)
        >>> print(grad * 2**30, grad.dtype)
        1.0 float32
        >>> loss_fn = lambda p, rows: jnp.mean(p * rows)
        >>> differentiate = ampgrad.value_and_grad(loss_fn, opt_state, microbatches=2)
        >>> print(*differentiate(param, jnp.array([0.0, 0.5, 1.0, 1.5])))
        0.75 0.75
    """
    if not callable(fun):
        raise TypeError(
            f"fun is a {type(fun).__name__}, not a function. Call value_and_grad(fun, opt_state)."
        )
    _require_scales(opt_state)
    if kwargs:
        arguments.require_known(kwargs, value_and_grad, passed_to=using)
    has_state = arguments.parse_boolean("has_state", has_state)
    settings, dtype = None, arguments.parse_storage_dtype("accumulator_dtype", accumulator_dtype)
    count = arguments.parse_static_integer(
        "microbatches", 1 if microbatches is None else microbatches, minimum=1
    )
    together = _parse_together(together, count)
    if microbatches is not None:
        cutting.check_in_axes(in_axes)
        argnums = kwargs.get("argnums", 0)
        settings = Settings(count, weight, in_axes, has_aux, has_state, argnums, dtype, together)
    if weight is not None and not (settings and callable(weight)):
        raise TypeError(
            f"weight={weight!r} must be a function of one micro-batch, beside `microbatches`. The "
            "weight of a whole call goes to apply_gradients or update."
        )

    lifetime = scale_slips.Lifetime()

    @functools.wraps(fun)
    def evaluate(*args: Any, **fun_kwargs: Any) -> tuple[Any, Tree]:
        scale, stored, terms = _read_scale(opt_state), _get_stored_scale(opt_state), {}
        scale_slips.forget()

        def differentiate(scale: Any, /, *args: Any, **fun_kwargs: Any) -> tuple[Any, Tree]:
            def scaled(*args: Any, **fun_kwargs: Any) -> tuple[jax.Array, Any]:
                result = fun(*args, **fun_kwargs)
                scale_slips.refuse_scaled_loss(stored)
                # The loss leaves as it is: dividing the scaled one could round or overflow.
                return _multiply_loss(_get_loss(result, has_aux, has_state), scale), result

            first, grads = using(scaled, has_aux=True, **kwargs)(*args, **fun_kwargs)
            if not (isinstance(first, tuple) and len(first) == 2 and dtypes.is_inexact(first[0])):
                raise TypeError(
                    f"using={getattr(using, '__name__', using)} does not return the value with the "
                    "gradient. Pass jax.value_and_grad, or its like from NNX or Equinox."
                )
            result = first[1]
            terms.update(unreduced.find_shardings(grads))
            return result, unreduced.to_rows(grads, terms)

        if settings:  # The sum is unscaled once.
            result, grads, jaxpr = average_microbatches(
                differentiate, scale, settings, args, fun_kwargs
            )
        else:
            result, grads, jaxpr = call_once(differentiate, scale, together, args, fun_kwargs)
        grads = unreduced.from_rows(_divide_gradients(grads, scale), terms)
        scale_slips.forget()
        # A loop over the calls of one window may share a traced scale, which moves only at its end.
        may_be_stale = not is_traced(stored) or (
            lifetime.is_from_outside() and not has_window_sums(get_opt_state(opt_state))
        )
        if may_be_stale and _needs_scale(jaxpr, args):
            if not is_traced(stored):
                scale_slips.note_fixed_scale(lifetime, stored, is_traced(scale), grads)
            if is_traced(scale):
                scale_slips.note_captured_scale(stored, grads)
        scale_slips.mark_unscaled(grads)
        return result, grads

    return guard_statistics(evaluate, opt_state, has_aux, has_state)


def scale_loss(loss: jax.typing.ArrayLike, opt_state: StateOrHolder) -> jax.Array:
    """Multiplies `loss` by the current scale, in at least fp32. Pair it with `unscale`.

    Prefer `value_and_grad`. This pair cannot see a `custom_vjp` that adds a gradient of its own or
    clips one, so it needs a backward pass that is linear.

    Args:
        loss: The unscaled loss.
        opt_state: As for `value_and_grad`.

    Returns:
        The scaled loss, to differentiate in place of `loss`.

    Examples:
        >>> import ampgrad, jax, optax
        >>> opt_state = ampgrad.static_loss_scale(optax.sgd(0.1), 8).init(3.0)
        >>> grad = jax.grad(lambda p: ampgrad.scale_loss(p**2, opt_state))(3.0)
        >>> print(grad, ampgrad.unscale(grad, opt_state))
        48.0 6.0
    """
    scale = _read_scale(opt_state)
    scale_slips.note_scaled_loss(_get_stored_scale(opt_state), scale)
    return _multiply_loss(loss, scale)


def unscale(grads: Grads, opt_state: StateOrHolder) -> Grads:
    """Divides gradients by the current scale, in at least fp32.

    inf becomes NaN, which a clip placed before the wrapper cannot hide.

    Args:
        grads: The gradients of a loss from `scale_loss`.
        opt_state: As for `value_and_grad`.

    Returns:
        A tree like `grads`, ready for the optimizer's `update`.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> opt_state = ampgrad.static_loss_scale(optax.sgd(0.1), 8).init(jnp.zeros(2))
        >>> grads = ampgrad.unscale(jnp.array([4, jnp.inf], jnp.float16), opt_state)
        >>> print(grads, grads.dtype)
        [0.5 nan] float32
    """
    if scale_slips.are_unscaled(grads):
        raise ValueError(
            "These gradients are unscaled already, by ampgrad.value_and_grad or unscale. Pass them "
            "to the optimizer as they are."
        )
    scale_slips.note_unscaled(stored := _get_stored_scale(opt_state))
    terms, scale = unreduced.find_shardings(grads), _read_scale(opt_state)
    if is_traced(scale) and not is_traced(stored) and _needs_scale(None, [grads]):
        scale_slips.note_captured_scale(stored, grads)
    unscaled = _divide_gradients(unreduced.to_rows(grads, terms), scale)
    params = getattr(opt_state, "params", None)
    grads = guard_fp8(unreduced.from_rows(unscaled, terms), params, opt_state)
    scale_slips.mark_unscaled(grads)
    return grads


def _parse_together(together: Any, count: int) -> Together:
    if together is None or (isinstance(together, str) and together == "auto"):
        return together
    fix = f"Pass 'auto', None, or a divisor of microbatches={count}."
    if isinstance(together, str):
        raise ValueError(f"together={together!r} is unknown. {fix}")
    size = arguments.parse_static_integer("together", together, minimum=1)
    if count % size:
        raise ValueError(f"together={together!r} does not divide the micro-batches. {fix}")
    return size


def _get_loss(result: Any, has_aux: bool, has_state: bool) -> Any:
    """Returns the loss among what the user's function returned. Refuses any other form."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    loss = result[0] if is_pair else result
    if is_pair != (has_aux or has_state) or dtypes.get_dtype(loss) is None:
        expected = "a pair that starts with the loss" if has_aux or has_state else "the loss alone"
        raise TypeError(
            f"With has_aux={has_aux} and has_state={has_state}, `fun` must return {expected}, but "
            f"it returned a {type(result).__name__}. Change these or the function."
        )
    return loss


def _require_scales(opt_state: Any) -> list[LossScaleState]:
    return require_states(opt_state, LossScaleState, "loss scale")


def _get_stored_scale(opt_state: Any) -> Any:
    """Returns the first scale's own array."""
    return unbox(_require_scales(opt_state)[0].loss_scale)


def _needs_scale(jaxpr: Any, args: Any) -> bool:
    """Whether anything is in fp16. Otherwise any scale gives the same gradients."""
    made = (x.aval for eqn in walk_equations(jaxpr.eqns) for x in eqn.outvars) if jaxpr else ()
    arrays = itertools.chain(jax.tree.leaves(args[:1]), made)
    return any(getattr(x, "dtype", None) == jnp.float16 for x in arrays)


def _read_scale(opt_state: Any) -> jax.Array:
    """Returns the smallest of all the loss scales, over all replicas that the state holds."""
    scales = (match_context(unbox(state.loss_scale)) for state in _require_scales(opt_state))
    return functools.reduce(jnp.minimum, map(jnp.min, scales))


def _multiply_loss(loss: Any, scale: jax.Array) -> jax.Array:
    loss = dtypes.widen(jnp.asarray(loss))
    return loss * (scale.astype(loss.dtype) if dtypes.is_inexact(loss) else scale)


def _divide_gradients(grads: Tree, scale: jax.Array) -> Tree:
    # A per-replica scale would make an already summed gradient look local from here on.
    axes.require_local(grads, axes.get_varying(scale))

    # XLA may divide by multiplying with the reciprocal, and that of 2**127 flushes to zero.
    excess = jnp.where(scale > 2.0**64, jnp.float32(2.0**-32), jnp.float32(1))
    divisor = scale * excess

    def divide(grad: Any) -> Any:
        if not dtypes.is_inexact(grad):
            return grad
        grad = dtypes.widen(jnp.asarray(grad))
        grad = grad / divisor.astype(grad.dtype)
        return finite.turn_inf_to_nan(grad) * excess.astype(grad.dtype)

    with jax.named_scope("unscale"):
        return trees.replace_leaves(jax.tree.map(divide, grads), find_statistics(grads))
