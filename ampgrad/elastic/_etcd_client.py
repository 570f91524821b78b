"""Requests to an etcd cluster: its endpoints in turn, TLS, the login, and what its errors mean."""

import contextlib
import json
from collections.abc import Callable
from typing import TypeVar

from ampgrad.elastic._address import Cluster

try:
    from etcd3gw.client import Etcd3Client
    from etcd3gw.exceptions import ConnectionFailedError, ConnectionTimeoutError, Etcd3Exception
except ImportError as error:
    raise ImportError("An etcd address needs its client: pip install 'ampgrad[etcd]'.") from error

Answer = TypeVar("Answer")

_LONGEST_QUOTE = 200
_STALE_TOKEN = "invalid auth token", "revision of auth store is old", "user name is empty"
_TLS_FIX = "Begin the address with etcd+https:// if etcd has TLS, and with etcd:// if it has none"
# Words of an error, and what they mean. The first match holds.
_CAUSES: list[tuple[tuple[str, ...], type[OSError], str]] = [
    (
        ("database space exceeded", "no space"),
        OSError,
        "is full. Run `etcdctl compact`, `etcdctl defrag` and `etcdctl alarm disarm`, and start it "
        "with --auto-compaction-retention",
    ),
    (
        ("user name is empty",),
        PermissionError,
        "wants a login. Put user@ before its host, and the password in ETCDCTL_PASSWORD",
    ),
    (("authentication failed",), PermissionError, "refuses the login. Check user and password"),
    (
        ("permission denied",),
        PermissionError,
        "refuses this user. Grant its role readwrite on the prefix ampgrad/",
    ),
    (
        ("CommonName of client",),
        PermissionError,
        "takes no certificate with a common name over HTTP while it has users. Pass one without, "
        "and a login",
    ),
    (
        ("request is too large", "larger than max"),
        OSError,
        "refuses a request as too large. Raise its --max-request-bytes",
    ),
    (
        ("CERTIFICATE_VERIFY_FAILED",),
        ConnectionError,
        "has a certificate that is not trusted for this host. Pass its authority's as ?cacert=",
    ),
    (
        ("BAD_CERTIFICATE", "CERTIFICATE_REQUIRED", "UNKNOWN_CA", "PEM lib", "KEY_VALUES_MISMATCH"),
        ConnectionError,
        "needs a certificate of this replica that it trusts. Pass one as ?cert= and &key=",
    ),
    (("SSLError", "HTTP request to an HTTPS"), ConnectionError, f"fails in TLS. {_TLS_FIX}"),
    (
        ("Connection aborted",),
        ConnectionError,
        f"does not answer, and hangs up. {_TLS_FIX}. It may also want ?cert= and &key=",
    ),
    (
        ("etcdserver: no leader", "etcdserver: request timed out"),
        ConnectionError,
        "does not answer, for lack of a leader. Start more than half of its members",
    ),
]


class EtcdClient:
    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self._cluster, self._turn, files = cluster, 0, cluster.tls_files
        self._client = Etcd3Client(
            protocol="https" if cluster.has_tls else "http",
            ca_cert=files.get("cacert"),
            cert_cert=files.get("cert"),
            cert_key=files.get("key"),
            timeout=timeout,
            api_path="/v3/",
        )
        # Neither a proxy from the environment nor a redirect may take the traffic elsewhere.
        self._client.session.trust_env, self._client.session.max_redirects = False, 0
        self._must_log_in = bool(cluster.user)

    def ask(self, request: Callable[[Etcd3Client], Answer]) -> Answer:
        """Makes a request, which must be safe to repeat, at the first endpoint that answers."""
        endpoints, failures = self._cluster.endpoints, []
        for _ in endpoints:
            self._client.host, self._client.port = endpoints[self._turn]
            try:
                return self._ask_logged_in(request)
            except (Etcd3Exception, OSError, KeyError) as error:  # A KeyError is an odd answer.
                failures.append(self._explain(error))
            if not isinstance(failures[-1], ConnectionError):
                raise failures[-1]
            self._turn = (self._turn + 1) % len(endpoints)
        raise ConnectionError(" ".join(map(str, failures)))

    def close(self) -> None:
        self._client.session.close()

    def _ask_logged_in(self, request: Callable[[Etcd3Client], Answer]) -> Answer:
        if not self._must_log_in:
            try:
                return request(self._client)
            except Etcd3Exception as error:
                if not (self._cluster.user and any(x in _quote(error) for x in _STALE_TOKEN)):
                    raise
        self._log_in()
        return request(self._client)

    def _log_in(self) -> None:
        client, self._must_log_in = self._client, True
        client.session.headers.pop("Authorization", None)
        login = {"name": self._cluster.user, "password": self._cluster.password}
        try:
            answer = client.post(client.get_url("/auth/authenticate"), json=login)
            client.session.headers["Authorization"] = answer["token"]
        except Etcd3Exception as error:
            if "authentication is not enabled" not in _quote(error):
                raise
        self._must_log_in = False

    def _explain(self, error: Exception) -> OSError:
        where, said = f"etcd at {self._client.base_url}", _quote(error)
        for words, kind, cause in _CAUSES:
            if any(x in said for x in words):
                return kind(f"{where} {cause}.")
        if isinstance(error, ConnectionFailedError | ConnectionTimeoutError):
            return ConnectionError(
                f"{where} does not answer. Start it, and check its --listen-client-urls."
            )
        if self._cluster.user:
            said = said.replace(self._cluster.password, "…")
        return ConnectionError(
            f"{where} refuses a request: {said[:_LONGEST_QUOTE]!r}. Check that it is etcd 3.4 or "
            "newer, with its gRPC gateway on."
        )


def _quote(error: Exception) -> str:
    """Returns what etcd, or the connection to it, said."""
    text = getattr(error, "detail_text", None) or repr(error)
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(text)["message"])
    return text.strip()
