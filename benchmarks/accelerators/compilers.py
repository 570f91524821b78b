"""Devices that XLA compiles for, though none is attached."""

import importlib.resources
import importlib.util
import os
import re
from typing import Any

import jax
from jax.experimental import topologies

_H100 = b'device_description_str: "NVIDIA H100 80GB HBM3"'


def find_targets() -> dict[str, list[Any]]:
    """Finds eight devices of each kind. The TPU's compiler is there only if libtpu is installed."""
    found = {"H100": make_h100s()}
    if importlib.util.find_spec("libtpu"):
        found["TPU v5e"] = list(topologies.get_topology_desc("v5e:2x4", "tpu").devices)
    return found


def make_h100s() -> list[Any]:
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Or libtpu asks a cloud's metadata server.
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    jax.config.update("jax_platforms", "cpu")
    topology = topologies.get_topology_desc(
        platform="cuda", topology="1x1x8", target_config=_read_h100_description()
    )
    return list(topology.devices)


def _read_h100_description() -> str:
    """Reads XLA's description of the card, which is built into its CUDA plugin as text."""
    plugin = importlib.resources.files("jax_plugins.xla_cuda12") / "xla_cuda_plugin.so"
    before, found, _ = plugin.read_bytes().partition(_H100)
    starts = [match.start() for match in re.finditer(rb"gpu_device_info \{", before)]
    if not (found and starts):
        raise RuntimeError(f"The CUDA plugin of JAX {jax.__version__} does not describe an H100.")
    return (before[starts[-1] :] + found).decode()
