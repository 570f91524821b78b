"""Evaluates a jaxpr in mixed precision."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util

from ampgrad._autocast import (
    custom_derivatives,
    eight_bit_choice,
    matmuls,
    recompute,
    regions,
    sums,
)
from ampgrad._autocast.biases import find_bias_adds
from ampgrad._autocast.casts import insert_casts
from ampgrad._autocast.narrowing import choose_narrowing
from ampgrad._autocast.policy import Policy
from ampgrad._autocast.survey import Survey
from ampgrad._autocast.widening import widen_program
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.graph import find_reached
from ampgrad._jaxpr.ops import FP32, HALF, Op, Program, Value, read
from ampgrad._jaxpr.primitives import MATMULS

_RULES = {
    **control_flow.RULES,
    "custom_jvp_call": custom_derivatives.run_custom_jvp,
    "custom_vjp_call": custom_derivatives.run_custom_vjp,
}
# What these save for the backward pass is the user's choice, or they have no backward pass.
_NO_RECOMPUTATION = "remat2", "custom_jvp_call", "custom_vjp_call", "while"


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Rewrites and runs the bodies of one call. Each call within gets an interpreter of its own."""

    survey: Survey
    programs: dict[int, Program]  # Those of the survey that it may be asked for, by their jaxprs.
    recomputes: bool
    path: regions.Path = ()  # The scopes around the jaxpr, which its own names leave out.
    call: Op | None = None  # Whose body it evaluates.
    feeds_layers: bool = False
    is_on_tangents: bool = False  # Whether its inputs may be the tangents of a custom rule.
    is_in_rule: bool = False  # Whether a call with a custom derivative is around it.
    checkpoints: recompute.Checkpoints = dataclasses.field(default_factory=dict)

    @property
    def policy(self) -> Policy:
        return self.survey.policy

    @property
    def is_widened(self) -> bool:
        return self.call is not None and self.call.is_widened

    def evaluate(self, body: Any, arrays: Sequence[Any], tangents: int = 0) -> list[Any]:
        """Runs the jaxpr `body` on `arrays` in mixed precision, and returns its outputs.

        An input may arrive in 16 bits or in fp32. The last `tangents` inputs are tangents. Outputs
        have their traced dtypes, except where the call's results were widened.
        """
        if id(body) not in self.programs:  # A custom rule, which is traced only when it is used.
            survey = Survey(body, self.policy, feeds_layers=self.feeds_layers)
            anew = dataclasses.replace(
                self, survey=survey, programs={id(body): survey.flow.program}
            )
            return anew.evaluate(body, arrays, tangents)
        traced = self.programs[id(body)]
        originals = {dataclasses.replace(op): op for op in traced.ops}
        program = dataclasses.replace(traced, ops=[*originals])
        first_tangent = 0 if self.is_on_tangents else len(arrays) - tangents
        given = set(program.inputs[first_tangent:])
        readers = {op for op in program.ops if not given.isdisjoint(op.operands)}
        on_tangents = find_reached(program.ops, readers)
        if self.policy.matmuls or "dot_general" in self.policy.reclassed:
            eight_bit_choice.undo(originals)  # The outer settings choose anew.
        kept = self._mark_regions(originals)
        eight_bit_choice.undo(kept)
        wide_inputs = self._find_recast_inputs(program, arrays, HALF, FP32)
        wide_outputs = self._flag_wide_outputs(program)
        program = widen_program(program, self.survey, kept, wide_inputs, wide_outputs)
        matmuls.ask_for_fp32(program.ops, kept)
        in_fp8 = matmuls.find_fp8_matmuls(program.ops)
        for op, original in originals.items():
            op.rule = self._choose_rule(op, original, op in in_fp8, op in on_tangents)

        narrow_inputs = self._find_recast_inputs(program, arrays, [FP32], self.policy.dtype)
        exempt = kept | in_fp8
        narrow = choose_narrowing(program, self.policy, narrow_inputs, exempt, on_tangents)
        products = {} if "add" in self.policy.reclassed else find_bias_adds(program, narrow, exempt)
        if self.policy.matmuls:
            self._choose_eight_bits(
                {x: y for x, y in originals.items() if x not in exempt}, narrow.ops
            )
        program = insert_casts(program, narrow, narrow_inputs, products, self.policy.dtype)
        results = self._run(sums.insert_fan_outs(program), arrays)
        return [
            _cast(array, FP32 if is_wide else value.dtype) if value.is_float else array
            for array, value, is_wide in zip(results, traced.outputs, wide_outputs, strict=True)
        ]

    def _choose_eight_bits(self, originals: dict[Op, Op], lowered: Collection[Op]) -> None:
        for op, original in originals.items():
            is_half = op in lowered or all(x.is_half for x in op.operands[:2])
            if op.name == "remat2":
                eight_bit_choice.teach_policy(op)
            elif op.name in MATMULS and is_half:
                path = self.path + regions.read_path(op.names)
                eight_bit_choice.narrow_or_mark(op, original, self.survey, path, self.is_in_rule)

    def _run(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        """Runs a rewritten program, with its fp32 stretches under checkpoints if that is on."""
        env = program.make_env(arrays)
        outer_names = source_info_util.current_name_stack()
        units = (
            recompute.gather_stretches(program, self.checkpoints)
            if self.recomputes
            else program.ops
        )
        for unit in units:
            unit.run(env, outer_names)
        return read(env, program.outputs)

    def _find_recast_inputs(
        self, program: Program, arrays: Sequence[Any], traced: Collection[Any], given: Any
    ) -> set[Value]:
        """Returns the inputs that were traced in one of `traced`, but arrive in dtype `given`."""
        pairs = zip(program.inputs, arrays, strict=True)
        return {
            x for x, y in pairs if x.is_float and x.dtype in traced and jax.typeof(y).dtype == given
        }

    def _flag_wide_outputs(self, program: Program) -> list[bool]:
        """Says for each output whether it was traced in 16 bits, but must leave in fp32.

        Only control flow's results match its body's outputs by position. A custom rule has outputs
        of its own, and a loop's test has none that are floats.
        """
        results = self.call.results if self.call and self.call.name in control_flow.RULES else []
        widened = {index for index, x in enumerate(results) if x.is_fp32}
        return [
            x.is_half and (self.is_widened or index in widened)
            for index, x in enumerate(program.outputs)
        ]

    def _choose_rule(self, op: Op, original: Op, is_in_fp8: bool, is_on_tangents: bool) -> Any:
        """Returns the function that runs an op in place of its primitive, or `None`.

        A call gets one that enters its bodies. An op whose derivative would add many terms in 16
        bits gets one that adds them in fp32.
        """
        survey = self.survey
        if op.name in _RULES and self._should_enter(op, is_in_fp8):
            rule = _RULES[op.name]
            if op.name == "scan" and not op.is_widened and any(x.is_half for x in op.operands):
                reused = sums.find_reused(survey.flow, original, survey.learned)
                if reused := {i: j for i, j in reused.items() if op.operands[i].is_half}:
                    rule = functools.partial(sums.scan_with_fp32_tangents, reused)
            return functools.partial(rule, self._enter(op, original, is_on_tangents).evaluate)
        if op.name in self.policy.reclassed or not any(x.is_half for x in op.operands):
            return None
        if sums.may_repeat(op, survey.learned, survey.meanings.activations):
            return sums.bind_in_fp32 if is_on_tangents else sums.bind_with_fp32_tangents
        return None

    def _mark_regions(self, originals: dict[Op, Op]) -> set[Op]:
        """Returns the ops that are kept in fp32, and marks those that lack the scope for it."""
        kept = set()
        for op, original in originals.items():
            path = self.path + regions.read_path(op.names)
            if regions.MARK in path or self.is_widened:
                kept.add(op)
            # The marks are for the report, and for an `autocast` around this one.
            elif self._is_exempt(op, path):
                kept.add(op)
                op.names = op.names.extend(regions.MARK)
            elif self.survey.is_in_loss(original):
                kept.add(op)
                op.names = op.names.extend(regions.MARK).extend(regions.LOSS_MARK)
        return kept

    def _is_exempt(self, op: Op, path: regions.Path) -> bool:
        """Whether the user's `fp32_ops` or `fp32_scopes` keep an op in fp32."""
        policy = self.policy
        if op.name in MATMULS and op.name not in policy.half | policy.following:
            return True
        return any(regions.is_within(path, scope) for scope in policy.fp32_scopes)

    def _should_enter(self, op: Op, is_in_fp8: bool) -> bool:
        """Whether to rewrite a call's body, rather than run it as traced.

        An elementwise function with a custom rule, such as `softplus`, has nothing to lower, and an
        FP8 matmul must keep its form.
        """
        if op.is_widened or op.name != "custom_jvp_call":
            return True
        if not recompute.is_cheap(op):
            return not is_in_fp8
        return not self.policy.half.isdisjoint(op.inner_primitives)

    def _enter(self, op: Op, original: Op, is_on_tangents: bool) -> "Interpreter":
        """Returns the interpreter for the bodies of a call."""
        path = self.path + regions.read_path(op.names)
        recomputes = self.recomputes and op.name not in _NO_RECOMPUTATION
        jaxprs = (id(body) for body, _ in control_flow.list_bodies(op))
        return dataclasses.replace(
            self,
            programs=dict(zip(jaxprs, self.survey.flow.bodies[original], strict=True)),
            recomputes=recomputes and regions.MARK not in path,
            path=path,
            call=op,
            feeds_layers=not all(map(self.survey.is_last, original.results)),
            is_on_tangents=is_on_tangents,
            is_in_rule=self.is_in_rule or op.name.startswith("custom_"),
        )


def _cast(array: Any, dtype: Any) -> Any:
    return array if jax.typeof(array).dtype == dtype else lax.convert_element_type(array, dtype)
