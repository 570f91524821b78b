"""Runs a function conditionally, in place. Most of the library's speed is here.

`lax.cond` copies the state that its idle branch returns. A `lax.while_loop` of zero or one trips
updates its carry in place, so a closed gate touches no memory.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from ampgrad._core import axes, trees
from ampgrad._core.arguments import is_traced

Carry = TypeVar("Carry")
Arrays = list[jax.Array]


def gate(is_open: Any, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Returns `body(carry) if is_open else carry`, with the types of `carry`.

    If `body` holds a collective, `is_open` must be equal on every replica that takes part.
    """
    if not is_traced(is_open):
        return trees.typed_like(body(carry), carry) if is_open else carry

    leaves, structure = jax.tree.flatten(carry)

    @jax.jit  # One equation, so the body is traced once however deeply gates nest.
    def gated(*leaves: jax.Array) -> Arrays:
        before = structure.unflatten(leaves)
        return jax.tree.leaves(trees.typed_like(body(before), before))

    # Inside shard_map, a loop's carry must enter as varying as it can leave.
    leaves = [axes.vary(jnp.asarray(leaf), axes.varying(is_open)) for leaf in leaves]
    while True:
        traced: Any = jax.make_jaxpr(gated)(*leaves)
        wider = [
            axes.vary(leaf, result.mat.varying)
            for leaf, result in zip(leaves, traced.out_avals, strict=True)
        ]
        if all(new is old for new, old in zip(wider, leaves, strict=True)):
            break
        leaves = wider

    def run(captured: Arrays, leaves: Arrays) -> Arrays:
        return jax.core.eval_jaxpr(traced.jaxpr, captured, *leaves)

    return structure.unflatten(_at_most_once(run, is_open, list(traced.consts), leaves))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _at_most_once(
    run: Callable[[Arrays, Arrays], Arrays], is_open: jax.Array, captured: Arrays, carry: Arrays
) -> Arrays:
    return lax.while_loop(
        lambda loop: _not_small(loop[0]),
        # A constant False proves that there is one trip at most. Without that proof, XLA hoists
        # work on the params, such as weight decay, out of the loop and into every call.
        lambda loop: (jnp.zeros_like(loop[0]), run(captured, loop[1])),
        (is_open, carry),
    )[1]


@_at_most_once.defjvp
def _differentiate_as_cond(
    run: Callable[[Arrays, Arrays], Arrays], primals: Any, tangents: Any
) -> tuple[Arrays, Arrays]:
    """A loop has no reverse mode; the slower `lax.cond` does."""

    def branch(captured: Arrays, carry: Arrays) -> Arrays:
        return lax.cond(primals[0], run, lambda _, carry: carry, captured, carry)

    return jax.jvp(branch, primals[1:], tangents[1:])


def _not_small(flag: jax.Array) -> jax.Array:
    """`flag`, in a form that keeps XLA from treating the loop as a small one.

    The CPU backend of JAX 0.12 compiles such a loop, whatever its real size, into one kernel that
    runs on one thread and takes minutes to compile for large models. It spares loops that sort.
    """
    return lax.platform_dependent(
        flag, cpu=lambda flag: jnp.sort(jnp.stack([flag, flag]))[0], default=lambda flag: flag
    )
