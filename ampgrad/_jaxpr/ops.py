"""A jaxpr as a flat list of operations, or ops, with its `jit` calls inlined."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.extend.source_info_util import NameStack

from ampgrad._base.arguments import is_traced
from ampgrad._base.dataflow import walk_bodies
from ampgrad._base.versions import split_body

FP32 = np.dtype(np.float32)
HALF = np.dtype(jnp.bfloat16), np.dtype(jnp.float16)

# Plain calls, and the parameter that holds each one's body.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat_opt": "fwd_jaxpr"}
_KEEP_FILL = {"broadcast_in_dim", "convert_element_type", "pvary", "reshape", "stop_gradient"}
_SYMBOLIC_LENGTH = 128


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in a program. Its dtype may be narrower than that of `aval`, the traced type."""

    aval: Any
    dtype: Any
    literal: Any = None
    fill: float | None = None  # The number that every element is known to hold.

    @classmethod
    def from_aval(cls, aval: Any) -> "Value":
        """Returns a new value of this type. A ref or a token gets no dtype."""
        is_array = isinstance(aval, jax.core.ShapedArray)
        return cls(aval, aval.dtype if is_array else None)

    def make_fp32_twin(self) -> "Value":
        """Returns a new value of the same shape and sharding, in fp32."""
        return Value.from_aval(self.aval.update(dtype=FP32, weak_type=False))

    @property
    def is_fp32(self) -> bool:
        return self.dtype is not None and self.dtype == FP32

    @property
    def is_half(self) -> bool:
        return self.dtype is not None and self.dtype in HALF

    @property
    def is_mask(self) -> bool:
        return self.dtype is not None and self.dtype == np.bool_

    @property
    def is_key(self) -> bool:
        return self.dtype is not None and jnp.issubdtype(self.dtype, jax.dtypes.prng_key)

    @property
    def is_quantized(self) -> bool:
        """Whether it holds numbers of 8 bits or fewer."""
        dtype = self.dtype
        return dtype is not None and jnp.issubdtype(dtype, jnp.number) and dtype.itemsize == 1

    @property
    def has_derivative(self) -> bool:
        """Whether it can have a tangent, as floats and Flax's `fp32_max_grad` can."""
        return self.dtype is not None and self.aval.to_tangent_aval().dtype != jax.dtypes.float0

    @property
    def is_narrowed(self) -> bool:
        return self.dtype is not None and self.dtype != self.aval.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and jnp.issubdtype(self.dtype, jnp.inexact)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        """The number of elements, with a typical length in place of a symbolic one."""
        lengths = (_SYMBOLIC_LENGTH if jax.export.is_symbolic_dim(n) else n for n in self.shape)
        return math.prod(lengths)


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """One operation of a program.

    `names` holds the named scopes around it. `origin` is the traced equation that it stands for or,
    if a rewrite added it, the one that it serves.
    """

    primitive: Primitive
    params: dict[str, Any]
    operands: list[Value]
    results: list[Value]
    names: NameStack
    origin: JaxprEqn
    rule: Callable[["Op", list[Any]], Sequence[Any]] | None = None  # Runs in place of `bind`.
    is_widened: bool = False  # Whether it takes and gives fp32 for all that was traced in 16 bits.

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def inner_primitives(self) -> set[str]:
        """The names of the primitives in its bodies, at any depth."""
        return {eqn.primitive.name for eqn in walk_bodies(self.params)}

    def bind(self, arrays: Sequence[Any], **changed_params: Any) -> Sequence[Any]:
        """Applies the primitive to `arrays`, with any params changed, and returns its results."""
        params = self.primitive.get_bind_params(self.params | changed_params)
        results = self.primitive.bind(*arrays, **params)
        return results if self.primitive.multiple_results else [results]

    def run(self, env: dict[Value, Any], outer_names: NameStack) -> None:
        """Reads the operands from `env`, runs the op, and stores its results there."""
        self.run_on(read(env, self.operands), env, outer_names)

    def run_on(self, arrays: list[Any], env: dict[Value, Any], outer_names: NameStack) -> None:
        """Runs the op on `arrays`, and stores its results in `env`."""
        with self.restore_context(outer_names):
            results = self.rule(self, arrays) if self.rule else self.bind(arrays)
        env.update(zip(self.results, results, strict=True))

    @contextlib.contextmanager
    def restore_context(self, outer_names: NameStack) -> Iterator[None]:
        """Enters the scopes, the source line and the settings under which the op was traced."""
        traceback, names = self.origin.source_info.traceback, outer_names + self.names
        with source_info_util.user_context(traceback, name_stack=names), self.origin.ctx.manager:
            yield


