"""Times a step's own work: from its entry to its commit, less all waiting for other ranks.

On a GPU the times are those of the stream that computes, which stands still whenever it waits for another stream.
"""

import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from samestep import _accelerator as accelerator
from samestep._compat.internals import around_stream_waits
from samestep._worker.collectives.ops import Op

# On a CPU each stamp reads a file, which costs more than the rest of a wait. Steps with many are timed less often.
_APART_S_PER_STAMP = 0.02
_MOST_APART_S = 1.0


class Stopwatch:
    def __init__(self) -> None:
        self.is_running = False
        self._stream: Any = None
        self._stamps: list[Any] = []  # by turns: work begins, work ends
        self._handed_off: list[Any] = []
        self._pattern = 0
        self._schedstat: int | None = None
        self._started_at = 0.0
        self._apart_s = 0.0

    def start(self) -> None:
        """Does nothing if it is too soon after the last timed step."""
        now = time.monotonic()
        if now - self._started_at < self._apart_s:
            return
        self._started_at = now
        if self._schedstat is None:
            with suppress(OSError):
                self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        if accelerator.is_in_use():
            if self._stream is None:
                around_stream_waits(self._leave_out_stream_wait)
            self._stream = accelerator.current_stream()
        self.is_running = True
        self._stamps = [self._stamp()]
        self._handed_off = []
        self._pattern = 0

    def _leave_out_stream_wait(self, stream: Any, wait: Callable[[], None]) -> None:
        """FSDP runs its collectives on streams of its own, so our groups never see the computation wait for them."""
        is_timed = self._is_working() and stream.stream_id == self._stream.stream_id
        if is_timed:
            self._stamps.append(self._stamp())
        wait()
        if is_timed:
            self.resume()

    def _is_working(self) -> bool:
        return self.is_running and len(self._stamps) % 2 == 1

    def _stamp(self) -> Any:
        if self._stream:  # the host runs ahead of a GPU, so only the GPU knows
            return accelerator.stamp(self._stream)
        # Time spent queueing for a CPU says that the machine is busy, not that this rank is slow.
        queued_ns = 0
        if self._schedstat is not None:
            with suppress(OSError):
                queued_ns = int(os.pread(self._schedstat, 128, 0).split()[1])
        return (time.monotonic_ns() - queued_ns) / 1e9

    def pause(self, op: Op) -> None:
        if self._is_working():
            self._note(op)
            self._stamps.append(self._stamp())

    def resume(self) -> None:
        if self.is_running and not len(self._stamps) % 2:
            self._stamps.append(self._stamp())

    def hand_off(self, op: Op) -> None:
        """DDP waits for a collective's future where we can't see it, so what follows the last of these is left out."""
        if self._is_working():
            self._note(op)
            self._handed_off = [len(self._stamps), self._stamp()]

    def _note(self, op: Op) -> None:
        kind = f"{op.name} {len(op.spec.ranks)} {len(op.inputs)} {len(op.outputs)}"
        self._pattern = zlib.crc32(kind.encode(), self._pattern)

    def stop(self) -> None:
        if self.is_running:
            count, last = self._handed_off or (len(self._stamps), self._stamp())
            self.is_running = False
            self._stamps = [*self._stamps[:count], last]

    def reset(self) -> None:
        self._stamps = []
        self.is_running = False

    def take(self) -> tuple[float, int] | None:
        """The seconds of work, and a hash of the kinds and order of the collectives. None if nothing was timed."""
        stamps = self._stamps
        self.reset()
        spans = list(zip(stamps[::2], stamps[1::2], strict=False))
        if not spans:
            return None
        if self._stream:
            if not stamps[-1].query():  # the commit has waited for it, unless the script changed streams
                return None
            return sum(begun.elapsed_time(ended) for begun, ended in spans) / 1000, self._pattern
        self._apart_s = min(_MOST_APART_S, len(stamps) * _APART_S_PER_STAMP)
        return sum(ended - begun for begun, ended in spans), self._pattern
