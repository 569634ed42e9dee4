"""The server's side of the handshake, for every port of a job.

A caller that has not proved the secret yet costs one descriptor and no thread, and a port keeps only so many of them.
So a port scanner or a load balancer's probes can neither use up the descriptors nor keep the job's members out.
"""

import errno
import os
import resource
import selectors
import socket
import struct
import time
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from samestep._transport import frames

MOST_UNPROVED = 128
_QUIET_S = 1.0  # a member answers sooner, so after this a caller must make room for those that wait
_TICK_S = 0.05
_LISTENER_IS_CLOSED = (errno.EBADF, errno.EINVAL, errno.ENOTSOCK)
_LAST_DATA_RECEIVED_MS = struct.Struct("52xI")  # in Linux's struct tcp_info
_HANDSHAKE_BYTES = frames.GREETING_BYTES + frames.PROOF_BYTES


@dataclass
class _Caller:
    accepted_at: float
    quiet_since: float  # since when it has been the caller's turn to speak
    own_greeting: bytes = field(default_factory=lambda: frames.greeting(os.urandom(frames.NONCE_BYTES)))
    received: bytes = b""


class Acceptor:
    """Shakes hands with many callers at once, and never blocks on one. While it is full, more wait in the backlog."""

    def __init__(self, listener: socket.socket, secret: str, selector: selectors.BaseSelector) -> None:
        self._listener = listener
        self._secret = secret
        self._selector = selector
        self._callers: dict[socket.socket, _Caller] = {}
        self._paused_until: float | None = None
        # A process has several ports, and needs most of its descriptors for other things.
        self._most = max(1, min(MOST_UNPROVED, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16))
        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ)

    @property
    def patience_s(self) -> float | None:
        """How soon `advance` is due even if nothing arrives."""
        return _TICK_S if self._callers or self._paused_until else None

    def advance(self, timeout_s: float | None) -> list[socket.socket]:
        """Returns the callers that have now proved the secret. Raises OSError once the listener has been shut down."""
        ready = {key.fileobj for key, _ in self._selector.select(timeout_s)}
        if self._listener.fileno() < 0:
            raise OSError(errno.EBADF, "the listener has been closed")
        proved = [sock for sock in list(self._callers) if sock in ready and self._hear(sock)]
        now = time.monotonic()
        for sock, caller in list(self._callers.items()):
            if now - caller.accepted_at > frames.HANDSHAKE_TIMEOUT_S:
                self._drop(sock)
        if self._listener in ready:
            self._accept_waiting(now)
        elif self._paused_until and now >= self._paused_until:
            self._paused_until = None
            self._selector.register(self._listener, selectors.EVENT_READ)
        return proved

    def close(self) -> None:
        """The listener stays open."""
        for sock in list(self._callers):
            self._drop(sock)
        self._selector.close()

    def _accept_waiting(self, now: float) -> None:
        # Only those that have had their chance to be heard make room, so not the ones that this call accepts.
        quiet = [sock for sock, caller in self._callers.items() if now - caller.quiet_since > _QUIET_S]
        if len(self._callers) >= self._most and not quiet:
            self._pause(now)
        for _ in range(self._most - len(self._callers) + len(quiet)):
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in _LISTENER_IS_CLOSED:
                    raise
                for sock in quiet:  # out of descriptors, say
                    self._drop(sock)
                self._pause(now)
                return
            if len(self._callers) >= self._most:
                self._drop(quiet.pop(0))
            self._greet(sock, now)

    def _pause(self, now: float) -> None:
        self._paused_until = now + _TICK_S
        self._selector.unregister(self._listener)

    def _greet(self, sock: socket.socket, now: float) -> None:
        # A member speaks first, so time in the backlog counts. That way a long backlog of idle callers is soon gone.
        caller = _Caller(accepted_at=now, quiet_since=now - _quiet_for_s(sock))
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(caller.own_greeting)
            self._selector.register(sock, selectors.EVENT_READ)
        except OSError:
            sock.close()
        else:
            self._callers[sock] = caller

    def _hear(self, sock: socket.socket) -> bool:
        """Whether the caller has now proved the secret. It is then no longer ours to watch."""
        caller = self._callers[sock]
        had_greeted = len(caller.received) >= frames.GREETING_BYTES
        try:
            more = sock.recv(_HANDSHAKE_BYTES - len(caller.received))  # what follows is its first message
            if not more:
                raise ConnectionError("the peer closed the connection")
            caller.received += more
            greeting = caller.received[: frames.GREETING_BYTES]
            if len(greeting) == frames.GREETING_BYTES and not had_greeted:
                frames.check_greeting(greeting)
                sock.sendall(frames.proof(self._secret, True, caller.own_greeting, greeting))
                caller.quiet_since = time.monotonic()
            if len(caller.received) < _HANDSHAKE_BYTES:
                return False
            proof = caller.received[frames.GREETING_BYTES :]
            frames.check_proof(proof, self._secret, True, caller.own_greeting, greeting)
        except BlockingIOError:
            return False
        except (OSError, frames.HandshakeRefused):
            self._drop(sock)
            return False
        self._forget(sock)
        sock.setblocking(True)
        return True

    def _forget(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)
        del self._callers[sock]

    def _drop(self, sock: socket.socket) -> None:
        self._forget(sock)
        sock.close()


def _quiet_for_s(sock: socket.socket) -> float:
    """Since its last byte arrived, or since it connected."""
    with suppress(OSError, struct.error):
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED_MS.size)
        return float(_LAST_DATA_RECEIVED_MS.unpack(info)[0] / 1000)
    return 0.0


def accept_members(listener: socket.socket, secret: str) -> Generator[socket.socket, None, None]:
    """Blocks until the next caller has proved the secret. Raises OSError once the listener has been shut down."""
    with closing(Acceptor(listener, secret, selectors.PollSelector())) as acceptor:
        while True:
            yield from acceptor.advance(acceptor.patience_s)
