"""Starts processes that join as one JAX cluster."""

import os
import socket
import subprocess
from collections.abc import Sequence
from typing import Any

from ampgrad.demo.launcher import Launcher


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_cluster(
    launcher: Launcher,
    commands: Sequence[Sequence[Any]],
    prefixes: Sequence[Sequence[str]] = (),
    host: str = "127.0.0.1",
    **variables: str,
) -> list[subprocess.Popen[str]]:
    """Runs Python once for each list of arguments. The first one coordinates, at `host`."""
    address = f"{host}:{find_free_port()}"
    # The processes must reach one another directly, so no proxy is passed on.
    shared: dict[str, Any] = {name: None for name in os.environ if "_proxy" in name.lower()}
    shared |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    shared |= {"JAX_NUM_PROCESSES": str(len(commands)), **variables}
    pairs = zip(commands, prefixes or [()] * len(commands), strict=True)
    return [
        launcher.start(command, prefix, JAX_PROCESS_ID=str(rank), **shared)
        for rank, (command, prefix) in enumerate(pairs)
    ]
