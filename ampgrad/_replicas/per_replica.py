"""Mapping a function over the replica axis."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

from ampgrad._base import dtypes
from ampgrad._base.arguments import AxisName
from ampgrad._base.models import Crossing, list_nnx_objects, restore_flags, watch_objects
from ampgrad._base.trees import Tree
from ampgrad._replicas import arrays, draws, keys
from ampgrad._replicas.draws import Arguments
from ampgrad._sharding import annotations
from ampgrad._sharding.layout import Layout, read_spec, replace_empty

Result = TypeVar("Result")
InAxes = int | None | tuple[int | None, ...]


def per_replica(
    fn: Callable[..., Result], mesh: Mesh, axis_name: AxisName, *, in_axes: InAxes = 0
) -> Callable[..., Result]:
    """Maps `fn` over the leading axis of its arguments and results, with `axis_name` bound.

    As under `pmap`, `fn` is compiled, sees one replica's values, and its gradients are that
    replica's own. The mesh's other axes stay with the compiler, so each replica may itself be
    sharded. Changes that `fn` makes to NNX arguments are kept. To donate buffers, wrap the result
    in `jax.jit`, or in `nnx.jit` if it takes NNX objects.

    Args:
        fn: The step of one replica.
        mesh: The device mesh.
        axis_name: The replica axis or axes of `mesh`.
        in_axes: 0 for an argument with a replica axis, `None` for one that all replicas share, or
            a tuple with either for each positional argument. With a tuple, keyword arguments have
            a replica axis. With 0, one PRNG key is split into a stream for each replica. With
            `None`, it gives all replicas the same numbers.

    Returns:
        A function with the arguments of `fn`. Each array that it returns has a leading replica
        axis.

    Raises:
        ValueError: `fn` draws numbers for its rows, such as a dropout mask, from a key that is no
            argument and is the same on all replicas. Folding the step's number in changes nothing.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp
        >>> mesh = jax.make_mesh((4,), ("replica",))
        >>> batch = ampgrad.split_batch(jnp.arange(8), mesh, "replica")
        >>> total = lambda rows, factor: factor * rows.sum()
        >>> print(ampgrad.per_replica(total, mesh, "replica", in_axes=(0, None))(batch, 10))
        [ 10  50  90 130]
    """
    layout = Layout.parse(mesh, axis_name)
    entries = in_axes if isinstance(in_axes, tuple | list) else (in_axes,)
    if not all(
        axis is None or (isinstance(axis, int | np.integer) and axis == 0) for axis in entries
    ):
        raise ValueError(
            f"in_axes={in_axes!r} is not supported. Pass 0, None, or a tuple of those with one "
            "entry for each positional argument."
        )
    crossing = Crossing()

    @jax.jit
    def run_all(mapped: Arguments, shared: Arguments) -> Tree:
        run = jax.jit(_make_mapper(fn, layout, crossing), inline=True)  # So `fn` is traced once.
        probe = _make_mapper(fn, layout, Crossing())
        draws.require_own_streams(run, probe, mapped, shared, _name_parameters(fn))
        return run(mapped, shared)

    @functools.wraps(fn)
    def run_mapped(*args: Any, **kwargs: Any) -> Any:
        with crossing.open():
            mapped, shared = crossing.pack(_sort_arguments(in_axes, args, kwargs))
            mapped = jax.tree.map(functools.partial(_as_streams, layout), mapped)
            _require_replica_axis(layout, mapped)
            return crossing.unpack(run_all(mapped, shared))[1]

    return run_mapped


def _make_mapper(fn: Callable[..., Any], layout: Layout, crossing: Crossing) -> draws.Mapper:
    def run_one(mapped: Arguments, shared: Arguments) -> Tree:
        mapped, shared = replace_empty((mapped, shared))
        own = jax.tree.map(lambda x: jnp.squeeze(x, 0), mapped)
        own = annotations.remove_axis(own, layout.axes)
        own, shared = crossing.unpack((own, shared), inside=True)
        result = _call(fn, own, shared)
        packed = restore_flags(crossing.pack((list_nnx_objects(own), result)), mapped)
        packed = jax.tree.map(lambda x: jnp.expand_dims(x, 0), packed)
        # Otherwise results keep the structure of the arguments, as gradients of shared params must.
        is_annotated = annotations.has_axis(mapped, layout.axes)
        return annotations.add_axis(packed, layout.axes) if is_annotated else packed

    def run_all(mapped: Arguments, shared: Arguments) -> Tree:
        return jax.shard_map(
            run_one,
            mesh=layout.mesh,
            in_specs=(PartitionSpec(layout.axes), PartitionSpec()),
            out_specs=PartitionSpec(layout.axes),
            axis_names=set(layout.axes),
            # Otherwise JAX would sum the gradients of shared params, and refuse a scan whose carry
            # starts as zeros.
            check_vma=False,
        )(*_place_explicitly(layout, mapped, shared))

    return run_all


def _sort_arguments(
    in_axes: Any, args: tuple[Any, ...], kwargs: Arguments
) -> tuple[Arguments, Arguments]:
    """Returns the mapped and the shared arguments, by name.

    A positional one is named by its index.
    """
    axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
    if len(axes) != len(args):
        raise ValueError(
            f"in_axes={in_axes!r} has {len(axes)} entries, but the call has {len(args)} positional "
            "arguments. Give one entry for each."
        )
    mapped, shared = ({}, dict(kwargs)) if in_axes is None else (dict(kwargs), {})
    for index, (axis, arg) in enumerate(zip(axes, args, strict=True)):
        (shared if axis is None else mapped)[str(index)] = arg
    return mapped, shared


def _name_parameters(fn: Callable[..., Any]) -> dict[str, str]:
    try:
        return {str(index): name for index, name in enumerate(inspect.signature(fn).parameters)}
    except (TypeError, ValueError):
        return {}


def _call(fn: Callable[..., Any], mapped: Arguments, shared: Arguments) -> Any:
    kwargs = mapped | shared
    args = [kwargs.pop(str(index)) for index in range(sum(map(str.isdigit, kwargs)))]
    has_changed = watch_objects(list_nnx_objects(shared))
    result = fn(*args, **kwargs)
    if has_changed():
        raise ValueError(
            "The function changed an NNX object that in_axes marks as shared, and each replica's "
            "change may differ. Pass it through ampgrad.replicate, with in_axes=0."
        )
    return result


def _as_streams(layout: Layout, leaf: Any) -> Any:
    """Splits a leaf that is one PRNG key into a stream for each replica.

    Two raw words on two replicas may be their seeds instead, and no draw accepts just one word.
    """
    is_raw = keys.may_be_raw(leaf) and leaf.ndim == 1 and leaf.shape != (layout.replicas,)
    is_single = is_raw or (dtypes.is_key(leaf) and leaf.ndim == 0)
    return arrays.add_axis(layout, leaf, splits=True) if is_single else leaf


def _require_replica_axis(layout: Layout, mapped: Arguments) -> None:
    for name, argument in mapped.items():
        for path, leaf in jax.tree.leaves_with_path(argument):
            if np.shape(leaf)[:1] != (layout.replicas,):
                label = f"args[{name}]" if name.isdigit() else name
                raise ValueError(
                    f"{label}{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}, but needs a "
                    f"leading axis of {layout.replicas} replicas. Pass a batch through "
                    "ampgrad.split_batch and a model or state through ampgrad.replicate, or mark "
                    "a shared argument with in_axes=None."
                )


def _place_explicitly(
    layout: Layout, mapped: Arguments, shared: Arguments
) -> tuple[Arguments, Arguments]:
    """Moves the arguments to the replicas, which `shard_map` does not do on Explicit axes."""
    if AxisType.Explicit not in layout.mesh.axis_types:
        return mapped, shared

    def place_on_each(leaf: jax.Array) -> jax.Array:
        return layout.place(leaf, *layout.read_inner_spec(leaf)) if any(read_spec(leaf)) else leaf

    return jax.tree.map(layout.place_rows, mapped), jax.tree.map(place_on_each, shared)
