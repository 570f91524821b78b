"""State that other settings hold in another form: masters, and the outer optimizer's fragments."""

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._base import dtypes, names
from ampgrad._base.trees import Leaves, Name
from ampgrad._parts.storage import STORAGES, remainder_ulps, storage_of
from ampgrad._parts.sync.what import Piece, divided

Division = tuple[int, bool]  # The number of fragments, and whether they are strided.
_REMAINDERS = {"remainder", "remainder8"}


def converted_master(kept: jax.Array, fresh: jax.Array) -> jax.Array | None:
    """`kept` in the storage of `fresh`; `None` if that takes the param, which neither holds."""
    old, new = storage_of(kept), storage_of(fresh)
    if kept.dtype == fresh.dtype:
        return kept
    if {old, new} == _REMAINDERS:
        return _remainder_like(fresh, remainder_ulps(jnp.asarray(kept)))
    if "float32" not in (old, new):
        return None

    lean = fresh if old == "float32" else kept
    dtype = jnp.bfloat16 if storage_of(lean) in _REMAINDERS else lean.dtype
    wide = jnp.asarray(kept) if old == "float32" else jnp.asarray(fresh)
    param = jnp.where(jnp.isinf(wide), wide, dtypes.rounded(wide, dtype)).astype(dtype)
    master, storage = STORAGES[old].joined(param, jnp.asarray(kept)), STORAGES[new]
    if new == "remainder8":
        ulps = dtypes.to_bits(master) - dtypes.to_bits(dtypes.widened(param))
        return _remainder_like(fresh, ulps)
    # The storages round a tie differently. One fp32 ulp toward the param settles it.
    survives = storage.joined(param, storage.kept(master, dtype, fresh)) == master
    master = jnp.where(survives, master, jnp.nextafter(master, dtypes.widened(param)))
    return storage.kept(master, dtype, fresh)


def _remainder_like(fresh: jax.Array, ulps: jax.Array) -> jax.Array:
    """The nearest that does not round the master on to another param."""
    limits, unit = jnp.iinfo(fresh.dtype), remainder_ulps(jnp.ones((), fresh.dtype))
    return jnp.clip(jnp.round(ulps / unit), limits.min, limits.max).astype(fresh.dtype)


def recut_outer(
    outer: Leaves, anchors: Leaves, before: Division, after: Division, lead: int
) -> Leaves:
    """The outer optimizer's state, for other fragments. It has `lead` replica axes.

    What is not shaped like its piece of a param, such as a count, is taken from the first fragment.
    """
    shapes = {name: np.shape(anchor)[lead:] for name, anchor in anchors.items()}
    # A fragment's state is flat, with each leaf's path joined by dots.
    owners = {".".join(("", *name)) if name else "": name for name in anchors}

    def owner(key: str) -> Name | None:
        endings = (key[start:] for start in range(len(key) + 1))
        return next((owners[ending] for ending in endings if ending in owners), None)

    def shifted(piece: Piece) -> Piece:
        return piece if piece.axis is None else piece._replace(axis=piece.axis + lead)

    wholes, others = {}, {}
    for index, fragment in enumerate(divided(shapes, *before)):
        for (key,), leaf in names.under(outer, (str(index),)).items():
            if (name := owner(key)) in fragment:
                piece, anchor = shifted(fragment[name]), jnp.asarray(anchors[name])
                if np.shape(leaf) == piece.of(anchor).shape:
                    whole = wholes[key] if key in wholes else jnp.zeros_like(anchor, leaf.dtype)
                    wholes[key] = piece.into(whole, jnp.asarray(leaf))
                    continue
            others.setdefault(key, leaf)

    recut = {}
    for index, fragment in enumerate(divided(shapes, *after)):
        own = {key: fragment[name] for key in wholes if (name := owner(key)) in fragment}
        parts = {key: shifted(piece).of(wholes[key]) for key, piece in own.items()}
        recut |= {(str(index), key): leaf for key, leaf in (parts | others).items()}
    return recut
