"""What a user's function does with its arguments, read from its jaxpr.

No lambda, chain or `jit` can hide that, as they hide a type or a name.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives

Marks = frozenset[Hashable]  # What is known of where a value comes from.
Rule = Callable[[JaxprEqn, list[Marks]], list[Marks]]  # From the operands' marks to the results'.


def try_trace(fn: Callable[..., Any], *args: Any) -> Jaxpr | None:
    """Returns the jaxpr of `fn(*args)`, or `None` if `fn` needs concrete values."""
    try:
        return jax.make_jaxpr(fn)(*args).jaxpr
    except TypeError:
        return None


def flag_needed(jaxpr: Jaxpr, results: Iterable[bool]) -> list[bool]:
    """Returns a flag for each argument: whether one of the chosen `results` depends on it."""
    found = _collect_ids(jaxpr.outvars, results)
    for eqn in reversed(jaxpr.eqns):
        wanted = _flag_members(eqn.outvars, found)
        if any(wanted):
            inputs = (
                flag_needed(body, wanted)
                if (body := _find_jit_body(eqn))
                else itertools.repeat(True)
            )
            found |= _collect_ids(eqn.invars, inputs)
    return _flag_members(jaxpr.invars, found)


def propagate(jaxpr: Jaxpr, arguments: Iterable[Marks], rule: Rule) -> list[Marks]:
    """Carries the marks of `arguments` forward through `jaxpr`, and returns those of its results.

    `rule` is asked only about the equations that have a marked operand.
    """
    known = dict(zip(map(id, jaxpr.invars), arguments, strict=False))
    for eqn in jaxpr.eqns:
        if any(operands := [known.get(id(x), Marks()) for x in eqn.invars]):
            known.update(zip(map(id, eqn.outvars), rule(eqn, operands), strict=True))
    return [known.get(id(x), Marks()) for x in jaxpr.outvars]


def find_dependents(jaxpr: Jaxpr, arguments: Iterable[bool]) -> list[bool]:
    """Returns, for each result, whether it depends on the chosen `arguments`."""

    def rule(eqn: JaxprEqn, operands: list[Marks]) -> list[Marks]:
        body = _find_jit_body(eqn)
        return mark(
            find_dependents(body, map(bool, operands)) if body else [True] * len(eqn.outvars)
        )

    return list(map(bool, propagate(jaxpr, mark(arguments), rule)))


def mark(flags: Iterable[bool]) -> list[Marks]:
    """Returns one and the same mark for each true flag, and none for the others."""
    return [Marks([True] if flag else []) for flag in flags]


def walk_equations(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yields each equation and those within it."""
    for eqn in equations:
        yield eqn
        yield from walk_bodies(eqn.params)


def walk_bodies(params: dict[str, Any]) -> Iterator[JaxprEqn]:
    """Yields the equations in the bodies of the equation that has these `params`, at any depth."""
    for body in jaxprs_in_params(params):
        yield from walk_equations(body.eqns)


def is_in_scope(eqn: JaxprEqn, scope: str) -> bool:
    return any(entry.name == scope for entry in eqn.source_info.name_stack.stack)


def _find_jit_body(eqn: JaxprEqn) -> Jaxpr | None:
    """Returns the body of a `jit`, and `None` for any other equation.

    In a loop or a branch, every result is taken to depend on every operand.
    """
    return next(jaxprs_in_params(eqn.params)) if eqn.primitive is primitives.jit_p else None


def _collect_ids(variables: Iterable[Any], flags: Iterable[bool]) -> set[int]:
    return set(map(id, itertools.compress(variables, flags)))


def _flag_members(variables: Iterable[Any], found: set[int]) -> list[bool]:
    return [id(variable) in found for variable in variables]
