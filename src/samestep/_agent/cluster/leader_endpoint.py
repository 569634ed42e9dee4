"""The port on which a node says who leads the job, and serves as the coordinator while it leads."""

import asyncio
import logging
import secrets
import time
from contextlib import closing

from samestep._agent.cluster.leases import Leases
from samestep._agent.cluster.rendezvous import Rendezvous
from samestep._agent.cluster.term import Term
from samestep._agent.schedulers.base import agent_id
from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.job import Takeover
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.server import INBOUND_MESSAGES
from samestep._protocol import messages as m
from samestep._protocol.clock import AskClock
from samestep._protocol.cluster import Address, Endpoint, Leader, Pace, merge_hosts
from samestep._protocol.settings import History, JobSettings
from samestep._rundir.run_directory import Contact, RunDirectory
from samestep._transport import addresses, streams
from samestep._transport.streams import Stream

_log = logging.getLogger(__name__)

_ASK_S = 3.0


def _known_from(takeover: Takeover | None) -> History | None:
    """What the lease has of a job whose coordinator has just been lost. A job that starts can wait for its log."""
    if takeover is None or takeover.job_record is None or not takeover.orphaned_s:
        return None
    record = takeover.job_record
    return History(record.step, record.incidents, record.exactness)


class LeaderEndpoint:
    """Every node has one, since any may be elected. It stays open through all changes of leader."""

    def __init__(self, settings: JobSettings, secret: str, rendezvous: Rendezvous | None) -> None:
        self.settings = settings
        self.secret = secret
        self.id = secrets.token_hex(8)
        if rendezvous and rendezvous.scheduler:
            self.id = agent_id(self.id, rendezvous.scheduler.location)
        self.pace = Pace(settings.most_nodes, settings.hang_timeout_s)
        rendezvous_socket = rendezvous.bind_endpoint() if rendezvous else None
        self.is_rendezvous_host = rendezvous_socket is not None
        self.listen_on = rendezvous.listen_on if rendezvous else addresses.LOOPBACK
        self._socket = rendezvous_socket or addresses.bind(self.listen_on)
        self.port = addresses.port_of(self._socket)
        self.hosts: tuple[str, ...] = () if rendezvous else (addresses.LOOPBACK,)  # by path
        self._leader: Leader | None = None  # whom this node follows
        self.own_term: Term | None = None  # this node's own term as the coordinator, which may be over

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.hosts, self.port)

    @property
    def active_term(self) -> Term | None:
        """None unless this node is the coordinator."""
        return self.own_term if self.own_term and not self.own_term.is_over else None

    def learn_hosts(self, hosts: tuple[str, ...]) -> None:
        """Takes the addresses from which this node reaches the coordinator, by path."""
        self.hosts = merge_hosts(hosts, self.hosts)

    def choose_hosts(self, rendezvous: Rendezvous) -> None:
        """A node that has never reached a coordinator must choose its own addresses before it can lead."""
        self.hosts = self.hosts or rendezvous.own_hosts()

    def on_leader_reached(self, leader: Leader) -> None:
        self._leader = leader

    def on_leader_lost(self) -> None:
        if self._leader:
            _log.info("lost the coordinator of term %d", self._leader.term)
        self._leader = None
        self.own_term = None

    async def open(self) -> None:
        self._listener = await streams.listen(self._socket, self.secret, INBOUND_MESSAGES, self._serve)

    async def close(self) -> None:
        if self.own_term:
            await self.own_term.close()
        self._listener.close()

    def lead(self, leader: Leader, run: RunDirectory, leases: Leases | None, takeover: Takeover | None) -> None:
        _log.info("this node is the coordinator for term %d", leader.term)
        is_resumed = run.has_events()
        membership = Membership(self.settings, leader.term, self.id, secrets.randbits(48), time.monotonic(), is_resumed)
        self.own_term = Term(leader, Coordinator(membership, run.history(_known_from(takeover)), takeover), run, leases)
        self._leader = leader
        try:
            run.publish(self.contact(leader))
        except OSError:
            if takeover is None:
                raise  # else training goes on, although commands can't find the job

    def contact(self, leader: Leader) -> Contact:
        return Contact(leader.endpoint, self.secret, has_successors=self.settings.most_nodes > 1)

    async def ask(self, address: Address) -> Leader | None:
        """Returns the leader that the node there follows."""
        async with asyncio.timeout(_ASK_S):
            with closing(await Stream.open(address, self.secret, m.LeaderInfo, _ASK_S / 3)) as stream:
                stream.send(m.AskLeader())
                info: m.LeaderInfo | None = await stream.receive()
        return info.leader if info else None

    async def _serve(self, stream: Stream) -> None:
        first = await stream.receive()
        term = self.active_term
        if isinstance(first, m.AskLeader):
            stream.send(m.LeaderInfo(self._leader))
        elif term is None:
            return  # only the coordinator answers the rest
        elif isinstance(first, m.Attach):
            await term.server.serve_agent(stream, first)
        elif isinstance(first, AskClock):
            stream.send(term.server.clocks.answer())
            await stream.receive()
        elif isinstance(first, m.Request):
            await term.server.serve_client(stream, first)
