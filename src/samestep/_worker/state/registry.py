"""Everything that a script has attached."""

import operator
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import Any

import torch
import xxhash
from msgspec import Struct

from samestep._compat.internals import sum_of_versions
from samestep._protocol.errors import AttachError, SamestepError
from samestep._snapshots import digests, tensors
from samestep._snapshots.checkpoints.names import plain_name
from samestep._snapshots.device_reads import DeviceReads, Later
from samestep._snapshots.serialization import Refer, deserialize, serialize, serialize_if_plain, serialize_later
from samestep._snapshots.slots import SlotReader
from samestep._snapshots.templates import Template
from samestep._snapshots.tensor_records import Entry, allocate, blank_record, describe, matches
from samestep._worker.state import bulk, loaders, rng
from samestep._worker.state.bulk import Unit
from samestep._worker.state.parts import ModulePart, OptimizerPart, ScalerPart, check_picklable, make_all_parts
from samestep._worker.state.unattached.changes import Changes, Purpose

# The small state is taken four times a step. A tensor above this goes with the backup instead, twice a step.
INLINE_BYTES = 32 << 10

_UNATTACHED = "(unattached)"  # beside the keywords of `attach`; checkpoints store it

_requires_grad = operator.attrgetter("requires_grad")
_gradient = operator.attrgetter("grad")

Refill = Callable[[str, torch.Tensor], None]


class SmallState(Struct, frozen=True):
    """What differs from rank to rank, or changes outside the update: RNG states, buffers, schedulers, counters."""

    blob: bytes
    large: list[Entry]  # left out of the blob
    large_checksum: int = 0  # of their names, shapes and contents; 0 only if there are none, or it was not asked for


