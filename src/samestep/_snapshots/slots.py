"""Writes tensors to a slot of a snapshot store, and reads them back in place."""

import os
from collections import defaultdict
from collections.abc import Iterable

import torch
import xxhash

from samestep._protocol.points import Point
from samestep._snapshots import tensors
from samestep._snapshots.files import BODY_START, SealedFile
from samestep._snapshots.memory_limit import available_memory
from samestep._snapshots.store import SlotLabel, TensorRecord
from samestep._snapshots.tensor_records import Entry, describe

Slot = SealedFile[SlotLabel]


class Corrupt(OSError):
    """Saved state is missing, or does not match its checksum."""


def write(
    slot: Slot, entries: Iterable[Entry], extras: dict[str, bytes], point: Point, whole_after: int | None
) -> SlotLabel:
    """Leaves the slot unsealed, so it reads as empty until the caller calls `seal`."""
    pairs = [(describe(entry), tensors.local(entry.tensor)) for entry in entries]
    needed = BODY_START + sum(record.nbytes for record, _ in pairs)
    growth = needed - slot.size()
    # Running out of shared memory wakes the OOM killer instead of failing the write. Other ranks are growing too.
    if growth > 0 and growth * (1 + int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > available_memory():
        raise MemoryError(f"{growth} more bytes are needed")
    if growth < -tensors.CHUNK_BYTES:
        slot.clear()
    slot.unseal()
    offset = BODY_START
    for record, tensor in pairs:
        record.offset = offset
        checksum = xxhash.xxh3_64()
        for chunk in tensors.read_chunks(tensor):
            checksum.update(chunk)
            slot.file.write(chunk, offset)
            offset += len(chunk)
        record.checksum = checksum.intdigest()
    return SlotLabel(point, whole_after, [record for record, _ in pairs], extras)


def seal(slot: Slot, label: SlotLabel) -> None:
    slot.seal(label, sum(record.nbytes for record in label.records))


def read(slot: Slot, record: TensorRecord, tensor: torch.Tensor) -> None:
    offset = record.offset
    checksum = xxhash.xxh3_64()
    for chunk in tensors.write_chunks(tensors.local(tensor)):
        slot.file.read_into(chunk, offset)
        checksum.update(chunk)
        offset += len(chunk)
    if checksum.intdigest() != record.checksum:
        raise Corrupt(f"the copy of {record.name} does not match its checksum")


class SlotReader:
    """Several slots read as one. Each unit, and each tensor of no unit, comes from the first slot that has it."""

    def __init__(self, slots: Iterable[tuple[Slot, SlotLabel]]) -> None:
        self.units: dict[str, tuple[Slot, list[TensorRecord], bytes]] = {}
        self.loose: dict[str, tuple[Slot, TensorRecord]] = {}
        for slot, label in slots:
            by_unit = defaultdict(list)
            for record in label.records:
                if record.unit:
                    by_unit[record.unit].append(record)
                else:
                    self.loose.setdefault(record.name, (slot, record))
            for name, records in by_unit.items():
                self.units.setdefault(name, (slot, records, label.extras.get(name, b"")))

    def refill(self, name: str, tensor: torch.Tensor) -> None:
        if name in self.loose:
            read(*self.loose[name], tensor)
