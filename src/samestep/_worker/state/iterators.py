"""Iterators that the script advances with `next()`.

`follow(iterator)` gives a stand-in to put in the iterator's place. Its `capture()` is small and plain, and its
`restore(state)` only notes where to go, so it may be called often and in any order. The stand-in moves at the next
`next()`, or in `catch_up()`. A replacement calls that before it joins, since the way may be long.

- An iterator that the script makes in mid-run is followed in the same way, as soon as it is found. If its stand-in
  `can_be_rebuilt`, then `rebuild(state)` makes it in another process. Any other one can't be carried.
- `with keeping():` goes around all the tries of a marked call. Only items drawn in there can be drawn again.
- `with recording() as drawn:` goes around a step that is recorded for the warm-up, and leaves the items in
  `drawn.blob`. `with playing(blob):` goes around the warm-up step, which then leaves the iterators alone.
- `connect(...)` is called once, and says how to reach the rest of the worker.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, NamedTuple, Self

from samestep._protocol.errors import SamestepError
from samestep._snapshots.serialization import deserialize, try_serialize
from samestep._worker.state import items, loaders
from samestep._worker.state.arguments import Arguments
from samestep._worker.state.fetch_log import FetchLog, RecordedFetch, read_inputs, set_inputs
from samestep._worker.state.own_streams import OwnStream

KEPT_BYTES = 4 << 30
_RECORDED_BYTES = 64 << 20
_EXHAUSTED = -1  # in place of a fingerprint: such a generator gives nothing more, so it need not be moved

State = tuple[bytes | None, int, int | None, bytes]  # origin, position, the last item's fingerprint, and the log


class _Outcome(NamedTuple):
    item: Any
    error: Exception | None = None
    has_ended: bool = False  # a kept StopIteration would hold frames, and through them a loader's workers

    def give(self) -> Any:
        if self.has_ended:
            raise StopIteration
        if self.error:
            raise self.error
        return self.item


class _Kept(NamedTuple):
    """A fetch that can be repeated without the iterator."""

    fetch: RecordedFetch
    copy: Arguments
    nbytes: int
    state_after: State


@dataclass
class Recording:
    outcomes: list[bytes | None] = field(default_factory=list)
    blob: bytes | None = None


@dataclass
class _Context:
    on_inexact: Callable[[str], None] = print
    apart: Callable[[], AbstractContextManager[Any]] = nullcontext
    keepers: int = 0
    recording: Recording | None = None
    playing: list[bytes] = field(default_factory=list)


_context = _Context()
_followed: "weakref.WeakSet[Followed]" = weakref.WeakSet()


def connect(
    on_inexact: Callable[[str], None],
    apart: Callable[[], AbstractContextManager[Any]],
    on_progress: Callable[[], None],
) -> None:
    """Earlier items are passed over inside `apart()`, which must keep collectives from the other ranks.

    It should also put back any variables of the script that the iterator changes on the way.
    """
    _context.on_inexact = on_inexact
    _context.apart = apart
    loaders.replays().show_life_to(on_progress)


class _Cursor:
    """The iterator, how far it really is, and where the script believes it to be."""

    def __init__(self, iterator: Iterator[Any] | None) -> None:
        self.iterator = iterator
        self.name = getattr(iterator, "__qualname__", type(iterator).__qualname__)
        self._origin = loaders.origin_of(iterator)
        self._stream = OwnStream.find(iterator)
        self._position = 0
        self._log = FetchLog()
        self._kept: dict[int, _Kept] = {}
        self.state: State = (self._origin, 0, None, self._log.as_bytes())

    def take(self) -> Any:
        origin, position, fingerprint, _ = self.state
        kept = self._kept.get(position) if origin == self._origin else None
        if kept:
            kept.copy.restore()
            if not kept.fetch.repeat_effects():
                _context.on_inexact(f"the iterator `{self.name}` made a collective that the failure interrupted")
            self.state = kept.state_after
            outcome = kept.fetch.result
        elif fingerprint == _EXHAUSTED:
            outcome = _Outcome(None, has_ended=True)
        else:
            self.catch_up()
            outcome = self._fetch()
        if _context.recording:
            _context.recording.outcomes.append(try_serialize(tuple(outcome), _RECORDED_BYTES))
        return outcome.give()

    def _next(self) -> _Outcome:
        if self.iterator is None:
            raise SamestepError(
                "the script made an iterator in mid-run, over a DataLoader that its replacement does not have; make "
                "the loader before the training loop, or take the batches from job.iterate(loader)"
            )
        self._position += 1
        try:
            return _Outcome(next(self.iterator))
        except StopIteration:
            return _Outcome(None, has_ended=True)
        except Exception as error:
            return _Outcome(None, error)

    def _fetch(self) -> _Outcome:
        position = self._position
        fetch = self._log.record(position, self._next, self._stream, copies_collectives=_context.keepers > 0)
        outcome: _Outcome = fetch.result
        if not fetch.is_repeatable:
            loaders.name_uncarried(
                f"the iterator `{self.name}` makes collectives for its items, which a replacement can't repeat; "
                "take the batches from job.iterate(loader)"
            )
        is_exhausted = outcome.has_ended and isinstance(self.iterator, GeneratorType)
        fingerprint = _EXHAUSTED if is_exhausted else items.fingerprint(outcome.item)
        self.state = (self._origin, self._position, fingerprint, self._log.as_bytes())
        nbytes = items.count_bytes(outcome.item) if _context.keepers else 0
        if _context.keepers and nbytes + sum(kept.nbytes for kept in self._kept.values()) <= KEPT_BYTES:
            copy = Arguments(([outcome.item],), {}, set())
            self._kept[position] = _Kept(fetch, copy, nbytes, self.state)
        return outcome

    def release(self) -> None:
        self._kept = {position: kept for position, kept in self._kept.items() if position >= self.state[1]}

    def catch_up(self) -> None:
        origin, position, fingerprint, log = self.state
        if fingerprint == _EXHAUSTED:
            return
        if origin == self._origin and (position == self._position or position in self._kept):
            if position == self._position and log != self._log.as_bytes():
                self._log = FetchLog.from_bytes(log)
            return
        self._kept = {}
        self._log = FetchLog.from_bytes(log)
        here = read_inputs()
        with _context.apart():
            is_exact = self._move()
        set_inputs(here)
        self._origin = origin
        self._position = position
        if not is_exact:
            _context.on_inexact(
                f"the iterator `{self.name}` could not be brought to item {position} as it was; take the batches "
                "from job.iterate(loader), or give the iterator a random generator of its own"
            )

    def _jump(self, position: int) -> bool:
        stream = self._stream
        if stream is None or not self._log.jump(stream, position, lambda: _Outcome(next(stream.iterator))):
            return False
        self.iterator = stream.iterator
        return True

    def _move(self) -> bool:
        origin, position, fingerprint, _ = self.state
        if self._jump(position):
            return True
        if origin != self._origin or position < self._position:
            reopened = loaders.reopen(origin) if origin else None
            if reopened is None:
                return False
            self.iterator = reopened
            self._position = 0
        if position == self._position:
            return True
        log = self._log
        outcome = _Outcome(None)
        with loaders.watched(), log.replaying(position, self._stream) as prepare:
            while self._position < position:
                with prepare(self._position):
                    outcome = self._next()
        return items.fingerprint(outcome.item) == fingerprint and (fingerprint is not None or not log.has_lost_draws)


class Followed:
    """Stands in for an iterator."""

    __slots__ = ("__weakref__", "_samestep_cursor")

    def __init__(self, iterator: Iterator[Any] | None) -> None:
        self._samestep_cursor = _Cursor(iterator)
        _followed.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if _context.playing:
            return _Outcome(*deserialize(_context.playing.pop(0))).give()
        return self._samestep_cursor.take()

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:
            raise AttributeError(name)
        return getattr(self._inner(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            super().__setattr__(name, value)
        else:
            setattr(self._inner(), name, value)

    def __len__(self) -> int:
        return len(self._inner())

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._inner().__reduce_ex__(protocol)

    def _inner(self) -> Any:
        if self._samestep_cursor.iterator is None:
            self._samestep_cursor.catch_up()
        return self._samestep_cursor.iterator

    @property
    def can_be_rebuilt(self) -> bool:
        return self.capture()[0] is not None

    @property
    def has_begun(self) -> bool:
        return self.capture()[1] > 0

    def capture(self) -> State:
        return self._samestep_cursor.state

    def restore(self, state: State) -> None:
        self._samestep_cursor.state = state


def follow(iterator: Iterator[Any]) -> Followed:
    """Two names for one iterator get one stand-in."""
    if isinstance(iterator, Followed):
        return iterator
    origin = loaders.origin_of(iterator)  # persistent workers have one iterator for all their passes
    for followed in _followed:
        if followed._samestep_cursor.iterator is iterator and followed.capture()[0] == origin:
            return followed
    return Followed(iterator)


def lazily(iterable: Iterable[Any]) -> Iterator[Any]:
    """Begins the pass within the first fetch, so that a redo repeats what that draws."""
    yield from iterable


def unwrap(iterable: object) -> Any:
    return iterable._inner() if isinstance(iterable, Followed) else iterable


def rebuild(state: State) -> Followed | None:
    if state[0] is None:
        return None
    followed = Followed(None)
    followed.restore(state)
    return followed


def catch_up() -> None:
    for followed in list(_followed):
        followed._samestep_cursor.catch_up()


@contextmanager
def keeping() -> Iterator[None]:
    _context.keepers += 1
    try:
        yield
    finally:
        _context.keepers -= 1
        if not _context.keepers:
            for followed in _followed:
                followed._samestep_cursor.release()


@contextmanager
def recording() -> Iterator[Recording]:
    drawn = _context.recording = Recording()
    try:
        yield drawn
    finally:
        _context.recording = None
    if drawn.outcomes and None not in drawn.outcomes:
        drawn.blob = try_serialize(drawn.outcomes, _RECORDED_BYTES)


@contextmanager
def playing(blob: bytes | None) -> Iterator[None]:
    """Without a recording, the step draws real items, and they are kept for whichever step needs them next."""
    _context.playing = deserialize(blob) if blob else []
    _context.keepers += 1
    try:
        yield
    finally:
        _context.keepers -= 1
        _context.playing = []
