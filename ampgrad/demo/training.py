"""The training step, and the state that it advances."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import ampgrad
from ampgrad.demo import DemoError, cluster
from ampgrad.demo.data import Corpus
from ampgrad.demo.model import LanguageModel, Params
from ampgrad.demo.settings import (
    AXIS,
    DTYPES,
    Settings,
    explain_refusals,
    make_loss,
    make_optimizer,
)

ROWS_PER_REPLICA = 8
HELD_OUT_ROWS = 256

State = dict[str, Any]  # "params" and "opt_state", each with a replica axis.
Report = dict[str, jax.Array]  # The optimizer's metrics, of every replica, still on the devices.


class Numbers(NamedTuple):
    """What is logged of one step. The loss and the norms are means over the replicas."""

    step: int
    loss: float
    grad_norm: float
    update_norm: float
    noise_scale: float | None  # In bytes of text per step.
    loss_scale: float  # The lowest of any replica.
    skipped_steps: int  # The most of any replica.
    period: int | None


def make_step(
    tx: optax.GradientTransformation,
    loss_fn: Callable[..., jax.Array],
    window: int,
    accumulator_dtype: Any = "float32",
) -> Callable[[State, jax.Array], tuple[State, jax.Array]]:
    """Returns one replica's step, on the rows of a whole window. The benchmarks compile it too."""

    def step(state: State, rows: jax.Array) -> tuple[State, jax.Array]:
        params, opt_state = state["params"], state["opt_state"]
        loss, grads = ampgrad.value_and_grad(
            loss_fn, opt_state, microbatches=window, accumulator_dtype=accumulator_dtype
        )(params, rows)
        params, opt_state = ampgrad.apply_gradients(tx, grads, opt_state, params, value=loss)
        return {"params": params, "opt_state": opt_state}, loss

    return step


def _break_last(replicas: jax.Array) -> jax.Array:
    """Returns a replicated array with the last replica's values set to NaN, for --break-at."""
    return jax.jit(lambda x: x.at[-1].set(np.nan), out_shardings=replicas.sharding)(replicas)


