"""The whole stack in NumPy, written from the documented rules and not from the library's code.

Arrays are fp32, with the two axes of the replicas' grid and then all trained values end to end.
Settings are the wrappers' own keyword arguments, and come anew with each call.
"""

import collections
import copy
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.properties.cases import B1, B2, CLIP, DECAY, EPS, MOMENTUM, SYNCS, per_value
from tests.properties.model_sync import Sync, all_finite, at, count_at, sum_over


def running_order(wrappers):
    """The settings of each kind of wrapper, or `None`. How they were nested does not matter."""
    stack = SimpleNamespace(window=None, storage=None, scale=None, syncs=[], track=[])
    stack.spikes, stack.average = map(dict(wrappers).get, ("skip_spikes", "average_params"))
    for name, given in wrappers:
        stack.track += given.get("track", [])
        if name in ("accumulate", "mixed_precision"):
            other = stack.window or SimpleNamespace(every=1, average=True, axis_name=None)
            stack.window = SimpleNamespace(
                every=given["every"] if other.every == 1 else other.every,
                average=given.get("average", True) and other.average,
                axis_name=given.get("axis_name") or other.axis_name,
            )
        if name in ("master_weights", "mixed_precision"):
            stack.storage = given["storage"]
        if name in ("dynamic_loss_scale", "static_loss_scale", "mixed_precision"):
            stack.scale = given
        if name in SYNCS:
            stack.syncs.append((name, given))
    return stack


class Window:
    def __init__(self):
        self.micro_step = self.windows = self.grads = self.value = self.weight = 0
        self.frozen = True

    def add(self, settings, grads, frozen, value, weight, flush):
        """Returns what `inner` is to get, if this call closes the window."""
        self.grads += np.where(weight > 0, weight * grads, 0)
        self.value += np.where(weight > 0, weight * value, 0)
        self.weight, self.frozen = self.weight + weight, self.frozen & (frozen | (weight == 0))
        self.micro_step += 1
        if not flush and self.micro_step < count_at(settings.every, self.windows):
            return None
        sums = self.grads, self.value, self.weight
        grads, value, weight = (sum_over(settings.axis_name, x) for x in sums)
        frozen = sum_over(settings.axis_name, ~self.frozen) == 0
        closed = grads / weight if settings.average else grads, frozen, value / weight, weight
        self.micro_step = self.grads = self.value = self.weight = 0
        self.windows, self.frozen = self.windows + 1, True
        return closed


class LossScale:
    def __init__(self, settings, grid):
        first = settings.get("initial_scale") or settings.get("scale") or settings["loss_scale"]
        self.scale = np.full((*grid, 1), first, np.float32)
        self.clean, self.since_backoff, self.in_a_row, self.skips = np.zeros((4, *grid, 1), int)

    def record(self, settings, clean, overflow):
        """A window with no weight is neither clean nor an overflow."""
        self.skips += overflow
        self.in_a_row = np.where(clean, 0, self.in_a_row + overflow)
        if "initial_scale" not in settings:
            return
        settings = SimpleNamespace(**settings)
        self.clean = np.where(overflow, 0, self.clean + clean)
        self.since_backoff += overflow
        grows = clean & (self.clean >= settings.growth_interval)
        shrinks = overflow & (self.since_backoff >= (settings.hysteresis or settings.backoff_after))
        self.clean[grows] = 0
        self.since_backoff[grows if settings.hysteresis else clean | shrinks] = 0
        moved = self.scale * np.where(grows, settings.growth_factor, settings.backoff_factor)
        floor, ceiling = settings.min_scale or 0, settings.max_scale or np.inf
        moved = np.where(grows, np.minimum(moved, ceiling), np.maximum(moved, floor))
        in_range = (moved >= 2.0**-126) & (moved < 2.0**128)
        self.scale = np.where((grows | shrinks) & in_range, moved, self.scale).astype(np.float32)


