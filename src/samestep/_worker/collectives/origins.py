"""Knows at which place the script's thread handed over the work that another thread is doing."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from samestep._compat import handoffs
from samestep._compat.handoffs import Way
from samestep._worker.collectives.dispatcher import Dispatcher, Mode
from samestep._worker.collectives.places import ScriptPlace, Stretch
from samestep._worker.collectives.sequences import SETUP, Origin

# The parts of an origin. Between two calls it is the number of loop items that have been begun.
_IN_LOGGED_CALL = 1 << 40
_IN_FIRST_TRY = _IN_LOGGED_CALL + 1  # plus the generation, which sets a redo apart
_AFTER_COMMIT = 2 << 40
_MOST_TRIES_KEPT = 256  # no thread lags behind by so many recoveries
_REHEARSAL = Origin(-2, 0)  # a replacement runs a step's body only to warm up, or to get to its commit


class Handoff(NamedTuple):
    origin: Origin
    way: Way
    is_in_protected: bool


class OriginTracker:
    def __init__(self, dispatcher: Dispatcher, locate: Callable[[], ScriptPlace]) -> None:
        self.loop_heads = (0, 0)  # the calls that had ended at the last, and how many there have been since then
        self._dispatcher = dispatcher
        self._locate = locate
        self._replayed: dict[Origin, Way] = {}
        self._tries: dict[int, Origin] = {}  # by call: the last try, of those calls that a failure interrupted

    def install(self) -> None:
        handoffs.follow(self._make_note)

    def on_loop_head(self) -> None:
        calls = self._locate().calls
        self.loop_heads = calls, self._count_heads(calls) + 1
        if self._replayed and self._locate().is_catching_up:
            # A thread from before this item may have been at work for long, and would begin again from its start.
            self._replayed = {origin: way for origin, way in self._replayed.items() if way is not Way.THREAD}

    def adopt(self, loop_heads: tuple[int, int]) -> None:
        self.loop_heads = loop_heads

    def _count_heads(self, calls: int) -> int:
        return self.loop_heads[1] if self.loop_heads[0] == calls else 0

    def here(self) -> Origin:
        """Of the script's thread."""
        place = self._locate()
        dispatcher = self._dispatcher
        if place.stretch is Stretch.SETUP:
            return SETUP
        if place.stretch is Stretch.BETWEEN_CALLS:
            return Origin(place.calls, self._count_heads(place.calls))
        if place.stretch is Stretch.AFTER_COMMIT:
            return Origin(place.calls, _AFTER_COMMIT)
        is_droppable = dispatcher.mode is Mode.DROPPABLE
        return Origin(place.calls, _IN_FIRST_TRY + dispatcher.pool.generation if is_droppable else _IN_LOGGED_CALL)

    def _make_note(self, way: Way) -> Handoff | None:
        if threading.current_thread() is not self._dispatcher.owner:
            passed_on: Handoff | None = handoffs.current_note()
            return passed_on
        place = self._locate()
        if place.stretch is Stretch.WARM_UP or self._dispatcher.needs_no_results:
            return Handoff(_REHEARSAL, way, is_in_protected=False)
        origin = self.here()
        if place.is_catching_up and self._replayed.get(origin, Way.THREAD) is Way.THREAD:
            self._replayed[origin] = way
        return Handoff(origin, way, self._dispatcher.drops_at_once)

    @property
    def replayed(self) -> frozenset[Origin]:
        return frozenset(self._replayed)

    def of_this_thread(self) -> Handoff | None:
        """None for a thread that finds its own work, such as by a timer."""
        handoff: Handoff | None = handoffs.current_note()
        if handoff and handoff.way is Way.THREAD:
            place = self._locate()
            has_outlived_setup = handoff.origin == SETUP and place.stretch is not Stretch.SETUP
            if has_outlived_setup or (handoff.origin == _REHEARSAL and not place.is_offline):
                return None
        return handoff

    def note_recovery(self, generation: int) -> None:
        """A rank that recovers before a call's commit has dropped all earlier tries of it."""
        place = self._locate()
        if place.stretch is Stretch.BEFORE_VOTE:
            self._tries[place.calls] = Origin(place.calls, _IN_FIRST_TRY + generation)
            if len(self._tries) > _MOST_TRIES_KEPT:
                del self._tries[next(iter(self._tries))]

    def is_void(self, origin: Origin) -> bool:
        """Whether the work is from a run of a marked function's body that does not count."""
        if not _IN_FIRST_TRY <= origin.part < _AFTER_COMMIT:
            return origin == _REHEARSAL
        place = self._locate()
        is_uncommitted = place.calls == origin.calls and place.stretch is Stretch.BEFORE_VOTE
        return (is_uncommitted and self._dispatcher.pool.is_aborted) or origin < self._tries.get(origin.calls, origin)
