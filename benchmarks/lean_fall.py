"""The fall in held-out loss with 8- and 4-bit state, over that with fp32 state and masters.

These are the runs in which coarse rounding shows most: tiny steps, and rare tokens beside frequent
ones. All have bf16 params, and the loss is that of their masters.

One trains DistilGPT2's last block for 100 steps. The other trains a table of 4,096 words and an
output layer to predict the next word, for 500 steps. The texts are English and Python source.
"""

import collections
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ampgrad
from benchmarks.common import gpt2, texts
from benchmarks.common.formats import format_range
from benchmarks.common.training import Loop
from benchmarks.report import Result, print_table
from benchmarks.steps import LEAN_STORAGES, make_lean
from benchmarks.tasks import Task

MARGINS = {8: 0.02, 4: 0.05}


def compare_low_rate(rounds: int, steps: int = 100) -> list[Result]:
    return _compare(lambda text: _prepare_last_block(text, steps), rounds)


def compare_zipf(rounds: int, steps: int = 500) -> list[Result]:
    return _compare(lambda text: _prepare_next_word(text, steps), rounds)


def _prepare_last_block(text: str, steps: int, rows: int = 4, length: int = 32) -> Task:
    """Prepares the last block, choosing among the text's own tokens to spare most logits."""
    model, tokenizer = gpt2.load("distilbert/distilgpt2")
    tokens = np.array(tokenizer.encode(text[:300_000]).ids)[: 768 * (length + 1)]
    tokens = tokens[: len(tokens) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    used, labels = np.unique(tokens, return_inverse=True)
    *frozen, last = model.h
    norm, head = model.ln_f, model.wte(jnp.array(used))

    @jax.jit
    def through(blocks: list[gpt2.Block], x: jax.Array) -> jax.Array:
        for block in blocks:
            x = block(x)
        return x

    embedded = model.wte(jnp.array(tokens[:, :-1])) + model.wpe(jnp.arange(length))
    inputs = np.concatenate([through(frozen, x) for x in np.array_split(embedded, 12)])
    targets, count = labels.reshape(tokens.shape)[:, 1:], len(tokens) * 5 // 6

    def loss(block: gpt2.Block, batch: Any, _: None) -> jax.Array:
        logits = norm(block(batch[0])) @ head.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def batches(seed: int) -> Any:
        chosen = np.random.default_rng(seed).integers(count, size=(steps, rows))
        return inputs[chosen], targets[chosen]

    held_out = [(inputs[count:], targets[count:])]
    return Task("DistilGPT2 at 1e-6", lambda _: last, loss, batches, held_out, steps, 1e-6)


def _prepare_next_word(
    text: str, steps: int, size: int = 4096, width: int = 64, rows: int = 256
) -> Task:
    """Prepares a narrow table and an output layer, for the text's most frequent words and signs."""
    words = re.findall(r"\w+|\S", text[:2_000_000])
    ranks = {x: rank for rank, (x, _) in enumerate(collections.Counter(words).most_common(size))}
    tokens = np.array([ranks[word] for word in words if word in ranks])
    pairs = np.random.default_rng(0).permutation(np.stack([tokens[:-1], tokens[1:]], axis=1))
    held_out, training = np.split(pairs, [4096])

    def init(seed: int) -> Any:
        table, head = 0.1 * np.random.default_rng(seed).standard_normal((2, size, width))
        return {"table": jnp.array(table), "head": jnp.array(head.T), "bias": jnp.zeros(size)}

    def loss(params: Any, pairs: jax.Array, _: None) -> jax.Array:
        logits = params["table"][pairs[:, 0]] @ params["head"] + params["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, pairs[:, 1]).mean()

    def batches(seed: int) -> Any:
        return np.random.default_rng(seed).choice(training, (steps, rows))

    return Task("A table of words", init, loss, batches, [held_out], steps, 3e-3)


def _compare(make: Callable[[str], Task], rounds: int) -> list[Result]:
    results, rows, title = [], [], ""
    for name in texts.NAMES:
        task = make(texts.read(name))
        title, falls = task.title, _measure_falls(task, range(max(rounds // 5, 1)))
        ratios = {bits: falls[bits] / falls[32] for bits in LEAN_STORAGES}
        rows.append(
            [
                name,
                format_range(falls[32], ".4f"),
                *(format_range(x - 1, "+.2%") for x in ratios.values()),
            ]
        )
        results += [
            Result(
                f"{title}, {name}, {bits} bits: fall in loss over fp32 state's",
                x.mean(),
                at_least=1 - MARGINS[bits],
                at_most=1 + MARGINS[bits],
                decimals=4,
            )
            for bits, x in ratios.items()
        ]
    header = "Text", "Fall with fp32 state", *(f"{bits} bits" for bits in LEAN_STORAGES)
    print_table(f"{title}: mean (range)", header, rows)
    return results


def _measure_falls(task: Task, seeds: range) -> dict[int, np.ndarray]:
    """Measures the fall in held-out loss, by the bits of the state, for each seed."""
    adamw = optax.adamw(task.rate, weight_decay=0.01)

    def fall(bits: int, seed: int) -> float:
        tx = ampgrad.mixed_precision(adamw) if bits == 32 else make_lean(adamw, bits, seed)
        loop = Loop(task.compute_wide_loss, lambda _: tx)
        params, opt_state = task.train_alone(loop, seed, {}, jnp.bfloat16)
        before = task.evaluate(optax.tree.cast(task.init(seed), jnp.bfloat16))
        return before - task.evaluate(ampgrad.master_params(opt_state, params))

    return {bits: np.array([fall(bits, seed) for seed in seeds]) for bits in (32, *LEAN_STORAGES)}
