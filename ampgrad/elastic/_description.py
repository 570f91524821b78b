"""What all replicas of a run must have in common, as text that can show a difference."""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from ampgrad._base import dataflow, dtypes, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._state.nesting import get_layer
from ampgrad._step.between import Between
from ampgrad._step.stack import Stack
from ampgrad._sync.state import LocalSGDState
from ampgrad.elastic._message import PROTOCOL

# A value is text, or for a function the numbers in it and then a digest of its operations.
Description = dict[str, str | list[str]]

_MOST_SHOWN = 4


def describe(stack: Stack, now: tuple[Tree, Tree], shared: Leaves) -> Description:
    """Describes a replica from shapes alone.

    The window and the devices may differ, and are left out.
    """
    sync, state = stack.syncs[0], get_layer(now[1], LocalSGDState)
    method, codec, step = sync.method, sync.method.codec, jax.ShapeDtypeStruct((), jnp.int32)
    period: Any = getattr(sync.when, "period", None)
    settings = {
        "protocol": PROTOCOL,
        "JAX": jax.__version__,
        "period": "a schedule" if callable(period) else period,
        "warmup_steps": sync.warmup_steps,
        "fragments": sync.timetable.fragments,
        "fragment_pattern": "strided" if sync.is_strided else "contiguous",
        "delay": sync.timetable.delay,
        "mix": method.mix or 0,
        "state_bits": method.compaction and method.compaction.bits,
        "anchor_dtype": jnp.dtype(method.anchor_dtype).name,
        "weighted": method.rules.weighted,
        "reject_outliers": method.rules.outlier_factor,
        "heal": method.rules.heals,
        "codec": codec
        and f"{codec.bits_per_value:g} bits in blocks of {codec.block_size}, error_feedback="
        f"{codec.error_feedback}, all_gather={codec.all_gather}",
    }
    found: Description = {name: str(value) for name, value in settings.items()}
    anchors = trees.name_leaves(state.anchor)
    for name, x in trees.name_leaves(now[0]).items():
        kind = "shared" if name in anchors else "local"
        found[f"param {'/'.join(name)}".strip()] = f"{x.dtype}{list(x.shape)}, {kind}"

    def read_trained(now: tuple[Tree, Tree]) -> Tree:
        view = Between(stack, set(), now)
        return view.leaves.to_tree({name: view.local[name] for name in view.leaves.trained})

    if callable(period):
        found["period's schedule"] = _describe_function(period, step)
    if codec:
        blocks = jax.ShapeDtypeStruct((2, int(codec.block_size)), jnp.float32)
        found["codec's function"] = _describe_function(
            lambda x: codec.decode(codec.encode(x)), blocks
        )
    wide = jax.eval_shape(lambda x: jax.tree.map(dtypes.widen, x), state.anchor)
    found["outer"] = _describe_optimizer(method.outer, wide, step) if method.outer else "None"
    found["optimizer"] = _describe_optimizer(
        stack.optimizer, jax.eval_shape(read_trained, now), step
    )
    layout = [(name, x.shape, str(x.dtype)) for name, x in shared.items()]
    found["layout of the state"] = f"{digest(layout):016x}"
    return found


def digest(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:8])


def list_differences(own: Description, other: Description) -> str:
    """Returns how two descriptions differ, as text that is empty if they do not."""
    found = [
        f"{name} {_show(own.get(name), other.get(name))} here, and "
        f"{_show(other.get(name), own.get(name))} in the run"
        for name in dict.fromkeys([*own, *other])
        if own.get(name) != other.get(name)
    ]
    more = f"; and {len(found) - _MOST_SHOWN} more" if len(found) > _MOST_SHOWN else ""
    return "; ".join(found[:_MOST_SHOWN]) + more


def _show(value: Any, other: Any) -> str:
    if not isinstance(value, list):
        return f"is {value or 'absent'}"
    *numbers, operations = value
    only = [x for x in numbers if not (isinstance(other, list) and x in other)]
    return (
        f"has {', '.join(only[:_MOST_SHOWN])}"
        if only
        else f"has a computation with the digest {operations}"
    )


def _describe_optimizer(tx: Any, params: Tree, step: Any) -> list[str]:
    def update(params: Tree, step: jax.Array) -> Tree:
        return tx.update(params, tx.init(params), params, completed_steps=step, value=jnp.ones(()))

    return _describe_function(update, params, step)


def _describe_function(fn: Callable[..., Any], *args: Any) -> list[str]:
    """Returns the numbers in a function, and a digest of its operations.

    A function that needs more arguments, or a bound axis, tells nothing.
    """
    equations, constants = [], []
    with contextlib.suppress(TypeError, ValueError, NameError), jax.set_mesh(None):
        traced = jax.make_jaxpr(fn)(*args)
        equations, constants = list(dataflow.walk_equations(traced.jaxpr.eqns)), traced.consts
    literals = [x.val for eqn in equations for x in eqn.invars if isinstance(x, Literal)]
    values = [np.asarray(x) for x in (*constants, *literals) if not dtypes.is_key(x)]
    numbers = sorted({f"{x.item():.7g}" for x in values if x.size == 1})
    operations = [(eqn.primitive.name, [str(x.aval) for x in eqn.outvars]) for eqn in equations]
    whole = operations, [zlib.crc32(x.tobytes()) for x in values]
    return [*numbers, f"{digest(whole):016x}"[:8]]
