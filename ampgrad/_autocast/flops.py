"""How many FLOPs a matmul takes, and in which dtype it multiplies."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ampgrad._autocast.matmuls import has_algorithm
from ampgrad._jaxpr import eight_bits
from ampgrad._jaxpr.eight_bit_math import FORMATS
from ampgrad._jaxpr.ops import FP32, Value
from ampgrad._jaxpr.primitives import MATMULS

# cuDNN's attention, and its work over that of the forward pass. Scores that the backward kernel
# computes again are not counted, so the totals are those of attention written with `einsum`.
_ATTENTION = {
    f"dot_product_attention_{kind}{direction}_wrapper": work
    for kind in ("", "fp8_")
    for direction, work in (("fwd", 1), ("bwd", 2))
}
_SCALED_MATMUL = "scaled_matmul_wrapper"
_HEADS_BEFORE_POSITIONS = 1  # cuDNN's layout BNTH.

_Preset = lax.DotAlgorithmPreset
# The others take fp32 operands, or emulate them with several 16-bit products.
_PRESET_DTYPES = {
    _Preset.F16_F16_F16: jnp.float16,
    _Preset.F16_F16_F32: jnp.float16,
    _Preset.BF16_BF16_BF16: jnp.bfloat16,
    _Preset.BF16_BF16_F32: jnp.bfloat16,
    _Preset.F64_F64_F64: jnp.float64,
}


def is_matmul(name: str) -> bool:
    """Whether the primitive is a matmul, a convolution, or a cuDNN kernel that multiplies."""
    return name in MATMULS or name in _ATTENTION or name == _SCALED_MATMUL


def find_dtype(eqn: JaxprEqn) -> np.dtype:
    """Returns the dtype in which a matmul multiplies: its algorithm's, or its wider factor's.

    Operands after the first two are scales, statistics or sizes, and do not count.
    """
    if eqn.primitive is eight_bits.dot_p and eqn.params["format"] in FORMATS:
        return np.dtype(FORMATS[eqn.params["format"]])
    dtypes: list[Any] = [Value.from_aval(atom.aval).dtype for atom in eqn.invars[:2]]
    algorithm: Any = eqn.params.get("precision")
    if isinstance(algorithm, lax.DotAlgorithm):
        is_split = algorithm.num_primitive_operations > 1
        dtypes = (
            [FP32] if is_split else [algorithm.lhs_precision_type, algorithm.rhs_precision_type]
        )
    elif has_algorithm(eqn.params) and not algorithm.name.startswith("ANY_F8"):
        dtypes = [_PRESET_DTYPES.get(algorithm, FP32)]
    return max(map(np.dtype, dtypes), key=lambda x: (jnp.issubdtype(x, jnp.inexact), x.itemsize))


def count(eqn: JaxprEqn) -> int:
    """Returns the multiplications and additions of one run of a matmul."""
    name, params = eqn.primitive.name, eqn.params
    lhs, rhs, *others = list_shapes(eqn.invars)
    if name in _ATTENTION:
        keys = rhs[2 if params["layout"] == _HEADS_BEFORE_POSITIONS else 1]
        return _ATTENTION[name] * 2 * math.prod(lhs[:-1]) * keys * (lhs[-1] + others[0][-1])
    if name == _SCALED_MATMUL:
        return 2 * math.prod(lhs) * rhs[1]
    if name == "conv_general_dilated":
        output_features = rhs[params["dimension_numbers"].rhs_spec[0]]
        return (
            2 * math.prod(list_shapes(eqn.outvars)[0]) * math.prod(rhs) // max(output_features, 1)
        )
    if ragged := params.get("ragged_dot_dimension_numbers"):
        numbers, groups = ragged.dot_dimension_numbers, ragged.rhs_group_dimensions
    else:
        numbers, groups = params["dimension_numbers"], ()
    (_, contracting), (_, batch) = numbers
    shared = {*contracting, *batch, *groups}
    return 2 * math.prod(lhs) * math.prod(n for axis, n in enumerate(rhs) if axis not in shared)


def list_shapes(atoms: Sequence[Any]) -> list[tuple[int, ...]]:
    return [atom.aval.shape for atom in atoms]
