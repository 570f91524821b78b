"""The report, against counts made by hand and by the tests' own walk of the jaxpr."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas
from jax.sharding import PartitionSpec as P

import ampgrad
from tests.autocast.oracles import flops, normal
from tests.support import make_mesh

X, W = normal(0, 8, 16), normal(1, 16, 16)
ONE_MATMUL = 2 * 8 * 16 * 16


def model(w, x):
    x, _ = lax.scan(lambda x, _: (jnp.tanh(x @ w) @ w, None), x, length=3)
    _ = x @ w
    with jax.named_scope("head"):
        x = jnp.exp(x) @ w
    with jax.named_scope("exact"):
        return jnp.matmul(x, w, precision="highest").sum()


def test_counts_and_reasons(dtype):
    report = ampgrad.autocast_report(ampgrad.autocast(model, dtype, fp32_scopes="head"), W, x=X)
    assert (report.matmul_flops, report.half_share) == (8 * ONE_MATMUL, 0.75)
    assert report.operations["dot_general"] == {dtype.name: 6, "float32": 2}
    assert report.operations["tanh"] == {dtype.name: 3}
    assert report.operations["exp"] == {"float32": 1}
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert lines[0] == "75.0% of 32,768 matmul FLOPs run in 16 bits."
    assert lines[3:5] == [
        "head dot_general float32 kept in fp32 4,096",
        "exact dot_general float32 explicit precision 4,096",
    ]


def test_the_backward_pass_and_convolutions():
    def loss(kernel, w, images):
        features = lax.conv_general_dilated(images, kernel, (2, 1), "SAME", feature_group_count=2)
        return model(w, features.reshape(-1, 16))

    step = jax.value_and_grad(ampgrad.autocast(loss), (0, 1, 2))
    args = normal(2, 4, 3, 3, 3), W, normal(3, 2, 6, 8, 8)
    report, expected = ampgrad.autocast_report(step, *args), flops(step, *args)
    assert report.matmul_flops == expected.total()
    assert report.half_share == expected[2] / expected.total()


def test_ragged_and_sharded_matmuls_count_as_the_plain_one():
    specs = {"mesh": make_mesh((4,), ("d",)), "in_specs": (P("d"), P()), "out_specs": P("d")}
    sizes = np.array([3, 5], np.int32)
    for fn in (
        jax.shard_map(jnp.matmul, **specs),
        lambda x, w: lax.ragged_dot(x, jnp.stack([w, w]), sizes),
    ):
        assert ampgrad.autocast_report(fn, X, W).matmul_flops == ONE_MATMUL


def test_a_call_that_autocast_does_not_enter_shows():
    fn = ampgrad.autocast(jax.custom_batching.sequential_vmap(lambda x, w: x @ w))
    (matmul,) = ampgrad.autocast_report(fn, X, W).matmuls
    assert (matmul.dtype, matmul.reason) == ("float32", "inside custom_vmap_call")


def test_a_kernel_counts_for_each_point_of_its_grid():
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    blocks = (
        pallas.BlockSpec((2, 16), lambda i, j: (i, 0)),
        pallas.BlockSpec((16, 8), lambda i, j: (0, j)),
    )
    result = pallas.BlockSpec((2, 8), lambda i, j: (i, j))
    fn = pallas.pallas_call(kernel, X, grid=(4, 2), in_specs=blocks, out_specs=result)
    assert ampgrad.autocast_report(fn, X, W).matmul_flops == ONE_MATMUL
    batched = jax.vmap(fn, (0, None))
    assert ampgrad.autocast_report(batched, np.stack([X] * 3), W).matmul_flops == 3 * ONE_MATMUL


@pytest.mark.parametrize(
    ("operands", "precision", "counted", "share"),
    [
        ("float32", "BF16_BF16_F32", "bfloat16", 1),
        ("float32", lax.DotAlgorithm("float16", "float16", "float32"), "float16", 1),
        ("float32", "BF16_BF16_F32_X3", "float32", 0),
        ("float32", lax.DotAlgorithm("bfloat16", "bfloat16", "float32", 1, 1, 3), "float32", 0),
        ("bfloat16", "F32_F32_F32", "float32", 0),
        ("float8_e4m3fn", None, "float8_e4m3fn", 1),
        ("float8_e5m2", "ANY_F8_ANY_F8_F32", "float8_e5m2", 1),
    ],
)
def test_a_matmul_counts_under_the_dtype_it_multiplies_in(operands, precision, counted, share):
    x, w = X.astype(operands), W.astype(operands)
    report = ampgrad.autocast_report(lax.dot, x, w, precision=precision)
    assert (report.operations["dot_general"], report.half_share) == ({counted: 1}, share)
    assert ("Not in 16 bits" in str(report)) == (share == 0)


def test_a_block_scaled_matmul_counts_as_the_plain_one():
    x, w = (jax.ShapeDtypeStruct((1, rows, 64), jnp.float8_e4m3fn) for rows in (8, 4))
    scales = (jax.ShapeDtypeStruct((1, rows, 2), jnp.float8_e8m0fnu) for rows in (8, 4))
    report = ampgrad.autocast_report(jax.nn.scaled_matmul, x, w, *scales)
    assert (report.matmul_flops, report.half_share) == (2 * 8 * 64 * 4, 1)


def test_takes_shapes_and_changes_no_module():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    fn = ampgrad.autocast(lambda dropout, x: dropout(x) @ W)
    report = ampgrad.autocast_report(fn, dropout, jax.ShapeDtypeStruct((8, 16), jnp.float32))
    assert (report.half_share, dropout.rngs.count[...]) == (1, 0)


def test_without_matmuls():
    report = ampgrad.autocast_report(jnp.sin, X)
    assert (report.half_share, report.operations) == (0, {"sin": {"float32": 1}})
    with pytest.raises(TypeError, match="fn=3"):
        ampgrad.autocast_report(3)
