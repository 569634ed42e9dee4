"""Writes every rank's snapshot store, at one point, as one `torch.distributed.checkpoint`."""

import logging
import math
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from samestep._protocol.messages import Save
from samestep._snapshots import slots
from samestep._snapshots.checkpoints import folder
from samestep._snapshots.checkpoints.folder import RankImage, StoredTensor
from samestep._snapshots.checkpoints.names import read_names
from samestep._snapshots.files import SealedFile
from samestep._snapshots.replay_log import last_moment, read_snapshot
from samestep._snapshots.slots import Corrupt, Slot, SlotReader
from samestep._snapshots.store import CHECKPOINT_SLOT, CHECKPOINT_SNAPSHOT, SnapshotLabel, SnapshotStore, TensorRecord

_log = logging.getLogger(__name__)

Offsets = tuple[int, ...]


@dataclass
class _Piece:
    """One rank's tensor or shard, which is read from its slot when it is written."""

    rank: int
    slot: Slot
    stored: StoredTensor


class _SavePlanner(dcp.DefaultSavePlanner):
    """One process writes the shards of all ranks, and holds one of them at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._chunks: dict[tuple[str, Offsets], tuple[torch.Tensor | _Piece, Offsets]] = {}
        self._fetched = torch.empty(0)

    def add(self, key: str, tensor: torch.Tensor) -> None:
        self._chunks.setdefault((key, (0,) * tensor.dim()), (tensor, tuple(tensor.shape)))

    def add_piece(self, piece: _Piece, whole_shape: Offsets) -> None:
        self._chunks.setdefault((piece.stored.key, piece.stored.offsets), (piece, whole_shape))

    def add_aliases(self, aliases: dict[str, str]) -> None:
        """Writes each tied parameter under its other names too."""
        if not aliases:
            return
        for (key, offsets), chunk in list(self._chunks.items()):
            for alias, name in aliases.items():
                if name == key:
                    self._chunks.setdefault((alias, offsets), chunk)

    def create_local_plan(self) -> SavePlan:
        items = []
        for (key, offsets), (source, whole) in self._chunks.items():
            tensor = empty_tensor(source.stored.record, "meta") if isinstance(source, _Piece) else source
            chunk = ChunkStorageMetadata(torch.Size(offsets), tensor.shape)
            data = TensorWriteData(chunk, TensorProperties(dtype=tensor.dtype), torch.Size(whole))
            items.append(WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items, planner_data={key: _nesting(key) for key, _ in self._chunks})
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Any:
        source = self._chunks[write_item.index.fqn, tuple(write_item.index.offset or ())][0]
        if not isinstance(source, _Piece):
            return source
        self._fetched.untyped_storage().resize_(0)  # torch's writer keeps every tensor that it has written
        self._fetched = empty_tensor(source.stored.record, "cpu")
        # It is read into a copy, because a storage that NumPy has seen can't be freed early.
        scratch = torch.empty_like(self._fetched)
        slots.read(source.slot, source.stored.record, scratch)
        return self._fetched.copy_(scratch)


def empty_tensor(record: TensorRecord, device: str) -> torch.Tensor:
    return torch.empty(record.shape, dtype=getattr(torch, record.dtype), device=device)


def _nesting(key: str) -> tuple[str, ...]:
    """Splits a key so that torch's converters give {"model": {"layer.weight": ...}}."""
    return tuple(key.split(".", 1))


