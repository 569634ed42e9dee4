"""What `job.iterate` draws its items from, and how to get to item n of it in a new process."""

from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader

from samestep._compat.dataloader import loader_of
from samestep._protocol.errors import SamestepError
from samestep._snapshots.serialization import deserialize, serialize
from samestep._worker.state import loaders

_RANGE_ITERATOR = type(iter(range(0)))
_PARTLY_USED_KEPT = 4
_partly_used: list["Source"] = []  # an iterator that a loop broke out of may go on in the next loop


def length_of(iterable: object) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _made_from(iterator: object) -> Any:
    return iterator.__reduce__()


class Source:
    """`open`, `place` and `index` describe a position, and `seek` takes a new process to it."""

    def __init__(self, iterable: Any, site: str) -> None:
        self._site = site
        self._counts_from: int | None = None
        if type(iterable) is enumerate:
            iterable, self._counts_from = _made_from(iterable)[1]
        if type(iterable) is _RANGE_ITERATOR and self._counts_from is not None:
            _, (whole,), position = _made_from(iterable)
            iterable = whole[position or 0 :]
        self._iterable = iterable
        self._iterator: Iterator[Any] | None = None
        # Not isinstance(): Accelerate's wrappers pose as the loader in them.
        loader = iterable if issubclass(type(iterable), DataLoader) else loader_of(iterable)
        self.may_look_ahead = loader is None and not isinstance(iterable, range | list | tuple)
        self._counts_passes = type(iterable).__module__ == "accelerate.data_loader" and hasattr(iterable, "iteration")
        self._stateful: Any = loader if hasattr(loader, "load_state_dict") else None
        self._before = 0  # items that earlier loops took from the same iterator
        self.index = 0

    def open(self) -> bytes:
        """Begins the pass. Returns what `seek` needs to begin the same one."""
        self._iterator = iter(self._iterable)
        self._adopt_earlier_use()
        bounds = self._iterable if isinstance(self._iterable, range) else None
        return serialize((bounds, length_of(self._iterable), self._counts_from, self._before, self.place()))

    def _adopt_earlier_use(self) -> None:
        for earlier in [source for source in _partly_used if source._iterator is self._iterable]:
            _partly_used.remove(earlier)
            self._before = earlier._before + earlier.index

    def leave_unfinished(self) -> None:
        if self._iterator is self._iterable and loader_of(self._iterator) is None:
            _partly_used[:] = [*_partly_used[-_PARTLY_USED_KEPT:], self]

    def place(self) -> bytes:
        if self._counts_passes:
            return serialize(self._iterable.iteration)  # it seeds the shuffle
        return serialize(self._stateful.state_dict()) if self._stateful is not None else b""

    def seek(self, opened: bytes, index: int, place: bytes, prepare_fetch: Callable[[int], None] | None) -> None:
        """`prepare_fetch` is told how many items are left to pass over."""
        bounds, length, self._counts_from, before, first_place = deserialize(opened)
        self.index = index
        self._before = before
        skipping = before + index
        if bounds is not None and isinstance(self._iterable, range):
            self._iterator = iter(bounds[index:])
            return
        if length != length_of(self._iterable):
            raise self._mismatch(f"it had {length} items and now has {length_of(self._iterable)}")
        if self._stateful is not None:
            # Its state leaves out the workers' generators. A data set with a state of its own answers for those.
            replays = self._stateful.num_workers and not hasattr(self._stateful.dataset, "state_dict")
            replays = replays and not loaders.is_pure(self._stateful)
            self._stateful.load_state_dict(deserialize(first_place if replays else place))
            self._iterable = self._stateful
            skipping = index if replays else 0
        if self._counts_passes:
            self._iterable.iteration = deserialize(first_place)
        self._iterator = iter(self._iterable)
        if prepare_fetch:
            skipped = loaders.skip_through(self._iterator, skipping, prepare_fetch)
        else:
            skipped = loaders.skip(self._iterator, skipping)
        if skipped < skipping:
            raise self._mismatch(f"it ends after {skipped} items, and the job was at item {skipping}")

    def _mismatch(self, how: str) -> SamestepError:
        return SamestepError(
            f"the loop at {self._site} no longer matches the job: {how}. Give job.iterate() the same items on every "
            "start, or a range, whose bounds are kept."
        )

    def take(self) -> Any:
        assert self._iterator is not None
        item = next(self._iterator)
        self.index += 1
        return item if self._counts_from is None else (self._counts_from + self.index - 1, item)

    def take_again(self, expected: str) -> Any:
        try:
            item = self.take()
        except StopIteration:
            raise self._mismatch(f"it ends after {self.index} items, and the job was further") from None
        if expected and describe_item(item) != expected:
            raise self._mismatch(f"it gave {expected} here and now gives {describe_item(item) or 'something else'}")
        return item


def describe_item(item: object) -> str:
    """For plain numbers and words, and pairs of them. Anything else gives an empty string."""
    if type(item) is tuple and len(item) == 2:
        parts = [describe_item(part) for part in item]
        return f"({', '.join(parts)})" if all(parts) else ""
    return repr(item)[:100] if type(item) in (int, str) else ""
