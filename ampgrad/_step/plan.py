"""Checks one call, and decides all that is known while tracing."""

import warnings
from typing import Any, NamedTuple

import jax

from ampgrad._base import axes, dtypes
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._leaves import LeafTable, classify
from ampgrad._parts import optimizer
from ampgrad._sharding import unreduced
from ampgrad._state import WRAPPER_NAMES, LocalSGDState, MasterWeightsState, all_states
from ampgrad._step import callbacks
from ampgrad._step.stack import Stack


class Plan(NamedTuple):
    stack: Stack
    leaves: LeafTable
    extra_args: dict[str, Any]
    # Whether the result is the new params, for `apply_gradients`, or the updates, for `update`.
    writes_params: bool
    active: Any  # False if a wrapper further out skips this step.
    closing_flags: tuple[str, ...]  # The extra arguments that close a window.
    rows_are_terms: bool  # Whether stacked gradients add up to one, as unreduced ones do.

    @property
    def must_not_branch(self) -> bool:
        """Whether a branch around the optimizer could hang the other replicas."""
        return optimizer.is_sharded_and_alone(self.stack.reduced_over)

    @property
    def borrows_sums(self) -> bool:
        """Whether the window's sums lend their memory to the updates, which leave its gate."""
        window = self.stack.window
        return not self.writes_params and window is not None and not window.reduction.stack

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
    active: Any
    has_all_leaves: bool = False  # Whether `grads` has those too that this call gave none.


def make_plan(
    stack: Stack,
    grads: Tree,
    state: Tree,
    params: Tree,
    extra_args: dict[str, Any],
    *,
    writes_params: bool,
) -> Plan:
    reduction = stack.window.reduction if stack.window else None
    grads, rows_are_terms = _without_unreduced(stack, grads)
    leaves = classify(grads, params, reduction.rows if reduction else ())
    floating = leaves.tree(leaves.trained | leaves.statistics)
    for names in stack.reduced_over, *(sync.axis_names for sync in stack.syncs):
        axes.require_local(floating, axes.tracked(names))

    extra_args = dict(extra_args)
    if stack.window and (stack.window.keeps_sums or stack.window.reduction.has_replicas):
        extra_args = callbacks.for_a_window(extra_args, grads)
    if relay := extra_args.pop(optimizer.RELAY_ARGUMENT, None):
        relay.reached.update((name, x.size) for name, x in leaves.trained.items())
    # A forced sync can only happen at the end of a window.
    syncs = any(isinstance(inner, LocalSGDState) for inner in all_states(state))
    flags = ("flush", "sync") if syncs else ("flush",)
    active = relay.active if relay else True
    return Plan(stack, leaves, extra_args, writes_params, active, flags, rows_are_terms)


def _without_unreduced(stack: Stack, grads: Tree) -> tuple[Tree, bool]:
    """Also returns whether the gradients became rows, which a window sums before it reduces."""
    if not unreduced.shardings_in(grads):
        return grads, False
    if stack.window and (layout := stack.window.reduction.stack):
        return jax.tree.map(lambda grad: unreduced.stacked(grad, layout), grads), True
    if stack.window and stack.window.keeps_sums:
        warnings.warn(
            "The gradients are unreduced, and are reduced on every call. To do that once per "
            "window, give accumulate or mixed_precision the data axis as axis_name, and its mesh.",
            stacklevel=2,
        )
    return jax.tree.map(unreduced.plain, grads), False


def check_state(stack: Stack, state: Tree, params: Tree) -> None:
    for kind in stack.state_types:
        name = WRAPPER_NAMES[kind]
        if not isinstance(state, kind):
            raise TypeError(
                f"The state for {name} is a {type(state).__name__}, not the {kind.__name__} that "
                "init() returned. Pass the gradients, the state and the params in this order, and "
                "restore checkpoints with that state as the target."
            )
        # Every state but that of the masters starts with a scalar.
        if kind is not MasterWeightsState and (shape := getattr(state[0], "shape", ())):
            raise ValueError(
                f"The state for {name} still has a replica axis {shape}. Run the step inside "
                "ampgrad.per_replica, or take one replica with ampgrad.unreplicate."
            )
        if kind in (MasterWeightsState, LocalSGDState) and params is None:
            raise ValueError(f"{name} needs the params. Call update(grads, opt_state, params).")
        state = state.inner_state
