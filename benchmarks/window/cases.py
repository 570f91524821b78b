"""The models that are compared, with their sizes and their targets on H100s."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax.sharding import Mesh

from benchmarks.window.attention import Attend
from benchmarks.window.model import Model, Size
from benchmarks.window.models import experts, gemma, gpt, llama, translator, vision


class Target(NamedTuple):
    """Upper limits. A case without one is judged against one large batch and the plain loop."""

    ms: float
    peak_gb: float
    network_ms: float | None = None
    sent: float | None = None  # Bytes per param.
    contender: str = "ampgrad"


class Case(NamedTuple):
    build: Callable[[Size, Attend, Mesh], Model]
    size: Size
    target: Target | None = None
    devices: int = 1  # More than one share the params, by FSDP.
    is_lean: bool = False  # Whether ampgrad keeps the optimizer's state in 8 bits.
    fp8_target: Target | None = None

    @property
    def contender(self) -> str:
        """The one that is judged. The others under `autocast` have its schedule."""
        return self.target.contender if self.target else "ampgrad"


_TIED, _UNTIED = (functools.partial(llama.build, is_tied=x) for x in (True, False))
_1B = Size(2048, 16, 8192, 128_256, 2048, head=64)
_8B = Size(4096, 32, 14_336, 128_256, 2048)

CASES = {
    "1B": Case(_TIED, _1B, Target(290, 23.6), fp8_target=Target(245, 23.6)),
    "1B-long": Case(_TIED, _1B._replace(length=8192), Target(1340, 28)),
    "8B": Case(_UNTIED, _8B, Target(1600, 66), is_lean=True),
    "8B-fsdp": Case(
        _UNTIED,
        _8B,
        Target(1570, 25, 3300, 7, "together=8"),
        devices=8,
        fp8_target=Target(1170, 25),
    ),
    "linen": Case(gpt.build_scanned, Size(2048, 24, 8192, 50_304, 1024, rows=2)),
    "unrolled": Case(gpt.build_unrolled, Size(2048, 8, 8192, 50_304, 1024, rows=2)),
    "nnx": Case(gemma.build, Size(2048, 18, 8192, 256_000, 2048)),
    "translator": Case(translator.build, Size(1536, 12, 6144, 32_128, 512, rows=4, head=64)),
    "experts": Case(experts.build, Size(1024, 16, 2816, 32_000, 1024, rows=2)),
    "vision": Case(vision.build, Size(1536, 24, 6144, 1000, 256, rows=8, head=64)),
}

# For the CPU, in place of any case's own size.
SIZES = {
    "small": Size(256, 3, 768, 4096, 64, rows=2, head=64),
    "tiny": Size(16, 2, 32, 64, 4, rows=2, head=4),
}
