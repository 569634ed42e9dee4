"""The life of one `samestep run`: its agent follows one coordinator after another until the job ends."""

import asyncio
import os
import secrets
import signal
import time
from contextlib import suppress
from typing import Any

from samestep._agent.agent import Agent
from samestep._agent.clock_sync import Timekeeper
from samestep._agent.cluster.discovery import LOOK_EVERY_S, Finished, Search, check_unfinished
from samestep._agent.cluster.leader_endpoint import LeaderEndpoint
from samestep._agent.cluster.rendezvous import Rendezvous
from samestep._agent.cluster.scheduler_bridge import SchedulerBridge
from samestep._agent.launch import AgentSettings
from samestep._agent.schedulers.base import Scheduler
from samestep._agent.uplink import Uplink
from samestep._agent.worker_output import Lines
from samestep._coordinator.core.endings import EXIT_NO_SPARE
from samestep._coordinator.recording import say
from samestep._protocol import messages as m
from samestep._protocol.clock import FromClock, Sightings, ToClock
from samestep._protocol.cluster import Leader, merge_hosts
from samestep._protocol.errors import SamestepError
from samestep._protocol.settings import JobSettings
from samestep._rundir.run_directory import RunDirectory
from samestep._transport.addresses import name_address


async def run_node(
    settings: AgentSettings,
    job: JobSettings,
    rendezvous: Rendezvous | None,
    run: RunDirectory | None,
    token: str | None,
) -> int:
    """Returns the exit status."""
    if not (rendezvous and rendezvous.scheduler and rendezvous.scheduler.restarts_agents):
        return await _take_part(settings, job, rendezvous, run, token)
    # Until the agent takes over: a container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(EXIT_NO_SPARE))
    try:
        await check_unfinished(rendezvous)
        return await _take_part(settings, job, rendezvous, run, token)
    except Finished:
        say(f"the job {job.run_id} has finished; to train again, delete its Lease or use another --rdzv-id")
        return 0
    except SamestepError as error:
        say(str(error))
        return EXIT_NO_SPARE  # another pod may fare better, and this one's trouble must not fail the job


async def _take_part(
    settings: AgentSettings,
    job: JobSettings,
    rendezvous: Rendezvous | None,
    run: RunDirectory | None,
    token: str | None,
) -> int:
    scheduler = rendezvous.scheduler if rendezvous else None
    if rendezvous is None:
        run = run or RunDirectory.new()
    if run:
        run.claim(is_shared=rendezvous is not None)
    secret = token or (run.token() if run and rendezvous else secrets.token_hex(32))
    office = LeaderEndpoint(job, secret, rendezvous)
    await office.open()
    try:
        search = Search(office, rendezvous, run) if rendezvous else None
        if search:
            leader, run = await search.first(), search.run
        else:
            assert run
            office.lead(leader := Leader("", 0, office.endpoint, run.path.name), run, None, None)
        assert run
        if scheduler:
            scheduler.on_joined(run)
        agent = Agent(settings, run, office.id, secret, office.listen_on)
        try:
            await agent.start(office.port)
            return await _Follower(agent, office, search, run, scheduler).run(leader, settings.node)
        finally:
            await agent.close()
    except (SamestepError, OSError) as error:
        if office.reign:
            office.reign.record_failure(error)
        raise SamestepError(str(error)) from None
    finally:
        await office.close()


