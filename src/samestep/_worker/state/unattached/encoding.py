"""Describes a value of the script's as a tree of tuples, which `decoding.py` reads. Checkpoints hold these trees.

A node is a number, a string or None, or a tuple that begins with its tag. A mutable value's node has an *origin*, which
says which object it was, so that it can be restored in place and two names for it stay one object.
"""

import functools
import os
import pickle
import sys
import types
import weakref
from collections import UserDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep import _accelerator as accelerator
from samestep._snapshots import tensors
from samestep._snapshots.device_reads import DeviceReads
from samestep._snapshots.serialization import serialize_if_plain
from samestep._snapshots.tensor_records import Entry
from samestep._worker.collectives import late_groups
from samestep._worker.state import in_place, iterators
from samestep._worker.state.items import count_bytes
from samestep._worker.state.unattached import kinds
from samestep._worker.state.unattached.baseline import Baseline, Path, SetupObject, is_plain
from samestep._worker.state.unattached.coverage import Coverage
from samestep._worker.state.unattached.kinds import ABSENT, SCALARS, Kind
from samestep._worker.state.unattached.watches import MOST_ITEMS, items_of, sample_later
from samestep._worker.state.variables import SMALL_BYTES

Node = Any

OWN = ("own",)  # it belongs to the process, so a replacement keeps what it has
LARGE_BYTES = 256 << 20  # of all the tensors that go with the backup
_INLINE_BYTES = 256 << 10  # of one tensor that goes with the small state
_ALL_INLINE_BYTES = 1 << 20
# Of tensors that are part of a graph. A hidden state is smaller, and more is what a hook keeps for the same step.
_ACTIVATION_BYTES = 16 << 20
_MOST_NODES = 8192
_NODES_OF_A_TENSOR = 8
_MOST_STACKED = 8192
_FEW_ITEMS = 16
_DEPTH = 12

TOO_LARGE = "is too large to carry", "attach it, or keep less of it"
NOT_ATTACHED = "is not attached", "make it during set-up, and pass it to samestep.attach()"
FROM_A_THREAD = "is data that a thread has yet to deliver", "load ahead with a DataLoader instead"
NOT_DATA = "can't be carried to another process", "make it during set-up, or at the head of every iteration"


@dataclass(frozen=True)
class Left:
    """A value that is state, and can't be carried."""

    path: Path
    why: tuple[str, str]  # and the cure
    description: str
    is_contents: bool  # it is from the baseline, and has changed in place


class _IsInStateDict(Exception):
    """The attached object that has this member carries it itself."""


class _Unfit(Exception):
    """The value is left out as a whole, with `why`, or else because it belongs to the process."""

    def __init__(self, why: tuple[str, str] | None) -> None:
        self.why = why


@functools.cache
def _mark_of(_pid: int) -> int:
    """Not drawn at import: spares are forked from one process, and so have the same addresses too."""
    return int.from_bytes(os.urandom(4)) << 64


def origin_of(value: object) -> int:
    return _mark_of(os.getpid()) + id(value)


class Memory:
    """What one capture has found out of the values that it left out, so that the next need not."""

    def __init__(self) -> None:
        self._descriptions: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._data_futures: set[Path] = set()
        self.is_in_state_dict: dict[Path, bool] = {}  # for the members of attached objects that hold tensors
        self.too_long: dict[Path, tuple[int, int]] = {}  # the id and the length of containers

    def has_brought_data(self, path: Path, future: Future[Any]) -> bool:
        """Whether a future in this place has ever given a tensor or an array. One that saves or uploads has not."""

        def note(done: Future[Any]) -> None:
            if not (done.cancelled() or done.exception()) and count_bytes(done.result()):
                self._data_futures.add(path)

        if future not in self._futures:
            self._futures.add(future)
            future.add_done_callback(note)
        return path in self._data_futures

    def forget_descriptions(self) -> None:
        self._descriptions = {}

    def describe(self, value: Any) -> str:
        """Enough of a value to tell whether it has changed, or whether another process has made the same one."""
        kind = kinds.kind_of(value)
        name = getattr(value, "__qualname__", "") if kind is Kind.CODE else type(value).__qualname__
        if kind in (Kind.CONTAINER, Kind.TUPLE):
            base = next(cls for cls in (dict, list, tuple, set, frozenset, deque) if isinstance(value, cls))
            first = next(iter(dict.values(value)) if base is dict else base.__iter__(value), None)
            return f"{name} of {len(value)} {self.describe(first) if kinds.kind_of(first) is Kind.TENSOR else ''}"
        if kind is Kind.OPTIMIZER:
            held = value.param_groups[0]["params"]
        else:
            held = list(value.parameters()) if kind is Kind.MODULE else [value] if kind is Kind.TENSOR else []
        reference, description = self._descriptions.get(id(value), (None, name))
        if held and not (reference and reference() is value):
            description = f"{name} {sample_later(held, DeviceReads(), block_elements=16)():x}"
            self._descriptions[id(value)] = weakref.ref(value), description
        return description if held else name


