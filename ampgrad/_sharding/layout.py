"""Where an array with a leading replica axis lives on a mesh."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ampgrad._base import arguments
from ampgrad._base.axes import Axes
from ampgrad._base.trees import Tree
from ampgrad._sharding import processes

Spec = list[Axes]  # The mesh axes of each axis of an array.


class Layout(NamedTuple):
    """A mesh, and those of its axes that the replicas lie along."""

    mesh: Mesh
    axes: Axes

    @classmethod
    def parse(cls, mesh: Any, axis_name: Any) -> "Layout":
        """Returns the layout for a user's `mesh` and `axis_name`, or raises if they do not fit."""
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f"mesh={mesh!r} is not a mesh. Make one with "
                "jax.sharding.Mesh(jax.devices(), ('replica',)), which unlike jax.make_mesh also "
                "takes the devices of several hosts or slices."
            )
        axes = arguments.parse_axes("axis_name", axis_name)
        if not set(axes) <= set(mesh.axis_names):
            raise ValueError(
                f"axis_name={axis_name!r} is not in the mesh. Pass one of {mesh.axis_names}."
            )
        return cls(mesh, axes)

    @property
    def replicas(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def make_sharding(self, *spec: Any) -> NamedSharding:
        """Returns the sharding with this `spec` on the mesh."""
        context = jax.sharding.get_abstract_mesh()  # Inside shard_map, only this one is allowed.
        return NamedSharding(context if context.manual_axes else self.mesh, PartitionSpec(*spec))

    def read_inner_spec(self, leaf: Any) -> tuple[Any, ...]:
        """Returns the spec of `leaf` without the replicas' axes."""
        others = set(self.mesh.axis_names) - set(self.axes)

        def drop_replica_axes(entry: Any) -> Any:
            names = entry if isinstance(entry, tuple) else (entry,)
            return tuple(name for name in names if name in others) or None

        return tuple(map(drop_replica_axes, read_spec(leaf)))

    def place(self, leaf: Any, *spec: Any) -> jax.Array:
        """Gives `leaf` this sharding, inside or outside `jit`."""
        if not arguments.is_traced(leaf):
            return processes.place(leaf, self.make_sharding(*spec))
        if AxisType.Explicit in self.mesh.axis_types:
            sharding = self.make_sharding(*spec)
            place = jax.reshard if sharding.mesh.manual_axes else jax.device_put
            return place(leaf, sharding)
        # A tracer does not show its sharding on an Auto mesh, so leave the rest to the compiler.
        free = PartitionSpec.UNCONSTRAINED
        spec = tuple(free if entry is None else entry for entry in spec)
        return jax.lax.with_sharding_constraint(leaf, self.make_sharding(*spec))

    def place_rows(self, rows: Any) -> jax.Array:
        """Puts each entry of the leading axis on its replica, sharded there as it was."""
        return self.place(rows, self.axes, *self.read_inner_spec(rows)[1:])


def read_spec(leaf: Any) -> tuple[Any, ...]:
    """Returns the known sharding of `leaf`, with an entry for each of its axes."""
    sharding = getattr(jax.typeof(leaf) if arguments.is_traced(leaf) else leaf, "sharding", None)
    spec = tuple(sharding.spec) if isinstance(sharding, NamedSharding) else ()
    return spec + (None,) * (len(getattr(leaf, "shape", ())) - len(spec))


def choose_out_sharding(aval: Any) -> Any:
    """Returns the `out_sharding` that gives an array the type `aval`, if one is needed."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def list_axes(entry: Any) -> Axes:
    """Returns the mesh axes in one entry of a spec."""
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def count_shards(leaf: Any) -> tuple[int, ...]:
    """Returns into how many shards each axis of `leaf` is known to be divided."""
    sharding = getattr(jax.typeof(leaf) if arguments.is_traced(leaf) else leaf, "sharding", None)
    sizes = sharding.mesh.shape if isinstance(sharding, NamedSharding) else {}
    return tuple(math.prod(sizes[axis] for axis in list_axes(entry)) for entry in read_spec(leaf))


def replace_empty(operands: Tree) -> Tree:
    """Replaces each empty operand of a `shard_map`'s body with a new empty array.

    JAX 0.11's compiler crashes if the body reads one.
    """
    return jax.tree.map(lambda x: x if jnp.size(x) else jnp.zeros_like(x), operands)


def find_hidden_axes(mesh: Any) -> Axes:
    """Returns the mesh axes over which an array may be sharded without its type showing it."""
    return tuple(name for name in mesh.auto_axes if mesh.shape[name] > 1)


def has_cpus(meshes: Iterable[Any]) -> bool:
    """Whether abstract meshes are of CPUs. If none names its devices, the default backend tells."""
    found = (mesh.abstract_device for mesh in meshes)
    return next((x.device_kind for x in found if x), jax.default_backend()) == "cpu"


def hide_explicit_axes(fn: Callable[..., list[Any]], mesh: Any, like: list[Any]) -> Any:
    """Has `fn` see only Auto axes, and shards its results `like` these; for `None`, not at all."""

    def run(*arrays: Any) -> Any:
        shardings = [NamedSharding(mesh, PartitionSpec(*read_spec(x))) for x in like]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)(
                *arrays
            )

    return run if mesh.explicit_axes else fn


def count_explicit_shards(leaf: Any, axis: int) -> int:
    """Returns into how many shards the Explicit axes of a mesh divide `axis` of `leaf`."""
    sharding = jax.typeof(leaf).sharding
    entry = sharding.spec[axis] if axis < len(sharding.spec) else None
    names = entry if isinstance(entry, tuple) else (entry,)
    return math.prod(sharding.mesh.shape.get(name, 1) for name in names)


def cut_across_shards(leaf: jax.Array, axis: int, count: int) -> jax.Array:
    """Splits `axis` into `count` runs, each sharded as the whole was.

    A plain reshape would leave each run on a few devices, and the others idle.
    """
    before, size, after = leaf.shape[:axis], leaf.shape[axis] // count, leaf.shape[axis + 1 :]
    sharding = jax.typeof(leaf).sharding
    if any(sharding.spec):
        spec = PartitionSpec(*sharding.spec[:axis], None, *sharding.spec[axis:])
        target = NamedSharding(sharding.mesh, spec)
        return jnp.reshape(leaf, (*before, count, size, *after), out_sharding=target)
    runs = leaf.reshape(*before, count, size, *after)
    if not (arguments.is_traced(leaf) and sharding.mesh.auto_axes):
        return runs
    # A type does not show Auto axes. Dealing the rows out in turn keeps their sharding, so the runs
    # take it from there, in a selection that the compiler cannot see through.
    free: list[Any] = [PartitionSpec.UNCONSTRAINED] * leaf.ndim
    spec = PartitionSpec(*free[:axis], None, *free[axis:])
    runs = jax.lax.with_sharding_constraint(runs, NamedSharding(sharding.mesh, spec))
    dealt = leaf.reshape(*before, size, count, *after).swapaxes(axis, axis + 1)
    return jnp.where(jax.lax.optimization_barrier(jnp.array(False)), dealt, runs)
