"""The small, fixed buffers that chunks pass through, on the device that has the tensors."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from samestep._snapshots import checksums, tensors

# torch hands out streams from one pool for each priority, and begins again when a pool is used up. NCCL and FSDP use
# other priorities, so they never share a stream with us. If they did, a backup and a collective could deadlock.
_PRIORITY = -2
_SHORTEST_POLL_S = 0.00005
_LONGEST_POLL_S = 0.002

_idle_streams: dict[torch.device, list[torch.Stream]] = defaultdict(list)


def _never_aborted() -> None:
    pass


class StagingBuffer:
    """A byte buffer with a stream of its own. Two of them take turns, so that one is filled while the other travels."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._data = torch.empty(0, dtype=torch.uint8, device=device)
        self._pinned = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pending: list[Callable[[], None]] = []
        self._stream: torch.Stream | None = None
        if device.type != "cpu":
            try:
                self._stream = _idle_streams[device].pop()
            except IndexError:
                self._stream = torch.Stream(device, priority=_PRIORITY)
            weakref.finalize(self, _idle_streams[device].append, self._stream)

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """Older releases of torch refuse to enter a stream that has been entered already."""
        if self._stream is None or torch.accelerator.current_stream(self.device) == self._stream:
            yield
            return
        # Leaving the stream alone would make a context on the device that was current, which may be another rank's.
        with torch.accelerator.device_index(self.device.index), self._stream:
            yield

    def follow(self, event: Any) -> None:
        """Orders this buffer's work after an event of another stream."""
        if self._stream and event:
            self._stream.wait_event(event)

    def view(self, nbytes: int) -> torch.Tensor:
        """The buffer's start. Its contents are lost if it has to grow."""
        if self._data.numel() < nbytes:
            with self.on_stream(), torch.inference_mode(False):
                self._data = torch.empty(checksums.padded(nbytes), dtype=torch.uint8, device=self.device)
        return self._data[:nbytes]

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Host memory that the device can copy to and from without the host's waiting."""
        if self._pinned.numel() < nbytes:
            with torch.inference_mode(False):
                self._pinned = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return self._pinned[:nbytes]

    def checksum(self, nbytes: int) -> int:
        with self.on_stream():
            sums = checksums.sums(self._data, nbytes)
            if self._stream:
                sums = self.pinned(sums.numel()).copy_(sums, non_blocking=True)
        self.await_stream()
        return checksums.finish(tensors.memory(sums), nbytes)

    def defer(self, finish: Callable[[], None]) -> None:
        """`finish` waits for a transfer that uses the buffer. It is called before the buffer is used again."""
        self._pending.append(finish)

    def settle(self) -> None:
        while self._pending:
            self._pending.pop(0)()

    def abandon(self) -> None:
        self._pending = []
        self.await_stream()

    def await_stream(self, check_abort: Callable[[], None] = _never_aborted) -> None:
        """It polls, because a wait in CUDA can't be given up when a peer dies."""
        if self._stream:
            event = self._stream.record_event()
            pause_s = _SHORTEST_POLL_S
            while not event.query():
                check_abort()
                time.sleep(pause_s)
                pause_s = min(1.5 * pause_s, _LONGEST_POLL_S)
        check_abort()


class DoubleBuffer:
    """For one thread at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers = [StagingBuffer(device), StagingBuffer(device)]

    def follow(self, event: Any) -> None:
        for buffer in self._buffers:
            buffer.follow(event)

    def next(self) -> StagingBuffer:
        """The buffer that was used longest ago, once its transfer is over."""
        self._buffers.reverse()
        self._buffers[1].settle()
        return self._buffers[1]

    def drain(self) -> None:
        """Returns when all transfers are over."""
        for buffer in self._buffers:
            buffer.settle()
        for buffer in self._buffers:
            buffer.await_stream()

    def abandon(self) -> None:
        """After a failure: forgets the transfers, and returns when the device has stopped writing to host memory."""
        for buffer in self._buffers:
            buffer.abandon()


def current_position(device: torch.device) -> Any:
    """An event for `follow`, after all that this thread has launched."""
    return None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()
