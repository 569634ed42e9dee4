"""Fills a rank's snapshot store on a new node: from its old node if that lives, else from the copies in its stripe.

The chunks of a backup stay with the rank's holder, from which the new worker fetches them.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress

import msgspec
import xxhash
from msgspec import structs

from samestep._protocol.cluster import Address
from samestep._snapshots.backups import wire
from samestep._snapshots.backups.remote import SnapshotClient
from samestep._snapshots.backups.wire import CHUNK_BYTES
from samestep._snapshots.files import BODY_START, File, Shrunk
from samestep._snapshots.store import CHECKPOINT_SLOT, CHECKPOINT_SNAPSHOT, SlotLabel, SnapshotLabel, SnapshotStore

_log = logging.getLogger(__name__)


def fill(
    snapshot_store: SnapshotStore,
    rank: int,
    workers: int,
    addresses: Mapping[int, Address],
    secret: str,
    generation: int,
    tick: Callable[[], None],
) -> int:
    """Returns the bytes copied. A file of which no copy is left stays empty. `addresses` is by node group."""
    with ExitStack() as stack:
        clients = {
            group: stack.enter_context(closing(SnapshotClient(address, secret, generation, tick)))
            for group, address in addresses.items()
        }
        if rank // workers in clients:
            _log.info("copying the snapshot store of rank %d from its old node", rank)
            _copy(clients[rank // workers].snapshot_store(rank), snapshot_store)
        else:
            _log.info("rebuilding the snapshot store of rank %d from node groups %s", rank, sorted(clients))
            _rebuild(snapshot_store, rank, clients.values())
    return sum(file.size() for file in snapshot_store.files)


def _copy(source: SnapshotStore, target: SnapshotStore) -> None:
    """The job may still be training. Then only the snapshots are of use, and all is copied again once it has halted."""
    _copy_bytes(source.setup_log_file, target.setup_log_file, 0, source.setup_log_file.size())
    for old, new in zip(source.snapshots[:CHECKPOINT_SNAPSHOT], target.snapshots, strict=False):
        new.unseal()
        with suppress(Shrunk):
            seal = old.sealed()
            if seal:
                _copy_bytes(old.file, new.file, BODY_START, seal.body_bytes)
                if old.sealed() == seal:
                    new.seal(msgspec.msgpack.decode(seal.label, type=SnapshotLabel), seal.body_bytes)
    labels = source.slot_labels()[:CHECKPOINT_SLOT]
    chunks = {(chunk.local, chunk.nbytes) for label in labels if label for chunk in label.chunks}
    for offset, nbytes in chunks:
        if offset is not None:
            _copy_bytes(source.local_arena, target.local_arena, offset, nbytes)
    for slot, label in zip(target.slots, labels, strict=False):
        slot.clear()
        if label:
            slot.relabel(label)


def _copy_bytes(old: File, new: File, start: int, count: int) -> None:
    buffer = memoryview(bytearray(min(count, CHUNK_BYTES)))
    for offset in range(start, start + count, CHUNK_BYTES):
        chunk = buffer[: start + count - offset]
        old.read_into(chunk, offset)
        new.write(chunk, offset)


def _rebuild(store: SnapshotStore, rank: int, clients: Iterable[SnapshotClient]) -> None:
    """Restores the newest copy of each file."""
    copies = [(client, copy) for client in clients for copy in client.ask(wire.ListCopies(rank)).copies]
    done: set[int] = set()
    for client, copy in sorted(copies, key=lambda pair: pair[1].version, reverse=True):
        if copy.file in done:
            continue
        data = bytearray(copy.count)
        client.ask(wire.ReadCopy(rank, copy.file), into=memoryview(data))
        if xxhash.xxh3_64_intdigest(copy.label + data) == copy.checksum:
            _restore(store, store.files[copy.file], copy.label, memoryview(data))
            done.add(copy.file)
        else:
            _log.info("the copy of file %d of rank %d does not match its checksum", copy.file, rank)


def _restore(store: SnapshotStore, file: File, label: bytes, data: memoryview) -> None:
    if file is store.setup_log_file:
        file.write(data, 0)
    for snapshot in store.snapshots:
        if snapshot.file is file:
            file.write(data, BODY_START)
            snapshot.seal(msgspec.msgpack.decode(label, type=SnapshotLabel), len(data))
    for slot in store.slots:
        if slot.file is file and label:
            found = msgspec.msgpack.decode(label, type=SlotLabel)
            if found.epoch is not None:  # else its chunks were lost with the node
                found.chunks = [structs.replace(chunk, local=None) for chunk in found.chunks]
                slot.relabel(found)
