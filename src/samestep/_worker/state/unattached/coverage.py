"""What `attach` carries already."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np
import torch

from samestep._snapshots import tensors
from samestep._snapshots.serialization import serialize
from samestep._worker.state.bulk import Unit
from samestep._worker.state.unattached import kinds
from samestep._worker.state.unattached.kinds import Kind

_SAMPLED_ELEMENTS = 256


class AttachedState(Protocol):
    """The registry."""

    attached: dict[str, Any]
    parts: dict[str, Any]
    units: dict[str, Unit]

    def buffers(self) -> dict[str, torch.Tensor]: ...


class Coverage:
    """As of one moment. Make a new one when the attached objects may have grown."""

    def __init__(self, registry: AttachedState) -> None:
        self._registry = registry
        self._objects = {id(obj): obj for pair in registry.attached.items() for obj in self._flatten(*pair)}
        for holder in [*registry.parts.values(), *self._objects.values()]:
            if callable(getattr(type(holder), "covered", None)) and type(holder).__module__.startswith("samestep."):
                self._objects |= {id(obj): obj for obj in holder.covered()}
        for obj in list(self._objects.values()):
            if kinds.kind_of(obj) is Kind.MODULE:
                self._objects |= {id(inner): inner for inner in [*obj.modules(), *obj.parameters()]}
            elif kinds.kind_of(obj) is Kind.OPTIMIZER:
                self._objects |= {id(inner): inner for inner in [obj.state, obj.param_groups, *obj.param_groups]}
        self._objects |= {id(unit.param): unit.param for unit in registry.units.values()}

    def _flatten(self, key: str, obj: Any) -> Iterator[Any]:
        if key in self._registry.parts or not isinstance(obj, list | tuple | dict):
            yield obj
            return
        for name, item in obj.items() if isinstance(obj, dict) else enumerate(obj):
            yield from self._flatten(f"{key}.{name}", item)

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self._objects

    def has_own_state(self, obj: object) -> bool:
        return obj in self and kinds.kind_of(obj) in (Kind.OBJECT, Kind.LIBRARY_OBJECT, Kind.OPTIMIZER)

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        registry = self._registry
        entries = [entry for unit in registry.units.values() for entry in unit.entries()]
        loose = {key: obj for key, obj in registry.attached.items() if isinstance(obj, torch.Tensor)}
        return {entry.name: entry.tensor for entry in entries} | registry.buffers() | loose

    @cached_property
    def _names_by_place(self) -> dict[tuple[Any, ...], str]:
        return {_place(tensor): name for name, tensor in self.tensors.items() if kinds.as_tensor(tensor) is not None}

    def name_of(self, data: torch.Tensor) -> str | None:
        """Of the attached tensor that has the same memory, as the tensors of a module's `state_dict()` do."""
        name = self._names_by_place.get(_place(data))
        return name if name and _place(self.tensors[name]) == _place(data) else None

    def shares_memory(self, data: torch.Tensor) -> bool:
        return data.untyped_storage().data_ptr() in self._storages

    @cached_property
    def _storages(self) -> set[int]:
        gradients = [unit.param.grad for unit in self._registry.units.values() if unit.param.grad is not None]
        found = map(kinds.as_tensor, [*self.tensors.values(), *gradients])
        return {data.untyped_storage().data_ptr() for data in found if data is not None}

    def finder(self) -> Callable[[torch.Tensor], bool]:
        """Tells whether a tensor is among what the attached objects' `state_dict()`s return now, or a copy of it is."""

        @cache
        def samples() -> set[bytes]:
            found = set()

            def collect(obj: object) -> int | None:
                if not isinstance(obj, torch.Tensor | np.ndarray):
                    return None
                data = kinds.as_tensor(obj)
                found.add(b"" if data is None else _sample(data))
                return 0

            for part in self._registry.parts.values():
                serialize(part.capture(), collect)
            return found

        return lambda data: self.shares_memory(data) or _sample(data) in samples()


def _sample(data: torch.Tensor) -> bytes:
    """The same for a copy on another device, or with more precision."""
    spread = data.reshape(-1)[:: max(1, data.numel() // _SAMPLED_ELEMENTS)]
    return tensors.to_bytes([spread.cpu().to(torch.complex128)])


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    data = tensors.local(tensor)
    return data.data_ptr(), data.shape, data.dtype
