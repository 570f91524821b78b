"""The training loop of the benchmarks and the notebooks."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import ampgrad
from benchmarks.common.program import read_program
from benchmarks.common.tuning import Setting

AXIS = "replica"
# Without it XLA may skip a rounding to 16 bits, and so hide what is being measured.
STRICT_ROUNDING = {"xla_allow_excess_precision": False}

State = tuple[Any, Any]  # The params and the optimizer's state, each with a replica axis.
Metrics = dict[str, jax.Array]  # The optimizer's, with the axes (replicas, steps).
Fault = Callable[[Any, jax.Array, Setting], Any]  # Spoils the params before a numbered step.


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Trains replicas with any optimizer. It compiles once, since the setting is traced."""

    loss: Callable[[Any, Any, Any], jax.Array]  # Of the params, a batch and the constants.
    optimizer: Callable[[Setting], Any]
    replicas: int = 1
    mesh: Mesh | None = None  # Without one, the replicas share a device, under `vmap`.
    direct: bool = True  # Steps with `apply_gradients`, and not with `update`.
    scales_loss: bool = False  # By the optimizer's loss scale, if it has one.
    in_rounds: bool = False  # Each stretch is one period, for `whole_round`.
    averages_gradients: bool = False  # Over the replicas, before the optimizer sees them.
    weigh: Callable[[Any], Any] | None = None  # Gives a batch's `weight`.
    fault: Fault | None = None

    def train(
        self, params: Any, batches: Any, setting: Setting, stretch: int, constants: Any = None
    ) -> Iterator[tuple[State, Metrics]]:
        """Yields after every `stretch` steps. The next stretch consumes the state.

        The arrays in `batches` have the leading axes (steps, replicas).
        """
        state = self.start(params, setting)
        for first in range(0, len(jax.tree.leaves(batches)[0]), stretch):
            own = jax.tree.map(lambda x, at=first: x[at : at + stretch].swapaxes(0, 1), batches)
            state, metrics = self.advance(state, own, setting, constants, first)
            yield state, metrics

    def train_to_end(
        self, params: Any, batches: Any, setting: Setting, stretch: int, constants: Any = None
    ) -> State:
        """Returns the state after the last stretch."""
        stretches = self.train(params, batches, setting, stretch, constants)
        return collections.deque(stretches, maxlen=1).pop()[0]

    def start(self, params: Any, setting: Setting) -> State:
        state = self._init(params, setting)
        if self.mesh:
            return ampgrad.replicate(state, self.mesh, AXIS)
        return jax.tree.map(lambda x: jnp.stack([x] * self.replicas), state)

    def count_bytes(self, state: State, batches: Any, setting: Setting, constants: Any) -> float:
        """Counts what a replica on the mesh sends in one all-reduce or one whole period."""
        compiled = self.advance.lower(state, batches, setting, constants, 0).compile()
        return read_program(compiled).count_sent(self.replicas)

    @functools.cached_property
    def advance(self) -> Any:
        """`_scan` on every replica, compiled. Its batches have the axes (replicas, steps)."""
        in_axes = 0, 0, None, None, None
        if self.mesh:
            mapped = ampgrad.per_replica(self._scan, self.mesh, AXIS, in_axes=in_axes)
        else:
            mapped = jax.vmap(self._scan, in_axes, axis_name=AXIS)
        return jax.jit(mapped, donate_argnums=0, compiler_options=STRICT_ROUNDING)

    @functools.cached_property
    def _init(self) -> Any:
        return jax.jit(lambda params, setting: (params, self.optimizer(setting).init(params)))

    def _scan(
        self, state: State, batches: Any, setting: Setting, constants: Any, first: jax.Array
    ) -> tuple[State, Metrics]:
        """Takes one replica through a stretch whose steps are numbered from `first`."""
        tx = self.optimizer(setting)

        def step(params: Any, opt_state: Any, batch: Any, number: jax.Array) -> Any:
            params = self.fault(params, number, setting) if self.fault else params
            params, opt_state = self._step(tx, params, opt_state, batch, constants)
            return params, opt_state, ampgrad.metrics(opt_state)

        def body(state: State, inputs: Any) -> tuple[State, Metrics]:
            params, opt_state, metrics = step(state[0], state[1], inputs[0], inputs[1])
            return (params, opt_state), metrics

        numbers = first + np.arange(len(jax.tree.leaves(batches)[0]))
        if self.in_rounds:
            params, opt_state, metrics = ampgrad.whole_round(step, tx)(*state, batches, numbers)
            return (params, opt_state), metrics
        return jax.lax.scan(body, state, (batches, numbers))

    def _step(self, tx: Any, params: Any, opt_state: Any, batch: Any, constants: Any) -> State:
        def compute_loss(params: Any) -> jax.Array:
            return self.loss(params, batch, constants)

        if self.scales_loss and "loss_scale" in ampgrad.metrics(opt_state):
            loss, grads = ampgrad.value_and_grad(compute_loss, opt_state)(params)
        else:
            loss, grads = jax.value_and_grad(compute_loss)(params)
        grads = jax.lax.pmean(grads, AXIS) if self.averages_gradients else grads
        extra_args: Any = {"value": loss} | ({"weight": self.weigh(batch)} if self.weigh else {})
        tx = optax.with_extra_args_support(tx)
        if self.direct:
            return ampgrad.apply_gradients(tx, grads, opt_state, params, **extra_args)
        updates, opt_state = tx.update(grads, opt_state, params, **extra_args)
        return optax.apply_updates(params, updates), opt_state
