"""Parity over real sockets, with slots of several chunks and of unequal sizes; and the fences."""

import pytest
import torch

from samestep._agent.cluster.leases import DirectoryLeases
from samestep._protocol.cluster import Endpoint, JobRecord, Leader, Lease
from samestep._protocol.points import Phase, Point
from samestep._rundir.run_directory import RunDirectory
from samestep._snapshots import slots
from samestep._snapshots.backups.rebuilding import fill
from samestep._snapshots.backups.remote import NodeUnreachable, SnapshotClient
from samestep._snapshots.backups.sending import Sender
from samestep._snapshots.backups.server import SnapshotServer
from samestep._snapshots.store import SnapshotStore
from samestep._snapshots.tensor_records import Entry
from samestep._transport import addresses, frames

POINT = Point(3, Phase.ENTRY)
SIZES = [13_000_001, 15_000_000, 5, 14_000_000]


class Stripe:
    def __init__(self):
        listeners = [addresses.bind(addresses.LOOPBACK) for _ in SIZES]
        self.servers = [SnapshotServer(listener, "secret") for listener in listeners]
        self.store_addresses = {rank: listener.getsockname() for rank, listener in enumerate(listeners)}
        for rank, server in enumerate(self.servers):
            server.snapshot_stores[rank] = SnapshotStore.create(rank)
            slot = server.snapshot_stores[rank].slots[0]
            data = torch.randint(256, (SIZES[rank],), dtype=torch.uint8)
            slots.seal(slot, slots.write(slot, [Entry("w", "w", data)], {}, POINT, None))

    def without(self, *ranks):
        return {rank: site for rank, site in self.store_addresses.items() if rank not in ranks}

    def send(self, rank, generation):
        sender = Sender(
            self.servers[rank].snapshot_stores[rank], rank, 0, [*self.without(rank).values()], "secret", generation
        )
        sender.offer_slot(0, POINT)
        sender.offer_slot(0, POINT)
        has_arrived = sender.flush()
        sender.abort()
        return has_arrived

    def rebuilds(self, rank, generation, also_lost=()):
        snapshot_store = SnapshotStore.create(rank)
        fill(snapshot_store, rank, 1, self.without(rank, *also_lost), "secret", generation)
        if snapshot_store.slots[0].label():
            assert snapshot_store.slots[0].body() == self.servers[rank].snapshot_stores[rank].slots[0].body()
        return bool(snapshot_store.slots[0].label())

    def parity_bytes(self):
        return sum(len(chunk) for server in self.servers for block in server.backups._all() for chunk in block.chunks)


def test_any_one_slot_of_a_stripe_is_rebuilt_from_a_third_of_the_memory():
    stripe = Stripe()
    assert all(stripe.send(rank, generation=1) for rank in range(4))
    assert stripe.parity_bytes() <= 4 * max(SIZES) / 3
    assert stripe.send(1, generation=2), "a later generation gets only this far"
    assert all(stripe.rebuilds(rank, generation=3) for rank in range(4))
    assert all(stripe.send(rank, generation=4) for rank in range(4))
    assert stripe.parity_bytes() <= 4 * max(SIZES) / 3
    assert not stripe.rebuilds(0, generation=5, also_lost=[1])
    stripe.servers[1].snapshot_stores[1].slots[0].file.write(b"rot", 6_000_000)
    assert not stripe.rebuilds(0, generation=5)


def test_a_node_of_an_earlier_generation_can_change_no_backup_or_snapshot_store():
    stripe = Stripe()
    stale = SnapshotClient(stripe.store_addresses[1], "secret", generation=1)
    assert stale.snapshot_store(1).slots[0].label()
    assert not stripe.rebuilds(0, generation=2)
    assert not stripe.send(0, generation=1)
    with pytest.raises(NodeUnreachable):
        stale.snapshot_store(1).clear()
    assert stripe.servers[1].snapshot_stores[1].slots[0].label()


def test_a_deposed_coordinator_cannot_renew_its_lease(tmp_path):
    run = RunDirectory(tmp_path)
    leases = DirectoryLeases(run.leases)
    job_record = JobRecord((("id", "a"),), "id", 0)
    first, second, rival = (
        Leader("job", term, Endpoint((host,), 1), "") for term, host in [(0, "a"), (1, "b"), (1, "c")]
    )
    assert leases.claim(Lease(first))
    assert leases.renew(Lease(first, 1, job_record=job_record))

    assert leases.claim(Lease(second)).job_record == job_record
    assert leases.claim(Lease(rival)) is None
    assert not leases.renew(Lease(first, 2, job_record=job_record))


def test_frames_have_a_limit_and_a_version():
    with pytest.raises(frames.HandshakeRefused, match="over the limit"):
        frames.body_length(frames.LENGTH.pack(frames.MAX_FRAME_BYTES + 1))
    with pytest.raises(frames.HandshakeRefused, match="use one samestep version"):
        frames.check_greeting(frames.MAGIC + bytes([frames.WIRE_VERSION + 1]))
