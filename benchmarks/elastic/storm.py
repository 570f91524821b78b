"""Random kills, stops and joins, all through a run.

Its peer is a calm run in lockstep, which gets the tokens of every step that any replica took, lost
ones included. The first replica is stopped but never killed, so whatever leaks adds up in it.
"""

import collections
import itertools
import random
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

import psutil

from benchmarks.common import texts
from benchmarks.elastic.fleet import Fleet, open_fleet
from benchmarks.elastic.replica import Job
from benchmarks.report import Result, print_table

_USUAL, _MOST = 3, 4  # Replicas.
_HANDSHAKE_SECONDS = 0.002
_STORMY_SHARE = 0.85  # Of a run's steps. The rest leaves time for faults that come late.


class Usage(NamedTuple):
    """What the first replica holds."""

    megabytes: float
    descriptors: int
    threads: int


class Storm:
    def __init__(self, fleet: Fleet, seed: int) -> None:
        self._fleet, self._draws = fleet, random.Random(seed)
        self._alive = [n for n, process in enumerate(fleet.processes) if process.poll() is None]
        self._continues_at: dict[int, float] = {}
        self._breaking: set[int] = set()  # Newcomers that have yet to break off a handshake.
        self.dealt: collections.Counter[str] = collections.Counter()

    def deal(self, steps: Iterable[int]) -> None:
        """Deals one fault as the run passes each of `steps`."""
        for step in steps:
            while not (self._fleet.count_steps() >= step and (kinds := self._list_kinds())):
                self._tend()
            self.strike(self._draws.choice(kinds))

    def strike(self, kind: str) -> None:
        fleet, draws = self._fleet, self._draws
        self.dealt[kind] += 1
        match kind:
            case "join":
                self._alive.append(fleet.start())
            case "kill":
                while not (spare := self._list_spare()):
                    self._tend()
                self._kill(draws.choice(spare))
            case "stop":
                fleet.signal(victim := draws.choice(self._list_victims()), signal.SIGSTOP)
                self._plan_to_continue(victim)
            case _:
                # Its first connection fetches the state. With its second, the others call it too.
                when = draws.randrange(2), draws.uniform(0, _HANDSHAKE_SECONDS)
                ending = signal.SIGKILL if kind == "kill in a handshake" else signal.SIGSTOP
                self._breaking.add(fleet.start(breaks_handshake=(*when, ending)))

    def calm_down(self) -> Usage:
        """Waits until the usual number of replicas train, and none is stopped."""
        while self._breaking or self._continues_at:
            self._tend()
        self._alive += [self._fleet.start() for _ in range(_USUAL - len(self._alive))]
        while len(self._alive) > _USUAL:
            self._fleet.wait_for_round(self._alive[0], after=time.monotonic())
            self._kill(self._alive[-1])
        for _ in range(3):
            self._fleet.wait_for_round(*self._alive, after=time.monotonic())
        first = psutil.Process(self._fleet.processes[self._alive[0]].pid)
        # The fewest, since it opens a file with each look at the store.
        descriptors = min(first.num_fds() for _ in range(200))
        return Usage(first.memory_info().rss / 1e6, descriptors, first.num_threads())

    def _list_victims(self) -> list[int]:
        """Lists those that train, and are not stopped."""
        trained = {x.replica for x in self._fleet.events[:] if x.replica in x.members}
        trained &= set(self._alive)
        return sorted(trained - self._continues_at.keys()) if len(trained) > 1 else []

    def _list_spare(self) -> list[int]:
        """Lists the victims that can be killed without losing the latest round.

        The others would take a lost round again, and its number would then stand for two anchors.
        """
        latest, victims = self._fleet.list_rounds()[-1], self._list_victims()
        holders = set(latest.members).intersection(victims)
        return [n for n in victims if n != self._alive[0] and holders - {n}]

    def _list_kinds(self) -> list[str]:
        victims, room = self._list_victims(), _MOST - len(self._alive) - len(self._breaking)
        kinds = ["join", "join", "kill in a handshake", "stop in a handshake"] * (room > 0)
        may_kill = len(self._alive) > 2 and bool(self._list_spare())
        return kinds + ["stop"] * bool(victims) + ["kill"] * may_kill

    def _kill(self, victim: int) -> None:
        self._alive.remove(victim)
        self._fleet.signal(victim, signal.SIGKILL)

    def _plan_to_continue(self, number: int) -> None:
        seconds = self._draws.uniform(0, 3) * self._fleet.job.grace
        self._continues_at[number] = time.monotonic() + seconds

    def _tend(self) -> None:
        """Lets a moment pass, follows the newcomers, and continues those whose stop is over."""
        time.sleep(0.02)
        self._fleet.require_progress()
        for number in list(self._breaking):
            process = self._fleet.processes[number]
            if process.poll() is not None:
                self._breaking.remove(number)
            elif psutil.Process(process.pid).status() == psutil.STATUS_STOPPED:
                self._breaking.remove(number)
                self._alive.append(number)
                self._plan_to_continue(number)
        for number in [n for n, at in self._continues_at.items() if at < time.monotonic()]:
            self._fleet.signal(number, signal.SIGCONT)
            del self._continues_at[number]


