"""Each replica draws its own numbers, except where all must take one step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import ampgrad
from tests.support import AXIS, SGD, make_mesh

EACH_KIND = pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])


def streams(keys):
    return len(set(np.asarray(jax.vmap(jax.random.bits)(keys)).tolist()))


@pytest.mark.slow
@EACH_KIND
@pytest.mark.quick_cases("explicit-PRNGKey")
def test_a_key_is_split_wherever_it_lies(axis_type, make):
    mesh = make_mesh(axis_type=axis_type)
    state = ampgrad.TrainState.create(apply_fn=None, params={}, tx=SGD).replace(step=make(1))
    tree = ampgrad.replicate((make(0), state, nnx.Rngs(make(2))), mesh, AXIS)
    for each in tree, ampgrad.replicate(ampgrad.unreplicate(tree), mesh, AXIS):
        assert [streams(x) for x in (each[0], each[1].step, each[2].default.key[...])] == [4] * 3
    assert streams(ampgrad.replicate(make(0), mesh, AXIS, split_keys=False)) == 1


def test_several_raw_keys_are_told_from_a_table_only_by_their_name():
    raw = jax.random.split(jax.random.PRNGKey(0), 3)
    assert streams(ampgrad.replicate({"rngs": raw}, make_mesh(), AXIS)["rngs"].reshape(-1, 2)) == 12
    with pytest.raises(TypeError, match=r"table may be keys.*split_keys=False"):
        ampgrad.replicate({"table": raw}, make_mesh(), AXIS)


@EACH_KIND
@pytest.mark.exhaustive
def test_keys_of_a_shared_step_and_rounding_seeds_stay_equal(make):
    keyed = optax.GradientTransformation(lambda _: {"key": make(0)}, SGD.update)
    params = jnp.ones(2, jnp.bfloat16)
    inner = ampgrad.master_weights(keyed, storage="stochastic")
    states = inner.init(params), ampgrad.local_sgd(inner, AXIS, 2, outer=keyed).init(params)
    shared, local = ampgrad.replicate(states, make_mesh(), AXIS)
    (outer,) = jax.tree.leaves(local.inner_state.options["outer"])
    keys = ampgrad.inner_state(shared)["key"], outer, ampgrad.inner_state(local)["key"]
    assert list(map(streams, keys)) == [1, 1, 4]
    assert len(np.unique(local.masters)) == 1


@EACH_KIND
@pytest.mark.parametrize("replicas", [2, 4])
@pytest.mark.quick_cases("2-PRNGKey")
def test_a_key_in_a_batch_is_split_and_not_cut(make, replicas):
    batch = {"x": np.ones((8, 3)), "noise": make(0)}
    assert streams(ampgrad.split_batch(batch, make_mesh((replicas,)), AXIS)["noise"]) == replicas


@EACH_KIND
def test_per_replica_splits_a_key_unless_it_is_marked_as_shared(make):
    def draw(own, shared):
        return jax.random.bits(own), jax.random.bits(shared)

    drawn = ampgrad.per_replica(draw, make_mesh(), AXIS, in_axes=(0, None))(make(0), make(0))
    assert [len(np.unique(x)) for x in drawn] == [4, 1]


@pytest.mark.exhaustive
def test_raw_keys_are_those_of_the_default_generator():
    with jax.default_prng_impl("rbg"):
        keys = ampgrad.replicate(jax.random.PRNGKey(0), make_mesh(), AXIS)
    assert len(np.unique(keys, axis=0)) == 4


def dropped(key, x):
    return x * jax.random.bernoulli(key, 0.5, x.shape)


@EACH_KIND
@pytest.mark.quick_cases("explicit-PRNGKey")
def test_one_mask_for_all_replicas_from_a_closure_is_refused(axis_type, make):
    mesh = make_mesh(axis_type=axis_type)
    params = ampgrad.replicate(jnp.ones(8), mesh, AXIS)
    x = ampgrad.split_batch(jnp.ones((32, 8)), mesh, AXIS)

    def step(key):
        grad = jax.grad(lambda params, x: (dropped(key, x) @ params).sum())
        return ampgrad.per_replica(grad, mesh, AXIS)(params, x)

    for call in step, jax.jit(step):
        with pytest.raises(ValueError, match=r"shape \(8, 8\) are drawn for each row"):
            call(make(0))


KEY = jax.random.key(0)
SAME_FOR_ALL = {
    "step": lambda x, state, step: dropped(jax.random.fold_in(KEY, step), x),
    "state": lambda x, state, step: dropped(jax.random.fold_in(KEY, state.step), x),
    "one size": lambda x, *_: x * jax.random.bernoulli(KEY, 0.5, (8, 32)),
    "row by row": lambda x, *_: jax.lax.map(
        lambda pair: dropped(*pair), (jax.random.split(KEY, len(x)), x)
    ),
}


@pytest.mark.parametrize("way", SAME_FOR_ALL)
def test_other_ways_to_one_mask_for_all_are_refused(way):
    mesh, state = make_mesh(), ampgrad.TrainState.create(apply_fn=None, params={}, tx=SGD)
    counters = ampgrad.replicate((state, 0), mesh, AXIS)
    with pytest.raises(ValueError, match="drawn for each row"):
        ampgrad.per_replica(SAME_FOR_ALL[way], mesh, AXIS)(jnp.ones((4, 8, 32)), *counters)


@pytest.mark.exhaustive
def test_a_number_of_each_replicas_own_gives_a_stream():
    step = ampgrad.per_replica(
        lambda x, rank: dropped(jax.random.fold_in(KEY, rank), x), make_mesh(), AXIS
    )
    assert len(np.unique(step(jnp.ones((4, 8, 32)), jnp.arange(4)), axis=0)) == 4


@pytest.mark.exhaustive
def test_a_mask_from_a_seed_is_refused_in_an_nnx_model_with_microbatches():
    class Model(nnx.Linear):
        def __call__(self, x, step):
            key = jax.random.fold_in(jax.random.key(0), step)
            return jax.checkpoint(dropped)(key, super().__call__(x)).mean()

    def grad(model, x, step):
        state = ampgrad.static_loss_scale(SGD, 1).init(nnx.state(model))
        return ampgrad.value_and_grad(lambda m, x: m(x, step), state, microbatches=2)(model, x)

    mesh = make_mesh()
    model = ampgrad.replicate(Model(3, 5, rngs=nnx.Rngs(0)), mesh, AXIS)
    with pytest.raises(ValueError, match=r"shape \(2, 5\) are drawn for each row"):
        ampgrad.per_replica(grad, mesh, AXIS, in_axes=(0, 0, None))(model, jnp.ones((4, 4, 3)), 7)


@pytest.mark.exhaustive
def test_a_closure_may_draw_what_is_shared_or_has_a_stream():
    key, x, mesh = jax.random.key(0), jnp.ones((4, 6, 32)), make_mesh()
    layers = linen.Sequential([linen.Dense(6), linen.Dropout(0.5, deterministic=False)])

    def init(x):
        return layers.init(key, x)["params"]["layers_0"]["kernel"]

    def projected(x):
        return x @ jax.random.normal(key, (32, 6))

    def own(x):
        return dropped(jax.random.fold_in(key, jax.lax.axis_index(AXIS)), x)

    results = [ampgrad.per_replica(fn, mesh, AXIS)(x) for fn in (init, projected, own)]
    results += [ampgrad.per_replica(dropped, mesh, AXIS, in_axes=(i, 0))(key, x) for i in (0, None)]
    assert [len(np.unique(y, axis=0)) for y in results] == [1, 1, 4, 4, 1]


@pytest.mark.exhaustive
def test_a_probe_for_masks_keeps_the_changes_to_an_nnx_model():
    def step(model, x):
        return model(x) @ jax.random.normal(jax.random.key(0), (3,))

    model = ampgrad.replicate(nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0)), make_mesh(), AXIS)
    ampgrad.per_replica(step, make_mesh(), AXIS)(model, jnp.ones((4, 2, 3)))
    assert model.mean[...].tolist() == [[0.5] * 3] * 4
