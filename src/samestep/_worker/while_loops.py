"""Keeps the replay log of a `while` loop short.

All that such a loop knows is in variables, which are carried. So its first call may return what a much later one did,
and the replacement goes on from there. Likewise the first `job.iterate` loop inside it may end as a much later one did.
A plain `for` loop keeps its place where we can't, so its log stays whole.
"""

import sys
from types import CodeType
from typing import NamedTuple

from samestep._snapshots.replay_log import Advanced, Ended, Event, ReplayLog, Returned
from samestep._worker.state.unattached import bytecode, kinds
from samestep._worker.state.unattached.scopes import Place, stack

_FIRST_CALL = 64  # a shorter run is repeated in full
_MOST_KEPT = 6
_FEWEST_KEPT = 2

_EventKey = tuple[type, int]  # with the number of calls that had ended, or of loops that had begun


class CallSite(NamedTuple):
    """Where a marked function was called from."""

    places: tuple[Place, ...]
    while_loops: list[Place]  # where each one around the call begins


def find_call_site(loop_head: Place | None, own_head: Place | None = None) -> CallSite:
    """Looks no further out than the innermost `job.iterate` loop. For one that is about to open, give `own_head`."""
    places: list[tuple[CodeType, int]] = []
    starts = []
    is_in_library = False
    for frame in stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith("samestep._worker."):
            continue
        places.append((frame.f_code, frame.f_lasti))
        is_in_library |= not kinds.is_script_frame(frame)
        is_last = loop_head is not None and loop_head[0] is frame.f_code
        for span in bytecode.loops_around(frame.f_code, frame.f_lasti):
            if loop_head and is_last and span.first <= loop_head[1]:
                continue
            if own_head and own_head[0] is frame.f_code and own_head[1] == span.first and span.is_for:
                continue
            if span.is_for or is_in_library:
                return CallSite((), [])
            starts.append((frame.f_code, span.first))
        if is_last:
            break
    return CallSite(tuple(places), starts)


class WhileLoops:
    def __init__(self, replay_log: ReplayLog) -> None:
        self._replay_log = replay_log
        self._sites: dict[_EventKey, tuple[Place, ...]] = {}

    def note_return(self, calls: int, site: CallSite) -> None:
        if site.while_loops:
            self._sites[Returned, calls] = site.places

    def note_loop_end(self, event: Ended, site: CallSite) -> None:
        if site.while_loops:
            self._sites[_key_of(event)] = site.places

    def shorten_log(self, calls: int) -> None:
        """After `note_return`, unless this process is still repeating the log."""
        self._shorten(self._sites.get((Returned, calls)), calls)

    def shorten_log_to(self, event: Ended) -> None:
        """The same, after `note_loop_end`."""
        self._shorten(self._sites.get(_key_of(event)), event.moment.counters.calls)

    def _shorten(self, places: tuple[Place, ...] | None, calls: int) -> None:
        if places is None or calls < _FIRST_CALL:
            return
        events = self._replay_log.events
        found = []
        for index in reversed(range(len(events))):
            event = events[index]
            if isinstance(event, Advanced):
                break
            if self._sites.get(_key_of(event)) == places:
                found.append(index)
        if len(found) > _MOST_KEPT:
            self._replay_log.skip_over(found[-1], found[_FEWEST_KEPT - 1])
        if len(self._sites) > len(events):  # the log has dropped some, here or as an enclosing loop went on
            kept = set(map(_key_of, events))
            self._sites = {key: each for key, each in self._sites.items() if key in kept}


def _key_of(event: Event) -> _EventKey:
    if isinstance(event, Returned):
        return Returned, event.moment.counters.calls
    return type(event), event.moment.counters.loops if isinstance(event, Ended) else 0
