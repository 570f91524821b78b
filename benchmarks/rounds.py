"""Trains a task with local SGD, a round at a time. It compiles once for all settings and seeds."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.sharding import Mesh

import ampgrad
from benchmarks.common.optimizers import make_adamw
from benchmarks.common.program import read_program
from benchmarks.common.training import AXIS, Fault, Loop
from benchmarks.common.tuning import Setting
from benchmarks.tasks import Task

Wrap = Callable[[Any, Setting], Any]  # Around the inner optimizer. The setting is traced.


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
        self._task, self._wrap, self._replicas, self._period = task, wrap, replicas, period
        self._loop = Loop(
            task.loss, self._make_optimizer, replicas, in_rounds=bool(wrap), fault=fault
        )
        self._sync_all = jax.jit(jax.vmap(self._sync, (0, None), axis_name=AXIS))

    def measure_loss(self, setting: Setting, seed: int) -> float:
        """Trains, and returns the held-out loss of the last replica, which no fault hits."""
        task, batches = self._task, self._task.deal(seed, self._replicas)
        state = self._loop.train_to_end(
            task.init(seed), batches, setting, self._period, task.frozen
        )
        params = self._sync_all(state, setting) if self._wrap else state[0]
        return task.evaluate(jax.tree.map(lambda x: x[-1], params))

    def compare_bytes(self, setting: Setting) -> float:
        """Divides the bytes of an fp32 all-reduce on each step by these, both as compiled."""
        mesh, params = Mesh(jax.devices()[: self._replicas], (AXIS,)), self._task.init(0)

        def sent(tx: Any) -> float:
            args = ampgrad.replicate(
                jax.eval_shape(lambda: (params, tx.init(params), params)), mesh, AXIS
            )
            step = ampgrad.per_replica(functools.partial(ampgrad.apply_gradients, tx), mesh, AXIS)
            return read_program(jax.jit(step).lower(*args).compile()).count_sent(self._replicas)

        reduced = ampgrad.accumulate(optax.sgd(1.0), 1, axis_name=AXIS)
        return self._period * sent(reduced) / sent(self._make_optimizer(setting))

    def _make_optimizer(self, setting: Setting) -> Any:
        inner = make_adamw(setting["rate"], self._task.steps)
        return self._wrap(inner, setting) if self._wrap else inner

    def _sync(self, state: Any, setting: Setting) -> Any:
        return ampgrad.apply_gradients(
            self._make_optimizer(setting), None, *state[::-1], sync=True
        )[0]
