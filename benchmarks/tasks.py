"""What the benchmarks of loss train: a small model from scratch, or part of a pretrained one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ampgrad.demo.data import Corpus
from ampgrad.demo.model import LanguageModel
from ampgrad.demo.text import bundled_text
from notebooks.lab import gpt2, texts


class Task(NamedTuple):
    title: str
    init: Callable[[int], Any]
    loss: Callable[[Any, Any, Any], jax.Array]  # Of the params, a batch and `frozen`.
    batches: Callable[[int], Any]  # For a seed, arrays with the leading axes (steps, rows).
    held_out: list[Any]
    steps: int
    rate: float  # A good highest rate for AdamW.
    frozen: Any = None

    def held_out_loss(self, params: Any) -> float:
        wide = optax.tree.cast(params, jnp.float32)
        return float(np.mean([_loss(self.loss, wide, x, self.frozen) for x in self.held_out]))


def from_scratch(
    model: LanguageModel, steps: int, rate: float, rows: int = 16, held_out: int = 4096
) -> Task:
    corpus = Corpus(texts.python_source(), model.context)

    def batches(seed: int) -> np.ndarray:
        return np.stack([corpus.batch(rows, seed=seed, index=index) for index in range(steps)])

    def loss(params: Any, batch: jax.Array, _: None) -> jax.Array:
        return model.loss(params, batch)

    init, tests = jax.jit(model.init), [corpus.held_out(held_out)]
    return Task("From scratch", init, loss, batches, tests, steps, rate)


def fine_tuning(steps: int, trained_blocks: int = 2) -> Task:
    """Trains DistilGPT2's last blocks. What the frozen ones make of a batch is computed once."""
    model, tokenizer = gpt2.load("distilbert/distilgpt2")
    tokens = np.array(tokenizer.encode(bundled_text()).ids)
    rows = tokens[: len(tokens) // 33 * 33].reshape(-1, 33)
    training, held_out = np.split(rows, [len(rows) * 9 // 10])

    @jax.jit
    def through_frozen(model: gpt2.GPT2, rows: jax.Array) -> jax.Array:
        x = model.wte(rows[:, :-1]) + model.wpe(jnp.arange(rows.shape[1] - 1))
        for block in list(model.h)[:-trained_blocks]:
            x = block(x)
        return x

    def prepared(rows: np.ndarray, count: int) -> list[Any]:
        return [(through_frozen(model, x), x[:, 1:]) for x in np.split(rows, count)]

    def loss(trained: list[gpt2.Block], batch: Any, head: Any) -> jax.Array:
        (x, targets), (norm, embedding) = batch, head
        for block in trained:
            x = block(x)
        logits = embedding.attend(norm(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    def batches(seed: int) -> Any:
        chosen = np.random.default_rng(seed).permutation(training)[: 4 * steps]
        return jax.tree.map(lambda *x: np.stack(x), *prepared(chosen, steps))

    tests = prepared(held_out[np.linspace(0, len(held_out) - 1, 64).astype(int)], 4)
    blocks, head = list(model.h)[-trained_blocks:], (model.ln_f, model.wte)
    return Task("Fine-tuning", lambda _: blocks, loss, batches, tests, steps, 5e-4, head)


@jax.jit(static_argnums=0)
def _loss(loss: Any, *args: Any) -> jax.Array:
    return loss(*args)
