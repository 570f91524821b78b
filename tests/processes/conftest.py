import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import free_port


@pytest.fixture(scope="module")
def start_cluster():
    """Starts Python once for each list of arguments, joined over loopback."""
    started = []

    def start(*commands):
        address = f"127.0.0.1:{free_port()}"
        settings = {name: text for name, text in os.environ.items() if "_proxy" not in name.lower()}
        settings |= {
            "JAX_COORDINATOR_ADDRESS": address,
            "JAX_COORDINATOR_BIND_ADDRESS": address,
            "JAX_NUM_PROCESSES": str(len(commands)),
            "JAX_PLATFORMS": "cpu",
        }
        for rank, arguments in enumerate(commands):
            process = subprocess.Popen(
                [sys.executable, "-u", *map(str, arguments)],
                cwd=Path(__file__).parents[2],
                env=settings | {"JAX_PROCESS_ID": str(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
            )
            started.append(process)
        return started[-len(commands) :]

    yield start
    for process in started:
        with process:
            process.kill()
