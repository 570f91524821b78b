import pytest

from tests.elastic.etcd_server import serve


@pytest.fixture
def etcd(tmp_path):
    """A real server, on loopback."""
    with serve(tmp_path) as (server,):
        yield server


@pytest.fixture(autouse=True)
def own_environment(tmp_path_factory, monkeypatch):
    """Keeps the secret that `join` makes out of the real home, and a real password out of tests."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.delenv("ETCDCTL_PASSWORD", raising=False)
