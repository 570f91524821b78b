"""What the benchmarks of loss train: a small model from scratch, or part of a pretrained one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ampgrad.demo.data import Corpus
from ampgrad.demo.model import LanguageModel
from benchmarks.common import gpt2, texts
from benchmarks.common.training import Loop, State
from benchmarks.common.tuning import Setting


class Task(NamedTuple):
    title: str
    init: Callable[[int], Any]
    loss: Callable[[Any, Any, Any], jax.Array]  # Of the params, a batch and `frozen`.
    batches: Callable[[int], Any]  # For a seed, arrays with the leading axes (steps, rows).
    held_out: list[Any]
    steps: int
    rate: float  # A good highest rate for AdamW.
    frozen: Any = None

    def evaluate(self, params: Any) -> float:
        wide = optax.tree.cast(params, jnp.float32)
        return float(np.mean([_evaluate(self.loss, wide, x, self.frozen) for x in self.held_out]))

    def deal(self, seed: int, replicas: int) -> Any:
        """Shares each batch's rows among the replicas, as `Loop.train` takes them."""
        batches = _draw(self.batches, seed)
        return jax.tree.map(lambda x: x.reshape(len(x), replicas, -1, *x.shape[2:]), batches)

    def train_alone(self, loop: Loop, seed: int, setting: Setting, dtype: Any) -> State:
        """Trains one replica whose params have this dtype, and returns its last state."""
        params = optax.tree.cast(self.init(seed), dtype)
        state = loop.train_to_end(params, self.deal(seed, 1), setting, self.steps, self.frozen)
        return jax.tree.map(lambda x: x[0], state)

    def compute_wide_loss(self, params: Any, batch: Any, frozen: Any) -> jax.Array:
        """Computes the loss in fp32, as is fastest on a CPU, whatever the params' dtype."""
        return self.loss(optax.tree.cast(params, jnp.float32), batch, frozen)


def prepare_from_scratch(
    model: LanguageModel,
    steps: int,
    rate: float,
    rows: int = 16,
    held_out: int = 4096,
    text: str = "Python",
) -> Task:
    corpus = Corpus(texts.read(text), model.context)

    def batches(seed: int) -> np.ndarray:
        return np.stack([corpus.batch(rows, seed=seed, index=index) for index in range(steps)])

    def loss(params: Any, batch: jax.Array, _: None) -> jax.Array:
        return model.loss(params, batch)

    init, tests = jax.jit(model.init), [corpus.held_out(held_out)]
    return Task(f"From scratch on {text}", init, loss, batches, tests, steps, rate)


def prepare_fine_tuning(steps: int, trained_blocks: int = 2) -> Task:
    """Prepares DistilGPT2's last blocks. What the frozen ones make of a batch is computed once."""
    model, tokenizer = gpt2.load("distilbert/distilgpt2")
    tokens = np.array(tokenizer.encode(texts.read("English")).ids)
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


@functools.lru_cache(maxsize=8)
def _draw(batches: Callable[[int], Any], seed: int) -> Any:
    return batches(seed)


@jax.jit(static_argnums=0)
def _evaluate(loss: Any, *args: Any) -> jax.Array:
    return loss(*args)
