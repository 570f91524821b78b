"""Messages between depots: who gets them, and what stays behind when a peer fails."""

import contextlib
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq

from ampgrad.elastic import _message
from ampgrad.elastic._depot import Depot
from ampgrad.elastic._records import Member
from ampgrad.elastic._secret import Secret
from ampgrad.elastic._transfer import Link
from tests.elastic.support import count_handles, until

SECRET, OTHER_SECRET = Secret(bytes(32)), Secret(bytes(31) + b"1")
LARGE = 2**27  # Bytes, far more than the sockets hold.
REQUEST = json.dumps([1, 0, 1]).encode()


class Peer(contextlib.AbstractContextManager):
    """Holds one message, of round 0."""

    def __init__(self, sender, size=2**10, secret=SECRET, host="127.0.0.1", grace=600):
        self.depot = Depot(Link(ipaddress.ip_address(host), secret), grace)
        values = np.full(size, sender, np.uint8)
        self.values, self.size = weakref.ref(values), _message.count_bytes(values)
        self.depot.held[0, sender] = _message.pack(_message.Header(0, sender, 0, 0, 0), values)
        self.member = describe(sender, self.depot.address)

    def look(self, *others):
        """Fetches from `others`, and returns the senders whose messages it has."""
        self.depot.fetch({(0, x.sender): self.size for x in others}, list(others))
        return {sender for _, sender in self.depot.held}

    def __exit__(self, *_):
        self.depot.close()


def describe(sender, address):
    return Member(sender, str(sender), address, holds=((0, sender),))


@pytest.fixture(autouse=True, scope="module")
def first_transfer():
    """PyZMQ starts a thread of its own with the first large message of a process."""
    with Peer(1, 2**20) as first, Peer(2, 2**20) as second:
        until(lambda: 2 in first.look(second.member))


def tap(address, watch):
    """Returns an address that relays one connection to `address`, and the thread that does it.

    Bytes pass, in either direction, once `watch` has returned from them.
    """
    server = socket.create_server(("127.0.0.1", 0))
    server.settimeout(60)

    def relay(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                watch(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def serve():
        with (
            server,
            server.accept()[0] as near,
            socket.create_connection(address.split(":")) as far,
        ):
            (back := threading.Thread(target=relay, args=(far, near), daemon=True)).start()
            relay(near, far)
            back.join()

    tapped = f"127.0.0.1:{server.getsockname()[1]}"
    (thread := threading.Thread(target=serve, daemon=True)).start()
    return tapped, thread


def wait_in_a_message(barrier):
    """Returns a `watch` that waits at `barrier` when an eighth of a large message has passed."""
    passed = 0

    def watch(data):
        nonlocal passed
        passed += len(data)
        if passed - len(data) < LARGE / 8 <= passed:
            barrier.wait(60)

    return watch


@contextlib.contextmanager
def stopped_in_a_message(first):
    """A process that has stopped while it and `first` had part of each other's message."""
    command = [sys.executable, "-m", "tests.elastic.test_transfer", first.depot.address]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, text=True, stdout=subprocess.PIPE) as process:
        try:
            member = describe(3, process.stdout.readline().strip())
            until(lambda: first.look(member) and first.depot.progress)
            until(lambda: os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG))
            assert first.look(member) == {1}
            yield process, member
        finally:
            process.kill()


@pytest.mark.slow
def test_a_stopped_peer_blocks_no_other_transfer():
    with (
        Peer(1, LARGE) as first,
        Peer(2, LARGE) as second,
        stopped_in_a_message(first) as (process, third),
    ):
        until(lambda: 2 in first.look(second.member, third))
        until(lambda: 1 in second.look(first.member))
        assert 3 not in first.look(third)
        process.send_signal(signal.SIGCONT)
        until(lambda: 3 in first.look(third))
        for sender in 2, 3:
            assert (first.depot.held[0, sender].unpack(first.values()) == sender).all()


