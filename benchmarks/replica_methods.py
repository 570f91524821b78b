"""The ways for replicas to communicate, and the settings that each is tuned over."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import optax

import ampgrad
from benchmarks.common.training import AXIS
from benchmarks.common.tuning import Setting

RATES = (0.002, 0.003, 0.005, 0.007, 0.01, 0.014, 0.02)
OUTER_RATES = (0.3, 0.5, 0.7, 1.0, 1.3, 1.6)
OUTER_MOMENTA = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9)


@dataclasses.dataclass(frozen=True)
class Method:
    name: str
    wrap: Callable[[optax.GradientTransformation, Setting], Any]  # The setting is traced.
    grid: dict[str, Sequence[Any]]
    start: Setting  # Where the search of the grid starts.
    reduces_each_micro_batch: bool = False
    bits: float = 32


def _accumulate(inner: Any, setting: Setting, **options: Any) -> Any:
    return ampgrad.mixed_precision(inner, every=setting.get("window", 1), loss_scale=1, **options)


def reduce_each_micro_batch(windows: Sequence[int]) -> Method:
    """Makes the method that plain `jit`, or a `pmean` in the step, amounts to."""
    grid, start = {"rate": RATES, "window": windows}, {"rate": 0.005, "window": windows[0]}
    return Method("All-reduce per micro-batch", _accumulate, grid, start, True)


def reduce_each_window(windows: Sequence[int]) -> Method:
    return Method(
        "All-reduce per window",
        lambda inner, setting: _accumulate(inner, setting, axis_name=AXIS),
        {"rate": RATES, "window": windows},
        {"rate": 0.01, "window": windows[len(windows) // 2]},
    )


def make_local_sgd(periods: Sequence[int]) -> Method:
    return Method(
        "Local SGD",
        lambda inner, setting: ampgrad.local_sgd(
            _accumulate(inner, setting), AXIS, setting["period"]
        ),
        {"rate": RATES, "period": periods},
        {"rate": 0.005, "period": periods[len(periods) // 2]},
    )


def make_adaptive_local_sgd(periods: Sequence[int]) -> Method:
    def wrap(inner: Any, setting: Setting) -> Any:
        period = setting["period"]
        return ampgrad.adaptive_local_sgd(
            _accumulate(inner, setting), AXIS, period, max_period=period, rule="adacomm"
        )

    return dataclasses.replace(make_local_sgd(periods), name="Adaptive local SGD", wrap=wrap)


def make_diloco(periods: Sequence[int], bits: int | None = None, fragments: int = 1) -> Method:
    codec = ampgrad.quantize(bits) if bits else None
    streaming: Any = {"fragments": fragments, "delay": 1, "mix": 0.5} if fragments > 1 else {}

    def wrap(inner: Any, setting: Setting) -> Any:
        return ampgrad.diloco(
            _accumulate(inner, setting),
            AXIS,
            setting["period"],
            outer_learning_rate=setting["outer rate"],
            outer_momentum=setting["outer momentum"],
            codec=codec,
            **streaming,
        )

    plain = make_local_sgd(periods)
    return Method(
        ("Streaming DiLoCo" if streaming else "DiLoCo") + (f", {bits} bits" if bits else ""),
        wrap,
        plain.grid | {"outer rate": OUTER_RATES, "outer momentum": OUTER_MOMENTA},
        plain.start | {"outer rate": 0.7, "outer momentum": 0.5},
        bits=codec.bits_per_value if codec else 32,
    )
