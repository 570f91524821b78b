"""What a master keeps beside its 16-bit param. The dtype of that array tells the storage."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import dtypes, finite, noise
from ampgrad._base.derivatives import differentiate_as, follow_both
from ampgrad._base.trees import Name


class Storage(NamedTuple):
    serves: tuple[str, ...] | None  # The params' dtypes; None for any.
    init: Callable[[jax.Array, Name, Any], jax.Array]  # From the param, its name and the seed.
    # The master, from the param and what is kept. A param that was edited from outside wins.
    join: Callable[[jax.Array, jax.Array], jax.Array]
    # What to keep of a new master, given also the param's dtype and what was kept.
    keep: Callable[[jax.Array, Any, jax.Array], jax.Array]
    # The new param, still in fp32, from the same with the new keep. Reading that orders the two
    # passes, so that the second can overwrite the master.
    round: Callable[[jax.Array, Any, jax.Array], jax.Array]
    # A new master, rounded without bias to one that the param's dtype and the keep can hold, given
    # the old one and a random word for each value. Otherwise small steps would be lost.
    shorten: Callable[[jax.Array, jax.Array, Any, jax.Array], jax.Array] | None = None
    # Whether the master and the keep each get a pass of their own. Fused, each result would need
    # what the other overwrites, and both would be copied.
    is_staged: bool = False
    # Whether the keep is wrong beside any param but the one that it was made for.
    needs_landing: bool = False


def _follow_edits(master: jax.Array, param: jax.Array) -> jax.Array:
    """Returns the master where it still rounds to `param`, and elsewhere the edited param."""
    wide = dtypes.widen(param)
    return jnp.where(dtypes.round_to(master, param.dtype) == wide, master, wide)


def _join_copy(param: jax.Array, master: jax.Array) -> jax.Array:
    return _follow_edits(follow_both(master, param), param)


def _get_unit(remainder: jax.Array) -> int:
    """Returns how many fp32 ulps one unit of a remainder is."""
    return 2**16 >> (8 * remainder.dtype.itemsize)


def to_ulps(remainder: jax.Array) -> jax.Array:
    return remainder.astype(jnp.int32) * _get_unit(remainder)


def _join_remainder(param: jax.Array, remainder: jax.Array) -> jax.Array:
    # By bits, or XLA might use a param that it has not rounded yet.
    high = lax.bitcast_convert_type(param, jnp.int16).astype(jnp.int32) << 16
    bits = high + to_ulps(remainder)
    master = differentiate_as(dtypes.from_bits(bits), dtypes.widen(param))
    # An old remainder on a param edited to 0 or inf would make a NaN. XLA might store a float zero,
    # as it does the one that starts a stack of gradients.
    return jnp.where((high << 1 == 0) | ~finite.is_finite(param), dtypes.widen(param), master)


def _keep_remainder(master: jax.Array, dtype: Any, old: jax.Array) -> jax.Array:
    bits, unit = dtypes.to_bits(dtypes.saturate(master, dtype)), _get_unit(old)
    if unit > 1:  # A tie goes to the even side, or small steps would drift.
        shift = unit.bit_length() - 1
        bits = (bits + (unit // 2 - 1) + ((bits >> shift) & 1)) >> shift
    return jnp.where(jnp.isnan(master), 0, bits).astype(old.dtype)


def _round_by_remainder(master: jax.Array, dtype: Any, remainder: jax.Array) -> jax.Array:
    bits = dtypes.to_bits(dtypes.saturate(master, dtype)) - to_ulps(remainder)
    target = differentiate_as(dtypes.from_bits((bits + 0x8000) & -0x10000), master)
    return jnp.where(jnp.isnan(master), master, target)


def _to_24_bits(master: jax.Array, _: jax.Array, __: Any, draws: jax.Array) -> jax.Array:
    bits = dtypes.to_bits(master) + (draws >> 24).astype(jnp.int32)
    short = differentiate_as(dtypes.from_bits(bits & -0x100), master)
    return jnp.where(jnp.isnan(master), master, short)


def _make_remainder_storage(dtype: Any) -> Storage:
    return Storage(
        serves=("bfloat16",),
        init=lambda param, *_: jnp.zeros_like(param, dtype),
        join=_join_remainder,
        keep=_keep_remainder,
        round=_round_by_remainder,
        is_staged=True,
        needs_landing=True,
    )


def _get_scale(dtype: Any) -> float:
    """Returns the factor on stored compensations, which keeps them from underflowing fp16."""
    return 2.0 ** (jnp.finfo(dtype).nmant + 1)


def _join_compensation(param: jax.Array, compensation: jax.Array) -> jax.Array:
    master = dtypes.widen(param) - dtypes.widen(compensation) * (1 / _get_scale(param.dtype))
    return _follow_edits(master, param)


def _keep_compensation(master: jax.Array, dtype: Any, _: jax.Array) -> jax.Array:
    master = dtypes.saturate(master, dtype)
    target = dtypes.round_to(master, dtype)
    compensation = dtypes.round_to((target - master) * _get_scale(dtype), dtype)
    # Rounded up to a tie, it could point at the next param, and pass for an edit.
    holds = dtypes.round_to(target - compensation * (1 / _get_scale(dtype)), dtype) == target
    shrunk = compensation * (1 - float(jnp.finfo(dtype).eps))
    return jnp.where(holds, compensation, shrunk).astype(dtype)


def _round_by_compensation(master: jax.Array, dtype: Any, compensation: jax.Array) -> jax.Array:
    return dtypes.round_to(master + dtypes.widen(compensation) * (1 / _get_scale(dtype)), dtype)


def _to_twice_the_bits(
    master: jax.Array, old: jax.Array, dtype: Any, draws: jax.Array
) -> jax.Array:
    """Rounds a master at random to a param plus a compensation, if its step was small.

    A step of 32 of the compensation's ulps, or more, loses little to the nearest value.
    """
    bounded = dtypes.saturate(master, dtype)
    target = dtypes.round_to(bounded, dtype)
    compensation = noise.round_by(draws, (target - bounded) * _get_scale(dtype), dtype)
    is_small = jnp.abs(master - old) < jnp.abs(old) * (32 / _get_scale(dtype) ** 2)
    return jnp.where(is_small, target - compensation * (1 / _get_scale(dtype)), master)


STORAGES = {
    "float32": Storage(
        serves=None,
        init=lambda param, *_: dtypes.widen(param),
        join=_join_copy,
        keep=lambda master, *_: master,
        round=lambda master, dtype, _: dtypes.round_to(master, dtype),
    ),
    "remainder": _make_remainder_storage(jnp.int16),
    "remainder8": _make_remainder_storage(jnp.int8)._replace(shorten=_to_24_bits),
    "kahan": Storage(
        serves=("bfloat16", "float16"),
        init=lambda param, *_: jnp.zeros_like(param),
        join=_join_compensation,
        keep=_keep_compensation,
        round=_round_by_compensation,
        shorten=_to_twice_the_bits,
        is_staged=True,
    ),
    "stochastic": Storage(
        serves=("bfloat16", "float16"),
        init=lambda _, name, seed: noise.make_leaf_seed(name, seed),
        join=lambda param, _: dtypes.widen(param),
        # It advances on skipped steps too, so that replicas that skip alone keep the same bits.
        keep=lambda _, __, counter: counter + 1,
        round=noise.round_to,
    ),
}


def identify_storage(kept: jax.Array) -> str:
    """Returns the name of the storage that keeps an array of this dtype."""
    names = {
        "float32": "float32",
        "int16": "remainder",
        "int8": "remainder8",
        "uint32": "stochastic",
    }
    return names.get(kept.dtype.name, "kahan")
