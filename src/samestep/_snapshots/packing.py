"""Packs many tensors into a few chunks of bounded size, so that a copy of them takes few operations and one buffer."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import torch

from samestep._snapshots import tensors

# A GPU needs large chunks to keep its links busy. A CPU is fastest with chunks that stay in its cache.
_DEVICE_CHUNK_BYTES = 32 << 20
_HOST_CHUNK_BYTES = 2 << 20


def chunk_bytes(device: torch.device) -> int:
    return _HOST_CHUNK_BYTES if device.type == "cpu" else _DEVICE_CHUNK_BYTES


def split(sources: Iterable[torch.Tensor], most_bytes: int) -> Iterator[list[torch.Tensor]]:
    """Yields each chunk as views of plain tensors. In order, the chunks hold the tensors' bytes with no gaps."""
    chunk: list[torch.Tensor] = []
    room = most_bytes
    for source in sources:
        for piece in tensors.pieces(source, most_bytes):
            if piece.nbytes > room:
                yield chunk
                chunk = []
                room = most_bytes
            chunk.append(piece)
            room -= piece.nbytes
    if chunk:
        yield chunk


def pack(pieces: list[torch.Tensor], buffer: torch.Tensor) -> int:
    """Copies a chunk to the start of a byte tensor, on the current stream. Returns its size."""
    offset = 0
    for device, run in groupby(pieces, lambda piece: piece.device):
        flat = [tensors.as_bytes(piece) for piece in run]
        end = offset + sum(piece.numel() for piece in flat)
        if device == buffer.device:
            torch.cat(flat, out=buffer[offset:end])
        else:
            # CUDA stages pageable memory before the call returns, so the temporary may be freed.
            buffer[offset:end].copy_(torch.cat(flat), non_blocking=not buffer.is_cpu)
        offset = end
    return offset
