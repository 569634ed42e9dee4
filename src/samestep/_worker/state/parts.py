"""Each kind of attached object: how to take its small, own state and put it back in place.

Parameters and their optimizer state are large and stand still between updates, so `bulk.py` has those.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.data import DataLoader

from samestep._compat import internals, parallelism
from samestep._protocol.errors import AttachError, SamestepError
from samestep._snapshots import tensors
from samestep._snapshots.serialization import serialize

_FUSED = ("grad_scale", "found_inf")  # what a GradScaler leaves on a fused optimizer during its step


class StatePart(Protocol):
    def capture(self) -> Any: ...
    def restore(self, state: Any) -> None: ...


def _fits(target: object, value: object) -> bool:
    return (
        isinstance(target, torch.Tensor)
        and isinstance(value, torch.Tensor)
        and (target.shape, target.dtype, target.device.type) == (value.shape, value.dtype, value.device.type)
    )


def _restore_items(target: dict[Any, Any], state: dict[Any, Any]) -> None:
    """In place all the way down, for whoever else holds the list or the tensor."""
    for key in target.keys() - state.keys():
        del target[key]
    for key, value in state.items():
        current: Any = target.get(key)
        if _fits(current, value):
            tensors.assign(current, value)
        elif type(current) is type(value) and isinstance(current, dict):
            _restore_items(current, value)
        elif type(current) is type(value) and isinstance(current, list):
            current[:] = value
        else:
            target[key] = value


class ModulePart:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.is_ddp = isinstance(internals.without_compile(module), nn.parallel.DistributedDataParallel)
        self.scan()

    def scan(self) -> None:
        self.modules = dict(self.module.named_modules())
        self._with_buffers = {name: module for name, module in self.modules.items() if internals.buffer_dict(module)}
        base = nn.Module.get_extra_state
        self._with_extra = {name: m for name, m in self.modules.items() if type(m).get_extra_state is not base}

    def buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path, module in self._with_buffers.items():
            yield from (
                (f"{path}.{name}", tensor)
                for name, tensor in internals.buffer_dict(module).items()
                if tensor is not None
            )

    def capture(self) -> Any:
        # Every buffer: state_dict() leaves out those that are not persistent.
        buffers = {
            path: {
                name: None if nn.parameter.is_lazy(tensor) else tensor
                for name, tensor in internals.buffer_dict(module).items()
            }
            for path, module in self._with_buffers.items()
        }
        extra = {path: module.get_extra_state() for path, module in self._with_extra.items()}
        return bytes([module.training for module in self.modules.values()]), buffers, extra

    def restore(self, state: Any) -> None:
        training, buffers, extra = state
        if len(training) != len(self.modules) or not buffers.keys() <= self.modules.keys():
            raise SamestepError("the saved state is from another model: its modules differ; use the same model")
        for module, flag in zip(self.modules.values(), training, strict=True):
            module.training = bool(flag)
        for path, saved in buffers.items():
            _restore_items(internals.buffer_dict(self.modules[path]), saved)
        for path, saved in extra.items():
            self.modules[path].set_extra_state(saved)


class OptimizerPart:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.is_zero = parallelism.is_zero(optimizer)
        self.local = optimizer.optim if self.is_zero else optimizer  # the one that holds this rank's state
        self._names: dict[int, str] = {}
        self._params: dict[str, torch.Tensor] = {}
        self._groups_at_attach = len(optimizer.param_groups)

    def learn_names(self, params: dict[str, torch.Tensor]) -> None:
        """A group that the script adds later is stored by its parameters' names."""
        self._params = params
        self._names = {id(param): name for name, param in params.items()}

    def capture(self) -> Any:
        # A scheduler's load_state_dict() does not set the learning rate: it lives here.
        groups = self.optimizer.param_groups
        added = [[self._names.get(id(p)) for p in group["params"]] for group in groups[self._groups_at_attach :]]
        fused = {name: vars(self.optimizer)[name] for name in _FUSED if name in vars(self.optimizer)}
        return _settings(self.optimizer), _settings(self.local) if self.is_zero else [], added, fused

    def restore(self, state: Any) -> None:
        settings, local_settings, added, fused = state
        for name in _FUSED:
            vars(self.optimizer).pop(name, None)
        vars(self.optimizer).update(fused)
        if len(settings) - len(added) != self._groups_at_attach:
            raise SamestepError("the saved state is from another optimizer: its groups differ; use the same one")
        for names in added[len(self.optimizer.param_groups) - self._groups_at_attach :]:
            self.optimizer.add_param_group({"params": [self._params[name] for name in names]})
        for optimizer, groups in ((self.optimizer, settings), (self.local, local_settings)):
            for group, saved in zip(optimizer.param_groups, groups, strict=False):
                params = group.pop("params")
                _restore_items(group, saved)
                group["params"] = params


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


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


class DictPart:
    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values

    def capture(self) -> Any:
        return dict(self._values) if isinstance(self._values, defaultdict) else self._values

    def restore(self, state: Any) -> None:
        _restore_items(self._values, state)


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
    def __init__(self, generator: torch.Generator) -> None:
        self.capture = generator.get_state
        self.restore = generator.set_state


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple | set):
        return all(map(_is_plain, value))
    return not hasattr(value, "state_dict") and not isinstance(value, torch.Generator)


def make_parts(key: str, obj: Any) -> Iterator[tuple[str, Any]]:
    """Raises AttachError for what can't be restored in place."""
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
    elif "accelerate.optimizer.AcceleratedOptimizer" in kinds:
        yield from make_parts(key, obj.optimizer)
    elif isinstance(obj, list | tuple):
        for index, item in enumerate(obj):
            yield from make_parts(f"{key}.{index}", item)
    elif isinstance(obj, nn.Module):
        yield key, ModulePart(obj)
    elif isinstance(obj, torch.optim.Optimizer):
        yield key, OptimizerPart(obj)
    elif isinstance(obj, torch.amp.GradScaler):
        yield key, ScalerPart(obj)
    elif isinstance(obj, torch.Tensor):
        yield key, TensorPart(obj)
    elif isinstance(obj, torch.Generator):
        yield key, GeneratorPart(obj)
    elif isinstance(obj, DataLoader) and hasattr(obj, "state_dict"):
        return  # job.iterate() keeps its place; loading its state as well would move it twice
    elif callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None)):
        yield key, StatefulPart(obj)
    elif isinstance(obj, dict) and _is_plain(obj):
        yield key, DictPart(obj)
    elif isinstance(obj, dict):
        for name, item in obj.items():
            yield from make_parts(f"{key}.{name}", item)
    else:
        cure = (
            f"put it in a dict, as in {keyword}={{'value': ...}}, and change it there"
            if isinstance(obj, int | float | str)
            else "give it state_dict() and load_state_dict(), or leave it out"
        )
        raise AttachError(
            f"samestep.attach({keyword}=...): an object of type {type(obj).__name__} can't be restored in place; {cure}"
        )


def check_picklable(key: str, part: StatePart) -> None:
    state = part.capture()
    try:
        serialize(state, refer=lambda obj: 0 if isinstance(obj, torch.Tensor) else None)
    except Exception as error:
        raise AttachError(
            f"samestep.attach({key.partition('.')[0]}=...): its state can't be pickled ({error}); keep only plain "
            "values and tensors in it"
        ) from None
