"""Notes when a worker raised or printed, on its monotonic clock. The agent puts that on the job's time base."""

import os
import sys
import time
from contextlib import suppress
from typing import TextIO

_LONGEST_LINE_BYTES = 4000  # so that a write to the pipe is atomic


def of_error(error: BaseException) -> int:
    """When samestep first saw it. Unwinding and saving the rank's state take long enough to swap two faults."""
    first_ns: int = vars(error).setdefault("_samestep_seen_ns", time.monotonic_ns())
    return first_ns


def copy_lines(pipe: str, rank: int) -> None:
    """The streams themselves stay the same objects, and get the same bytes."""
    with suppress(OSError):
        fd = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)  # as a reader too, it never gets SIGPIPE
        _tap(sys.stdout, fd, b"%d 1" % rank)
        _tap(sys.stderr, fd, b"%d 2" % rank)


def _tap(stream: TextIO, fd: int, source: bytes) -> None:
    native = stream.write
    unfinished = ""

    def write(text: str, /) -> int:
        nonlocal unfinished
        now_ns = time.monotonic_ns()
        written = native(text)
        *lines, rest = (unfinished + text).split("\n")
        unfinished = rest[-_LONGEST_LINE_BYTES:]
        for line in filter(None, lines):
            # A progress bar redraws its line, and only its last state is of interest.
            shown = line.rstrip("\r").rpartition("\r")[2].encode(errors="replace")[:_LONGEST_LINE_BYTES]
            with suppress(OSError):  # a full pipe loses the copy: training never waits for it
                os.write(fd, b"%d %b %b\n" % (now_ns, source, shown))
        return written

    with suppress(AttributeError):
        stream.write = write  # type: ignore[method-assign]
