"""Matmuls in FP8 and int8, beside a few lines of NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg

import ampgrad
from tests.autocast import oracles
from tests.support import INF, NAN, ON_BOTH_MESHES, make_mesh, normal

pytestmark = pytest.mark.parametrize("format", ["fp8", "int8"])
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
WIDTH = 256
X, W, G = normal(0, 32, WIDTH), normal(1, WIDTH, WIDTH) / 16, normal(2, 32, WIDTH)
SIGNS = [(-1) ** len(re.findall("(?=11)", f"{row:b}")) for row in range(128)]
ROTATION = np.kron(np.eye(2), np.diag(SIGNS) @ scipy.linalg.hadamard(128))


def to_bf16(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float32)


def round_to(dtype, x, peak):
    """Rounds to `dtype`, with a scale by `peak`, and returns the codes and the scale."""
    if dtype == np.int8:
        return np.round(x * (1 / (peak / 127))).astype(np.float64), peak / 127
    scale = 2 ** np.floor(np.log2(peak)) / {E4M3: 2**7, E5M2: 2**14}[dtype]
    return (x / scale).astype(dtype).astype(np.float64), scale


def find_peaks(x, axis):
    return np.abs(x).max(axis, keepdims=True)


def run_in_numpy(format, *arrays):
    x, w, g = map(to_bf16, arrays)

    def coarse(dtype, a, peak):
        return np.multiply(*round_to(dtype, a, peak))

    def in_int8(a, b):
        return coarse(np.int8, a, find_peaks(a, 1)) @ coarse(np.int8, b, find_peaks(b, 0))

    if format == "int8":
        codes, by_column = round_to(np.int8, w, find_peaks(w, 0))
        scaled, shift = g * by_column, np.sqrt(find_peaks(g, 1) / find_peaks(x, 1))
        return (
            in_int8(to_bf16(x @ ROTATION), to_bf16(ROTATION.T @ w / 128)),
            coarse(np.int8, scaled, find_peaks(scaled, 1)) @ codes.T,
            in_int8((x * shift).T, g / shift),
        )
    x, by_row = round_to(E4M3, x, find_peaks(x, 1))
    w, by_column = round_to(E4M3, w, find_peaks(w, 0))
    return (
        (x * by_row) @ (w * by_column),
        coarse(E5M2, g * by_column, find_peaks(g, 1) * by_column.max()) @ w.T,
        x.T @ coarse(E5M2, g * by_row, np.abs(g * by_row).max()),
    )


def gap(found, expected):
    return np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(np.float64(expected))


def run_layer(format, x, w, g, dtype=jnp.bfloat16):
    """A matmul and its two gradients. Another layer follows, or it would be the output layer."""
    layer = ampgrad.autocast(lambda x, w: (y := x @ w, y @ w), dtype, matmuls=format)
    y, pull_back = jax.vjp(lambda *args: layer(*args)[0], x, w)
    return y, *pull_back(g)


def test_a_matmul_and_its_gradients_are_those_of_numpy(format):
    x, w = X * np.exp(normal(6, 32, 1)), W * np.exp(normal(7, WIDTH))
    rounded, exact = run_in_numpy(format, x, w, G), (x @ w, G @ w.T, x.T @ G)
    for run in run_layer, jax.jit(run_layer, static_argnums=0):
        for found, near, far in zip(run(format, x, w, G), rounded, exact, strict=True):
            assert gap(found, near) < 0.004 < gap(found, far) < 0.07


def test_the_compiler_is_handed_the_codes_themselves(format):
    """With its default flags, XLA runs a GPU's matmul in 16 bits if a scale comes before it."""
    text = jax.jit(run_layer, static_argnums=0).lower(format, X, W, G).as_text()
    operands = re.findall(r"dot_general.*: \(tensor<.*x(\w+)>, tensor<.*x(\w+)>\)", text)
    assert sum({*pair} <= {"f8E4M3FN", "f8E5M2", "i8"} for pair in operands) == 3


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
@pytest.mark.parametrize("place", range(3))
def test_what_is_not_finite_reaches_all_that_it_would_in_16_bits(format, bad, place):
    arrays = [x.copy() for x in (X, W, G)]
    arrays[place][3, 5] = bad
    run = jax.jit(run_layer, static_argnums=0)
    for found, wide in zip(run(format, *arrays), run(None, *arrays), strict=True):
        assert not np.isfinite(found)[~np.isfinite(wide)].any()


def test_zeros_an_outlier_and_a_loss_scale(format):
    assert not any(np.any(x) for x in run_layer(format, 0 * X, 0 * W, 0 * G))
    x = X.copy()
    x[3, 5] = 1e6
    for found, exact in zip(run_layer(format, x, W, G)[0], x @ W, strict=True):
        assert gap(found, exact) < 0.06
    plain = run_layer(format, X, W, G)[2]
    for scale in 2.0**-60, 2.0**60:
        assert np.array_equal(run_layer(format, X, W, scale * G)[2] / scale, plain)
    assert gap(run_layer(format, X, W, G, jnp.float16)[0], X @ W) < 0.05


