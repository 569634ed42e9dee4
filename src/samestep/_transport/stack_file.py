"""A file in memory that tells an agent where its worker stands, also when the worker can't answer.

It has a header and the region of the script, then a table with the last collective in each group, and at its end
what faulthandler has written.
"""

import mmap
import os
import struct
from contextlib import suppress
from typing import NamedTuple

from samestep._linux import memfd_create
from samestep._protocol.messages import Region
from samestep._protocol.stacks import LastCollective

_HEADER = struct.Struct("qqQ")
_REGION_AT = _HEADER.size
_REGIONS = tuple(Region)
_ROW = struct.Struct("qq48s192s")  # the count, the peer, the operation and the group
_OPERATION = struct.Struct("q48s")
_OPERATION_AT = 8
_ROWS = 255
_DUMP_AT = (_ROWS + 1) * _ROW.size
_MOST_DUMP_BYTES = 1 << 20
_NO_PEER = -1


class DumpTrigger(NamedTuple):
    """How to get the stacks of a worker that holds the GIL: send this signal to this thread."""

    signal: int  # 0 if there is no way
    native_thread_id: int
    main_thread_ident: int  # faulthandler's name for the script's thread


def _map(path: str) -> memoryview:
    """With no file, the writes go nowhere."""
    with suppress(OSError, ValueError), open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), _DUMP_AT))
    return memoryview(bytearray(_DUMP_AT))


def publish_trigger(path: str, trigger: DumpTrigger) -> None:
    _HEADER.pack_into(_map(path), 0, *trigger)


class RegionMark:
    """The worker's end of one byte. A heartbeat has the region too, but none is sent while the GIL is held."""

    def __init__(self, path: str) -> None:
        self._memory = _map(path)

    def set(self, region: Region) -> None:
        self._memory[_REGION_AT] = _REGIONS.index(region)


class Tally:
    """One group's row of the table. Every collective writes to it, so that takes no lock and no system call."""

    __slots__ = ("_count", "_name", "row")

    def __init__(self, row: memoryview | None = None) -> None:
        self.row = memoryview(bytearray(_ROW.size)) if row is None else row
        self._count = self.row[:_OPERATION_AT].cast("q")
        self._name = ""

    def count_collective(self, name: str) -> None:
        self._count[0] += 1
        if name is not self._name:
            self._name = name
            _OPERATION.pack_into(self.row, _OPERATION_AT, _NO_PEER, name.encode())

    def note_point_to_point(self, name: str, peer: int | None) -> None:
        """It is not counted, since only two members take part in it."""
        self._name = ""
        _OPERATION.pack_into(self.row, _OPERATION_AT, _NO_PEER if peer is None else peer, name.encode())

    def reset(self) -> None:
        self._name = ""
        self._count[0] = 0
        _OPERATION.pack_into(self.row, _OPERATION_AT, _NO_PEER, b"")


class TallyTable:
    """The worker's end of the table. Groups beyond its size are not shown."""

    def __init__(self, path: str) -> None:
        memory = _map(path)
        self._free = [memory[at : at + _ROW.size] for at in range(_DUMP_AT - _ROW.size, 0, -_ROW.size)]
        self._taken: set[Tally] = set()

    def take(self, group: str) -> Tally:
        if not self._free:
            return Tally()
        tally = Tally(self._free.pop())
        _ROW.pack_into(tally.row, 0, 0, _NO_PEER, b"", group.encode())
        self._taken.add(tally)
        return tally

    def give_back(self, tally: Tally) -> None:
        if tally in self._taken:
            self._taken.remove(tally)
            tally.reset()
            self._free.append(tally.row)


class StackFile:
    """The agent's end."""

    def __init__(self) -> None:
        self._fd = memfd_create("samestep-stacks")
        os.ftruncate(self._fd, _DUMP_AT)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def close(self) -> None:
        os.close(self._fd)

    def trigger(self) -> DumpTrigger:
        return DumpTrigger(*_HEADER.unpack(os.pread(self._fd, _HEADER.size, 0)))

    def region(self) -> Region:
        return _REGIONS[os.pread(self._fd, 1, _REGION_AT)[0]]

    def last_collectives(self) -> tuple[LastCollective, ...]:
        rows = _ROW.iter_unpack(os.pread(self._fd, _ROWS * _ROW.size, _ROW.size))
        return tuple(
            LastCollective(_text(group), _text(name), count, None if peer == _NO_PEER else peer)
            for count, peer, name, group in rows
            if name[0]
        )

    def clear_dump(self) -> None:
        os.ftruncate(self._fd, _DUMP_AT)

    def read_dump(self) -> str:
        return os.pread(self._fd, _MOST_DUMP_BYTES, _DUMP_AT).decode(errors="replace")


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")
