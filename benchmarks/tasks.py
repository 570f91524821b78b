"""What the benchmarks of loss train: a small model from scratch, or a pretrained one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ampgrad.demo.data import Corpus
from ampgrad.demo.model import LanguageModel
from benchmarks.common import gpt2, llama, texts
from benchmarks.common.training import Loop, State
from benchmarks.common.tuning import Setting
from benchmarks.window.model import Size
from benchmarks.window.models import llama as window_llama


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


def prepare_fine_tuning(steps: int, trained_blocks: int = 2, text: str = "English") -> Task:
    """Prepares DistilGPT2's last blocks. What the frozen ones make of a batch is computed once."""
    model, tokenizer = gpt2.load("distilbert/distilgpt2")
    training, held_out = _cut_rows(tokenizer.encode(texts.read(text)).ids, 33)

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

    tests = prepared(held_out, 4)
    blocks, head = list(model.h)[-trained_blocks:], (model.ln_f, model.wte)
    return Task(f"Fine-tuning on {text}", lambda _: blocks, loss, batches, tests, steps, 5e-4, head)


def prepare_llama(steps: int, text: str) -> Task:
    """Prepares all layers of SmolLM2-135M, with the table frozen. The model computes in bf16."""
    config, weights, tokenizer = llama.load("HuggingFaceTB/SmolLM2-135M")
    head = config["hidden_size"] // config["num_attention_heads"]
    layers = {name: jnp.asarray(x, jnp.float32) for name, x in weights.pop("layers").items()}
    layers["out"] = layers.pop("o")
    training, held_out = _cut_rows(tokenizer.encode(texts.read(text)).ids, 65)

    def rotate(x: jax.Array) -> jax.Array:
        frequencies = config["rope_theta"] ** -(np.arange(0, head, 2) / head)
        angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
        turned = jnp.roll(x, head // 2, -1) * np.repeat([-1, 1], head // 2)
        cos, sin = (jnp.tile(fn(angles), 2) for fn in (jnp.cos, jnp.sin))
        return (x * cos + turned * sin).astype(x.dtype)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, is_causal: bool) -> jax.Array:
        return jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=is_causal)

    size = Size(config["hidden_size"], config["num_hidden_layers"], 0, 0, 64, head=head)
    model = window_llama.build(size, attend, jax.make_mesh((1,), ("data",)), is_tied=True)

    def loss(layers: Any, rows: jax.Array, frozen: Any) -> jax.Array:
        batch = {"inputs": rows[:, :-1], "labels": rows[:, 1:]}
        return model.loss(frozen | {"layers": layers}, batch, jax.random.key(0))

    def batches(seed: int) -> np.ndarray:
        return np.random.default_rng(seed).permutation(training)[: 2 * steps].reshape(steps, 2, -1)

    title, tests = f"SmolLM2 on {text}", np.split(held_out, 8)
    return Task(title, lambda _: layers, loss, batches, tests, steps, 4e-5, jax.device_put(weights))


def _cut_rows(ids: list[int], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows to train on, and 64 rows from the text's last tenth."""
    rows = np.reshape(ids[: len(ids) // length * length], (-1, length))
    training, held_out = np.split(rows, [len(rows) * 9 // 10])
    return training, held_out[np.linspace(0, len(held_out) - 1, 64).astype(int)]


@functools.lru_cache(maxsize=8)
def _draw(batches: Callable[[int], Any], seed: int) -> Any:
    return batches(seed)


@jax.jit(static_argnums=0)
def _evaluate(loss: Any, *args: Any) -> jax.Array:
    return loss(*args)
