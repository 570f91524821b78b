"""Training loops and comparisons that the tests share."""

import functools
import json
import math
import threading
from pathlib import Path
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec

import ampgrad
from benchmarks.common.program import read_program

AXIS = "replica"
PROCESS_SECONDS = 300
SGD = optax.sgd(1.0)
LAUNCHERS = ["per_replica", "per_replica_explicit", "pmap", "vmap", "shard_map"]
IN_BOTH_WAYS = pytest.mark.parametrize("direct", [False, True], ids=["update", "apply_gradients"])
ON_BOTH_MESHES = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)
NAN, INF = float("nan"), float("inf")


class Run(NamedTuple):
    """`params` and `metrics` have one entry per call, after the replica axis if there is one."""

    params: Any
    metrics: dict
    state: Any


def make_step(tx):
    def step(params, state, grads, **extra_args):
        updates, state = tx.update(grads, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    return step


def arrays(tree):
    return jax.tree.map(jnp.asarray, tree, is_leaf=lambda node: isinstance(node, list))


def _scan(tx, direct, params, state, grads, extra_args):
    def body(carry, inputs):
        params, state = stepped(tx, carry[0], inputs[0], carry[1], direct=direct, **inputs[1])
        return (params, state), (params, ampgrad.metrics(state))

    (_, state), history = jax.lax.scan(body, (params, state), (grads, extra_args))
    return Run(*history, state)


@functools.lru_cache(maxsize=32)
def compiled_scan(tx, replicas=None, launcher=None, direct=False):
    """Cached, so that runs of the same `tx` on the same shapes compile once."""
    scan = functools.partial(_scan, tx, direct)
    return launch(scan, replicas, launcher) if launcher else jax.jit(scan)


def run(tx, params, grads, state=None, **extra_args):
    """Calls `tx` once for each entry of `grads` and of the extra arguments, under `lax.scan`."""
    params = jax.tree.map(lambda p: jnp.asarray(p, jnp.result_type(p)), params)
    state = tx.init(params) if state is None else state
    return jax.device_get(compiled_scan(tx)(params, state, arrays(grads), arrays(extra_args)))


def make_mesh(shape=(4,), names=(AXIS,), axis_type=AxisType.Auto):
    devices = jax.devices()[: math.prod(shape)]
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=devices)


