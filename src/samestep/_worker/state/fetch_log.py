"""What an iterator's fetches depended on, in a bounded space, so that another process can repeat them."""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, Protocol

from samestep._worker.state import items, loaders, replays, rng, skipping
from samestep._worker.state.loader_sites import name_in
from samestep._worker.state.loaders import LoaderActivity
from samestep._worker.state.own_streams import OwnStream
from samestep._worker.state.waypoints import Waypoints

Inputs = dict[str, Any]  # the states of the global generators and of the loaders, by name

LOOK_AHEAD = 2  # if its loaders are to be skipped through, an iterator may hold back so many batches, or one item
_LAST_DRAWS_KEPT = 3
_EVEN_PASSES_KEPT = 3
_UNEVEN_PASSES_KEPT = 32
_UNEVEN = -1
_SLOW_ITEM_S = 0.005  # an iterator that comes from no data set is mentioned only if it is slower
_RANDOM_STATES = ("torch", "cuda", "python", "numpy")


class Collectives(Protocol):
    """Those that a fetch makes."""

    def noted(self, with_copies: bool) -> AbstractContextManager[list[Any]]: ...

    def repeat(self, made: list[Any]) -> bool: ...

    def store(self, made: list[Any]) -> bytes: ...

    def answering(self, stored: bytes) -> AbstractContextManager[Any]: ...


_collectives: Collectives | None = None


def watch_collectives(collectives: Collectives) -> None:
    global _collectives
    _collectives = collectives


def read_inputs() -> Inputs:
    return dict(zip(_RANDOM_STATES, rng.capture(), strict=True)) | loaders.capture()


def set_inputs(inputs: Inputs) -> None:
    if not inputs:
        return
    random_states: Any = tuple(inputs.get(name, now) for name, now in zip(_RANDOM_STATES, rng.capture(), strict=True))
    loaders.restore({key: state for key, state in inputs.items() if key not in _RANDOM_STATES})
    rng.restore(random_states)


class _Mark(NamedTuple):
    """The inputs that a fetch began with."""

    inputs: Inputs
    begun: tuple[str, ...]  # the loaders that it began a pass of
    results: bytes = b""  # of its collectives, if it is the first fetch or began a pass


class _StreamStop(NamedTuple):
    """The moment before the latest fetch from a stream that has a state of its own."""

    position: int
    inputs: Inputs
    state: bytes
    fingerprint: int | None  # of what that fetch gave


class RecordedFetch(NamedTuple):
    result: Any
    changes: Inputs
    collectives: list[Any]
    is_repeatable: bool  # in another process

    def repeat_effects(self) -> bool:
        """For a redo in this process. Returns False if the fetch had worked on a placeholder."""
        set_inputs(self.changes)
        return _collectives is None or _collectives.repeat(self.collectives)


