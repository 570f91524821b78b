"""State of which each replica keeps only its share, as with `shard_state=True`.

A window records that in an option, in shapes, since those are known while tracing and
in any checkpoint. After the replica axes, if any:

- "of." + the dotted name of each array inside the window has shape () while that array is whole,
  and (axis + 1,) while it is split along `axis`.
- "over." + the dotted names of the axes has shape () before the split. After it, it has a flag for
  each share, which is set for this replica's own.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from ampgrad._base import axes, blocks, dtypes, memory, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._forms import compact
from ampgrad._sharding import layout, processes
from ampgrad._sharding.partition import Slice, resplit
from ampgrad._state import finding
from ampgrad._state.slots import Like, Option

RECORD = Option("shards", like=Like.RECORD)
_OVER, _OF = "over.", "of."


class Record(NamedTuple):
    """Where one window's record lies among named leaves."""

    flags: Name
    marks: dict[Name, Name]  # By the array that each is for.

    @property
    def axis_names(self) -> list[str]:
        return _get_key(self.flags).removeprefix(_OVER).split(".")

    def read_axes(self, leaves: Leaves, lead: int) -> dict[Name, int]:
        """Returns the axis along which each split array is split, after `lead` replica axes."""
        sizes = {name: np.shape(leaves[mark])[lead:] for name, mark in self.marks.items()}
        return {name: size[0] - 1 for name, size in sizes.items() if size}

    def choose_axes(self, wholes: Leaves, count: int) -> dict[Name, int]:
        """Returns the axis to split each array along, for those `wholes` that `count` divides.

        The arrays have no replica axis. Codes, their scales and whatever is shaped like their
        values go by an axis that divides in all of them, or the step would gather them.
        """
        shapes, common = {name: tuple(wholes[name].shape) for name in self.marks}, {}
        for pair in compact.pair_codes(wholes).items():
            codes, scales = (wholes[name] for name in pair)
            shapes |= dict.fromkeys(pair, shape := blocks.get_shape(codes, scales))
            common[shape] = tuple(map(math.gcd, codes.shape, scales.shape))

        def choose_for(name: Name) -> int | None:
            own, shards = wholes[name].shape, layout.count_shards(wholes[name])
            axis = choose_axis(common.get(shapes[name], own), shards, count)
            return choose_axis(own, shards, count) if axis is None else axis

        chosen = {name: choose_for(name) for name in self.marks}
        return {name: axis for name, axis in chosen.items() if axis is not None}

    def count_replica_axes(self, leaves: Leaves) -> int:
        """Returns how many replica axes lead each array, as the window's counter shows."""
        counter = (*(_find_window(self.flags) or ()), "micro_step")
        return len(leaves.get(counter, leaves.get((*counter, "value"))).shape)  # pyright: ignore[reportOptionalMemberAccess]


def begin(names: axes.Axes, taken: axes.Axes, state: Any) -> Any:
    """Gives a window's state its record, and splits it if the axes are bound.

    Otherwise `replicate` will. The `taken` axes are those of local SGD and of the model.
    """
    if both := [axis for axis in names if axis in taken]:
        raise ValueError(
            f"shard_state=True splits the state over {both[0]!r}, which local SGD or the model is "
            "also split over. Give accumulate or mixed_precision a data axis of its own."
        )
    record = _make_record(names, state.inner_state)
    state = state._replace(options=state.options | {RECORD.key: record})
    if not all(map(axes.is_bound, names)):
        return state
    leaves, count = trees.name_leaves(state), axes.get_size(names)
    (record,) = find_records(leaves)
    new = {record.flags: jnp.arange(count) == lax.axis_index(names)}
    for name, axis in record.choose_axes(leaves, count).items():
        new[name] = resplit(names, Slice(leaves[name]), axis)
        new[record.marks[name]] = jnp.zeros(axis + 1, bool)
    return trees.replace_leaves(state, new)


def _make_record(names: axes.Axes, inner_state: Tree) -> Tree:
    """Returns the record of a state that is still whole."""
    leaves = trees.name_leaves(inner_state)
    own = finding.find_slots(leaves, finding.find_by_type(inner_state))
    histories = {name for name, (_, slot) in own.items() if slot.like is Like.HISTORY}
    keys = [
        _OF + ".".join(name)
        for name, leaf in leaves.items()
        if np.ndim(leaf) and not dtypes.is_key(leaf) and name not in histories
    ]
    return {key: jnp.zeros((), bool) for key in (_OVER + ".".join(map(str, names)), *keys)}


