"""Sends the matrices of a deal to their owners, steps them there, and brings the results back."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import axes
from ampgrad._jaxpr.ops import Op, Value
from ampgrad._matrices.dealing import Hand
from ampgrad._matrices.jobs import Job
from ampgrad._matrices.work import Arrays, step_in_loop
from ampgrad._sharding import partition, routes, ties

_SCOPE = "whole_matrices"
_FEW = 64  # Values, which may as well go to every device.


class Owners(NamedTuple):
    """The devices that share the work: a mesh's `axes`, in each of `shard_state`'s shares."""

    mesh: Any
    axes: axes.Axes

    @classmethod
    def find(cls, mesh: Any) -> "Owners":
        return cls(mesh, tuple(name for name in mesh.axis_names if name not in mesh.manual_axes))

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes)

    @property
    def total(self) -> int:
        return self.devices * partition.count_shares()

    def split(self, x: jax.Array, axis: int | None) -> jax.Array:
        """Returns `x`, split over the devices along this axis only."""
        spec = jax.P(*(self.axes if i == axis else None for i in range(x.ndim)))
        return lax.with_sharding_constraint(x, jax.NamedSharding(self.mesh, spec))


class _Load(NamedTuple):
    """A hand's inputs. Each is either shared or stacked, and `None` in the other list."""

    shared: Arrays
    stacked: Arrays
    is_real: Any  # For each owner, if some have only zeros.


def play(deals: Sequence[list[Hand]], env: dict[Value, Any], owners: Owners) -> dict[Value, Any]:
    """Returns the outputs of the dealt regions, from their inputs in `env`."""
    pieces: dict[Job, list[Arrays]] = {}
    for hands in deals:
        loads = [_load(hand, env, owners.total) for hand in hands]
        step = functools.partial(_step_on_devices, hands, owners)
        stacks = [[*load.stacked, load.is_real] for load in loads]
        results = partition.map_shares(step, [load.shared for load in loads], stacks)
        for hand, outputs in zip(hands, results, strict=True):
            outputs = [_close_gaps(x, hand.owners) for x in outputs]
            ends = np.cumsum([0, *(run.stop - run.start for run in hand.runs)]).tolist()
            for run, start, stop in zip(hand.runs, ends, ends[1:], strict=False):
                pieces.setdefault(run.job, []).append([x[start:stop] for x in outputs])
    return {
        value: job.unstack(index, jnp.concatenate([x[index] for x in own]))
        for job, own in pieces.items()
        for index, value in enumerate(job.region.program.outputs)
    }


def _load(hand: Hand, env: dict[Value, Any], owners: int) -> _Load:
    shared, stacked = [], []
    for index, value in enumerate(hand.job.region.program.inputs):
        own = [run.job.region.program.inputs[index] for run in hand.runs]
        is_shared = {*own} == {value} and (value.size <= _FEW or hand.matrices > 1)
        if is_shared and not any(run.job.is_stacked(index) for run in hand.runs):
            shared.append(env[value])
            stacked.append(None)
        else:
            runs = zip(hand.runs, own, strict=True)
            parts = [job.stack(index, env[x])[start:stop] for (job, start, stop), x in runs]
            shared.append(None)
            stacked.append(_open_gaps(jnp.concatenate(parts), hand.owners, owners))
    return _Load(shared, stacked, hand.owners and jnp.asarray(np.isin(range(owners), hand.owners)))


def _open_gaps(stack: jax.Array, places: Sequence[int] | None, count: int) -> jax.Array:
    """Returns `count` entries, with those of `stack` at `places` and zeros between."""
    if places is None:
        return stack
    entries = {place: stack[i : i + 1] for i, place in enumerate(places)}
    zeros = jnp.zeros_like(stack[:1])
    return jnp.concatenate([entries.get(place, zeros) for place in range(count)])


def _close_gaps(stack: jax.Array, places: Sequence[int] | None) -> jax.Array:
    return stack if places is None else jnp.concatenate([stack[i : i + 1] for i in places])


def _step_on_devices(
    hands: Sequence[Hand], owners: Owners, shared: list[Arrays], stacks: list[Arrays]
) -> list[Arrays]:
    """Splits the `stacks` over the owners' devices, and steps each part on its own."""
    jobs = [hand.job for hand in hands]
    traced = (x.aval.mat.varying for job in jobs for x in job.region.program.inputs)
    step = functools.partial(step_in_loop, jobs, frozenset().union(*traced))
    if owners.devices == 1:
        with jax.named_scope(_SCOPE):
            return step(shared, stacks)

    def send(x: jax.Array) -> jax.Array:
        # Only the goal's sharding is read. Made from `x`, XLA would warn that it gathers that.
        return routes.send(x, owners.split(ties.fence(jnp.zeros_like(x)), 0), 0)

    sent = jax.tree.map(send, stacks)
    with jax.named_scope(_SCOPE):
        results = jax.shard_map(
            step,
            mesh=owners.mesh,
            in_specs=(jax.P(), jax.P(owners.axes)),
            out_specs=jax.P(owners.axes),
            axis_names={*owners.axes},
            check_vma=bool(axes.find_tracked(owners.mesh.manual_axes)),
        )(shared, sent)
    return [
        [_bring_back(x, inputs, hand, owners) for x in outputs]
        for hand, inputs, outputs in zip(hands, stacks, results, strict=True)
    ]


def _bring_back(result: jax.Array, inputs: Arrays, hand: Hand, owners: Owners) -> jax.Array:
    """Shards a result as the input of its shape was, or else as its state would be."""
    if alike := [x for x in inputs if x is not None and x.shape == result.shape and x.ndim > 1]:
        return routes.fetch(result, alike[0], 0)
    if hand.job.count % owners.total == 0:
        return result
    fitting = (axis for axis, n in enumerate(result.shape) if axis and n % owners.devices == 0)
    return owners.split(ties.fence(result), next(fitting, None))


def count_dealt(op: Op) -> int:
    """Returns how many values a device steps in `op`, or 0 if that is no deal."""
    if op.name not in ("scan", "shard_map") or not any(x.name == _SCOPE for x in op.names.stack):
        return 0
    devices = Owners.find(op.results[0].aval.sharding.mesh).devices
    return math.ceil(sum(x.size for x in op.results) / devices)
