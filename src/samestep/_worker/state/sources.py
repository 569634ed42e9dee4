"""What `job.iterate` draws its items from, and how to get to item n of it in a new process."""

from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader

from samestep._compat.dataloader import batches_yielded, loader_of
from samestep._protocol.errors import SamestepError
from samestep._snapshots.serialization import deserialize, serialize, serialize_if_plain
from samestep._worker.state import iterators, loaders, skipping, streams
from samestep._worker.state.contents import Iteration
from samestep._worker.state.fetch_log import FetchLog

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
        self._items: Iterator[Any] | None = None
        # Not isinstance(): Accelerate's wrappers pose as the loader in them.
        loader = iterable if issubclass(type(iterable), DataLoader) else loader_of(iterable)
        self.may_look_ahead = loader is None and not isinstance(iterable, range | list | tuple)
        self._stateful: Any = loader if hasattr(loader, "load_state_dict") else None
        self._has_jumped = False
        self._lasting: list[tuple[Any, int]] = []
        self._fetches = FetchLog()
        self._outer_iteration: Iteration | None = None
        self._iteration = Iteration()
        self._before = 0  # items that earlier loops took from the same iterator
        self.index = 0
        # From `seek` until the next `take`, this holds the item before `index`, unless `seek` jumped over it.
        self.previous_item: list[Any] = []

    def open(self) -> bytes:
        """Begins the pass. Returns what `seek` needs to begin the same one."""
        self._outer_iteration = loaders.current_iteration()
        pending = getattr(self._stateful, "next_iter_state", None)
        lasting = loaders.find_passes_under_way(self._iterable)
        self._items = iter(self._iterable)
        self._lasting = [each for each in lasting if self._items is not self._iterable and each[0] is not self._items]
        self._adopt_earlier_use()
        bounds = self._iterable if isinstance(self._iterable, range) else None
        # Until its first row, such a stream's state is still that of its last pass.
        place = serialize(pending or {}) if self._is_hugging_face() else self.place()
        return serialize((bounds, length_of(self._iterable), self._counts_from, self._before, place))

    def _is_hugging_face(self) -> bool:
        return self._stateful is not None and streams.is_hugging_face(self._stateful.dataset)

    def _adopt_earlier_use(self) -> None:
        for earlier in [source for source in _partly_used if source._unwrapped() is self._unwrapped()]:
            _partly_used.remove(earlier)
            is_followed = earlier._items is not earlier._unwrapped()  # then its stand-in has counted the items
            self._before = earlier._before + (0 if is_followed else earlier.index)
            self._fetches = FetchLog() if is_followed else earlier._fetches

    def _unwrapped(self) -> Any:
        return iterators.unwrap(self._items)

    def leave_unfinished(self) -> None:
        self._leave()
        if self._items is self._iterable and loader_of(self._items) is None:
            _partly_used[:] = [*_partly_used[-_PARTLY_USED_KEPT:], self]

    def _leave(self) -> None:
        self._iteration.is_over = True
        loaders.enter_iteration(self._outer_iteration)
        if self._has_jumped and self._is_hugging_face():
            self._stateful.dataset.load_state_dict({})  # or each later pass would begin where we jumped to

    def place(self) -> bytes:
        if self.may_look_ahead:
            return serialize_if_plain(self._fetches.as_bytes()) or b""
        return serialize(self._stateful.state_dict()) if self._stateful is not None else b""

    def seek(self, opened: bytes, index: int, place: bytes, prepare_fetch: Callable[[int], None] | None) -> None:
        """`prepare_fetch` is told how many items are left to pass over."""
        bounds, length, self._counts_from, before, first_place = deserialize(opened)
        self._outer_iteration = loaders.current_iteration()
        self.index = index
        self._before = before
        count = before + index
        if bounds is not None and isinstance(self._iterable, range):
            self._items = iter(bounds[index:])
            self.previous_item = [self._numbered(bounds[index - 1])] if index else []
            return
        if length != length_of(self._iterable):
            raise self._mismatch(f"it had {length} items and now has {length_of(self._iterable)}")
        if self._stateful is not None:
            self._has_jumped = index > 0 and self._has_whole_state()
            self._stateful.next_iter_state = None
            self._stateful.load_state_dict(deserialize(place if self._has_jumped else first_place))
            self._iterable = self._stateful
            count = 0 if self._has_jumped else index
        elif place:
            self._restore_place(deserialize(place), first_place)
        self._items = iter(self._iterable)
        with loaders.watched():
            self._pass_over(self._items, count, prepare_fetch)

    def _has_whole_state(self) -> bool:
        """A loader's state leaves out its workers' generators. A data set with a state of its own answers for those."""
        loader = self._stateful
        if hasattr(loader.dataset, "state_dict"):
            return not streams.loses_shuffle_buffer(loader.dataset)
        return not loader.num_workers or loaders.is_pure(loader)

    def _restore_place(self, place: object, first_place: bytes) -> None:
        if isinstance(place, bytes):
            self._fetches = FetchLog.from_bytes(place)
        else:  # checkpoints of formats 1 and 2 hold the number of passes of an Accelerate loader
            self._iterable.iteration = deserialize(first_place)

    def _pass_over(self, iterator: Iterator[Any], count: int, prepare_fetch: Callable[[int], None] | None) -> None:
        fetches = self._fetches
        with skipping.passing_over(fetches.may_skip, fetches.superseded_passes(count)) as countdown:
            for position in range(skipping.skip_by_index(iterator, count), count):
                loaders.note_progress()
                if self.may_look_ahead:
                    countdown.left = count - position
                if prepare_fetch:
                    prepare_fetch(count - position)
                try:
                    with fetches.prepare(position):
                        item = next(self._unwrapped() if position < self._before else iterator)
                except StopIteration:
                    raise self._mismatch(f"it ends after {position} items, and the job was at item {count}") from None
                self.previous_item = [self._numbered(item)] if self.index else []

    def _mismatch(self, how: str) -> SamestepError:
        return SamestepError(
            f"the loop at {self._site} no longer matches the job: {how}. Give job.iterate() the same items on every "
            "start, or a range, whose bounds are kept."
        )

    def take(self) -> Any:
        assert self._items is not None
        self.previous_item = []
        self._iteration.is_over = True
        try:
            if self.may_look_ahead:
                item = self._fetches.record(self._before + self.index, self._items.__next__).result
            else:
                with loaders.watched():
                    item = next(self._items)
        except StopIteration:
            self._leave()
            raise
        if self._lasting:
            self._name_lasting_pass()
        self._iteration = Iteration()
        loaders.enter_iteration(self._iteration)
        self.index += 1
        return self._numbered(item)

    def _name_lasting_pass(self) -> None:
        if any(batches_yielded(iterator) == count + 1 for iterator, count in self._lasting if count > 2):
            loaders.name_uncarried(
                f"`{type(self._iterable).__name__}` goes on with one pass of a loader from loop to loop, and its "
                "position can't be carried; use a plain DataLoader with persistent_workers=True"
            )
        self._lasting = []

    def _numbered(self, item: Any) -> Any:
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
