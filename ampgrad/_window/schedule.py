"""Chooses how many micro-batches run together, and rewrites the program for that."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax.numpy as jnp

from ampgrad._jaxpr.graph import find_dependents, has_effects, prune
from ampgrad._jaxpr.loops import open_loops, walk
from ampgrad._jaxpr.ops import Program, Value
from ampgrad._window import devices, groups, memory, state
from ampgrad._window.heads import HeadRewriter, find_heads
from ampgrad._window.labels import restate_picks
from ampgrad._window.notes import CannotRewrite, Notes
from ampgrad._window.rescaling import rescale_rules
from ampgrad._window.sums import Order, SumOptions, sum_gradients
from ampgrad._window.weight_codes import cast_weights_first
from ampgrad._window.widening import widen_sums


class Signature(NamedTuple):
    """The layout of the inputs and outputs of one micro-batch's program.

    It takes the state, the loss scale and the micro-batch's own arrays, of which the last may be
    its weight. It gives the next state, results to be stacked, and the gradients.
    """

    states: int
    gradients: int
    is_weighted: bool = False
    has_narrow_sums: bool = False  # The caller then adds up the groups, and rounds their sum.
    statistics: Collection[int] = ()  # Which gradients are FP8 statistics, and so not scaled.


class Schedule(NamedTuple):
    """A program with the same signature for `size` micro-batches, which gives sums as gradients."""

    size: int
    program: Program
    has_totals: bool  # Whether it also takes the sums so far.
    orders: list[Order]
    notes: Notes
    prelude: Program | None = None  # It runs once, and gives some of the program's constants.


class Planner:
    """Makes the schedules for a window of `count` micro-batches, from the program of one.

    It first mends that program's 16-bit sums and custom rules, which every schedule needs.
    """

    def __init__(self, traced: Program, signature: Signature, count: int) -> None:
        self.signature, self.count = signature, count
        self.scale = traced.inputs[signature.states]
        first = len(traced.outputs) - signature.gradients
        self.stored = [x.dtype for x in traced.outputs[first:]]
        scaled = {first + i for i in range(signature.gradients) if i not in signature.statistics}
        is_rescaled = rescale_rules(traced, self.scale, sorted(scaled))
        widened = widen_sums(traced, [self.scale], signature.gradients)
        self.program, self.is_mended = widened or prune(traced), is_rescaled or widened is not None
        self._rewritten: dict[tuple[bool, ...], Schedule] = {}

    @functools.cached_property
    def plain(self) -> Schedule:
        """The plain loop, which makes each micro-batch's whole gradient and then adds it."""
        return self._add_sums(self.program, 1, Notes(), in_place=False)

    def choose(self) -> Schedule:
        """Returns the schedule with the largest group that needs no more memory than `plain`."""
        sizes = [size for size in range(self.count, 1, -1) if self.count % size == 0]
        if sizes and self._has_8_bit_floats:
            raise CannotRewrite("each has its own FP8 scales, so they share no matmul")
        offers = itertools.chain.from_iterable(map(self._offer, sizes))
        schedule = next(filter(self._fits, offers), None) or self.rewrite(1)
        if schedule.size < self.count:
            schedule.notes.lines.append("A larger group may need more memory than the plain loop.")
        return schedule

    def has_chunks(self) -> bool:
        """Whether one micro-batch's logits run in chunks."""
        return (
            any(find_heads(self.program, self._find_differing(self.program)))
            and self.rewrite(1).notes.has_chunks
        )

    def rewrite(self, size: int, may_hold_codes: bool = True) -> Schedule:
        """Returns the schedule for groups of `size` micro-batches.

        Sizes share a program, which depends only on whether the group is one micro-batch, and
        whether it is the whole window, and on whether 8-bit weights are held between groups.
        """
        holds_codes = may_hold_codes and size < self.count
        kind = size > 1, size == self.count, holds_codes
        if kind not in self._rewritten:
            self._rewritten[kind] = self._rewrite(size, holds_codes)
        return self._rewritten[kind]._replace(size=size)

    def _offer(self, size: int) -> Iterator[Schedule]:
        """Yields a size's schedules, fastest first. Held codes gain less than a larger group."""
        yield (schedule := self.rewrite(size))
        if size < self.count and schedule.prelude and schedule.prelude.outputs:
            yield self.rewrite(size, may_hold_codes=False)

    def _rewrite(self, size: int, holds_codes: bool) -> Schedule:
        self._require_pure()
        program, notes = prune(self._inlined), Notes()
        backward = find_dependents(program, [self.scale])
        heads = HeadRewriter(self._find_differing(program), backward, size > 1, notes)
        program = heads.rewrite(program)
        if size > 1:
            program = groups.isolate_unmappable(program, self._find_differing(program))
        schedule = self._add_sums(program, size, notes, in_place=True)
        program, prelude = schedule.program, None
        if size > 1:
            program = state.carry_state(program, self.signature.states, self.signature.gradients)
        if self.count > 1:
            prelude, program = cast_weights_first(program, holds_codes)
        return schedule._replace(program=program, prelude=prelude)

    def _add_sums(self, program: Program, size: int, notes: Notes, in_place: bool) -> Schedule:
        """Returns the schedule in which `program` gives sums in place of its gradients."""
        signature = self.signature
        options = SumOptions(
            stacked=self._find_differing(program),
            weight=program.inputs[-1] if signature.is_weighted else None,
            in_place=in_place,
            may_be_split=any(map(devices.is_on_several, (*program.inputs, *program.constants))),
            is_alone=size == 1,
            has_8_bit_floats=self._has_8_bit_floats,
        )
        has_totals = size < self.count and not signature.has_narrow_sums
        stored = [jnp.bfloat16] * len(self.stored) if signature.has_narrow_sums else self.stored
        sums = sum_gradients(program, stored, options, has_totals)
        program = devices.reduce_early(sums.program) if options.may_be_split else sums.program
        return Schedule(size, program, has_totals, sums.orders, notes)

    def _find_differing(self, program: Program) -> set[Value]:
        """Returns the values that differ between the micro-batches.

        In a window of one the constants count too: they may hold the batch, and nothing is shared
        anyway.
        """
        sources = [x for x in program.inputs if x is not self.scale]
        sources += program.constants if self.count == 1 else ()
        turns = (op for op in walk(program.ops) if isinstance(op, groups.InTurn))
        return find_dependents(program, [*sources, *(x for op in turns for x in op.results)])

    def _require_pure(self) -> None:
        """Raises if the program has a side effect or unreduced values, which forbid reordering."""
        for op in walk(self.program.ops):
            if has_effects(op):
                raise CannotRewrite(f"the loss has a side effect, in a {op.name}")
            if any(x.aval.sharding.spec.unreduced for x in op.results if x.is_float):
                raise CannotRewrite("the gradients are typed as unreduced")

    @functools.cached_property
    def _has_8_bit_floats(self) -> bool:
        return any(
            x.is_quantized and x.is_float for op in walk(self._inlined.ops) for x in op.results
        )

    def _fits(self, schedule: Schedule) -> bool:
        """Whether a schedule needs no more memory than the plain loop, however it is sharded."""
        pairs = zip(self._estimate(schedule), self._plain_peaks, strict=True)
        return all(peak <= allowed for peak, allowed in pairs)

    @functools.cached_property
    def _plain_peaks(self) -> list[float]:
        """The estimated peaks of the plain loop.

        An accelerator makes a micro-batch's whole gradient before it adds any of it, and the CPU
        does not.
        """
        if devices.is_on_cpu((*self.program.inputs, *self.program.constants)):
            return self._estimate(self._add_sums(self._inlined, 1, Notes(), in_place=False))
        return self._estimate(Schedule(1, self._inlined, False, [], Notes()))

    @functools.cached_property
    def _inlined(self) -> Program:
        """The program that rewrites start from, with custom calls inlined and picks restated."""
        return restate_picks(open_loops(self.program, custom_calls=True))

    def _estimate(self, schedule: Schedule) -> list[float]:
        program, signature = schedule.program, self.signature
        own = program.inputs[signature.states + 1 : len(self.program.inputs)]
        gradients = self.program.outputs[len(self.program.outputs) - signature.gradients :]
        sum_bytes = 0 if schedule.size == self.count else 2 if signature.has_narrow_sums else 4
        held = schedule.prelude.outputs if schedule.prelude else []
        return memory.estimate_peaks(program, own, gradients, schedule.size, sum_bytes, held)
