"""The store against real etcd servers: TLS, logins, clusters, limits, and the loss of its data."""

import contextlib
import http.server
import json
import logging
import secrets
import signal
import socket
import threading
import time
import traceback
import urllib.parse

import pytest

from ampgrad.elastic._address import parse
from ampgrad.elastic._etcd_store import EtcdStore
from ampgrad.elastic._records import Decision, Member
from ampgrad.elastic._roster import Roster
from ampgrad.elastic._secret import Secret
from ampgrad.elastic._store import StoreLostError
from benchmarks.common.clusters import find_free_port
from tests.elastic.etcd_server import PASSWORD, RETENTION, certify, serve
from tests.elastic.support import TX, assert_one_model, join, replica, said, side_by_side

pytestmark = pytest.mark.slow

QUOTED = urllib.parse.quote(PASSWORD, safe="")
LOGIN = f"trainer:{QUOTED}@"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A server for the tests that do it no harm."""
    with serve(tmp_path_factory.mktemp("shared")) as (server,):
        yield server


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("guarded")) as (server,):
        server.require_login()
        yield server


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    authority = certify(folder, "ca")
    certify(folder, "server", authority, common_name=True)
    certify(folder, "only-server", authority, is_client=False)
    certify(folder, "client", authority)
    certify(folder, "named", authority, common_name=True)
    certify(folder, "stranger", certify(folder, "other-ca"))
    return folder


def serve_tls(folder, files, name="server", *, checks_clients=False):
    flags = {"cert_file": files / f"{name}.pem", "key_file": files / f"{name}.key"}
    if checks_clients:
        flags |= {"client_cert_auth": "true", "trusted_ca_file": files / "ca.pem"}
    return serve(folder, **flags)


def with_tls(server, files, client=None, login=""):
    own = f"&cert={files}/{client}.pem&key={files}/{client}.key" if client else ""
    return f"etcd+https://{login}{server.endpoint}/run?cacert={files}/ca.pem{own}"


def open_store(address, name="a", grace=60):
    return contextlib.closing(EtcdStore(parse(address), name, grace))


@contextlib.contextmanager
def enter(address, grace=60):
    with contextlib.closing(Roster(parse(address), Secret(bytes(32)), grace)) as roster:
        roster.agree_on_settings({})
        roster.enter()
        yield roster


def assert_works(store):
    """Makes every kind of request."""
    value = secrets.token_bytes(8)
    assert store.agree_on_settings(b"settings") == b"settings"
    store.read_ledger()
    store.replace_ledger(value)
    store.publish(value)
    assert store.read_ledger() == value
    assert value in store.list_records()


def assert_serves(address):
    with open_store(address) as store:
        assert_works(store)


def assert_refused(address, fix, kind=ConnectionError):
    with pytest.raises(kind, match=fix) as caught, enter(address):
        pass
    assert_no_password(repr(caught.value) + "".join(traceback.format_exception(caught.value)))
    assert caught.value.__context__ is None  # The client's own error holds the request.


def assert_no_password(text):
    assert PASSWORD[:3] not in text
    assert PASSWORD[-4:] not in text


def patiently(action):
    """Tries again while the store is in trouble, as a replica does."""
    deadline = time.monotonic() + 15
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            return action()
        time.sleep(0.05)
    return action()


def count_leases(server):
    return int(server.ctl("lease", "list").split()[1])


def train_through(address, event, *, before=lambda: None, step=5, **settings):
    """Two replicas. The first calls `before` at step 0, and `event` at `step`."""

    def before_step(run):
        {0: before, step: event}.get(run.steps, lambda: None)()

    settings = {"lockstep": True, "grace": 2, "timeout": 30} | settings
    return replica(address, 0, 16, TX, before_step, **settings), replica(address, 1, 16, **settings)


def test_only_the_first_change_of_a_ledger_holds(shared):
    address = f"{shared.address}-race"
    with open_store(address, "a") as first, open_store(address, "b") as second:
        assert first.agree_on_settings(b"a") == second.agree_on_settings(b"b") == b"a"
        for before, after in (None, b"made"), (b"made", b"changed"):
            assert first.read_ledger() == second.read_ledger() == before
            first.replace_ledger(after)
            second.replace_ledger(b"late")
        assert second.read_ledger() == b"changed"


def test_runs_with_similar_names_do_not_mix(shared):
    names = ["a", "ab", "a/members", "a/members/x", "a%2Fmembers", "a/keys", "é", "模型"]
    with contextlib.ExitStack() as stack:
        stores = {
            x.encode(): stack.enter_context(open_store(f"etcd://{shared.endpoint}/{x}"))
            for x in names
        }
        for name, store in stores.items():
            assert store.agree_on_settings(name) == name
            store.replace_ledger(name)
            store.publish(name)
        for name, store in stores.items():
            assert (store.read_ledger(), store.list_records()) == (name, [name])


def test_tls(tmp_path, files, shared):
    with serve_tls(tmp_path, files) as (server,):
        address = with_tls(server, files)
        assert_serves(address)
        assert_refused(address.partition("?")[0], "not trusted.*cacert=")
        assert_refused(address.replace("ca.pem", "other-ca.pem"), "not trusted.*cacert=")
        assert_refused(address.replace("127.0.0.1", "localhost"), "not trusted for this host")
        assert_refused(server.address, r"etcd\+https:// if etcd has TLS")
    assert_refused(with_tls(shared, files), "etcd:// if it has none")


@pytest.mark.parametrize(
    ("query", "fix"),
    [
        ("cacert=ca.key", "cacert.*PEM"),
        ("cert=client.pem&key=named.key", "a certificate and its key"),
        ("cert=client.pem&key=client.locked", "without a passphrase"),
    ],
)
def test_a_file_that_tls_cannot_use_is_named(shared, files, monkeypatch, query, fix):
    monkeypatch.chdir(files)
    with pytest.raises(ValueError, match=fix):
        open_store(f"etcd+https://{shared.endpoint}/run?{query}")


def test_client_certificates(tmp_path, files):
    with serve_tls(tmp_path, files, checks_clients=True) as (server,):
        address, named = (with_tls(server, files, x) for x in ("client", "named"))
        assert_serves(address)
        assert_serves(named)
        assert_refused(with_tls(server, files), "cert= and &key=")
        assert_refused(with_tls(server, files, "stranger"), "cert= and &key=")
        own = f"--cert={files}/client.pem", f"--key={files}/client.key"
        server.require_login(f"--cacert={files}/ca.pem", *own)
        assert_serves(with_tls(server, files, "client", LOGIN))
        assert_refused(address, "wants a login", PermissionError)
        assert_refused(with_tls(server, files, "named", LOGIN), "common name", PermissionError)


@pytest.mark.exhaustive
def test_a_gateway_that_its_own_etcd_refuses_is_named(tmp_path, files):
    with serve_tls(tmp_path, files, "only-server", checks_clients=True) as (server,):
        assert_refused(with_tls(server, files, "client"), "--cert-file.*clientAuth")


@pytest.mark.exhaustive
def test_a_gateway_that_is_off_is_named(tmp_path):
    with serve(tmp_path, enable_grpc_gateway="false") as (server,):
        assert_refused(server.address, "404.*--enable-grpc-gateway")


@pytest.mark.parametrize("login", [LOGIN, f"trainer:{PASSWORD}@", "trainer@"], ids=range(3))
def test_a_login_is_used_and_never_shown(guarded, login, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("ETCDCTL_PASSWORD", PASSWORD if login == "trainer@" else "another")
    address = f"etcd://{login}{guarded.endpoint}/{secrets.token_hex(4)}"
    with join(address, TX), pytest.raises(ValueError, match="min_replicas") as caught:
        join(address, TX, min_replicas=2)
    assert "/auth/authenticate" in caplog.text
    assert_no_password(caplog.text + str(caught.value))


def test_a_refused_login_says_why(guarded, caplog):
    caplog.set_level(logging.DEBUG)
    guarded.ctl("user", "add", "guest", f"--new-user-password={PASSWORD}")
    for login, fix in {
        "": "wants a login",
        f"trainer:{QUOTED}x@": "refuses the login",
        f"nobody:{QUOTED}@": "refuses the login",
        f"guest:{QUOTED}@": "readwrite on the prefix ampgrad/",
    }.items():
        assert_refused(f"etcd://{login}{guarded.endpoint}/run", fix, PermissionError)
    assert_refused(f"etcd://{LOGIN}127.0.0.1:{find_free_port()}/run", "does not answer")
    assert_no_password(caplog.text)


def test_a_login_is_renewed(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with (
        serve(tmp_path, auth_token_ttl=1) as (server,),
        open_store(f"etcd://{LOGIN}{server.endpoint}/run") as store,
    ):
        for make_stale in lambda: None, server.require_login, lambda: time.sleep(2.2):
            caplog.clear()
            make_stale()
            assert_works(store)
            assert caplog.text.count("/auth/authenticate") == 1


@pytest.mark.exhaustive
def test_a_jwt_is_renewed_when_another_user_is_added(tmp_path):
    (tmp_path / "key").write_text(secrets.token_hex(32))
    with serve(tmp_path, auth_token=f"jwt,sign-method=HS256,priv-key={tmp_path}/key") as (server,):
        server.require_login()
        with open_store(f"etcd://{LOGIN}{server.endpoint}/run", grace=4) as store:
            assert_works(store)
            server.ctl("user", "add", "guest:guest")
            store.publish(b"after")
            assert store.list_records() == [b"after"]


@pytest.mark.exhaustive
def test_a_login_outlives_a_restart_and_a_restore(etcd, tmp_path):
    """etcd does not refuse a token from after its snapshot. It leaves the request unanswered."""
    etcd.require_login()
    with open_store(f"etcd://{LOGIN}{etcd.endpoint}/run", grace=2) as store:
        patiently(lambda: assert_works(store))
        etcd.ctl("snapshot", "save", tmp_path / "snapshot")
        for _ in range(50):
            assert_works(store)
        etcd.kill()
        etcd.start()
        patiently(lambda: assert_works(store))
        etcd.replace_data(tmp_path / "snapshot")
        patiently(lambda: assert_works(store))


def test_no_proxy_is_used(shared, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in "http_proxy", "https_proxy", "all_proxy", "no_proxy":
            url = "" if name == "no_proxy" else f"http://127.0.0.1:{proxy.getsockname()[1]}"
            monkeypatch.setenv(name, url)
            monkeypatch.setenv(name.upper(), url)
        assert_serves(f"{shared.address}-proxy")
        assert_refused(f"etcd+https://{shared.endpoint}/run", "TLS")
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


@pytest.mark.parametrize("status", [200, 307, 400, 503])
def test_another_server_neither_redirects_nor_shows_the_password(status):
    class Echo(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

    paths = []
    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            assert_refused(f"etcd://{LOGIN}127.0.0.1:{server.server_port}/run", "etcd at")
        finally:
            server.shutdown()
    assert paths == ["/v3/auth/authenticate"]


def test_a_dead_endpoint_is_passed_over_or_named(shared):
    dead = [f"127.0.0.1:{find_free_port()}" for _ in range(2)]
    assert_serves(f"etcd://{dead[0]},{shared.endpoint}/endpoints")
    assert_refused(f"etcd://{','.join(dead)}/run", f"{dead[0]} does not answer.*{dead[1]} does not")


@pytest.mark.parametrize(
    "fault",
    [signal.SIGSTOP, pytest.param(signal.SIGKILL, marks=pytest.mark.exhaustive)],
    ids=["stopped", "killed"],
)
def test_training_outlives_the_first_member_of_a_cluster(tmp_path, fault):
    with serve(tmp_path, members=3) as servers:
        servers.sort(key=lambda x: "true" not in x.ctl("endpoint", "status"))  # The leader first.
        servers[0].require_login()
        address = f"etcd://{LOGIN}{','.join(x.endpoint for x in servers)}/run"
        replicas = train_through(address, lambda: servers[0].process.send_signal(fault), grace=4)
        assert_one_model(side_by_side(*replicas))
        servers[1].kill()
        with pytest.raises(ConnectionError, match="more than half of its members"):
            join(f"etcd://{LOGIN}{servers[2].endpoint}/run", TX, grace=2)


def test_training_outlives_a_restart(etcd, caplog):
    def restart():
        said(caplog, f"waits for its store: etcd at {etcd.url} does not answer")
        etcd.start()

    assert_one_model(side_by_side(*train_through(etcd.address, etcd.kill), restart)[:2])


def test_a_full_etcd_says_so_and_training_goes_on_after_the_fix(tmp_path, caplog):
    def fill():
        with contextlib.suppress(ChildProcessError):
            for _ in range(100):
                server.ctl("put", "ballast", stdin="x" * 2**19)

    def mend():
        said(caplog, f"waits for its store: etcd at {server.url} is full")
        assert_refused(f"{server.address}-new", "is full.*compact.*defrag.*alarm disarm", OSError)
        server.ctl("del", "ballast")
        status = json.loads(server.ctl("endpoint", "status", "-w", "json"))[0]["Status"]
        server.ctl("compact", "--physical", str(status["header"]["revision"]))
        server.ctl("defrag", "--cluster")
        server.ctl("alarm", "disarm")

    with serve(tmp_path, quota_backend_bytes=2**21) as (server,):
        assert_one_model(side_by_side(*train_through(server.address, fill), mend)[:2])


@pytest.mark.parametrize("size", [1_600_000, 3_000_000])  # Past etcd's limit, and past gRPC's.
def test_a_request_that_is_too_large_says_so(shared, size):
    with open_store(shared.address) as store, pytest.raises(OSError, match="--max-request-bytes"):
        store.agree_on_settings(bytes(size))


def test_the_settings_of_5000_leaves_fit_in_a_request(shared):
    names = (secrets.token_hex(64) for _ in range(5000))  # Longer than real ones, and less alike.
    settings = {f"param {x}": "float32[4096, 14336], shared" for x in names}
    with contextlib.closing(Roster(parse(f"{shared.address}-big"), Secret(b""), 60)) as roster:
        assert roster.agree_on_settings(settings) == settings


def test_any_grace_works_or_is_refused_by_name(etcd):
    with pytest.raises(ValueError, match=r"grace=1e\+12 .* Pass 9e\+09 or less"):
        join(etcd.address, TX, grace=1e12)
    with (
        open_store(etcd.address, "long", grace=9e9) as long,
        open_store(etcd.address, "short", grace=1e-3) as short,
        open_store(etcd.address, "silent", grace=1e-3) as silent,
    ):
        long.publish(b"long")
        short.publish(b"short")
        silent.publish(b"silent")
        deadline = time.monotonic() + 15
        while b"silent" in (records := short.list_records()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert records == [b"long", b"short"]
        silent.list_records()  # It returns, as after a stop of its process.
        assert long.list_records() == [b"long", b"short", b"silent"]
        assert count_leases(etcd) == 3
    assert count_leases(etcd) == 0


def advance(roster, rounds):
    """Writes what a replica does in each round, with eight rounds kept."""
    for _ in range(rounds):
        ledger = roster.read_ledger()
        roster.publish(Member(0, roster.name, received=ledger.head))
        roster.propose(ledger.add_decision(Decision([0], ledger.head, 4), ledger.head - 8))
    roster.read_ledger()


def lose(server, how, snapshot):
    if how == "deleted":
        server.ctl("del", "--prefix", "ampgrad/")
    else:
        server.replace_data(snapshot if how == "restored" else None)


@pytest.mark.parametrize("how", ["deleted", "wiped", "restored"])
@pytest.mark.quick_cases("deleted")
def test_a_lost_store_is_noticed_before_and_after_a_newcomer(etcd, tmp_path, how):
    with enter(etcd.address) as roster:
        etcd.ctl("snapshot", "save", tmp_path / "snapshot")
        advance(roster, 3)
        lose(etcd, how, tmp_path / "snapshot")
        with pytest.raises(StoreLostError, match="older copy" if how == "restored" else "deleted"):
            patiently(roster.read_ledger)
        with enter(etcd.address) as newcomer:
            advance(newcomer, 1)
        with pytest.raises(StoreLostError, match="replaced"):
            roster.read_ledger()


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["deleted", "restored"])
def test_replicas_stop_when_their_store_is_lost(etcd, tmp_path, how):
    def expect_loss(whole_run):
        with pytest.raises(RuntimeError, match=r"store was (deleted|replaced)"):
            whole_run()

    first, second = train_through(
        etcd.address,
        lambda: lose(etcd, how, tmp_path / "snapshot"),
        before=lambda: etcd.ctl("snapshot", "save", tmp_path / "snapshot"),
        step=9,  # Only after a second round have both surely seen more than the snapshot holds.
    )
    side_by_side(lambda: expect_loss(first), lambda: expect_loss(second))


def test_keys_and_leases_stay_flat_over_many_rounds(etcd):
    def measure(run):
        if run.steps in (60, 236):
            found = json.loads(etcd.ctl("get", "--prefix", "", "-w", "json"))["kvs"]
            sizes.append((len(found), count_leases(etcd), sum(len(x["value"]) for x in found)))

    sizes, settings = [], {"lockstep": True, "grace": 4}
    first = replica(etcd.address, 0, 240, TX, measure, **settings)
    assert_one_model(side_by_side(first, replica(etcd.address, 1, 240, **settings)))
    early, late = sizes
    assert early[:2] == late[:2] == (4, 2)
    assert late[2] < 1.3 * early[2]
    assert count_leases(etcd) == 0


@pytest.mark.exhaustive
def test_the_database_stays_flat_with_the_flags_of_the_manual(etcd):
    """Between two compactions it holds the writes of one to two retention times."""
    with enter(etcd.address) as roster:
        began, sizes = time.monotonic(), []
        while time.monotonic() < began + 3.5 * RETENTION:
            advance(roster, 8)
            status = json.loads(etcd.ctl("endpoint", "status", "-w", "json"))[0]["Status"]
            sizes.append(status["dbSizeInUse"])
            time.sleep(0.4)
    last = sizes[-len(sizes) // 3 :]
    assert min(last) < max(sizes[: -len(last)])
