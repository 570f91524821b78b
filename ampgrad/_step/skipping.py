"""Skips that are not a guard's: those of local SGD itself, and of `optax.apply_if_finite`.

Without the former, one bad batch would cost a replica for good: no update repairs a NaN, and no
sync reaches the moments or the params that stay local.
"""

from typing import Any

import jax
import optax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from ampgrad._base import axes, dataflow, dtypes, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts.checks import SAFE_SCOPE, Update
from ampgrad._parts.sync import what
from ampgrad._state import (
    LocalSGDState,
    LossScaleState,
    SpikeState,
    all_states,
    unboxed,
    without_wrappers,
)
from ampgrad._step.plan import Plan


def is_needed(plan: Plan, update: Update, grads: Leaves, state: Tree) -> bool:
    """Whether local SGD must skip, with no loss scale. `state` is what `update` runs on."""
    stack = plan.stack
    if not stack.syncs or stack.spikes or _heals_everything(plan):
        return False
    if any(isinstance(x, LossScaleState | SpikeState | LocalSGDState) for x in all_states(state)):
        return False
    if (jaxpr := dataflow.jaxpr_of(update, grads, state)) is None:
        return True
    names = stack.synced_and_model_axes
    return not (_looks_for_nan(jaxpr, len(grads), state) or _communicates(jaxpr, names))


def passed_optaxs_check(state: Tree) -> Any:
    """False if `apply_if_finite`, around the whole optimizer, has refused the last gradients."""
    inner = without_wrappers(state)
    return unboxed(inner.last_finite) if isinstance(inner, optax.ApplyIfFiniteState) else True


def _heals_everything(plan: Plan) -> bool:
    """Masters with only the params' range would hide an inf from the sync."""
    sync, masters, leaves = plan.stack.syncs[0], plan.stack.masters, plan.leaves
    if not sync.merge.rules.heals or (masters and masters.storage != "float32"):
        return False
    params = leaves.tree(leaves.params | dict.fromkeys(leaves.statistics))
    return leaves.trained.keys() <= trees.by_name(what.shared_part(sync.mask, params)).keys()


def _looks_for_nan(jaxpr: Jaxpr, grads: int, state: Tree) -> bool:
    """In the gradients, as `optax.zero_nans` does. Such an optimizer means to get them."""
    is_moment = [False] * grads + list(map(dtypes.is_inexact, jax.tree.leaves(state)))
    of_grads, _ = dataflow.following(jaxpr, [True] * grads, outside=SAFE_SCOPE)
    of_moments, _ = dataflow.following(jaxpr, is_moment, outside=SAFE_SCOPE)

    def is_test(eqn: JaxprEqn) -> bool:
        is_isnan = eqn.primitive is lax.ne_p and eqn.invars[0] is eqn.invars[1]
        return is_isnan or eqn.primitive is lax.is_finite_p

    return sum(map(is_test, of_grads)) > sum(map(is_test, of_moments))


def _communicates(jaxpr: Jaxpr, names: axes.Axes) -> bool:
    """A replica that skipped such an optimizer would miss its collective."""
    equations = (x for x in dataflow.nested(jaxpr.eqns) if "vary" not in x.primitive.name)
    used = [eqn.params.get(key) for eqn in equations for key in ("axes", "axis_name")]
    return any(name in names for name in jax.tree.leaves(used))
