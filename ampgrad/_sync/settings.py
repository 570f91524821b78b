"""The settings of one local SGD, and which params of a given model they sync."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from ampgrad._base import axes
from ampgrad._base.trees import Leaves, Name
from ampgrad._comm.codecs import Codec
from ampgrad._forms.compact import Compaction
from ampgrad._sync import vote
from ampgrad._sync.fragments import Fragment, divide
from ampgrad._sync.measured import MeasuredPeriod
from ampgrad._sync.periods import AdaptivePeriod, GivenPeriod
from ampgrad._sync.state import LocalSGDState
from ampgrad._sync.timetable import Timetable

When = GivenPeriod | AdaptivePeriod | MeasuredPeriod


class Method(NamedTuple):
    """How a fragment is synced: what the replicas send, and what they do with the result."""

    axis_names: axes.Axes
    outer: optax.GradientTransformationExtraArgs | None
    codec: Codec | None
    mix: Any  # None if it is known to be 0.
    compaction: Compaction | None  # Of the outer state and the residuals.
    anchor_dtype: Any
    rules: vote.Rules
    is_eager: bool

    @property
    def keeps_residual(self) -> bool:
        return self.codec is not None and self.codec.keeps_residual

    @property
    def sends_only_changes(self) -> bool:
        """Whether the params never travel, so that replicas which started apart cannot meet."""
        return self.codec is not None or self.is_eager


class Sync(NamedTuple):
    when: When
    warmup_steps: Any
    timetable: Timetable
    mask: Any
    is_strided: bool
    sync_state: dict[str, Any]
    method: Method
    is_detached: bool = False  # Whether the other replicas are other programs.

    state_type = LocalSGDState

    @property
    def axis_names(self) -> axes.Axes:
        return self.method.axis_names

    @property
    def keeps_anchor(self) -> bool:
        method = self.method
        needs_changes = method.outer is not None or method.sends_only_changes or self.is_detached
        return needs_changes or method.rules.is_guarded or self.timetable.delays

    @property
    def overlaps(self) -> bool:
        """Whether steps can run beside a transfer."""
        return self.timetable.delays or self.method.is_eager

    @property
    def reads_inner_state(self) -> bool:
        return bool(self.sync_state or self.method.rules.heals)

    def detach(self) -> "Sync":
        """Leaves the syncs to `ampgrad.elastic`."""
        return self._replace(method=self.method._replace(axis_names=()), is_detached=True)

    def divide(self, shared: Leaves) -> list[Fragment]:
        shapes = {name: jnp.shape(x) for name, x in shared.items()}
        return divide(shapes, self.timetable.fragments, self.is_strided)


class Shared(NamedTuple):
    """What travels and among whom, as far as tracing tells."""

    params: Leaves  # All of them, shared or not. Only their shapes and dtypes are read.
    fragments: list[Fragment]
    without_gradient: set[Name]
    tolerances: dict[Name, float]  # Of each param that cannot hold its anchor exactly.
    checks_result: bool
    model_axes: axes.Axes  # Those over which the model is split by hand.
    all_axes: axes.Axes  # Of every sync and of the model, along which a decision must be equal.
    within: axes.Axes  # Those inside a replica.

    @property
    def names(self) -> set[Name]:
        return {name for fragment in self.fragments for name in fragment}
