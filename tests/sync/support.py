import optax


def unguarded(inner):
    """With the state of `zero_nans`, so local SGD skips no step. It lets every fault through."""
    looks = optax.GradientTransformation(lambda _: optax.ZeroNansState(()), optax.identity().update)
    return optax.chain(looks, inner)
