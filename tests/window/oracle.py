"""The plain loop in Python, and ampgrad's window with its notes."""

import jax
import numpy as np

import ampgrad
from ampgrad._window import notes
from benchmarks.common.program import Program
from tests.support import SGD

STATE = ampgrad.static_loss_scale(SGD, 4).init(0.0)


def plain_loop(loss_fn, params, batch, count, key=None, weights=None):
    """The weighted mean loss, the stacked `aux` and the weighted mean gradient, in float64."""

    @jax.jit
    def differentiate(*args):
        def with_loss(*args):
            loss, aux = loss_fn(*args)
            return loss, (loss, aux)

        return jax.grad(with_loss, has_aux=True)(*args)

    each = []
    for index in range(count):
        piece = jax.tree.map(lambda x, index=index: np.split(x, count)[index], batch)
        keys = () if key is None else (jax.random.split(key, count)[index],)
        each.append(jax.device_get(differentiate(params, piece, *keys)))
    grads, (losses, aux) = jax.tree.map(lambda *x: np.stack(x), *each)
    weights = np.ones(count) if weights is None else np.float64(weights)

    def mean(x):
        return np.tensordot(weights[weights > 0], np.float64(x)[weights > 0], 1) / weights.sum()

    return (mean(losses), aux), jax.tree.map(mean, grads)


def window(loss_fn, count, **settings):
    return ampgrad.value_and_grad(loss_fn, STATE, microbatches=count, **settings)


def compile_noted(fn, *args):
    """The compiled function, and the notes of its windows as one text."""
    with notes.collect() as windows:
        compiled = jax.jit(fn).lower(*args).compile()
    return compiled, " ".join(line for each in windows for line in each.lines)


def temporaries(compiled):
    sizes = compiled.memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes


def assert_near(actual, expected, tolerance=1e-4):
    """Relative to each array's largest value. NaN must be where it is expected."""

    def compare(path, actual, expected):
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        size = np.abs(np.nan_to_num(expected)).max(initial=1e-2)
        np.testing.assert_allclose(actual, expected, 0, tolerance * size, err_msg=str(path))

    jax.tree.map_with_path(compare, actual, expected)


def count_collectives(compiled, opcode, size):
    """How many fp32 arrays of `size` values come out of such collectives in one call."""
    program = Program(compiled.as_text())

    def count(op):
        if op.opcode == "while":
            body = program.computations[op.list_callees("body")[0]]
            return program.count_trips(op) * sum(map(count, body.values()))
        return op.results.count(4 * size) * (op.opcode == opcode)

    return sum(map(count, program.computations[""].values()))
