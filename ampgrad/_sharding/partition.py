"""Runs a function of whole arrays on replicas that each hold a slice of them.

Under a bound axis the compiler no longer does that, and an optimizer that was simply given slices
would take the norm, or the orthogonal factor, of a slice. So the function is traced for the whole
arrays, and each operation is then run on slices if that gives the same result. Any other gets its
operands gathered, which is slower but never wrong.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from ampgrad._base import axes, versions
from ampgrad._base.trees import Tree

_ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "atan2", "bitcast_convert_type", "cbrt", "ceil", "clamp"),
    *("complex", "conj", "convert_element_type", "copy", "div", "eq", "exp", "exp2", "expm1"),
    *("floor", "ge", "gt", "imag", "integer_pow", "is_finite", "le", "log", "log1p", "logistic"),
    *("lt", "max", "min", "mul", "ne", "neg", "not", "or", "pow", "real", "reduce_precision"),
    *("rem", "reshard", "round", "rsqrt", "select_n", "sharding_constraint", "shift_left", "sign"),
    *("shift_right_arithmetic", "shift_right_logical", "sqrt", "square", "stop_gradient", "sub"),
    *("sharding_fence", "tanh", "xor"),
}
_REDUCTIONS = {"reduce", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"}
_ONE_BY_ONE = {"device_put", "optimization_barrier"}
_COLLECTIVES = {"pmax", "pmin", "psum", "psum_invariant"}
_CALLS = {"closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "jit": "jaxpr"}
_BY_SHARES = "by_shares."  # Begins the name of a `jit` that `map_shares` has made.

# The partitioner whose function is being traced.
_RUNNING: Any = jax.make_user_context(None)


class Slice(NamedTuple):
    """This replica's part of an array that is split along `axis`; with `None`, all of it."""

    array: Any
    axis: int | None = None


Slices = list[Slice]


def is_slice(node: Any) -> bool:
    return isinstance(node, Slice)


def resplit(names: axes.Axes, given: Slice, axis: int | None) -> Any:
    """Returns this replica's part of the same array, split along `axis` instead."""
    array = given.array
    if given.axis == axis:
        return array
    if given.axis is not None and axis is not None:
        varying = axes.vary(array, axes.find_tracked(names))
        return lax.all_to_all(varying, names, axis, given.axis, tiled=True)
    if given.axis is not None:
        array = axes.all_gather(array, names, axis=given.axis, tiled=True)
    if axis is None:
        return array
    size = array.shape[axis] // axes.get_size(names)
    return lax.dynamic_slice_in_dim(array, lax.axis_index(names) * size, size, axis)


def run(names: axes.Axes, fn: Callable[..., Tree], *args: Tree) -> Tree:
    """Returns `fn(*args)`, where each leaf of the arguments and of the result is a `Slice`."""
    given, structure = jax.tree.flatten(args, is_leaf=is_slice)
    given = [Slice(jnp.asarray(x.array), x.axis) for x in given]
    types = jax.make_jaxpr(lambda: [resplit(names, x, None) for x in given])().out_avals
    partitioner = _Partitioner(names, axes.find_tracked(names))
    with _RUNNING(partitioner):
        traced, results = jax.make_jaxpr(fn, return_shape=True)(*structure.unflatten(types))
    given = [Slice(_forbid_derivative(x.array), x.axis) for x in given]
    jax.tree.map(_forbid_derivative, traced.consts)
    return jax.tree.structure(results).unflatten(partitioner.evaluate(traced, given))


def count_shares() -> int:
    """Returns over how many replicas `run` splits the function that is being traced."""
    return axes.get_size(_RUNNING.value.names) if _RUNNING.value else 1


def map_shares(fn: Callable[[Tree, Tree], Tree], shared: Tree, stacks: Tree) -> Tree:
    """Returns `fn(shared, stacks)`, of which each replica in `run` computes only its share.

    `fn` must treat the entries along the first axis of `stacks` and of its results apart.
    """
    if count_shares() == 1:
        return fn(shared, stacks)
    leaves, structure = jax.tree.flatten((shared, stacks))

    def on_leaves(*leaves: Any) -> Tree:
        return fn(*structure.unflatten(leaves))

    mapped = _RUNNING.value.mapped
    on_leaves.__name__ = f"{_BY_SHARES}{len(mapped)}"
    mapped[on_leaves.__name__] = on_leaves, len(jax.tree.leaves(shared))
    return jax.jit(on_leaves)(*leaves)


@jax.custom_jvp
def _forbid_derivative(x: Any) -> Any:
    """Returns `x` unchanged, and raises if it is differentiated."""
    return x


