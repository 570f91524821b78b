"""Whether local SGD must itself skip a step whose gradients are not finite."""

from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts.checks import Update
from ampgrad._step.plan import Plan


def is_needed(plan: Plan, update: Update, grads: Leaves, state: Tree) -> bool:
    return False
