"""Tensors as the chunks of `torch.distributed.checkpoint`'s data files, written and read in bounded memory."""

import io
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import BinaryIO

import torch
import xxhash
from msgspec import structs

from samestep._snapshots.checkpoints.directory import CheckpointDirectory
from samestep._snapshots.checkpoints.folder import Extent, StoredTensor, UnusableCheckpoint
from samestep._snapshots.checkpoints.slot_bytes import Pieces
from samestep._snapshots.store import TensorRecord

CHUNK_BYTES = 8 << 20
_FLUSH_BYTES = 128 << 20  # so that no single wait for the disk is long enough to look like a hang

Shape = tuple[int, ...]
Tick = Callable[[], None]  # called at each sign of progress
WrittenChunks = dict[tuple[str, Shape, int], Future[Extent]]  # by dtype, shape and a 128-bit hash


def boxes(record: TensorRecord) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and shape of each of the tensor's chunks. Each is contiguous, and they come in row-major order."""
    if record.nbytes:
        yield from _split(tuple(record.shape), CHUNK_BYTES * math.prod(record.shape) // record.nbytes)


def _split(shape: Shape, most_elements: int) -> Iterator[tuple[Shape, Shape]]:
    row = math.prod(shape[1:])
    if math.prod(shape) <= most_elements:
        yield (0,) * len(shape), shape
    elif row <= most_elements:
        rows = most_elements // row
        for start in range(0, shape[0], rows):
            yield (start, *(0 for _ in shape[1:])), (min(rows, shape[0] - start), *shape[1:])
    else:
        for index in range(shape[0]):
            for offsets, inner in _split(shape[1:], most_elements):
                yield (index, *offsets), (1, *inner)


def _regroup(pieces: Pieces, sizes: list[int]) -> Iterator[memoryview]:
    """Each result is valid until the next is taken."""
    source = iter(pieces)
    rest = memoryview(b"")
    room = memoryview(bytearray(max(sizes, default=0)))
    for size in sizes:
        buffer = room[:size]
        filled = 0
        while filled < size:
            rest = rest or memoryview(next(source))
            count = min(len(rest), size - filled)
            buffer[filled : filled + count] = rest[:count]
            rest = rest[count:]
            filled += count
        yield buffer
    for _ in source:  # a source compares its checksum at its end
        pass


def bytes_of(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


class DataFile:
    """One file of a draft. Its checksums are taken from the bytes on their way out."""

    def __init__(self, directory: CheckpointDirectory, name: str, file: BinaryIO, tick: Tick) -> None:
        self.name = name
        self._directory = directory
        self._file = file
        self._tick = tick
        self._size = 0
        self._flushed = 0
        self._checksum = xxhash.xxh3_64()

    @classmethod
    @contextmanager
    def create(cls, directory: CheckpointDirectory, draft: str, name: str, tick: Tick) -> Iterator["DataFile"]:
        with directory.create(f"{draft}/{name}") as file:
            yield cls(directory, name, file, tick)

    @property
    def fingerprint(self) -> tuple[int, str]:
        return self._size, self._checksum.hexdigest()

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._checksum.update(data)
        self._size += len(data)
        if self._size - self._flushed >= _FLUSH_BYTES:
            self._directory.flush(self._file)
            self._flushed = self._size
        self._tick()

    def add_tensor(self, record: TensorRecord, pieces: Pieces, written: WrittenChunks) -> StoredTensor:
        """A chunk that is in `written` is not written again. Several threads may share that."""
        dtype: torch.dtype = getattr(torch, record.dtype)
        shapes = [shape for _, shape in boxes(record)]
        checksum = xxhash.xxh3_64()
        extents = []
        buffers = _regroup(pieces, [math.prod(shape) * dtype.itemsize for shape in shapes])
        for shape, buffer in zip(shapes, buffers, strict=True):
            checksum.update(buffer)
            claim: Future[Extent] = Future()
            extent = written.setdefault((record.dtype, shape, xxhash.xxh3_128_intdigest(buffer)), claim)
            if extent is claim:
                try:
                    claim.set_result(self._add_chunk(torch.frombuffer(buffer, dtype=dtype).view(shape)))
                except Exception as error:
                    claim.set_exception(error)
            extents.append(extent.result())
            self._tick()
        return StoredTensor(structs.replace(record, offset=0, checksum=checksum.intdigest()), chunks=extents)

    def add_bytes(self, name: str, data: bytes) -> StoredTensor:
        return self.add_tensor(TensorRecord(name, "", "uint8", (len(data),), False, None, len(data)), [data], {})

    def _add_chunk(self, tensor: torch.Tensor) -> Extent:
        encoded = io.BytesIO()
        torch.save(tensor, encoded)
        data = encoded.getbuffer()
        extent = Extent(self.name, self._size, len(data), xxhash.xxh3_64_intdigest(data))
        self.write(data)
        return extent


class ChunkReader:
    """Reads one checkpoint. Nothing is unpickled before its checksum has been compared."""

    def __init__(self, directory: CheckpointDirectory, name: str, tick: Tick) -> None:
        self._directory = directory
        self._name = name
        self._tick = tick

    def pieces(self, extents: list[Extent]) -> Iterator[memoryview]:
        for extent in extents:
            data = self._directory.read(f"{self._name}/{extent.file}", extent.offset, extent.length)
            if extent.checksum not in (None, xxhash.xxh3_64_intdigest(data)):
                raise UnusableCheckpoint(f"{extent.file} is corrupt")
            self._tick()
            yield bytes_of(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))

    def verify_file(self, file: str, size: int, expected: str) -> None:
        checksum = xxhash.xxh3_64()
        for offset in range(0, size, CHUNK_BYTES):
            checksum.update(self._directory.read(f"{self._name}/{file}", offset, min(CHUNK_BYTES, size - offset)))
            self._tick()
        if checksum.hexdigest() != expected:
            raise UnusableCheckpoint(f"{file} is corrupt")
