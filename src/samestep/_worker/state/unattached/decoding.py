"""Gives a variable the value that `encoding.py` has described, in place where it is the same object."""

import functools
import pickle
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch

from samestep._snapshots import tensors
from samestep._snapshots.serialization import deserialize
from samestep._snapshots.tensor_records import allocate, blank_record
from samestep._worker.collectives import late_groups
from samestep._worker.state import in_place, iterators
from samestep._worker.state.unattached import kinds
from samestep._worker.state.unattached.baseline import Baseline, Path
from samestep._worker.state.unattached.coverage import Coverage
from samestep._worker.state.unattached.encoding import NOT_DATA, OWN, Node, describe, origin_of
from samestep._worker.state.unattached.kinds import ABSENT, Kind
from samestep._worker.state.unattached.watches import items_of, refill

Refill = Callable[[str, torch.Tensor], None]


class Origins:
    """Which of this process's objects stand for which of a lost worker's."""

    def __init__(self) -> None:
        self.tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.preloaded: dict[tuple[Any, ...], torch.Tensor] = {}  # of the state to take over, by name and layout

    def is_same(self, current: Any, origin: int) -> bool:
        return origin_of(current) == origin or self.tensors.get(origin, ABSENT) is current


def load_large(elements: tuple[Any, ...], fill: Refill) -> torch.Tensor:
    name, *layout = elements
    data = allocate(blank_record(*layout))
    fill(name, data)
    return data


