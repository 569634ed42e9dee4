"""Messages that arrive once and in order, over any number of connections that come and go.

Each is sent on every path, and kept until the peer has acknowledged it. So the loss of a path costs no time at all, and
after an outage a new connection goes on at once, where TCP would wait out its backoff.
"""

from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from samestep._protocol.messages import Ack, Rewind, UnknownChannel
from samestep._transport import frames
from samestep._transport.streams import Stream


class Channel:
    """One end. Both ends count messages, and a new connection starts by repeating those not yet acknowledged."""

    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}  # by path
        self.received = 0
        self._unconfirmed: deque[bytes] = deque()
        self._confirmed = 0

    @property
    def is_flushed(self) -> bool:
        return not self._unconfirmed

    def send(self, message: object) -> None:
        self.write(frames.encode(message))

    def write(self, frame: bytes) -> None:
        self._unconfirmed.append(frame)
        for stream in self.streams.values():
            stream.write(frame)

    async def carry(self, path: int, stream: Stream) -> AsyncIterator[Any]:
        """Uses the stream for this path until it ends. Yields new messages, and the channel's own."""
        self.streams[path] = stream
        count = 0  # the number of the last message on this stream
        stream.write(b"".join([frames.encode(Rewind(self._confirmed)), *self._unconfirmed]))
        try:
            async for message in stream.messages():
                if isinstance(message, Rewind):
                    count = message.sent
                elif isinstance(message, Ack):
                    while self._confirmed < message.received and self._unconfirmed:
                        self._unconfirmed.popleft()
                        self._confirmed += 1
                elif not isinstance(message, UnknownChannel):
                    count += 1
                    if count <= self.received:
                        continue
                    self.received = count
                yield message
        finally:
            if self.streams.get(path) is stream:
                del self.streams[path]

    def close(self) -> None:
        for stream in self.streams.values():
            stream.close()
