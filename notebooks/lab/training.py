"""Trains the demo's model with any optimizer, on one replica or several."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ampgrad
from ampgrad.demo.model import LanguageModel, Params
from benchmarks.common.training import Loop
from benchmarks.common.tuning import Setting

from . import devices
from .data import PADDING, Data
from .study import Run, Train


def count_tokens(rows: Any) -> Any:
    return (rows[..., 1:] != PADDING).sum()


def compute_token_loss(model: LanguageModel, params: Params, rows: jax.Array) -> jax.Array:
    """Computes the mean cross-entropy of the targets that are not padding, in nats."""
    logits, targets = model.logits(params, rows[:, :-1]), rows[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses.mean(where=targets != PADDING)


def average_replicas(opt_state: Any, params: Params) -> Params:
    return ampgrad.unreplicate(params)


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """Compiles once: `optimizer` gets the setting as traced values.

    With fewer accelerators than replicas, the replicas share one, under `vmap`.
    """

    model: LanguageModel
    optimizer: Callable[[Setting], Any]
    steps: int
    rows: int
    replicas: int = 1
    dtype: Any = jnp.float32
    evaluations: int = 16
    loss_factor: Callable[[Setting], Any] | None = None  # Multiplies the loss.
    weighted: bool = False  # Gives `update` the token count as `weight`.
    direct: bool = False  # Steps with `apply_gradients`.
    evaluated: Callable[[Any, Params], Params] = average_replicas  # From `opt_state` and `params`.

    def __post_init__(self) -> None:
        if self.steps % self.evaluations:
            raise ValueError(
                f"steps={self.steps} must be a multiple of evaluations={self.evaluations}."
            )

    def on(self, data: Data) -> Train:
        """Binds the data. Runs are remembered, so that several studies can share them."""
        run = functools.cache(lambda items, seed: self._run(data, dict(items), seed))
        return lambda setting, seed: run(tuple(sorted(setting.items())), seed)

    def count_exchange_bytes(self, data: Data, setting: Setting) -> float:
        """Counts what a replica sends in one all-reduce or one whole period, as compiled."""
        loop = dataclasses.replace(self._loop, mesh=devices.make_mesh(self.replicas))
        rows = data.draw(0, (self.steps // self.evaluations, self.replicas, self.rows))
        state = loop.start(self._init(0), setting)
        return loop.count_bytes(state, rows.swapaxes(0, 1), setting, setting)

    def _run(self, data: Data, setting: Setting, seed: int) -> Run:
        rows = data.draw(seed, (self.steps, self.replicas, self.rows))
        stretch, params, losses, metrics = self.steps // self.evaluations, None, [], []
        for state, reports in self._loop.train(self._init(seed), rows, setting, stretch, setting):
            params = jax.device_get(self._evaluated_params(state))
            losses.append(float(_loss(self.model, params, data.held_out)))
            metrics.append(jax.device_get(reports))
        return Run(
            np.arange(stretch, self.steps + 1, stretch),
            np.array(losses),
            jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[0], *metrics),
            params,
        )

    def _init(self, seed: int) -> Any:
        return optax.tree.cast(_initial_params(self.model, seed), self.dtype)

    @functools.cached_property
    def _loop(self) -> Loop:
        def compute_loss(params: Params, rows: jax.Array, setting: Setting) -> jax.Array:
            factor = self.loss_factor(setting) if self.loss_factor else 1
            return factor * compute_token_loss(self.model, params, rows)

        mesh = devices.make_mesh(self.replicas) if devices.has_enough_for(self.replicas) else None
        weigh = count_tokens if self.weighted else None
        return Loop(
            compute_loss,
            self.optimizer,
            self.replicas,
            mesh,
            self.direct,
            scales_loss=True,
            weigh=weigh,
        )

    @functools.cached_property
    def _evaluated_params(self) -> Any:
        """Reads the params to evaluate, in fp32, so that every run is evaluated alike."""
        return jax.jit(lambda state: optax.tree.cast(self.evaluated(state[1], state[0]), "float32"))


_initial_params = jax.jit(LanguageModel.init, static_argnums=0)
_loss = jax.jit(compute_token_loss, static_argnums=0)
