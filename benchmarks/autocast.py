"""Autocast against the same transformer cast by hand, and in fp32."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx

import ampgrad
from ampgrad.demo import model as demo
from ampgrad.demo.data import Corpus
from ampgrad.demo.model import VOCABULARY
from benchmarks import steps
from benchmarks.common import texts
from benchmarks.measure import Contender, compare_times, race
from benchmarks.report import Result, format_milliseconds, print_table
from benchmarks.steps import Loss

ROWS, CONTEXT = 8, 128
DEPTHS = 4, 16
# Unlike Adam, SGD moves the params by the gradients, so comparing the runs compares those.
INNER = optax.sgd(1e-3)


class Model(NamedTuple):
    init: Callable[[], Any]
    loss: Callable[[Any], Loss]  # Computes in the given dtype, from fp32 params.


def build_demo_model(width: int, layers: int) -> Model:
    """Builds it cast by hand, with only its softmax, norms' statistics and loss in fp32."""
    module = nnx.eval_shape(lambda: demo.Transformer(width, layers, CONTEXT, nnx.Rngs(0)))
    graph = nnx.graphdef(module)

    def loss(dtype: Any) -> Loss:
        return lambda params, rows: _compute_loss(
            nnx.merge(graph, optax.tree.cast(params, dtype))(rows[:, :-1]), rows
        )

    return Model(lambda: demo.LanguageModel(width, layers, CONTEXT).init(0), loss)


