"""Gives the chunks that the nodes wrote their keys, in `torch.distributed.checkpoint`'s metadata."""

import math
from collections import defaultdict

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from samestep._compat.dcp import DCP_VERSION, storage_info
from samestep._snapshots.checkpoints.chunks import Shape, Tick, boxes
from samestep._snapshots.checkpoints.folder import StoredTensor
from samestep._snapshots.checkpoints.parts import WrittenRank
from samestep._snapshots.store import TensorRecord

_Placed = dict[Shape, StoredTensor]  # by offsets in the whole tensor


def _offsets_of(record: TensorRecord) -> Shape:
    return tuple(record.shard[1]) if record.shard else (0,) * len(record.shape)


def _whole_of(record: TensorRecord) -> Shape:
    return tuple(record.shard[0] if record.shard else record.shape)


def build_metadata(ranks: list[WrittenRank], tick: Tick) -> Metadata:
    by_name = defaultdict(list)
    for written in ranks:
        shared = [stored for _, units in written.shared for unit in units.values() for stored in unit.tensors]
        for stored in (*written.tensors, *shared, written.image):
            if stored.record.nbytes:
                by_name[stored.record.name].append((written.rank, stored))
    keys: dict[str, tuple[Shape, _Placed]] = {}
    for same_name in by_name.values():
        _assign_keys(same_name, keys)
        tick()
    for written in ranks:
        for stored in written.buffers:
            keys.setdefault(stored.record.name, _alone(stored))
        for alias, name in written.aliases.items():
            if name in keys:
                keys.setdefault(alias, keys[name])
    # torch's converters nest the keys by `planner_data`, which gives {"model": {"layer.weight": ...}}.
    nesting = {key: tuple(key.split(".", 1)) for key in keys}
    metadata = Metadata({}, nesting, storage_data={}, storage_meta=StorageMeta(), version=DCP_VERSION)
    for key, (whole, placed) in keys.items():
        _add_key(metadata, key, whole, placed)
        tick()
    return metadata


def _alone(stored: StoredTensor) -> tuple[Shape, _Placed]:
    return tuple(stored.record.shape), {(0,) * len(stored.record.shape): stored}


def _assign_keys(same_name: list[tuple[int, StoredTensor]], keys: dict[str, tuple[Shape, _Placed]]) -> None:
    """Shards that make up one tensor go under its name, once each. What differs by rank goes under the rank's."""
    firsts: _Placed = {}
    for _, stored in same_name:
        firsts.setdefault(_offsets_of(stored.record), stored)
    records = [stored.record for stored in firsts.values()]
    whole = _whole_of(records[0])
    layouts = {(_whole_of(record), record.dtype) for record in records}
    is_whole = len(layouts) == 1 and sum(math.prod(record.shape) for record in records) == math.prod(whole)
    if is_whole:
        keys[records[0].name] = (whole, firsts)
    for rank, stored in same_name:
        record = stored.record
        first = firsts[_offsets_of(record)].record
        if not is_whole or (first.checksum, first.shape, first.dtype) != (record.checksum, record.shape, record.dtype):
            keys.setdefault(f"rank{rank}.{record.name}", _alone(stored))


def _add_key(metadata: Metadata, key: str, whole: Shape, placed: _Placed) -> None:
    chunks: list[ChunkStorageMetadata] = []
    for origin, stored in placed.items():
        for (inner, shape), extent in zip(boxes(stored.record), stored.chunks, strict=True):
            offsets = torch.Size([start + offset for start, offset in zip(origin, inner, strict=True)])
            index = MetadataIndex(key, offsets, len(chunks))
            metadata.storage_data[index] = storage_info(extent.file, extent.offset, extent.length)
            chunks.append(ChunkStorageMetadata(offsets, torch.Size(shape)))
    dtype = getattr(torch, next(iter(placed.values())).record.dtype)
    metadata.state_dict_metadata[key] = TensorStorageMetadata(TensorProperties(dtype=dtype), torch.Size(whole), chunks)