class Trainer:
    """Compiles and runs the steps of one run, on a mesh of all devices."""

    def __init__(
        self, settings: Settings, model: LanguageModel, corpus: Corpus, stream: int = 0
    ) -> None:
        """Builds the optimizer and the step. Trainers with another `stream` see other batches."""
        self.settings, self.model, self.corpus, self._stream = settings, model, corpus, stream
        self.mesh = cluster.make_mesh(AXIS)
        track = ["value", "grad_norm", "update_norm"]
        # It compares the gradients that make up a step. A window is one call here, so those can
        # only be the replicas'.
        if settings.sync == "allreduce" and self.mesh.size > 1:
            track.append("noise_scale")
        self.tx = make_optimizer(settings, track)
        loss_fn = make_loss(settings, model.loss)
        step = make_step(self.tx, loss_fn, settings.window, DTYPES[settings.accumulator])

        def step_and_report(state: State, rows: jax.Array) -> tuple[State, Report]:
            state, _ = step(state, rows)
            # Taken outside the step, the metrics would be deleted with the donated state.
            return state, ampgrad.metrics(state["opt_state"])

        self._step = jax.jit(
            ampgrad.per_replica(step_and_report, self.mesh, AXIS), donate_argnums=0
        )
        everywhere = jax.NamedSharding(self.mesh, jax.P())  # So that every process can read it.
        self._gathered = jax.jit(lambda tree: tree, out_shardings=everywhere)
        self._mean_masters = jax.jit(self._merge_params, out_shardings=everywhere)
        self._held_out_loss = jax.jit(model.loss)

    def init_params(self) -> Params:
        return jax.jit(lambda: self.model.init(self.settings.seed, self.settings.param_dtype))()

    def init_state(self) -> State:
        @jax.jit
        def init() -> State:
            params = self.init_params()
            return {"params": params, "opt_state": self.tx.init(params)}

        with explain_refusals():
            state = init()
        return ampgrad.replicate(state, self.mesh, AXIS)

    def step(self, state: State, completed: int) -> tuple[State, Report]:
        """Starts one window, and does not wait for it. It consumes `state`."""
        rows = ampgrad.split_batch(self._draw_rows(completed), self.mesh, AXIS)
        if completed + 1 == self.settings.break_at:
            state = state | {"params": jax.tree.map(_break_last, state["params"])}
        with explain_refusals():  # The first call traces.
            return self._step(state, rows)

    def read(self, reports: Sequence[Report], last_step: int) -> list[Numbers]:
        """Waits for the steps that made `reports`, and returns their numbers."""
        jax.block_until_ready(reports)
        bytes_per_call = self.settings.window * ROWS_PER_REPLICA * self.model.context
        return [
            Numbers(
                step=step,
                loss=float(each["value"].mean()),
                grad_norm=float(each["grad_norm"].mean()),
                update_norm=float(each["update_norm"].mean()),
                noise_scale=(
                    bytes_per_call * float(each["noise_scale"][0])
                    if "noise_scale" in each
                    else None
                ),
                loss_scale=float(each["loss_scale"].min()),
                skipped_steps=int(each["skipped_steps"].max()),
                period=int(each["period"].max()) if "period" in each else None,
            )
            for step, each in enumerate(map(self.fetch, reports), last_step - len(reports) + 1)
        ]

    def check_health(self, state: State) -> None:
        try:
            ampgrad.check_health(state["opt_state"])
        except RuntimeError as error:
            raise DemoError(str(error)) from None

    def fetch(self, report: Report) -> dict[str, np.ndarray]:
        """Returns every replica's metrics as NumPy arrays, in each process."""
        return jax.device_get(self._gathered(report))

    def measure_loss(self, state: State) -> float:
        rows = self.corpus.held_out(HELD_OUT_ROWS)
        return float(self._held_out_loss(self._fetch_model(state), rows))

    def sample(self, state: State, length: int = 240) -> str:
        prompt = self.corpus.held_out(1)[0, :-1]
        sample = functools.partial(self.model.sample, seed=self.settings.seed, length=length)
        tokens = jax.jit(sample)(self._fetch_model(state), prompt)
        return bytes(tokens.tolist()).decode(errors="replace")

    def _draw_rows(self, completed: int) -> np.ndarray:
        """Returns the next window's rows: each replica's rows of every micro-batch, in turn."""
        window, replicas, length = self.settings.window, self.mesh.size, self.model.context + 1
        rows = np.empty((replicas, window, ROWS_PER_REPLICA, length), np.int32)
        for offset in range(window):
            batch = self.corpus.batch(
                ROWS_PER_REPLICA * replicas,
                seed=self.settings.seed + self._stream,
                index=completed * window + offset,
            )
            rows[:, offset] = batch.reshape(replicas, ROWS_PER_REPLICA, length)
        return rows.reshape(-1, length)

    def _fetch_model(self, state: State) -> Params:
        """Returns the params to evaluate, on the host."""
        return jax.device_get(self._mean_masters(state))

    def _merge_params(self, state: State) -> Params:
        """Returns the model in fp32: the anchor, where that is the model, or the replicas' mean."""
        if self.settings.anchor_is_model and not self.settings.elastic:
            state = ampgrad.per_replica(self._sync, self.mesh, AXIS)(state)
        read = ampgrad.anchor_params if self.settings.anchor_is_model else ampgrad.master_params
        return ampgrad.unreplicate(read(state["opt_state"], state["params"]))

    def _sync(self, state: State) -> State:
        """Returns `state` after a sync, so that the anchor holds the steps since the last one.

        It is only for evaluation: training goes on from the state before.
        """
        params, opt_state = ampgrad.apply_gradients(
            self.tx, None, state["opt_state"], state["params"], sync=True
        )
        return {"params": params, "opt_state": opt_state}
