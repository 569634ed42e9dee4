"""Parameters and their optimizer state.

A parameter with its optimizer state is a *unit*. A unit is copied from a replica, or backed up, as a whole.
"""

from collections import defaultdict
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
from samestep._snapshots.checkpoints.shares import share_out
from samestep._snapshots.serialization import deserialize, serialize
from samestep._snapshots.store import TensorRecord
from samestep._snapshots.tensor_records import GRADIENT, Entry, allocate, matches
from samestep._worker.state.frameworks import FrameworkPart, FrameworkWrappers
from samestep._worker.state.optimizers import OptimizerPart, ShardedOptimizerPart, UpdateOutcome
from samestep._worker.state.parts import HookStatePart, ModulePart, StatefulPart, TensorPart

_OUTCOME = ""  # in a unit's extras, in place of an optimizer's keyword


@dataclass(eq=False)
class Unit:
    name: str
    param: torch.Tensor
    optimizers: list[tuple[str, Any]] = field(default_factory=list)  # by keyword: those that update it here
    param_replicas: tuple[int, ...] = ()  # the ranks that hold the same parameter
    is_zero: bool = False  # one rank alone updates it, and sends it to its replicas
    outcomes: dict[str, UpdateOutcome] = field(default_factory=dict)  # by keyword: those that are sent with this unit
    is_gathered: bool = False  # each update rewrites it from a framework's master weights
    is_gathered_late: bool = False  # in the next forward pass, so that no checksum of it says anything
    is_master: bool = False  # a framework updates it in a parameter's place, though it may require no gradient
    sharded_by: ShardedOptimizerPart | None = None  # which keeps its gradients elsewhere than in `grad`

    @property
    def replicas(self) -> tuple[int, ...]:
        """The ranks that hold the parameter and the same optimizer state."""
        return () if self.is_zero and self.optimizers else self.param_replicas

    def _prefix(self, keyword: str) -> str:
        return f"{keyword}.state.{self.name.partition('.')[2] or self.name}."

    def entries(self) -> Iterator[Entry]:
        yield Entry(self.name, self.name, self.param)
        for keyword, optimizer in self.optimizers:
            state = optimizer.state.get(self.param)
            if state:
                prefix = self._prefix(keyword)
                for key, value in state.items():
                    if isinstance(value, torch.Tensor):
                        yield Entry(f"{prefix}{key}", self.name, value)

    def gradients(self) -> list[Entry]:
        pieces = self.sharded_by.gradients(self.param) if self.sharded_by else None
        if pieces:
            return [Entry(f"{self.name}.{index}{GRADIENT}", "", piece) for index, piece in enumerate(pieces)]
        return [] if self.param.grad is None else [Entry(self.name + GRADIENT, "", self.param.grad)]

    def extras(self) -> bytes:
        found = {
            (keyword, key): value
            for keyword, optimizer in self.optimizers
            for key, value in optimizer.state.get(self.param, {}).items()
            if not isinstance(value, torch.Tensor)
        }
        found |= {
            (_OUTCOME, keyword): sent for keyword, outcome in self.outcomes.items() if (sent := outcome.as_sent())
        }
        return serialize(found) if found else b""

    def reshape(self, records: list[TensorRecord], extras: bytes) -> list[torch.Tensor]:
        """Makes the optimizer state have exactly the tensors in `records`, and returns them to be filled."""
        records = self._as_if_unmoved(records)
        targets: dict[str, torch.Tensor] = {self.name: self.param}
        loose = deserialize(extras) if extras else {}
        for keyword, outcome in self.outcomes.items():
            outcome.receive(loose.get((_OUTCOME, keyword)))
        for keyword, optimizer in self.optimizers:
            old = optimizer.state.get(self.param, {})
            new = {}
            prefix = self._prefix(keyword)
            for record in records:
                if record.name.startswith(prefix):
                    key = record.name.removeprefix(prefix)
                    new[key] = old[key] if matches(old.get(key), record) else self._make(record)
                    targets[record.name] = new[key]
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


def comparable(units: Iterable[Unit]) -> list[Unit]:
    """Those that change only in an update, and are the same on all of their replicas."""
    return [unit for unit in units if not unit.is_gathered_late]


def masters_in_gathered(units: Mapping[str, Unit]) -> set[str]:
    """Master weights that are views of gathered ones. Filling those overwrites them, so they are filled last."""
    gathered = {unit.param.untyped_storage().data_ptr() for unit in units.values() if unit.is_gathered}
    masters = (unit for unit in units.values() if unit.is_master)
    return {unit.name for unit in masters if unit.param.untyped_storage().data_ptr() in gathered}


def own_share(replicated: list[Unit], rank: int) -> list[Unit]:
    """Those that this rank stages for a checkpoint. Under ZeRO, a parameter's owner stages it with its own state."""
    sizes: dict[tuple[int, ...], dict[str, int]] = defaultdict(dict)
    for unit in replicated:
        if not unit.is_zero:
            sizes[unit.replicas][unit.name] = sum(tensors.local(entry.tensor).nbytes for entry in unit.entries())
    writers = {name: writer for replicas in sizes for name, writer in share_out(sizes[replicas], replicas).items()}
    return [unit for unit in replicated if writers.get(unit.name) == rank]


