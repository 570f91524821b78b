"""Deals matrices out to their owners, in hands that travel together."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ampgrad._matrices.jobs import Job

# An owner works on about this many values at once. Fewer would leave an accelerator idle.
VALUES_AT_ONCE = 2**24
_MOST_KINDS = 8  # In one deal. Each takes a matrix's memory on every device, owner or not.


class Run(NamedTuple):
    """Consecutive matrices of one region."""

    job: Job
    start: int
    stop: int


class Hand(NamedTuple):
    """Matrices that the same program steps. Each owner gets equally many, or else at most one."""

    runs: list[Run]
    owners: Sequence[int] | None = None  # Of each matrix, if there are not enough for all.

    @property
    def job(self) -> Job:
        return self.runs[0].job

    @property
    def matrices(self) -> int:
        return sum(run.stop - run.start for run in self.runs)


def deal(jobs: Sequence[Job], owners: int) -> list[list[Hand]]:
    """Returns the deals in their order. The hands of one deal are stepped side by side.

    Stacks that could not be cut are left out, and so are tables that are too few for the owners.
    """
    deals: list[list[Hand]] = []
    piles: dict[Hashable, list[Job]] = collections.defaultdict(list)
    for job in (job for job in jobs if not job.is_uncut_stack):
        if job.count % owners == 0:  # Its state can lie with the owners, so it is not mixed.
            deals.append([Hand([Run(job, 0, job.count)])])
        else:
            piles[job.region.shape, job.key].append(job)

    rests = []
    for pile in piles.values():
        count, most = sum(job.count for job in pile), owners * count_at_once(pile[0])
        even = count - count % owners
        deals += ([Hand([*_take(pile, i, min(i + most, even))])] for i in range(0, even, most))
        if even < count and (even or not pile[0].is_table):
            rests.append([*_take(pile, even, count)])
    rests.sort(key=lambda runs: -runs[0].job.cost)
    groups = (rests[i : i + _MOST_KINDS] for i in range(0, len(rests), _MOST_KINDS))
    return deals + [[*_balance(group, owners)] for group in groups]


def count_at_once(job: Job) -> int:
    return max(VALUES_AT_ONCE // job.size, 1)


def _take(pile: Sequence[Job], start: int, stop: int) -> Iterator[Run]:
    """Yields the matrices from `start` to `stop`, counted through the whole pile."""
    for job in pile:
        if max(start, 0) < min(stop, job.count):
            yield Run(job, max(start, 0), min(stop, job.count))
        start, stop = start - job.count, stop - job.count


def _balance(rests: Sequence[list[Run]], owners: int) -> Iterator[Hand]:
    """Gives the matrices that are left over, the dearest first, to the owners with least to do."""
    loads = [0] * owners
    for runs in rests:
        chosen = sorted(sorted(range(owners), key=loads.__getitem__)[: Hand(runs).matrices])
        for owner in chosen:
            loads[owner] += runs[0].job.cost
        yield Hand(runs, chosen)
