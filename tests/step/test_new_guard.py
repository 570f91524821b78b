"""A guard that no other file knows of is stepped, saved, resized, healed and reported."""

import dataclasses
import pickle
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import ampgrad
from ampgrad._base import counters
from ampgrad._parts.checks import Checks
from ampgrad._parts.guard import Guard
from ampgrad._state import slots
from ampgrad._state.slots import Heal, Like, Place, Slot
from ampgrad._step.transformation import wrap
from tests.support import AXIS, INF, NAN, SGD, assert_same_bits, run, run_replicas, stacked, stepped


class CapState(NamedTuple):
    capped_steps: jax.Array
    applied: jax.Array
    last_norms: Annotated[jax.Array, Slot(like=Like.HISTORY, label="norms", on_heal=Heal.COPY)]
    options: dict[str, Any]
    inner_state: Any


@dataclasses.dataclass(frozen=True)
class Cap(Guard):
    limit: float

    state_type = CapState

    def init(self, params):
        return CapState(counters.make_zero(), jnp.array(False), jnp.zeros(2), {}, None)

    def judge(self, state, evidence):
        norm = evidence.grad_norm()
        return norm <= self.limit, state._replace(
            capped_steps=counters.increment(state.capped_steps, norm > self.limit),
            last_norms=jnp.stack([norm, state.last_norms[0]]),
        )


@pytest.fixture(autouse=True)
def declared():
    """Only for these tests, so that the others meet only the package's own wrappers."""
    slots.declare(CapState, "cap", Place.GUARD, discard="cap", skips="capped_steps")
    yield
    del slots.KINDS[CapState], slots.STORED_CLASSES["CapState"]


def cap(inner):
    return wrap(inner, Cap(10.0))


@pytest.mark.parametrize("inside", [True, False])
def test_it_judges_whole_windows_that_did_not_overflow(inside):
    tx = ampgrad.mixed_precision(cap(SGD) if inside else SGD, every=2)
    result = run(tx if inside else cap(tx), 0.0, [15.0, 1.0, 30.0, 2.0, INF, 1.0, 2.0, 4.0])
    assert result.params[1::2].tolist() == [-8, -8, -8, -11]
    assert result.metrics["capped_steps"][1::2].tolist() == [0, 1, 1, 1]
    assert result.metrics["skipped_steps"][1::2].tolist() == [0, 0, 1, 1]
    assert result.metrics["applied"][1::2].tolist() == [True, False, False, True]


def test_two_guards_nest_alike_in_either_order_and_each_only_once():
    orders = cap(ampgrad.skip_spikes(SGD)), ampgrad.skip_spikes(cap(SGD))
    assert_same_bits(*(tx.init(0.0) for tx in orders))
    with pytest.raises(ValueError, match="already contains cap"):
        cap(orders[1])
    with pytest.raises(ValueError, match="accumulate is hidden inside cap"):
        cap(optax.chain(ampgrad.accumulate(SGD, 2))).init(0.0)


def test_local_sgd_still_skips_what_is_not_finite():
    tx = ampgrad.local_sgd(wrap(SGD, Cap(INF)), AXIS, 2)
    result = run_replicas(tx, [0.0, 0.0], [[INF], [1.0]], launcher="vmap")
    assert result.params.tolist() == [[0], [-1]]


def test_a_skipped_batch_stays_out_of_the_models_statistics():
    for grad, expected in (1.0, 3.0), (99.0, 1.0):
        _, state = stepped(cap(SGD), 0.0, grad)
        assert ampgrad.update_model_state(1.0, 3.0, state, weight=1) == expected


def test_it_is_saved_restored_resized_and_adopted(tmp_path):
    tx = ampgrad.local_sgd(cap(SGD), AXIS, 1)
    grads = [[20.0], [2.0], [30.0], [6.0]]
    state = run_replicas(tx, np.zeros(4, np.float32), grads, launcher="vmap").state
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", {"opt_state": state})
        untyped = checkpointer.restore(tmp_path / "run")["opt_state"]

    def restore(replicas, **how):
        target = {"opt_state": stacked(tx.init(0.0), replicas)}
        return ampgrad.restore(tmp_path / "run", target, **how)["opt_state"]

    assert_same_bits(restore(4), state)
    assert_same_bits(pickle.loads(pickle.dumps(state)), state)
    halved = restore(2, resize=True).inner_state
    assert (halved.capped_steps.tolist(), halved.last_norms[:, 0].tolist()) == ([1, 1], [11, 18])
    fresh = stacked(ampgrad.accumulate(tx, 2).init(0.0), 4)
    for discard, expected in ((), [1, 0, 1, 0]), ("cap", [0, 0, 0, 0]):
        adopted = ampgrad.adopt(fresh, untyped, discard=discard)
        assert ampgrad.metrics(adopted)["capped_steps"].tolist() == expected


def test_a_healed_replica_copies_what_is_declared_so_and_keeps_its_own_count():
    tx = ampgrad.local_sgd(cap(SGD), AXIS, 2, heal=True)

    def train(grads, damage):
        params, state = ampgrad.apply_gradients(tx, grads[0], tx.init(0.0), 0.0)
        return ampgrad.apply_gradients(tx, grads[1], state, params + damage)[1]

    grads, damage = jnp.array([[1.0, 2.0], [50.0, 7.0]]), jnp.array([0, NAN])
    state = jax.jit(jax.vmap(train, axis_name=AXIS))(grads, damage)
    assert ampgrad.metrics(state)["healed"].tolist() == [0, 1]
    assert state.inner_state.last_norms.tolist() == [[2, 1], [2, 1]]
    assert state.inner_state.capped_steps.tolist() == [0, 1]


def test_memory_report_has_a_row_for_its_label():
    assert ampgrad.memory_report(cap(SGD), jnp.zeros(3)).parts == {"norms": 8, "counters": 5}


def test_a_history_of_another_length_is_not_dropped_in_silence():
    _, old = stepped(cap(SGD), 0.0, 1.0)
    longer = cap(SGD).init(0.0)._replace(last_norms=jnp.zeros(3))
    with pytest.raises(ValueError, match=r"last_norms of cap has another length.*discard='cap'"):
        ampgrad.adopt(longer, old)
    assert_same_bits(ampgrad.adopt(longer, old, discard="cap"), longer)


def test_one_that_asks_for_the_finite_check_overrules_no_other():
    class Lenient(Cap):
        checks = Checks(model_axes=(), covers_result=False)

        def judge(self, state, evidence):
            return True, state

    tx = ampgrad.static_loss_scale(wrap(SGD, Lenient(INF)), 1)
    assert run(tx, 0.0, [1.0, NAN]).params.tolist() == [-1, -1]


def test_a_rule_that_cannot_apply_to_a_guard_is_refused():
    class Resetting(NamedTuple):
        skips: Annotated[jax.Array, Slot(on_heal=Heal.RESET)]
        applied: jax.Array
        options: dict[str, Any]
        inner_state: Any

    with pytest.raises(TypeError, match="apply only outside"):
        slots.declare(Resetting, "resetting", Place.GUARD, discard="resetting", skips="skips")


def test_a_state_that_lacks_what_a_guard_needs_is_refused():
    with pytest.raises(TypeError, match="a counter that `skips` names"):
        slots.declare(CapState, "cap", Place.GUARD, discard="cap")
