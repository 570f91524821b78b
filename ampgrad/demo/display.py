"""What the demo prints."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import ampgrad
from ampgrad.demo.text import make_printable
from ampgrad.demo.training import Numbers, State, Trainer

_LINES_PER_LOG = 10


def make_console(*, stderr: bool = False) -> Console:
    """Returns a console that reads no markup, since file names and samples may hold anything."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _count_params(state: State) -> int:
    return sum(leaf.size // len(leaf) for leaf in jax.tree.leaves(state["params"]))


def format_title(trainer: Trainer) -> str:
    settings = trainer.settings
    precision = settings.precision + " autocast" * settings.autocast
    return f"ampgrad demo: {precision}, window {settings.window}, sync {settings.sync}"


def show_start(console: Console, trainer: Trainer, state: State, source: str) -> None:
    settings = trainer.settings
    console.print(f"Text: {make_printable(source)}, {trainer.corpus.size:,} bytes")
    params = (
        f"fp32 params with {settings.precision} autocast"
        if settings.autocast
        else f"{settings.precision} params"
    )
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    console.print(
        f"Model: {_count_params(state):,} {params} on {trainer.mesh.size} "
        f"{jax.default_backend()} devices{processes}; window {settings.window}, "
        f"sync {settings.sync}"
    )
    held = sum(leaf.nbytes // len(leaf) for leaf in jax.tree.leaves(state))
    console.print(f"Params and state: {held / _count_params(state):.1f} bytes per param")


@contextlib.contextmanager
def show_progress(
    console: Console, completed: int, total: int
) -> Iterator[Callable[[Numbers], None]]:
    """Shows a progress bar, and yields a function to call with each step's numbers.

    A log file gets a few lines in place of the bar.
    """
    columns = BarColumn(16), MofNCompleteColumn(), TextColumn("{task.description}")
    with Progress(
        *columns, TimeRemainingColumn(), console=console, disable=not console.is_interactive
    ) as progress:
        task = progress.add_task("compiling", completed=completed, total=total)

        def show(numbers: Numbers) -> None:
            step, noise = numbers.step, numbers.noise_scale
            status = (
                f"loss {numbers.loss:.3f}  scale {numbers.loss_scale:.0f}  "
                f"skips {numbers.skipped_steps}  period {numbers.period or 1}"
            )
            norms = f"gradient {numbers.grad_norm:.3g}  update {numbers.update_norm:.3g}"
            norms += "" if noise is None else f"  noise {noise:.0f}"
            progress.update(task, completed=step, description=f"{status}\n{norms}")
            if progress.disable and (step == total or step % max(total // _LINES_PER_LOG, 1) == 0):
                console.print(f"step {step}/{total}  {status}  {norms}")

        yield show


def show_result(
    console: Console, trainer: Trainer, state: State, loss_before: float, plot: Path | None
) -> None:
    loss_after = trainer.measure_loss(state)
    console.print(f"Held-out loss: {loss_before:.3f} before, {loss_after:.3f} after (nats/byte)")
    console.print(f"Communication saved: {_describe_savings(trainer, state)}")
    if trainer.settings.heal:
        healed = trainer.fetch(ampgrad.metrics(state["opt_state"]))["healed"]
        console.print(f"Times healed, by replica: {', '.join(map(str, healed))}")
    if plot:
        console.print(f"Plot: {make_printable(str(plot))}")
    console.print("Sample:", style="bold")
    console.print(make_printable(trainer.sample(state), keep="\n\t"))


def _describe_savings(trainer: Trainer, state: State) -> str:
    """Says how much less the run sent than an fp32 all-reduce of each micro-batch would have."""
    if trainer.mesh.size == 1:
        return "none to save, with one device"
    counters = trainer.fetch(ampgrad.metrics(state["opt_state"]))
    windows = int(counters["windows"][0])
    exchanges = int(counters["syncs"][0]) if "syncs" in counters else windows
    micro_batches = windows * trainer.settings.window
    sizes = [leaf.size // len(leaf) for leaf in jax.tree.leaves(state["params"])]
    each = trainer.settings.count_exchange_bytes(sizes, trainer.mesh.size)
    # Each of Adam's two moments is as large as the params, and is not compressed.
    moments = 2 * (exchanges // syncs) if (syncs := trainer.settings.sync_moments) else 0
    saved = 1 - (exchanges * each / (4 * sum(sizes)) + moments) / micro_batches
    also = f", and {moments} of moments," if moments else ""
    sent = f"{exchanges} exchanges of {each / 1e6:.2f} MB{also}"
    return f"{saved:.1%} ({sent} for {micro_batches} micro-batches)"
