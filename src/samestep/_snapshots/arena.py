"""Copies chunks between a staging buffer and an arena: a memory file that an agent owns."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator

import torch

from samestep import _accelerator as accelerator
from samestep._linux import map_file, punch_hole
from samestep._protocol.phrases import name_bytes
from samestep._snapshots import tensors
from samestep._snapshots.files import File, MemoryFile
from samestep._snapshots.memory_limit import available_memory
from samestep._snapshots.staging import StagingBuffer

_log = logging.getLogger(__name__)

PAGE_BYTES = 4 << 20
_LEAST_TRIMMED_SHARE = 1 / 8  # so that a steady step never gives back a page that the next must pin again


class Arena:
    """A GPU copies straight to and from the file. Each page is mapped and pinned at its first use, and stays so."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._pages: dict[int, torch.Tensor] = {}
        self._can_pin = isinstance(file, MemoryFile)
        self._lock = threading.Lock()

    def reserve(self, total_bytes: int) -> None:
        """Raises MemoryError unless there is room to hold that much in all."""
        growth = total_bytes - self._resident_bytes()
        # Running out of shared memory wakes the OOM killer instead of failing the write. Other ranks are growing too.
        needed = growth * (1 + int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        if growth > 0 and needed > (free := available_memory()):
            raise MemoryError(f"the node needs {name_bytes(needed)} of free memory, and has {name_bytes(free)}")

    def _resident_bytes(self) -> int:
        assert isinstance(self._file, MemoryFile)
        return os.fstat(self._file.fd).st_blocks * 512

    def write(self, buffer: StagingBuffer, nbytes: int, offset: int) -> None:
        """On a GPU the copy is only begun, on the buffer's stream."""
        data = buffer.view(nbytes)
        with buffer.on_stream():
            if data.is_cpu:
                self._file.write(tensors.memory(data), offset)
            elif self._pin(offset, nbytes):
                for host, part in self._spans(data, offset):
                    host.copy_(part, non_blocking=True)
            else:
                host = buffer.pinned(nbytes).copy_(data, non_blocking=True)
                buffer.await_stream()
                self._file.write(tensors.memory(host), offset)

    def read(self, buffer: StagingBuffer, nbytes: int, offset: int) -> None:
        """On a GPU the copy is only begun, on the buffer's stream."""
        data = buffer.view(nbytes)
        with buffer.on_stream():
            if data.is_cpu:
                self._file.read_into(tensors.memory(data), offset)
            elif self._pin(offset, nbytes):
                for host, part in self._spans(data, offset):
                    part.copy_(host, non_blocking=True)
            else:
                host = buffer.pinned(nbytes)
                self._file.read_into(tensors.memory(host), offset)
                data.copy_(host, non_blocking=True)
                buffer.await_stream()

    def flush(self) -> None:
        """Nothing is left to do once the buffers are drained."""

    def release(self, pages: Iterable[int]) -> None:
        """Gives the memory of these pages back."""
        assert isinstance(self._file, MemoryFile)
        for page in pages:
            mapped = self._pages.pop(page, None)
            if mapped is not None:
                accelerator.unpin(mapped)
            punch_hole(self._file.fd, page * PAGE_BYTES, PAGE_BYTES)

    def trim(self, end: int) -> None:
        """Gives back the memory past that offset, if there is much."""
        if self._resident_bytes() - end > _LEAST_TRIMMED_SHARE * end + 2 * PAGE_BYTES:
            self.release(range(pages_of(0, end).stop, pages_of(0, self._file.size()).stop))

    def _spans(self, data: torch.Tensor, offset: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """CUDA can't copy across two pinned ranges in one call."""
        for page in pages_of(offset, data.numel()):
            start = max(offset, page * PAGE_BYTES)
            end = min(offset + data.numel(), (page + 1) * PAGE_BYTES)
            yield self._pages[page][start % PAGE_BYTES :][: end - start], data[start - offset : end - offset]

    def _pin(self, offset: int, nbytes: int) -> bool:
        with self._lock:
            for page in pages_of(offset, nbytes):
                if self._can_pin and page not in self._pages:
                    self._pin_page(page)
            return self._can_pin

    def _pin_page(self, page: int) -> None:
        assert isinstance(self._file, MemoryFile)
        os.posix_fallocate(self._file.fd, page * PAGE_BYTES, PAGE_BYTES)
        with torch.inference_mode(False):
            mapped = torch.frombuffer(map_file(self._file.fd, page * PAGE_BYTES, PAGE_BYTES), dtype=torch.uint8)
        if accelerator.pin(mapped):
            self._pages[page] = mapped
        else:
            _log.info("CUDA can't pin the agent's memory, so chunks pass through one more buffer")
            self._can_pin = False


def pages_of(offset: int, nbytes: int) -> range:
    return range(offset // PAGE_BYTES, -(-(offset + nbytes) // PAGE_BYTES))
