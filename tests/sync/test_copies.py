"""The loop of steps, `whole_round` and elastic replicas against one another, on generated runs.

`AMPGRAD_MODEL_SEEDS=100` searches longer.
"""

import functools
import os
import tempfile
from typing import Any, NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

import ampgrad
from tests.elastic import support
from tests.support import AXIS, INF, NAN, at, normal, stacked

SEEDS = os.environ.get("AMPGRAD_MODEL_SEEDS")
REPLICAS, ROUNDS = 4, 3
INNERS = {"momentum": optax.sgd(0.25, 0.5), "adamw": optax.adamw(0.1, eps=1e-2, weight_decay=0.1)}
CODECS = {None: None, "bf16": "bf16", "quantize": ampgrad.quantize(8, block_size=8)}
DECAYS = {"fixed": 0.75, "mean": lambda n: n / (n + 1)}


class Setting(NamedTuple):
    period: int
    every: int
    inner: str
    recipe: str
    storage: str | None
    has_scale: bool
    decay: str | None
    codec: str | None
    has_mask: bool  # A constant leaf with -inf.
    sync: dict[str, Any]

    def optimizer(self):
        tx = INNERS[self.inner]
        tx = ampgrad.dynamic_loss_scale(tx) if self.has_scale else tx
        tx = ampgrad.accumulate(tx, self.every)
        tx = ampgrad.master_weights(tx, storage=self.storage) if self.storage else tx
        tx = ampgrad.average_params(tx, DECAYS[self.decay]) if self.decay else tx
        recipe = getattr(ampgrad, self.recipe)
        return recipe(tx, AXIS, self.period, codec=CODECS[self.codec], **self.sync)

    def params(self):
        params = {
            "b": normal(0, 5),
            "w": normal(1, 4, 8).astype("bfloat16" if self.storage else "f"),
        }
        params |= {"mask": np.float32([1, -INF, -INF])} if self.has_mask else {}
        return jax.tree.map(jnp.asarray, params)


def one_of(*values):
    return st.sampled_from(values)


@st.composite
def settings(draw, elastic):
    period = draw(one_of(4, 2, 3))
    sync = {
        "fragments": draw(st.integers(1, min(period, 3))),
        "fragment_pattern": draw(one_of("contiguous", "strided")),
        "mix": draw(one_of(0, 0.5)),
        "delay": draw(st.integers(0, period - 1)),
        "weighted": draw(st.booleans()),
        "mask": draw(one_of(None, None, lambda params: {name: name != "b" for name in params})),
    }
    if not elastic:
        sync |= draw(
            one_of({}, {"eager": True, "delay": 0}, {"heal": True}, {"reject_outliers": 3})
        )
    inner = draw(one_of(*INNERS))
    if not elastic and draw(st.booleans()):
        sync["sync_state"] = {"trace" if inner == "momentum" else "mu": 2}
    # Separate replicas weigh a change after it is coded.
    codec = None if elastic and sync["weighted"] else draw(one_of(None, *CODECS))
    return Setting(
        period=period,
        every=draw(one_of(1, 2)),
        inner=inner,
        recipe=draw(one_of("diloco", "local_sgd", "slowmo")),
        storage=draw(one_of("float32", None, "remainder")),
        has_scale=draw(st.booleans()),
        decay=draw(one_of("mean", "fixed", None)),
        codec=codec,
        has_mask=draw(st.booleans()),
        sync=sync,
    )


def batches(setting, seed, calls):
    """A third of the calls overflow or have no weight.

    None of the first replica's do, because an elastic run takes no outer step on what nobody moved.
    """
    rng = np.random.default_rng(seed)
    goals = {
        n: normal([seed, x.size], REPLICAS, calls, *x.shape) for n, x in setting.params().items()
    }
    faults = rng.choice(6, (REPLICAS, calls)) * (np.arange(REPLICAS) > 0)[:, None]
    goals["w"][faults == 1, 0, 0] = rng.choice([NAN, INF])
    weight = np.where(faults == 2, 0, rng.choice([0.5, 1, 3], faults.shape))
    return {"goal": goals, "weight": weight.astype(np.float32)}


def seen(setting, params, state):
    """What a user can read."""
    found = {"metrics": ampgrad.metrics(state), "optimizer": ampgrad.inner_state(state)}
    found["params"] = ampgrad.master_params(state, params) if setting.storage else params
    return found | ({"average": ampgrad.averaged_params(state)} if setting.decay else {})


