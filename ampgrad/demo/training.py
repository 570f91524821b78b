"""The training step, and the state that it advances."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import ampgrad
from ampgrad.demo import DemoError, cluster
from ampgrad.demo.data import Corpus
from ampgrad.demo.model import LanguageModel, Params
from ampgrad.demo.settings import AXIS, Settings, make_loss, make_optimizer, refusals_explained

ROWS_PER_REPLICA = 8
HELD_OUT_ROWS = 256

State = dict[str, Any]  # "params" and "opt_state", each with a replica axis.
Status = dict[str, np.ndarray]  # The optimizer's metrics, and a step's "loss", of every replica.


def make_step(
    tx: optax.GradientTransformation, loss_fn: Callable[..., jax.Array], window: int
) -> Callable[[State, jax.Array], tuple[State, jax.Array]]:
    """One replica's step, on the rows of a whole window. The benchmarks compile it too."""

    def step(state: State, rows: jax.Array) -> tuple[State, jax.Array]:
        params, opt_state = state["params"], state["opt_state"]
        loss, grads = ampgrad.value_and_grad(loss_fn, opt_state, microbatches=window)(params, rows)
        params, opt_state = ampgrad.apply_gradients(tx, grads, opt_state, params, value=loss)
        return {"params": params, "opt_state": opt_state}, loss

    return step


class Trainer:
    def __init__(self, settings: Settings, model: LanguageModel, corpus: Corpus) -> None:
        self.settings, self.model, self.corpus = settings, model, corpus
        self.mesh = cluster.replica_mesh(AXIS)
        self._tx = make_optimizer(settings)
        step = make_step(self._tx, make_loss(settings, model.loss), settings.window)
        self._step = jax.jit(ampgrad.per_replica(step, self.mesh, AXIS), donate_argnums=0)
        everywhere = jax.NamedSharding(self.mesh, jax.P())  # So that every process can read it.
        self._gathered = jax.jit(lambda tree: tree, out_shardings=everywhere)
        self._mean_masters = jax.jit(self._shared_params, out_shardings=everywhere)
        self._held_out_loss = jax.jit(model.loss)

    def initial_state(self) -> State:
        @jax.jit
        def init() -> State:
            params = self.model.init(self.settings.seed, self.settings.param_dtype)
            return {"params": params, "opt_state": self._tx.init(params)}

        with refusals_explained():
            state = init()
        return ampgrad.replicate(state, self.mesh, AXIS)

    def step(self, state: State, completed: int) -> tuple[State, Status]:
        """Runs one window. It consumes `state`."""
        rows = ampgrad.split_batch(self._window_rows(completed), self.mesh, AXIS)
        with refusals_explained():  # The first call traces.
            state, loss = self._step(state, rows)
        return state, self.status(state, loss=loss)

    def status(self, state: State, **others: Any) -> Status:
        return jax.device_get(self._gathered(ampgrad.metrics(state["opt_state"]) | others))

    def held_out_loss(self, state: State) -> float:
        rows = self.corpus.held_out(HELD_OUT_ROWS)
        return float(self._held_out_loss(self._averaged(state), rows))

    def sample(self, state: State, length: int = 240) -> str:
        prompt = self.corpus.held_out(1)[0, :-1]
        sample = functools.partial(self.model.sample, seed=self.settings.seed, length=length)
        tokens = jax.jit(sample)(self._averaged(state), prompt)
        return bytes(tokens.tolist()).decode(errors="replace")

    def _window_rows(self, completed: int) -> np.ndarray:
        """Each replica gets its share of every micro-batch, in their order."""
        window, replicas, length = self.settings.window, self.mesh.size, self.model.context + 1
        try:
            rows = np.empty((replicas, window, ROWS_PER_REPLICA, length), np.int32)
        except MemoryError:
            raise DemoError(f"--window {window} does not fit in memory. Lower it.") from None
        for offset in range(window):
            batch = self.corpus.batch(
                ROWS_PER_REPLICA * replicas,
                seed=self.settings.seed,
                index=completed * window + offset,
            )
            rows[:, offset] = batch.reshape(replicas, ROWS_PER_REPLICA, length)
        return rows.reshape(-1, length)

    def _averaged(self, state: State) -> Params:
        return jax.device_get(self._mean_masters(state))

    def _shared_params(self, state: State) -> Params:
        """In fp32: the anchor of an outer optimizer, or else the replicas' mean."""
        read = ampgrad.anchor_params if self.settings.has_outer else ampgrad.master_params
        return ampgrad.unreplicate(read(state["opt_state"], state["params"]), mean=True)
