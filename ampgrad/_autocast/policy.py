"""The three classes of primitive, and the user's changes to them."""

import dataclasses
import difflib
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from ampgrad._jaxpr.eight_bit_math import FORMATS
from ampgrad._jaxpr.primitives import (
    ARITHMETIC,
    COMPARISONS,
    ELEMENTWISE_MATHS,
    MATMULS,
    MOVEMENT,
    SELECTION,
    parse_names,
)

# The default members of the class that follows its inputs. Only arithmetic rounds.
FOLLOWING = (
    ARITHMETIC
    | COMPARISONS
    | MOVEMENT
    | SELECTION
    | parse_names("all_to_all name ppermute reshard sharding_constraint top_k")
)

# They leave the range of 16 bits or lose its digits, so they are widened if traced in 16 bits.
_SENSITIVE = parse_names("""
    cosh cumlogsumexp cumprod cumsum exp exp2 expm1 integer_pow lgamma log log1p log2 pow
    psum psum_invariant reduce_prod reduce_scatter reduce_sum reduce_window_sum rsqrt scatter-add
    scatter-sub sinh sqrt square tan
""")
# Other primitives, such as a kernel's, may be tied to the dtypes that they were traced with.
TAKE_ANY_FLOAT = (
    FOLLOWING
    | _SENSITIVE
    | ELEMENTWISE_MATHS
    | parse_names("ceil cummax cummin digamma floor iota pvary round scatter sort tile")
)

HAVE_BODIES = parse_names("""
    closed_call cond custom_jvp_call custom_vjp_call jit remat2 scan shard_map while
""")
_HAVE_NO_16_BIT_FORM = parse_names("""
    bitcast_convert_type cholesky complex convert_element_type custom_linear_solve eig eigh fft
    hessenberg householder_product lu qr random_gamma rng_uniform schur svd triangular_solve
    tridiagonal tridiagonal_solve get swap
""")


@dataclasses.dataclass(frozen=True)
class Policy:
    """Which primitives run in `dtype` (`half`), and which only if their operands are in it.

    A primitive in neither `half` nor `following` runs as traced.
    """

    dtype: np.dtype
    half: frozenset[str]
    following: frozenset[str]
    reclassed: frozenset[str]  # Classed by the user.
    fp32_scopes: tuple[str, ...]
    matmuls: str | None  # The 8-bit format, if any.
    half_scopes: tuple[str, ...]

    @functools.cached_property
    def sensitive(self) -> frozenset[str]:
        """The primitives that run in fp32 even if they were traced in 16 bits."""
        return (_SENSITIVE | self.reclassed) - self.half - self.following

    @classmethod
    def from_arguments(
        cls, dtype: Any, matmuls: Any, half_scopes: Any, fp32_scopes: Any, **given: Any
    ) -> "Policy":
        """Checks the arguments of `autocast`, and returns the policy that they describe.

        `given` holds the three `_ops` arguments.
        """
        classes = {argument: _parse_primitives(argument, ops) for argument, ops in given.items()}
        for first, second in itertools.combinations(classes, 2):
            if shared := classes[first] & classes[second]:
                raise ValueError(
                    f"{min(shared)!r} is in both {first}={given[first]!r} and "
                    f"{second}={given[second]!r}. Put each primitive in one class."
                )
        reclassed = frozenset().union(*classes.values())
        policy = cls(
            dtype=_parse_dtype(dtype),
            half=(MATMULS - reclassed) | classes["half_ops"],
            following=(FOLLOWING - reclassed) | classes["follow_ops"],
            reclassed=reclassed,
            fp32_scopes=_parse_scopes("fp32_scopes", fp32_scopes),
            matmuls=_parse_format(matmuls),
            half_scopes=_parse_scopes("half_scopes", half_scopes),
        )
        if policy.matmuls and policy.dtype == jnp.float32:
            raise ValueError(
                f"matmuls={matmuls!r} needs autocast, which dtype={dtype!r} turns off. Pass "
                "jnp.bfloat16, or matmuls=None."
            )
        return policy


def _parse_format(matmuls: Any) -> str | None:
    if matmuls is None or (isinstance(matmuls, str) and matmuls in FORMATS):
        return matmuls
    raise ValueError(
        f"matmuls={matmuls!r} is no 8-bit format. Pass 'fp8' for an H100 or newer, 'int8' for a "
        "TPU or an older GPU, or None."
    )


def _parse_dtype(dtype: Any) -> np.dtype:
    """Returns `dtype` as a NumPy dtype, or raises if autocast cannot compute in it."""
    fix = "Pass jnp.bfloat16 or jnp.float16, or else jnp.float32 or None to change nothing."
    try:
        checked = jnp.dtype(jnp.float32 if dtype is None else dtype)
    except TypeError:
        raise TypeError(f"dtype={dtype!r} is not a dtype. {fix}") from None
    if checked not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(f"dtype={dtype!r} is not a 16-bit float. {fix}")
    return checked


def _parse_entries(argument: str, value: Any, kinds: tuple[type, ...], fix: str) -> tuple[Any, ...]:
    """Returns one entry or a collection as a tuple, or raises if one is not of these `kinds`."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    entries = tuple(value) if is_collection else (value,)
    for entry in entries:
        if not isinstance(entry, kinds):
            raise TypeError(f"{argument}={value!r} holds {entry!r}, which is not a name. {fix}")
    return entries


def _parse_scopes(argument: str, value: Any) -> tuple[str, ...]:
    """Returns a `_scopes` argument as a tuple, or raises if a name in it is empty."""
    fix = "Pass names or paths of scopes, such as ['head', 'block0/attention']."
    scopes = _parse_entries(argument, value, (str,), fix)
    if not all(all(scope.split("/")) for scope in scopes):
        raise ValueError(f"{argument}={value!r} holds an empty name. {fix}")
    return scopes


def _parse_primitives(argument: str, value: Any) -> frozenset[str]:
    """Returns the names in an `_ops` argument, or raises if one cannot be in that class."""
    fix = "Pass primitives, or their names as jax.make_jaxpr prints them, such as ['tanh']."
    found = set()
    for entry in _parse_entries(argument, value, (str, Primitive), fix):
        name = entry if isinstance(entry, str) else entry.name
        problem = f"{argument}={value!r} holds {name!r}, which"
        if isinstance(entry, str) and name not in _list_known_primitives():
            close = difflib.get_close_matches(name, _list_known_primitives(), n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{problem} is not the name of a JAX primitive.{guess} {fix}")
        if name in HAVE_BODIES:
            raise ValueError(
                f"{problem} only calls other operations. Name those, or keep the whole call in "
                "fp32 with ampgrad.keep_fp32."
            )
        if name in _HAVE_NO_16_BIT_FORM and argument != "fp32_ops":
            raise ValueError(f"{problem} cannot run in 16 bits. Remove it.")
        found.add(name)
    return frozenset(found)


@functools.cache
def _list_known_primitives() -> frozenset[str]:
    """Returns the names of the primitives that JAX exports, or that autocast has a rule for."""
    exported = itertools.chain(vars(lax).values(), vars(primitives).values())
    public = {entry.name for entry in exported if isinstance(entry, Primitive)}
    collectives = parse_names("all_gather_invariant psum_invariant pvary reduce_scatter")
    return MATMULS | FOLLOWING | HAVE_BODIES | _HAVE_NO_16_BIT_FORM | collectives | public
