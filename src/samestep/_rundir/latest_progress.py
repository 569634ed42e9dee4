"""`progress.json`: the newest `progress` event, while the event log does not have it yet.

The file is overwritten each second. It counts only while the log has the size that it names, since whoever appends to
the log writes this event there first.
"""

import os
from pathlib import Path

import msgspec

from samestep._protocol.events import Progress

_FILE_BYTES = 128  # it is padded, so that one write replaces all of it


class LatestProgress(msgspec.Struct, frozen=True):
    time: float
    step: int
    log_bytes: int

    @property
    def event(self) -> Progress:
        return Progress(self.step, time=self.time)


def _path_beside(log: Path) -> Path:
    return log.with_name("progress.json")


def read_latest_progress(log: Path) -> LatestProgress | None:
    path = _path_beside(log)
    try:
        data = path.read_bytes()
        while (again := path.read_bytes()) != data:  # a read during a write may mix the digits of two
            data = again
        return msgspec.json.decode(data, type=LatestProgress)
    except (OSError, msgspec.DecodeError):
        return None


class LatestProgressWriter:
    """Keeps the file open, because closing one on NFS waits for the server."""

    def __init__(self, log: Path) -> None:
        self._path = _path_beside(log)
        self._fd: int | None = None

    def write(self, event: Progress, log_bytes: int) -> None:
        if self._fd is None:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o644)
        text = msgspec.json.encode(LatestProgress(event.time, event.step, log_bytes))
        os.pwrite(self._fd, text.ljust(_FILE_BYTES - 1) + b"\n", 0)

    def close(self) -> None:
        fd = self._fd
        self._fd = None
        if fd is not None:
            os.close(fd)
