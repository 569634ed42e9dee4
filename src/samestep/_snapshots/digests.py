"""Checksums of many tensors, each taken where the tensor is.

A GPU packs its tensors into one buffer, a chunk at a time, and folds each chunk's sums into a running total. Only that
total reaches the host. Two checksums are comparable if the tensors have the same shapes and kinds of device. Their
strides don't matter.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

import torch
import xxhash

from samestep._snapshots import checksums, packing, tensors
from samestep._snapshots.device_reads import DeviceReads, Later

_SAMPLED_BLOCKS = 64
_WORD_BYTES = 8
_ROW_WORDS = checksums.ROW_BYTES // _WORD_BYTES
_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, so that no change to an earlier chunk is ever multiplied away


def digest(sources: Iterable[torch.Tensor]) -> int:
    """A 64-bit checksum of this rank's part of the tensors. It waits once for the current stream."""
    return digest_later(sources, DeviceReads())()


def digest_later(sources: Iterable[torch.Tensor], reads: DeviceReads) -> Later[int]:
    on_host, on_device = _by_place(sources)
    host_digest = tensors.digest(on_host)
    if not on_device:
        return lambda: host_digest
    buffer = _new_buffer(on_device, slices=1)
    total = _new_total(buffer, slices=1)
    for chunk in packing.split(_pieces(on_device), packing.chunk_bytes(buffer.device)):
        packed_bytes = packing.size_of(chunk)
        packing.pack(chunk, buffer[:packed_bytes])
        end = checksums.padded(packed_bytes)
        buffer[packed_bytes:end].zero_()  # the last word may be part padding
        _weigh_columns(buffer[:end])
        _fold(total, checksums.sums(buffer, end).view(torch.int64).unsqueeze(0))
    nbytes = sum(source.nbytes for source in on_device)
    read = reads.add([total])
    return lambda: host_digest ^ checksums.finish(read(), nbytes)


def sample_later(sources: Iterable[torch.Tensor], reads: DeviceReads, block_elements: int) -> Later[int]:
    """A checksum of evenly spread blocks of each plain tensor, or of all of a small one."""
    return digest_later((_sample(source, block_elements) for source in sources), reads)


def _sample(source: torch.Tensor, block_elements: int) -> torch.Tensor:
    if source.numel() <= _SAMPLED_BLOCKS * block_elements:
        return source
    if not source.is_contiguous():
        source = next(tensors.rows(source, tensors.CHUNK_BYTES)).contiguous()
    width = source.numel() // _SAMPLED_BLOCKS
    return source.view(-1)[: width * _SAMPLED_BLOCKS].view(_SAMPLED_BLOCKS, width)[:, :block_elements]


def sliced_digests(sources: Iterable[torch.Tensor], slices: int, on_progress: Callable[[], None]) -> tuple[int, ...]:
    """One checksum for each slice. A slice covers one contiguous part of every piece of every tensor."""
    on_host, on_device = _by_place(sources)
    hashes = [xxhash.xxh3_64() for _ in range(slices)]

    def spread(data: bytes | memoryview) -> None:
        for index, checksum in enumerate(hashes):
            checksum.update(data[len(data) * index // slices : len(data) * (index + 1) // slices])

    for source in on_host:
        for chunk in tensors.read_chunks(source):
            on_progress()
            spread(chunk)
    if on_device:
        spread(DeviceReads().add([_sliced_total(on_device, slices, on_progress)])())
    return tuple(checksum.intdigest() for checksum in hashes)


def _sliced_total(sources: list[torch.Tensor], slices: int, on_progress: Callable[[], None]) -> torch.Tensor:
    """Packs the slices of a chunk side by side, so that a chunk takes a few kernels however many slices there are."""
    buffer = _new_buffer(sources, slices)
    total = _new_total(buffer, slices)
    tables = (_cut(piece.to(buffer.device), slices) for piece in _pieces(sources))
    for chunk in packing.split(tables, packing.chunk_bytes(buffer.device)):
        on_progress()
        width = sum(table.shape[1] for table in chunk)
        padded = checksums.padded(width)
        packed = buffer[: slices * padded].view(slices, padded)
        torch.cat([*chunk, buffer.new_zeros(slices, padded - width)], dim=1, out=packed)
        _weigh_columns(packed)
        words = packed.view(torch.int64).view(slices, -1, _ROW_WORDS)
        _fold(total, torch.cat([words.sum(1), words.sum(2)], dim=1))
    return total


def _cut(piece: torch.Tensor, slices: int) -> torch.Tensor:
    """Its bytes, with one row for each slice."""
    flat = tensors.as_bytes(piece)
    missing = -len(flat) % slices
    return (torch.cat([flat, flat.new_zeros(missing)]) if missing else flat).view(slices, -1)


def _by_place(sources: Iterable[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    plain = [tensors.local(source) for source in sources]
    return [each for each in plain if each.is_cpu], [each for each in plain if not each.is_cpu and each.numel()]


def _pieces(sources: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Cut by their shapes alone, since a replacement may hold a tensor with other strides than its replicas do."""
    for source in sources:
        yield from tensors.rows(source, packing.chunk_bytes(source.device))


def _new_buffer(sources: list[torch.Tensor], slices: int) -> torch.Tensor:
    """torch's allocator hands out the same memory each time, and keeps it safe from other streams."""
    device = sources[0].device
    width = min(sum(source.nbytes // slices + 1 for source in sources), packing.chunk_bytes(device) // slices)
    return torch.empty(slices * checksums.padded(width), dtype=torch.uint8, device=device)


def _new_total(buffer: torch.Tensor, slices: int) -> torch.Tensor:
    """For each slice: the sums of the columns, and then those of the rows."""
    rows = len(buffer) // slices // checksums.ROW_BYTES
    return buffer.new_zeros(slices, _ROW_WORDS + rows, dtype=torch.int64)


def _weigh_columns(packed: torch.Tensor) -> None:
    """Plain sums would miss an exchange of two rows that hold the same words in another order, as in a mask."""
    packed.view(torch.int64).view(-1, _ROW_WORDS).mul_(_column_weights(packed.device))


@cache
def _column_weights(device: torch.device) -> torch.Tensor:
    weights = [xxhash.xxh3_64_intdigest(b"", seed=column) >> 1 | 1 for column in range(_ROW_WORDS)]
    return torch.tensor(weights, dtype=torch.int64, device=device)


def _fold(total: torch.Tensor, sums: torch.Tensor) -> None:
    total.mul_(_MULTIPLIER)
    total[:, : sums.shape[1]].add_(sums)