class Decoder:
    """For one restore. Large tensors stay as they are unless `fill` is given. What can't be made goes into `lost`."""

    def __init__(self, baseline: Baseline, coverage: Coverage, origins: Origins, fill: Refill | None) -> None:
        self._baseline = baseline
        self._coverage = coverage
        self._origins = origins
        self._fill = fill
        self._made: dict[int, Any] = {}
        self._in_place: Any = ABSENT
        self.lost: list[tuple[Path, tuple[str, str]]] = []

    def contents(self, node: Node, target: Any, path: Path) -> None:
        """Into an object of the baseline."""
        self._in_place = target
        if self.variable(node, target, path) is not target:
            self.lost.append((path, NOT_DATA))
        self._in_place = ABSENT

    def note_missing(self, path: Path) -> None:
        self.lost.append((path, ("is not in this process", "let the set-up make the same objects on every start")))

    def variable(self, node: Node, current: Any, path: Path) -> Any:
        """Returns the variable's new value, which is `current` if there is no other."""
        try:
            return self._decode(node, current, path)
        except Exception:  # such as a class that the script no longer has
            self.lost.append((path, NOT_DATA))
            return current

    def _decode(self, node: Node, current: Any, path: Path) -> Any:
        if type(node) is not tuple:
            return node
        match node:
            case ("own",):
                return current
            case ("absent",):
                return ABSENT
            case ("left", description, why):
                is_old = current is ABSENT or (current in self._baseline and current is not self._in_place)
                if is_old or describe(current) != description:
                    self.lost.append((path, why))
                return current
            case ("known", known):
                return _present(self._baseline.find(known))
            case ("id", known):
                return id(_present(self._baseline.find(known)))
            case ("again", origin):
                return self._made[origin]
            case ("attached", name):
                return self._coverage.tensors[name].detach()
            case ("named", module, name):
                return getattr(import_module(module), name) if name else import_module(module)
            case ("pickled", blob):
                return pickle.loads(blob)
            case ("group", reference):
                return late_groups.resolve(reference)
            case ("method", owner, name):
                return getattr(self._decode(owner, getattr(current, "__self__", ABSENT), path), name)
            case ("partial", parts):
                function, args, keywords = self._decode(parts, ABSENT, path)
                return functools.partial(function, *args, **keywords)
            case ("iterator", state):
                return self._iterator(state, current)
            case ("tuple", cls, items):
                return self._tuple(self._decode(cls, ABSENT, path), items, current, path)
            case ("container", origin, maker, items):
                return self._container(origin, maker, items, current, path)
            case ("generator", origin, blob, state):
                made = pickle.loads(blob)
                made = self._made[origin] = current if self._is_reusable(current, type(made), origin) else made
                in_place.set_generator_state(made, state)
                return made
            case ("tensor", origin, form, elements):
                self._made[origin] = self._tensor(origin, form, elements, current)
                return self._made[origin]
            case ("object", origin, cls, nodes):
                return self._object(origin, self._decode(cls, ABSENT, path), nodes, current, path)
        raise ValueError(f"unknown node {node[0]}")

    def _is_reusable(self, current: Any, cls: type, origin: int) -> bool:
        """A replacement may have made the object again itself, and handed it on. It keeps that one."""
        if type(current) is not cls or any(current is made for made in self._made.values()):
            return False
        if current is self._in_place or origin_of(current) == origin:
            return True
        is_from_this_process = origin >> 64 == origin_of(current) >> 64
        return not is_from_this_process and current not in self._baseline

    def _iterator(self, state: Any, current: Any) -> Any:
        is_usable = kinds.kind_of(current) is Kind.ITERATOR and current not in self._baseline
        followed = iterators.follow(current) if is_usable else _present(iterators.rebuild(state) or ABSENT)
        followed.restore(state)
        return followed

    def _items(self, nodes: Node, current: list[Any], path: Path) -> list[Any]:
        match nodes:
            case ("plain", blob) if type(nodes) is tuple:
                return list(deserialize(blob))
            case ("stacked", node) if type(nodes) is tuple:
                return [item.clone() for item in self._decode(node, ABSENT, path)]
        padded = current + [ABSENT] * (len(nodes) - len(current))
        return [self._decode(node, padded[index], (*path, index)) for index, node in enumerate(nodes)]

    def _tuple(self, cls: Any, nodes: Node, current: Any, path: Path) -> Any:
        items = self._items(nodes, list(current) if type(current) is cls else [], path)
        return cls._make(items) if hasattr(cls, "_make") else cls(items)

    def _container(self, origin: int, maker: tuple[Node, ...], nodes: Node, current: Any, path: Path) -> Any:
        cls, *extra = (self._decode(node, ABSENT, path) for node in maker)
        if self._is_reusable(current, cls, origin):
            made = current
        else:
            made = cls.__new__(cls)
            if hasattr(cls, "default_factory"):
                made.default_factory = _present(extra[0])
            elif extra:
                made.__init__((), *extra)
        self._made[origin] = made
        if isinstance(made, dict) and isinstance(nodes, list):
            before = dict(dict.items(current)) if isinstance(current, dict) else {}
            items = []
            for key_node, node in zip(nodes[::2], nodes[1::2], strict=True):
                key = self._decode(key_node, ABSENT, path)
                value = self.variable(node, before.get(key, ABSENT), (*path, key))
                items += [] if value is ABSENT else [key, value]
        else:
            items = self._items(nodes, items_of(current) if type(current) is cls else [], path)
        refill(made, items)
        return made

    def _object(self, origin: int, cls: Any, nodes: dict[str, Node], current: Any, path: Path) -> Any:
        before = kinds.members(current) if type(current) is cls else {}
        if any(
            node == OWN and name not in before for name, node in nodes.items() if type(node) is tuple and len(node) == 1
        ):
            return current  # it holds something like a connection, so the script has to make it
        made = self._made[origin] = current if self._is_reusable(current, cls, origin) else cls.__new__(cls)
        for name in kinds.members(made).keys() - nodes.keys():
            kinds.set_member(made, name, ABSENT)
        for name, node in nodes.items():
            value = self.variable(node, before.get(name, ABSENT), (*path, name))
            if value is not ABSENT:
                kinds.set_member(made, name, value)
        return made

    def _tensor(self, origin: int, form: tuple[Any, ...], elements: Any, current: Any) -> Any:
        here = kinds.as_tensor(current) if kinds.kind_of(current) is Kind.TENSOR else None
        is_same = current is self._in_place or self._origins.is_same(current, origin)
        data = elements if isinstance(elements, torch.Tensor) else self._large(elements)
        if data is None:
            return current if here is not None else self._shape(allocate(blank_record(*elements[1:])), form)
        if here is not None and (here.shape, here.dtype, here.is_cpu) == (data.shape, data.dtype, data.is_cpu):
            # Any other tensor may be a view of a data set, so it is never written to.
            is_equal = torch.equal(tensors.as_bytes(here), tensors.as_bytes(data))
            if is_same and not is_equal:
                tensors.assign(here, data)
            if is_same or (
                is_equal and current not in self._baseline and isinstance(current, np.ndarray) == (form[0] == "array")
            ):
                self._origins.tensors[origin] = current
                return current
        made = self._origins.tensors[origin] = self._shape(data, form)
        return made

    def _large(self, elements: tuple[Any, ...]) -> torch.Tensor | None:
        return load_large(elements, self._fill) if self._fill else self._origins.preloaded.get(elements)

    def _shape(self, data: torch.Tensor, form: tuple[Any, ...]) -> Any:
        kind, order, *rest = form
        if order:  # the layout decides which kernels run
            data = torch.empty_permuted(data.shape, order, dtype=data.dtype, device=data.device).copy_(data)
        if kind == "array":
            return data.numpy()
        if kind == "tensor":
            return data.requires_grad_(rest[0])
        mesh, placements, shape, stride = rest
        dtensor = import_module("torch.distributed.tensor").DTensor
        mesh = self._decode(mesh, ABSENT, ())
        return dtensor.from_local(data, mesh, pickle.loads(placements), shape=torch.Size(shape), stride=stride)


def _present(value: Any) -> Any:
    if value is ABSENT:
        raise LookupError("this process has no such object")
    return value
