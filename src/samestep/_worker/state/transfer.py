"""Copies units from a live replica: straight from its tensors into ours, in checksummed chunks."""

import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing

import msgspec
import torch
import xxhash

from samestep import _accelerator as accelerator
from samestep._snapshots import tensors
from samestep._snapshots.checkpoints.donors import CHECKSUM, DescribeUnits, ReadTensor, UnitHeader
from samestep._snapshots.slots import Corrupt
from samestep._snapshots.store import TensorRecord
from samestep._snapshots.tensor_records import describe
from samestep._transport.addresses import bind, port_of
from samestep._transport.blocking import Connection, serve_in_threads
from samestep._worker.state.bulk import Unit

_PIECE_BYTES = 512 << 10  # so that its checksum is taken while it is in the CPU's cache


class UnitsWanted(msgspec.Struct, tag=True):
    units: list[tuple[str, bool]]  # with its optimizer state? Under ZeRO only the owner of a parameter has that


class DonorServer:
    """Serves this worker's units. The coordinator gives out its address only while they stand still."""

    def __init__(self, host: str, secret: str, units: Callable[[], Mapping[str, Unit]]) -> None:
        self._units = units
        listener = bind(host)
        self.port = port_of(listener)
        serve_in_threads(listener, secret, UnitsWanted | DescribeUnits | ReadTensor, self._serve)

    def _serve(self, connection: Connection) -> None:
        accelerator.use_in_this_thread()
        while True:
            request = connection.receive()
            match request:
                case UnitsWanted():
                    self._send_units(connection, request)
                case DescribeUnits():
                    for unit in map(self._units().__getitem__, request.names):
                        connection.send(UnitHeader([describe(entry) for entry in unit.entries()], unit.extras()))
                case ReadTensor():
                    self._send_tensor(connection, list(self._units()[request.unit].entries())[request.index].tensor)

    def _send_tensor(self, connection: Connection, tensor: torch.Tensor) -> None:
        checksum = xxhash.xxh3_64()
        for chunk in tensors.read_chunks(tensors.local(tensor)):
            checksum.update(chunk)
            connection.socket.sendall(chunk)
        connection.socket.sendall(CHECKSUM.pack(checksum.intdigest()))

    def _send_units(self, connection: Connection, request: UnitsWanted) -> None:
        for name, with_state in request.units:
            unit = self._units()[name]
            entries = list(unit.entries())[: None if with_state else 1]
            connection.send(UnitHeader([describe(entry) for entry in entries], unit.extras()))
            for entry in entries:
                checksum = xxhash.xxh3_64()
                for chunk in tensors.read_chunks(tensors.local(entry.tensor)):
                    for piece in _pieces(chunk):
                        checksum.update(piece)
                        _send(connection.socket, piece, CHECKSUM.pack(checksum.intdigest()))


def _pieces(chunk: memoryview) -> Iterator[memoryview]:
    return (chunk[at : at + _PIECE_BYTES] for at in range(0, len(chunk), _PIECE_BYTES))


def _send(sock: socket.socket, piece: memoryview, checksum: bytes) -> None:
    sent = sock.sendmsg([piece, checksum])
    if sent < len(piece) + len(checksum):
        sock.sendall(piece[sent:])
        sock.sendall(checksum[max(0, sent - len(piece)) :])


def fetch(address: tuple[str, int], secret: str, units: Sequence[Unit]) -> dict[str, TensorRecord]:
    """Returns what was copied, with each tensor's checksum."""
    copied = {}
    with closing(Connection.open(address, secret, UnitHeader)) as connection:
        connection.send(UnitsWanted([(unit.name, bool(unit.optimizers)) for unit in units]))
        for unit in units:
            offer: UnitHeader = connection.receive()
            for record, tensor in zip(offer.records, unit.reshape(offer.records, offer.extras), strict=True):
                record.checksum = _receive(connection, tensor)
                copied[record.name] = record
    return copied


def _receive(connection: Connection, tensor: torch.Tensor) -> int:
    checksum = xxhash.xxh3_64()
    for chunk in tensors.write_chunks(tensors.local(tensor)):
        for piece in _pieces(chunk):
            connection.read_into(piece)
            checksum.update(piece)
            if CHECKSUM.unpack(connection.read(CHECKSUM.size))[0] != checksum.intdigest():
                raise Corrupt("a chunk from a replica does not match its checksum")
    return checksum.intdigest()
