"""Keeping a module in fp32 by its name, with no change to the model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import ampgrad
from tests.autocast.oracles import normal, operand_dtypes

X = normal(0, 8, 16)


def widths(fn, scopes, *args):
    """The bytes of each matmul's operands, in order."""
    mixed = ampgrad.autocast(fn, fp32_scopes=scopes)
    return [dtype.itemsize for dtype in operand_dtypes("dot_general", mixed, *args)]


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        return linen.Dense(16, name="out")(linen.Dense(16, name="mix")(x)), None


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        x, _ = LinenBlock(name="first")(x)
        stack = linen.scan(
            LinenBlock, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        x, _ = stack(name="rest")(x)
        return linen.Embed(4, 16, name="head").attend(x)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.mix, self.out = nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x):
        return self.out(self.mix(x))


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.first, self.rest = NnxBlock(rngs), nnx.List([NnxBlock(rngs)])
        self.head = nnx.Embed(4, 16, rngs=rngs)

    def __call__(self, x):
        return self.head.attend(nnx.jit(lambda m, x: m(x))(self.rest[0], self.first(x)))


@pytest.fixture(params=["Linen", "Nnx"])
def flax_model(request):
    """The prefix of its classes' names, its function and its first argument."""
    if request.param == "Linen":
        return "Linen", LinenModel().apply, jax.eval_shape(LinenModel().init, jax.random.key(0), X)
    return "Nnx", NnxModel.__call__, nnx.eval_shape(lambda: NnxModel(nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("scopes", "expected"),
    [
        (["head"], [2, 2, 2, 2, 4]),
        (["rest"], [2, 2, 4, 4, 2]),
        (["mix"], [4, 2, 4, 2, 2]),
        (["first/out", "head"], [2, 4, 2, 2, 4]),
        (["Embed"], [2, 2, 2, 2, 4]),
        (["{}Block"], [4, 4, 4, 4, 2]),
        (["{}Block/out"], [2, 4, 2, 4, 2]),
        (["{}Model/first"], [4, 4, 2, 2, 2]),
    ],
)
def test_flax_modules_by_name_class_or_path(flax_model, scopes, expected):
    prefix, apply, model = flax_model
    assert widths(apply, [scope.format(prefix) for scope in scopes], model, X) == expected


@pytest.mark.parametrize("scope", ["haed", "head/mix"])
def test_a_wrong_name_gets_a_list_of_the_right_ones(flax_model, scope):
    prefix, apply, model = flax_model
    with pytest.raises(ValueError, match=f"holds '{scope}'.*closest names are") as error:
        widths(apply, ["first", scope], model, X)
    for name in "head", "first", "mix", "out", "Embed", f"{prefix}Block":
        assert repr(name) in str(error.value)


def test_a_trace_from_before_does_not_hide_a_linen_class():
    block = LinenBlock()
    params, jitted = jax.eval_shape(block.init, jax.random.key(0), X), jax.jit(block.apply)

    def twice(params, x):
        return block.apply(params, jitted(params, x)[0])

    assert widths(twice, (), params, X) == [2, 2, 2, 2]
    assert widths(twice, "Dense", params, X) == [4, 4, 4, 4]


class Decoder(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(jnp.ones((16, 16)))

    def decode(self, x):
        return x @ self.kernel[...]


class Tied(nnx.Module):
    def __init__(self):
        self.decoder, self.other = Decoder(), Decoder()
        self.tied = self.decoder


@pytest.mark.parametrize("scope", ["decoder", "tied"])
def test_an_nnx_module_answers_to_each_of_its_names_and_needs_no_call_method(scope):
    mixed = ampgrad.autocast(lambda m, x: m.other.decode(m.tied.decode(x)), fp32_scopes=scope)
    assert operand_dtypes("dot_general", lambda: mixed(Tied(), X)) == [jnp.float32, jnp.bfloat16]


def test_a_module_that_is_never_called_is_refused():
    with pytest.raises(ValueError, match="Name the module that uses its params"):
        widths(lambda m, x: x @ m.other.kernel[...], "other", Tied(), X)


def test_a_module_that_is_merged_inside_is_refused_with_the_fix():
    graph, state = nnx.split(Tied())

    def decode(model, x):
        return model.other.decode(x)

    with pytest.raises(ValueError, match=r"call nnx\.merge before it"):
        widths(lambda state, x: decode(nnx.merge(graph, state), x), "other", state, X)
    assert widths(decode, "other", nnx.merge(graph, state), X) == [4]


def test_equinox_layers_go_by_their_own_scopes():
    def apply(layer, x):
        return jax.vmap(layer)(x) @ x.T

    layer = eqx.nn.Linear(16, 16, key=jax.random.key(0))
    assert widths(apply, "eqx.nn.Linear", layer, X) == [4, 2]
    with pytest.raises(ValueError, match=r"closest names are 'eqx\.nn\.Linear'"):
        widths(apply, "Linear", layer, X)


def test_nnx_modules_by_class_keep_their_class():
    model = NnxModel(nnx.Rngs(0))
    fn = ampgrad.autocast(lambda model, x: (model(x), model.first), fp32_scopes="NnxBlock")
    assert [d.itemsize for d in operand_dtypes("dot_general", fn, model, X)] == [4, 4, 4, 4, 2]
    assert fn(model, X)[1] is model.first
    assert type(model.first) is NnxBlock


def test_a_scope_that_never_occurs_is_named():
    fn = ampgrad.autocast(jax.named_scope("header")(jnp.matmul), fp32_scopes="head")
    with pytest.raises(ValueError, match=r"fp32_scopes holds 'head'.*closest names are 'header'"):
        fn(X, X.T)
