"""Trains a task with local SGD, a round at a time. It compiles once for all settings and seeds."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import ampgrad
from benchmarks.tasks import Task
from notebooks.lab.optimizers import adamw
from notebooks.lab.traffic import bytes_sent
from notebooks.lab.tuning import Setting

AXIS = "replica"

Wrap = Callable[[Any, Setting], Any]  # Around the inner optimizer. The setting is traced.
Fault = Callable[[Any, jax.Array, Setting], Any]  # Spoils the params before a numbered step.


class Rounds:
    """The replicas share each batch, and one device. With no `wrap`, it is data parallelism."""

    def __init__(
        self,
        task: Task,
        wrap: Wrap | None = None,
        replicas: int = 1,
        period: int = 16,
        fault: Fault | None = None,
    ) -> None:
        self._task, self._wrap, self._fault = task, wrap, fault
        self._replicas, self._period = replicas, period

        def everywhere(fn: Any, *in_axes: Any) -> Any:
            return jax.jit(jax.vmap(fn, in_axes, axis_name=AXIS), donate_argnums=0)

        self._round = everywhere(self._one_round, 0, 0, None, None, None)
        self._finished = jax.jit(jax.vmap(self._finish, (0, None), axis_name=AXIS))

    def final_loss(self, setting: Setting, seed: int) -> float:
        params, replicas = self._task.init(seed), self._replicas
        state = params, self._optimizer(setting).init(params)
        state = jax.tree.map(lambda x: jnp.stack([x] * replicas), state)
        batches = jax.tree.map(
            lambda x: x.reshape(len(x), replicas, -1, *x.shape[2:]).swapaxes(0, 1),
            _batches(self._task.batches, seed),
        )
        for steps in np.arange(self._task.steps).reshape(-1, self._period):
            own = jax.tree.map(lambda x, steps=steps: x[:, steps], batches)
            state = self._round(state, own, steps, setting, self._task.frozen)
        params = self._finished(state, setting) if self._wrap else state[0]
        return self._task.held_out_loss(jax.tree.map(lambda x: x[-1], params))  # No fault hits it.

    def times_fewer_bytes(self, setting: Setting) -> float:
        """Than an fp32 all-reduce on each step. Both are counted in a compiled step."""
        mesh, params = Mesh(jax.devices()[: self._replicas], (AXIS,)), self._task.init(0)

        def sent(tx: Any) -> float:
            args = ampgrad.replicate(
                jax.eval_shape(lambda: (params, tx.init(params), params)), mesh, AXIS
            )
            step = ampgrad.per_replica(functools.partial(ampgrad.apply_gradients, tx), mesh, AXIS)
            return bytes_sent(jax.jit(step).lower(*args).compile(), self._replicas)

        reduced = ampgrad.accumulate(optax.sgd(1.0), 1, axis_name=AXIS)
        return self._period * sent(reduced) / sent(self._optimizer(setting))

    def _optimizer(self, setting: Setting) -> Any:
        inner = adamw(setting["rate"], self._task.steps)
        return self._wrap(inner, setting) if self._wrap else inner

    def _one_round(
        self, state: Any, batches: Any, steps: Any, setting: Setting, frozen: Any
    ) -> Any:
        tx = self._optimizer(setting)

        def step(params: Any, opt_state: Any, batch: Any, number: jax.Array) -> Any:
            params = self._fault(params, number, setting) if self._fault else params
            grads = jax.grad(self._task.loss)(params, batch, frozen)
            return ampgrad.apply_gradients(tx, grads, opt_state, params)

        def scanned(state: Any, each: Any) -> Any:
            return step(state[0], state[1], each[0], each[1]), None

        if self._wrap:
            return ampgrad.whole_round(step, tx)(state[0], state[1], batches, steps)
        return jax.lax.scan(scanned, state, (batches, steps))[0]

    def _finish(self, state: Any, setting: Setting) -> Any:
        return ampgrad.apply_gradients(self._optimizer(setting), None, *state[::-1], sync=True)[0]


@functools.lru_cache(maxsize=8)
def _batches(batches: Callable[[int], Any], seed: int) -> Any:
    return batches(seed)
