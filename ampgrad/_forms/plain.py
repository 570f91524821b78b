"""The plain form of named leaves, in which states of other bits and replica counts are alike.

It has whole fp32 arrays in place of codes, shares, and a window's or an anchor's bf16 arrays.
"""

import itertools
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._base import blocks, memory
from ampgrad._base.trees import Leaves, Name
from ampgrad._forms import compact, shares
from ampgrad._state.slots import list_kinds


def must_convert(saved: Leaves, wanted: Leaves) -> bool:
    """Whether the two differ, and either is not plain."""

    def make_outline(leaves: Leaves) -> Any:
        return {name: (np.shape(x), _is_narrow_option(name, x)) for name, x in leaves.items()}

    def is_plain(leaves: Leaves) -> bool:
        is_narrow = any(itertools.starmap(_is_narrow_option, leaves.items()))
        return not (is_narrow or compact.find_seeds(leaves) or any(shares.find_records(leaves)))

    is_coded_alike = all(
        name in saved and saved[name].dtype == wanted[name].dtype
        for name in compact.pair_codes(wanted)
    )
    # Over several axes, the order of the shares may differ although their shapes do not.
    has_one_order = all(len(record.axis_names) == 1 for record in shares.find_records(wanted))
    is_same = is_coded_alike and has_one_order and make_outline(saved) == make_outline(wanted)
    return not (is_same or (is_plain(saved) and is_plain(wanted)))


def have_one_state(*sides: Leaves) -> bool:
    """Whether on each side all replicas hold shares of one state, which then needs only one row."""
    shapes = [[np.shape(side[x.flags]) for x in shares.find_records(side)] for side in sides]
    return all(len(own) == 1 and len(own[0]) == 2 and len(set(own[0])) == 1 for own in shapes)


def to_plain(leaves: Leaves, *, one_row: bool = False, decode: bool = True) -> Leaves:
    """Returns `leaves` in the plain form. Without `decode`, coded arrays give only their shapes."""
    leaves = _drop_records(shares.join_leaves(leaves, one_row=one_row))
    values = {name: [leaves[x] for x in home] for name, home in compact.find_homes(leaves).items()}

    def to_value(name: Name, arrays: list[Any]) -> Any:
        if len(arrays) == 1:
            return arrays[0].astype(np.float32) if _is_narrow_option(name, *arrays) else arrays[0]
        if not decode:
            return jax.ShapeDtypeStruct(blocks.get_shape(*arrays), jnp.float32)
        return _put_back(arrays[0], blocks.decode(*memory.fetch(arrays)))

    return {name: to_value(name, arrays) for name, arrays in values.items()}


def to_plain_shapes(leaves: Leaves, *, one_row: bool) -> Leaves:
    """Returns the shapes and dtypes of the plain form, for Orbax's metadata or abstract arrays."""

    def make_metadata(shape: tuple[int, ...], dtype: Any) -> Any:
        return types.SimpleNamespace(shape=shape, dtype=np.dtype(dtype), storage=True)

    wholes = shares.find_whole_shapes(leaves, one_row=one_row)
    leaves = _drop_records(leaves) | {
        n: make_metadata(x, leaves[n].dtype) for n, x in wholes.items()
    }

    def describe(name: Name, first: Any, *scales: Any) -> Any:
        if scales or _is_narrow_option(name, first):
            return make_metadata(
                blocks.get_shape(first, *scales) if scales else first.shape, np.float32
            )
        return first

    return {
        n: describe(n, *map(leaves.get, home)) for n, home in compact.find_homes(leaves).items()
    }


def from_plain(values: Leaves, like: Leaves, old: Leaves) -> Leaves:
    """Returns plain `values` in the form of `like`, rounded to the nearest, with `old`'s seeds."""
    shapes = to_plain_shapes(like, one_row=False)
    wholes = shares.find_whole_shapes(like, one_row=False)
    new = {}
    for name, (first, *others) in compact.find_homes(_drop_records(like)).items():
        if name not in values:
            continue
        if not others:
            is_narrow = _is_narrow_option(name, like[first])
            new[first] = values[name].astype(like[first].dtype) if is_narrow else values[name]
            continue
        (scales,), shape = others, shapes[name].shape
        counts = wholes.get(scales) or like[scales].shape
        form = blocks.Format.from_counts(blocks.get_bits(like[first]), shape, counts)
        coded = blocks.recode(memory.fetch_leaf(values[name]), form)
        new[first], new[scales] = (_put_back(values[name], x) for x in coded)
    for seed in compact.find_seeds(like):
        saved = old.get(seed, old.get((*seed, "value"), np.uint32(0)))
        is_alike = np.shape(saved) == like[seed].shape
        new[seed] = saved if is_alike else np.full(like[seed].shape, np.ravel(saved)[0])
    return shares.split_like(new, like)


def _drop_records(leaves: Leaves) -> Leaves:
    own = {name for x in shares.find_records(leaves) for name in (x.flags, *x.marks.values())}
    return {name: leaf for name, leaf in leaves.items() if name not in own}


def _is_narrow_option(name: Name, leaf: Any) -> bool:
    """Whether `leaf` is in bf16 only because a setting keeps its option so."""
    is_bf16 = getattr(leaf, "dtype", None) == jnp.bfloat16
    narrow = (x.path for kind in list_kinds() for x in kind.options if x.may_be_narrow)
    return is_bf16 and not set(itertools.pairwise(name)).isdisjoint(narrow)


def _put_back(original: Any, array: jax.Array) -> Any:
    """Returns `array` on the host if `original` was there, so a device holds one leaf at a time."""
    return array if isinstance(original, jax.Array) else np.asarray(array)