@pytest.mark.parametrize("outlier", ["token", "masked token", "column"])
def test_an_outlier_that_adds_little_to_a_gradient_does_not_spoil_it(format, outlier):
    x, w, g = X.copy(), W.copy(), G.copy()
    if outlier == "column":
        w[:, 3], g[:, 3] = 1e6 * w[:, 3], 1e-6 * g[:, 3]
    else:  # As under a norm, which shrinks the token's cotangent.
        x[3], g[3] = 1e6 * x[3], g[3] * (1e-6 if outlier == "token" else 0)
    _, input_gradient, weight_gradient = run_layer(format, x, w, g)
    assert gap(input_gradient, g @ w.T) < ERRORS[format]
    assert gap(weight_gradient, x.T @ g) < ERRORS[format]


@pytest.mark.parametrize("mean", [0, 1])
def test_a_large_feature_leaves_the_others_their_precision(format, mean):
    """Trained models have such features, and their weights all but ignore them."""
    x, w = X + mean, W.copy()
    x[:, 5], w[5] = 100, 0
    assert gap(run_layer(format, x, w, G)[0], x @ w) < 0.07


@pytest.mark.slow
def test_a_long_contraction_does_not_overflow(format):
    ones = jnp.ones((140_000, WIDTH))
    assert np.allclose(run_layer(format, ones, W, ones)[2], 140_000, rtol=0.02)


def compute_loss(params, batch, policy=None):
    @functools.partial(jax.checkpoint, policy=policy)
    def layer(x, w):
        return x + jnp.tanh(x @ w), None

    return jnp.mean((jax.lax.scan(layer, batch["x"], params["layers"])[0] @ params["head"]) ** 2)


# Of a gradient, after the roundings of two layers. e5m2 alone rounds by 5% on average.
ERRORS = {"fp8": 0.1, "int8": 0.03}
PARAMS = {"layers": normal(3, 2, WIDTH, WIDTH) / 16, "head": normal(4, WIDTH, 4) / 16}
STATE = ampgrad.mixed_precision(optax.sgd(1.0), loss_scale=1).init(PARAMS)


@pytest.mark.parametrize("together", [None, 1, 2, 4])
def test_a_window_with_a_micro_batch_of_padding(format, together):
    x, weights = normal(5, 4, 8, WIDTH), np.float32([1, 3, 0, 2])
    exact = jax.grad(
        lambda p: sum(w * compute_loss(p, {"x": y}) for w, y in zip(weights, x, strict=True)) / 6
    )(PARAMS)
    x[2] = NAN
    window = ampgrad.value_and_grad(
        ampgrad.autocast(compute_loss, matmuls=format),
        STATE,
        microbatches=4,
        together=together,
        weight=lambda batch: batch["weight"].sum(),
    )
    found = jax.tree.leaves(jax.jit(window)(PARAMS, {"x": x, "weight": weights})[1])
    assert 0.01 < gap(found[1], exact["layers"]) < ERRORS[format]
    report = ampgrad.autocast_report(window, PARAMS, {"x": x, "weight": weights})
    narrow = report.eight_bit_share * report.matmul_flops
    assert narrow == 2 * 4 * (2 * 32 * WIDTH**2)  # Two layers, in three passes and recomputed.


@ON_BOTH_MESHES
def test_sharded_params_give_the_numbers_of_one_device(format, axis_type):
    mesh, batch = make_mesh(axis_type=axis_type), {"x": normal(5, 16, WIDTH)}
    grad = functools.partial(oracles.run, jax.grad(ampgrad.autocast(compute_loss, matmuls=format)))
    expected = grad(PARAMS, batch)["layers"]
    with jax.set_mesh(mesh):
        found = grad(jax.device_put(PARAMS, jax.P()), jax.device_put(batch, jax.P(mesh.axis_names)))
    assert gap(found["layers"], expected) < 0.02


def test_it_runs_under_shard_map_and_vmap(format):
    mesh, batch = make_mesh(), {"x": normal(5, 4, 8, WIDTH)}
    grad = jax.grad(ampgrad.autocast(compute_loss, matmuls=format))
    each = [grad(PARAMS, {"x": x})["layers"] for x in batch["x"]]
    assert gap(jax.vmap(grad, (None, 0))(PARAMS, batch)["layers"], np.stack(each)) < 0.01
    specs = {"in_specs": (jax.P(), jax.P(mesh.axis_names)), "out_specs": jax.P()}
    summed = jax.jit(jax.shard_map(grad, mesh=mesh, **specs))(PARAMS, batch)
    assert gap(summed["layers"], sum(each)) < 0.01


