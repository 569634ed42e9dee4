"""Finds the job's coordinator, or becomes it: when a node starts, and whenever it has lost the one it had."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from samestep._agent.cluster.etcd_leases import EtcdLeases
from samestep._agent.cluster.leader_endpoint import LeaderEndpoint
from samestep._agent.cluster.leases import DirectoryLeases, Leases, ServerLeases
from samestep._agent.cluster.rendezvous import Rendezvous
from samestep._coordinator.core.election import Candidacy
from samestep._coordinator.core.job import Takeover
from samestep._coordinator.recording import say
from samestep._protocol.cluster import Endpoint, Leader, Lease
from samestep._protocol.errors import SamestepError
from samestep._protocol.messages import Layout
from samestep._rundir.run_directory import RUNS, RunDirectory
from samestep._transport.addresses import name_address
from samestep._transport.frames import HandshakeRefused
from samestep._transport.streams import PEER_FAULTS
from samestep._transport.threads import in_thread

_log = logging.getLogger(__name__)

POLL_S = 0.2
_WARN_AFTER_S = 3.0
_LEASES_LOST_AFTER_S = 30.0
_SERVER_RETRY_S = 1.0


class JobAlreadyFinished(Exception):
    """Kubernetes may start a pod after its job has finished. That must neither fail nor train again."""


async def check_unfinished(rendezvous: Rendezvous) -> None:
    if rendezvous.scheduler and rendezvous.scheduler.lease:
        with suppress(OSError):
            lease = await in_thread(ServerLeases(rendezvous.scheduler.lease).read)
            if lease and lease.status == 0:
                raise JobAlreadyFinished


class LeaderSearch:
    """Reads the job's lease to find the leader, and claims the next term when `Candidacy` allows it.

    The lease is in etcd or Kubernetes if the job has one of those, and otherwise in the run directory. A claim is a
    compare-and-set, so at most one node wins each term.
    """

    def __init__(self, leader_endpoint: LeaderEndpoint, rendezvous: Rendezvous, run: RunDirectory | None) -> None:
        self._leader_endpoint = leader_endpoint
        self._rendezvous = rendezvous
        self.run = run
        entry = rendezvous.scheduler and rendezvous.scheduler.lease
        self._server = ServerLeases(entry) if entry else None
        if rendezvous.etcd:
            self._server = EtcdLeases(rendezvous.etcd, leader_endpoint.settings.run_id)
        self.candidacy = Candidacy()

    @property
    def _leases(self) -> Leases | None:
        return self._server or (DirectoryLeases(self.run.leases) if self.run else None)

    async def _read(self) -> Lease | None:
        async with asyncio.timeout(_LEASES_LOST_AFTER_S):
            return await in_thread(self._leases.read) if self._leases else None

    def _claim_run_directory(self, run_name: str | None) -> RunDirectory:
        """With no --run-dir, all nodes take the name that the first chose. It is shared if the working directory is."""
        if self.run is None:
            self.run = RunDirectory(RUNS.absolute() / Path(run_name).name) if run_name else RunDirectory.new()
            self.run.claim(is_shared=True)
        return self.run

    async def first(self) -> Leader:
        """Waits for the leader of a node that has just started, which may be this node."""
        began = time.monotonic()
        has_warned = False
        where, cure = self._describe_meeting()
        patience_s = self._rendezvous.patience_s
        while True:
            wait_s = POLL_S
            try:
                leader = await self._look_first()
                if leader:
                    self._claim_run_directory(leader.run_name)
                    return leader
                trouble = (
                    "the node there has no coordinator" if self._rendezvous.has_node else "no coordinator is there"
                )
            except HandshakeRefused as error:
                raise SamestepError(f"can't join the job at {where}: {error}") from None
            except PEER_FAULTS as error:
                trouble = getattr(error, "strerror", None) or str(error) or "no answer"
                wait_s = _SERVER_RETRY_S if self._server else wait_s
            if time.monotonic() - began > patience_s:
                raise SamestepError(f"can't reach {where} ({trouble}); {cure}")
            if time.monotonic() - began > _WARN_AFTER_S and not has_warned:
                has_warned = True
                say(f"can't reach {where} yet ({trouble}); trying for {patience_s:g} s")
            await asyncio.sleep(wait_s)

    def _describe_meeting(self) -> tuple[str, str]:
        """Where the job is looked for, and what to do if it is not there."""
        match self._rendezvous.meets_at:
            case "kubernetes" if self._server:
                return self._server.name, "check the pod's Role, and that pods reach the API server and each other"
            case "etcd" if self._server:
                return self._server.name, "check --rdzv-endpoint, and the protocol and certificates in --rdzv-conf"
            case "directory" if self.run:
                return f"the job in {self.run.path}", "give --run-dir a directory that all nodes share"
        return name_address(self._rendezvous.endpoint), "check --rdzv-endpoint, and that its node runs"

    async def _look_first(self) -> Leader | None:
        lease = await self._read()
        if lease and lease.status is None:
            if self.candidacy.may_claim(lease, time.monotonic(), is_member=False, is_leader_gone=False):
                return await self._claim(lease, orphaned_s=0.0, is_gone=False)
            if not self.candidacy.saw_renewal:  # it may be a dead job's, and its port another's by now
                return None
            return await self._ask_endpoint(lease.leader.endpoint)
        if lease and lease.status == 0 and self._rendezvous.meets_at == "kubernetes":
            raise JobAlreadyFinished
        may_be_first = (
            self._leader_endpoint.is_rendezvous_host if self._rendezvous.has_node else self._rendezvous.may_host
        )
        if may_be_first:
            return await self._claim(lease, orphaned_s=0.0, is_gone=False)
        return await self._leader_endpoint.ask(self._rendezvous.endpoint) if self._rendezvous.has_node else None

    async def _ask_endpoint(self, endpoint: Endpoint) -> Leader | None:
        *others, last = filter(None, endpoint.hosts)
        for host in others:
            with suppress(OSError, EOFError):
                return await self._leader_endpoint.ask((host, endpoint.port))
        return await self._leader_endpoint.ask((last, endpoint.port))

    async def _claim(self, before: Lease | None, orphaned_s: float, is_gone: bool) -> Leader | None:
        leader_endpoint = self._leader_endpoint
        leader_endpoint.choose_hosts(self._rendezvous)
        unfinished = before if before and before.status is None else None
        run = self.run
        if run is None:
            run = RunDirectory(RUNS.absolute() / unfinished.leader.run_name) if unfinished else RunDirectory.new()
        job = unfinished.leader.job if unfinished else secrets.token_hex(8)
        leader = Leader(job, before.leader.term + 1 if before else 0, leader_endpoint.endpoint, run.path.name)
        if not self._server:
            self._claim_run_directory(leader.run_name)
        assert self._leases
        lease = await in_thread(partial(self._leases.claim, Lease(leader)))
        if lease is None:
            _log.info("another node won the election for term %d", leader.term)
            return None
        _log.info("won the election for term %d, after %.1f s with no leader", leader.term, orphaned_s)
        takeover = None
        if lease.job_record:
            takeover = Takeover(lease.job_record, len(lease.job_record.placement), orphaned_s, is_gone)
        leader_endpoint.lead(leader, self._claim_run_directory(leader.run_name), self._leases, takeover)
        return leader

    async def next(self, lost: Leader, layout: Layout | None, orphaned_s: float, is_gone: bool) -> Leader | int | None:
        """Looks once for a successor to `lost`. Returns the job's exit status if it has ended."""
        with suppress(OSError):
            lease = await self._read()
            if lease and lease.leader.job != lost.job and lease.leader.term > lost.term:
                return lease.leader  # the job has been started anew, and we can be a spare
            if lease and lease.leader.job == lost.job:
                if lease.status is not None:
                    return lease.status
                if lease.leader.term > lost.term:
                    return lease.leader
                if self.candidacy.may_claim(lease, time.monotonic(), layout is not None, is_gone):
                    return await self._claim(lease, orphaned_s, is_gone)
                return None
            if layout is None and self._rendezvous.has_node:
                # The job had not started, so any first coordinator will do.
                with suppress(*PEER_FAULTS):
                    return await self._leader_endpoint.ask(self._rendezvous.endpoint)
            if layout and (is_gone or orphaned_s > self._leader_endpoint.pace.silent_s):
                return await self._find_successor(lost, layout, orphaned_s)
        if layout and orphaned_s > _LEASES_LOST_AFTER_S:
            return await self._find_successor(lost, layout, orphaned_s)
        return None

    async def _find_successor(self, lost: Leader, layout: Layout, orphaned_s: float) -> Leader | None:
        """With no election, the first successor that lives leads. Two might, so all that it may do is save the step."""
        leader_endpoint = self._leader_endpoint
        for successor in layout.successors:
            if successor.port == leader_endpoint.port and set(successor.hosts) & set(leader_endpoint.hosts) - {""}:
                _log.info("no lease can be read, so this node leads as the first living successor")
                leader = Leader(lost.job, lost.term + 1, leader_endpoint.endpoint, lost.run_name)
                takeover = Takeover(None, layout.nodes, orphaned_s)
                leader_endpoint.lead(leader, self._claim_run_directory(None), None, takeover)
                return leader
            with suppress(*PEER_FAULTS):
                found = await self._ask_endpoint(successor)
                return found if found and found.term > lost.term else None
        return None
