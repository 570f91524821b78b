"""Skips that are not a guard's: those of local SGD itself, and of `optax.apply_if_finite`.

Without the former, one bad batch would cost a replica for good: no update repairs a NaN, and no
sync reaches the moments or the params that stay local.
"""

import enum
from typing import Any

import jax
import optax
from jax.extend.core import Jaxpr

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
    RESULT = enum.auto()  # The new params and the optimizer's new state.


def choose_scope(plan: Plan, update: Update, grads: Leaves, state: Tree) -> Scope:
    """Returns what the loss scale checks, or else what local SGD must, if nothing sees to it.

    An optimizer that cleans NaN or has a collective must get every gradient. It may clean too late
    or only in part, so its result is checked.
    """
    stack, hidden = plan.stack, list(map(get_kind, walk_states(state)))
    if stack.checks:
        return Scope.GRADIENTS | Scope.RESULT if stack.checks_result else Scope.GRADIENTS
    if not stack.syncs or _heals_everything(plan) or _find_optaxs_check(state):
        return Scope.NOTHING
    if any(kind.skips_non_finite for kind in (*stack.kinds, *hidden)):
        return Scope.NOTHING
    if any(kind.place is Place.SYNC for kind in hidden):
        return Scope.NOTHING
    jaxpr = dataflow.try_trace(update, grads, state)
    if _expects_nan(state) or (jaxpr and _communicates(jaxpr, stack.synced_and_model_axes)):
        return Scope.RESULT
    return Scope.GRADIENTS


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


def _communicates(jaxpr: Jaxpr, names: axes.Axes) -> bool:
    """Whether the optimizer has a collective of its own, which a skipping replica would miss."""
    equations = (x for x in dataflow.walk_equations(jaxpr.eqns) if "vary" not in x.primitive.name)
    used = [eqn.params.get(key) for eqn in equations for key in ("axes", "axis_name")]
    return any(name in names for name in jax.tree.leaves(used))