def test_an_ensemble_on_an_explicit_mesh_shares_its_batch(format):
    mesh = make_mesh(axis_type=jax.sharding.AxisType.Explicit)
    members = jax.tree.map(lambda x: np.stack([x, -x, x / 2, -x / 2]), (W, W, PARAMS["head"]))
    run = jax.jit(jax.vmap(ampgrad.autocast(compute_unstacked_loss, matmuls=format), (0, None)))
    expected = run(members, X)
    with jax.set_mesh(mesh):
        assert gap(run(jax.device_put(members, jax.P(mesh.axis_names)), X), expected) < 1e-3


def test_a_checkpoint_that_saves_matmuls_saves_these(format):
    def count(policy):
        loss = ampgrad.autocast(functools.partial(compute_loss, policy=policy), matmuls=format)
        report = ampgrad.autocast_report(jax.grad(loss), PARAMS, {"x": X})
        return sum(report.operations["eight_bit_dot"].values())

    assert (count(None), count(jax.checkpoint_policies.dots_saveable)) == (8, 6)


def test_an_outer_autocast_keeps_them_unless_either_names_them(format):
    def share(fn, **settings):
        outer = ampgrad.autocast(fn, **settings)
        return ampgrad.autocast_report(outer, PARAMS, {"x": X}).eight_bit_share

    loss, named = jax.named_scope("all")(compute_loss), {"matmuls": format, "half_scopes": "all"}
    inner = ampgrad.autocast(loss, matmuls=format)
    assert share(inner) == share(inner, matmuls=format) > 0.98
    assert share(ampgrad.keep_fp32(inner)) == share(inner, fp32_ops="dot_general") == 0
    assert share(inner, **named) == share(ampgrad.autocast(loss, **named), matmuls=format) == 0


def compute_unstacked_loss(weights, x, gather=lambda x: x):
    first, second, head = weights
    return jnp.mean((gather(jnp.tanh(x @ first)) @ second @ head) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [jax.P(None, "model"), jax.P(reduced={"data"})], ids=str)
def test_a_split_model_and_unreduced_gradients(format, spec):
    weights = *PARAMS["layers"], PARAMS["head"]
    exact = jax.grad(compute_unstacked_loss)(weights, X)[0]
    loss = functools.partial(compute_unstacked_loss, gather=lambda x: jax.reshard(x, jax.P("data")))
    grad = jax.grad(ampgrad.autocast(loss, matmuls=format))
    with jax.set_mesh(
        jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
    ):
        placed = jax.device_put((weights, X), ((spec, jax.P(), jax.P()), jax.P("data")))
        found = jax.jit(lambda *args: jax.reshard(grad(*args)[0], jax.P()))(*placed)
    assert 0.01 < gap(found, exact) < 1.2 * ERRORS[format]


def test_experts_may_be_split_by_their_features(format):
    def run(w, x):
        y = jnp.einsum("etd,edf->etf", x, w)
        return y, jnp.matmul(y, W, out_sharding=jax.P())

    def pull_back(w, x, g):
        return jax.vjp(lambda w: ampgrad.autocast(run, matmuls=format)(w, x)[0], w)[1](g)[0]

    w, x, g = PARAMS["layers"], np.stack([X, G]), np.stack([G, X])
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))):
        split = jax.P(None, None, "model")
        found = jax.jit(pull_back)(*jax.device_put((w, x, g), (split, jax.P(), split)))
    for gradient, *arrays in zip(np.asarray(found), x, w, g, strict=True):
        assert gap(gradient, run_in_numpy(format, *arrays)[2]) < 0.004


def test_experts_and_merged_adapters_are_narrowed(format):
    def loss(experts, adapter, x):
        x = jnp.tanh(jnp.einsum("etd,edh->eth", x.reshape(2, -1, WIDTH), experts))
        return jnp.mean((x @ (W + 0.5 * (adapter @ adapter.T)) @ PARAMS["head"]) ** 2)

    args, mixed = (PARAMS["layers"], W[:, :8], X), ampgrad.autocast(loss, matmuls=format)
    reasons = [x.reason for x in ampgrad.autocast_report(mixed, *args).matmuls]
    assert reasons == ["", "small", "", "output layer"]
    for found, exact in zip(
        *(jax.jit(jax.grad(f, (0, 1)))(*args) for f in (mixed, loss)), strict=True
    ):
        assert gap(found, exact) < 1.2 * ERRORS[format]


