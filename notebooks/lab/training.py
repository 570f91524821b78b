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

from . import devices, traffic
from .data import PADDING, Data
from .devices import AXIS
from .study import Run, Train
from .tuning import Setting


def token_count(rows: Any) -> Any:
    return (rows[..., 1:] != PADDING).sum()


def token_loss(model: LanguageModel, params: Params, rows: jax.Array) -> jax.Array:
    """The mean cross-entropy of the targets that are not padding, in nats."""
    logits, targets = model.logits(params, rows[:, :-1]), rows[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses.mean(where=targets != PADDING)


def replica_mean(opt_state: Any, params: Params) -> Params:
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
    evaluated: Callable[[Any, Params], Params] = replica_mean  # From `opt_state` and `params`.

    def __post_init__(self) -> None:
        if self.steps % self.evaluations:
            raise ValueError(
                f"steps={self.steps} must be a multiple of evaluations={self.evaluations}."
            )

    def on(self, data: Data) -> Train:
        """Remembers its runs, so that several studies can share them."""
        run = functools.cache(lambda items, seed: self._run(data, dict(items), seed))
        return lambda setting, seed: run(tuple(sorted(setting.items())), seed)

    def exchange_bytes(self, data: Data, setting: Setting) -> float:
        """What a replica sends in one all-reduce or one whole period, from the compiled step."""
        arguments = self._start(setting, 0, on_mesh=True), self._stretches(data, 0)[0], setting
        return traffic.bytes_sent(self._on_mesh.lower(*arguments).compile(), self.replicas)

    def _run(self, data: Data, setting: Setting, seed: int) -> Run:
        on_mesh = devices.enough_for(self.replicas)
        advance = self._on_mesh if on_mesh else self._on_one_device
        state = self._start(setting, seed, on_mesh)
        params, losses, metrics = None, [], []
        for rows in self._stretches(data, seed):
            state, reports = advance(state, rows, setting)
            params = jax.device_get(self._evaluated_params(state))
            losses.append(float(_loss(self.model, params, data.held_out)))
            metrics.append(jax.device_get(reports))
        return Run(
            np.linspace(0, self.steps, self.evaluations + 1, dtype=int)[1:],
            np.array(losses),
            jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[0], *metrics),
            params,
        )

    def _start(self, setting: Setting, seed: int, on_mesh: bool) -> Any:
        state = self._initial_state(_initial_params(self.model, seed), setting)
        if on_mesh:
            return ampgrad.replicate(state, devices.mesh(self.replicas), AXIS)
        return jax.tree.map(lambda x: jnp.stack([x] * self.replicas), state)

    def _stretches(self, data: Data, seed: int) -> list[np.ndarray]:
        rows = data.draw(seed, (self.steps, self.replicas, self.rows))
        return np.split(rows.swapaxes(0, 1), self.evaluations, axis=1)

    def _advance(self, state: Any, stretch: jax.Array, setting: Setting) -> Any:
        tx = optax.with_extra_args_support(self.optimizer(setting))
        factor = self.loss_factor(setting) if self.loss_factor else 1

        def loss_fn(params: Params, rows: jax.Array) -> jax.Array:
            return factor * token_loss(self.model, params, rows)

        def step(state: Any, rows: jax.Array) -> Any:
            params, opt_state = state
            if "loss_scale" in ampgrad.metrics(opt_state):
                loss, grads = ampgrad.value_and_grad(loss_fn, opt_state)(params, rows)
            else:
                loss, grads = jax.value_and_grad(loss_fn)(params, rows)
            weight = {"weight": token_count(rows)} if self.weighted else {}
            if self.direct:
                state = ampgrad.apply_gradients(tx, grads, opt_state, params, value=loss, **weight)
                return state, ampgrad.metrics(state[1])
            updates, opt_state = tx.update(grads, opt_state, params, value=loss, **weight)
            return (optax.apply_updates(params, updates), opt_state), ampgrad.metrics(opt_state)

        return jax.lax.scan(step, state, stretch)

    @functools.cached_property
    def _on_mesh(self) -> Any:
        mesh = devices.mesh(self.replicas)
        return _compiled(ampgrad.per_replica(self._advance, mesh, AXIS, in_axes=(0, 0, None)))

    @functools.cached_property
    def _on_one_device(self) -> Any:
        return _compiled(jax.vmap(self._advance, (0, 0, None), axis_name=AXIS))

    @functools.cached_property
    def _initial_state(self) -> Any:
        def initial_state(params: Params, setting: Setting) -> Any:
            cast = optax.tree.cast(params, self.dtype)
            return cast, self.optimizer(setting).init(cast)

        return jax.jit(initial_state)

    @functools.cached_property
    def _evaluated_params(self) -> Any:
        """In fp32, so that evaluation is the same whatever the training used."""
        return jax.jit(lambda state: optax.tree.cast(self.evaluated(state[1], state[0]), "float32"))


_compiled = functools.partial(jax.jit, donate_argnums=0, compiler_options=devices.STRICT_ROUNDING)
_initial_params = jax.jit(LanguageModel.init, static_argnums=0)
_loss = jax.jit(token_loss, static_argnums=0)