def describe(value: Any) -> str:
    return Memory().describe(value)


class Encoder:
    """For one capture. Large tensors are appended to `entries`."""

    def __init__(self, baseline: Baseline, coverage: Coverage, memory: Memory, entries: list[Entry]) -> None:
        self._baseline = baseline
        self._coverage = coverage
        self._memory = memory
        self._entries = entries
        self._seen: dict[int, Any] = {}  # with the objects, so that no id is used twice
        self._nodes = 0
        self._inline_bytes = 0
        self._large_bytes = 0
        self._activation_bytes = 0
        self._has_waited = False
        self._unsure: Path | None = None  # the member of an attached object that is being encoded for the first time
        self._is_optional = False
        self._is_contents = False
        self.large: list[tuple[Any, ...]] = []
        self.left: list[Left] = []

    @functools.cached_property
    def _is_in_state(self) -> Callable[[torch.Tensor], bool]:
        return self._coverage.finder()

    def variable(self, value: Any, path: Path, is_within_attached: bool, is_optional: bool) -> Node:
        self._is_optional = is_optional
        return self._whole(value, path, is_within_attached, is_contents=False)

    def contents(self, known: SetupObject) -> Node:
        self._is_optional = False
        return self._whole(known.value, known.path, known.is_within_attached, is_contents=True)

    def _whole(self, value: Any, path: Path, is_within_attached: bool, is_contents: bool) -> Node:
        is_in_state_dict = self._memory.is_in_state_dict.get(path)
        self._nodes = 0
        self._is_contents = is_contents
        self._unsure = path if is_within_attached and is_in_state_dict is None else None
        seen = len(self._seen)
        try:
            return OWN if is_in_state_dict else self._part(value, path, _DEPTH, is_contents)
        except _IsInStateDict:
            self._forget_seen(seen)
            return OWN

    def _check_state_dict(self, data: torch.Tensor) -> None:
        """A member's first tensor decides for all of it."""
        path, self._unsure = self._unsure, None
        if path and self._memory.is_in_state_dict.setdefault(path, self._is_in_state(data)):
            raise _IsInStateDict

    def _forget_seen(self, kept: int) -> None:
        while len(self._seen) > kept:
            self._seen.popitem()

    def _part(self, value: Any, path: Path, depth: int, is_contents: bool = False) -> Node:
        """What can't be carried is left out, and the rest of its owner is carried still."""
        lists: list[list[Any]] = [self._entries, self.large, self.left]
        lengths = [len(each) for each in lists]
        seen, spent = len(self._seen), (self._inline_bytes, self._large_bytes)
        is_container = kinds.kind_of(value) is Kind.CONTAINER
        try:
            identity, length = self._memory.too_long.get(path, (0, 0))
            if is_container and identity == id(value) and len(value) >= length:
                raise _Unfit(TOO_LARGE)
            return self._contents(value, path, depth) if is_contents else self._encode(value, path, depth)
        except _IsInStateDict:
            raise
        except Exception as error:  # the script's own methods can raise anything
            unfit = error if isinstance(error, _Unfit) else _Unfit(NOT_DATA)
            self._forget_seen(seen)
            for each, kept in zip(lists, lengths, strict=True):
                del each[kept:]
            self._inline_bytes, self._large_bytes = spent
            if is_container and unfit.why == TOO_LARGE and len(value) > _FEW_ITEMS:
                self._memory.too_long[path] = id(value), len(value)
            return self._leave_out(value, path, unfit.why, is_contents)

    def _leave_out(self, value: Any, path: Path, why: tuple[str, str] | None, is_contents: bool) -> Node:
        if why is None or self._is_optional:
            return OWN
        description = self._memory.describe(value)
        self.left.append(Left(path, why, description, is_contents))
        return "left", description, why

    def _encode(self, value: Any, path: Path, depth: int) -> Node:
        if type(value) in SCALARS:
            return value
        if value is ABSENT:
            return ("absent",)
        known = self._baseline.get(value)
        kind = kinds.kind_of(value)
        if known and kind is not Kind.IMMUTABLE:
            return "known", known.path
        if id(value) in self._seen:
            return "again", origin_of(value)
        group = late_groups.reference_to(value)
        if group:
            return "group", group
        if value in self._coverage:
            raise _Unfit(None)
        return self._contents(value, path, depth)

    def _contents(self, value: Any, path: Path, depth: int) -> Node:
        self._nodes += 1
        if self._nodes > _MOST_NODES or not depth:
            raise _Unfit(TOO_LARGE)
        match kinds.kind_of(value):
            case Kind.IMMUTABLE | Kind.BUFFER:
                return "pickled", _pickle(value)
            case Kind.TUPLE:
                return "tuple", self._class(type(value)), self._items(value, path, depth)
            case Kind.CONTAINER:
                self._seen[id(value)] = value
                return "container", origin_of(value), self._maker(value), self._items(value, path, depth)
            case Kind.TENSOR:
                return self._tensor(value, path)
            case Kind.GENERATOR:
                self._seen[id(value)] = value
                return "generator", origin_of(value), _pickle(value), in_place.generator_state(value)
            case Kind.ITERATOR if isinstance(value, iterators.Followed):
                return "iterator", value.capture()
            case Kind.CODE:
                return self._code(value, path, depth)
            case Kind.MODULE | Kind.OBJECT | Kind.LIBRARY_OBJECT:
                return self._object(value, path, depth)
            case Kind.OPTIMIZER:
                raise _Unfit(NOT_ATTACHED)
            case Kind.LOADER:
                raise _Unfit(NOT_DATA)
        raise _Unfit(None)

    def _items(self, container: Any, path: Path, depth: int) -> Node:
        if len(container) > MOST_ITEMS:
            raise _Unfit(TOO_LARGE)
        if isinstance(container, dict):
            self._baseline.follow_iterators(container, lambda _: True)
        items = items_of(container)
        is_by_id = isinstance(container, dict) and bool(items) and self._baseline.with_id(items[0]) is not None
        if len(items) > _FEW_ITEMS and not is_by_id:
            packed = self._pack(items, path)
            if packed:
                return packed
        if not isinstance(container, dict):
            return [self._encode(item, (*path, index), depth - 1) for index, item in enumerate(items)]
        nodes = []
        for index, (key, value) in enumerate(zip(items[::2], items[1::2], strict=True)):
            inner = (*path, key if type(key) is str else index)
            known = self._baseline.with_id(key)
            nodes += [
                ("id", known.path) if known else self._encode(key, path, depth - 1),
                self._part(value, inner, depth - 1),
            ]
        if any(type(node) is tuple and node[0] == "left" and node[2] == TOO_LARGE for node in nodes):
            raise _Unfit(TOO_LARGE)  # half of a copy of the weights is of no use
        return nodes

    def _pack(self, items: list[Any], path: Path) -> Node:
        """A history of losses is long, so it is not taken item by item."""
        classes = set(map(type, items))
        if self._unsure and torch.Tensor in classes:
            return None
        is_few = classes == {torch.Tensor} and len(items) <= _MOST_STACKED
        if (
            is_few
            and items[0].nbytes * len(items) <= _INLINE_BYTES
            and len({(item.dtype, item.shape, item.device) for item in items}) == 1
        ):
            with torch.no_grad():
                return "stacked", self._tensor(torch.stack(items), path)
        blob = serialize_if_plain(items) if torch.Tensor not in classes else None
        if blob and len(blob) + self._inline_bytes > _ALL_INLINE_BYTES:
            raise _Unfit(TOO_LARGE)
        self._inline_bytes += len(blob or b"")
        return ("plain", blob) if blob else None

    def _maker(self, container: Any) -> tuple[Node, ...]:
        """Its class and that class's arguments."""
        extra = (container.maxlen,) if isinstance(container, deque) else ()
        if hasattr(type(container), "default_factory"):
            extra = (self._part(container.default_factory, (), _DEPTH),)
        return self._class(type(container)), *extra

    def _class(self, cls: Any) -> Node:
        known = self._baseline.get(cls)
        module, name = cls.__module__, cls.__qualname__
        if getattr(sys.modules.get(module), name, None) is cls:
            return "named", module, name
        return ("known", known.path) if known else ("pickled", _pickle(cls))

    def _code(self, value: Any, path: Path, depth: int) -> Node:
        if isinstance(value, types.MethodType | types.BuiltinMethodType) and not isinstance(
            value.__self__, types.ModuleType | None
        ):
            return "method", self._encode(value.__self__, path, depth - 1), value.__name__
        if isinstance(value, types.ModuleType):
            return "named", value.__name__, ""
        if isinstance(value, functools.partial):
            return "partial", self._encode((value.func, value.args, dict(value.keywords)), path, depth - 1)
        try:
            return "pickled", _pickle(value)
        except _Unfit:
            if kinds.is_script_module(getattr(value, "__module__", None)) and not hasattr(value, "__wrapped__"):
                raise
            raise _Unfit(None) from None  # such as a function that has been compiled or marked

    def _tensor(self, value: Any, path: Path) -> Node:
        if isinstance(value, nn.Parameter):
            raise _Unfit(NOT_ATTACHED)
        data = kinds.as_tensor(value)
        self._nodes += _NODES_OF_A_TENSOR
        if data is None:
            if isinstance(value, np.ndarray) and value.nbytes <= _INLINE_BYTES:
                return "pickled", _pickle(value)
            raise _Unfit(NOT_DATA)
        self._check_state_dict(data)
        if isinstance(value, torch.Tensor) and value.grad_fn:
            self._activation_bytes += data.nbytes
            if data.nbytes > _INLINE_BYTES and self._activation_bytes > _ACTIVATION_BYTES:
                raise _Unfit(None)
        alias = self._coverage.name_of(data) if data.numel() else None
        if alias:
            return "attached", alias
        if not data.is_cpu and not self._has_waited:
            self._has_waited = True
            for stream in self._baseline.streams:  # a prefetcher may still be filling it
                accelerator.current_stream().wait_stream(stream)
        self._seen[id(value)] = value
        return "tensor", origin_of(value), self._form(value, data), self._elements(data, path)

    def _form(self, value: Any, data: torch.Tensor) -> tuple[Any, ...]:
        order = None if data.is_contiguous() else tuple(data.dim_order())
        if isinstance(value, np.ndarray):
            return "array", order
        if tensors.is_dtensor(value):
            mesh = self._encode(value.device_mesh, (), _DEPTH)
            return "dtensor", order, mesh, _pickle(value.placements), tuple(value.shape), value.stride()
        return "tensor", order, value.requires_grad and value.is_leaf

    def _elements(self, data: torch.Tensor, path: Path) -> Any:
        most_bytes = SMALL_BYTES if self._is_optional else _INLINE_BYTES
        if data.nbytes <= most_bytes and self._inline_bytes + data.nbytes <= _ALL_INLINE_BYTES:
            self._inline_bytes += data.nbytes
            return data
        if self._is_optional or self._large_bytes + data.nbytes > LARGE_BYTES:
            raise _Unfit(TOO_LARGE)
        self._large_bytes += data.nbytes
        # A tensor from the set-up keeps its path when the variable there gets another.
        name = "variables." + ".".join(map(str, path)) + ":set-up" * self._is_contents
        elements = name, tensors.dtype_name(data.dtype), tuple(data.shape), not data.is_cpu
        self._entries.append(Entry(name, "", data))
        self.large.append(elements)
        return elements

    def _object(self, value: Any, path: Path, depth: int) -> Node:
        kind = kinds.kind_of(value)
        if isinstance(value, Future):
            raise _Unfit(FROM_A_THREAD if self._memory.has_brought_data(path, value) else None)
        if kind is Kind.LIBRARY_OBJECT and not (is_plain(value) or isinstance(value, UserDict)):
            raise _Unfit(None)
        parameters = list(value.parameters()) if kind is Kind.MODULE else []
        if parameters and (first := kinds.as_tensor(parameters[0])) is not None:
            self._check_state_dict(first)
        if parameters:  # with none of its own, it is a wrapper, such as torch.compile() makes
            raise _Unfit(None if all(param in self._coverage for param in parameters) else NOT_ATTACHED)
        self._seen[id(value)] = value
        self._baseline.follow_iterators(value, lambda _: True)
        found = kinds.members(value).items()
        nodes = {name: self._part(member, (*path, name), depth - 1) for name, member in found}
        return "object", origin_of(value), self._class(type(value)), nodes


def _pickle(value: object) -> bytes:
    try:
        return pickle.dumps(value, protocol=5)
    except Exception:  # a user's __reduce__ can raise anything
        raise _Unfit(NOT_DATA) from None
