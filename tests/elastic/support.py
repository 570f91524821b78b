"""One small problem, trained on a mesh, through the halves, or by threads that join a run."""

import concurrent.futures
import functools
import gc
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

import ampgrad
from ampgrad import elastic
from ampgrad._state.nesting import get_layer
from ampgrad._sync.state import LocalSGDState
from tests.support import AXIS, assert_same_bits, at, normal, stacked

INNER = optax.sgd(0.25, momentum=0.5)
PARAMS = {"b": jnp.asarray(normal(0, 5)), "w": jnp.asarray(normal(1, 8, 24))}


def batches(replicas, steps, params=PARAMS):
    """The gradient is the params minus their goal, so whatever a sync does shows in all later."""
    goals = jax.tree.map(lambda x: normal(x.size, replicas, steps, *x.shape), params)
    return {"goal": goals, "weight": 1 + np.abs(normal(2, replicas, steps))}


def step(tx, params, opt_state, batch):
    def grad(x, goal):
        return jnp.where(jnp.isinf(x), 0, x.astype(goal.dtype) - goal)

    grads = jax.tree.map(grad, params, batch["goal"])
    return ampgrad.apply_gradients(tx, grads, opt_state, params, weight=batch["weight"])


@functools.cache
def compiled_step(tx):
    return jax.jit(functools.partial(step, tx))


def on_mesh(tx, params, data):
    """The params after each step, by replica, and the last state."""

    def body(carry, batch):
        carry = step(tx, *carry, batch)
        return carry, carry[0]

    def train(params, data):
        (_, state), history = jax.lax.scan(body, (params, tx.init(params)), data)
        return history, state

    return jax.jit(jax.vmap(train, axis_name=AXIS))(stacked(params, len(data["weight"])), data)


def finished_on_mesh(tx, params, state):
    """The params and the state after a last call that only syncs."""
    finish = functools.partial(ampgrad.apply_gradients, tx, None, sync=True)
    return jax.jit(jax.vmap(finish, axis_name=AXIS))(state, params)


def through_halves(tx, params, data, knows_weights=False):
    """The same, with a list as the transport."""
    halves, (replicas, steps) = elastic.Halves(tx, params), data["weight"].shape
    now, pending, history, sent_at = [(params, halves.init(params))] * replicas, [], [], {}
    fragments = len(get_layer(now[0][1], LocalSGDState).options.get("sent", [0]))
    for done in range(1, steps + 1):
        now = [compiled_step(tx)(*own, at(data, i, done - 1)) for i, own in enumerate(now)]
        while (arrives := pending and pending[0][0] <= done) or halves.is_due(*now[0]):
            if arrives:
                sents = pending.pop(0)[1]
                messages = [sent.message for sent in sents]
                now = [halves.receive(*own, x, messages) for own, x in zip(now, sents, strict=True)]
                continue
            since = sent_at.get(len(sent_at) - fragments, 0)
            mean = data["weight"][:, since:done].sum(1).mean() if knows_weights else None
            sents, states = zip(
                *(halves.send(*own, i, mean_weight=mean) for i, own in enumerate(now)), strict=True
            )
            now = [(own[0], state) for own, state in zip(now, states, strict=True)]
            pending.append((done + sents[0].delay, sents))
            sent_at[sents[0].round] = done
        history.append([own[0] for own in now])
    by_replica = [stack([each[i] for each in history]) for i in range(replicas)]
    return stack(by_replica), stack([own[1] for own in now])


def stack(trees):
    return jax.tree.map(lambda *x: np.stack(x), *trees)


def join(address, tx, params=PARAMS, **settings):
    """Every wait ends, so a fault fails its test and does not hang it."""
    return elastic.join(address, tx, params, **{"timeout": 90, "grace": 60} | settings)


def train(run, tx, now, data, until, before_step=lambda run: None):
    while run.steps < until:
        before_step(run)
        now = run.exchange(*compiled_step(tx)(*now, at(data, run.steps % len(data["weight"]))))
    return now


def side_by_side(*replicas):
    with concurrent.futures.ThreadPoolExecutor(len(replicas)) as pool:
        return [future.result() for future in [pool.submit(replica) for replica in replicas]]


TX = ampgrad.diloco(INNER, AXIS, 4, outer_momentum=0.5)
DATA = batches(3, 12)


def replica(address, number, until, tx=TX, before_step=lambda run: None, saved=None, **settings):
    def whole_run():
        with join(address, tx, replica=number, **{"min_replicas": 2} | settings) as run:
            now = train(run, tx, run.start(saved), at(DATA, number), until, before_step)
            return *run.finish(*now), run

    return whole_run


def assert_one_model(results):
    for params, state, _ in results[1:]:
        assert_same_bits(params, results[0][0])
        assert_same_bits(state.options["outer"], results[0][1].options["outer"])


def until(is_done, failure="It did not happen"):
    end = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < end, failure
        time.sleep(0.0002)


def count_handles():
    gc.collect()
    # Other threads, such as XLA's, come and go by themselves.
    own = sum("ampgrad" in x.name or "zmq" in type(x).__module__ for x in threading.enumerate())
    return own, psutil.Process().num_fds()


def said(caplog, text):
    """Waits until a replica has logged it."""
    until(lambda: text in caplog.text or time.sleep(0.01), f"Nobody said {text!r}")
