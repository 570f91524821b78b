"""Runs a function conditionally, in the form that suits the platform that is compiled for.

`branch` is for work that is usually left out. It is a loop of zero or one trips, which updates its
carry in place, so a shut gate touches no memory.

`select` is for work that is usually done. A GPU or TPU always does it and then selects, which fuses
into the work's own pass over memory. Nothing fuses across a loop, and the host waits for its test.
On the CPU a selection copies the state, so there it is that loop too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.core
import jax.custom_batching
import jax.numpy as jnp
from jax import lax

from ampgrad._base import axes, dataflow, dtypes, trees
from ampgrad._base.arguments import is_traced

Carry = TypeVar("Carry")
Arrays = list[jax.Array]

STAGE = "stage"  # The scope by which a traced program shows a call of `stage`.


@dataclasses.dataclass(frozen=True, eq=False)
class _Body:
    jaxpr: Any
    suspects: int  # So many of the first leaves may be NaN when the gate is shut.

    def __call__(self, captured: Arrays, carry: Arrays) -> Arrays:
        return jax.core.eval_jaxpr(self.jaxpr, (), *captured, *carry)

    def zero_suspects(self, is_open: jax.Array, carry: Arrays) -> Arrays:
        """Returns `carry`, with zeros for the leaves that may be NaN if the gate is shut."""
        return [*trees.zero_unless(is_open, carry[: self.suspects]), *carry[self.suspects :]]


Form = Callable[[_Body, jax.Array, Arrays, Arrays], Arrays]


class _Forms(NamedTuple):
    cpu: Form
    accelerator: Form
    differentiable: Form


def branch(
    is_open: Any, body: Callable[[Carry], Carry], carry: Carry, *, as_cond: bool = False
) -> Carry:
    """Returns `body(carry) if is_open else carry`, with the types of `carry`.

    If `body` holds a collective, `is_open` must be equal on every replica that takes part.

    `as_cond` spares an accelerator the loop's second wait when the gate opens. But XLA copies the
    carry of a shut `lax.cond`, unless `body` overwrites each leaf in the pass that last reads it.
    """
    forms = _Forms(_run_cpu_loop, _run_cond if as_cond else _run_loop, _run_differentiable_cond)
    return _run_gated(forms, is_open, body, carry)


def select(
    is_open: Any, body: Callable[[Any], Any], carry: tuple[Any, ...], *, always_run: bool = False
) -> Any:
    """Returns what `branch` does, but may run `body` and discard the result.

    With `always_run`, it does so on the CPU too. `carry[0]` may be NaN when the gate is shut.
    """
    forms = _Forms(
        _run_select if always_run else _run_cpu_loop, _run_select, _run_differentiable_select
    )
    return _run_gated(forms, is_open, body, carry, suspects=len(jax.tree.leaves(carry[0])))


@jax.named_scope(STAGE)
def stage(tree: Carry) -> Carry:
    """Has the CPU compute each leaf in a pass of its own. Elsewhere that would prevent fusion."""
    barriers = functools.partial(jax.tree.map, lax.optimization_barrier)
    return lax.platform_dependent(tree, cpu=barriers, default=lambda tree: tree)


def _run_gated(
    forms: _Forms, is_open: Any, body: Callable[[Carry], Carry], carry: Carry, suspects: int = 0
) -> Carry:
    """Traces `body` once, and runs it behind `is_open` in whichever of `forms` applies."""
    if not is_traced(is_open):
        return trees.cast_like(body(carry), carry) if is_open else carry

    leaves, structure = jax.tree.flatten(carry)

    @jax.jit  # One equation, so the body is traced once however many forms and gates hold it.
    def run_body(*leaves: jax.Array) -> Arrays:
        before = structure.unflatten(leaves)
        return jax.tree.leaves(trees.cast_like(body(before), before))

    # Inside shard_map, the carry must enter as varying as it can leave.
    leaves = [axes.vary(jnp.asarray(leaf), axes.get_varying(is_open)) for leaf in leaves]
    while True:
        traced: Any = jax.make_jaxpr(run_body)(*leaves)
        wider = [
            axes.vary(leaf, result.mat.varying)
            for leaf, result in zip(leaves, traced.out_avals, strict=True)
        ]
        if all(new is old for new, old in zip(wider, leaves, strict=True)):
            break
        leaves = wider
    # A jaxpr may hold on to the tracers that it captured, and the derivative's rule outlives them.
    captured, evaluate = list(traced.consts), functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    run = _Body(jax.make_jaxpr(evaluate)(captured, *leaves).jaxpr, suspects)
    operands = trees.clone_keys((captured, leaves))
    return structure.unflatten(_run_by_platform(forms, run, is_open, *operands))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_by_platform(forms: _Forms, run: _Body, *operands: Any) -> Arrays:
    cpu, accelerator = functools.partial(forms.cpu, run), functools.partial(forms.accelerator, run)
    if forms.cpu is forms.accelerator:
        return cpu(*operands)
    return lax.platform_dependent(*operands, cpu=cpu, default=accelerator)


@_run_by_platform.defjvp
def _differentiate(forms: _Forms, run: _Body, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    """Differentiates a gate in its `differentiable` form.

    A loop has no reverse mode, and a discarded NaN would still reach a derivative.
    """
    form = functools.partial(forms.differentiable, run, primals[0])
    return jax.jvp(form, tuple(primals[1:]), tuple(tangents[1:]))


def _run_cond(run: _Body, is_open: jax.Array, captured: Arrays, carry: Arrays) -> Arrays:
    def run_open(captured: Arrays, carry: Arrays) -> Arrays:
        # XLA turns a branch of elementwise work and sums into a selection, which always runs.
        *others, last = run(captured, carry)
        return [*others, lax.optimization_barrier(last)]

    return lax.cond(is_open, run_open, lambda _, carry: carry, captured, carry)


def _run_loop(
    run: _Body,
    is_open: jax.Array,
    captured: Arrays,
    carry: Arrays,
    test: Callable[[jax.Array], jax.Array] = lambda flag: flag,
) -> Arrays:
    return lax.while_loop(
        lambda loop: test(loop[0]),
        # A constant False proves that there is one trip at most. Without that proof, XLA hoists
        # work on the params, such as weight decay, out of the loop and into every call.
        lambda loop: (jnp.zeros_like(loop[0]), run(captured, loop[1])),
        (is_open, carry),
    )[1]


def _run_cpu_loop(run: _Body, is_open: jax.Array, captured: Arrays, carry: Arrays) -> Arrays:
    """Runs the loop with a sort in its test, so that JAX 0.12 does not take it for a small one.

    It would compile the body of a small loop into one kernel, which runs on one thread and takes
    minutes to compile for a large model.
    """
    return _run_loop(
        run, is_open, captured, carry, lambda flag: jnp.sort(jnp.stack([flag, flag]))[0]
    )


def _run_select(run: _Body, is_open: jax.Array, captured: Arrays, carry: Arrays) -> Arrays:
    # A line search might not end on NaN. Others are spared the zeros, which cost a pass of their
    # own: without them, the pass that decides `is_open` also takes a clip's norm.
    loops = any(eqn.primitive is lax.while_p for eqn in dataflow.walk_equations(run.jaxpr.eqns))
    given = run.zero_suspects(is_open, carry) if loops else carry
    return _choose(is_open, run(captured, given), carry)


def _run_differentiable_select(
    run: _Body, is_open: jax.Array, captured: Arrays, carry: Arrays
) -> Arrays:
    """Runs the body and selects, with no derivative through a run that is discarded.

    Such a run may have a NaN derivative, which must not flow back into its inputs.
    """

    def cut_off(x: jax.Array) -> jax.Array:
        # The body was traced for these types, and a selection must not make one vary more.
        if not (dtypes.is_inexact(x) and axes.get_varying(is_open) <= axes.get_varying(x)):
            return x
        return jnp.where(is_open, x, lax.stop_gradient(x))

    captured, given = jax.tree.map(cut_off, (captured, run.zero_suspects(is_open, carry)))
    return _choose(is_open, run(captured, given), carry)


def _run_differentiable_cond(
    run: _Body, is_open: jax.Array, captured: Arrays, carry: Arrays
) -> Arrays:
    """Runs the differentiable selection in a `cond`, if the gate is open anywhere in a `vmap`.

    JAX cannot transpose a `cond` whose flag `vmap` has batched after it was differentiated.
    """
    opened = functools.partial(_run_differentiable_select, run, is_open)
    return lax.cond(_is_any_in_batch(is_open), opened, lambda _, carry: carry, captured, carry)


@jax.custom_batching.custom_vmap
def _is_any_in_batch(flag: jax.Array) -> jax.Array:
    """Whether `flag` is true, or under `vmap` any flag of the batch."""
    return flag


_is_any_in_batch.def_vmap(lambda _, __, flags: (_is_any_in_batch(flags.any()), False))


def _choose(is_open: jax.Array, new: Arrays, old: Arrays) -> Arrays:
    return [lax.select(is_open, *pair) for pair in zip(new, old, strict=True)]
