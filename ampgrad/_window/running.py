"""Runs a window by a schedule."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

from ampgrad._base import dtypes, trees
from ampgrad._base.arguments import is_traced
from ampgrad._jaxpr.loops import open_loops
from ampgrad._jaxpr.ops import Program, Value, flatten
from ampgrad._window import groups, notes, terms
from ampgrad._window.editing import widen_type
from ampgrad._window.notes import Notes
from ampgrad._window.schedule import Planner, Schedule, Signature

Together: TypeAlias = int | Literal["auto"] | None
Arrays = list[Any]


@dataclasses.dataclass
class Window:
    """`count` calls of a program. The arrays in `stacks` have an entry for each."""

    signature: Signature
    count: int
    state: Arrays
    scale: Any
    stacks: Arrays
    # With narrow sums: from the old sums, the new, the state and the group's index, those to keep.
    store: Callable[[Arrays, Arrays, Arrays, Any], Arrays] | None = None


def run_window(jaxpr: Any, window: Window, together: Together, rows: int) -> Arrays:
    """Runs `jaxpr` on each micro-batch, by the best schedule that `together` allows.

    It returns the last state, the stacked results and the weighted sums of the gradients. `rows` is
    only for the notes.
    """
    program, closed_over = _open(jaxpr)
    planner, reason = Planner(program, window.signature, window.count), "together=None"
    for size in {None: [], "auto": ["auto", 1]}.get(together, [together]):
        try:
            schedule = planner.choose() if size == "auto" else planner.rewrite(size)
            results = _run_rewritten(window, schedule, planner, closed_over)
        except Exception as error:  # Such as an op that JAX cannot type on a group.
            if size not in ("auto", 1):
                raise ValueError(
                    f"together={size} cannot be had: {error}. Pass together='auto' or 1."
                ) from error
            reason = str(error)
            continue
        lines = _describe(schedule, window.count)
        lines += [f"No micro-batches run together: {reason}."] if size != together else []
        notes.publish(
            dataclasses.replace(schedule.notes, count=window.count, rows=rows, lines=lines)
        )
        return results
    notes.publish(Notes(window.count, rows, [f"It runs as the plain loop: {reason}."]))
    return _run(window, planner.plain, closed_over, window.state, window.scale, window.stacks)


def run_once(jaxpr: Any, signature: Signature, scale: Any, together: Together) -> Arrays:
    """Runs the `jaxpr` of a call without micro-batches, and returns its outputs.

    It has no window's sums to save, so it is rewritten only for large logits, 16-bit sums, or
    custom rules that miss the loss scale.
    """
    program, closed_over = _open(jaxpr)
    planner = Planner(program, signature, 1)
    if together is not None and is_traced(scale):
        window = Window(signature, 1, [], scale, [])
        with contextlib.suppress(Exception):
            if planner.has_chunks():
                results = _run_rewritten(window, planner.rewrite(1), planner, closed_over)
                return _unstack(results, signature.gradients)
    if planner.is_mended:
        return _set_constants(planner.program, closed_over).run([scale])
    return jaxpr_as_fun(jaxpr)(scale)


def _open(jaxpr: Any) -> tuple[Program, dict[Value, Any]]:
    """Converts `jaxpr` to a program, and returns the constants that are tracers apart from it.

    The program is used in a derivative's rule, which may close over no tracer.
    """
    program = open_loops(flatten(jaxpr))
    closed_over = {x: array for x, array in program.constants.items() if is_traced(array)}
    return _set_constants(program, dict.fromkeys(closed_over)), closed_over


def _set_constants(program: Program, constants: dict[Value, Any]) -> Program:
    return dataclasses.replace(program, constants=program.constants | constants)


def _unstack(results: Arrays, gradients: int) -> Arrays:
    """Drops the axis of a window of one from all `results` but the last `gradients`."""
    first = len(results) - gradients
    return [*(lax.squeeze(x, [0]) for x in results[:first]), *results[first:]]


def _run_rewritten(
    window: Window, schedule: Schedule, planner: Planner, closed_over: dict[Value, Any]
) -> Arrays:
    """Runs a window by a rewritten schedule, and gives it the derivative of the plain loop.

    Its own would be wrong, since rewriting drops the rules of custom functions.
    """
    names = [x for x in closed_over if x in planner.program.constants]
    arrays, structure = jax.tree.flatten(
        ([closed_over[x] for x in names], window.state, window.scale, window.stacks)
    )
    window = dataclasses.replace(window, state=[], scale=None, stacks=[])

    def run(schedule: Schedule, *arrays: Any) -> Arrays:
        constants, *inputs = structure.unflatten(arrays)
        return _run(window, schedule, dict(zip(names, constants, strict=True)), *inputs)

    rewritten = jax.custom_jvp(jax.jit(functools.partial(run, schedule)))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}

        def run_plain(moved: dict[int, Any]) -> Arrays:
            return run(planner.plain, *(moved.get(i, x) for i, x in enumerate(primals)))

        results, changes = jax.jvp(run_plain, ({i: primals[i] for i in moving},), (moving,))
        return results, changes

    rewritten.defjvp(rule, symbolic_zeros=True)
    return rewritten(*arrays)


def _run(
    window: Window,
    schedule: Schedule,
    constants: dict[Value, Any],
    state: Arrays,
    scale: Any,
    stacks: Arrays,
) -> Arrays:
    """Runs one group after another, and returns the last state, the results and the sums."""
    size, signature = schedule.size, window.signature
    if prelude := schedule.prelude:
        made = _set_constants(prelude, constants).run([])
        constants = constants | dict(zip(prelude.outputs, made, strict=True))
    program = _set_constants(schedule.program, constants)
    first, last = signature.states, len(program.outputs) - signature.gradients

    def run_group(state: Arrays, totals: Arrays, stacks: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        if size == 1:
            outputs = program.run([*state, scale, *stacks, *totals])
        else:
            given = [False] * (first + 1) + [True] * len(stacks) + [False] * len(totals)
            wanted = [first <= index < last for index in range(len(program.outputs))]
            outputs = groups.run_group(
                program, [*state, scale, *stacks, *totals], given, wanted, size
            )
        return outputs[:first], outputs[first:last], outputs[last:]

    def add_group(carry: tuple[Arrays, Arrays], inputs: Any) -> tuple[Any, Arrays]:
        (state, totals), (index, stacks) = carry, inputs
        state, results, sums = run_group(state, totals if schedule.has_totals else [], stacks)
        if window.store:
            sums = window.store(totals, [*map(terms.add, totals, sums)], state, index)
        return trees.cast_like((state, sums), carry), results

    rounds, group = window.count // size, (size,) if size > 1 else ()
    if rounds == 1:
        state, results, sums = run_group(
            state, [], [x.reshape(group + x.shape[1:]) for x in stacks]
        )
        results = results if group else [lax.broadcast(x, [1]) for x in results]
    else:
        varying = jax.typeof(stacks[-1]).mat.varying if signature.is_weighted else frozenset()
        zeros = [terms.make_zeros(widen_type(x.aval), varying) for x in program.outputs[last:]]
        if window.store:
            zeros = [x.astype(jnp.bfloat16) if dtypes.is_single(x) else x for x in zeros]
        inputs = jnp.arange(rounds), [x.reshape(rounds, *group, *x.shape[1:]) for x in stacks]
        (state, sums), results = lax.scan(add_group, (state, zeros), inputs)
        results = [x.reshape(window.count, *x.shape[1 + len(group) :]) for x in results]
    pairs = zip(map(dtypes.widen, sums), schedule.orders, strict=True)
    return [*state, *results, *(lax.transpose(x, order) if order else x for x, order in pairs)]


def _describe(schedule: Schedule, count: int) -> list[str]:
    """Returns the lines that `plan_window` prints for a schedule."""
    lines = [] if schedule.size == count else ["Gradients add straight into their sums."]
    if schedule.size > 1:
        lines.append(f"{schedule.size} micro-batches pass each layer together.")
    return lines + schedule.notes.lines
