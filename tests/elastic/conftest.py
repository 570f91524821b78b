import shutil
import subprocess
import time
import types
import urllib.request

import pytest

from benchmarks.common.clusters import find_free_port


@pytest.fixture
def etcd(tmp_path):
    """A real server, on loopback."""
    if not shutil.which("etcd"):
        pytest.skip("etcd is not on the PATH")
    client, peer = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    flags = {
        "data-dir": tmp_path / "etcd",
        "listen-client-urls": client,
        "advertise-client-urls": client,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    command, servers = ["etcd", *(f"--{name}={value}" for name, value in flags.items())], []

    def start():
        servers.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        for _ in range(300):
            try:
                return urllib.request.urlopen(f"{client}/health", timeout=5).close()
            except OSError:
                time.sleep(0.1)
        pytest.fail("etcd did not start")

    def kill():
        servers[-1].kill()
        servers[-1].wait()

    try:
        start()
        yield types.SimpleNamespace(address=f"etcd{client[4:]}/run", start=start, kill=kill)
    finally:
        kill()


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """Keeps the secret that `join` makes for a local etcd out of the real home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
