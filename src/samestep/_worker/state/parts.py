"""Each kind of attached object: how to take its small, own state and put it back in place.

Parameters and their optimizer state are large and stand still between updates, so `bulk.py` has those.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.data import DataLoader

from samestep._compat import internals, parallelism
from samestep._protocol.errors import AttachError, SamestepError
from samestep._snapshots import tensors
from samestep._snapshots.serialization import serialize
from samestep._worker.state import frameworks, in_place
from samestep._worker.state.in_place import restore_items
from samestep._worker.state.module_buffers import ModuleBuffers
from samestep._worker.state.optimizers import OptimizerPart as OptimizerPart
from samestep._worker.state.own_state import ModuleOwnState, Surroundings

# They add no state to their `optimizer`.
_THIN_WRAPPERS = frozenset({"AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer"})


class StatePart(Protocol):
    def capture(self) -> Any: ...
    def restore(self, state: Any) -> None: ...


class ModulePart:
    def __init__(self, module: nn.Module, key: str = "") -> None:
        self.module = module
        self._key = key
        self._surroundings: Surroundings | None = None
        self._own: dict[str, ModuleOwnState] = {}  # by path
        self._hook_states: list[HookStatePart] = []
        self.is_ddp = isinstance(internals.without_compile(module), nn.parallel.DistributedDataParallel)
        self.scan()

    def scan(self) -> None:
        self.modules = dict(self.module.named_modules())
        self._buffers = ModuleBuffers(self.modules)
        base = nn.Module.get_extra_state
        self._with_extra = {name: m for name, m in self.modules.items() if type(m).get_extra_state is not base}
        self._unreduced = parallelism.UnreducedGradients(self.modules.values())
        self._find_own_states()

    def _find_own_states(self) -> None:
        """A module's state_dict() includes those of its submodules, so only the outermost are asked."""
        found: dict[str, ModuleOwnState] = {}
        inside: str | None = None
        for path, module in self.modules.items():  # each comes before its submodules
            if (inside is None or not path.startswith(inside)) and internals.module_adds_to_state_dict(module):
                inside = f"{path}." if path else ""
                known = self._own.get(path)
                name = f"{self._key}.{path}".rstrip(".")
                found[path] = known if known and known.module is module else ModuleOwnState(name, module)
                found[path].look_again()
        self._own = found
        if self._surroundings:
            self.start(self._surroundings)

    def start(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        for own in self._own.values():
            own.start(surroundings, len(self._own))

    def carry_hook_states(self, states: list[object]) -> None:
        self._hook_states = list(map(HookStatePart, states))

    def covered(self) -> Iterable[object]:
        return [part.state for part in self._hook_states]

    def buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._buffers.named()

    def is_only_buffers(self, state: object) -> bool:
        """Of what `capture` has just returned. If so, it returns that same object until a flag or a buffer is set."""
        return state is self._buffers.last

    def capture(self) -> Any:
        common = self._buffers.capture()
        if self._with_extra:
            common = *common[:2], {path: module.get_extra_state() for path, module in self._with_extra.items()}
        own = {path: found for path, state in self._own.items() if (found := state.capture())}
        hook_states = [part.capture() for part in self._hook_states]
        more = own, hook_states, self._unreduced.capture()
        return (*common, *more) if any(more) else common

    def restore(self, state: Any) -> None:
        training, buffers, extra, *more = state
        if len(training) != len(self.modules) or not buffers.keys() <= self.modules.keys():
            raise SamestepError("the saved state is from another model: its modules differ; use the same model")
        for module, flag in zip(self.modules.values(), training, strict=True):
            module.training = bool(flag)
        for path, saved in buffers.items():
            restore_items(internals.buffer_dict(self.modules[path]), saved)
        for path, saved in extra.items():
            self.modules[path].set_extra_state(saved)
        own, hook_states, unreduced = more or (dict[str, Any](), [], {})
        self._unreduced.restore(unreduced)
        for path, own_state in self._own.items():
            own_state.restore(own.get(path))
        for part, saved in zip(self._hook_states, hook_states, strict=False):
            part.restore(saved)
        if self._surroundings and (len(hook_states) > len(self._hook_states) or own.keys() - self._own.keys()):
            self._surroundings.report_inexact(
                f"a hook with state was added to {self._key} in a part of the script that a replacement skips; "
                "add it before the first loop"
            )


class HookStatePart:
    """The state of a DDP comm hook. Its process groups stay the replacement's own."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def capture(self) -> Any:
        state = self.state
        if _is_stateful(state):
            return state.state_dict()
        if isinstance(state, dict):
            return {key: value for key, value in state.items() if in_place.is_data(value)}
        return state if in_place.is_data(state) else in_place.data_fields(state)

    def restore(self, saved: Any) -> None:
        state = self.state
        if _is_stateful(state):
            state.load_state_dict(saved)
        elif isinstance(state, dict):
            restore_items(state, {key: value for key, value in state.items() if not in_place.is_data(value)} | saved)
        elif in_place.is_data(state):
            in_place.merged(state, saved)
        else:
            in_place.restore_fields(state, saved)

    def covered(self) -> Iterable[object]:
        return [self.state]


class ScalerPart:
    """A GradScaler's state_dict() lacks what it knows of the step under way."""

    def __init__(self, scaler: Any) -> None:
        self.scaler = scaler
        self._optimizers: list[Any] = []

    def follow(self, optimizers: list[Any]) -> None:
        self._optimizers = optimizers

    def capture(self) -> Any:
        under_way = internals.scaler_step_states(self.scaler) if self.scaler.is_enabled() else {}
        return internals.scaler_state(self.scaler), [under_way.get(id(optimizer)) for optimizer in self._optimizers]

    def restore(self, state: Any) -> None:
        saved, under_way = state
        if not self.scaler.is_enabled():
            return
        numbers = {key: saved[key].item() for key in internals.SCALER_TENSORS if torch.is_tensor(saved.get(key))}
        self.scaler.load_state_dict(saved | numbers)
        states = internals.scaler_step_states(self.scaler)
        for optimizer, flags in zip(self._optimizers, under_way, strict=True):
            if flags is None:
                states.pop(id(optimizer), None)
            else:
                states[id(optimizer)].update(flags)  # in place: step() holds this dict while it runs

    def force_update(self, forced: bool) -> None:
        """Makes step() reach the optimizer whatever the gradients are."""
        internals.force_scaler_step(self.scaler, forced)


class StatefulPart:
    def __init__(self, obj: Any) -> None:
        self.capture = obj.state_dict
        self.restore = obj.load_state_dict
        self._obj = obj

    def covered(self) -> Iterable[object]:
        is_ours = type(self._obj).__module__.startswith("samestep.")
        return [self._obj, *(self._obj.covered() if is_ours and hasattr(self._obj, "covered") else ())]


class DictPart:
    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values

    def capture(self) -> Any:
        return dict(self._values) if isinstance(self._values, defaultdict) else self._values

    def restore(self, state: Any) -> None:
        restore_items(self._values, state)


class TensorPart:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def capture(self) -> Any:
        return self.tensor

    def restore(self, state: Any) -> None:
        if state.shape != self.tensor.shape:
            self.tensor.data = state
        elif state is not self.tensor:
            tensors.assign(self.tensor, state)


class AcceleratorPart:
    """Where Accelerate's `accumulate()` stands."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def capture(self) -> Any:
        return self._accelerator.step, self._accelerator.sync_gradients

    def restore(self, state: Any) -> None:
        self._accelerator.step, self._accelerator.sync_gradients = state


class GeneratorPart:
    def __init__(self, generator: Any) -> None:
        self.capture = partial(in_place.generator_state, generator)
        self.restore = partial(in_place.set_generator_state, generator)
        self._generator = generator

    def covered(self) -> Iterable[object]:
        return [self._generator]


def _is_stateful(obj: object) -> bool:
    return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple | set):
        return all(map(_is_plain, value))
    is_hook_state = type(value).__module__.startswith("torch.distributed.algorithms.")
    return not (hasattr(value, "state_dict") or isinstance(value, torch.Generator) or is_hook_state)


def make_all_parts(attached: dict[str, Any]) -> dict[str, Any]:
    adapted = frameworks.adapt(attached)
    return {key: part for keyword, obj in attached.items() for key, part in make_parts(keyword, obj, adapted)}


def make_parts(key: str, obj: Any, adapted: frameworks.Adapted | None = None) -> Iterator[tuple[str, Any]]:
    """Raises AttachError for what can't be restored in place."""
    if adapted and key in adapted:
        yield from adapted[key].items()
        return
    keyword = key.partition(".")[0]
    reason = parallelism.why_refused(obj)
    if reason:
        raise AttachError(f"samestep.attach({keyword}=...): samestep can't protect {reason}")
    if obj is None:
        return
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(obj).__mro__}
    if "accelerate.accelerator.Accelerator" in kinds:
        yield key, AcceleratorPart(obj)
        yield from make_parts(f"{key}.scaler", obj.scaler)
    elif any(kind.__name__ in _THIN_WRAPPERS for kind in type(obj).__mro__):
        yield from make_parts(key, obj.optimizer)
    elif isinstance(obj, list | tuple):
        for index, item in enumerate(obj):
            yield from make_parts(f"{key}.{index}", item, adapted)
    elif isinstance(obj, nn.Module):
        yield key, ModulePart(obj, key)
    elif isinstance(obj, torch.optim.Optimizer):
        yield key, OptimizerPart(obj, key)
    elif isinstance(obj, torch.amp.GradScaler):
        yield key, ScalerPart(obj)
    elif isinstance(obj, torch.Tensor):
        yield key, TensorPart(obj)
    elif isinstance(obj, in_place.GENERATORS) and in_place.is_data(obj):
        yield key, GeneratorPart(obj)
    elif isinstance(obj, DataLoader) and hasattr(obj, "state_dict"):
        return  # job.iterate() keeps its place; loading its state as well would move it twice
    elif _is_stateful(obj):
        yield key, StatefulPart(obj)
    elif isinstance(obj, dict) and _is_plain(obj):
        yield key, DictPart(obj)
    elif isinstance(obj, dict):
        for name, item in obj.items():
            yield from make_parts(f"{key}.{name}", item, adapted)
    elif not isinstance(obj, int | float | str) and parallelism.is_comm_hook_state(obj):
        yield key, HookStatePart(obj)
    else:
        cure = (
            f"put it in a dict, as in {keyword}={{'value': ...}}, and change it there"
            if isinstance(obj, int | float | str)
            else "give it state_dict() and load_state_dict(), or leave it out"
        )
        raise AttachError(
            f"samestep.attach({keyword}=...): an object of type {type(obj).__name__} can't be restored in place; {cure}"
        )


def start_own_states(parts: Iterable[object], surroundings: Surroundings) -> None:
    """Under plain torchrun nothing needs them, and a user's state_dict() is not called."""
    for part in parts:
        if isinstance(part, ModulePart | OptimizerPart):
            part.start(surroundings)


def check_picklable(key: str, part: StatePart) -> None:
    state = part.capture()
    try:
        serialize(state, refer=lambda obj: 0 if isinstance(obj, torch.Tensor) else None)
    except Exception as error:
        raise AttachError(
            f"samestep.attach({key.partition('.')[0]}=...): its state can't be pickled ({error}); keep only plain "
            "values and tensors in it"
        ) from None
