"""One node's part of a save: a file for each rank, with its own state and its share of what its replicas have."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import msgspec

from samestep._protocol.messages import Save
from samestep._protocol.points import Spans, ranks_in, to_spans
from samestep._snapshots.checkpoints import folder
from samestep._snapshots.checkpoints.chunks import DataFile, WrittenChunks, bytes_of
from samestep._snapshots.checkpoints.directory import CheckpointDirectory, open_directory
from samestep._snapshots.checkpoints.donors import DonorClient
from samestep._snapshots.checkpoints.folder import RankImage, SharedState, StoredUnit
from samestep._snapshots.checkpoints.names import read_names
from samestep._snapshots.checkpoints.parts import PartContext, PartWritten, SharedUnit, Surveyed, WritePart, WrittenRank
from samestep._snapshots.checkpoints.slot_bytes import Pieces, read_record
from samestep._snapshots.files import SealedFile
from samestep._snapshots.replay_log import last_moment, read_snapshot
from samestep._snapshots.slots import Corrupt, SlotReader
from samestep._snapshots.store import CHECKPOINT_SLOT, CHECKPOINT_SNAPSHOT, SnapshotLabel, SnapshotStore, TensorRecord
from samestep._snapshots.tensor_records import Entry, describe


@dataclass
class UnitSource:
    """A unit whose bytes are read only when they are iterated over."""

    tensors: list[tuple[TensorRecord, Pieces]]
    extras: bytes


def units_in(reader: SlotReader) -> dict[str, UnitSource]:
    return {
        name: UnitSource([(record, read_record(slot, record)) for record in records], extras)
        for name, (slot, records, extras) in reader.units.items()
    }


@contextmanager
def open_shared(context: PartContext, request: Save, rank: int, names: list[str]) -> Iterator[dict[str, UnitSource]]:
    """The replicated units that a rank can give: from its live worker, or else from its snapshot store."""
    address = next((donor.address for donor in request.donors if donor.rank == rank and donor.is_live), None)
    if address:
        with closing(DonorClient(address, context.secret)) as donor:
            yield {
                name: UnitSource([(r, donor.read(r, index)) for index, r in enumerate(header.records)], header.extras)
                for name, header in donor.describe(names).items()
            }
        return
    with context.connect(request, rank // context.workers) as client:
        store = client.snapshot_store(rank)
        if request.is_background:
            yield units_in(_own_slots(store, _find_snapshot(request, store, rank)[1], rank))
        else:
            yield units_in(SlotReader(filter(None, [store.find_whole_slot(request.committed)])))


def _find_snapshot(request: Save, store: SnapshotStore, rank: int) -> tuple[SealedFile[SnapshotLabel], SnapshotLabel]:
    if request.is_background:
        snapshot = store.snapshots[CHECKPOINT_SNAPSHOT]
        label = snapshot.label()
        found = (snapshot, label) if label and request.point in label.points else None
    else:
        found = store.find_snapshot(request.point)
    if found is None:
        raise Corrupt(f"rank {rank}'s state is no longer in memory")
    return found


def _own_slots(store: SnapshotStore, label: SnapshotLabel, rank: int) -> SlotReader:
    found = []
    for index, point in label.slots:
        slot_label = store.slots[index].label()
        if slot_label is None or slot_label.point != point:
            raise Corrupt(f"rank {rank}'s state is no longer in memory")
        found.append((store.slots[index], slot_label))
    return SlotReader(found)


def survey(context: PartContext, group: int, request: Save) -> Surveyed:
    units: dict[Spans, dict[str, bool]] = {}
    with context.connect(request, group) as client:
        for rank in context.ranks_of(group):
            _, label = _find_snapshot(request, client.snapshot_store(rank), rank)
            for replicas, names in folder.replicated_units(label):
                units.setdefault(to_spans(replicas), {}).update(names)
            context.tick()
    return Surveyed(list(units.items()))


def write_part(context: PartContext, group: int, order: WritePart) -> PartWritten:
    directory = open_directory(context.places[order.request.place])
    if not directory.exists(order.mark):
        raise FileNotFoundError(f"{directory.describe(order.draft)} is gone")
    written: WrittenChunks = {}
    ranks = context.for_each_rank(group, lambda rank: _write_rank(context, order, directory, rank, written))
    free_staged(context, group, order.request)
    return PartWritten(ranks)


def free_staged(context: PartContext, group: int, request: Save) -> None:
    if not request.is_background:
        return
    with suppress(OSError), context.connect(request, group) as client:
        for rank in context.ranks_of(group):
            slot = client.snapshot_store(rank).slots[CHECKPOINT_SLOT]
            label = slot.label()
            if label and label.point == request.point:
                slot.clear()


def _write_rank(
    context: PartContext, order: WritePart, directory: CheckpointDirectory, rank: int, written: WrittenChunks
) -> WrittenRank:
    request = order.request
    with (
        context.connect(request, rank // context.workers) as client,
        DataFile.create(directory, order.draft, f"__{rank}_0.distcp", context.tick) as file,
    ):
        image = _write_own_state(request, client.snapshot_store(rank), rank, file, written)
        shared = [
            (replicas, _write_share(context, request, rank, units, file, written))
            for replicas, units in order.shared
            if rank in ranks_in(replicas)
        ]
        stored_image = file.add_bytes(folder.rank_key(rank), msgspec.msgpack.encode(image))
        small_buffers, aliases = read_names(last_moment(read_snapshot(image.snapshot)).own)
        buffers = [
            file.add_tensor(describe(Entry(name, "", tensor)), [bytes_of(tensor)], written)
            for name, tensor in small_buffers.items()
            if tensor.numel()
        ]
    return WrittenRank(rank, file.name, file.fingerprint, stored_image, image.tensors, shared, buffers, aliases)


def _write_own_state(
    request: Save, store: SnapshotStore, rank: int, file: DataFile, written: WrittenChunks
) -> RankImage:
    snapshot, label = _find_snapshot(request, store, rank)
    body = snapshot.body()
    reader = _own_slots(store, label, rank)
    replicated = {name for _, names in folder.replicated_units(label) for name in names}
    units = {name: unit for name, unit in units_in(reader).items() if name not in replicated}
    sources = [source for unit in units.values() for source in unit.tensors]
    sources += [(record, read_record(slot, record)) for slot, record in reader.loose.values()]
    return RankImage(
        store.setup_log(),
        body,
        msgspec.structs.replace(label, committed=request.committed, steps=request.steps),
        [file.add_tensor(record, pieces, written) for record, pieces in sources],
        {name: unit.extras for name, unit in units.items() if unit.extras},
    )


def _write_share(
    context: PartContext, request: Save, rank: int, units: list[SharedUnit], file: DataFile, written: WrittenChunks
) -> SharedState:
    wanted = {unit.name: unit.with_state for unit in units if unit.writer in (rank, None)}
    if not wanted:
        return {}
    share = {}
    with open_shared(context, request, rank, list(wanted)) as sources:
        for name, source in sources.items():
            if name in wanted:
                tensors = source.tensors if wanted[name] else source.tensors[:1]  # a ZeRO owner has more
                stored = [file.add_tensor(record, pieces, written) for record, pieces in tensors]
                share[name] = StoredUnit(stored, source.extras if wanted[name] else b"")
    return share
