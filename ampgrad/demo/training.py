"""The training step, and the state that it advances."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType

import ampgrad
from ampgrad.demo.data import Corpus
from ampgrad.demo.model import LanguageModel, Params

AXIS = "replica"
ROWS_PER_REPLICA = 8
HELD_OUT_ROWS = 256
DTYPES = {"fp16": jnp.float16, "bf16": jnp.bfloat16, "fp32": jnp.float32}
SYNC_METHODS = ("adaptive", "local", "allreduce")

State = dict[str, Any]  # "params" and "opt_state", each with a replica axis.
Status = dict[str, np.ndarray]  # The optimizer's metrics, and a step's "loss", of every replica.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags that decide a run's numbers."""

    precision: str
    window: int
    sync: str
    period: int
    seed: int


def make_optimizer(settings: Settings) -> optax.GradientTransformationExtraArgs:
    # The first scale is too high on purpose, to show it backing off.
    scale: Any = {"initial_scale": 2**19} if settings.precision == "fp16" else {"loss_scale": 1}
    tx = ampgrad.mixed_precision(
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, b2=0.95)),
        every=settings.window,
        axis_name=AXIS if settings.sync == "allreduce" else None,
        **scale,
    )
    period = settings.period
    if settings.sync == "adaptive":
        return ampgrad.adaptive_local_sgd(tx, AXIS, period, max_period=period, rule="adacomm")
    return ampgrad.local_sgd(tx, AXIS, period) if settings.sync == "local" else tx


class Trainer:
    def __init__(self, settings: Settings, model: LanguageModel, corpus: Corpus) -> None:
        self.settings, self.model, self.corpus = settings, model, corpus
        self.mesh = jax.make_mesh((jax.device_count(),), (AXIS,), (AxisType.Auto,))
        self._tx = make_optimizer(settings)
        micro_step = ampgrad.per_replica(self._micro_step, self.mesh, AXIS)
        self._compiled_micro_step = jax.jit(micro_step, donate_argnums=0)
        everywhere = jax.NamedSharding(self.mesh, jax.P())  # So that every process can read it.
        self._gathered = jax.jit(lambda tree: tree, out_shardings=everywhere)
        self._mean_masters = jax.jit(_mean_masters, out_shardings=everywhere)
        self._held_out_loss = jax.jit(model.loss)

    def initial_state(self) -> State:
        @jax.jit
        def init() -> State:
            params = self.model.init(self.settings.seed, DTYPES[self.settings.precision])
            return {"params": params, "opt_state": self._tx.init(params)}

        return ampgrad.replicate(init(), self.mesh, AXIS)

    def _micro_step(self, state: State, rows: jax.Array) -> tuple[State, jax.Array]:
        params, opt_state = state["params"], state["opt_state"]
        loss, grads = ampgrad.value_and_grad(self.model.loss, opt_state)(params, rows)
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
        """The mean of the replicas' fp32 params, on the host."""
        return jax.device_get(self._mean_masters(state))


def _mean_masters(state: State) -> Params:
    masters = ampgrad.master_params(state["opt_state"], state["params"])
    return ampgrad.unreplicate(masters, mean=True)