def test_an_overflow_skips_the_step(format):
    tx, x = ampgrad.mixed_precision(optax.sgd(1.0)), X.copy()
    x[20, 5], state = INF, tx.init(PARAMS)  # The `tanh` would make it finite again.
    loss = ampgrad.autocast(lambda p, x: jnp.tanh(x @ p["layers"][0]) @ p["head"], matmuls=format)
    window = ampgrad.value_and_grad(lambda *args: loss(*args).sum(), state, microbatches=2)
    params, state = ampgrad.apply_gradients(tx, jax.jit(window)(PARAMS, x)[1], state, PARAMS)
    assert ampgrad.metrics(state)["skipped_steps"] == 1
    assert np.array_equal(params["layers"], PARAMS["layers"])


def test_the_report_gives_each_choice_and_its_reason(format):
    def model(w, thin, tokens):
        def layer(name, fn, *arrays):
            with jax.named_scope(name):
                return fn(*arrays)

        x = layer("table", jnp.matmul, jax.nn.one_hot(tokens, WIDTH), w)
        x = layer("dense", jnp.matmul, x, w)
        x = layer("mix", jnp.matmul, jax.nn.softmax(layer("scores", jnp.matmul, x, x.T)), x)
        x *= jax.lax.top_k(jax.nn.sigmoid(layer("gate", jnp.matmul, x, w)), 1)[0]
        x += layer("adapter", lambda: x @ thin @ thin.T)
        return layer("head", jnp.matmul, layer("chosen", jnp.matmul, x, w), w)

    mixed = ampgrad.autocast(model, matmuls=format, half_scopes="chosen")
    report = ampgrad.autocast_report(mixed, W, W[:, :8], jnp.arange(WIDTH))
    assert {x.scope: x.reason for x in report.matmuls} == {
        "table": "embedding or pick",
        "dense": "",
        "scores": "attention or routing",
        "mix": "attention or routing",
        "gate": "router",
        "adapter": "small",
        "chosen": "named in half_scopes",
        "head": "output layer",
    }
    assert report.eight_bit_share == 2 * WIDTH**3 / report.matmul_flops
    assert f"has no {format} matmuls" in str(report)


def list_reasons(format, model, *args):
    mixed = ampgrad.autocast(model, matmuls=format)
    return [x.reason for x in ampgrad.autocast_report(mixed, *args).matmuls]


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x / (1 + jnp.exp(-x)),
        lambda x: x.reshape(2, -1, WIDTH).max(1),
        lambda x: x * jax.nn.softmax(X[:, :2])[:, :1],
        lambda x: x - jnp.median(x + jnp.tanh(x)),
    ],
    ids=["swish", "pooling", "gate", "median"],
)
def test_what_only_resembles_routing_is_narrowed(format, between):
    reasons = list_reasons(format, lambda w, x: jnp.tanh(between(x @ w) @ w) @ w, W, X)
    assert reasons == ["", "", "output layer"]


def test_int8_leaves_only_the_forward_pass_after_a_gated_unit_wide(format):
    def model(w, x):
        x = jax.nn.silu(x @ w) * (x @ w) @ w
        return jnp.sum(jnp.tanh(x * jax.lax.rsqrt((x * x).mean(1, keepdims=True)) @ w) @ w)

    is_wide = format == "int8"
    reasons = list_reasons(format, model, W, X)[:4]
    assert [x.startswith("gated input") for x in reasons] == [False, False, is_wide, False]
    grad = jax.grad(ampgrad.autocast(model, matmuls=format), (0, 1))
    matmuls = ampgrad.autocast_report(grad, W, X).matmuls
    assert sum(jnp.dtype(x.dtype).itemsize == 1 for x in matmuls) == 3 * 4 - is_wide
    assert gap(grad(W, X)[0], jax.grad(model)(W, X)) < 2 * ERRORS[format]


def test_a_first_layer_is_judged_by_its_weight_on_either_side(format):
    def model(first, x):
        return jax.vmap(lambda x: W[:, : len(first)] @ jnp.tanh(first @ x))(x)

    assert list_reasons(format, model, W, X)[0] == ""
    assert list_reasons(format, model, W[:16], W)[0] == "small"


def test_a_weight_whose_sums_could_overflow_stays_wide(format):
    w, x = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((WIDTH, 140_000), (2, WIDTH)))
    reasons = list_reasons(format, lambda w, x: jnp.tanh(x @ w) @ w.T, w, x)
    assert reasons[0] == {"fp8": "", "int8": "too long for int32 sums"}[format]


def test_bad_arguments_name_their_fix(format):
    with pytest.raises(ValueError, match="Pass 'fp8' for"):
        ampgrad.autocast(jnp.matmul, matmuls=format.upper())
    with pytest.raises(ValueError, match="needs autocast"):
        ampgrad.autocast(jnp.matmul, None, matmuls=format)
    with pytest.raises(ValueError, match="half_scopes holds 'absent'"):
        ampgrad.autocast(jnp.matmul, matmuls=format, half_scopes="absent")(X, W)
