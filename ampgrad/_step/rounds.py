"""One period of local SGD, laid out while tracing.

    send the last fragment of the period before, if that was left to run beside these steps
    scan the steps up to the next event, without the sync's own state
    apply what arrives and send what is due, outside any branch
    scan again, and so on

The compiler runs a collective beside a scan if neither is inside a branch, the scan reads nothing
of its result, and whatever does read that waits for the scan. So an event is traced twice: before
the scan for the params, and after it for the sync's own state. What is not used of each is dropped.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import axes, gate, memory, trees
from ampgrad._base.trees import Tree
from ampgrad._comm import compressed
from ampgrad._comm.compressed import Flags
from ampgrad._parts.sync import skeleton, skips
from ampgrad._parts.sync.when import Events
from ampgrad._state import LocalSGDState, layer, with_layer
from ampgrad._step.between import Between, Now
from ampgrad._step.stack import Stack

_SEEN_BY_STEPS = "applied_weight", "healed"


def run(
    stack: Stack,
    step: Callable[..., Any],
    period: int,
    every: int,
    params: Tree,
    state: Tree,
    batch: tuple[Tree, ...],
) -> tuple[Any, ...]:
    sync, traced_once = stack.syncs[0], jax.jit(step)
    timetable, overlaps = sync.timetable, sync.overlaps
    due = -(-period * np.arange(1, timetable.fragments + 1) // timetable.fragments)
    leaves_at = due % period if overlaps else due
    arrives_at = (due + timetable.delay - 1) % period + 1 if timetable.delays else 0 * due - 1
    times = sorted({0, period, *leaves_at.tolist(), *arrives_at.tolist()} - {-1})

    note = skeleton.Round()
    scan = functools.partial(_scan, traced_once, note, batch)
    jax.eval_shape(
        lambda: scan((params, state), layer(state, LocalSGDState).lost_replicas, slice(0, 1))
    )
    between = functools.partial(_Sync, stack, note.without_gradient)
    now, outputs = between((params, state)).anchored(), []
    if not overlaps:  # Single steps may have left a period open.
        last = np.arange(timetable.fragments) == timetable.fragments - 1
        close = functools.partial(_event, between, sends=last, arrives=last & False, after=())
        now = gate.branch(_is_open(now), close, now)
    for time, stop in itertools.pairwise([*times, period]):
        sends, arrives = leaves_at == time, arrives_at == time
        event = functools.partial(_event, between, now, sends, arrives, is_first=time == 0)
        lost, now = layer(now[1], LocalSGDState).lost_replicas, event(())
        if time == period:
            break
        in_flight = overlaps and sends.any()
        scans = min(compressed.stages(sync.merge.codec), stop - time) if in_flight else 1
        synced, after = now[1], []
        for ends in itertools.pairwise(np.linspace(time, stop, scans + 1, dtype=int) * every):
            now, output = scan(now, lost, slice(*map(int, ends)))
            outputs.append(output)
            after.append(layer(now[1], LocalSGDState).steps > 0)
        now = now[0], _shown(now[1], event(tuple(after))[1] if in_flight else synced)

    own, left = layer(now[1], LocalSGDState), {}
    if "wait" in own.options:  # So that single steps can go on. The first sends what is due.
        left["wait"] = jnp.where(own.options["wait"] > 0, arrives_at.astype(np.int32), 0)
    if "sent" in own.options:
        left["sent"] = jnp.asarray(leaves_at > 0) & overlaps
    final = trees.typed_like(with_layer(now[1], own._replace(options=own.options | left)), state)
    return now[0], final, *jax.tree.map(lambda *x: jnp.concatenate(x), *outputs)


def _event(
    between: Callable[[Now], "_Sync"],
    now: Now,
    sends: Any,
    arrives: Any,
    after: Flags,
    *,
    is_first: bool = False,
) -> Now:
    if not (sends.any() or arrives.any()):
        return now
    new = between(now).exchanged(sends, arrives, after)
    if is_first:  # A branch would keep the transfer from overlapping.
        return _where(_is_open(now), new, now)
    return new


def _is_open(now: Now) -> jax.Array:
    return layer(now[1], LocalSGDState).steps_since_sync > 0


def _scan(
    step: Callable[..., Any],
    note: skeleton.Round,
    batch: Tree,
    now: Now,
    lost: jax.Array,
    calls: slice,
) -> tuple[Now, Any]:
    """`lost` is from before the last event, since the new count comes with the transfer."""

    def body(carry: Now, rows: Tree) -> tuple[Now, Any]:
        result = step(*carry, *rows)
        if not isinstance(result, tuple) or (
            jax.tree.structure(result[:2]) != jax.tree.structure(carry)
        ):
            raise TypeError("step must return the params and the optimizer's state, in that order.")
        return trees.typed_like(result[:2], carry), result[2:]

    own = layer(now[1], LocalSGDState)
    seen = {key: own.options[key] for key in _SEEN_BY_STEPS if key in own.options}
    hidden = own._replace(options=seen | {skeleton.IN_ROUND: note}, lost_replicas=lost)
    rows = jax.tree.map(lambda x: x[calls], batch)
    return lax.scan(
        body, (now[0], with_layer(now[1], hidden)), rows, length=calls.stop - calls.start
    )


def _shown(stepped: Tree, synced: Tree) -> Tree:
    """The state after a scan, with the sync's own parts back in it."""
    own, held = layer(stepped, LocalSGDState), layer(synced, LocalSGDState)
    options = held.options | {key: own.options[key] for key in _SEEN_BY_STEPS if key in own.options}
    return with_layer(stepped, skips.with_lost(own._replace(options=options), held.lost_replicas))


