"""Tells whether dicts have changed without looking at their items.

CPython up to 3.12 gives a dict a new version number with every change (PEP 509). Python code has no name for it, so it
is read from the dict's memory. On any other interpreter `can_watch` is false, and callers compare the items instead.
"""

import ctypes
import sys
from collections.abc import Iterable
from typing import Any

_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)  # it follows the number of items
_HOT_RUNS = 200  # enough for the interpreter to specialize an assignment


def _field_of(mapping: dict[Any, Any]) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(id(mapping) + _OFFSET)


def _is_supported() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13):
        return False

    class Counted:
        count = 0

    owner = Counted()
    field = _field_of(vars(owner))
    seen = set()
    for count in range(_HOT_RUNS):
        owner.count = count
        seen.add(field.value)
    return len(seen) == _HOT_RUNS


IS_SUPPORTED = _is_supported()


def can_watch(container: object) -> bool:
    """A subclass may keep more than its items, as an OrderedDict does their order."""
    return IS_SUPPORTED and type(container) is dict


class DictVersion:
    """Of one dict for which `can_watch` is true."""

    __slots__ = ("field", "mapping", "seen")

    def __init__(self, mapping: dict[Any, Any]) -> None:
        self.mapping = mapping  # keeps the field's memory alive
        self.field = _field_of(mapping)
        self.seen = self.field.value

    def take_change(self) -> bool:
        """Whether the dict has changed since this was last asked."""
        before = self.seen
        self.seen = self.field.value
        return self.seen != before


class DictVersions:
    """Checks many dicts in one comparison."""

    def __init__(self, versions: Iterable[DictVersion]) -> None:
        self._versions = list(versions)
        self._fields = [version.field for version in self._versions]
        self._seen = b"".join(ctypes.c_uint64(version.seen) for version in self._versions)

    def take_changes(self) -> list[int]:
        """The places of those that have changed since this was last asked."""
        now = b"".join(self._fields)
        if now == self._seen:
            return []
        pairs = zip(memoryview(now).cast("Q"), memoryview(self._seen).cast("Q"), strict=True)
        self._seen = now
        return [place for place, (new, old) in enumerate(pairs) if new != old and self._versions[place].take_change()]
