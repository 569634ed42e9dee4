"""Decides where in an arena each new chunk goes."""

from collections.abc import Iterable

_ALIGNMENT = 256


class Space:
    """The free and the used parts of an arena, while one slot is written.

    A chunk that the arena already has is not stored again, so frozen weights and constant buffers are copied once.
    """

    def __init__(self, used: Iterable[tuple[int, int, int]]) -> None:
        """`used` has the offset, size and checksum of each chunk that must stay."""
        self._known: dict[tuple[int, int], int] = {}
        self._gaps: list[tuple[int, int]] = []  # start and end
        self.end = 0
        self.used_bytes = 0
        for offset, nbytes, checksum in sorted(set(used)):
            self._known[nbytes, checksum] = offset
            if offset > self.end:
                self._gaps.append((self.end, offset))
            self.end = offset + aligned(nbytes)
            self.used_bytes += aligned(nbytes)

    def find(self, nbytes: int, checksum: int) -> int | None:
        return self._known.get((nbytes, checksum))

    def take(self, nbytes: int, checksum: int) -> int:
        """Returns the offset of the first gap that is large enough."""
        size = aligned(nbytes)
        for index, (offset, end) in enumerate(self._gaps):
            if offset + size <= end:
                self._gaps[index] = offset + size, end
                break
        else:
            offset = self.end
            self.end += size
        self._known[nbytes, checksum] = offset
        self.used_bytes += size
        return offset


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
