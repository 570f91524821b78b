"""Whole training steps of the demo's transformer, made larger, computing in fp16.

It has 16.0M params and 128 tokens per call. More tokens bring the ratios closer to 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ampgrad.demo.data import Corpus
from ampgrad.demo.model import LanguageModel
from benchmarks import steps
from benchmarks.common import texts
from benchmarks.measure import Contender, compare_times, pick_fastest, race
from benchmarks.report import Result, print_times
from benchmarks.steps import WINDOW

ROWS = 4
# A low rate keeps the contenders' fp16 rounding errors from growing into different runs.
INNER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))


def time_steps(rounds: int, width: int = 512, layers: int = 5) -> list[Result]:
    model = LanguageModel(width, layers)
    half = jax.jit(lambda: model.init(0, jnp.float16))()
    params = optax.tree.cast(half, jnp.float32)
    batch = jnp.asarray(Corpus(texts.read("English"), model.context).batch(ROWS, seed=0, index=0))
    size, results = optax.tree.size(params), []

    def loss(params: Any, rows: jax.Array) -> jax.Array:
        return model.loss(jax.tree.map(lambda p: p.astype(jnp.float16), params), rows)

    single = steps.prepare_scalers(INNER, loss, params)
    windowed = {"ampgrad, fp32 params": steps.prepare_ampgrad(INNER, WINDOW, loss, params)}
    for name, tx in (
        ("MultiSteps", steps.wrap_in_multi_steps(INNER)),
        ("aggregating", steps.aggregate(INNER)),
    ):
        windowed[f"{name} + DynamicScale"] = steps.prepare_dynamic_scale(
            tx, loss, params, branch=True
        )
        windowed[f"{name} + jmp"] = steps.prepare_jmp(tx, loss, params)

    for every, written, peers in (
        (WINDOW, windowed, ("MultiSteps", "aggregating")),
        (1, single, ("DynamicScale", "jmp")),
    ):
        masters = {
            "ampgrad, fp16 params with masters": steps.prepare_ampgrad(INNER, every, loss, half)
        }
        contenders = {
            name: Contender.compile([step] * every, state, batch)
            for name, (step, state) in (masters | written).items()
        }
        race(contenders, rounds if every > 1 else 3 * rounds)
        steps.require_same_params({name: c.state for name, c in contenders.items()}, params, 0.05)
        title = f"Transformer, every={every}, {size:,} params, {ROWS * model.context} tokens a call"
        print_times(title, contenders, size)
        for peer in peers:
            speedup = compare_times(
                pick_fastest(contenders, peer), pick_fastest(contenders, "ampgrad")
            )
            results.append(Result(f"Transformer, every={every}: times faster than {peer}", speedup))
    return results
