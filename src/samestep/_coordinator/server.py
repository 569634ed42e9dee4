"""Feeds the core with messages from agents and commands, and carries out its effects."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from samestep._coordinator.clocks import Clocks
from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.effects import Broadcast, Drop, Effect, Persist, Record, Reply, Say, Send
from samestep._coordinator.recording import EventRecorder, say
from samestep._protocol import messages as m
from samestep._protocol.clock import AskClock, FromClock, ToClock
from samestep._transport import frames
from samestep._transport.channel import Channel
from samestep._transport.streams import Stream

AT_THE_ENDPOINT = m.FromAgent | m.Request | m.AskLeader | m.Attach | m.Rewind | m.Ack | FromClock | AskClock


@dataclass(eq=False)
class _Agent:
    name: str  # of its line
    line: Channel = field(default_factory=Channel)
    node: str | None = None


class Server:
    def __init__(self, core: Coordinator, recorder: EventRecorder, persist: Callable[[], None]) -> None:
        self.core, self._recorder, self._persist = core, recorder, persist
        self._lines: dict[str, _Agent] = {}
        self._agents: dict[str, _Agent] = {}  # by node
        self._clients: dict[int, Stream] = {}
        self._numbers = itertools.count()
        self._is_closed = False
        self.failure: Exception | None = None
        self.page = ""  # its URL
        self.clocks = Clocks(core.job, recorder, self._send)
        self._ticking = asyncio.create_task(self._tick())

    @property
    def is_flushed(self) -> bool:
        return all(agent.line.is_flushed or not agent.line.streams for agent in self._agents.values())

    def close(self) -> None:
        self._is_closed = True
        self._ticking.cancel()
        self.clocks.close()
        for agent in self._lines.values():
            agent.line.close()
        for client in self._clients.values():
            client.close()

    def on_persisted(self, version: int) -> None:
        self._decide(self.core.on_persisted, version)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self.core.job.membership.pace.heartbeat_s)
            self._decide(self.core.tick)

    async def serve_client(self, stream: Stream, request: m.Request) -> None:
        self._clients[number := next(self._numbers)] = stream
        try:
            self._decide(self.core.from_client, number, request)
            await stream.receive()
        finally:
            del self._clients[number]

    async def serve_agent(self, stream: Stream, attach: m.Attach) -> None:
        if attach.line not in self._lines and not attach.is_new:
            stream.send(m.UnknownChannel())
            await stream.receive()
            return
        agent = self._lines.setdefault(attach.line, _Agent(attach.line))
        if replaced := agent.line.streams.get(attach.path):
            replaced.close()
        async for message in agent.line.carry(attach.path, stream):
            if self._lines.get(agent.name) is not agent:
                return
            if isinstance(message, m.Ack):
                stream.send(m.Ack(agent.line.received))
                message = message.heartbeat
            elif isinstance(message, m.Join):
                agent.node, self._agents[message.id] = message.id, agent
            if agent.node and isinstance(message, m.FromAgent):
                self._decide(self.core.from_agent, agent.node, message)
            elif agent.node and isinstance(message, FromClock) and not self._is_closed:
                self.clocks.hear(agent.node, message)
        if agent.node and not agent.line.streams and self._agents.get(agent.node) is agent:
            self.core.on_closed(agent.node, time.monotonic())

    def _send(self, node: str, message: m.ToAgent | ToClock) -> None:
        if agent := self._agents.get(node):
            agent.line.send(message)

    def _decide(self, decision: Callable[..., list[Effect]], *arguments: object) -> None:
        if self._is_closed:
            return
        try:
            effects = decision(*arguments, time.monotonic())
        except Exception as error:
            self.failure = error
            self.close()  # with a broken core the job could only hang
            return
        self.clocks.record_onsets()
        for effect in effects:
            match effect:
                case Send(node, message):
                    self._send(node, message)
                case Broadcast(nodes, message):
                    frame = frames.encode(message)
                    for agent in filter(None, map(self._agents.get, nodes)):
                        agent.line.write(frame)
                case Reply(client, answer) if client in self._clients:
                    is_status = isinstance(answer, m.Status)
                    self._clients[client].send(structs.replace(answer, page=self.page) if is_status else answer)
                case Say(text):
                    say(text)
                case Record(event):
                    self._recorder.record(event)
                case Drop(node) if dropped := self._agents.pop(node, None):
                    del self._lines[dropped.name]
                    dropped.line.close()
                case Persist():
                    self._persist()
