"""The `training` flags and the buffers of a module and of all its submodules."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from samestep._compat import internals
from samestep._worker.state import dict_versions
from samestep._worker.state.dict_versions import DictVersion, DictVersions

Buffers = dict[str, dict[str, torch.Tensor | None]]  # by the module's path, and by name
State = tuple[bytes, Buffers, dict[str, Any]]  # the third is for extra state; checkpoints hold this tuple


class ModuleBuffers:
    """It holds the buffers themselves, and not their contents. It reads a module again only if an attribute is set."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = list(modules.values())
        self._with_buffers = {path: module for path, module in modules.items() if internals.buffer_dict(module)}
        self._buffer_dicts: list[Any] = []
        self._versions: DictVersions | None = None
        # torch.compile's wrapper and a TorchScript module keep their flag elsewhere.
        self._asked_always = [place for place, module in enumerate(self._modules) if not _has_plain_flag(module)]
        self.last: State = b"", {}, {}

    def named(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path, module in self._with_buffers.items():
            for name, tensor in internals.buffer_dict(module).items():
                if tensor is not None:
                    yield f"{path}.{name}", tensor

    def capture(self) -> State:
        """The same object as last time, unless a flag differs or a buffer is another tensor."""
        if self._may_have_changed():
            self._watch()
            # Every buffer: state_dict() leaves out those that are not persistent.
            buffers: Buffers = {
                path: {name: None if nn.parameter.is_lazy(tensor) else tensor for name, tensor in found.items()}
                for path, found in zip(self._with_buffers, self._buffer_dicts, strict=True)
            }
            if any(nn.parameter.is_lazy(tensor) for _, tensor in self.named()):
                self._versions = None  # it becomes a real one in place
            flags = bytes([module.training for module in self._modules])
            if flags != self.last[0] or _identities(buffers) != _identities(self.last[1]):
                self.last = flags, buffers, {}
        return self.last

    def _may_have_changed(self) -> bool:
        if self._versions is None:
            return True
        modules = self._modules
        changed = self._versions.take_changes()
        for place in changed + self._asked_always:
            if place >= len(modules) or modules[place].training != self.last[0][place]:
                return True
        return bool(changed) and not self._has_same_buffer_dicts()

    def _has_same_buffer_dicts(self) -> bool:
        return all(map(operator.is_, map(internals.buffer_dict, self._with_buffers.values()), self._buffer_dicts))

    def _watch(self) -> None:
        if self._versions and self._has_same_buffer_dicts():
            return
        self._buffer_dicts = [internals.buffer_dict(module) for module in self._with_buffers.values()]
        watched = [*map(vars, self._modules), *self._buffer_dicts] if dict_versions.IS_SUPPORTED else []
        can_watch = watched and all(map(dict_versions.can_watch, watched))
        self._versions = DictVersions(map(DictVersion, watched)) if can_watch else None


def _has_plain_flag(module: nn.Module) -> bool:
    return "training" in vars(module) and not hasattr(type(module), "training")


def _identities(buffers: Buffers) -> list[tuple[str, str, int]]:
    return [(path, name, id(tensor)) for path, found in buffers.items() for name, tensor in found.items()]
