"""The power of the loss scale that a value of the backward pass carries: its degree.

JAX's own rules are linear, so each cotangent has degree 1. A custom rule may square one, add a
gradient of its own, or clip one to a fixed bound. Zeros fit any degree, and have `None`.
"""

from fractions import Fraction
from typing import TypeAlias

import numpy as np

from ampgrad._base.dataflow import nested_equations
from ampgrad._jaxpr import primitives
from ampgrad._jaxpr.primitives import names
from ampgrad._jaxpr.steps import Step

Degree: TypeAlias = Fraction | int | None

ADDITIONS = names("add add_any sub")
_TESTS = names("eq ne lt le gt ge")
_JOINS = ADDITIONS | names("""
    clamp complex concatenate dynamic_update_slice max min pad rem scatter scatter-add select_n
    stack
""")
_POWERS = {"cbrt": Fraction(1, 3), "rsqrt": Fraction(-1, 2), "sqrt": Fraction(1, 2), "square": 2}
_CURVED = (primitives.ELEMENTWISE_MATHS - {*_POWERS, "integer_pow", "rem"}) | names(
    "bitcast_convert_type ceil cumlogsumexp cumprod erf floor logistic reduce_prod round tanh"
)
_OPAQUE = names("pure_callback while")
_KEEP_ZEROS = (
    primitives.MOVEMENT
    | primitives.LINEAR_COLLECTIVES
    | _JOINS
    | names("name neg pvary reduce_sum reshard sharding_constraint")
)


def find_required(step: Step, given: list[Degree]) -> Degree:
    """The degree that all floats among the operands must have, or `None` if any will do."""
    is_truncation = step.name == "convert_element_type" and not step.results[0].has_derivative
    if step.name in _CURVED or is_truncation or (step.name in _OPAQUE and not _has_fp16(step)):
        return 0
    return find_common(given) if step.name in _JOINS | _TESTS else None


def _has_fp16(step: Step) -> bool:
    """Then it cannot do without the scale, and is taken for linear."""
    within = (x.aval for eqn in nested_equations(step.params) for x in eqn.outvars)
    return any(getattr(x, "dtype", None) == np.float16 for x in (*step.operands, *within))


def find_common(given: list[Degree]) -> Degree:
    return max((x for x in given if x is not None), default=None)


def find_result(step: Step, given: list[Degree]) -> Degree:
    """From the degrees of the floats among the operands. An unknown kernel is taken for linear."""
    name = step.name
    if name == "mul" or name in primitives.MATMULS:
        return None if None in given else sum(filter(None, given))
    if not any(given):
        return None if name in _KEEP_ZEROS and {*given} == {None} else 0
    first = given[0] or 0
    if name == "div":
        return first - (given[1] or 0)
    if name in _POWERS or name == "integer_pow":
        return first * (_POWERS.get(name) or step.params["y"])
    return 0 if name == "sign" else next(filter(None, given))
