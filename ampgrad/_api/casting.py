"""Casts a model's params to 16 bits, except for its norms."""

import collections
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ampgrad._base import dtypes, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.models import get_nnx
from ampgrad._base.module_names import is_named, list_class_names, suggest_names
from ampgrad._base.trees import Name, Tree
from ampgrad._fp8 import is_statistic

Model = TypeVar("Model")
Keep: TypeAlias = str | Iterable[str] | Callable[[tuple[str, ...], jax.Array], bool]
Classes: TypeAlias = dict[Name, type]

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NORM_WORD = re.compile(r".*norms?|.*normali[sz]ation|ln|lnf|bn|gn")
_NORM_FIELDS = {"scale", "bias", "offset", "mean", "var"}  # Those of Flax's and Haiku's norms.
_EQUINOX_STATE = {"State", "StateIndex"}


class _Param(NamedTuple):
    path: Name
    levels: list[set[str]]  # What each node from the root down answers to: its key and classes.
    array: Any


def cast_params(params: Model, dtype: DTypeLike = jnp.bfloat16, *, keep: Keep = ()) -> Model:
    """Returns a model, or its params, in 16 bits, with the norms in fp32.

    A norm's params are few, and its scale stays near 1, where bf16 moves in steps of 0.8%.
    `mixed_precision` then keeps masters for the 16-bit leaves only. Create the optimizer from the
    result, and give the original to `set_master_params` to start from the unrounded values.

    A layer counts as a norm if its class or its name says so (`LayerNorm_0`, `final_norm`, `ln_1`,
    `bn`), or if it holds a `scale` and nothing but a bias and statistics beside it. Name any other
    in `keep`. Norms and kept params that arrive in 16 bits are widened.

    Only params change. That leaves out integers, keys, complex numbers, Python numbers, FP8 arrays
    and their statistics, Linen's other collections, NNX variables that are not `nnx.Param`s, and
    Equinox's state. Boxes, shardings and tied NNX params are preserved.

    A Flax or Equinox layer computes in the widest dtype that it is given, so everything after an
    fp32 norm would run in fp32. Call the model under `autocast`, or set its layers' `dtype`.

    Args:
        params: Any tree of arrays or of their shapes, such as Linen variables or an `nnx.State`,
            or an NNX or Equinox module. It is not changed.
        dtype: `jnp.bfloat16` or `jnp.float16`. With `jnp.float32`, every param comes back in fp32.
        keep: More params to hold in fp32. Either names, each a key, an attribute, the class of an
            NNX or Equinox module, or a path such as `"blocks/0/router"`; or a function of a
            param's path, as a tuple of strings, and its array.

    Returns:
        A copy of `params`, of the same type and structure.

    Raises:
        ValueError: If a name in `keep` matches no param, or a value is too large for fp16. Values
            are not checked under `jax.jit`.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> params = {
        ...     "hidden": {"kernel": jnp.ones((4, 4))},
        ...     "norm": {"scale": jnp.ones(4)},
        ...     "head": {"kernel": jnp.ones((4, 2))},
        ... }
        >>> half = ampgrad.cast_params(params, jnp.bfloat16, keep="head")
        >>> print(*(x.dtype for name in params for x in half[name].values()))
        bfloat16 float32 float32

    References:
        Micikevicius et al., [Mixed Precision Training](https://arxiv.org/abs/1710.03740), 2018.
    """
    dtype = _parse_dtype(dtype)
    tree, classes, rebuild = _open_model(params)
    found = _list_params(tree, classes)
    wide = _find_norms(found) | _find_kept(found, keep)
    cast = {x.path: _cast(x.array, jnp.float32 if x.path in wide else dtype) for x in found}
    if dtype == jnp.float16:
        _require_no_overflow([x for x in found if x.path not in wide], cast)
    return rebuild(trees.replace_leaves(tree, cast))


def _parse_dtype(dtype: Any) -> Any:
    fix = "Pass jnp.bfloat16, jnp.float16 or jnp.float32."
    try:
        checked = jnp.dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype={dtype!r} is not a dtype. {fix}") from None
    if checked not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(f"dtype={dtype!r} is not a 16-bit float. {fix}")
    return checked


