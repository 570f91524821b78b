"""Where each array of an optimizer's state should lie on a mesh."""

import math
import warnings
from typing import Any

import jax
import optax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from ampgrad._api import contents
from ampgrad._api.matrix_shardings import give_to_owners
from ampgrad._base import arguments, trees
from ampgrad._base.arguments import AxisName
from ampgrad._base.axes import Axes
from ampgrad._base.trees import Leaves, Name
from ampgrad._forms import compact, shares
from ampgrad._sharding import annotations
from ampgrad._sharding.layout import Spec, list_axes, read_spec
from ampgrad._step.transformation import to_stack


def state_shardings(
    tx: optax.GradientTransformation,
    params: optax.Params,
    *,
    axis_name: AxisName | None = None,
    whole_matrices: bool = False,
    offload: bool = False,
) -> optax.OptState:
    """Returns a sharding for each array of `tx.init(params)`, to split or offload the state.

    Pass the result as the `out_shardings` of `jax.jit(tx.init)`. The state is then never whole on
    one device, and each step leaves it where it is. Each array keeps the mesh axes of its param.

    Args:
        tx: Any Optax transformation.
        params: Arrays or `jax.ShapeDtypeStruct`s, with their `NamedSharding`s on one mesh. Abstract
            params may have Flax's axis names instead, if their mesh is set.
        axis_name: The data-parallel axis or axes of that mesh, over which to split masters, sums,
            moments and all other model-sized state too (ZeRO-1). Each array is split along its
            first axis that divides. A warning names those that have none.
        whole_matrices: For an optimizer that multiplies or factorises its matrices, such as Muon,
            Shampoo or SOAP. The state of a stack of matrices is then split along the stack, over
            its param's mesh axes and `axis_name`, so it lies with the device that steps each
            matrix. If a param is split along two axes, its state stays split along one of them.
            The state of other matrices, and of a stack with no axis that divides, stays in shards.
            It changes nothing for the params that need no whole matrix.
        offload: Whether that state lies in the host's memory. The wrappers and `apply_gradients`
            fetch each part when they need it; a plain optimizer's `update` does not.

    Returns:
        A tree like the state, of `NamedSharding`s. One stands in place of each NNX variable, so the
        tree also fits the `opt_state` of an `nnx.Optimizer`.

    References:
        Rajbhandari et al., "ZeRO", 2019, arXiv:1910.02054.

    Examples:
        >>> import ampgrad, jax, optax
        >>> mesh = jax.make_mesh((2, 2), ("data", "model"))
        >>> columns = jax.NamedSharding(mesh, jax.P(None, "model"))
        >>> params = jax.ShapeDtypeStruct((64, 64), "bfloat16", sharding=columns)
        >>> tx = ampgrad.mixed_precision(optax.adam(1e-3))
        >>> shardings = ampgrad.state_shardings(tx, params, axis_name="data")
        >>> tuple(optax.tree.get(shardings, "mu").spec)
        ('data', 'model')
    """
    stack = to_stack(tx, "tx")
    window = stack.window
    data = arguments.parse_axes("axis_name", axis_name, optional=True)
    memory_kind = "pinned_host" if arguments.parse_boolean("offload", offload) else None
    if window and window.shards_state:
        raise ValueError("tx has shard_state=True, which splits the state itself. Use only one.")
    arrays, state, entries = contents.describe(tx, annotations.apply_annotations(params))
    mesh = _find_mesh(arrays, data)
    rows = window.reduction.stack.axes if window and window.reduction.stack else ()

    def fits(size: int, names: Axes) -> bool:
        return size % math.prod(mesh.shape[name] for name in names) == 0

    specs: dict[Name, Spec] = {}
    groups: dict[Any, list[Name]] = {}  # The arrays that are shaped after one param.
    crossing, coded = (
        [],
        {x for pair in compact.pair_codes(trees.name_leaves(state)).items() for x in pair},
    )
    for name, entry in entries.items():
        (leaf, slot, param), is_stacked = entry, entry.is_stacked
        shape = leaf.shape[is_stacked:]
        owner = None if param is None else arrays[param]
        is_alike = owner is not None and owner.ndim == len(shape)
        like = read_spec(owner) if is_alike else read_spec(leaf)[is_stacked:]
        own = [tuple(x for x in list_axes(over) if not (is_stacked and x in rows)) for over in like]
        spec = [names if fits(size, names) else () for size, names in zip(shape, own, strict=True)]
        crossing += [name] * (spec != own and name in coded)
        specs[name] = [rows] * is_stacked + spec
        if math.prod(shape) > 1 and not slot.is_small:
            groups.setdefault((param, is_stacked) if is_alike else name, []).append(name)

    if arguments.parse_boolean("whole_matrices", whole_matrices):
        specs = give_to_owners(stack, params, arrays, entries, specs, data, mesh)

    whole = []
    for members in groups.values():
        if not _split(specs, {name: entries[name].leaf.shape for name in members}, data, mesh):
            whole += [x for x in members if not fits(1, data) and _is_worth_a_warning(entries[x])]
    _warn(whole, entries, f"have no axis that divides over {axis_name!r}, and stay whole")
    _warn(crossing, entries, "have 4-bit codes that cross shards, and stay whole. Pass bits=8")

    large = {name for members in groups.values() for name in members}
    shardings = {
        name: NamedSharding(
            mesh, _as_partition_spec(spec), memory_kind=memory_kind if name in large else None
        )
        for name, spec in specs.items()
    }
    return annotations.unwrap_variables(trees.replace_leaves(state, shardings))


