"""Backups and recovery copies over real sockets and gloo, with threads for processes; and the fences."""

import asyncio
import os
import threading
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import pytest

from samestep._agent import adoption
from samestep._agent.cluster.leases import DirectoryLeases
from samestep._agent.exchange import AddressExchange
from samestep._protocol import messages as m
from samestep._protocol.cluster import Endpoint, JobRecord, Leader, Lease, Routes
from samestep._protocol.points import Phase, Point
from samestep._rundir.run_directory import RunDirectory
from samestep._snapshots import slots
from samestep._snapshots.arena import Arena
from samestep._snapshots.backups.rebuilding import fill
from samestep._snapshots.backups.remote import NodeUnreachable, SnapshotClient
from samestep._snapshots.backups.sending import Sender
from samestep._snapshots.backups.server import SnapshotServer
from samestep._snapshots.files import read
from samestep._snapshots.store import BACKUP_SLOTS, SPILL_SLOT, SnapshotStore, backup_index
from samestep._transport import addresses, frames, streams
from samestep._worker.protection import sections_of, size_of
from samestep._worker.state.bulk import fill_units
from samestep._worker.transfers.channel import ChannelBroken, Context
from samestep._worker.transfers.client import Client, copy_live_units
from samestep._worker.transfers.server import TransferServer
from tests.unit.small_models import CPU, Model, blank, slot_writer, snapshot

SECRET = "secret"
POINT = Point(3, Phase.ENTRY)
BACKUP = backup_index(Phase.ENTRY, 1)


@pytest.fixture(scope="module")
def routes():
    """With the address exchange that an agent would have."""
    listener = addresses.bind(addresses.LOOPBACK)
    address = listener.getsockname()
    loop = asyncio.new_event_loop()
    listening = streams.listen(listener, SECRET, m.PostAddress | m.FetchAddresses, AddressExchange().serve)
    server = loop.run_until_complete(listening)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield Routes(addresses.LOOPBACK, False, address, address)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    server.close()
    loop.close()


class Peer:
    """A worker in generation 1, as a holder or a donor."""

    def __init__(self, routes, model=None):
        self.routes = routes
        self.store = SnapshotStore.create(1)
        self.chunks_moved = 0  # by its clients
        self.pool = SimpleNamespace(generation=1, newest_generation=1, is_aborted=False, call_on_abort=lambda _: None)
        context = Context(SECRET, lambda: routes, True, lambda: False, lambda: None)
        self.server = TransferServer(addresses.LOOPBACK, context, self.pool, self.store, lambda: model.registry.units)
        self.address = (addresses.LOOPBACK, self.server.port)

    def tick(self):
        self.chunks_moved += 1

    def context(self, secret=SECRET):
        return Context(secret, lambda: self.routes, True, lambda: False, self.tick)

    def connect(self, backs_up_in=None):
        return Client(self.context(), lambda: self.address, backs_up_in)

    def close(self):
        self.server.end_transfers()


def test_a_copy_from_a_replica_is_in_place_and_needs_the_secret(routes):
    donor = Model(1024, layers=1, seed=1)
    taker = Model(1024, layers=1, seed=2)
    places = [entry.tensor.data_ptr() for entry in taker.entries]
    with closing(Peer(routes, donor)) as peer:
        with pytest.raises(ChannelBroken, match="another secret"):
            copy_live_units(peer.context("guess"), peer.address, taker.units)
        tracemalloc.start()
        copied_bytes = copy_live_units(peer.context(), peer.address, taker.units)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert taker.digest() == donor.digest()
    assert places == [entry.tensor.data_ptr() for entry in taker.entries]
    assert copied_bytes == size_of(donor.entries) > 10 * peak_bytes
    assert peer.chunks_moved > 1, "each chunk is a sign of progress"


def test_a_holder_gets_frozen_weights_once_and_gives_back_only_what_is_sound(routes):
    model = Model(512, layers=3, frozen=2)
    taker = Model(512, layers=3, frozen=2, seed=2)
    with closing(Peer(routes)) as holder:
        client = holder.connect(backs_up_in=1)
        writer = slot_writer(SnapshotStore.create(0), holder=client)
        first = writer.write_backup(blank(POINT), sections_of(model.units), None)
        writer.seal(BACKUP, first)
        assert holder.chunks_moved == len(first.chunks)
        model.train()
        second = writer.write_backup(blank(POINT), sections_of(model.units), None)
        client.channel.close()
        fresh = set(second.chunks) - set(first.chunks)
        assert holder.chunks_moved == len(first.chunks) + len(fresh)
        assert sum(chunk.nbytes for chunk in fresh) == model.trained_bytes
        assert second.epoch == holder.store.holdings().held_epoch == 1

        def restore():
            client = holder.connect()
            with closing(client.channel), closing(slots.SlotReader([client.open_held(second)])) as reader:
                fill_units(reader, taker.registry.units)

        restore()
        assert taker.digest() == model.digest()
        holder.store.held_arena.write(b"rot", second.chunks[-1].held)
        with pytest.raises(slots.Corrupt):
            restore()


def test_a_holder_gives_back_the_memory_of_a_second_whole_backup(routes):
    model = Model(512, layers=16)
    taker = Model(512, layers=16, seed=2)
    with closing(Peer(routes)) as holder:
        client = holder.connect(backs_up_in=1)
        writer = slot_writer(SnapshotStore.create(0), holder=client)
        shares = []
        for call in range(5):
            model.train()
            index = BACKUP_SLOTS[call % 2]
            arguments = blank(Point(call, Phase.ENTRY)), sections_of(model.units), None
            if call < 2:
                label = writer.write_backup(*arguments)
            else:
                label = writer.write_backup_in_place(index, *arguments, lambda: True)
            writer.seal(index, label)
            writer.clear(BACKUP_SLOTS[1 - call % 2])
            shares.append(os.fstat(holder.store.held_arena.fd).st_blocks * 512 / label.nbytes)
        with closing(client.channel), closing(slots.SlotReader([client.open_held(label)])) as reader:
            fill_units(reader, taker.registry.units)
    assert shares[1] >= 2 and max(shares[3:]) < 1.2
    assert taker.digest() == model.digest()