class Spikes:
    def __init__(self, settings, grid):
        self.settings, self.count = settings, np.zeros((*grid, 1), int)
        self.recent = collections.defaultdict(list)

    def find(self, counts, norm, loss):
        """Each replica judges its own numbers. `loss` is `None` if the calls have no `value`."""
        found = counts & ~np.isfinite(norm)
        for replica in zip(*np.nonzero(counts & ~found), strict=True):
            for name, x in {"norm": norm, "loss": loss}.items():
                if x is not None and np.isfinite(x[replica]):
                    found[replica] |= self.is_far(float(x[replica]), self.recent[name, replica])
        self.count += found
        return found

    def is_far(self, number, seen):
        window, sigmas = self.settings["window"], self.settings["sigmas"]
        recent = np.array(seen[-window:])
        seen.append(number)
        if len(seen) < max(window // 2, 3):
            return False
        return number > recent.mean() + sigmas * max(recent.std(), 1e-6 * abs(recent).max())


class Average:
    def __init__(self, settings, params):
        self.decay, self.value, self.steps, self.has_begun = settings["decay"], params, 0, False
        self.share = 0

    def edit(self, before, after):
        """The edited params take the place of those that the last step reached."""
        self.value = self.value + np.where(self.share != 0, self.share * (after - before), 0)

    def step(self, before, after, moves):
        value, decay = np.where(self.has_begun, self.value, before), at(self.decay, self.steps)
        value = np.where(np.isfinite(value), value, after)
        self.value = np.where(moves, decay * value + (1 - decay) * after, value)
        self.share = np.where(moves, 1 - decay, self.share)
        self.steps, self.has_begun = self.steps + moves, self.has_begun | moves


def norm_of(x):
    return np.sqrt((x.astype(float) ** 2).sum(-1, keepdims=True)).astype(np.float32)


def init_optimizer(inner, params):
    names = {"sgd": [], "momentum": ["trace"]}.get(inner.kind, ["mu", "nu"])
    state = {name: np.zeros_like(params) for name in names}
    scalars = ["value", "weight"] if inner.records else []
    state |= {name: np.zeros_like(params[..., :1]) for name in scalars}
    return state | {"count": np.zeros(params[..., :1].shape, int)}


def run_optimizer(inner, state, params, grads, frozen, value, weight):
    new = state | {"count": state["count"] + 1}
    if inner.records:
        new |= {"value": value, "weight": weight}
    if inner.clip == "values":
        grads = np.clip(grads, -CLIP, CLIP)
    elif inner.clip:
        wide = grads.astype(float if inner.clip == "ampgrad_norm" else np.float32)
        norm = np.sqrt((wide**2).sum(-1, keepdims=True))
        grads = np.where(norm < CLIP, grads, grads / norm * CLIP).astype(np.float32)
    if inner.kind == "momentum":
        grads = new["trace"] = MOMENTUM * state["trace"] + grads
    elif inner.kind != "sgd":
        new["mu"] = B1 * state["mu"] + (1 - B1) * grads
        new["nu"] = B2 * state["nu"] + (1 - B2) * grads**2
        mu_bias, nu_bias = (np.float32(1 - b ** new["count"]) for b in (B1, B2))
        grads = new["mu"] / mu_bias / (np.sqrt(new["nu"] / nu_bias) + EPS)
        grads = grads + DECAY * params if inner.kind == "adamw" else grads
    for name in new.keys() & {"trace", "mu", "nu"}:
        new[name] = np.where(frozen, state[name], new[name])
    return np.where(frozen, 0, -at(inner.rate, state["count"]) * grads), new


class Model:
    def __init__(self, setting, params, fragment_of):
        """`params` are the masters, where there are any. They are never rounded here."""
        stack = running_order(setting.programs[0].wrappers)
        self.inner, self.params = setting.inner, params
        self.state = init_optimizer(setting.inner, params)
        self.window = stack.window and Window()
        self.scale = stack.scale and LossScale(stack.scale, setting.grid)
        shared = per_value(setting.tree, lambda leaf: leaf.shared)
        self.syncs = [Sync(name, given, shared, fragment_of) for name, given in stack.syncs]
        self.largest = per_value(setting.tree, lambda leaf: float(ml_dtypes.finfo(leaf.dtype).max))
        self.is_narrow = per_value(setting.tree, lambda leaf: leaf.dtype != "float32")
        self.storage, self.has_value = stack.storage, "value" in setting.extras
        self.spikes = stack.spikes and Spikes(stack.spikes, setting.grid)
        self.average = stack.average and Average(stack.average, params)
        self.tracked = dict.fromkeys(stack.track, np.zeros((*setting.grid, 1), np.float32))

    def call(self, program, grads, frozen, weight, value, flush, sync):
        stack, before = running_order(program.wrappers), self.params
        self.stepped = self.params
        self.applied = self.overflow = self.may_move = np.zeros(weight.shape, bool)
        for part in self.syncs:
            part.begin_call(self.params)
        closed = np.where(frozen, 0, grads), frozen, np.where(weight > 0, value, np.nan), weight
        flush, sync = flush or sync, sync and bool(self.syncs)
        if not program.has_batch:
            if not (sync or (flush and self.window.micro_step)):
                return
            closed = *closed[:-1], 0 * weight
        if self.window:
            closed = self.window.add(stack.window, *closed, flush or sync)
        if closed is None:
            return
        for part in self.syncs:  # Not modelled: outer momentum on a leaf that has come to rest.
            part.is_open |= (frozen & (part.speed != 0)).any()
        grads, frozen, value, weight = closed
        self.step(stack.scale, grads, frozen, value, weight)
        first = before
        self.stepped, self.may_move = self.params, self.applied | bool(self.syncs)
        # No update heals a param, unless it replaces the step which spoils it.
        before = before if program.entry == "update" else np.zeros_like(before)
        if self.storage and program.entry == "update":  # An infinite master stays so.
            before = np.where(self.is_narrow & np.isinf(self.stepped), self.stepped, before)
        for part, (_, given) in zip(self.syncs, stack.syncs, strict=True):
            # Not modelled: what a lost replica holds in a leaf that has come to rest.
            part.is_open |= bool(np.any(frozen)) and not all_finite(self.params).all()
            self.params = part.step(given, self.params, self.state, value, self.applied, sync)
            self.params = np.where(np.isfinite(before), self.params, before)
        if self.storage not in (None, "float32"):  # These have only the params' range.
            self.params = self.saturate(self.params)
        if self.average:
            has_synced = any(part.has_event for part in self.syncs)
            self.average.step(first, self.params, self.applied | has_synced)

    def saturate(self, x):
        return np.where(self.is_narrow, x.clip(-self.largest, self.largest), x).astype(np.float32)

    def step(self, scale, grads, frozen, value, weight):
        inner = self.inner
        updates, state = run_optimizer(inner, self.state, self.params, grads, frozen, value, weight)
        params, is_spike = self.params + updates, False
        has_weight = weight > 0
        if scale or (self.syncs and not self.spikes):
            self.overflow = has_weight & ~all_finite((grads**2).sum(-1, keepdims=True))
        numbers = norm_of(grads), value if self.has_value else None
        if scale and scale.get("check") == "result":
            sound = all_finite(np.concatenate([params, *state.values()], -1))
            if not self.storage:  # Only masters saturate.
                sound &= (abs(params) <= self.largest).all(-1, keepdims=True)
            if self.spikes:  # A spike has no result.
                sound |= copy.deepcopy(self.spikes).find(has_weight & ~self.overflow, *numbers)
            self.overflow = self.overflow | (has_weight & ~sound)
        if scale:
            self.scale.record(scale, has_weight & ~self.overflow, self.overflow)
        if self.spikes:
            is_spike = self.spikes.find(has_weight & ~self.overflow, *numbers)
        self.applied = has_weight & ~self.overflow & ~np.bool_(is_spike)
        figures = {"value": value, "grad_norm": numbers[0]}
        figures = {x: np.where(has_weight, figures[x], self.tracked.get(x, 0)) for x in figures}
        update_norm = np.sqrt((updates**2).sum(-1, keepdims=True))
        figures |= {"weight": weight, "update_norm": np.where(self.applied, update_norm, 0)}
        self.tracked = {name: figures[name] for name in self.tracked}
        self.params = np.where(self.applied, params, self.params)
        self.state = {name: np.where(self.applied, state[name], self.state[name]) for name in state}

    def is_open(self):
        """Whether the manual leaves the rest of the run open, as when every replica is lost."""
        leaves_range = np.isfinite(self.stepped) & (abs(self.stepped) > self.largest)
        if (self.syncs or self.average) and not self.storage and leaves_range.any():
            return True  # Whether they see a param without a master before or after it overflows.
        return any(part.is_open for part in self.syncs)

    def metrics(self):
        found = self.syncs[-1].metrics() if self.syncs else {}
        if self.window:
            found |= {"micro_step": self.window.micro_step, "windows": self.window.windows}
        if self.scale:
            found |= {"loss_scale": self.scale.scale, "skipped_steps": self.scale.skips}
            finite = ~self.overflow if self.window else self.scale.in_a_row == 0
            found |= {"consecutive_skips": self.scale.in_a_row, "finite": finite}
        if self.spikes:
            found |= {"spikes": self.spikes.count}
        found |= {f"tracked_{name}": x for name, x in self.tracked.items()}
        may_skip = self.window or self.scale or self.spikes
        return found | ({"applied": self.applied} if may_skip else {})
