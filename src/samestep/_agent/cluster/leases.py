"""Compare-and-set on the job's lease, in a shared directory, etcd or Kubernetes. Calls block, and raise OSError."""

import base64
import http.client
import json
import ssl
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec import structs

from samestep._agent.cluster.rendezvous import Rendezvous
from samestep._agent.schedulers.base import VersionedValue
from samestep._protocol.cluster import Lease
from samestep._rundir.run_directory import write_atomically
from samestep._transport.addresses import name_address

_ETCD_TIMEOUT_S = 2.0


class Leases(Protocol):
    name: str

    def read(self) -> Lease | None: ...

    def claim(self, lease: Lease) -> Lease | None:
        """Begins its term, unless another node has. Returns it with the predecessor's last job record."""

    def renew(self, lease: Lease) -> bool:
        """True only if any later claim will see it."""


def _decode(data: bytes, where: object) -> Lease:
    try:
        return msgspec.json.decode(data, type=Lease)
    except msgspec.DecodeError:
        raise OSError(f"{where} is not a lease; remove it if no job is running") from None


class DirectoryLeases:
    """A file for each term. Making the next one is the compare-and-set."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.name = str(folder)

    def _read(self, term: int) -> Lease:
        return _decode((self._folder / str(term)).read_bytes(), self._folder / str(term))

    def _newest_term(self) -> int:
        # List the folder, since NFS may remember for a minute that a file was not there.
        with suppress(FileNotFoundError):
            return max((int(path.name) for path in self._folder.iterdir() if path.name.isdigit()), default=-1)
        return -1

    def read(self) -> Lease | None:
        term = self._newest_term()
        if term < 0:
            return None
        lease = self._read(term)
        earlier = lease
        # A claim is written before its maker reads the last job record, so that record holds until the first renewal.
        while not earlier.beat and earlier.leader.term:
            before = self._read(earlier.leader.term - 1)
            if before.leader.job != lease.leader.job:
                break
            earlier = before
        return structs.replace(lease, job_record=earlier.job_record)

    def claim(self, lease: Lease) -> Lease | None:
        self._folder.mkdir(exist_ok=True)
        try:
            write_atomically(self._folder / str(lease.leader.term), msgspec.json.encode(lease), replace=False)
        except FileExistsError:
            return None
        found = self.read()
        return found if found and found.leader == lease.leader else None

    def renew(self, lease: Lease) -> bool:
        write_atomically(self._folder / str(lease.leader.term), msgspec.json.encode(lease))
        return self._newest_term() == lease.leader.term


class EtcdValue:
    """One key, through the JSON gateway of etcd's v3 API."""

    def __init__(self, rendezvous: Rendezvous, run_id: str) -> None:
        self._address = rendezvous.endpoint
        conf = rendezvous.conf
        self._key = _base64(f"{conf.get('etcd_prefix', '/samestep')}/{run_id}/lease".encode())
        self.name = f"etcd at {name_address(self._address)}"
        self._tls: ssl.SSLContext | None = None
        if conf.get("protocol") == "https":
            self._tls = ssl.create_default_context(cafile=conf.get("cacert") or conf.get("ca_cert"))
            certificate = conf.get("cert") or conf.get("ssl_cert")
            if certificate:
                self._tls.load_cert_chain(certificate, conf.get("key") or conf.get("ssl_cert_key"))

    def _call(self, method: str, request: dict[str, Any]) -> Any:
        connection = (
            http.client.HTTPSConnection(*self._address, timeout=_ETCD_TIMEOUT_S, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(*self._address, timeout=_ETCD_TIMEOUT_S)
        )
        try:
            with closing(connection):
                connection.request("POST", f"/v3/kv/{method}", json.dumps(request))
                response = connection.getresponse()
                if response.status != 200:
                    raise OSError(f"it answered {response.status} {response.reason}")
                return json.load(response)
        except (http.client.HTTPException, ValueError):
            raise OSError("it does not answer like etcd 3.4 or later") from None

    def get(self) -> tuple[bytes | None, str]:
        for found in self._call("range", {"key": self._key}).get("kvs", []):
            return base64.b64decode(found["value"]), found["mod_revision"]
        return None, "0"

    def put(self, value: bytes, revision: str) -> bool:
        compare = {"key": self._key, "target": "MOD", "result": "EQUAL", "mod_revision": revision}
        put = {"request_put": {"key": self._key, "value": _base64(value)}}
        return bool(self._call("txn", {"compare": [compare], "success": [put]}).get("succeeded"))


class ServerLeases:
    """The lease as one value in etcd or Kubernetes."""

    def __init__(self, entry: VersionedValue) -> None:
        self._entry = entry
        self.name = entry.name

    def _get(self) -> tuple[Lease | None, str]:
        value, revision = self._entry.get()
        if value is None:
            return None, revision
        return _decode(value, f"the job's entry in {self.name}"), revision

    def _put(self, lease: Lease, revision: str) -> bool:
        return self._entry.put(msgspec.json.encode(lease), revision)

    def read(self) -> Lease | None:
        return self._get()[0]

    def claim(self, lease: Lease) -> Lease | None:
        before, revision = self._get()
        if (before.leader.term + 1 if before else 0) != lease.leader.term:
            return None
        if before and before.leader.job == lease.leader.job:
            lease = structs.replace(lease, job_record=before.job_record)
        return lease if self._put(lease, revision) else None

    def renew(self, lease: Lease) -> bool:
        while True:  # a write of ours that timed out may land late
            before, revision = self._get()
            if before and before.leader != lease.leader:
                return False
            if self._put(lease, revision):
                return True


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
