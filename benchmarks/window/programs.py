"""Lays a case out on devices, and compiles its contenders from abstract arguments."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.common.shardings import get_shardings
from benchmarks.steps import WINDOW
from benchmarks.window import contenders
from benchmarks.window.attention import Attend
from benchmarks.window.cases import Case

AXIS = "data"
LEAST_SPLIT = 10**6  # FSDP leaves an array with fewer elements whole.
# cuBLAS runs every matmul. Triton's need tuning, which takes a card and most of the compile time.
GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class Compiled(NamedTuple):
    step: Any
    tracing_seconds: float  # Processor time, which a busy machine disturbs less than the clock's.
    compiling_seconds: float


class Setup:
    def __init__(self, case: Case, attend: Attend, devices: list[Any]) -> None:
        self.case, self.mesh = case, Mesh(np.array(devices[: case.devices]), (AXIS,))
        self.model = case.build(case.size, attend, self.mesh)
        self.key = jax.random.key(0)
        self.shapes = jax.eval_shape(self.model.init, self.key)
        self.params = sum(x.size for x in jax.tree.leaves(self.shapes))

    def draw_inputs(self, key: jax.Array) -> Any:
        return self.model.batch(key, WINDOW * self.case.size.rows * self.mesh.size), key

    def abstract_inputs(self) -> Any:
        batch, key = jax.eval_shape(self.draw_inputs, self.key)
        return jax.tree.map(lambda x: self._place(x, AXIS), batch), self._place(key)

    def method(self, name: str) -> contenders.Method:
        return contenders.build(name, self.case, self.model)

    def abstract_state(self, name: str) -> Any:
        def split(x: Any) -> Any:
            is_split = x.ndim > 1 and x.size > LEAST_SPLIT
            return self._place(x, *[None] * (x.ndim - 2), AXIS) if is_split else self._place(x)

        return jax.tree.map(split, jax.eval_shape(self.method(name).init, self.key))

    def lower(self, name: str, state: Any) -> Any:
        step = jax.jit(self.method(name).step, donate_argnums=0, out_shardings=get_shardings(state))
        return step.lower(state, self.abstract_inputs())

    def compile(self, lowered: Any) -> Any:
        return lowered.compile(GPU_OPTIONS if self.mesh.devices[0].platform == "gpu" else None)

    def compile_afresh(self, name: str, state: Any) -> Compiled:
        """Compiles with empty caches, so that no contender gains from an earlier one."""
        jax.clear_caches()
        start = time.process_time()
        lowered = self.lower(name, state)
        traced = time.process_time()
        return Compiled(self.compile(lowered), traced - start, time.process_time() - traced)

    def _place(self, x: Any, *spec: str | None) -> jax.ShapeDtypeStruct:
        sharding = jax.NamedSharding(self.mesh, jax.P(*spec))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def count_device_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(x.dtype.itemsize * int(np.prod(x.sharding.shard_shape(x.shape))) for x in leaves)
