"""Writes the slots of this rank's snapshot store, and keeps track of which chunks are still needed."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from msgspec import structs

from samestep import _accelerator as accelerator
from samestep._snapshots import slots, tensors
from samestep._snapshots.arena import Arena, pages_of
from samestep._snapshots.slots import ChunkWriter, Slot
from samestep._snapshots.space import Space
from samestep._snapshots.staging import DoubleBuffer, current_position
from samestep._snapshots.store import (
    BACKUP_SLOTS,
    CHECKPOINT_SLOT,
    SPILL_SLOT,
    STRIPE_SLOTS,
    Chunk,
    SlotLabel,
    SnapshotStore,
)
from samestep._snapshots.tensor_records import GRADIENT, Entry
from samestep._worker.replicator import Replicator
from samestep._worker.transfers.client import Client

# A backup that overwrites the last one runs ahead of it by this share of its size.
OVERLAP_SHARE = 1 / 32


class SlotWriter:
    """A chunk is overwritten only when no sealed slot needs it, here or in the copies on other nodes.

    One thread uses it at a time. A write that fails leaves every slot valid.
    """

    def __init__(self, store: SnapshotStore, replicator: Replicator, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._store = store
        self._replicator = replicator
        self._arena = Arena(store.local_arena)
        self._buffers: dict[torch.device, DoubleBuffer] = {}
        self._cached_labels: list[SlotLabel | None] | None = None
        self._unsealed: list[SlotLabel] = []

    @property
    def _labels(self) -> list[SlotLabel | None]:
        """They are read at the first use, because the worker that this one replaces may write until then."""
        if self._cached_labels is None:
            self._cached_labels = self._store.slot_labels()
        return self._cached_labels

    def label(self, index: int) -> SlotLabel | None:
        return self._labels[index]

    def open(self, label: SlotLabel) -> Slot:
        """For a slot whose chunks are in this rank's own arena."""
        return Slot(label, slots.from_arena(self._arena, label, tick=self._tick), staging_device())

    def seal(self, index: int, label: SlotLabel) -> None:
        old = self._labels[index]
        self._store.slots[index].relabel(label)
        self._labels[index] = label
        if label.epoch is not None:
            self._replicator.offer_slot(index)
        if old and old.is_whole and not label.is_whole:
            self.release(old)

    @property
    def is_empty(self) -> bool:
        """As it is in the steady steps of a rank whose replicas have all its large tensors."""
        return not any(self._labels)

    def clear(self, index: int, keeps_memory: bool = False) -> None:
        old = self._labels[index]
        if old is None:
            return
        self._store.slots[index].clear()
        self._labels[index] = None
        if index in STRIPE_SLOTS:
            self._replicator.offer_slot(index)
        # Other copies come again and again, and pinning their memory each time would be slow.
        is_loaded = index in BACKUP_SLOTS and self._replicator.holder is not None  # or it would have no local chunks
        if (old.is_whole or is_loaded or index == SPILL_SLOT) and not keeps_memory:
            self.release(old)

    def keep_unsealed(self, labels: list[SlotLabel]) -> None:
        """Their chunks are not overwritten until the next call of this."""
        self._unsealed = labels

    def release(self, old: SlotLabel) -> None:
        """Gives back the memory that only this label needed."""

        def pages(chunks: Iterable[Chunk]) -> set[int]:
            return {page for chunk in chunks if chunk.local is not None for page in pages_of(chunk.local, chunk.nbytes)}

        self._arena.release(pages(old.chunks) - pages(chunk for _, chunk in self._needed_chunks()))

    # Writing. Each method returns the label, which counts once it is sealed.

    def write_here(self, start: SlotLabel, sections: list[list[Entry]], after: Any) -> SlotLabel:
        """Adds to what `start` has. Sections share no chunk. The tensors are ready after the GPU's event `after`."""
        with self._writing(None, after, _size_of(sections)) as writer:
            return _extended(start, sections, writer, None)

    def write_backup(self, start: SlotLabel, sections: list[list[Entry]], after: Any) -> SlotLabel:
        """As `write_here`, but to the holder if the job has several nodes."""
        holder = self._replicator.connect_to_holder()
        with self._writing(holder, after, _size_of(sections)) as writer:
            return _extended(start, sections, writer, holder)

    def write_backup_in_place(
        self, index: int, start: SlotLabel, sections: list[list[Entry]], after: Any, is_valid: Callable[[], bool]
    ) -> SlotLabel:
        """As `write_backup`, in little more memory than the last backup has.

        It seals what it has written so far as a partial slot. That frees those units' chunks in the last backup.
        """
        holder = self._replicator.connect_to_holder()
        space = self._space(holder)
        limit_bytes = space.used_bytes + int(OVERLAP_SHARE * _size_of(sections))
        if holder:  # it had two whole backups in the first steps, and can't use that memory for anything else
            holder.trim(max(space.end, limit_bytes))
        label = start
        ahead = deque(sections)
        while True:
            room_bytes = max(limit_bytes - self._space(holder).used_bytes, _size_of([ahead[0]]))
            with self._writing(holder, after, min(room_bytes, _size_of(ahead))) as writer:
                label = _extended(label, [ahead.popleft()], writer, holder)
                while ahead and writer.used_bytes + _size_of([ahead[0]]) <= limit_bytes:
                    label = _extended(label, [ahead.popleft()], writer, holder)
            earlier = self._labels[index]  # of a try that was interrupted
            if not (ahead and is_valid()):
                return label
            if earlier and len(earlier.records) > len(label.records) and earlier.epoch == label.epoch:
                return self.write_backup(start, sections, after)
            self.seal(index, structs.replace(label, is_partial=True))
            self._replicator.flush()

    def copy_to_holder(self, label: SlotLabel) -> SlotLabel:
        """For a slot that was written here, and should outlive this node too."""
        holder = self._replicator.connect_to_holder()
        if holder is None or label.epoch == holder.await_open().epoch:
            return label
        chunks = []
        with self._writing(holder, None, label.nbytes) as writer:
            for chunk in label.chunks:
                assert chunk.local is not None
                offset = writer.copy(self._arena, chunk.nbytes, chunk.checksum, chunk.local)
                chunks.append(structs.replace(chunk, held=offset))
        return structs.replace(label, chunks=chunks, epoch=holder.await_open().epoch)

    @contextmanager
    def _writing(self, holder: Client | None, after: Any, most_bytes: int) -> Iterator[ChunkWriter]:
        device = holder.channel.device if holder else staging_device()
        if device not in self._buffers:
            self._buffers[device] = DoubleBuffer(device)
        buffers = self._buffers[device]
        buffers.follow(after)
        writer = ChunkWriter(holder or self._arena, self._space(holder), buffers, most_bytes, self._tick)
        try:
            yield writer
            writer.flush()
        except MemoryError:
            buffers.drain()
            raise
        except BaseException:
            buffers.abandon()
            raise

    # What is in use.

    def _space(self, holder: Client | None) -> Space:
        epoch = holder.await_open().epoch if holder else None
        used = []
        for label, chunk in self._needed_chunks():
            offset = (chunk.held if label.epoch == epoch else None) if holder else chunk.local
            if offset is not None:
                used.append((offset, chunk.nbytes, chunk.checksum))
        return Space(used)

    def _needed_chunks(self) -> Iterator[tuple[SlotLabel, Chunk]]:
        labels = self._labels
        if labels[CHECKPOINT_SLOT] and not self._store.slots[CHECKPOINT_SLOT].size():
            labels[CHECKPOINT_SLOT] = None  # the checkpoint's writer is done with it
        partial = next((label for label in labels if label and label.is_partial), None)
        for index, label in enumerate([*labels, *self._unsealed]):
            if label:
                is_superseded = partial and index in BACKUP_SLOTS and label.after < partial.after
                chunks = _chunks_beyond(label, partial) if partial and is_superseded else label.chunks
                yield from ((label, chunk) for chunk in chunks)


