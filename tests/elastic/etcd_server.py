"""Real etcd servers on loopback, with the flags that the manual gives, and their certificates."""

import contextlib
import datetime
import ipaddress
import os
import shutil
import subprocess
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from benchmarks.common.clusters import find_free_port

RETENTION = 5  # In seconds.
PASSWORD = "Zq7/ü?#:@ &x9Kv"


class Server:
    def __init__(self, folder, name, flags):
        self.endpoint, self.peer = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
        self.url = f"http{'s' * ('cert_file' in flags)}://{self.endpoint}"
        self.address, self.data = f"etcd://{self.endpoint}/run", folder / name
        self.member = {
            "name": name,
            "data_dir": self.data,
            "initial_advertise_peer_urls": f"http://{self.peer}",
        }
        self.flags = {
            "listen_client_urls": self.url,
            "advertise_client_urls": self.url,
            "auto_compaction_retention": f"{RETENTION}s",
            "listen_peer_urls": f"http://{self.peer}",
        } | flags
        self.process, self._log = None, folder / f"{name}.log"
        self._root = []

    def launch(self):
        with self._log.open("w") as log:
            command = ["etcd", *_format(self.member | self.flags)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=_clean_env())

    def wait(self):
        for _ in range(1500):
            log = self._log.read_text()
            if "serving" in log and "ready to serve client requests" in log:
                return
            if self.process.poll() is not None:
                break
            time.sleep(0.02)
        pytest.fail(f"etcd did not start: {self._log.read_text()[-2000:]}")

    def start(self):
        self.launch()
        self.wait()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def ctl(self, *words, stdin=""):
        return _run("etcdctl", f"--endpoints={self.url}", *self._root, *words, stdin=stdin)

    def require_login(self, *flags):
        """Adds the user `trainer`, with the role that the manual gives. `flags` are etcdctl's."""
        self._root = list(flags)
        self.ctl("user", "add", "root:root")
        self.ctl("user", "grant-role", "root", "root")
        self.ctl("role", "add", "ampgrad")
        self.ctl("role", "grant-permission", "ampgrad", "--prefix", "readwrite", "ampgrad/")
        self.ctl("user", "add", "trainer", f"--new-user-password={PASSWORD}")
        self.ctl("user", "grant-role", "trainer", "ampgrad")
        self.ctl("auth", "enable")
        self._root.append("--user=root:root")

    def replace_data(self, snapshot=None):
        """Starts again without any data, or with that of a snapshot."""
        self.kill()
        shutil.rmtree(self.data)
        if snapshot:
            tool = shutil.which("etcdutl") or "etcdctl"  # etcd 3.6 has only the first restore.
            _run(tool, "snapshot", "restore", snapshot, *_format(self.member))
        self.start()


@contextlib.contextmanager
def serve(folder, members=1, **flags):
    """Yields the members of one cluster."""
    if not (shutil.which("etcd") and shutil.which("etcdctl")):
        pytest.skip("etcd is not on the PATH")
    servers = [Server(folder, f"etcd{i}", flags) for i in range(members)]
    cluster = ",".join(f"{x.member['name']}=http://{x.peer}" for x in servers)
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.callback(server.kill)
            server.member["initial_cluster"] = cluster
            server.launch()
        for server in servers:
            server.wait()
        yield servers


def certify(folder, name, issuer=None, *, common_name=False, is_client=True):
    """Writes `name`.pem and `name`.key for 127.0.0.1. Without an issuer, it is an authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    field = NameOID.COMMON_NAME if common_name else NameOID.ORGANIZATION_NAME
    subject, day = x509.Name([x509.NameAttribute(field, name)]), datetime.timedelta(days=1)
    signer, signing_key = issuer or (subject, key)
    builder = x509.CertificateBuilder(
        signer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    ).add_extension(x509.BasicConstraints(ca=not issuer, path_length=None), critical=True)
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, *[ExtendedKeyUsageOID.CLIENT_AUTH] * is_client]
    only_signs = x509.KeyUsage(*[False] * 5, True, True, False, False)
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()),
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]),
        x509.ExtendedKeyUsage(uses) if issuer else only_signs,
    ):
        builder = builder.add_extension(extension, critical=False)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    certificate = builder.sign(signing_key, hashes.SHA256())
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
    for suffix, lock in (
        ("key", serialization.NoEncryption()),
        ("locked", serialization.BestAvailableEncryption(b"phrase")),
    ):
        (folder / f"{name}.{suffix}").write_bytes(key.private_bytes(pem, form, lock))
    return subject, key


def _format(flags):
    return [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]


def _clean_env():
    """Leaves out the variables that would point etcd or etcdctl anywhere else."""
    return {"PATH": os.environ["PATH"]}


def _run(*command, stdin=""):
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=30, env=_clean_env()
    )
    if done.returncode:
        raise ChildProcessError(done.stderr)
    return done.stdout
