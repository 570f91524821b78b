"""Local SGD and its kin in NumPy, from the manual. See `model.py` for the arrays' layout."""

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


class Sync:
    def __init__(self, given, shared, fragment_of):
        fragments = given.get("fragments", 1)
        self.shared = shared = shared | ("mask" not in given)
        self.fragments = [shared & (fragment_of % fragments == p) for p in range(fragments)]
        self.period = given.get("initial_period") or count_at(given["period"], 0)
        self.steps = self.since_sync = self.syncs = self.live = self.speed = 0
        self.sent, self.lands_at, self.outer_steps = set(), [0] * fragments, [0] * fragments
        self.keeps_anchor = keeps_anchor(given)
        self.anchor = self.reference = None
        self.has_progress, self.lost_all = np.zeros(fragments, bool), False

    def begin_call(self, params):
        self.anchor = self.anchor if self.steps else params
        self.synced, self.agreed = False, np.zeros_like(self.shared)

    def step(self, name, given, params, state, value, applied, forced):
        """Returns the params after one more step's sync, and averages `state` in place."""
        axis_name, delay = given["axis_name"], given.get("delay", 0)
        if self.steps == 0:
            self.live = sum_over(axis_name, np.ones(applied.shape, int))
        if "period" in given:
            self.period = count_at(given["period"], self.steps)
        self.steps, self.since_sync = self.steps + 1, self.since_sync + 1
        self.has_progress |= applied.any()
        warming_up = self.steps <= given.get("warmup_steps", 0)
        full = forced or warming_up
        mix = 0 if full else given.get("mix", 0)

        live = all_finite(np.where(self.shared | np.isnan(params), params, 0))
        for p, part in enumerate(self.fragments):
            is_due = self.since_sync >= math.ceil((p + 1) * self.period / len(self.fragments))
            if not (full or (is_due and p not in self.sent)):
                continue
            self.sent.add(p)
            self.live = sum_over(axis_name, live)
            self.lost_all = not self.live.all()
            for field, interval in given.get("sync_state", {}).items():
                if (self.syncs + 1) % interval == 0:
                    mean = mean_over(axis_name, state[field], live)
                    state[field] = np.where(part, mean, state[field])
            target = mean_over(axis_name, params, live)
            started_apart = (self.anchor != self.anchor[0, 0])[..., part].any()
            if self.keeps_anchor and forced and not self.has_progress[p] and not started_apart:
                target = self.anchor
            elif name in ("diloco", "slowmo") and not started_apart:
                target = self.outer_step(name, given, p, target)
            self.has_progress[p] = False
            self.anchor = np.where(part, target, self.anchor)
            if full or self.period <= delay:
                self.lands_at[p] = self.steps
            elif self.lands_at[p] < self.steps:  # One that is still in flight keeps its date.
                self.lands_at[p] = self.steps + delay
        for p, part in enumerate(self.fragments):
            if self.lands_at[p] == self.steps:
                params = self.land(params, part, mix)
                self.has_progress[p] &= bool(mix)  # Otherwise the steps in between are discarded.
                self.agreed |= part & (not mix and live.all())

        self.synced = full or self.since_sync >= self.period
        if name == "adaptive_local_sgd":
            self.adapt(given, value, self.synced and not warming_up)
        else:  # The period that is reported is that of the next step.
            self.period = count_at(given["period"], self.steps)
        if self.synced:
            self.since_sync, self.syncs, self.sent = 0, self.syncs + 1, set()
        return params

    def outer_step(self, name, given, p, mean):
        change, momentum = self.anchor - mean, given["outer_momentum"]
        rate = at(given["outer_learning_rate"], self.outer_steps[p])
        if name == "diloco":
            speed = momentum * self.speed + change
            change = change + momentum * speed
        else:
            inner_rate = at(given["learning_rate"], self.steps - 1)
            speed = momentum * self.speed + change / inner_rate
            change = inner_rate * speed
        self.speed = np.where(self.fragments[p], speed, self.speed)
        self.outer_steps[p] += 1
        return self.anchor - rate * change

    def land(self, params, part, mix):
        target = mix * params + (1 - mix) * self.anchor if mix else self.anchor
        return np.where(part, target, params)

    def adapt(self, given, value, sets_period):
        loss = mean_over(given["axis_name"], value, np.isfinite(value)).flat[0]
        rate = at(given["learning_rate"], self.steps - 1)
        if not (loss > 0 and rate > 0):
            return
        self.reference = self.reference or (loss, rate)
        if sets_period:
            ratio = self.reference[1] / rate * (loss / self.reference[0])
            first = given["initial_period"] ** (2 if given["rule"] == "adacomm" else 1)
            period = math.ceil(math.sqrt(first * ratio))
            self.period = min(max(period, given["min_period"]), given["max_period"])

    def metrics(self):
        found = {"period": self.period, "syncs": self.syncs, "synced": self.synced}
        return found | {"live_replicas": self.live}
