"""Reads units for a final save straight from a halted worker, so that it needs no copy in host memory."""

import struct
from collections.abc import Iterator

import msgspec
import xxhash

from samestep._protocol.cluster import Address
from samestep._snapshots.slots import Corrupt
from samestep._snapshots.store import TensorRecord
from samestep._transport.blocking import Connection

CHECKSUM = struct.Struct("<Q")
_PIECE_BYTES = 4 << 20
_TIMEOUT_S = 30.0


class DescribeUnits(msgspec.Struct, tag=True):
    """The first request. It is answered with a UnitHeader for each of the worker's units, by name."""


class ReadTensor(msgspec.Struct, tag=True):
    """Answered with the tensor's bytes, and then their checksum."""

    unit: str
    index: int  # in the unit's header


class UnitHeader(msgspec.Struct):
    """Describes the tensors of one unit."""

    records: list[TensorRecord]
    extras: bytes


class DonorClient:
    """A connection to one worker's TransferServer. Read each tensor to its end before the next."""

    def __init__(self, address: Address, secret: str) -> None:
        self._connection = Connection.open(address, secret, dict[str, UnitHeader], _TIMEOUT_S)

    def describe(self) -> dict[str, UnitHeader]:
        self._connection.send(DescribeUnits())
        headers: dict[str, UnitHeader] = self._connection.receive()
        return headers

    def read(self, record: TensorRecord, index: int) -> Iterator[memoryview]:
        self._connection.send(ReadTensor(record.unit, index))
        checksum = xxhash.xxh3_64()
        for start in range(0, record.nbytes, _PIECE_BYTES):
            piece = memoryview(bytearray(min(_PIECE_BYTES, record.nbytes - start)))
            self._connection.read_into(piece)
            checksum.update(piece)
            yield piece
        if CHECKSUM.unpack(self._connection.read(CHECKSUM.size))[0] != checksum.intdigest():
            raise Corrupt(f"the copy of {record.name} from a worker does not match its checksum")

    def close(self) -> None:
        self._connection.close()
