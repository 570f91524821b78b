"""The training step, and the state that it advances."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType

import ampgrad
from ampgrad.demo.data import Corpus
from ampgrad.demo.model import LanguageModel, Params
from ampgrad.demo.settings import AXIS, Settings, make_loss, make_optimizer

ROWS_PER_REPLICA = 8
HELD_OUT_ROWS = 256

State = dict[str, Any]  # "params" and "opt_state", each with a replica axis.
Status = dict[str, np.ndarray]  # The optimizer's metrics, and a step's "loss", of every replica.


class Trainer:
    def __init__(self, settings: Settings, model: LanguageModel, corpus: Corpus) -> None:
        self.settings, self.model, self.corpus = settings, model, corpus
        self.mesh = jax.make_mesh((jax.device_count(),), (AXIS,), (AxisType.Auto,))
        self._tx, self._loss = make_optimizer(settings), make_loss(settings, model.loss)
        micro_step = ampgrad.per_replica(self._micro_step, self.mesh, AXIS)
        self._compiled_micro_step = jax.jit(micro_step, donate_argnums=0)
        everywhere = jax.NamedSharding(self.mesh, jax.P())  # So that every process can read it.
        self._gathered = jax.jit(lambda tree: tree, out_shardings=everywhere)
        self._mean_masters = jax.jit(self._shared_params, out_shardings=everywhere)
        self._held_out_loss = jax.jit(model.loss)

    def initial_state(self) -> State:
        @jax.jit
        def init() -> State:
            params = self.model.init(self.settings.seed, self.settings.param_dtype)
            return {"params": params, "opt_state": self._tx.init(params)}

        return ampgrad.replicate(init(), self.mesh, AXIS)

    def _micro_step(self, state: State, rows: jax.Array) -> tuple[State, jax.Array]:
        params, opt_state = state["params"], state["opt_state"]
        loss, grads = ampgrad.value_and_grad(self._loss, opt_state)(params, rows)
        updates, opt_state = self._tx.update(grads, opt_state, params, value=loss)
        return {"params": optax.apply_updates(params, updates), "opt_state": opt_state}, loss

    def step(self, state: State, completed: int) -> tuple[State, Status]:
        """Runs one window. It consumes `state`."""
        window, losses = self.settings.window, []
        for index in range(completed * window, (completed + 1) * window):
            rows = ROWS_PER_REPLICA * self.mesh.size
            batch = self.corpus.batch(rows, seed=self.settings.seed, index=index)
            state, loss = self._compiled_micro_step(
                state, ampgrad.split_batch(batch, self.mesh, AXIS)
            )
            losses.append(loss)
        return state, self.status(state, loss=losses)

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

    def _averaged(self, state: State) -> Params:
        return jax.device_get(self._mean_masters(state))

    def _shared_params(self, state: State) -> Params:
        """In fp32: the anchor of an outer optimizer, or else the replicas' mean."""
        read = ampgrad.anchor_params if self.settings.has_outer else ampgrad.master_params
        return ampgrad.unreplicate(read(state["opt_state"], state["params"]), mean=True)
