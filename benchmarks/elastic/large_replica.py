"""One end of a large message. For each line that it reads, it calls a method and prints a line."""

import ctypes
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ampgrad
from benchmarks.elastic import bare

_LEAVES, _BLOCK = 4, 64


class End:
    """Each step adds its `number` and 1 to the params, and is followed by a round.

    With `is_padded`, the model is tiny and its codec pads the message to `size`. A round then has
    next to no arithmetic, as beside an accelerator.
    """

    def __init__(self, folder: str, number: int, replicas: int, size: int, is_padded: bool) -> None:
        self._folder, self._number, self._size = Path(folder), number, size
        padding = ampgrad.Codec(
            lambda x: (x, jnp.ones((len(x), size // _LEAVES), jnp.uint8)),
            lambda codes: codes[0] * codes[1][:, -1:],
            _BLOCK,
            all_gather=True,
        )
        tx = ampgrad.local_sgd(optax.sgd(1.0), "replica", 1, codec=padding if is_padded else None)
        params = [jnp.zeros(_BLOCK if is_padded else size // 4 // _LEAVES) for _ in range(_LEAVES)]
        self._run = ampgrad.elastic.join(
            folder, tx, params, min_replicas=replicas, lockstep=True, grace=120, timeout=170
        )
        self._now: Any = self._run.exchange(*self._run.start())  # It only compiles.
        self._transports: dict[str, bare.ZeroMQ | bare.GRPC] = {}

        @jax.jit(donate_argnums=(0, 1))
        def step(params: Any, opt_state: Any) -> Any:
            grads = optax.tree.full_like(params, -1.0 - number)
            return ampgrad.apply_gradients(tx, grads, opt_state, params)

        self._step = step.lower(*self._now).compile()

    def step(self) -> None:
        self._now = jax.block_until_ready(self._step(*self._now))

    def exchange(self) -> None:
        self._now = jax.block_until_ready(self._run.exchange(*self._now))

    def find_range(self) -> list[float]:
        return [
            float(pick([pick(np.asarray(x)) for x in self._now[0]])) for pick in (np.min, np.max)
        ]

    def reset_peak(self) -> int:
        """Gives back what the compiler has freed, in which small messages could hide."""
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return self.read_peak()

    def read_peak(self) -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def listen(self, name: str) -> int:
        self._transports[name] = getattr(bare, name)(self._folder, self._size)
        return self._transports[name].port

    def connect(self, name: str, ports: list[int]) -> None:
        self._transports[name].connect(ports[1 - self._number])

    def swap(self, name: str, chunk: int) -> None:
        self._transports[name].swap(chunk)


if __name__ == "__main__":
    end = End(*json.loads(sys.argv[1]))
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        began = time.perf_counter()
        result = getattr(end, name)(*arguments)
        print(json.dumps(time.perf_counter() - began if result is None else result), flush=True)
