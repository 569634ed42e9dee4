"""Finds the objects and the random generators that a loader is made of, however they are nested."""

import dis
import functools
import gc
import io
import site
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from samestep._worker.state.small_data import is_generator, is_scalar

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 64  # a longer container holds samples, unless it begins with a data set or a generator
_HELPER_DEPTH = 3  # below a data set, a sampler or a callable
_WRAPPER_DEPTH = 3
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
_NOT_ENTERED = (type, ModuleType, io.IOBase, torch.Tensor, torch.optim.Optimizer, DataLoader)
_NOT_ENTERED_MODULES = ("samestep.", "logging", "threading", "multiprocessing", "concurrent", "queue", "torch.distrib")
_LIBRARIES = (sys.base_prefix + "/lib", *site.getsitepackages())


@dataclass
class Found:
    """By a path that is the same in every process."""

    objects: dict[str, Any] = field(default_factory=dict)
    owning: set[str] = field(default_factory=set)  # those of the objects whose state another part of samestep carries
    generators: dict[str, Any] = field(default_factory=dict)  # those that are not an attribute of one of the objects
    with_variables: dict[str, FunctionType] = field(default_factory=dict)  # they keep state in a global or a closure


def find(roots: Mapping[str, Any], owns_state: Callable[[Any], bool]) -> Found:
    """What two roots share belongs to the earlier one."""
    found = Found()
    seen: dict[int, Any] = {}
    for root in roots.items():
        queue = deque([(*root, 0, False)])
        while queue and len(seen) < _MOST_OBJECTS:
            path, value, depth, is_owned = queue.popleft()
            if is_scalar(value) or id(value) in seen:
                continue
            seen[id(value)] = value
            if is_generator(value):
                found.generators[path] = value
                continue
            if _is_left_out(value):
                continue
            if type(value) is FunctionType and _keeps_state(value):
                found.with_variables[path] = value
            children = _parts(value)
            if children is None:
                depth = 0 if isinstance(value, Dataset | Sampler) or callable(value) else depth + 1
                if depth > _HELPER_DEPTH:
                    continue
                is_owned = is_owned or owns_state(value)
                children = _enter(path, value, is_owned, found)
            queue += [(path + name, child, depth, is_owned) for name, child in children]
    return found


def _is_left_out(value: object) -> bool:
    kind = type(value)
    module = getattr(value if kind is FunctionType else kind, "__module__", "")
    return issubclass(kind, _NOT_ENTERED) or str(module).startswith(_NOT_ENTERED_MODULES)


def _trains(value: Any) -> bool:
    """A collator may be a method of the model or the trainer, whose state is not the loader's."""
    if issubclass(type(value), torch.nn.Module):
        return next(value.parameters(), None) is not None
    if issubclass(type(value), Dataset | Sampler):
        return False
    return any(callable(getattr(type(value), name, None)) for name in ("fit", "train", "backward"))


def _enter(path: str, value: Any, is_owned: bool, found: Found) -> list[tuple[str, Any]]:
    attributes = attributes_of(value)
    if _trains(value):
        return [(f".{name}", child) for name, child in attributes.items() if is_generator(child)]
    if type(value).__dictoffset__:
        found.objects[path] = value
    if is_owned:
        found.owning.add(path)
    children = [(f".{name}", child) for name, child in attributes.items() if not is_generator(child)]
    for kind in type(value).__mro__:
        if _is_of_script(kind):
            children += [(f".{name}", child) for name, child in vars(kind).items() if name not in attributes]
    return children


def attributes_of(value: object) -> dict[str, Any]:
    """Without the object's own `__getattr__`."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _is_of_script(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and not file.startswith(_LIBRARIES))


def _parts(value: Any) -> Iterable[tuple[str, Any]] | None:
    """Of a container or a function. None for an object."""
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        if len(value) > _MOST_ITEMS and not (issubclass(type(first), Dataset) or is_generator(first)):
            return ()
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key if is_scalar(key) else number}]", item) for number, (key, item) in enumerate(pairs)]
    if issubclass(kind, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if kind is MethodType:
        return [(".__self__", value.__self__), (".__func__", value.__func__)]
    if kind is BuiltinMethodType:
        return [(".__self__", value.__self__)]
    if kind in (staticmethod, classmethod):
        return [("", value.__func__)]
    if kind is FunctionType:
        return _used_by(value)
    if hasattr(kind, "__slots__") and not kind.__dictoffset__:
        return [(f"[{number}]", part) for number, part in enumerate(gc.get_referents(value)) if is_generator(part)]
    return None


def _variables_of(function: FunctionType) -> list[tuple[str, Any]]:
    code = function.__code__
    used = [(f":{number}", default) for number, default in enumerate(function.__defaults__ or ())]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        used += [(f":{name}", contents) for contents in gc.get_referents(cell)]
    if not code.co_filename.startswith(_LIBRARIES):
        used += [(f":{name}", function.__globals__.get(name)) for name in _names_in(code)]
    return used


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Only code and generators. The rest of its variables are the script's own, and are carried as such."""
    names = list(dict.fromkeys(_names_in(function.__code__)))
    used = [(path, value, 0) for path, value in _variables_of(function)]
    for path, value, depth in used:
        if is_generator(value) or (callable(value) and (not depth or type(value) is FunctionType)):
            yield path, value
        elif depth < _HELPER_DEPTH and not is_scalar(value):
            used += [(path + name, part, depth + 1) for name, part in _reached_by(names, value)]


