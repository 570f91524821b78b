"""Rows of UTF-8 bytes, for training and for evaluation."""

import hashlib

import numpy as np


class Corpus:
    """A text whose last tenth is held out. A row is `context` inputs and one more target."""

    def __init__(self, text: str, context: int) -> None:
        encoded = text.encode()
        self.digest = hashlib.sha256(encoded).hexdigest()
        self.size = len(encoded)
        tokens = np.frombuffer(encoded, np.uint8)
        self._training, self._held_out = np.split(tokens, [self.size * 9 // 10])
        self._offsets = np.arange(context + 1)

    def batch(self, rows: int, *, seed: int, index: int) -> np.ndarray:
        """Returns `rows` random rows of the training text.

        They depend on the arguments alone, so a resumed run needs no loader state.
        """
        last = len(self._training) - len(self._offsets)
        starts = np.random.default_rng([seed, index]).integers(last, size=rows, endpoint=True)
        return self._cut_rows(self._training, starts)

    def held_out(self, rows: int) -> np.ndarray:
        """Returns `rows` evenly spaced rows of the held-out text."""
        last = len(self._held_out) - len(self._offsets)
        return self._cut_rows(self._held_out, np.linspace(0, last, rows).astype(int))

    def _cut_rows(self, tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return tokens[starts[:, None] + self._offsets].astype(np.int32)
