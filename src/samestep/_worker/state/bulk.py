"""Parameters and their optimizer state. A parameter with its state is a *unit*, and has replicas or a backup as one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec import structs
from torch import nn

from samestep._compat.parallelism import Wrappers
from samestep._protocol.errors import SamestepError
from samestep._snapshots import slots, tensors
from samestep._snapshots.checkpoints.names import plain_name
from samestep._snapshots.serialization import deserialize, serialize
from samestep._snapshots.store import TensorRecord
from samestep._snapshots.tensor_records import Entry, allocate, matches
from samestep._worker.state.parts import ModulePart, OptimizerPart, TensorPart

GRADIENT = ":grad"


@dataclass(eq=False)
class Unit:
    name: str
    param: torch.Tensor
    optimizers: list[tuple[str, Any]] = field(default_factory=list)  # by keyword: those that update it here
    param_replicas: tuple[int, ...] = ()  # the ranks that hold the same parameter
    is_zero: bool = False  # one rank alone updates it, and sends it to its replicas

    @property
    def replicas(self) -> tuple[int, ...]:
        """The ranks that hold the parameter and the same optimizer state."""
        return () if self.is_zero and self.optimizers else self.param_replicas

    def _prefix(self, keyword: str) -> str:
        return f"{keyword}.state.{self.name.partition('.')[2] or self.name}."

    def entries(self) -> Iterator[Entry]:
        yield Entry(self.name, self.name, self.param)
        for keyword, optimizer in self.optimizers:
            if state := optimizer.state.get(self.param):
                prefix = self._prefix(keyword)
                for key, value in state.items():
                    if isinstance(value, torch.Tensor):
                        yield Entry(f"{prefix}{key}", self.name, value)

    def extras(self) -> bytes:
        found = {
            (keyword, key): value
            for keyword, optimizer in self.optimizers
            for key, value in optimizer.state.get(self.param, {}).items()
            if not isinstance(value, torch.Tensor)
        }
        return serialize(found) if found else b""

    def reshape(self, records: list[TensorRecord], extras: bytes) -> list[torch.Tensor]:
        """Makes the optimizer state have exactly the tensors in `records`, and returns them to be filled."""
        records = self._as_if_unmoved(records)
        targets: dict[str, torch.Tensor] = {self.name: self.param}
        loose = deserialize(extras) if extras else {}
        for keyword, optimizer in self.optimizers:
            old, new, prefix = optimizer.state.get(self.param, {}), {}, self._prefix(keyword)
            for record in records:
                if record.name.startswith(prefix):
                    key = record.name.removeprefix(prefix)
                    new[key] = targets[record.name] = old[key] if matches(old.get(key), record) else self._make(record)
            new.update({key: value for (owner, key), value in loose.items() if owner == keyword})
            if new:
                optimizer.state[self.param] = new
            else:
                optimizer.state.pop(self.param, None)
        for record in records:
            if not matches(targets.get(record.name), record):
                here = targets.get(record.name)
                found = "does not exist" if here is None else f"is {here.dtype} {list(tensors.local(here).shape)}"
                raise SamestepError(
                    f"the saved state is from another model: {record.name} was {record.dtype} {list(record.shape)} "
                    f"and {found} in this one; use the same model and optimizer"
                )
        return [targets[record.name] for record in records]

    def _as_if_unmoved(self, records: list[TensorRecord]) -> list[TensorRecord]:
        """The copy may be from after the script moved its model, as Lightning does to the CPU when training ends."""
        on_device = {entry.name: not tensors.local(entry.tensor).is_cpu for entry in self.entries()}
        if records[0].on_device == on_device[self.name]:
            return records
        # An optimizer keeps its count of steps on the CPU, unless it is fused.
        defaults = [on_device[self.name] and bool(record.shape) for record in records]
        return [
            structs.replace(record, on_device=on_device.get(record.name, default))
            for record, default in zip(records, defaults, strict=True)
        ]

    def _make(self, record: TensorRecord) -> torch.Tensor:
        if matches(self.param, record) and (record.shard is None) != tensors.is_dtensor(self.param):
            return torch.empty_like(self.param.detach())  # with its strides and its place on the mesh
        return allocate(record)


def extras_of(units: Iterable[Unit]) -> dict[str, bytes]:
    return {unit.name: extras for unit in units if (extras := unit.extras())}


def fill_units(shelf: slots.Shelf, units: Mapping[str, Unit]) -> dict[str, TensorRecord]:
    """Fills those of `units` that the slots have. Returns what was copied."""
    copied = {}
    for name, (slot, records, extras) in shelf.units.items():
        if name in units:
            records = records if units[name].optimizers else records[:1]  # a ZeRO owner's copy has more
            for record, tensor in zip(records, units[name].reshape(records, extras), strict=True):
                slots.read(slot, record, tensor)
                copied[record.name] = record
    return copied


def find_units(parts: dict[str, Any], known: dict[str, Unit]) -> tuple[dict[str, Unit], Wrappers]:
    by_id: dict[int, Unit] = {}
    modules: list[nn.Module] = []
    for keyword, part in parts.items():
        if isinstance(part, ModulePart):
            modules += part.modules.values()
            for path, found in part.module.named_parameters():
                name = plain_name(keyword, part.is_ddp, path)
                # While FSDP has a module gathered, its attribute is a temporary.
                param = known[name].param if name in known and tensors.is_dtensor(known[name].param) else found
                if not nn.parameter.is_lazy(param):
                    by_id.setdefault(id(param), Unit(name, param))
    names = {id(part.tensor): keyword for keyword, part in parts.items() if isinstance(part, TensorPart)}
    optimizers = {keyword: part for keyword, part in parts.items() if isinstance(part, OptimizerPart)}
    for keyword, part in optimizers.items():
        for index, param in enumerate(_params(part.optimizer)):
            unit = by_id.setdefault(id(param), Unit(names.get(id(param), f"{keyword}.param{index}"), param))
            unit.is_zero |= part.is_zero
        for param in _params(part.local):
            by_id[id(param)].optimizers.append((keyword, part.local))
    units = {unit.name: unit for unit in by_id.values()}
    wrappers = Wrappers(modules, (unit.param for unit in units.values()))
    for unit in units.values():
        unit.param_replicas = wrappers.replicas(unit.param)
    for part in optimizers.values():
        part.names = {key: unit.name for key, unit in by_id.items()}
        part.params = {name: unit.param for name, unit in units.items()}
    return units, wrappers


def _params(optimizer: Any) -> Iterable[torch.Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])
