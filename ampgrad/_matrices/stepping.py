"""Runs an optimizer's update, with its matrix products moved to the matrices' owners.

The update is traced for whole arrays and rewritten, so it needs to know nothing of this. Only the
place of the work changes. What cannot be moved is left to the compiler, as it was written.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AxisType

from ampgrad._base import trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.graph import prune, sort
from ampgrad._jaxpr.ops import Op, Program
from ampgrad._matrices import dealing, travel
from ampgrad._matrices.jobs import Job
from ampgrad._matrices.regions import find_stages
from ampgrad._matrices.sources import Nest
from ampgrad._matrices.tracing import Traced
from ampgrad._matrices.travel import Owners
from ampgrad._sharding import layout


def update(step: Callable[..., Any], *args: Tree, **extra_args: Any) -> tuple[Tree, Tree]:
    """Returns what the Optax update `step` does, with each matrix stepped on one device."""
    given = *args, extra_args
    arrays: Leaves = {n: x for n, x in trees.name_leaves(given).items() if isinstance(x, jax.Array)}
    mesh = find_mesh(arrays.values())
    # JAX refuses to multiply matrices whose types are sharded, so the types forget their axes.
    hidden = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    avals = {name: _hide_sharding(jax.typeof(x), hidden) for name, x in arrays.items()}
    try:
        with jax.sharding.use_abstract_mesh(hidden):
            traced = Traced.make(lambda *x: step(*x[:-1], **x[-1]), given, avals)
    except ValueError:  # It names Explicit axes itself, or else raises the same below.
        return step(*args, **extra_args)

    def run(*arrays: Any) -> list[Any]:
        return _Rewriter(traced, Owners.find(hidden)).run(traced.nest, arrays)

    # Each result has the name of the argument that it replaces.
    results = trees.name_leaves(traced.results).items()
    like = [arrays[n] if n in arrays and arrays[n].shape == x.shape else None for n, x in results]
    leaves = layout.hide_explicit_axes(run, mesh, like)(*arrays.values())
    return jax.tree.structure(traced.results).unflatten(leaves)


def find_mesh(arrays: Iterable[jax.Array]) -> Any:
    """Returns the abstract mesh that the arrays lie on, or else the one that is set."""
    meshes = *(jax.typeof(x).sharding.mesh for x in arrays), jax.sharding.get_abstract_mesh()
    return max(meshes, key=lambda mesh: mesh.size)


def _hide_sharding(aval: Any, mesh: Any) -> Any:
    is_explicit = aval.sharding.mesh.explicit_axes
    return aval.update(sharding=jax.NamedSharding(mesh, jax.P())) if is_explicit else aval


class _Rewriter(NamedTuple):
    traced: Traced
    owners: Owners

    def run(self, nest: Nest, arrays: Sequence[Any]) -> list[Any]:
        """Runs a program, with the regions of each stage replaced by one op that deals them."""
        program = nest.program
        new: dict[Op, Op | None] = {}
        for stage in find_stages(nest, self.traced.sources, self.traced.shapes):
            jobs = [Job.cut_out(region, self.owners.total) for region in stage]
            deals = dealing.deal(jobs, self.owners.total)
            if dealt := {run.job for hands in deals for hand in hands for run in hand.runs}:
                regions = [job.region.program for job in jobs if job in dealt]
                new |= _replace(regions, functools.partial(self._play, deals))
        for op in nest.bodies.keys() - new.keys():
            if op.name in control_flow.RULES and nest.list_products([op]):
                new[op] = dataclasses.replace(
                    op, rule=functools.partial(self._enter, nest.bodies[op])
                )
        ops = [x for op in program.ops if (x := new.get(op, op))]
        return prune(dataclasses.replace(program, ops=sort(ops))).run(arrays)

    def _play(self, deals: list[list[dealing.Hand]], op: Op, arrays: list[Any]) -> list[Any]:
        with jax.sharding.use_abstract_mesh(self.owners.mesh):
            results = travel.play(deals, dict(zip(op.operands, arrays, strict=True)), self.owners)
        return [results[x] for x in op.results]

    def _enter(self, bodies: list[tuple[Nest, Any]], op: Op, arrays: list[Any]) -> Sequence[Any]:
        """Runs a loop or a branch that is about several params, and deals within it."""
        return control_flow.bind_resized(
            op, [functools.partial(self.run, x) for x, _ in bodies], arrays
        )


def _replace(regions: Sequence[Program], rule: Callable[..., Any]) -> dict[Op, Op | None]:
    """Returns one op that makes all the regions' outputs by `rule`, in place of their makers."""
    inputs = [*dict.fromkeys(x for region in regions for x in region.inputs)]
    outputs = dict.fromkeys(x for region in regions for x in region.outputs)
    *others, last = (op for x in regions for op in x.ops if outputs.keys() & op.results)
    joined = Op(lax.copy_p, {}, inputs, [*outputs], last.names, last.origin, rule)
    return {**dict.fromkeys(others), last: joined}
