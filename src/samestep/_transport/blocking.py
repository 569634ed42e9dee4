"""A connection for threads: workers and commands use it."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from samestep._transport import frames
from samestep._transport.acceptor import accept_members


class Connection:
    """Both ends have proved the job's secret once it is made. Any thread may send, and one at a time may receive."""

    def __init__(self, proved: socket.socket, incoming: Any) -> None:
        """A server gets its sockets from `accept_members`. A client calls `open` or `as_client`."""
        self.socket = proved
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._send_lock = threading.Lock()

    @classmethod
    def as_client(cls, sock: socket.socket, secret: str, incoming: Any, timeout_s: float | None = None) -> "Connection":
        connection = cls(sock, incoming)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Longer than a server waits: the agent answers only once it has started all of its workers.
            sock.settimeout(timeout_s or 3 * frames.HANDSHAKE_TIMEOUT_S)
            own = frames.greeting(os.urandom(frames.NONCE_BYTES))
            sock.sendall(own)
            peer = connection.read(frames.GREETING_BYTES)
            frames.check_greeting(peer)
            sock.sendall(frames.proof(secret, False, own, peer))
            frames.check_proof(connection.read(frames.PROOF_BYTES), secret, False, own, peer)
            sock.settimeout(None)
        except BaseException:
            sock.close()
            raise
        return connection

    @classmethod
    def open(cls, address: tuple[str, int], secret: str, incoming: Any, timeout_s: float | None = None) -> "Connection":
        """With `timeout_s`, each later wait for the peer has that limit too."""
        sock = socket.create_connection(address, timeout_s or frames.HANDSHAKE_TIMEOUT_S)
        connection = cls.as_client(sock, secret, incoming)
        sock.settimeout(timeout_s)
        return connection

    def send(self, message: object) -> None:
        with self._send_lock:
            self.socket.sendall(frames.encode(message))

    def receive(self) -> Any:
        return self._decoder.decode(self.read(frames.body_length(self.read(frames.LENGTH.size))))

    def read(self, count: int) -> bytes:
        data = bytearray(count)
        self.read_into(memoryview(data))
        return bytes(data)

    def read_into(self, view: memoryview) -> None:
        while len(view):
            received = self.socket.recv_into(view, 0, socket.MSG_WAITALL)
            if not received:
                raise ConnectionError("the peer closed the connection")
            view = view[received:]

    def interrupt(self) -> None:
        """Wakes a thread that waits on it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()


def keep_alive(sock: socket.socket, idle_s: int) -> None:
    """Without this, a wait for a peer whose node has lost power would never end."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle_s)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, idle_s)


def serve_in_threads(listener: socket.socket, secret: str, incoming: Any, serve: Callable[[Connection], None]) -> None:
    def serve_one(sock: socket.socket) -> None:
        with suppress(OSError, frames.HandshakeRefused, msgspec.DecodeError, LookupError), sock:
            keep_alive(sock, idle_s=30)
            serve(Connection(sock, incoming))

    def accept() -> None:
        with suppress(OSError, ValueError):  # the listener has been closed
            for sock in accept_members(listener, secret):
                threading.Thread(target=serve_one, args=(sock,), name="samestep-serve", daemon=True).start()

    threading.Thread(target=accept, name="samestep-accept", daemon=True).start()
