"""What autocast is judged by: the fp32 run, and the matmuls in the jaxpr of `value_and_grad`."""

import collections
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

import ampgrad

# Relative errors of the loss, and of the worst gradient leaf.
TOLERANCES = {"float16": (2e-3, 2e-2), "bfloat16": (1.5e-2, 8e-2)}
# By default XLA skips some bf16 roundings, which would hide their errors.
OPTIONS = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}
MATMULS = "dot_general", "conv_general_dilated", "ragged_dot_general"


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype(np.float32)


def run(fn, *args):
    return jax.jit(fn).lower(*args).compile(OPTIONS)(*args)


def equations(jaxpr, repeats=1):
    for eqn in jaxpr.eqns:
        yield eqn, repeats
        for body in jaxprs_in_params(eqn.params):
            yield from equations(body, repeats * eqn.params.get("length", 1))


def live(jaxpr):
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def find(primitive, fn, *args):
    jaxpr = live(jax.make_jaxpr(fn)(*args).jaxpr)
    return [eqn for eqn, _ in equations(jaxpr) if eqn.primitive.name == primitive]


def operand_dtypes(primitive, fn, *args):
    """The dtype of the last float operand of each use of a primitive."""
    return [
        [x.aval.dtype for x in eqn.invars if jnp.issubdtype(x.aval.dtype, jnp.floating)][-1]
        for eqn in find(primitive, fn, *args)
    ]


def flops_by_width(jaxpr):
    """Twice the result's size times the length of each sum, by the bytes of the wider operand."""
    totals = collections.Counter()
    for eqn, repeats in equations(live(jaxpr)):
        if eqn.primitive.name not in MATMULS:
            continue
        lhs, rhs, result = (x.aval for x in (*eqn.invars[:2], *eqn.outvars))
        numbers = eqn.params.get("dimension_numbers")
        if eqn.primitive.name == "conv_general_dilated":
            terms = math.prod(rhs.shape[axis] for axis in numbers.rhs_spec[1:])
        else:
            numbers = numbers or eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
            terms = math.prod(lhs.shape[axis] for axis in numbers[0][0])
        totals[max(lhs.dtype.itemsize, rhs.dtype.itemsize)] += 2 * result.size * terms * repeats
    return totals


def flops(fn, *args):
    return flops_by_width(jax.make_jaxpr(fn)(*args).jaxpr)


def narrow_sums(jaxpr):
    """The CPU adds in a tree, which hides the error that such a sum has on other devices."""
    return [
        eqn
        for eqn, _ in equations(live(jaxpr))
        if eqn.primitive.name == "reduce_sum"
        and eqn.invars[0].aval.dtype.itemsize == 2
        and eqn.invars[0].aval.size > eqn.outvars[0].aval.size
    ]


def errors(actual, expected):
    """The loss's relative error and the worst leaf's. A tiny leaf is judged by the whole."""
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    (loss, *grads), (true_loss, *true_grads) = (
        [np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)]
        for tree in (actual, expected)
    )
    assert all(np.isfinite(x).all() for x in (loss, *grads))
    norm = np.linalg.norm
    floor = 0.05 * norm(np.concatenate(true_grads))
    worst = max(norm(a - b) / max(norm(b), floor) for a, b in zip(grads, true_grads, strict=True))
    return norm(loss - true_loss) / norm(true_loss), worst


def assert_near(actual, expected, dtype):
    loss_error, gradient_error = errors(actual, expected)
    assert loss_error <= TOLERANCES[dtype.name][0]
    assert gradient_error <= TOLERANCES[dtype.name][1]


class Case:
    """A loss of params and other arguments. Its fp32 run serves both dtypes."""

    def __init__(self, loss, params, *args, scale=1.0, fp32_flops=0):
        self.loss, self.args, self.scale, self.fp32_flops = loss, (params, *args), scale, fp32_flops
        self.expected, self.expected_flops = self.measure(loss)

    def measure(self, loss):
        def scaled(*args):
            scaled_loss = jax.value_and_grad(lambda *args: self.scale * loss(*args))
            return jax.tree.map(lambda x: x / self.scale, scaled_loss(*args))

        traced = jax.jit(scaled).trace(*self.args)
        assert not narrow_sums(traced.jaxpr.jaxpr)
        return traced.lower().compile(OPTIONS)(*self.args), flops_by_width(traced.jaxpr.jaxpr)

    def check(self, dtype, **settings):
        actual, widths = self.measure(ampgrad.autocast(self.loss, dtype, **settings))
        assert_near(actual, self.expected, dtype)
        assert widths[2] > 0
        assert self.fp32_flops in (widths[4], None)
        # More would be a recomputed matmul; fewer, a lost checkpoint.
        assert widths.total() == self.expected_flops.total()
