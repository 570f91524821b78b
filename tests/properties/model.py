"""The whole stack of wrappers in plain NumPy, around SGD with momentum, on flat params."""

import dataclasses

import numpy as np

RATE, MOMENTUM, OUTER_RATE, OUTER_MOMENTUM = 0.125, 0.5, 0.75, 0.25
INITIAL_SCALE, MIN_SCALE, MAX_SCALE = 8.0, 2.0, 32.0


@dataclasses.dataclass(frozen=True)
class Stack:
    every: int
    average: bool
    sync: str | None  # "all_reduce", "local_sgd" or "diloco".
    period: int
    warmup_steps: int
    growth_interval: int
    backoff_after: int


class Model:
    def __init__(self, stack, params, replicas):
        self.stack, self.anchor, self.outer_speed = stack, params.copy(), 0 * params
        self.params = np.stack([params] * replicas)
        self.speed, self.sums = np.zeros((2, *self.params.shape))
        self.weights, self.clean, self.bad, self.skips = np.zeros((4, replicas))
        self.scale = np.full(replicas, INITIAL_SCALE)
        self.micro_step = self.windows = self.since_sync = self.syncs = 0

    def call(self, grads, weights, flush):
        for replica in np.flatnonzero(weights):
            self.sums[replica] += weights[replica] * grads[replica]
        self.weights += weights
        self.micro_step += 1
        if flush or self.micro_step == self.stack.every:
            self.close_window()

    def close_window(self):
        if self.stack.sync == "all_reduce":
            self.sums[:], self.weights[:] = self.sums.sum(0), self.weights.sum()
        for replica in np.flatnonzero(self.weights):
            self.step(
                replica, self.sums[replica] / (self.weights[replica] if self.stack.average else 1)
            )
        self.sums[:], self.weights[:], self.micro_step = 0, 0, 0
        self.windows += 1
        self.since_sync += 1
        is_due = self.windows <= self.stack.warmup_steps or self.since_sync == self.stack.period
        if self.stack.sync in ("local_sgd", "diloco") and is_due:
            self.synchronise()

    def step(self, replica, grad):
        if np.isfinite(grad).all():
            self.speed[replica] = MOMENTUM * self.speed[replica] + grad
            self.params[replica] -= RATE * self.speed[replica]
            self.clean[replica], self.bad[replica] = self.clean[replica] + 1, 0
        else:
            self.skips[replica] += 1
            self.clean[replica], self.bad[replica] = 0, self.bad[replica] + 1
        if self.clean[replica] == self.stack.growth_interval:
            self.scale[replica], self.clean[replica] = min(2 * self.scale[replica], MAX_SCALE), 0
        if self.bad[replica] == self.stack.backoff_after:
            self.scale[replica], self.bad[replica] = max(self.scale[replica] / 2, MIN_SCALE), 0

    def synchronise(self):
        change = self.anchor - self.params.mean(0)
        if self.stack.sync == "diloco":
            self.outer_speed = OUTER_MOMENTUM * self.outer_speed + change
            change = OUTER_RATE * (change + OUTER_MOMENTUM * self.outer_speed)
        self.params[:] = self.anchor = self.anchor - change
        self.since_sync, self.syncs = 0, self.syncs + 1

    def metrics(self):
        found = {"loss_scale": self.scale, "skipped_steps": self.skips}
        found |= {"micro_step": self.micro_step, "windows": self.windows}
        return found | ({"syncs": self.syncs} if self.stack.sync in ("local_sgd", "diloco") else {})
