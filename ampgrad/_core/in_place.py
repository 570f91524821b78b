"""Barriers that let XLA's CPU backend work in place.

Clipping divides each gradient and hands the result to both of Adam's moments. XLA's CPU backend
will not repeat a division, so it stores all the quotients: 4 bytes per param of fresh memory. A
barrier after the last read of each gradient makes it overwrite the gradient instead. Barriers
change no value.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.core
from jax import lax
from jax.extend.core import Var

from ampgrad._core import versions
from ampgrad._core.arguments import is_traced
from ampgrad._core.trees import Tree


def _barriers_help() -> bool:
    """Other backends fuse several results into one kernel, which a barrier would prevent."""
    return jax.default_backend() == "cpu" and versions.KEEPS_BARRIERS


def staged(x: jax.Array) -> jax.Array:
    """`x`, computed in a pass of its own."""
    return lax.optimization_barrier(x) if _barriers_help() else x


def overwriting_gradients(update: Callable[[Tree], Tree], grads: Tree) -> Tree:
    """Returns `update(grads)`."""
    if not (_barriers_help() and any(map(is_traced, jax.tree.leaves(grads)))):
        return update(grads)
    traced: Any
    traced, shapes = jax.make_jaxpr(update, return_shape=True)(grads)
    jaxpr = traced.jaxpr
    pinned = _rescaled_gradients(jaxpr)

    equations = []
    for equation in jaxpr.eqns:
        if pinned.isdisjoint(equation.outvars):
            equations.append(equation)
            continue
        result = Var(equation.outvars[0].aval)
        equations += [
            equation.replace(outvars=[result]),
            equation.replace(primitive=lax.optimization_barrier_p, invars=[result], params={}),
        ]
    results = jax.core.eval_jaxpr(
        jaxpr.replace(eqns=equations), traced.consts, *jax.tree.leaves(grads)
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rescaled_gradients(jaxpr: Any) -> set[Var]:
    """For each gradient that is divided, the value that takes its place and is read repeatedly."""
    readers = collections.defaultdict(list)
    for equation in jaxpr.eqns:
        for operand in equation.invars:
            if isinstance(operand, Var):
                readers[operand].append(equation)

    found = set()
    for grad in jaxpr.invars:
        if any(reader.primitive is lax.div_p for reader in readers[grad]):
            last = readers[grad][-1]
            if last.primitive is lax.select_n_p and len(readers[last.outvars[0]]) > 1:
                found.add(last.outvars[0])
    return found
