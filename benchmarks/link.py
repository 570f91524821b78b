"""Processes joined by a link whose rate can be limited."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

import psutil

from ampgrad.demo.launcher import Launcher
from benchmarks.common.clusters import start_cluster

_INTERFACE = "slow0"
_ADDRESSES = "10.77.0.1", "10.77.0.2"  # They exist only inside the two namespaces.
_IS_SHAPED = "AMPGRAD_SHAPED_LINK"
# The payload of a full Ethernet frame under TCP with timestamps.
GOODPUT = 1448 / 1514
GOODPUT_WITH_ACKS = 1448 / (1514 + 66 / 2)  # On loopback, they share the link.


def run_on_both_ends(arguments: Sequence[str]) -> None:
    """Runs Python twice as a JAX cluster, with one CPU device each."""
    with Launcher() as launcher:
        try:
            prefixes, host = launcher.enter_context(_open_both_ends()), _ADDRESSES[0]
        except (OSError, subprocess.CalledProcessError):
            print("Network namespaces or tc are not permitted here, so the link is not shaped.")
            prefixes, host = [], "127.0.0.1"
        variables = {"JAX_NUM_CPU_DEVICES": "1"} | ({_IS_SHAPED: "1"} if prefixes else {})
        sys.stdout.flush()
        processes = start_cluster(launcher, [arguments] * 2, prefixes, host, **variables)
        if any(process.wait() for process in processes):
            raise RuntimeError("A process at one end of the link failed.")


@contextlib.contextmanager
def _open_both_ends() -> Iterator[list[list[str]]]:
    """Yields, for each end, the command that runs another there."""
    with _open_namespace("0") as first, _open_namespace("1") as second:
        names = first, second
        _run(f"ip -n {names[0]} link add {_INTERFACE} type veth peer {_INTERFACE} netns {names[1]}")
        for name, address in zip(names, _ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/30 dev {_INTERFACE}")
            for interface in "lo", _INTERFACE:
                _run(f"ip -n {name} link set {interface} up")
            _run(f"ip netns exec {name} {_format_shaping(1e11)}")
        # Gloo listens on whatever the host's name resolves to.
        named = 'hostname "$0" && exec "$@"'
        yield [
            ["ip", "netns", "exec", name, "unshare", "--uts", "sh", "-c", named, address]
            for name, address in zip(names, _ADDRESSES, strict=True)
        ]


@contextlib.contextmanager
def open_slow_loopback(bits_per_second: float) -> Iterator[list[str]]:
    """Yields the command that runs another where all traffic shares this rate."""
    with _open_namespace("loopback") as name:
        _run(f"ip -n {name} link set lo mtu 1500 up")
        _run(f"ip netns exec {name} {_format_shaping(bits_per_second, 'lo')}")
        yield ["ip", "netns", "exec", name]


@contextlib.contextmanager
def _open_namespace(label: str) -> Iterator[str]:
    name = f"ampgrad-{os.getpid()}-{label}"
    _run(f"ip netns add {name}")
    try:
        yield name
    finally:
        _run(f"ip netns delete {name}")


def is_shaped() -> bool:
    return _IS_SHAPED in os.environ


def limit(bits_per_second: float) -> None:
    """Limits what this end sends."""
    if is_shaped():
        _run(_format_shaping(bits_per_second))


def count_sent() -> float:
    """Counts the bytes that this end has sent, with headers. Unshaped, that is half of all."""
    if is_shaped():
        return psutil.net_io_counters(pernic=True)[_INTERFACE].bytes_sent
    return psutil.net_io_counters(pernic=True)["lo0" if psutil.MACOS else "lo"].bytes_sent / 2


def _format_shaping(bits_per_second: float, interface: str = _INTERFACE) -> str:
    # A bucket that fills while the link idles would let part of each exchange pass for free.
    burst = max(4000, int(bits_per_second / 8 / 2000))
    rate = f"rate {bits_per_second:.0f}bit burst {burst} limit 8mb"
    return f"tc qdisc replace dev {interface} root tbf {rate}"


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)
