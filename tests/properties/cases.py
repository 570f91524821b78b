"""What the model and the library are both given, as plain data that prints as Python."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

AXES = "slow", "fast"  # The replicas form a grid over these.
SYNCS = "local_sgd", "diloco", "slowmo", "adaptive_local_sgd"
TRACKED = "value", "weight", "grad_norm", "update_norm"
RATE, MOMENTUM, B1, B2, EPS, DECAY, CLIP = 0.125, 0.5, 0.75, 0.875, 0.125, 0.25, 1.5


@dataclasses.dataclass(frozen=True)
class Cycle:
    """A schedule that repeats its values, for Python and JAX integers alike."""

    values: tuple

    def __call__(self, count):
        values = jnp.asarray(self.values) if isinstance(count, jax.Array) else np.array(self.values)
        return values[count % len(self.values)]


@dataclasses.dataclass(frozen=True)
class Leaf:
    shape: tuple[int, ...]
    dtype: str
    shared: bool = True  # Its entry in a `mask`.
    freezes: bool = False  # Whether a freezing `Program` gives it `None` as its gradient.


class Inner(NamedTuple):
    kind: str  # "sgd", "momentum", "adam" or "adamw".
    rate: float | Cycle = RATE
    clip: str | None = None  # "values", "optax_norm" or "ampgrad_norm".
    records: bool = False  # Whether its state keeps the last `value` and `weight` that it got.


class Program(NamedTuple):
    """One compiled step. A run can go from one to another at any call, as on a resume."""

    entry: str  # "update" or "apply_gradients".
    wrappers: list[tuple[str, dict]]  # Each one's name and keyword arguments, innermost first.
    freezes: bool = False
    narrow_grads: bool = False  # Whether gradients have their params' dtypes, or are fp32.
    flag: str | None = None  # "flush" or "sync", given as Python's `True` on every call.
    has_batch: bool = True  # Otherwise it passes `None` for the gradients.


class Setting(NamedTuple):
    tree: Any  # Of `Leaf`.
    inner: Inner
    programs: list[Program]
    grid: tuple[int, int]
    launcher: str  # "jit", "vmap" or "per_replica".
    extras: list[str]  # The extra arguments that are passed at all.


class Call(NamedTuple):
    seed: int = 0  # Of the gradients, weights and losses.
    fault: Mapping[str, float] = {}  # Writes numbers into "grads", "weight" or "value".
    struck: int | None = None  # The replica that has the fault, or `None` for all.
    flag: str | None = None  # "flush" or "sync".
    before: str | None = None  # "edit" or "scatter" the params, or resume by "flax" or "orbax".
    program: int = 0


def keeps_anchor(given):
    return any(given.get(key) for key in ("outer_learning_rate", "codec", "delay"))


def trained(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype != "int32"]


def per_value(tree, read):
    """`read(leaf)` for each trained value, with the leaves laid end to end."""
    leaves = trained(tree)
    return np.repeat([read(leaf) for leaf in leaves], [int(np.prod(x.shape)) for x in leaves])
