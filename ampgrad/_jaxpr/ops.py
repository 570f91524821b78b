"""A jaxpr as a flat list of steps, with its `jit` calls inlined."""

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
from ampgrad._base.versions import opened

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
    def typed(cls, aval: Any) -> "Value":
        is_array = isinstance(aval, jax.core.ShapedArray)
        return cls(aval, aval.dtype if is_array else None)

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
    def is_quantized(self) -> bool:
        """Whether it holds numbers of 8 bits or fewer."""
        dtype = self.dtype
        return dtype is not None and jnp.issubdtype(dtype, jnp.number) and dtype.itemsize == 1

    @property
    def has_derivative(self) -> bool:
        """Floats do, and so do some extended dtypes, such as Flax's `fp32_max_grad`."""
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
        """With a typical length in place of a symbolic one."""
        lengths = (_SYMBOLIC_LENGTH if jax.export.is_symbolic_dim(n) else n for n in self.shape)
        return math.prod(lengths)


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One operation. `origin` is the equation that it stands for, or that it feeds."""

    primitive: Primitive
    params: dict[str, Any]
    operands: list[Value]
    results: list[Value]
    names: NameStack
    origin: JaxprEqn
    rule: Callable[["Step", list[Any]], Sequence[Any]] | None = None  # Runs in place of `bind`.
    is_widened: bool = False  # Whether it takes and gives fp32 for all that was traced in 16 bits.

    @property
    def name(self) -> str:
        return self.primitive.name

    def bind(self, arrays: Sequence[Any], **changed_params: Any) -> Sequence[Any]:
        params = self.primitive.get_bind_params(self.params | changed_params)
        results = self.primitive.bind(*arrays, **params)
        return results if self.primitive.multiple_results else [results]

    def run(self, env: dict[Value, Any], outer_names: NameStack) -> None:
        self.run_on(read(env, self.operands), env, outer_names)

    def run_on(self, arrays: list[Any], env: dict[Value, Any], outer_names: NameStack) -> None:
        with self.context(outer_names):
            results = self.rule(self, arrays) if self.rule else self.bind(arrays)
        env.update(zip(self.results, results, strict=True))

    @contextlib.contextmanager
    def context(self, outer_names: NameStack) -> Iterator[None]:
        traceback, names = self.origin.source_info.traceback, outer_names + self.names
        with source_info_util.user_context(traceback, name_stack=names), self.origin.ctx.manager:
            yield


@dataclasses.dataclass
class Program:
    inputs: list[Value]
    constants: dict[Value, Any]
    steps: list[Step]
    outputs: list[Value]

    def start(self, arrays: Sequence[Any]) -> dict[Value, Any]:
        """The values that are known before the first step."""
        return self.constants | dict(zip(self.inputs, arrays, strict=True))

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        env, outer_names = self.start(arrays), source_info_util.current_name_stack()
        for step in self.steps:
            step.run(env, outer_names)
        return read(env, self.outputs)


def cast(source: Value, target: Value, user: Step) -> Step:
    is_weak = not target.is_narrowed and target.aval.weak_type
    params = {"new_dtype": target.dtype, "weak_type": is_weak, "sharding": None}
    return Step(lax.convert_element_type_p, params, [source], [target], user.names, user.origin)


def may_collide(step: Step) -> bool:
    """Whether a gather or a scatter may name a row twice. That of a loss's labels does not."""
    *_, batch = step.params["dimension_numbers"]
    lengths = (n for axis, n in enumerate(step.operands[1].shape[:-1]) if axis not in batch)
    return any(n != 1 for n in lengths) and not step.params["unique_indices"]


def read(env: dict[Value, Any], values: Sequence[Value]) -> list[Any]:
    """`env` comes first: a function that layers share is passed each layer's own literals."""
    return [env[x] if x.literal is None or x in env else x.literal for x in values]


def flattened(body: Any) -> Program:
    """Inlining keeps literals visible: `jnp.where`, for one, is a `jit`."""
    program = Program([Value.typed(var.aval) for var in opened(body)[0].invars], {}, [], [])
    program.outputs = inline(program, body, program.inputs, source_info_util.new_name_stack())
    return program


def inline(program: Program, body: Any, inputs: list[Value], names: NameStack) -> list[Value]:
    """Appends the steps of `body` to `program`, and returns the values of its outputs."""
    jaxpr, consts = opened(body)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        values[var] = Value.typed(var.aval)
        program.constants[values[var]] = const

    def lookup(atoms: Sequence[Any]) -> list[Value]:
        return [_literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        operands, eqn_names = lookup(eqn.invars), names + eqn.source_info.name_stack
        name = eqn.primitive.name
        if name in _CALLS and not _places_arrays(eqn.params):
            if name == "jit":  # The label that a profile would show.
                eqn_names = eqn_names.extend(f"jit({eqn.params['name']})")
            results = inline(program, eqn.params[_CALLS[name]], operands, eqn_names)
        else:
            results = [Value.typed(var.aval) for var in eqn.outvars]
            if name in _KEEP_FILL and len(results) == 1 and results[0].is_fp32:
                results[0].fill = operands[0].fill
            program.steps.append(Step(eqn.primitive, eqn.params, operands, results, eqn_names, eqn))
        values.update(zip(eqn.outvars, results, strict=True))
    return lookup(jaxpr.outvars)


def _literal(atom: Literal) -> Value:
    value = Value.typed(atom.aval)
    value.literal = atom.val
    is_real = value.is_fp32 or jnp.issubdtype(value.dtype, jnp.integer)
    if is_real and not value.aval.shape and not is_traced(atom.val):
        value.fill = float(atom.val)
    return value


def _places_arrays(params: dict[str, Any]) -> bool:
    """Whether a `jit` has shardings or layouts of its own, which inlining would lose."""
    shardings = *params.get("in_shardings", ()), *params.get("out_shardings", ())
    layouts = *params.get("in_layouts", ()), *params.get("out_layouts", ())
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings) or any(
        layout is not None for layout in layouts
    )
