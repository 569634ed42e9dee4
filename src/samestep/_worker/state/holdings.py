"""The state of one object that hangs on a trainer, and whether a large one has ever changed."""

from collections import deque
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep._compat import internals
from samestep._snapshots import tensors
from samestep._worker.state import in_place

ALWAYS_CARRIED_BYTES = 16 << 20
MOST_VALUES = 4096  # more is a data set, which set-up makes again
_MOST_ARRAY_BYTES = 32 << 10
_MOST_MODULES_WITH_FIELDS = 32
_SAMPLED_TENSORS = 8
_SAMPLED_ELEMENTS = 64
OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def tensors_in(value: object) -> list[torch.Tensor] | None:
    """None unless the value is data of a moderate count."""
    found: list[torch.Tensor] = []
    pending = [value]
    for _ in range(MOST_VALUES):
        if not pending:
            return found
        item = pending.pop()
        if isinstance(item, dict | list | tuple | set | deque):
            if len(item) > MOST_VALUES or (isinstance(item, dict) and not all(map(in_place.is_data, item))):
                return None
            pending.extend(item.values() if isinstance(item, dict) else item)
        elif not in_place.is_data(item) or (isinstance(item, np.ndarray) and item.nbytes > _MOST_ARRAY_BYTES):
            return None
        elif isinstance(item, torch.Tensor):
            if item.is_meta or item.layout != torch.strided:
                return None
            found.append(item)
    return None


def count_bytes(found: list[torch.Tensor]) -> int:
    return sum(tensors.local(tensor).nbytes for tensor in found)


class ChangeWatch:
    """Large tensors that are as set-up left them, as a frozen teacher's are, need no copy: set-up makes them again."""

    def __init__(self, found: list[torch.Tensor]) -> None:
        self._first = _signs_of(found) if count_bytes(found) > ALWAYS_CARRIED_BYTES else None

    def has_changed(self, found: list[torch.Tensor]) -> bool:
        """Once it has, that stays so."""
        if self._first is not None and self._first != _signs_of(found):
            self._first = None
        return self._first is None

    def end(self) -> None:
        self._first = None


def _signs_of(found: list[torch.Tensor]) -> tuple[Any, ...]:
    """A write through `.data` leaves the version alone, so a few tensors are also sampled."""
    chosen = [tensors.local(tensor) for tensor in found[:: len(found) // _SAMPLED_TENSORS + 1]]
    starts = [tensors.as_bytes(_start_of(tensor)) for tensor in chosen if tensor.numel()]
    samples = tensors.to_bytes([torch.cat([start.to(starts[0].device) for start in starts])] if starts else [])
    return [(id(tensor), internals.version(tensor)) for tensor in found], samples


def _start_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous():
        return tensor.view(-1)[:_SAMPLED_ELEMENTS]
    return tensor[(0,) * (tensor.dim() - 1)][:_SAMPLED_ELEMENTS]


class ModuleHolding:
    """A module's tensors and plain attributes, without the submodules and parameters that are attached."""

    def __init__(self, module: nn.Module, attached: Container[int]) -> None:
        named = {path: each for path, each in module.named_modules() if id(each) not in attached}
        self._sharded: list[Any] = [each for each in named.values() if hasattr(each, "reshard")]
        self._reshard()
        self._modules = named
        self._with_buffers = {path: each for path, each in named.items() if internals.buffer_dict(each)}
        self._with_fields = named if len(named) <= _MOST_MODULES_WITH_FIELDS else {"": module}
        self._params: dict[tuple[str, str], torch.Tensor] = {
            (path, name): param
            for path, each in named.items()
            for name, param in each.named_parameters(recurse=False)
            if id(param) not in attached and not nn.parameter.is_lazy(param)
        }

    def _reshard(self) -> None:
        """A forward pass with no backward pass leaves FSDP's root gathered, and out of step with a replacement."""
        for module in self._sharded:
            module.reshard()

    def all_tensors(self) -> list[torch.Tensor]:
        self._reshard()
        buffers = (buffer for each in self._with_buffers.values() for buffer in internals.buffer_dict(each).values())
        return [*self._params.values(), *(buffer for buffer in buffers if buffer is not None)]

    def named_parameters(self) -> Iterable[tuple[tuple[str, str], torch.Tensor]]:
        return self._params.items()

    def parameter(self, name: tuple[str, str]) -> torch.Tensor:
        return self._params[name]

    def capture(self, with_tensors: bool) -> tuple[Any, ...]:
        training = bytes([module.training for module in self._modules.values()])
        fields = {path: _fields_of(module) for path, module in self._with_fields.items()}
        if not with_tensors:
            return training, fields, None
        buffers = {path: dict(internals.buffer_dict(each)) for path, each in self._with_buffers.items()}
        gradients = {name: param.grad for name, param in self._params.items() if param.grad is not None}
        return training, fields, (self._params, buffers, gradients)

    def restore(self, state: tuple[Any, ...]) -> None:
        training, fields, all_tensors = state
        self._reshard()
        for module, flag in zip(self._modules.values(), training, strict=True):
            module.training = bool(flag)
        for path, saved in fields.items():
            in_place.restore_fields(self._modules[path], saved)
        if all_tensors is None:
            return
        params, buffers, gradients = all_tensors
        for name, param in self._params.items():
            if in_place.merged(param, params[name]) is not param:  # it has moved to another device since
                param.data = params[name]
            param.grad = gradients.get(name)
        for path, saved in buffers.items():
            in_place.restore_items(internals.buffer_dict(self._modules[path]), saved)


def _fields_of(module: nn.Module) -> dict[str, Any]:
    own = ((name, value) for name, value in vars(module).items() if name not in OF_EVERY_MODULE)
    return {name: value for name, value in own if tensors_in(value) is not None}
