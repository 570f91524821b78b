"""Local SGD and its kin in NumPy, from the manual. See `model.py` for the arrays' layout."""

import dataclasses
import math

import numpy as np

from tests.properties.cases import AXES, keeps_anchor


def at(schedule, count):
    return np.float32(schedule(count) if callable(schedule) else schedule)


def count_at(schedule, count):
    return max(1, math.ceil(at(schedule, count)))


def all_finite(x):
    return np.isfinite(x).all(-1, keepdims=True)


def sum_over(axis_name, x):
    names = (axis_name,) if isinstance(axis_name, str) else axis_name or ()
    return np.broadcast_to(x.sum(tuple(map(AXES.index, names)), keepdims=True), x.shape)


def mean_over(axis_name, x, live):
    return sum_over(axis_name, np.where(live, x, 0)) / np.float32(sum_over(axis_name, live))


@dataclasses.dataclass
class Fragment:
    part: np.ndarray  # Which values it holds.
    sent_at: int = 0
    lands_at: int = 0
    outer_steps: int = 0


class Sync:
    def __init__(self, name, given, shared, fragment_of):
        count = given.get("fragments", 1)
        self.name, self.shared = name, shared | ("mask" not in given)
        self.fragments = [Fragment(self.shared & (fragment_of % count == p)) for p in range(count)]
        self.period = given.get("initial_period") or count_at(given["period"], 0)
        self.steps = self.synced_at = self.syncs = self.live = self.speed = 0
        self.anchor = self.reference = None
        self.was_retimed = False  # Whether this step resumed the run with another period.
        self.is_open = False  # Whether the manual has left the result open.

    def begin_call(self, params):
        self.anchor = self.anchor if self.steps else params
        self.synced, self.agreed = False, np.zeros_like(self.shared)

    def step(self, given, params, state, value, applied, forced):
        """Returns the params after one more step's sync, and averages `state` in place."""
        if self.steps == 0:
            self.live = sum_over(given["axis_name"], np.ones(applied.shape, int))
        if "period" in given:
            period = count_at(given["period"], self.steps)
            self.period, self.was_retimed = period, period != self.period
        self.steps += 1
        since_sync = self.steps - self.synced_at
        warming_up = self.steps <= given.get("warmup_steps", 0)
        full = forced or warming_up
        mix, delay = (0, 0) if full else (given.get("mix", 0), given.get("delay", 0))
        live = all_finite(np.where(self.shared | np.isnan(params), params, 0))

        for p, fragment in enumerate(self.fragments, 1):
            is_due = since_sync >= math.ceil(p * self.period / len(self.fragments))
            if full or (is_due and fragment.sent_at <= self.synced_at):
                may_idle = forced and not applied.any() and keeps_anchor(given)
                self.send(given, fragment, params, state, live, may_idle)
                if delay == 0 or self.period <= delay:
                    fragment.lands_at = self.steps
                elif fragment.lands_at < self.steps:  # One that is still in flight keeps its date.
                    fragment.lands_at = self.steps + delay
            if fragment.lands_at == self.steps:
                target = mix * params + (1 - mix) * self.anchor if mix else self.anchor
                params = np.where(fragment.part, target, params)
                self.agreed |= fragment.part & (not mix and live.all())

        self.has_event = any(self.steps == x.lands_at for x in self.fragments)
        self.synced = full or since_sync >= self.period
        if self.synced:
            self.synced_at, self.syncs = self.steps, self.syncs + 1
        if "period" in given:  # The period that is reported is that of the next step.
            self.period = count_at(given["period"], self.steps)
        else:
            self.adapt(given, value, self.synced and not warming_up)
        return params

    def send(self, given, fragment, params, state, live, may_idle):
        axis_name, part = given["axis_name"], fragment.part
        self.live = sum_over(axis_name, live)
        self.is_open |= not self.live.all()
        for field, interval in given.get("sync_state", {}).items():
            if (self.syncs + 1) % interval == 0:
                sound = live & all_finite(np.where(part, state[field], 0))
                has_mean = part & (sum_over(axis_name, sound) > 0)
                mean = mean_over(axis_name, state[field], sound)
                state[field] = np.where(has_mean, mean, state[field])
        target = mean_over(axis_name, params, live)
        started_apart = (self.anchor != self.anchor[0, 0])[..., part].any()
        gap = abs(params - self.anchor).max(initial=0, where=live & part)
        just_sent = fragment.sent_at == self.steps - 1
        self.is_open |= may_idle and self.is_unclear(given, fragment, gap)
        if may_idle and (just_sent or gap == 0):
            if just_sent and fragment.lands_at >= self.steps and not started_apart:
                target = self.anchor
        elif self.name in ("diloco", "slowmo") and not started_apart:
            target = self.outer_step(given, fragment, target)
        self.anchor = np.where(part, target, self.anchor)
        fragment.sent_at = self.steps

    def is_unclear(self, given, fragment, gap):
        """The state holds no record of progress. These are the cases where it cannot be told."""
        is_rounding = 0 < gap <= 1e-5 * abs(self.anchor).max(initial=0, where=fragment.part)
        keeps_its_step = isinstance(given.get("period"), int) and self.synced_at < self.steps - 1
        is_datable = fragment is self.fragments[-1] or (keeps_its_step and not self.was_retimed)
        return not is_datable or (is_rounding and fragment.sent_at < self.steps - 1)

    def outer_step(self, given, fragment, mean):
        change, momentum = self.anchor - mean, given["outer_momentum"]
        rate = at(given["outer_learning_rate"], fragment.outer_steps)
        if self.name == "diloco":
            speed = momentum * self.speed + change
            change = change + momentum * speed
        else:
            inner_rate = at(given["learning_rate"], self.steps - 1)
            speed = momentum * self.speed + change / inner_rate
            change = inner_rate * speed
        self.speed = np.where(fragment.part, speed, self.speed)
        fragment.outer_steps += 1
        return self.anchor - rate * change

    def adapt(self, given, value, sets_period):
        loss = mean_over(given["axis_name"], value, np.isfinite(value)).flat[0]
        rate = at(given["learning_rate"], self.steps - 1)
        has_answer = loss > 0 and rate > 0
        self.reference = self.reference or (has_answer and (loss, rate))
        if sets_period and has_answer:
            ratio = self.reference[1] / rate * (loss / self.reference[0])
            first = given["initial_period"] ** (2 if given["rule"] == "adacomm" else 1)
            self.period = math.ceil(math.sqrt(first * ratio))
        if sets_period:
            self.period = min(max(self.period, given["min_period"]), given["max_period"])

    def metrics(self):
        found = {"period": self.period, "syncs": self.syncs, "synced": self.synced}
        return found | {"live_replicas": self.live}
