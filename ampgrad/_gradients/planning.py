"""Finds the settings of a window by compiling it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ampgrad._base import arguments
from ampgrad._base.tables import format_bytes
from ampgrad._window.notes import Notes, collect

_MOST_TOGETHER = 16


class _Trial(NamedTuple):
    """One compiled setting of the window."""

    microbatches: int
    together: int
    peak: float  # Bytes on each device.
    notes: Notes


def plan_window(
    make_step: Callable[..., object], *args: object, memory: float | None = None
) -> dict[str, int]:
    """Finds the fastest `microbatches` and `together` that fit in memory, and runs nothing.

    It compiles the step for a few settings. For each it prints the peak on one device, what was
    rewritten, and what was not and why. Each pass through the layers reads, gathers and reduces
    the weights again, so it takes the fewest passes for the fastest.

    If the loss couples its rows, as batch normalisation does, the number of micro-batches changes
    the results. Then fix that number yourself.

    Args:
        make_step: Takes the keywords `microbatches` and `together`, and returns a new jitted step
            that passes them to `value_and_grad`. Donate the params and the state, as in training.
        *args: The step's arguments, as arrays or as `jax.ShapeDtypeStruct`s with their shardings.
        memory: The bytes that the step may use on each device, its arguments included. The default
            is all that JAX may allocate there. Lower it for what else the program keeps.

    Returns:
        The keywords for `make_step`.

    Raises:
        ValueError: If no setting fits.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp, optax
        >>> tx = ampgrad.mixed_precision(optax.sgd(0.1))
        >>> loss_fn = lambda w, rows: jnp.tanh(jnp.tanh(rows @ w) @ w.T).mean()
        >>> def make_step(**settings):
        ...     def step(w, opt_state, rows):
        ...         _, grads = ampgrad.value_and_grad(loss_fn, opt_state, **settings)(w, rows)
        ...         return ampgrad.apply_gradients(tx, grads, opt_state, w)
        ...     return jax.jit(step, donate_argnums=(0, 1))
        >>> w, rows = (jax.ShapeDtypeStruct(x, jnp.float32) for x in [(4, 4), (8, 4)])
        >>> opt_state = jax.eval_shape(tx.init, w)
        >>> ampgrad.plan_window(make_step, w, opt_state, rows, memory=1e9)  # doctest: +ELLIPSIS
        microbatches=1, together=1: ... fits in 1.00 GB
        ...
        {'microbatches': 1, 'together': 1}
    """
    if not callable(make_step):
        raise TypeError(
            f"make_step is a {type(make_step).__name__}, not a function. Pass one that takes "
            "microbatches= and together=, and returns a jitted step."
        )
    if memory is None:
        memory = _read_device_memory()
    limit = arguments.parse_number(
        "memory", memory, lambda x: x > 0, "a number of bytes, such as 80e9"
    )
    trials: list[_Trial] = []

    def attempt(microbatches: int, together: int = 1) -> bool:
        trials.append(_compile(make_step, args, microbatches, together))
        _print(trials[-1], limit)
        return trials[-1].peak <= limit

    def fits(passes: int) -> bool:
        """Whether the window fits in so many passes through the layers.

        Logits without chunks shrink only with the micro-batch, so it tries small ones too.
        """
        if attempt(passes):
            return True
        most = trials[-1].notes.rows // passes
        sizes = [n for n in _find_divisors(most) if 1 < n <= _MOST_TOGETHER]
        return bool(trials[-1].notes.has_whole_logits and sizes) and attempt(
            passes * sizes[-1], sizes[-1]
        )

    if not fits(1) and not _search(_find_divisors(trials[0].notes.rows)[1:], fits):
        least = min(trials, key=lambda trial: trial.peak)
        raise ValueError(
            f"No setting fits in {format_bytes(limit)}. The least is "
            f"{format_bytes(least.peak)}, with "
            f"microbatches={least.microbatches}. Donate the params and the state, recompute the "
            "layers with jax.checkpoint, shrink the state with compact_state, or shard the model."
        )
    fitting = (trial for trial in trials if trial.peak <= limit)
    best = min(fitting, key=lambda trial: trial.microbatches // trial.together)
    print(f"The fastest that fits is microbatches={best.microbatches}, together={best.together}.")
    return {"microbatches": best.microbatches, "together": best.together}


def _search(passes: list[int], fits: Callable[[int], bool]) -> bool:
    """Tries numbers of `passes` to find the fewest that fit, and returns whether any does.

    It doubles them until one fits, and then tries those that it skipped.
    """
    skipped, last = [], 1
    for count in passes:
        if count < 2 * last and count != passes[-1]:
            skipped.append(count)
        elif fits(count):
            any(map(fits, skipped))
            return True
        else:
            skipped, last = [], count
    return False


def _compile(make_step: Callable[..., Any], args: Any, microbatches: int, together: int) -> _Trial:
    """Compiles the step for one setting, and returns its peak and its notes."""
    step = make_step(microbatches=microbatches, together=together)
    if not hasattr(step, "lower"):
        raise TypeError(f"make_step returned a {type(step).__name__}. Return jax.jit(step).")
    with collect() as windows:
        lowered = step.lower(*args)
    if not (own := [window for window in windows if window.count == microbatches]):
        raise ValueError(
            f"The step traced no window of microbatches={microbatches}. Have make_step define a "
            "new step on each call, and pass both keywords on to ampgrad.value_and_grad."
        )
    merged = Notes(
        rows=math.gcd(*(window.rows for window in own)),
        lines=[line for window in own for line in window.lines],
        has_whole_logits=any(window.has_whole_logits for window in own),
    )
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:  # A TPU's compiler refuses what does not fit.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _Trial(microbatches, together, math.inf, merged)
    sizes = getattr(compiled, "compiled", compiled).memory_analysis()  # Equinox wraps it.
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return _Trial(microbatches, together, held + sizes.temp_size_in_bytes, merged)


def _print(trial: _Trial, limit: float) -> None:
    verdict = "fits" if trial.peak <= limit else "does not fit"
    settings = f"microbatches={trial.microbatches}, together={trial.together}"
    print(f"{settings}: a peak of {format_bytes(trial.peak)} {verdict} in {format_bytes(limit)}")
    for line in trial.notes.lines:
        print(f"  {line}")


def _read_device_memory() -> int:
    """Returns the bytes that JAX may allocate on one device. CPU devices share the host's."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    import psutil

    return psutil.virtual_memory().total // jax.local_device_count()


def _find_divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