def save(request: Save, snapshot_stores: list[SnapshotStore], root: Path, staging: Path) -> Path:
    _log.info("saving step %d of %d ranks, at %s", request.steps, len(snapshot_stores), request.point)
    pieces: list[_Piece] = []

    @cache
    def shared_by(replicas: tuple[int, ...]) -> SlotReader:
        return SlotReader(found for replica in replicas if (found := _shared_slot(request, snapshot_stores[replica])))

    images = [
        _gather(request, snapshot_store, rank, shared_by, pieces) for rank, snapshot_store in enumerate(snapshot_stores)
    ]
    planner = _SavePlanner()
    by_name = defaultdict(list)
    for piece in pieces:
        if piece.stored.record.nbytes:
            by_name[piece.stored.record.name].append(piece)
    for same_name in by_name.values():
        _assign_keys(same_name, planner)
    for rank, image in enumerate(images):
        _add_readable_names(image, planner)
        planner.add(
            folder.rank_key(rank), torch.frombuffer(bytearray(msgspec.msgpack.encode(image)), dtype=torch.uint8)
        )
    draft = folder.new_draft(staging)
    try:
        dcp.save({}, storage_writer=dcp.FileSystemWriter(draft, per_thread_copy_ahead=0), planner=planner, no_dist=True)
        return folder.publish(draft, root, request.steps, len(snapshot_stores))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _gather(
    request: Save,
    snapshot_store: SnapshotStore,
    rank: int,
    shared_by: Callable[[tuple[int, ...]], SlotReader],
    pieces: list[_Piece],
) -> RankImage:
    """Returns the rank's image, and adds its tensors to `pieces`."""
    snapshot = _find_snapshot(request, snapshot_store)
    label = snapshot.label() if snapshot else None
    if not snapshot or not label or request.point not in label.points:
        raise Corrupt(f"rank {rank}'s state is no longer in memory")
    own = SlotReader(
        (snapshot_store.slots[index], found)
        for index, _ in label.slots
        if (found := snapshot_store.slots[index].label())
    )
    units = dict(own.units)
    for replicas, names in zip(label.replica_sets, msgspec.msgpack.decode(label.replica_units), strict=True):
        for name, with_state in names:
            slot, records, extras = shared_by(replicas).units[name]
            units[name] = (slot, records, extras) if with_state else (slot, records[:1], b"")
    found_records: list[tuple[Slot, TensorRecord]] = [(slot, r) for slot, records, _ in units.values() for r in records]
    mine = [_Piece(rank, slot, StoredTensor(record, "", ())) for slot, record in [*found_records, *own.loose.values()]]
    pieces += mine
    label = msgspec.structs.replace(label, committed=request.committed, steps=request.steps)
    extras_by_unit = {name: extras for name, (_, _, extras) in units.items() if extras}
    return RankImage(
        snapshot_store.setup_log(), snapshot.body(), label, [piece.stored for piece in mine], extras_by_unit
    )


def _find_snapshot(request: Save, snapshot_store: SnapshotStore) -> SealedFile[SnapshotLabel] | None:
    if request.is_background:
        return snapshot_store.snapshots[CHECKPOINT_SNAPSHOT]
    found = snapshot_store.find_snapshot(request.point)
    return found[0] if found else None


def _shared_slot(request: Save, snapshot_store: SnapshotStore) -> Any:
    if not request.is_background:
        return snapshot_store.find_whole_slot(request.committed)
    label = snapshot_store.slots[CHECKPOINT_SLOT].label()
    return (snapshot_store.slots[CHECKPOINT_SLOT], label) if label and label.point == request.point else None


def _assign_keys(pieces: list[_Piece], planner: _SavePlanner) -> None:
    """Shards that make up one tensor go under its name, once each. What differs by rank goes under the rank's."""

    def offsets_of(record: TensorRecord) -> Offsets:
        return tuple(record.shard[1]) if record.shard else (0,) * len(record.shape)

    def whole_of(record: TensorRecord) -> Offsets:
        return tuple(record.shard[0] if record.shard else record.shape)

    firsts: dict[Offsets, TensorRecord] = {}
    for piece in pieces:
        firsts.setdefault(offsets_of(piece.stored.record), piece.stored.record)
    layouts = {(whole_of(record), record.dtype) for record in firsts.values()}
    is_whole = len(layouts) == 1 and sum(math.prod(r.shape) for r in firsts.values()) == math.prod(min(layouts)[0])
    for piece in pieces:
        stored = piece.stored
        record = piece.stored.record
        first = firsts[offsets_of(record)]
        if is_whole and (first.checksum, first.shape, first.dtype) == (record.checksum, record.shape, record.dtype):
            stored.key = record.name
            stored.offsets = offsets_of(record)
            whole = whole_of(record)
        else:
            stored.key = f"rank{piece.rank}.{record.name}"
            stored.offsets = (0,) * len(record.shape)
            whole = tuple(record.shape)
        planner.add_piece(piece, whole)


def _add_readable_names(image: RankImage, planner: _SavePlanner) -> None:
    """Adds buffers and aliases for other tools, which expect a whole state_dict(). We never read these back."""
    buffers, aliases = read_names(last_moment(read_snapshot(image.snapshot)).own)
    for name, tensor in buffers.items():
        planner.add(name, tensor)
    planner.add_aliases(aliases)