@dataclasses.dataclass
class Program:
    """Ops in the order in which they run, with the values that enter and leave them."""

    inputs: list[Value]
    constants: dict[Value, Any]
    ops: list[Op]
    outputs: list[Value]

    def make_env(self, arrays: Sequence[Any]) -> dict[Value, Any]:
        """Maps the constants and the inputs to their arrays, as they are before the first op."""
        return self.constants | dict(zip(self.inputs, arrays, strict=True))

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        env, outer_names = self.make_env(arrays), source_info_util.current_name_stack()
        for op in self.ops:
            op.run(env, outer_names)
        return read(env, self.outputs)


def make_cast(source: Value, target: Value, user: Op) -> Op:
    """Returns an op that converts `source` to `target`, in the scopes of the op that needs it."""
    is_weak = not target.is_narrowed and target.aval.weak_type
    params = {"new_dtype": target.dtype, "weak_type": is_weak, "sharding": None}
    return Op(lax.convert_element_type_p, params, [source], [target], user.names, user.origin)


def may_collide(op: Op) -> bool:
    """Whether a gather or a scatter may index one row twice. Picking a loss's labels does not."""
    *_, batch = op.params["dimension_numbers"]
    lengths = (n for axis, n in enumerate(op.operands[1].shape[:-1]) if axis not in batch)
    return any(n != 1 for n in lengths) and not op.params["unique_indices"]


def read(env: dict[Value, Any], values: Sequence[Value]) -> list[Any]:
    """Returns the array of each value: from `env`, or else its literal.

    `env` comes first because layers may share one function, which is passed each layer's own
    literals.
    """
    return [env[x] if x.literal is None or x in env else x.literal for x in values]


def flatten(body: Any) -> Program:
    """Converts a jaxpr to a `Program`, and inlines its `jit` calls.

    That keeps literals visible to the ops that use them: `jnp.where`, for one, is a `jit`.
    """
    program = Program([Value.from_aval(var.aval) for var in split_body(body)[0].invars], {}, [], [])
    program.outputs = inline(program, body, program.inputs, source_info_util.new_name_stack())
    return program


def inline(program: Program, body: Any, inputs: list[Value], names: NameStack) -> list[Value]:
    """Appends the ops of `body` to `program`, and returns the values of its outputs."""
    jaxpr, consts = split_body(body)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        values[var] = Value.from_aval(var.aval)
        program.constants[values[var]] = const

    def lookup(atoms: Sequence[Any]) -> list[Value]:
        return [
            _convert_literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms
        ]

    for eqn in jaxpr.eqns:
        operands, eqn_names = lookup(eqn.invars), names + eqn.source_info.name_stack
        name = eqn.primitive.name
        if name in _CALLS and not _has_placement(eqn.params):
            if name == "jit":  # The label that a profile would show.
                eqn_names = eqn_names.extend(f"jit({eqn.params['name']})")
            results = inline(program, eqn.params[_CALLS[name]], operands, eqn_names)
        else:
            results = [Value.from_aval(var.aval) for var in eqn.outvars]
            if name in _KEEP_FILL and len(results) == 1 and results[0].is_fp32:
                results[0].fill = operands[0].fill
            program.ops.append(Op(eqn.primitive, eqn.params, operands, results, eqn_names, eqn))
        values.update(zip(eqn.outvars, results, strict=True))
    return lookup(jaxpr.outvars)


def _convert_literal(atom: Literal) -> Value:
    """Returns the value for a jaxpr's literal, with its `fill` if it is a known scalar."""
    value = Value.from_aval(atom.aval)
    value.literal = atom.val
    is_real = value.is_fp32 or jnp.issubdtype(value.dtype, jnp.integer)
    if is_real and not value.aval.shape and not is_traced(atom.val):
        value.fill = float(atom.val)
    return value


def _has_placement(params: dict[str, Any]) -> bool:
    """Whether a `jit` has shardings or layouts of its own, which inlining would lose."""
    shardings = *params.get("in_shardings", ()), *params.get("out_shardings", ())
    layouts = *params.get("in_layouts", ()), *params.get("out_layouts", ())
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings) or any(
        layout is not None for layout in layouts
    )
