"""Gives the tests and the doctests four CPU devices, and spares them most of the compile time."""

import gc
import os
from pathlib import Path
from unittest import mock

import jax

pytest_plugins = ["tests.run_once", "tests.without_nnx"]

jax.config.update("jax_num_cpu_devices", 4)

# Compiled programs are kept between tests, workers and runs. Subprocesses, such as the demo, use
# other flags, so they get a folder of their own.
_CACHE = Path(__file__).parent / "build" / "compile-cache" / jax.__version__
jax.config.update("jax_compilation_cache_dir", str(_CACHE / "tests"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_CACHE / "subprocesses")

# The tests mostly compile tiny programs. These flags skip LLVM's optimisations, and leave XLA's
# own, which the tests read. Subprocesses, such as the demo, do not inherit them.
_FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if jax.__version_info__[:2] == (0, 10):  # Its older code generator compiles four times as fast.
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
_FLAGS += f" {os.environ.get('XLA_FLAGS', '')}"
# With no more threads than devices, JAX 0.10 can deadlock when many programs are queued behind a
# collective, and then aborts the process.
with mock.patch.dict(os.environ, XLA_FLAGS=_FLAGS, PJRT_NPROC="8"):
    jax.devices()

gc.set_threshold(50_000)  # Tracing makes many objects, and JAX's caches keep them.


def pytest_collection_finish() -> None:
    gc.freeze()  # The modules and the tests stay to the end, so the collector may pass over them.
