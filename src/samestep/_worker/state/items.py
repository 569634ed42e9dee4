"""Quick looks at an item that an iterator gave."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from samestep._snapshots import tensors

_DEPTH = 5
_MOST_PARTS = 1024
_SAMPLED_PARTS = 16
_SAMPLED_ELEMENTS = 256


def _parts(item: Any, depth: int = _DEPTH) -> Iterator[Any]:
    if isinstance(item, torch.Tensor | np.ndarray | np.generic | int | float | str | bytes):
        yield item
    elif depth and isinstance(item, Mapping | list | tuple):
        for child in item.values() if isinstance(item, Mapping) else item:
            yield from _parts(child, depth - 1)
    elif depth and not callable(item):
        yield from _parts(getattr(item, "__dict__", ()), depth - 1)


def count_bytes(item: object) -> int:
    return sum(getattr(part, "nbytes", 0) for part in islice(_parts(item), _MOST_PARTS) if not _is_sparse(part))


def _is_sparse(part: object) -> bool:
    return isinstance(part, torch.Tensor) and (part.layout != torch.strided or part.is_nested)


def fingerprint(item: object) -> int | None:
    """Of a sample of the data on the host, or None if there is none. Reading a device would stall the step."""
    samples = [sample for part in islice(_parts(item), _SAMPLED_PARTS) if (sample := _sample(part))]
    return xxhash.xxh3_64_intdigest(b"".join(samples)) if samples else None


def _sample(part: Any) -> bytes:
    if isinstance(part, torch.Tensor):
        if not part.is_cpu or _is_sparse(part):
            return b""
        flat = tensors.local(part).reshape(-1)
        return bytes(tensors.to_bytes([flat[:: max(1, flat.numel() // _SAMPLED_ELEMENTS)]]))
    if isinstance(part, np.ndarray):
        return b"" if part.dtype.hasobject else part.flat[:: max(1, part.size // _SAMPLED_ELEMENTS)].tobytes()
    return repr(part[:_SAMPLED_ELEMENTS] if isinstance(part, str | bytes) else part).encode()
