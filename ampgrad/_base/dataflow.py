"""What a user's function does with its arguments, read from its jaxpr.

No lambda, chain or `jit` can hide that, as they hide a type or a name.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives


def jaxpr_of(fn: Callable[..., Any], *args: Any) -> Jaxpr | None:
    """`None` for a function that needs concrete values, and so runs only outside `jit`."""
    try:
        return jax.make_jaxpr(fn)(*args).jaxpr
    except TypeError:
        return None


def needed(jaxpr: Jaxpr, results: Iterable[bool]) -> list[bool]:
    """Which arguments the chosen `results` depend on."""
    found = _chosen(jaxpr.outvars, results)
    for eqn in reversed(jaxpr.eqns):
        wanted = _among(eqn.outvars, found)
        if any(wanted):
            inputs = needed(body, wanted) if (body := _body(eqn)) else itertools.repeat(True)
            found |= _chosen(eqn.invars, inputs)
    return _among(jaxpr.invars, found)


def following(
    jaxpr: Jaxpr, arguments: Iterable[bool], *, outside: str
) -> tuple[list[JaxprEqn], list[bool]]:
    """What depends on the chosen `arguments`: equations `outside` a scope, and which results."""
    equations, found = [], _chosen(jaxpr.invars, arguments)
    for eqn in jaxpr.eqns:
        given = _among(eqn.invars, found)
        if any(given):
            if body := _body(eqn):
                within, outputs = following(body, given, outside=outside)
            else:
                within, outputs = list(nested([eqn], outside=outside)), itertools.repeat(True)
            equations += [] if is_in_scope(eqn, outside) else within
            found |= _chosen(eqn.outvars, outputs)
    return equations, _among(jaxpr.outvars, found)


def nested(equations: Iterable[JaxprEqn], *, outside: str = "") -> Iterator[JaxprEqn]:
    """Each equation and those within it, leaving out the named scope `outside`."""
    for eqn in equations:
        if not (outside and is_in_scope(eqn, outside)):
            yield eqn
            yield from nested_equations(eqn.params, outside=outside)


def nested_equations(params: dict[str, Any], *, outside: str = "") -> Iterator[JaxprEqn]:
    """Those within the equation that has these `params`."""
    for body in jaxprs_in_params(params):
        yield from nested(body.eqns, outside=outside)


def is_in_scope(eqn: JaxprEqn, scope: str) -> bool:
    return any(entry.name == scope for entry in eqn.source_info.name_stack.stack)


def _body(eqn: JaxprEqn) -> Jaxpr | None:
    """That of a plain call. In a loop or a branch, everything is taken to depend on everything."""
    return next(jaxprs_in_params(eqn.params)) if eqn.primitive is primitives.jit_p else None


def _chosen(variables: Iterable[Any], flags: Iterable[bool]) -> set[int]:
    return set(map(id, itertools.compress(variables, flags)))


def _among(variables: Iterable[Any], found: set[int]) -> list[bool]:
    return [id(variable) in found for variable in variables]
