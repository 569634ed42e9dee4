"""Copies small tensors from a GPU to the host in batches, because every wait leaves the GPU idle for a moment."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TypeVar

import torch

from samestep import _accelerator as accelerator
from samestep._snapshots import tensors

T = TypeVar("T")
Later = Callable[[], T]  # a value that needs a batch of reads; the first to be called waits for the whole batch

_LEAST_BUFFER_BYTES = 1 << 20
_MOST_BATCH_BYTES = 16 << 20

_idle_buffers: list[torch.Tensor] = []  # pinned; there is more than one only if batches have overlapped


class DeviceReads:
    """One batch. Add every read before asking for any result, and the host waits once, or never if all are on the CPU.

    `waiting` is entered around that wait.
    """

    def __init__(self, waiting: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        self._waiting = waiting
        self._streams: set[torch.Stream] = set()
        self._buffer: torch.Tensor | None = None
        self._used_bytes = 0
        self._targets: list[torch.Tensor] = []  # of the copies under way
        self._results: list[bytes] = []

    def add(self, sources: list[torch.Tensor]) -> Later[bytes]:
        """The bytes of plain tensors, as they are at this point of the current stream."""
        if not (sources and sources[0].is_cuda and any(source.numel() for source in sources)):
            return _read_now(sources)
        device = sources[0].device
        parts = [tensors.as_bytes(source.to(device)) for source in sources if source.numel()]
        flat = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self._used_bytes + len(flat) > _MOST_BATCH_BYTES:
            return _read_now([flat])  # in pieces, because the batch's buffer stays pinned for good
        target = self._reserve(len(flat)).copy_(flat, non_blocking=True)
        self.include(torch.accelerator.current_stream(device))
        index = len(self._results) + len(self._targets)
        self._targets.append(target)

        def result() -> bytes:
            if index >= len(self._results):
                self.wait()
            return self._results[index]

        return result

    def include(self, stream: torch.Stream) -> None:
        """Makes the batch wait for a stream, even if nothing is read on it."""
        self._streams.add(stream)

    def wait(self) -> None:
        if not self._streams:
            return
        with self._waiting():
            for stream in self._streams:
                accelerator.await_stream(stream)
        self._results += [tensors.to_bytes([target]) for target in self._targets]
        if self._buffer is not None:
            _idle_buffers.append(self._buffer)
        self._streams = set()
        self._buffer = None
        self._used_bytes = 0
        self._targets = []

    def _reserve(self, nbytes: int) -> torch.Tensor:
        start = self._used_bytes
        self._used_bytes += nbytes
        if self._buffer is None:
            with suppress(IndexError):
                self._buffer = _idle_buffers.pop()
        if self._buffer is None or len(self._buffer) < self._used_bytes:
            # Earlier targets keep the old buffer alive. The new one has room for them too, for the next batch's sake.
            size = max(_LEAST_BUFFER_BYTES, 1 << (self._used_bytes - 1).bit_length())
            with torch.inference_mode(False):
                self._buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return self._buffer[start : self._used_bytes]


def _read_now(sources: list[torch.Tensor]) -> Later[bytes]:
    data = tensors.to_bytes(sources)
    return lambda: data