def _compute_loss(logits: jax.Array, rows: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


class Block(linen.Module):
    """Flax's stock layers, whose biases and GELU the demo's model lacks."""

    dtype: Any

    @linen.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        width, dtype = x.shape[-1], self.dtype
        attention = linen.MultiHeadDotProductAttention(max(width // 64, 1), dtype=dtype)
        x += attention(linen.LayerNorm(dtype=dtype)(x), mask=mask)
        hidden = linen.Dense(4 * width, dtype=dtype)(linen.LayerNorm(dtype=dtype)(x))
        return x + linen.Dense(width, dtype=dtype)(linen.gelu(hidden))


class Transformer(linen.Module):
    width: int
    layers: int
    dtype: Any = jnp.float32

    @linen.compact
    def __call__(self, rows: jax.Array) -> jax.Array:
        tokens, dtype = rows[:, :-1], self.dtype
        x = linen.Embed(VOCABULARY, self.width, dtype=dtype)(tokens)
        mask = linen.make_causal_mask(tokens, dtype=bool)
        for _ in range(self.layers):
            x = Block(dtype)(x, mask)
        logits = linen.Dense(VOCABULARY, dtype=dtype)(linen.LayerNorm(dtype=dtype)(x))
        return _compute_loss(logits, rows)


def build_linen_model(width: int, layers: int) -> Model:
    def init() -> Any:
        key = jax.random.key(0, impl="rbg")
        return Transformer(width, layers).init(key, jnp.zeros((1, 2), jnp.int32))

    def loss(dtype: Any) -> Loss:
        apply: Any = Transformer(width, layers, dtype).apply
        return lambda params, rows: apply(params, rows)

    return Model(init, loss)


def compare_with_casting_by_hand(rounds: int, width: int = 256, layers: int = 4) -> list[Result]:
    batch = jnp.asarray(Corpus(texts.read("English"), CONTEXT).batch(ROWS, seed=0, index=0))
    results = []
    for name, build in ("Demo", build_demo_model), ("Linen", build_linen_model):
        results += time_steps(name, build(width, layers), batch, rounds)
        results += time_tracing(name, lambda depth, build=build: build(width, depth), batch, rounds)
    return results


def time_steps(name: str, model: Model, batch: jax.Array, rounds: int) -> list[Result]:
    params = jax.jit(model.init)()
    losses = {"fp32": model.loss(jnp.float32)}
    for dtype in "bfloat16", "float16":
        losses[f"{dtype}, by hand"] = model.loss(jnp.dtype(dtype))
        losses[f"{dtype}, autocast"] = ampgrad.autocast(losses["fp32"], dtype)
    saved = {label: count_saved_bytes(loss, params, batch) for label, loss in losses.items()}
    contenders = {}
    for label, loss in losses.items():
        share = ampgrad.autocast_report(jax.grad(loss), params, batch).half_share
        if share != (label != "fp32"):
            raise RuntimeError(f"{label} runs {share:.1%} of its matmul FLOPs in 16 bits.")
        step, state = steps.prepare_ampgrad(INNER, 1, loss, params)
        contenders[label] = Contender.compile([step], state, batch)
    race(contenders, rounds)
    steps.require_same_params({label: c.state for label, c in contenders.items()}, params, 0.1)

    def row(label: str, contender: Contender) -> list[str]:
        sizes = (f"{size / 1e6:.1f}" for size in (saved[label], contender.temporary_bytes))
        return [label, format_milliseconds(contender), *sizes]

    print_table(
        f"{name} transformer, {optax.tree.size(params):,} params, {ROWS * CONTEXT} tokens a step",
        ("Contender", "ms: median (quartiles)", "Saved for backward, MB", "Temporaries, MB"),
        (row(*entry) for entry in contenders.items()),
    )
    results = []
    for dtype in "bfloat16", "float16":
        ours, theirs = f"{dtype}, autocast", f"{dtype}, by hand"
        slowdown = compare_times(contenders[ours], contenders[theirs])
        results += [
            Result(f"{name}, {ours}: step time over casting by hand", slowdown, at_most=1.1),
            Result(
                f"{name}, {ours}: saved bytes over fp32", saved[ours] / saved["fp32"], at_most=0.65
            ),
        ]
    return results


def count_saved_bytes(loss: Loss, params: Any, batch: jax.Array) -> int:
    """Counts all that the backward pass keeps, with the weights, and each array once."""
    traced: Any = jax.make_jaxpr(lambda p, rows: jax.vjp(lambda p: loss(p, rows), p)[1])
    residuals = {id(var): var.aval for var in traced(params, batch).jaxpr.outvars}
    return sum(aval.size * aval.dtype.itemsize for aval in residuals.values())


def time_tracing(
    name: str, build: Callable[[int], Model], batch: jax.Array, rounds: int
) -> list[Result]:
    samples: dict[tuple[str, int], list[float]] = {}
    models = {depth: build(depth) for depth in DEPTHS}
    shapes = {depth: jax.eval_shape(model.init) for depth, model in models.items()}
    for _ in range(max(rounds // 5, 1)):
        for depth, model in models.items():
            plain = model.loss(jnp.float32)
            for label, loss in ("fp32", plain), ("autocast", ampgrad.autocast(plain)):
                seconds = _time_one_trace(loss, shapes[depth], batch)
                samples.setdefault((label, depth), []).append(seconds)
    seconds = {key: statistics.median(values) for key, values in samples.items()}
    print_table(
        f"{name} transformer, tracing value_and_grad with empty caches",
        ("Contender", *(f"{depth} layers, s" for depth in DEPTHS)),
        ([label, *(f"{seconds[label, d]:.2f}" for d in DEPTHS)] for label in ("fp32", "autocast")),
    )
    few, many = DEPTHS
    growth = seconds["autocast", many] / many / (seconds["autocast", few] / few)
    return [
        *(
            Result(
                f"{name}, autocast: tracing time over fp32, {depth} layers",
                seconds["autocast", depth] / seconds["fp32", depth],
                at_most=2,
            )
            for depth in DEPTHS
        ),
        Result(f"{name}, autocast: tracing time per layer, {many} over {few}", growth, at_most=1),
    ]


def _time_one_trace(loss: Loss, params: Any, batch: jax.Array) -> float:
    jax.clear_caches()
    gc.collect()
    start = time.perf_counter()
    jax.jit(jax.value_and_grad(loss)).trace(params, batch)
    return time.perf_counter() - start
