"""Where a worker's output goes."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def redirect(fd: int, path: str) -> None:
    opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    os.dup2(opened, fd)
    os.close(opened)


class Console:
    """While muted, output goes to a file: a replacement repeats what the lost rank has already printed.

    The same holds for what it writes to files, so `on_mute` and `on_unmute` hear of each call.
    """

    def __init__(
        self, muted_log: str, on_mute: Callable[[], None] = lambda: None, on_unmute: Callable[[], None] = lambda: None
    ) -> None:
        self._on_mute = on_mute
        self._on_unmute = on_unmute
        self._muted_log = muted_log
        self._saved: dict[int, int] = {}

    def mute(self) -> None:
        if self._saved:
            return
        _flush()
        self._saved = {fd: os.dup(fd) for fd in (1, 2)}
        for fd in self._saved:
            try:
                redirect(fd, self._muted_log)
            except OSError:
                redirect(fd, os.devnull)
        self._on_mute()

    def unmute(self) -> None:
        _flush()
        self._on_unmute()
        for fd, saved in self._saved.items():
            # A script that has pointed its output elsewhere since then keeps it there.
            if os.path.realpath(f"/proc/self/fd/{fd}") in (os.path.realpath(self._muted_log), os.devnull):
                os.dup2(saved, fd)
            os.close(saved)
        self._saved = {}
        with suppress(OSError):
            if os.path.isfile(self._muted_log) and not os.path.getsize(self._muted_log):
                os.unlink(self._muted_log)
