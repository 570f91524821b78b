"""Running as one of several processes. Alone, none of this communicates."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from ampgrad.demo import DemoError

CPU_DEVICES = 4
# Launchers whose variables JAX reads by itself.
_LAUNCHER_SIZES = "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"


def join(*, always: bool = False) -> None:
    """Joins the environment's cluster, shares out four CPU devices, and lets one process print."""
    size, rank = _read_setting("JAX_NUM_PROCESSES"), _read_setting("JAX_PROCESS_ID")
    launched = max(_read_setting(name) or 1 for name in _LAUNCHER_SIZES)
    if always or launched > 1 or size or os.environ.get("JAX_COORDINATOR_ADDRESS"):
        try:
            jax.distributed.initialize(num_processes=size, process_id=rank)
        except (ValueError, RuntimeError) as error:
            raise DemoError(
                f"Cannot join a cluster: {str(error).splitlines()[0].rstrip('.')}. Set "
                "JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID."
            ) from None
    if "JAX_NUM_CPU_DEVICES" not in os.environ:
        with contextlib.suppress(RuntimeError):  # JAX is already running, with devices of its own.
            jax.config.update("jax_num_cpu_devices", max(CPU_DEVICES // (size or launched), 1))
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only process 0 fills a compilation cache. On JAX 0.12.1, a collective then hangs between
        # the program that it loads and the one that the others compile.
        jax.config.update("jax_enable_compilation_cache", False)
    if jax.process_index() > 0:  # By descriptor, because Gloo prints too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def make_mesh(axis_name: str) -> Mesh:
    """Puts a replica on each device. `jax.make_mesh` refuses several GPU hosts or TPU slices."""
    return Mesh(jax.devices(), (axis_name,), axis_types=(AxisType.Auto,))


def _read_setting(name: str) -> int | None:
    text = os.environ.get(name, "")
    if text and not text.isdecimal():
        raise DemoError(f"{name}={text!r} is not a whole number. Correct or unset it.")
    return int(text) if text else None


def holds_anywhere(flag: bool) -> bool:
    return flag if jax.process_count() == 1 else bool(multihost_utils.process_allgather(flag).any())


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
    """Raises one process's `DemoError` on all, which would otherwise wait for it."""
    message = ""
    try:
        yield
    except DemoError as error:
        message = str(error)
    for process, text in enumerate(_gather(message)):
        if text:
            raise DemoError(f"On process {process}: {text}" if process else text)


def require_same(settings: dict[str, Any]) -> None:
    first, *others = _gather(settings)
    for process, other in enumerate(others, 1):
        for name, value in first.items():
            if other[name] != value:
                raise DemoError(
                    f"Process {process} has {name} {other[name]}, not {value}. Give every process "
                    "the same flags and text."
                )


def _gather(value: Any) -> list[Any]:
    if jax.process_count() == 1:
        return [value]
    encoded = json.dumps(value).encode()
    longest = multihost_utils.process_allgather(len(encoded)).max()
    rows = multihost_utils.process_allgather(np.frombuffer(encoded.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]
