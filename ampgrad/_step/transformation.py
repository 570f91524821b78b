"""A stack as an Optax transformation, and the step that also applies it."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import optax

from ampgrad._base import callers, gate, memory, trees
from ampgrad._base.trees import Tree
from ampgrad._leaves import require_same_structure
from ampgrad._sharding import ties, unreduced
from ampgrad._state.nesting import find_outermost_states, get_layer
from ampgrad._step import chains, extras, last_weight, matrices, stack, step, trainable
from ampgrad._step.plan import check_state, does_nothing, has_weight, make_plan
from ampgrad._step.stack import Part, Stack

Params = TypeVar("Params")


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: optax.Updates | None,
    opt_state: optax.OptState,
    params: Params,
    **extra_args: object,
) -> tuple[Params, optax.OptState]:
    """`tx.update` and then `optax.apply_updates`, in one faster step.

    With a wrapper of ampgrad's outermost, it writes the params directly. A call in mid-window then
    touches no param, a 16-bit param is exactly its rounded master, and replicas are exactly equal
    after a sync. Leaves that have no gradient are returned as they are, so `params` may be a whole
    Equinox model.

    Args:
        tx: Any Optax transformation.
        grads: Unscaled gradients, shaped like `params`. `None`, with `flush=True`, closes the open
            window without adding a micro-batch, and does nothing if the window is empty. With
            `sync=True`, it also forces a sync.
        opt_state: The state of `tx`.
        params: The current params.
        **extra_args: As for `tx.update`, such as `weight`, `flush` and `value`. With any `tx`,
            `weight=0` changes nothing. Those that `tx` does not use are ignored, except for a near
            miss of one of ampgrad's, such as `weights`.

    Returns:
        The new params, with the dtypes of the old, and the new state.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.mixed_precision(optax.sgd(0.25), every=2)
        >>> param = jnp.bfloat16(1)
        >>> opt_state = tx.init(param)
        >>> for grad in 1.0, 3.0:
        ...     param, opt_state = ampgrad.apply_gradients(tx, grad, opt_state, param)
        ...     print(param)
        1
        0.5

        At the end of an epoch, a window of one micro-batch is still open:

        >>> param, opt_state = ampgrad.apply_gradients(tx, 1.0, opt_state, param)
        >>> param, opt_state = ampgrad.apply_gradients(tx, None, opt_state, param, flush=True)
        >>> print(param)
        0.25
    """
    own = to_stack(tx, "tx")
    if params is None:
        raise ValueError("params is None. Call apply_gradients(tx, grads, opt_state, params).")
    check_state(own, opt_state, params)
    require_same_structure(grads, params)
    extras.refuse_for_multi_steps(opt_state, extra_args)
    if does_nothing(own, grads, opt_state, extra_args):
        return params, opt_state
    arrays = jax.tree.map(_drop_settings, grads, params, is_leaf=trees.is_none)
    call = functools.partial(_write if own.kinds else _step_foreign, own, grads, opt_state, arrays)
    with extras.refuse_near_misses(call, extra_args):
        arrays, opt_state = ties.move_like(call(extra_args), (arrays, opt_state))
    return trees.fill_from(params, arrays), opt_state


def _step_foreign(
    own: Stack, grads: Tree, state: Tree, params: Tree, extra_args: Any
) -> tuple[Tree, Tree]:
    """Steps with a transformation that is not ours, although it may hold wrappers."""
    links = callers.list_links(own.optimizer.update, state)
    for index, link in enumerate(links):
        chain = callers.Running(links[:index], links[index + 1 :], grads, params, extra_args)
        wrapper = _find_stack(link.update)
        if wrapper and chains.can_move_inside(wrapper, link.state, chain):
            check_state(wrapper, link.state, params)
            params, states = chains.step_inside(_write, wrapper, link.state, chain)
            return params, callers.join_states(own.optimizer.update, state, states)

    own, found = matrices.prepare(own, params, state, extra_args)

    @found.run_at_state
    def step(carry: tuple[Tree, Tree, Tree]) -> tuple[Tree, Tree, Tree]:
        grads, params, state = carry
        updates, new = own.optimizer.update(grads, memory.fetch(state), params, **extra_args)
        if any(map(memory.get_offload_kind, jax.tree.leaves(state))):
            new = jax.tree.map(memory.store_like, state, new)
        return grads, jax.tree.map(_apply_update, updates, params, is_leaf=trees.is_none), new

    if find_outermost_states(state):  # The wrappers see to the weight themselves.
        return step((grads, params, state))[1:]
    active, carry = has_weight(state, extra_args), (grads, params, state)
    gated = step if active is True else functools.partial(gate.select, active, step)
    params, stepped = found.run_in_turns(lambda: gated(carry)[1:])
    last_weight.record(state, stepped, extra_args.get("weight"), True)
    return params, stepped


def _step(
    own: Stack, grads: Tree, state: Tree, params: Tree, extra_args: Any, *, writes_params: bool
) -> tuple[Tree, Tree]:
    """Plans and runs one call. Returns the new params or the updates, and the new state."""
    own_grads, trained = trainable.hide_frozen(own.trainable, grads, params, state)
    for guard in own.guards:
        guard.refuse_slips(get_layer(state, guard.state_type), grads, params)
    plain = jax.tree.map(unreduced.make_plain, trained)
    plan = make_plan(own, own_grads, state, plain, extra_args, writes_params=writes_params)
    with trainable.explain_other_mask(functools.partial(stack.init, own), params, state):
        results, stepped = plan.matrices.run_in_turns(functools.partial(step.run, plan, state))
    last_weight.record(state, stepped, extra_args.get("weight"), plan.has_batch)
    if own.trainable is not None and not writes_params:
        results = trees.fill_from(trainable.make_zero_updates(params), results)
    return unreduced.retype_for(trained, results), stepped


_write = functools.partial(_step, writes_params=True)


def _drop_settings(grad: Any, param: Any) -> Any:
    """Hides the functions and numbers in an Equinox model, which no optimizer should see."""
    if grad is not None:
        return param
    return jax.tree.map(lambda leaf: leaf if hasattr(leaf, "shape") else None, param)


def _apply_update(update: Any, param: Any) -> Any:
    return param if update is None else optax.apply_updates(param, update)


@dataclasses.dataclass(frozen=True, eq=False)
class _Transformation:
    stack: Stack

    def init(self, params: Tree) -> Tree:
        chains.refuse_spoilt_hyperparams()
        return stack.init(self.stack, params)

    def update(
        self, updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Tree]:
        check_state(self.stack, state, params)
        extras.refuse_for_multi_steps(state, extra_args)
        if does_nothing(self.stack, updates, state, extra_args):
            return trainable.make_zero_updates(params), state
        around = list(callers.find_chains())
        chains.refuse_harmful_links(self.stack, state, around)
        call = functools.partial(_step, self.stack, updates, state, params, writes_params=False)
        others = functools.partial(chains.run_others, around)
        with extras.refuse_near_misses(call, extra_args, others):
            new, stepped = call(extra_args)
        return ties.move_like(new, params), ties.move_like(stepped, state)


def wrap(inner: Any, part: Part) -> optax.GradientTransformationExtraArgs:
    return to_transformation(stack.add(to_stack(inner, "inner"), part))


def to_transformation(own: Stack) -> optax.GradientTransformationExtraArgs:
    wrapped = _Transformation(own)
    return optax.GradientTransformationExtraArgs(wrapped.init, wrapped.update)


def to_stack(tx: Any, name: str) -> Stack:
    """Returns the stack behind a transformation. One that is not ours becomes one with no parts.

    Ours are recognised by their bound methods.
    """
    checked = check_transformation(name, tx)
    own = _find_stack(tx.update)
    return own if own and tx.init == tx.update.__self__.init else Stack(checked)


def _find_stack(update: Any) -> Stack | None:
    owner = getattr(update, "__self__", None)
    return owner.stack if isinstance(owner, _Transformation) else None


def check_transformation(name: str, tx: Any) -> optax.GradientTransformationExtraArgs:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        fix = "Call it first, as in" if callable(tx) else "Pass one, such as"
        raise TypeError(f"{name}={tx!r} is not an Optax transformation. {fix} optax.sgd(0.1).")
    return optax.with_extra_args_support(tx)
