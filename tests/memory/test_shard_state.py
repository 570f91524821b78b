"""With `shard_state=True`, a run is that of the same optimizer without it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    LAUNCHERS,
    NAN,
    assert_close,
    assert_same_bits,
    at,
    collectives,
    launch,
    make_mesh,
    normal,
    stacked,
    stepped,
)

CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
SHAPES = {"rows": (16, 6), "columns": (3, 8), "odd": (3,)}
PARAMS = {name: jnp.asarray(normal(0, *shape), jnp.bfloat16) for name, shape in SHAPES.items()}


def gradients(replicas=4, calls=4, shapes=SHAPES):
    """Whole numbers, whose sums do not depend on their order."""
    return {name: np.round(4 * normal(1, replicas, calls, *x)) for name, x in shapes.items()}


def training(tx, direct=True):
    def train(params, state, grads):
        def call(carry, grads):
            return stepped(tx, carry[0], grads, carry[1], direct=direct), None

        return jax.lax.scan(call, (params, state), grads)[0]

    return train


def both_ways(make, grads, launcher="per_replica", direct=True):
    """The params and the state of a split run, and of a whole one."""

    def run(tx):
        train = training(tx, direct)
        return launch(lambda p, g: train(p, tx.init(p), g), 4, launcher)(stacked(PARAMS), grads)

    return run(make(shard_state=True)), run(make(shard_state=False))


def assert_same_run(split, whole):
    def summary(params, state):
        masters = ampgrad.master_params(state, params)
        return jax.device_get((masters, ampgrad.inner_state(state), ampgrad.metrics(state)))

    assert_close(summary(*split), summary(*whole), rtol=1e-5, atol=1e-5)


def mixed(inner, **settings):
    return lambda **more: ampgrad.mixed_precision(inner, axis_name=AXIS, **settings, **more)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica_explicit", "shard_map")
def test_every_launcher_keeps_a_quarter_and_skips_together(launcher):
    grads = gradients()
    grads["rows"][1, 0, -1, 0] = NAN  # It lands in another replica's share.
    split, whole = both_ways(mixed(CLIPPED, every=2), grads, launcher)
    assert_same_run(split, whole)
    assert (np.asarray(ampgrad.metrics(split[1])["skipped_steps"]) == 1).all()
    shapes = jax.tree.map(jnp.shape, optax.tree.get(split[1], "mu"))
    assert shapes == {"rows": (4, 4, 6), "columns": (4, 3, 2), "odd": (4, 3)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner",
    [
        optax.lamb(0.01),
        optax.adafactor(0.01, min_dim_size_to_factor=3),
        optax.contrib.muon(0.01, ns_steps=2),
        optax.chain(optax.centralize(), optax.add_noise(0.1, 0.5, key=0), optax.sgd(0.01, 0.9)),
        optax.flatten(optax.apply_if_finite(CLIPPED, 3)),
    ],
    ids=["lamb", "adafactor", "muon", "centred and noisy", "flattened"],
)
@pytest.mark.quick_cases("muon", "centred and noisy")
def test_an_optimizer_that_reads_whole_leaves_still_does(inner):
    split, whole = both_ways(mixed(inner), gradients(calls=2))
    assert_close(*(ampgrad.master_params(*run[::-1]) for run in (split, whole)), atol=1e-5)


@pytest.mark.slow
@IN_BOTH_WAYS
@pytest.mark.quick_cases("apply_gradients")
def test_the_other_wrappers_see_the_whole_gradient(direct):
    inner = ampgrad.average_params(ampgrad.skip_spikes(CLIPPED, window=4), 0.5)
    make = mixed(inner, every=2, track=["noise_scale", "update_norm"], check="result")
    split, whole = both_ways(make, gradients(), direct=direct)
    assert_same_run(split, whole)
    assert_close(*(ampgrad.averaged_params(state) for _, state in (split, whole)))


@pytest.mark.exhaustive
def test_shares_round_with_the_bits_of_the_whole():
    inner = ampgrad.compact_state(optax.sgd(0.25, 0.5), 4, block_size=2, min_size=0)
    make = mixed(inner, every=2, storage="stochastic", accumulator_dtype=jnp.bfloat16)
    split, whole = both_ways(make, gradients())
    assert_same_bits(*((params, ampgrad.inner_state(state)) for params, state in (split, whole)))


def test_without_masters_the_updates_are_not_rounded():
    tx = ampgrad.accumulate(optax.trace(0.5), 1, axis_name=AXIS, shard_state=True)
    params, grads = jnp.ones((4, 8), jnp.bfloat16), jnp.full((4, 8), 1e-4)
    updates, _ = launch(lambda p, g: tx.update(g, tx.init(p), p), 4, "vmap")(params, grads)
    assert_close(updates, 1e-4, atol=0)


@pytest.mark.slow
def test_a_codec_still_compresses():
    assert_same_run(*both_ways(mixed(CLIPPED, codec=ampgrad.quantize(8)), gradients(calls=2)))


@pytest.mark.slow
def test_local_sgd_runs_between_groups_that_each_split_their_state():
    mesh, names = make_mesh((2, 2), ("data", "group")), ("data", "group")

    def run(shard_state):
        tx = ampgrad.mixed_precision(CLIPPED, axis_name="data", shard_state=shard_state)
        tx = ampgrad.diloco(tx, "group", 2, fragments=2)
        start = ampgrad.replicate((PARAMS, tx.init(PARAMS)), mesh, names)
        return ampgrad.per_replica(training(tx), mesh, names)(*start, gradients(calls=3))

    split, whole = run(True), run(False)
    assert_same_run(split, whole)
    assert_close(*(ampgrad.anchor_params(*run[::-1]) for run in (split, whole)))


@pytest.mark.slow
@IN_BOTH_WAYS
@pytest.mark.parametrize("bits", [None, 4])
def test_a_window_sends_one_scatter_and_one_16_bit_gather(bits, direct):
    inner = ampgrad.compact_state(CLIPPED, bits) if bits else CLIPPED
    tx, mesh = mixed(inner, every=4)(shard_state=True), make_mesh()
    params = [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in ((64, 1024), (128, 255), (8192,))]
    args = ampgrad.replicate((params, params, jax.eval_shape(tx.init, params)), mesh, AXIS)
    step = ampgrad.per_replica(lambda *args: stepped(tx, *args, direct=direct), mesh, AXIS)
    lowered, size = jax.jit(step).lower(*args), sum(x.size for x in params)
    large = [op for op in collectives(lowered.compile()) if op.size > 16]
    sent = {kind: sum(op.size for op in large if op.opcode == kind) for kind, *_ in large}
    assert sent == {"reduce-scatter": size // 4, "all-gather": size}
    assert all(op.gated for op in large)
    # The CPU widens bf16 for every collective, so its dtype is read before that.
    gathers = [line for line in lowered.as_text().splitlines() if "all_gather" in line]
    assert len(gathers) == 3
    assert all(line.endswith("xbf16>") for line in gathers)


@pytest.mark.parametrize("shard_state", [True, False])
@pytest.mark.exhaustive
def test_a_checkpoint_moves_to_two_replicas_and_eight_bits(shard_state, tmp_path):
    old, mesh = mixed(CLIPPED)(shard_state=True), make_mesh()
    start = ampgrad.replicate((PARAMS, old.init(PARAMS)), mesh, AXIS)
    saved = ampgrad.per_replica(training(old), mesh, AXIS)(*start, gradients(calls=2))
    path = save(tmp_path, saved)
    with pytest.raises(ValueError, match="Restore the whole run"):
        ampgrad.restore(path, (PARAMS, None), only="masters", resize=True)

    new, mesh = (
        mixed(ampgrad.compact_state(CLIPPED, min_size=0))(shard_state=shard_state),
        make_mesh((2,)),
    )
    abstract = jax.eval_shape(lambda: (PARAMS, new.init(PARAMS)))
    target = ampgrad.replicate(abstract, mesh, AXIS)
    restored = ampgrad.restore(path, target, resize=True)
    before, after = map(ampgrad.unreplicate, (saved, restored))
    assert_same_bits(
        *(ampgrad.master_params(*run[::-1]) for run in jax.device_get([before, after]))
    )
    assert_close(
        *jax.device_get([ampgrad.inner_state(run[1]) for run in (before, after)]), 0.04, 1e-4
    )
    params, _ = ampgrad.per_replica(training(new), mesh, AXIS)(*restored, gradients(2, 1))
    assert_same_bits(*(at(jax.device_get(params), replica) for replica in range(2)))


def save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", tree)
    return folder / "run"


def test_shares_follow_another_order_of_two_data_axes(tmp_path):
    tx = ampgrad.accumulate(optax.trace(0.5), 1, axis_name=("a", "b"), shard_state=True)
    whole, mesh = tx.init(jnp.zeros(4)), make_mesh((2, 2), ("a", "b"))
    whole = whole._replace(inner_state=optax.TraceState(jnp.arange(4.0)))
    path = save(tmp_path, ampgrad.replicate(whole, mesh, ("a", "b")))
    target = ampgrad.replicate(whole, mesh, ("b", "a"))
    assert_same_bits(ampgrad.restore(path, target), target)


@pytest.mark.slow
def test_groups_that_differ_are_not_spliced_into_one_state(tmp_path):
    tx = ampgrad.accumulate(optax.trace(0.5), 1, axis_name="data", shard_state=True)
    tx, names = ampgrad.local_sgd(tx, "group", 4), ("group", "data")
    params, mesh = jnp.zeros(4), make_mesh((2, 2), names)
    start = ampgrad.replicate((params, tx.init(params)), mesh, names)
    grads = jnp.ones((4, 1, 4)) * jnp.array([1.0, 1.0, 3.0, 3.0])[:, None, None]
    path = save(tmp_path, ampgrad.per_replica(training(tx), mesh, names)(*start, grads))

    def resized(*shape):
        target = ampgrad.replicate((params, tx.init(params)), make_mesh(shape, names), names)
        return ampgrad.inner_state(ampgrad.restore(path, target, resize=True)[1]).trace

    assert_close(resized(2, 1), np.array([[1] * 4, [3] * 4]))
    assert_close(resized(1, 1), 2)
    assert_close(resized(1, 2), 2)


@pytest.mark.slow
def test_adopt_splits_and_joins():
    (_, split), (_, whole) = both_ways(mixed(CLIPPED, every=2), gradients())
    for old, new in (split, whole), (whole, split):
        blank = jax.tree.map(lambda x: x if x.dtype == bool else x * 0, new)
        assert_close(ampgrad.inner_state(ampgrad.adopt(blank, old)), ampgrad.inner_state(new))


@pytest.mark.exhaustive
def test_an_nnx_optimizer_is_split_and_joined():
    def run(shard_state):
        model, mesh = nnx.Linear(8, 4, rngs=nnx.Rngs(0)), make_mesh()
        inner = ampgrad.compact_state(optax.sgd(0.5, 0.5), 16, min_size=0)
        optimizer = ampgrad.Optimizer(model, mixed(inner)(shard_state=shard_state), wrt=nnx.Param)

        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

        both = ampgrad.replicate((model, optimizer), mesh, AXIS)
        ampgrad.per_replica(step, mesh, AXIS)(*both, jnp.round(normal(2, 4, 3, 8)))
        held = sum(x.nbytes for x in jax.tree.leaves(both[1]))
        model, optimizer = ampgrad.unreplicate(both, mean=True)
        return held, jax.tree.leaves((model, ampgrad.inner_state(optimizer)))

    (less, split), (more, whole) = run(True), run(False)
    assert less < more
    assert_close(split, whole)


@pytest.mark.slow
def test_mistakes_are_named():
    tx, grads = mixed(CLIPPED)(shard_state=True), at(gradients(), slice(None), 0)
    with pytest.raises(ValueError, match="state_shardings"):
        ampgrad.mixed_precision(CLIPPED, shard_state=True)
    with pytest.raises(ValueError, match="axis of its own"):
        ampgrad.local_sgd(tx, AXIS, 2).init(PARAMS)
    params, unsplit = stacked((PARAMS, tx.init(PARAMS)))
    with pytest.raises(ValueError, match="not been split"):
        jax.vmap(tx.update, axis_name=AXIS)(grads, unsplit, params)
    split = jax.vmap(tx.init, axis_name=AXIS)(params)
    with pytest.raises(ValueError, match="shard_state=True"):
        jax.vmap(mixed(CLIPPED)().update, axis_name=AXIS)(grads, split, params)
    with pytest.raises(ValueError, match="before it is replicated"):
        ampgrad.set_master_params(split, params, params)
    with pytest.raises(ValueError, match="unreplicate"):
        ampgrad.inner_state(at(split, 0))
    step = jax.vmap(tx.update, axis_name=AXIS)
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda grads: step(grads, split, params)[0]["rows"].sum())(grads)


def test_an_output_layer_is_split_where_its_blocks_allow():
    tx = ampgrad.compact_state(optax.sgd(0.1, 0.9))
    tx = ampgrad.mixed_precision(tx, axis_name=AXIS, shard_state=True)
    heads = jax.ShapeDtypeStruct((64, 1024, 32768), jnp.bfloat16)
    state = jax.eval_shape(jax.vmap(tx.init, axis_name=AXIS), heads)
    shapes = sorted(x.shape[1:] for x in jax.tree.leaves(state) if x.ndim == 3)
    assert shapes == [(8, 512), (1024, 512), (1024, 512)]
