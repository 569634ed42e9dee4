"""Shows the progress of workers that load their earlier data again."""

from collections.abc import Container

from samestep._protocol.messages import DataReplay
from samestep._protocol.phrases import name_ranks, printable

_FIRST_GAP_S = 5.0
_LONGEST_GAP_S = 60.0


class DataReplays:
    """After a resume every rank may replay. One line speaks for all, and gives the one that has the longest to go."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, DataReplay]] = {}  # by worker: its rank, and its report
        self._gap_s = 0.0
        self._next_line_at = float("-inf")

    def on_report(self, worker: str, rank: int, report: DataReplay, workers: Container[str], now: float) -> str:
        """Returns a line for the console, if one is due. `workers` are those that are alive."""
        is_first = not any(name in workers for name in self._latest)
        if is_first:
            self._latest = {}
            self._gap_s = 0.0
        if report.done >= report.total:
            self._latest.pop(worker, None)
            return ""
        self._latest[worker] = rank, report
        if not is_first and now < self._next_line_at:
            return ""
        self._gap_s = min(max(_FIRST_GAP_S, 2 * self._gap_s), _LONGEST_GAP_S)
        self._next_line_at = now + self._gap_s
        why = f", because {printable(report.obstacle)}" if is_first and report.obstacle else ""
        return self.describe(workers) + why

    def describe(self, workers: Container[str]) -> str:
        """Empty if none is under way."""
        replays = [replay for name, replay in self._latest.items() if name in workers]
        if not replays:
            return ""
        slowest = max((report for _, report in replays), key=lambda report: report.left_s)
        ranks = name_ranks({rank for rank, _ in replays})
        return (
            f"replaying the earlier data of {ranks}: {slowest.done:,} of {slowest.total:,} items, "
            f"about {_name_duration(slowest.left_s)} to go"
        )


def _name_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(1.0, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
