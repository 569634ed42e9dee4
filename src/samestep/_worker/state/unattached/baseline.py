"""All that the script can reach at the end of its set-up, and the path by which another process finds each object."""

import copy
import dataclasses
import functools
import gc
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from samestep import _accelerator as accelerator
from samestep._snapshots.device_reads import DeviceReads
from samestep._worker.state import in_place, iterators, loaders, parts
from samestep._worker.state.unattached import bytecode, kinds
from samestep._worker.state.unattached.coverage import Coverage
from samestep._worker.state.unattached.kinds import ABSENT, SCALARS, Kind
from samestep._worker.state.unattached.quiet import QuietObjects
from samestep._worker.state.unattached.watches import ItemWatch, MemberWatch, StateWatch, TensorWatch, items_of

Path = tuple[Any, ...]

_MOST_OBJECTS = 100_000
_MOST_ENTERED_ITEMS = 512  # a longer container is data, and only the container itself is watched
_MOST_GLANCED_TENSORS = 64
_COPIED_BYTES = 16 << 20
_BUFFER_BYTES = 64 << 10
_PLAIN_DEPTH = 4


@dataclass(eq=False)
class SetupObject:
    """An object that existed at the end of set-up."""

    path: Path
    value: Any
    is_within_attached: bool = False  # so its large tensors are for that object's state_dict() to carry
    children: dict[Any, Any] = field(default_factory=dict)
    members: MemberWatch | None = None
    watch: ItemWatch | TensorWatch | StateWatch | None = None

    def watch_items(self) -> None:
        """For a dict that has got keys which can't name its members, such as parameters."""
        if self.members and isinstance(self.value, dict):
            self.watch = ItemWatch(self.value, is_long=False, before=items_of(self.members.before))
            self.members = None


