"""Makes the gradients the loss scale times the true ones, whatever custom rules do.

Where a rule adds its own gradient, as a router's balance loss does, or compares a cotangent with a
bound, that number is scaled too. A program with only linear rules is left as it is.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ampgrad._base import axes, dtypes
from ampgrad._base.arguments import is_traced
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.graph import find_dependents, find_needed
from ampgrad._jaxpr.loops import Loop, derive, is_barrier, open_loops, trace_steps, walk
from ampgrad._jaxpr.steps import Program, Step, Value, flattened
from ampgrad._window import degrees, terms
from ampgrad._window.degrees import Degree

_CALLS = control_flow.BODIES.keys() - {"remat2", "scan", "while"}


def rescale_rules(program: Program, scale: Value, gradients: Collection[int]) -> bool:
    """Edits `program`, and says if it did. `gradients` are positions among its outputs."""
    rescaler = _Rescaler(program, {scale: 1}, lambda: scale, gradients)
    rescaler.finish(dict.fromkeys(gradients, 1))
    return rescaler.has_edits


class _Rescaler:
    def __init__(
        self,
        program: Program,
        given: dict[Value, Degree],
        scale: Callable[[], Value],
        outputs: Collection[int],
        outer: "_Rescaler | None" = None,
    ) -> None:
        """Only what leads to the `outputs` is edited. A loop's body takes the rest from `outer`."""
        self.program, self.degrees, self.scale = program, given, functools.cache(scale)
        if outer:
            self.backward, self.needed = outer.backward, outer.needed
            self.quantizes = outer.quantizes
        else:
            self.backward = find_dependents(program, filter(given.get, given))
            self.needed = find_needed(program, (program.outputs[i] for i in outputs))
            made = (x for step in walk(program.steps) for x in step.results)
            self.quantizes = any(x.is_quantized and x in self.backward for x in made)
        self.steps: list[Step] = []
        self.renamed: dict[Value, Value] = {}
        self.has_edits = False
        for step in program.steps:
            step.operands = [self.renamed.get(x, x) for x in step.operands]
            self._add(step)
        program.outputs = [self.renamed.get(x, x) for x in program.outputs]

    def finish(self, wanted: dict[int, Degree]) -> None:
        """Gives some outputs, by position, these degrees."""
        outputs = self.program.outputs
        for index, degree in wanted.items():
            at = self.steps[-1] if self.steps else None
            outputs[index] = self._bring(outputs[index], degree, at) if at else outputs[index]
        self.program.steps = self.steps

    def degree(self, value: Value) -> Degree:
        if value.literal is not None and not is_traced(value.literal):
            return 0 if np.any(value.literal) else None
        return self.degrees.get(value, 0)

    def _add(self, step: Step) -> None:
        if isinstance(step, Loop):
            found = self._follow_loop(step)
        elif is_barrier(step):
            found = [*map(self.degree, step.operands)]
        elif step.name in _CALLS and any(map(self.degree, step.operands)):
            return self._add_call(step)
        else:
            found = [self._follow_step(step)] * len(step.results)
        self._record(step.results, found)
        self.steps.append(step)

    def _record(self, results: Sequence[Value], found: Sequence[Degree]) -> None:
        for result, degree in zip(results, found, strict=True):
            if self.quantizes and result in self.backward and degree is not None:
                degree = 1  # A quantizer's own scales cannot be followed, so it counts as linear.
            self.degrees[result] = degree if result.has_derivative or degree is None else 0

    def _follow_step(self, step: Step) -> Degree:
        def read() -> list[Degree]:
            floats = [x for x in step.operands if x.has_derivative]
            return [*map(self.degree, floats or step.operands)]

        if any(given := read()) and not self.needed.isdisjoint(step.results):
            adds_arrays = step.name in degrees.ADDITIONS and all(x.shape for x in step.operands)
            if adds_arrays or not self.quantizes:
                required = degrees.find_required(step, given)
                step.operands = [self._bring(x, required, step) for x in step.operands]
                given = read()
        return degrees.find_result(step, given)

    def _follow_loop(self, loop: Loop) -> list[Degree]:
        if not any(map(self.degree, loop.operands)):
            return [0] * len(loop.results)
        body = loop.body
        given = dict(zip(body.inputs, map(self.degree, loop.operands), strict=True))
        wanted: dict[int, Degree] = {}
        for index, inside in enumerate(loop.split(body.inputs)[1]):
            given[inside] = int(inside in self.backward and inside.has_derivative)
            if inside in self.needed:
                position, wanted[index] = loop.constants + index, given[inside]
                loop.operands[position] = self._bring(loop.operands[position], given[inside], loop)
        within = _Rescaler(body, given, lambda: loop.add_constant(self.scale()), (), self)
        within.finish(wanted)
        self.has_edits |= within.has_edits
        return [wanted.get(index, within.degree(x)) for index, x in enumerate(body.outputs)]

    def _add_call(self, step: Step) -> None:
        """Its bodies take the scale after their own inputs."""
        outputs = [index for index, x in enumerate(step.results) if x in self.needed]
        within = []
        for body, operands in control_flow.bodies(step):
            program = open_loops(flattened(body))
            known = dict(zip(program.inputs, map(self.degree, operands), strict=True))
            scale = functools.partial(self._add_scale_to, program)
            within.append(_Rescaler(program, known, scale, outputs))
        found = [
            degrees.find_common([x.degree(x.program.outputs[index]) for x in within])
            for index in range(len(step.results))
        ]
        for rescaler in within:
            rescaler.finish({index: found[index] for index in outputs})
        self._record(step.results, found)
        if not any(x.has_edits for x in within):
            return self.steps.append(step)
        call = functools.partial(_call, step, [x.program for x in within])
        results = self._trace(call, [*step.operands, self.scale()], step)
        self.renamed.update(zip(step.results, results, strict=True))
        self.degrees.update(zip(results, map(self.degree, step.results), strict=True))

    def _add_scale_to(self, program: Program) -> Value:
        """With the type that it has within a `shard_map`."""
        mesh = program.inputs[0].aval.sharding.mesh
        aval = self.scale().aval.update(sharding=jax.NamedSharding(mesh, jax.P()))
        program.inputs.append(Value.typed(aval))
        return program.inputs[-1]

    def _bring(self, value: Value, wanted: Degree, at: Step) -> Value:
        degree = self.degree(value)
        if wanted is None or degree is None or degree == wanted or not value.is_float:
            return value

        def rescale(x: jax.Array, scale: jax.Array) -> list[jax.Array]:
            wide, power = dtypes.widened(x), wanted - degree
            factor = scale ** (int(power) if power % 1 == 0 else float(power))
            return [(wide * factor.astype(wide.dtype)).astype(x.dtype)]

        (result,) = self._trace(rescale, [value, self._vary_scale(value, at)], at)
        self.degrees[result] = wanted
        return result

    def _vary_scale(self, like: Value, at: Step) -> Value:
        """JAX does that by itself only while a `shard_map` is being traced."""
        scale, varying = self.scale(), like.aval.mat.varying
        if varying <= scale.aval.mat.varying:
            return scale
        aval = scale.aval.update(manual_axis_type=like.aval.mat)
        self.steps.append(derive(lax.copy_p, lambda x: axes.vary(x, varying), [scale], aval, at))
        return self.steps[-1].results[0]

    def _trace(self, fn: Callable[..., Any], operands: list[Value], at: Step) -> list[Value]:
        steps, results = trace_steps(fn, operands, self.program, at)
        self.steps += steps
        self.has_edits = True
        return results


def _call(step: Step, programs: list[Program], *arrays: Any) -> Sequence[Any]:
    *operands, scale = arrays

    def run(program: Program, inputs: Sequence[Any]) -> list[Any]:
        return program.run([*inputs, terms.in_context(scale)][: len(program.inputs)])

    if step.name == "cond":
        return lax.switch(operands[0], [functools.partial(run, x) for x in programs], operands[1:])
    if step.name == "shard_map":
        return control_flow.RULES[step.name](lambda _, x: run(programs[0], x), step, operands)
    return run(programs[0], operands)
