"""Finds the ops that need a param's matrices whole: its products, and all that lies between them.

The rest of an optimizer is elementwise or sums, and runs as well on shards.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from ampgrad._base.trees import Name
from ampgrad._jaxpr.graph import Graph, find_inputs, find_outputs, has_effects
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.primitives import COLLECTIVES, parse_names
from ampgrad._matrices.sources import Nest, Source, find_source, is_one

Shapes = dict[Name, tuple[int, ...]]

# With these, the optimizer's author has chosen a place.
_PLACED = COLLECTIVES | parse_names("axis_index custom_partitioning shard_map sharding_constraint")
_VIEWS = parse_names("reshape squeeze transpose")
_FILLS = parse_names("broadcast_in_dim iota")


class Region(NamedTuple):
    param: Name
    shape: tuple[int, ...]  # The param's.
    program: Program  # Of the whole program's own ops and values.


def find_stages(nest: Nest, sources: dict[Value, Source], shapes: Shapes) -> list[list[Region]]:
    """Returns the regions in stages, of which each depends only on earlier ones.

    A stage ends where a product's result meets those of other params, as in a global norm.
    """
    graph, ops = Graph(nest.program), nest.program.ops
    owners = {op: _find_owner(op, sources) for op in ops}
    products = {op for op in ops if owners[op] is not None and nest.list_products([op])}

    stage: dict[Op, int] = {}  # Of each product, and of each op that follows one.
    following = set(products)  # Those that follow a product of their own stage.
    for op in ops:
        makers = [x for x in map(graph.maker.get, op.operands) if x in stage]
        if makers or op in products:
            crosses = (stage[x] + (owners[op] is None or owners[x] != owners[op]) for x in makers)
            stage[op] = max(crosses, default=0)
            if any(x in following and stage[x] == stage[op] for x in makers):
                following.add(op)

    cores: dict[tuple[int, Name], set[Op]] = collections.defaultdict(set)
    for op in reversed(ops):
        if op in following and (owner := owners[op]) is not None:
            core = cores[stage[op], owner]
            if op in products or any(not core.isdisjoint(graph.users[x]) for x in op.results):
                core.add(op)

    stages: dict[int, list[Region]] = collections.defaultdict(list)
    for (index, name), core in sorted(cores.items()):
        if core:
            own = core | {*_list_views(core, graph, shapes[name])}
            copied = {*_list_feeders(own, graph, shapes[name], name, owners, following)}
            members = sorted(own | copied, key=graph.position.__getitem__)
            outputs = find_outputs([op for op in members if op in own], graph)
            program = Program(find_inputs(members), {}, members, outputs)
            stages[index].append(Region(name, shapes[name], program))
    return [*stages.values()]


def _find_owner(op: Op, sources: dict[Value, Source]) -> Name | None:
    """Returns the one param that an op is about, if the op may run on another device."""
    if not is_one(source := find_source(op, sources)) or has_effects(op):
        return None
    return None if _PLACED & {op.name, *op.inner_primitives} else source  # pyright: ignore[reportReturnType]


def _list_views(core: set[Op], graph: Graph, shape: tuple[int, ...]) -> Iterator[Op]:
    """Yields the ops that turn a region's results back into the param's `shape`."""
    pending = [x for op in core for x in op.results]
    while pending:
        value = pending.pop()
        user = graph.find_only_user(value)
        if user and user.name in _VIEWS and value.shape != shape:
            yield user
            pending += user.results


def _list_feeders(
    own: set[Op],
    graph: Graph,
    shape: tuple[int, ...],
    name: Name,
    owners: dict[Op, Name | None],
    following: set[Op],
) -> Iterator[Op]:
    """Yields the ops before a region that the owner repeats.

    What travels then has the param's `shape`, and so its sharding, and is no mere constant.
    """
    seen, pending = set(own), [x for op in own for x in op.operands]
    while pending:
        value = pending.pop()
        maker = graph.maker.get(value)
        if maker is None or maker in seen or maker in following or value.size == 1:
            continue
        if maker.name in _FILLS or (owners[maker] == name and value.shape != shape):
            seen.add(maker)
            pending += maker.operands
            yield maker