def launch(fn, replicas=4, launcher="per_replica"):
    if launcher in ("pmap", "vmap"):
        return getattr(jax, launcher)(jax.jit(fn), axis_name=AXIS)
    axis_type = AxisType.Explicit if launcher.endswith("explicit") else AxisType.Auto
    mesh = make_mesh((replicas,), axis_type=axis_type)
    if launcher.startswith("per_replica"):
        return ampgrad.per_replica(fn, mesh, AXIS)

    def on_block(*args):
        return jax.tree.map(lambda x: x[None], fn(*jax.tree.map(lambda x: x[0], args)))

    spec = PartitionSpec(AXIS)
    mapped = jax.shard_map(on_block, mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.jit(lambda *args: mapped(*jax.device_put(args, jax.NamedSharding(mesh, spec))))


def stacked(tree, replicas=4):
    return jax.tree.map(lambda x: jnp.stack([jnp.asarray(x, jnp.result_type(x))] * replicas), tree)


def run_replicas(tx, params, grads, state=None, launcher="per_replica", direct=False, **extra_args):
    """`run` with a leading replica axis on every argument."""
    params = arrays(params)
    state = jax.vmap(tx.init)(params) if state is None else state
    scan = compiled_scan(tx, len(jax.tree.leaves(params)[0]), launcher, direct)
    return jax.device_get(scan(params, state, arrays(grads), arrays(extra_args)))


def at(tree, *index):
    return jax.tree.map(lambda x: x[index], tree)


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_close(actual, expected, rtol=1e-6, atol=1e-6):
    def compare(actual, expected):
        wide = np.result_type(np.asarray(actual).dtype, np.float32)
        np.testing.assert_allclose(np.asarray(actual, wide), expected, rtol, atol, equal_nan=False)

    jax.tree.map(compare, actual, expected)


def assert_same_bits(actual, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_equal(actual, expected)


def recorder(*names):
    """An optimizer that counts its runs, and keeps the last value of the named extra arguments."""

    def update(updates, state, params=None, **extra_args):
        seen = {name: jnp.float32(extra_args[name]) for name in names}
        return updates, {"runs": state["runs"] + 1, **seen}

    initial = {"runs": 0, **dict.fromkeys(names, 0.0)}
    return optax.GradientTransformationExtraArgs(lambda _: initial, update)


def load_trace(name):
    return json.loads((Path(__file__).parent / "traces" / f"{name}.json").read_text())


def trace_cases(name, keep=lambda case: True):
    """Parametrises a test with the cases of a recorded trace."""
    trace = load_trace(name)
    cases = [pytest.param(trace, case, id=case["name"]) for case in trace["cases"] if keep(case)]
    return pytest.mark.parametrize(("trace", "case"), cases)


def replay_regression(tx, params, x, y, loss_offset=0.0):
    """Trains the traces' linear model, whose last param is its bias."""

    def body(carry, inputs):
        x, y, offset = inputs
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((x @ p[:3] + p[3] - y) ** 2))(carry[0])
        params, state = make_step(tx)(*carry, grads, value=loss + offset)
        return (params, state), (params, ampgrad.metrics(state))

    inputs = x, y, jnp.broadcast_to(jnp.asarray(loss_offset), len(x))
    (_, state), history = jax.lax.scan(body, (params, tx.init(params)), inputs)
    return Run(*history, state)


class Instruction(NamedTuple):
    opcode: str
    results: list[tuple[str, int]]  # The dtype and size of each.
    nbytes: list[int]
    gated: bool

    @property
    def size(self):
        return sum(size for _, size in self.results)

    @property
    def traffic(self):
        """Bytes that a collective moves. An all-reduce scatters and then gathers."""
        return sum(self.nbytes) * (2 if self.opcode == "all-reduce" else 1)


def instructions(compiled):
    """What a compiled program runs, leaving out the insides of fused kernels."""
    return [
        Instruction(
            op.opcode, [(t, math.prod(shape)) for t, shape in op.arrays], op.results, bool(name)
        )
        for name, computation in read_program(compiled).computations.items()
        if not name.startswith(("fused", "wrapped"))
        for op in computation.values()
    ]


def collectives(compiled):
    kinds = "all-", "collective-", "reduce-scatter"
    return [op for op in instructions(compiled) if op.opcode.startswith(kinds)]


def compile_replicated_step(tx, params, replicas=4, **extra_args):
    grads = jax.tree.map(lambda p: jnp.ones(p.shape), params)
    mesh = make_mesh((replicas,))
    args, extra_args = ampgrad.replicate(((params, tx.init(params), grads), extra_args), mesh, AXIS)
    step = jax.jit(ampgrad.per_replica(make_step(tx), mesh, AXIS), donate_argnums=(0, 1))
    return step.lower(*args, **extra_args).compile()


def read_line(process, start):
    """Returns its next line that has this `start`. A process that hangs is killed."""
    deadline = threading.Timer(PROCESS_SECONDS, process.kill)
    deadline.start()
    try:
        return next(line for line in process.stdout if line.startswith(start))
    finally:
        deadline.cancel()


def finish(process, status=0):
    output, errors = process.communicate(timeout=PROCESS_SECONDS)
    assert process.returncode == status, errors
    return output, errors


def xfail_if_jax_gathers(axis_type):
    """Call it once the numbers are checked, before reading a sharded replica's collectives."""
    if axis_type == AxisType.Explicit and jax.__version_info__ < (0, 11):
        pytest.xfail("JAX 0.10 gathers the Explicit axes that a shard_map leaves to the compiler")


def assert_all_gated(found):
    """There are collectives, and each is inside a gate."""
    assert found
    assert all(op.gated for op in found)


def stepped(tx, params, grads, state=None, *, direct=False, **extra_args):
    """The params and the state after one call, by `apply_gradients` if `direct`."""
    state = tx.init(params) if state is None else state
    if direct:
        return ampgrad.apply_gradients(tx, grads, state, params, **extra_args)
    return make_step(tx)(params, state, grads, **extra_args)
