"""Held-out loss with 8- and 4-bit state, over that of plain fp32 Optax with the same settings.

torchao's 8-bit AdamW joins if it is installed. It gets fp32 params, and the same gradient function.

From scratch, the demo's model takes 2,000 steps. Lion's and Muon's momenta keep 8 bits under
`bits=4`, since those optimizers magnify weak directions, which at 4 bits are mostly noise.
"""

import functools
import importlib
import importlib.util
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ampgrad.demo.model import LanguageModel
from benchmarks import tasks
from benchmarks.common import optimizers, texts
from benchmarks.common.formats import format_range
from benchmarks.common.training import Loop
from benchmarks.report import Result, print_table
from benchmarks.steps import LEAN_STORAGES, make_lean

TARGETS = {"8 bits": 1.003, "4 bits": 1.015}
DECAY = 0.01
# Each with its share of AdamW's rate. Muon scales its updates to the size of AdamW's.
OPTIMIZERS: dict[str, tuple[Callable[[Any], Any], float]] = {
    "AdamW": (lambda rate: optax.adamw(rate, weight_decay=DECAY), 1),
    "Lion": (lambda rate: optax.lion(rate, weight_decay=DECAY), 0.15),
    "Muon": (lambda rate: optax.contrib.muon(rate, weight_decay=DECAY, consistent_rms=0.2), 1),
}

Train = Callable[[int], Any]  # From a seed to the trained params.


def compare_from_scratch(rounds: int, steps: int = 2000) -> list[Result]:
    chosen = (tasks.prepare_from_scratch(LanguageModel(), steps, 6e-3, text=x) for x in texts.NAMES)
    return [result for task in chosen for result in _compare(task, rounds)]


def compare_fine_tuning(rounds: int, steps: int = 48) -> list[Result]:
    return _compare(tasks.prepare_fine_tuning(steps), rounds)


def _compare(task: tasks.Task, rounds: int) -> list[Result]:
    results, seeds = [], range(max(rounds // 5, 1))
    for name, (optimizer, share) in OPTIMIZERS.items():
        rate = optimizers.make_cosine(task.rate * share, task.steps)
        inner = optax.chain(optax.clip_by_global_norm(1.0), optimizer(rate))
        ways = {"fp32": _prepare(task, inner, 32)}
        ways |= {f"{bits} bits": _prepare(task, inner, bits) for bits in LEAN_STORAGES}
        if name == "AdamW" and importlib.util.find_spec("torchao"):
            ways["torchao, 8 bits"] = functools.partial(_train_with_torchao, task, rate)
        losses = {
            way: np.array([task.evaluate(train(seed)) for seed in seeds])
            for way, train in ways.items()
        }
        print_table(
            f"{task.title}, {name}: held-out loss, from {task.evaluate(task.init(0)):.3f}",
            ("State", "Mean (range)", "Over fp32's"),
            (
                [way, format_range(x), format_range(x / losses["fp32"] - 1, "+.2%")]
                for way, x in losses.items()
            ),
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


def _prepare(task: tasks.Task, inner: Any, bits: int) -> Train:
    """Makes a run with plain fp32 Optax, or with fewer bits, bf16 params and lean state."""
    if bits == 32:
        loop, dtype = Loop(task.compute_wide_loss, lambda _: inner), jnp.float32
    else:
        loop, dtype = (
            Loop(task.compute_wide_loss, lambda x: make_lean(inner, bits, **x)),
            jnp.bfloat16,
        )
    return lambda seed: task.train_alone(loop, seed, {"seed": seed}, dtype)[0]


def _train_with_torchao(task: tasks.Task, rate: Any, seed: int) -> Any:
    torch, optim = map(importlib.import_module, ("torch", "torchao.optim"))
    params, batches = task.init(seed), task.batches(seed)
    differentiate = jax.jit(jax.grad(task.compute_wide_loss))
    leaves, structure = jax.tree.flatten(params)
    tensors = [torch.tensor(np.asarray(leaf), requires_grad=True) for leaf in leaves]
    optimizer = optim.AdamW8bit(tensors, weight_decay=DECAY)
    for step in range(task.steps):
        grads = differentiate(params, jax.tree.map(operator.itemgetter(step), batches), task.frozen)
        for tensor, grad in zip(tensors, jax.tree.leaves(grads), strict=True):
            tensor.grad = torch.tensor(np.asarray(grad))
        torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        optimizer.param_groups[0]["lr"].fill_(float(rate(step)))
        optimizer.step()
        params = structure.unflatten(jnp.array(x.detach().numpy()) for x in tensors)
    return params