def find_records(leaves: Leaves) -> Iterator[Record]:
    """Yields the record of each window in `leaves`, whose names may end in Flax's `value`."""
    own = [name for name in leaves if _find_window(name) is not None]
    for flags in (name for name in own if _get_key(name).startswith(_OVER)):
        window = _find_window(flags) or ()
        inner = (*window, "inner_state")
        inside = {".".join(n[len(inner) :]): n for n in leaves if n[: len(inner)] == inner}
        keys = {
            _get_key(n).removeprefix(_OF): n
            for n in own
            if _find_window(n) == window and n != flags
        }
        marks = {inside.get(key) or inside[f"{key}.value"]: mark for key, mark in keys.items()}
        yield Record(flags, marks)


def choose_axis(shape: tuple[int, ...], shards: tuple[int, ...], count: int) -> int | None:
    """Returns the first axis that `count` divides, if possible one that has no `shards` yet."""
    fitting = [
        axis for axis, size in enumerate(shape) if size and size % (count * shards[axis]) == 0
    ]
    return min(fitting, key=lambda axis: shards[axis] > 1, default=None)


def join_leaves(leaves: Leaves, *, one_row: bool = False) -> Leaves:
    """Returns `leaves` with whole arrays in place of shares.

    With `one_row`, only the first replica's are kept.
    """
    leaves = dict(leaves)
    for record in find_records(leaves):
        lead = record.count_replica_axes(leaves)
        if np.ndim(flags := leaves[record.flags]) == lead:
            continue
        split = record.read_axes(leaves, lead)
        if lead:
            owners = assign_shares(record, flags, flags.shape[-1])
            new = {n: _join_rows(leaves[n], x, owners, one_row) for n, x in split.items()}
            leaves |= {name: leaves[name][:1] for name in record.marks if one_row} | new
        else:
            names = tuple(record.axis_names)
            try:
                leaves |= {n: resplit(names, Slice(leaves[n], x), None) for n, x in split.items()}
            except NameError:
                raise ValueError(
                    "This is one replica's share of a state. Pass the state of all replicas, or "
                    "join it with ampgrad.unreplicate."
                ) from None
        marks = record.flags, *(record.marks[name] for name in split)
        leaves |= {name: leaves[name][..., 0] & False for name in marks}
    return leaves


def join(tree: Tree) -> Tree:
    """Returns `tree` with whole arrays in place of shares, for all replicas or inside one."""
    leaves = trees.name_leaves(tree)
    return trees.replace_leaves(tree, join_leaves(leaves)) if any(find_records(leaves)) else tree


def find_whole_shapes(leaves: Leaves, *, one_row: bool) -> dict[Name, tuple[int, ...]]:
    """Returns the new shape of each array that `join_leaves` would change."""
    shapes = {}
    for record in find_records(leaves):
        lead = record.count_replica_axes(leaves)
        split, count = record.read_axes(leaves, lead), np.shape(leaves[record.flags])[-1:]
        for name in record.marks if one_row else split:
            shape = [1, *leaves[name].shape[1:]] if one_row else list(leaves[name].shape)
            if name in split:
                shape[lead + split[name]] *= count[0]
            shapes[name] = tuple(shape)
    return shapes


def split_like(wholes: Leaves, like: Leaves) -> Leaves:
    """Splits `wholes` into shares as those of `like` are, for arrays with a replica axis."""
    new = dict(wholes)
    for record in find_records(like):
        new |= {mark: np.zeros(like[mark].shape, bool) for mark in record.marks.values()}
        flags = like[record.flags]
        if flags.ndim == record.count_replica_axes(like):
            new[record.flags] = np.zeros(flags.shape, bool)
            continue
        owners, split = assign_shares(record, flags, flags.shape[-1]), record.read_axes(like, 1)
        new[record.flags] = owners[:, None] == np.arange(flags.shape[-1])
        for name in filter(wholes.__contains__, record.marks):
            _require_agreement(wholes[name], owners)
            new[name] = divide(wholes[name], split.get(name), owners)
    return new


