"""Held-out loss with 8- and 4-bit state, over that of plain fp32 Optax with the same settings.

torchao's 8-bit AdamW joins if it is installed. It gets fp32 params, and the same gradient function.
"""

import importlib
import importlib.util
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ampgrad.demo.model import LanguageModel
from benchmarks import tasks
from benchmarks.report import Result, print_table
from benchmarks.steps import LEAN_STORAGES, by_apply_gradients, lean
from notebooks.lab import optimizers
from notebooks.lab.formats import spread

TARGETS = {"8 bits": 1.003, "4 bits": 1.015}
DECAY = 0.01
# Each with its share of AdamW's rate. Muon scales its updates to the size of AdamW's.
OPTIMIZERS: dict[str, tuple[Callable[[Any], Any], float]] = {
    "AdamW": (lambda rate: optax.adamw(rate, weight_decay=DECAY), 1),
    "Lion": (lambda rate: optax.lion(rate, weight_decay=DECAY), 0.15),
    "Muon": (lambda rate: optax.contrib.muon(rate, weight_decay=DECAY, consistent_rms=0.2), 1),
}

Train = Callable[[Any, Iterable[Any], int], Any]  # From the params, the batches and the seed.


def from_scratch(rounds: int, steps: int = 2000) -> list[Result]:
    return _compare(tasks.from_scratch(LanguageModel(), steps, 6e-3), rounds)


def fine_tuning(rounds: int, steps: int = 48) -> list[Result]:
    return _compare(tasks.fine_tuning(steps), rounds)


def _compare(task: tasks.Task, rounds: int) -> list[Result]:
    @jax.jit
    @jax.grad
    def differentiated(params: Any, batch: Any, frozen: Any) -> jax.Array:
        """Params and gradients may be bf16. The model computes in fp32, as is fastest on a CPU."""
        return task.loss(optax.tree.cast(params, jnp.float32), batch, frozen)

    def gradients(params: Any, batch: Any) -> Any:
        return differentiated(params, batch, task.frozen)

    def by_step(batches: Any) -> list[Any]:
        return [jax.tree.map(operator.itemgetter(step), batches) for step in range(task.steps)]

    held_out_loss = task.held_out_loss
    batches = [by_step(task.batches(seed)) for seed in range(max(rounds // 5, 1))]
    results = []
    for name, (optimizer, share) in OPTIMIZERS.items():
        rate = optimizers.cosine(task.rate * share, task.steps)
        inner = optax.chain(optax.clip_by_global_norm(1.0), optimizer(rate))
        ways = {"fp32": _trainer(lambda _, inner=inner: inner, gradients, jnp.float32)}
        for bits in LEAN_STORAGES:
            ways[f"{bits} bits"] = _trainer(
                lambda seed, inner=inner, bits=bits: lean(inner, bits, seed=seed), gradients
            )
        if name == "AdamW" and importlib.util.find_spec("torchao"):
            ways["torchao, 8 bits"] = _torchao(rate, gradients)
        losses = {
            way: np.array([held_out_loss(train(task.init(i), x, i)) for i, x in enumerate(batches)])
            for way, train in ways.items()
        }
        print_table(
            f"{task.title}, {name}: held-out loss, from {held_out_loss(task.init(0)):.3f}",
            ("State", "Mean (range)", "Over fp32's"),
            ([way, spread(x), spread(x / losses["fp32"] - 1, "+.2%")] for way, x in losses.items()),
        )
        results += [
            Result(
                f"{task.title}, {name}, {way}: loss over fp32's",
                losses[way].mean() / losses["fp32"].mean(),
                at_most=TARGETS.get(way),
                decimals=4,
            )
            for way in list(ways)[1:]
        ]
    return results


def _trainer(make: Callable[[Any], Any], gradients: Any, dtype: Any = jnp.bfloat16) -> Train:
    step = jax.jit(by_apply_gradients(make(0)))  # The seed is in the state.

    def train(params: Any, batches: Iterable[Any], seed: int) -> Any:
        params = optax.tree.cast(params, dtype)
        state = params, make(seed).init(params)
        for batch in batches:
            state = step(state, gradients(state[0], batch))
        return state[0]

    return train


def _torchao(rate: Any, gradients: Any) -> Train:
    torch, optim = map(importlib.import_module, ("torch", "torchao.optim"))

    def train(params: Any, batches: Iterable[Any], seed: int) -> Any:
        leaves, structure = jax.tree.flatten(params)
        tensors = [torch.tensor(np.asarray(leaf), requires_grad=True) for leaf in leaves]
        optimizer = optim.AdamW8bit(tensors, weight_decay=DECAY)
        for step, batch in enumerate(batches):
            grads = jax.tree.leaves(gradients(params, batch))
            for tensor, grad in zip(tensors, grads, strict=True):
                tensor.grad = torch.tensor(np.asarray(grad))
            torch.nn.utils.clip_grad_norm_(tensors, 1.0)
            optimizer.param_groups[0]["lr"].fill_(float(rate(step)))
            optimizer.step()
            params = structure.unflatten(jnp.array(x.detach().numpy()) for x in tensors)
        return params

    return train
