import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import ampgrad
from tests.support import AXIS, assert_close, assert_same_bits, at, make_mesh, normal, run

INNER = optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(0.1, 0, 10)))
PARAMS, GRADS = {"w": normal(0, 4)}, {"w": normal(1, 6, 4)}


@pytest.mark.parametrize("with_target", [True, False])
@pytest.mark.parametrize(
    ("plain", "wrapped"),
    [
        (INNER, ampgrad.mixed_precision(INNER)),
        (
            optax.chain(optax.scale(2), INNER),
            optax.chain(optax.scale(2), ampgrad.static_loss_scale(INNER, 1)),
        ),
    ],
    ids=["outermost", "in_a_chain"],
)
def test_an_adopted_run_goes_on_as_the_plain_one(save, plain, wrapped, with_target):
    first = run(plain, PARAMS, at(GRADS, slice(3)))
    path = save((at(first.params, -1), first.state))
    if with_target:
        params, saved = ampgrad.restore(path, (PARAMS, plain.init(PARAMS)))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            params, saved = checkpointer.restore(path)
    rest = run(wrapped, params, at(GRADS, slice(3, 6)), ampgrad.adopt(wrapped.init(params), saved))
    assert_close(rest.params, at(run(plain, PARAMS, GRADS).params, slice(3, 6)))


@pytest.mark.slow
def test_moments_are_widened_sharded_and_copied():
    params = jnp.ones(4, jnp.bfloat16)
    _, plain = INNER.update(params / 2, INNER.init(params), params)
    params = jax.device_put(params, jax.NamedSharding(make_mesh(), jax.P(AXIS)))
    adopted = ampgrad.adopt(ampgrad.mixed_precision(INNER, every=2).init(params), plain)
    mu = optax.tree.get(adopted, "mu")
    assert_same_bits(mu, optax.tree.get(plain, "mu").astype(jnp.float32))
    assert mu.sharding == params.sharding
    jax.jit(lambda state: state, donate_argnums=0)(adopted)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(plain))


@pytest.mark.slow
def test_an_nnx_optimizer_adopts_another():
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    grads = nnx.grad(lambda model: model(jnp.ones(2)).sum())(model)
    plain = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    plain.update(model, grads)
    wrapped = nnx.Optimizer(model, ampgrad.mixed_precision(optax.adam(0.1)), wrt=nnx.Param)
    wrapped.opt_state = ampgrad.adopt(wrapped, plain)
    wrapped.update(model, grads)
    adam = ampgrad.inner_state(wrapped)[0]
    assert_close((adam.count[...], adam.mu["bias"][...]), (2, 0.19))


def test_mistakes_are_named():
    fresh = ampgrad.mixed_precision(optax.adam(0.1)).init(PARAMS)
    with pytest.raises(ValueError, match="0/trace/w is saved, but not in opt_state"):
        ampgrad.adopt(fresh, optax.sgd(0.1, 0.9).init(PARAMS))
    with pytest.raises(ValueError, match=r"0/mu/w is saved with shape \(2,\), not \(4,\)"):
        ampgrad.adopt(fresh, optax.adam(0.1).init({"w": jnp.ones(2)}))
    with pytest.raises(ValueError, match="holds no ampgrad wrapper"):
        ampgrad.adopt(optax.adam(0.1).init(PARAMS), fresh)
