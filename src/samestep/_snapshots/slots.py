"""Writes tensors to an arena as chunks, and reads a slot's chunks back into tensors in place."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Protocol

import torch

from samestep._snapshots import packing, tensors
from samestep._snapshots.arena import Arena
from samestep._snapshots.space import Space
from samestep._snapshots.staging import DoubleBuffer, StagingBuffer, current_position
from samestep._snapshots.store import SlotLabel, TensorRecord
from samestep._snapshots.tensor_records import Entry, describe

# Begins to put a slot's chunk, given by its number, into the buffer. What it returns waits, and gives the checksum.
Fetch = Callable[[int, StagingBuffer], Callable[[], int]]


class Corrupt(OSError):
    """Saved state is missing, or does not match its checksum."""


class Destination(Protocol):
    """An arena on this node or on another."""

    def reserve(self, total_bytes: int) -> None: ...
    def write(self, buffer: StagingBuffer, nbytes: int, offset: int) -> None: ...
    def flush(self) -> None: ...


def lay_out(entries: Iterable[Entry], offset: int = 0) -> list[TensorRecord]:
    records = [describe(entry) for entry in entries]
    for record in records:
        record.offset = offset
        offset += record.nbytes
    return records


class ChunkWriter:
    """Writes one slot's chunks. They have all arrived only once `flush` returns."""

    def __init__(
        self, destination: Destination, space: Space, buffers: DoubleBuffer, most_bytes: int, tick: Callable[[], None]
    ) -> None:
        """`most_bytes` is a bound for the chunks that are still to come."""
        self._destination = destination
        self._space = space
        self._buffers = buffers
        self._bytes_left = most_bytes
        self._has_reserved = False
        self._tick = tick

    @property
    def used_bytes(self) -> int:
        return self._space.used_bytes

    def write(self, entries: Iterable[Entry]) -> Iterator[tuple[int, int, int]]:
        """Yields each chunk's size, checksum and offset."""
        sources = (tensors.local(entry.tensor) for entry in entries)
        for pieces in packing.split(sources, packing.chunk_bytes(self._buffers.device)):
            nbytes = packing.size_of(pieces)
            buffer = self._buffers.next()
            with buffer.on_stream():
                packing.pack(pieces, buffer.view(nbytes))
            checksum = buffer.checksum(nbytes)
            yield nbytes, checksum, self._store(nbytes, checksum, lambda: buffer)  # noqa: B023 (called at once)

    def copy(self, source: Arena, nbytes: int, checksum: int, offset: int) -> int:
        """From another arena. Returns the chunk's offset here."""

        def load() -> StagingBuffer:
            buffer = self._buffers.next()
            source.read(buffer, nbytes, offset)
            return buffer

        return self._store(nbytes, checksum, load)

    def _store(self, nbytes: int, checksum: int, load: Callable[[], StagingBuffer]) -> int:
        offset = self._space.find(nbytes, checksum)
        if offset is None:
            if not self._has_reserved:
                self._destination.reserve(self._space.used_bytes + max(self._bytes_left, nbytes))
                self._has_reserved = True
            offset = self._space.take(nbytes, checksum)
            self._destination.write(load(), nbytes, offset)
        self._bytes_left -= nbytes
        self._tick()
        return offset

    def flush(self) -> None:
        self._buffers.drain()
        if self._has_reserved:  # or nothing was written
            self._destination.flush()


def from_arena(arena: Arena, label: SlotLabel, is_held: bool = False, tick: Callable[[], None] = lambda: None) -> Fetch:
    def fetch(number: int, buffer: StagingBuffer) -> Callable[[], int]:
        chunk = label.chunks[number]
        offset = chunk.held if is_held else chunk.local
        assert offset is not None
        arena.read(buffer, chunk.nbytes, offset)
        tick()
        return lambda: chunk.checksum

    return fetch


