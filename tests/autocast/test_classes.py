"""The classes of primitive, against PyTorch's and Paddle's, and as the user changes them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import Primitive

import ampgrad
from tests.autocast.oracles import Case, find, flops, normal, operand_dtypes, run
from tests.support import load_trace

TRACE = load_trace("autocast_torch")
X, W = normal(0, 8, 16), normal(1, 16, 16, scale=0.25)
FP32 = np.dtype("float32")
LABELS = np.zeros(4, np.int32)

CALLS = {
    **{
        name: getattr(jnp, name) for name in ("matmul", "dot", "sum", "mean", "prod", "abs", "tanh")
    },
    **{
        name: getattr(jnp, name) for name in ("exp", "log", "sqrt", "square", "tan", "acos", "sinh")
    },
    **{name: getattr(jax.nn, name) for name in ("relu", "softmax", "gelu")},
    "linear": lambda a, b, c: a @ b.T + c,
    "conv2d": lambda a, b: lax.conv(a, b, (1, 1), "VALID"),
    "einsum": lambda a, b: jnp.einsum("ij,jk->ik", a, b),
    "scaled_dot_product_attention": jax.nn.dot_product_attention,
    "rsqrt": lax.rsqrt,
    "pow": lambda a: a**2.5,
    "cumsum": lambda a: jnp.cumsum(a, 0),
    "logsumexp": lambda a: jax.nn.logsumexp(a, -1),
    "layer_norm": jax.nn.standardize,
    "mse_loss": lambda a, b: jnp.mean((a - b) ** 2),
    "cross_entropy": lambda a: optax.softmax_cross_entropy_with_integer_labels(a, LABELS).mean(),
    "max_pool2d": lambda a: lax.reduce_window(a, -np.inf, lax.max, *[(1, 1, 2, 2)] * 2, "VALID"),
    "add": jnp.add,
    "div": jnp.divide,
    "cat": lambda a, b: jnp.concatenate([a, b]),
    "maximum": jnp.maximum,
    "reshape": lambda a: a.reshape(-1),
    "embedding": lambda a: a[LABELS],
}
# Where PyTorch gives 16 bits and autocast keeps fp32: the call has a sum or a power in it, or an
# fp32 bias, which is never lowered to match its neighbour.
WIDER = {
    "linear": {"float32", "mixed"},
    "dot": {"low"},
    "sqrt": {"low"},
    "mean": {"low"},
    "gelu": {"low"},
}


def result_dtype(call, shapes, is_low, dtype):
    """A 16-bit operand is a matmul's result. A 16-bit result is one that `copy` then follows."""

    def probe(*operands):
        operands = [
            x @ jnp.eye(x.shape[-1]) if low else x for x, low in zip(operands, is_low, strict=True)
        ]
        return lax.copy_p.bind(call(*operands))

    shapes = [jax.ShapeDtypeStruct(shape, FP32) for shape in shapes]
    return operand_dtypes("copy", ampgrad.autocast(probe, dtype, follow_ops="copy"), *shapes)[-1]


@pytest.mark.parametrize("case", TRACE["cases"], ids=lambda case: case["name"])
def test_result_dtypes_match_pytorch_on_cuda(case, dtype):
    name, shapes = case["name"], case["config"]["shapes"]
    for inputs, expected in case["expected"]["cuda_fake"][dtype.name].items():
        is_low = [inputs == "low" or (inputs == "mixed" and i == 0) for i in range(len(shapes))]
        if inputs in WIDER.get(name, ()):
            assert expected == dtype.name
            expected = "float32"
        assert result_dtype(CALLS[name], shapes, is_low, dtype) == expected, inputs


def test_what_either_peer_lists_as_fp32_stays_in_fp32(dtype):
    listed = set(TRACE["torch_cuda_lists"]["float32"])
    listed.update(*(lists["black"] for lists in TRACE["paddle_lists"].values()))
    calls = [getattr(m, name) for name in listed - {"pow"} for m in (jnp, jax.nn) if name in dir(m)]
    assert len(calls) > 20
    for call in calls:
        assert result_dtype(call, [(4, 4)], [True], dtype) == FP32, call


def chain(activation):
    return lambda w, x: activation(x @ w) @ w


def test_following_ops_run_in_16_bits_between_matmuls(dtype):
    fn = ampgrad.autocast(chain(lambda h: jnp.where(h > 0, jnp.tanh(h * 0.5), 0).T.T), dtype)
    for primitive in "gt", "mul", "tanh", "transpose":
        assert set(operand_dtypes(primitive, fn, W, X)) == {dtype}


def test_arithmetic_is_not_rounded_on_its_way_to_fp32(dtype):
    fn = ampgrad.autocast(lambda w, x: jnp.tanh(x @ w).sum(), dtype)
    assert operand_dtypes("tanh", fn, W, X) == [FP32]


