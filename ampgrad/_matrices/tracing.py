"""An optimizer's update as a program."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from ampgrad._base import trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._jaxpr.graph import prune
from ampgrad._jaxpr.ops import Value, flatten
from ampgrad._matrices.jobs import Job
from ampgrad._matrices.regions import Shapes, find_stages
from ampgrad._matrices.sources import Nest, Source, is_one

_GRADS, _STATE = "0", "1"  # How the names of an update's arguments and results begin.


class Traced(NamedTuple):
    """An update's program, and the param that each of its values is about."""

    nest: Nest
    results: Tree  # Their shapes.
    sources: dict[Value, Source]
    shapes: Shapes  # Of the gradients.
    state_params: dict[Name, Name]  # The source of each array of state that has one.

    @classmethod
    def make(
        cls, step: Callable[..., Any], args: Tree, avals: Leaves, axis_env: Any = None
    ) -> "Traced":
        """Traces `step(*args)`, as a function of the leaves that `avals` names.

        Its arguments begin with the gradients and the state, and it returns updates and a state.
        """

        def call(*given: Any) -> Any:
            return step(*trees.replace_leaves(args, dict(zip(avals, given, strict=True))))

        jaxpr, results = jax.make_jaxpr(call, axis_env=axis_env or None, return_shape=True)(
            *avals.values()
        )
        nest = Nest(prune(flatten(jaxpr)))
        shapes = {name[1:]: x.shape for name, x in avals.items() if name[0] == _GRADS}
        known: dict[Name, Any] = {(_GRADS, *name): name for name in shapes}
        sources: dict[Value, Source] = {}
        # An array of state is about the param whose gradient it takes in, as the first pass finds.
        for _ in range(2 if nest.list_products() else 0):
            sources = nest.find_sources([*map(known.get, avals)])
            ends = zip(trees.name_leaves(results), nest.program.outputs, strict=True)
            known |= {n: sources[x] for n, x in ends if n[0] == _STATE and is_one(sources.get(x))}
        owned = {name[1:]: param for name, param in known.items() if name[0] == _STATE}
        return cls(nest, results, sources, shapes, owned)

    def list_jobs(self, nest: Nest | None = None) -> Iterator[Job]:
        """Yields a job for each region, at any depth."""
        nest = nest or self.nest
        stages = find_stages(nest, self.sources, self.shapes) if self.sources else []
        regions = [region for stage in stages for region in stage]
        yield from (Job.cut_out(region, 1) for region in regions)
        taken = {op for region in regions for op in region.program.ops}
        for body in (x for op, own in nest.bodies.items() if op not in taken for x, _ in own):
            yield from self.list_jobs(body)