def assert_alike(setting, actual, expected, without=()):
    """The last bit of a mean may tip a code, or a 16-bit param and with it a gradient."""
    loose = 0.05 if setting.codec or setting.storage else 1e-4
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    misses = []
    for (path, one), other in pairs:
        if not any(word in (name := jax.tree_util.keystr(path)) for word in without or ["?"]):
            one, other = np.asarray(one, float), np.asarray(other, float)
            np.testing.assert_allclose(one, other, 0, loose, equal_nan=False, err_msg=name)
            misses.extend(~np.isclose(one, other, 0, 1e-4).ravel())
    assert np.mean(misses) < 0.1


def in_steps(tx):
    def train(params, state, data):
        def body(now, batch):
            now = support.step(tx, *now, batch)
            return now, ampgrad.metrics(now[1])

        now, metrics = jax.lax.scan(body, (params, state), data)
        return *now, metrics

    return jax.jit(jax.vmap(train, axis_name=AXIS))


def compare_rounds(setting, seed):
    tx, calls = setting.optimizer(), setting.period * setting.every

    def step(params, state, batch):
        params, state = support.step(tx, params, state, batch)
        return params, state, ampgrad.metrics(state)

    run_round, run_steps = (
        jax.jit(jax.vmap(ampgrad.whole_round(step, tx), axis_name=AXIS)),
        in_steps(tx),
    )
    data = batches(setting, seed, ROUNDS * calls)
    rounds = steps = stacked((setting.params(), tx.init(setting.params())), REPLICAS)
    # A sending that is left to the next call shows there.
    is_late = setting.sync["delay"] or setting.sync.get("eager")
    acts_at_once = setting.sync.keys() & {"eager", "heal", "sync_state"}
    for index in range(ROUNDS):
        part = at(data, slice(None), slice(index * calls, (index + 1) * calls))
        (*rounds, in_round), (*steps, in_loop) = run_round(*rounds, part), run_steps(*steps, part)
        of_sync = ["live_replicas", "healed", "loss_scale", "skips", "finite"][
            : 5 if "heal" in setting.sync else 1
        ]
        assert_alike(setting, in_round, in_loop, without=of_sync)
        if not is_late:
            assert_alike(setting, rounds, steps, without=["sum"])
        if not (is_late and acts_at_once):
            late = ["live_replicas"] if is_late else []
            assert_alike(setting, seen(setting, *rounds), seen(setting, *steps), late)
    finish = jax.jit(functools.partial(support.finished_on_mesh, tx))
    ends = (seen(setting, *finish(*now)) for now in (rounds, steps))
    assert_alike(setting, *ends, without=["average"] if is_late and acts_at_once else [])


def compare_elastic(setting, seed):
    """The run ends anywhere in a period, also in mid-window."""
    tx, params = setting.optimizer(), setting.params()
    calls = setting.period * setting.every
    data = batches(setting, seed, 2 * calls + seed % calls)

    def replica(address, number):
        own = {"min_replicas": REPLICAS, "lockstep": True, "replica": number}
        with support.join(address, tx, params, **own) as run:
            now = run.start()
            for call in range(data["weight"].shape[1]):
                now = run.exchange(*support.compiled_step(tx)(*now, at(data, number, call)))
            return seen(setting, *now), seen(setting, *run.finish(*now))

    with tempfile.TemporaryDirectory() as folder:
        replicas = (functools.partial(replica, folder, number) for number in range(REPLICAS))
        before, after = support.stack(support.side_by_side(*replicas))
    *now, _ = in_steps(tx)(*stacked((params, tx.init(params)), REPLICAS), data)
    assert_alike(
        setting, before, seen(setting, *now), ["live_replicas"] * bool(setting.sync["delay"])
    )
    assert all((x == x[0]).all() for name, x in after["params"].items() if name != "b")
    # On a mesh, a forced sync also takes in what mixing or a codec has left of one just before.
    has_leftovers = setting.sync["mix"] and not setting.sync["delay"]
    if not (has_leftovers or setting.codec == "quantize"):
        ended = seen(setting, *support.finished_on_mesh(tx, *now))
        assert_alike(setting, after["params"], ended["params"])


@pytest.mark.parametrize("seed", range(int(SEEDS or 1)))
@pytest.mark.parametrize("compare", [compare_rounds, compare_elastic])
@pytest.mark.exhaustive
def test_generated_runs_agree(compare, seed):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=6 if SEEDS else 2,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(settings(compare is compare_elastic), st.integers(0, 999))
    def check(setting, seed):
        compare(setting, seed)

    check()
    if SEEDS:  # A long search would run out of memory mappings for its programs.
        jax.clear_caches()