@_forbid_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise ValueError("A step with shard_state=True cannot be differentiated. Leave that out.")


@dataclasses.dataclass(eq=False)
class _Partitioner:
    """Runs the jaxpr of whole arrays on slices, which are split over the mesh axes `names`."""

    names: axes.Axes
    tracked: Any  # Those over which a slice must be typed as varying.
    # The functions of `map_shares` by name, each with the number of its shared arguments.
    mapped: dict[str, tuple[Callable[..., Tree], int]] = dataclasses.field(default_factory=dict)

    def evaluate(self, body: Any, given: Sequence[Slice]) -> Slices:
        jaxpr, consts = versions.split_body(body)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(Slice, consts), *given]))  # noqa: B905

        def read(variables: Sequence[Any]) -> Slices:
            return [Slice(x.val) if isinstance(x, Literal) else known[x] for x in variables]

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                results = self._run_equation(eqn, read(eqn.invars))
                for variable, x in zip(eqn.outvars, results, strict=True):
                    known[variable] = Slice(self._fit(x, x.axis, variable), x.axis)
        return read(jaxpr.outvars)

    def _fit(self, given: Slice, axis: int | None, variable: Any) -> Any:
        """Returns the array split along `axis`, and as varying as `variable` was when traced."""
        array = resplit(self.names, given, axis)
        if not (self.tracked and hasattr(variable.aval, "mat")):
            return array
        return axes.vary(
            array, {*variable.aval.mat.varying, *(() if axis is None else self.tracked)}
        )

    def _fit_all(self, given: Any, split: Any, variables: Any) -> list[Any]:
        return list(itertools.starmap(self._fit, zip(given, split, variables, strict=True)))

    def _run_equation(self, eqn: JaxprEqn, operands: Slices) -> Slices:
        """Runs one equation on slices if that gives the same result, and else on whole arrays."""
        name, split = eqn.primitive.name, [x.axis for x in operands if x.axis is not None]
        if name == "jit" and eqn.params["name"] in self.mapped:
            return self._run_shares(eqn, operands)
        if split:
            is_own = name in _COLLECTIVES and not set(self.names).isdisjoint(eqn.params["axes"])
            if name in _CALLS:
                return self.evaluate(eqn.params[_CALLS[name]], operands)
            if name == "pvary":  # `evaluate` does that.
                return operands
            if name == "cond":
                return self._run_cond(eqn, operands)
            if name == "while" and not eqn.params["cond_jaxpr"].out_avals[0].shape:  # Or vmapped.
                return self._run_while(eqn, operands)
            if name in _ONE_BY_ONE | _COLLECTIVES and not is_own:
                results = _bind(eqn, [x.array for x in operands])
                return [Slice(new, x.axis) for new, x in zip(results, operands, strict=True)]
            axis = collections.Counter(split).most_common(1)[0][0]
            if len(eqn.outvars) == 1 and (result := self._try_on_slices(eqn, operands, axis)):
                return [result]
        wholes = self._fit_all(operands, [None] * len(operands), eqn.invars)
        return list(map(Slice, _bind(eqn, wholes)))

    def _try_on_slices(self, eqn: JaxprEqn, operands: Slices, axis: int) -> Slice | None:
        """Runs an equation on slices along `axis`, or returns `None` if it needs whole arrays."""
        name, params, count = eqn.primitive.name, eqn.params, axes.get_size(self.names)
        before, after = _read_shape(eqn.invars[0]), _read_shape(eqn.outvars[0])

        def bind(new_axis: int | None, **changed: Any) -> Slice:
            # An operand that is broadcast along the axis, as a scalar is, stays whole.
            arrays = [
                resplit(self.names, x, axis if _read_shape(variable)[axis:][:1] > (1,) else None)
                for x, variable in zip(operands, eqn.invars, strict=True)
            ]
            (array,) = _bind(eqn, [axes.vary(x, self.tracked) for x in arrays], **changed)
            return Slice(array, new_axis)

        def divide(shape: Sequence[int], axis: int) -> tuple[int, ...]:
            return *shape[:axis], shape[axis] // count, *shape[axis + 1 :]

        if name in _ELEMENTWISE and max(len(_read_shape(x)) for x in eqn.invars) == len(after):
            return bind(axis)
        if name in _REDUCTIONS:
            reduced = params["dimensions" if name == "reduce" else "axes"]
            if axis not in reduced:
                return bind(axis - sum(other < axis for other in reduced))
            if name == "reduce_sum":
                return Slice(axes.psum(bind(None).array, self.names))
            if name != "reduce":
                partials = axes.all_gather(bind(None).array, self.names)
                return Slice(*_bind(eqn, [partials], axes=(0,)))
        if name == "broadcast_in_dim":
            new_axis = int(params["broadcast_dimensions"][axis])
            return bind(new_axis, shape=divide(after, new_axis))
        if name == "transpose":
            return bind(list(params["permutation"]).index(axis))
        if name == "squeeze":
            return bind(axis - sum(other < axis for other in params["dimensions"]))
        if name == "reshape" and params["dimensions"] is None:
            for new_axis, size in enumerate(after):
                if math.prod(after[:new_axis]) == math.prod(before[:axis]) and size % count == 0:
                    return bind(new_axis, new_sizes=divide(after, new_axis))
        if name == "concatenate" and axis != params["dimension"]:
            return bind(axis)
        if name == "pad" and not any(params["padding_config"][axis]):
            return bind(axis)
        if name == "slice" and before[axis] == after[axis]:
            return bind(axis, limit_indices=divide(params["limit_indices"], axis))
        return None

    def _run_shares(self, eqn: JaxprEqn, operands: Slices) -> Slices:
        """Runs a function of `map_shares` on this replica's entries, and sends back the results.

        Each goes where the operand of its shape was, or else where the operands' entries were.
        """
        fn, shared = self.mapped[eqn.params["name"]]
        arrays = [resplit(self.names, x, None) for x in operands[:shared]]
        arrays += (axes.vary(resplit(self.names, x, 0), self.tracked) for x in operands[shared:])
        homes = {_read_shape(y): x.axis for x, y in zip(operands, eqn.invars, strict=True)}
        count, results = axes.get_size(self.names), []
        for array, variable in zip(jax.tree.leaves(fn(*arrays)), eqn.outvars, strict=True):
            shape, first = _read_shape(variable), int(0 not in homes.values())
            fitting = (axis for axis, n in enumerate(shape) if axis >= first and n % count == 0)
            axis = homes.get(shape, next(fitting, None))
            results.append(Slice(resplit(self.names, Slice(array, 0), axis), axis))
        return results

    def _run_cond(self, eqn: JaxprEqn, operands: Slices) -> Slices:
        """Runs a `cond`, with each result split along the same axis in all branches."""
        index, *given = operands
        branches = [self._trace_branch(branch, given) for branch in eqn.params["branches"]]
        agreed = [
            next((axis for axis in found if axis is not None), None)
            for found in zip(*(split for _, split in branches), strict=True)
        ]
        functions = [
            functools.partial(self._run_branch, eqn, *branch, agreed) for branch in branches
        ]
        results = lax.switch(index.array, functions, *(x.array for x in given))
        return list(map(Slice, results, agreed))

    def _run_while(self, eqn: JaxprEqn, operands: Slices) -> Slices:
        """Runs a `while`, with each carry split as it was at the start."""
        tested, captured = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        carry = operands[tested + captured :]
        split = [x.axis for x in carry]

        def test(arrays: list[Any]) -> Any:
            given = [*operands[:tested], *map(Slice, arrays, split)]
            return self.evaluate(eqn.params["cond_jaxpr"], given)[0].array

        def body(arrays: list[Any]) -> list[Any]:
            given = [*operands[tested : tested + captured], *map(Slice, arrays, split)]
            results = self.evaluate(eqn.params["body_jaxpr"], given)
            return self._fit_all(results, split, eqn.outvars)

        first = self._fit_all(carry, split, eqn.outvars)
        return list(map(Slice, lax.while_loop(test, body, first), split))

    def _trace_branch(self, body: Any, given: Slices) -> tuple[Any, list[int | None]]:
        """Traces a branch on slices, and returns its jaxpr and the split axes of its results."""
        split = []

        def run_on_slices(*arrays: Any) -> list[Any]:
            results = self.evaluate(body, list(map(Slice, arrays, (x.axis for x in given))))
            split.extend(x.axis for x in results)
            return [x.array for x in results]

        return jax.make_jaxpr(run_on_slices)(*(x.array for x in given)), split

    def _run_branch(
        self, eqn: Any, traced: Any, split: Any, wanted: Any, *arrays: Any
    ) -> list[Any]:
        """Runs a traced branch, and splits its results along the `wanted` axes."""
        results = map(Slice, jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *arrays), split)
        return self._fit_all(results, wanted, eqn.outvars)


def _bind(eqn: JaxprEqn, arrays: Sequence[Any], **changed: Any) -> list[Any]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params | changed))
    return results if eqn.primitive.multiple_results else [results]


def _read_shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())
