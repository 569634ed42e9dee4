"""Carries a running function's small local variables to the same place in a replacement.

A rank that dies between its commit and its return has a loss that no one can compute again: the weights have moved on.
So the commit takes the small values out of the step's frames, and the replacement puts them into its own.
"""

import ctypes
import dataclasses
import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from samestep._snapshots import tensors
from samestep._snapshots.serialization import deserialize

SMALL_BYTES = 16 << 10
_BUDGET_BYTES = 256 << 10
_WIDTH = 256
_DEPTH = 3
_SCALARS = (bool, int, float, np.number)
_HOLDERS = (torch.Tensor, list, tuple, dict, SimpleNamespace)


@dataclass
class Carried:
    """For each variable of each frame, a tree of ("value", leaf), ("whole", value) and ("items", {key: tree})."""

    frames: list[dict[str, Any]] = field(default_factory=list)
    left_out: bool = False  # a tensor was too large
    budget: int = _BUDGET_BYTES

    def take(self, value: Any, ignore: Callable[[Any], bool], depth: int = _DEPTH) -> Any:
        if isinstance(value, _SCALARS):
            return "value", value
        if not _may_hold_numbers(type(value)) or ignore(value) or isinstance(value, torch.nn.Parameter):
            return None
        if isinstance(value, torch.Tensor):
            size = tensors.local(value).nbytes if value.layout == torch.strided else _BUDGET_BYTES
            if size > min(SMALL_BYTES, self.budget):
                self.left_out = True
                return None
            self.budget -= size
            return "value", value
        children = _children(value)
        if not children or not depth or len(children) > _WIDTH:
            return None
        taken = {key: tree for key, child in children.items() if (tree := self.take(child, ignore, depth - 1))}
        return ("items", taken) if taken else None

    @classmethod
    def from_stored(cls, stored: bytes | None) -> "Carried":
        if not stored:
            return cls(left_out=True)
        fields = deserialize(stored)
        return cls(fields["frames"], fields["left_out"])

    def as_stored(self) -> dict[str, Any]:
        """Checkpoints hold these keys."""
        return {"frames": self.frames, "left_out": self.left_out}

    def add_frame(self, trees: dict[str, Any]) -> None:
        self.frames.append({name: tree for name, tree in trees.items() if tree})

    def is_small(self, value: Any, depth: int = _DEPTH) -> bool:
        """Whether all of it is plain, and fits in what is left of the budget."""
        if isinstance(value, (*_SCALARS, str, type(None))):
            return True
        if not _may_hold_numbers(type(value)):
            return False
        if isinstance(value, torch.Tensor):
            return self.take(value, lambda _: False) is not None
        children = _children(value) if type(value) in (list, tuple, dict) and depth else None
        return children is not None and all(self.is_small(child, depth - 1) for child in children.values())

    def leaves(self) -> Iterator[Any]:
        pending = [tree for frame in self.frames for tree in frame.values()]
        while pending:
            kind, content = pending.pop()
            if kind == "value":
                yield content
            else:
                pending.extend(content.values())

    def explains(self, value: Any) -> bool:
        """Whether every number in `value` is one that was carried."""
        if isinstance(value, torch.Tensor | float):
            numbers = _numbers(value)
            return any(numbers == _numbers(leaf) for leaf in self.leaves())
        return all(map(self.explains, (_children(value) or {}).values()))


def _may_hold_numbers(kind: type) -> bool:
    return issubclass(kind, _HOLDERS) or hasattr(kind, "__dataclass_fields__")


def _numbers(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tensors.local(value).flatten().tolist() if value.numel() <= SMALL_BYTES else None
    return [value]


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= _WIDTH else None
    if isinstance(value, dict):
        return value if len(value) <= _WIDTH and all(isinstance(key, str | int) for key in value) else None
    if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        return getattr(value, "__dict__", None)
    return None


def _can_overwrite(current: Any, new: Any) -> bool:
    return (
        isinstance(current, torch.Tensor)
        and isinstance(new, torch.Tensor)
        and (current.shape, current.dtype) == (new.shape, new.dtype)
        and 0 not in tensors.local(current).stride()
    )


def _merge(current: Any, tree: Any) -> Any:
    kind, content = tree
    if kind == "value" and _can_overwrite(current, content):
        tensors.assign(current, content)  # in place, for whatever else refers to it
        return current
    if kind != "items":
        return content
    children = _children(current) or {}
    merged = {key: _merge(children[key], subtree) for key, subtree in content.items() if key in children}
    changed = {key: value for key, value in merged.items() if value is not children[key]}
    if isinstance(current, tuple) and changed:
        items = (children | changed).values()
        return current._make(items) if hasattr(current, "_make") else tuple(items)
    for key, value in changed.items():
        container = current if isinstance(current, list) else children
        container[key] = value
    return current


def frames_below(top: FrameType) -> list[FrameType]:
    """The user's frames that are running under `top`, outermost first."""
    frames = []
    frame = sys._getframe().f_back
    while frame and frame is not top:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "samestep"):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def take(frames: list[FrameType], ignore: Callable[[Any], bool]) -> Carried:
    carried = Carried()
    for frame in frames:
        outer = frame.f_code.co_freevars
        trees = {name: carried.take(value, ignore) for name, value in frame.f_locals.items() if name not in outer}
        carried.add_frame(trees)
    return carried


def take_whole(variables: dict[str, Any]) -> Carried:
    """For variables that the replacement may not have at all: only those that are small and plain throughout."""
    carried = Carried()
    carried.add_frame({name: ("whole", value) for name, value in variables.items() if carried.is_small(value)})
    return carried


def is_small(value: Any) -> bool:
    return Carried().is_small(value)


def put(frames: list[FrameType], carried: Carried, kept: Container[str] = ()) -> None:
    """Variables in `kept` are set only if they have no value."""
    for frame, trees in zip(frames, carried.frames, strict=False):
        variables = frame.f_locals
        for name, tree in trees.items():
            is_wanted = name not in kept if name in variables else tree[0] != "items"
            if is_wanted:
                variables[name] = _merge(variables.get(name), tree)
        write_back(frame)


def write_back(frame: FrameType) -> None:
    """Makes the function see what has been put into `frame.f_locals`."""
    if sys.version_info < (3, 13):  # from then on, f_locals writes through
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
