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
from ampgrad._state import slots
from ampgrad._state.nesting import get_layer, replace_layer
from ampgrad._step import syncing
from ampgrad._step.between import Between, Now
from ampgrad._step.commit import Move
from ampgrad._step.stack import Stack
from ampgrad._sync import clock
from ampgrad._sync.state import LocalSGDState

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
    """Runs one period of `step`. Returns the params, the state and the steps' other results."""
    sync, traced_once = stack.syncs[0], jax.jit(step)
    timetable, overlaps = sync.timetable, sync.overlaps
    due = timetable.find_turn(np.arange(1, timetable.fragments + 1), period)
    leaves_at = due % period if overlaps else due
    arrives_at = (due + timetable.delay - 1) % period + 1 if timetable.delays else 0 * due - 1
    times = sorted({0, period, *leaves_at.tolist(), *arrives_at.tolist()} - {-1})

    note = clock.Round()
    scan = functools.partial(_scan, traced_once, note, batch)
    jax.eval_shape(
        lambda: scan((params, state), get_layer(state, LocalSGDState).lost_replicas, slice(0, 1))
    )
    between = functools.partial(Between, stack, note.without_gradient)
    now, outputs = _take_anchor(between((params, state))), []
    if not overlaps:  # Single steps may have left a period open.
        last = np.arange(timetable.fragments) == timetable.fragments - 1
        close = functools.partial(_run_event, between, sends=last, arrives=last & False, after=())
        now = gate.branch(_is_open(now), close, now)
    for time, stop in itertools.pairwise([*times, period]):
        sends, arrives = leaves_at == time, arrives_at == time
        event = functools.partial(_run_event, between, now, sends, arrives, is_first=time == 0)
        lost, now = get_layer(now[1], LocalSGDState).lost_replicas, event(())
        if time == period:
            break
        in_flight = overlaps and sends.any()
        scans = min(compressed.count_stages(sync.method.codec), stop - time) if in_flight else 1
        synced, after = now[1], []
        for ends in itertools.pairwise(np.linspace(time, stop, scans + 1, dtype=int) * every):
            now, output = scan(now, lost, slice(*map(int, ends)))
            outputs.append(output)
            after.append(get_layer(now[1], LocalSGDState).steps > 0)
        now = now[0], _refill(now[1], event(tuple(after))[1] if in_flight else synced)

    own = get_layer(now[1], LocalSGDState)
    if timetable.delays:  # So that single steps can go on. The first sends what is due.
        own = slots.put(own, wait=jnp.where(own.wait > 0, arrives_at.astype(np.int32), 0))
    own = slots.put(own, sent=jnp.asarray(leaves_at > 0) & overlaps)
    final = trees.cast_like(replace_layer(now[1], own), state)
    return now[0], final, *jax.tree.map(lambda *x: jnp.concatenate(x), *outputs)


def _run_event(
    between: Callable[[Now], Between],
    now: Now,
    sends: Any,
    arrives: Any,
    after: Flags,
    *,
    is_first: bool = False,
) -> Now:
    """Sends and applies the flagged fragments, if there are any."""
    if not (sends.any() or arrives.any()):
        return now
    new = _exchange(between(now), sends, arrives, after)
    if is_first:  # A branch would keep the transfer from overlapping.
        return _select(_is_open(now), new, now)
    return new


def _is_open(now: Now) -> jax.Array:
    return get_layer(now[1], LocalSGDState).steps_since_sync > 0


def _scan(
    step: Callable[..., Any],
    note: clock.Round,
    batch: Tree,
    now: Now,
    lost: jax.Array,
    calls: slice,
) -> tuple[Now, Any]:
    """Runs `step` over some of the calls, on a state without the sync's own slots.

    `lost` is from before the last event, since the new count comes with the transfer.
    """

    def body(carry: Now, rows: Tree) -> tuple[Now, Any]:
        result = step(*carry, *rows)
        if not isinstance(result, tuple) or (
            jax.tree.structure(result[:2]) != jax.tree.structure(carry)
        ):
            raise TypeError("step must return the params and the optimizer's state, in that order.")
        return trees.cast_like(result[:2], carry), result[2:]

    own = get_layer(now[1], LocalSGDState)
    seen = slots.keep_options(own, *_SEEN_BY_STEPS).options | {LocalSGDState.in_round.key: note}
    hidden = own._replace(options=seen, lost_replicas=lost)
    rows = jax.tree.map(lambda x: x[calls], batch)
    return lax.scan(
        body, (now[0], replace_layer(now[1], hidden)), rows, length=calls.stop - calls.start
    )


def _refill(stepped: Tree, synced: Tree) -> Tree:
    """Returns the state after a scan, with the sync's own slots back in it."""
    own, held = get_layer(stepped, LocalSGDState), get_layer(synced, LocalSGDState)
    own = slots.refill_options(slots.keep_options(own, *_SEEN_BY_STEPS), held)
    return replace_layer(stepped, own.set_left_out(held.left_out))


def _take_anchor(between: Between) -> Now:
    state, _ = between.syncer.take_anchor(between.state)
    replicas = jnp.full_like(state.replicas, axes.get_size(between.sync.axis_names))
    return between.replace_state(state._replace(replicas=replicas))


def _exchange(between: Between, sends: Any, arrives: Any, after: Flags) -> Now:
    """Runs the sync that the last step has left out."""
    old, local = between.state, between.local
    events, state = between.sync.timetable.schedule_given(old, sends, arrives)
    shared = {name: local[name] for name in sorted(between.shared.names)}
    move = Move(shared, {}, {}, between.leaves.get_statistics(), has_moved=False)
    new, state = between.syncer.exchange(
        events, move, clock.turn_back(state), unmoved=local, after=after
    )
    move = syncing.note_events(new, move, events, old, state)
    return between.commit(move, clock.turn_forward(state, events))


def _select(flag: jax.Array, new: Tree, old: Tree) -> Tree:
    """Selects between two trees, and leaves alone the leaves that they have in common."""

    def choose(new: Any, old: Any) -> Any:
        return old if new is old else jnp.where(flag, *memory.fetch((new, old)))

    return trees.cast_like(jax.tree.map(choose, new, old), old)