def fill_units(reader: slots.SlotReader, units: Mapping[str, Unit]) -> int:
    """Fills those of `units` that the slots have. Returns the bytes copied."""
    copied_bytes = 0
    for name, (slot, records, extras) in reader.units.items():
        if name not in units:
            continue
        unit = Unit(name, units[name].param) if slot.label.has_only_weights else units[name]
        records = records if unit.optimizers else records[:1]  # a ZeRO owner's copy has more
        for record, tensor in zip(records, unit.reshape(records, extras), strict=True):
            slot.read(record, tensor)
            copied_bytes += record.nbytes
    return copied_bytes


def find_units(parts: dict[str, Any], known: dict[str, Unit]) -> tuple[dict[str, Unit], FrameworkWrappers]:
    """Every parameter of the attached modules and optimizers, by its name in a checkpoint."""
    optimizers = {keyword: part for keyword, part in parts.items() if isinstance(part, OptimizerPart)}
    frameworks = [part for part in parts.values() if isinstance(part, FrameworkPart)]
    params = _name_params(parts, optimizers, frameworks, known)
    modules = [module for part in parts.values() if isinstance(part, ModulePart) for module in part.modules.values()]
    wrappers = FrameworkWrappers(modules, params.values(), frameworks)
    updated_by: dict[int, list[tuple[str, Any]]] = defaultdict(list)
    for part in optimizers.values():
        part.learn_names(params)
        for name, holder in part.state_holders():
            for param in part.params(holder):
                updated_by[id(param)].append((name, holder))
    under_zero = {id(param) for part in optimizers.values() if part.is_zero for param in part.params(part.optimizer)}
    units = {
        name: Unit(name, param, updated_by[id(param)], wrappers.replicas(param), id(param) in under_zero)
        for name, param in params.items()
    }
    _describe_sharding(units, frameworks, optimizers.values())
    for keyword, part in optimizers.items():
        _send_outcome_with_a_unit(keyword, part, units.values())
    _carry_hook_states(parts, wrappers)
    return units, wrappers


def _describe_sharding(units: dict[str, Unit], frameworks: list[FrameworkPart], parts: Iterable[OptimizerPart]) -> None:
    sharded = [part for part in parts if isinstance(part, ShardedOptimizerPart)]
    owners = {id(param): part for part in sharded for param in part.params(part.optimizer)}
    masters = {id(tensor) for framework in frameworks for tensor in framework.tensors().values()}
    for unit in units.values() if frameworks else ():
        unit.is_gathered = any(framework.is_gathered(unit.param) for framework in frameworks)
        unit.is_gathered_late = any(framework.is_gathered_late(unit.param) for framework in frameworks)
        unit.is_master = id(unit.param) in masters
        unit.sharded_by = owners.get(id(unit.param))


def _send_outcome_with_a_unit(keyword: str, part: OptimizerPart, units: Iterable[Unit]) -> None:
    if part.outcome:
        updated = set(map(id, part.params(part.optimizer)))
        own = [unit for unit in units if id(unit.param) in updated]
        if own:
            next((unit for unit in own if unit.replicas), own[0]).outcomes[keyword] = part.outcome


def _carry_hook_states(parts: dict[str, Any], wrappers: Wrappers) -> None:
    """With the first module, unless the script has attached them itself."""
    first = next((part for part in parts.values() if isinstance(part, ModulePart)), None)
    if first:
        carriers = [part for part in parts.values() if isinstance(part, HookStatePart | StatefulPart)]
        attached = {id(obj) for part in carriers for obj in part.covered()}
        states = {id(state): state for state in wrappers.hook_states() if id(state) not in attached}
        first.carry_hook_states([state for state in states.values() if not isinstance(state, nn.Module)])


def _name_params(
    parts: dict[str, Any], optimizers: dict[str, OptimizerPart], frameworks: list[FrameworkPart], known: dict[str, Unit]
) -> dict[str, torch.Tensor]:
    by_id: dict[int, tuple[str, torch.Tensor]] = {}
    for keyword, part in parts.items():
        if isinstance(part, ModulePart):
            for path, found in part.module.named_parameters():
                name = plain_name(keyword, part.is_ddp, path)
                # While FSDP has a module gathered, its attribute is a temporary.
                param = known[name].param if name in known and tensors.is_dtensor(known[name].param) else found
                is_placeholder = any(framework.is_placeholder(param) for framework in frameworks)
                if not (is_placeholder or nn.parameter.is_lazy(param)):
                    by_id.setdefault(id(param), (name, param))
    for framework in frameworks:
        for name, tensor in framework.tensors().items():
            by_id.setdefault(id(tensor), (name, tensor))
    attached = {id(part.tensor): keyword for keyword, part in parts.items() if isinstance(part, TensorPart)}
    for part in optimizers.values():
        for name, layer in part.layers.items():
            for index, param in enumerate(part.params(layer)):
                by_id.setdefault(id(param), (attached.get(id(param), f"{name}.param{index}"), param))
    return dict(by_id.values())
