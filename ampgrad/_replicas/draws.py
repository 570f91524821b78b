"""Refuses random numbers for a replica's rows, such as a dropout mask, that all would draw alike.

Their key cannot simply be split, since it may also draw what must agree, such as initial weights.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax

from ampgrad._base import dtypes
from ampgrad._base.dataflow import nested
from ampgrad._base.trees import Tree
from ampgrad._jaxpr.flow import Flow
from ampgrad._jaxpr.primitives import DRAWS
from ampgrad._jaxpr.steps import flattened
from ampgrad._replicas import keys

Arguments: TypeAlias = dict[str, Tree]
Mapper: TypeAlias = Callable[[Arguments, Arguments], Tree]

_MAY_DIFFER = frozenset({"axis_index", "io_callback", "pure_callback"})


def require_own_streams(run: Mapper, probe: Mapper, mapped: Arguments, shared: Arguments) -> None:
    """`probe` is `run` without its effects on NNX objects, to be traced on more rows."""
    if not (draws := _common_draws(run, mapped, shared)):
        return
    for batch in _possible_batches(mapped):
        try:
            longer = jax.tree.map(_twice_as_long, {name: mapped[name] for name in batch})
            others = _common_draws(probe, mapped | longer, shared)
        except Exception:  # These are not the batch, or the function is written for one size.
            continue
        if others != draws:
            raise ValueError(
                f"Random numbers of shape {next(iter(draws - others or draws))} are drawn for each "
                "row, from a key that is no argument, so all replicas would get the same. Pass the "
                "key as an argument. It is then split, unless you give it None in in_axes."
            )


def _common_draws(fn: Mapper, mapped: Arguments, shared: Arguments) -> collections.Counter[Any]:
    """The shapes of those that reach a result, and owe nothing to a replica or a declared key."""
    closed = jax.make_jaxpr(fn)(mapped, shared)
    if not any(eqn.primitive.name in DRAWS for eqn in nested(closed.jaxpr.eqns)):
        return collections.Counter()
    flow, count = Flow(flattened(closed)), len(jax.tree.leaves(mapped))
    inputs = flow.program.inputs
    pairs = zip(inputs[count:], jax.tree.leaves(shared), strict=True)
    declared = [x for x, leaf in pairs if keys.may_be_raw(leaf) or dtypes.is_key(leaf)]
    varying = [x for step in flow.named(_MAY_DIFFER) for x in step.results]
    own = flow.after([*inputs[:count], *declared, *varying], lambda *_: True)
    common = flow.before(flow.program.outputs, lambda *_: True) - own
    return collections.Counter(x.shape for y in flow.named(DRAWS) for x in y.results if x in common)


def _possible_batches(mapped: Arguments) -> Iterator[list[str]]:
    """Arguments of one length. The first ones may be params that have it by chance."""
    by_length = collections.defaultdict(list)
    for name, argument in mapped.items():
        lengths = {x.shape[1] for x in jax.tree.leaves(argument) if _has_rows(x)}
        if len(lengths) == 1:
            by_length[lengths.pop()].append(name)
    return (group[start:] for group in by_length.values() for start in range(len(group)))


def _has_rows(leaf: Any) -> bool:
    return leaf.ndim > 1 and not (leaf.ndim == 2 and keys.may_be_raw(leaf, lead=1))


def _twice_as_long(leaf: Any) -> Any:
    if not _has_rows(leaf):
        return leaf
    shape = leaf.shape[0], 2 * leaf.shape[1], *leaf.shape[2:]
    return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=jax.typeof(leaf).sharding)
