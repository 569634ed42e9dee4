"""Reads and writes the bytes of slots in a process that has none of the rank's tensors."""

from collections.abc import Iterable, Iterator

import torch
from msgspec import structs

from samestep._snapshots import packing, slots, tensors
from samestep._snapshots.arena import Arena
from samestep._snapshots.files import File
from samestep._snapshots.slots import Slot
from samestep._snapshots.space import aligned
from samestep._snapshots.staging import StagingBuffer
from samestep._snapshots.store import Chunk, SlotLabel, TensorRecord

_HOST = torch.device("cpu")

Pieces = Iterable[bytes | memoryview]  # a tensor's bytes in row-major order; each is valid until the next is taken


def open_slot(arena: File, label: SlotLabel) -> Slot:
    """`arena` is the rank's own if the label is local, and else its holder's."""
    return Slot(label, slots.from_arena(Arena(arena), label, is_held=not label.is_local), _HOST)


def read_record(slot: Slot, record: TensorRecord) -> Iterator[memoryview]:
    """Raises Corrupt before it yields a wrong byte."""
    return map(tensors.memory, slot.parts(record, record.offset, record.nbytes))


class ArenaFiller:
    """Writes slots one after the other into an empty arena."""

    def __init__(self, arena: File) -> None:
        self._arena = arena
        self._buffer = StagingBuffer(_HOST)
        self._room = tensors.memory(self._buffer.view(packing.chunk_bytes(_HOST)))
        self._filled = 0
        self._end = 0

    def fill(self, blank: SlotLabel, contents: list[tuple[TensorRecord, Pieces]]) -> SlotLabel:
        records = []
        chunks: list[Chunk] = []
        offset = 0
        for record, pieces in contents:
            records.append(structs.replace(record, offset=offset, checksum=0))
            offset += record.nbytes
            for piece in pieces:
                chunks += self._add(memoryview(piece))
        if self._filled:
            chunks.append(self._end_chunk())
        return structs.replace(blank, records=records, chunks=chunks)

    def _add(self, rest: memoryview) -> Iterator[Chunk]:
        while rest:
            count = min(len(rest), len(self._room) - self._filled)
            self._room[self._filled : self._filled + count] = rest[:count]
            self._filled += count
            rest = rest[count:]
            if self._filled == len(self._room):
                yield self._end_chunk()

    def _end_chunk(self) -> Chunk:
        chunk = Chunk(self._filled, self._buffer.checksum(self._filled), local=self._end)
        self._arena.write(self._room[: self._filled], self._end)
        self._end += aligned(self._filled)
        self._filled = 0
        return chunk
