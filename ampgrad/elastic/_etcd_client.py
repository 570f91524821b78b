"""Requests to an etcd cluster: its endpoints in turn, TLS, the login, and what its errors mean."""

import contextlib
import json
import ssl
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
_STALE_TOKEN = (
    "invalid auth token",
    "user name is empty",
    "revision of auth store is old",
    "revision in header is old",  # The same, in etcd 3.4.
)
_TLS_FIX = (
    "Begin the address with etcd+https:// if etcd has TLS, and with etcd:// if it has none. It may "
    "also want ?cert= and &key="
)
# Words of an error, and what they mean. The first match holds.
_CAUSES: list[tuple[tuple[str, ...], type[OSError], str]] = [
    (
        ("database space exceeded", "no space"),
        OSError,
        "is full. Run `etcdctl compact REVISION` with the revision from `etcdctl endpoint status "
        "-w json`, then `etcdctl defrag --cluster` and `etcdctl alarm disarm`. Start it with "
        "--auto-compaction-retention 5s",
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
        "has a certificate that is not trusted for this host, or has expired. Pass its authority's "
        "as ?cacert=, and a host that it names",
    ),
    (
        ("BAD_CERTIFICATE", "CERTIFICATE_REQUIRED", "UNKNOWN_CA"),
        ConnectionError,
        "needs a certificate of this replica that it trusts. Pass one as ?cert= and &key=",
    ),
    (("SSLError", "HTTP request to an HTTPS"), ConnectionError, f"fails in TLS. {_TLS_FIX}"),
    (("Connection aborted",), ConnectionError, f"does not answer, and hangs up. {_TLS_FIX}"),
    (
        ("no leader", "leader changed", "request timed out", "Read timed out"),
        ConnectionError,
        "does not answer in time. Check that more than half of its members run",
    ),
]


class EtcdClient:
    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self._cluster, self._turn, files = cluster, 0, cluster.tls_files
        _check_tls_files(files)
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
            # An etcd that was restored from a snapshot never answers a token from after it.
            self._must_log_in = bool(self._cluster.user)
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
        # The gateway is itself a client of etcd. Its words for a failed handshake vary.
        is_gateway = "Service Unavailable" in error.args and "etcdserver" not in said
        if is_gateway and self._cluster.has_tls:
            return ConnectionError(
                f"{where} does not answer its own gateway. Unless it is stopping, give it a "
                "--cert-file that its --trusted-ca-file accepts for clientAuth."
            )
        if isinstance(error, ConnectionFailedError | ConnectionTimeoutError):
            return ConnectionError(
                f"{where} does not answer. Start it, and check its --listen-client-urls."
            )
        if self._must_log_in and "password" in said:  # Another kind of server may echo the login.
            said = "…"
        return ConnectionError(
            f"{where} refuses a request: {said[:_LONGEST_QUOTE]!r}. Check that it is etcd 3.4 or "
            "newer, with --enable-grpc-gateway."
        )


def _check_tls_files(files: dict[str, str]) -> None:
    context, fix = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ""
    try:
        if "cacert" in files:
            fix = "cacert in address is no certificate. Pass one in PEM format."
            context.load_verify_locations(files["cacert"])
        if "cert" in files:
            fix = (
                "cert and key in address cannot be loaded. Pass a certificate and its key, in PEM "
                "format and without a passphrase."
            )
            context.load_cert_chain(files["cert"], files["key"], password="")
    except ssl.SSLError as error:
        raise ValueError(fix) from error


def _quote(error: Exception) -> str:
    """Returns what etcd, or the connection to it, said."""
    text = getattr(error, "detail_text", None) or repr(error)
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(text)["message"])
    return text.strip()
