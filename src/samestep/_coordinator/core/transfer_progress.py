"""Keeps --spare-timeout from ending a copy of state, or a replay of data, that is slow but moving."""

from samestep._coordinator.core.data_replays import DataReplays

MOST_BROKEN_TRANSFERS = 5


class TransferProgress:
    """When state last moved for a recovery or a planned move.

    A copy that breaks off and starts again moves bytes too, and could do so for ever. So after a few of those in a
    row, movement no longer counts.
    """

    def __init__(self) -> None:
        self.moved_at = float("-inf")
        self.data_replays = DataReplays()
        self._broken = 0
        self._broken_at = float("-inf")

    def on_moved(self, at: float) -> None:
        if self._broken < MOST_BROKEN_TRANSFERS:
            self.moved_at = max(self.moved_at, at)

    def on_broken(self, now: float) -> None:
        if self.moved_at > self._broken_at:
            self._broken += 1
        self._broken_at = now

    def on_complete(self) -> None:
        self._broken = 0
