"""Where a run meets and where a replica listens, and whether the two can work together.

An address may hold a password, so no error repeats one that has not been parsed.
"""

import dataclasses
import ipaddress
import os
import re
import urllib.parse
from pathlib import Path

Host = ipaddress.IPv4Address | ipaddress.IPv6Address

_ETCD_PORT = 2379
# A password may hold any character. It ends before the files, since their paths may hold an @ too.
_URL = re.compile(
    r"etcd(?P<tls>\+https)?://"
    r"(?:(?P<user>[^:?]*)(?::(?P<password>(?:(?!\?(?:cacert|cert|key)=).)*))?@)?"
    r"(?P<endpoints>[^/@?]+)/+(?P<name>[^@?]*[^@?/])/*(?:\?(?P<files>.*))?"
)
# The start of a URL with a typo: a scheme, a login, or a host and its port.
_NEARLY_A_URL = re.compile(r"\s*etcd[+\w]*(:|//)|.*://|[^/]*:(/|.*@|\d{4,5}(/|,|$))")
_ENDPOINT = re.compile(
    r"(?:\[(?P<v6>[\da-fA-F:]+)\]|(?P<host>[\w-]+(?:\.[\w-]+)*\.?))(?::(?P<port>\d{1,5}))?"
)
_TLS_FILES = "cacert", "cert", "key"
_FORMS = (
    "Pass a folder for the replicas of one machine, or etcd://host:port/name for those of several. "
    "The full form is etcd+https://user:password@host:port,host:port/name?cacert=F&cert=F&key=F."
)
_OWN_IP = "an IP address of this machine that the other replicas can reach, without a port"


@dataclasses.dataclass(frozen=True)
class Cluster:
    """A run's place in etcd."""

    endpoints: list[tuple[str, int]]
    name: str
    has_tls: bool
    tls_files: dict[str, str]
    user: str
    password: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return ",".join(format_endpoint(*x) for x in self.endpoints)


def format_endpoint(host: object, port: object) -> str:
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


def parse(address: str | os.PathLike[str]) -> Path | Cluster:
    if not isinstance(address, str | os.PathLike):
        raise TypeError(
            f"address is a {type(address).__name__}, not text or a path. Call "
            "join(address, tx, params)."
        )
    text = os.fspath(address)
    if url := _URL.fullmatch(text.strip()):
        return _parse_cluster(url)
    if not text or _NEARLY_A_URL.match(text):  # It must not become a folder on each machine.
        raise ValueError(f"address is not supported. {_FORMS}")
    return Path(text).absolute()


def _parse_cluster(url: re.Match[str]) -> Cluster:
    endpoints = []
    for text in url["endpoints"].split(","):
        found = _ENDPOINT.fullmatch(text.strip())
        if not (found and 0 < (port := int(found["port"] or _ETCD_PORT)) < 2**16):
            raise ValueError(f"An endpoint in address is not host:port. {_FORMS}")
        endpoints.append((found["v6"] or found["host"], port))
    user, password = (urllib.parse.unquote(url[x] or "") for x in ("user", "password"))
    password = password or os.environ.get("ETCDCTL_PASSWORD", "")
    if url["user"] is not None and not (user and password):
        raise ValueError(
            "The login in address lacks its user or its password. Write user:password@, or user@ "
            "and put the password in the variable ETCDCTL_PASSWORD."
        )
    files = _parse_tls_files(url["files"] or "")
    if files and not url["tls"]:
        raise ValueError("address has files for TLS, but no TLS. Begin it with etcd+https://.")
    return Cluster(endpoints, url["name"], bool(url["tls"]), files, user, password)


def _parse_tls_files(query: str) -> dict[str, str]:
    files = dict(urllib.parse.parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    if files.keys() - _TLS_FILES or ("cert" in files) != ("key" in files):
        raise ValueError(f"After its ?, address takes only cacert, and cert with key. {_FORMS}")
    files = {name: os.path.abspath(os.path.expanduser(path)) for name, path in files.items()}
    for name, path in files.items():
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise FileNotFoundError(f"{name} in address names no readable file. Pass its path.")
    return files


def parse_listen(listen: str, place: Path | Cluster) -> Host:
    """Returns the address to listen on, if the others who meet at `place` could reach it."""
    try:
        host = ipaddress.ip_address(str(listen))
    except ValueError:
        raise ValueError(f"listen={listen!r} is not {_OWN_IP}. Pass one.") from None
    if host.is_unspecified or host.is_multicast:
        raise ValueError(f"listen={listen!r} names no one address. Pass {_OWN_IP}.")
    if isinstance(place, Path):
        if not host.is_loopback:
            raise ValueError(
                f"listen={listen!r} is for several machines, which cannot meet in a folder. Pass "
                "an etcd address, or leave listen out."
            )
    elif host.is_loopback and not all(_is_loopback(name) for name, _ in place.endpoints):
        raise ValueError(
            f"etcd at {place} serves other machines, which cannot reach listen={listen!r}. Pass "
            f"as listen {_OWN_IP}."
        )
    return host


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
