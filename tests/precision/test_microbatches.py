"""A whole window in one call of `value_and_grad`, against the plain computation."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import ampgrad
from tests.support import (
    AXIS,
    LAUNCHERS,
    NAN,
    ON_BOTH_MESHES,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    collectives,
    instructions,
    launch,
    make_mesh,
    normal,
    stacked,
)

STATE = ampgrad.static_loss_scale(SGD, 1024).init(0.0)
W, X = normal(0, 3), normal(1, 16, 3)
MASK = np.float32([1, 1, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 1])


def in_pieces(fun, count=4, **settings):
    return ampgrad.value_and_grad(fun, STATE, microbatches=count, **settings)


def squares(w, x):
    return jnp.mean((x @ w) ** 2)


def masked(w, x, mask):
    return jnp.sum((x @ w) ** 2 * mask) / mask.sum()  # NaN without tokens.


def tokens(x, mask):
    return mask.sum()


@pytest.mark.parametrize("count", [1, 4, np.int64(16)])
@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_equals_the_whole_batch(wrap, count):
    assert_close(wrap(in_pieces(squares, count))(W, X), jax.value_and_grad(squares)(W, X))


def test_token_weights_equal_the_whole_batch_and_weight_zero_ignores_nan():
    spoilt = np.where(np.arange(16)[:, None] // 4 == 1, NAN, X)
    actual = in_pieces(masked, weight=tokens)(W, spoilt, mask=MASK)
    assert_close(actual, jax.value_and_grad(masked)(W, X, MASK))


def test_no_weight_at_all_gives_zeros():
    assert_close(in_pieces(masked, weight=tokens)(W, X, 0 * MASK), (0, np.zeros(3)), 0, 0)


@pytest.mark.slow
def test_16_bit_gradients_are_scaled_and_summed_in_fp32():
    def loss(p, x):
        return (p.astype(jnp.float32) * x).sum()

    # The first underflows fp16 unscaled, and the second's scaled sum overflows it.
    for size in 2.0**-30, 40.0:
        _, grad = in_pieces(loss, 8)(jnp.float16(1), jnp.full(8, size))
        assert (grad, grad.dtype) == (size, jnp.float32)
    # One micro-batch's scaled gradient is beyond fp16, which counts only if it is computed there.
    args = jnp.float16(1), jnp.array([1.0, 100.0])
    assert in_pieces(loss, 2)(*args)[1] == 50.5
    assert in_pieces(loss, 2, together=None)(*args)[1] == 50.5
    assert jnp.isnan(in_pieces(lambda p, x: loss(jnp.sin(p * x.astype(p.dtype)), x), 2)(*args)[1])


def test_aux_is_stacked_in_the_order_of_the_rows():
    def loss(w, x):
        return squares(w, x), {"rows": x, "name": "text", "none": None}

    (_, aux), _ = in_pieces(loss, has_aux=True)(W, X)
    assert_same_bits(aux.pop("rows"), X.reshape(4, 4, 3))
    assert aux == {"name": "text", "none": None}


def test_in_axes_may_be_a_prefix_and_python_values_are_shared():
    def loss(w, batch, offset, power, *, training, factor):
        assert training is True
        return jnp.mean(factor * (w @ batch["columns"] * batch["gain"] + offset) ** power)

    args = W, {"columns": X.T, "gain": jnp.float32(2)}, jnp.ones(1), 2
    keywords = {"training": True, "factor": MASK}
    in_axes = {"columns": -1, "gain": None}, None, 0
    assert_close(
        in_pieces(loss, in_axes=in_axes)(*args, **keywords),
        jax.value_and_grad(loss)(*args, **keywords),
    )


def test_a_key_is_split_unless_shared_and_a_key_for_each_row_is_cut():
    def loss(w, x, *keys):
        return squares(w, x), list(map(jax.random.key_data, keys))

    key, many = jax.random.key(0), jax.random.split(jax.random.key(1), 16)
    (_, seen), _ = in_pieces(loss, has_aux=True, in_axes=(0, 0, None, 0))(W, X, key, key, many)
    expected = jax.random.split(key, 4), jnp.stack([key] * 4), many.reshape(4, 4)
    assert_same_bits(seen, list(map(jax.random.key_data, expected)))


def test_the_loss_function_is_traced_once():
    traces = []
    jax.jit(in_pieces(lambda w, x: traces.append(None) or squares(w, x))).lower(W, X)
    assert len(traces) == 1


def test_other_kinds_of_leaves_and_shared_arguments_have_gradients():
    def loss(params, gain, x):
        return gain * squares(params["w"], x) + jnp.abs(params["z"] * x.mean()) * params["index"]

    args = {"w": W, "z": 1 + 2j, "index": 2}, 3.0, np.abs(X)
    options = {"argnums": (0, 1), "allow_int": True}
    (_, actual), (_, expected) = (
        in_pieces(loss, in_axes=(None, 0), **options)(*args),
        jax.value_and_grad(loss, **options)(*args),
    )
    assert actual[0].pop("index").dtype == expected[0].pop("index").dtype
    assert_close(actual, expected, 1e-5)


def test_fp8_statistics_take_the_maximum_and_are_not_unscaled():
    @jax.custom_vjp
    def observed(history, x):
        return x

    observed.defvjp(lambda _, x: (x, x.max()), lambda largest, g: (largest, g))

    def loss(params, x, mask):
        return params["w"] * observed(params["amax_history"], x).mean()

    x, mask = jnp.array([1.0, 5, 9, 2]), jnp.array([1.0, 1, 0, 2])
    _, grads = in_pieces(loss, weight=tokens)({"w": 1.0, "amax_history": 0.0}, x, mask)
    assert grads == {"w": 2.5, "amax_history": 5}


@pytest.mark.slow
def test_it_can_be_differentiated_and_mapped():
    def norm(differentiate):
        return jax.vmap(jax.grad(lambda w: (differentiate(w, X)[1] ** 2).sum()))(X[:2])

    assert_close(norm(in_pieces(squares)), norm(jax.value_and_grad(squares)), 1e-5)


def test_with_autocast():
    mixed = ampgrad.autocast(squares, jnp.float16)
    each = [ampgrad.value_and_grad(mixed, STATE)(W, x)[1] for x in X.reshape(4, 4, 3)]
    assert_close(in_pieces(mixed)(W, X)[1], np.mean(each, 0), atol=2e-3)
    assert "f16[4,3]" in str(jax.make_jaxpr(in_pieces(mixed))(W, X))


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(3, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, rngs):
        return jnp.mean(self.dropout(self.norm(self.linear(x + rngs.normal(x.shape)))) ** 3)


def values(*objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    return [jax.random.key_data(x) if x.dtype == jax.random.key(0).dtype else x for x in leaves]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [nnx.jit, lambda fn: fn], ids=["jit", "eager"])
def test_nnx_state_passes_from_one_micro_batch_to_the_next(wrap):
    plain, plain_rngs, model, rngs = Network(), nnx.Rngs(1), Network(), nnx.Rngs(1)
    each = [nnx.grad(Network.__call__)(plain, x, plain_rngs) for x in X.reshape(4, 4, 3)]
    _, grads = wrap(in_pieces(Network.__call__, using=nnx.value_and_grad))(model, X, rngs)
    assert_close(grads, jax.tree.map(lambda *g: sum(g) / 4, *each), atol=1e-5)
    assert_close(values(model, rngs), values(plain, plain_rngs), atol=1e-5)


@pytest.mark.parametrize("cast", [ampgrad.autocast, lambda fn: fn], ids=["autocast", "plain"])
def test_the_loop_carries_only_the_sums_and_what_changes(cast):
    def step(model, rngs):
        loss = cast(Network.__call__)
        settings = {"weight": lambda x, _: len(x), "together": None}
        in_pieces(loss, using=nnx.value_and_grad, **settings)(model, X, rngs)

    traced = jax.make_jaxpr(lambda: step(Network(), nnx.Rngs(1)))()
    (loop,) = (eqn for eqn in traced.eqns if eqn.primitive.name == "scan")
    assert [var.aval.shape for var in loop.outvars].count((3, 8)) == 1  # The kernel's sum.


@pytest.mark.slow
@pytest.mark.parametrize("has_aux", [False, True])
def test_linen_state_is_carried_and_a_weightless_micro_batch_leaves_it(has_aux):
    norm = nn.BatchNorm(use_running_average=False, momentum=0.5)
    variables = norm.init(jax.random.key(0), X)

    def loss(params, stats, x, mask):
        y, new = norm.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
        return y.mean(), (new["batch_stats"], mask) if has_aux else new["batch_stats"]

    differentiate = in_pieces(loss, has_state=True, has_aux=has_aux, weight=tokens)
    (_, rest), _ = differentiate(variables["params"], variables["batch_stats"], X, MASK)
    means = X.reshape(4, 4, 3).mean(1)
    assert_close((rest[0] if has_aux else rest)["mean"], means[0] / 8 + means[2] / 4 + means[3] / 2)
    assert not has_aux or rest[1].shape == (4, 4)


@pytest.mark.slow
def test_equinox():
    def loss(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    model = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
    actual = eqx.filter_jit(in_pieces(loss, using=eqx.filter_value_and_grad))(model, X)
    assert_close(actual, eqx.filter_value_and_grad(loss)(model, X))


@pytest.mark.slow
def test_equinox_state_is_carried():
    def loss(norm, state, x):
        y, state = jax.vmap(norm, (0, None), (0, None), axis_name="rows")(x, state)
        return jnp.mean(y**3), state

    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, axis_name="rows", mode="batch")
    (_, actual), _ = in_pieces(loss, has_state=True, using=eqx.filter_value_and_grad)(
        norm, state, X
    )
    for x in X.reshape(4, 4, 3):
        _, state = loss(norm, state, x)
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(state))


def test_state_that_starts_as_an_integer_is_not_truncated():
    def loss(w, total, x, seen):
        seen.set_value(seen.get_value() + x.mean())
        return squares(w, x), total + x.mean()

    seen = nnx.Variable(0)
    (_, total), _ = in_pieces(loss, has_state=True, using=nnx.value_and_grad)(W, 0, X, seen)
    assert_close([total, seen.get_value()], [4 * X.mean()] * 2)


def test_weights_do_not_hide_a_gradient_that_shard_map_has_summed():
    def on_shard(w, x, mask):
        return in_pieces(masked, 2, weight=tokens)(w, x, mask)[1]

    specs = jax.P(), jax.P(AXIS), jax.P(AXIS)
    mapped = jax.shard_map(on_shard, mesh=make_mesh(), in_specs=specs, out_specs=jax.P(AXIS))
    with pytest.raises(ValueError, match="already summed"):
        jax.jit(mapped)(W, X, MASK)


def training_step(tx):
    def step(params, state, x, mask):
        differentiate = ampgrad.value_and_grad(masked, state, microbatches=2, weight=tokens)
        loss, grads = differentiate(params, x, mask)
        return ampgrad.apply_gradients(tx, grads, state, params, weight=mask.sum(), value=loss)

    return step


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica", "vmap")
def test_with_every_and_replicas_it_is_one_large_batch(launcher):
    tx = ampgrad.mixed_precision(SGD, every=2, axis_name=AXIS)
    step, carry = launch(training_step(tx), 2, launcher), stacked((W, tx.init(W)), 2)
    for x, mask in zip(X.reshape(2, 2, 4, 3), MASK.reshape(2, 2, 4), strict=True):
        carry = step(*carry, x, mask)
    assert_close(carry[0], stacked(W - jax.grad(masked)(W, X, MASK), 2), atol=1e-5)


@pytest.mark.slow
def test_with_local_sgd():
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD), AXIS, 1)
    batch = X.reshape(2, 8, 3), MASK.reshape(2, 8)
    params, _ = launch(training_step(tx), 2)(*stacked((W, tx.init(W)), 2), *batch)
    grads = [jax.grad(masked)(W, *at(batch, replica)) for replica in range(2)]
    assert_close(params, stacked(W - np.mean(grads, 0), 2), atol=1e-5)


def test_model_state_may_start_equal_on_the_replicas_of_a_raw_shard_map():
    def on_shard(w, x):
        def loss(w, total, x):
            return squares(w, x), total + x.sum()

        return in_pieces(loss, 2, has_state=True)(w[0], 0.0, x)[0][1][None]

    totals = jax.shard_map(on_shard, mesh=make_mesh(), in_specs=jax.P(AXIS), out_specs=jax.P(AXIS))
    assert_close(jax.jit(totals)(stacked(W), X), X.reshape(4, -1).sum(1))


@pytest.mark.parametrize("stacks", [False, True], ids=["per_replica", "plain_jit"])
def test_one_reduction_for_the_whole_window(stacks):
    mesh, w, x = make_mesh(), jnp.ones(50), normal(0, 32, 50) / 8
    tx = ampgrad.mixed_precision(SGD, axis_name=AXIS, mesh=mesh if stacks else None)

    def step(w, state, x):
        differentiate = ampgrad.value_and_grad(squares, state, microbatches=4)
        if stacks:
            differentiate = ampgrad.per_replica(differentiate, mesh, AXIS, in_axes=(None, 0))
        return ampgrad.apply_gradients(tx, differentiate(w, x)[1], state, w)[0]

    args = (w, tx.init(w)) if stacks else ampgrad.replicate((w, tx.init(w)), mesh, AXIS)
    args = *args, ampgrad.split_batch(x, mesh, AXIS)
    step = jax.jit(step if stacks else ampgrad.per_replica(step, mesh, AXIS)).lower(*args).compile()
    assert [(op.opcode, op.gated) for op in collectives(step)] == [("all-reduce", False)]
    assert_close(
        np.asarray(step(*args)).reshape(-1, 50)[-1], w - jax.grad(squares)(w, x), atol=1e-5
    )


@ON_BOTH_MESHES
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("in_context", [False, True])
def test_a_sharded_batch_stays_sharded_in_each_micro_batch(axis_type, axis, in_context):
    def loss(w, x):
        return jnp.mean(jnp.tanh(jnp.moveaxis(x, axis, 0) @ w)), x

    mesh, w, x = make_mesh(axis_type=axis_type), normal(0, 5, 7), normal(1, 96, 5)
    x = np.moveaxis(x, 0, axis)
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P(*[None] * axis, AXIS)))
    with jax.set_mesh(mesh if in_context or axis_type == AxisType.Explicit else None):
        differentiate = jax.jit(in_pieces(loss, 8, in_axes=axis, has_aux=True))
        compiled = differentiate.lower(w, sharded).compile()
        (_, rows), grads = compiled(w, sharded)
    assert_close(grads, jax.grad(loss, has_aux=True)(w, x)[0])
    assert_same_bits(np.concatenate(np.asarray(rows), axis), x)
    sizes = {op.size for op in instructions(compiled) if op.gated}
    assert 3 * 7 in sizes  # A device's share of one micro-batch's activations, and never them all.
    assert 12 * 7 not in sizes
    assert {op.opcode for op in collectives(compiled) if op.gated} <= {"all-reduce"}


@ON_BOTH_MESHES
def test_token_weights_on_a_sharded_batch(axis_type):
    with jax.set_mesh(make_mesh(axis_type=axis_type)):
        batch = jax.device_put((X, MASK), jax.P(AXIS))
        actual = jax.device_get(jax.jit(in_pieces(masked, weight=tokens))(W, *batch))
    assert_close(actual, jax.value_and_grad(masked)(W, X, MASK))


def sows(model, x, rngs):
    model.seen = nnx.Intermediate(x)
    return model(x, rngs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: in_pieces(squares, 0), "microbatches=0"),
        (lambda: in_pieces(squares, 2.0), "microbatches=2.0"),
        (lambda: in_pieces(squares, weight=3), "weight=3 must be a function"),
        (lambda: in_pieces(squares, None, weight=len), "beside `microbatches`"),
        (lambda: in_pieces(squares, in_axes="rows"), "in_axes='rows'"),
        (lambda: in_pieces(squares, 3)(W, {"x": X}), r"args\[1\]\['x'\] has shape \(16, 3\).* 3 "),
        (lambda: in_pieces(squares)(W, X, gain=jnp.ones(())), "gain has shape.*None in in_axes"),
        (lambda: in_pieces(squares, 2)(W, X, jax.random.PRNGKey(0)), r"args\[2\].*random.key"),
        (lambda: in_pieces(squares, in_axes=(None, 0))(W, X), "2 entries.*1 positional"),
        (lambda: in_pieces(squares, in_axes={"y": 0})(W, {"x": X}), "not a prefix"),
        (lambda: in_pieces(lambda w: squares(w, X))(W), "nothing to cut"),
        (lambda: in_pieces(squares)(w=W, x=X), "pass the params by position"),
        (lambda: in_pieces(squares, argnums=(0, 1))(W, X), "holds 1"),
        (lambda: in_pieces(squares, weight=lambda w, x: 1)(W, X), "but not the params"),
        (lambda: in_pieces(squares, weight=lambda x: x)(W, X), r"returned shape \(4, 3\)"),
        (
            lambda: in_pieces(squares, weight=lambda x: x[0, 0])(W, -abs(X)),
            "(?s)weight=.*out of range",
        ),
        (
            lambda: in_pieces(lambda w, s, x: (squares(w, x), x), has_state=True)(W, 0.0, X),
            "shaped like its second argument",
        ),
        (
            lambda: in_pieces(sows, using=nnx.value_and_grad)(Network(), X, nnx.Rngs(0)),
            "adds or removes the NNX variable 'seen",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_micro_batch_that_the_devices_cannot_share_is_named():
    mesh = make_mesh(axis_type=AxisType.Explicit)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"over 4 devices.*multiple of 32"):
        in_pieces(squares, 8)(W, jax.device_put(X, jax.P(AXIS)))


@pytest.mark.slow
def test_a_window_leaks_no_tracer():
    def step(w, rows, state):
        loss = lambda w, rows: jnp.tanh(rows @ w).mean()  # noqa: E731
        return ampgrad.value_and_grad(loss, state, microbatches=2)(w, rows)[1]

    with jax.checking_leaks():
        grad = jax.jit(step)(jnp.zeros(3), jnp.ones((4, 3)), ampgrad.mixed_precision(SGD).init(0.0))
    assert_close(grad, np.ones(3))
