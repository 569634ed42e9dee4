"""Tensors as plain bytes, in bounded pieces, wherever they live."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from functools import cache

import torch
import xxhash

from samestep._compat.tensors import is_dtensor as is_dtensor
from samestep._compat.tensors import local as local

CHUNK_BYTES = 8 << 20
_COPIED_BYTES = 32 << 10  # a copy of so few is quicker than a view


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def assign(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()):
        local(target).copy_(local(source))


def memory(tensor: torch.Tensor) -> memoryview:
    buffer = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    buffer.keep_alive = tensor  # type: ignore[attr-defined]
    return memoryview(buffer).cast("B")


def pieces(tensor: torch.Tensor, most_bytes: int) -> Iterator[torch.Tensor]:
    """Views of bounded size that cover the tensor in row-major order."""
    is_cut_flat = tensor.nbytes > most_bytes and tensor.is_contiguous()
    return rows(tensor.view(-1) if is_cut_flat else tensor, most_bytes)


def rows(tensor: torch.Tensor, most_bytes: int) -> Iterator[torch.Tensor]:
    """As `pieces`, but where it cuts depends only on the tensor's shape, and not on its strides."""
    if not tensor.numel():
        return
    if tensor.nbytes <= most_bytes:
        yield tensor
    elif tensor[0].nbytes <= most_bytes:
        yield from tensor.split(most_bytes // tensor[0].nbytes)
    else:
        for row in tensor.unbind():
            yield from rows(row, most_bytes)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat byte tensor. It is a view if the tensor is contiguous."""
    flat = tensor.contiguous().view(-1)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)  # a single element may have any stride


def _is_plain_memory(piece: torch.Tensor) -> bool:
    return piece.is_cpu and piece.is_contiguous()


def read_chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The tensor's bytes in row-major order, on the host."""
    for piece in pieces(tensor, CHUNK_BYTES):
        yield memory(piece if _is_plain_memory(piece) else _staging(piece).copy_(piece))


def write_chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Buffers for the caller to fill, one after the other. Filling them all fills the tensor in place."""
    for piece in pieces(tensor, CHUNK_BYTES):
        staged = piece if _is_plain_memory(piece) else _staging(piece)
        yield memory(staged)
        if staged is not piece:
            assign(piece, staged)


def _staging(piece: torch.Tensor) -> torch.Tensor:
    return torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=piece.is_cuda)


def digest(tensors: Iterable[torch.Tensor]) -> int:
    """The same on any device, but every byte passes through the host. `digests.digest` avoids that."""
    checksum = xxhash.xxh3_64()
    for tensor in tensors:
        data = local(tensor)
        for chunk in [host_bytes(data)] if _is_quick_to_copy(data) else read_chunks(data):
            checksum.update(chunk)
    return checksum.intdigest()


def _is_quick_to_copy(tensor: torch.Tensor) -> bool:
    return tensor.nbytes <= _COPIED_BYTES and tensor.is_cpu and tensor.is_contiguous()


def host_bytes(tensor: torch.Tensor, most_bytes: int = sys.maxsize) -> bytes:
    """The first bytes of a plain, contiguous tensor on the host."""
    return ctypes.string_at(tensor.data_ptr(), min(tensor.nbytes, most_bytes))


def to_bytes(tensors: list[torch.Tensor]) -> bytes:
    chunks: list[bytes | memoryview] = []
    for tensor in tensors:
        chunks += [host_bytes(tensor)] if _is_quick_to_copy(tensor) else read_chunks(tensor)
    return b"".join(chunks)


def from_bytes(data: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if tensor.numel():
        memory(tensor)[:] = data
    return tensor