def _find_mesh(params: Leaves, data: Axes) -> Any:
    """Returns the one mesh that `params` lie on, which must have the axes `data`."""
    meshes = {x.sharding.mesh for x in params.values() if isinstance(x.sharding, NamedSharding)}
    if any(isinstance(mesh, AbstractMesh) for mesh in meshes):  # `eval_shape` forgets the devices.
        devices = jax.sharding.get_mesh()
        meshes = {devices if mesh == devices.abstract_mesh else mesh for mesh in meshes}
    if len(meshes) != 1:
        raise ValueError(
            f"params lie on {len(meshes)} meshes. Give each a NamedSharding on the same one, as in "
            "jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))."
        )
    (mesh,) = meshes
    if unknown := [name for name in data if name not in mesh.axis_names]:
        raise ValueError(
            f"axis_name={unknown[0]!r} is not in the params' mesh. Pass one of {mesh.axis_names}."
        )
    return mesh


def _split(specs: dict[Name, Spec], shapes: dict[Name, Any], data: Axes, mesh: Any) -> bool:
    """Adds `data` to the same axis of all these arrays' `specs`, if one divides in all.

    Returns whether the arrays are now split over `data`.
    """
    used = {axis for name in shapes for names in specs[name] for axis in names}
    if not (data := tuple(axis for axis in data if axis not in used)):
        return True
    sizes = tuple(math.gcd(*sizes) for sizes in zip(*shapes.values(), strict=True))
    shards = tuple(
        max(math.prod(mesh.shape[axis] for axis in names) for names in entries)
        for entries in zip(*map(specs.__getitem__, shapes), strict=True)
    )
    axis = shares.choose_axis(sizes, shards, math.prod(mesh.shape[axis] for axis in data))
    for name in shapes if axis is not None else ():
        specs[name] = [(*x, *data) if i == axis else x for i, x in enumerate(specs[name])]
    return axis is not None


def _as_partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names[0] if len(names) == 1 else names or None for names in spec))


def _is_worth_a_warning(entry: contents.Entry) -> bool:
    """Whether an array is more than a few of the optimizer's settings, such as Muon's."""
    return entry.param is not None or entry.leaf.size > 100


def _warn(names: list[Name], entries: dict[Name, contents.Entry], problem: str) -> None:
    if names:
        listed = "".join(f"\n  {'/'.join(name)} {entries[name].leaf.shape}" for name in names)
        warnings.warn(f"These arrays of the state {problem}:{listed}", stacklevel=3)
