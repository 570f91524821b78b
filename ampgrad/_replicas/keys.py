"""PRNG keys, typed or as the raw words of `jax.random.PRNGKey`, and a stream for each replica."""

import re
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, names
from ampgrad._base.trees import Name
from ampgrad._state import finding
from ampgrad._state.finding import Wrappers
from ampgrad._state.slots import INNER, Place


def may_be_raw(leaf: Any, lead: int = 0) -> bool:
    """Whether `leaf` has the dtype and last axis of raw keys, after `lead` replica axes."""
    if not (dtypes.is_of(leaf, jnp.uint32) and len(leaf.shape) > lead):
        return False
    # A new function each time, or JAX would remember the shape under another default generator.
    return leaf.shape[-1:] == jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape


def is_key(name: Name, leaf: Any, lead: int = 0) -> bool:
    """Whether `leaf` holds PRNG keys. Only their name sets several raw keys apart from a table."""
    if not may_be_raw(leaf, lead):
        return dtypes.is_key(leaf)
    return len(leaf.shape) == lead + 1 or is_named(name)


def is_named(name: Name) -> bool:
    return any(re.search("rng|key|seed", part, re.IGNORECASE) for part in name)


def must_agree(name: Name, states: Wrappers) -> bool:
    """Whether all replicas take one step with this key. Only inside local SGD each has its own."""
    syncs = [(*state, INNER) for state in finding.find_at(states, Place.SYNC)]
    return names.is_under(name, *states) and not names.is_under(name, *syncs)


def make_streams(keys: jax.Array, salts: jax.Array) -> jax.Array:
    """Folds one salt into each row of `keys`."""
    if not dtypes.is_key(keys):
        return jax.random.key_data(make_streams(jax.random.wrap_key_data(keys), salts))
    return jax.vmap(jnp.vectorize(jax.random.fold_in))(keys, salts)
