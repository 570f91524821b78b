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
from benchmarks.common import texts
from benchmarks.common.optimizers import make_adamw
from benchmarks.common.training import AXIS, Loop
from benchmarks.common.tuning import Setting
from benchmarks.replica_methods import Method

ROWS_PER_REPLICA = 8


class Training:
    def __init__(self, method: Method, model: LanguageModel, text: str, held_out: int) -> None:
        self.method, self._model = method, model
        self._corpus = Corpus(texts.read(text), model.context)
        self._held_out = self._corpus.held_out(held_out)
        self.mesh = jax.make_mesh((jax.device_count(),), (AXIS,), (AxisType.Auto,))
        self.params = optax.tree.size(jax.eval_shape(lambda: model.init(0)))
        self._loop = Loop(
            lambda params, rows, _: model.loss(params, rows),
            lambda setting: method.wrap(make_adamw(setting["rate"]), setting),
            self.mesh.size,
            self.mesh,
            direct=False,
            scales_loss=True,
            averages_gradients=method.reduces_each_micro_batch,
        )
        self._everywhere = jax.NamedSharding(self.mesh, jax.P())

    def start(self, setting: Setting, seed: int) -> None:
        self._seed, self.micro_batches = seed, 0
        state = self._loop.start(_initial_params(self._model, seed), setting)
        self._state = jax.block_until_ready(state)
        # Placed once, so that no timed call has to transfer them.
        constants = jax.tree.map(jnp.asarray, (setting, None, 0))
        self._constants = jax.device_put(constants, self._everywhere)

    def advance(self, micro_batches: int) -> None:
        """Makes one call for each micro-batch, as a training program would, and waits for all."""
        for _ in range(micro_batches):
            self._state, _ = self._loop.advance(self._state, self._draw_rows(), *self._constants)
            self.micro_batches += 1
        jax.block_until_ready(self._state)

    def count_exchanges(self) -> int:
        if self.method.reduces_each_micro_batch:
            return self.micro_batches
        report = ampgrad.metrics(self._state[1])
        return int(report.get("syncs", report["windows"]).addressable_data(0)[0])

    def fetch_shared_params(self) -> Any:
        """Fetches the anchor, or else the replicas' mean, which costs one more exchange."""
        params, opt_state = self._state
        if "outer rate" in self.method.grid:
            params = ampgrad.anchor_params(opt_state, params)
        elif "period" in self.method.grid:
            return jax.device_get(_compile_mean(self._everywhere)(params))
        return jax.tree.map(lambda x: np.asarray(x.addressable_data(0))[0], params)

    def evaluate(self, params: Any) -> float:
        return float(_loss(self._model, params, self._held_out))

    def _draw_rows(self) -> optax.ArrayTree:
        rows = ROWS_PER_REPLICA * self.mesh.size
        batch = self._corpus.batch(rows, seed=self._seed, index=self.micro_batches)
        return ampgrad.split_batch(
            batch.reshape(self.mesh.size, ROWS_PER_REPLICA, -1), self.mesh, AXIS
        )


_initial_params = jax.jit(LanguageModel.init, static_argnums=0)
_loss = jax.jit(LanguageModel.loss, static_argnums=0)


@functools.cache
def _compile_mean(sharding: jax.NamedSharding) -> Callable[[Any], Any]:
    """Compiles the mean as one all-reduce. `unreplicate` would send four times as much."""
    return jax.jit(lambda tree: jax.tree.map(lambda x: x.mean(0), tree), out_shardings=sharding)
