"""No loss loses its digits: those of Optax, and picks, sums and distances written as matmuls."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax
from jax.nn import log_softmax, one_hot, softmax
from jax.sharding import PartitionSpec as P

import ampgrad
from tests.autocast.oracles import find, flops, normal, run
from tests.autocast.test_models import filled
from tests.support import make_mesh

ROWS, CLASSES = 12, 8
LOGITS, OTHERS = normal(0, ROWS, CLASSES, scale=20), normal(1, ROWS, CLASSES, scale=20)
LABELS = np.random.default_rng(2).integers(1, CLASSES, size=ROWS, dtype=np.int32)
HOT = np.eye(CLASSES, dtype=np.float32)[LABELS]
SOFT = np.float32(0.75 * HOT + 0.25 / CLASSES)
losses = optax.losses


def ctc(loss):
    def call(logits, labels):
        result = loss(logits.reshape(2, 6, -1), jnp.zeros((2, 6)), labels, jnp.zeros((2, 2)))
        return jax.tree.leaves(result)[0]

    return call, LABELS[:4].reshape(2, 2)


def of_log_probabilities(loss):
    return lambda logits, targets: loss(log_softmax(logits), targets)


def of_pixels(loss):
    return (lambda logits, targets: loss(logits[None], targets[None])), HOT


# Each takes the logits, and then these arguments.
OPTAX = {
    "binary_dice_loss": (losses.binary_dice_loss, HOT),
    "convex_kl_divergence": (of_log_probabilities(losses.convex_kl_divergence), SOFT),
    "cosine_distance": (losses.cosine_distance, LOGITS + OTHERS / 8),
    "cosine_similarity": (losses.cosine_similarity, OTHERS),
    "ctc_loss": ctc(losses.ctc_loss),
    "ctc_loss_with_forward_probs": ctc(losses.ctc_loss_with_forward_probs),
    "dice_loss": of_pixels(losses.dice_loss),
    "generalized_kl_divergence": (of_log_probabilities(losses.generalized_kl_divergence), SOFT),
    "hinge_loss": (losses.hinge_loss, 2 * HOT - 1),
    "huber_loss": (losses.huber_loss, LOGITS + OTHERS / 16),
    "kl_divergence": (of_log_probabilities(losses.kl_divergence), SOFT),
    "kl_divergence_with_log_targets": (
        of_log_probabilities(losses.kl_divergence_with_log_targets),
        np.log(SOFT),
    ),
    "l2_loss": (losses.l2_loss, LOGITS + OTHERS / 16),
    "log_cosh": (losses.log_cosh, LOGITS + OTHERS / 16),
    "make_fenchel_young_loss": (losses.make_fenchel_young_loss(jax.nn.logsumexp), SOFT),
    "multiclass_generalized_dice_loss": of_pixels(losses.multiclass_generalized_dice_loss),
    "multiclass_hinge_loss": (losses.multiclass_hinge_loss, LABELS),
    "multiclass_perceptron_loss": (losses.multiclass_perceptron_loss, LABELS),
    "multiclass_sparsemax_loss": (losses.multiclass_sparsemax_loss, LABELS),
    "ntxent": (losses.ntxent, LABELS),
    "perceptron_loss": (losses.perceptron_loss, 2 * HOT - 1),
    "poly_loss_cross_entropy": (losses.poly_loss_cross_entropy, SOFT),
    "ranking_softmax_loss": (losses.ranking_softmax_loss, HOT),
    "safe_softmax_cross_entropy": (losses.safe_softmax_cross_entropy, SOFT),
    "sigmoid_binary_cross_entropy": (losses.sigmoid_binary_cross_entropy, SOFT),
    "sigmoid_focal_loss": (losses.sigmoid_focal_loss, HOT),
    "smooth_labels": (lambda x, y: losses.smooth_labels(y, 0.1) * log_softmax(x), HOT),
    "softmax_cross_entropy": (losses.softmax_cross_entropy, SOFT),
    "softmax_cross_entropy_with_integer_labels": (
        losses.softmax_cross_entropy_with_integer_labels,
        LABELS,
    ),
    "sparsemax_loss": (losses.sparsemax_loss, HOT),
    "squared_error": (losses.squared_error, LOGITS + OTHERS / 16),
    "triplet_margin_loss": (losses.triplet_margin_loss, OTHERS, OTHERS[::-1]),
}


def picked(values, labels):
    return jnp.diagonal(values @ one_hot(labels, CLASSES).T)


def unit(x):
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-6)


def squared_norms(x):
    return jnp.sum(x**2, -1)


def distances_from_gram(x):
    x += 100
    gram = x @ x.T
    return jnp.diag(gram)[:, None] + jnp.diag(gram) - 2 * gram


def covariance(x):
    x = x + np.float32(300)
    return (x.T @ x / len(x) - jnp.outer(x.mean(0), x.mean(0))) / 256


def local_variance(window):
    def blurred(x):
        return lax.conv(x[None, None], window()[None, None], (1, 1), "VALID")

    return lambda x: blurred((x + np.float32(99)) ** 2) - blurred(x + np.float32(99)) ** 2


def bell(numpy):
    line = numpy.exp(-(numpy.arange(-1, 2, dtype=np.float32) ** 2))
    return numpy.outer(line, line) / line.sum() ** 2


def forward_algorithm(logits, transitions):
    def advance(alpha, scores):
        top = alpha.max()
        return jnp.log(jnp.exp(alpha - top) @ jnp.exp(transitions)) + top + scores, None

    return lax.scan(advance, jnp.zeros(CLASSES), logits / 4)[0]


@jax.custom_vjp
def pick_with_a_rule(values, hot):
    return values @ hot.T


pick_with_a_rule.defvjp(lambda x, hot: (x @ hot.T, hot), lambda hot, ct: (ct @ hot, None))


def in_shards(fn):
    def call(*args):
        specs = {"in_specs": P("d"), "out_specs": P("d")}
        return jax.shard_map(fn, mesh=make_mesh((2,), ("d",)), **specs)(*args)

    return call


def across(wrap):
    """The one-hot is made outside the call that multiplies by it."""
    return (lambda x, y: wrap(lambda x, hot: x @ hot.T)(x, one_hot(y, CLASSES))), LABELS


BY_HAND = {
    "picked logits": (lambda x, y: jax.nn.logsumexp(x, -1) - picked(x, y), LABELS),
    "picked rows": (lambda x, y: one_hot(y, ROWS) @ x, LABELS),
    "picked by a comparison": (lambda x, y: (y[:, None] == jnp.arange(ROWS)) @ x, LABELS),
    "picked by rows of the identity": (lambda x, y: x @ jnp.eye(CLASSES)[y].T, LABELS),
    "picked by a scatter": (
        lambda x, y: x @ jnp.zeros(x.shape).at[jnp.arange(ROWS), y].set(1).T,
        LABELS,
    ),
    "picked by the largest": (lambda x: picked(x, x.argmax(-1)),),
    "picked by a constant": (lambda x: x @ HOT.T,),
    "picked with weights": (
        lambda x, y, w: x @ (one_hot(y, CLASSES) * w[:, None]).T,
        LABELS,
        OTHERS[:, 0],
    ),
    "smoothed labels": (lambda x, y: x @ losses.smooth_labels(one_hot(y, CLASSES), 0.1).T, LABELS),
    "given one-hots": (lambda x, y: jax.nn.logsumexp(x, -1)[:, None] - x @ y.T, HOT),
    "given one-hots and a margin": (lambda x, y: x.max(-1, keepdims=True) - x @ y.T, SOFT),
    "diagonal": (lambda x, y: jnp.diag(x @ y.T), SOFT),
    "trace": (lambda x, y: jnp.trace(y.T @ x), SOFT),
    "given targets": (lambda x, y: log_softmax(x) @ y.T, SOFT),
    "given binary targets": (lambda x, y: jax.nn.log_sigmoid(x) @ y.T, SOFT),
    "pairwise divergences": (lambda x: softmax(x / 8) @ log_softmax(x).T,),
    "class weights": (lambda x, y, w: (y * log_softmax(x)) @ w, HOT, OTHERS[0]),
    "picked, then weighted": (
        lambda x, y, w: log_softmax(x) @ one_hot(y, CLASSES).T @ w,
        LABELS,
        OTHERS,
    ),
    "weighted squares": (lambda x, y, w: (x - y) ** 2 @ w / 256, OTHERS, SOFT[0]),
    "weighted deviations": (lambda x, y, w: w @ abs(x - y), OTHERS, SOFT[:, 0]),
    "expected value": (lambda x, support: softmax(x / 8) @ support, 300 + OTHERS[0]),
    "sum of rows": (lambda x: jnp.ones(ROWS) @ x,),
    "sum of columns": (lambda x: x @ jnp.ones((CLASSES, 2)),),
    "running sum": (lambda x: jnp.tril(jnp.ones((ROWS, ROWS))) @ x,),
    "discounted sum": (
        lambda x: jnp.triu(0.9 ** (jnp.arange(ROWS) - jnp.arange(ROWS)[:, None])) @ x,
    ),
    "constant running sum": (lambda x: np.tri(ROWS, dtype=np.float32) @ x,),
    "means of segments": (
        lambda x, y: (lambda hot: hot / (hot.sum(0) + 1))(one_hot(y, CLASSES)).T @ x,
        LABELS,
    ),
    "masked sum": (lambda x, mask: mask.astype(x.dtype).T @ x, OTHERS > 0),
    "centring": (lambda x: (jnp.eye(ROWS) - 1 / ROWS) @ x,),
    "differences": (lambda x: jnp.convolve(x.ravel(), jnp.array([1.0, -2.0, 1.0]), "valid"),),
    "local variance": (local_variance(lambda: bell(jnp)),),
    "local variance by a constant": (local_variance(lambda: bell(np)),),
    "distances": (
        lambda x, y: squared_norms(x)[:, None] - 2 * x @ y.T + squared_norms(y),
        LOGITS + 1,
    ),
    "nearest centre": (
        lambda x, y: jnp.min(jnp.einsum("ij,ij->i", y, y) / 2 - x @ y.T, -1),
        OTHERS,
    ),
    "distances from a Gram matrix": (lambda x: distances_from_gram(x.astype(jnp.float32)) / 256,),
    "distances from norms": (lambda x, y: jnp.linalg.norm(y, axis=-1) ** 2.0 - 2 * x @ y.T, OTHERS),
    "distances from diagonals": (lambda x, y: jnp.diag(y @ y.T) - 2 * x @ y.T, OTHERS),
    "log-determinant": (lambda x: jnp.linalg.slogdet(x.T @ x + jnp.eye(CLASSES))[1],),
    "covariance": (covariance,),
    "contrastive": (lambda x: log_softmax(unit(x) @ unit(x[::-1] + x).T / 0.0078125),),
    "cosines": (lambda x: x @ x.T / jnp.outer(*[jnp.linalg.norm(x, axis=-1)] * 2) * 128,),
    "cosines by two divisions": (
        lambda x: x @ x[::-1].T / squared_norms(x)[:, None] ** 0.5 / squared_norms(x[::-1]) ** 0.5,
    ),
    "forward algorithm": (forward_algorithm, normal(3, CLASSES, CLASSES)),
    "in a checkpoint": across(jax.checkpoint),
    "in a loop": across(lambda fn: lambda x, hot: lax.map(lambda row: fn(row, hot), x)),
    "in a branch": across(lambda fn: lambda *xs: lax.cond(xs[0][0, 0] < 99, fn, fn, *xs)),
    "in a custom rule": across(lambda _: pick_with_a_rule),
    "in shards": across(in_shards),
}
ALL = OPTAX | BY_HAND


def test_every_loss_in_optax_is_tried():
    assert {name for name in dir(losses) if not name.startswith("_")} == {*OPTAX}


def scalar(name):
    """The values, and a sum of them in which no two have the same weight."""

    def loss(logits, *args):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            values = ALL[name][0](logits, *args).astype(jnp.float32)
        return jnp.sum(values * normal(4, *values.shape or (1,))) / 8, values

    return loss


def assert_within(actual, expected, tolerance):
    actual, expected = np.float64(actual), np.float64(expected)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, atol=tolerance * abs(expected).max(), rtol=0)


@functools.cache
def both_passes(name, logits):
    step = jax.value_and_grad(scalar(name), has_aux=True)
    (_, values), gradient = run(
        step, np.frombuffer(logits, np.float32).reshape(ROWS, -1), *ALL[name][1:]
    )
    return values, gradient


@pytest.mark.quick_cases(
    "ctc_loss", "multiclass_hinge_loss", "distances", "running sum", "in a loop"
)
@pytest.mark.parametrize("way", ["alone", "head", "stored"])
@pytest.mark.parametrize("name", ALL)
def test_a_loss_is_as_in_fp32(name, way, dtype):
    """A head rounds its logits, so the oracle gets them rounded. This one adds no other error."""
    loss, args, rounded = scalar(name), ALL[name][1:], LOGITS.astype(dtype)
    exact = LOGITS if way == "alone" else rounded.astype(np.float32)
    if way == "head":
        args = np.eye(CLASSES, dtype=np.float32), *args

        def loss(x, w, *args, loss=loss):
            return loss(x @ w, *args)

    mixed, expected = ampgrad.autocast(loss, dtype), both_passes(name, exact.tobytes())
    if (name, way) == ("multiclass_sparsemax_loss", "stored"):  # Optax has no 16-bit derivative.
        return assert_within(run(mixed, rounded, *args)[1], expected[0], 2e-5)
    step = jax.value_and_grad(mixed, has_aux=True)
    (_, values), gradient = run(step, rounded if way == "stored" else exact, *args)
    eps = float(jnp.finfo(dtype).eps)
    is_cast = (name, way) == ("ntxent", "stored")  # It casts its result to its input's dtype.
    assert_within(values, expected[0], eps if is_cast else 2e-5)
    assert_within(gradient, expected[1], 2e-5 if way == "alone" else 2 * eps)


def test_two_frames_of_ctc(dtype):
    def loss(logits):
        return losses.ctc_loss(logits, np.zeros((1, 2)), np.int32([[1, 2]]), np.zeros((1, 2)))[0]

    logits = np.float32([[[20.06, 0, 0]] * 2])
    np.testing.assert_allclose(run(ampgrad.autocast(loss, dtype), logits), 40.12, rtol=1e-6)


class Network(linen.Module):
    """It hands out its logits, and takes a change to them that has their gradient."""

    @linen.compact
    def __call__(self, tokens, change):
        x = linen.Dense(16, use_bias=False)(one_hot(tokens, CLASSES))
        x += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x))
        return 20 * linen.Dense(CLASSES)(linen.LayerNorm()(x)) + change


@functools.cache
def network():
    return filled(jax.eval_shape(Network().init, jax.random.key(0), LABELS, 0))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ALL)
def test_behind_a_model_the_loss_is_exact_and_the_layers_are_in_16_bits(name):
    def loss(change, params, *args):
        logits = Network().apply(params, LABELS, change)
        total, values = scalar(name)(logits, *args)
        return total, (values, logits)

    step = jax.grad(ampgrad.autocast(loss), has_aux=True)
    args = np.zeros_like(LOGITS), ampgrad.cast_params(network()), *ALL[name][1:]
    gradient, (values, logits) = run(step, *args)
    expected = both_passes(name, np.asarray(logits).tobytes())
    assert_within(values, expected[0], 1e-4)
    assert_within(gradient, expected[1], 1e-4)
    assert flops(step, *args)[2] == flops(Network().apply, network(), LABELS, 0).total()


@pytest.mark.parametrize(
    "pick",
    [
        lambda scores: losses.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(ROWS)),
        lambda scores: losses.softmax_cross_entropy(scores, jnp.eye(ROWS)),
        lambda scores: jnp.diag(log_softmax(scores)),
    ],
    ids=["labels", "identity", "diagonal"],
)
def test_a_contrastive_loss_without_norms(pick):
    def loss(x, y):
        return pick(x @ y.T)

    assert_within(run(ampgrad.autocast(loss), LOGITS, OTHERS), run(loss, LOGITS, OTHERS), 2e-5)


def test_a_gradient_that_is_taken_inside(dtype):
    step = jax.value_and_grad(lambda x, y: scalar("picked logits")(x, y)[0])
    actual = run(ampgrad.autocast(step, dtype), LOGITS, LABELS)
    for ours, theirs in zip(actual, run(step, LOGITS, LABELS), strict=True):
        assert_within(ours, theirs, 2e-5)


def test_a_distance_between_layers_finds_the_nearest_code(dtype):
    def quantize(x, codes, w):
        nearest = (squared_norms(codes) - 2 * x @ codes.T).argmin(-1)
        return nearest, one_hot(nearest, ROWS) @ codes @ w

    codes = 100 + LOGITS / 20
    nearest, _ = run(ampgrad.autocast(quantize, dtype), codes, codes, OTHERS.T)
    np.testing.assert_array_equal(nearest, np.arange(ROWS))


def experts(x, w, gated):
    scores = softmax(x @ w)
    routes = (
        one_hot(scores.argmax(-1), CLASSES)[..., None] * one_hot(jnp.arange(ROWS), ROWS)[:, None]
    )
    hidden = jnp.einsum("tes,td->esd", routes, x) @ jnp.stack([w] * CLASSES)
    return jnp.einsum("tes,esd->td", routes * scores[..., None] if gated else routes, hidden)


def biased_attention(x, w):
    buckets = jnp.clip(abs(jnp.arange(ROWS)[:, None] - jnp.arange(ROWS)), max=CLASSES - 1)
    return softmax((x @ w) @ x.T + one_hot(buckets, CLASSES) @ w[0]) @ x


def rms(x):
    return x / jnp.sqrt(jnp.mean((x - x.mean(-1, keepdims=True)) ** 2, -1, keepdims=True) + 1e-6)


def dropped(x):
    return x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)


LAYERS = {
    "one-hot embedding": lambda x, w: one_hot(LABELS, CLASSES) @ w @ w,
    "embedding before a loop": lambda x, w: lax.map(lambda h: h @ w, one_hot(LABELS, CLASSES) @ w),
    "embedding in a custom rule": lambda x, w: pick_with_a_rule(w, one_hot(LABELS, CLASSES)).T @ w,
    "experts": functools.partial(experts, gated=True),
    "experts without gates": functools.partial(experts, gated=False),
    "relative positions": biased_attention,
    "attention of unit vectors": lambda x, w: softmax(unit(x @ w) @ unit(x @ w).T) @ (x @ w),
    "graph convolution": lambda x, w: (x @ x.T > 0) @ (x @ w) @ w,
    "Fourier mixing": lambda x, w: jnp.cos(jnp.outer(*[jnp.arange(ROWS)] * 2)) @ x @ w,
    "log features": lambda x, w: jax.nn.relu(jnp.log(x**2) @ w) @ w,
    "softplus": lambda x, w: (jax.nn.softplus(x @ w) - np.log(2)) @ w,
    "mish and elu": lambda x, w: jax.nn.elu(jax.nn.mish(x @ w) @ w) @ w,
    "squared relu": lambda x, w: jax.nn.relu(x @ w) ** 2 @ w,
    "norm": lambda x, w: rms(x @ w) @ w,
    "norm of one layer": lambda x, w: unit(x @ w),
    "dropout": lambda x, w: dropped(x @ w) @ w,
    "noise": lambda x, w: jax.random.normal(jax.random.key(0), x.shape) @ w,
    "pixels": lambda x, w: x.astype(jnp.uint8) / 255 @ w,
    "scalar head": lambda x, w: jnp.tanh(x @ w) @ w[0],
    "cosine head": lambda x, w: unit(x @ w) @ unit(w).T,
    "merged adapter": lambda x, w: (x @ w) @ (w + w[:, :2] @ w[:2]),
    "two towers": lambda x, w: (x @ w) @ (x[::-1] @ w).T,
    "constant input": lambda x, w: np.ones(x.shape, np.float32) @ w,
    "constant weights": lambda x, w: x @ w @ OTHERS.T,
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_stay_in_16_bits(name):
    def loss(x, w):
        return -log_softmax(LAYERS[name](x, w)).mean() + jnp.sum(w**2)

    step = jax.value_and_grad(loss, (0, 1))
    mixed = jax.value_and_grad(ampgrad.autocast(loss), (0, 1))
    args = LOGITS, OTHERS[:CLASSES]
    assert flops(mixed, *args) == {2: flops(step, *args).total()}


def test_the_values_of_arguments_decide_nothing():
    for ones in np.ones((4, 4), np.float32), np.ones((4, 4)), jnp.ones((4, 4)):
        mixed = functools.partial(ampgrad.autocast(jnp.matmul), ones, ones + 0)
        assert set(flops(mixed)) == {2}


def test_the_report_says_why_and_the_user_can_overrule_it():
    mixed = ampgrad.autocast(picked)
    (matmul,) = ampgrad.autocast_report(mixed, LOGITS, LABELS).matmuls
    assert (matmul.scope, matmul.dtype, matmul.reason) == ("", "float32", "pick, sum or distance")
    (step,) = find("dot_general", ampgrad.autocast(mixed), LOGITS, LABELS)
    assert step.params["precision"] == (lax.Precision.HIGHEST,) * 2
    assert set(flops(ampgrad.autocast(picked, half_ops="dot_general"), LOGITS, LABELS)) == {2}


def test_a_confident_label_keeps_its_small_gradient(dtype):
    """Its probability is 1 in 16 bits, so the label's 1 must be taken away before rounding."""
    loss = ampgrad.autocast(losses.softmax_cross_entropy_with_integer_labels, dtype)
    gradient = run(jax.grad(loss), np.array([9, 0], dtype), 0)
    np.testing.assert_allclose(np.float32(gradient), np.exp(-9) * np.array([-1, 1]), rtol=0.01)