def _open_model(model: Any) -> tuple[Tree, Classes, Callable[[Tree], Any]]:
    """Returns the model with a state for each NNX module, each node's class, and the way back.

    Mapping over a module itself would untie the params that it shares.
    """
    nnx = get_nnx()
    classes: Classes = {}

    def note_class(path: jax.tree_util.KeyPath, node: Any) -> bool:
        classes[trees.to_stored_name(path)] = type(node)
        return False

    def is_module(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Pytree)

    entries, outer = jax.tree.flatten_with_path(model, is_leaf=is_module)
    modules = {index: entry for index, entry in enumerate(entries) if is_module(entry[1])}
    parts, graphs = [node for _, node in entries], {}
    if modules:
        with nnx.split_context() as context:
            for index, (_, module) in modules.items():
                graphs[index], parts[index] = context.split(module)
    tree = outer.unflatten(parts)
    jax.tree.flatten_with_path(tree, is_leaf=note_class, is_leaf_takes_path=True)
    for path, module in modules.values():
        for inner, node in nnx.iter_graph(module):
            classes[(*trees.to_stored_name(path), *map(str, inner))] = type(node)

    def rebuild(tree: Tree) -> Any:
        if not modules:
            return tree
        parts = outer.flatten_up_to(tree)
        with nnx.merge_context() as context:
            for index, graph in graphs.items():
                parts[index] = context.merge(graph, parts[index])
        return outer.unflatten(parts)

    return tree, classes, rebuild


def _list_params(tree: Tree, classes: Classes) -> list[_Param]:
    """Returns the floating arrays in `tree` that are params, and so may be cast."""
    leaves, found = trees.name_leaves(tree), []
    for path, leaf in leaves.items():
        is_array = hasattr(leaf, "dtype") and dtypes.is_of(leaf, jnp.floating)
        if not is_array or leaf.dtype.itemsize < 2 or is_statistic(path, leaves):
            continue
        lineage = [classes[path[:depth]] for depth in range(len(path) + 1)]
        if _is_state(path, lineage, classes):
            continue
        levels = [{*path[i - 1 : i], *list_class_names(cls)} for i, cls in enumerate(lineage)]
        found.append(_Param(path, levels, leaf))
    return found


def _is_state(path: Name, lineage: Sequence[type], classes: Classes) -> bool:
    """Whether the leaf's own library says that it is no param."""
    if (nnx := get_nnx()) and any(issubclass(x, nnx.Variable | nnx.Pytree) for x in lineage):
        return not any(issubclass(cls, nnx.Param) for cls in lineage)
    if any(x.__name__ in _EQUINOX_STATE and x.__module__.startswith("equinox") for x in lineage):
        return True
    return "batch_stats" in path or (("params",) in classes and path[0] != "params")


def _find_norms(params: Sequence[_Param]) -> set[Name]:
    """Returns the params that belong to a norm.

    Only a param's own layer is asked: a `PreNormBlock` also holds the attention.
    """
    fields = collections.defaultdict(set)
    for param in params:
        fields[param.path[:-1]].update(param.path[-1:])

    def is_in_norm(param: _Param) -> bool:
        beside = fields[param.path[:-1]]
        if not beside.isdisjoint({"scale", "var"}) and beside <= _NORM_FIELDS:
            return True
        # A layer in a list goes by the list's name.
        listed = [key for key in param.path if not key.isdigit()][-2:]
        names = {*listed, *(name for level in param.levels[-2:-1] for name in level)}
        words = (word.lower() for name in names for word in _WORDS.findall(name))
        return "kernel" not in param.path[-1:] and any(map(_NORM_WORD.fullmatch, words))

    return {param.path for param in params if is_in_norm(param)}


def _find_kept(params: Sequence[_Param], keep: Any) -> set[Name]:
    """Returns the params that `keep` selects."""
    if callable(keep) and not isinstance(keep, type):
        return {param.path for param in params if keep(param.path, param.array)}
    names = keep if isinstance(keep, Iterable) and not isinstance(keep, str | dict) else [keep]
    chosen = set()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"keep holds {name!r}, which is not a name. Pass names or paths, such as ['head', "
                "'blocks/0/router'], or one function of a param's path and array."
            )
        matches = {param.path for param in params if is_named(param.levels, name)}
        if not matches:
            known = {key for param in params for key in param.path}
            raise ValueError(
                f"keep holds {name!r}, which matches no param. {suggest_names(name, known)}"
                "Name a key, an attribute, or the class of an NNX or Equinox module."
            )
        chosen |= matches
    return chosen


def _cast(array: Any, dtype: Any) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(dtype=dtype, weak_type=False)
    with np.errstate(over="ignore"):  # An overflow gets an error of its own.
        return array.astype(dtype)


def _require_no_overflow(params: Sequence[_Param], cast: trees.Leaves) -> None:
    for path, _, array in params:
        if is_traced(cast[path]) or isinstance(array, jax.ShapeDtypeStruct):
            continue
        if _has_overflowed(array, cast[path]):
            raise ValueError(
                f"The param {'/'.join(path)!r} holds a value beyond 65504, the largest in fp16. "
                "Name it in `keep`, or use jnp.bfloat16."
            )


@jax.jit
def _has_overflowed(before: jax.Array, after: jax.Array) -> jax.Array:
    return jnp.any(dtypes.is_inf(after) & ~dtypes.is_inf(before))
