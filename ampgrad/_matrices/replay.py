"""Runs a region's program again, in another mesh or on one entry of a stack."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from ampgrad._base import axes
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.ops import Op, Value
from ampgrad._jaxpr.rows import Rows, resize_params
from ampgrad._matrices.sources import Nest

Placed = dict[Value, Rows]  # Where each value that has one stack axis has it.

_MOST_UNROLLED = 8


def replay(
    nest: Nest, arrays: Sequence[Any], placed: Placed, varying: frozenset[Hashable]
) -> list[Any]:
    """Runs a program in the current mesh, on one entry along the `placed` axis, if any."""
    env, mesh = nest.program.make_env(arrays), jax.sharding.get_abstract_mesh()
    names = source_info_util.current_name_stack()

    def fetch(values: Sequence[Value]) -> list[Any]:
        # A literal's type names the mesh that it was traced in.
        arrays: Any = (env[x] if x in env else np.asarray(x.literal) for x in values)
        return [axes.vary(x, varying) for x in arrays]

    for op in nest.program.ops:
        with op.restore_context(names), jax.sharding.use_abstract_mesh(mesh):
            if op in nest.bodies and op.name in control_flow.RULES:
                bodies = [
                    functools.partial(replay, body, placed=placed, varying=varying)
                    for body, _ in nest.bodies[op]
                ]
                results = control_flow.bind_resized(_unroll(op), bodies, fetch(op.operands))
            else:
                places = [placed.get(x) for x in (*op.operands, *op.results)]
                unplaced = dict.fromkeys({"sharding", "out_sharding"} & op.params.keys())
                results = op.bind(fetch(op.operands), **unplaced, **resize_params(op, places, 1))
        env.update(zip(op.results, results, strict=True))
    return fetch(nest.program.outputs)


def _unroll(op: Op) -> Op:
    """Unrolls a short scan. A GPU would copy its matrix in every trip."""
    if op.name != "scan" or not 0 < op.params["length"] <= _MOST_UNROLLED:
        return op
    return dataclasses.replace(op, params=op.params | {"unroll": op.params["length"]})