class Slot:
    """Reads one slot, wherever its chunks are. It fetches one chunk ahead, so read its tensors in order."""

    def __init__(self, label: SlotLabel, fetch: Fetch, device: torch.device) -> None:
        self.label = label
        self._fetch = fetch
        self._device = device
        self._starts = [0, *accumulate(chunk.nbytes for chunk in label.chunks)]
        self._buffers: DoubleBuffer | None = None
        self._ahead: tuple[int, StagingBuffer, Callable[[], int]] | None = None
        self._current: tuple[int, torch.Tensor] | None = None

    def read(self, record: TensorRecord, tensor: torch.Tensor) -> None:
        """On a GPU the copy is ordered on the current stream."""
        offset = record.offset
        for piece in tensors.pieces(tensors.local(tensor), tensors.CHUNK_BYTES):
            staged = piece if piece.is_contiguous() else torch.empty_like(piece, memory_format=torch.contiguous_format)
            target = tensors.as_bytes(staged)
            for part in self.parts(record, offset, piece.nbytes):
                tensors.assign(target[: part.numel()], part)
                target = target[part.numel() :]
            if staged is not piece:
                tensors.assign(piece, staged)
            offset += piece.nbytes

    def parts(self, record: TensorRecord, offset: int, nbytes: int) -> Iterator[torch.Tensor]:
        """These bytes of the slot, in order. Each part is valid until the next is asked for."""
        end = offset + nbytes
        while offset < end:
            number = bisect_right(self._starts, offset) - 1
            part = self._chunk(number, record.name)[offset - self._starts[number] : end - self._starts[number]]
            offset += part.numel()
            yield part

    def _chunk(self, number: int, name: str) -> torch.Tensor:
        if self._current and self._current[0] == number:
            return self._current[1]
        self._current = None
        if not (self._ahead and self._ahead[0] == number):
            self._drop_ahead()
            self._ahead = self._begin(number)
        _, buffer, await_checksum = self._ahead
        self._ahead = self._begin(number + 1) if number + 1 < len(self.label.chunks) else None
        nbytes = self.label.chunks[number].nbytes
        if await_checksum() != buffer.checksum(nbytes):
            raise Corrupt(f"the copy of {name} does not match its checksum")
        self._current = number, buffer.view(nbytes)
        return self._current[1]

    def _begin(self, number: int) -> tuple[int, StagingBuffer, Callable[[], int]]:
        self._buffers = self._buffers or DoubleBuffer(self._device)
        buffer = self._buffers.next()
        buffer.follow(current_position(self._device))  # which may still be reading the buffer's last chunk
        return number, buffer, self._fetch(number, buffer)

    def _drop_ahead(self) -> None:
        ahead = self._ahead
        self._ahead = None
        if ahead:
            ahead[2]()

    def close(self) -> None:
        """Frees the buffers."""
        self._current = None
        with suppress(OSError):
            self._drop_ahead()
        if self._buffers:
            self._buffers.follow(current_position(self._device))
            self._buffers.abandon()
        self._buffers = None


class SlotReader:
    """Several slots read as one. Each unit, and each tensor of no unit, comes from the first slot that has it."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self._slots = list(slots)
        self.units: dict[str, tuple[Slot, list[TensorRecord], bytes]] = {}
        self.loose: dict[str, tuple[Slot, TensorRecord]] = {}
        for slot in self._slots:
            by_unit = defaultdict(list)
            for record in slot.label.records:
                if record.unit:
                    by_unit[record.unit].append(record)
                else:
                    self.loose.setdefault(record.name, (slot, record))
            for name, records in by_unit.items():
                self.units.setdefault(name, (slot, records, slot.label.extras.get(name, b"")))

    def leave_out(self, names: Iterable[str]) -> None:
        for name in names:
            self.loose.pop(name, None)

    def refill(self, name: str, tensor: torch.Tensor) -> None:
        if name in self.loose:
            slot, record = self.loose[name]
            slot.read(record, tensor)

    def close(self) -> None:
        for slot in self._slots:
            slot.close()