class _Follower:
    def __init__(
        self,
        agent: Agent,
        office: LeaderEndpoint,
        search: Search | None,
        run: RunDirectory,
        scheduler: Scheduler | None,
    ) -> None:
        self._agent, self._office, self._search, self._run = agent, office, search, run
        self._has_greeted = self._has_told_sigterm = self._is_final = False
        self._is_restarted = bool(scheduler and scheduler.restarts_agents)
        self._scheduler_bridge = (
            SchedulerBridge(scheduler, office, lambda news: agent.report(news)) if scheduler else None
        )
        if self._scheduler_bridge:
            agent.on_verdict = self._scheduler_bridge.on_verdict
        self._led_at = time.monotonic()  # when any coordinator was last heard
        self._timekeeper = Timekeeper(agent, office.pace, self._tell_clocks)

    async def run(self, leader: Leader, name: str) -> int:
        self._follow(leader)
        keeps_time = self._search and self._office.settings.clock_mode != "off"
        clock = asyncio.create_task(self._keep_time(name)) if keeps_time else None
        tasks: list[asyncio.Future[Any]] = [asyncio.create_task(work) for work in (self._beat(), self._watch())]
        if self._scheduler_bridge:
            tasks.append(asyncio.create_task(self._scheduler_bridge.run()))
        try:
            done, _ = await asyncio.wait([self._agent.status, *tasks], return_when=asyncio.FIRST_COMPLETED)
            for ended in done:
                ended.result()
        finally:
            for task in tasks:
                task.cancel()
            self._uplink.close()
            if clock and clock.cancel():
                await asyncio.wait([clock])  # it writes the workers' last lines
        if self._scheduler_bridge:
            await self._scheduler_bridge.wind_up()
        status = self._agent.status.result()
        return EXIT_NO_SPARE if status and self._is_restarted and not self._is_final else status

    async def _keep_time(self, name: str) -> None:
        office = self._office
        try:
            await self._timekeeper.run(office.id, office.listen_on, office.secret, Lines(self._run, name, office.id))
        except Exception as error:  # the job matters more than its clock
            say(f"warning: this node's clock is not compared with the others' ({error!r})")

    def _tell_clocks(self, message: FromClock) -> None:
        # Sightings are soon out of date, and must not pile up in an outage.
        if self._has_greeted and (self._uplink.is_up or not isinstance(message, Sightings)):
            self._uplink.send(message)

    def _follow(self, leader: Leader) -> None:
        if reign := self._office.reign:
            reign.server.clocks.moment_at = self._timekeeper.moment_at
        self._leader, self._has_greeted, self._agent.report = leader, False, lambda message: None
        self._uplink = Uplink(leader.endpoint, self._office.secret, self._office.pace, self._obey, self._greet)

    def _greet(self) -> None:
        """Once the line is up, since only then do we know which of our addresses lead to the coordinator."""
        office, run = self._office, self._run
        self._has_greeted, self._agent.report, office.leader = True, self._report, self._leader
        self._has_told_sigterm = False
        office.hosts = office.hosts if office.reign else merge_hosts(self._uplink.hosts(), office.hosts)
        self._agent.greet(self._leader.term, office.hosts)
        self._timekeeper.on_greeted()
        if self._scheduler_bridge:
            self._scheduler_bridge.on_greeted()
        if self._search:
            self._search.candidacy.on_led(by_itself=self._leader.endpoint == office.endpoint)
        with suppress(OSError):
            if run.contact() != office.contact(self._leader):  # the directory is not shared
                run.publish(office.contact(self._leader))
                run.log.touch()

    def _report(self, message: m.FromAgent) -> None:
        if self._scheduler_bridge and message == m.Signalled(signal.SIGTERM):
            if self._has_told_sigterm:
                return  # a person's second one means "don't wait for the save", but Slurm sends two as a rule
            self._has_told_sigterm = True
        self._timekeeper.witness(message)
        self._uplink.send(message)

    def _obey(self, order: m.ToAgent | ToClock) -> None:
        if isinstance(order, ToClock):
            self._timekeeper.obey(order)
            return
        if isinstance(order, m.Shutdown) and not self._agent.is_stopping:
            self._is_final = order.is_final
            if order.reason:
                say(order.reason)
        elif isinstance(order, m.Recalled) and self._scheduler_bridge:
            self._scheduler_bridge.remember(order)
        self._agent.obey(order)

    async def _beat(self) -> None:
        office = self._office
        while True:
            await asyncio.sleep(office.pace.heartbeat_s)
            signs = self._agent.heartbeat()
            if self._scheduler_bridge and self._agent.signal:
                self._scheduler_bridge.on_signal()
            if self._has_greeted:
                self._uplink.beat(signs)
            if not (office.reign and not office.reign.is_over):
                office.hosts = merge_hosts(self._uplink.hosts(), office.hosts)
            if failure := self._uplink.failure or (office.reign and office.reign.server.failure):
                raise failure

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            uplink, reign = self._uplink, self._office.reign
            if uplink.is_up:
                self._office.leader = self._leader
            if uplink.has_answered:
                self._led_at = uplink.heard_at
            if self._agent.is_stopping or self._search is None or uplink.is_up or (reign and not reign.is_over):
                continue
            if uplink.is_dropped:
                say("this node was replaced while it could not be reached; it now waits as a spare")
                uplink.close()
                self._follow(self._leader)
                continue
            if reign:
                self._search.candidacy.was_weak, self._office.reign = reign.was_weak, None
            self._office.leader = None
            await self._look_for_leader(self._search)

    async def _look_for_leader(self, search: Search) -> None:
        agent, settings, orphaned_s = self._agent, self._office.settings, time.monotonic() - self._led_at
        found = await search.next(self._leader, agent.layout, orphaned_s, self._uplink.is_refused)
        if isinstance(found, Leader):
            self._uplink.close()
            self._follow(found)
        elif found is not None:
            self._obey(m.Shutdown(found, 0, f"the job has ended with status {found}" if found else ""))
        elif agent.signal and orphaned_s > min(settings.shutdown_timeout_s / 2, 2 * self._office.pace.silent_s):
            self._obey(m.Shutdown(1, agent.signal, "stopping with no coordinator, so this node's step is not saved"))
        elif orphaned_s > (settings.spare_timeout_s + 2 * self._office.pace.silent_s):
            where = name_address((self._leader.endpoint.hosts[0], self._leader.endpoint.port))
            self._obey(
                m.Shutdown(EXIT_NO_SPARE, 0, f"the coordinator at {where} was out of reach for {orphaned_s:.0f} s")
            )
