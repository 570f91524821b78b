"""Checks one call, and decides all that is known while tracing."""

import warnings
from typing import Any, NamedTuple

import jax

from ampgrad import _fp8
from ampgrad._base import arguments, axes, callers, dtypes, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._leaves import LeafTable, classify
from ampgrad._parts import optimizer
from ampgrad._parts.window import state as window
from ampgrad._parts.window.tally import require_valid_weight
from ampgrad._parts.window.tracking import Figures
from ampgrad._sharding import unreduced
from ampgrad._state.nesting import find_states, get_layer, walk_states
from ampgrad._state.slots import Place
from ampgrad._step import callbacks, hidden, matrices
from ampgrad._step.matrices import Matrices
from ampgrad._step.stack import Stack
from ampgrad._sync.state import LocalSGDState, is_detached


class Plan(NamedTuple):
    stack: Stack
    leaves: LeafTable
    extra_args: dict[str, Any]
    # Whether the result is the new params, for `apply_gradients`, or the updates, for `update`.
    writes_params: bool
    has_weight: Any  # False for a call with no batch, or of a weight of 0 that no window sees.
    has_syncs: bool  # Whether there is any local SGD, hidden or not.
    rows_are_terms: bool  # Whether stacked gradients add up to one, as unreduced ones do.
    has_batch: bool  # False for a call that only closes the window.
    unmapped_axes: axes.Axes  # Those of a `pmap` that keeps one state for all devices.
    matrices: Matrices

    @property
    def must_not_branch(self) -> bool:
        """Whether a branch around the optimizer could hang other replicas, or hide its turns."""
        return self.matrices.needs_flat_gate or optimizer.is_sharded_and_alone(
            self.stack.reduced_over
        )

    @property
    def steps_on_given(self) -> bool:
        """Whether the optimizer gets the call's own gradients, only widened."""
        part = self.stack.window
        return part is None or (part.averages_locally and not part.keeps_sums)

    @property
    def borrows_sums(self) -> bool:
        """Whether the window's sums lend their memory to the updates, which leave its gate."""
        part = self.stack.window
        if self.writes_params or part is None:
            return False
        return part.dtype == "float32" and not part.reduction.stack

    @property
    def added_late(self) -> set[Name]:
        """The gradients that join the borrowed sums after the gate, in `apply_updates`' own pass.

        The gate must then read them too. That pays for 16-bit gradients. Wider ones are usually
        the result of unscaling, which fuses into an early addition and is never stored.
        """
        narrow = {name for name, grad in self.leaves.trained.items() if dtypes.is_narrow(grad)}
        return narrow if self.borrows_sums else set()


class Batch(NamedTuple):
    """What the optimizer steps on: a closed window, or without one the call itself."""

    grads: Leaves  # In at least fp32.
    statistics: Leaves  # The proposed FP8 statistics.
    extra_args: dict[str, Any]
    # False if it had no weight. That may differ between replicas, so it gates no collective.
    has_weight: Any
    has_all_leaves: bool = False  # Whether `grads` has those too that this call gave none.
    has_gradient: Leaves | None = None  # Which of the latter had one earlier in the window.


class Result(NamedTuple):
    values: Leaves  # The new params, or the updates, of the trained leaves.
    statistics: Leaves  # The FP8 statistics to keep.


class Stepped(NamedTuple):
    result: Result
    state: Tree  # Of all that is inside the window.
    figures: Figures


def make_plan(
    stack: Stack,
    grads: Tree,
    state: Tree,
    params: Tree,
    extra_args: dict[str, Any],
    *,
    writes_params: bool,
) -> Plan:
    if stack.syncs and is_detached(get_layer(state, LocalSGDState)):
        stack = stack.detach()
    if not writes_params and any(sync.method.rules.heals for sync in stack.syncs):
        raise ValueError(
            "heal=True must write the params, since no update can repair a NaN. Step with "
            "ampgrad.apply_gradients, or that method of ampgrad.TrainState or ampgrad.Optimizer, "
            "and put no optax.chain or other transformation around the wrappers."
        )
    if stack.guards or stack.syncs:
        _fp8.refuse_unchecked()
    reduction = stack.window.reduction if stack.window else None
    if stack.syncs or stack.reduced_over or (stack.window and stack.window.keeps_sums):
        hidden.refuse_if_skippable("local_sgd" if stack.syncs else "accumulate")
    has_batch = not only_closes(grads, extra_args)
    if not has_batch:
        grads, extra_args = _make_empty_batch(stack, state, params, extra_args)
    grads, rows_are_terms = _resolve_unreduced(stack, grads)
    leaves = classify(grads, params, reduction.rows if reduction else ())
    floating = leaves.to_tree(leaves.trained | leaves.statistics)
    for names in stack.reduced_over, *(sync.axis_names for sync in stack.syncs):
        axes.require_local(floating if has_batch else None, axes.find_tracked(names))
    if stack.window:
        _require_trackable(stack.track, extra_args, has_batch, rows_are_terms)
        extra_args = callbacks.refuse_partial(stack.window, extra_args, grads)
    counts = has_batch and has_weight(state, extra_args)
    call = _has_syncs(state), rows_are_terms, has_batch, _find_unmapped_axes(stack)
    stack, found = matrices.prepare(stack, grads if params is None else params, state, extra_args)
    return Plan(stack, leaves, extra_args, writes_params, counts, *call, found)


