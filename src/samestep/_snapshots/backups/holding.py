"""What an agent keeps for the other nodes of its stripe: copies of their snapshots, slot labels and set-up logs."""

import logging
import threading

from samestep._snapshots.backups.wire import Copy

_log = logging.getLogger(__name__)


class StaleGeneration(OSError):
    """The sender belongs to a generation that is over."""


class HeldCopies:
    """The server's threads share it.

    Once `fence` has named a generation, no earlier one can change a copy, so a node that was given up for lost can't
    overwrite what its replacement needs.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._oldest_generation = 0
        self._copies: dict[tuple[int, int], tuple[Copy, bytes]] = {}

    def fence(self, generation: int) -> None:
        with self._lock:
            if generation > self._oldest_generation:
                _log.debug("refusing copies of generations before %d", generation)
                self._oldest_generation = generation

    def check_generation(self, generation: int) -> None:
        if generation < self._oldest_generation:
            raise StaleGeneration

    def forget(self) -> None:
        with self._lock:
            self._copies = {}

    def keep(self, generation: int, copy: Copy, data: bytes) -> None:
        with self._lock:
            self.check_generation(generation)
            self._copies[copy.rank, copy.file] = copy, data

    def list_copies(self, rank: int) -> list[Copy]:
        with self._lock:
            return [copy for copy, _ in self._copies.values() if copy.rank == rank]

    def data_of(self, rank: int, file: int) -> bytes:
        return self._copies[rank, file][1]
