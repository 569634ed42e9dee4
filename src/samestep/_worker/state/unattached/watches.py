"""Each watch tells whether one object is still as it was at the end of set-up, and can make it so again."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain, compress, islice, repeat
from typing import Any

import torch
import xxhash

from samestep._compat import internals
from samestep._snapshots import digests, tensors
from samestep._snapshots.device_reads import DeviceReads, Later
from samestep._snapshots.serialization import serialize
from samestep._worker.state import dict_versions
from samestep._worker.state.dict_versions import DictVersion
from samestep._worker.state.unattached import kinds
from samestep._worker.state.unattached.kinds import ABSENT

MOST_ITEMS = 50_000  # in a container that is carried
_GLANCED_BYTES = 16 << 10
_GLANCED_ITEMS = 16


def are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def changed_items(
    before: Mapping[Any, Any], now: Mapping[Any, Any], keys: Collection[Any]
) -> Iterator[tuple[Any, Any]]:
    """Those of `keys` that have another object now, with that object or ABSENT. No loop runs in Python."""
    values = list(map(now.get, keys, repeat(ABSENT)))
    have_changed = map(operator.is_not, values, map(before.get, keys, repeat(ABSENT)))
    return compress(zip(keys, values, strict=True), have_changed)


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

    def __init__(
        self, owner: Any, before: dict[Any, Any], is_carried: Callable[[Any], bool], containers: list[Any]
    ) -> None:
        """`containers` hold the members."""
        self.owner = owner
        self.before = before
        self._is_carried = is_carried
        is_one_dict = len(containers) == 1 and dict_versions.can_watch(containers[0])
        self._version = DictVersion(containers[0]) if is_one_dict else None
        self._is_instance = not issubclass(type(owner), dict | type)
        self._keys: list[Any] | None = None  # not their values, which must be freed when the script lets go of them

    def differences(self) -> dict[Any, Any]:
        if not self._may_have_changed() and self._version and self._keys is not None:
            now = self._version.mapping
        else:
            now = kinds.members(self.owner)
            keys = [key for key, _ in changed_items(self.before, now, now)]
            self._keys = list(filter(self._is_carried, [*keys, *self.before.keys() - now.keys()]))
        return {key: now.get(key, ABSENT) for key in self._keys}

    def _may_have_changed(self) -> bool:
        version = self._version
        if version is None or version.take_change():
            return True
        return self._is_instance and kinds.instance_dict(self.owner) is not version.mapping  # `__dict__` was assigned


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
        self._plain_place: tuple[int, int] | None = None  # where it was when it was last seen to be plain memory
        self._signs = self._read_signs()
        self._checksum: int | None = None
        self._is_known_changed = False

    def _read_signs(self) -> tuple[int, int]:
        value = self._value
        is_tensor = isinstance(value, torch.Tensor)
        version = internals.version(value) if is_tensor else 0
        if not self._is_glanced:
            return version, 0
        place = (value.data_ptr(), value.nbytes) if type(value) is torch.Tensor else None
        data = value if place and place == self._plain_place else kinds.as_tensor(value)
        if data is None or not data.is_cpu or not data.is_contiguous():
            return version, 0
        self._plain_place = place
        return version, xxhash.xxh3_64_intdigest(tensors.host_bytes(data, _GLANCED_BYTES))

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
