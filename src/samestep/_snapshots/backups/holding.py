"""What an agent holds for the other nodes of its stripe: copies of their snapshots, and parity of their slots.

Each rank cuts a slot into one segment for each holder. A holder keeps the XOR of the segments that it gets, so a stripe
of four nodes takes a third of the memory of full copies. A lost segment is that XOR, with the others XORed out again.
"""

import itertools
import logging
import threading
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from samestep._snapshots.backups import wire
from samestep._snapshots.backups.wire import CHUNK_BYTES, Copy, Share
from samestep._snapshots.memory_limit import available_memory

_log = logging.getLogger(__name__)


class StaleGeneration(OSError):
    """The sender belongs to a generation that is over."""


@dataclass(eq=False)
class Parity:
    """The XOR of one segment from each of several ranks, all taken at one point."""

    number: int
    generation: int
    shares: list[Share]
    chunks: list[NDArray[np.uint8]] = field(default_factory=list)

    def complete_ranks(self) -> set[int]:
        return {share.rank for share in self.shares if share.applied == share.count}

    def xor_in(self, offset: int, data: NDArray[np.uint8]) -> None:
        at = offset // CHUNK_BYTES
        if at == len(self.chunks):
            self.chunks.append(data)
            return
        short, long = sorted((data, self.chunks[at]), key=len)
        long[: len(short)] ^= short
        self.chunks[at] = long


class HeldBackups:
    """The backups on this node. The server's threads share it.

    Once `fence` has named a generation, no earlier one can change a backup, so a node that was given up for lost can't
    overwrite what its replacement needs.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._oldest_generation = 0
        self._numbers = itertools.count()
        self._copies: dict[tuple[int, int], tuple[Copy, bytes]] = {}
        self._blocks: dict[tuple[int, int], list[Parity]] = {}  # by local rank and slot

    def fence(self, generation: int) -> None:
        with self._lock:
            if generation > self._oldest_generation:
                _log.debug("refusing backups of generations before %d", generation)
                self._oldest_generation = generation

    def check_generation(self, generation: int) -> None:
        if generation < self._oldest_generation:
            raise StaleGeneration

    def forget(self) -> None:
        with self._lock:
            self._copies = {}
            self._blocks = {}

    def keep_copy(self, generation: int, copy: Copy, data: bytes) -> None:
        with self._lock:
            self.check_generation(generation)
            self._copies[copy.rank, copy.index] = copy, data

    def begin_share(self, generation: int, share: Share) -> Parity:
        """Returns the parity block that the share goes into. Raises MemoryError if there is no room for a new one."""
        with self._lock:
            self.check_generation(generation)
            # A rank writes a slot again only after the next commit, which has made the earlier one needless.
            kept = [
                p for p in self._blocks.get((share.local_rank, share.index), []) if p.shares[0].point >= share.point
            ]
            self._blocks[share.local_rank, share.index] = kept
            parity = next((p for p in kept if (p.generation, p.shares[0].point) == (generation, share.point)), None)
            if parity is None:
                if share.count > CHUNK_BYTES and 2 * share.count > available_memory():
                    raise MemoryError(f"another node has no room for {share.count} more bytes")
                kept[:] = [older for older in kept if older.complete_ranks()]
                parity = Parity(next(self._numbers), generation, [])
                kept.append(parity)
            parity.shares.append(share)
            return parity

    def add_chunk(self, parity: Parity, share: Share, data: NDArray[np.uint8]) -> None:
        with self._lock:
            self.check_generation(parity.generation)
            parity.xor_in(share.applied, data)
            share.applied += len(data)
            if share.applied == share.count:
                # An earlier generation's block is kept until this one covers the same ranks.
                blocks = self._blocks.get((share.local_rank, share.index), [])
                blocks[:] = [
                    p
                    for p in blocks
                    if p.generation == parity.generation or p.complete_ranks() - parity.complete_ranks()
                ]

    def list_backups(self, rank: int) -> wire.Answer:
        with self._lock:
            return wire.Answer(
                copies=[copy for copy, _ in self._copies.values() if copy.rank == rank],
                blocks=[
                    wire.Block(p.number, p.generation, p.shares) for p in self._all() if rank in p.complete_ranks()
                ],
            )

    def copy(self, rank: int, index: int) -> bytes:
        return self._copies[rank, index][1]

    def parity(self, request: wire.ReadParity) -> memoryview:
        with self._lock:
            chunks = {parity.number: parity.chunks for parity in self._all()}[request.block]
        return chunks[request.offset // CHUNK_BYTES][: request.count].data

    def _all(self) -> list[Parity]:
        return [parity for blocks in self._blocks.values() for parity in blocks]
