"""What `memory_report` says below its table."""

import collections
import textwrap
from collections.abc import Iterator, Sequence

from ampgrad._base import blocks
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._forms import compact
from ampgrad._sharding.layout import count_shards
from ampgrad._step import matrices
from ampgrad._step.stack import Stack

_WIDTH = 96


def list_bits(state: Leaves) -> Iterator[str]:
    """Yields the fields that compact state has coded, by their bits."""
    fields: dict[int, set[str]] = collections.defaultdict(set)
    for codes, scales in compact.pair_codes(state).items():
        fields[blocks.get_bits(state[codes])].add(compact.name_field(scales))
    for bits in sorted(fields, reverse=True):
        yield textwrap.fill(f"Coded in {bits} bits: {', '.join(sorted(fields[bits]))}", _WIDTH)


def explain_matrices(stack: Stack, params: Tree, arrays: Leaves) -> Iterator[str]:
    """Yields what the optimizer sends, if it needs whole matrices that the params' shards cut."""
    if all(max(count_shards(x), default=1) == 1 for x in arrays.values()):
        return
    found = matrices.try_to_find(stack, params)
    cut = [
        name
        for name, axes in found.stack_axes.items()
        if any(n > 1 for axis, n in enumerate(count_shards(arrays[name])) if axis not in axes)
    ]
    if not cut:
        return
    text = (
        f"The optimizer needs whole matrices, but the shards cut those of {_list(cut)}. There, its "
        "matrix products would communicate in every iteration. Pass whole_matrices=True to "
        "state_shardings, so that the state of a stack lies with the device that steps it."
    )
    if not stack.kinds:
        text += " Step with ampgrad.apply_gradients, since a plain `update` moves no matrix."
    left = {job.region.param for job in found.jobs if job.is_table or job.is_uncut_stack}
    if left := [name for name in cut if name in left]:
        text += (
            " Tables, and stacks whose matrices the optimizer does not keep apart, stay in shards "
            f"and still communicate: {_list(left)}."
        )
    yield textwrap.fill(text, _WIDTH)


def _list(names: Sequence[Name]) -> str:
    first = repr("/".join(names[0])) if names[0] else "the param"
    return f"{first} and {len(names) - 1} more" if len(names) > 1 else first
