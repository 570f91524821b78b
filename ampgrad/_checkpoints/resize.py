"""The rule by which a saved run moves to another number of replicas.

Neighbouring replicas form as many equal groups as both counts allow. Each group is merged, and
every new replica of that group starts from the result. What `mask` keeps local is dealt out anew.

With data parallelism inside local SGD, replicas that reduce their gradients together must start
equal. Unless they are known to, all form one group.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._base import dtypes, names
from ampgrad._base.trees import Leaves, Name
from ampgrad._fp8 import is_statistic
from ampgrad._replicas import keys, merging, roles
from ampgrad._sharding import layout, processes
from ampgrad._state import finding
from ampgrad._state.finding import Wrappers
from ampgrad._state.slots import Option, Role

Shape = tuple[int, ...]


class Resize(NamedTuple):
    before: int
    after: int
    leaves: frozenset[Name]  # Those with this axis.
    saved_axes: tuple[tuple[str, int], ...]  # Of the mesh, along it.


def plan_resize(
    saved: Leaves, wanted: Leaves, states: Wrappers, local: Collection[Name]
) -> Resize | None:
    """Returns the change of replica count, if that explains every shape that differs."""
    if saved.keys() != wanted.keys():
        return None
    shapes = {name: (np.shape(saved[name]), np.shape(wanted[name])) for name in wanted}
    changed = {name: pair for name, pair in shapes.items() if pair[0] != pair[1]}
    counts = {(old[:1], new[:1]) for old, new in changed.values()}
    if len(counts) != 1 or not all(
        old[1:] == new[1:] or (name in local and _find_dealt_axis(old, new))
        for name, (old, new) in changed.items()
    ):
        return None
    before, after = counts.pop()
    if not (any(before) and any(after)):
        return None

    # A model that merely has fewer rows somewhere must not pass for one with fewer replicas.
    if counters := finding.find_counters(wanted, states):
        slots = finding.find_slots(wanted, states).items()
        rows = {name for name, (_, x) in slots if isinstance(x, Option) and x.is_stacked}
        is_replica_axis = not counters.isdisjoint(changed) or changed.keys() == rows
    else:
        is_replica_axis = all(name in changed for name, (shape, _) in shapes.items() if shape)
    axes = read_replica_axes(saved.get(find_sync_counter(saved, states) or ()))
    return Resize(before[0], after[0], frozenset(changed), axes) if is_replica_axis else None


def apply_resize(
    saved: Leaves, target: Leaves, plan: Resize, states: Wrappers, local: set[Name]
) -> Leaves:
    """Moves the plan's arrays to the new replica count, on the host and without Flax's boxes."""
    results, alike = {}, {}
    for name, leaf in saved.items():
        if leaf.shape[1:] != target[name].shape[1:]:
            results[name] = _deal(leaf, target[name].shape)
        elif keys.is_key(name, leaf, lead=1):
            results[name] = _make_streams(leaf, target[name], plan, keys.must_agree(name, states))
        else:
            alike[name] = leaf

    groups = math.gcd(plan.before, plan.after) if _keeps_groups(saved, target, plan, states) else 1
    size, copies = plan.before // groups, plan.after // groups
    singles = [
        merge({n: x[start : start + size] for n, x in alike.items()}, states, local)
        for start in range(0, plan.before, size)
    ]
    sums = roles.find_shared_sums(alike, states)
    for name, leaf in alike.items():
        rows = np.stack([single.pop(name) for single in singles])
        if name in sums and dtypes.is_inexact(leaf) and not is_statistic(name, alike):
            with np.errstate(over="ignore", invalid="ignore"):  # An overflow is data here.
                rows = (rows * (size / copies)).astype(leaf.dtype)
        results[name] = np.repeat(rows, copies, axis=0)
    return results


def merge(group: Leaves, states: Wrappers, local: set[Name]) -> Leaves:
    """Merges a group into one replica, on the host.

    A device holds only one leaf at a time, in its own dtype.
    """
    if all(len(leaf) == 1 for leaf in group.values()):
        return {name: leaf[0] for name, leaf in group.items()}
    if (name := merging.find_differing_local(group, states, local)) is not None:
        raise ValueError(
            f"{names.show(name)} is kept local by `mask`, and its replicas differ, so their "
            "mean would lose what each has learnt. To keep it all, give it as many values in "
            "the target as were saved: when resizing, more experts for each replica, and with "
            "`only`, the replica axis."
        )
    return merging.merge_leaves(group, states, put=np.asarray)


def find_sync_counter(leaves: Collection[Name], states: Wrappers) -> Name | None:
    """Returns the name of the leaf that tells how many replicas the outermost local SGD synced."""
    return next(iter(finding.find_numbers(leaves, states, Role.REPLICAS).values()), None)


def read_replica_axes(leaf: Any) -> tuple[tuple[str, int], ...]:
    """Returns the leading axis's mesh axes and their sizes, for an array or Orbax's metadata."""
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, jax.NamedSharding):
        spec, sizes = sharding.spec, sharding.mesh.shape
    elif hasattr(sharding, "partition_spec"):
        metadata: Any = sharding
        spec, sizes = (
            metadata.partition_spec,
            dict(zip(metadata.axis_names, metadata.shape, strict=True)),
        )
    else:
        return ()
    first = next(iter(spec), None)
    axes = layout.list_axes(tuple(first) if isinstance(first, list) else first)
    return tuple((str(axis), int(sizes[axis])) for axis in axes if sizes[axis] > 1)


def _keeps_groups(saved: Leaves, target: Leaves, plan: Resize, states: Wrappers) -> bool:
    """Whether neighbours may be merged in groups. Otherwise all replicas form one."""
    if (name := find_sync_counter(saved, states)) is None or not (synced := int(saved[name].max())):
        return True
    axes = read_replica_axes(target[name])
    if synced == plan.before and len(axes) <= 1:
        return True
    # Each group must be a run of neighbours on both sides.
    size, own = plan.before // synced, roles.find_window_sums(saved, states)
    shared = (x for name, x in saved.items() if dtypes.is_inexact(x) and name not in own)
    is_first = axes[:1] == plan.saved_axes[:1] and [x for _, x in axes[:1]] == [synced]
    return is_first and all(x.tobytes() == x[::size].repeat(size, 0).tobytes() for x in shared)


def _find_dealt_axis(old: Shape, new: Shape) -> int | None:
    """Returns the axis whose entries, such as experts, are dealt to the replicas in another way."""
    if math.prod(old) != math.prod(new):
        return None
    if len(old) != len(new):  # A replica's only expert may have no axis.
        return 1 if old[1:] == new[2:] or old[2:] == new[1:] else None
    differing = [axis for axis in range(1, len(old)) if old[axis] != new[axis]]
    return differing[0] if len(differing) == 1 else None


def _deal(leaf: np.ndarray, shape: Shape) -> np.ndarray:
    if (axis := _find_dealt_axis(leaf.shape, shape) or 1) == 1:
        return leaf.reshape(shape)
    moved = shape[0], shape[axis], *shape[1:axis], *shape[axis + 1 :]
    return np.moveaxis(np.moveaxis(leaf, axis, 1).reshape(moved), 1, axis)


def _make_streams(saved: Any, like: Any, plan: Resize, must_agree: bool) -> Any:
    """Gives each replica a stream that none has used, unless the key is meant to be shared."""
    firsts = saved[np.arange(plan.after) * plan.before // plan.after]
    # One replica does not show whether its key is shared, and an abstract target does not either.
    verdicts = [_are_different(x) for x in (saved, like) if processes.is_local(x) and len(x) > 1]
    if must_agree:
        return saved[np.zeros(plan.after, int)]
    if verdicts and not any(verdicts):
        return firsts
    # Flax folds a count that rises from 0 into these keys, so stay far away from it.
    salts = np.uint32(2**32 - 1) - np.arange(plan.after, dtype=np.uint32)
    new = keys.make_streams(firsts, jnp.asarray(salts))
    return new if dtypes.is_key(new) else np.asarray(new)


def _are_different(rows: Any) -> bool:
    data = np.asarray(jax.random.key_data(rows) if dtypes.is_key(rows) else rows)
    return bool((data != data[0]).any())
