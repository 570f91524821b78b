"""The step of an optimizer that needs whole matrices, such as Muon, on several devices."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh

from ampgrad import _fp8
from ampgrad._base import axes, dtypes, memory, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._matrices import stepping, turns
from ampgrad._matrices.jobs import Job
from ampgrad._matrices.tracing import Traced
from ampgrad._matrices.travel import Owners
from ampgrad._parts import optimizer
from ampgrad._sharding import layout, placement, routes, ties
from ampgrad._state.nesting import find_outermost_states
from ampgrad._step.stack import Stack
from ampgrad._step.trainable import select_trained

Result = TypeVar("Result")
Carry = tuple[Tree, Tree, Tree]  # The gradients, the params and the state.


class Matrices(NamedTuple):
    """The params that an optimizer multiplies or factorises. It is false if there are none."""

    jobs: tuple[Job, ...] = ()
    state_params: Mapping[Name, Name] = {}  # The param that each array of its state is about.
    # The turns must see through the optimizer's gate. The CPU keeps its own, since its
    # factorisations may not end on the NaN of a step that is skipped.
    needs_flat_gate: bool = False

    def __bool__(self) -> bool:
        return bool(self.jobs)

    @property
    def stack_axes(self) -> dict[Name, list[int]]:
        """The axes along which each of these params holds separate matrices."""
        found: dict[Name, list[int]] = {}
        for job in self.jobs:
            own = [cut.axis for cut in job.cuts]
            found[job.region.param] = [x for x in found.get(job.region.param, own) if x in own]
        return found

    def send_to_state(self, leaves: Leaves, params: Leaves, state: Tree) -> Leaves:
        """Returns the stacks among `leaves`, each moved to where its state lies."""
        names = (n for n, x in self.stack_axes.items() if x and leaves.get(n) is not None)
        stacks = {name: leaves[name] for name in names}
        homes = placement.find_homes(stacks, params, state) if stacks else {}
        # The backward pass would have learnt its shardings from the state, which is now fenced off.
        hidden = (n for n in homes if stacks[n] is not params[n] and ties.is_hidden(params[n]))
        stacks |= {name: ties.tie(stacks[name], params[name]) for name in hidden}
        return self._move(routes.send, stacks, memory.fetch(homes))

    def bring_back(self, leaves: Leaves, params: Leaves) -> Leaves:
        """Returns `leaves`, with those that were sent to their state moved to their `params`."""
        return leaves | self._move(routes.fetch, leaves, params)

    def _move(self, move: Callable[..., jax.Array], leaves: Leaves, goals: Leaves) -> Leaves:
        stack_axes, moved = self.stack_axes, {}
        for name in filter(leaves.__contains__, goals):
            x, goal = leaves[name], goals[name]
            devices = Owners.find(jax.typeof(goal).sharding.mesh).devices
            axis = min(stack_axes[name], key=lambda axis: x.shape[axis] % devices > 0)
            moved[name] = move(x, goal, axis) if devices > 1 else x
        return moved

    def run_at_state(self, step: Callable[[Carry], Carry]) -> Callable[[Carry], Carry]:
        """Has a plain optimizer's `step` take its stacks where their state lies."""

        def step_there(carry: Carry) -> Carry:
            grads, params, state = carry
            given = trees.name_leaves(params)
            sent = self.send_to_state(given, given, state)
            sent_grads = self.send_to_state(trees.name_leaves(grads), given, state)
            moved = trees.replace_leaves(grads, sent_grads), trees.replace_leaves(params, sent)
            _, params, state = step((*moved, state))
            back = self.bring_back(trees.name_leaves(params), {name: given[name] for name in sent})
            return grads, trees.replace_leaves(params, back), state

        return step_there if self else step

    def run_in_turns(self, step: Callable[[], Result]) -> Result:
        return turns.run(step) if self else step()


def find(stack: Stack, params: Tree) -> Matrices:
    """Reads the matrices of a stack, or of the wrappers that it hides, from the params' shapes."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        trained = select_trained(stack.trainable, params)
        return _survey(stack.optimizer, trained, {"value": np.float32(0)})


def try_to_find(stack: Stack, params: Tree) -> Matrices:
    """Returns what `find` does, or no matrices if the optimizer cannot be traced."""
    with contextlib.suppress(Exception):
        return find(stack, params)
    return Matrices()


def prepare(stack: Stack, params: Tree, state: Tree, extra_args: Any) -> tuple[Stack, Matrices]:
    """Has the stack's optimizer deal out its matrices, if it has any and there are owners."""
    arrays = [x for x in jax.tree.leaves(params) if isinstance(x, jax.Array) and x.ndim > 1]
    mesh = stepping.find_mesh(arrays)
    shares = axes.get_size(stack.reduced_over) if stack.window and stack.window.shards_state else 1
    has_owners = any(map(is_traced, arrays)) and shares * Owners.find(mesh).devices > 1
    # On an Explicit mesh, JAX may refuse the products as they are written.
    if not (has_owners or (arrays and mesh.explicit_axes)):
        return stack, Matrices()
    # Hidden wrappers see to their own. A function is the model, whose matmuls stay where they are.
    inner = stack.unnest(state.inner_state if stack.window else state).optimizer
    if find_outermost_states(inner) or any(map(callable, extra_args.values())):
        return stack, Matrices()
    with contextlib.suppress(Exception):  # The step itself raises any error that matters.
        if found := _survey(optimizer.find_uncoded(stack.optimizer), params, extra_args):
            dealing = functools.partial(stepping.update, stack.optimizer.update)
            dealt = optax.GradientTransformationExtraArgs(stack.optimizer.init, dealing)
            is_flat = not layout.has_cpus([mesh])
            return stack._replace(optimizer=dealt), found._replace(needs_flat_gate=is_flat)
    return stack, Matrices()


def _survey(tx: Any, params: Tree, extra_args: dict[str, Any], bound: Any = ()) -> Matrices:
    """Traces one step of `tx` on whole arrays of the shapes of `params`.

    It binds the axes that the optimizer asks for, so that the answer is the same outside `pmap`.
    """

    def make_arguments() -> tuple[Any, ...]:
        full = jax.tree.map(lambda x: dtypes.widen(_make_zeros(x)), _fp8.drop_statistics(params))
        return full, optimizer.init(tx, full), full

    def step(grads: Tree, state: Tree, params: Tree) -> Any:
        return optimizer.call(tx, (grads, state, params), jax.tree.map(_make_zeros, extra_args))

    try:
        args = jax.eval_shape(make_arguments)
        traced = Traced.make(step, args, trees.name_leaves(args), [(x, 1) for x in bound])
    except NameError as error:
        found = re.search(r"unbound axis name: (\w+)", f"{error} {error.__cause__}")
        if not found or found[1] in bound:
            raise
        return _survey(tx, params, extra_args, (*bound, found[1]))
    return Matrices(tuple(traced.list_jobs()), traced.state_params)


def _make_zeros(leaf: Any) -> Any:
    return jnp.zeros(leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else leaf
