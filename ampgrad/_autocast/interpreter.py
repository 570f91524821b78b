"""Evaluates a jaxpr in mixed precision."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util

from ampgrad._autocast import custom_derivatives, matmuls, recompute, regions, sums
from ampgrad._autocast.biases import bias_adds
from ampgrad._autocast.casts import with_casts
from ampgrad._autocast.narrowing import narrowing
from ampgrad._autocast.policy import Policy
from ampgrad._autocast.survey import Survey
from ampgrad._autocast.widening import widened
from ampgrad._base.dataflow import nested_equations
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.primitives import MATMULS
from ampgrad._jaxpr.steps import FP32, HALF, Program, Step, Value, read

_RULES = {
    **control_flow.RULES,
    "custom_jvp_call": custom_derivatives.custom_jvp,
    "custom_vjp_call": custom_derivatives.custom_vjp,
}
# What these save for the backward pass is the user's choice, or they have no backward pass.
_NO_RECOMPUTATION = "remat2", "custom_jvp_call", "custom_vjp_call", "while"


@dataclasses.dataclass(frozen=True)
class Interpreter:
    survey: Survey
    programs: dict[int, Program]  # Those of the survey that it may be asked for, by their jaxprs.
    recomputes: bool
    path: regions.Path = ()  # The scopes around the jaxpr, which its own names leave out.
    call: Step | None = None  # Whose body it evaluates.
    feeds_layers: bool = False
    is_on_tangents: bool = False  # Whether its inputs may be the tangents of a custom rule.
    checkpoints: recompute.Checkpoints = dataclasses.field(default_factory=dict)

    @property
    def policy(self) -> Policy:
        return self.survey.policy

    @property
    def is_widened(self) -> bool:
        return self.call is not None and self.call.is_widened

    def evaluate(self, body: Any, arrays: Sequence[Any], tangents: int = 0) -> list[Any]:
        """An input may arrive in 16 bits or in fp32. The last `tangents` inputs are tangents.

        Outputs have their traced dtypes, except where the call's results were widened.
        """
        if id(body) not in self.programs:  # A custom rule, which is traced only when it is used.
            survey = Survey(body, self.policy, feeds_layers=self.feeds_layers)
            anew = dataclasses.replace(
                self, survey=survey, programs={id(body): survey.flow.program}
            )
            return anew.evaluate(body, arrays, tangents)
        traced = self.programs[id(body)]
        originals = {dataclasses.replace(step): step for step in traced.steps}
        program = dataclasses.replace(traced, steps=[*originals])
        first_tangent = 0 if self.is_on_tangents else len(arrays) - tangents
        on_tangents = _downstream(program.steps, program.inputs[first_tangent:])
        kept = self._mark_regions(originals)
        wide_inputs = self._arriving(program, arrays, HALF, FP32)
        wide_outputs = self._wide_outputs(program)
        program = widened(program, self.survey, kept, wide_inputs, wide_outputs)
        matmuls.ask_for_fp32(program.steps, kept)
        in_fp8 = matmuls.of_dequantized_fp8(program.steps)
        for step, original in originals.items():
            step.rule = self._rule(step, original, step in in_fp8, step in on_tangents)

        narrow_inputs = self._arriving(program, arrays, [FP32], self.policy.dtype)
        exempt = kept | in_fp8
        narrow = narrowing(program, self.policy, narrow_inputs, exempt, on_tangents)
        products = {} if "add" in self.policy.moved else bias_adds(program, narrow, exempt)
        program = with_casts(program, narrow, narrow_inputs, products, self.policy.dtype)
        results = self._run(sums.with_fan_outs(program), arrays)
        return [
            _typed(array, FP32 if is_wide else value.dtype) if value.is_float else array
            for array, value, is_wide in zip(results, traced.outputs, wide_outputs, strict=True)
        ]

    def _run(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        env = program.start(arrays)
        outer_names = source_info_util.current_name_stack()
        units = recompute.grouped(program, self.checkpoints) if self.recomputes else program.steps
        for unit in units:
            unit.run(env, outer_names)
        return read(env, program.outputs)

    def _arriving(
        self, program: Program, arrays: Sequence[Any], traced: Collection[Any], given: Any
    ) -> set[Value]:
        pairs = zip(program.inputs, arrays, strict=True)
        return {
            x for x, y in pairs if x.is_float and x.dtype in traced and jax.typeof(y).dtype == given
        }

    def _wide_outputs(self, program: Program) -> list[bool]:
        """A custom rule has outputs of its own, and a loop's test has none that are floats."""
        results = self.call.results if self.call and self.call.name in control_flow.RULES else []
        widened = {index for index, x in enumerate(results) if x.is_fp32}
        return [
            x.is_half and (self.is_widened or index in widened)
            for index, x in enumerate(program.outputs)
        ]

    def _rule(self, step: Step, original: Step, is_in_fp8: bool, is_on_tangents: bool) -> Any:
        survey = self.survey
        if step.name in _RULES and self._enters(step, is_in_fp8):
            rule = _RULES[step.name]
            if (
                step.name == "scan"
                and not step.is_widened
                and any(x.is_half for x in step.operands)
            ):
                reused = sums.find_reused(survey.flow, original, survey.learned)
                if reused := {i: j for i, j in reused.items() if step.operands[i].is_half}:
                    rule = functools.partial(sums.scan_with_fp32_tangents, reused)
            return functools.partial(rule, self._inside(step, original, is_on_tangents).evaluate)
        if step.name in self.policy.moved or not any(x.is_half for x in step.operands):
            return None
        if sums.may_repeat(step, survey.learned, survey.meanings.activations):
            return sums.bind_in_fp32 if is_on_tangents else sums.bind_with_fp32_tangents
        return None

    def _mark_regions(self, originals: dict[Step, Step]) -> set[Step]:
        """Returns the steps that are kept in fp32."""
        kept = set()
        for step, original in originals.items():
            path = self.path + regions.path_of(step.names)
            if regions.MARK in path or self.is_widened:
                kept.add(step)
            # The marks are for the report, and for an `autocast` around this one.
            elif self._exempts(step, path):
                kept.add(step)
                step.names = step.names.extend(regions.MARK)
            elif self.survey.is_in_loss(original):
                kept.add(step)
                step.names = step.names.extend(regions.MARK).extend(regions.LOSS_MARK)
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

    def _inside(self, step: Step, original: Step, is_on_tangents: bool) -> "Interpreter":
        path = self.path + regions.path_of(step.names)
        recomputes = self.recomputes and step.name not in _NO_RECOMPUTATION
        jaxprs = (id(body) for body, _ in control_flow.bodies(step))
        return dataclasses.replace(
            self,
            programs=dict(zip(jaxprs, self.survey.flow.bodies[original], strict=True)),
            recomputes=recomputes and regions.MARK not in path,
            path=path,
            call=step,
            feeds_layers=not all(map(self.survey.is_last, original.results)),
            is_on_tangents=is_on_tangents,
        )


def _typed(array: Any, dtype: Any) -> Any:
    return array if jax.typeof(array).dtype == dtype else lax.convert_element_type(array, dtype)


def _downstream(steps: list[Step], sources: list[Value]) -> set[Step]:
    values, reached = set(sources), set()
    for step in steps:
        if not values.isdisjoint(step.operands):
            values.update(step.results)
            reached.add(step)
    return reached
