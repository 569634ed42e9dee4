"""Carries notices between a node and the cluster's scheduler."""

import asyncio
from collections.abc import Callable
from functools import partial

from samestep._agent.cluster.leader_endpoint import LeaderEndpoint
from samestep._agent.schedulers.base import Scheduler
from samestep._coordinator.core import departures
from samestep._coordinator.recording import say
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.messages import Reclaimed
from samestep._transport.threads import in_thread

_DOMAIN_TIMEOUT_S = 10.0
_RELEASE_TIMEOUT_S = 10.0
_EVICTED = Reclaimed("is losing its pod", is_for_good=True)


async def ask_for_domain(scheduler: Scheduler) -> str:
    try:
        async with asyncio.timeout(_DOMAIN_TIMEOUT_S):
            return await in_thread(scheduler.find_domain)
    except OSError as error:
        say(f"warning: {str(error) or 'the scheduler does not answer'}; node {scheduler.node} joins with no domain")
        return ""


class SchedulerBridge:
    """Tells the coordinator when the scheduler wants this node back, and the scheduler when this node is bad.

    While this node leads, it also has the scheduler reconcile the job's nodes, in a thread so that nothing waits.
    """

    def __init__(
        self, scheduler: Scheduler, leader_endpoint: LeaderEndpoint, report: Callable[[Reclaimed], None]
    ) -> None:
        self._scheduler = scheduler
        self._leader_endpoint = leader_endpoint
        self._report = report
        self._notice: Reclaimed | None = None  # None while the scheduler leaves the node to the job
        self._is_signalled = False
        self._reconciling: asyncio.Future[dict[str, Reclaimed]] | None = None

    async def run(self) -> None:
        await asyncio.gather(self._scheduler.watch(self._on_change), self._keep_reconciling())

    def on_new_coordinator(self) -> None:
        if self._notice:
            self._report(self._notice)

    def remember(self, notice: Reclaimed) -> None:
        """Keeps a notice, so that the next coordinator gets it too."""
        self._notice = notice if notice.cause else None

    def on_verdict(self, verdict: HealthVerdict) -> None:
        if verdict.action == Action.LEAVE:
            self._scheduler.on_bad_node(verdict.reason)

    def on_signal(self) -> None:
        """A pod's ranks may wait through its grace period, since another pod can come meanwhile."""
        if self._scheduler.restarts_agents and not self._notice:
            self._on_change(_EVICTED)
        self._is_signalled = True

    def _on_change(self, notice: Reclaimed) -> None:
        if self._is_signalled:
            return
        before = self._notice
        self.remember(notice)
        if self._notice != before:
            self._report(notice)

    async def _keep_reconciling(self) -> None:
        while True:
            await asyncio.sleep(self._scheduler.reconcile_every_s)
            term = self._leader_endpoint.active_term
            if term:
                job = term.server.core.job
                self._reconciling = in_thread(partial(self._scheduler.reconcile, departures.census(job)))
                notices = await asyncio.shield(self._reconciling)
                for agent, notice in notices.items():
                    departures.pass_on(job, agent, notice)

    async def release_nodes(self) -> None:
        term = self._leader_endpoint.own_term
        if term and term.server.core.job.ended:
            try:
                async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                    if self._reconciling:
                        await self._reconciling
                    await in_thread(partial(self._scheduler.release_nodes, departures.census(term.server.core.job)))
            except OSError as error:
                say(f"warning: {str(error) or 'the scheduler does not answer'}; the job may still hold nodes")
