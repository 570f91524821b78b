"""Muon's step on sharded params, with no model, beside plain `optax.contrib.muon`.

The params are the matrices of a Llama's layers, split by rows. `make accelerators` estimates the 8B
model's for 8 H100s, where each contender has bf16 params with masters. `make bench` times a small
model's on four CPU devices, in fp32.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import ampgrad
from benchmarks import steps
from benchmarks.accelerators import roofline
from benchmarks.common.program import read_peak, read_program
from benchmarks.common.shardings import attach_shardings, get_shardings
from benchmarks.measure import Contender, compare_times, pick_fastest, race
from benchmarks.report import Result, print_table, print_times
from benchmarks.window.programs import GPU_OPTIONS

_LAST_TWO = optax.contrib.MuonDimensionNumbers(-2, -1)
MUON = optax.contrib.muon(
    1e-3, muon_weight_dimension_numbers=lambda params: jax.tree.map(lambda _: _LAST_TWO, params)
)


class Estimate(NamedTuple):
    ms: float
    peak_gb: float
    sent: float  # Bytes per param.


def describe_layers(
    mesh: Mesh, dtype: Any, width: int = 4096, depth: int = 32, *, is_stacked: bool = True
) -> dict[str, Any]:
    """Returns abstract params. A second axis of `mesh` splits their columns."""
    hidden, keys = width * 7 // 2, width // 4
    shapes = dict.fromkeys("qo", (width, width)) | dict.fromkeys("kv", (width, keys))
    shapes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    stack, layers = ((depth,), [""]) if is_stacked else ((), range(depth))
    sharding = jax.NamedSharding(mesh, jax.P(*[None] * len(stack), *mesh.axis_names))
    return {
        f"{name}{layer}": jax.ShapeDtypeStruct((*stack, *shape), dtype, sharding=sharding)
        for layer in layers
        for name, shape in shapes.items()
    }


def estimate(devices: list[Any]) -> list[Result]:
    mesh, both = Mesh(devices, ("data",)), Mesh(np.reshape(devices, (-1, 2)), ("data", "model"))
    describe = functools.partial(describe_layers, dtype=jnp.bfloat16)
    stacks, layers = describe(mesh), describe(mesh, is_stacked=False)
    tx = ampgrad.mixed_precision(MUON, loss_scale=1)
    lean, adamw = (steps.make_lean(x, 8, loss_scale=1) for x in (MUON, steps.ADAMW))
    found = {
        "Optax": _estimate(_with_masters(MUON), stacks, whole_matrices=False),
        "Optax, unstacked": _estimate(_with_masters(MUON), layers, whole_matrices=False),
        "ampgrad": _estimate(tx, stacks, steps.step_directly, whole_matrices=False),
        "whole_matrices": _estimate(tx, stacks, steps.step_directly),
        "unstacked": _estimate(tx, layers, steps.step_directly),
        "tensor parallel": _estimate(tx, describe(both), steps.step_directly),
        "shard_state": _estimate_shares(stacks, mesh),
        "8 bits": _estimate(lean, stacks, steps.step_directly),
        "AdamW, 8 bits": _estimate(adamw, stacks, steps.step_directly),
    }
    rows = ([name, f"{x.ms:.0f}", f"{x.peak_gb:.1f}", f"{x.sent:.2f}"] for name, x in found.items())
    print_table("H100, estimated: Muon's step", ("Setting", "ms", "Peak, GB", "Sent"), rows)
    ours = found["whole_matrices"]
    init: Any = jax.jit(tx.init).lower(stacks).compile().memory_analysis()
    shardings = ampgrad.state_shardings(tx, describe(both), whole_matrices=True)
    placing = jax.jit(tx.init, out_shardings=shardings).lower(describe(both)).compile()
    limits = [
        ("init's peak with tensor parallelism, GB", read_peak(placing) / 1e9, 9),
        ("a jitted init's state, GB", init.output_size_in_bytes / 1e9, 7),
        ("ms", ours.ms, 290),
        ("peak, GB", ours.peak_gb, 18),
        ("bytes sent per param", ours.sent, 1),
        ("time over Optax's", ours.ms / found["Optax"].ms, 0.5),
        ("time unstacked over stacked", found["unstacked"].ms / ours.ms, 1.2),
        ("8-bit peak over AdamW's", found["8 bits"].peak_gb / found["AdamW, 8 bits"].peak_gb, 1.3),
    ]
    return [Result(f"H100: Muon, {name}", x, at_most=limit) for name, x, limit in limits]


def time_on_cpus(rounds: int, width: int = 256, depth: int = 8) -> list[Result]:
    mesh, results = Mesh(jax.devices()[:4], ("data",)), []
    for title, is_stacked in ("stacked", True), ("unstacked", False):
        shapes = describe_layers(mesh, jnp.float32, width, depth, is_stacked=is_stacked)
        params, grads = (_draw(seed, shapes) for seed in range(2))
        tx = ampgrad.mixed_precision(MUON, loss_scale=1)
        contenders = {
            "Optax": _prepare(MUON, steps.step_by_update, params, grads, False),
            "ampgrad": _prepare(tx, steps.step_directly, params, grads, False),
            "whole_matrices": _prepare(tx, steps.step_directly, params, grads, True),
        }
        if is_stacked:
            contenders["Optax, state by layers"] = _prepare(
                MUON, _step_by_layers, params, grads, True
            )
        race(contenders, rounds)
        steps.require_same_params({name: x.state for name, x in contenders.items()}, params, 1e-3)
        size = optax.tree.size(params)
        print_times(f"Muon on four devices, {size:,} {title} params", contenders, size)
        peers = {"plain Optax": contenders["Optax"], "its best": pick_fastest(contenders, "Optax")}
        results += [
            Result(
                f"Muon, {title}: times faster than {name}",
                compare_times(peer, contenders["whole_matrices"]),
            )
            for name, peer in peers.items()
        ]
    return results


def _with_masters(inner: Any) -> optax.GradientTransformation:
    """Makes master weights from Optax alone. Its updates are the new params."""

    def init(params: Any) -> Any:
        masters = optax.tree.cast(params, jnp.float32)
        return masters, inner.init(masters)

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        updates, new = inner.update(optax.tree.cast(updates, jnp.float32), state[1], state[0])
        masters = optax.apply_updates(state[0], updates)
        return optax.tree.cast(masters, jnp.bfloat16), (masters, new)

    return optax.GradientTransformation(init, update)


def _step_on_masters(tx: Any) -> steps.Step:
    return lambda state, grads: tx.update(grads, state[1])


def _step_by_layers(tx: Any) -> steps.Step:
    """Makes the step that a user can write by hand, for stacks that divide by the devices."""

    def step(state: Any, grads: Any) -> Any:
        by_layers = jax.NamedSharding(jax.typeof(grads["q"]).sharding.mesh, jax.P("data"))
        return steps.step_by_update(tx)(state, jax.lax.with_sharding_constraint(grads, by_layers))

    return step


def _compile(step: steps.Step, state: Any, grads: Any, options: Any = None) -> Any:
    jitted = jax.jit(step, donate_argnums=0, out_shardings=get_shardings(state), keep_unused=True)
    return jitted.lower(state, grads).compile(options)


def _estimate(
    tx: Any,
    params: Any,
    make_step: Callable[[Any], steps.Step] = _step_on_masters,
    *,
    whole_matrices: bool = True,
) -> Estimate:
    shardings = ampgrad.state_shardings(tx, params, whole_matrices=whole_matrices)
    state = attach_shardings(jax.eval_shape(tx.init, params), shardings)
    return _read(_compile(make_step(tx), (params, state), params, GPU_OPTIONS), params)


def _estimate_shares(params: Any, mesh: Mesh) -> Estimate:
    """Estimates data parallelism, where each device has whole params and gradients of its own."""
    tx = ampgrad.mixed_precision(MUON, loss_scale=1, axis_name="data", shard_state=True)
    whole = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in params.items()}
    state = ampgrad.replicate((whole, jax.eval_shape(tx.init, whole)), mesh, "data")
    step = ampgrad.per_replica(steps.step_directly(tx), mesh, "data")
    return _read(_compile(step, state, state[0], GPU_OPTIONS), params)


def _read(compiled: Any, params: Any) -> Estimate:
    timeline, size = roofline.estimate(read_program(compiled)), sum(x.size for x in params.values())
    return Estimate(1000 * timeline.seconds(), read_peak(compiled) / 1e9, timeline.sent / size)


def _draw(seed: int, shapes: dict[str, Any]) -> dict[str, jax.Array]:
    random = np.random.default_rng(seed)
    arrays = {name: random.normal(0, 0.02, x.shape).astype(x.dtype) for name, x in shapes.items()}
    return jax.device_put(arrays, get_shardings(shapes))


def _prepare(
    tx: Any, make_step: Callable[[Any], steps.Step], params: Any, grads: Any, is_whole: bool
) -> Contender:
    shardings = ampgrad.state_shardings(tx, params, whole_matrices=is_whole)
    state = jax.tree.map(jnp.copy, params), jax.jit(tx.init, out_shardings=shardings)(params)
    return Contender([_compile(make_step(tx), state, grads)], state, grads)
