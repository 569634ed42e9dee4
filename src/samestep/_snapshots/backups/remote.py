"""Another process's view of a node's snapshot stores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from samestep._protocol.cluster import Address
from samestep._snapshots.backups import wire
from samestep._snapshots.backups.wire import CHUNK_BYTES, Answer
from samestep._snapshots.files import Shrunk
from samestep._snapshots.store import FILES, SnapshotStore
from samestep._transport.addresses import name_address
from samestep._transport.blocking import Connection
from samestep._transport.frames import HandshakeRefused

_TIMEOUT_S = 30.0


class NodeUnreachable(ConnectionError):
    """The connection to a node's snapshot server failed."""


class SnapshotClient:
    """A connection to one agent's snapshot store server."""

    def __init__(self, address: Address, secret: str, generation: int, tick: Callable[[], None] = lambda: None) -> None:
        """`tick` is called whenever bytes of a file have arrived."""
        self._address = address
        self._tick = tick
        with self._reporting_unreachable():
            self._connection = Connection.open(address, secret, Answer, _TIMEOUT_S)
            self._connection.send(wire.Open(generation))

    @contextmanager
    def _reporting_unreachable(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HandshakeRefused) as error:
            raise NodeUnreachable(f"the connection to {name_address(self._address)} failed: {error}") from None

    def ask(self, request: wire.AnyRequest, data: bytes | memoryview = b"", into: memoryview | None = None) -> Answer:
        """Sends `data` after the request, and reads the bytes that follow the answer `into` a buffer."""
        with self._reporting_unreachable():
            self._connection.send(request)
            self._connection.socket.sendall(data)
            answer: Answer = self._connection.receive()
            if into is not None:
                self._connection.read_into(into[: answer.count])
        if answer.error:
            raise OSError(answer.error)
        if answer.count:
            self._tick()
        return answer

    def snapshot_store(self, rank: int) -> SnapshotStore:
        return SnapshotStore([_RemoteFile(self, rank, index) for index in range(FILES)])

    def close(self) -> None:
        self._connection.close()


class _RemoteFile:
    def __init__(self, site: SnapshotClient, rank: int, index: int) -> None:
        self._site = site
        self._name = (rank, index)

    def size(self) -> int:
        return self._site.ask(wire.Read(*self._name, 0, 0)).size

    def read_into(self, view: memoryview, offset: int) -> None:
        while len(view):
            count = self._site.ask(wire.Read(*self._name, offset, len(view)), into=view).count
            if not count:
                raise Shrunk("the memory file is shorter than its label says")
            view = view[count:]
            offset += count

    def write(self, data: bytes | memoryview, offset: int) -> None:
        view = memoryview(data)
        for start in range(0, len(view), CHUNK_BYTES):
            chunk = view[start : start + CHUNK_BYTES]
            self._site.ask(wire.Write(*self._name, offset + start, len(chunk)), chunk)

    def truncate(self, size: int) -> None:
        self._site.ask(wire.Truncate(*self._name, size))
