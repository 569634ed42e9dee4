"""The life of one `samestep run`: its agent follows one coordinator after another until the job ends."""

import asyncio
import logging
import os
import secrets
import signal
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from samestep._agent.agent import Agent
from samestep._agent.clock_sync import Timekeeper
from samestep._agent.cluster.discovery import POLL_S, JobAlreadyFinished, LeaderSearch, check_unfinished
from samestep._agent.cluster.leader_endpoint import LeaderEndpoint
from samestep._agent.cluster.rendezvous import Rendezvous
from samestep._agent.cluster.scheduler_bridge import SchedulerBridge, ask_for_domain
from samestep._agent.schedulers.base import Scheduler
from samestep._agent.settings import AgentSettings
from samestep._agent.uplink import Uplink
from samestep._agent.worker_output import OutputCollector
from samestep._coordinator.core.endings import EXIT_NO_SPARE
from samestep._coordinator.recording import say
from samestep._protocol import messages as m
from samestep._protocol.clock import FromClock, ProbeReport, ToClock
from samestep._protocol.cluster import Leader
from samestep._protocol.errors import SamestepError
from samestep._protocol.settings import JobSettings
from samestep._rundir.run_directory import RunDirectory
from samestep._transport.addresses import name_address
from samestep._transport.threads import in_thread

_log = logging.getLogger(__name__)


async def run_node(
    settings: AgentSettings,
    job: JobSettings,
    rendezvous: Rendezvous | None,
    run: RunDirectory | None,
    token: str | None,
) -> int:
    """Returns the exit status."""
    if not (rendezvous and rendezvous.scheduler and rendezvous.scheduler.restarts_agents):
        return await _run_agent(settings, job, rendezvous, run, token)
    # Until the agent takes over: a container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(EXIT_NO_SPARE))
    try:
        await check_unfinished(rendezvous)
        token = token or await in_thread(partial(rendezvous.scheduler.find_token, rendezvous.patience_s))
        return await _run_agent(settings, job, rendezvous, run, token)
    except JobAlreadyFinished:
        say(f"the job {job.run_id} has finished; to train again, delete its Lease or use another --rdzv-id")
        return 0
    except SamestepError as error:
        say(str(error))
        return EXIT_NO_SPARE  # another pod may fare better, and this one's trouble must not fail the job


async def _run_agent(
    settings: AgentSettings,
    job: JobSettings,
    rendezvous: Rendezvous | None,
    run: RunDirectory | None,
    token: str | None,
) -> int:
    scheduler = rendezvous.scheduler if rendezvous else None
    if scheduler and not settings.domain:
        settings = replace(settings, domain=await ask_for_domain(scheduler))
    if rendezvous is None:
        run = run or RunDirectory.new()
    if run:
        run.claim(is_shared=rendezvous is not None)
    secret = token or (run.token() if run and rendezvous else secrets.token_hex(32))
    leader_endpoint = LeaderEndpoint(job, secret, rendezvous)
    await leader_endpoint.open()
    try:
        search = LeaderSearch(leader_endpoint, rendezvous, run) if rendezvous else None
        if search:
            leader = await search.first()
            run = search.run
        else:
            assert run
            leader = Leader("", 0, leader_endpoint.endpoint, run.path.name)
            leader_endpoint.lead(leader, run, None, None)
        assert run
        if scheduler:
            scheduler.on_joined(run)
        agent = Agent(settings, run, leader_endpoint.id, secret, leader_endpoint.listen_on)
        try:
            await agent.start(leader_endpoint.port, job.checkpoint_dir)
            status = await _Follower(agent, leader_endpoint, search, run, scheduler).run(leader, settings.node)
            if scheduler:
                scheduler.on_exit(status)
            return status
        finally:
            if leader_endpoint.own_term:
                await leader_endpoint.own_term.status_port.close_and_wait()
            await agent.close()
            if agent.last_line:
                say(agent.last_line)
    except (SamestepError, OSError) as error:
        if leader_endpoint.own_term:
            leader_endpoint.own_term.record_failure(error)
        raise SamestepError(str(error)) from None
    finally:
        await leader_endpoint.close()


