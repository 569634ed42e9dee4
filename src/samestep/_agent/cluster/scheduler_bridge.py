"""Carries news between a node and the cluster's scheduler."""

import asyncio
from collections.abc import Callable
from functools import partial

from samestep._agent.cluster.leader_endpoint import LeaderEndpoint
from samestep._agent.schedulers.base import Scheduler
from samestep._coordinator.core import departures
from samestep._coordinator.recording import say
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.messages import Recalled
from samestep._transport.threads import in_thread

_WIND_UP_S = 10.0
_IN_SERVICE = Recalled("")
_EVICTED = Recalled("is losing its pod", is_for_good=True)


class SchedulerBridge:
    def __init__(self, scheduler: Scheduler, office: LeaderEndpoint, report: Callable[[Recalled], None]) -> None:
        self._scheduler, self._office, self._report = scheduler, office, report
        self._recalled, self._is_signalled = _IN_SERVICE, False
        self._tending: asyncio.Future[dict[str, Recalled]] | None = None

    async def run(self) -> None:
        await asyncio.gather(self._scheduler.watch(self._on_change), self._tend())

    def on_greeted(self) -> None:
        if self._recalled.cause:
            self._report(self._recalled)

    def remember(self, recalled: Recalled) -> None:
        self._recalled = recalled

    def on_verdict(self, verdict: HealthVerdict) -> None:
        if verdict.action == Action.LEAVE:
            self._scheduler.on_bad_node(verdict.reason)

    def on_signal(self) -> None:
        """A pod's ranks may wait through its grace period, since another pod can come meanwhile."""
        if self._scheduler.restarts_agents and not self._recalled.cause:
            self._on_change(_EVICTED)
        self._is_signalled = True

    def _on_change(self, recalled: Recalled) -> None:
        if recalled.cause != self._recalled.cause and not self._is_signalled:
            self._recalled = recalled
            self._report(recalled)

    async def _tend(self) -> None:
        while True:
            await asyncio.sleep(self._scheduler.tend_every_s)
            if (reign := self._office.reign) and not reign.is_over:
                job = reign.server.core.job
                self._tending = in_thread(partial(self._scheduler.tend, departures.census(job)))
                for agent, recalled in (await asyncio.shield(self._tending)).items():
                    departures.pass_on(job, agent, recalled)

    async def wind_up(self) -> None:
        reign = self._office.reign
        if reign and reign.server.core.job.ended:
            try:
                async with asyncio.timeout(_WIND_UP_S):
                    if self._tending:
                        await self._tending
                    await in_thread(partial(self._scheduler.wind_up, departures.census(reign.server.core.job)))
            except OSError as error:
                say(f"warning: {str(error) or 'the scheduler does not answer'}; the job may still hold nodes")
