"""A `dot_general` that multiplies in 8 bits, as one primitive with wide operands.

It has two more params: the `format`, and the `roles` of its operands. Its derivatives and its
batched form are the same primitive, and it picks its scales only when it is compiled. So a window's
rewrites treat it as any matmul, and micro-batches that run together share one for a gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ampgrad._jaxpr.eight_bit_math import ROLES, WEIGHT, multiply
from ampgrad._jaxpr.graph import find_dependents
from ampgrad._jaxpr.ops import flatten
from ampgrad._sharding import unreduced

dot_p = Primitive("eight_bit_dot")
INT8_DERIVATIVES = "int8 derivatives"  # A `format` in which the matmul itself stays wide.


def redirect(fn: Callable[..., Any], arrays: Sequence[Any], format: str, roles: Any) -> Any:
    """Calls `fn` on two arrays with these `roles`, and runs its `dot_general` in 8 bits."""
    program = flatten(jax.make_jaxpr(fn)(*arrays))
    from_first = find_dependents(program, program.inputs[:1])
    for op in program.ops:
        # An unreduced result asks for no communication, which a scale over its rows would need.
        if op.name == "dot_general" and not op.results[0].aval.sharding.spec.unreduced:
            ordered = roles if op.operands[0] in from_first else roles[::-1]
            op.primitive, op.params = dot_p, op.params | {"format": format, "roles": ordered}
    return program.run(arrays)[0]


def drop_own_params(params: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a `dot_general`."""
    return {name: x for name, x in params.items() if name not in ("format", "roles")}


def _evaluate(lhs: Any, rhs: Any, **params: Any) -> Any:
    if params["format"] == INT8_DERIVATIVES:
        return lax.dot_general_p.bind(lhs, rhs, **drop_own_params(params))
    lhs, rhs = map(unreduced.make_plain, (lhs, rhs))
    return multiply(lhs, rhs, params, params["preferred_element_type"] or lhs.dtype)


@functools.lru_cache(maxsize=256)
def _compile(**params: Any) -> Callable[..., Any]:
    return jax.jit(functools.partial(_evaluate, **params))


def _bind_on_tangent(lhs: Any, rhs: Any, *, format: str, **params: Any) -> Any:
    return dot_p.bind(lhs, rhs, format="int8" if format == INT8_DERIVATIVES else format, **params)


def _transpose(cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    known, roles = int(ad.is_undefined_primal(operands[0])), params["roles"]

    def pull_back(cotangent: Any, other: Any) -> Any:
        def apply(x: Any) -> Any:
            pair = (x, other) if known else (other, x)
            return lax.dot_general_p.bind(*pair, **drop_own_params(params))

        return jax.linear_transpose(apply, _find_primal_type(operands[1 - known].aval))(cotangent)

    (third,) = set(ROLES) - set(roles)
    found = redirect(
        pull_back, (cotangent, operands[known]), params["format"], (third, roles[known])
    )
    return [found, None] if known else [None, found]


def _find_primal_type(aval: Any) -> Any:
    """JAX may give the cotangent's type, which is unreduced where the primal's is reduced."""
    spec = aval.sharding.spec
    if not spec.unreduced:
        return aval
    return aval.update(
        sharding=aval.sharding.update(spec=jax.P(*spec.partitions, reduced=spec.unreduced))
    )


def _batch(mapped: Any, arrays: Any, axes: Any, **params: Any) -> tuple[Any, int | None]:
    if all(axis is None for axis in axes):
        return dot_p.bind(*arrays, **params), None
    arrays, axes = [*arrays], [*axes]
    for side, role in enumerate(params["roles"]):
        if axes[side] is None and role != WEIGHT:  # Or the entries would share a scale.
            arrays[side], axes[side] = _repeat(arrays[side], arrays[1 - side], axes[1 - side]), 0
    rule = batching.fancy_primitive_batchers[lax.dot_general_p]

    def apply(*arrays: Any) -> Any:
        product, axis = rule(mapped, arrays, axes, **drop_own_params(params))
        return jnp.moveaxis(product, axis, 0)

    return redirect(apply, arrays, params["format"], params["roles"]), 0


def _repeat(x: Any, other: Any, axis: int) -> Any:
    """Gives `x` a first axis that is as long as this `axis` of `other`, and sharded like it."""
    sharding = jax.typeof(other).sharding
    names = sharding.spec.partitions[axis], *jax.typeof(x).sharding.spec.partitions
    placed = sharding.update(spec=jax.P(*names)) if names[0] else None
    return lax.broadcast(x, [other.shape[axis]], out_sharding=placed)


dot_p.def_impl(lambda *arrays, **params: _compile(**params)(*arrays))
dot_p.def_effectful_abstract_eval(
    lambda lhs, rhs, **params: lax.dot_general_p.abstract_eval(lhs, rhs, **drop_own_params(params))
)
ad.defjvp(
    dot_p,
    lambda tangent, _, rhs, **params: _bind_on_tangent(tangent, rhs, **params),
    lambda tangent, lhs, _, **params: _bind_on_tangent(lhs, tangent, **params),
)
ad.primitive_transposes[dot_p] = _transpose
batching.fancy_primitive_batchers[dot_p] = _batch
mlir.register_lowering(dot_p, mlir.lower_fun(_evaluate, multiple_results=False))
