"""One node's part of a save: a file for each rank, with its own state and its share of what its replicas have."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

import msgspec

from samestep._protocol.cluster import Address
from samestep._protocol.messages import Save
from samestep._protocol.points import Phase, Spans, ranks_in, to_spans
from samestep._snapshots.checkpoints import folder
from samestep._snapshots.checkpoints.chunks import DataFile, WrittenChunks, bytes_of
from samestep._snapshots.checkpoints.directory import CheckpointDirectory, open_directory
from samestep._snapshots.checkpoints.donors import DonorClient
from samestep._snapshots.checkpoints.folder import RankImage, SharedState, StoredUnit
from samestep._snapshots.checkpoints.names import read_names
from samestep._snapshots.checkpoints.parts import PartContext, PartWritten, SharedUnit, Surveyed, WritePart, WrittenRank
from samestep._snapshots.checkpoints.slot_bytes import Pieces, open_slot, read_record
from samestep._snapshots.files import SealedFile
from samestep._snapshots.replay_log import last_moment, read_snapshot
from samestep._snapshots.slots import Corrupt, Slot, SlotReader
from samestep._snapshots.store import (
    CHECKPOINT_SLOT,
    CHECKPOINT_SNAPSHOT,
    SlotLabel,
    SnapshotLabel,
    SnapshotStore,
    Sources,
    TensorRecord,
    find_loose_sources,
    find_sources,
)
from samestep._snapshots.tensor_records import GRADIENT, Entry, describe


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


def _live_address(request: Save, rank: int) -> Address | None:
    return next((donor.address for donor in request.donors if donor.rank == rank and donor.is_live), None)


@contextmanager
def _open_live(context: PartContext, address: Address) -> Iterator[dict[str, UnitSource]]:
    with closing(DonorClient(address, context.secret)) as donor:
        yield {
            name: UnitSource([(r, donor.read(r, index)) for index, r in enumerate(header.records)], header.extras)
            for name, header in donor.describe().items()
        }


@contextmanager
def _open_slots(context: PartContext, request: Save, rank: int, labels: list[SlotLabel]) -> Iterator[SlotReader]:
    """A backup's chunks are read from the node of the rank's holder."""
    with ExitStack() as stack:

        def open_one(label: SlotLabel) -> Slot:
            owner = rank if label.is_local else context.holder_of(request, rank)
            assert owner is not None
            store = stack.enter_context(context.connect(request, owner // context.workers)).snapshot_store(owner)
            return open_slot(store.local_arena if label.is_local else store.held_arena, label)

        yield SlotReader(map(open_one, labels))


@contextmanager
def open_shared(context: PartContext, request: Save, rank: int) -> Iterator[dict[str, UnitSource]]:
    """The replicated units that a rank can give: from its live worker, or else from its snapshot store."""
    address = _live_address(request, rank)
    if address:
        with _open_live(context, address) as units:
            yield units
        return
    with context.connect(request, rank // context.workers) as client:
        store = client.snapshot_store(rank)
        if request.is_background:
            sources = find_sources(_find_snapshot(request, store, rank)[1], store.slot_labels())
            labels = sources.labels if sources else []
        else:
            labels = list(filter(None, [store.find_whole_slot(request.committed)]))
    with _open_slots(context, request, rank, labels) as reader:
        yield units_in(reader)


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
        image = _write_own_state(context, request, client.snapshot_store(rank), rank, file, written)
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
    context: PartContext, request: Save, store: SnapshotStore, rank: int, file: DataFile, written: WrittenChunks
) -> RankImage:
    snapshot, label = _find_snapshot(request, store, rank)
    body = snapshot.body()
    slots = store.slot_labels()
    sources = find_sources(label, slots)
    is_at_entry = label.points[0].phase == Phase.ENTRY
    address = _live_address(request, rank)
    # At an entry the worker has just what the backup has, and is nearer. After a commit it may have gone on.
    if address and (is_at_entry or sources is None or not _is_still_held(context, request, rank, sources)):
        sources = find_loose_sources(label, slots)
    else:
        address = None
    if sources is None:
        raise Corrupt(f"rank {rank}'s state is no longer in memory")
    replicated = {name for _, names in folder.replicated_units(label) for name in names}
    with ExitStack() as stack:
        reader = stack.enter_context(_open_slots(context, request, rank, sources.labels))
        found = stack.enter_context(_open_live(context, address)) if address else units_in(reader)
        units = {name: unit for name, unit in found.items() if name not in replicated}
        updated = [] if is_at_entry else sorted(units if address else units.keys() & sources.updated_units)
        reader.leave_out(name + GRADIENT for name in updated)
        contents = [source for unit in units.values() for source in unit.tensors]
        contents += [(record, read_record(slot, record)) for slot, record in reader.loose.values()]
        return RankImage(
            store.setup_log(),
            body,
            msgspec.structs.replace(label, committed=request.committed, steps=request.steps),
            [file.add_tensor(record, pieces, written) for record, pieces in contents],
            {name: unit.extras for name, unit in units.items() if unit.extras},
            updated,
        )


def _is_still_held(context: PartContext, request: Save, rank: int, sources: Sources) -> bool:
    holder = context.holder_of(request, rank)
    if holder is None or sources.epoch is None:
        return True
    with context.connect(request, holder // context.workers) as client:
        return client.snapshot_store(holder).held_epoch.label() == sources.epoch


def _write_share(
    context: PartContext, request: Save, rank: int, units: list[SharedUnit], file: DataFile, written: WrittenChunks
) -> SharedState:
    wanted = {unit.name: unit.with_state for unit in units if unit.writer in (rank, None)}
    if not wanted:
        return {}
    share = {}
    with open_shared(context, request, rank) as sources:
        for name, source in sources.items():
            if name in wanted:
                tensors = source.tensors if wanted[name] else source.tensors[:1]  # a ZeRO owner has more
                stored = [file.add_tensor(record, pieces, written) for record, pieces in tensors]
                share[name] = StoredUnit(stored, source.extras if wanted[name] else b"")
    return share
