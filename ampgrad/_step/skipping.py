"""Skips that are not a guard's: those of local SGD itself, and of `optax.apply_if_finite`.

Without the former, one bad batch would cost a replica for good: no update repairs a NaN, and no
sync reaches the moments or the params that stay local.
"""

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


def is_needed(plan: Plan, update: Update, grads: Leaves, state: Tree) -> bool:
    """Whether local SGD must skip a step that is not finite, since nothing else sees to it."""
    stack, hidden = plan.stack, list(map(get_kind, walk_states(state)))
    if not stack.syncs or _heals_everything(plan):
        return False
    if any(kind.skips_non_finite for kind in (*stack.kinds, *hidden)):
        return False
    if any(kind.place is Place.SYNC for kind in hidden) or _expects_nan(state):
        return False
    jaxpr = dataflow.try_trace(update, grads, state)
    return jaxpr is None or not _communicates(jaxpr, stack.synced_and_model_axes)


def passed_optaxs_check(state: Tree) -> Any:
    """Whether `apply_if_finite`, if it wraps the whole optimizer, has taken the last gradients."""
    inner = drop_wrappers(state)
    return unbox(inner.last_finite) if isinstance(inner, optax.ApplyIfFiniteState) else True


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
