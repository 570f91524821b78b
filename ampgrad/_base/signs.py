"""Which results of a function take their sign from its arguments, as a first moment does."""

from collections.abc import Iterable

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

_MAGNITUDES = {"abs", "exp", "exp2", "logistic", "pow", "rsqrt", "sqrt", "square"}
_PRODUCTS = {"div", "dot_general", "mul"}


def following(jaxpr: Jaxpr, arguments: Iterable[bool]) -> list[bool]:
    """For each result, whether a chosen argument reaches it without being squared on the way.

    A scalar passes no sign on, since it is most likely a step size.
    """
    signed = {id(x) for x, is_chosen in zip(jaxpr.invars, arguments, strict=False) if is_chosen}
    for eqn in jaxpr.eqns:
        if any(operands := [id(x) in signed for x in eqn.invars]):
            results = zip(eqn.outvars, _results(eqn, operands), strict=True)
            signed |= {id(x) for x, follows in results if follows and _holds_floats(x.aval)}
    return [id(x) in signed for x in jaxpr.outvars]


def _results(eqn: JaxprEqn, operands: list[bool]) -> list[bool]:
    name, count = eqn.primitive.name, len(eqn.outvars)
    if bodies := list(jaxprs_in_params(eqn.params)):
        # The last operands of a call, a branch or a loop are the arguments of its body.
        found = [
            following(body, operands[len(operands) - len(body.invars) :])
            for body in bodies
            if len(body.outvars) == count
        ]
        return [any(results[index] for results in found) for index in range(count)]
    is_even = name == "integer_pow" and eqn.params["y"] % 2 == 0
    return [not (is_even or name in _MAGNITUDES or (name in _PRODUCTS and all(operands)))] * count


def _holds_floats(aval: object) -> bool:
    return bool(getattr(aval, "shape", ())) and jnp.issubdtype(aval.dtype, jnp.floating)  # pyright: ignore[reportAttributeAccessIssue]
