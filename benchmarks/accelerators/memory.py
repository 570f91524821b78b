"""The memory of the lean settings, as an accelerator's compiler assigns it, in bytes per param.

The params and gradients are the transformer's, in bf16, with a loss scale. "Held" counts them and
the state.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import ampgrad
from benchmarks.accelerators.rows import AXIS, ROWS
from benchmarks.accelerators.transformer import Transformer
from benchmarks.common.program import read_peak, read_program
from benchmarks.common.shardings import attach_shardings, get_shardings
from benchmarks.measure import Step
from benchmarks.report import Result, print_table
from benchmarks.steps import CLIPPED_ADAMW, WINDOW, make_lean, step_by_update, step_directly

CARDS = 24e9, 80e9
BF16_SUMS: Any = {"accumulator_dtype": jnp.bfloat16}


class Memory(NamedTuple):
    """On one device. What is held includes the params and the step's input."""

    held: float
    peak: float
    moved: float  # By a call that applies.
    sent: float


def measure(target: str, devices: list[Any], model: Transformer = Transformer()) -> list[Result]:  # noqa: B008
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), model.shapes())
    one, mesh = (Mesh(np.array(x), (AXIS,)) for x in (devices[:1], devices))
    txs = {"fp32 state": ampgrad.mixed_precision(CLIPPED_ADAMW)}
    txs["16 bits"] = ampgrad.mixed_precision(
        ampgrad.compact_state(CLIPPED_ADAMW, 16), storage="remainder"
    )
    txs |= {f"{bits} bits": make_lean(CLIPPED_ADAMW, bits) for bits in (8, 4)}
    windows = {"fp32 state, window": ampgrad.mixed_precision(CLIPPED_ADAMW, every=WINDOW)} | {
        f"{bits} bits, bf16 window": make_lean(CLIPPED_ADAMW, bits, every=WINDOW, **BF16_SUMS)
        for bits in (8, 4)
    }

    found = {
        name: _measure_under_jit(tx, step_directly(tx), params, params, one)
        for name, tx in (txs | windows).items()
    }
    found["8 bits, by update"] = _measure_under_jit(
        txs["8 bits"], step_by_update(txs["8 bits"]), params, params, one
    )
    found["Offloaded"] = _measure_offloaded(txs["fp32 state"], one)
    _print(f"{target}, estimated: the optimizer's step", found)

    whole = {}
    for name in "fp32 state", "8 bits", "4 bits":
        for count in 1, WINDOW:
            sums = {} if name == "fp32 state" else BF16_SUMS
            step = _make_step(
                txs[name], model, {"microbatches": count, **sums} if count > 1 else {}
            )
            rows = jax.ShapeDtypeStruct((ROWS * count, model.context + 1), jnp.int32)
            whole[f"{name}, {count} × {ROWS} rows"] = _measure_under_jit(
                txs[name], step, params, rows, one
            )
    _print(f"{target}, estimated: the whole model's step", whole)

    split = _measure_data_parallel(params, mesh)
    _print(f"{target}, estimated: a window on {mesh.size} replicas", split)
    return [x._replace(name=f"{target}: {x.name}") for x in _judge(found, split)]


def _judge(found: dict[str, Memory], split: dict[str, Memory]) -> list[Result]:
    limits = []
    for name, held, peak in ("8 bits", 7.2, 7.5), ("4 bits", 5.3, 5.6):
        moved = found[name].moved / found["fp32 state"].moved
        limits += [
            (f"{name}: held", found[name].held, held),
            (f"{name}: peak", found[name].peak, peak),
            (f"{name}: moved over fp32 state's", moved, 0.75),
        ]
    whole = split["whole state"]
    for name in "shard_state", "state_shardings":
        others = 2 + 2 + 4  # The params, the gradients and the replica's own sums.
        limits += [
            (f"{name}: share of state", (split[name].held - others) / (whole.held - others), 0.13),
            (f"{name}: sent over an all-reduce's", split[name].sent / whole.sent, 1),
        ]
    return [Result(name, figure, at_most=limit, decimals=3) for name, figure, limit in limits]


