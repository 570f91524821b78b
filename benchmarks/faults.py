"""The final loss when one replica of four goes wrong for a while, over that of a clean run.

DiLoCo trains the demo's model for 2,048 steps with a period of 16, on three seeds.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ampgrad
from ampgrad.demo.model import LanguageModel
from benchmarks import tasks
from benchmarks.common.formats import format_range
from benchmarks.common.training import AXIS
from benchmarks.common.tuning import Setting
from benchmarks.report import Result, print_table
from benchmarks.rounds import Rounds

PERIOD = 16
# What the replica's params are multiplied by, before each step of the fault.
FAULTS = {"none": 1.0, "NaN": math.nan, "1e20": 1e20, "a slow blow-up": 1.1}
GUARDS: dict[str, Any] = {"No guard": {}, "Guarded": {"reject_outliers": 3, "heal": True}}


def measure_loss(rounds: int, steps: int = 2048) -> list[Result]:
    task, seeds = (
        tasks.prepare_from_scratch(LanguageModel(), steps, 0.005),
        range(max(rounds // 5, 1)),
    )

    def spoiled(params: Any, step: jax.Array, setting: Setting) -> Any:
        """Spoils the first replica for a sixteenth of the run, from and to mid-period."""
        is_hit = (jax.lax.axis_index(AXIS) == 0) & ((step - 5) // (steps // 16) == 4)
        return jax.tree.map(lambda x: x * jnp.where(is_hit, setting["factor"], 1), params)

    losses = {}
    for guard, settings in GUARDS.items():

        def wrap(inner: Any, _: Setting, settings: Any = settings) -> Any:
            return ampgrad.diloco(inner, AXIS, PERIOD, outer_momentum=0.7, **settings)

        run = Rounds(task, wrap, 4, PERIOD, spoiled)
        for fault, factor in FAULTS.items():
            setting = {"rate": task.rate, "factor": factor}
            losses[guard, fault] = np.array([run.measure_loss(setting, seed) for seed in seeds])

    lost = {
        key: 100 * (x.mean() / losses["No guard", "none"].mean() - 1) for key, x in losses.items()
    }
    print_table(
        f"DiLoCo on four replicas, {steps:,} steps",
        ("Settings", "Fault", "Held-out loss", "Against the first"),
        ([*key, format_range(x), f"{lost[key]:+.2f}%"] for key, x in losses.items()),
    )
    return [Result(f"Fault, {x}: % of loss lost", lost["Guarded", x], at_most=1) for x in FAULTS]
