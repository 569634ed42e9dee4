"""Feeds the core with messages from agents and commands, and carries out its effects."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from samestep._coordinator.clocks import Clocks
from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.effects import Broadcast, Drop, Effect, Persist, Record, Reply, Say, Send
from samestep._coordinator.recording import EventRecorder, say
from samestep._coordinator.trace import DecisionTrace
from samestep._protocol import messages as m
from samestep._protocol.clock import AskClock, FromClock, ToClock
from samestep._transport import frames
from samestep._transport.channel import Channel
from samestep._transport.streams import Stream

_log = logging.getLogger(__name__)

DEPARTED_AFTER_S = 600.0
INBOUND_MESSAGES = m.FromAgent | m.Request | m.AskLeader | m.Attach | m.Rewind | m.Ack | FromClock | AskClock


@dataclass(eq=False)
class _AgentChannel:
    name: str
    channel: Channel = field(default_factory=Channel)
    node: str | None = None  # the agent's id, once it has joined
    closed_at: float = field(default_factory=time.monotonic)  # when a connection of it last ended


class CoordinatorServer:
    """The coordinator of one term. It gives the core one input at a time, and carries out the effects in their order.

    If the core raises, the server closes and keeps the error in `failure`.
    """

    def __init__(self, core: Coordinator, recorder: EventRecorder, persist: Callable[[], None], page: str = "") -> None:
        self.core = core
        self._recorder = recorder
        self._persist = persist
        self._trace = DecisionTrace(core.job)
        self._channels: dict[str, _AgentChannel] = {}  # by name
        self._agents: dict[str, _AgentChannel] = {}  # by node
        self._clients: dict[int, Stream] = {}
        self._numbers = itertools.count()
        self._is_closed = False
        self.failure: Exception | None = None
        self._page = page  # the status page's URL
        self.clocks = Clocks(core.job, recorder, self._send)
        self._ticking = asyncio.create_task(self._tick())

    @property
    def is_flushed(self) -> bool:
        return all(agent.channel.is_flushed or not agent.channel.streams for agent in self._agents.values())

    def close(self) -> None:
        self._is_closed = True
        self._ticking.cancel()
        self.clocks.close()
        for agent in self._channels.values():
            agent.channel.close()
        for client in self._clients.values():
            client.close()

    def on_persisted(self, version: int) -> None:
        self._decide(self.core.on_persisted, version)

    def on_probed(self, trouble: str) -> None:
        self._decide(self.core.on_probed, trouble)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self.core.job.membership.pace.heartbeat_s)
            self._decide(self.core.tick)
            self.forget_departed(time.monotonic())

    def forget_departed(self, now: float) -> None:
        """Drops the channels of agents that were refused or dismissed, once they have had time to hear that."""
        members = self.core.job.membership.nodes
        if len(self._channels) <= len(members):
            return
        for agent in list(self._channels.values()):
            if agent.node not in members and not agent.channel.streams and now - agent.closed_at > DEPARTED_AFTER_S:
                del self._channels[agent.name]
                if agent.node and self._agents.get(agent.node) is agent:
                    del self._agents[agent.node]

    async def serve_client(self, stream: Stream, request: m.Request) -> None:
        number = next(self._numbers)
        self._clients[number] = stream
        self._trace.on_request(number, request)
        try:
            self._decide(self.core.from_client, number, request)
            await stream.receive()
        finally:
            del self._clients[number]

    async def serve_agent(self, stream: Stream, attach: m.Attach) -> None:
        if attach.line not in self._channels and not attach.is_new:
            stream.send(m.UnknownChannel())
            await stream.receive()
            return
        agent = self._channels.setdefault(attach.line, _AgentChannel(attach.line))
        replaced = agent.channel.streams.get(attach.path)
        if replaced:
            replaced.close()
        async for message in agent.channel.carry(attach.path, stream):
            if self._channels.get(agent.name) is not agent:
                return
            if isinstance(message, m.Ack):
                stream.send(m.Ack(agent.channel.received))
                message = message.heartbeat
            elif isinstance(message, m.Join):
                agent.node = message.id
                self._agents[message.id] = agent
            if agent.node and isinstance(message, m.FromAgent):
                self._trace.on_agent_message(agent.node, message)
                self._decide(self.core.from_agent, agent.node, message)
            elif agent.node and isinstance(message, FromClock) and not self._is_closed:
                self.clocks.hear(agent.node, message)
        agent.closed_at = time.monotonic()
        if agent.node and not agent.channel.streams and self._agents.get(agent.node) is agent:
            _log.debug("agent %s has closed its last connection", agent.node)
            self.core.on_closed(agent.node, time.monotonic())

    def _send(self, node: str, message: m.ToAgent | ToClock) -> None:
        agent = self._agents.get(node)
        if agent:
            agent.channel.send(message)

    def _decide(self, decision: Callable[..., list[Effect]], *arguments: object) -> None:
        if self._is_closed:
            return
        try:
            effects = decision(*arguments, time.monotonic())
        except Exception as error:
            _log.debug("the core raised", exc_info=True)
            self.failure = error
            self.close()  # with a broken core the job could only hang
            return
        self._trace.on_decided(effects)
        self.clocks.record_silent_faults()
        self._carry_out(effects)

    def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Send(node, message):
                    self._send(node, message)
                case Broadcast(nodes, message):
                    frame = frames.encode(message)
                    for agent in filter(None, map(self._agents.get, nodes)):
                        agent.channel.write(frame)
                case Reply(client, answer) if client in self._clients:
                    if isinstance(answer, m.Status):
                        answer = structs.replace(answer, page=self._page, time=self._recorder.now())
                    self._clients[client].send(answer)
                case Say(text):
                    say(text)
                case Record(event):
                    self._recorder.record(event)
                case Drop(node) if node in self._agents:
                    dropped = self._agents.pop(node)
                    del self._channels[dropped.name]
                    dropped.channel.close()
                case Persist():
                    self._persist()
