"""Takes the stamped copies of what workers print, and keeps them on the job's time base."""

import asyncio
import fcntl
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from samestep._protocol.clock import ClockMoment
from samestep._rundir.run_directory import RunDirectory
from samestep._rundir.worker_output import OutputLine, folder_of
from samestep._transport.threads import in_thread

_PIPE_BYTES = 128 << 10  # what the node's workers can print between two reads
_MOST_LINES_PER_READ = 500
_FILE_BYTES = 16 << 20  # a full file is rotated, and one older file is kept
_MOST_WAITING = 64
_CLOSE_TIMEOUT_S = 2.0
_COPY = re.compile(rb"^(\d{1,19}) (\d{1,9}) ([12]) (.*)\n", re.MULTILINE)


class OutputCollector:
    """Reads the copies from a pipe into the run directory. It drops lines sooner than hold up the job."""

    def __init__(self, run: RunDirectory, node: str, agent: str) -> None:
        self._node = node
        self._path = folder_of(run) / f"{re.sub(r'[^A-Za-z0-9_-]', '_', node)[:64]}-{agent[:6]}.jsonl"
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with suppress(OSError):
            fcntl.fcntl(self._reader, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self.pipe = f"/proc/{os.getpid()}/fd/{self._writer}"
        self._waiting: list[bytes] = []
        self._writing: asyncio.Future[None] | None = None

    def collect(self, moment_at: Callable[[int], ClockMoment]) -> None:
        with suppress(BlockingIOError):
            copies = _COPY.findall(os.read(self._reader, _PIPE_BYTES))[-_MOST_LINES_PER_READ:]
            printed = [self._describe(moment_at(int(at_ns)), *rest) for at_ns, *rest in copies]
            self._waiting = [*self._waiting[-_MOST_WAITING:], msgspec.json.Encoder().encode_lines(printed)]
        # In a thread: the run directory's file server may hang.
        if self._waiting and (self._writing is None or self._writing.done()):
            self._writing = in_thread(partial(_append, self._path, b"".join(self._waiting)))
            self._waiting = []

    def _describe(self, moment: ClockMoment, rank: bytes, fd: bytes, text: bytes) -> OutputLine:
        stream = "stdout" if fd == b"1" else "stderr"
        return OutputLine(moment.time_ns, moment.bound_ns, self._node, int(rank), stream, text.decode(errors="replace"))

    async def close(self, moment_at: Callable[[int], ClockMoment]) -> None:
        for _ in range(2):  # the second writes what waited for the first
            self.collect(moment_at)
            if self._writing:
                await asyncio.wait([self._writing], timeout=_CLOSE_TIMEOUT_S)


def _append(path: Path, data: bytes) -> None:
    with suppress(OSError):  # the event log's own warning tells of a full disk
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(data)
            is_full = file.tell() > _FILE_BYTES
        if is_full:
            path.replace(path.with_suffix(".older.jsonl"))
