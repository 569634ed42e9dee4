"""What a new coordinator needs of the event log, which it finds in the log's last part however long the log is."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path

from samestep._protocol.events import AnyEvent, Incident, LogSummary, Progress, RunEnded
from samestep._protocol.settings import History
from samestep._rundir.event_log import EventReader, fold_exactness

SUMMARY_EVERY_BYTES = 128 << 10
TAIL_BYTES = 2 * SUMMARY_EVERY_BYTES  # so it has a whole summary


def fold_history(history: History, event: AnyEvent) -> History:
    match event:
        case LogSummary():
            return History(event.step, max(history.incidents, event.incidents), event.exactness)
        case Progress() | RunEnded():
            return replace(history, steps=event.step)
        case Incident():
            return replace(history, incidents=max(history.incidents, event.number))
    return replace(history, exactness=fold_exactness(history.exactness, event))


def _tail_start(log: Path) -> int:
    return max(0, log.stat().st_size - TAIL_BYTES)


def read_tail(log: Path) -> Iterator[AnyEvent]:
    return EventReader(log, start=_tail_start(log)).read()


def read_summary(log: Path, known: History | None = None) -> History:
    """The logs of earlier releases have no summary. They are read from the start, unless `known` stands in for that."""
    tail = list(read_tail(log))
    if not _tail_start(log) or any(isinstance(event, LogSummary) for event in tail):
        return reduce(fold_history, tail, History())
    if known:
        return reduce(fold_history, tail, known)
    return reduce(fold_history, EventReader(log, thins_progress=True).read(), History())
