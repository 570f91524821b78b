"""The flags that decide a run's numbers, and the optimizer that they describe."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import ampgrad
from ampgrad.demo import DemoError

AXIS = "replica"
DTYPES = {"fp16": jnp.float16, "bf16": jnp.bfloat16, "fp32": jnp.float32}
SYNC_METHODS = ("adaptive", "measured", "local", "diloco", "slowmo", "sparse", "qsr", "allreduce")
CODECS = {"none": 32, "bf16": 16, "int8": 8, "int4": 4, "int2": 2}  # With their bits.
STORAGES = ("float32", "remainder", "remainder8", "kahan", "stochastic")
STATE_BITS = (32, 16, 8, 4)
_RATE = 1e-2
_DENSITY = 1 / 32
_OF_LOCAL_SGD = (
    "fragments",
    "delay",
    "sync_moments",
    "strided",
    "eager",
    "weighted",
    "reject_outliers",
    "heal",
    "break_at",
)


class Settings(NamedTuple):
    """The flags that decide a run's numbers, which its folder records.

    A new field needs a default that describes the run folders made without it.
    """

    precision: str
    window: int
    sync: str
    period: int
    seed: int
    codec: str = "none"
    fragments: int = 1
    delay: int = 0
    sync_moments: int = 0
    autocast: bool = False
    storage: str = "float32"
    state_bits: int = 32
    accumulator: str = "fp32"
    shard_state: bool = False
    strided: bool = False
    eager: bool = False
    weighted: bool = False
    reject_outliers: int = 0
    heal: bool = False
    break_at: int = 0
    elastic: bool = False

    @property
    def param_dtype(self) -> Any:
        return jnp.float32 if self.autocast else DTYPES[self.precision]

    @property
    def anchor_is_model(self) -> bool:
        return self.elastic or self.sync in ("diloco", "slowmo", "sparse")

    def count_exchange_bytes(self, sizes: Sequence[int], replicas: int) -> float:
        """Returns the size of one exchange of leaves of these `sizes`.

        An all-gather counts as the bytes of an all-reduce that would send as much.
        """
        codec = ampgrad.sparsify(_DENSITY) if self.sync == "sparse" else _make_codec(self)
        if not isinstance(codec, ampgrad.Codec):
            return sum(sizes) * CODECS[self.codec] / 8
        padded = sum(size + -size % codec.block_size for size in sizes)
        return padded * codec.bits_per_value / 8 * (replicas / 2 if codec.all_gather else 1)


@contextlib.contextmanager
def explain_refusals() -> Iterator[None]:
    """Turns the library's `ValueError` for a bad setting into a `DemoError` of one line.

    It refuses some settings at once, and others only when it sees the params.
    """
    try:
        yield
    except ValueError as error:
        raise DemoError(str(error).partition("\n")[0]) from None


def make_loss(settings: Settings, loss: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `loss`, under autocast if the settings ask for it."""
    if not settings.autocast:
        return loss
    if settings.precision == "fp32":
        raise DemoError("--autocast needs a 16-bit --precision. Pass fp16 or bf16.")
    return ampgrad.autocast(loss, DTYPES[settings.precision])


def make_optimizer(
    settings: Settings, track: Sequence[str] = ()
) -> optax.GradientTransformationExtraArgs:
    """Returns AdamW in the wrappers that the settings describe, with the metrics in `track`."""
    # The first scale is too high on purpose, to show it backing off.
    options: Any = {"initial_scale": 2**19} if settings.precision == "fp16" else {"loss_scale": 1}
    options |= {"storage": _choose_storage(settings), "seed": settings.seed, "track": track}
    if settings.sync == "allreduce":
        _refuse_local_flags(settings)
        options |= {"axis_name": AXIS, "codec": _make_codec(settings)}
        options |= {"shard_state": settings.shard_state}
    elif settings.shard_state:
        raise DemoError("--shard-state needs --sync allreduce, since local replicas differ.")
    adamw = optax.adamw(_compute_rate if settings.sync == "qsr" else _RATE, b2=0.95)
    inner = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    if settings.state_bits < 32:
        inner = ampgrad.compact_state(inner, settings.state_bits, seed=settings.seed)
    with explain_refusals():
        tx = ampgrad.mixed_precision(inner, **options)
        return tx if settings.sync == "allreduce" else _wrap_in_local_sgd(tx, settings)


def _wrap_in_local_sgd(tx: Any, settings: Settings) -> optax.GradientTransformationExtraArgs:
    """Wraps `tx` in the form of local SGD that --sync names."""
    period, moments = settings.period, settings.sync_moments
    parts: Any = {
        "codec": _make_codec(settings),
        "fragments": settings.fragments,
        "delay": settings.delay,
        "mix": 0.5 if settings.delay else 0.0,
        "sync_state": {"mu": moments, "nu": moments} if moments else None,
        "state_bits": settings.state_bits if settings.state_bits < 32 else None,
        "fragment_pattern": "strided" if settings.strided else "contiguous",
        "eager": settings.eager,
        "weighted": settings.weighted,
        "reject_outliers": settings.reject_outliers or None,
        "heal": settings.heal,
    }
    if settings.sync == "sparse":
        if parts.pop("codec"):
            raise DemoError("--sync sparse has a codec of its own. Remove --codec.")
        return ampgrad.sparse_loco(tx, AXIS, period, density=_DENSITY, **parts)
    if settings.sync == "measured":
        return ampgrad.adaptive_local_sgd(tx, AXIS, period, rule="measured", **parts)
    if settings.sync == "adaptive":
        return ampgrad.adaptive_local_sgd(
            tx, AXIS, period, max_period=period, rule="adacomm", **parts
        )
    if settings.sync == "diloco":  # With periods this short, the paper's momentum overshoots.
        return ampgrad.diloco(tx, AXIS, period, outer_momentum=0.5, **parts)
    if settings.sync == "slowmo":
        return ampgrad.slowmo(tx, AXIS, period, outer_momentum=0.3, **parts)
    if settings.sync == "qsr":
        rule = ampgrad.quadratic_sync_rule(_compute_rate, _RATE * period**0.5, min_period=period)
        return ampgrad.local_sgd(tx, AXIS, rule, **parts)
    return ampgrad.local_sgd(tx, AXIS, period, **parts)


def _compute_rate(step: Any) -> jax.Array:
    """Returns the learning rate at `step`.

    It ignores --steps, so a finished run can be extended.
    """
    return _RATE * jax.lax.rsqrt(1 + step / 450)


def _choose_storage(settings: Settings) -> str:
    """Returns the masters' storage, or raises if it does not suit the params' dtype."""
    if settings.storage != "float32" and settings.param_dtype == jnp.float32:
        raise DemoError("--storage needs 16-bit params. Pass --precision bf16, without --autocast.")
    if settings.storage.startswith("remainder") and settings.precision != "bf16":
        raise DemoError(
            f"--storage {settings.storage} needs --precision bf16. For fp16, pass kahan."
        )
    return settings.storage


def _make_codec(settings: Settings) -> ampgrad.Codec | str | None:
    if settings.codec.startswith("int"):
        return ampgrad.quantize(CODECS[settings.codec])
    return None if settings.codec == "none" else settings.codec


def _refuse_local_flags(settings: Settings) -> None:
    for name in _OF_LOCAL_SGD:
        if getattr(settings, name) != Settings._field_defaults[name]:
            flag = f"--{name.replace('_', '-')}"
            raise DemoError(f"{flag} needs a form of local SGD. Remove it, or change --sync.")
