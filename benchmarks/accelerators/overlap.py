"""Whether a sync's transfer runs beside the training steps, in the compiler's schedule.

A transfer overlaps if it starts before a scan of steps and ends after it. The params are fp32.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import ampgrad
from benchmarks.accelerators.rows import AXIS, ROWS
from benchmarks.accelerators.transformer import Transformer
from benchmarks.common.program import read_peak, read_program
from benchmarks.report import Result, print_table
from benchmarks.steps import CLIPPED_ADAMW

PERIOD = 16
_DELAYED = {"delay": 4, "mix": 0.5}
_GUARDED = {"weighted": True, "reject_outliers": 3, "heal": True}
SETTINGS: dict[str, Any] = {
    "delay": _DELAYED,
    "delay, 4 bits": _DELAYED | {"codec": ampgrad.quantize(4)},
    "delay, sparse": _DELAYED | {"codec": ampgrad.sparsify(1 / 32)},
    "delay, 2 fragments, guarded": _DELAYED | _GUARDED | {"fragments": 2},
    "eager": {"eager": True},
    "eager, sparse": {"eager": True, "codec": ampgrad.sparsify(1 / 32)},
}


def measure(target: str, devices: list[Any], model: Transformer = Transformer()) -> list[Result]:  # noqa: B008
    mesh, rows, results = Mesh(np.array(devices), (AXIS,)), [], []
    for name, settings, in_rounds in [
        ("delay, single steps", _DELAYED, False),
        *((name, settings, True) for name, settings in SETTINGS.items()),
    ]:
        compiled = _compile(model, mesh, settings, in_rounds)
        program = read_program(compiled)
        share, steps = program.measure_overlap()
        peak = read_peak(compiled) / optax.tree.size(model.shapes())
        rows.append([name, f"{share:.1%}", str(steps), f"{peak:.1f}"])
        if in_rounds:
            results.append(Result(f"{target}: {name}: share that overlaps", share, at_least=0.99))
    header = "DiLoCo with", "Bytes sent beside steps", "Those steps", "Peak"
    print_table(f"{target}, scheduled: a round of {PERIOD} steps", header, rows)
    return results


def _compile(model: Transformer, mesh: Mesh, settings: Any, in_rounds: bool) -> Any:
    tx = ampgrad.diloco(ampgrad.mixed_precision(CLIPPED_ADAMW), AXIS, PERIOD, **settings)

    def step(params: Any, opt_state: Any, rows: jax.Array) -> Any:
        _, grads = ampgrad.value_and_grad(model.loss, opt_state)(params, rows)
        return ampgrad.apply_gradients(tx, grads, opt_state, params)

    def steps(params: Any, opt_state: Any, rows: jax.Array) -> Any:
        return jax.lax.scan(lambda carry, x: (step(*carry, x), None), (params, opt_state), rows)[0]

    params = model.shapes()
    rows = jax.ShapeDtypeStruct((PERIOD, ROWS, model.context + 1), jnp.int32)
    args = ampgrad.replicate((params, jax.eval_shape(tx.init, params), rows), mesh, AXIS)
    mapped = ampgrad.per_replica(ampgrad.whole_round(step, tx) if in_rounds else steps, mesh, AXIS)
    return jax.jit(mapped, donate_argnums=(0, 1)).lower(*args).compile()
