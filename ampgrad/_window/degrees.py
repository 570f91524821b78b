"""The power of the loss scale that a value of the backward pass carries: its degree.

JAX's own rules are linear, so each cotangent has degree 1. A custom rule may square one, add a
gradient of its own, or clip one to a fixed bound. Zeros fit any degree, and have `None`.
"""

from fractions import Fraction
from typing import TypeAlias

import numpy as np

from ampgrad._base.dataflow import walk_bodies
from ampgrad._jaxpr import primitives
from ampgrad._jaxpr.ops import Op
from ampgrad._jaxpr.primitives import parse_names

Degree: TypeAlias = Fraction | int | None

ADDITIONS = parse_names("add add_any sub")
_TESTS = parse_names("eq ne lt le gt ge")
_JOINS = ADDITIONS | parse_names("""
    clamp complex concatenate dynamic_update_slice max min pad rem scatter scatter-add select_n
    stack
""")
_POWERS = {"cbrt": Fraction(1, 3), "rsqrt": Fraction(-1, 2), "sqrt": Fraction(1, 2), "square": 2}
_CURVED = (primitives.ELEMENTWISE_MATHS - {*_POWERS, "integer_pow", "rem"}) | parse_names(
    "bitcast_convert_type ceil cumlogsumexp cumprod erf floor logistic reduce_prod round tanh"
)
_OPAQUE = parse_names("pure_callback while")
_KEEP_ZEROS = (
    primitives.MOVEMENT
    | primitives.LINEAR_COLLECTIVES
    | _JOINS
    | parse_names("name neg pvary reduce_sum reshard sharding_constraint")
)


def find_required(op: Op, given: list[Degree]) -> Degree:
    """Returns the degree that all of an op's float operands must have, or `None` if any will do."""
    is_truncation = op.name == "convert_element_type" and not op.results[0].has_derivative
    if op.name in _CURVED or is_truncation or (op.name in _OPAQUE and not _has_fp16(op)):
        return 0
    return find_common(given) if op.name in _JOINS | _TESTS else None


def _has_fp16(op: Op) -> bool:
    """Whether an op takes or holds fp16 values.

    Then it needs the scale, and is taken for linear.
    """
    within = (x.aval for eqn in walk_bodies(op.params) for x in eqn.outvars)
    return any(getattr(x, "dtype", None) == np.float16 for x in (*op.operands, *within))


def find_common(given: list[Degree]) -> Degree:
    """Returns the degree to bring several values to: the highest, or `None` if all are zeros."""
    return max((x for x in given if x is not None), default=None)


def find_result(op: Op, given: list[Degree]) -> Degree:
    """Returns the degree of an op's results, from those `given` for its float operands.

    An unknown kernel is taken for linear.
    """
    name = op.name
    if name == "mul" or name in primitives.MATMULS:
        return None if None in given else sum(filter(None, given))
    if not any(given):
        return None if name in _KEEP_ZEROS and {*given} == {None} else 0
    first = given[0] or 0
    if name == "div":
        return first - (given[1] or 0)
    if name in _POWERS or name == "integer_pow":
        return first * (_POWERS.get(name) or op.params["y"])
    return 0 if name == "sign" else next(filter(None, given))
