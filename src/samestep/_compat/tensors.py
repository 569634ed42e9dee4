"""The private parts of DTensor. These functions run in every training step."""

import sys
from typing import Any

import torch

Shard = tuple[tuple[int, ...], tuple[int, ...]]  # the whole tensor's shape, and the offset of this rank's part

_shards: dict[Any, Shard | None] = {None: None}  # by DTensor layout, because working out an offset is slow


def is_dtensor(tensor: object) -> bool:
    # The module is looked up and not imported: that takes a second, and no DTensor exists before it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, as a plain tensor that shares its memory but not its version counter."""
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        inner: Any = getattr(tensor, "_local_tensor", tensor)
        tensor = inner.wait() if type(inner).__name__ == "AsyncCollectiveTensor" else inner
    return tensor.data


def shard_of(tensor: Any) -> Shard | None:
    """Where this rank's part of a DTensor lies in the whole. None for any other tensor."""
    layout = getattr(tensor, "_spec", None)
    if layout not in _shards:
        if not is_dtensor(tensor):
            return None
        _shards[layout] = tuple(tensor.shape), tuple(tensor.__create_chunk_list__()[0].offsets)
    return _shards[layout]
