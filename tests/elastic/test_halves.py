"""Bad messages, wrong calls, and replicas that lie differently on their devices."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import ampgrad
from ampgrad.elastic import Halves
from tests.elastic.support import INNER, PARAMS, batches, compiled_step, join, on_mesh, step
from tests.support import (
    AXIS,
    NAN,
    ON_BOTH_MESHES,
    assert_close,
    assert_same_bits,
    at,
    make_mesh,
)

TX = ampgrad.diloco(INNER, AXIS, 2, codec=ampgrad.quantize(4), weighted=True)
HALVES, DATA = Halves(TX, PARAMS), batches(4, 4)
SAVED = Path(__file__).parent / "saved"


def sent_after(replica, now=None, steps=range(2), halves=HALVES, tx=TX):
    now = now or (PARAMS, halves.init(PARAMS))
    for index in steps:
        now = compiled_step(tx)(*now, at(DATA, replica, index))
    sent, state = halves.send(*now, replica)
    return now[0], state, sent


@pytest.fixture(scope="module")
def trio():
    return [sent_after(replica) for replica in range(3)]


def messages_of(replicas):
    return [sent.message for *_, sent in replicas]


def test_a_step_only_counts():
    state = HALVES.init(PARAMS)
    text = compiled_step(TX).lower(PARAMS, state, at(DATA, 0, 0)).as_text()
    assert text.count("stablehlo.while") == 1  # That around the optimizer.
    assert not HALVES.is_due(PARAMS, state)


@pytest.mark.slow
def test_a_message_is_its_codes_and_a_small_header(trio):
    codes = (64 + 192) * 4.25 / 8
    assert codes < len(trio[0][2].message) < codes + 100


def test_order_repeats_cuts_and_old_rounds_change_nothing(trio):
    old = messages_of(trio)
    later = [sent_after(i, HALVES.receive(*own, old), range(2, 4)) for i, own in enumerate(trio)]
    first, second, third = messages_of(later)
    flipped = bytearray(third)
    flipped[100] ^= 1
    cut = [third[:size] for size in (0, 3, 4, 60, len(third) - 1)]
    cut.append(HALVES.snapshot(*later[2][:2]))
    noisy = [second, *old, *cut, bytes(flipped), third + b"\0", first, bytearray(second)]
    assert_same_bits(HALVES.receive(*later[0], noisy), HALVES.receive(*later[0], [first, second]))


def test_receiving_a_round_again_changes_nothing(trio):
    once = HALVES.receive(*trio[0], messages_of(trio))
    assert_same_bits(HALVES.receive(*once, trio[0][2], messages_of(trio)), once)


def test_a_pickle_is_not_opened(trio, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "opened",)

    with pytest.raises(ValueError, match="No message is whole"):
        HALVES.receive(*trio[0], [pickle.dumps([Touch()] * 40)])
    assert not (tmp_path / "opened").exists()


def test_a_late_replica_takes_the_others_anchor_and_keeps_its_residual(trio):
    on_time = messages_of(trio[:2])
    late, other = HALVES.receive(*trio[2], on_time), HALVES.receive(*trio[0], on_time)
    assert_same_bits(late[0], other[0])
    assert_same_bits(late[1].options["outer"], other[1].options["outer"])
    assert not late[1].options["residual"]["w"].any()
    assert other[1].options["residual"]["w"].any()


def test_messages_that_cannot_be_meant_are_refused(trio):
    moved = jax.tree.map(lambda x: jnp.nextafter(x, 9), PARAMS)
    other_tx = ampgrad.diloco(INNER, AXIS, 2, codec=ampgrad.quantize(4))
    wrong = {
        "another anchor": sent_after(1, (moved, HALVES.init(moved))),
        "other settings": sent_after(1, halves=Halves(other_tx, PARAMS), tx=other_tx),
        "Two different messages": sent_after(0, steps=range(1)),
    }
    for error, replica in wrong.items():
        with pytest.raises(ValueError, match=error):
            HALVES.receive(*trio[0], messages_of([trio[0], replica]))


def test_wrong_calls_name_their_fix(trio):
    params, state, sent = trio[0]
    rows = ampgrad.replicate(params, make_mesh(), AXIS)
    calls = {
        "Receive round 0 first": lambda: HALVES.send(params, state, 0),
        "not from tx.init": lambda: HALVES.is_due(params, TX.init(params)),
        "params and then the state": lambda: HALVES.is_due({"w": params["w"]}, state),
        "replicate both": lambda: HALVES.is_due(rows, state),
        "Pass a list": lambda: HALVES.receive(params, state, sent, sent.message),
        "Fetch it again": lambda: HALVES.catch_up(params, state, sent.message[:-1]),
        "what snapshot returned": lambda: HALVES.catch_up(params, state, sent.message),
        "tree of arrays": lambda: Halves(TX, {"activation": jax.nn.relu}),
        "no local SGD outermost": lambda: Halves(optax.chain(TX), PARAMS),
        "ampgrad.elastic": lambda: ampgrad.whole_round(compiled_step(TX), TX)(
            params, state, at(DATA, 0, slice(2))
        ),
    }
    for fix, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=fix):
            call()


@pytest.mark.parametrize(
    "tx",
    [
        ampgrad.adaptive_local_sgd(INNER, AXIS, 2),
        ampgrad.diloco(INNER, AXIS, 2, eager=True),
        ampgrad.diloco(INNER, AXIS, 2, sync_state={"trace": 2}),
        ampgrad.diloco(ampgrad.accumulate(INNER, 1, axis_name="data", shard_state=True), AXIS, 2),
    ],
)
def test_what_needs_a_mesh_is_refused(tx):
    with pytest.raises(ValueError, match="needs all replicas in one program"):
        Halves(tx, PARAMS)


@pytest.mark.slow
def test_a_forced_sync_makes_every_fragment_due():
    tx = ampgrad.local_sgd(INNER, AXIS, 100, fragments=2)
    halves = Halves(tx, PARAMS)
    fresh = halves.init(PARAMS)
    sent, state = halves.send(PARAMS, fresh, 0)
    for before in fresh, halves.receive(PARAMS, state, sent, [sent.message])[1]:
        params, state = ampgrad.apply_gradients(tx, PARAMS, before, PARAMS, sync=True)
        for _ in range(2):
            assert halves.is_due(params, state)
            _, state = halves.send(params, state, 0)
        assert not halves.is_due(params, state)


@pytest.mark.slow
def test_a_newcomer_takes_the_anchor_and_moments_but_keeps_what_is_local():
    tx = ampgrad.diloco(optax.adam(0.1), AXIS, 2, mask={"b": False, "w": True})
    halves = Halves(tx, PARAMS)
    own = sent_after(0, halves=halves, tx=tx)
    donor = halves.receive(*own, messages_of([own]))
    fresh = jax.tree.map(jnp.ones_like, PARAMS)
    params, state = halves.catch_up(fresh, halves.init(fresh), halves.snapshot(*donor))
    assert_same_bits(params, {"b": fresh["b"], "w": donor[0]["w"]})
    assert_same_bits(state.options["outer"], donor[1].options["outer"])
    mu, given = optax.tree.get(state, "mu"), optax.tree.get(donor[1], "mu")
    assert_same_bits(mu, {"b": 0 * fresh["b"], "w": given["w"]})
    assert (state.steps, state.syncs, optax.tree.get(state, "count")) == (2, 1, 2)


@pytest.mark.exhaustive
def test_healing_clears_masters_moments_and_the_average():
    inner = ampgrad.average_params(ampgrad.master_weights(optax.adam(0.1)), 0.5)
    tx, start = ampgrad.diloco(inner, AXIS, 1, heal=True), optax.tree.cast(PARAMS, jnp.bfloat16)
    halves = Halves(tx, start)
    grads = jax.tree.map(lambda x: x * NAN, PARAMS)
    broken = sent_after(
        1, ampgrad.apply_gradients(tx, grads, halves.init(start), start), (), halves
    )
    sound = sent_after(0, (start, halves.init(start)), range(1), halves, tx)
    healed, other = (halves.receive(*x, messages_of([broken, sound])) for x in (broken, sound))
    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(healed))
    assert_same_bits(*(ampgrad.master_params(state, params) for params, state in (healed, other)))


def test_a_saved_state_sends_again_what_was_on_its_way():
    """`saved/` is a released format. Never write it again."""
    params, state = ampgrad.restore(SAVED, (PARAMS, HALVES.init(PARAMS)))
    assert not HALVES.is_due(params, state)
    state = HALVES.resume(params, state)
    assert HALVES.is_due(params, state)
    own = sent_after(0, (params, state), ())
    expected = in_second_round()
    assert own[2].round == 1
    assert_close(*(HALVES.receive(*x, messages_of([x]))[0] for x in (own, expected)), atol=1e-5)


@pytest.mark.slow
def test_a_saved_state_resumes_in_a_run(tmp_path):
    with join(tmp_path, TX) as run:
        now = run.exchange(*run.start(ampgrad.restore(SAVED, run.initial())))
    expected = in_second_round()
    assert (run.steps, run.rounds) == (4, 2)
    assert_close(now[0], HALVES.receive(*expected, messages_of([expected]))[0], atol=1e-5)


def in_second_round():
    first = sent_after(0)
    return sent_after(0, HALVES.receive(*first, messages_of([first])), range(2, 4))


@pytest.mark.exhaustive
def test_a_run_moves_between_a_mesh_and_separate_replicas():
    history, state = at(on_mesh(TX, PARAMS, DATA), 0)
    params = at(history, -1)
    adopted = ampgrad.adopt(HALVES.init(params), state)
    assert_same_bits(adopted.options["outer"], state.options["outer"])
    assert_same_bits(ampgrad.adopt(TX.init(params), adopted), state)
    assert not HALVES.is_due(params, HALVES.resume(params, adopted))


@ON_BOTH_MESHES
@pytest.mark.exhaustive
def test_replicas_of_one_and_three_devices_count_as_four(axis_type):
    tx = ampgrad.diloco(INNER, AXIS, 2, weighted=True)
    halves, mesh = Halves(tx, PARAMS), make_mesh((3,), axis_type=axis_type)
    three = ampgrad.replicate((PARAMS, halves.init(PARAMS)), mesh, AXIS)
    mapped = ampgrad.per_replica(lambda *args: step(tx, *args), mesh, AXIS)
    for index in range(2):
        three = mapped(*three, at(DATA, slice(1, 4), index))
    replicas = [sent_after(0, halves=halves, tx=tx), sent_after(1, three, (), halves)]
    one, after = (halves.receive(*own, messages_of(replicas)) for own in replicas)
    assert_close(one[0], at(on_mesh(tx, PARAMS, DATA)[0], 0, 1))
    assert_same_bits(at(jax.device_get(after[0]), 2), jax.device_get(one[0]))
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, three)
    caught_up = halves.catch_up(*three, halves.snapshot(*after))
    assert_same_bits(caught_up[0], after[0])


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.quick_cases("explicit")
def test_a_sharded_replica_has_the_bits_of_a_whole_one(axis_type, trio):
    mesh = make_mesh((4,), ("model",), axis_type)
    specs = {"b": jax.P(), "w": jax.P(None, "model")}
    params = {
        name: jax.device_put(x, jax.NamedSharding(mesh, specs[name])) for name, x in PARAMS.items()
    }
    with jax.set_mesh(mesh):
        halves = Halves(TX, params)
        sharded = sent_after(1, (params, halves.init(params)), halves=halves)
        messages = messages_of([trio[0], sharded])
        after = halves.receive(*sharded, messages)
    assert_same_bits(
        jax.device_get(after[0]), jax.device_get(HALVES.receive(*trio[0], messages)[0])
    )
    placed = [[x.sharding for x in jax.tree.leaves(now)] for now in (after, sharded[:2])]
    assert placed[0] == placed[1]


def test_model_statistics_stay_in_their_process():
    state = HALVES.init(PARAMS)
    for axis_name in AXIS, None:
        assert ampgrad.update_model_state(1.0, 2.0, state, axis_name, weight=1) == 2


if __name__ == "__main__" and not SAVED.exists():
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(SAVED.resolve(), in_second_round()[:2])
    (SAVED / "commit_success.txt").write_text("")  # It holds the folder's absolute path.