class Baseline:
    """Takes roots, which map names to the script's variables, and walks breadth first, so that paths are short."""

    def __init__(self, coverage: Coverage, codes: list[types.CodeType], is_followed: Callable[[Any], bool]) -> None:
        self._coverage = coverage
        self._codes = [nested for code in codes for nested in bytecode.with_nested(code)]
        self._assigned = {name for code in codes for name in bytecode.assigned_attributes(code, of_self=False)}
        self._is_followed = is_followed
        self._known: dict[int, SetupObject] = {}
        self._roots: dict[str, SetupObject] = {}
        self._pending: deque[SetupObject] = deque()
        self._copied_bytes = 0
        self._tensors = 0
        self.is_complete = True
        self.trained: list[SetupObject] = []  # modules, optimizers and parameters, which only `attach` can carry
        self._data: dict[str, Any] = {}
        self.streams: list[torch.Stream] = []
        self._often_checked: list[SetupObject] = []
        self._busy: dict[SetupObject, None] = {}
        self._quiet: QuietObjects[SetupObject] = QuietObjects()

    def __contains__(self, value: object) -> bool:
        return id(value) in self._known

    def get(self, value: object) -> SetupObject | None:
        return self._known.get(id(value))

    def with_id(self, key: object) -> SetupObject | None:
        return self._known.get(key) if type(key) is int else None

    def find(self, path: Path) -> Any:
        """ABSENT if this process has nothing there, as after a change to the script."""
        known = self._roots.get(path[0])
        value = known.value if known else ABSENT
        for key in path[1:]:
            value = known.children.get(key, ABSENT) if known else ABSENT
            known = self.get(value)
        return value

    def variables_of(self, root: str) -> dict[str, Any]:
        return self._roots[root].children if root in self._roots else {}

    def is_watched_root(self, root: str) -> bool:
        return root in self._roots and self._roots[root].members is not None

    def unattached_tensors_in(self, value: object) -> list[Any]:
        """The value, or the items of a container such as a state dict."""
        known = self.get(value)
        inner = [value, *(known.children.values() if known and kinds.kind_of(value) is Kind.CONTAINER else ())]
        return [item for item in inner if (each := self.get(item)) and isinstance(each.watch, TensorWatch)]

    def is_guard(self, name: str) -> bool:
        return any(bytecode.tests_then_sets(code, name) for code in self._codes)

    # The walk.

    def add_root(self, name: str, variables: dict[str, Any], is_carried: Callable[[str], bool] | None) -> SetupObject:
        """Without `is_carried`, the variables only lead on to other objects."""
        known = self._roots[name] = self._known[id(variables)] = SetupObject((name,), variables)
        if is_carried:
            self._watch_members(known, variables, is_carried)
        else:
            self.follow_iterators(variables, lambda _: True)
            known.children = {key: value for key, value in variables.items() if not key.startswith("__")}
        self._add_children(known)
        return known

    def walk(self) -> None:
        while self._pending:
            known = self._pending.popleft()
            with suppress(Exception):  # an object that raises when it is looked at is a proxy for something else
                self._enter(known)
            self._add_children(known)
        loaders.carry_script_data(self._data)
        for stream in self.streams if accelerator.is_in_use() else ():  # a prefetcher may still be at work
            accelerator.current_stream().wait_stream(stream)
        self.look_closely(DeviceReads())

    def _add_children(self, parent: SetupObject) -> None:
        is_within = parent.is_within_attached or self._coverage.has_own_state(parent.value)
        for key, value in parent.children.items():
            if type(value) in SCALARS or value in self:
                continue
            if len(self._known) >= _MOST_OBJECTS:
                self.is_complete = False
                return
            self._known[id(value)] = SetupObject((*parent.path, key), value, is_within)
            self._pending.append(self._known[id(value)])

    def _enter(self, known: SetupObject) -> None:
        value = known.value
        kind = kinds.kind_of(value)
        is_covered = value in self._coverage
        match kind:
            case Kind.TUPLE if len(value) <= _MOST_ENTERED_ITEMS and isinstance(value, tuple):
                known.children = dict(enumerate(value))
            case Kind.CONTAINER if not is_covered:
                self._enter_container(known)
            case Kind.TENSOR if not is_covered:
                self._enter_tensor(known)
            case Kind.GENERATOR if not is_covered:
                capture = functools.partial(in_place.generator_state, value)
                self._watch(known, StateWatch(capture, functools.partial(in_place.set_generator_state, value)))
            case Kind.BUFFER if memoryview(value).nbytes <= _BUFFER_BYTES and not _is_pointer(value):
                self._watch(known, StateWatch(lambda: copy.copy(value), functools.partial(kinds.fill_buffer, value)))
            case Kind.ITERATOR if isinstance(value, iterators.Followed):
                self._watch(known, StateWatch(value.capture, value.restore))
            case Kind.LOADER if not isinstance(value, torch.utils.data.DataLoader):
                self._data[repr(known.path)] = value
            case Kind.OF_PROCESS if hasattr(type(value), "follow_for_steps"):
                followed = value.follow_for_steps()
                self._watch(known, StateWatch(followed.capture, followed.restore))
            case Kind.CODE:
                self._enter_code(known)
            case Kind.CELL | Kind.OBJECT | Kind.MODULE | Kind.OPTIMIZER:
                self._watch_members(known, value, functools.partial(kinds.is_carried_member, value))
                known.children |= self._parts_of(known, kind)
            case Kind.LIBRARY_OBJECT:
                self._enter_library_object(known, is_covered)
            case Kind.OF_PROCESS if isinstance(value, torch.Stream):
                self.streams.append(value)

    def _parts_of(self, known: SetupObject, kind: Kind) -> dict[Any, Any]:
        value = known.value
        if kind in (Kind.MODULE, Kind.OPTIMIZER):
            self.trained.append(known)
        found: dict[Any, Any] = {"__class__": type(value)}
        if kind is Kind.MODULE:
            found |= value.named_children()
            found |= value.named_parameters(recurse=False)
            found |= {("hook", index): hook for index, hook in enumerate(kinds.hooks_of(value))}
        return found

    def _enter_container(self, known: SetupObject) -> None:
        value = known.value
        is_long = len(value) > _MOST_ENTERED_ITEMS
        if isinstance(value, dict) and not is_long and _are_names(value):
            self._watch_members(known, value, lambda _: True)
            return
        if isinstance(value, dict) and not is_long:
            self.follow_iterators(value, lambda _: True)
        if isinstance(value, list) and not is_long:
            value[:] = [iterators.follow(item) if self._is_followed(item) else item for item in value]
        if not is_long and not isinstance(value, set):
            known.children = dict(enumerate(list(dict.values(value)) if isinstance(value, dict) else value))
        known.watch = ItemWatch(value, is_long)
        if is_long:
            self._often_checked.append(known)
        else:
            self._quiet.add(known, [value])

    def _enter_tensor(self, known: SetupObject) -> None:
        value = known.value
        if isinstance(value, nn.Parameter):
            self.trained.append(known)
            return
        is_read_only = not isinstance(value, torch.Tensor) and not value.flags.writeable
        data = None if is_read_only else kinds.as_tensor(value)
        if data is None or self._coverage.shares_memory(data):
            return
        self._tensors += 1
        is_copied = self._copied_bytes + data.nbytes <= _COPIED_BYTES
        self._copied_bytes += data.nbytes if is_copied else 0
        self._watch(known, TensorWatch(value, data, self._tensors <= _MOST_GLANCED_TENSORS, is_copied))

    def _enter_code(self, known: SetupObject) -> None:
        value = known.value
        match value:
            case types.ModuleType() if kinds.is_script_module(value.__name__) and vars(value) not in self:
                self.add_root(value.__name__, vars(value), lambda name: not name.startswith("__"))
            case type() if (
                kinds.is_script_module(value.__module__) and kinds.kind_of_class(value) is not Kind.IMMUTABLE
            ):
                self._watch_members(known, value, functools.partial(kinds.is_carried_member, value))
                known.children |= {key: item for key, item in vars(value).items() if type(item) is types.FunctionType}
                known.children["__bases__"] = value.__bases__
            case types.FunctionType() if kinds.is_script_module(value.__globals__.get("__name__")):
                self._watch_members(known, value, functools.partial(kinds.is_carried_member, value))
                known.children |= zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
                self._codes.append(value.__code__)
                known.children["__defaults__"] = value.__defaults__
                known.children["__globals__"] = sys.modules.get(value.__globals__["__name__"])
            case types.FunctionType():
                known.children["__wrapped__"] = vars(value).get("__wrapped__")
            case types.MethodType():
                known.children = {"__self__": value.__self__, "__func__": value.__func__}
            case functools.partial():
                known.children = {"func": value.func, "args": value.args, **value.keywords}

    def _enter_library_object(self, known: SetupObject, is_covered: bool) -> None:
        value = known.value
        part = None if is_covered else _known_part(value)
        if part:
            self._watch(known, StateWatch(part.capture, part.restore))
        if not (is_covered or part) and (is_plain(value) or _is_megatrons_helper(value)):
            self._watch_members(known, value, lambda _: True)
            return
        # Its other members are the library's business.
        assigned = set(self._assigned)
        for base in type(value).__mro__:
            methods = list(vars(base).values()) if kinds.is_script_module(base.__module__) else []
            assigned.update(
                *(
                    bytecode.assigned_attributes(each.__code__, of_self=True)
                    for each in methods
                    if hasattr(each, "__code__")
                )
            )
        if assigned and not part:
            self._watch_members(known, value, assigned.__contains__)
        known.children["__class__"] = type(value)

    def follow_iterators(self, owner: Any, is_carried: Callable[[Any], bool]) -> None:
        for key, value in kinds.members(owner).items():
            if self._is_followed(value) and is_carried(key):
                kinds.set_member(owner, key, iterators.follow(value))

    def _watch(self, known: SetupObject, watch: TensorWatch | StateWatch) -> None:
        known.watch = watch
        self._often_checked.append(known)

    def _watch_members(self, known: SetupObject, owner: Any, is_carried: Callable[[Any], bool]) -> None:
        self.follow_iterators(owner, is_carried)
        before = kinds.members(owner)
        containers = _containers_of(owner)
        known.members = MemberWatch(owner, before, is_carried, containers)
        known.children = {key: value for key, value in before.items() if is_carried(key)}
        self._quiet.add(known, containers)

    # Finding changes.

    def changed(self) -> list[SetupObject]:
        """Those whose contents differ from the baseline, and those whose members may."""
        for known in self._quiet.take_changed():
            if not known.members or known.members.differences():
                self._busy[known] = None
                self._quiet.remove(known)
        for known in self._busy:
            if known.members and len(known.path) > 1 and isinstance(known.value, dict) and not _are_names(known.value):
                known.watch_items()
        candidates = [*self._busy, *self._often_checked]
        return [known for known in candidates if known.members or (known.watch and known.watch.has_changed())]

    def look_closely(self, reads: DeviceReads) -> None:
        """Finds the changes that a glance misses."""
        finishes = []
        for known in self._often_checked:
            if isinstance(known.watch, ItemWatch):
                known.watch.look_closely()
            elif isinstance(known.watch, TensorWatch):
                finishes.append(known.watch.look_closely(reads))
        for finish in finishes:
            finish()