class _Sync(Between):
    def anchored(self) -> Now:
        state, _ = skeleton.take_anchor(self.sync, self.shared, self.state, lambda: self.full)
        replicas = jnp.full_like(state.replicas, axes.size(self.sync.axis_names))
        return self.now[0], with_layer(self.now[1], state._replace(replicas=replicas))

    def exchanged(self, sends: Any, arrives: Any, after: Flags) -> Now:
        part, leaves, old = self.sync, self.leaves, self.state
        events, state = self._events(sends, arrives)
        step = skeleton.LocalStep(
            is_applied=True,
            has_weight=True,
            value=None,
            weight=None,
            without_gradient=leaves.frozen,
            checks_result=self.stack.checks_result,
            all_axes=self.stack.synced_and_model_axes,
            within=self.stack.within_replica,
            after=after,
        )
        state = memory.fetched(skeleton.belatedly(state))
        targets, state, is_left_out = skeleton.exchange(
            part, self.shared, events, step, self.local, state
        )
        state = skeleton.after_belated(state, sends[-1])
        statistics = {name: leaves.params[name] for name in leaves.statistics}
        statistics = skeleton.share_statistics(part, self.shared, events, statistics, is_left_out)
        is_healed = skeleton.was_healed(old, state)
        return self.stored(state, targets, statistics, events.move_params, is_healed)

    def _events(self, sends: Any, arrives: Any) -> tuple[Events, LocalSGDState]:
        never, state = np.zeros_like(sends), self.state
        if not self.sync.timetable.delays:
            return Events(sends, None, ~never, False, never, never), state
        wait = state.options["wait"]
        flags: Any = [bool(is_time) and wait[index] > 0 for index, is_time in enumerate(arrives)]
        wait = jnp.where(sends, 1, jnp.where(arrives, 0, wait))
        events = Events(sends, flags, never, False, never, never)
        return events, state._replace(options=state.options | {"wait": wait})


def _where(flag: jax.Array, new: Tree, old: Tree) -> Tree:
    def chosen(new: Any, old: Any) -> Any:
        return old if new is old else jnp.where(flag, *memory.fetched((new, old)))

    return trees.typed_like(jax.tree.map(chosen, new, old), old)
