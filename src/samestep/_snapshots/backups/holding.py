"""What an agent holds for the other nodes of its stripe: copies of their marks, and parity of their slots.

Each rank cuts a slot into one segment for each holder. A holder keeps the XOR of the segments that it gets, so a stripe
of four nodes takes a third of the memory of full copies. A lost segment is that XOR, with the others taken off again.
"""

import itertools
import threading
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from samestep._snapshots.backups import wire
from samestep._snapshots.backups.wire import CHUNK_BYTES, Copy, Share
from samestep._snapshots.files import available_memory


class Fenced(OSError):
    """The sender belongs to a generation that is over."""


@dataclass(eq=False)
class Parity:
    number: int
    generation: int
    shares: list[Share]
    chunks: list[NDArray[np.uint8]] = field(default_factory=list)

    def whole(self) -> set[int]:
        return {share.rank for share in self.shares if share.applied == share.count}

    def mix(self, offset: int, data: NDArray[np.uint8]) -> None:
        at = offset // CHUNK_BYTES
        if at == len(self.chunks):
            self.chunks.append(data)
            return
        short, long = sorted((data, self.chunks[at]), key=len)
        long[: len(short)] ^= short
        self.chunks[at] = long


class Holding:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fence = 0
        self._numbers = itertools.count()
        self._copies: dict[tuple[int, int], tuple[Copy, bytes]] = {}
        self._blocks: dict[tuple[int, int], list[Parity]] = {}  # by lane and slot

    def fence(self, generation: int) -> None:
        with self._lock:
            self._fence = max(self._fence, generation)

    def check(self, generation: int) -> None:
        if generation < self._fence:
            raise Fenced

    def forget(self) -> None:
        with self._lock:
            self._copies, self._blocks = {}, {}

    def keep(self, generation: int, copy: Copy, data: bytes) -> None:
        with self._lock:
            self.check(generation)
            self._copies[copy.rank, copy.index] = copy, data

    def begin(self, generation: int, share: Share) -> Parity:
        with self._lock:
            self.check(generation)
            # A rank writes a slot again only after the next commit, which has made the earlier one needless.
            kept = [p for p in self._blocks.get((share.lane, share.index), []) if p.shares[0].point >= share.point]
            self._blocks[share.lane, share.index] = kept
            parity = next((p for p in kept if (p.generation, p.shares[0].point) == (generation, share.point)), None)
            if parity is None:
                if share.count > CHUNK_BYTES and 2 * share.count > available_memory():
                    raise MemoryError(f"another node has no room for {share.count} more bytes")
                kept[:] = [older for older in kept if older.whole()]
                kept.append(parity := Parity(next(self._numbers), generation, []))
            parity.shares.append(share)
            return parity

    def add(self, parity: Parity, share: Share, data: NDArray[np.uint8]) -> None:
        with self._lock:
            self.check(parity.generation)
            parity.mix(share.applied, data)
            share.applied += len(data)
            if share.applied == share.count:
                # An earlier generation's block stands until this one covers the same ranks.
                blocks = self._blocks.get((share.lane, share.index), [])
                blocks[:] = [p for p in blocks if p.generation == parity.generation or p.whole() - parity.whole()]

    def survey(self, rank: int) -> wire.Answer:
        with self._lock:
            return wire.Answer(
                copies=[copy for copy, _ in self._copies.values() if copy.rank == rank],
                blocks=[wire.Block(p.number, p.generation, p.shares) for p in self._all() if rank in p.whole()],
            )

    def copy(self, rank: int, index: int) -> bytes:
        return self._copies[rank, index][1]

    def parity(self, request: wire.ReadParity) -> memoryview:
        with self._lock:
            chunks = {parity.number: parity.chunks for parity in self._all()}[request.block]
        return chunks[request.offset // CHUNK_BYTES][: request.count].data

    def _all(self) -> list[Parity]:
        return [parity for blocks in self._blocks.values() for parity in blocks]