@pytest.mark.parametrize(
    ("settings", "primitive", "after_a_matmul", "on_an_argument"),
    [
        ({}, "sin", False, False),
        ({"follow_ops": ["sin"]}, "sin", True, False),
        ({"half_ops": [lax.sin_p]}, "sin", True, True),
        ({}, "tanh", True, False),
        ({"fp32_ops": "tanh"}, "tanh", False, False),
    ],
)
def test_primitives_can_be_moved(settings, primitive, after_a_matmul, on_an_argument, dtype):
    op = getattr(jnp, primitive)

    def loss(w, x):
        return jnp.mean((op(x @ w) @ w + op(x) @ w) ** 2)

    found = operand_dtypes(primitive, ampgrad.autocast(loss, dtype, **settings), W, X)
    assert [entry == dtype for entry in found] == [after_a_matmul, on_an_argument]


def test_moved_primitives_give_the_right_numbers(dtype):
    def loss(w, x):
        return jnp.mean(jnp.exp(jnp.zeros((2, 16)).at[np.arange(8) % 2].add(jnp.sin(x @ w) / 4)))

    Case(loss, W, X).check(dtype, half_ops=["scatter-add", "exp"], follow_ops=["sin"])


@pytest.mark.parametrize("argument", ["fp32_ops", "follow_ops"])
def test_matmuls_can_be_moved(argument):
    fn = ampgrad.autocast(chain(jnp.tanh), **{argument: ["dot_general"]})
    assert set(flops(fn, W, X)) == {4}


def test_an_unknown_primitive_runs_as_traced_until_it_is_given_a_class():
    foreign = Primitive("foreign")
    foreign.def_abstract_eval(lambda x: x)
    for settings, expected in ({}, FP32), ({"follow_ops": foreign}, jnp.bfloat16):
        fn = ampgrad.autocast(chain(foreign.bind), **settings)
        assert operand_dtypes("foreign", fn, W, X) == [expected]


@pytest.mark.parametrize("precision", ["highest", "high", ("default", "highest"), "F32_F32_F32"])
def test_explicit_precision_is_respected(precision):
    fn = ampgrad.autocast(lambda w, x: jnp.matmul(x @ w, w, precision=precision))
    assert operand_dtypes("dot_general", fn, W, X) == [jnp.bfloat16, FP32]


def test_default_precision_is_lowered():
    fn = ampgrad.autocast(lambda w, x: jnp.matmul(x, w, precision="default"))
    assert set(flops(fn, W, X)) == {2}


@pytest.mark.parametrize("other", ["int32", "complex64", "float64", "bfloat16"])
def test_only_fp32_is_lowered(other):
    with jax.enable_x64(other == "float64"):
        w, x = W.astype(other), X.astype(other)
        fn = ampgrad.autocast(chain(jnp.abs if other != "complex64" else jnp.conj), "float16")
        assert operand_types(fn, w, x) == {np.dtype(other)}


def operand_types(fn, *args):
    return {x.aval.dtype for eqn in find("dot_general", fn, *args) for x in eqn.invars}


@pytest.mark.parametrize("other", ["bool", "bfloat16", "float16"])
def test_a_matmul_of_mixed_operands_is_lowered(other, dtype):
    fn, x = ampgrad.autocast(jnp.matmul, dtype), (X > 0).astype(other)
    assert operand_types(fn, x, W) == {dtype}
    np.testing.assert_allclose(run(fn, x, W), x.astype(FP32) @ W, atol=0.02)


@pytest.mark.parametrize("uses", [3, 12])
def test_a_value_is_cast_once(uses):
    def fn(w, x):
        hidden = x @ w
        return [(jnp.sum(x @ w), jnp.exp(hidden)) for _ in range(uses)]

    casts = find("convert_element_type", ampgrad.autocast(fn), W, X)
    assert len({cast.invars[0] for cast in casts}) == len(casts)
    assert sum(cast.params["new_dtype"] == jnp.bfloat16 for cast in casts) == 2
    assert sum(cast.params["new_dtype"] == FP32 for cast in casts) == uses + 1


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"half_ops": ["dot_genral"]}, ValueError, "half_ops.*'dot_genral'.*mean 'dot_general'"),
        ({"fp32_ops": "softmax"}, ValueError, "fp32_ops.*'softmax'.*not the name"),
        ({"half_ops": "exp", "fp32_ops": [lax.exp_p]}, ValueError, "'exp' is in both half_ops"),
        ({"follow_ops": ["scan"]}, ValueError, "follow_ops.*'scan'.*keep_fp32"),
        ({"half_ops": ["bitcast_convert_type"]}, ValueError, "cannot run in 16 bits"),
        ({"half_ops": [jnp.exp]}, TypeError, "half_ops.*not a name"),
        ({"follow_ops": None}, TypeError, "follow_ops=None"),
        ({"fp32_scopes": [1]}, TypeError, r"fp32_scopes=\[1\]"),
        ({"fp32_scopes": "a//b"}, ValueError, "fp32_scopes='a//b'"),
        ({"dtype": jnp.float64}, ValueError, "dtype=.*float64.*jnp.bfloat16"),
        ({"dtype": "fp16"}, TypeError, "dtype='fp16'"),
        ({"recompute": "no"}, TypeError, "recompute='no'"),
        ({"fn": jnp.float16}, TypeError, r"fn=.*autocast\(fn, dtype\)"),
        ({"fn": None}, TypeError, "fn=None"),
    ],
)
def test_bad_settings_are_refused_at_construction(settings, error, message):
    with pytest.raises(error, match=message):
        ampgrad.autocast(**{"fn": jnp.matmul} | settings)
