"""Serializes the same tensors again and again without pickling them again."""

from operator import attrgetter
from typing import Any

import torch

from samestep._snapshots import tensors
from samestep._snapshots.device_reads import DeviceReads, Later
from samestep._snapshots.serialization import Refer, take_apart

_form_of = attrgetter("dtype", "shape")


class Template:
    """For a value in which nothing changes but the tensors. The result is that of `serialize_later`.

    Their contents are read every time, since a fused kernel or a write through `.data` leaves no other trace.
    `found` are all the tensors in the value, and `can_hold` must be true of them.
    """

    def __init__(self, value: object, found: list[torch.Tensor], refer: Refer) -> None:
        self.value = value
        self._found = found
        self._layout = self._read_layout()
        head, on_host, on_device = take_apart(value, refer)
        self._on_host: list[bytes | memoryview] = [head, *(tensors.memory(each) for each in on_host if each.numel())]
        self._on_device = [tensors.as_bytes(each) for each in on_device if each.numel()]

    @staticmethod
    def can_hold(found: list[torch.Tensor]) -> bool:
        """Whether each is one run of memory, on the host or on the one GPU."""
        is_plain = all(
            type(each) is torch.Tensor
            and each.layout == torch.strided
            and not (each.is_nested or each.is_quantized)
            and (each.is_cpu or each.is_cuda)
            and each.is_contiguous()
            for each in found
        )
        return is_plain and len({each.device for each in found if each.is_cuda}) <= 1

    def _read_layout(self) -> list[Any]:
        found = self._found
        return [*map(torch.Tensor.data_ptr, found), *map(torch.Tensor.is_contiguous, found), *map(_form_of, found)]

    def is_current(self) -> bool:
        """False once a tensor has got other memory or another shape, as by `resize_()` or an assignment to `.data`."""
        return self._read_layout() == self._layout

    def fill(self, reads: DeviceReads) -> bytes | Later[bytes]:
        head = b"".join(self._on_host)
        if not self._on_device:
            return head
        tail = reads.add([torch.cat(self._on_device)] if len(self._on_device) > 1 else self._on_device)
        return lambda: head + tail()