def staging_device() -> torch.device:
    return accelerator.device() if accelerator.is_in_use() else torch.device("cpu")


def stream_position() -> Any:
    """On a GPU: an event after all that this thread has launched."""
    return current_position(staging_device())


def _size_of(sections: Iterable[list[Entry]]) -> int:
    return sum(tensors.local(entry.tensor).nbytes for section in sections for entry in section)


def _extended(label: SlotLabel, sections: list[list[Entry]], writer: ChunkWriter, holder: Client | None) -> SlotLabel:
    records = label.records + slots.lay_out((entry for section in sections for entry in section), label.nbytes)
    chunks = label.chunks + [
        Chunk(nbytes, checksum, held=offset) if holder else Chunk(nbytes, checksum, local=offset)
        for section in sections
        for nbytes, checksum, offset in writer.write(section)
    ]
    return structs.replace(label, records=records, chunks=chunks, epoch=holder.await_open().epoch if holder else None)


def _chunks_beyond(old: SlotLabel, newer: SlotLabel) -> list[Chunk]:
    """The chunks of `old` that hold a unit which `newer` lacks, or its gradient."""
    replaced = {record.unit for record in newer.records}
    starts = [0, *accumulate(chunk.nbytes for chunk in old.chunks)]
    numbers: set[int] = set()
    for record in old.records:
        if record.nbytes and (record.unit or record.name.removesuffix(GRADIENT)) not in replaced:
            first = bisect_right(starts, record.offset) - 1
            numbers.update(range(first, bisect_left(starts, record.offset + record.nbytes)))
    return [old.chunks[number] for number in numbers]
