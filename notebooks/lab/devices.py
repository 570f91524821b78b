"""Where replicas run."""

import jax
from jax.sharding import AxisType, Mesh

from benchmarks.common.training import AXIS

REPLICAS = 4


def split_the_cpu() -> None:
    try:
        jax.config.update("jax_num_cpu_devices", REPLICAS)
    except RuntimeError:
        if jax.device_count("cpu") < REPLICAS:
            raise RuntimeError(
                f"JAX started with fewer than {REPLICAS} CPU devices. Restart the kernel, and run "
                "the notebook's first cell first."
            ) from None


def has_enough_for(replicas: int) -> bool:
    return jax.device_count() >= replicas


def make_mesh(replicas: int = REPLICAS) -> Mesh:
    """Gives each replica an accelerator if there are enough, or else a part of the CPU."""
    devices = jax.devices() if has_enough_for(replicas) else jax.devices("cpu")
    return Mesh(devices[:replicas], (AXIS,), axis_types=(AxisType.Auto,))
