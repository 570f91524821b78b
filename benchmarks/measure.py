"""Times contenders in turns, so that a noisy machine slows them all alike.

Every step donates its params and state. Each contender runs in its fastest variant, and all must
end with the same params.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

Step = Callable[[Any, Any], Any]  # (state, inputs) -> state


@dataclasses.dataclass
class Contender:
    """One round calls each of `programs` on the donated state."""

    programs: list[Any]
    state: Any
    inputs: Any
    seconds: list[float] = dataclasses.field(default_factory=list)

    @classmethod
    def compile(cls, steps: Sequence[Step], state: Any, inputs: Any) -> "Contender":
        programs = {
            step: jax.jit(step, donate_argnums=0).lower(state, inputs).compile()
            for step in set(steps)
        }
        own_state = jax.tree.map(lambda x: x.copy(), state)
        return cls([programs[step] for step in steps], own_state, inputs)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def temporary_bytes(self) -> int:
        return max(program.memory_analysis().temp_size_in_bytes for program in self.programs)

    def run_round(self) -> float:
        start = time.perf_counter()
        for program in self.programs:
            self.state = program(self.state, self.inputs)
        jax.block_until_ready(self.state)
        return time.perf_counter() - start


def race(contenders: dict[str, Contender], rounds: int) -> None:
    for contender in contenders.values():
        contender.run_round()
    for _ in range(rounds):
        for contender in contenders.values():
            contender.seconds.append(contender.run_round())


def pick_fastest(contenders: dict[str, Contender], word: str) -> Contender:
    """Picks the best of a peer's variants, which all have `word` in their name."""
    return min((c for name, c in contenders.items() if word in name), key=lambda c: c.median)


def compare_times(numerator: Contender, denominator: Contender) -> float:
    """Takes the median over rounds of the two times' ratio."""
    pairs = zip(numerator.seconds, denominator.seconds, strict=True)
    return statistics.median(a / b for a, b in pairs)
