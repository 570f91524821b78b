"""Turns a call with micro-batches into a window of flat arrays, and its results back."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import axes, dtypes, model_statistics, models, noise, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._fp8 import find_statistics
from ampgrad._gradients import cutting
from ampgrad._gradients.carrying import Objects
from ampgrad._gradients.trips import check_trip
from ampgrad._parts.window.tally import require_valid_weight
from ampgrad._window import terms
from ampgrad._window.editing import widen_type
from ampgrad._window.running import Together, Window, run_window
from ampgrad._window.schedule import Signature


class Settings(NamedTuple):
    """The arguments of `value_and_grad` that concern micro-batches."""

    microbatches: int
    weight: Callable[..., Any] | None
    in_axes: Any
    has_aux: bool
    has_state: bool
    argnums: Any
    dtype: Any  # Of the gradients' sums.
    together: Together


class _Inputs(NamedTuple):
    """The inputs of one micro-batch, or of all: then `pieces` and `weight` have a leading axis."""

    scale: jax.Array
    pieces: cutting.Pieces
    weight: jax.Array | None


class _Outcome(NamedTuple):
    """What one micro-batch gives."""

    state: tuple[Tree, ...]  # The second argument's next value, with `has_state`.
    changed: Leaves  # The leaves of NNX objects that have changed.
    loss: jax.Array
    grads: Tree
    aux: Tree


class _Carry(NamedTuple):
    """What passes from one micro-batch to the next, beside the gradients' sums."""

    loss: jax.Array
    statistics: Leaves  # The largest that FP8 layers have proposed.
    state: tuple[Tree, ...]
    changed: Leaves


def average_microbatches(
    differentiate: Callable[..., Any], scale: jax.Array, settings: Settings, args: Any, kwargs: Any
) -> tuple[Any, Tree, Any]:
    """Runs `differentiate` on each micro-batch, and returns the weighted mean.

    It takes the loss scale first. This returns the result with its auxiliary outputs stacked, the
    gradients, and the jaxpr of one micro-batch.
    """
    first = 2 if settings.has_state else 1
    if len(args) < first:
        raise TypeError(
            f"With microbatches={settings.microbatches}, pass the params"
            f"{' and the model state' * settings.has_state} by position, before the batch."
        )
    cut = cutting.cut(args[first:], kwargs, settings.in_axes, settings.microbatches, first)
    _refuse_gradient_of_pieces(settings, cut.positions)
    weights = _compute_weights(settings, cut)
    weighted_over = frozenset() if weights is None else axes.get_varying(weights)

    crossing, copies = models.Crossing(), models.Crossing()
    with crossing.open():
        objects = Objects(crossing, (args[0], cut.arguments({})))

        @jax.jit  # Traced for its types, and not again for the window.
        def run_micro_batch(state: tuple[Tree, ...], changed: Leaves, inputs: _Inputs) -> _Outcome:
            def call(given: Any) -> tuple[Any, Tree]:
                params, (batch, keywords) = given
                return differentiate(inputs.scale, params, *state, *batch, **keywords)

            given = args[0], cut.arguments(inputs.pieces)
            (result, grads), changed = objects.call(call, given, changed)
            # Times a replica's own weight, a gradient that JAX has summed would pass for local.
            axes.require_local(grads, weighted_over)
            loss, new_state, aux = _unpack_result(settings, result, state)
            return _Outcome(new_state, changed, loss, grads, copies.pack(aux))

        example = _Inputs(scale, cut.first, None if weights is None else weights[0])
        state, changed, types = objects.settle(
            run_micro_batch, tuple(args[1:first]), example, weighted_over
        )
        trip = check_trip(
            run_micro_batch,
            lambda own: (state, changed, example._replace(pieces=own)),
            cut,
            args[0],
        )
        summed = types.loss, find_statistics(types.grads)
        loss, statistics = jax.tree.map(
            lambda x: terms.make_zeros(widen_type(x), weighted_over), summed
        )
        start, inputs = (
            _Carry(loss, statistics, state, changed),
            _Inputs(scale, cut.pieces, weights),
        )
        total, aux, sums, jaxpr = _sum_up(trip, start, types, example, inputs, settings, cut.rows)
        objects.write_back(total.changed)

    weight = jnp.asarray(settings.microbatches if weights is None else weights.sum())
    divisor = jnp.where(weight != 0, weight, 1)
    loss, means = jax.tree.map(lambda x: x / divisor.astype(x.dtype), (total.loss, sums))
    if weights is not None:  # A factor that all micro-batches share may not be finite.
        means = jax.tree.map(lambda x: terms.mask(x, weight), means)
    outputs = (*total.state, *[copies.unpack(aux)] * settings.has_aux)
    result = (loss, outputs[0] if len(outputs) == 1 else outputs) if outputs else loss
    integers = {
        name: np.zeros(x.shape, x.dtype)
        for name, x in trees.name_leaves(types.grads).items()
        if x.dtype == jax.dtypes.float0
    }
    return result, trees.replace_leaves(types.grads, means | total.statistics | integers), jaxpr


