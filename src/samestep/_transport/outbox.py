"""A connection whose sender never waits for the network."""

import logging
import socket
import threading
from collections import deque
from typing import Any

from samestep._transport.addresses import name_address
from samestep._transport.blocking import Connection
from samestep._transport.frames import HandshakeRefused

_log = logging.getLogger(__name__)


class Outbox:
    """The caller's thread writes straight to the socket, because waking another thread costs more than the write.

    A thread of its own only connects, and sends the bytes for which the socket had no room. The first failure ends it.
    """

    def __init__(self, address: tuple[str, int], secret: str, incoming: Any, first: bytes) -> None:
        self.error = ""
        self._address = address
        self._changed = threading.Condition()
        self._receiving = threading.Lock()
        self._connection: Connection | None = None
        self._backlog = deque([memoryview(first)])  # never empty until it has connected
        threading.Thread(target=self._run, args=(secret, incoming), name="samestep-outbox", daemon=True).start()

    def send(self, data: bytes) -> None:
        """Any thread may call it. After a failure it does nothing."""
        with self._changed:
            if self.error:
                return
            try:
                rest = memoryview(data)[0 if self._backlog else self._write(data) :]
                if rest:
                    self._backlog.append(rest)
                    self._changed.notify_all()
            except OSError as error:
                self.end(str(error))
            except BaseException:
                self.end("a signal's handler cut a message short")
                raise

    def _write(self, data: bytes) -> int:
        assert self._connection
        try:
            return self._connection.socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0

    def receive(self) -> Any:
        """The peer's next message, or None once the connection has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._connection or self.error)
        with self._receiving:
            try:
                return self._connection.receive() if self._connection and not self.error else None
            except (OSError, HandshakeRefused) as error:
                self.end(str(error))
                return None

    def end(self, reason: str) -> None:
        """Wakes a `receive` that waits."""
        with self._changed:
            if self.error:
                return
            self.error = f"the connection to {name_address(self._address)} failed: {reason}"
            _log.debug("%s", self.error)
            if self._connection:
                self._connection.interrupt()
            self._changed.notify_all()

    def _run(self, secret: str, incoming: Any) -> None:
        try:
            connection = Connection.open(self._address, secret, incoming)
        except (OSError, HandshakeRefused) as error:
            self.end(str(error))
            return
        with self._changed:
            self._connection = connection
            self._changed.notify_all()
        try:
            self._send_backlog(connection)
        except OSError as error:
            self.end(str(error))
        with self._receiving:  # or a reader could meet a descriptor that has been used again
            connection.close()

    def _send_backlog(self, connection: Connection) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self.error)
                if self.error:
                    return
                data = self._backlog[0]
            connection.socket.sendall(data, socket.MSG_NOSIGNAL)
            with self._changed:
                self._backlog.popleft()
