"""Compare-and-set on the job's lease, in a shared directory, etcd or Kubernetes. Calls block, and raise OSError."""

from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import structs

from samestep._agent.schedulers.base import VersionedValue
from samestep._protocol.cluster import Lease
from samestep._rundir.run_directory import write_atomically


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
