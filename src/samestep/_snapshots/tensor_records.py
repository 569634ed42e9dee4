"""Describes a tensor as a TensorRecord, and makes a tensor that fits one."""

from typing import Any, NamedTuple

import torch

from samestep import _accelerator as accelerator
from samestep._snapshots import tensors
from samestep._snapshots.store import TensorRecord

_shards: dict[Any, Any] = {}  # by DTensor layout: working out a shard's offset is slow


class Entry(NamedTuple):
    """A tensor to be saved or copied."""

    name: str
    unit: str  # the parameter that it belongs to, or "" for the rank's other state
    tensor: torch.Tensor


def describe(entry: Entry) -> TensorRecord:
    here = tensors.local(entry.tensor)
    spec = getattr(entry.tensor, "_spec", None)
    if spec not in _shards:
        _shards[spec] = tensors.shard_of(entry.tensor)
    dtype = tensors.dtype_name(here.dtype)
    return TensorRecord(entry.name, entry.unit, dtype, tuple(here.shape), not here.is_cpu, _shards[spec], here.nbytes)


def matches(tensor: object, record: TensorRecord) -> bool:
    if not isinstance(tensor, torch.Tensor):
        return False
    here = tensors.local(tensor)
    found = tuple(here.shape), tensors.dtype_name(here.dtype), not here.is_cpu
    return found == (tuple(record.shape), record.dtype, record.on_device)


def allocate(record: TensorRecord) -> torch.Tensor:
    device = accelerator.device() if record.on_device else "cpu"
    return torch.zeros(record.shape, dtype=getattr(torch, record.dtype), device=device)


def blank_record(dtype: str, shape: tuple[int, ...], on_device: bool) -> TensorRecord:
    return TensorRecord("", "", dtype, shape, on_device, None, 0)