def test_a_holder_takes_no_backup_of_an_earlier_generation(routes):
    with closing(Peer(routes)) as holder:
        client = holder.connect(backs_up_in=0)
        with closing(client.channel), pytest.raises(ChannelBroken):
            client.await_open()
    assert holder.store.held_epoch.label() is None


class Stripe:
    """Three agents. Rank 0 has a snapshot, a backup that rank 1 holds under epoch 1, and perhaps a spill."""

    def __init__(self):
        listeners = [addresses.bind(addresses.LOOPBACK) for _ in range(3)]
        self.servers = [SnapshotServer(listener, SECRET) for listener in listeners]
        self.addresses = [listener.getsockname() for listener in listeners]
        self.stores = [SnapshotStore.create(rank) for rank in range(3)]
        for rank, server in enumerate(self.servers):
            server.serve({rank: self.stores[rank]})
        self.model = Model(512, layers=2)
        arena = Arena(self.stores[1].held_arena)
        arena.channel = SimpleNamespace(device=CPU)
        arena.await_open = lambda: SimpleNamespace(epoch=1)
        self.writer = slot_writer(self.stores[0], holder=arena)
        self.writer.seal(BACKUP, self.writer.write_backup(blank(POINT), sections_of(self.model.units), None))
        self.write_snapshot(b"first")
        self.stores[0].extend_setup_log([b"set-up"])

    def write_snapshot(self, body):
        self.stores[0].snapshots[1].seal(snapshot(POINT, (BACKUP, POINT)), len(body), body)

    def send(self, generation, mates=(1, 2)):
        sender = Sender(self.stores[0], 0, [self.addresses[mate] for mate in mates], SECRET, generation)
        sender.offer_snapshot(1)
        sender.offer_slot(self.stores[0].slots[BACKUP])
        has_arrived = sender.flush()
        sender.abort()
        return has_arrived

    def fill(self, generation, groups):
        store = SnapshotStore.create(0)
        fill(store, 0, 1, {group: self.addresses[group] for group in groups}, SECRET, generation, lambda: None)
        return store


def test_a_lost_store_is_rebuilt_from_the_newest_sound_copy_and_its_holder():
    stripe = Stripe()
    assert stripe.send(generation=1)
    stripe.write_snapshot(b"later")
    assert stripe.send(generation=2, mates=[2]), "a later generation gets only this far"
    assert stripe.fill(3, groups=[1]).snapshots[1].body() == b"first"
    store = stripe.fill(3, groups=[1, 2])
    assert (store.snapshots[1].body(), store.setup_log()) == (b"later", [b"set-up"])
    assert [(one.point, one.held_epoch) for one in store.holdings().points] == [(POINT, 1)]

    taker = Model(512, layers=2, seed=2)
    label = store.slots[BACKUP].label()
    with closing(SnapshotClient(stripe.addresses[1], SECRET, 3)) as client:
        fetch = slots.from_arena(Arena(client.snapshot_store(1).held_arena), label, is_held=True)
        fill_units(slots.SlotReader([slots.Slot(label, fetch, CPU)]), taker.registry.units)
    assert taker.digest() == stripe.model.digest()

    backups = stripe.servers[2].backups
    for copy in backups.list_copies(0):
        backups.keep(3, copy, bytes(copy.count))
    assert stripe.fill(3, groups=[1, 2]).snapshots[1].body() == b"first"


def test_a_move_copies_the_local_chunks_and_tells_of_its_progress(monkeypatch):
    stripe = Stripe()
    spill = stripe.writer.write_here(blank(POINT), sections_of(stripe.model.units), None)
    stripe.writer.seal(SPILL_SLOT, spill)
    store = SnapshotStore.create(0)
    monkeypatch.setattr(adoption, "_REPORT_EVERY_S", 0)
    moves = []

    async def adopt():
        done = asyncio.get_running_loop().create_future()
        order = m.Adopt(1, 0, {0: stripe.addresses[0]})
        adoption.adopt(order, {0: store}, SECRET, lambda: moves.append(True), done.set_result)
        return await done

    (holdings,) = asyncio.run(adopt()).holdings
    assert [(one.point, one.held_epoch) for one in holdings.points] == [(POINT, None)]
    assert len(moves) >= len(spill.chunks) > 1
    for chunk in spill.chunks:
        old, new = (read(one.local_arena, chunk.nbytes, chunk.local) for one in (stripe.stores[0], store))
        assert old == new


def test_a_node_of_an_earlier_generation_can_change_no_backup_or_snapshot_store():
    stripe = Stripe()
    stripe.stores[1].held_epoch.relabel(1)
    with closing(SnapshotClient(stripe.addresses[1], SECRET, generation=1)) as stale:
        assert stale.snapshot_store(1).held_epoch.label() == 1
        assert not stripe.fill(2, groups=[1, 2]).holdings().points
        assert not stripe.send(generation=1)
        with pytest.raises(NodeUnreachable):
            stale.snapshot_store(1).clear()
    assert stripe.stores[1].held_epoch.label() == 1
    assert not stripe.fill(2, groups=[1, 2]).holdings().points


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
