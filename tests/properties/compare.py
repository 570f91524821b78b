"""Feeds the model and the library the same calls, and compares them after each."""

import ml_dtypes
import numpy as np

from tests.properties.cases import TRACKED, per_value
from tests.properties.model import Model

# What a storage may lose of a master in one step, in ulps of the param. Without one it is rounded.
ULPS_LOST = {None: 0.5, "float32": 0, "remainder": 0, "kahan": 2**-7, "stochastic": 1}
APPROXIMATE = {"trace", "mu", "nu", "value", *(f"tracked_{name}" for name in TRACKED)}


def draw_inputs(setting, program, call, size):
    rng, grid = np.random.default_rng(call.seed), setting.grid
    inputs = {
        "grads": rng.normal(size=(*grid, size)),
        "weight": rng.choice([0.5, 1, 3], (*grid, 1)),
        "value": rng.uniform(0.2, 4, (*grid, 1)),
    }
    struck = slice(None) if call.struck is None else call.struck % (grid[0] * grid[1])
    for name, number in call.fault.items():
        rows = inputs[name].reshape(grid[0] * grid[1], -1)
        rows[struck, rng.integers(rows.shape[1])] = number
    for name, absent in {"weight": 1, "value": 0}.items():
        if name not in setting.extras:
            inputs[name][:] = absent
    raised = {call.flag, program.flag} & set(setting.extras)
    flags = {name: name in raised for name in ("flush", "sync")}
    return {name: x.astype(np.float32) for name, x in inputs.items()} | flags


def assert_near(name, actual, expected, slack):
    """NaN and inf count as alike."""
    both_lost = ~np.isfinite(actual) & ~np.isfinite(expected)
    near = abs(actual.astype(float) - expected) <= np.where(np.isfinite(slack), slack, 0)
    assert (near | both_lost).all(), f"{name}: ampgrad has\n{actual}\nand the model\n{expected}"


class Comparison:
    def __init__(self, library, fragment_of):
        setting = library.setting
        self.setting, self.library, self.peaks = setting, library, {}
        self.freezes = per_value(setting.tree, lambda leaf: leaf.freezes)
        self.eps = per_value(setting.tree, lambda leaf: float(ml_dtypes.finfo(leaf.dtype).eps))
        self.tiny = per_value(setting.tree, lambda leaf: float(ml_dtypes.finfo(leaf.dtype).tiny))
        library.start(self.random_params(0))
        self.model = Model(setting, self.random_params(0), fragment_of)

    def rounded(self, x):
        return self.library.flatten(self.library.unflatten(x))

    def random_params(self, seed, apart=False):
        grid, size = self.setting.grid, len(self.eps)
        values = np.random.default_rng(seed).normal(size=(grid[0] if apart else 1, 1, size))
        return self.rounded(np.broadcast_to(values, (*grid, size)))

    def ulp(self, x):
        """The spacing of 16-bit params at `x`, and 0 for fp32 ones."""
        power = np.maximum(2 ** np.floor(np.log2(abs(x))), self.tiny)
        return self.model.is_narrow * self.eps * power

    def peak(self, name, x):
        """The largest value so far, which rounding errors follow."""
        largest = np.where(np.isfinite(x), abs(x), 0).max((0, 1))
        self.peaks[name] = np.maximum(self.peaks.get(name, 1), largest)
        return self.peaks[name]

    def edit(self, edited):
        library, model, before = self.library, self.model, self.model.params
        model.params = np.where(edited == library.flatten(library.params), model.params, edited)
        library.params = library.unflatten(edited)
        if model.storage in ("remainder", "kahan"):  # These may keep some of the old master.
            masters = library.masters()
            assert_near("edited masters", masters, model.params, self.ulp(edited) / 2)
            model.params = masters
        if model.average:
            model.average.edit(before, model.params)

    def call(self, call):
        if call.before in ("edit", "scatter"):
            self.edit(self.random_params([call.seed, 1], apart=call.before == "scatter"))
        elif call.before:
            self.library.resume(call.before)
        model, which = self.model, call.program % len(self.setting.programs)
        program = self.setting.programs[which]
        inputs = draw_inputs(self.setting, program, call, len(self.eps))
        if program.narrow_grads:
            inputs["grads"] = self.rounded(inputs["grads"])
        found = self.library.call(which, **inputs)
        model.call(program, frozen=self.freezes & program.freezes, **inputs)
        if model.is_open():
            if model.syncs and not model.syncs[-1].live.any():
                assert not found["live_replicas"].any(), found
            return
        params = found.pop("params")
        masters = self.library.masters() if model.storage else params
        self.check_state(found)
        self.check_params(params, masters)
        if program.entry == "apply_gradients" and model.syncs:
            agreed = masters[..., model.syncs[-1].agreed]
            assert_near("synced replicas", agreed, agreed[0, 0], 0)
        # The model goes on from the library's rounding, so that each call is held to its own error.
        model.params = masters

    def check_state(self, found):
        model = self.model
        if "update_norm" in model.tracked and not np.isfinite(model.stepped).all():
            model.tracked["update_norm"] = found["tracked_update_norm"]  # It may be NaN too.
        if "update_norm" in model.tracked:  # From 2**64 on it is inf, or for one value, exact.
            is_huge = np.isinf(model.tracked["update_norm"]) & (
                found["tracked_update_norm"] > 2.0**64
            )
            model.tracked["update_norm"] = np.where(
                is_huge, found["tracked_update_norm"], model.tracked["update_norm"]
            )
        expected = model.metrics() | model.state
        if self.setting.inner.kind in ("sgd", "momentum") and not callable(model.inner.rate):
            del expected["count"]
        anchor, average = found.pop("anchor", None), found.pop("average", None)
        assert found.keys() == expected.keys()
        for name, wanted in expected.items():
            slack = 2e-5 * self.peak(name, wanted) if name in APPROXIMATE else 0
            assert_near(name, found[name], wanted, slack)
        if anchor is not None:
            sync = model.syncs[-1]
            assert_near("anchor", anchor, np.where(sync.shared, sync.anchor, anchor), self.slack())
            sync.anchor = anchor
        if average is not None:
            rounding = ULPS_LOST[model.storage] * self.ulp(model.params)
            assert_near("average", average, model.average.value, self.slack() + rounding)
            model.average.value = average

    def slack(self):
        self.peak("params", self.model.stepped)
        peak = self.peak("params", self.model.params)
        rounds_twice = len(self.model.syncs) > 1 and not self.model.storage
        return 2e-5 * peak + 4 * rounds_twice * self.ulp(peak)

    def check_params(self, params, masters):
        model, wanted = self.model, self.model.params
        slack = self.slack() + ULPS_LOST[model.storage] * self.ulp(wanted)
        if not model.storage:
            wanted = np.where(abs(wanted) > model.largest, np.inf, wanted)
        assert_near("masters", masters, wanted, np.where(model.may_move, slack, 0))
        if model.storage:
            rounded = model.saturate(masters)
            assert_near("params", params, rounded, self.ulp(rounded) / 2)


@np.errstate(all="ignore")
def compare(library, fragment_of, calls):
    comparison = Comparison(library, fragment_of)
    for index, call in enumerate(calls):
        try:
            comparison.call(call)
        except AssertionError as error:
            error.add_note(f"At call {index}: {call}")
            raise
        if comparison.model.is_open():
            break
