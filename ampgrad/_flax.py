"""The adapter for Flax Linen. `nnx.Optimizer` needs none."""

import dataclasses
import functools
from typing import Any, Self

import optax
from flax.training import train_state


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, whose `apply_gradients` also forwards extra arguments to the optimizer.

    As in Flax, `step` counts calls; `metrics(state)["windows"]` counts windows.

    Example:
        >>> import ampgrad, optax
        >>> tx = ampgrad.accumulate(optax.sgd(1.0), every=4)
        >>> state = ampgrad.TrainState.create(apply_fn=None, params={"w": 0.0}, tx=tx)
        >>> state = state.apply_gradients(grads={"w": 2.0}, weight=7, flush=True)
        >>> print(state.params["w"])
        -2.0
    """

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
        """Keywords that name a field replace it. The others, such as `value`, reach `tx.update`."""
        names = {field.name for field in dataclasses.fields(self)}
        fields = {name: kwargs.pop(name) for name in names & kwargs.keys()}
        tx = optax.with_extra_args_support(self.tx)
        forwarding = optax.GradientTransformation(tx.init, functools.partial(tx.update, **kwargs))
        stepped = train_state.TrainState.apply_gradients(self.replace(tx=forwarding), grads=grads)
        return stepped.replace(**{"tx": self.tx, **fields})  # pyright: ignore[reportReturnType]
