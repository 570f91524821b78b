"""The user's own Optax transformation, which may hide further wrappers."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import axes, dtypes, fresh, trees
from ampgrad._base.owners import find_owners
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._leaves import LeafTable
from ampgrad._state.nesting import find_outermost_states, find_states, is_wrapper_state
from ampgrad._state.slots import Place

OF_WRAPPERS = {"weight", "flush", "sync", "value"}


def init(tx: optax.GradientTransformation, params: Tree) -> Tree:
    if any(map(dtypes.is_narrow, jax.tree.leaves(params))):
        state = jax.eval_shape(lambda: tx.init(params))
        params = trees.replace_leaves(params, _widen(trees.name_leaves(params), state))
    return fresh.init_state(tx, params)


def update(
    tx: optax.GradientTransformationExtraArgs,
    leaves: LeafTable,
    extra_args: dict[str, Any],
    grads: Leaves,
    state: Tree,
    params: Leaves,
    has_gradient: Leaves,
) -> tuple[Leaves, Tree]:
    """Returns the updates of the leaves in `grads`, and the new state.

    `has_gradient` tells which of those that this call gave none had one earlier in the window.
    """
    owned = _find_frozen_state(leaves, state)
    given = leaves.to_gradient_tree(_make_stand_ins(leaves, owned.values()) | grads)
    seen = leaves.to_tree(_widen(params, state)) if leaves.has_params else None
    with jax.named_scope("inner_optimizer"):
        returned, stepped = call(tx, (given, trees.clone_keys(state), seen), extra_args)
    updates = _name_updates(returned, given, grads)
    updates, stepped = trees.cast_like((updates, stepped), (grads, state))

    # A leaf that its whole window left without a gradient is frozen, and so is its state.
    moves = {name: has_gradient.get(name, False) for name in grads if name not in leaves.trained}
    updates |= {name: trees.zero_unless(flag, updates[name]) for name, flag in moves.items()}
    if owned:
        old, new = trees.name_leaves(state), trees.name_leaves(stepped)
        held = {
            name: jnp.where(moves[param], new[name], old[name]) if param in moves else old[name]
            for name, param in owned.items()
        }
        stepped = trees.replace_leaves(stepped, held)
    return updates, stepped


def call(tx: Any, args: tuple[Tree, Tree, Tree], extra_args: dict[str, Any]) -> Any:
    """Calls `tx.update`, and again without any argument for a wrapper that it rejects.

    SAM and the line searches reject extra arguments.
    """
    try:
        return tx.update(*args, **extra_args)
    except TypeError as error:
        _, _, complaint = str(error).lower().partition("unexpected keyword")
        rejected = {name for name in OF_WRAPPERS & extra_args.keys() if repr(name) in complaint}
        if not rejected or find_outermost_states(args[1]):  # A hidden wrapper needs them.
            raise
    return call(tx, args, {name: x for name, x in extra_args.items() if name not in rejected})


def find_uncoded(tx: Any) -> Any:
    """Returns the optimizer within `compact_state`, which is quicker to trace, or else `tx`."""
    return getattr(getattr(tx.update, "__self__", None), "uncoded", tx)


def _name_updates(returned: Tree, given: Tree, grads: Leaves) -> Leaves:
    """Returns the optimizer's updates for the leaves in `grads`, with zeros for each `None`."""
    entries, structure = jax.tree.flatten_with_path(given, is_leaf=trees.is_none)
    return {
        trees.to_name(path): jnp.zeros_like(grad) if update is None else update
        for (path, grad), update in zip(entries, structure.flatten_up_to(returned), strict=True)
        if trees.to_name(path) in grads
    }


def is_sharded_and_alone(reduced_over: axes.Axes) -> bool:
    """Whether this replica may skip alone, and has collectives that the compiler adds within it.

    A branch around those could hang: a collective-permute waits for every device of the mesh.
    """
    mesh = jax.sharding.get_abstract_mesh()
    split = {axis for axis, size in mesh.shape.items() if size > 1}
    replica_axes = split & set(mesh.manual_axes)
    return bool(split - replica_axes and replica_axes - set(reduced_over))


def _widen(params: Leaves, state: Tree) -> Leaves:
    """Casts 16-bit params to fp32 for the optimizer.

    On fp16 params Adam would keep fp16 moments, and the second would underflow to zero. Only the
    leaves of hidden master weights stay narrow, because those must see the real dtype.
    """
    mastered = {
        name
        for hidden in find_states(state, Place.MASTERS)
        for name in trees.name_leaves(hidden.masters)
    }
    if mastered - params.keys():
        return params  # Restructured on the way, as by optax.flatten, so any leaf may be one.
    return {name: x if name in mastered else dtypes.widen(x) for name, x in params.items()}


def _find_frozen_state(leaves: LeafTable, state: Tree) -> dict[Name, Name]:
    """Maps each leaf of state to its param, for the params that have no gradient.

    Hidden wrappers look after their own.
    """
    frozen = leaves.frozen
    if not frozen:
        return {}
    own = jax.tree.map(
        lambda x: None if is_wrapper_state(x) else x, state, is_leaf=is_wrapper_state
    )
    return {
        name: param for name, param in find_owners(own, leaves.paths).items() if param in frozen
    }


def _make_stand_ins(leaves: LeafTable, with_state: Iterable[Name]) -> Leaves:
    """Returns zeros for absent gradients, since Optax needs one wherever it keeps state."""
    zeros = {name: jnp.zeros(shape, jnp.float32) for name, (shape, _) in leaves.integers.items()}
    params = {name: leaves.params[name] for name in with_state}
    return zeros | {
        name: jnp.zeros_like(param, jnp.float32)
        for name, param in params.items()
        if hasattr(param, "shape")
    }
