"""However a replica leaves, and whatever its peers leave undone, nothing stays behind."""

import contextlib
import subprocess
import sys
import threading
import weakref

import jax.numpy as jnp
import pytest

from ampgrad.elastic import _message, _secret, _transfer
from ampgrad.elastic._records import Member
from ampgrad.elastic._roster import Roster
from tests.elastic.support import DATA, TX, count_handles, join, train, until
from tests.support import at

OWN = at(DATA, 0)


@pytest.mark.slow
def test_offers_that_nobody_takes_are_freed(tmp_path, monkeypatch):
    pack, made = _message.pack, []

    def watch(header, tree):
        made.append(weakref.ref((message := pack(header, tree)).parts[0]))
        return message

    def count_kept():
        return sum(x() is not None for x in made)

    monkeypatch.setattr(_message, "pack", watch)
    with join(tmp_path, TX, grace=0.1) as run:
        now, secret = run.start(), _secret.read(tmp_path / "keys" / "secret")
        with contextlib.closing(Roster(tmp_path, secret, 1)) as idler:
            idler.enter()
            idler.publish(Member(0, idler.name, generation=0, is_seeking=False, is_training=True))
            train(run, TX, now, OWN, 80)
            until(lambda: 0 < count_kept() <= 8)
        until(lambda: count_kept() == 0)
    assert len(made) > 20


def test_ctrl_c_in_close_leaves_no_ghost(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    before, run = count_handles(), join(tmp_path, TX)
    run.start()
    monkeypatch.setattr(run._courier._thread, "join", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run.close()
    until(lambda: not list((tmp_path / "members").iterdir()))
    until(lambda: all(x <= y for x, y in zip(count_handles(), before, strict=True)))


@pytest.mark.exhaustive
def test_a_program_may_exit_without_close_while_it_sends(tmp_path):
    command = [sys.executable, "-m", "tests.elastic.test_leaving", tmp_path]
    assert subprocess.run(command, timeout=120).returncode == 0


def exit_while_sending(folder):
    params, is_sending, send = jnp.zeros(2**23), threading.Event(), _transfer.Link._send
    _transfer.Link._send = lambda *args: (send(*args), is_sending.set())
    donor, newcomer = join(folder, TX, params), join(folder, TX, params + 1)
    now = donor.exchange(*donor.start())
    threading.Thread(target=newcomer.start, daemon=True).start()
    while not is_sending.wait(0.002):
        now = donor.exchange(*now)
    donor.exchange(*now)  # It lets go of the snapshot, which only the transport now holds.


if __name__ == "__main__":
    exit_while_sending(sys.argv[1])
