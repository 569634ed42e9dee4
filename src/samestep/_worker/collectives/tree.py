"""Sums a few whole numbers over all ranks, up a tree of plain connections and down again.

The commit's vote needs no more. A backend's all-reduce would wake its threads at every hop of a ring, and on a GPU
would cost a communicator.
"""

import json
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import closing, suppress

import msgspec

from samestep._transport.addresses import bind, port_of
from samestep._transport.blocking import Connection
from samestep._transport.frames import HandshakeRefused
from samestep._worker.collectives.exchange import ExchangeStore

_BRANCHES = 16


class Tree:
    """This rank's connections to its parent and children. `shut_down` ends any wait on them, from any thread."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._child_count = len(range(size)[rank * _BRANCHES + 1 :][:_BRANCHES])
        self._parent: Connection | None = None
        self._children: list[Connection] = []
        self._sockets: list[socket.socket] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def connect(self, exchange: ExchangeStore, host: str, secret: str) -> None:
        if self._child_count:
            with closing(self._watch(bind(host))) as listener:
                exchange.set(str(self._rank), json.dumps([host, port_of(listener)]).encode())
                while len(self._children) < self._child_count:
                    caller = self._watch(listener.accept()[0])
                    with suppress(OSError, HandshakeRefused, msgspec.DecodeError):  # a caller without the secret
                        self._children.append(Connection(caller, secret, None, is_server=True))
        if self._rank:
            parent_host, port = json.loads(exchange.get(str((self._rank - 1) // _BRANCHES)))
            self._parent = Connection.open((parent_host, port), secret, None)
            self._watch(self._parent.socket)

    def _watch(self, sock: socket.socket) -> socket.socket:
        with self._lock:
            self._sockets.append(sock)
        if self._is_closed:
            self.shut_down()
        return sock

    def sum(self, numbers: Sequence[int]) -> Sequence[int]:
        layout = f"<{len(numbers)}q"
        size = struct.calcsize(layout)
        if self._children:
            below = [struct.unpack(layout, child.read(size)) for child in self._children]
            numbers = [sum(column) for column in zip(numbers, *below, strict=True)]
        total = struct.pack(layout, *numbers)
        if self._parent:
            self._parent.socket.sendall(total)
            total = self._parent.read(size)
        for child in self._children:
            child.socket.sendall(total)
        return struct.unpack(layout, total)

    def shut_down(self) -> None:
        with self._lock:
            self._is_closed = True
            for sock in self._sockets:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        for sock in self._sockets:
            sock.close()
