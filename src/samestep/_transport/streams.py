"""A connection for asyncio: the agent and the coordinator use it."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec

from samestep._transport import frames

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
            await stream.shake_hands(secret, is_server=False)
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

    async def shake_hands(self, secret: str, is_server: bool) -> None:
        own = frames.greeting(os.urandom(frames.NONCE_BYTES))
        async with asyncio.timeout(frames.HANDSHAKE_TIMEOUT_S):
            self._writer.write(own)
            peer = await self._reader.readexactly(frames.GREETING_BYTES)
            frames.check_greeting(peer)
            self._writer.write(frames.proof(secret, is_server, own, peer))
            frames.check_proof(await self._reader.readexactly(frames.PROOF_BYTES), secret, is_server, own, peer)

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


async def listen(
    sock: socket.socket, secret: str, incoming: Any, serve: Callable[[Stream], Awaitable[None]]
) -> asyncio.Server:
    """Serves peers that prove the secret."""

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio does this only for sockets that it has made itself.
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream = Stream(reader, writer, incoming)
        with suppress(asyncio.CancelledError):  # asyncio would log a cancelled handler as an error
            try:
                await stream.shake_hands(secret, is_server=True)
            except PEER_FAULTS:
                pass
            else:
                await serve(stream)
        stream.close()

    return await asyncio.start_server(accept, sock=sock, backlog=4096)
