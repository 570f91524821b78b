"""Where the state of a stack of matrices should lie, so that little has to travel to its owners."""

import math
from typing import Any

from ampgrad._api.contents import Entry
from ampgrad._base.axes import Axes
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._sharding.layout import Spec, list_axes, read_spec
from ampgrad._step import matrices
from ampgrad._step.stack import Stack


def give_to_owners(
    stack: Stack,
    tree: Tree,
    params: Leaves,
    entries: dict[Name, Entry],
    specs: dict[Name, Spec],
    data: Axes,
    mesh: Any,
) -> dict[Name, Spec]:
    """Returns `specs`, with the state of each stack split along the stack, where that divides."""
    try:
        found = matrices.find(stack, tree)
    except Exception as error:
        raise ValueError(
            "whole_matrices=True traces a step of the optimizer, which failed as shown above. "
            "It must step on gradients, params and `value` alone."
        ) from error
    moved, stack_axes = {}, found.stack_axes
    for name, (leaf, slot, owner) in entries.items():
        param = found.state_params.get(name[len(stack.kinds) :], owner)
        # A window adds to its sums on every call, so they stay with the gradients.
        if param not in stack_axes or slot.discard == "window":
            continue
        shape, used = params[param].shape, {*data}.union(*map(list_axes, read_spec(params[param])))
        sizes = {axis: size for axis, size in mesh.shape.items() if axis in used}
        stacked = [x for x in stack_axes[param] if leaf.shape[: x + 1] == shape[: x + 1]]
        # A preconditioner would otherwise be whole on every device.
        choices = [*stacked, *range(leaf.ndim)[-2:]] if owner is None else stacked
        if fitting := [x for x in choices if leaf.shape[x] % math.prod(sizes.values()) == 0]:
            moved[name] = _split_along(fitting[0], specs[name], leaf.shape, stacked, sizes)
    return specs | moved


def _split_along(
    axis: int, spec: Spec, shape: tuple[int, ...], stacked: list[int], sizes: dict[Any, int]
) -> Spec:
    """Returns `spec`, with `axis` split over each mesh axis in `sizes` that no other axis keeps.

    Only one other axis hands its mesh axes over, since XLA cannot merge those of two. Where the
    state meets its param outside a step, as in `init`, it would gather the stack on every device.
    """
    names = (name for name, size in sizes.items() if size > 1)
    sharded = (i for name in names for i, own in enumerate(spec) if name in own and i != axis)
    freed = next(sharded, axis)
    new = [() if i in (axis, freed) else own for i, own in enumerate(spec)]

    # The step joins the `stacked` axes into one, which stays split only as the first of them is.
    inner = tuple(name for i in stacked for name in new[i])
    if freed not in stacked and shape[freed] % math.prod(sizes[name] for name in inner) == 0:
        new = [inner if i == freed else () if i in stacked else own for i, own in enumerate(new)]

    new[axis] = tuple(name for name in sizes if not any(name in own for own in new))
    return new
