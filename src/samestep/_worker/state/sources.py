"""What `job.iterate` draws its items from, and how to get to item n of it in a new process."""

from collections import deque
from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader

from samestep._compat.dataloader import batches_yielded, indices_to_skip, loader_of, skip_indices
from samestep._protocol.errors import SamestepError
from samestep._snapshots.serialization import deserialize, serialize, serialize_if_plain
from samestep._worker.state import contents, iterators, loaders, replays, rng, streams
from samestep._worker.state.contents import Iteration
from samestep._worker.state.fetch_log import FetchLog
from samestep._worker.state.own_streams import OwnStream
from samestep._worker.state.passes import Pass, PassPosition, pass_of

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
        self._known = loaders.known_of(loader)
        self._stateful: Any = loader if hasattr(loader, "load_state_dict") else None
        self._has_jumped = False
        self._lasting: list[tuple[Any, int]] = []
        self._fetches = FetchLog()
        self._stream: OwnStream | None = None
        self._outer_iteration: Iteration | None = None
        self._iteration = Iteration()
        self._before = 0  # items that earlier loops took from the same iterator
        self.index = 0
        # For a loader: where it stood before its latest items, and the generators and contents if it has no workers.
        self._last_positions: deque[PassPosition | None] = deque()
        self._last_inputs: tuple[rng.State, contents.State] | None = None

    def open(self) -> bytes:
        """Begins the pass. Returns what `seek` needs to begin the same one."""
        self._outer_iteration = loaders.current_iteration()
        pending = getattr(self._stateful, "next_iter_state", None)
        lasting = loaders.find_passes_under_way(self._iterable)
        self._items = iter(self._iterable)
        self._lasting = [each for each in lasting if self._items is not self._iterable and each[0] is not self._items]
        self._adopt_earlier_use()
        self._find_stream()
        bounds = self._iterable if isinstance(self._iterable, range) else None
        # Until its first row, such a stream's state is still that of its last pass.
        place = serialize(pending or {}) if self._is_hugging_face() else self.place()
        return serialize((bounds, length_of(self._iterable), self._counts_from, self._before, place))

    def _find_stream(self) -> None:
        self._stream = OwnStream.find(self._items, self._iterable) if self.may_look_ahead else None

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
        self._fetches.leave_passes()
        its_pass = self._pass()
        if self._known and its_pass:
            self._known.leave(its_pass)
        if self._items is self._iterable and loader_of(self._items) is None:
            _partly_used[:] = [*_partly_used[-_PARTLY_USED_KEPT:], self]

    def _leave(self) -> None:
        self._iteration.is_over = True
        loaders.enter_iteration(self._outer_iteration)
        if self._stream and self._items is not self._iterable:
            self._stream.end()
        if self._has_jumped and self._is_hugging_face():
            self._stateful.dataset.load_state_dict({})  # or each later pass would begin where we jumped to

    def place(self) -> bytes:
        if self.may_look_ahead:
            return serialize_if_plain(self._fetches.as_bytes()) or b""
        its_pass = self._pass()
        if self._stateful is not None:
            state = self._stateful.state_dict()
            whole = (state, its_pass.worker_states, its_pass.obstacle) if its_pass else state
            return serialize_if_plain(whole) or serialize(whole)
        if its_pass is None or self._known is None or self._known.can_skip_by_index:
            return b""
        position = self._last_positions[0] if self._last_positions else None
        if not self._is_checked(its_pass):
            position = self._known.position_in(its_pass)
        if position is None or its_pass.obstacle:
            return b""
        return serialize_if_plain((position.as_stored(), self._last_inputs)) or b""

    def _pass(self) -> Pass | None:
        """The one that the items come straight from."""
        items = self._items
        while items is not None and (its_pass := pass_of(items)):
            successor = vars(items).get("_samestep_successor")
            if successor is None:
                return its_pass
            items = successor
        return None

    @staticmethod
    def _is_checked(its_pass: Pass) -> bool:
        """Whether a new process loads the last items again, to compare them. If not, the rank's state is enough."""
        return bool(its_pass.workers or its_pass.is_stream)

    def _note_position(self) -> None:
        its_pass = self._pass()
        known = self._known
        if its_pass and known and not (known.can_skip_by_index or known.is_stateful) and self._is_checked(its_pass):
            self._last_positions.append(known.position_in(its_pass))
            if len(self._last_positions) > its_pass.checked_batches:
                self._last_positions.popleft()
            if self._last_positions[-1] and not its_pass.workers:
                self._last_inputs = rng.capture(with_cuda=False), known.contents.capture(loaders.current_iteration())

    def seek(self, opened: bytes, index: int, place: bytes, prepare_fetch: Callable[[int], None] | None) -> None:
        """`prepare_fetch` is told how many items are left to pass over."""
        bounds, length, self._counts_from, before, first_place = deserialize(opened)
        self._outer_iteration = loaders.current_iteration()
        self.index = index
        self._before = before
        count = before + index
        if bounds is not None and isinstance(self._iterable, range):
            self._items = iter(bounds[index:])
            return
        if length != length_of(self._iterable):
            raise self._mismatch(f"it had {length} items and now has {length_of(self._iterable)}")
        stored = deserialize(place) if place else None
        with loaders.watched():
            if self._stateful is not None:
                self._seek_stateful(stored, deserialize(first_place))
            elif type(stored) is tuple and self._can_jump_to(PassPosition(*stored[0])):
                self._jump(PassPosition(*stored[0]), stored[1])
            else:
                self._restore_place(stored, first_place)
                self._items = iter(self._iterable)
                self._pass_over(count, prepare_fetch)

    def _seek_stateful(self, stored: Any, first: Any) -> None:
        # Older checkpoints hold only the loader's own state.
        state, worker_states, obstacle = stored if type(stored) is tuple else (stored, None, "")
        self._has_jumped = self.index > 0 and (worker_states is not None or self._has_whole_state(obstacle))
        self._stateful.next_iter_state = None
        self._stateful.load_state_dict(state if self._has_jumped else first[0] if type(first) is tuple else first)
        self._iterable = self._stateful
        if self._has_jumped and worker_states and self._known:
            self._known.begin_next_pass_at(PassPosition(self.index, worker_states))
        with loaders.replays().of(self.index):  # it loads the batches since its last snapshot
            self._items = iter(self._iterable)
        self._pass_over(0 if self._has_jumped else self.index, None)

    def _has_whole_state(self, obstacle: str) -> bool:
        """A loader's state leaves out its workers' generators. A data set with a state of its own answers for those."""
        loader = self._stateful
        if hasattr(loader.dataset, "state_dict"):
            return not streams.find_lost_rows(loader.dataset)
        return loaders.is_pure(loader) or not (loader.num_workers or obstacle == replays.NO_STATE)

    def _can_jump_to(self, position: PassPosition) -> bool:
        return self._known is not None and getattr(self._known.loader(), "num_workers", None) == position.workers

    def _jump(self, position: PassPosition, inputs: tuple[rng.State, contents.State] | None) -> None:
        known = self._known
        assert known
        if position.workers and loader_of(self._iterable) is None:
            known.begin_next_pass_at(position)
        self._items = iter(self._iterable)
        its_pass = self._pass()
        if its_pass is None:
            raise self._mismatch("its items no longer come straight from a DataLoader")
        if not self._is_checked(its_pass):
            self._skip_and_load(position.count - batches_yielded(self._items), skips=True)
            known.move_fetcher(self._items, position)
            return
        if inputs:
            known.contents.restore(inputs[1])
            rng.restore(inputs[0])
        its_pass.expect(position)
        for count in range(position.count, position.count + len(position.fingerprints)):
            self._note_position()
            self._next_or_mismatch(self._items, count)

    def _restore_place(self, place: object, first_place: bytes) -> None:
        if isinstance(place, bytes):
            self._fetches = FetchLog.from_bytes(place)
        elif type(place) is int:  # checkpoints of formats 1 and 2 hold the number of passes of an Accelerate loader
            self._iterable.iteration = deserialize(first_place)

    def _pass_over(self, count: int, prepare_fetch: Callable[[int], None] | None) -> None:
        if not self.may_look_ahead:
            is_new = pass_of(self._items) is not None and not batches_yielded(self._items)
            self._skip_and_load(count, skips=bool(is_new and self._known and self._known.can_skip_by_index))
            return
        self._find_stream()
        stream = self._stream
        # The script may go on with an iterator that it holds, so that one can't be exchanged for another.
        may_exchange = self._items is not self._iterable or streams.has_state(self._iterable)
        if stream and may_exchange and self._fetches.jump(stream, count, lambda: next(stream.iterator)):
            self._items = stream.iterator
            return
        with self._fetches.replaying(count, stream) as prepare:
            for position in range(count):
                if prepare_fetch:
                    prepare_fetch(count - position)
                with prepare(position):
                    self._next_or_mismatch(self._unwrapped() if position < self._before else self._items, position)

    def _skip_and_load(self, count: int, skips: bool) -> None:
        """The last batch is always loaded, since a data set may make some of its parts for its first sample."""
        with loaders.replays().of(count) as replay:
            skipped = skip_indices(self._items, indices_to_skip(self._items, count), replay.on_done) if skips else 0
        with loaders.replays().of(count) as replay:
            for position in range(skipped, count):
                replay.on_done(position)
                self._next_or_mismatch(self._unwrapped() if position < self._before else self._items, position)

    def _next_or_mismatch(self, iterator: Any, position: int) -> None:
        try:
            next(iterator)
        except StopIteration:
            count = self._before + self.index
            raise self._mismatch(f"it ends after {position} items, and the job was at item {count}") from None

    def _mismatch(self, how: str) -> SamestepError:
        return SamestepError(
            f"the loop at {self._site} no longer matches the job: {how}. Give job.iterate() the same items on every "
            "start, or a range, whose bounds are kept."
        )

    def take(self) -> Any:
        assert self._items is not None
        self._iteration.is_over = True
        try:
            if self.may_look_ahead:
                item = self._fetches.record(self._before + self.index, self._items.__next__, self._stream).result
            else:
                self._note_position()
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
