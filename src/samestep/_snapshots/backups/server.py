"""Serves a node's snapshot stores, and the backups that it holds for other nodes."""

import socket

import numpy as np

from samestep._snapshots.backups import wire
from samestep._snapshots.backups.holding import HeldBackups
from samestep._snapshots.backups.wire import CHUNK_BYTES, Answer
from samestep._snapshots.files import read
from samestep._snapshots.store import SnapshotStore
from samestep._transport.blocking import Connection, serve_in_threads


class SnapshotServer:
    """Has a thread for each connection, so that large transfers don't delay the agent's heartbeat."""

    def __init__(self, listener: socket.socket, secret: str) -> None:
        self.snapshot_stores: dict[int, SnapshotStore] = {}  # by rank
        self.backups = HeldBackups()
        serve_in_threads(listener, secret, wire.AnyRequest, self._serve)

    def serve(self, stores: dict[int, SnapshotStore]) -> None:
        self.snapshot_stores.update(stores)

    def drop_stores(self) -> None:
        self.snapshot_stores = {}

    def _serve(self, connection: Connection) -> None:
        generation = -1
        problem = ""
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
                    self.backups.keep_copy(generation, request, connection.read(request.count))
                case wire.Share():
                    problem = self._take_share(connection, generation, request) or problem
                case wire.Sync():
                    self.backups.check_generation(generation)
                    connection.send(Answer(error=problem))
                    problem = ""
                case wire.ListBackups():
                    connection.send(self.backups.list_backups(request.rank))
                case wire.ReadCopy():
                    _answer(connection, self.backups.copy(request.rank, request.index))
                case wire.ReadParity():
                    _answer(connection, self.backups.parity(request))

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

    def _take_share(self, connection: Connection, generation: int, share: wire.Share) -> str:
        """Returns why the share was not kept, if it was not. Its bytes are read either way."""
        parity = None
        problem = ""
        try:
            parity = self.backups.begin_share(generation, share)
        except MemoryError as error:
            problem = str(error)
        for offset in range(0, share.count, CHUNK_BYTES):
            data = np.empty(min(CHUNK_BYTES, share.count - offset), np.uint8)
            connection.read_into(data.data)
            if parity:
                self.backups.add_chunk(parity, share, data)
        return problem


def _answer(connection: Connection, data: bytes | memoryview, size: int = 0) -> None:
    connection.send(Answer(len(data), size))
    connection.socket.sendall(data)
