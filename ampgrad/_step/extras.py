"""Extra arguments that look like ours, but that nothing would use."""

import contextlib
import difflib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from ampgrad._base import dataflow, dtypes
from ampgrad._base.trees import Tree
from ampgrad._parts.optimizer import OF_WRAPPERS
from ampgrad._parts.window.state import has_window_sums

Call = Callable[[dict[str, Any]], Any]

# True inside a call whose arguments were checked as a whole, for the wrappers hidden in it.
_IS_CHECKED: Any = jax.make_user_context(False)


@contextlib.contextmanager
def refuse_near_misses(
    call: Call, extra_args: dict[str, Any], others: Call = lambda _: None
) -> Iterator[None]:
    """Refuses an argument that looks like one of ours, unless `call` or `others` takes it."""
    misses = {name: own for name in extra_args if (own := _guess_meaning(name, extra_args))}
    if not misses or _IS_CHECKED.value:
        yield
        return
    with _IS_CHECKED(True):
        for name, own in misses.items():
            if not (_is_used(call, extra_args, name) or _is_used(others, extra_args, name)):
                raise TypeError(
                    f"The optimizer has no use for the argument `{name}`. Did you mean `{own}`? "
                    "If not, leave it out."
                )
        yield


def refuse_for_multi_steps(state: Tree, extra_args: dict[str, Any]) -> None:
    """Refuses `weight` and `flush` for `optax.MultiSteps`, which would take and ignore them."""
    given = [name for name in ("weight", "flush") if extra_args.get(name) is not None]
    if not given or has_window_sums(state):
        return
    if any(map(_is_multi_steps, jax.tree.leaves(state, is_leaf=_is_multi_steps))):
        raise ValueError(
            f"optax.MultiSteps would ignore `{given[0]}`. Use ampgrad.accumulate(inner, every=k) "
            "in its place, or give `every` to mixed_precision."
        )


def _guess_meaning(name: str, extra_args: dict[str, Any]) -> str | None:
    """Returns the argument of ours that `name` may stand for, if any.

    `weights`, `wieght` and `sample_weight` all stand for `weight`.
    """
    if name in OF_WRAPPERS or dtypes.get_dtype(extra_args[name]) is None:
        return None
    absent = sorted(OF_WRAPPERS - extra_args.keys())
    words = name.lower().strip("_")
    close = difflib.get_close_matches(words.rpartition("_")[2], absent, n=1, cutoff=0.75)
    # Unlike `weight_decay`, `sync_now` can mean nothing else.
    close += [flag for flag in ("flush", "sync") if flag in absent and words.startswith(flag)]
    return close[0] if close else None


def _is_used(call: Call, extra_args: dict[str, Any], name: str) -> bool:
    """Whether the results depend on the argument, or the call fails without it."""
    rest = {key: x for key, x in extra_args.items() if key != name}

    def list_results(given: dict[str, Any]) -> list[jax.Array]:
        return [x for x in jax.tree.leaves(call(rest | given)) if isinstance(x, jax.Array)]

    jaxpr = dataflow.try_trace(list_results, {name: extra_args[name]})
    if jaxpr is None or any(dataflow.flag_needed(jaxpr, [True] * len(jaxpr.outvars))):
        return True
    try:
        return dataflow.try_trace(list_results, {}) is None
    except (KeyError, ValueError):
        return True


def _is_multi_steps(node: Any) -> bool:
    return isinstance(node, optax.MultiStepsState)
