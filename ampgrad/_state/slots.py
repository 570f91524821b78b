"""The words in which a part declares its state.

A state is a `NamedTuple` whose last fields are `options` and `inner_state`. Each other field is a
`Slot`. State that only some settings need is an `Option`: it lies under a key of `options`, which
is absent while the setting is off. Restoring, resizing, merging, healing and the reports all work
from these declarations.

No field or key may be called `count`, `value`, `grad`, `scale` or `learning_rate`, because
`optax.tree.get` must find the inner optimizer's.
"""

import dataclasses
import enum
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from ampgrad._base.trees import Leaves, Name

State = TypeVar("State", bound=tuple[Any, ...])
Class = TypeVar("Class", bound=type)
Metrics = dict[str, jax.Array]
Combine = Callable[[jax.Array, jax.Array], jax.Array]

OPTIONS, INNER = "options", "inner_state"
STACKED = "stacked_"  # Before the key of an option that has a row for each replica.


class Place(enum.IntEnum):
    """Where a wrapper runs, and so where its state is nested, from the outside in."""

    WINDOW = enum.auto()
    MASTERS = enum.auto()
    AVERAGE = enum.auto()
    SYNC = enum.auto()
    SCALE = enum.auto()
    GUARD = enum.auto()  # Any other guard. Several go by their names.


class Like(enum.Enum):
    """What a slot is shaped like."""

    NUMBER = enum.auto()  # Or a few of them.
    HISTORY = enum.auto()  # A short array, which is never split among replicas.
    FRAGMENTS = enum.auto()  # A number for each fragment of a sync.
    PARAMS = enum.auto()
    PIECES = enum.auto()  # For each fragment, a flat dict of arrays like its pieces of the params.
    RECORD = enum.auto()  # Its keys describe the settings, and its values mean nothing.


class Merge(enum.Enum):
    """How several replicas' floats become one. Integers and flags are the first replica's."""

    MEAN = enum.auto()
    SMALLEST = enum.auto()
    SUM = enum.auto()  # Each has a term of one sum, which must survive a change in their number.


class Heal(enum.Enum):
    """What happens to a slot when a sync restores a replica that went wrong."""

    KEEP = enum.auto()
    COPY = enum.auto()  # From a sound replica, if the wrapper is inside the sync.
    RESET = enum.auto()  # To zeros, if the wrapper is outside it.


class Role(enum.Enum):
    """What a slot tells about the run as a whole."""

    MASTERS = enum.auto()
    AVERAGE = enum.auto()
    ANCHOR = enum.auto()
    REPLICAS = enum.auto()  # How many are synced, or 0 before the first step.
    STEPS_APART = enum.auto()  # Since the replicas last met.


class Loss(NamedTuple):
    """What training would miss without a slot, in the words of an error."""

    what: str
    remedy: str
    shown_by: str | None = None  # The field that is 0 if nothing is lost. By default, the slot.


@dataclasses.dataclass(frozen=True)
class Slot:
    """One stored field, as in `Annotated[jax.Array, Slot(...)]`. A plain counter needs none."""

    key: str = ""  # `declare` fills in that of a field.
    like: Like = Like.NUMBER
    label: str = "counters"  # Its row in `memory_report`.
    merge: Merge = Merge.MEAN
    on_heal: Heal = Heal.KEEP
    role: Role | None = None
    loss: Loss | None = None  # None if it may be dropped without a word.
    discard: str | None = None  # A name by which `adopt` can drop it apart from its wrapper.

    @property
    def path(self) -> Name:
        """Where it lies within its state."""
        return (self.key,)

    @property
    def is_small(self) -> bool:
        return self.like not in (Like.PARAMS, Like.PIECES)


@dataclasses.dataclass(frozen=True)
class Option(Slot):
    """A slot under `options`. As an attribute of its state, it reads as `None` while it is off."""

    starts_at: float | None = None  # Its first value, if it may be turned on in mid-run.
    may_be_narrow: bool = False  # Whether a setting keeps it in bf16.
    may_stack: bool = False  # Whether `mesh` gives it a row for each replica, under another key.
    signed_flag: str | None = None  # A number in it whose sign is a flag.

    @property
    def path(self) -> Name:
        return OPTIONS, self.key

    @property
    def is_stacked(self) -> bool:
        return self.key.startswith(STACKED)

    def find_key(self, state: Any) -> str | None:
        """Returns the key that it has in `state`, or `None` if it is off."""
        return next((key for key in (self.key, STACKED + self.key) if key in state.options), None)

    def __get__(self, state: Any, _: type | None = None) -> Any:
        return self if state is None else state.options.get(self.find_key(state))