class Registry:
    """Splits the attached objects into units, which are large and change only in an update, and the small state.

    Both are restored in place, because the script, DDP and the optimizers hold references to the same tensors.
    """

    def __init__(self, attached: dict[str, Any]) -> None:
        if "options" in attached:
            raise AttachError("samestep.attach(options=...): the keyword `options` is reserved; choose another name")
        self.attached = attached
        self.parts: dict[str, Any] = make_all_parts(attached)
        self.optimizers = [part for part in self.parts.values() if isinstance(part, OptimizerPart)]
        self.scalers = [part for part in self.parts.values() if isinstance(part, ScalerPart)]
        self._modules = {key: part for key, part in self.parts.items() if isinstance(part, ModulePart)}
        for scaler in self.scalers:
            scaler.follow([part.optimizer for part in self.optimizers])
        self.units: dict[str, Unit] = {}
        self.unattached: Changes | None = None  # from the end of set-up
        self._not_plain: set[str] = set()
        self._templates: dict[str, tuple[Template, list[Entry]]] = {}  # by keyword, with the large tensors
        self._bucket_views: dict[int, torch.Tensor] = {}
        self.scan()
        for key, part in self.parts.items():
            check_picklable(key, part)

    def replace(self, attached: dict[str, Any]) -> None:
        """In place, since all that protects the state holds this object."""
        Registry.__init__(self, attached)

    def scan(self) -> None:
        """Looks again at what the attached objects are made of."""
        for part in self._modules.values():
            part.scan()
        self.units, self.wrappers = bulk.find_units(self.parts, self.units)
        self._params = [unit.param for unit in self.units.values()]
        self._optimized = self._count_optimized()
        names = {id(unit.param): unit.name for unit in self.units.values()}
        every_name = {
            plain_name(key, part.is_ddp, path): names.get(id(param))
            for key, part in self._modules.items()
            for path, param in part.module.named_parameters(remove_duplicate=False)
        }
        aliases = {alias: name for alias, name in every_name.items() if name not in (alias, None)}
        self._names = serialize(({key: part.is_ddp for key, part in self._modules.items()}, aliases))

    def scan_sharded(self) -> None:
        """An evaluation before `attach` leaves FSDP's root gathered, with temporaries in place of its parameters."""
        self.wrappers.reshard()
        self.units = {}
        self.scan()

    def _count_optimized(self) -> int:
        return sum(len(group["params"]) for part in self.optimizers for group in part.optimizer.param_groups)

    def scan_if_grown(self) -> None:
        if self._count_optimized() != self._optimized:
            self.scan()

    def versions(self) -> int:
        """Rises when a parameter is changed in place."""
        return sum_of_versions(self._params)

    def has_gradients(self) -> bool:
        return any(param.grad is not None for param in self._params)

    def gradients(self, units: Iterable[Unit]) -> list[Entry]:
        return [entry for unit in units for entry in unit.gradients()]

    def capture(self, reads: DeviceReads | None = None, checksums_large: bool = False) -> SmallState:
        """If any of the state is on a GPU, this waits for `reads`. So add to that batch before, and not after."""
        reads = reads or DeviceReads()
        large: list[Entry] = []
        pending = {key: self._capture_part(key, part, reads, large) for key, part in self.parts.items()}
        if self.unattached:
            pending[_UNATTACHED] = self.unattached.capture(reads, large)
        large_checksum = _checksum(large, reads) if checksums_large and large else 0
        blobs = {key: blob if isinstance(blob, bytes) else blob() for key, blob in pending.items()}
        # Checkpoints hold this tuple.
        whole = rng.capture(), loaders.capture(), blobs, self._param_flags(), self.wrappers.flags(), self._names
        return SmallState(serialize_if_plain(whole) or serialize(whole), large, large_checksum)

    def _param_flags(self) -> bytes:
        """A byte for each parameter: 1 if it requires a gradient, plus 2 if it has one. No loop runs in Python."""
        requiring = int.from_bytes(map(_requires_grad, self._params))
        having = int.from_bytes(map(operator.is_not, map(_gradient, self._params), repeat(None)))
        return (requiring + 2 * having).to_bytes(len(self._params))

    def _capture_part(self, key: str, part: Any, reads: DeviceReads, large: list[Entry]) -> bytes | Later[bytes]:
        state = part.capture()
        if key in self._modules and part.is_only_buffers(state):
            template = self._template_for(key, part, state)
            if template:
                large += template[1]
                return template[0].fill(reads)
        blob = None if key in self._not_plain else serialize_if_plain(state)
        if blob is None:
            self._not_plain.add(key)
        return blob or serialize_later(state, reads, self._referrer(key, part, large))

    def _template_for(self, key: str, part: ModulePart, state: object) -> tuple[Template, list[Entry]] | None:
        known = self._templates.get(key)
        if known and known[0].value is state and known[0].is_current():
            return known
        self._templates.pop(key, None)
        buffers = [buffer for _, buffer in part.buffers()]
        if Template.can_hold(buffers):
            large: list[Entry] = []
            self._templates[key] = Template(state, buffers, self._referrer(key, part, large)), large
        return self._templates.get(key)

    def _referrer(self, key: str, part: Any, large: list[Entry]) -> Refer:
        """Keeps the units' tensors and large ones out of a part's blob, and appends the large ones to `large`."""
        aliases: dict[tuple[int, int], str] | None = None
        first = len(large)

        def refer(obj: Any) -> object | None:
            nonlocal aliases
            if not isinstance(obj, torch.Tensor) or obj.layout != torch.strided or tensors.is_dtensor(obj):
                return None
            if not isinstance(part, ModulePart | OptimizerPart | ScalerPart) and obj.numel():
                # A user's state_dict() may hold the model's own tensors, which are restored with their unit.
                if aliases is None:
                    aliases = {_place(entry.tensor): entry.name for entry in self.entries(self.units.values())}
                name = aliases.get(_place(obj))
                if name:
                    return name, None
            if obj.nbytes <= INLINE_BYTES:
                return None
            large.append(Entry(self._name_large(key, part, obj, len(large) - first), "", obj))
            record = describe(large[-1])
            return record.name, (record.dtype, record.shape, record.on_device)

        return refer

    @staticmethod
    def _name_large(key: str, part: Any, tensor: torch.Tensor, ordinal: int) -> str:
        if isinstance(part, ModulePart):
            for path, buffer in part.buffers():
                if buffer is tensor:
                    return plain_name(key, part.is_ddp, path)
        return f"{key}.tensor{ordinal}"

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            plain_name(key, part.is_ddp, path): buffer
            for key, part in self._modules.items()
            for path, buffer in part.buffers()
        }

    def restore(self, blob: bytes, refill: Refill | None = None, purpose: Purpose = Purpose.REPLAY) -> None:
        """Large tensors are left as they are, unless `refill` is given to fill them."""
        random_states, loader_states, blobs, flags, wrapper_flags, _ = deserialize(blob)
        unattached = blobs.pop(_UNATTACHED, None)
        if blobs.keys() != self.parts.keys():
            differing = ", ".join(sorted(blobs.keys() ^ self.parts.keys()))
            raise SamestepError(f"the saved state is from another script: only one of them attaches {differing}")
        # First, so that an attached object's own load_state_dict() has the last word on its attributes.
        if unattached and self.unattached:
            self.unattached.restore(unattached, refill, purpose)
        for key, part in self.parts.items():
            part.restore(deserialize(blobs[key], self._resolver(key, part, refill)))
        self.scan_if_grown()
        if len(flags) != len(self._params):
            raise SamestepError(
                f"the saved state is from another model: it has {len(flags)} parameters and this one "
                f"{len(self._params)}; use the same model"
            )
        for param, flag in zip(self._params, flags, strict=True):
            if param.requires_grad != bool(flag & 1):
                param.requires_grad_(bool(flag & 1))
            self._clear_gradient(param, keep=bool(flag & 2))
        self.wrappers.restore_flags(wrapper_flags)
        loaders.restore(loader_states)
        rng.restore(random_states)

    def _clear_gradient(self, param: torch.Tensor, keep: bool) -> None:
        # DDP rounds a gradient that is a view of its bucket differently from one that isn't, so a view is put back.
        if param.grad is not None and self.wrappers.has_bucket_view(param):
            self._bucket_views[id(param)] = param.grad
        if not keep:
            param.grad = None
            return
        if param.grad is None:
            view = self._bucket_views.get(id(param))
            param.grad = torch.empty_like(param) if view is None else view
        (param.grad if param.grad.is_sparse else tensors.local(param.grad)).zero_()

    def restore_all(self, blob: bytes, reader: SlotReader | None, units: Mapping[str, Unit]) -> None:
        """The small state, with its large tensors and any gradients from `reader`, and those of `units` that it has."""
        if reader:
            bulk.fill_units(reader, units)
        self.restore(blob, reader.refill if reader else None, Purpose.CONTINUE)
        for entry in self.gradients(self.units.values()) if reader else []:
            assert reader
            reader.refill(entry.name, entry.tensor)

    def _resolver(self, key: str, part: Any, refill: Refill | None) -> Callable[[Any], torch.Tensor]:
        current: dict[str, torch.Tensor] | None = None

        def resolve(reference: tuple[str, Any]) -> torch.Tensor:
            nonlocal current
            name, layout = reference
            if current is None:
                large: list[Entry] = []
                serialize(part.capture(), self._referrer(key, part, large))
                current = {entry.name: entry.tensor for entry in [*self.entries(self.units.values()), *large]}
            if layout is None:
                return tensors.local(current[name]) if name in current else torch.zeros(())
            record = blank_record(*layout)
            tensor = current[name] if matches(current.get(name), record) else allocate(record)
            if refill:
                refill(name, tensor)
            return tensor

        return resolve

    @staticmethod
    def entries(units: Iterable[Unit]) -> list[Entry]:
        return [entry for unit in units for entry in unit.entries()]

    def final_digest(self) -> str:
        """Of this rank's weights, buffers and optimizer state."""
        self.scan()
        named = {entry.name: entry.tensor for entry in self.entries(self.units.values())} | self.buffers()
        return f"{tensors.digest(named[name] for name in sorted(named)):016x}"


def _checksum(entries: list[Entry], reads: DeviceReads) -> int:
    layout = " ".join(f"{name} {tensor.dtype} {tensor.shape} {tensor.is_cpu}" for name, _, tensor in entries)
    contents = digests.digest_later([entry.tensor for entry in entries], reads)
    return xxhash.xxh3_64_intdigest(layout.encode(), seed=contents()) or 1


def _place(tensor: torch.Tensor) -> tuple[int, int]:
    here = tensors.local(tensor)
    return here.data_ptr(), here.nbytes
