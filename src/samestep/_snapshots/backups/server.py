"""Serves a node's snapshot stores, and the copies that it keeps for other nodes."""

import socket

from samestep._snapshots.backups import wire
from samestep._snapshots.backups.holding import HeldCopies
from samestep._snapshots.backups.wire import CHUNK_BYTES, Answer
from samestep._snapshots.files import read
from samestep._snapshots.store import SnapshotStore
from samestep._transport.blocking import Connection, serve_in_threads


class SnapshotServer:
    """Has a thread for each connection, so that large transfers don't delay the agent's heartbeat."""

    def __init__(self, listener: socket.socket, secret: str) -> None:
        self.snapshot_stores: dict[int, SnapshotStore] = {}  # by rank
        self.backups = HeldCopies()
        serve_in_threads(listener, secret, wire.AnyRequest, self._serve)

    def serve(self, stores: dict[int, SnapshotStore]) -> None:
        self.snapshot_stores.update(stores)

    def drop_stores(self) -> None:
        self.snapshot_stores = {}

    def _serve(self, connection: Connection) -> None:
        generation = -1
        while True:
            request = connection.receive()
            match request:
                case wire.Open():
                    generation = request.generation
                    self.backups.fence(generation)
                case wire.Read():
                    file = self.snapshot_stores[request.rank].files[request.file]
                    size = file.size()
                    count = max(0, min(request.count, size - request.offset, CHUNK_BYTES))
                    _answer(connection, read(file, count, request.offset), size)
                case wire.Write() | wire.Truncate():
                    connection.send(Answer(error=self._change(connection, generation, request)))
                case wire.Copy():
                    self.backups.keep(generation, request, connection.read(request.count))
                case wire.Sync():
                    self.backups.check_generation(generation)
                    connection.send(Answer())
                case wire.ListCopies():
                    connection.send(Answer(copies=self.backups.list_copies(request.rank)))
                case wire.ReadCopy():
                    _answer(connection, self.backups.data_of(request.rank, request.file))

    def _change(self, connection: Connection, generation: int, request: wire.Write | wire.Truncate) -> str:
        data = connection.read(min(request.count, CHUNK_BYTES)) if isinstance(request, wire.Write) else b""
        self.backups.check_generation(generation)
        file = self.snapshot_stores[request.rank].files[request.file]
        try:
            if isinstance(request, wire.Write):
                file.write(data, request.offset)
            else:
                file.truncate(request.size)
        except OSError as error:
            return str(error)
        return ""


def _answer(connection: Connection, data: bytes | memoryview, size: int = 0) -> None:
    connection.send(Answer(len(data), size))
    connection.socket.sendall(data)
