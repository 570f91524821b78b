"""What kills, stops and joins cost a run of three replicas.

Each fault is tried several times, at points spread over a round of 1 s.
"""

import itertools
import signal
import statistics
import time
from typing import NamedTuple

from benchmarks.elastic.fleet import Fleet, open_fleet
from benchmarks.elastic.replica import Job
from benchmarks.report import Result, print_table

_JOB = Job(period=32)


class Outage(NamedTuple):
    pause: float  # The others' longest wait, in seconds beyond a usual round.
    rounds: int  # From being ready again, up to and with the first round that counts it.


def cause_outage(fleet: Fleet, victim: int, kind: signal.Signals, rounds_out: int = 3) -> Outage:
    """Stops a replica and continues it, or kills it and replaces it."""
    hit = fleet.signal(victim, kind)
    before = fleet.count_rounds_before(hit)
    fleet.wait_for(lambda x: x.round >= before + rounds_out and victim not in x.members)
    times = [x.time for x in fleet.list_rounds() if x.round >= before]
    pause = max(b - a for a, b in itertools.pairwise(times)) - fleet.measure_usual_round()
    if kind == signal.SIGSTOP:
        ready = fleet.signal(victim, signal.SIGCONT)
    else:
        victim = fleet.start()
        ready = fleet.wait_for(lambda x: (x.replica, x.kind) == (victim, "ready")).time
    back = fleet.wait_for(lambda x: x.replica != victim and victim in x.members, ready)
    return Outage(pause, back.round - fleet.count_rounds_before(ready))


def kill_in_first_round(fleet: Fleet, offset: float) -> float:
    """Kills the first replica `offset` after it has sent. Returns the others' wait."""
    fleet.start(dies_after=offset, lockstep=True)
    others = fleet.start(lockstep=True), fleet.start(lockstep=True)
    last_ready = max(fleet.wait_for(lambda x, n=n: x.replica == n).time for n in others)
    fleet.processes[0].wait(180)
    died = max(time.monotonic(), last_ready)
    return fleet.wait_for(lambda x: set(x.members) == set(others), died).time - died


def time_each_fault(rounds: int) -> list[Result]:
    """Times faults that are spread over a round, with more in its first milliseconds."""
    rows, disagreements, first = {}, 0, []
    for offset in (0, 0.004, 0.008, 0.015, 0.03)[:rounds]:
        with open_fleet(_JOB) as fleet:
            first.append(kill_in_first_round(fleet, offset))
            disagreements += fleet.count_disagreements()
    length = _JOB.period * _JOB.step_seconds
    for kind in signal.SIGKILL, signal.SIGSTOP:
        with open_fleet(_JOB) as fleet:
            alive, found = [fleet.start() for _ in range(3)], []
            for trial in range(rounds):
                last = fleet.wait_for_round(*alive, after=time.monotonic())
                # Every other one lands within the sync itself.
                offset = length + 0.003 * trial if trial % 2 else length * trial / rounds
                time.sleep(max(last.time + offset - time.monotonic(), 0))
                found.append(cause_outage(fleet, victim := alive.pop(0), kind))
                alive.append(victim if kind == signal.SIGSTOP else len(fleet.processes) - 1)
            rows[kind.name], disagreements = found, disagreements + fleet.count_disagreements()
    print_table(
        f"Faults of one replica in three; grace {_JOB.grace} s, rounds of {length:.1f} s",
        ("Fault", "Trials", "Others' pause, s: median (worst)", "Rounds until it counts: worst"),
        (
            [
                name,
                str(len(found)),
                f"{statistics.median(x.pause for x in found):.2f} ({max(found).pause:.2f})",
                str(max(x.rounds for x in found)),
            ]
            for name, found in rows.items()
        ),
    )
    results = [
        Result("Elastic: rounds with unequal anchors", disagreements, at_most=0, decimals=0),
        Result(
            "Elastic: from a kill in round 1 to a round, over grace",
            max(first) / _JOB.grace,
            at_most=1,
        ),
        Result(
            "Elastic: rounds from a launch until it counts",
            _count_rounds_from_launch(),
            at_most=2,
            decimals=0,
        ),
    ]
    for name, found in rows.items():
        pause, back = max(found).pause / _JOB.grace, max(x.rounds for x in found)
        results.append(Result(f"Elastic, {name}: worst pause over grace", pause, at_most=1))
        results.append(Result(f"Elastic, {name}: rounds until it counts", back, None, 2, 0))
    return results


def _count_rounds_from_launch() -> int:
    """Counts the rounds until a new process counts. One is long enough to start and compile."""
    with open_fleet(_JOB._replace(period=512)) as fleet:
        fleet.wait_for_round(fleet.start(), fleet.start())
        time.sleep(10)
        launched, newcomer = time.monotonic(), fleet.start()
        return fleet.wait_for_round(newcomer).round - fleet.count_rounds_before(launched)
