"""One replica. It trains the demo's model, and prints what happens as lines of JSON.

Two cores cannot give three replicas a machine each, so a step sleeps until its time is up, as a
host does beside its accelerator.
"""

import itertools
import json
import os
import signal
import sys
import threading
import time
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import zmq

import ampgrad
from ampgrad.demo.data import Corpus
from ampgrad.demo.model import LanguageModel
from benchmarks.common import texts

ROWS = 8


class Job(NamedTuple):
    address: str = ""
    number: int = 0
    steps: int = 10**6
    period: int = 16
    fragments: int = 1
    delay: int = 0
    step_seconds: float = 0.03
    width: int = 64
    seed: int = 0
    text: str = "Python"
    quorum: int = 2
    grace: float = 2.0
    lockstep: bool = False
    dies_after: float | None = None  # Seconds from the start of its first round.
    # Which of its connections it breaks off, how many seconds after opening it, and by what signal.
    breaks_handshake: tuple[int, float, int] | None = None


def make_optimizer(job: Job) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(0, 0.005, min(100, job.steps // 2), job.steps)
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95))
    streaming = {"fragments": job.fragments, "delay": job.delay, "mix": 0.5 if job.delay else 0}
    return ampgrad.diloco(
        inner, "replica", job.period, outer_momentum=0.7, weighted=True, **streaming
    )


def train(job: Job) -> None:
    model, tx = LanguageModel(job.width, 2 if job.width > 16 else 1), make_optimizer(job)
    corpus, anchors = Corpus(texts.read(job.text), model.context), jax.jit(ampgrad.anchor_params)

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Any, opt_state: Any, rows: jax.Array) -> tuple[Any, Any]:
        return ampgrad.apply_gradients(tx, jax.grad(model.loss)(params, rows), opt_state, params)

    def fingerprint(params: Any, opt_state: Any) -> int:
        leaves = jax.tree.leaves(anchors(opt_state, params))
        return zlib.crc32(b"".join(np.asarray(x).tobytes() for x in leaves))

    if job.breaks_handshake:
        _break_handshake(*job.breaks_handshake)
    params = jax.jit(model.init)(job.seed)
    settings = {"min_replicas": job.quorum, "grace": job.grace, "lockstep": job.lockstep}
    with ampgrad.elastic.join(
        job.address, tx, params, replica=job.number, timeout=300, **settings
    ) as run:
        now, taken = run.start(), 0
        while run.steps < job.steps:
            end, rounds = time.perf_counter() + job.step_seconds, run.rounds
            rows = corpus.batch(ROWS, seed=1000 * job.seed + job.number, index=run.steps)
            now = jax.block_until_ready(step(*now, rows))
            time.sleep(max(end - time.perf_counter(), 0))
            # A replica that starts late leaps over the run's first rounds, so any round will do.
            sends_next = (run.steps + 1) % (job.period // job.fragments) == 0
            if job.dies_after is not None and sends_next:
                threading.Timer(job.dies_after, os.kill, (os.getpid(), signal.SIGKILL)).start()
            now, taken = run.exchange(*now), taken + 1
            if taken == 1:
                fingerprint(*now)
                _tell("ready")
            if run.rounds != rounds:
                seen = {"round": run.rounds, "members": run.members, "steps": run.steps}
                _tell("round", anchor=fingerprint(*now), taken=taken, **seen)
        now = run.finish(*now)
    loss = float(jax.jit(model.loss)(now[0], corpus.held_out(4096)))
    _tell("end", anchor=fingerprint(*now), taken=taken, round=run.rounds, loss=loss)


def _break_handshake(which: int, seconds: float, kind: int) -> None:
    connect, count = zmq.Socket.connect, itertools.count()

    def connect_and_break(self: Any, addr: str) -> Any:
        found = connect(self, addr)
        if addr.startswith("tcp://") and next(count) == which:
            time.sleep(seconds)
            os.kill(os.getpid(), kind)
        return found

    zmq.Socket.connect = connect_and_break


def _tell(kind: str, **figures: Any) -> None:
    print(json.dumps({"kind": kind, "time": time.monotonic(), **figures}), flush=True)


if __name__ == "__main__":
    train(Job(*json.loads(sys.argv[1])))
