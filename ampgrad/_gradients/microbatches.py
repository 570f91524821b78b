"""Sums the gradients of one call's micro-batches, in a scan."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import axes, dtypes, models, noise, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._gradients import cutting
from ampgrad._leaves import statistics_in
from ampgrad._parts.window import require_valid_weight
from ampgrad._sharding import layout


class Settings(NamedTuple):
    microbatches: int
    weight: Callable[..., Any] | None
    in_axes: Any
    has_aux: bool
    has_state: bool
    argnums: Any
    dtype: Any  # Of the gradients' sums.


class _Outcome(NamedTuple):
    """Of one micro-batch, or of all so far."""

    loss: jax.Array
    grads: Tree
    state: tuple[Tree, ...]  # The second argument's next value, with `has_state`.
    changed: Leaves  # The leaves of NNX objects that have changed.
    aux: Tree = None


def mean_over(
    differentiate: Callable[..., Any], settings: Settings, args: Any, kwargs: Any
) -> tuple[Any, Tree]:
    """The weighted mean of what `differentiate` returns, with the auxiliary outputs stacked.

    Its first argument is a factor for the loss during the backward pass.
    """
    first = 2 if settings.has_state else 1
    if len(args) < first:
        raise TypeError(
            f"With microbatches={settings.microbatches}, pass the params"
            f"{' and the model state' * settings.has_state} by position, before the batch."
        )
    cut = cutting.cut(args[first:], kwargs, settings.in_axes, settings.microbatches, first)
    _refuse_gradient_of_pieces(settings, cut.positions)
    weights = _weights(settings, cut)
    # Under plain jit, the GPU compiler moves a sharded batch's all-reduce behind the loop only if
    # nothing multiplies its result. There the weight enters the backward pass instead.
    weighs_loss = weights is not None and any(map(layout.may_be_split, cut.pieces.values()))

    crossing, copies, structures = models.Crossing(), models.Crossing(), []
    with crossing.opened():
        objects = crossing.pack(models.nnx_objects((args[0], cut.arguments({}))))

        @jax.jit  # Traced for its types, and not again for the loop.
        def micro_batch(state: tuple[Tree, ...], changed: Leaves, inputs: Any) -> _Outcome:
            pieces, weight = inputs
            before = trees.replaced(objects, changed)
            own = crossing.unpack(before, inside=True)
            given = args[0], cut.arguments(pieces)
            params, (batch, keywords) = models.with_nnx_objects(given, own)
            factor = weight if weighs_loss else 1
            result, grads = differentiate(factor, params, *state, *batch, **keywords)
            # Times a replica's own weight, a gradient that JAX has summed would pass for local.
            axes.require_local(grads, frozenset() if weight is None else axes.varying(weight))
            loss, state, aux = _taken_apart(settings, result, state)
            after = crossing.pack(own)
            structures.append(jax.tree.structure(after))
            return _Outcome(loss, grads, state, changed | _changes(before, after), copies.pack(aux))

        leaves = trees.by_name(objects)
        start = _start(micro_batch, tuple(args[1:first]), leaves, (cut.pieces, weights))
        indices = None if settings.dtype == jnp.float32 else jnp.arange(settings.microbatches)
        if indices is not None:
            start = start._replace(grads=_narrowed(start.grads, settings.dtype))

        def add(total: _Outcome, inputs: Any) -> tuple[_Outcome, Tree]:
            pieces, weight, index = inputs
            new = micro_batch(total.state, total.changed, (pieces, weight))
            added = _added(total, new, weight, weighs_loss)
            added = added if index is None else _rounded(total, added, index)
            return trees.typed_like(added, total), new.aux

        total, aux = lax.scan(add, start, (cut.pieces, weights, indices))
        crossing.unpack(structures[-1].unflatten((leaves | total.changed).values()))

    divisor = jnp.asarray(settings.microbatches if weights is None else weights.sum())
    divisor = jnp.where(divisor != 0, divisor, 1)
    loss, grads = jax.tree.map(
        lambda x: x / divisor.astype(x.dtype) if dtypes.is_inexact(x) else x,
        (total.loss, jax.tree.map(dtypes.widened, total.grads)),
    )
    outputs = (*total.state, *[copies.unpack(aux)] * settings.has_aux)
    result = (loss, outputs[0] if len(outputs) == 1 else outputs) if outputs else loss
    return result, trees.replaced(grads, statistics_in(total.grads))


def _weights(settings: Settings, cut: cutting.Cut) -> jax.Array | None:
    """Over the largest, so that token counts do not carry a scaled gradient out of range."""
    if (weight := settings.weight) is None:
        return None

    def weigh(pieces: Any) -> jax.Array:
        batch, keywords = cut.arguments(pieces)
        try:
            inspect.signature(weight).bind(*batch, **keywords)
        except TypeError as error:
            raise TypeError(
                f"`weight` cannot be called with one micro-batch: {error}. It takes the batch's "
                "arguments, as the loss function does, but not the params or the model state."
            ) from None
        given = weight(*batch, **keywords)
        if np.shape(given) != ():
            raise ValueError(f"`weight` returned shape {np.shape(given)}. Return one number.")
        return jnp.asarray(given, jnp.result_type(float))

    weights = jax.vmap(weigh)(cut.pieces)
    require_valid_weight(weights)
    largest = jnp.abs(weights).max()
    return weights / jnp.where(largest != 0, largest, 1)


def _start(
    micro_batch: Callable[..., _Outcome], state: Tree, objects: Leaves, inputs: Any
) -> _Outcome:
    """Zero sums, and all that a micro-batch changes, typed as they will leave the loop."""
    example = jax.tree.map(lambda x: lax.index_in_dim(x, 0, keepdims=False), inputs)
    weighted_over = frozenset() if inputs[1] is None else axes.varying(inputs[1])
    carried: tuple[Tree, Leaves] = jax.tree.map(jnp.asarray, state), {}

    def widen_to(x: Any, like: Any) -> jax.Array:
        x = jnp.asarray(x)
        if x.dtype != like.dtype:  # A sum may start as the integer 0.
            with jax.numpy_dtype_promotion("standard"):
                x = x.astype(jnp.result_type(x, like.dtype))
        return axes.vary(x, like.mat.varying | weighted_over)

    def zeros(like: Any) -> Any:
        if like.dtype == jax.dtypes.float0:
            return np.zeros(like.shape, like.dtype)
        is_narrow = dtypes.is_narrow(jax.ShapeDtypeStruct((), like.dtype))
        sharding = like.sharding if like.sharding.mesh.explicit_axes else None
        dtype = jnp.float32 if is_narrow else like.dtype
        return widen_to(jnp.zeros(like.shape, dtype, out_sharding=sharding), like)

    while True:
        traced, shapes = jax.make_jaxpr(micro_batch, return_shape=True)(*carried, example)
        types = jax.tree.unflatten(jax.tree.structure(shapes), traced.out_avals)
        changing = {name: objects[name] for name in types.changed} | carried[1]
        wider = jax.tree.map(widen_to, (carried[0], changing), (types.state, types.changed))
        new, old = ([*map(jax.typeof, jax.tree.leaves(x))] for x in (wider, carried))
        if new == old:
            return _Outcome(zeros(types.loss), jax.tree.map(zeros, types.grads), *carried)
        carried = wider


def _added(total: _Outcome, new: _Outcome, weight: jax.Array | None, is_weighed: bool) -> _Outcome:
    """A micro-batch of weight 0 changes no float, but still advances keys and counters."""

    def if_counts(new: Any, otherwise: Any) -> Any:
        is_chosen = weight is not None and dtypes.is_inexact(new)
        return jnp.where(weight != 0, new, otherwise) if is_chosen else new

    def add(total: Any, new: Any, is_weighed: bool = is_weighed) -> Any:
        if not dtypes.is_inexact(new):
            return new
        new = dtypes.widened(new)
        if weight is not None and not is_weighed:
            new = new * weight.astype(new.dtype)
        return dtypes.widened(total) + if_counts(new, 0)

    grads, sums = jax.tree.map(add, total.grads, new.grads), trees.by_name(total.grads)
    maxima = {  # As over the calls of a window.
        name: jnp.maximum(sums[name], if_counts(dtypes.widened(proposed), 0))
        for name, proposed in statistics_in(new.grads).items()
    }
    kept = jax.tree.map(if_counts, (new.state, new.changed), (total.state, total.changed))
    return _Outcome(add(total.loss, new.loss, False), trees.replaced(grads, maxima), *kept)


def _narrowed(sums: Tree, dtype: Any) -> Tree:
    narrow = jax.tree.map(lambda x: x.astype(dtype) if dtypes.is_single(x) else x, sums)
    return trees.replaced(narrow, statistics_in(sums))


def _rounded(old: _Outcome, new: _Outcome, index: jax.Array) -> _Outcome:
    """No counter tells one call from the next, but their losses do."""
    loss = lax.stop_gradient(new.loss).real.astype(jnp.float32)
    seed = noise.leaf_seed((), index) ^ dtypes.to_bits(loss).astype(jnp.uint32)
    before, after = trees.by_name(old.grads), trees.by_name(new.grads)

    def seed_for(total: Any) -> jax.Array:
        """A sum that is the same on all replicas must stay so."""
        shared_over = tuple(axes.varying(seed) - axes.varying(total))
        return lax.pmax(seed, shared_over) if shared_over else seed

    sums = {n: noise.stored_like(before[n], x, n, seed_for(x)) for n, x in after.items()}
    return new._replace(grads=trees.replaced(new.grads, sums))


def _taken_apart(settings: Settings, result: Any, state: Tree) -> tuple[Any, Tree, Tree]:
    """The loss, the next state in a tuple, and the auxiliary output."""
    loss, rest = result if settings.has_aux or settings.has_state else (result, None)
    if not settings.has_state:
        return loss, (), rest
    is_pair = isinstance(rest, tuple | list) and len(rest) == 2
    new, aux = result[1] if settings.has_aux and is_pair else (rest, None)
    before, after = (
        (jax.tree.structure(tree), list(map(jnp.shape, jax.tree.leaves(tree))))
        for tree in (state[0], new)
    )
    if before != after or (settings.has_aux and not is_pair):
        expected = "(loss, (state, aux))" if settings.has_aux else "(loss, state)"
        raise TypeError(
            f"With has_state=True, `fun` must return {expected}, with the state shaped like its "
            f"second argument, {before}. It returned {after} in that place."
        )
    return loss, (new,), aux


def _changes(before: Tree, after: Tree) -> Leaves:
    old, new = trees.by_name(before), trees.by_name(after)
    if differing := sorted(old.keys() ^ new.keys()):
        raise ValueError(
            f"The loss function adds or removes the NNX variable {'/'.join(differing[0][2:])!r}, "
            "which a loop over micro-batches cannot carry. Return it with has_aux=True, after "
            "taking it out of the model with nnx.pop."
        )
    return {name: leaf for name, leaf in new.items() if leaf is not old[name]}


def _refuse_gradient_of_pieces(settings: Settings, cut_positions: set[int]) -> None:
    argnums = settings.argnums if isinstance(settings.argnums, tuple | list) else [settings.argnums]
    differentiated = {getattr(entry, "argnum", entry) for entry in argnums}  # As in nnx.DiffState.
    changing = cut_positions | ({1} if settings.has_state else set())
    if refused := sorted(x for x in differentiated if x in changing or x < 0):
        raise ValueError(
            f"argnums={settings.argnums!r} holds {refused[0]}, but only an argument that all "
            "micro-batches share has a gradient to sum. Count from 0, and give it None in in_axes."
        )
