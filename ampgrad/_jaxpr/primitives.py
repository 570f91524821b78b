"""Kinds of primitive, by the names that `jax.make_jaxpr` prints."""


def parse_names(text: str) -> frozenset[str]:
    """Returns the set of the words in `text`, which is shorter to write than a set of strings."""
    return frozenset(text.split())


DOTS = parse_names("dot_general eight_bit_dot")
MATMULS = DOTS | parse_names("conv_general_dilated ragged_dot_general")

ARITHMETIC = parse_names("add add_any sub mul div tanh logistic erf")
COMPARISONS = parse_names("eq ne lt le gt ge eq_to lt_to le_to is_finite argmax argmin")
MOVEMENT = parse_names("""
    broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice
    gather pad reshape rev slice split squeeze stack stop_gradient transpose unstack
""")
SELECTION = parse_names("""
    abs clamp max min neg reduce_max reduce_min reduce_window_max reduce_window_min select_n sign
""")
ELEMENTWISE_MATHS = parse_names("""
    acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf_inv erfc exp exp2 expm1 integer_pow
    log log1p log2 one_minus_square pow rem rsqrt sin sinh sqrt square tan
""")
# Each element of the result comes from the same element of each operand.
ELEMENTWISE = (
    ARITHMETIC
    | ELEMENTWISE_MATHS
    | (COMPARISONS - parse_names("argmax argmin"))
    | parse_names("""
        abs and bitcast_convert_type ceil clamp convert_element_type copy digamma floor lgamma max
        min name neg nextafter not or pvary reduce_precision reshard round select_n
        sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign
        stop_gradient xor
    """)
)
REDUCTIONS = parse_names(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
)
# Their last two axes are a matrix's, and any others a batch's.
FACTORISATIONS = parse_names("""
    cholesky eig eigh geqrf householder_product lu qr schur svd triangular_solve
""")
DRAWS = parse_names("random_bits random_gamma random_poisson")
SCATTERED_SUMS = parse_names("scatter-add scatter-sub")
LINEAR_COLLECTIVES = parse_names("""
    all_gather all_gather_invariant all_to_all ppermute psum psum_invariant reduce_scatter
""")
COLLECTIVES = LINEAR_COLLECTIVES | parse_names("pmax pmin")
