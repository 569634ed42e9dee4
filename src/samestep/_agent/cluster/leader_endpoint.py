"""A node's endpoint, behind which it may be the coordinator."""

import asyncio
import secrets
import time
from contextlib import closing

from samestep._agent.cluster.leases import Leases
from samestep._agent.cluster.rendezvous import Rendezvous
from samestep._agent.cluster.term import Term
from samestep._agent.schedulers.base import agent_id
from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.job import Succession
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.server import AT_THE_ENDPOINT
from samestep._protocol import messages as m
from samestep._protocol.clock import AskClock
from samestep._protocol.cluster import Address, Endpoint, Leader, Pace
from samestep._protocol.settings import JobSettings
from samestep._rundir.run_directory import Contact, RunDirectory
from samestep._transport import addresses, streams
from samestep._transport.streams import Stream

_ASK_S = 3.0


class LeaderEndpoint:
    def __init__(self, settings: JobSettings, secret: str, rendezvous: Rendezvous | None) -> None:
        self.settings, self.secret, self.id = settings, secret, secrets.token_hex(8)
        if rendezvous and rendezvous.scheduler:
            self.id = agent_id(self.id, rendezvous.scheduler.place)
        self.pace = Pace(settings.most_nodes, settings.hang_timeout_s)
        endpoint = rendezvous.bind_endpoint() if rendezvous else None
        self.is_endpoint = endpoint is not None
        self.listen_on = rendezvous.listen_on if rendezvous else addresses.LOOPBACK
        self._socket = endpoint or addresses.bind(self.listen_on)
        self.port = addresses.port_of(self._socket)
        self.hosts: tuple[str, ...] = () if rendezvous else (addresses.LOOPBACK,)  # by path
        self.leader: Leader | None = None  # whom this node follows
        self.reign: Term | None = None

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.hosts, self.port)

    async def open(self) -> None:
        self._listener = await streams.listen(self._socket, self.secret, AT_THE_ENDPOINT, self._serve)

    async def close(self) -> None:
        if self.reign:
            await self.reign.close()
        self._listener.close()

    def lead(self, leader: Leader, run: RunDirectory, leases: Leases | None, succession: Succession | None) -> None:
        membership = Membership(self.settings, leader.term, self.id, secrets.randbits(48), time.monotonic())
        membership.is_resumed = bool(run.events())
        self.reign = Term(leader, Coordinator(membership, run.history(), succession), run, leases)
        self.leader = leader
        run.publish(self.contact(leader))

    def contact(self, leader: Leader) -> Contact:
        return Contact(leader.endpoint, self.secret, has_successors=self.settings.most_nodes > 1)

    async def ask(self, address: Address) -> Leader | None:
        """Whom the node there follows."""
        async with asyncio.timeout(_ASK_S):
            with closing(await Stream.open(address, self.secret, m.LeaderInfo, _ASK_S / 3)) as stream:
                stream.send(m.AskLeader())
                led: m.LeaderInfo | None = await stream.receive()
        return led.leader if led else None

    async def _serve(self, stream: Stream) -> None:
        first = await stream.receive()
        server = self.reign.server if self.reign and not self.reign.is_over else None
        if isinstance(first, m.AskLeader):
            stream.send(m.LeaderInfo(self.leader))
        elif server and isinstance(first, m.Attach):
            await server.serve_agent(stream, first)
        elif server and isinstance(first, AskClock):
            stream.send(server.clocks.answer())
            await stream.receive()
        elif server and isinstance(first, m.Request):
            await server.serve_client(stream, first)
