"""The `training` flags and the buffers of a module and of all its submodules."""

import gc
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

_is_training = operator.attrgetter("training")


class _TrainingFlags:
    """Asking a module for an attribute is slow, so the flags are read again only if one of the modules has changed."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._flags = b""
        self._versions: DictVersions | None = None
        self._referents: list[Any] = []  # each module's class and `__dict__`, either of which can be assigned
        self._asked_always: list[int] = []

    def read(self) -> bytes:
        modules = self._modules
        if self._versions is None or not self._has_same_referents():
            self._watch()
        elif all(modules[at].training == self._flags[at] for at in self._versions.take_changes() + self._asked_always):
            return self._flags
        self._flags = bytes(map(_is_training, modules))
        return self._flags

    def _has_same_referents(self) -> bool:
        now = gc.get_referents(*self._modules)
        return len(now) == len(self._referents) and all(map(operator.is_, now, self._referents))

    def _watch(self) -> None:
        self._versions = None
        if not all(dict_versions.can_watch(vars(module)) for module in self._modules):
            return
        self._versions = DictVersions(DictVersion(vars(module)) for module in self._modules)
        self._referents = gc.get_referents(*self._modules)
        # torch.compile's wrapper and a TorchScript module keep their flag elsewhere.
        self._asked_always = [
            place
            for place, module in enumerate(self._modules)
            if "training" not in vars(module) or hasattr(type(module), "training")
        ]


class ModuleBuffers:
    """It holds the buffers themselves, and not their contents. It lists them again only if one of them is set."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._flags = _TrainingFlags(list(modules.values()))
        self._with_buffers = {path: module for path, module in modules.items() if internals.buffer_dict(module)}
        self._buffer_dicts: list[Any] = []
        self._versions: DictVersions | None = None
        self.last: State = b"", {}, {}

    def named(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path, module in self._with_buffers.items():
            for name, tensor in internals.buffer_dict(module).items():
                if tensor is not None:
                    yield f"{path}.{name}", tensor

    def capture(self) -> State:
        """The same object as last time, unless a flag differs or a buffer is another tensor."""
        flags = self._flags.read()
        buffers = self.last[1]
        if self._may_have_other_buffers():
            found = self._list_buffers()
            buffers = buffers if _identities(found) == _identities(buffers) else found
        if flags != self.last[0] or buffers is not self.last[1]:
            self.last = flags, buffers, {}
        return self.last

    def _may_have_other_buffers(self) -> bool:
        dicts = map(internals.buffer_dict, self._with_buffers.values())
        if self._versions is None or not all(map(operator.is_, dicts, self._buffer_dicts)):
            return True
        return bool(self._versions.take_changes())

    def _list_buffers(self) -> Buffers:
        """Every buffer: state_dict() leaves out those that are not persistent."""
        dicts = self._buffer_dicts = list(map(internals.buffer_dict, self._with_buffers.values()))
        # A lazy buffer becomes a real one in place.
        has_lazy = any(nn.parameter.is_lazy(tensor) for _, tensor in self.named())
        can_watch = all(map(dict_versions.can_watch, dicts)) and not has_lazy
        self._versions = DictVersions(map(DictVersion, dicts)) if can_watch else None
        return {
            path: {
                name: None if has_lazy and nn.parameter.is_lazy(tensor) else tensor for name, tensor in found.items()
            }
            for path, found in zip(self._with_buffers, dicts, strict=True)
        }


def _identities(buffers: Buffers) -> list[tuple[str, str, int]]:
    return [(path, name, id(tensor)) for path, found in buffers.items() for name, tensor in found.items()]