def assign_shares(record: Record, flags: Any, count: int) -> np.ndarray:
    """Returns which share each replica holds, given the flags or their shape and sharding."""
    if processes.is_local(flags):
        return np.asarray(flags).argmax(1)
    sharding = getattr(jax.typeof(flags) if is_traced(flags) else flags, "sharding", None)
    over = layout.list_axes(layout.read_spec(flags)[0])
    if isinstance(sharding, NamedSharding) and set(record.axis_names) <= set(over):
        sizes = sharding.mesh.shape
        places = np.unravel_index(np.arange(flags.shape[0]), [sizes[axis] for axis in over])
        own = [places[over.index(axis)] for axis in record.axis_names]
        return np.array(np.ravel_multi_index(own, [sizes[axis] for axis in record.axis_names]))
    if count < flags.shape[0] or len(record.axis_names) > 1:
        raise ValueError(
            "Cannot tell which share of the state each replica holds. Call this outside jit, on "
            "arrays, or on abstract ones that are sharded over the mesh."
        )
    return np.arange(count)


def divide(wholes: Any, axis: int | None, owners: np.ndarray) -> Any:
    """Stacks each replica's share of its own row of `wholes`, or of the only row."""
    wholes = _gather_rows(wholes)

    def cut_share(replica: int, own: int) -> Any:
        row = wholes[replica % len(wholes)]
        if axis is None:
            return row
        size = row.shape[axis] // (int(owners.max()) + 1)
        return row[(*[slice(None)] * axis, slice(own * size, (own + 1) * size))]

    return wholes.__array_namespace__().stack(
        [*itertools.starmap(cut_share, enumerate(owners.tolist()))]
    )


def _group_replicas(owners: np.ndarray) -> list[list[int]]:
    """Returns the groups of replicas whose shares make up one state.

    In any order of a mesh's axes, the k-th holders of each share belong together.
    """
    return np.argsort(owners, kind="stable").reshape(owners.max() + 1, -1).T.tolist()


def _require_agreement(wholes: Any, owners: np.ndarray) -> None:
    """Refuses rows of `wholes` that differ between replicas which are to hold one state."""
    if not (processes.is_local(wholes) and len(wholes) > 1):
        return
    rows = np.asarray(wholes)
    if any(
        rows[x].tobytes() != rows[first].tobytes()
        for first, *own in _group_replicas(owners)
        for x in own
    ):
        raise ValueError(
            "Replicas whose states differ would share one under shard_state=True. Keep the number "
            "of groups that local SGD syncs, or first resize to one replica in all."
        )


def _join_rows(shares: Any, axis: int, owners: np.ndarray, one_row: bool) -> Any:
    """Returns each replica's whole array, joined from its group's `shares` along `axis`."""
    groups = _group_replicas(owners)
    xp, shares = shares.__array_namespace__(), _gather_rows(shares)
    wholes = [xp.concatenate([shares[replica] for replica in group], axis) for group in groups]
    if len(groups) == 1:
        return xp.broadcast_to(wholes[0], (1 if one_row else len(owners), *wholes[0].shape))
    rows = {replica: x for x, group in zip(wholes, groups, strict=True) for replica in group}
    return xp.stack([rows[replica] for replica in sorted(rows)])


def _gather_rows(rows: Any) -> Any:
    """Returns `rows` on the device, with a first axis that is not sharded over an Explicit one.

    JAX does not index such an axis.
    """
    if not isinstance(rows, jax.Array):
        return rows
    rows = memory.fetch_leaf(rows)
    sharding = jax.typeof(rows).sharding
    if not any(sharding.spec[:1]):
        return rows
    mesh = sharding.mesh if is_traced(rows) else rows.sharding.mesh  # pyright: ignore[reportAttributeAccessIssue]
    return jax.reshard(rows, NamedSharding(mesh, jax.P(None, *sharding.spec[1:])))


def _get_key(name: Name) -> str:
    """Returns the last key of `name`, before any `value` of a Flax variable."""
    return name[-2] if name[-1] == "value" else name[-1]


def _find_window(name: Name) -> Name | None:
    """Returns the name of the window whose record has the leaf `name`, or `None`."""
    name = name[:-1] if name[-1:] == ("value",) else name
    is_own = name[-3:-1] == RECORD.path and name[-1].startswith((_OVER, _OF))
    return name[:-3] if is_own else None
