"""Where the results of a function get their signs from, read from its jaxpr."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

Marks = frozenset[Hashable]
Rule = Callable[[JaxprEqn, list[Marks]], Marks]  # Those of the results, from those of the operands.

_ROOTS = {"pow", "rsqrt", "sqrt"}
_MAGNITUDES = {"abs", "exp", "exp2", "logistic", "square", *_ROOTS}
_PRODUCTS = {"div", "dot_general", "mul"}
_DIFFERENCE = "difference"


def following(jaxpr: Jaxpr, count: int) -> list[bool]:
    """For each result, whether the first `count` arguments reach it without being squared."""

    def rule(eqn: JaxprEqn, operands: list[Marks]) -> Marks:
        return Marks() if _loses_sign(eqn, map(bool, operands)) else Marks().union(*operands)

    return list(map(bool, _spread(jaxpr, [Marks([True])] * count, rule)))


def takes_root_of_difference(jaxpr: Jaxpr, arguments: Iterable[bool]) -> bool:
    """Whether one of the chosen `arguments` is subtracted from another under a root."""
    roots = []

    def rule(eqn: JaxprEqn, operands: list[Marks]) -> Marks:
        name, marks = eqn.primitive.name, Marks().union(*operands)
        if name in _ROOTS and _DIFFERENCE in operands[0]:
            roots.append(name != "pow" or getattr(eqn.invars[1], "val", 0.5) % 1 != 0)
        if name == "sub" and all(operands) and operands[0].isdisjoint(operands[1]):
            return marks | {_DIFFERENCE}
        is_gone = _loses_sign(eqn, (_DIFFERENCE in x for x in operands))
        return marks - {_DIFFERENCE} if is_gone else marks

    _spread(jaxpr, [Marks([index] * chosen) for index, chosen in enumerate(arguments)], rule)
    return any(roots)


def _spread(jaxpr: Jaxpr, arguments: list[Marks], rule: Rule) -> list[Marks]:
    """The marks of the results. A scalar passes none on, since it is most likely a step size."""
    known = dict(zip(map(id, jaxpr.invars), arguments, strict=False))
    for eqn in jaxpr.eqns:
        if not any(operands := [known.get(id(x), Marks()) for x in eqn.invars]):
            continue
        # The last operands of a call, a branch or a loop are the arguments of its body.
        bodies = [x for x in jaxprs_in_params(eqn.params) if len(x.outvars) == len(eqn.outvars)]
        found = [_spread(x, operands[len(operands) - len(x.invars) :], rule) for x in bodies]
        found = found or [[rule(eqn, operands)] * len(eqn.outvars)]
        for result, *marks in zip(eqn.outvars, *found, strict=True):
            if _holds_floats(result.aval):
                known[id(result)] = Marks().union(*marks)
    return [known.get(id(x), Marks()) for x in jaxpr.outvars]


def _loses_sign(eqn: JaxprEqn, have_it: Iterable[bool]) -> bool:
    name = eqn.primitive.name
    is_even = name == "integer_pow" and eqn.params["y"] % 2 == 0
    return is_even or name in _MAGNITUDES or (name in _PRODUCTS and all(have_it))


def _holds_floats(aval: Any) -> bool:
    return bool(getattr(aval, "shape", ())) and jnp.issubdtype(aval.dtype, jnp.floating)
