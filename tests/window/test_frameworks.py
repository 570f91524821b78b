"""Groups of micro-batches with each framework, with model state, and on meshes."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from jax.sharding import AxisType

import ampgrad
from ampgrad._window.notes import collect
from tests.support import AXIS, LAUNCHERS, SGD, at, launch, make_mesh, normal, stacked
from tests.window.models import CLASSES, Model, by_labels, make_batch, make_params
from tests.window.oracle import STATE, assert_near, compile_noted, plain_loop, window

pytestmark = pytest.mark.usefixtures("small_chunks")

KEY, BATCH = jax.random.key(0), make_batch(8, 7)
SIZES = pytest.mark.parametrize("together", [2, 4])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        heads = nn.DenseGeneral((2, 3))(nn.LayerNorm()(x))
        return x + nn.Dropout(0.3, deterministic=False)(nn.DenseGeneral(4, (-2, -1))(heads)), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        table, streams = nn.Embed(CLASSES, 4), {"params": True, "dropout": True}
        stack = nn.scan(nn.remat(Block), variable_axes={"params": 1}, split_rngs=streams, length=3)
        return table.attend(nn.remat(Block)()(stack()(table(tokens), None)[0])[0])


@pytest.mark.slow
@SIZES
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16, jnp.float16])
@pytest.mark.quick_cases("bfloat16-4")
def test_linen_scanned_along_another_axis_with_autocast(dtype, together):
    def loss(params, batch, key):
        logits = Linen().apply(params, batch["inputs"], rngs={"dropout": key})
        return by_labels(logits, batch["labels"]).mean(), None

    loss, params = ampgrad.autocast(loss, dtype), jax.jit(Linen().init)(KEY, BATCH["inputs"])
    differentiate = window(loss, 4, together=together, has_aux=True)
    compiled, notes = compile_noted(differentiate, params, BATCH, KEY)
    tolerance = 4 * float(jnp.finfo(dtype).eps) if dtype else 1e-4
    assert_near(compiled(params, BATCH, KEY), plain_loop(loss, params, BATCH, 4, KEY), tolerance)
    assert "chunks" in notes


class Nnx(nnx.Module):
    def __init__(self, rngs):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def make_layer(rngs):
            linear = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
            return nnx.Sequential(linear, nnx.Dropout(0.3, rngs=rngs))

        self.table, self.layers = nnx.Embed(CLASSES, 4, rngs=rngs), make_layer(rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)

    def __call__(self, batch):
        run = nnx.scan(lambda x, layer: x + layer(x), out_axes=nnx.Carry)
        x = self.norm(run(self.table(batch["inputs"]), self.layers))
        return by_labels(self.table.attend(x), batch["labels"]).mean()


@pytest.mark.slow
@SIZES
@pytest.mark.parametrize("trained", [nnx.Param, nnx.LoRAParam])
@pytest.mark.quick_cases("Param-2")
def test_nnx_with_dropout_counters_batch_statistics_and_lora(trained, together):
    make, settings = nnx.jit(lambda: Nnx(nnx.Rngs(0))), {"argnums": nnx.DiffState(0, trained)}
    ours, plain, gradient = make(), make(), nnx.jit(nnx.grad(Nnx.__call__, **settings))
    each = [gradient(plain, jax.tree.map(lambda x, i=i: x[i : i + 2], BATCH)) for i in (0, 2, 4, 6)]
    differentiate = window(Nnx.__call__, 4, together=together, using=nnx.value_and_grad, **settings)
    assert_near(nnx.jit(differentiate)(ours, BATCH)[1], jax.tree.map(lambda *x: sum(x) / 4, *each))
    assert_near(*(nnx.state(model, (nnx.BatchStat, nnx.RngCount)) for model in (ours, plain)))


@pytest.mark.slow
@SIZES
def test_equinox(together):
    def loss(model, batch):
        run = eqx.filter_checkpoint(lambda token: model[1](model[0](token)))
        return by_labels(jax.vmap(jax.vmap(run))(batch["inputs"]), batch["labels"]).mean()

    model = eqx.nn.Embedding(CLASSES, 4, key=KEY), eqx.nn.MLP(4, CLASSES, 4, 1, key=KEY)
    differentiate = window(loss, 4, together=together, using=eqx.filter_value_and_grad)
    expected = eqx.filter_jit(eqx.filter_value_and_grad(loss))(model, BATCH)
    assert_near(eqx.filter_jit(differentiate)(model, BATCH), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")
@pytest.mark.parametrize("together", ["auto", 2])
@pytest.mark.parametrize("qtype", [jnp.int8, jnp.float8_e4m3fn])
def test_qwix_scales_each_micro_batch_by_itself(qtype, together):
    rule = qwix.QtRule(weight_qtype=qtype, act_qtype=qtype, bwd_qtype=qtype)
    model = qwix.quantize_model(nn.Dense(3), qwix.QtProvider([rule]))
    x = normal(0, 8, 5) * np.float32([1, 1, 9, 9, np.nan, 1, 0.1, 0.1])[:, None]
    params = {"params": {"kernel": normal(1, 5, 3), "bias": normal(2, 3)}}

    def loss(params, batch):
        return jnp.sin(model.apply(params, batch[0])).mean(), None

    batch = x, np.repeat(np.float32([1, 2, 0, 3]), 2)
    ours = window(loss, 4, together=together, has_aux=True, weight=lambda batch: batch[1].sum())
    assert_near(
        jax.jit(ours)(params, batch), plain_loop(loss, params, batch, 4, None, [1, 2, 0, 3])
    )


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.BatchNorm(False, momentum=0.5)(nn.Dense(3)(x))), None


@pytest.mark.slow
@SIZES
def test_batch_statistics_in_scanned_layers(together):
    axes, x = {"params": 0, "batch_stats": 0}, normal(0, 16, 3)
    model = nn.scan(nn.remat(Normalised), axes, split_rngs={"params": True}, length=2)()
    variables = jax.jit(model.init)(KEY, x, None)

    def loss(params, stats, x):
        (y, _), new = model.apply({"params": params, **stats}, x, None, mutable="batch_stats")
        return jnp.mean(y * x), new

    params, stats, expected = variables.pop("params"), variables, []
    (_, actual), grads = jax.jit(window(loss, 4, together=together, has_state=True))(
        params, stats, x
    )
    for rows in np.split(x, 4):
        own, stats = jax.jit(jax.grad(loss, has_aux=True))(params, stats, rows)
        expected.append(own)
    assert_near((actual, grads), (stats, jax.tree.map(lambda *x: sum(x) / 4, *expected)), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("together", [2, 1])
def test_one_replicas_weight_of_0_hides_nothing_from_the_others(together):
    def loss(w, x, _):
        hidden = jnp.tanh(x @ w["a"])
        return jnp.sin((hidden - jax.lax.pmean(hidden.mean(0), AXIS)) @ w["b"]).mean()

    def gradients(together):
        differentiate = window(
            loss, 2, together=together, weight=lambda _, w: w.sum(), in_axes=(0, 0)
        )
        w = stacked({"a": normal(0, 3, 5), "b": normal(1, 5, 9)}, 2)
        return launch(differentiate, 2)(w, normal(2, 2, 8, 3), np.float32([[1, 0], [1, 1]]))

    assert_near(gradients(together), gradients(None))


def test_a_symbolic_batch_size():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * b, 3"), jnp.float32)
    differentiate = jax.jit(
        window(lambda w, x: jax.lax.map(lambda row: jnp.sin(row @ w), x).mean(), 2)
    )
    w, x = normal(0, 3, 3), normal(1, 6, 3)
    assert_near(jax.export.export(differentiate)(w, rows).call(w, x), differentiate(w, x))


def recurrent(w, hidden, x):
    hidden = jnp.tanh(x @ w + hidden)
    return hidden.mean(), hidden


def test_state_that_the_next_micro_batch_reads_keeps_them_apart():
    w, hidden, x, expected = normal(0, 3, 3), np.zeros((2, 3), np.float32), normal(1, 8, 3), 0
    compiled, notes = compile_noted(window(recurrent, 4, has_state=True), w, hidden, x)
    (_, last), grad = compiled(w, hidden, x)
    for rows in np.split(x, 4):
        own, hidden = jax.jit(jax.grad(recurrent, has_aux=True))(w, hidden, rows)
        expected += own / 4
    assert_near((last, grad), (hidden, expected))
    assert "reads model state" in notes
    with pytest.raises(ValueError, match=r"together=2 cannot be had: .* reads model state"):
        window(recurrent, 4, has_state=True, together=2)(w, hidden, x)


def test_side_effects_happen_once_for_each_micro_batch():
    seen = []

    def loss(w, x):
        jax.debug.callback(lambda x: seen.append(float(x)), x[0], ordered=True)
        return (w * x).sum()

    compiled, notes = compile_noted(window(loss, 4), 1.0, np.arange(8.0))
    assert compiled(1.0, np.arange(8.0))[1] == 7
    jax.effects_barrier()
    assert seen == [0, 2, 4, 6]
    assert "side effect" in notes


@pytest.mark.slow
def test_a_second_derivative_keeps_the_rules_of_custom_functions():
    model, params = Model(("quantised",)), make_params()

    def penalty(differentiate):
        norm = jax.grad(lambda p: optax.tree.norm(differentiate(p, BATCH, KEY)[1]))
        return jax.jit(norm)(params)

    ours = window(model, 2, together=2, has_aux=True)
    assert_near(penalty(ours), penalty(jax.value_and_grad(model, has_aux=True)))


@pytest.mark.slow
@pytest.mark.parametrize("together", [2, 1])
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica-2", "vmap-1")
def test_replicas_with_token_weights_every_and_local_sgd(launcher, together):
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD, every=2), AXIS, 1)
    model, params = Model(("shared",), "recomputed", "tied"), make_params()
    batch = make_batch(16, 7) | {"weight": np.repeat(np.float32([1, 2, 0, 3, 4, 0, 1, 1]), 2)}

    def weigh(batch):
        return batch["weight"].sum()

    def loss(params, batch):
        return model(params, batch, None)

    def step(params, state, batch):
        settings = {"microbatches": 2, "together": together, "weight": weigh, "has_aux": True}
        _, grads = ampgrad.value_and_grad(loss, state, **settings)(params, batch)
        return ampgrad.apply_gradients(tx, grads, state, params, weight=weigh(batch))

    step, carry = (
        launch(step, 2, launcher),
        jax.jit(lambda: stacked((params, tx.init(params)), 2))(),
    )
    split = jax.tree.map(lambda x: x.reshape(2, 2, 4, *x.shape[1:]), batch)
    with collect() as windows:
        for call in range(2):
            carry = step(*carry, at(split, slice(None), call))
    halves = (jax.tree.map(lambda x, i=i: x[i : i + 8], batch) for i in (0, 8))
    grads = [plain_loop(loss, params, x, 4, None, x["weight"][::2])[1] for x in halves]
    assert_near(
        at(jax.device_get(carry[0]), 1),
        jax.tree.map(lambda p, a, b: p - (a + b) / 2, params, *grads),
    )
    assert any("chunks" in line for line in windows[0].lines)


@pytest.mark.slow
@pytest.mark.parametrize("together", [2, 1])
@pytest.mark.parametrize("loss", ["labels", "shifted and flat", "perplexity"])
@pytest.mark.parametrize("shape", [(4, 1), (2, 2), (1, 4)], ids=str)
def test_an_auto_mesh_with_data_and_model_axes(shape, loss, together):
    mesh = make_mesh(shape, ("data", "model"), AxisType.Auto)
    model, params, batch = Model(head="with bias", loss=loss), make_params(), make_batch(16, 9)
    specs = dict.fromkeys(params, jax.P()) | {"stack": jax.P(None, None, "model")}
    with jax.set_mesh(mesh):
        args = jax.device_put((params, batch, KEY), (specs, jax.P("data"), jax.P()))
        compiled, notes = compile_noted(window(model, 4, together=together, has_aux=True), *args)
        actual = jax.device_get(compiled(*args))
    assert_near(actual, plain_loop(model, params, batch, 4, KEY))
    assert "chunks" in notes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"microbatches": 4, "together": 3}, "together=3 does not divide.*microbatches=4"),
        ({"together": 2}, "together=2 does not divide.*microbatches=1"),
        ({"microbatches": 4, "together": "all"}, "together='all' is unknown"),
        ({"microbatches": 4, "together": 0}, "together=0 is out of range"),
        ({"microbatches": 4, "together": True}, "together=True is not an integer"),
    ],
)
def test_a_bad_together_is_refused_at_once(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ampgrad.value_and_grad(jnp.sum, STATE, **settings)
