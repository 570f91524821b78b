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
from ampgrad._jaxpr.ops import Op, Program, Value, flatten, inline

_BARRIER = "optimization_barrier"
_CUSTOM_CALLS = "custom_jvp_call", "custom_vjp_call"


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Loop(Op):
    """A scan whose body is a `Program`.

    Its operands are `constants` constants, then `carries` carries, then stacks, of which each trip
    reads one slice. Its results are the carries, then stacks.
    """

    body: Program
    constants: int
    carries: int

    def bind(self, arrays: Sequence[Any], **changed_params: Any) -> Sequence[Any]:
        return self.scan(self.body.run, arrays)

    def scan(self, run_body: Callable[[list[Any]], list[Any]], arrays: Sequence[Any]) -> list[Any]:
        """Runs the loop on `arrays`, with `run_body` in place of its own body."""
        constants, carries, stacks = self.split(arrays)

        def body(carries: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = run_body([*constants, *carries, *slices])
            return outputs[: self.carries], outputs[self.carries :]

        settings = {name: self.params[name] for name in ("length", "reverse", "unroll")}
        if stacks:  # JAX takes a symbolic length only from them.
            del settings["length"]
        return [*itertools.chain(*lax.scan(body, carries, stacks, **settings))]

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Splits the operands, or the body's inputs, into constants, carries and stacks."""
        first, last = self.constants, self.constants + self.carries
        return [*inputs[:first]], [*inputs[first:last]], [*inputs[last:]]

    def add_constant(self, operand: Value) -> Value:
        """Passes `operand` to every trip, and returns the value that stands for it in the body."""
        self.operands.insert(0, operand)
        self.body.inputs.insert(0, Value.from_aval(operand.aval))
        self.constants += 1
        return self.body.inputs[0]

    def add_stack(self, operand: Value) -> Value:
        """Passes a slice of `operand` to each trip, and returns the value for it in the body."""
        aval = operand.aval
        sharding = aval.sharding.update(spec=jax.P(*aval.sharding.spec.partitions[1:]))
        self.operands.append(operand)
        self.body.inputs.append(
            Value.from_aval(aval.update(shape=aval.shape[1:], sharding=sharding))
        )
        return self.body.inputs[-1]

    def add_carry(self, operand: Value, inside: Value, output: Value) -> Value:
        """Adds a carry that starts as `operand`, and returns its value after the last trip.

        The body reads it as `inside`, and hands `output` to the next trip.
        """
        self.operands.insert(self.constants + self.carries, operand)
        self.body.inputs.insert(self.constants + self.carries, inside)
        self.body.outputs.insert(self.carries, output)
        self.results.insert(self.carries, Value.from_aval(operand.aval))
        self.carries += 1
        return self.results[self.carries - 1]


def is_barrier(op: Op) -> bool:
    """Whether an op is an optimization barrier: each result is the operand at the same position."""
    return op.name == _BARRIER


def walk(ops: Sequence[Op]) -> Iterator[Op]:
    """Yields each op, and those in the bodies of loops."""
    for op in ops:
        yield op
        if isinstance(op, Loop):
            yield from walk(op.body.ops)


def derive(
    primitive: Any, fn: Callable[..., Any], operands: Sequence[Value], aval: Any, at: Op
) -> Op:
    """Returns a new op that runs `fn` on `operands`, and has one result of the type `aval`.

    It takes its scopes and source line from `at`. `primitive` is never bound: it only tells later
    passes what kind of work this is.
    """

    def rule(_: Op, arrays: list[Any]) -> list[Any]:
        return [fn(*arrays)]

    return Op(primitive, {}, [*operands], [Value.from_aval(aval)], at.names, at.origin, rule)


def make_alias(source: Value, target: Value, at: Op) -> Op:
    """Returns an op that makes `target` as a copy of `source`."""
    op = derive(lax.copy_p, lambda x: x, [source], target.aval, at)
    return dataclasses.replace(op, results=[target])


def make_barrier(operands: list[Value], results: list[Value], at: Op) -> Op:
    """Returns an optimization barrier from `operands` to `results`."""
    return Op(lax.optimization_barrier_p, {}, operands, results, at.names, at.origin)


def open_loops(program: Program, *, custom_calls: bool = False) -> Program:
    """Returns a copy in which scans are `Loop`s, and checkpoints are a barrier and plain ops.

    With `custom_calls`, functions with custom derivatives are inlined too. That keeps their values,
    but loses their rules.
    """
    new = Program([*program.inputs], dict(program.constants), [], [])
    renamed: dict[Value, Value] = {}

    def add(op: Op) -> None:
        operands = [renamed.get(x, x) for x in op.operands]
        op = dataclasses.replace(op, operands=operands, results=[*op.results])
        if isinstance(op, Loop):
            op.body = open_loops(op.body, custom_calls=custom_calls)
        elif any(x.dtype is None for x in operands):  # A ref or a token.
            pass
        elif op.name == "scan":
            op = make_loop(op, open_loops(flatten(op.params["jaxpr"])))
            return add(op) if custom_calls else new.ops.append(op)
        elif op.name == "remat2":
            return add_body(op, op.params["jaxpr"], _add_checkpoint_barrier(op, new))
        elif custom_calls and op.name in _CUSTOM_CALLS:
            return add_body(op, op.params["call_jaxpr"], operands)
        new.ops.append(op)

    def add_body(op: Op, body: Any, operands: list[Value]) -> None:
        inlined = Program([], new.constants, [], [])
        results = inline(inlined, body, operands, op.names)
        for inner in inlined.ops:
            add(inner)
        renamed.update(zip(op.results, (renamed.get(x, x) for x in results), strict=True))

    for op in program.ops:
        add(op)
    new.outputs = [renamed.get(x, x) for x in program.outputs]
    return new


def trace_ops(
    fn: Callable[..., Sequence[Any]], operands: Sequence[Value], program: Program, at: Op
) -> tuple[list[Op], list[Value]]:
    """Traces `fn` on `operands`, and returns its ops and its results.

    Its constants are added to those of `program`. The caller inserts the ops.
    """
    with at.origin.ctx.manager:
        closed = jax.make_jaxpr(fn)(*(x.aval for x in operands))
    traced = Program([], {}, [], [])
    traced.outputs = inline(traced, closed, [*operands], source_info_util.new_name_stack())
    traced = open_loops(traced)
    program.constants.update(traced.constants)
    return traced.ops, traced.outputs


def make_loop(op: Op, body: Program) -> Loop:
    """Returns a scan op as a `Loop` with this `body`."""
    carries = control_flow.locate_carries(op)
    settings = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    fields = op.primitive, settings, op.operands, op.results, op.names, op.origin
    return Loop(*fields, body=body, constants=carries.start, carries=len(carries))


def _add_checkpoint_barrier(op: Op, program: Program) -> list[Value]:
    """Appends the barrier that JAX puts before a checkpoint, and returns the operands behind it.

    The barrier stops the compiler from merging the recomputation with the forward pass.
    """
    flags = op.params["prevent_cse"]
    flags = [flags] * len(op.operands) if isinstance(flags, bool) else flags
    guarded = itertools.compress(op.operands, flags) if op.params["differentiated"] else ()
    after = {x: Value.from_aval(x.aval) for x in guarded if x.literal is None and _is_stored(x)}
    if after:
        program.ops.append(make_barrier([*after], [*after.values()], op))
    return [after.get(x, x) for x in op.operands]


def _is_stored(value: Value) -> bool:
    """Whether `value` is an ordinary array in memory, and not a `float0` or a key."""
    return value.dtype != jax.dtypes.float0 and not jnp.issubdtype(value.dtype, jax.dtypes.extended)
