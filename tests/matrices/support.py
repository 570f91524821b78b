import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ampgrad
from benchmarks.accelerators import roofline
from benchmarks.common.program import read_program
from tests.support import assert_close, normal, stepped

STACKS = {"up": (8, 16, 32), "down": (4, 32, 16), "norm": (16,)}
LAYERS = {f"{n}{i}": x for n, x in {"up": (16, 32), "down": (32, 16)}.items() for i in range(4)}
UNEVEN = {"up": (3, 16, 32), "gate": (3, 16, 32), "one": (32, 16), "other": (16, 16), "norm": (16,)}
EXPERTS = {"experts": (3, 4, 16, 32), "few": (2, 3, 16, 16)}

# The older code generator, which conftest.py picks on JAX 0.10, rounds one sum in two ways.
_DEFAULTS = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else None


def draw(seed, shapes, dtype=jnp.float32):
    return {n: jnp.asarray(normal((seed, i), *x), dtype) for i, (n, x) in enumerate(shapes.items())}


def place(tree, mesh, spec=("data", None)):
    """Shards the last two axes of each matrix by `spec`."""

    def sharding(x):
        is_matrix = x.ndim > 1 and x.size
        return jax.NamedSharding(
            mesh, jax.P(*[None] * (x.ndim - 2), *spec) if is_matrix else jax.P()
        )

    return jax.device_put(tree, jax.tree.map(sharding, tree))


def train(tx, params, grads, direct=True, **placing):
    """The params and the state after a call for each of `grads`, and the compiled step.

    That refuses arguments in other shardings, so each call must return those it was given.
    """
    shardings = ampgrad.state_shardings(tx, params, **placing) if placing else None
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    step = jax.jit(functools.partial(stepped, tx, direct=direct))
    step = step.lower(params, grads[0], state).compile(_DEFAULTS)
    for grad in grads:
        params, state = step(params, grad, state)
    return params, state, step


def summarize(params, state, *_):
    params, state = jax.device_get((params, state))
    is_narrow = any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(params))
    return ampgrad.master_params(state, params) if is_narrow else params, ampgrad.inner_state(state)


def compare_with_one_device(tx, shapes, put, dtype=jnp.float32, direct=True, spoil=None, **placing):
    """Trains on arrays that `put` has placed, and returns the result once it is found right."""
    params, *grads = (draw(seed, shapes, dtype) for seed in range(4))
    grads = spoil(grads) if spoil else grads
    found = train(tx, put(params), put(grads), direct, **{"whole_matrices": True} | placing)
    assert_close(summarize(*found), summarize(*train(tx, params, grads, direct)), 1e-3, 2e-4)
    return found


def assert_close_in_the_mean(found, expected, start):
    """Compares what `train` returned, where a last bit can change a random rounding."""
    ours, alone = summarize(*found)[0], summarize(*expected)[0]
    moved = optax.tree.norm(optax.tree.sub(alone, start))
    assert optax.tree.norm(optax.tree.sub(ours, alone)) < 0.005 * moved


def measure(step, shapes):
    """The bytes per param that a device sends, and the FLOPs of its matmuls."""
    timeline = roofline.estimate(read_program(step))
    return timeline.sent / sum(np.prod(x) for x in shapes.values() if len(x) > 1), timeline.flops


def count_muons_flops(shapes, iterations=5):
    sides = [(np.prod(x[:-2]), *sorted(x[-2:])) for x in shapes.values() if len(x) > 1]
    return iterations * sum(count * (4 * m * m * n + 2 * m**3) for count, m, n in sides)
