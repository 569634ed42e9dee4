"""Looks at the script's thread from outside, and can interrupt its wait for another thread."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from samestep._worker.collectives.dispatcher import Dispatcher

_SIGNAL = signal.SIGRTMIN + 7
_WAITS = ("wait", "join", "_wait_for_tstate_lock")
_BUSY_COUNTS_AFTER_S = 10.0  # it may also be polling, or waiting in C


class OwnerWatch:
    """`on_interrupt` runs in the script's thread, only in the script's own code, where a collective could be too."""

    def __init__(
        self, dispatcher: Dispatcher, count_progress: Callable[[], int], on_interrupt: Callable[[], object]
    ) -> None:
        self._dispatcher = dispatcher
        self._count_progress = count_progress
        self._on_interrupt = on_interrupt
        self._seen: tuple[int, bool] | None = None
        self._since = 0.0

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(_SIGNAL) == signal.SIG_DFL:
            signal.signal(_SIGNAL, self._on_signal)

    @property
    def progress(self) -> tuple[int, int]:
        return self._count_progress(), self._dispatcher.issued_count

    def reset(self) -> None:
        self._seen = None

    def blocked_s(self) -> float | None:
        """For how long it has seemed to wait for another thread. It must be asked again and again."""
        frame = sys._current_frames().get(self._dispatcher.owner.ident or 0)
        if frame is None or not _is_in_script(frame):
            self.reset()
            return None
        is_waiting = frame.f_globals.get("__name__") == "threading" and frame.f_code.co_name in _WAITS
        if self._seen != (sum(self.progress), is_waiting):
            self._seen = sum(self.progress), is_waiting
            self._since = time.monotonic()
        blocked_s = time.monotonic() - self._since - (0 if is_waiting else _BUSY_COUNTS_AFTER_S)
        return blocked_s if blocked_s >= 0 else None

    @property
    def can_interrupt(self) -> bool:
        return self._dispatcher.owner is threading.main_thread() and signal.getsignal(_SIGNAL) == self._on_signal

    def interrupt(self) -> None:
        signal.pthread_kill(self._dispatcher.owner.ident or 0, _SIGNAL)

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        if frame and _is_in_script(frame):
            self._on_interrupt()


def _is_in_script(innermost: FrameType) -> bool:
    """Or in the standard library on its behalf."""
    frame: FrameType | None = innermost
    while frame:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names and module != "samestep._compat.handoffs":
            return package not in ("samestep", "torch")
        frame = frame.f_back
    return False
