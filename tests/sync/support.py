import jax.numpy as jnp
import optax


def unguarded(inner):
    """It looks for NaN, so local SGD skips none of its steps, but it lets every fault through."""
    looks = optax.stateless_with_tree_map(lambda x, _: jnp.where(jnp.isnan(x), x, x))
    return optax.chain(looks, inner)
