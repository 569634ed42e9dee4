"""Tells a slow transfer from a hang."""

from collections.abc import Callable

from samestep._protocol.messages import Activity
from samestep._worker.collectives import gloo


class SlowTransfers:
    """While a rank waits and makes no other progress, asks the kernel whether its connections still deliver bytes."""

    def __init__(self) -> None:
        self._ticks = -1
        self._bytes_moved: int | None = None

    def have_moved(self, activity: Activity, listeners: Callable[[], set[gloo.Address]]) -> bool:
        """Called at each heartbeat. If so, the caller counts one tick."""
        is_stalled = activity.waiting and activity.ticks == self._ticks
        before = self._bytes_moved
        self._bytes_moved = gloo.bytes_moved(listeners()) if is_stalled else None
        have_moved = is_stalled and before is not None and before != self._bytes_moved
        self._ticks = activity.ticks + have_moved
        return have_moved
