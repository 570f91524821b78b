"""Numbers that change their type on the way in. None may change its value."""

from typing import Any

import jax
import numpy as np

from ampgrad._base import dtypes, names
from ampgrad._base.trees import Name


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic)


def as_number(saved: Any, like: Any) -> Any:
    """Returns a Python number, of the type of `like` if that holds it.

    In a target, `0` may stand for any number.
    """
    value = np.asarray(saved).item()
    try:
        return type(like)(value) if type(like)(value) == value else value
    except (TypeError, ValueError, OverflowError):  # Such as inf for an int.
        return value


def cast_exactly(name: Name, saved: Any, dtype: Any, owner: str) -> np.ndarray:
    """Casts `saved` to `dtype`, and refuses to change its value.

    A float may only be rounded to fp32, as JAX does with a Python one.
    """
    saved = np.asarray(saved)
    with np.errstate(all="ignore"):
        result = (saved if np.dtype(dtype).kind == "c" else saved.real).astype(dtype)
        if dtypes.is_inexact(saved) and dtypes.is_inexact(result):
            wide = [x.astype(np.complex128) for x in (result, saved)]
            fits = np.isclose(*wide, rtol=2.0**-24, atol=0, equal_nan=True)
        else:  # Python compares an int with a float exactly.
            fits = np.asarray(result.astype(object) == saved.astype(object))
    if not fits.all():
        raise ValueError(
            f"{names.show(name)} is saved as {saved[~fits].flat[0]}, which its {np.dtype(dtype)} "
            f"in {owner} cannot hold. Give it a dtype there that can."
        )
    return result


def require_held(name: Name, dtype: Any) -> None:
    """Refuses a 64-bit dtype that JAX would narrow without a word."""
    if (held := jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)) != dtype:
        raise ValueError(
            f"{names.show(name)} is {dtype} in the target, which JAX would narrow to {held}. Make "
            "it a NumPy array there, or enable jax_enable_x64."
        )
