"""Control flow, checkpoints, sharded calls and custom derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ampgrad
from tests.autocast.oracles import Case, assert_near, find, flops, normal, operand_dtypes, run
from tests.support import make_mesh

X, W = normal(0, 8, 16), normal(1, 16, 16, scale=0.25)
POLICIES = jax.checkpoint_policies


def layer(w, x):
    return jnp.tanh(checkpoint_name(x @ w, "hidden")) @ w


def loss_of(fn):
    return lambda w, x: jnp.mean((fn(w, x @ w) + 1) ** 2)


def scanned(w, x):
    def body(carry, scale):
        return (layer(w, carry[0]) * scale, carry[1] + 1), carry[0] @ w

    (x, _), history = lax.scan(body, (x, 0), jnp.array([1.0, 0.5, 2.0]), reverse=True, unroll=2)
    return x + history[0]


def scan_around_a_constant(w, x):
    shift = jax.jit(lambda x: x @ W + np.arange(16, dtype=np.float32) / 16)
    return lax.fori_loop(0, 2, lambda _, x: jax.checkpoint(shift)(x @ w), x)


def switched(w, x):
    return lax.switch(jnp.int32(x.size > 0) + 1, [lambda w, x: x, lambda w, x: x @ w, layer], w, x)


def by_platform(w, x):
    return lax.platform_dependent(w, x, cpu=layer, default=lambda w, x: x)


# Each rule gives thrice the true derivative, so losing it shows.
@jax.custom_jvp
def with_jvp(w, x):
    return x @ w, jnp.argmax(x)


@with_jvp.defjvp
def _(primals, tangents):
    (w, x), (dw, dx) = primals, tangents
    return with_jvp(w, x), (3 * (dx @ w + x @ dw), np.zeros((), jax.dtypes.float0))


def vjp_function(**options):
    function = jax.custom_vjp(lambda w, x, count: (x @ w, count + 1, 2 * x))
    function.defvjp(
        lambda w, x, count: (function(w, x, count), (w, x)),
        lambda saved, cts: (3 * saved[1].T @ cts[0], 3 * cts[0] @ saved[0].T + 2 * cts[2], None),
        **options,
    )
    return lambda w, x: function(w, x, 1)[0]


@jax.custom_gradient
def matmul_only_backward(x):
    return x, lambda ct: ct @ W


@jax.custom_jvp
def straight_through(x):
    return jnp.sign(x)


straight_through.defjvps(lambda tangent, _, x: tangent)


def sharded(w, x, check_vma=True):
    def block(w, x):
        return lax.scan(lambda x, _: (layer(w, x), None), x, length=2)[0] + lax.pmean(x @ w, "d")

    specs = {"in_specs": (P(), P("d")), "out_specs": P("d")}
    return jax.shard_map(block, mesh=make_mesh((4,), ("d",)), check_vma=check_vma, **specs)(w, x)


def partly_manual(w, x):
    def block(w, x):
        return vjp_function()(lax.pcast(w, "d", to="varying"), x)

    specs = {"in_specs": (P(), P("d")), "out_specs": P("d"), "axis_names": {"d"}}
    return jax.shard_map(block, mesh=make_mesh((2, 2), ("d", "m")), **specs)(w, x)


NESTED = {
    "jit": jax.jit(lambda w, x: jax.jit(layer)(w, x)),
    "scan": scanned,
    "scan around a constant": scan_around_a_constant,
    "switch": switched,
    "platform_dependent": by_platform,
    "checkpoint": jax.checkpoint(layer),
    "checkpoint saving matmuls": jax.checkpoint(layer, policy=POLICIES.dots_saveable),
    "checkpoint saving names": jax.checkpoint(
        layer, policy=POLICIES.save_only_these_names("hidden")
    ),
    "custom_jvp": lambda w, x: with_jvp(w, x)[0],
    "custom_jvp of one operand": lambda w, x: with_jvp(W, x)[0],
    "elementwise custom_jvp": lambda w, x: straight_through(jnp.abs(x) + 1) @ w,
    "custom_vjp": vjp_function(),
    "custom_vjp with optimize_remat": vjp_function(optimize_remat=True),
    "custom_vjp with a matmul only backward": lambda w, x: matmul_only_backward(x),
    "custom_vjp in a checkpoint in a scan": lambda w, x: lax.map(
        functools.partial(jax.checkpoint(vjp_function()), w), x.reshape(2, 4, 16)
    ),
    "shard_map": sharded,
    "unchecked shard_map": functools.partial(sharded, check_vma=False),
    "partly manual shard_map": partly_manual,
}


@functools.cache
def case(name):
    return Case(loss_of(NESTED[name]), W, X)


@pytest.mark.parametrize("name", NESTED)
def test_reaches_inside(name, dtype):
    case(name).check(dtype)


def looped(w, x):
    def unfinished(carry):
        return carry[1] < 2 + (jnp.sum(carry[0] @ w) > 1e4) + (x[0, 0] > 0)

    return lax.while_loop(unfinished, lambda c: (layer(w, c[0]), c[1] + 1), (x, 0))[0]


@pytest.mark.parametrize(
    "fn",
    [looped, lambda w, x: jax.vmap(looped, (None, 0))(w, jnp.stack([x, -x])), NESTED["custom_jvp"]],
    ids=["while", "while with a batched predicate", "custom_jvp"],
)
def test_forward_mode(fn, dtype):
    def derivative(loss):
        return lambda w: jax.jvp(lambda w: loss(w, X), (w,), (w,))

    mixed = derivative(ampgrad.autocast(loss_of(fn), dtype))
    assert_near(run(mixed, W), run(derivative(loss_of(fn)), W), dtype)
    assert set(flops(mixed, W)) == {2}


def test_rules_run_after_an_outer_jit_and_vmap_have_staged_them(dtype):
    def gradient(loss):
        rows = jax.vmap(jax.jit(loss), (None, 0))
        return jax.value_and_grad(lambda w: rows(w, X.reshape(2, 4, 16)).sum())

    loss = loss_of(lambda w, x: vjp_function()(w, jax.nn.gelu(with_jvp(w, x)[0])))
    mixed = gradient(ampgrad.autocast(loss, dtype))
    assert_near(run(mixed, W), run(gradient(loss), W), dtype)
    assert set(flops(mixed, W)) == {2}


def test_a_rule_can_index_a_constant_operand():
    scaled = jax.custom_vjp(lambda x, table: x)
    scaled.defvjp(lambda x, table: (x, table), lambda table, ct: (ct * table[ct.argmax()], None))
    fn = ampgrad.autocast(lambda x: scaled(x, jnp.array([3.0, 5.0])).sum())
    assert run(jax.grad(fn), np.ones(2, np.float32)).tolist() == [3, 3]


def test_second_derivatives(dtype):
    def curvature(loss):
        return jax.value_and_grad(lambda w: jnp.sum(jax.grad(loss)(w, X) ** 2) ** 0.5)

    loss = loss_of(lambda w, x: jax.nn.gelu(with_jvp(w, x)[0]))
    mixed = curvature(ampgrad.autocast(loss, dtype))
    assert_near(run(mixed, W), run(curvature(loss), W), dtype)
    assert set(flops(mixed, W)) == {2}


def test_a_gradient_can_be_taken_inside(dtype):
    step = jax.value_and_grad(loss_of(scanned))
    mixed = ampgrad.autocast(step, dtype)
    assert_near(run(mixed, W, X), case("scan").expected, dtype)
    assert set(flops(mixed, W, X)) == {2}


def test_loops_and_checkpoints_keep_their_settings():
    policy = POLICIES.dots_saveable
    fn = ampgrad.autocast(jax.checkpoint(scanned, policy=policy, prevent_cse=False))
    (checkpoint,), (scan,) = find("remat2", fn, W, X), find("scan", fn, W, X)
    assert (checkpoint.params["policy"], checkpoint.params["prevent_cse"]) == (policy, False)
    assert [scan.params[name] for name in ("length", "reverse", "unroll")] == [3, True, 2]


def test_a_checkpoint_outside_keeps_its_policy():
    def total(policy, wrap):
        return flops(jax.grad(jax.checkpoint(wrap(loss_of(layer)), policy=policy)), W, X).total()

    for policy in None, POLICIES.dots_saveable, POLICIES.save_only_these_names("hidden"):
        assert total(policy, ampgrad.autocast) == total(policy, lambda fn: fn)


def test_collectives_sum_in_fp32():
    gradient = jax.grad(ampgrad.autocast(loss_of(sharded)))
    assert set(operand_dtypes("psum_invariant", gradient, W, X)) == {np.dtype("float32")}


@pytest.mark.parametrize("how", ["jit", "constraint"])
def test_keeps_shardings(how):
    sharding = NamedSharding(make_mesh((4,), ("d",)), P(None, "d"))
    placed = {
        "jit": jax.jit(layer, out_shardings=sharding),
        "constraint": lambda w, x: lax.with_sharding_constraint(layer(w, x), sharding),
    }
    mixed = ampgrad.autocast(placed[how])
    assert jax.jit(mixed)(W, X).sharding.is_equivalent_to(sharding, 2)
    assert set(flops(mixed, W, X)) == {2}


@pytest.mark.slow
def test_explicit_meshes(dtype):
    def loss(w, x):
        hidden = jax.nn.gelu(x @ jax.reshard(w, P(None, "m")))
        x = jnp.matmul(hidden, w, out_sharding=P("d"))
        x = jax.shard_map(layer, in_specs=(P(), P("d")), out_specs=P("d"))(w, x)
        return loss_of(scanned)(w, x)

    with jax.set_mesh(make_mesh((2, 2), ("d", "m"), AxisType.Explicit)):
        Case(loss, jax.device_put(W, P()), jax.device_put(X, P("d"))).check(dtype)


def test_keeps_profiler_names():
    @jax.jit
    def block(w, x):
        with jax.named_scope("project"):
            x = x @ w
        with jax.named_scope("activate"):
            return jax.nn.softmax(x)

    def loss(w, x):
        for name in "first", "second":
            with jax.named_scope(name):
                x = block(w, x)
        with jax.named_scope("loop"):
            return lax.map(lambda x: block(w, x), x[None]).std()

    text = jax.jit(jax.grad(ampgrad.autocast(loss))).lower(W, X).as_text(debug_info=True)
    for name in "first", "second":
        assert f"/jvp({name})/jit(block)/project/dot_general" in text
        assert f"/transpose(jvp({name}))/jit(block)/project/dot_general" in text
        assert f"/jvp({name})/jit(block)/activate/exp" in text
    assert "/jvp(loop)/while" in text


def test_effects_run_once_and_in_order():
    seen = []

    def loss(w, x):
        for index in range(2):
            x = jax.nn.softmax(x @ w)
            jax.debug.callback(lambda x, i=index: seen.append((i, x.dtype)), x @ w, ordered=True)
        return x.std()

    jax.jit(jax.grad(ampgrad.autocast(loss)))(W, X)
    jax.effects_barrier()
    assert seen == [(0, np.float32), (1, np.float32)]


def test_mutable_references(dtype):
    def loss(w, x):
        total = jax.new_ref(jnp.zeros_like(x))

        def add(_, scale):
            total[...] += scale * layer(w, x)
            return None, None

        lax.scan(add, None, jnp.arange(3.0))
        return jnp.mean(total[...] ** 2)

    Case(loss, W, X).check(dtype)
