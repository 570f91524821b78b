"""What a user's function does with its arguments, read from its jaxpr.

No lambda, chain or `jit` can hide that, as they hide a type or a name.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params


def jaxpr_of(fn: Callable[..., Any], *args: Any) -> Jaxpr | None:
    """`None` for a function that needs concrete values, and so runs only outside `jit`."""
    try:
        return jax.make_jaxpr(fn)(*args).jaxpr
    except TypeError:
        return None


def needed(jaxpr: Jaxpr) -> set[int]:
    """The ids of the variables that the results depend on."""
    found = set(map(id, jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if not found.isdisjoint(map(id, eqn.outvars)):
            found.update(map(id, eqn.invars))
    return found


def following(jaxpr: Jaxpr, sources: Iterable[Any]) -> tuple[list[JaxprEqn], set[int]]:
    """The equations that depend on the variables in `sources`, and the ids of all that do."""
    equations, found = [], set(map(id, sources))
    for eqn in jaxpr.eqns:
        if not found.isdisjoint(map(id, eqn.invars)):
            equations.append(eqn)
            found.update(map(id, eqn.outvars))
    return equations, found


def nested(equations: Iterable[JaxprEqn], *, outside: str = "") -> Iterator[JaxprEqn]:
    """Each equation and those within it, leaving out the named scope `outside`."""
    for eqn in equations:
        if not (outside and is_in_scope(eqn, outside)):
            yield eqn
            for body in jaxprs_in_params(eqn.params):
                yield from nested(body.eqns, outside=outside)


def is_in_scope(eqn: JaxprEqn, scope: str) -> bool:
    return any(entry.name == scope for entry in eqn.source_info.name_stack.stack)