def _reached_by(names: list[str], value: Any) -> Iterable[tuple[str, Any]]:
    if issubclass(type(value), list | tuple | dict):
        return _parts(value) or ()
    attributes = attributes_of(value)
    if type(value) is ModuleType and str(attributes.get("__file__") or _LIBRARIES[0]).startswith(_LIBRARIES):
        return ()
    return [(f".{name}", attributes[name]) for name in names if name in attributes]


def _keeps_state(function: FunctionType) -> bool:
    is_of_script = not function.__code__.co_filename.startswith(_LIBRARIES)
    return is_of_script and (_uses_iterator(function) or bool(_assigned_by(function.__code__)))


def _uses_iterator(function: FunctionType) -> bool:
    return any(issubclass(type(value), Iterator) and not _is_left_out(value) for _, value in _variables_of(function))


@functools.cache
def _assigned_by(code: CodeType) -> set[str]:
    return {
        step.argval
        for step in dis.get_instructions(code)
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
    }


def assigned_variables(function: FunctionType) -> dict[str, Any] | None:
    """The globals and the variables of its closure that a function assigns. None if it draws from an iterator."""
    if _uses_iterator(function):
        return None
    values = dict(_variables_of(function))
    return {name: values.get(f":{name}") for name in _assigned_by(function.__code__)}


def assign_variable(function: FunctionType, name: str, value: object) -> None:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name in cells:
        cells[name].cell_contents = value
    else:
        function.__globals__[name] = value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class SetByLoading(NamedTuple):
    """The attributes that a class sets while it loads a sample."""

    assigned: set[str]
    counted: set[str]  # with `+=` alone
    cursors: set[str]  # with both, as a place in a buffer is


@functools.cache
def set_by_loading(kind: type) -> SetByLoading:
    names = [] if issubclass(kind, Sampler) else list(_LOADING_METHODS)
    assigned: set[str] = set()
    counted: set[str] = set()
    for name in names:
        members = [vars(base).get(name) for base in kind.__mro__]
        functions = [member.fget if isinstance(member, property) else member for member in members]
        codes = [function.__code__ for function in functions if isinstance(function, FunctionType)]
        names += sorted({used for code in codes for used in _names_in(code)} - {*names, "__init__"})
        steps = [step for code in codes for step in dis.get_instructions(code)]
        for index, step in enumerate(steps):
            if step.opname == "STORE_ATTR":
                is_counted = any(before.argrepr == "+=" for before in steps[max(0, index - 2) : index])
                (counted if is_counted else assigned).add(step.argval)
    return SetByLoading(assigned, counted - assigned, counted & assigned)


def find_wrappers(loader: Any) -> dict[str, Any]:
    """The iterables that hold a loader, as those of Fabric and Accelerate do. This searches the whole heap."""
    wrappers: dict[str, Any] = {}
    inner = [loader]
    for _ in range(_WRAPPER_DEPTH):
        holders = gc.get_referrers(*inner)
        namespaces = [holder for holder in holders if type(holder) is dict]
        holders += gc.get_referrers(*namespaces) if namespaces else []
        inner = [holder for holder in holders if _wraps(holder, inner)]
        if not inner:
            break
        for wrapper in inner:
            wrappers.setdefault(type(wrapper).__qualname__, wrapper)
    return wrappers


def _wraps(holder: object, inner: list[Any]) -> bool:
    kind = type(holder)
    if not hasattr(kind, "__iter__") or not kind.__weakrefoffset__ or kind.__module__.startswith("samestep."):
        return False
    is_iterator_of_torch = kind.__module__.startswith(("torch.", "torchdata."))
    return not is_iterator_of_torch and any(part is each for part in attributes_of(holder).values() for each in inner)
