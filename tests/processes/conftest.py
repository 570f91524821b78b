import subprocess
from pathlib import Path

import pytest

from ampgrad.demo.launcher import Launcher
from benchmarks.common import clusters


@pytest.fixture(scope="module")
def start_cluster():
    """Starts Python once for each list of arguments, joined over loopback."""
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with Launcher(cwd=Path(__file__).parents[2], **pipes) as launcher:
        yield lambda *commands: clusters.start_cluster(launcher, commands)
