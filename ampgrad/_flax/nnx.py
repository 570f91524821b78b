"""The adapter for Flax NNX."""

import optax
from flax import nnx

from ampgrad._api.transformation import apply_gradients
from ampgrad._step.plan import only_closes


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, with the faster `apply_gradients` beside `update`. Its state is the same.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> tx = ampgrad.accumulate(optax.sgd(1.0), every=4)
        >>> optimizer = ampgrad.Optimizer(model, tx, wrt=nnx.Param)
        >>> grads = nnx.grad(lambda model: model(jnp.ones(1)).sum())(model)
        >>> optimizer.apply_gradients(model, grads, flush=True)
        >>> print(model.bias[...])
        [-1.]
    """

    def apply_gradients(
        self, model: nnx.Module, grads: optax.Updates | nnx.Module | None, **extra_args: object
    ) -> None:
        """Like `update`, but it writes the params directly, and so has no updates to return.

        Args:
            model: The NNX module, which is changed in place.
            grads: Its unscaled gradients. `None`, with `flush=True`, only closes the open window,
                and does not count in `step`.
            **extra_args: Passed to the optimizer, such as `value` and `weight`.
        """
        params = nnx.state(model, self.wrt, graph=self.graph)
        if has_batch := not only_closes(grads, extra_args):
            grads = nnx.state(grads, self.wrt, graph=self.graph)
        *arrays, extra_args = nnx.as_pure((grads, self.opt_state, params, extra_args))
        params, opt_state = apply_gradients(self.tx, *arrays, **extra_args)  # pyright: ignore[reportArgumentType]
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(opt_state, graph=self.graph))
        self.step[...] += int(has_batch)
