"""What is checked before a step is taken, and which replicas must decide together.

Local SGD checks even with no loss scale. Otherwise one bad batch would cost a replica for good: no
update repairs a NaN, and no sync reaches the moments or the params that stay local.
"""

import enum
import numbers
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import lax

from ampgrad._base import axes, dataflow, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts.checks import Update
from ampgrad._state.nesting import drop_wrappers, unbox, walk_states
from ampgrad._state.slots import Place, get_kind
from ampgrad._step.plan import Plan
from ampgrad._sync.fragments import select_shared

_EXPECT_NAN = optax.ZeroNansState, optax.ApplyIfFiniteState


class Scope(enum.Flag):
    """What must be finite for a step to be taken."""

    NOTHING = 0
    GRADIENTS = enum.auto()
    REST = enum.auto()  # The norm of the gradients, without their NaN and inf.
    RESULT = enum.auto()  # The new params and the optimizer's new state.


def choose_scope(plan: Plan, state: Tree, partners: Callable[[], axes.Axes]) -> Scope:
    """Returns what the loss scale checks, or else what local SGD must, if nothing sees to it.

    An optimizer that cleans NaN must get it. It may clean too late or only in part, so its result
    is checked. That comes too late for a huge value in a sum, which would fail every later step.
    """
    stack, hidden = plan.stack, list(map(get_kind, walk_states(state)))
    if stack.checks:
        return Scope.GRADIENTS | Scope.RESULT if stack.checks_result else Scope.GRADIENTS
    if not stack.syncs or _find_optaxs_check(state):
        return Scope.NOTHING
    if _heals_everything(plan) and not partners():  # A collective would leave no replica sound.
        return Scope.NOTHING
    if any(kind.skips_non_finite for kind in (*stack.kinds, *hidden)):
        return Scope.NOTHING
    if any(kind.place is Place.SYNC for kind in hidden):
        return Scope.NOTHING
    return Scope.REST | Scope.RESULT if _expects_nan(state) else Scope.GRADIENTS


def find_partners(plan: Plan, update: Update, grads: Leaves, state: Tree) -> axes.Axes:
    """Returns the axes of the optimizer's own collectives, along which verdicts may differ.

    A replica that skipped alone would hang the others, or pass its NaN on to them.
    """
    jaxpr = dataflow.try_trace(update, grads, state)
    used = [
        eqn.params.get(key)
        for eqn in dataflow.walk_equations(jaxpr.eqns if jaxpr else [])
        for key in ("axes", "axis_name")
        if "vary" not in eqn.primitive.name and eqn.primitive is not lax.axis_index_p
    ]
    names = dict.fromkeys(x for x in jax.tree.leaves(used) if not isinstance(x, numbers.Integral))
    return tuple(x for x in names if x not in plan.stack.within_replica and axes.is_bound(x))


def passed_optaxs_check(state: Tree) -> Any:
    """Whether `apply_if_finite`, if it wraps the whole optimizer, has taken the last gradients."""
    found = _find_optaxs_check(state)
    return unbox(found.last_finite) if found else True


def _find_optaxs_check(state: Tree) -> optax.ApplyIfFiniteState | None:
    inner = drop_wrappers(state)
    return inner if isinstance(inner, optax.ApplyIfFiniteState) else None


def _heals_everything(plan: Plan) -> bool:
    """Whether a sync can mend every param. Masters of only the params' range would hide an inf."""
    sync, masters, leaves = plan.stack.syncs[0], plan.stack.masters, plan.leaves
    if not sync.method.rules.heals or (masters and masters.storage != "float32"):
        return False
    params = leaves.to_tree(leaves.params | dict.fromkeys(leaves.statistics))
    return leaves.trained.keys() <= trees.name_leaves(select_shared(sync.mask, params)).keys()


def _expects_nan(state: Tree) -> bool:
    """Whether the optimizer holds `optax.zero_nans` or `optax.apply_if_finite`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _EXPECT_NAN))
    return any(isinstance(node, _EXPECT_NAN) for node in nodes)
