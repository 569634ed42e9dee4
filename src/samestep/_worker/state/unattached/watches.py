"""Each watch tells whether one object is still as it was at the end of set-up, and can make it so again."""

import ctypes
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

import torch
import xxhash

from samestep._compat import internals
from samestep._snapshots import digests, tensors
from samestep._snapshots.device_reads import DeviceReads, Later
from samestep._snapshots.serialization import serialize
from samestep._worker.state.unattached import kinds
from samestep._worker.state.unattached.kinds import ABSENT

MOST_ITEMS = 50_000  # in a container that is carried
_GLANCED_BYTES = 16 << 10
_GLANCED_ITEMS = 16


def are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def items_of(container: Any) -> list[Any]:
    """A dict's keys and values take turns."""
    if not isinstance(container, dict):
        return list(container)
    base: Any = OrderedDict if isinstance(container, OrderedDict) else dict  # a subclass's own items() may compute
    return list(chain.from_iterable(list(base.items(container))))


def refill(container: Any, items: list[Any]) -> None:
    if are_identical(items_of(container), items):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def sample_later(values: Iterable[Any], reads: DeviceReads, block_elements: int) -> Later[int]:
    """Of tensors and arrays."""
    return digests.sample_later(
        [data for data in map(kinds.as_tensor, values) if data is not None], reads, block_elements
    )


class MemberWatch:
    """Of an object's attributes, a dict's values, a module's globals or a closure's variable."""

    def __init__(self, owner: Any, before: dict[Any, Any], is_carried: Callable[[Any], bool]) -> None:
        self.owner = owner
        self.before = before
        self._is_carried = is_carried

    def differences(self) -> dict[Any, Any]:
        return differences(self.before, kinds.members(self.owner), self._is_carried)


def differences(before: dict[Any, Any], now: dict[Any, Any], carries: Callable[[Any], bool]) -> dict[Any, Any]:
    found = {key: value for key, value in now.items() if before.get(key, ABSENT) is not value and carries(key)}
    return found | {key: ABSENT for key in before.keys() - now.keys() if carries(key)}


class ItemWatch:
    """Of a list, deque or set, or of a dict whose keys can't name its members."""

    def __init__(self, container: Any, is_long: bool, before: list[Any] | None = None) -> None:
        self._container = container
        self._is_long = is_long
        self._length = len(container)
        self._before = items_of(container) if len(container) <= MOST_ITEMS else None
        if before is not None:
            self._before = before
        self._glanced = self._glance() if is_long else []
        self._is_known_changed = False

    def _glance(self) -> list[Any]:
        container = self._container
        if isinstance(container, list):
            return container[:: max(1, len(container) // _GLANCED_ITEMS)]
        return list(islice(dict.values(container) if isinstance(container, dict) else container, _GLANCED_ITEMS))

    def has_changed(self) -> bool:
        if not self._is_long:
            return not are_identical(items_of(self._container), self._before or [])
        if len(self._container) != self._length or not are_identical(self._glance(), self._glanced):
            self._is_known_changed = True
        return self._is_known_changed

    def look_closely(self) -> None:
        if self._before is not None and not are_identical(items_of(self._container), self._before):
            self._is_known_changed = True

    def note_change(self) -> None:
        self._is_known_changed = True

    def reset(self) -> bool:
        if self._before is not None:
            refill(self._container, self._before)
            self._is_known_changed = False
        return self._before is not None


class TensorWatch:
    """Of a tensor or a NumPy array. A change through `.data` or NumPy leaves no trace but in the contents."""

    def __init__(self, value: Any, data: torch.Tensor, is_glanced: bool, is_copied: bool) -> None:
        self._value = value
        self._is_glanced = is_glanced and data.is_cpu and data.is_contiguous()
        self._copy = data.clone() if is_copied else None
        self._signs = self._read_signs()
        self._checksum: int | None = None
        self._is_known_changed = False

    def _read_signs(self) -> tuple[int, int]:
        value = self._value
        is_tensor = isinstance(value, torch.Tensor)
        version = internals.version(value) if is_tensor else 0
        data = kinds.as_tensor(value) if self._is_glanced else None
        if data is None or not data.is_cpu or not data.is_contiguous():
            return version, 0
        return version, xxhash.xxh3_64_intdigest(ctypes.string_at(data.data_ptr(), min(data.nbytes, _GLANCED_BYTES)))

    def has_changed(self) -> bool:
        self._is_known_changed = self._is_known_changed or self._read_signs() != self._signs
        return self._is_known_changed

    def look_closely(self, reads: DeviceReads) -> Callable[[], None]:
        checksum = sample_later([self._value], reads, block_elements=4096)

        def finish() -> None:
            self._is_known_changed |= self._checksum not in (None, checksum())
            self._checksum = checksum()

        return finish

    def note_change(self) -> None:
        self._is_known_changed = True

    def reset(self) -> bool:
        data = kinds.as_tensor(self._value)
        if self._copy is None or data is None or data.shape != self._copy.shape:
            return False
        tensors.assign(data, self._copy)
        return True


class StateWatch:
    """Of something that gives and takes its state: a random generator, a followed iterator, a gradient scaler."""

    def __init__(self, capture: Callable[[], Any], restore: Callable[[Any], object]) -> None:
        self.capture = capture
        self.restore = restore
        self._before = capture()
        self._serialized = serialize(self._before)
        self._is_known_changed = False

    def has_changed(self) -> bool:
        self._is_known_changed = self._is_known_changed or serialize(self.capture()) != self._serialized
        return self._is_known_changed

    def note_change(self) -> None:
        self._is_known_changed = True

    def reset(self) -> bool:
        self.restore(self._before)
        return True