def _are_names(mapping: dict[Any, Any]) -> bool:
    is_unordered = not isinstance(mapping, OrderedDict)  # for which the order is state too
    return is_unordered and len(mapping) <= _MOST_ENTERED_ITEMS and set(map(type, mapping)) <= {str}


def _containers_of(owner: Any) -> list[Any]:
    """What the garbage collector would look at to find the owner's members."""
    if isinstance(owner, type):
        return gc.get_referents(vars(owner))
    if isinstance(owner, dict | types.CellType):
        return [owner]
    return [kinds.instance_dict(owner), *([owner] if hasattr(type(owner), "__slots__") else [])]


def _is_pointer(buffer: Any) -> bool:
    return memoryview(buffer).format[-1] in "PzZO"


def _known_part(value: Any) -> Any:
    names = {base.__name__ for base in type(value).__mro__}
    return next(iter(parts.make_parts("", value)))[1] if names & {"Accelerator", "GradScaler"} else None


def _is_megatrons_helper(value: Any) -> bool:
    """They are only values, beside an optimizer or an iterator that `is_plain` would take for a connection."""
    return any(base.__name__ in ("OptimizerParamScheduler", "RerunDataIterator") for base in type(value).__mro__)


def is_plain(value: Any, depth: int = _PLAIN_DEPTH) -> bool:
    """Whether a library's object is only values, as a scheduler or a meter is, and holds nothing like a connection."""
    kind = kinds.kind_of(value)
    inner: Iterable[Any] = ()
    if kind is Kind.LIBRARY_OBJECT:
        is_data = dataclasses.is_dataclass(value) or isinstance(value, torch.optim.lr_scheduler.LRScheduler)
        if kinds.is_of_framework(type(value)) and not is_data:
            return False
        inner = kinds.members(value).values()
    elif kind in (Kind.CONTAINER, Kind.TUPLE):
        inner = items_of(value) if len(value) <= _MOST_ENTERED_ITEMS else ()
    inner = [item for item in inner if type(item) not in SCALARS]
    return kind is not Kind.OF_PROCESS and all(depth and is_plain(item, depth - 1) for item in inner)


def name_of(path: Path) -> str:
    """As the script might write it."""
    name = "" if path[0] == "__main__" or path[0].endswith(")") else path[0]
    for key in path[1:]:
        if isinstance(key, int) or (isinstance(key, str) and key.isdigit()):
            name += f"[{key}]"
        elif isinstance(key, str) and key and not key.startswith("__"):
            name += f".{key}" if key.isidentifier() else f"[{key!r}]"
    return name.removeprefix(".")
