"""Optimizers that evaluate the model again, such as a line search or SAM.

They call a function among the extra arguments. Written in the usual way, it knows only one
replica's batch in one call. The replicas' results can be averaged, but earlier calls are gone.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import axes, dtypes, trees
from ampgrad._base.trees import Tree
from ampgrad._comm import collectives
from ampgrad._parts.window.state import Window

Function = Callable[..., Any]

_NAMES = "value_fn", "obj_fn", "grad_fn"  # As Optax's optimizers ask for them.
_ONE_CALL = "Keep the whole batch in one call, with every=1 and value_and_grad(..., microbatches=k)"


def refuse_partial(part: Window, extra_args: dict[str, Any], grads: Tree) -> dict[str, Any]:
    """Makes each function that cannot cover the window raise, if the optimizer calls it."""
    functions = _functions(extra_args)
    if not functions:
        return extra_args
    given = set(map(id, jax.tree.leaves(extra_args.get("grad"))))
    # A line search that is given another gradient than this call's was written for the window.
    knows_window = bool(given) and given.isdisjoint(map(id, jax.tree.leaves(grads)))

    def problem(name: str) -> str | None:
        if part.reduction.axis_names and (part.shards_state or not part.average):
            return "cannot be averaged over replicas with shard_state or average=False. Remove that"
        if name == "value_fn" and knows_window:
            return None
        if part.keeps_sums:
            return (
                f"knows one call's batch, but the step needs that of the whole window. {_ONE_CALL}"
            )
        if name == "value_fn" and part.reduction.stack:
            return "needs the whole batch's gradient as `grad`, not the stacked ones. Remove `mesh`"
        return None

    refused = {name: text for name in functions if (text := problem(name))}
    return extra_args | {n: _refusing(functions[n], n, text) for n, text in refused.items()}


def over_replicas(
    part: Window, extra_args: dict[str, Any], own_weight: jax.Array, weight: jax.Array
) -> dict[str, Any]:
    """Makes the functions, and a line search's `grad`, give the replicas' weighted mean.

    What the user has averaged already stays the same.
    """
    names, functions = part.reduction.axis_names, _functions(extra_args)
    if not (names and functions):
        return extra_args
    mean = _Mean(names, own_weight.sum() / jnp.where(weight != 0, weight, 1))
    averaged = {
        name: functools.wraps(x, updated=())(
            functools.partial(mean.gradient if name == "grad_fn" else mean.loss, x)
        )
        for name, x in functions.items()
    }
    if "value_fn" in functions and extra_args.get("grad") is not None:
        averaged["grad"] = mean.total(mean.weigh(extra_args["grad"]))
    return extra_args | averaged


class _Mean:
    """Over the replicas along `names`, of which this one has a `share`."""

    def __init__(self, names: axes.Axes, share: jax.Array) -> None:
        self._names, self._share = names, share

    def gradient(self, function: Function, params: Tree, *args: Any, **kwargs: Any) -> Tree:
        return self.total(self.weigh(function(self._local(params), *args, **kwargs)), like=params)

    def loss(self, function: Function, params: Tree, *args: Any, **kwargs: Any) -> jax.Array:
        """With a rule of its own, since a collective's derivative depends on the launcher."""

        def term(params: Tree) -> jax.Array:
            return self.weigh(function(params, *args, **kwargs))

        @jax.custom_jvp
        def loss(params: Tree) -> jax.Array:
            return self.total(term(self._local(params)), like=params)

        @loss.defjvp
        def differentiate(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            value, grads = self.total(jax.value_and_grad(term)(self._local(*primals)), like=primals)
            slopes = jax.tree.map(lambda x, dx: (x * dx).real.sum(), grads, tangents[0])
            return value, dtypes.stacked(jax.tree.leaves(slopes)).sum().astype(value.dtype)

        return loss(params)

    def weigh(self, tree: Tree) -> Tree:
        wide = jax.tree.map(lambda x: jnp.asarray(dtypes.widened(x)), tree)
        return jax.tree.map(lambda x: x * self._share.astype(x.dtype), wide)

    def total(self, terms: Tree, *, like: Tree = None) -> Tree:
        """Typed as varying wherever `like` is. A replica with no weight may hold NaN."""
        totals = collectives.total(trees.zero_unless(self._share != 0, terms), self._names)
        varying = set(self._names) & set().union(*map(axes.varying, jax.tree.leaves(like)))
        return jax.tree.map(lambda x: axes.vary(x, varying), totals)

    def _local(self, params: Tree) -> Tree:
        """`shard_map` would sum the gradient of replicated params by itself."""
        return jax.tree.map(lambda x: axes.vary(x, axes.tracked(self._names)), params)


def _functions(extra_args: dict[str, Any]) -> dict[str, Function]:
    return {name: x for name in _NAMES if callable(x := extra_args.get(name))}


def _refusing(function: Function, name: str, problem: str) -> Function:
    @functools.wraps(function, updated=())  # Optax reads the signature.
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise ValueError(f"The optimizer calls `{name}`, which {problem}.")

    return refuse
