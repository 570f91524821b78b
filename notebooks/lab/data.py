"""Ways to cut text into rows. A row is the model's inputs and one more target."""

import encodings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ampgrad.demo.data import Corpus
from benchmarks.common import texts

PADDING = 0
HELD_OUT_ROWS = 512


class Data(NamedTuple):
    # From a seed and (steps, replicas, rows), an array of that many rows. A seed gives one stream
    # of rows, so that runs which cut it differently still see the same tokens in the same order.
    draw: Callable[[int, tuple[int, int, int]], np.ndarray]
    held_out: np.ndarray


def read_four_kinds() -> dict[str, str]:
    """Reads the two stored texts, and two that vary a little with NumPy's and Python's versions."""

    def join(folder: str, pattern: str) -> str:
        paths = sorted(Path(folder).glob(pattern))
        return "\n".join(path.read_text("utf-8", "replace") for path in paths)

    return {
        "English": texts.read("English"),
        "Python": texts.read("Python"),
        "C": join(np.get_include(), "**/*.h"),
        "Code pages": join(encodings.__path__[0], "cp*.py"),
    }


def cut_windows(text: str, context: int) -> Data:
    """Cuts full rows that start anywhere."""
    corpus = Corpus(text, context)

    def draw(seed: int, shape: tuple[int, int, int]) -> np.ndarray:
        return corpus.batch(int(np.prod(shape)), seed=seed, index=0).reshape(*shape, -1)

    return Data(draw, corpus.held_out(HELD_OUT_ROWS))


def pad_pieces(pieces: Sequence[str], context: int) -> Data:
    """Puts a piece in each row, cut or padded to fit. The last tenth is held out."""
    rows = np.full((len(pieces), context + 1), PADDING, np.int32)
    for row, piece in zip(rows, pieces, strict=True):
        tokens = list(f"\n{piece}\n".encode()[: context + 1])
        row[: len(tokens)] = tokens
    training, held_out = np.split(rows, [len(rows) * 9 // 10])

    def draw(seed: int, shape: tuple[int, int, int]) -> np.ndarray:
        return training[np.random.default_rng(seed).integers(len(training), size=shape)]

    return Data(draw, held_out)


class Junk(NamedTuple):
    """Bursts of steps in which all rows repeat one printable byte, after an eighth of the run."""

    length: int
    every: int

    def steps(self, total: int) -> np.ndarray:
        later = np.arange(total // 8, total)
        return later[(later - total // 8) % self.every < self.length]

    def add_to(self, clean: Data) -> Data:
        """Adds the bursts to the training rows. The seed picks each burst's byte."""

        def draw(seed: int, shape: tuple[int, int, int]) -> np.ndarray:
            rows, steps = clean.draw(seed, shape), self.steps(shape[0])
            repeated = np.random.default_rng([seed, 1]).integers(33, 127, len(steps))
            rows[steps] = np.repeat(repeated, self.length)[: len(steps), None, None, None]
            return rows

        return Data(draw, clean.held_out)


def deal_shards(kinds: Sequence[str], context: int, *, iid: bool) -> Data:
    """Deals equal parts of each text. A replica reads all if `iid`, or else only its own.

    Either way a step holds the same rows, so data parallelism cannot tell the two apart.
    """
    parts = [cut_windows(text, context) for text in kinds]

    def draw(seed: int, shape: tuple[int, int, int]) -> np.ndarray:
        steps, replicas, rows = shape
        if replicas * rows % len(parts) or not (iid or replicas == len(parts)):
            raise ValueError(
                f"{len(parts)} texts do not divide among {replicas} replicas of {rows} rows. Use "
                "one replica per text, or iid=True and a multiple of that many rows."
            )
        each = steps, 1, replicas * rows // len(parts)
        by_text = np.concatenate([part.draw(seed, each) for part in parts], axis=1)
        return (by_text.swapaxes(1, 2) if iid else by_text).reshape(*shape, -1)

    return Data(draw, np.concatenate([part.held_out[:: len(parts)] for part in parts]))
