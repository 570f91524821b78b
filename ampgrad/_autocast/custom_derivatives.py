"""Entering functions with custom derivatives. Inlining one would lose its rule.

Each becomes a new custom function. Its rule traces the original rule in fp32, through JAX's own
differentiation, and evaluates that trace in mixed precision.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from ampgrad._jaxpr.control_flow import Evaluate
from ampgrad._jaxpr.steps import Step, Value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    pullback: Any
    perturbed: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    traced_dtypes: tuple[Any, ...] = dataclasses.field(metadata={"static": True})


def custom_jvp(evaluate: Evaluate, step: Step, arrays: list[Any]) -> Sequence[Any]:
    function = jax.custom_jvp(lambda *inputs: evaluate(step.params["call_jaxpr"], inputs))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        perturbed = _perturbed(step, [not isinstance(t, SymbolicZero) for t in tangents])

        def traced_rule(primals: Sequence[Any], directions: list[Any]) -> tuple[Any, Any]:
            original, moving = _original(step, primals, perturbed), [primals[i] for i in perturbed]
            _, changes, results = jax.jvp(original, moving, directions, has_aux=True)
            return results, changes

        dtypes, directions = _dtypes(step.origin.invars), [tangents[i] for i in perturbed]
        (results, changes), _ = _mixed(
            functools.partial(evaluate, tangents=len(directions)),
            traced_rule,
            (primals, directions),
            dtypes + [dtypes[i] for i in perturbed],
        )
        return results, [
            SymbolicZero(jax.typeof(result).to_tangent_aval()) if change is None else change
            for result, change in zip(results, changes, strict=True)
        ]

    function.defjvp(rule, symbolic_zeros=True)
    return function(*arrays)


def custom_vjp(evaluate: Evaluate, step: Step, arrays: list[Any]) -> Sequence[Any]:
    function = jax.custom_vjp(lambda *inputs: evaluate(step.params["call_jaxpr"], inputs))

    def forward(*inputs: Any) -> tuple[Any, _Residuals]:
        perturbed = _perturbed(step, [entry.perturbed for entry in inputs])

        def traced_forward(primals: list[Any]) -> tuple[Any, Any]:
            original = _original(step, primals, perturbed)
            _, pullback, results = jax.vjp(original, *(primals[i] for i in perturbed), has_aux=True)
            return results, pullback

        primals, dtypes = [entry.value for entry in inputs], _dtypes(step.origin.invars)
        (results, pullback), dtypes = _mixed(evaluate, traced_forward, (primals,), dtypes)
        return results, _Residuals(pullback, perturbed, tuple(dtypes[len(results) :]))

    def backward(residuals: _Residuals, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        dense = [
            ad.zeros_like_aval(ct.aval) if isinstance(ct, SymbolicZero) else ct
            for ct in _differentiable(step, cotangents)
        ]
        pairs = zip(_dtypes(step.origin.outvars), dense, strict=True)
        dtypes = [*residuals.traced_dtypes, *(dtype for dtype, ct in pairs if ct is not None)]
        grads, _ = _mixed(evaluate, operator.call, (residuals.pullback, dense), dtypes)
        by_operand = dict(zip(residuals.perturbed, grads, strict=True))
        return tuple(map(by_operand.get, range(len(step.operands))))

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*arrays)


def _perturbed(step: Step, flags: list[bool]) -> tuple[int, ...]:
    return tuple(i for i, flag in enumerate(flags) if flag and step.operands[i].has_derivative)


def _differentiable(step: Step, results: Sequence[Any]) -> list[Any]:
    """`None` in place of each result that has no derivative."""
    pairs = zip(results, step.results, strict=True)
    return [x if value.has_derivative else None for x, value in pairs]


def _original(step: Step, primals: Sequence[Any], perturbed: Sequence[int]) -> Callable[..., Any]:
    """The call as traced, as a function of its perturbed operands alone."""

    def call(*moving: Any) -> tuple[list[Any], list[Any]]:
        replaced = dict(zip(perturbed, moving, strict=True))
        results = step.bind([replaced.get(i, primal) for i, primal in enumerate(primals)])
        return _differentiable(step, results), list(results)

    return call


def _dtypes(atoms: Sequence[Any]) -> list[Any]:
    return [Value.typed(atom.aval).dtype for atom in atoms]


def _mixed(
    evaluate: Evaluate, fn: Callable[..., Any], args: tuple[Any, ...], dtypes: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """The result, and its leaves' traced dtypes. A widened leaf is traced as one of `dtypes`."""

    def as_traced(leaf: Any, dtype: Any) -> Any:
        aval = jax.typeof(leaf)
        return leaf if Value.typed(aval).dtype == dtype else aval.update(dtype=dtype)

    leaves, tree = jax.tree.flatten(args)
    traced = tree.unflatten(as_traced(*pair) for pair in zip(leaves, dtypes, strict=True))
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*traced)
    result = jax.tree.structure(shapes).unflatten(evaluate(closed, leaves))
    return result, _dtypes(closed.jaxpr.outvars)
