"""Random stacks and runs, against the NumPy model. HYPOTHESIS_EXAMPLES=500 searches harder."""

import functools
import os

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ampgrad
from tests.properties import model
from tests.support import AXIS, INF, NAN, assert_close, launch, make_step, stacked

REPLICAS = 2
small = st.integers(1, 3)
stacks = st.builds(
    model.Stack,
    every=st.integers(1, 4),
    average=st.booleans(),
    sync=st.sampled_from([None, "all_reduce", "local_sgd", "diloco"]),
    period=small,
    warmup_steps=st.integers(0, 2),
    growth_interval=small,
    backoff_after=small,
)
# For each replica, a weight and what spoils its gradient; and whether to flush.
faults = st.sampled_from([None] * 7 + [INF, -INF, NAN])
calls = st.tuples(
    st.tuples(*[st.tuples(st.sampled_from([1, 0, 0.5, 7]), faults)] * REPLICAS),
    st.sampled_from([False] * 5 + [True]),
)


def shape_trees(dtypes):
    shapes = st.sampled_from([(3,), (), (2, 2), (0,)])
    leaves = st.builds(jax.ShapeDtypeStruct, shapes, st.sampled_from(dtypes))

    def nested(children):
        children |= st.none()
        return st.tuples(children, children) | st.dictionaries(st.sampled_from("abc"), children)

    return st.recursive(leaves, nested, max_leaves=4).filter(
        lambda tree: any(leaf.size for leaf in jax.tree.leaves(tree))
    )


def optimizer(stack, storage, order):
    axis_name = AXIS if stack.sync == "all_reduce" else None
    local = {"axis_name": AXIS, "period": stack.period, "warmup_steps": stack.warmup_steps}
    outer = {"outer_learning_rate": model.OUTER_RATE, "outer_momentum": model.OUTER_MOMENTUM}
    wrappers = [
        lambda tx: ampgrad.accumulate(tx, stack.every, average=stack.average, axis_name=axis_name),
        lambda tx: ampgrad.master_weights(tx, storage=storage),
        lambda tx: ampgrad.dynamic_loss_scale(
            tx,
            initial_scale=model.INITIAL_SCALE,
            min_scale=model.MIN_SCALE,
            max_scale=model.MAX_SCALE,
            growth_interval=stack.growth_interval,
            backoff_after=stack.backoff_after,
        ),
        {
            "local_sgd": lambda tx: ampgrad.local_sgd(tx, **local),
            "diloco": lambda tx: ampgrad.diloco(tx, **local, **outer),
        }.get(stack.sync, lambda tx: tx),
    ]
    inner = optax.sgd(model.RATE, model.MOMENTUM)
    return functools.reduce(lambda tx, index: wrappers[index](tx), order, inner)


def flat(tree):
    """One row for each replica."""
    leaves = [np.asarray(x, float).reshape(REPLICAS, x[0].size) for x in jax.tree.leaves(tree)]
    return np.concatenate(leaves, axis=1)


@settings(
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", 30)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(
    stack=stacks,
    storage=st.sampled_from(["float32", "remainder", "kahan"]),
    order=st.permutations(range(4)),
    launcher=st.sampled_from(["vmap", "per_replica", "shard_map"]),
    run=st.lists(calls, min_size=6, max_size=24),
    data=st.data(),
)
def test_the_stack_follows_the_model(stack, storage, order, launcher, run, data):
    dtypes = [jnp.bfloat16, jnp.float32] + [jnp.float16] * (storage != "remainder")
    shapes, rng = data.draw(shape_trees(dtypes)), np.random.default_rng(0)
    saves = data.draw(st.sets(st.integers(0, len(run) - 1), max_size=2))
    params = jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), shapes)
    tx = optimizer(stack, storage, order)
    state = fresh = stacked((params, tx.init(params)), REPLICAS)
    expected = model.Model(stack, flat(state[0])[0], REPLICAS)
    step = launch(
        lambda p, s, g, w, f: make_step(tx)(p, s, g, weight=w, flush=f), REPLICAS, launcher
    )

    for index, (replicas, flush) in enumerate(run):
        grads = jax.tree.map(lambda x: rng.normal(size=(REPLICAS, *x.shape)).astype("f"), shapes)
        for replica, (_, fault) in enumerate(replicas):
            if fault is not None:
                targets = [leaf for leaf in jax.tree.leaves(grads) if leaf.size]
                targets[rng.integers(len(targets))].reshape(REPLICAS, -1)[replica, -1] = fault
        weights = np.float32([weight for weight, _ in replicas])
        state = jax.device_get(step(*state, grads, weights, np.full(REPLICAS, flush)))
        with np.errstate(invalid="ignore"):
            expected.call(flat(grads), weights, flush)
        if index in saves:
            state = flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(state))
        report = ampgrad.metrics(state[1])
        assert_close({key: report[key] for key in expected.metrics()}, expected.metrics(), 0, 0)

    assert jax.tree.map(lambda x: x.dtype, state) == jax.tree.map(lambda x: x.dtype, fresh)
    tolerance = (1e-3 if storage == "kahan" else 1e-5) * max(np.abs(expected.params).max(), 1)
    assert_close(flat(ampgrad.master_params(state[1], state[0])), expected.params, 0, tolerance)
    assert_close(flat(state[0]), expected.params, 2**-8, tolerance)
