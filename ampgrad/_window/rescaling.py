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
from ampgrad._jaxpr.loops import Loop, derive, is_barrier, open_loops, trace_ops, walk
from ampgrad._jaxpr.ops import Op, Program, Value, flatten
from ampgrad._window import degrees, terms
from ampgrad._window.degrees import Degree

_CALLS = control_flow.BODIES.keys() - {"remat2", "scan", "while"}


def rescale_rules(program: Program, scale: Value, gradients: Collection[int]) -> bool:
    """Edits `program` so that each gradient has the loss scale once, and returns whether it had to.

    `gradients` are positions among its outputs.
    """
    rescaler = _Rescaler(program, {scale: 1}, lambda: scale, gradients)
    rescaler.finish(dict.fromkeys(gradients, 1))
    return rescaler.has_edits


class _Rescaler:
    """Finds the degree of each value of a program, and rescales operands whose degrees clash."""

    def __init__(
        self,
        program: Program,
        given: dict[Value, Degree],
        scale: Callable[[], Value],
        outputs: Collection[int],
        outer: "_Rescaler | None" = None,
    ) -> None:
        """Goes through `program`, from the degrees `given` for its inputs.

        Only what leads to the `outputs` is edited. `scale` returns the loss scale within this
        program. A loop's body shares what `outer` knows of the whole program.
        """
        self.program, self.degrees, self.scale = program, given, functools.cache(scale)
        if outer:
            self.backward, self.needed = outer.backward, outer.needed
            self.quantizes = outer.quantizes
        else:
            self.backward = find_dependents(program, filter(given.get, given))
            self.needed = find_needed(program, (program.outputs[i] for i in outputs))
            made = (x for op in walk(program.ops) for x in op.results)
            self.quantizes = any(x.is_quantized and x in self.backward for x in made)
        self.ops: list[Op] = []
        self.renamed: dict[Value, Value] = {}
        self.has_edits = False
        for op in program.ops:
            op.operands = [self.renamed.get(x, x) for x in op.operands]
            self._add(op)
        program.outputs = [self.renamed.get(x, x) for x in program.outputs]

    def finish(self, wanted: dict[int, Degree]) -> None:
        """Brings the outputs at these positions to the `wanted` degrees, and stores the new ops."""
        outputs = self.program.outputs
        for index, degree in wanted.items():
            at = self.ops[-1] if self.ops else None
            outputs[index] = self._rescale(outputs[index], degree, at) if at else outputs[index]
        self.program.ops = self.ops

    def find_degree(self, value: Value) -> Degree:
        if value.literal is not None and not is_traced(value.literal):
            return 0 if np.any(value.literal) else None
        return self.degrees.get(value, 0)

    def _add(self, op: Op) -> None:
        if isinstance(op, Loop):
            found = self._follow_loop(op)
        elif is_barrier(op):
            found = [*map(self.find_degree, op.operands)]
        elif op.name in _CALLS and any(map(self.find_degree, op.operands)):
            return self._add_call(op)
        else:
            found = [self._follow_op(op)] * len(op.results)
        self._record(op.results, found)
        self.ops.append(op)

    def _record(self, results: Sequence[Value], found: Sequence[Degree]) -> None:
        """Stores the degrees `found` for `results`."""
        for result, degree in zip(results, found, strict=True):
            if self.quantizes and result in self.backward and degree is not None:
                degree = 1  # A quantizer's own scales cannot be followed, so it counts as linear.
            self.degrees[result] = degree if result.has_derivative or degree is None else 0

    def _follow_op(self, op: Op) -> Degree:
        """Rescales a plain op's operands where needed, and returns the degree of its results."""

        def read() -> list[Degree]:
            floats = [x for x in op.operands if x.has_derivative]
            return [*map(self.find_degree, floats or op.operands)]

        if any(given := read()) and not self.needed.isdisjoint(op.results):
            adds_arrays = op.name in degrees.ADDITIONS and all(x.shape for x in op.operands)
            if adds_arrays or not self.quantizes:
                required = degrees.find_required(op, given)
                op.operands = [self._rescale(x, required, op) for x in op.operands]
                given = read()
        return degrees.find_result(op, given)

    def _follow_loop(self, loop: Loop) -> list[Degree]:
        """Edits a loop so that each carry keeps one degree, and returns its results' degrees."""
        if not any(map(self.find_degree, loop.operands)):
            return [0] * len(loop.results)
        body = loop.body
        given = dict(zip(body.inputs, map(self.find_degree, loop.operands), strict=True))
        wanted: dict[int, Degree] = {}
        for index, inside in enumerate(loop.split(body.inputs)[1]):
            given[inside] = int(inside in self.backward and inside.has_derivative)
            if inside in self.needed:
                position, wanted[index] = loop.constants + index, given[inside]
                loop.operands[position] = self._rescale(
                    loop.operands[position], given[inside], loop
                )
        within = _Rescaler(body, given, lambda: loop.add_constant(self.scale()), (), self)
        within.finish(wanted)
        self.has_edits |= within.has_edits
        return [wanted.get(index, within.find_degree(x)) for index, x in enumerate(body.outputs)]

    def _add_call(self, op: Op) -> None:
        """Adds a branch or a call, with new bodies if any needs an edit.

        Those take the scale after their own inputs.
        """
        outputs = [index for index, x in enumerate(op.results) if x in self.needed]
        within = []
        for body, operands in control_flow.list_bodies(op):
            program = open_loops(flatten(body))
            known = dict(zip(program.inputs, map(self.find_degree, operands), strict=True))
            scale = functools.partial(self._add_scale_to, program)
            within.append(_Rescaler(program, known, scale, outputs))
        found = [
            degrees.find_common([x.find_degree(x.program.outputs[index]) for x in within])
            for index in range(len(op.results))
        ]
        for rescaler in within:
            rescaler.finish({index: found[index] for index in outputs})
        self._record(op.results, found)
        if not any(x.has_edits for x in within):
            return self.ops.append(op)
        call = functools.partial(_call, op, [x.program for x in within])
        results = self._trace(call, [*op.operands, self.scale()], op)
        self.renamed.update(zip(op.results, results, strict=True))
        self.degrees.update(zip(results, map(self.find_degree, op.results), strict=True))

    def _add_scale_to(self, program: Program) -> Value:
        """Adds the scale to a body's inputs, with the type that it has within a `shard_map`."""
        mesh = program.inputs[0].aval.sharding.mesh
        aval = self.scale().aval.update(sharding=jax.NamedSharding(mesh, jax.P()))
        program.inputs.append(Value.from_aval(aval))
        return program.inputs[-1]

    def _rescale(self, value: Value, wanted: Degree, at: Op) -> Value:
        """Returns `value` times the power of the scale that gives it the `wanted` degree."""
        degree = self.find_degree(value)
        if wanted is None or degree is None or degree == wanted or not value.is_float:
            return value

        def rescale(x: jax.Array, scale: jax.Array) -> list[jax.Array]:
            wide, power = dtypes.widen(x), wanted - degree
            factor = scale ** (int(power) if power % 1 == 0 else float(power))
            return [(wide * factor.astype(wide.dtype)).astype(x.dtype)]

        (result,) = self._trace(rescale, [value, self._vary_scale(value, at)], at)
        self.degrees[result] = wanted
        return result

    def _vary_scale(self, like: Value, at: Op) -> Value:
        """Returns the scale, typed as varying over the same mesh axes as `like`.

        JAX does that by itself only while a `shard_map` is being traced.
        """
        scale, varying = self.scale(), like.aval.mat.varying
        if varying <= scale.aval.mat.varying:
            return scale
        aval = scale.aval.update(manual_axis_type=like.aval.mat)
        self.ops.append(derive(lax.copy_p, lambda x: axes.vary(x, varying), [scale], aval, at))
        return self.ops[-1].results[0]

    def _trace(self, fn: Callable[..., Any], operands: list[Value], at: Op) -> list[Value]:
        """Appends the ops of `fn` on `operands`, and returns its results."""
        ops, results = trace_ops(fn, operands, self.program, at)
        self.ops += ops
        self.has_edits = True
        return results


def _call(op: Op, programs: list[Program], *arrays: Any) -> Sequence[Any]:
    """Runs a call with `programs` as its bodies. The last of `arrays` is the loss scale."""
    *operands, scale = arrays

    def run(program: Program, inputs: Sequence[Any]) -> list[Any]:
        return program.run([*inputs, terms.match_context(scale)][: len(program.inputs)])

    if op.name == "cond":
        return lax.switch(operands[0], [functools.partial(run, x) for x in programs], operands[1:])
    if op.name == "shard_map":
        return control_flow.RULES[op.name](lambda _, x: run(programs[0], x), op, operands)
    return run(programs[0], operands)
