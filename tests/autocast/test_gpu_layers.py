"""FP8 layers and cuDNN attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from flax.linen import fp8_ops
from jax import lax

import ampgrad
from tests.autocast.oracles import flops, normal, run

X, W = normal(0, 8, 16), normal(1, 16, 16, scale=0.25)


@pytest.mark.parametrize("op", [fp8_ops.Fp8DirectDotGeneralOp, fp8_ops.Fp8DotGeneralOp])
@pytest.mark.filterwarnings("ignore:.*Fp8DotGeneralOp.*:DeprecationWarning")
def test_an_fp8_layer_runs_as_without_autocast(op):
    layer = linen.Dense(16, use_bias=False, dot_general_cls=op)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), X)[fp8_ops.OVERWRITE_WITH_GRADIENT]
    statistics = jax.tree.map(lambda x: np.full(x.shape, 3, x.dtype), shapes)

    def loss(w, statistics):
        # Two uses, whose statistics' gradients combine by their maximum.
        typed = jax.tree.map(
            lambda x: lax.convert_element_type(x, fp8_ops.fp32_max_grad), statistics
        )
        variables = {"params": {"kernel": w}, fp8_ops.OVERWRITE_WITH_GRADIENT: typed}
        return jnp.sum(jnp.sin(layer.apply(variables, X) + layer.apply(variables, X / 2)))

    actual, expected = (
        jax.tree.leaves(run(jax.value_and_grad(fn, (0, 1)), W, statistics))
        for fn in (ampgrad.autocast(loss, jnp.float16), loss)
    )
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.fixture
def cudnn(monkeypatch):
    """With a version to go by, JAX traces the kernel without a GPU."""
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(version, lambda: 91000)


def attention(x, w, dtype, implementation="cudnn", mask=None):
    q = (x @ w).reshape(1, 8, 2, 8).astype(dtype)
    k, v = q[:, :4, :1], q[:, 4:, :1]
    mixed = jax.nn.dot_product_attention(q, k, v, mask=mask, implementation=implementation)
    return jnp.sum(mixed.astype(jnp.float32) ** 2)


@pytest.mark.parametrize("mask", [None, np.ones((8, 4), bool)])
def test_cudnn_attention_on_fp32_says_what_to_cast(cudnn, mask):
    with pytest.raises((NotImplementedError, ValueError), match=r"query.*astype\(jnp.float16\)"):
        ampgrad.autocast(attention, jnp.float16)(X, W, jnp.float32, mask=mask)


@pytest.mark.parametrize("wrap", [lambda fn: fn, ampgrad.keep_fp32])
def test_cudnn_attention_counts_as_the_plain_one(cudnn, dtype, wrap):
    step = jax.value_and_grad(ampgrad.autocast(wrap(attention), dtype), 1)
    report = ampgrad.autocast_report(step, X, W, dtype)
    plain = flops(jax.value_and_grad(lambda w: attention(X, w, jnp.float32, "xla")), W)
    assert report.matmul_flops == plain.total()
    kernels = [matmul for matmul in report.matmuls if "attention" in matmul.primitive]
    assert [matmul.dtype for matmul in kernels] == [dtype.name] * 2
