"""The adapter for Flax NNX."""

import contextlib
from collections.abc import Iterator
from typing import Any

import optax
from flax import nnx

from ampgrad._base import model_statistics
from ampgrad._flax import model_state
from ampgrad._state.nesting import find_skipping_states
from ampgrad._step.plan import only_closes
from ampgrad._step.skipping import passed_optaxs_check
from ampgrad._step.transformation import apply_gradients


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, with the faster `apply_gradients` beside `update`. Its state is the same.

    Both keep a skipped or empty batch out of the model's `nnx.BatchStat`s. They get the old values
    from `ampgrad.value_and_grad`; with any other gradient, use `updating_model_state`.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> tx = ampgrad.accumulate(optax.sgd(1.0), every=4)
        >>> optimizer = ampgrad.Optimizer(model, tx, wrt=nnx.Param)
        >>> grads = nnx.grad(lambda model: model(jnp.ones(1)).sum())(model)
        >>> optimizer.apply_gradients(model, grads, flush=True)
        >>> print(model.bias[...])
        [-1.]
    """

    def update(
        self, model: nnx.Module, grads: optax.Updates | nnx.Module, /, **extra_args: object
    ) -> optax.Updates:
        """As in `nnx.Optimizer`.

        Args:
            model: The NNX module, which is changed in place.
            grads: Its unscaled gradients.
            **extra_args: Passed to the optimizer, such as `value` and `weight`.

        Returns:
            The updates that were added to the params.
        """
        with _guard_statistics(self, model, extra_args.get("weight")):
            return super().update(model, grads, **extra_args)

    def apply_gradients(
        self, model: nnx.Module, grads: optax.Updates | nnx.Module | None, **extra_args: object
    ) -> None:
        """Like `update`, but it writes the params directly, and so has no updates to return.

        Args:
            model: The NNX module, which is changed in place.
            grads: Its unscaled gradients. `None`, with `flush=True`, only closes the open window,
                and does not count in `step`.
            **extra_args: Passed to the optimizer, such as `value` and `weight`.
        """
        params = nnx.state(model, self.wrt, graph=self.graph)
        if has_batch := not only_closes(grads, extra_args):
            grads = nnx.state(grads, self.wrt, graph=self.graph)
        *arrays, extra_args = nnx.as_pure((grads, self.opt_state, params, extra_args))
        params, opt_state = apply_gradients(self.tx, *arrays, **extra_args)  # pyright: ignore[reportArgumentType]
        following = _guard_statistics(self, model, extra_args.get("weight"))
        with following if has_batch else contextlib.nullcontext():
            nnx.update(model, params)
            nnx.update(self.opt_state, nnx.state(opt_state, graph=self.graph))
        self.step[...] += int(has_batch)


@contextlib.contextmanager
def _guard_statistics(optimizer: Optimizer, model: Any, weight: Any) -> Iterator[None]:
    """Gives the model its old statistics back if the step in the block does not count its batch.

    The forward pass has written them before that step.
    """
    watched = model_statistics.Watched.from_objects(
        [] if model_state.IS_LOOKED_AFTER.get() else [model]
    )
    if weight is not None or _may_skip(optimizer.opt_state):
        _require_old_values(model, watched.variables)
    yield
    if new := watched.read():
        state = model_state.choose(
            model_statistics.recall_before_batch(new), new, optimizer, weight
        )
        watched.write(state, state)


def _may_skip(state: Any) -> bool:
    return bool(find_skipping_states(state)) or passed_optaxs_check(state) is not True


def _require_old_values(model: Any, variables: list[Any]) -> None:
    """Refuses statistics that a forward pass may have changed with no note of their old values."""
    unknown = {id(x) for x in variables if not model_statistics.are_noted(x.get_value())}
    nodes = dict(nnx.iter_graph(model)) if unknown else {}
    for path, node in nodes.items():
        is_frozen = getattr(nodes.get(path[:-1]), "use_running_average", False)
        if id(node) in unknown and not is_frozen:
            raise ValueError(
                f"The optimizer may skip this batch, but the statistic {'/'.join(map(str, path))!r}"
                " has already taken it in, and its old value is gone. Pass the model to ampgrad."
                "value_and_grad(..., using=nnx.value_and_grad) in the same compiled function, or "
                "put the forward pass and the update inside ampgrad.updating_model_state."
            )
