"""Where the results of a function get their signs from, read from its jaxpr."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from ampgrad._base.dataflow import Marks, mark, propagate

_Rule = Callable[[JaxprEqn, list[Marks]], Marks]  # The marks that all results of an equation get.

_ROOTS = {"pow", "rsqrt", "sqrt"}
_MAGNITUDES = {"abs", "exp", "exp2", "logistic", "square", *_ROOTS}
_PRODUCTS = {"div", "dot_general", "eight_bit_dot", "mul"}
_DIFFERENCE = "difference"


def flag_signed(jaxpr: Jaxpr, count: int) -> list[bool]:
    """Returns a flag for each result: whether its sign follows the first `count` arguments."""

    def rule(eqn: JaxprEqn, operands: list[Marks]) -> Marks:
        return Marks() if _is_sign_lost(eqn, map(bool, operands)) else Marks().union(*operands)

    return list(map(bool, _spread(jaxpr, mark([True] * count), rule)))


def has_root_of_difference(jaxpr: Jaxpr, arguments: Iterable[bool]) -> bool:
    """Whether one of the chosen `arguments` is subtracted from another under a root."""
    roots = []

    def rule(eqn: JaxprEqn, operands: list[Marks]) -> Marks:
        name, marks = eqn.primitive.name, Marks().union(*operands)
        if name in _ROOTS and _DIFFERENCE in operands[0]:
            roots.append(name != "pow" or getattr(eqn.invars[1], "val", 0.5) % 1 != 0)
        if name == "sub" and all(operands) and operands[0].isdisjoint(operands[1]):
            return marks | {_DIFFERENCE}
        is_gone = _is_sign_lost(eqn, (_DIFFERENCE in x for x in operands))
        return marks - {_DIFFERENCE} if is_gone else marks

    _spread(jaxpr, [Marks([index] * chosen) for index, chosen in enumerate(arguments)], rule)
    return any(roots)


def _spread(jaxpr: Jaxpr, arguments: list[Marks], rule: _Rule) -> list[Marks]:
    """Propagates marks through `jaxpr` and all its bodies, by `rule` for each plain equation.

    Only arrays of floats carry marks. A scalar passes none on, since it is most likely a step size.
    """

    def enter(eqn: JaxprEqn, operands: list[Marks]) -> list[Marks]:
        # The last operands of a call, a branch or a loop are the arguments of its body.
        bodies = [x for x in jaxprs_in_params(eqn.params) if len(x.outvars) == len(eqn.outvars)]
        found = [_spread(x, operands[len(operands) - len(x.invars) :], rule) for x in bodies]
        found = found or [[rule(eqn, operands)] * len(eqn.outvars)]
        return [
            Marks().union(*marks) if _is_float_array(result.aval) else Marks()
            for result, *marks in zip(eqn.outvars, *found, strict=True)
        ]

    return propagate(jaxpr, arguments, enter)


def _is_sign_lost(eqn: JaxprEqn, have_it: Iterable[bool]) -> bool:
    """Whether an equation drops the sign that the flagged operands have, as squaring does."""
    name = eqn.primitive.name
    is_even = name == "integer_pow" and eqn.params["y"] % 2 == 0
    return is_even or name in _MAGNITUDES or (name in _PRODUCTS and all(have_it))


def _is_float_array(aval: Any) -> bool:
    return bool(getattr(aval, "shape", ())) and jnp.issubdtype(aval.dtype, jnp.floating)
