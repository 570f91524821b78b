"""A peer that stops in the middle of a large message must hold up nobody else."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from ampgrad.elastic import _message, _transfer
from ampgrad.elastic._depot import Depot
from ampgrad.elastic._roster import Member, Roster
from ampgrad.elastic._transfer import Link

VALUES = np.arange(2**25, dtype=np.int32)
CHUNK = 2**23  # As in a large message. Each frame then blocks a socket.
STOPPED = os.WSTOPPED | os.WNOHANG


class Peer:
    def __init__(self, folder, sender):
        self.sender, self.roster = sender, Roster(folder, 600)
        self.depot = Depot(Link("127.0.0.1"), 600)
        self.depot.held[0, sender] = _message.pack(_message.Header(0, sender, 0, 0, 0), VALUES)

    def look(self, *senders):
        """Returns whether it has the messages of `senders`."""
        depot, others = self.depot, self.roster.list_others()
        depot.fetch({(0, x): _message.count_bytes(VALUES) for x in senders}, others)
        depot.serve(self.sender, others, None)
        own = tuple(item for item in depot.held if item[1] == self.sender)
        self.roster.publish(
            Member(
                self.sender, self.roster.name, holds=own, wants=depot.wants, outlets=depot.outlets
            )
        )
        return all((0, x) in depot.held for x in senders)


def until(is_done):
    end = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < end
        time.sleep(0.0002)


@contextlib.contextmanager
def stopped_in_a_message(tmp_path):
    """Two peers, and a process that has stopped before its message reached the first.

    The process stops when it begins to receive. Now and then it has sent everything by then,
    and the set-up starts again.
    """
    for attempt in range(10):
        folder = tmp_path / str(attempt)
        first, second = Peer(folder, 1), Peer(folder, 2)
        command = [sys.executable, "-m", "tests.elastic.test_depot", str(folder)]
        with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as third:
            try:
                until(lambda: first.look(3) or os.waitid(os.P_PID, third.pid, STOPPED))  # noqa: B023
                # What the sockets already hold still arrives.
                if not any(time.sleep(0.02) or first.look(3) for _ in range(10)):
                    yield first, second, third
                    return
            finally:
                third.kill()
                first.roster.close()
                second.roster.close()
    pytest.fail("The process never stopped in the middle of its message.")


@pytest.mark.exhaustive
def test_a_stopped_peer_blocks_no_other_transfer(tmp_path, monkeypatch):
    monkeypatch.setattr(_transfer, "_SMALLEST_CHUNK", CHUNK)
    with stopped_in_a_message(tmp_path) as (first, second, third):
        until(lambda: [first.look(2, 3), second.look(1)][1] and (0, 2) in first.depot.held)
        assert np.array_equal(first.depot.held[0, 2].unpack(VALUES), VALUES)
        assert not first.look(3)
        third.send_signal(signal.SIGCONT)
        until(lambda: first.look(3))


if __name__ == "__main__":
    _transfer._SMALLEST_CHUNK = CHUNK
    peer = Peer(sys.argv[1], 3)
    until(lambda: peer.look(1) or peer.depot.progress)
    os.kill(os.getpid(), signal.SIGSTOP)
    until(lambda: peer.look(1) and False)
