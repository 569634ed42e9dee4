"""Keeps the replay log of a `while` loop short.

All that such a loop knows is in variables, which are carried. So its first call may return what a much later one did,
and the replacement goes on from there. A plain `for` loop keeps its place where we can't, so its log stays whole.
"""

import sys
from types import CodeType
from typing import NamedTuple

from samestep._snapshots.replay_log import Advanced, ReplayLog, Returned
from samestep._worker.state.unattached import bytecode, kinds
from samestep._worker.state.unattached.scopes import Place, stack

_FIRST_CALL = 64  # a shorter run is repeated in full
_MOST_KEPT = 6
_FEWEST_KEPT = 2


class CallSite(NamedTuple):
    """Where a marked function was called from."""

    places: tuple[Place, ...]
    while_loops: list[Place]  # where each one around the call begins


def find_call_site(loop_head: Place | None) -> CallSite:
    """Looks no further out than the innermost `job.iterate` loop."""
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
            if span.is_for or is_in_library:
                return CallSite((), [])
            starts.append((frame.f_code, span.first))
        if is_last:
            break
    return CallSite(tuple(places), starts)


class WhileLoops:
    def __init__(self, replay_log: ReplayLog) -> None:
        self._replay_log = replay_log
        self._sites: dict[int, tuple[Place, ...]] = {}  # by the number of calls that had ended

    def note_return(self, calls: int, site: CallSite) -> None:
        if site.while_loops:
            self._sites[calls] = site.places

    def shorten_log(self, calls: int) -> None:
        """After `note_return`, unless this process is still repeating the log."""
        places = self._sites.get(calls)
        if places is None or calls < _FIRST_CALL:
            return
        events = self._replay_log.events
        found = []
        for index in reversed(range(len(events))):
            event = events[index]
            if isinstance(event, Advanced):
                break
            if isinstance(event, Returned) and self._sites.get(event.moment.counters.calls) == places:
                found.append(index)
        if len(found) > _MOST_KEPT:
            self._replay_log.skip_over(found[-1], found[_FEWEST_KEPT - 1])
            kept = {event.moment.counters.calls for event in events if isinstance(event, Returned)}
            self._sites = {number: each for number, each in self._sites.items() if number in kept}
