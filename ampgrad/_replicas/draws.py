"""Refuses random numbers for a replica's rows, such as a dropout mask, that all would draw alike.

Their key cannot simply be split, since it may also draw what must agree, such as initial weights.
"""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, trees
from ampgrad._base.dataflow import walk_equations
from ampgrad._base.trees import Tree
from ampgrad._jaxpr.flow import Flow
from ampgrad._jaxpr.ops import flatten
from ampgrad._jaxpr.primitives import DRAWS
from ampgrad._replicas import keys

Arguments: TypeAlias = dict[str, Tree]
Mapper: TypeAlias = Callable[[Arguments, Arguments], Tree]

_MAY_DIFFER = frozenset({"axis_index", "io_callback", "pure_callback"})
_COUNTER = re.compile(r"(.*_)?(steps?|count(er)?|epoch|iter(ation)?|it|i|t)(_(idx|index|num\w*))?")


def require_own_streams(
    run: Mapper, probe: Mapper, mapped: Arguments, shared: Arguments, names: dict[str, str]
) -> None:
    """Refuses a function that draws the same numbers for its rows on every replica.

    `probe` is `run` without its effects on NNX objects, to be traced on more rows. `names` has
    those of the positional arguments.
    """
    counters = [_is_counter(x, leaf, names) for x, leaf in jax.tree.leaves_with_path(mapped)]
    if not (draws := _find_common_draws(run, mapped, shared, counters)):
        return
    batches, takes_more_rows = [*_guess_batches(mapped)], False
    for _, batch in batches:
        try:
            longer = jax.tree.map(_double_rows, {name: mapped[name] for name in batch})
            others = _find_common_draws(probe, mapped | longer, shared, counters)
        except Exception:  # These are not the batch, or the function is written for one size.
            continue
        if others != draws:
            _refuse(next(iter(draws - others or draws)))
        takes_more_rows = True
    rows = {(length,) for length, _ in batches}
    for shape in () if takes_more_rows else draws:
        if shape[:1] in rows:
            _refuse(shape)


def _refuse(shape: tuple[int, ...]) -> NoReturn:
    raise ValueError(
        f"Random numbers of shape {shape} are drawn for each row, from a key that is no argument, "
        "so all replicas would get the same. Pass the key as an argument. It is then split, "
        "unless you give it None in in_axes."
    )


def _is_counter(path: jax.tree_util.KeyPath, leaf: Any, names: dict[str, str]) -> bool:
    """Whether a leaf is a step's number, which is the same on all replicas.

    Only its name sets it apart from a seed.
    """
    argument, *within = trees.to_name(path)
    name = within[-1] if within else names.get(argument, argument)
    return leaf.ndim == 1 and dtypes.is_of(leaf, jnp.integer) and bool(_COUNTER.fullmatch(name))


def _find_common_draws(
    fn: Mapper, mapped: Arguments, shared: Arguments, counters: list[bool]
) -> collections.Counter[Any]:
    """Counts the used draws that owe nothing to a replica or a declared key, by shape."""
    closed = jax.make_jaxpr(fn)(mapped, shared)
    if not any(eqn.primitive.name in DRAWS for eqn in walk_equations(closed.jaxpr.eqns)):
        return collections.Counter()
    flow, count = Flow(flatten(closed)), len(jax.tree.leaves(mapped))
    inputs = flow.program.inputs
    pairs = zip(inputs[count:], jax.tree.leaves(shared), strict=True)
    declared = [x for x, leaf in pairs if keys.may_be_raw(leaf) or dtypes.is_key(leaf)]
    varying = [x for op in flow.find_ops(_MAY_DIFFER) for x in op.results]
    given = [x for x, is_counter in zip(inputs, counters, strict=False) if not is_counter]
    own = flow.follow_forward([*given, *declared, *varying], lambda *_: True)
    common = flow.follow_back(flow.program.outputs, lambda *_: True) - own
    drawn = {x for op in flow.find_ops(DRAWS) for x in op.results if x in common}
    # A loop over the rows draws the same shape from more keys.
    split = {op.results[0] for op in flow.find_ops(frozenset({"random_split"}))}
    split &= flow.follow_back(drawn, lambda *_: True)
    found = drawn | split
    return collections.Counter(x.shape for op in flow.ops for x in op.results if x in found)


def _guess_batches(mapped: Arguments) -> Iterator[tuple[int, list[str]]]:
    """Yields each length of rows, with arguments that may form a batch of that length.

    The first ones may be params that have it by chance.
    """
    by_length = collections.defaultdict(list)
    for name, argument in mapped.items():
        lengths = {x.shape[1] for x in jax.tree.leaves(argument) if _has_rows(x)}
        if len(lengths) == 1:
            by_length[lengths.pop()].append(name)
    return ((n, group[start:]) for n, group in by_length.items() for start in range(len(group)))


def _has_rows(leaf: Any) -> bool:
    return leaf.ndim > 1 and not (leaf.ndim == 2 and keys.may_be_raw(leaf, lead=1))


def _double_rows(leaf: Any) -> Any:
    if not _has_rows(leaf):
        return leaf
    shape = leaf.shape[0], 2 * leaf.shape[1], *leaf.shape[2:]
    return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=jax.typeof(leaf).sharding)
