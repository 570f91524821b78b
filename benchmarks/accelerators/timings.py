"""Times the rows on attached devices."""

from typing import Any

import jax
import jax.numpy as jnp

import ampgrad
from benchmarks.accelerators import rows
from benchmarks.accelerators.rows import AXIS, Row, Table
from benchmarks.measure import Contender, compare_times, race
from benchmarks.report import Result, format_milliseconds, print_table


def measure(devices: list[Any], rounds: int, **sizes: Any) -> list[Result]:
    """Times each row in turns with its table's first, since a card cannot hold all states."""
    results = []
    for table in rows.make_tables(**sizes).values():
        (peer_name, peer_row), *others = table.rows.items()
        peer, lines = _make_contender(table, peer_row, devices), []
        for name, row in others:
            peer.seconds.clear()
            ours = _make_contender(table, row, devices)
            race({peer_name: peer, name: ours}, rounds)
            lines.append([name, format_milliseconds(ours, 2), format_milliseconds(peer, 2)])
            results.append(
                Result(f"{table.title}, {name}: time over {peer_name}", compare_times(ours, peer))
            )
            del ours
        header = "Contender", "ms per window: median (quartiles)", f"Beside it, {peer_name}"
        print_table(f"Timed: {table.title}", header, lines)
    return results


def _make_contender(table: Table, row: Row, devices: list[Any]) -> Contender:
    def random(like: jax.ShapeDtypeStruct, dtype: Any = None) -> jax.Array:
        if jnp.issubdtype(like.dtype, jnp.integer):
            return jax.random.randint(jax.random.key(0), like.shape, 0, 256)
        return (0.02 * jax.random.normal(jax.random.key(1), like.shape)).astype(dtype or like.dtype)

    params = jax.tree.map(lambda like: random(like, row.dtype), table.params)
    args = (params, row.tx.init(params)), jax.tree.map(random, table.inputs(row.calls))
    mesh = table.mesh(devices)
    if table.has_replicas:
        args = ampgrad.replicate(args, mesh, AXIS)
    return Contender.compile([table.launch(row, mesh)] * row.calls, *args)
