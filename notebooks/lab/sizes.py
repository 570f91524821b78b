"""The sizes at which a notebook can run."""

import dataclasses

import jax

from ampgrad.demo.model import LanguageModel
from benchmarks.common import texts

from . import devices


@dataclasses.dataclass(frozen=True)
class Size:
    model: LanguageModel
    text_name: str
    rows: int  # In one replica's batch.
    steps: int  # Of a usual run. A notebook may take a multiple or a part.
    seeds: range  # For the results. Tuning has a seed of its own.
    tunes: bool = True

    def read_text(self) -> str:
        return texts.read(self.text_name)


SIZES = {
    "short": Size(LanguageModel(16, 1, 8), "English", 4, 128, range(1, 3), tunes=False),
    "cpu": Size(LanguageModel(32, 1, 16), "English", 8, 1024, range(1, 4)),
    "accelerator": Size(LanguageModel(192, 4, 64), "Python", 16, 4096, range(1, 6)),
}


def start(name: str) -> Size:
    """Splits the CPU and returns the size. Call it first, since JAX's devices are then fixed."""
    if name not in SIZES:
        raise ValueError(f"SIZE={name!r} is unknown. Use one of {', '.join(map(repr, SIZES))}.")
    devices.split_the_cpu()
    print(f"Size {name!r}, JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    return SIZES[name]
