"""Fills every rank's snapshot store from the newest checkpoint that is whole."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem

from samestep._protocol.messages import Loaded
from samestep._snapshots import slots, tensors
from samestep._snapshots.checkpoints import folder
from samestep._snapshots.checkpoints.folder import RankImage, StoredTensor
from samestep._snapshots.checkpoints.save import empty_tensor
from samestep._snapshots.files import BODY_START
from samestep._snapshots.store import SlotLabel, SnapshotStore, TensorRecord, slot_index, snapshot_index
from samestep._snapshots.tensor_records import blank_record

_log = logging.getLogger(__name__)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Reads chunks exactly as they were written, and passes each to `take`."""

    def __init__(self, wanted: list[StoredTensor], take: Callable[[TensorRecord, torch.Tensor], None]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._wanted = wanted
        self._take = take

    def create_local_plan(self) -> LoadPlan:
        items = []
        for index, stored in enumerate(self._wanted):
            origin = torch.Size([0] * len(stored.record.shape))
            shape = torch.Size(stored.record.shape)
            target = MetadataIndex(str(index))
            source = MetadataIndex(stored.key, tuple(stored.offsets))
            items.append(ReadItem(LoadItemType.TENSOR, target, origin, source, origin, shape))
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        return empty_tensor(self._wanted[int(read_item.dest_index.fqn)].record, "cpu")

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        self._take(self._wanted[int(read_item.dest_index.fqn)].record, tensor)


def load_newest(generation: int, snapshot_stores: list[SnapshotStore], root: Path) -> Loaded:
    refusals = []
    for path in folder.newest_first(root):
        try:
            folder.verify(path, len(snapshot_stores))
        except folder.UnusableCheckpoint as reason:
            _log.info("the checkpoint %s is refused: %s", path, reason)
            refusals.append(f"the checkpoint {path} is refused: {reason}")
            continue
        _log.info("loading the checkpoint %s for %d ranks", path, len(snapshot_stores))
        for rank, snapshot_store in enumerate(snapshot_stores):
            _fill(snapshot_store, _read_image(path, rank), path)
        return Loaded(
            generation,
            tuple(snapshot_store.holdings() for snapshot_store in snapshot_stores),
            tuple(refusals),
            str(path),
        )
    return Loaded(generation, None, tuple(refusals))


def _read(path: Path, wanted: list[StoredTensor], take: Callable[[TensorRecord, torch.Tensor], None]) -> None:
    dcp.load({}, storage_reader=dcp.FileSystemReader(path), planner=_LoadPlanner(wanted, take), no_dist=True)


def _read_image(path: Path, rank: int) -> RankImage:
    metadata: Any = dcp.FileSystemReader(path).read_metadata().state_dict_metadata[folder.rank_key(rank)]
    wanted = StoredTensor(blank_record("uint8", tuple(metadata.size), False), folder.rank_key(rank), (0,))
    found = []
    _read(path, [wanted], lambda _, tensor: found.append(tensor))
    return msgspec.msgpack.decode(found[0].numpy().data, type=RankImage)


def _fill(snapshot_store: SnapshotStore, image: RankImage, path: Path) -> None:
    label = image.label
    point = image.label.points[0]
    index = slot_index(point.phase, label.turn)
    slot = snapshot_store.slots[index]
    offset = BODY_START
    snapshot_store.clear()
    for stored in image.tensors:
        stored.record.offset = offset
        offset += stored.record.nbytes

    def store(record: TensorRecord, tensor: torch.Tensor) -> None:
        at = record.offset
        for chunk in tensors.read_chunks(tensor):
            slot.file.write(chunk, at)
            at += len(chunk)

    _read(path, [stored for stored in image.tensors if stored.record.nbytes], store)
    whole_after = label.committed  # so each rank is a donor to its replicas, and to itself
    slots.seal(slot, SlotLabel(point, whole_after, [stored.record for stored in image.tensors], image.extras))
    snapshot_store.extend_setup_log(image.setup_log)
    snapshot = snapshot_store.snapshots[snapshot_index(point.phase, label.turn)]
    snapshot.file.write(image.snapshot, BODY_START)
    snapshot.seal(msgspec.structs.replace(label, slots=((index, point),)), len(image.snapshot))
