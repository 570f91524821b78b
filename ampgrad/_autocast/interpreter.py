"""Evaluates a jaxpr in mixed precision."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util

from ampgrad._autocast import custom_derivatives, matmuls, recompute, regions
from ampgrad._autocast.biases import bias_adds
from ampgrad._autocast.casts import with_casts
from ampgrad._autocast.narrowing import narrowing
from ampgrad._autocast.policy import Policy
from ampgrad._autocast.widening import widened
from ampgrad._base.dataflow import nested_equations
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.primitives import MATMULS
from ampgrad._jaxpr.steps import FP32, Program, Step, Value, flattened, read

_RULES = {
    **control_flow.RULES,
    "custom_jvp_call": custom_derivatives.custom_jvp,
    "custom_vjp_call": custom_derivatives.custom_vjp,
}
# What these save for the backward pass is the user's choice, or they have no backward pass.
_NO_RECOMPUTATION = "remat2", "custom_jvp_call", "custom_vjp_call", "while"


@dataclasses.dataclass(frozen=True)
class Interpreter:
    policy: Policy
    recomputes: bool
    path: regions.Path = ()  # The scopes around the jaxpr, which its own names leave out.
    is_widened: bool = False  # Whether the jaxpr is the body of a widened step.
    is_on_tangents: bool = False  # Whether its inputs may be the tangents of a custom rule.
    checkpoints: recompute.Checkpoints = dataclasses.field(default_factory=dict)

    def evaluate(self, body: Any, arrays: Sequence[Any], tangents: int = 0) -> list[Any]:
        """An fp32 input may arrive in 16 bits. The last `tangents` inputs are tangents.

        Outputs have their traced dtypes, except that a widened body takes and gives fp32.
        """
        program = flattened(body)
        first_tangent = 0 if self.is_on_tangents else len(arrays) - tangents
        on_tangents = _downstream(program.steps, program.inputs[first_tangent:])
        kept = self._mark_regions(program.steps)
        program = widened(program, self.policy, kept, ends=self.is_widened)
        matmuls.ask_for_fp32(program.steps, kept)
        in_fp8 = matmuls.of_dequantized_fp8(program.steps)
        for step in program.steps:
            if step.name in _RULES and self._enters(step, step in in_fp8):
                inside = self._inside(step, step in on_tangents)
                step.rule = functools.partial(_RULES[step.name], inside.evaluate)

        narrow_inputs = {
            value
            for value, array in zip(program.inputs, arrays, strict=True)
            if value.is_fp32 and jax.typeof(array).dtype == self.policy.dtype
        }
        exempt = kept | in_fp8
        narrow = narrowing(program, self.policy, narrow_inputs, exempt, on_tangents)
        products = {} if "add" in self.policy.moved else bias_adds(program, narrow, exempt)
        program = with_casts(program, narrow, narrow_inputs, products, self.policy.dtype)
        return self._run(program, arrays)

    def _run(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        env = program.start(arrays)
        outer_names = source_info_util.current_name_stack()
        units = recompute.grouped(program, self.checkpoints) if self.recomputes else program.steps
        for unit in units:
            unit.run(env, outer_names)
        return [
            lax.convert_element_type(array, FP32)
            if value.is_narrowed or (self.is_widened and value.is_half)
            else array
            for value, array in zip(program.outputs, read(env, program.outputs), strict=True)
        ]

    def _mark_regions(self, steps: list[Step]) -> set[Step]:
        """Returns the steps that are kept in fp32."""
        kept = set()
        for step in steps:
            path = self.path + regions.path_of(step.names)
            if regions.MARK in path or self.is_widened:
                kept.add(step)
            elif self._exempts(step, path):
                kept.add(step)
                # For the report, and for an `autocast` around this one.
                step.names = step.names.extend(regions.MARK)
        return kept

    def _exempts(self, step: Step, path: regions.Path) -> bool:
        policy = self.policy
        if step.name in MATMULS and step.name not in policy.half | policy.following:
            return True
        return any(regions.is_within(path, scope) for scope in policy.fp32_scopes)

    def _enters(self, step: Step, is_in_fp8: bool) -> bool:
        """An elementwise function with a custom rule, such as `softplus`, has nothing to lower."""
        if step.is_widened or step.name != "custom_jvp_call":
            return True
        if not recompute.is_cheap(step):
            return not is_in_fp8
        return any(eqn.primitive.name in self.policy.half for eqn in nested_equations(step.params))

    def _inside(self, step: Step, is_on_tangents: bool) -> "Interpreter":
        path = self.path + regions.path_of(step.names)
        recomputes = self.recomputes and step.name not in _NO_RECOMPUTATION
        return dataclasses.replace(
            self,
            recomputes=recomputes and regions.MARK not in path,
            path=path,
            is_widened=step.is_widened,
            is_on_tangents=is_on_tangents,
        )


def _downstream(steps: list[Step], sources: list[Value]) -> set[Step]:
    values, reached = set(sources), set()
    for step in steps:
        if not values.isdisjoint(step.operands):
            values.update(step.results)
            reached.add(step)
    return reached
