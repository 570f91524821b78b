"""Programs whose scans hold programs, and whose checkpoints are inlined."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.steps import Program, Step, Value, flattened, inline

_BARRIER = "optimization_barrier"
_CUSTOM_CALLS = "custom_jvp_call", "custom_vjp_call"


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Loop(Step):
    """A scan. It takes constants, carries and stacks, and gives carries and stacks, in order."""

    body: Program
    constants: int
    carries: int

    def bind(self, arrays: Sequence[Any], **changed_params: Any) -> Sequence[Any]:
        return self.scan(self.body.run, arrays)

    def scan(self, run_body: Callable[[list[Any]], list[Any]], arrays: Sequence[Any]) -> list[Any]:
        constants, carries, stacks = self.split(arrays)

        def body(carries: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = run_body([*constants, *carries, *slices])
            return outputs[: self.carries], outputs[self.carries :]

        settings = {name: self.params[name] for name in ("length", "reverse", "unroll")}
        if stacks:  # JAX takes a symbolic length only from them.
            del settings["length"]
        return [*itertools.chain(*lax.scan(body, carries, stacks, **settings))]

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The constants, the carries and the stacks among the operands, or the body's inputs."""
        first, last = self.constants, self.constants + self.carries
        return [*inputs[:first]], [*inputs[first:last]], [*inputs[last:]]

    def add_constant(self, operand: Value) -> Value:
        """Returns its value in the body."""
        self.operands.insert(0, operand)
        self.body.inputs.insert(0, Value.typed(operand.aval))
        self.constants += 1
        return self.body.inputs[0]

    def add_carry(self, operand: Value, inside: Value, output: Value) -> Value:
        """Returns its last value."""
        self.operands.insert(self.constants + self.carries, operand)
        self.body.inputs.insert(self.constants + self.carries, inside)
        self.body.outputs.insert(self.carries, output)
        self.results.insert(self.carries, Value.typed(operand.aval))
        self.carries += 1
        return self.results[self.carries - 1]


def is_barrier(step: Step) -> bool:
    """Whether each result is its own operand, which the compiler may not look through."""
    return step.name == _BARRIER


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step, and those in the bodies of loops."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from walk(step.body.steps)


def derive(
    primitive: Any, fn: Callable[..., Any], operands: Sequence[Value], aval: Any, at: Step
) -> Step:
    """A step that runs `fn`, with the names of `at`. `primitive` says what kind of work it is."""

    def rule(_: Step, arrays: list[Any]) -> list[Any]:
        return [fn(*arrays)]

    return Step(primitive, {}, [*operands], [Value.typed(aval)], at.names, at.origin, rule)


def alias(source: Value, target: Value, at: Step) -> Step:
    step = derive(lax.copy_p, lambda x: x, [source], target.aval, at)
    return dataclasses.replace(step, results=[target])


def barrier(operands: list[Value], results: list[Value], at: Step) -> Step:
    return Step(lax.optimization_barrier_p, {}, operands, results, at.names, at.origin)


def open_loops(program: Program, *, custom_calls: bool = False) -> Program:
    """A copy in which scans are `Loop`s, and checkpoints are barriers and plain steps.

    With `custom_calls` it inlines those too, which keeps their values but not their derivatives.
    """
    new = Program([*program.inputs], dict(program.constants), [], [])
    renamed: dict[Value, Value] = {}

    def add(step: Step) -> None:
        operands = [renamed.get(x, x) for x in step.operands]
        step = dataclasses.replace(step, operands=operands, results=[*step.results])
        if isinstance(step, Loop):
            step.body = open_loops(step.body, custom_calls=custom_calls)
        elif any(x.dtype is None for x in operands):  # A ref or a token.
            pass
        elif step.name == "scan":
            step = as_loop(step, open_loops(flattened(step.params["jaxpr"])))
            return add(step) if custom_calls else new.steps.append(step)
        elif step.name == "remat2":
            return add_body(step, step.params["jaxpr"], _behind_barrier(step, new))
        elif custom_calls and step.name in _CUSTOM_CALLS:
            return add_body(step, step.params["call_jaxpr"], operands)
        new.steps.append(step)

    def add_body(step: Step, body: Any, operands: list[Value]) -> None:
        inlined = Program([], new.constants, [], [])
        results = inline(inlined, body, operands, step.names)
        for inner in inlined.steps:
            add(inner)
        renamed.update(zip(step.results, (renamed.get(x, x) for x in results), strict=True))

    for step in program.steps:
        add(step)
    new.outputs = [renamed.get(x, x) for x in program.outputs]
    return new


def trace_steps(
    fn: Callable[..., Sequence[Any]], operands: Sequence[Value], program: Program, at: Step
) -> tuple[list[Step], list[Value]]:
    """The steps and the results of `fn` on `operands`. Its constants join those of `program`."""
    with at.origin.ctx.manager:
        closed = jax.make_jaxpr(fn)(*(x.aval for x in operands))
    traced = Program([], {}, [], [])
    traced.outputs = inline(traced, closed, [*operands], source_info_util.new_name_stack())
    traced = open_loops(traced)
    program.constants.update(traced.constants)
    return traced.steps, traced.outputs


def as_loop(step: Step, body: Program) -> Loop:
    carries = control_flow.carries(step)
    settings = {name: step.params[name] for name in ("length", "reverse", "unroll")}
    fields = step.primitive, settings, step.operands, step.results, step.names, step.origin
    return Loop(*fields, body=body, constants=carries.start, carries=len(carries))


def _behind_barrier(step: Step, program: Program) -> list[Value]:
    """A checkpoint's operands, as JAX lowers it: the barrier keeps the recomputation apart."""
    flags = step.params["prevent_cse"]
    flags = [flags] * len(step.operands) if isinstance(flags, bool) else flags
    guarded = itertools.compress(step.operands, flags) if step.params["differentiated"] else ()
    after = {x: Value.typed(x.aval) for x in guarded if x.literal is None and _is_stored(x)}
    if after:
        program.steps.append(barrier([*after], [*after.values()], step))
    return [after.get(x, x) for x in step.operands]


def _is_stored(value: Value) -> bool:
    return value.dtype != jax.dtypes.float0 and not jnp.issubdtype(value.dtype, jax.dtypes.extended)
