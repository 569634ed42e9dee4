"""The job's lease in etcd, kept so that etcd does not grow with the job's age.

etcd keeps every version of a key until it is compacted, and compacting would discard its other users' history too. So
the key is written only when a decision has changed it. The coordinator shows that it lives by refreshing a timer (in
etcd's own words, a lease), of which etcd keeps no history.
"""

import base64
import hashlib
import time
from typing import Any

import msgspec
from msgspec import structs

from samestep._agent.cluster.etcd import EtcdClient
from samestep._agent.cluster.leases import ServerLeases
from samestep._protocol.cluster import Leader, Lease

_TIMER_S = 60  # only how long etcd remembers a timer that is no longer refreshed


class _Key:
    def __init__(self, client: EtcdClient, run_id: str) -> None:
        self._client = client
        self._key = _base64(f"{client.prefix}/{run_id}/lease".encode())
        self.name = client.name

    def get(self) -> tuple[bytes | None, str]:
        for found in self._client.call("kv/range", {"key": self._key}).get("kvs", []):
            return base64.b64decode(found.get("value", "")), found["mod_revision"]
        return None, "0"

    def put(self, value: bytes, revision: str) -> bool:
        compare = {"key": self._key, "target": "MOD", "result": "EQUAL", "mod_revision": revision}
        put = {"request_put": {"key": self._key, "value": _base64(value)}}
        return bool(self._client.call("kv/txn", {"compare": [compare], "success": [put]}).get("succeeded"))


class EtcdLeases(ServerLeases):
    """To a reader, `beat` rises as with any other lease. It may go on rising for a second after the last renewal."""

    def __init__(self, client: EtcdClient, run_id: str) -> None:
        super().__init__(_Key(client, run_id))
        self._client = client
        self._may_be_overwritten = False  # by a write of ours that timed out
        self._refreshes = 0  # that this reader has seen
        self._refresh_seen_at = float("-inf")

    def read(self) -> Lease | None:
        lease = super().read()
        if lease is None:
            return None
        left_s = int(self._client.call("lease/timetolive", _timer_of(lease.leader)).get("TTL", 0))
        now = time.monotonic()
        least_age_s = max(0, _TIMER_S - left_s - 1)  # etcd rounds down to whole seconds
        if left_s > 0 and now - least_age_s > self._refresh_seen_at:
            self._refreshes += 1
            self._refresh_seen_at = now
        return structs.replace(lease, beat=lease.beat + self._refreshes)

    def renew(self, lease: Lease) -> bool:
        stored, _ = self._get()
        if self._may_be_overwritten or stored is None or _decisions_in(stored) != _decisions_in(lease):
            self._may_be_overwritten = True
            if not super().renew(lease):
                return False
            self._may_be_overwritten = False
        timer = _timer_of(lease.leader)
        if int(self._client.call("lease/keepalive", timer).get("result", {}).get("TTL", 0)) <= 0:
            self._client.call("lease/grant", {**timer, "TTL": _TIMER_S})
        return True


def _timer_of(leader: Leader) -> dict[str, str]:
    digest = hashlib.sha256(f"{leader.job}/{leader.term}".encode()).digest()
    return {"ID": str(int.from_bytes(digest[:8]) >> 1)}


def _decisions_in(lease: Lease) -> Any:
    """Leaves out what changes by itself: the beat, the step, which the agents know too, and ages in seconds."""
    record = lease.job_record and structs.replace(lease.job_record, step=0)
    text = msgspec.json.encode(structs.replace(lease, beat=0, job_record=record))
    return msgspec.json.Decoder(float_hook=lambda _: None).decode(text)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
