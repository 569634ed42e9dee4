"""Fills a rank's snapshot store on a new node: from its old node if that lives, else from its backups."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress

import msgspec
import numpy as np
import xxhash

from samestep._protocol.cluster import Address
from samestep._snapshots.backups import wire
from samestep._snapshots.backups.remote import SnapshotClient
from samestep._snapshots.backups.wire import CHUNK_BYTES, Block, Share
from samestep._snapshots.files import BODY_START, File, Label, SealedFile, Shrunk, read
from samestep._snapshots.store import CHECKPOINT_SLOT, CHECKPOINT_SNAPSHOT, SlotLabel, SnapshotLabel, SnapshotStore

_log = logging.getLogger(__name__)


def fill(
    snapshot_store: SnapshotStore,
    rank: int,
    workers: int,
    addresses: Mapping[int, Address],
    secret: str,
    generation: int,
) -> int:
    """Returns the bytes copied. A file of which no backup is left stays empty. `addresses` is by node group."""
    with ExitStack() as stack:
        clients = {
            group: stack.enter_context(closing(SnapshotClient(address, secret, generation)))
            for group, address in addresses.items()
        }
        if rank // workers in clients:
            _log.info("copying the snapshot store of rank %d from its old node", rank)
            _copy(clients[rank // workers].snapshot_store(rank), snapshot_store)
        else:
            _log.info("rebuilding the snapshot store of rank %d from node groups %s", rank, sorted(clients))
            _Rebuild(snapshot_store, rank, workers, clients).run()
    return sum(file.size() for file in snapshot_store.files)


def _copy(source: SnapshotStore, target: SnapshotStore) -> None:
    """The job may still be training, so a file counts only if its seal is the same before and after the copy."""
    _copy_bytes(source.setup_log_file, target.setup_log_file, 0, source.setup_log_file.size())
    for old_snapshot, new_snapshot in zip(source.snapshots[:CHECKPOINT_SNAPSHOT], target.snapshots, strict=False):
        _copy_sealed(old_snapshot, new_snapshot)
    for old_slot, new_slot in zip(source.slots[:CHECKPOINT_SLOT], target.slots, strict=False):
        _copy_sealed(old_slot, new_slot)


def _copy_sealed(old: SealedFile[Label], new: SealedFile[Label]) -> None:
    new.unseal()
    with suppress(Shrunk):
        seal = old.sealed()
        if seal:
            _copy_bytes(old.file, new.file, BODY_START, seal.body_bytes)
            label = old.label()
            if label and old.sealed() == seal:
                new.seal(label, seal.body_bytes)


def _copy_bytes(old: File, new: File, start: int, count: int) -> None:
    buffer = memoryview(bytearray(min(count, CHUNK_BYTES)))
    for offset in range(start, start + count, CHUNK_BYTES):
        chunk = buffer[: start + count - offset]
        old.read_into(chunk, offset)
        new.write(chunk, offset)


class _Rebuild:
    """Restores the newest version of each file that the other nodes' backups can give, and checks its checksums."""

    def __init__(
        self, snapshot_store: SnapshotStore, rank: int, workers: int, clients: Mapping[int, SnapshotClient]
    ) -> None:
        self._snapshot_store = snapshot_store
        self._rank = rank
        self._workers = workers
        self._clients = clients

    def run(self) -> None:
        listings = [(site, site.ask(wire.ListBackups(self._rank))) for site in self._clients.values()]
        self._restore_copies(listings)
        self._restore_slots(listings)

    def _restore_copies(self, listings: list[tuple[SnapshotClient, wire.Answer]]) -> None:
        copies = [(site, copy) for site, listing in listings for copy in listing.copies]
        done: set[int] = set()
        for site, copy in sorted(copies, key=lambda pair: (pair[1].point, pair[1].count), reverse=True):
            if copy.index not in done and self._restore_copy(site, copy):
                done.add(copy.index)

    def _restore_slots(self, listings: list[tuple[SnapshotClient, wire.Answer]]) -> None:
        versions: dict[tuple[int, bytes], list[tuple[SnapshotClient, Block, Share]]] = defaultdict(list)
        found = [(site, block, self._share_in(block)) for site, listing in listings for block in listing.blocks]
        for site, block, share in sorted(found, key=lambda item: (item[2].point, item[1].generation), reverse=True):
            versions[share.index, share.label].append((site, block, share))
        for (index, label), segments in versions.items():
            if not self._snapshot_store.slots[index].sealed():
                self._restore_slot(
                    self._snapshot_store.slots[index], msgspec.msgpack.decode(label, type=SlotLabel), segments
                )

    def _share_in(self, block: Block) -> Share:
        return next(share for share in block.shares if share.rank == self._rank)

    def _restore_copy(self, site: SnapshotClient, copy: wire.Copy) -> bool:
        data = bytearray(copy.count)
        site.ask(wire.ReadCopy(self._rank, copy.index), into=memoryview(data))
        if xxhash.xxh3_64_intdigest(copy.label + data) != copy.checksum:
            _log.info("copy %d of rank %d does not match its checksum", copy.index, self._rank)
            return False
        if copy.index == wire.SETUP_LOG:
            self._snapshot_store.setup_log_file.write(memoryview(data), 0)
        else:
            snapshot = self._snapshot_store.snapshots[copy.index]
            snapshot.file.write(memoryview(data), BODY_START)
            snapshot.seal(msgspec.msgpack.decode(copy.label, type=SnapshotLabel), len(data))
        return True

    def _restore_slot(
        self, slot: SealedFile[SlotLabel], label: SlotLabel, segments: list[tuple[SnapshotClient, Block, Share]]
    ) -> None:
        filled: dict[int, int] = {}
        for site, block, share in segments:
            if share.offset not in filled and self._restore_segment(slot.file, site, block, share):
                filled[share.offset] = share.count
        body_bytes = sum(record.nbytes for record in label.records)
        if sum(filled.values()) == body_bytes and _matches_checksums(slot.file, label):
            slot.seal(label, body_bytes)
        else:
            _log.info("the slot of rank %d at %s can't be rebuilt", self._rank, label.point)
            slot.clear()

    def _restore_segment(self, file: File, site: SnapshotClient, block: Block, lost: Share) -> bool:
        others = []
        for share in block.shares:
            if share is not lost and share.applied:
                owner = self._clients.get(share.rank // self._workers)
                if owner is None:
                    return False  # two losses in one stripe
                slot = owner.snapshot_store(share.rank).slots[share.index]
                seal = slot.sealed()
                if seal is None or seal.label != share.label:
                    return False  # its part of the parity is gone too
                others.append((slot.file, share))
        for offset in range(0, lost.count, CHUNK_BYTES):
            data = np.empty(min(CHUNK_BYTES, lost.count - offset), np.uint8)
            site.ask(wire.ReadParity(block.number, offset, len(data)), into=data.data)
            for other_file, share in others:
                other = np.empty(max(0, min(len(data), share.applied - offset)), np.uint8)
                other_file.read_into(other.data, BODY_START + share.offset + offset)
                data[: len(other)] ^= other
            file.write(data.data, BODY_START + lost.offset + offset)
        return True


def _matches_checksums(file: File, label: SlotLabel) -> bool:
    for record in label.records:
        checksum = xxhash.xxh3_64()
        end = record.offset + record.nbytes
        for offset in range(record.offset, end, CHUNK_BYTES):
            checksum.update(read(file, min(CHUNK_BYTES, end - offset), offset))
        if checksum.intdigest() != record.checksum:
            return False
    return True
