"""An agent's connection to one coordinator, over every path that leads there."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from samestep._protocol import messages as m
from samestep._protocol.clock import FromClock, ToClock
from samestep._protocol.cluster import Endpoint, Pace
from samestep._transport.channel import Channel
from samestep._transport.streams import PEER_FAULTS, Stream

_log = logging.getLogger(__name__)

DIAL_S = 0.5
_REDIAL_S = 0.2
_UNUSED_PATH_REDIAL_S = 2.0
_INCOMING = m.ToAgent | ToClock | m.Rewind | m.Ack | m.UnknownChannel


class Uplink:
    """Keeps a `Channel` connected on each network path, and calls `on_connected` at the coordinator's first answer.

    A path that has gone quiet is dialled again, because TCP's backoff would make a short outage look like a long one.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        secret: str,
        pace: Pace,
        obey: Callable[[m.ToAgent | ToClock], None],
        on_connected: Callable[[], None],
    ) -> None:
        self._endpoint = endpoint
        self._secret = secret
        self._pace = pace
        self._obey = obey
        self._on_connected = on_connected
        self._name = secrets.token_hex(8)
        self._channel = Channel()
        self._heard_at: dict[int, float] = {}  # by path
        self._hosts: dict[int, str] = {}  # by path: this node's own address
        self.heard_at = time.monotonic()  # on any path
        self._first_answer_at = self.heard_at
        self._has_lost_packets = False  # on the first path, since it was last heard on
        self._receivers: dict[Stream, asyncio.Task[None]] = {}
        self._diallers = [
            asyncio.create_task(self._keep_connected(path)) for path, host in enumerate(endpoint.hosts) if host
        ]
        self.is_dropped = False  # the coordinator has given up on this node
        self.is_refused = False  # nothing listens there any more
        self.failure: BaseException | None = None

    @property
    def has_answered(self) -> bool:
        return bool(self._heard_at)

    @property
    def is_up(self) -> bool:
        return any(self.hosts())

    def hosts(self) -> tuple[str, ...]:
        return tuple(self._hosts[path] if self._is_live(path) else "" for path in range(len(self._endpoint.hosts)))

    def _is_live(self, path: int) -> bool:
        silent_s = time.monotonic() - self._heard_at.get(path, float("-inf"))
        return silent_s < self._pace.quiet_s and path in self._channel.streams

    def send(self, message: m.FromAgent | FromClock) -> None:
        self._channel.send(message)

    def send_heartbeat(self, activities: tuple[m.WorkerActivity, ...]) -> None:
        now = time.monotonic()
        streams = self._channel.streams
        self._has_lost_packets |= 0 in streams and streams[0].is_losing_packets
        best = max(streams, key=lambda path: self._heard_at.get(path, 0.0), default=None)
        # A path that is still being dialled for the first time is not down.
        is_settled = len(self._heard_at) == len(self._diallers) or now - self._first_answer_at > 2 * self._pace.quiet_s
        heartbeat = m.Heartbeat(activities, self.hosts() if is_settled else ())
        for path, stream in streams.items():
            stream.send(m.Ack(self._channel.received, heartbeat if path == best else None))

    def close(self) -> None:
        for stream in self._channel.streams.values():
            stream.send(m.Ack(self._channel.received))
        for task in [*self._diallers, *self._receivers.values()]:
            task.cancel()
        for stream in self._receivers:
            stream.close()

    async def _keep_connected(self, path: int) -> None:
        while True:
            if not self._is_live(path):
                await self._dial(path)
            await asyncio.sleep(_UNUSED_PATH_REDIAL_S if self.is_up and path not in self._heard_at else _REDIAL_S)

    async def _dial(self, path: int) -> None:
        address = self._endpoint.hosts[path], self._endpoint.port
        try:
            async with asyncio.timeout(DIAL_S + self._pace.quiet_s):
                stream = await Stream.open(address, self._secret, _INCOMING, DIAL_S)
        except PEER_FAULTS as error:
            if path == 0 or path in self._heard_at:
                self.is_refused = isinstance(error, ConnectionRefusedError)
            return
        _log.debug("connected to the coordinator at %s on path %d", address, path)
        stream.send(m.Attach(self._name, path, is_new=not self.has_answered))
        answered = asyncio.Event()
        self._receivers[stream] = asyncio.create_task(self._receive(path, stream, answered))
        with suppress(TimeoutError):
            async with asyncio.timeout(self._pace.quiet_s):
                await answered.wait()

    async def _receive(self, path: int, stream: Stream, answered: asyncio.Event) -> None:
        """Only the coordinator closes a connection that a newer one has replaced: it takes our close for our death."""
        own_host = stream.own_host
        try:
            async for message in self._channel.carry(path, stream):
                if isinstance(message, m.UnknownChannel):
                    self.is_dropped = True
                    return
                self._on_heard(path, own_host)
                answered.set()
                if not isinstance(message, m.Rewind | m.Ack):
                    self._obey(message)
        except Exception as error:
            self.failure = error
        finally:
            answered.set()
            stream.close()
            del self._receivers[stream]

    def _on_heard(self, path: int, own_host: str) -> None:
        now = time.monotonic()
        silent_s = now - self._heard_at.get(path, now)
        is_first = not self.has_answered
        self.heard_at = now
        self._heard_at[path] = now
        self._hosts[path] = own_host
        self.is_refused = False
        if is_first:
            self._first_answer_at = now
            self._on_connected()
        if path == 0:
            if silent_s > self._pace.quiet_s and self._has_lost_packets:
                self.send(m.Outage(silent_s))
            self._has_lost_packets = False
