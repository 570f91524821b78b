"""Arguments, results, and the transformations around a call."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx

import ampgrad
from tests.autocast.oracles import assert_near, flops, normal, run
from tests.support import AXIS, launch, make_mesh

X, W = normal(0, 8, 16), normal(1, 16, 16, scale=0.25)


def loss(w, x):
    return jnp.mean((jax.nn.gelu(x @ w) @ w + 1) ** 2)


def test_pytrees_keywords_and_static_arguments():
    def fn(params, rows, mode, *, sizes, **rest):
        """Its docstring."""
        hidden = (X @ params["w"][0])[:rows].reshape(sizes)
        hidden = -hidden if mode == "negate" and "a" in rest["letters"] else hidden
        return {"h": hidden, "top": hidden.argmax(), "order": list(rest), "rows": rows, "no": None}

    args, kwargs = ({"w": [W]}, 4, "negate"), {"sizes": (2, -1), "z": 0.5, "letters": {"a"}}
    mixed = ampgrad.autocast(fn)
    actual, expected = mixed(*args, **kwargs), fn(*args, **kwargs)
    np.testing.assert_allclose(actual.pop("h"), expected.pop("h"), atol=0.03)
    assert actual == expected
    assert type(actual["rows"]) is int
    assert (mixed.__name__, mixed.__doc__) == ("fn", "Its docstring.")


def test_results_and_gradients_keep_their_dtypes(dtype):
    def fn(params):
        hidden = X @ params["full"] @ params["half"]
        return hidden.sum(), (hidden, hidden.astype(jnp.float16), hidden > 0, jax.random.key(0))

    params = {"full": W, "half": W.astype(jnp.bfloat16)}
    shapes = [
        jax.eval_shape(jax.value_and_grad(f, has_aux=True), params)
        for f in (fn, ampgrad.autocast(fn, dtype))
    ]
    assert shapes[0] == shapes[1]


def test_without_jit(dtype):
    mixed = jax.value_and_grad(ampgrad.autocast(loss, dtype))
    assert_near(mixed(W, X), run(jax.value_and_grad(loss), W, X), dtype)


def test_numpy_arguments_are_traced(dtype):
    product = ampgrad.autocast(lambda x, w: x @ w, dtype)(X, W)
    assert 1e-4 < abs(product - X @ W).max() < 0.03


@pytest.mark.parametrize("off", [None, jnp.float32, "float32"])
def test_fp32_or_none_turns_it_off(off):
    assert ampgrad.autocast(loss, off, fp32_scopes="head") is loss
    with pytest.raises(ValueError, match="dot_genral"):
        ampgrad.autocast(loss, off, half_ops="dot_genral")


def test_a_closure_is_read_on_every_call():
    factor = [1.0]
    fn = ampgrad.autocast(lambda x: factor[0] * x)
    first = fn(jnp.ones(()))
    factor[0] = 2.0
    assert (first, fn(jnp.ones(()))) == (1, 2)


def test_a_traced_closure_gets_its_gradient(dtype):
    mixed = jax.value_and_grad(lambda w: ampgrad.autocast(lambda x: loss(w, x), dtype)(X))
    assert_near(run(mixed, W), run(jax.value_and_grad(loss), W, X), dtype)


@pytest.mark.parametrize("launcher", ["vmap", "per_replica", "shard_map"])
def test_mapped_over_replicas(launcher, dtype):
    def averaged(w, x):
        return jax.lax.pmean(loss(w, x), AXIS)

    def mapped(loss):
        return launch(jax.value_and_grad(loss), launcher=launcher)

    args = np.stack([W, -W, W.T, W / 2]), np.stack([X] * 4)
    mixed = mapped(ampgrad.autocast(averaged, dtype))
    assert_near(mixed(*args), mapped(averaged)(*args), dtype)
    assert set(flops(mixed, *args)) == {2}


def test_strict_promotion_and_internal_checks():
    step = jax.value_and_grad(ampgrad.autocast(lambda w, x: loss(w, jax.lax.map(jnp.sin, x @ w))))
    with jax.numpy_dtype_promotion("strict"), jax.enable_checks(True), jax.checking_leaks():
        assert set(flops(step, W, X)) == {2}


def test_a_symbolic_batch_size():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 16"), jnp.float32)
    exported = jax.export.export(jax.jit(jax.value_and_grad(ampgrad.autocast(loss))))(W, rows)
    assert_near(exported.call(W, X), run(jax.value_and_grad(loss), W, X), jnp.dtype("bfloat16"))


@pytest.mark.slow
def test_an_equinox_module_with_functions_among_its_leaves():
    model = eqx.nn.MLP(16, 4, 16, 1, jax.nn.gelu, key=jax.random.key(0))

    def loss(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    actual, expected = (
        eqx.filter_jit(eqx.filter_value_and_grad(fn))(model, X)
        for fn in (ampgrad.autocast(loss), loss)
    )
    assert_near(actual, expected, jnp.dtype("bfloat16"))
    assert set(flops(jax.vmap(ampgrad.autocast(model)), X)) == {2}


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(16, 16, kernel_init=lambda *_: jnp.asarray(W), rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))

    def predict(self, x):
        return self(x)


def training_step(wrap):
    def loss(model, x):
        outputs = model(x)
        return jnp.mean(outputs**2), outputs

    return nnx.jit(lambda model, x: nnx.grad(wrap(loss), has_aux=True)(model, x)[1])


@functools.cache
def two_plain_calls():
    model = Stateful()
    return model, [model(X), model(X)]


@pytest.mark.parametrize(
    "bind",
    [
        lambda model: ampgrad.autocast(model),
        lambda model: ampgrad.autocast(model.predict),
        lambda model: ampgrad.autocast(functools.partial(Stateful.predict, model)),
        lambda model: lambda x: ampgrad.autocast(lambda x, *, net: net(x))(x, net=model),
        lambda model: functools.partial(training_step(ampgrad.autocast), model),
    ],
    ids=["module", "method", "partial", "keyword", "under jit and grad"],
)
def test_nnx_dropout_and_batch_statistics_advance(bind):
    model = Stateful()
    call = bind(model)
    plain, expected = two_plain_calls()
    outputs = [call(X), call(X)]
    np.testing.assert_array_equal(np.equal(outputs, 0), np.equal(expected, 0))
    np.testing.assert_allclose(outputs, expected, atol=0.1)
    assert not np.array_equal(outputs, expected)
    assert model.dropout.rngs.count[...] == plain.dropout.rngs.count[...] == 2
    assert model.norm.var[...].dtype == jnp.float32
    np.testing.assert_allclose(model.norm.var[...], plain.norm.var[...], rtol=0.01)


def test_an_unchanged_nnx_argument_may_come_from_outside_a_jit():
    teacher, rngs = Stateful().linear, nnx.Rngs(0)
    noisy = ampgrad.autocast(lambda teacher, rngs: teacher(X) + rngs.normal(X.shape))
    nnx.jit(functools.partial(noisy, teacher))(rngs)
    assert rngs.default.count[...] == 1


def test_nnx_state_advances_on_each_replica():
    mesh = make_mesh()
    model = ampgrad.replicate(Stateful(), mesh, AXIS)
    step = ampgrad.per_replica(ampgrad.autocast(Stateful.predict), mesh, AXIS, in_axes=(0, None))
    step(model, X)
    np.testing.assert_array_equal(model.dropout.rngs.count[...], [1] * 4)
    np.testing.assert_allclose(model.norm.mean[...], [(X @ W).mean(0) / 2] * 4, atol=0.01)


def test_an_nnx_module_from_outside_a_jit_can_be_read_but_not_changed():
    model = Stateful()
    with pytest.raises(errors.TraceContextError):
        jax.jit(ampgrad.autocast(model))(X)
    model.eval()
    np.testing.assert_allclose(jax.jit(ampgrad.autocast(model))(X), model(X), atol=0.03)
