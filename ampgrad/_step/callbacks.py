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
    functions = _find_functions(extra_args)
    if not functions:
        return extra_args
    given = set(map(id, jax.tree.leaves(extra_args.get("grad"))))
    # A line search that is given another gradient than this call's was written for the window.
    knows_window = bool(given) and given.isdisjoint(map(id, jax.tree.leaves(grads)))

    def find_problem(name: str) -> str | None:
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

    refused = {name: text for name in functions if (text := find_problem(name))}
    return extra_args | {n: _make_refusal(functions[n], n, text) for n, text in refused.items()}


def average_over_replicas(
    part: Window, extra_args: dict[str, Any], own_weight: jax.Array, weight: jax.Array
) -> dict[str, Any]:
    """Makes the functions, and a line search's `grad`, give the replicas' weighted mean.

    What the user has averaged already stays the same.
    """
    names, functions = part.reduction.axis_names, _find_functions(extra_args)
    if not (names and functions):
        return extra_args
    mean = _Mean(names, own_weight.sum() / jnp.where(weight != 0, weight, 1))
    averaged = {
        name: functools.wraps(x, updated=())(
            functools.partial(mean.average_gradient if name == "grad_fn" else mean.average_loss, x)
        )
        for name, x in functions.items()
    }
    if "value_fn" in functions and extra_args.get("grad") is not None:
        averaged["grad"] = mean.add_up(mean.weigh(extra_args["grad"]))
    return extra_args | averaged


class _Mean:
    """A weighted mean over the replicas along `names`, in which this one has a `fraction`."""

    def __init__(self, names: axes.Axes, fraction: jax.Array) -> None:
        self._names, self._fraction = names, fraction

    def average_gradient(self, function: Function, params: Tree, *args: Any, **kwargs: Any) -> Tree:
        return self.add_up(
            self.weigh(function(self._make_local(params), *args, **kwargs)), like=params
        )

    def average_loss(
        self, function: Function, params: Tree, *args: Any, **kwargs: Any
    ) -> jax.Array:
        """Returns the mean loss, with a derivative rule of its own.

        A collective's derivative depends on the launcher.
        """

        def weigh_loss(params: Tree) -> jax.Array:
            return self.weigh(function(params, *args, **kwargs))

        @jax.custom_jvp
        def compute_mean(params: Tree) -> jax.Array:
            return self.add_up(weigh_loss(self._make_local(params)), like=params)

        @compute_mean.defjvp
        def differentiate(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            value, grads = self.add_up(
                jax.value_and_grad(weigh_loss)(self._make_local(*primals)), like=primals
            )
            slopes = jax.tree.map(lambda x, dx: (x * dx).real.sum(), grads, tangents[0])
            return value, dtypes.stack(jax.tree.leaves(slopes)).sum().astype(value.dtype)

        return compute_mean(params)

    def weigh(self, tree: Tree) -> Tree:
        wide = jax.tree.map(lambda x: jnp.asarray(dtypes.widen(x)), tree)
        return jax.tree.map(lambda x: x * self._fraction.astype(x.dtype), wide)

    def add_up(self, terms: Tree, *, like: Tree = None) -> Tree:
        """Sums the replicas' terms, typed as varying wherever `like` is.

        A replica with no weight may hold NaN, and so adds zeros.
        """
        totals = collectives.sum_over_replicas(
            trees.zero_unless(self._fraction != 0, terms), self._names
        )
        varying = set(self._names) & set().union(*map(axes.get_varying, jax.tree.leaves(like)))
        return jax.tree.map(lambda x: axes.vary(x, varying), totals)

    def _make_local(self, params: Tree) -> Tree:
        """Types the params as varying, or `shard_map` would sum their gradient by itself."""
        return jax.tree.map(lambda x: axes.vary(x, axes.find_tracked(self._names)), params)


def _find_functions(extra_args: dict[str, Any]) -> dict[str, Function]:
    return {name: x for name in _NAMES if callable(x := extra_args.get(name))}


def _make_refusal(function: Function, name: str, problem: str) -> Function:
    @functools.wraps(function, updated=())  # Optax reads the signature.
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise ValueError(f"The optimizer calls `{name}`, which {problem}.")

    return refuse
