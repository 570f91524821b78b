"""What an accelerator's compiler says of each row. Nothing runs, so none of this is a timing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import ampgrad
from benchmarks.accelerators import rows
from benchmarks.accelerators.rows import AXIS, Row, Table
from benchmarks.accelerators.transformer import Transformer
from benchmarks.common.program import read_peak, read_program
from benchmarks.report import Result, print_table
from benchmarks.steps import CLIPPED_ADAMW, WINDOW


class Estimate(NamedTuple):
    """Of one window, with sizes in bytes per param."""

    moved: float
    waits: float
    peak: float
    temporaries: float


def measure(target: str, devices: list[Any]) -> list[Result]:
    found = {}
    for key, table in (rows.make_tables() | {"demo": rows.make_demo_table()}).items():
        opens = key not in ("local", "demo")
        found[key] = {
            name: estimate(table, row, devices, opens) for name, row in table.rows.items()
        }
        print_table(
            f"{target}, estimated: {table.title}",
            ("Contender", "Bytes moved per param", "Waits", "Peak", "Temporaries"),
            (
                [name, f"{x.moved:.0f}", f"{x.waits:.0f}", f"{x.peak:.1f}", f"{x.temporaries:.1f}"]
                for name, x in found[key].items()
            ),
        )
    results = _judge(found)
    results += [
        Result(
            f"Sharded batch{label}: all-reduces per window",
            _count_reductions(devices, weight),
            None,
            1,
        )
        for label, weight in (("", None), (", token weights", jnp.count_nonzero))
    ]
    return [result._replace(name=f"{target}: {result.name}") for result in results]


def estimate(table: Table, row: Row, devices: list[Any], opens: bool) -> Estimate:
    """Estimates a row. `opens` says whether the window's last call opens the gates."""
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, row.dtype), table.params)
    args = (params, jax.eval_shape(row.tx.init, params)), table.inputs(row.calls)
    mesh = table.mesh(devices)
    args = ampgrad.replicate(args, mesh, AXIS) if table.has_replicas else _place(args, mesh)
    step = jax.jit(table.launch(row, mesh), donate_argnums=0, keep_unused=True)
    compiled: Any = step.lower(*args).compile()

    program, size = read_program(compiled), sum(x.size for x in jax.tree.leaves(params))
    shut, last = program.count_cost(gates_open=False), program.count_cost(gates_open=opens)
    moved, waits = ((row.calls - 1) * shut[key] + last[key] for key in ("moved", "waits"))
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return Estimate(moved / size, waits, read_peak(compiled) / size, temporaries / size)


def _judge(found: dict[str, dict[str, Estimate]]) -> list[Result]:
    limits = []  # (name, figure, at most)
    for dtype, moved, peak in ("bf16", 36, 16.5), ("fp32", 31, 14.5):
        for way, window_moved, window_waits in ("apply_gradients", 125, 8), ("update", 195, 9):
            name = f"{way}, {dtype} params"
            single, window = found["single"][name], found["window"][name]
            limits += [
                (f"No accumulation, {name}: bytes moved", single.moved, moved),
                (f"No accumulation, {name}: waits", single.waits, 0),
                (f"No accumulation, {name}: peak", single.peak, peak),
                (f"Window, {name}: bytes moved", window.moved, window_moved),
                (f"Window, {name}: waits", window.waits, window_waits),
            ]
    ours, peer = found["model"][f"microbatches={WINDOW}"], found["model"]["optax.microbatch"]
    demo, demo_peer = found["demo"]["the demo"], found["demo"]["optax.microbatch"]
    limits += [
        ("Transformer: bytes moved over optax.microbatch's", ours.moved / peer.moved, 0.93),
        ("Transformer: peak over optax.microbatch's", ours.peak / peer.peak, 1.03),
        (
            "The demo's model: bytes moved over optax.microbatch's",
            demo.moved / demo_peer.moved,
            None,
        ),
    ]
    for name, bare in (
        ("local SGD", "the bare optimizer"),
        ("4-bit streaming DiLoCo", "the bare optimizer"),
        ("4-bit streaming DiLoCo, bf16 params", "no syncs, bf16 params"),
    ):
        ratio = found["local"][name].moved / found["local"][bare].moved
        limits.append((f"Between syncs, {name}: bytes moved over those of {bare}", ratio, 1.1))
    for name in "DiLoCo, 4 bits", "DiLoCo, 4 bits, by update":
        limits.append((f"{name}: temporaries", found["sync"][name].temporaries, 8))
    return [Result(name, figure, at_most=limit) for name, figure, limit in limits]


def _count_reductions(devices: list[Any], weight: Any) -> int:
    """Counts how often plain `jit` reduces the gradient, whose all-reduce is in bf16 here."""
    model, mesh = Transformer(layers=1), Mesh(np.array(devices), (AXIS,))
    tx = ampgrad.mixed_precision(CLIPPED_ADAMW)
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), model.shapes())

    def gradients(params: Any, opt_state: Any, batch: jax.Array) -> Any:
        settings: Any = {"microbatches": WINDOW, "weight": weight}
        return ampgrad.value_and_grad(model.loss, opt_state, **settings)(params, batch)

    batch = jax.ShapeDtypeStruct((WINDOW * mesh.size, model.context + 1), jnp.int32)
    args = *_place((params, jax.eval_shape(tx.init, params)), mesh), _place(batch, mesh, AXIS)
    cost = read_program(jax.jit(gradients).lower(*args).compile()).count_cost(gates_open=True)
    return round(cost["reduced"] / sum(2 * x.size for x in jax.tree.leaves(params)))


def _place(tree: Any, mesh: Mesh, *spec: str) -> Any:
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