# Takes an old and a new state's own leaves, by name, and the names in `adopt`'s `discard`. Returns
# the old ones in the new ones' form, and those of the new ones that may take an old value.
Convert = Callable[[Leaves, Leaves, list[str]], tuple[Leaves, Leaves]]


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """The declaration of one wrapper's state. `declare` describes the fields."""

    state: type
    name: str
    place: Place
    slots: tuple[Slot, ...]
    title: str
    discard: str
    metrics: Mapping[str, Combine]
    report: Callable[[Any, Metrics], Metrics] | None
    convert: Convert | None
    skips: str
    skips_non_finite: bool

    @property
    def order(self) -> tuple[Place, str]:
        return self.place, self.name

    @property
    def is_guard(self) -> bool:
        return self.place >= Place.SCALE

    @property
    def options(self) -> list[Option]:
        return [slot for slot in self.slots if isinstance(slot, Option)]

    @property
    def counters(self) -> list[str]:
        """The fields that hold one number."""
        fields = (slot for slot in self.slots if not isinstance(slot, Option))
        return [slot.key for slot in fields if slot.like is Like.NUMBER]


KINDS: dict[type, Kind] = {}  # By the class of their state.
STORED_CLASSES: dict[str, type] = {}


def declare(
    state: type,
    name: str,
    place: Place,
    *,
    discard: str,
    title: str | None = None,
    metrics: Mapping[str, Combine] | None = None,
    report: Callable[[Any, Metrics], Metrics] | None = None,
    convert: Convert | None = None,
    skips: str = "",
    skips_non_finite: bool = False,
) -> None:
    """Makes a wrapper's state known to the step and to every tool.

    Args:
        state: Its class.
        name: Its factory, as errors name it.
        place: Where it runs.
        discard: Its name in `adopt`'s `discard`.
        title: A shorter name for errors about checkpoints, if `name` is clumsy there.
        metrics: Its keys of `metrics`, each with the rule that gives the worse of two figures.
            One that names a field is read from that field.
        report: Works out the other figures, from the state and from those of the wrappers inside.
        convert: Fits a state of other settings to a new one, if equal shapes are not enough.
        skips: For a guard, the field that counts the steps that it has skipped. `metrics` reports
            it, and `applied`.
        skips_non_finite: Whether a guard skips every gradient that is not finite.
    """
    hints = typing.get_type_hints(state, include_extras=True)
    *fields, options, inner = hints
    is_guard = place >= Place.SCALE
    if (options, inner) != (OPTIONS, INNER) or (is_guard and not {skips, "applied"} <= {*fields}):
        raise TypeError(
            f"{state.__name__} must end with the fields `options` and `inner_state`. A guard also "
            "needs the flag `applied`, and a counter that `skips` names."
        )
    declared = (getattr(hints[field], "__metadata__", [Slot()])[0] for field in fields)
    own = [dataclasses.replace(x, key=field) for x, field in zip(declared, fields, strict=True)]
    if is_guard and any(x.on_heal is Heal.RESET or x.merge is Merge.SUM for x in own):
        raise TypeError(
            f"{state.__name__} is a guard's, and lies inside any window or sync. Heal.RESET and "
            "Merge.SUM apply only outside those, so remove them."
        )
    for option in (x for x in vars(state).values() if isinstance(x, Option)):
        own += [option, *[dataclasses.replace(option, key=STACKED + option.key)] * option.may_stack]
    of_guard = {skips: jnp.maximum, "applied": jnp.logical_and} if is_guard else {}
    KINDS[allow_pickling(state)] = Kind(
        state=state,
        name=name,
        place=place,
        slots=tuple(own),
        title=title or name,
        discard=discard,
        metrics={**of_guard, **(metrics or {})},
        report=report,
        convert=convert,
        skips=skips,
        skips_non_finite=skips_non_finite,
    )


def allow_pickling(stored: Class) -> Class:
    """Names a class of stored state after this package, so that its file can move."""
    stored.__module__ = __name__.rpartition(".")[0]
    STORED_CLASSES[stored.__name__] = stored
    return stored


def list_kinds() -> list[Kind]:
    """Returns all declarations, from the outermost to the innermost."""
    return sorted(KINDS.values(), key=lambda kind: kind.order)


def get_kind(state: Any) -> Kind:
    return KINDS[type(state)]


def put(state: State, **changes: Any) -> State:
    """Replaces fields and options by their attributes' names. An option that is off stays off."""
    own: Any = state
    fields = {name: x for name, x in changes.items() if name in own._fields}
    keys = _find_keys(state, *(changes.keys() - fields.keys()))
    return own._replace(**fields, options=own.options | {keys[n]: changes[n] for n in keys})


def keep_options(state: State, *names: str) -> State:
    """Returns `state` with only the named options, for work that must not touch the others."""
    own: Any = state
    keys = _find_keys(state, *names).values()
    return own._replace(options={key: x for key, x in own.options.items() if key in keys})


def drop_options(state: State, *names: str) -> State:
    own: Any = state
    keys = _find_keys(state, *names).values()
    return own._replace(options={key: x for key, x in own.options.items() if key not in keys})


def refill_options(state: State, whole: State) -> State:
    """Gives `state` those options of `whole` that it lacks."""
    own, other = typing.cast(Any, (state, whole))
    return own._replace(options=other.options | own.options)


def _find_keys(state: Any, *names: str) -> dict[str, str]:
    """Returns the stored key of each named option that is on."""
    return {name: key for name in names if (key := getattr(type(state), name).find_key(state))}
