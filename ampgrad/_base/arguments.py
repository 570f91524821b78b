"""Checks on settings. A traced setting has no value yet, so only its type is checked."""

import difflib
import inspect
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from ampgrad._base.counters import LARGEST_COUNT

Scalar: TypeAlias = float | np.number | np.ndarray | jax.Array
Schedule: TypeAlias = Callable[[jax.Array], jax.typing.ArrayLike]
AxisName: TypeAlias = Hashable | tuple[Hashable, ...]


_NO_NAMES = int | float | np.number | jax.sharding.Mesh | None


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _is_scalar_of(value: Any, *categories: type) -> bool:
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        dtype, shape = value.dtype, value.shape
    else:
        dtype, shape = np.dtype(type(value) if type(value) in (int, float) else object), ()
    return shape == () and any(jnp.issubdtype(dtype, category) for category in categories)


def parse_integer(
    name: str, value: Any, *, minimum: int, maximum: int = LARGEST_COUNT, otherwise: str = ""
) -> Any:
    """Returns a valid setting as a Python int, or in int32 if it is a JAX array.

    Arrays stay arrays because `optax.inject_hyperparams` passes a concrete one to `init` and a
    traced one to `update`, and both must choose the same state structure.
    """
    limit = "2**31 - 1" if maximum == LARGEST_COUNT else maximum
    fix = f"Pass an integer from {minimum} to {limit}{otherwise}."
    if not _is_scalar_of(value, jnp.integer):
        raise TypeError(f"{name}={value!r} is not an integer. {fix}")
    if not is_traced(value) and not minimum <= int(value) <= maximum:
        raise ValueError(f"{name}={value!r} is out of range. {fix}")
    return value.astype(jnp.int32) if isinstance(value, jax.Array) else int(value)


def parse_static_integer(
    name: str, value: Any, *, minimum: int, maximum: int = LARGEST_COUNT
) -> int:
    """Returns a setting that decides shapes as a Python int, and refuses a traced one.

    Give a `maximum` if memory grows with the setting.
    """
    if is_traced(value):
        raise TypeError(
            f"{name} is traced, but decides the shapes of arrays. Pass a Python int; for "
            f"optax.inject_hyperparams, list it in static_args."
        )
    return int(parse_integer(name, value, minimum=minimum, maximum=maximum))


def flatten_settings(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns `settings`, with the entries of the dict under `name` in place of that dict.

    `optax.inject_hyperparams` passes `**name` on as one argument of that name.
    """
    return {key: value for key, value in settings.items() if key != name} | settings.get(name, {})


def require_known(
    settings: Iterable[str], own: Any, *, passed_to: Callable[..., Any], taken: str = ""
) -> None:
    """Refuses a name in `settings` that neither `own` nor `passed_to` takes.

    The function `own` forwards its `**settings` to `passed_to`, which Python's error would name
    instead. `taken` is a setting that `own` passes itself.
    """
    parameters = [*inspect.signature(passed_to).parameters.values()]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    parameters += inspect.signature(own).parameters.values()
    known = sorted({x.name for x in parameters if x.kind is not x.VAR_KEYWORD} - {taken})
    for setting in settings:
        if setting not in known:
            close = difflib.get_close_matches(setting, known, n=1, cutoff=0.55)
            fix = f"Did you mean `{close[0]}`?" if close else f"It has {', '.join(known)}."
            raise TypeError(f"{own.__name__} has no argument `{setting}`. {fix}")


def parse_length(name: str, value: Any) -> Any:
    """Returns a number of steps that is at least 1, or a schedule of one as it is."""
    if callable(value):
        return value
    return parse_integer(name, value, minimum=1, otherwise=", or a schedule that returns one")


def parse_number(name: str, value: Any, accepts: Callable[[float], bool], expected: str) -> Any:
    """Returns a valid setting as a Python float, or in fp32 if it is traced."""
    if not _is_scalar_of(value, jnp.integer, jnp.floating):
        raise TypeError(f"{name}={value!r} is not a number. Pass {expected}.")
    if is_traced(value):
        return value.astype(jnp.float32)
    if not accepts(float(value)):
        raise ValueError(f"{name}={value!r} is out of range. Pass {expected}.")
    return float(value)


def parse_rate(name: str, value: Any) -> Any:
    """Returns a positive learning rate, or a schedule as it is."""
    if callable(value):
        return value
    return parse_number(name, value, lambda x: 0 < x < math.inf, "a positive rate, or a schedule")


def parse_boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}={value!r} is not a boolean. Pass True or False.")
    return bool(value)


def parse_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Pass {' or '.join(map(repr, choices))}.")
    return value


def parse_storage_dtype(name: str, value: Any) -> Any:
    """Returns the dtype, if it is fp32 or bf16. fp16 has too little range for unscaled values."""
    dtype = value if isinstance(value, str) else getattr(value, "dtype", value)
    for allowed in jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16):
        if isinstance(dtype, str | type | np.dtype) and dtype in (
            allowed.name,
            allowed.type,
            allowed,
        ):
            return allowed
    raise ValueError(f"{name}={value!r} is not supported. Pass jnp.float32 or jnp.bfloat16.")


def require_order(low_name: str, low: Any, high_name: str, high: Any) -> None:
    """Requires `low <= high`, where both are known."""
    if any(bound is None or is_traced(bound) for bound in (low, high)):
        return
    if low > high:
        raise ValueError(
            f"{low_name}={low} is above {high_name}={high}. Lower {low_name} or raise {high_name}."
        )


def parse_axes(name: str, value: Any, *, optional: bool = False) -> tuple[Hashable, ...]:
    """Returns one axis name or several as a tuple, which may be empty only if `optional`."""
    if value is None and optional:
        return ()
    names = tuple(value) if isinstance(value, tuple | list) else (value,)
    fix = "Pass the name of a mapped axis, such as 'replica', or a tuple of distinct names."
    # JAX would read a number as a positional axis of each array, and reduce over that.
    if not all(isinstance(axis, Hashable) and not isinstance(axis, _NO_NAMES) for axis in names):
        raise TypeError(f"{name}={value!r} is not an axis name. {fix}")
    if len(set(names)) != len(names) or not (names or optional):
        raise ValueError(f"{name}={value!r} is empty or repeats an axis. {fix}")
    return names


def parse_scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    """Returns an extra argument of `update` as an array of `dtype`. It must be a scalar."""
    if np.shape(value) != ():
        raise ValueError(
            f"`{name}` has shape {np.shape(value)}. Pass update() one scalar for the micro-batch."
        )
    return jnp.asarray(value, dtype)
