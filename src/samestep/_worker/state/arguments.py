"""Keeps a marked call's arguments, so that a redo sees them as the first try did."""

import io
from collections.abc import Callable, Container, Iterator, MutableMapping
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset

from samestep._compat import internals
from samestep._snapshots import digests, tensors
from samestep._snapshots.device_reads import DeviceReads, Later

_DEPTH = 6
_WIDTH = 4096  # a longer container is a data set, not a batch
_SCALARS = (int, float, str, bytes, np.generic)
_BLOCK_ELEMENTS = 1024
_SAMPLED_TENSORS = 256
_SAMPLED_ARRAY_ELEMENTS = 16 << 10
_SAMPLED_CHARACTERS = 4096
_NOT_DATA = (torch.nn.Parameter, torch.optim.Optimizer, DataLoader, Dataset, io.IOBase, ModuleType)


def refuse_iterators(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """One that samestep follows can go back for a redo."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not hasattr(value, "can_be_rebuilt"):
            raise TypeError(
                f"{function}() was given an iterator ({type(value).__name__}), which a redo would find used up; "
                "take the items out first, and pass them in a list"
            )


class Arguments:
    """Copies the tensors and notes the containers, so that `restore` can undo what the body did to them."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        attached: set[int],
        from_setup: Container[object] = (),
    ) -> None:
        self.args = args
        self.kwargs = kwargs
        self._from_setup = from_setup
        self._undo: list[Callable[[], object]] = []
        self._seen = set(attached)
        self._hash = xxhash.xxh3_64()
        self._tensors: list[torch.Tensor] = []
        self._contents: Later[int] | None = None
        for value in (*args, *kwargs.values()):
            self._keep(value, _DEPTH, is_setting=False)

    def begin_fingerprint(self, reads: DeviceReads) -> None:
        self._contents = self._contents or digests.sample_later(
            self._tensors[:_SAMPLED_TENSORS], reads, _BLOCK_ELEMENTS
        )

    @cached_property
    def fingerprint(self) -> int:
        """Of the numbers, the strings and a large sample of the data: enough to notice another batch."""
        self.begin_fingerprint(DeviceReads())
        assert self._contents
        return ~((self._hash.intdigest() ^ self._contents()) >> 1)

    def holds(self, value: object) -> bool:
        return id(value) in self._seen

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, value: Any, depth: int, is_setting: bool) -> None:
        """`is_setting` within an object from the set-up, whose paths and times may be this process's own."""
        if type(value) is int or (isinstance(value, _SCALARS) and not is_setting):
            self._hash.update(repr(value[:_SAMPLED_CHARACTERS] if isinstance(value, str | bytes) else value).encode())
        if isinstance(value, _SCALARS) or value is None or id(value) in self._seen or not depth:
            return
        if (
            isinstance(value, _NOT_DATA)
            or callable(value)
            or type(value).__module__.startswith(("samestep", "logging"))
        ):
            return
        self._seen.add(id(value))
        children: Any = ()
        if isinstance(value, torch.Tensor):
            self._keep_tensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                copy = value.copy()
                self._undo.append(lambda: np.copyto(value, copy))
            if not value.dtype.hasobject:
                self._hash.update(value.flat[:: max(1, value.size // _SAMPLED_ARRAY_ELEMENTS)].tobytes())
        elif isinstance(value, tuple):
            children = value
        elif isinstance(value, list):
            children = list(value)
            self._undo.append(lambda: value.__setitem__(slice(None), children))
        elif isinstance(value, dict) or hasattr(value, "__dict__"):
            mapping: MutableMapping[Any, Any] = value if isinstance(value, dict) else vars(value)
            items = dict(mapping)
            children = items.values()
            self._undo.append(lambda: _refill(mapping, items))
        if len(children) <= _WIDTH:
            for child in children:
                self._keep(child, depth - 1, is_setting or value in self._from_setup)

    def _keep_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided:
            return
        data = tensors.local(tensor)
        copy = data.clone()
        version = internals.version(tensor)
        requires_grad = tensor.requires_grad
        is_plain = type(tensor) is torch.Tensor
        had_grad = tensor.is_leaf and tensor.grad is not None

        def undo() -> None:
            with torch.inference_mode(tensor.is_inference()):
                if 0 not in data.stride() or internals.version(tensor) != version:
                    data.copy_(copy)
                if is_plain:
                    tensor.data = data  # its shape may have been changed in place too
            if tensor.is_leaf and not tensor.is_inference():
                tensor.requires_grad_(requires_grad)
                if not had_grad:
                    tensor.grad = None

        self._undo.append(undo)
        if type(copy) is torch.Tensor and not (copy.is_meta or copy.is_nested):
            self._tensors.append(copy)


def _refill(mapping: MutableMapping[Any, Any], items: dict[Any, Any]) -> None:
    if list(mapping) != list(items) or any(mapping[key] is not value for key, value in items.items()):
        mapping.clear()
        for key, value in items.items():
            mapping[key] = value
