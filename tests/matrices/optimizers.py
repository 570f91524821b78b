"""Optimizers that need whole matrices, written in the ways that their users do."""

import jax
import jax.numpy as jnp
import optax
from jax import lax


def muon(rate=0.1, **settings):
    """Optax's, on the last two axes of every param that has them, and AdamW on the others."""

    def numbers(params):
        last_two = optax.contrib.MuonDimensionNumbers(-2, -1)
        return jax.tree.map(lambda x: last_two if x.ndim > 1 else None, params)

    return optax.contrib.muon(
        rate, weight_decay=0.1, muon_weight_dimension_numbers=numbers, **settings
    )


def beside_adamw(on_matrices):
    def label(params):
        return jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "other", params)

    own = optax.chain(on_matrices, optax.scale(-0.1))
    return optax.partition({"matrix": own, "other": optax.adamw(0.1)}, label)


def _identities(x):
    return tuple(jnp.broadcast_to(jnp.eye(n), (*x.shape[:-2], n, n)) for n in x.shape[-2:])


def _add_statistics(g, old):
    return 0.9 * old[0] + 0.1 * g @ g.mT, 0.9 * old[1] + 0.1 * g.mT @ g


def shampoo():
    """Each param has its own branch, which takes new roots on every other step."""

    def root(x):
        values, vectors = jnp.linalg.eigh(x)
        return vectors * values[..., None, :] ** -0.25 @ vectors.mT

    def init(params):
        identities = jax.tree.map(_identities, params)
        return {"step": jnp.int32(0), "statistics": identities, "roots": identities}

    def update(grads, state, params=None):
        def refresh(_, own, old):
            return lax.cond(state["step"] % 2 == 0, lambda: tuple(map(root, own)), lambda: old)

        statistics = jax.tree.map(_add_statistics, grads, state["statistics"])
        roots = jax.tree.map(refresh, grads, statistics, state["roots"])
        updates = jax.tree.map(lambda g, own: own[0] @ g @ own[1], grads, roots)
        return updates, {"step": state["step"] + 1, "statistics": statistics, "roots": roots}

    return beside_adamw(optax.GradientTransformation(init, update))


def soap():
    """Adam in the statistics' bases, which one branch for all params refreshes by QR."""

    def init(params):
        identities, ones = jax.tree.map(_identities, params), optax.tree.ones_like(params)
        return {"step": jnp.int32(0), "statistics": identities, "bases": identities, "nu": ones}

    def update(grads, state, params=None):
        rotated = jax.tree.map(lambda g, q: q[0].mT @ g @ q[1], grads, state["bases"])
        nu = jax.tree.map(lambda x, old: 0.9 * old + 0.1 * x**2, rotated, state["nu"])
        updates = jax.tree.map(
            lambda x, n, q: q[0] @ (x / jnp.sqrt(n)) @ q[1].mT, rotated, nu, state["bases"]
        )
        statistics = jax.tree.map(_add_statistics, grads, state["statistics"])
        bases = lax.cond(
            state["step"] % 2 == 0,
            lambda: jax.tree.map(lambda x, q: jnp.linalg.qr(x @ q)[0], statistics, state["bases"]),
            lambda: state["bases"],
        )
        new = {"statistics": statistics, "bases": bases, "nu": nu}
        return updates, new | {"step": state["step"] + 1}

    return beside_adamw(optax.GradientTransformation(init, update))


def each(fn):
    """Applies `fn` to the momentum of each matrix or stack."""
    applied = optax.stateless_with_tree_map(lambda x, _: fn(x))
    return beside_adamw(optax.chain(optax.trace(0.9), applied))


def polar(x):
    left, _, right = jnp.linalg.svd(x, full_matrices=False)
    return left @ right


def iterate_until_orthogonal(x):
    """Each matrix of a stack takes as many trips as it needs."""
    if x.ndim > 2:
        return jax.vmap(iterate_until_orthogonal)(x)

    def improve(x):
        return 1.5 * x - 0.5 * x @ x.T @ x

    return lax.while_loop(
        lambda x: jnp.abs(improve(x) - x).max() > 1e-5, improve, x / jnp.linalg.norm(x)
    )
