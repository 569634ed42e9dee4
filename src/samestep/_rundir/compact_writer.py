"""Writes the event log so that it grows slowly, and so that its last part is all that a new coordinator must read."""

import math
from contextlib import suppress
from pathlib import Path

from samestep._protocol.events import FORMAT_VERSION, AnyEvent, LogSummary, Progress, RunEnded
from samestep._protocol.settings import History
from samestep._rundir.event_log import EventWriter
from samestep._rundir.latest_progress import LatestProgressWriter, read_latest_progress
from samestep._rundir.log_summary import SUMMARY_EVERY_BYTES, fold_history

LONGEST_PROGRESS_GAP_S = 60.0


class CompactEventWriter(EventWriter):
    """Takes events that have their times.

    Of `Progress` events in a row it writes the first, the last, and in between ever fewer, down to one a minute. So a
    report has the same figures as with all of them. Until it is known to be the last, one waits in `progress.json`.
    """

    def __init__(self, path: Path, history: History) -> None:
        """`history` is what the log adds up to so far."""
        super().__init__(path)
        self._history = history
        self._latest = LatestProgressWriter(path)
        self._waiting: Progress | None = None
        self._first_progress_at: float | None = None
        self._progress_at = -math.inf  # of the log's last line, if that is progress
        self._summarized_bytes = 0
        with suppress(OSError):  # each `append` raises
            left = read_latest_progress(path)
            if left and left.log_bytes == self.size():
                self._waiting = left.event  # the last coordinator was killed
            self._summarize_if_due(0.0)

    def append(self, event: AnyEvent) -> None:
        self._history = fold_history(self._history, event)
        if not isinstance(event, Progress):
            self._write_waiting()
            self._progress_at = -math.inf
            super().append(event)
        elif self._is_due(event):
            if self._first_progress_at is None:
                self._write_waiting()  # of an earlier coordinator
                self._first_progress_at = event.time
            elif self._waiting and event.time < self._waiting.time:
                self._write_waiting()  # a report's time never goes back, so it needs the latest
            self._waiting = None
            self._progress_at = event.time
            super().append(event)
        else:
            self._waiting = event
            self._latest.write(event, self.size())
        if not isinstance(event, RunEnded):  # which stays the last line
            self._summarize_if_due(event.time)

    def _is_due(self, progress: Progress) -> bool:
        """The gaps double, which gives a short run a curve too."""
        if self._first_progress_at is None:
            return True
        gap_s = min(abs(self._progress_at - self._first_progress_at), LONGEST_PROGRESS_GAP_S)
        is_set_back = progress.time < (self._waiting.time if self._waiting else self._progress_at)
        return is_set_back or progress.time - self._progress_at >= gap_s

    def _write_waiting(self) -> None:
        if self._waiting:
            super().append(self._waiting)
            self._waiting = None

    def _summarize_if_due(self, at: float) -> None:
        if self.size() - self._summarized_bytes > SUMMARY_EVERY_BYTES:
            self._write_waiting()
            history = self._history
            super().append(LogSummary(FORMAT_VERSION, history.steps, history.incidents, history.exactness, time=at))
            self._summarized_bytes = self.size()

    def close(self) -> None:
        super().close()
        with suppress(OSError):
            self._latest.close()
