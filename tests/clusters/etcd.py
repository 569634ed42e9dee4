"""A real etcd cluster, with TLS and users if they are asked for."""

import base64
import shutil
import subprocess
from contextlib import suppress
from unittest import mock

from samestep._agent.cluster.etcd import PASSWORD_VARIABLE, EtcdClient
from tests.harness import PATIENCE_S, wait_until
from tests.hosts import free_port, need

PASSWORD = "a,b=c d"


def make_certificate(folder, name, subject, *extensions):
    """It is its own authority."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", folder / f"{name}.key"]
    command = ["openssl", "req", "-x509", *key, "-subj", subject, *extensions, "-out", folder / f"{name}.crt"]
    subprocess.run(command, check=True, capture_output=True)
    return (folder / f"{name}.crt").read_text()


def encode(text):
    return base64.b64encode(text.encode()).decode()


class Etcd:
    """With users, `trainer` may use the keys under /samestep and no others."""

    def __init__(self, folder, host="127.0.0.1", members=1, has_tls=False, has_users=False):
        need(shutil.which("etcd") and shutil.which("openssl"), "this needs etcd and openssl")
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.processes = []
        self._host = host
        ports = set()
        while len(ports) < 2 * members:
            ports.add(free_port())
        self.addresses = [(host, ports.pop()) for _ in range(members)]
        self.endpoints = ",".join(f"{host}:{port}" for _, port in self.addresses)
        self._peers = [f"http://{host}:{port}" for port in ports]
        self.settings = {"protocol": "https" if has_tls else "http"}
        if has_tls:
            server = make_certificate(folder, "server", "/O=server", "-addext", f"subjectAltName=IP:{host}")
            (folder / "trusted.crt").write_text(server + make_certificate(folder, "client", "/O=client"))
            self.settings |= {
                "cacert": f"{folder}/server.crt",
                "cert": f"{folder}/client.crt",
                "key": f"{folder}/client.key",
            }
        if has_users:
            self.settings["user"] = "trainer"

    @property
    def conf(self):
        return ",".join(f"{key}={value}" for key, value in self.settings.items())

    def client(self, password=PASSWORD, timeout_s=PATIENCE_S, **changes):
        settings = {key: value for key, value in (self.settings | changes).items() if value}
        with mock.patch.dict("os.environ", {PASSWORD_VARIABLE: password}):
            return EtcdClient(self.addresses, settings, timeout_s)

    def _start(self, index):
        url = f"{self.settings['protocol']}://{self._host}:{self.addresses[index][1]}"
        flags = {
            "name": index,
            "data-dir": f"member-{index}",
            "listen-client-urls": url,
            "advertise-client-urls": url,
            "listen-peer-urls": self._peers[index],
            "initial-advertise-peer-urls": self._peers[index],
            "initial-cluster": ",".join(f"{name}={peer}" for name, peer in enumerate(self._peers)),
            "bcrypt-cost": 4,
        }
        if "cacert" in self.settings:
            flags |= {"cert-file": "server.crt", "key-file": "server.key", "trusted-ca-file": "trusted.crt"}
            flags["client-cert-auth"] = "true"
        command = ["setpriv", "--pdeathsig=KILL", "etcd", *(f"--{flag}={value}" for flag, value in flags.items())]
        with open(self.folder / f"etcd-{index}.log", "a") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)

    def __enter__(self):
        self.processes = [self._start(index) for index in range(len(self.addresses))]
        try:
            self.revision()
            if "user" in self.settings:
                self._add_users()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _add_users(self):
        client = self.client(user=None)
        for name in ("root", "trainer"):
            client.call("auth/user/add", {"name": name, "password": PASSWORD})
            client.call("auth/role/add", {"name": name})
            client.call("auth/user/grant", {"user": name, "role": name})
        keys = {"permType": "READWRITE", "key": encode("/samestep/"), "range_end": encode("/samestep0")}
        client.call("auth/role/grant", {"name": "trainer", "perm": keys})
        client.call("auth/enable", {})

    def __exit__(self, *_):
        for index in range(len(self.processes)):
            self.kill(index)

    def kill(self, index):
        self.processes[index].kill()
        self.processes[index].wait()

    def revision(self):
        """It rises with each version of any key that etcd keeps."""
        answer = once_it_answers(lambda: self.client().call("kv/range", {"key": encode("/samestep/none")}))
        return int(answer["header"]["revision"])


def once_it_answers(call):
    """As in a job, a call is tried again while etcd starts or elects its own leader."""

    def attempt():
        with suppress(OSError):
            return [call()]

    return wait_until(attempt, "etcd")[0]