def has_weight(state: Tree, extra_args: dict[str, Any]) -> Any:
    """Whether a call counts as a step: all do, except one of weight 0 that no window will see.

    Without a window, each call is a window of its own.
    """
    weight = extra_args.get("weight")
    if weight is None or find_states(state, Place.WINDOW):
        return True
    require_valid_weight(weight)
    if isinstance(weight, int | float):
        return bool(weight)
    return arguments.parse_scalar("weight", weight, bool)


def _find_unmapped_axes(stack: Stack) -> axes.Axes:
    """Returns the axes of a `pmap` that keeps one state for all devices. Refuses a synced one."""
    synced = [axis for sync in stack.syncs for axis in sync.axis_names]
    if not (synced or stack.reduced_over):
        return ()
    if all(map(jax.tree.leaves, walk_states(callers.find_pmap_axes()))):
        return ()
    unmapped = jax.sharding.get_abstract_mesh().manual_axes
    if set(synced) & set(unmapped):
        raise ValueError(
            "pmap takes the optimizer state with in_axes=None, but under local SGD each replica "
            "has its own. Pass the params and the state through ampgrad.replicate, and remove "
            "their None from in_axes and out_axes."
        )
    return unmapped


def only_closes(grads: Tree, extra_args: dict[str, Any]) -> bool:
    """Whether the call has no gradients, and only closes a window or forces a sync."""
    return grads is None and any(extra_args.get(flag) is not None for flag in ("flush", "sync"))


def does_nothing(stack: Stack, grads: Tree, state: Tree, extra_args: dict[str, Any]) -> bool:
    """Whether the call only closes a window, and there is none, nor a sync to force."""
    if not only_closes(grads, extra_args):
        return False
    if window.has_window_sums(state.inner_state if stack.window else state):
        raise ValueError(
            "grads=None cannot close the window of an accumulate that is inside another "
            "transformation. Put accumulate or mixed_precision outermost, or pass zero gradients "
            "with weight=0."
        )
    return not (stack.window or (extra_args.get("sync") is not None and _has_syncs(state)))


def _has_syncs(state: Tree) -> bool:
    return bool(find_states(state, Place.SYNC))


def _make_empty_batch(
    stack: Stack, state: Tree, params: Tree, extra_args: dict[str, Any]
) -> tuple[Tree, dict[str, Any]]:
    """Returns gradients and extra arguments for a call that has no batch.

    The only gradients are the FP8 statistics so far. The window's `value` will replace this one.
    """
    if params is None:
        raise ValueError("grads=None needs the params. Call update(None, opt_state, params, ...).")
    if not (stack.window and (sums := state.sums)):
        return None, extra_args
    maxima = trees.name_leaves(state.maxima)
    unseen = {  # By `init`, and so by the optimizer.
        trees.to_name(path)
        for path, total in jax.tree.leaves_with_path(sums.gradient_sum, is_leaf=trees.is_none)
        if total is None
    } - trees.name_leaves(params).keys()
    grads = jax.tree.map_with_path(
        lambda path, _: maxima.get(trees.to_name(path)),
        params,
        is_leaf=lambda path, _: trees.to_stored_name(path) in unseen,
        is_leaf_takes_path=True,
    )
    had_values = is_traced(sums.value_weight_sum) or sums.value_weight_sum.any()
    return grads, extra_args | ({"value": 0.0} if had_values else {})


def _require_trackable(
    track: tuple[str, ...], extra_args: dict[str, Any], has_batch: bool, rows_are_terms: bool
) -> None:
    if "value" in track and has_batch and extra_args.get("value") is None:
        raise ValueError(
            "track has 'value', but this call has none. Pass value=loss to apply_gradients or "
            "update."
        )
    if "noise_scale" in track and rows_are_terms:
        raise ValueError(
            "track has 'noise_scale', which needs each micro-batch's own gradient, but these are "
            "unreduced. Pass stacked gradients, or leave it out."
        )


def _resolve_unreduced(stack: Stack, grads: Tree) -> tuple[Tree, bool]:
    """Turns unreduced gradients into stacked or plain ones, and returns whether they are stacked.

    A window sums such rows before it reduces them.
    """
    if not unreduced.find_shardings(grads):
        return grads, False
    if stack.window and (layout := stack.window.reduction.stack):
        return jax.tree.map(lambda grad: unreduced.stack_terms(grad, layout), grads), True
    if stack.window and stack.window.keeps_sums:
        warnings.warn(
            "The gradients are unreduced, and are reduced on every call. To do that once per "
            "window, give accumulate or mixed_precision the data axis as axis_name, and its mesh.",
            stacklevel=2,
        )
    return jax.tree.map(unreduced.make_plain, grads), False


def check_state(stack: Stack, state: Tree, params: Tree) -> None:
    """Refuses a state that is not one replica's of this stack, and params that are missing."""
    for kind in stack.kinds:
        if not isinstance(state, kind.state):
            raise TypeError(
                f"The state for {kind.name} is a {type(state).__name__}, not the "
                f"{kind.state.__name__} that init() returned. Pass the gradients, the state and "
                "the params in this order, and restore checkpoints with that state as the target."
            )
        own: Any = state
        if kind.counters and (shape := getattr(getattr(own, kind.counters[0]), "shape", ())):
            raise ValueError(
                f"The state for {kind.name} still has a replica axis {shape}. Run the step inside "
                "ampgrad.per_replica, or take one replica with ampgrad.unreplicate."
            )
        is_whole_window = kind.place is Place.WINDOW and own.shards is None
        if params is None and not (is_whole_window or kind.is_guard):
            raise ValueError(
                f"{kind.name} needs the params. Call update(grads, opt_state, params)."
            )
        state = own.inner_state