class FetchLog:
    """An input that only the iterator moves needs no record: it runs on in the same way when the fetches are repeated.

    So a fetch is marked only if it is the first, begins a loader's pass, or moves an input that other code has moved.
    """

    def __init__(self) -> None:
        self._marks: dict[int, _Mark] = {}
        self._pass_lengths: dict[str, int] = {}
        self._first_batches = 0
        self._usual_batches: int | None = None
        self.may_skip = True  # each item is made of the same number of batches, whatever is in them
        self.has_lost_draws = False
        self._left: Inputs = {}
        self._waypoints = Waypoints()
        self._stream_stop: _StreamStop | None = None
        self._bytes: bytes | None = None

    def as_bytes(self) -> bytes:
        if self._bytes is None:
            marks = {position: tuple(mark) for position, mark in self._marks.items()}
            counts = self._pass_lengths, self._first_batches, self._usual_batches
            shortcuts = self._waypoints.as_stored(), tuple(self._stream_stop or ())
            whole = marks, counts, self.may_skip, self.has_lost_draws, list(self._left), *shortcuts
            self._bytes = pickle.dumps(whole, 5)
        return self._bytes

    @classmethod
    def from_bytes(cls, blob: bytes) -> "FetchLog":
        log = cls()
        marks, counts, log.may_skip, log.has_lost_draws, moved, *shortcuts = pickle.loads(blob)
        if shortcuts:  # older checkpoints have none
            log._waypoints = Waypoints.from_stored(shortcuts[0])
            log._stream_stop = _StreamStop(*shortcuts[1]) if shortcuts[1] else None
        log._marks = {position: _Mark(*mark) for position, mark in marks.items()}
        log._pass_lengths, log._first_batches, log._usual_batches = counts
        log._left = dict.fromkeys(moved)
        log._bytes = blob
        return log

    def record(
        self, position: int, fetch: Callable[[], Any], stream: OwnStream | None, copies_collectives: bool = False
    ) -> RecordedFetch:
        before = read_inputs()
        waypoint = self._waypoints.take(position, before, self._left) if self.may_skip else None
        # The state of a wrapper around a loader is the loader's business.
        state = stream.capture() if stream and position and not self._waypoints.has_loaders else None
        began = time.monotonic()
        noted: AbstractContextManager[list[Any]] = (
            _collectives.noted(copies_collectives) if _collectives else nullcontext([])
        )
        with loaders.watched() as activity, noted as made:
            result = fetch()
            after = read_inputs()
        self._note_stream(stream, _StreamStop(position, before, state, items.fingerprint(result)) if state else None)
        if position and not self._stream_stop:
            self._mention_replay(stream, time.monotonic() - began)
        # A loader counts as changed if it was used, since the script may have set something in it that a fetch reads.
        changes = {
            name: state for name, state in after.items() if before.get(name) != state or name_in(name) in activity.used
        }
        results = _collectives.store(made) if _collectives and made and (activity.begun or not position) else b""
        self._add(position, before, changes, activity, results)
        if self._waypoints.add(position, waypoint if self.may_skip else None, activity, LOOK_AHEAD):
            self._bytes = None
        return RecordedFetch(result, changes, made, bool(results or not made))

    def _note_stream(self, stream: OwnStream | None, stop: _StreamStop | None) -> None:
        if stream:
            stream.after_fetch()
        if stop or self._stream_stop:
            self._stream_stop = stop
            self._bytes = None

    def _mention_replay(self, stream: OwnStream | None, seconds: float) -> None:
        """A loader that can't jump says so itself."""
        if stream and stream.obstacle and not self._waypoints.has_loaders:
            loaders.replays().on_batch(stream.name, stream.obstacle, seconds)
        elif not (self.may_skip and self._waypoints.has_loaders):
            loaders.replays().on_batch("the loop's iterator", replays.OPAQUE, seconds, least_s=_SLOW_ITEM_S)

    def jump(self, stream: OwnStream | None, target: int, fetch: Callable[[], Any]) -> bool:
        """Takes a stream with a state to `target`, by repeating one fetch. Fails if that gives another item."""
        stop = self._stream_stop
        if stream is None or stop is None or stop.position != target - 1:
            return False
        here = read_inputs()
        set_inputs(stop.inputs)
        with suppress(Exception):  # as when the stream has no items left
            stream.jump_to(stop.state)
            set_inputs({name: stop.inputs[name] for name in _RANDOM_STATES})
            if items.fingerprint(fetch()) == stop.fingerprint:
                stream.after_fetch()
                return True
        stream.undo_jump()
        set_inputs(here)
        return False

    def leave_passes(self) -> None:
        self._waypoints.leave_passes()

    def _add(self, position: int, before: Inputs, changes: Inputs, activity: LoaderActivity, results: bytes) -> None:
        self._count_batches(position, activity)
        if not position:
            inputs = before
        elif activity.begun:
            inputs = {name: state for name, state in before.items() if name in changes or name in self._left}
        else:
            inputs = {name: before[name] for name in changes if name in before and before[name] != self._left.get(name)}
        self._left = {name: state for name, state in (self._left | changes).items() if name in before}
        if inputs or activity.begun:
            self._marks[position] = _Mark(inputs, tuple(activity.begun), results)
            self._drop_old_marks()
            self._bytes = None

    def _count_batches(self, position: int, activity: LoaderActivity) -> None:
        for site, length in activity.ended:
            if self._pass_lengths.setdefault(site, length) != length:
                self._pass_lengths[site] = _UNEVEN
            self._bytes = None
        if not position:
            self._first_batches = activity.batches
        elif self.may_skip and not activity.begun and not activity.ended and activity.batches != self._usual_batches:
            is_first = self._usual_batches is None
            held_back = self._first_batches - activity.batches
            self.may_skip = is_first and 0 <= held_back <= max(LOOK_AHEAD, activity.batches)
            self._usual_batches = activity.batches
            self._bytes = None

    def _drop_old_marks(self) -> None:
        draws = [position for position, mark in self._marks.items() if position and not mark.begun]
        kept = {0, *draws[-_LAST_DRAWS_KEPT:]}
        self.has_lost_draws |= len(draws) > _LAST_DRAWS_KEPT
        for site in {site for mark in self._marks.values() for site in mark.begun}:
            is_even = self.may_skip and self._pass_lengths.get(site, _UNEVEN) != _UNEVEN
            kept.update(self._pass_starts(site)[-(_EVEN_PASSES_KEPT if is_even else _UNEVEN_PASSES_KEPT) :])
        self._marks = {position: mark for position, mark in self._marks.items() if position in kept}

    def _pass_starts(self, site: str) -> list[int]:
        return [position for position, mark in self._marks.items() if site in mark.begun]

    @contextmanager
    def replaying(
        self, target: int, stream: OwnStream | None
    ) -> Iterator[Callable[[int], AbstractContextManager[Any]]]:
        """Goes around the fetches up to `target`. Each runs inside what the given function returns for its position."""
        waypoint = self._waypoints.chosen if self.may_skip else None
        obstacle = "" if self.may_skip and self._waypoints.has_loaders else replays.OPAQUE
        if stream and not self._waypoints.has_loaders:
            obstacle = stream.obstacle or replays.WRONG_STATE
        with (
            loaders.replays().of(target, obstacle) as replay,
            skipping.passing_over(target, self.may_skip, self._superseded_passes(target), waypoint) as skipper,
        ):

            def prepare(position: int) -> AbstractContextManager[Any]:
                replay.on_done(position)
                skipper.move_to(position)
                if waypoint and position == waypoint.item and skipper.arrive():
                    set_inputs(waypoint.inputs)
                return self._prepare(position)

            yield prepare

    def _prepare(self, position: int) -> AbstractContextManager[Any]:
        mark = self._marks.get(position)
        if mark is None:
            return nullcontext()
        set_inputs(mark.inputs)
        return _collectives.answering(mark.results) if _collectives and mark.results else nullcontext()

    def _superseded_passes(self, target: int) -> Callable[[str, int], int | None]:
        """Tells the length of a pass that begins with some items left to go, if nothing in that pass matters."""

        def length_of(site: str, left: int) -> int | None:
            length = self._pass_lengths.get(site, _UNEVEN)
            is_superseded = any(target - left < start < target - LOOK_AHEAD for start in self._pass_starts(site))
            return length if is_superseded and length != _UNEVEN else None

        return length_of
