"""What each leaf of the params is. This is decided here, once for each call.

- Trained: a floating array that has a gradient.
- Frozen: it has none. That includes whatever is not an array, such as an activation function.
- Integer: it was given a gradient, which means nothing.
- An FP8 statistic, as `_fp8.py` describes.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad import _fp8
from ampgrad._base import dtypes, trees
from ampgrad._base.trees import Leaves, Name, Tree

_LONGEST_QUOTE = 300  # JAX prints whole trees.
_STACKED = (
    "With `mesh`, pass {} stacked gradients: map the gradient function with ampgrad.per_replica("
    "..., mesh, axis_name, in_axes=(None, 0)), over a batch from ampgrad.split_batch."
)
_PER_EXAMPLE = (
    " Per-example gradients, as for dpsgd, cannot be summed before they are clipped: chain "
    "optax.contrib.differentially_private_aggregate in front of the wrapper."
)


@dataclasses.dataclass(frozen=True)
class LeafTable:
    """The trees of one call, flat and by name. The parts work on such dicts, never on trees."""

    structure: Any  # Of the params.
    gradient_structure: Any  # The same, except that one `None` may stand for a frozen subtree.
    paths: dict[Name, jax.tree_util.KeyPath]
    has_params: bool
    params: Leaves  # Every leaf; `None` where the call gave no param.
    trained: Leaves  # Their gradients, as given.
    statistics: Leaves  # Their proposed values.
    integers: dict[Name, tuple[tuple[int, ...], Any]]  # Their shapes and dtypes.

    @property
    def frozen(self) -> set[Name]:
        return self.paths.keys() - {*self.trained, *self.statistics, *self.integers}

    def show(self, name: Name) -> str:
        """Returns how an error names a leaf, as in `params['w']`."""
        return f"params{jax.tree_util.keystr(self.paths[name])}"

    def widen_gradients(self) -> Leaves:
        """Returns the gradients of the trained leaves, in at least fp32."""
        return {
            name: _widen_gradient(grad, self.params[name]) for name, grad in self.trained.items()
        }

    def get_statistics(self) -> Leaves:
        """Returns the FP8 statistics as the params hold them now, in at least fp32."""
        return {name: dtypes.widen(self.params[name]) for name in self.statistics}

    def to_tree(self, leaves: Leaves) -> Tree:
        """Returns `leaves` in the structure of the params, with `None` for what they lack."""
        return self.structure.unflatten(map(leaves.get, self.paths))

    def to_gradient_tree(self, grads: Leaves) -> Tree:
        """Returns `grads` in the structure that the caller's gradients had."""
        parts = self.gradient_structure.flatten_up_to(self.to_tree(grads))
        return self.gradient_structure.unflatten(x if jax.tree.leaves(x) else None for x in parts)

    def make_params(self, values: Leaves, statistics: Leaves) -> Tree:
        """Returns the params with these new `values` and `statistics`, each in its old type."""
        written = values | statistics
        new = trees.cast_like(written, {name: self.params[name] for name in written})
        return self.to_tree(self.params | new)

    def make_updates(self, updates: Leaves, statistics: Leaves) -> Tree:
        """Returns the tree of updates, with those that assign the `statistics`.

        The other arrays get zeros, since `optax.apply_updates` cannot skip them.
        """

        def make_update(name: Name, param: Any) -> Any:
            if name in updates:
                return updates[name] if param is None else trees.shard_like(updates[name], param)
            if name in statistics:
                return _fp8.step_to(statistics[name], param)
            if isinstance(param, jax.Array | np.ndarray):
                return None if dtypes.is_key(param) else jnp.zeros_like(param)
            return jnp.zeros(*self.integers[name]) if name in self.integers else None

        return self.to_tree({name: make_update(name, param) for name, param in self.params.items()})


def classify(grads: Tree, params: Tree, rows: tuple[int, ...]) -> LeafTable:
    """Checks `grads` against `params`, and sorts their leaves into a table.

    `rows` is the leading axis of stacked gradients, if any.
    """
    given = jax.tree.structure(grads, is_leaf=trees.is_none)
    if params is not None:
        require_same_structure(grads, params)
    entries, structure = jax.tree.flatten_with_path(
        grads if params is None else params, is_leaf=trees.is_none
    )
    paths = {trees.to_name(path): path for path, _ in entries}
    if len(paths) < len(entries):
        raise ValueError("Two leaves have paths that print alike, as 1 and '1' do. Rename one.")
    known = dict.fromkeys(paths) | trees.name_leaves(params)

    floating, integers = {}, {}
    for name, grad in trees.name_leaves(grads).items():
        param = known[name]
        shape = np.shape(grad)[len(rows) :] if param is None else np.shape(param)
        if np.shape(grad) != rows + shape:
            fix = _STACKED.format(*rows) if rows else "Pass the gradient of the same params."
            fix += _PER_EXAMPLE if np.shape(grad)[len(rows) + 1 :] == shape else ""
            raise ValueError(
                f"grads{jax.tree_util.keystr(paths[name])} has shape {np.shape(grad)}, but its "
                f"param has shape {shape}. {fix}"
            )
        like = param if param is not None else float(grad) if isinstance(grad, int) else grad
        if dtypes.is_inexact(like):
            floating[name] = jnp.asarray(grad)
        else:
            dtype = dtypes.get_dtype(like)
            integers[name] = shape, jnp.int32 if dtype == jax.dtypes.float0 else dtype

    places = trees.list_places(grads)
    proposed = {
        n: _widen_gradient(x, known[n]) for n, x in floating.items() if _fp8.is_statistic(n, places)
    }
    if proposed and params is None:
        raise ValueError("FP8 statistics need the params. Call update(grads, opt_state, params).")
    trained = {name: grad for name, grad in floating.items() if name not in proposed}
    return LeafTable(
        structure, given, paths, params is not None, known, trained, proposed, integers
    )


def require_same_structure(grads: Tree, params: Tree) -> None:
    """Refuses `grads` that are not built like `params`. One `None` may stand for a subtree."""
    try:
        jax.tree.structure(grads, is_leaf=trees.is_none).flatten_up_to(params)
    except ValueError as error:
        raise ValueError(
            "grads does not have the structure of params. Pass the gradient alone, of the same "
            f"tree that you pass as params. {str(error)[:_LONGEST_QUOTE]}"
        ) from None


def _widen_gradient(grad: jax.Array, param: Any) -> jax.Array:
    """Returns `grad` in at least fp32, and complex or float64 if its param is."""
    grad = dtypes.widen(grad)
    like = jnp.float32 if param is None or dtypes.is_narrow(param) else jnp.result_type(param)
    with jax.numpy_dtype_promotion("standard"):
        return grad.astype(jnp.promote_types(grad.dtype, like))
