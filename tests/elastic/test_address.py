"""Addresses are only parsed here, so nothing is sent anywhere."""

import traceback
from pathlib import Path

import pytest

from ampgrad.elastic._address import parse, parse_listen


@pytest.mark.parametrize(
    ("address", "endpoints", "name"),
    [
        ("etcd://host/run", [("host", 2379)], "run"),
        ("etcd://a.b:1, [::1]:2,c/team/run/", [("a.b", 1), ("::1", 2), ("c", 2379)], "team/run"),
        (" etcd://host/run\n", [("host", 2379)], "run"),
    ],
)
def test_endpoints_and_name(address, endpoints, name):
    cluster = parse(address)
    assert (cluster.endpoints, cluster.name, cluster.has_tls) == (endpoints, name, False)


@pytest.mark.parametrize(
    ("written", "meant"),
    [(":Zq7%2F%25%40", "Zq7/%@"), (":Zq7/?#:@ +ü", "Zq7/?#:@ +ü"), ("", "Zq7%40")],
)
def test_a_password_is_read_and_not_shown(monkeypatch, written, meant):
    monkeypatch.setenv("ETCDCTL_PASSWORD", "Zq7%40")
    cluster = parse(f"etcd://me{written}@host:1/run")
    assert (cluster.user, cluster.password, cluster.endpoints) == ("me", meant, [("host", 1)])
    assert "Zq7" not in f"{cluster} {cluster!r}"


@pytest.mark.parametrize(("login", "user"), [("", ""), ("me@", "me"), ("me:Zq7@", "me")])
def test_an_at_sign_in_a_file_name_does_not_redirect_the_login(tmp_path, monkeypatch, login, user):
    monkeypatch.setenv("ETCDCTL_PASSWORD", "Zq7")
    file = tmp_path / "me@corp" / "c+a.pem"
    file.parent.mkdir()
    file.touch()
    cluster = parse(f"etcd+https://{login}host:1/run?cacert={file}")
    assert (cluster.user, cluster.password, cluster.endpoints) == (user, "Zq7", [("host", 1)])
    assert cluster.tls_files == {"cacert": str(file)}


@pytest.mark.parametrize(
    ("address", "fix"),
    [
        ("", "Pass a folder"),
        ("etcd://me:Zq7@host:2379", "etcd://host:port/name"),
        ("etcd://me:Zq7@host:2379/", "etcd://host:port/name"),
        ("etcd://me:Zq7@/run", "etcd://host:port/name"),
        ("etcd:/me:Zq7@host/run", "etcd://host:port/name"),
        ("etcd//me:Zq7@host/run", "etcd://host:port/name"),
        ("ETCD:/me:Zq7@host/run", "etcd://host:port/name"),
        ("https://me:Zq7@host/run", "etcd://host:port/name"),
        ("me:Zq7@host/run", "etcd://host:port/name"),
        ("10.0.0.1:2379/run", "etcd://host:port/name"),
        (Path("etcd://me:Zq7@host/run"), "etcd://host:port/name"),
        (Path("gs://bucket/run"), "etcd://host:port/name"),
        (b"etcd://me:Zq7@host/run", "not text or a path"),
        ("etcd://me:Zq7/run", "not host:port"),
        ("etcd://me:Zq7@host:65536/run", "not host:port"),
        ("etcd://me:Zq7@host,/run", "not host:port"),
        ("etcd://me:Zq7@a..b/run", "not host:port"),
        ("etcd://me:Zq7@[::1/run", "not host:port"),
        ("etcd://me:Zq7@a:1,etcd://b:2/run", "not host:port"),
        ("etcd://:Zq7@host/run", "lacks its user"),
        ("etcd://me@host/run", "ETCDCTL_PASSWORD"),
        ("etcd+https://host/run?password=Zq7", "takes only cacert"),
        (f"etcd+https://me:Zq7@host/run?cert={__file__}", "cert with key"),
        ("etcd+https://host/run?cacert=Zq7", "no readable file"),
        (f"etcd://me:Zq7@host/run?cacert={__file__}", "Begin it with etcd+https://"),
    ],
    ids=lambda x: str(x).replace(__file__, "F"),
)
def test_a_malformed_address_names_its_fix_and_not_its_password(address, fix):
    with pytest.raises((ValueError, TypeError, FileNotFoundError)) as caught:
        parse(address)
    assert fix in str(caught.value)
    assert "Zq7" not in repr(caught.value) + "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("name", ["etcd", "etcd/run", "2030-01-02T03:04:05", "/a:2379/me@corp"])
def test_a_folder_may_have_an_odd_name(name):
    assert parse(name) == Path(name).absolute()


@pytest.mark.parametrize(
    ("address", "listen", "fix"),
    [
        ("etcd://192.0.2.1/run", "127.0.0.1", "serves other machines"),
        ("etcd://localhost,etcd.example/run", "::1", "serves other machines"),
        ("etcd://192.0.2.1/run", "0.0.0.0", "names no one address"),
        ("etcd://192.0.2.1/run", "224.0.0.1", "names no one address"),
        ("etcd://192.0.2.1/run", "192.0.2.2:7000", "without a port"),
        ("etcd://192.0.2.1/run", "worker.example", "an IP address"),
        ("folder", "192.0.2.2", "cannot meet in a folder"),
    ],
)
def test_a_listen_that_the_others_cannot_reach_is_refused(address, listen, fix):
    with pytest.raises(ValueError, match=fix):
        parse_listen(listen, parse(address))


@pytest.mark.parametrize(
    ("address", "listen"),
    [
        ("etcd://192.0.2.1/run", "192.0.2.2"),
        ("etcd://127.0.0.1/run", "192.0.2.2"),  # Each machine may have a member of its own.
        ("etcd://localhost,[::1],127.0.0.2/run", "127.0.0.1"),
    ],
)
def test_a_listen_that_the_others_can_reach_is_taken(address, listen):
    assert str(parse_listen(listen, parse(address))) == listen
