"""Runs a model on pieces of a batch, for a loss that needs all of its rows at once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import arguments, dtypes, models, trees
from ampgrad._base.derivatives import differentiate_as
from ampgrad._base.trees import Leaves, Tree
from ampgrad._gradients import cutting
from ampgrad._gradients.carrying import Objects, trace_types
from ampgrad._gradients.trips import check_trip
from ampgrad._sharding.layout import choose_out_sharding

Result = TypeVar("Result")


def in_pieces(
    fn: Callable[..., Result],
    pieces: int,
    *,
    in_axes: int | Sequence[object] | Mapping[str, object] | None = 0,
) -> Callable[..., Result]:
    """Runs `fn` on a batch in pieces, and keeps the activations of only one piece.

    Use it for the encoder of a contrastive loss. Micro-batches would compare each row only with
    its own micro-batch, but a loss on these results has the whole batch's gradient. The backward
    pass runs each piece again, and adds up the pieces' gradients in at least fp32.

    The batch is cut as by `value_and_grad`: a key is split, and changes to NNX objects pass from
    one piece to the next.

    Args:
        fn: Takes the params and then the batch, and treats the rows apart, so it has no batch
            normalisation. Each array that it returns has one axis for the rows.
        pieces: The number of pieces, which divides the number of rows.
        in_axes: As for `value_and_grad`.

    Returns:
        A function that takes the arguments of `fn`, and returns what `fn` would.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp, optax
        >>> def loss_fn(w, queries, answers, encode):
        ...     scores = encode(w, queries) @ encode(w, answers).T
        ...     return optax.softmax_cross_entropy(scores, jnp.eye(len(scores))).mean()
        >>> encode = lambda w, rows: jnp.tanh(rows @ w)
        >>> w, rows = jnp.eye(2), jnp.arange(8.0).reshape(4, 2) / 8
        >>> whole = jax.grad(loss_fn)(w, rows, -rows, encode)
        >>> pieced = jax.grad(loss_fn)(w, rows, -rows, ampgrad.in_pieces(encode, 2))
        >>> print(jnp.allclose(pieced, whole))
        True

    References:
        Gao et al., [Scaling Deep Contrastive Learning Batch Size under Memory Limited
        Setup](https://arxiv.org/abs/2101.06983), 2021.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}, not a function. Call in_pieces(fn, pieces).")
    count = arguments.parse_static_integer("pieces", pieces, minimum=1)
    cutting.check_in_axes(in_axes)
    if count == 1:
        return fn

    @functools.wraps(fn, updated=())
    def run(params: Any, /, *batch: Any, **keywords: Any) -> Any:
        cut = cutting.cut(batch, keywords, in_axes, count, first=1)
        crossing, copies = models.Crossing(), models.Crossing()
        with crossing.open():
            objects = Objects(crossing, (params, cut.arguments({})))
            wide = {id(x): dtypes.widen(x) for x in jax.tree.leaves(params) if dtypes.is_narrow(x)}

            def call(given: Any) -> Any:
                params, (batch, keywords) = given
                return fn(params, *batch, **keywords)

            def run_piece(state: Any, changed: Leaves, own: Any) -> tuple[Any, Leaves, Tree]:
                given = params, cut.arguments(own)
                result, changed = objects.call(call, given, changed, functools.partial(_tie, wide))
                return state, changed, copies.pack(result)

            def add_piece(changed: Leaves, own: Any) -> tuple[Leaves, Tree]:
                _, new, result = jax.checkpoint(trip, prevent_cse=False)((), changed, own)
                return trees.cast_like(new, changed), result

            whole = trace_types(lambda: run_piece((), {}, {}))[2]
            trip = jax.jit(run_piece)  # Traced for its types, and not again for the loop.
            _, changed, _ = objects.settle(trip, (), cut.first)
            trip = check_trip(trip, lambda own: ((), changed, own), cut, params)
            changed, stacks = lax.scan(add_piece, changed, cut.pieces)
            objects.write_back(changed)
        return copies.unpack(jax.tree.map_with_path(_join, stacks, whole))

    return run


def _tie(wide: dict[int, Any], leaf: Any) -> Any:
    """Returns `leaf`, with its gradient sent to its fp32 copy in `wide`, if it has one.

    A loop sums a gradient in the dtype of what it closes over.
    """
    return differentiate_as(lax.stop_gradient(leaf), wide[id(leaf)]) if id(leaf) in wide else leaf


def _join(path: jax.tree_util.KeyPath, stack: jax.Array, whole: Any) -> jax.Array:
    """Joins the pieces' results into one like `whole`, along the axis that is longer there."""
    count, *shape = stack.shape
    for axis in range(len(shape)):
        if (*shape[:axis], count * shape[axis], *shape[axis + 1 :]) == whole.shape:
            rows = jnp.moveaxis(stack, 0, axis)
            return lax.reshape(rows, whole.shape, out_sharding=choose_out_sharding(whole))
    raise ValueError(
        f"result{jax.tree_util.keystr(path)} has shape {whole.shape} for the whole batch and "
        f"{tuple(shape)} for one of {count} pieces, so it has no one axis for the rows. Return "
        "an entry for each row, and take means or compare rows outside in_pieces."
    )
