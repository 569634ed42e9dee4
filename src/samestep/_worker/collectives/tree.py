"""Sums a few whole numbers over all ranks, through a tree of plain connections.

The commit's vote needs no more. A backend's all-reduce would wake its threads at every hop of a ring, and on a GPU
would cost a communicator.

Each end of a connection sends the sum of its own side of the tree, as soon as it has that. So the sum of all the others
is already waiting for the slowest rank, which is the one that holds up the job.
"""

import json
import select
import socket
import struct
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from itertools import islice
from operator import add, sub

from samestep._transport.acceptor import accept_members
from samestep._transport.addresses import bind, port_of
from samestep._transport.blocking import Connection
from samestep._worker.collectives.exchange import ExchangeStore

_BRANCHES = 16


class Tree:
    """This rank's connections to its parent and children. `shut_down` ends any wait on them, from any thread."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._child_count = len(range(size)[rank * _BRANCHES + 1 :][:_BRANCHES])
        self._neighbours: dict[int, Connection] = {}  # by file descriptor
        self._sockets: list[socket.socket] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def connect(self, exchange: ExchangeStore, host: str, secret: str) -> None:
        if self._child_count:
            with closing(self._watch(bind(host))) as listener:
                exchange.set(str(self._rank), json.dumps([host, port_of(listener)]).encode())
                with closing(accept_members(listener, secret)) as children:
                    for child in islice(children, self._child_count):
                        self._add(Connection(self._watch(child), None))
        if self._rank:
            parent_host, port = json.loads(exchange.get(str((self._rank - 1) // _BRANCHES)))
            parent = Connection.open((parent_host, port), secret, None)
            self._watch(parent.socket)
            self._add(parent)

    def _add(self, neighbour: Connection) -> None:
        self._neighbours[neighbour.socket.fileno()] = neighbour

    def _watch(self, sock: socket.socket) -> socket.socket:
        with self._lock:
            self._sockets.append(sock)
        if self._is_closed:
            self.shut_down()
        return sock

    def sum(self, numbers: Sequence[int]) -> Sequence[int]:
        layout = f"<{len(numbers)}q"
        size = struct.calcsize(layout)
        awaited = self._neighbours.copy()
        heard = {}
        while len(awaited) > 1:
            neighbour = awaited.pop(_first_readable(awaited))
            heard[neighbour] = struct.unpack(layout, neighbour.read(size))
            numbers = tuple(map(add, numbers, heard[neighbour]))
        for last in awaited.values():
            last.socket.sendall(struct.pack(layout, *numbers))
            numbers = tuple(map(add, numbers, struct.unpack(layout, last.read(size))))
        for neighbour, its_side in heard.items():
            neighbour.socket.sendall(struct.pack(layout, *map(sub, numbers, its_side)))
        return numbers

    def shut_down(self) -> None:
        with self._lock:
            self._is_closed = True
            for sock in self._sockets:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        for sock in self._sockets:
            sock.close()


def _first_readable(descriptors: Iterable[int]) -> int:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return poller.poll()[0][0]
