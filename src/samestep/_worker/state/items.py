"""Quick looks at an item that an iterator gave."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from samestep._snapshots import tensors

_DEPTH = 5
_MOST_PARTS = 1024
_SAMPLED_PARTS = 16
_SAMPLED_ELEMENTS = 256
_LEAVES = (torch.Tensor, np.ndarray, np.generic, int, float, str, bytes)
_SEQUENCES = (list, tuple)
_CONTAINERS = (*_SEQUENCES, dict, Mapping)
_PLAIN_DTYPES = {
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
}


def _parts(item: Any, most: int) -> list[Any]:
    parts: list[Any] = []
    _add_parts(item, _DEPTH, parts, most)
    return parts


def _add_parts(item: Any, depth: int, parts: list[Any], most: int) -> None:
    if isinstance(item, _LEAVES):
        parts.append(item)
    elif depth and isinstance(item, _CONTAINERS):
        for child in item if isinstance(item, _SEQUENCES) else item.values():
            if len(parts) == most:
                return
            _add_parts(child, depth - 1, parts, most)
    elif depth and not callable(item):
        _add_parts(getattr(item, "__dict__", ()), depth - 1, parts, most)


def count_bytes(item: object) -> int:
    return sum(getattr(part, "nbytes", 0) for part in _parts(item, _MOST_PARTS) if not _is_sparse(part))


def _is_sparse(part: object) -> bool:
    return isinstance(part, torch.Tensor) and (part.layout != torch.strided or part.is_nested)


def fingerprint(item: object) -> int | None:
    """Of a sample of the data on the host, or None if there is none. Reading a device would stall the step."""
    samples = [sample for part in _parts(item, _SAMPLED_PARTS) if (sample := _sample(part))]
    return xxhash.xxh3_64_intdigest(b"".join(samples)) if samples else None


def _sample_plain(tensor: torch.Tensor) -> bytes:
    """The same bytes as for any other tensor, with fewer calls into torch."""
    step = tensor.numel() // _SAMPLED_ELEMENTS
    if step > 1:
        tensor = tensor.as_strided((-(-tensor.numel() // step),), (step,)).clone()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if tensor.nbytes else b""


def _sample(part: Any) -> bytes:
    if isinstance(part, torch.Tensor):
        if not part.is_cpu or _is_sparse(part):
            return b""
        if type(part) is torch.Tensor and part.dtype in _PLAIN_DTYPES and part.is_contiguous() and not part.is_neg():
            return _sample_plain(part)
        flat = tensors.local(part).reshape(-1)
        return bytes(tensors.to_bytes([flat[:: max(1, flat.numel() // _SAMPLED_ELEMENTS)]]))
    if isinstance(part, np.ndarray):
        return b"" if part.dtype.hasobject else part.flat[:: max(1, part.size // _SAMPLED_ELEMENTS)].tobytes()
    return repr(part[:_SAMPLED_ELEMENTS] if isinstance(part, str | bytes) else part).encode()