@pytest.mark.slow
def test_a_peer_that_is_killed_in_a_transfer_leaves_nothing():
    before = count_handles()
    with Peer(1, LARGE) as first:
        alone = count_handles()
        tracemalloc.start()
        try:
            with stopped_in_a_message(first):
                first.depot.held.clear()
                assert first.values() is not None
                assert tracemalloc.get_traced_memory()[0] > LARGE
            until(lambda: not first.look() and count_handles() == alone and first.values() is None)
            assert tracemalloc.get_traced_memory()[0] < LARGE / 100
        finally:
            tracemalloc.stop()
    until(lambda: count_handles() == before)


def test_a_silent_holder_is_named_only_while_it_is_asked():
    with Peer(1, grace=0.1) as first, socket.create_server(("127.0.0.1", 0)) as server:
        silent = describe(2, f"127.0.0.1:{server.getsockname()[1]}")
        until(lambda: first.look(silent) and first.depot.unreached == ("2",))
        until(lambda: first.depot.fetch({}, [silent]) or not first.depot.unreached)


def test_a_message_past_the_expected_size_is_never_stored():
    with Peer(1) as first, Peer(2, LARGE) as second:
        tracemalloc.start()
        try:
            until(lambda: first.look(second.member) and first.depot.failures[0, 2])
            assert tracemalloc.get_traced_memory()[1] < LARGE / 100
        finally:
            tracemalloc.stop()
        assert first.look() == {1}


@pytest.mark.slow
def test_only_a_peer_with_the_secret_gets_or_gives_a_message():
    with (
        Peer(1) as first,
        Peer(2) as second,
        Peer(3, secret=OTHER_SECRET) as stranger,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as plain,
        context.socket(zmq.DEALER) as half_informed,
    ):
        # This one even has the run's public key, so only the check of its own key stops it.
        half_informed.curve_serverkey = zmq.curve_public(zmq.utils.z85.encode(SECRET.transport_key))
        half_informed.curve_publickey, half_informed.curve_secretkey = zmq.curve_keypair()
        for dealer in plain, half_informed:
            dealer.linger = 0
            dealer.connect(f"tcp://{first.depot.address}")
            with contextlib.suppress(zmq.Again):  # It has already been refused.
                dealer.send(REQUEST, zmq.DONTWAIT)
        stranger.look(first.member)
        until(lambda: 1 in second.look(first.member) and first.look(stranger.member))
        assert not plain.poll(500)
        assert not half_informed.poll(0)
        assert (stranger.look(first.member), first.look(stranger.member)) == ({3}, {1})


def test_the_bytes_on_the_wire_are_encrypted():
    seen = bytearray()
    with Peer(65) as holder, Peer(2) as asker:
        address, relay = tap(holder.depot.address, seen.extend)
        until(lambda: 65 in asker.look(describe(65, address)))
        asker.look()
        relay.join()
    assert len(seen) > holder.size
    assert b"A" * 8 not in seen
    assert b"[65, 0, 65]" not in seen


def test_a_line_to_another_kind_of_server_still_closes():
    """A dead replica's port may go to any program. ZeroMQ then gives the connection up."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        link = Link(ipaddress.ip_address("127.0.0.1"), SECRET)
        line = link.connect(f"127.0.0.1:{server.getsockname()[1]}")
        with server.accept()[0] as connection:
            connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x01NULL" + bytes(48))
            while connection.recv(2**10):
                pass
        time.sleep(0.05)
        download = line.fetch(REQUEST, 2**10)
        time.sleep(0.05)
        line.close()
        (closing := threading.Thread(target=link.close, daemon=True)).start()
        closing.join(30)
    assert not closing.is_alive()
    assert download.message is None


@pytest.mark.skipif(
    not any(x.address == "::1" for found in psutil.net_if_addrs().values() for x in found),
    reason="This machine has no IPv6",
)
def test_it_works_over_ipv6():
    with Peer(1, host="::1") as first, Peer(2, host="::1") as second:
        until(lambda: 2 in first.look(second.member))


if __name__ == "__main__":
    peer = Peer(3, LARGE)
    # Neither transfer can end before the other has begun, whichever is quicker.
    both = threading.Barrier(2, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    own, other = (tap(x, wait_in_a_message(both))[0] for x in (peer.depot.address, sys.argv[1]))
    print(own, flush=True)
    peer.look(describe(1, other))
    time.sleep(120)
