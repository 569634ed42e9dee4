"""Sorts a script's objects by how they can be carried, and reads and writes their members."""

import argparse
import array
import ctypes
import datetime
import functools
import io
import numbers
import random
import re
import sys
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from samestep._import_hooks import is_installed
from samestep._snapshots import tensors
from samestep._worker.state.in_place import GENERATORS
from samestep._worker.state.iterators import Followed

ABSENT: Any = object()  # the value of a member that does not exist
SCALARS = frozenset({bool, int, float, str, bytes, type(None)})

_IMMUTABLE = (
    *SCALARS, numbers.Number, np.generic, np.dtype, Enum, PurePath, range, slice, datetime.date, datetime.timedelta,
    re.Pattern, np.ufunc, torch.dtype, torch.device, torch.Size, torch.memory_format,
)  # fmt: skip
_CODE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    functools.partial,
    property,
    classmethod,
    staticmethod,
)
_MEGATRON_CORE = "megatron.core"
# Their own variables are not the script's, even if they are installed from a checkout.
_LIBRARIES = frozenset(
    {"samestep", "torch", "transformers", "accelerate", "lightning", "pytorch_lightning", "torchtitan"}
    | {"deepspeed", _MEGATRON_CORE}
)
# Their wrappers around a model keep facts about this process.
_WRAPPERS = ("torch.nn.parallel.", "torch._dynamo.", "torch.distributed.", "lightning.", "pytorch_lightning.")
_OF_ZERO_3 = ("ds_", "_external_params", "_original_parameters", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn")
_IMMUTABLE_TYPE = 1 << 8  # a flag of most classes that are written in C
_MIXINS = frozenset({"builtins", "abc", "typing", "collections.abc"})
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_OF_EVERY_OPTIMIZER = frozenset({*vars(torch.optim.SGD([torch.empty(0)])), "step", "grad_scale", "found_inf"})


class Kind(Enum):
    IMMUTABLE = auto()
    TUPLE = auto()
    CONTAINER = auto()  # a list, deque, set or dict
    TENSOR = auto()  # or a NumPy array
    GENERATOR = auto()  # of random numbers
    BUFFER = auto()  # a bytearray, an array.array or a ctypes number
    ITERATOR = auto()
    CELL = auto()
    CODE = auto()
    MODULE = auto()
    OPTIMIZER = auto()
    LOADER = auto()  # or a data set or sampler, whose state `loaders.py` carries
    OBJECT = auto()  # of a class of the script's
    LIBRARY_OBJECT = auto()  # state if all its members are, and otherwise something like a client
    OF_PROCESS = auto()  # a file, a lock, or anything else whose members we can't see


_by_base: list[tuple[Any, Kind]] = [
    (_IMMUTABLE, Kind.IMMUTABLE),
    ((io.IOBase, np.memmap, random.SystemRandom), Kind.OF_PROCESS),
    ((tuple, frozenset), Kind.TUPLE),
    ((DataLoader, Dataset, Sampler), Kind.LOADER),
    ((list, deque, set, dict), Kind.CONTAINER),
    ((torch.Tensor, np.ndarray), Kind.TENSOR),
    (GENERATORS, Kind.GENERATOR),
    ((bytearray, array.array, ctypes.c_int.__base__), Kind.BUFFER),
    (types.CellType, Kind.CELL),
    (_CODE, Kind.CODE),
    (nn.Module, Kind.MODULE),
    (torch.optim.Optimizer, Kind.OPTIMIZER),
    ((types.SimpleNamespace, argparse.Namespace), Kind.OBJECT),
    (Followed, Kind.ITERATOR),
]
_script_packages: set[str] = {"__main__"}


def _package_of(name: str) -> str:
    """Megatron's library shares its package with the training loops that users edit."""
    return _MEGATRON_CORE if f"{name}.".startswith(f"{_MEGATRON_CORE}.") else name.partition(".")[0]


def add_script_module(name: str) -> None:
    """The package that holds the training loop is the script, even if pip has installed it."""
    package = _package_of(name)
    if package not in _LIBRARIES | _script_packages:
        _script_packages.add(package)
        is_script_module.cache_clear()
        kind_of_class.cache_clear()


@functools.cache
def is_script_module(name: str | None) -> bool:
    package = _package_of(name or "")
    if package in _script_packages:
        return True
    path = getattr(sys.modules.get(name or ""), "__dict__", {}).get("__file__")
    return package not in _LIBRARIES and isinstance(path, str) and not is_installed(path)


def is_script_frame(frame: types.FrameType) -> bool:
    return is_script_module(frame.f_globals.get("__name__"))


def is_of_framework(cls: type) -> bool:
    return any(_package_of(base.__module__) in _LIBRARIES for base in cls.__mro__)


def kind_of(value: object) -> Kind:
    cls: Any = type(value)  # not isinstance(), which asks a proxy for its __class__
    return kind_of_class(cls)


@functools.lru_cache(maxsize=4096)
def kind_of_class(cls: Any) -> Kind:
    for bases, kind in _by_base:
        if issubclass(cls, bases):
            return kind
    homes = {base.__module__ for base in cls.__mro__} - _MIXINS
    if homes and all(map(is_script_module, homes)) and not issubclass(cls, BaseException):
        return Kind.OBJECT
    if cls.__module__.startswith("samestep."):
        return Kind.OF_PROCESS
    # DeepSpeed's loader has a `__next__`, but each iter() begins a new pass, which a stand-in would not do.
    if issubclass(cls, Iterator) and "deepspeed.runtime.dataloader.DeepSpeedDataLoader" not in _names_of(cls):
        return Kind.ITERATOR
    is_in_python = all(map(_is_written_in_python, cls.__mro__[:-1]))
    return Kind.LIBRARY_OBJECT if is_in_python else Kind.OF_PROCESS


def _names_of(cls: type) -> set[str]:
    return {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}


def _is_written_in_python(cls: type) -> bool:
    """The members of any other class may be hidden from us."""
    return not cls.__flags__ & _IMMUTABLE_TYPE and isinstance(vars(cls).get("__new__"), staticmethod | None)


def is_group(value: object) -> bool:
    return issubclass(type(value), torch.distributed.ProcessGroup | torch.distributed.DeviceMesh)


def as_tensor(value: Any) -> torch.Tensor | None:
    """This rank's elements of a tensor or array, as a plain tensor on the same memory. None if there is none."""
    if isinstance(value, np.ndarray):
        with suppress(TypeError, ValueError):
            return torch.from_numpy(value if value.flags.writeable else value.copy())
        return None
    is_wrapper = tensors.is_dtensor(value) or type(value).__name__ == "AsyncCollectiveTensor"
    if type(value) not in (torch.Tensor, nn.Parameter) and not is_wrapper:
        return None
    if value.layout != torch.strided or value.is_meta or value.is_nested or value.is_quantized:
        return None
    data = tensors.local(value)
    # FSDP frees the memory of a gathered parameter, and keeps the tensor.
    return data if type(data) is torch.Tensor and (data.untyped_storage().size() or not data.numel()) else None


def fill_buffer(buffer: Any, saved: Any) -> None:
    if hasattr(buffer, "value"):
        buffer.value = saved.value
    else:
        buffer[:] = saved


# Members.


def _slots(owner: object) -> dict[str, Any]:
    cls: Any = type(owner)
    return _slots_of_class(cls)


@functools.lru_cache(maxsize=4096)
def _slots_of_class(cls: Any) -> dict[str, Any]:
    found = ((name, member) for base in cls.__mro__ if "__slots__" in vars(base) for name, member in vars(base).items())
    return {name: member for name, member in found if isinstance(member, types.MemberDescriptorType)}


def instance_dict(value: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def members(owner: Any) -> dict[Any, Any]:
    """A copy, made at once, since another thread may be changing them."""
    if issubclass(type(owner), dict):
        return dict(dict.items(owner))
    if type(owner) is types.CellType:
        with suppress(ValueError):
            return {"": owner.cell_contents}
        return {}
    if issubclass(type(owner), type):
        return dict(vars(owner))
    found = instance_dict(owner).copy()
    for name, slot in _slots(owner).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(owner)
    return found


def set_member(owner: Any, key: Any, value: Any) -> None:
    """Passes by an object's `__setattr__`, which may do more than store the value. ABSENT deletes the member."""
    if type(owner) is types.CellType or issubclass(type(owner), type) or key in _slots(owner):
        setter = type if issubclass(type(owner), type) else object
        if value is ABSENT:
            setter.__delattr__(owner, key or "cell_contents")
        else:
            setter.__setattr__(owner, key or "cell_contents", value)
        return
    mapping = owner if issubclass(type(owner), dict) else instance_dict(owner)
    if value is ABSENT:
        del mapping[key]
    else:
        mapping[key] = value


def is_carried_member(owner: Any, key: Any) -> bool:
    """False for what Python, torch or a framework keeps for itself."""
    kind = kind_of(owner)
    if kind is Kind.CODE:
        return not key.startswith(("__", "_abc_"))
    if kind is Kind.OPTIMIZER:
        is_torchs = key == "_opt_called" or (key.startswith("_") and type(owner).__module__.startswith("torch."))
        return key not in _OF_EVERY_OPTIMIZER and not is_torchs
    if kind is not Kind.MODULE:
        return True
    if key in _OF_EVERY_MODULE:
        return False
    homes = [base.__module__ for base in type(owner).__mro__]
    if homes[0].startswith((*_WRAPPERS[:2], "megatron.core.distributed.")) or _is_deepspeeds(owner, key, homes):
        return False
    if key == "input_tensor" and any(home.startswith("megatron.") for home in homes):
        return False  # the activations that a pipeline stage was last given
    if key.startswith("_"):
        return not (homes[0].startswith("torch.") or any(home.startswith(_WRAPPERS) for home in homes))
    # weight_norm, spectral_norm and pruning compute it from parameters in every forward pass.
    parameters = dict(owner.named_parameters(recurse=False))
    return f"{key}_orig" not in parameters and f"{key}_g" not in parameters


def _is_deepspeeds(module: nn.Module, key: str, homes: list[str]) -> bool:
    """Its adapter carries the engine, and what matters of all that ZeRO 3 leaves on the script's modules."""
    return homes[0] == "deepspeed.runtime.engine" or ("ds_id" in instance_dict(module) and key.startswith(_OF_ZERO_3))


def hooks_of(module: nn.Module) -> list[Any]:
    found = instance_dict(module)
    return [hook for key in sorted(_OF_EVERY_MODULE) if key.endswith("hooks") for hook in found.get(key, {}).values()]
