"""Describes a tensor as a TensorRecord, and makes a tensor that fits one."""

from typing import NamedTuple

import torch

from samestep import _accelerator as accelerator
from samestep._compat.tensors import shard_of
from samestep._snapshots import tensors
from samestep._snapshots.store import TensorRecord

GRADIENT = ":grad"  # after the name of a parameter


class Entry(NamedTuple):
    """A tensor to be saved or copied."""

    name: str
    unit: str  # the parameter that it belongs to, or "" for the rank's other state
    tensor: torch.Tensor


def describe(entry: Entry) -> TensorRecord:
    local = tensors.local(entry.tensor)
    shard = shard_of(entry.tensor)
    dtype = tensors.dtype_name(local.dtype)
    return TensorRecord(entry.name, entry.unit, dtype, tuple(local.shape), not local.is_cpu, shard, local.nbytes)


def matches(tensor: object, record: TensorRecord) -> bool:
    if not isinstance(tensor, torch.Tensor):
        return False
    local = tensors.local(tensor)
    found = tuple(local.shape), tensors.dtype_name(local.dtype), not local.is_cpu
    return found == (tuple(record.shape), record.dtype, record.on_device)


def allocate(record: TensorRecord) -> torch.Tensor:
    device = accelerator.device() if record.on_device else "cpu"
    return torch.zeros(record.shape, dtype=getattr(torch, record.dtype), device=device)


def blank_record(dtype: str, shape: tuple[int, ...], on_device: bool) -> TensorRecord:
    return TensorRecord("", "", dtype, shape, on_device, None, 0)
