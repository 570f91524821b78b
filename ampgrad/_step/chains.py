"""Wrappers that stand inside Optax's own transformations, where the manual wants them outside.

A wrapper's updates lead to its masters, its average or the replicas' mean, and are zero in
mid-window. A later link of a chain that changes them undoes that. `apply_gradients` runs such
links inside the wrapper. `update` has no way to, and refuses them.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from ampgrad._base import callers, dataflow, dtypes, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.callers import Link, Running
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts.masters import MasterWeightsState
from ampgrad._state.nesting import find_outermost_states, get_layer, nest, unnest
from ampgrad._step.stack import Stack
from ampgrad._sync.periods import QuadraticRule

Step = Callable[[Stack, Tree, Tree, Tree, dict[str, Any]], tuple[Tree, Tree]]

_MAKE_OWN_STEP = {"lookahead", "mechanic", "schedule_free"}
_MID_WINDOW = "so it would also step in mid-window"


def refuse_harmful_links(stack: Stack, state: Tree, chains: list[Running]) -> None:
    for chain in chains:
        if harm := _find_harm(stack, state, chain):
            raise ValueError(
                f"A later link of optax.chain changes the updates of an ampgrad wrapper, {harm}. "
                "Chain inside the wrapper, as in mixed_precision(optax.chain(scale_by_adam(), "
                "scale_by_learning_rate(rate)))."
            )
    if (outer := callers.find_optimizers() & _MAKE_OWN_STEP) and (harm := _find_risk(stack, state)):
        raise ValueError(
            f"Optax's {min(outer)} changes the updates of the ampgrad wrapper inside it, {harm}. "
            "Put the wrapper outermost. Inside lookahead, keep only a loss scale."
        )


def run_others(chains: list[Running], extra_args: dict[str, Any]) -> list[Any]:
    """Runs the chains' other links, which may take an argument that a wrapper lacks."""
    return [
        link.update(chain.updates, link.state, chain.params, **extra_args)
        for chain in chains
        for link in chain.before + chain.after
    ]


def can_move_inside(stack: Stack, state: Tree, chain: Running) -> bool:
    """Whether the later links must run inside the wrapper, and their states fit there."""
    states = [link.state for link in chain.after]
    has_rounded_state = any(map(dtypes.is_narrow, jax.tree.leaves(states)))
    sees_part = stack.trainable is not None or (stack.window and stack.window.shards_state)
    if has_rounded_state or sees_part or find_outermost_states(states):
        return False
    return _find_harm(stack, state, chain) is not None


def step_inside(step: Step, stack: Stack, state: Tree, chain: Running) -> tuple[Tree, list[Tree]]:
    """Returns the new params and every link's state, with the later links run in the wrapper."""
    grads, before = chain.updates, ()
    if chain.before:
        states = tuple(link.state for link in chain.before)
        grads, before = _join(chain.before).update(grads, states, chain.params, **chain.extra_args)
    layers, own = unnest(state, len(stack.kinds))
    state = nest(layers, (own, tuple(link.state for link in chain.after)))
    stack = stack._replace(optimizer=optax.chain(stack.optimizer, _join(chain.after)))
    params, state = step(stack, grads, state, chain.params, chain.extra_args)
    layers, (own, later) = unnest(state, len(layers))
    return params, [*before, nest(layers, own), *later]  # pyright: ignore[reportGeneralTypeIssues]


def refuse_spoilt_hyperparams() -> None:
    """Refuses an `inject_hyperparams` that would spoil a schedule or round a number.

    Outside a wrapper it sees every call, and the params' own dtype.
    """
    for name, given, kept, factory in callers.find_hyperparams():
        is_for_wrapper = getattr(getattr(factory, "func", factory), "__module__", "").startswith(
            "ampgrad."
        )
        if callable(given) and (is_for_wrapper or isinstance(given, QuadraticRule)):
            raise ValueError(
                f"optax.inject_hyperparams would read the schedule `{name}` on every call, with "
                f"its own count of calls. Pass it static_args={name!r}."
            )
        if dtypes.is_narrow(kept) and not _is_exact_in(given, kept.dtype):
            raise ValueError(
                f"optax.inject_hyperparams rounds `{name}` to {kept.dtype}, the params' dtype. Put "
                "it inside the wrapper, as in mixed_precision(optax.inject_hyperparams(optax.adam)"
                "(rate)), or pass it hyperparam_dtype=jnp.float32."
            )


def _is_exact_in(given: Any, dtype: Any) -> bool:
    if is_traced(given) or not dtypes.is_inexact(given):
        return dtypes.is_narrow(given)
    with np.errstate(over="ignore"):
        return np.array_equal(np.asarray(given).astype(dtype).astype(float), given)


def _find_risk(stack: Stack, state: Tree) -> str | None:
    """Returns what a change to the wrapper's updates may spoil, in the words of an error."""
    if stack.masters and jax.tree.leaves(get_layer(state, MasterWeightsState).masters):
        return "so the params would miss their masters"
    if stack.syncs:
        return "so a sync would not make the replicas equal"
    if stack.average:
        return "so the average would not be that of the params"
    return _MID_WINDOW if stack.window and stack.window.keeps_sums else None


def _find_harm(stack: Stack, state: Tree, chain: Running) -> str | None:
    """Returns what the later links do spoil. A window's zeros survive links that read no more."""
    if not (chain.after and (harm := _find_risk(stack, state))):
        return None
    changes, reads_more = _trace_effect(chain)
    return harm if (reads_more if harm == _MID_WINDOW else changes) else None


def _trace_effect(chain: Running) -> tuple[bool, bool]:
    """Returns whether the later links change an update, and whether by their state or params.

    One that becomes a constant, as under `optax.freeze`, does not count.
    """

    def run(updates: Leaves, states: Tree, params: Leaves) -> Leaves:
        given = (
            trees.replace_leaves(chain.updates, updates),
            states,
            trees.replace_leaves(chain.params, params),
        )
        new = trees.name_leaves(_join(chain.after).update(*given, **chain.extra_args)[0])
        return {name: x for name, x in new.items() if name in updates and x is not updates[name]}

    updates, params = (
        {name: x for name, x in trees.name_leaves(tree).items() if dtypes.is_inexact(x)}
        for tree in (chain.updates, chain.params)
    )
    states = tuple(link.state for link in chain.after)
    if (jaxpr := dataflow.try_trace(run, updates, states, params)) is None:
        return True, True
    is_read = dataflow.flag_needed(jaxpr, [True] * len(jaxpr.outvars))
    return any(is_read), any(is_read[len(updates) :])


def _join(links: list[Link]) -> optax.GradientTransformationExtraArgs:
    """Chains the links into one transformation. Their states exist, so nothing calls `init`."""
    init = optax.identity().init
    return optax.chain(*(optax.GradientTransformationExtraArgs(init, x.update) for x in links))
