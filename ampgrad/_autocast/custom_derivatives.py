"""Runs functions with custom derivatives in mixed precision. Inlining one would lose its rule.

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
from ampgrad._jaxpr.ops import Op, Value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    """What the forward pass of a `custom_vjp` saves for its backward pass."""

    pullback: Any
    perturbed: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    traced_dtypes: tuple[Any, ...] = dataclasses.field(metadata={"static": True})


def run_custom_jvp(evaluate: Evaluate, op: Op, arrays: list[Any]) -> Sequence[Any]:
    """Runs a `custom_jvp` call, with both its body and its rule going through `evaluate`."""
    function = jax.custom_jvp(lambda *inputs: evaluate(op.params["call_jaxpr"], inputs))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        perturbed = _find_perturbed(op, [not isinstance(t, SymbolicZero) for t in tangents])

        def traced_rule(primals: Sequence[Any], directions: list[Any]) -> tuple[Any, Any]:
            original, moving = (
                _restrict_call(op, primals, perturbed),
                [primals[i] for i in perturbed],
            )
            _, changes, results = jax.jvp(original, moving, directions, has_aux=True)
            return results, changes

        dtypes, directions = _list_dtypes(op.origin.invars), [tangents[i] for i in perturbed]
        (results, changes), _ = _trace_and_evaluate(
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


def run_custom_vjp(evaluate: Evaluate, op: Op, arrays: list[Any]) -> Sequence[Any]:
    """Runs a `custom_vjp` call, with its body and both its passes going through `evaluate`."""
    function = jax.custom_vjp(lambda *inputs: evaluate(op.params["call_jaxpr"], inputs))

    def forward(*inputs: Any) -> tuple[Any, _Residuals]:
        perturbed = _find_perturbed(op, [entry.perturbed for entry in inputs])

        def traced_forward(primals: list[Any]) -> tuple[Any, Any]:
            original = _restrict_call(op, primals, perturbed)
            _, pullback, results = jax.vjp(original, *(primals[i] for i in perturbed), has_aux=True)
            return results, pullback

        primals, dtypes = [entry.value for entry in inputs], _list_dtypes(op.origin.invars)
        (results, pullback), dtypes = _trace_and_evaluate(
            evaluate, traced_forward, (primals,), dtypes
        )
        return results, _Residuals(pullback, perturbed, tuple(dtypes[len(results) :]))

    def backward(residuals: _Residuals, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        dense = [
            ad.zeros_like_aval(ct.aval) if isinstance(ct, SymbolicZero) else ct
            for ct in _keep_differentiable(op, cotangents)
        ]
        pairs = zip(_list_dtypes(op.origin.outvars), dense, strict=True)
        dtypes = [*residuals.traced_dtypes, *(dtype for dtype, ct in pairs if ct is not None)]
        grads, _ = _trace_and_evaluate(evaluate, operator.call, (residuals.pullback, dense), dtypes)
        by_operand = dict(zip(residuals.perturbed, grads, strict=True))
        return tuple(map(by_operand.get, range(len(op.operands))))

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*arrays)


def _find_perturbed(op: Op, flags: list[bool]) -> tuple[int, ...]:
    """Returns the positions of the flagged operands that can have a derivative."""
    return tuple(i for i, flag in enumerate(flags) if flag and op.operands[i].has_derivative)


def _keep_differentiable(op: Op, results: Sequence[Any]) -> list[Any]:
    """Returns `results`, with `None` in place of each that has no derivative."""
    pairs = zip(results, op.results, strict=True)
    return [x if value.has_derivative else None for x, value in pairs]


def _restrict_call(op: Op, primals: Sequence[Any], perturbed: Sequence[int]) -> Callable[..., Any]:
    """Returns the call as it was traced, as a function of its perturbed operands alone.

    That function gives the differentiable results, and then all of them as auxiliary data.
    """

    def call(*moving: Any) -> tuple[list[Any], list[Any]]:
        replaced = dict(zip(perturbed, moving, strict=True))
        results = op.bind([replaced.get(i, primal) for i, primal in enumerate(primals)])
        return _keep_differentiable(op, results), list(results)

    return call


def _list_dtypes(atoms: Sequence[Any]) -> list[Any]:
    return [Value.from_aval(atom.aval).dtype for atom in atoms]


def _trace_and_evaluate(
    evaluate: Evaluate, fn: Callable[..., Any], args: tuple[Any, ...], dtypes: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Traces `fn` as if the leaves of `args` had these `dtypes`, and evaluates it on `args`.

    A leaf may have been widened since the model was traced, and the rule expects its old dtype.
    Returns the result, and the traced dtypes of its leaves.
    """

    def restore_dtype(leaf: Any, dtype: Any) -> Any:
        aval = jax.typeof(leaf)
        return leaf if Value.from_aval(aval).dtype == dtype else aval.update(dtype=dtype)

    leaves, tree = jax.tree.flatten(args)
    traced = tree.unflatten(restore_dtype(*pair) for pair in zip(leaves, dtypes, strict=True))
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*traced)
    result = jax.tree.structure(shapes).unflatten(evaluate(closed, leaves))
    return result, _list_dtypes(closed.jaxpr.outvars)