def _make_step(tx: Any, model: Transformer, settings: Any) -> Step:
    def step(state: Any, rows: jax.Array) -> Any:
        _, grads = ampgrad.value_and_grad(model.loss, state[1], **settings)(state[0], rows)
        return step_directly(tx)(state, grads)

    return step


def _measure_data_parallel(params: Any, mesh: Mesh) -> dict[str, Memory]:
    found, grads = {}, ampgrad.replicate(params, mesh, AXIS)
    settings: Any = {"every": WINDOW, "axis_name": AXIS}
    for name, tx in {
        "whole state": ampgrad.mixed_precision(CLIPPED_ADAMW, **settings),
        "shard_state": ampgrad.mixed_precision(CLIPPED_ADAMW, shard_state=True, **settings),
        "shard_state, 8 bits, bf16 window": make_lean(
            CLIPPED_ADAMW, 8, shard_state=True, **settings, **BF16_SUMS
        ),
    }.items():
        state = ampgrad.replicate((params, jax.eval_shape(tx.init, params)), mesh, AXIS)
        step = ampgrad.per_replica(step_directly(tx), mesh, AXIS)
        found[name] = _read(jax.jit(step, donate_argnums=0).lower(state, grads), params, mesh.size)

    tx = ampgrad.mixed_precision(CLIPPED_ADAMW, mesh=mesh, **settings)
    state = _place_state(tx, params, mesh, axis_name=AXIS)
    step = jax.jit(step_directly(tx), donate_argnums=0, out_shardings=get_shardings(state))
    return found | {"state_shardings": _read(step.lower(state, grads), params, mesh.size)}


def _measure_under_jit(tx: Any, step: Step, params: Any, inputs: Any, mesh: Mesh) -> Memory:
    args = _place_state(tx, params, mesh), _place(inputs, mesh)
    return _read(jax.jit(step, donate_argnums=0, keep_unused=True).lower(*args), params)


def _measure_offloaded(tx: Any, mesh: Mesh) -> Memory:
    """Measures 8.6B params, whose state no card could hold.

    A device that is only compiled for has no host memory, so the state lies on its abstract mesh.
    """
    params = [jax.ShapeDtypeStruct((2**14, 2**14), jnp.bfloat16)] * 32
    state = _place_state(tx, params, mesh.abstract_mesh, offload=True)
    traced = jax.jit(step_directly(tx), donate_argnums=0).trace(state, _place(params, mesh))
    platform = mesh.devices.flat[0].platform.replace("gpu", "cuda")
    return _read(traced.lower(lowering_platforms=(platform,)), params)


def _place(tree: Any, mesh: Any) -> Any:
    return jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P())), tree)


def _place_state(tx: Any, params: Any, mesh: Any, **placing: Any) -> Any:
    shardings = ampgrad.state_shardings(tx, _place(params, mesh), **placing)
    return _place(params, mesh), attach_shardings(jax.eval_shape(tx.init, params), shardings)


def _read(lowered: Any, params: Any, replicas: int = 1) -> Memory:
    compiled, size = lowered.compile(), sum(x.size for x in jax.tree.leaves(params))
    program = read_program(compiled)
    held, cost = (
        compiled.memory_analysis().argument_size_in_bytes,
        program.count_cost(gates_open=True),
    )
    sent = program.count_sent(replicas)
    return Memory(*(x / size for x in (held, read_peak(compiled), cost["moved"], sent)))


def _print(title: str, found: dict[str, Memory]) -> None:
    header = (
        "Setting",
        "Held",
        "Peak",
        "Moved",
        "Sent",
        *(f"Params in {x / 1e9:g} GB" for x in CARDS),
    )
    rows = (
        [name, *(f"{n:.2f}" for n in x), *(f"{card / x.peak / 1e9:.1f}B" for card in CARDS)]
        for name, x in found.items()
    )
    print_table(title, header, rows)
