"""An optimizer's first state, made fit to be donated and to keep its types."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ampgrad._base import dtypes
from ampgrad._base.trees import Tree


def init_state(tx: optax.GradientTransformation, params: Tree) -> Tree:
    """Returns `tx.init(params)`, with strong types and with a buffer of its own for each leaf."""
    # Some optimizers keep the params they are given, and a shared buffer cannot be donated.
    params = jax.tree.map(lambda p: jnp.copy(p) if isinstance(p, jax.Array) else p, params)
    return _copy_aliases(jax.tree.map(_strengthen_type, tx.init(params)))


def _strengthen_type(leaf: Any) -> Any:
    """Returns a weakly typed leaf, or a Python boolean, as a strongly typed array.

    A weak type would turn strong in the first step, and the second would compile again. A Python
    boolean has none, but `replicate` would take it for a setting and give it no axis.
    """
    if dtypes.get_dtype(leaf) is None or not (isinstance(leaf, bool) or jax.typeof(leaf).weak_type):
        return leaf
    return lax.convert_element_type(leaf, dtypes.get_dtype(leaf))


def _copy_aliases(state: Tree) -> Tree:
    """Copies an array that stands in two places, and keys, which the user may hold as well."""
    seen: set[int] = set()

    def copy_if_needed(leaf: Any) -> Any:
        if dtypes.is_key(leaf):  # Under `jit`, `copy` fails on a key that was closed over.
            data = jnp.copy(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        is_shared = id(leaf) in seen
        seen.add(id(leaf))
        return leaf.copy() if is_shared and isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(copy_if_needed, state)
