"""Packs many tensors into a few chunks of bounded size, so that a copy of them takes few operations and one buffer."""

from collections.abc import Iterable, Iterator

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


def pack(pieces: list[torch.Tensor], target: torch.Tensor) -> None:
    """Copies a chunk into a byte tensor of its size, on the current stream."""
    flat = [tensors.as_bytes(piece) for piece in pieces]
    for device in {piece.device for piece in flat} - {target.device}:
        # An optimizer's counts of steps are on the host. They cross in one copy, which CUDA stages before it returns.
        places = [place for place, piece in enumerate(flat) if piece.device == device]
        moved = torch.cat([flat[place] for place in places]).to(target.device, non_blocking=not target.is_cpu)
        for place, piece in zip(places, moved.split([flat[place].numel() for place in places]), strict=True):
            flat[place] = piece
    torch.cat(flat, out=target)


def size_of(pieces: list[torch.Tensor]) -> int:
    return sum(piece.nbytes for piece in pieces)
