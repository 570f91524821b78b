"""The adapter for Flax Linen."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax.numpy as jnp
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from ampgrad import _fp8
from ampgrad._base import model_statistics, trees
from ampgrad._base.trees import Leaves, Name
from ampgrad._flax import model_state
from ampgrad._fp8 import find_statistics, make_hidden_error
from ampgrad._state.nesting import find_outermost_states
from ampgrad._step.plan import only_closes
from ampgrad._step.transformation import apply_gradients, to_stack


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, which steps with `ampgrad.apply_gradients` and forwards extra arguments.

    As in Flax, `step` counts calls; `metrics(state)["windows"]` counts windows. FP8 statistics
    go through the optimizer, if that is a wrapper, so they follow its windows and skips. Batch
    statistics that are passed as a field, as in `batch_stats=new`, follow its skips too.

    Examples:
        >>> import ampgrad, optax
        >>> tx = ampgrad.accumulate(optax.sgd(1.0), every=4)
        >>> state = ampgrad.TrainState.create(apply_fn=None, params={"w": 0.0}, tx=tx)
        >>> state = state.apply_gradients(grads={"w": 2.0}, weight=7, flush=True)
        >>> print(state.params["w"])
        -2.0
    """

    def apply_gradients(self, *, grads: optax.Updates | None, **kwargs: object) -> Self:
        """Makes one call of the optimizer.

        Args:
            grads: Unscaled gradients, shaped like `params`. `None`, with `flush=True`, only closes
                the open window, and does not count in `step`.
            **kwargs: Those that name a field replace it. The others, such as `value`, reach
                `tx.update`.

        Returns:
            A copy of this state with the new `params`, `opt_state` and `step`.
        """
        names = {field.name for field in dataclasses.fields(self)}
        fields = {name: kwargs.pop(name) for name in names & kwargs.keys()}
        has_batch = not only_closes(grads, kwargs)
        is_plain = not to_stack(self.tx, "tx").kinds
        has_fp8 = isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads
        step = _step_beside_fp8 if is_plain and has_fp8 else apply_gradients
        params, opt_state = step(self.tx, grads, self.opt_state, self.params, **kwargs)
        old = trees.name_leaves({name: getattr(self, name) for name in fields})
        if has_batch and (new := _find_batch_statistics(trees.name_leaves(fields), old)):
            old = {name: old[name] for name in new}
            kept = model_state.choose(old, new, opt_state, kwargs.get("weight"))
            fields = trees.replace_leaves(fields, kept)
        own: dict[str, Any] = {"step": self.step + has_batch, "params": params}
        return self.replace(**own | {"opt_state": opt_state} | fields)

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable[..., object] | None,
        params: optax.Params,
        tx: optax.GradientTransformation,
        **kwargs: object,
    ) -> Self:
        """Initialises the optimizer on `params`.

        Args:
            apply_fn: Usually the model's `apply`. It is only stored.
            params: The params, with any FP8 statistics beside them.
            tx: Any Optax transformation.
            **kwargs: The fields of a subclass.

        Returns:
            The state at step 0.
        """
        if not to_stack(tx, "tx").kinds:
            state = super().create(apply_fn=apply_fn, params=params, tx=tx, **kwargs)
            if find_outermost_states(state.opt_state) and find_statistics(params):
                raise make_hidden_error()
            return state
        opt_state = tx.init(params)
        return cls(step=0, apply_fn=apply_fn, params=params, tx=tx, opt_state=opt_state, **kwargs)  # pyright: ignore[reportArgumentType]


def _step_beside_fp8(
    tx: Any, grads: Any, state: Any, params: Any, **extra_args: Any
) -> tuple[Any, Any]:
    """Steps the collection "params", and assigns the FP8 statistics beside it.

    As in Flax, an optimizer with no wrapper sees only that collection.
    """
    trained, state = apply_gradients(tx, grads["params"], state, params["params"], **extra_args)
    old, proposed = find_statistics(params), find_statistics(grads)
    proposed = _fp8.choose(True, proposed, old)
    kept = model_state.choose(old, proposed, state, extra_args.get("weight"))
    return trees.replace_leaves(params, trees.name_leaves({"params": trained}) | kept), state


def _find_batch_statistics(new: Leaves, old: Leaves) -> Leaves:
    """Returns the statistics among `new`, known by their collection or as BatchNorm's pair.

    Other fields are left out, since they may log even a bad batch.
    """

    def is_statistic(name: Name) -> bool:
        is_paired = {(*name[:-1], "mean"), (*name[:-1], "var")} <= new.keys()
        is_named = any(map(model_statistics.COLLECTION.fullmatch, name))
        return is_named or (name[-1] in ("mean", "var") and is_paired)

    alike = {n: x for n, x in new.items() if n in old and jnp.shape(x) == jnp.shape(old[n])}
    return {name: x for name, x in alike.items() if is_statistic(name)}
