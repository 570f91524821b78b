"""Kinds of primitive, by the names that `jax.make_jaxpr` prints."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMULS = names("dot_general conv_general_dilated ragged_dot_general")

ARITHMETIC = names("add add_any sub mul div tanh logistic erf")
COMPARISONS = names("eq ne lt le gt ge eq_to lt_to le_to is_finite argmax argmin")
MOVEMENT = names("""
    broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice
    gather pad reshape rev slice split squeeze stack stop_gradient transpose unstack
""")
SELECTION = names("""
    abs clamp max min neg reduce_max reduce_min reduce_window_max reduce_window_min select_n sign
""")
ELEMENTWISE_MATHS = names("""
    acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf_inv erfc exp exp2 expm1 integer_pow
    log log1p log2 one_minus_square pow rem rsqrt sin sinh sqrt square tan
""")
