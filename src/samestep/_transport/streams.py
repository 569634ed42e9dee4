"""A connection for asyncio: the agent and the coordinator use it."""

import asyncio
import os
import selectors
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, suppress
from typing import Any

import msgspec

from samestep._transport import frames
from samestep._transport.acceptor import Acceptor

PEER_FAULTS = (OSError, EOFError, frames.HandshakeRefused, msgspec.DecodeError)


class Stream:
    """Sending never blocks or raises. A peer's loss shows as the end of `messages`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder = msgspec.msgpack.Decoder(incoming)

    @classmethod
    async def open(
        cls, address: tuple[str, int], secret: str, incoming: Any, timeout_s: float = frames.HANDSHAKE_TIMEOUT_S
    ) -> "Stream":
        async with asyncio.timeout(timeout_s):
            stream = cls(*await asyncio.open_connection(*address), incoming)
        try:
            await stream._shake_hands(secret)
        except BaseException:
            stream.close()
            raise
        return stream

    @property
    def own_host(self) -> str:
        return str(self._writer.get_extra_info("sockname")[0])

    @property
    def is_losing_packets(self) -> bool:
        """The peer's kernel answers however busy its processes are, so this tells a bad link from a slow peer."""
        with suppress(OSError):
            info = self._writer.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
            _state, _congestion, retransmits, probes = info
            return bool(retransmits or probes)
        return False

    async def _shake_hands(self, secret: str) -> None:
        own = frames.greeting(os.urandom(frames.NONCE_BYTES))
        async with asyncio.timeout(frames.HANDSHAKE_TIMEOUT_S):
            self._writer.write(own)
            peer = await self._reader.readexactly(frames.GREETING_BYTES)
            frames.check_greeting(peer)
            self._writer.write(frames.proof(secret, False, own, peer))
            frames.check_proof(await self._reader.readexactly(frames.PROOF_BYTES), secret, False, own, peer)

    def send(self, message: object) -> None:
        self.write(frames.encode(message))

    def write(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame)

    async def receive(self) -> Any:
        """None once the peer has left, or sent something that is not a message."""
        try:
            length = frames.body_length(await self._reader.readexactly(frames.LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(length))
        except PEER_FAULTS:
            return None

    async def messages(self) -> AsyncIterator[Any]:
        while (message := await self.receive()) is not None:
            yield message

    def close(self) -> None:
        self._writer.close()


class StreamServer:
    """Serves peers that prove the secret, each in a task of its own."""

    def __init__(
        self, sock: socket.socket, secret: str, incoming: Any, serve: Callable[[Stream], Awaitable[None]]
    ) -> None:
        self._socket = sock
        self._incoming = incoming
        self._serve = serve
        self._loop = asyncio.get_running_loop()
        self._selector = selectors.EpollSelector()  # the event loop can wait for that as for a socket
        self._acceptor = Acceptor(sock, secret, self._selector)
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop.add_reader(self._selector.fileno(), self._advance)

    def _advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        for sock in self._acceptor.advance(timeout_s=0):
            task = self._loop.create_task(self._serve_one(sock))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        patience_s = self._acceptor.patience_s
        self._timer = self._loop.call_later(patience_s, self._advance) if patience_s else None

    async def _serve_one(self, sock: socket.socket) -> None:
        with closing(Stream(*await asyncio.open_connection(sock=sock), self._incoming)) as stream:
            await self._serve(stream)

    def close(self) -> None:
        """Those that it is serving go on."""
        if self._socket.fileno() < 0:
            return
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._selector.fileno())
        self._acceptor.close()
        self._socket.close()


async def listen(
    sock: socket.socket, secret: str, incoming: Any, serve: Callable[[Stream], Awaitable[None]]
) -> StreamServer:
    return StreamServer(sock, secret, incoming, serve)
