"""Keeps a marked call's arguments, so that a redo sees them as the first try did."""

import io
from collections.abc import Callable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset

from samestep._compat import internals
from samestep._snapshots import tensors

_DEPTH = 6
_WIDTH = 4096  # a longer container is a data set, not a batch
_SAMPLED_ELEMENTS = 256
_SAMPLED_TENSORS = 8
_NOT_DATA = (torch.nn.Parameter, torch.optim.Optimizer, DataLoader, Dataset, io.IOBase, ModuleType)


class Arguments:
    """Copies the tensors and notes the containers, so that `restore` can undo what the body did to them."""

    def __init__(self, function: str, args: tuple[Any, ...], kwargs: dict[str, Any], attached: set[int]) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                raise TypeError(
                    f"{function}() was given an iterator ({type(value).__name__}), which a redo would find used up; "
                    "take the items out first, and pass them in a list"
                )
        self.args = args
        self.kwargs = kwargs
        self._undo: list[Callable[[], object]] = []
        self._seen = set(attached)
        self._hash = xxhash.xxh3_64()
        self._sampled = 0
        for value in (*args, *kwargs.values()):
            self._keep(value, _DEPTH)

    @property
    def fingerprint(self) -> int:
        """Of a sample of the data: enough to notice that a replacement has another batch."""
        return self._hash.intdigest()

    def holds(self, value: object) -> bool:
        return id(value) in self._seen

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, value: Any, depth: int) -> None:
        if type(value) is int:
            self._hash.update(str(value).encode())
        if isinstance(value, int | float | str | bytes | None) or id(value) in self._seen or not depth:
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
                self._keep(child, depth - 1)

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
        if copy.is_cpu and self._sampled < _SAMPLED_TENSORS:
            self._sampled += 1
            flat = copy.reshape(-1)
            self._hash.update(tensors.to_bytes([flat[:: max(1, flat.numel() // _SAMPLED_ELEMENTS)]]))


def _refill(mapping: MutableMapping[Any, Any], items: dict[Any, Any]) -> None:
    if list(mapping) != list(items) or any(mapping[key] is not value for key, value in items.items()):
        mapping.clear()
        for key, value in items.items():
            mapping[key] = value