def _sum_up(
    micro_batch: Callable[..., _Outcome],
    start: _Carry,
    types: _Outcome,
    example: _Inputs,
    inputs: _Inputs,
    settings: Settings,
    rows: int,
) -> tuple[_Carry, Tree, Leaves, Any]:
    """Runs the window.

    Returns the last carry, the stacked `aux`, the gradients' sums and the jaxpr.
    """
    floats = (
        name for name, x in trees.name_leaves(types.grads).items() if x.dtype != jax.dtypes.float0
    )
    names = [name for name in floats if name not in start.statistics]

    def advance(carry: _Carry, inputs: _Inputs) -> tuple[_Carry, Tree, list[Any]]:
        new = micro_batch(carry.state, carry.changed, inputs)
        grads, following = trees.name_leaves(new.grads), _advance(carry, new, inputs.weight)
        return trees.cast_like(following, carry), new.aux, [grads[name] for name in names]

    jaxpr, shapes = jax.make_jaxpr(advance, return_shape=True)(start, example)
    (state, structure), (scale, *stacks) = jax.tree.flatten(start), jax.tree.leaves(inputs)
    is_narrow = settings.dtype != jnp.float32
    signature = Signature(len(state), len(names), inputs.weight is not None, is_narrow)
    window = Window(signature, settings.microbatches, state, scale, stacks)
    if is_narrow:
        window.store = lambda old, new, state, index: _round(
            names, old, new, structure.unflatten(state).loss, index
        )
    results = run_window(jaxpr, window, settings.together, rows)
    total, aux, sums = jax.tree.structure(shapes).unflatten(results)
    return total, aux, dict(zip(names, sums, strict=True)), jaxpr


def _compute_weights(settings: Settings, cut: cutting.Cut) -> jax.Array | None:
    """Returns each micro-batch's weight over the largest, or `None` if there are no weights.

    Dividing keeps token counts from carrying a scaled gradient out of range.
    """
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


def _advance(carry: _Carry, new: _Outcome, weight: jax.Array | None) -> _Carry:
    """Returns the carry after one more micro-batch.

    One of weight 0 only advances random streams.
    """
    state, changed, proposed = new.state, new.changed, find_statistics(new.grads)
    if weight is not None:
        before = carry.state, carry.changed
        state, changed = model_statistics.keep_if(weight != 0, (state, changed), before)
        proposed = {name: jnp.where(weight != 0, x, 0) for name, x in proposed.items()}
    maxima = {  # As over the calls of a window.
        name: jnp.maximum(carry.statistics[name], dtypes.widen(x)) for name, x in proposed.items()
    }
    loss = terms.add(carry.loss, new.loss if weight is None else terms.weigh(new.loss, weight))
    return _Carry(loss, maxima, state, changed)


def _round(
    names: list[Name], old: list[Any], new: list[Any], loss: jax.Array, index: jax.Array
) -> list[Any]:
    """Rounds the `new` sums at random to the dtypes of the `old`.

    The loss goes into the seed, since no counter tells one call from the next.
    """
    loss = lax.stop_gradient(loss).real.astype(jnp.float32)
    seed = noise.make_leaf_seed((), index) ^ dtypes.to_bits(loss).astype(jnp.uint32)

    def choose_seed(total: Any) -> jax.Array:
        """Returns a seed that varies over no more replicas than `total`, to keep sums equal."""
        shared_over = tuple(axes.get_varying(seed) - axes.get_varying(total))
        return lax.pmax(seed, shared_over) if shared_over else seed

    entries = zip(old, new, names, strict=True)
    return [
        noise.store_like(before, x, noise.make_leaf_seed(name, choose_seed(x)))
        for before, x, name in entries
    ]


def _unpack_result(settings: Settings, result: Any, state: Tree) -> tuple[Any, Tree, Tree]:
    """Returns the loss, the next state in a tuple, and the auxiliary output."""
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


def _refuse_gradient_of_pieces(settings: Settings, cut_positions: set[int]) -> None:
    """Raises if `argnums` names an argument that differs between the micro-batches."""
    argnums = settings.argnums if isinstance(settings.argnums, tuple | list) else [settings.argnums]
    differentiated = {getattr(entry, "argnum", entry) for entry in argnums}  # As in nnx.DiffState.
    changing = cut_positions | ({1} if settings.has_state else set())
    if refused := sorted(x for x in differentiated if x in changing or x < 0):
        raise ValueError(
            f"argnums={settings.argnums!r} holds {refused[0]}, but only an argument that all "
            "micro-batches share has a gradient to sum. Count from 0, and give it None in in_axes."
        )
