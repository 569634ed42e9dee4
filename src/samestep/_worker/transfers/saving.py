"""Gives a halted worker's units to the process that writes the final checkpoint."""

from collections.abc import Mapping

import xxhash

from samestep._snapshots import tensors
from samestep._snapshots.checkpoints.donors import CHECKSUM, ReadTensor, UnitHeader
from samestep._snapshots.tensor_records import describe
from samestep._transport.blocking import Connection
from samestep._worker.state.bulk import Unit


def serve_checkpoint_writer(connection: Connection, units: Mapping[str, Unit]) -> None:
    """It has asked for the units' headers. This ends with an OSError when it hangs up."""
    entries = {name: list(unit.entries()) for name, unit in units.items()}
    connection.send({name: UnitHeader(list(map(describe, entries[name])), units[name].extras()) for name in units})
    while True:
        request: ReadTensor = connection.receive()
        checksum = xxhash.xxh3_64()
        for chunk in tensors.read_chunks(tensors.local(entries[request.unit][request.index].tensor)):
            checksum.update(chunk)
            connection.socket.sendall(chunk)
        connection.socket.sendall(CHECKSUM.pack(checksum.intdigest()))