class _Follower:
    """Connects the agent to the current coordinator, sends its heartbeats, and looks for another when that is lost.

    The node that leads follows itself in the same way, through its own endpoint.
    """

    def __init__(
        self,
        agent: Agent,
        leader_endpoint: LeaderEndpoint,
        search: LeaderSearch | None,
        run: RunDirectory,
        scheduler: Scheduler | None,
    ) -> None:
        self._agent = agent
        self._leader_endpoint = leader_endpoint
        self._search = search
        self._run = run
        self._has_joined = False  # the current coordinator
        self._has_told_sigterm = False
        self._is_final = False  # the whole job has ended, and not only this node's part
        self._is_restarted = bool(scheduler and scheduler.restarts_agents)
        self._scheduler_bridge = SchedulerBridge(scheduler, leader_endpoint, agent.report) if scheduler else None
        if self._scheduler_bridge:
            agent.add_verdict_listener(self._scheduler_bridge.on_verdict)
        if scheduler:
            agent.health.follow_monitor(lambda: scheduler.monitor_report)
        self._leader_heard_at = time.monotonic()  # when any coordinator was last heard
        self._timekeeper = Timekeeper(agent, leader_endpoint.pace, self._tell_clocks)

    async def run(self, leader: Leader, name: str) -> int:
        self._follow(leader)
        keeps_time = self._search and self._leader_endpoint.settings.clock_mode != "off"
        clock = asyncio.create_task(self._keep_time(name)) if keeps_time else None
        tasks: list[asyncio.Future[Any]] = [
            asyncio.create_task(work) for work in (self._send_heartbeats(), self._watch_leader())
        ]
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
            await self._scheduler_bridge.release_nodes()
        status = self._agent.status.result()
        return EXIT_NO_SPARE if status and self._is_restarted and not self._is_final else status

    async def _keep_time(self, name: str) -> None:
        leader_endpoint = self._leader_endpoint
        try:
            await self._timekeeper.run(
                leader_endpoint.id,
                leader_endpoint.listen_on,
                leader_endpoint.secret,
                OutputCollector(self._run, name, leader_endpoint.id),
            )
        except Exception as error:  # the job matters more than its clock
            say(f"warning: this node's clock is not compared with the others' ({error!r})")

    def _tell_clocks(self, message: FromClock) -> None:
        # Clock samples are soon out of date, and must not pile up in an outage.
        if self._has_joined and (self._uplink.is_up or not isinstance(message, ProbeReport)):
            self._uplink.send(message)

    def _follow(self, leader: Leader) -> None:
        _log.info("following the coordinator of term %d at %s", leader.term, leader.endpoint)
        if self._leader_endpoint.own_term:
            self._leader_endpoint.own_term.server.clocks.use_time_base(self._timekeeper.moment_at)
            self._leader_endpoint.own_term.status_port.announce()
        self._leader = leader
        self._has_joined = False
        self._agent.disconnect()
        self._uplink = Uplink(
            leader.endpoint, self._leader_endpoint.secret, self._leader_endpoint.pace, self._obey, self._join
        )

    def _join(self) -> None:
        """Runs once the uplink is connected, since only then do we know which of our addresses to give."""
        leader_endpoint = self._leader_endpoint
        run = self._run
        self._has_joined = True
        self._has_told_sigterm = False
        leader_endpoint.on_leader_reached(self._leader)
        if not leader_endpoint.own_term:
            leader_endpoint.learn_hosts(self._uplink.hosts())
        self._agent.join(self._leader.term, leader_endpoint.hosts, self._report)
        self._timekeeper.on_new_coordinator()
        if self._scheduler_bridge:
            self._scheduler_bridge.on_new_coordinator()
        if self._search:
            self._search.candidacy.on_led(by_itself=self._leader.endpoint == leader_endpoint.endpoint)
        with suppress(OSError):
            if run.contact() != leader_endpoint.contact(self._leader):  # the directory is not shared
                run.publish(leader_endpoint.contact(self._leader))
                run.log.touch()

    def _report(self, message: m.FromAgent) -> None:
        if self._scheduler_bridge and message == m.Signalled(signal.SIGTERM):
            if self._has_told_sigterm:
                return  # a person's second one means "don't wait for the save", but Slurm sends two as a rule
            self._has_told_sigterm = True
        self._timekeeper.timestamp_fault(message)
        self._uplink.send(message)

    def _obey(self, order: m.ToAgent | ToClock) -> None:
        if isinstance(order, ToClock):
            self._timekeeper.obey(order)
            return
        if isinstance(order, m.Shutdown) and not self._agent.is_stopping:
            self._is_final = order.is_final
            if order.reason:
                say(order.reason)
        elif isinstance(order, m.Reclaimed) and self._scheduler_bridge:
            self._scheduler_bridge.remember(order)
        self._agent.obey(order)

    async def _send_heartbeats(self) -> None:
        leader_endpoint = self._leader_endpoint
        while True:
            await asyncio.sleep(leader_endpoint.pace.heartbeat_s)
            activities = self._agent.heartbeat()
            if self._scheduler_bridge and self._agent.signal:
                self._scheduler_bridge.on_signal()
            if self._has_joined:
                self._uplink.send_heartbeat(activities)
            if not leader_endpoint.active_term:
                leader_endpoint.learn_hosts(self._uplink.hosts())
            failure = self._uplink.failure or (leader_endpoint.own_term and leader_endpoint.own_term.server.failure)
            if failure:
                raise failure

    async def _watch_leader(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            uplink = self._uplink
            if uplink.is_up:
                self._leader_endpoint.on_leader_reached(self._leader)
            if uplink.has_answered:
                self._leader_heard_at = uplink.heard_at
            if self._agent.is_stopping or self._search is None or uplink.is_up or self._leader_endpoint.active_term:
                continue
            if uplink.is_dropped:
                say("this node was replaced while it could not be reached; it now waits as a spare")
                uplink.close()
                self._follow(self._leader)
                continue
            if self._leader_endpoint.own_term:
                self._search.candidacy.on_stepped_down(self._leader_endpoint.own_term.was_weak)
            self._leader_endpoint.on_leader_lost()
            await self._look_for_leader(self._search)

    async def _look_for_leader(self, search: LeaderSearch) -> None:
        agent = self._agent
        settings = self._leader_endpoint.settings
        election_s = 2 * self._leader_endpoint.pace.silent_s  # enough for another node to take over
        orphaned_s = time.monotonic() - self._leader_heard_at
        found = await search.next(self._leader, agent.layout, orphaned_s, self._uplink.is_refused)
        if isinstance(found, Leader):
            self._uplink.close()
            self._follow(found)
        elif found is not None:
            self._obey(m.Shutdown(found, 0, f"the job has ended with status {found}" if found else ""))
        elif agent.signal and orphaned_s > min(settings.shutdown_timeout_s / 2, election_s):
            self._obey(m.Shutdown(1, agent.signal, "stopping with no coordinator, so this node's step is not saved"))
        elif orphaned_s > settings.spare_timeout_s + election_s:
            where = name_address((self._leader.endpoint.hosts[0], self._leader.endpoint.port))
            self._obey(
                m.Shutdown(EXIT_NO_SPARE, 0, f"the coordinator at {where} was out of reach for {orphaned_s:.0f} s")
            )