class _Outcome(NamedTuple):
    loss: float
    taken: int  # Steps of all replicas.
    disagreements: int
    early: Usage  # After a quarter of the faults, by when all is compiled.
    late: Usage
    dealt: collections.Counter[str]


def _weather(job: Job, faults: int) -> _Outcome:
    seed = job.seed * len(texts.NAMES) + texts.NAMES.index(job.text)
    steps = sorted(random.Random(seed).sample(range(int(_STORMY_SHARE * job.steps)), faults))
    with open_fleet(job) as fleet:
        fleet.wait_for_round(*(fleet.start() for _ in range(_USUAL)))
        storm, usages = Storm(fleet, seed), []
        for part in steps[: faults // 4], steps[faults // 4 :]:
            storm.deal(part)
            usages.append(storm.calm_down())
        loss = fleet.wait_for(lambda x: x.kind == "end").loss
        for process in fleet.processes:
            process.wait(180)
        fleet.require_no_failure()
        taken = sum({x.replica: x.taken for x in fleet.events if x.taken}.values())
        return _Outcome(loss, taken, fleet.count_disagreements(), *usages, dealt=storm.dealt)


def _measure_calm_loss(job: Job, taken: int) -> float:
    steps = round(taken / _USUAL / job.period) * job.period
    calm = job._replace(steps=steps, quorum=_USUAL, lockstep=True, step_seconds=0, grace=60)
    with open_fleet(calm) as fleet:
        for _ in range(_USUAL):
            fleet.start()
        return fleet.wait_for(lambda x: x.kind == "end").loss


def measure_storms(rounds: int, steps: int = 12288, faults: int = 200) -> list[Result]:
    outcomes, losses = [], []
    for seed, text in itertools.product(range(max(rounds // 5, 1)), texts.NAMES):
        job = Job(steps=steps, seed=seed, text=text)
        outcomes.append(found := _weather(job, faults))
        calm = _measure_calm_loss(job, found.taken)
        losses.append(100 * (found.loss / calm - 1))
        row = {
            "Faults": ", ".join(f"{count} × {kind}" for kind, count in found.dealt.items()),
            "Steps of all replicas": f"{found.taken:,}",
            "Loss, and calm loss": f"{found.loss:.4f}, {calm:.4f} ({losses[-1]:+.2f}%)",
        }
        for name, early, late in zip(Usage._fields, found.early, found.late, strict=True):
            row[f"The first replica's {name}"] = f"{early:.0f}, and at the end {late:.0f}"
        print_table(f"A storm on {text} text, seed {seed}", ("Figure", "Value"), row.items())
    figures = {
        "worst % of loss lost": (max(losses), 1),
        "rounds with unequal anchors": (sum(x.disagreements for x in outcomes), 0),
        "% of memory gained": (
            max(100 * (x.late.megabytes / x.early.megabytes - 1) for x in outcomes),
            2,
        ),
        "descriptors gained": (max(x.late.descriptors - x.early.descriptors for x in outcomes), 0),
        "threads gained": (max(x.late.threads - x.early.threads for x in outcomes), 0),
    }
    return [
        Result(f"Elastic, {faults} faults: {name}", found, at_most=bound)
        for name, (found, bound) in figures.items()
    ]
