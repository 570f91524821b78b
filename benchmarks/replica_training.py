"""Trains the demo's model with one method, on every device. It compiles once for all settings."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType

import ampgrad
from ampgrad.demo.data import Corpus
from ampgrad.demo.model import LanguageModel
from ampgrad.demo.text import bundled_text
from benchmarks.replica_methods import AXIS, Method
from notebooks.lab.optimizers import adamw
from notebooks.lab.traffic import bytes_sent
from notebooks.lab.tuning import Setting

ROWS_PER_REPLICA = 8


class Training:
    def __init__(self, method: Method, model: LanguageModel, held_out: int) -> None:
        self.method, self._model = method, model
        self._corpus = Corpus(bundled_text(), model.context)
        self._held_out = self._corpus.held_out(held_out)
        self.mesh = jax.make_mesh((jax.device_count(),), (AXIS,), (AxisType.Auto,))
        self.params = optax.tree.size(jax.eval_shape(lambda: model.init(0)))
        step = ampgrad.per_replica(self._step, self.mesh, AXIS, in_axes=(0, 0, None))
        self._compiled = jax.jit(step, donate_argnums=0)
        self._everywhere = jax.NamedSharding(self.mesh, jax.P())

    def start(self, setting: Setting, seed: int) -> None:
        self._seed, self.micro_batches = seed, 0
        setting = jax.tree.map(jnp.asarray, setting)
        self._setting = jax.device_put(setting, self._everywhere)
        params = _initial_params(self._model, seed)
        state = params, self._optimizer(setting).init(params)
        self._state = jax.block_until_ready(ampgrad.replicate(state, self.mesh, AXIS))

    def advance(self, micro_batches: int) -> None:
        for _ in range(micro_batches):
            self._state = self._compiled(self._state, self._next_rows(), self._setting)
            self.micro_batches += 1
        jax.block_until_ready(self._state)

    def exchanges(self) -> int:
        if self.method.reduces_each_micro_batch:
            return self.micro_batches
        report = ampgrad.metrics(self._state[1])
        return int(report.get("syncs", report["windows"]).addressable_data(0)[0])

    def exchange_bytes(self) -> float:
        program = self._compiled.lower(self._state, self._next_rows(), self._setting).compile()
        return bytes_sent(program, self.mesh.size)

    def shared_params(self) -> Any:
        """The anchor, or else the replicas' mean, which costs local SGD one more exchange."""
        params, opt_state = self._state
        if "outer rate" in self.method.grid:
            params = ampgrad.anchor_params(opt_state, params)
        elif "period" in self.method.grid:
            return jax.device_get(_mean(self._everywhere)(params))
        return jax.tree.map(lambda x: np.asarray(x.addressable_data(0))[0], params)

    def held_out_loss(self, params: Any) -> float:
        return float(_loss(self._model, params, self._held_out))

    def _next_rows(self) -> optax.ArrayTree:
        rows = ROWS_PER_REPLICA * self.mesh.size
        batch = self._corpus.batch(rows, seed=self._seed, index=self.micro_batches)
        return ampgrad.split_batch(batch, self.mesh, AXIS)

    def _optimizer(self, setting: Setting) -> Any:
        return self.method.wrap(adamw(setting["rate"]), setting)

    def _step(self, state: Any, rows: jax.Array, setting: Setting) -> Any:
        params, opt_state = state
        loss, grads = ampgrad.value_and_grad(self._model.loss, opt_state)(params, rows)
        if self.method.reduces_each_micro_batch:
            grads = jax.lax.pmean(grads, AXIS)
        updates, opt_state = self._optimizer(setting).update(grads, opt_state, params, value=loss)
        return optax.apply_updates(params, updates), opt_state


_initial_params = jax.jit(LanguageModel.init, static_argnums=0)
_loss = jax.jit(LanguageModel.loss, static_argnums=0)


@functools.cache
def _mean(sharding: jax.NamedSharding) -> Callable[[Any], Any]:
    return jax.jit(ampgrad.unreplicate, out_shardings=sharding)
