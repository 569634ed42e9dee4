"""The coordinator's part in the job's time base. It reads the core's state, and decides nothing for it."""

import asyncio
import time
from bisect import insort
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import structs

from samestep._clock import tree
from samestep._clock.congestion import find_congestion
from samestep._clock.survey import survey
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.recording import EventRecorder, say
from samestep._protocol import messages as m
from samestep._protocol.clock import (
    ClockCorrection,
    ClockLine,
    ClockMoment,
    ClockReading,
    FaultSeen,
    FromClock,
    Peers,
    ProbeReport,
    ToClock,
)
from samestep._protocol.events import Fault
from samestep._transport.threads import in_thread

_CHECK_EVERY_S = 0.5
_FAULTS_OF_A_KIND = 32  # in one incident; beyond that, only one that may be the first or the second
_ROUNDS_BEFORE_WARNING = 15
_SMALL_JOB_NODES = 64


def _own_time(monotonic_ns: int) -> ClockMoment:
    return ClockMoment(time.time_ns() + monotonic_ns - time.monotonic_ns())


class Clocks:
    """Tells each node whom to probe, and works out every clock's offset from the nodes' reports.

    It also writes faults to the event log, with times that can be compared between nodes.
    """

    def __init__(self, job: JobModel, recorder: EventRecorder, send: Callable[[str, ToClock], None]) -> None:
        self._job = job
        self._membership = job.membership
        self._recorder = recorder
        self._send = send
        self._reports: dict[str, tuple[ProbeReport, float]] = {}  # by agent, and when they came
        self._told: dict[str, Peers] = {}
        self._ring: object = None
        self._surveyed_at = float("-inf")
        self._has_news = False
        self._missed: Counter[str] = Counter()  # by agent: surveys in a row that gave it no offset
        self._warnings: set[str] = set()
        self._faults_incident = -1
        self._fault_times_ns: dict[bool, list[int]] = {}  # those recorded for that incident, by `is_symptom`
        self.reading: ClockReading | None = None
        self.moment_at: Callable[[int], ClockMoment] = _own_time  # of a time on this node's monotonic clock
        recorder.use_clock(lambda: self.moment_at(time.monotonic_ns()).time_ns / 1e9)
        self._comparing = (
            asyncio.create_task(self._compare_forever()) if self._membership.settings.most_nodes > 1 else None
        )

    def close(self) -> None:
        if self._comparing:
            self._comparing.cancel()

    def use_time_base(self, moment_at: Callable[[int], ClockMoment]) -> None:
        self.moment_at = moment_at

    def answer(self) -> ClockReading | m.Outcome:
        membership = self._membership
        own_node = membership.nodes.get(membership.coordinator_id)
        if membership.settings.most_nodes == 1 and own_node:
            now_ns = time.time_ns()
            return ClockReading(own_node.name, now_ns, {own_node.name: ClockLine(now_ns)})
        if membership.settings.clock_mode == "off":
            return m.Outcome(False, "the job does not compare its clocks; start it without --clock-mode off")
        return self.reading or m.Outcome(False, "the job has not compared its clocks yet; try again in a few seconds")

    def hear(self, agent: str, message: FromClock) -> None:
        if isinstance(message, FaultSeen):
            self._on_fault(agent, message)
            return
        before = self._reports.get(agent)
        self._has_news |= not before or before[0].era != message.era or len(before[0].edges) < len(message.edges)
        self._reports[agent] = message, time.monotonic()

    def _on_fault(self, agent: str, seen: FaultSeen) -> None:
        """It comes just before the report that begins or joins an incident."""
        job = self._job
        membership = self._membership
        holds_rank = 0 <= seen.rank < len(membership.rank_slots) and membership.node_of(seen.rank).id == agent
        if holds_rank and not (job.is_over_here or job.is_released) and self._should_record(seen):
            fault = _fault(job.incidents + 1, membership.node_of(seen.rank).name, seen.rank, seen.text, seen.moment)
            self._recorder.record(
                structs.replace(fault, lag_ns=seen.lag_ns, monotonic_ns=seen.monotonic_ns, is_symptom=seen.is_symptom)
            )

    def _should_record(self, seen: FaultSeen) -> bool:
        """Every rank sees a collective fail, and writing them all would hold up a large job's recovery."""
        if self._faults_incident != self._job.incidents:
            self._faults_incident = self._job.incidents
            self._fault_times_ns = {}
        times_ns = self._fault_times_ns.setdefault(seen.is_symptom, [])
        if len(times_ns) >= _FAULTS_OF_A_KIND and seen.moment.time_ns >= times_ns[1]:
            return False
        insort(times_ns, seen.moment.time_ns)
        return True

    def record_silent_faults(self) -> None:
        """Each began soon after the last sign of life, which a heartbeat may have delayed."""
        membership = self._membership
        while silent := self._job.take_silent_fault():
            earliest = silent.since - membership.pace.heartbeat_s
            latest = min(membership.now, silent.since + membership.pace.quiet_s)
            fault = _fault(silent.incident, silent.node, silent.rank, silent.text, self.moment_at(round(latest * 1e9)))
            self._recorder.record(structs.replace(fault, lag_ns=round((latest - earliest) * 1e9)))

    async def _compare_forever(self) -> None:
        round_s = self._membership.pace.clock_round_s
        try:
            while True:
                await asyncio.sleep(_CHECK_EVERY_S)
                self._reports = {
                    agent: seen for agent, seen in self._reports.items() if agent in self._membership.nodes
                }
                self._assign_peers()
                is_due = time.monotonic() - self._surveyed_at > (round_s / 4 if self._has_news else round_s)
                # In a large job a survey takes long enough to slow a recovery.
                if is_due and (len(self._reports) <= _SMALL_JOB_NODES or not self._job.recovery):
                    await self._survey(round_s)
        except Exception as error:  # the job matters more than its clock
            self.reading = None
            say(f"warning: the nodes' clocks are no longer compared ({error!r})")

    def _assign_peers(self) -> None:
        """Tells each node whose neighbours have changed whom to probe."""
        membership = self._membership
        ring = [
            (agent, (membership.host_of(membership.nodes[agent]), seen.port))
            for agent, (seen, _) in self._reports.items()
            if membership.nodes[agent].hosts
        ]
        if ring == self._ring:
            return
        self._ring = ring
        told = self._told
        self._told = {}
        ring = sorted(ring)
        for index, (agent, _) in enumerate(ring):
            self._told[agent] = Peers(dict(ring[other] for other in tree.neighbours(index, len(ring))))
            if told.get(agent) != self._told[agent]:
                self._send(agent, self._told[agent])

    def _choose_reference(self) -> str:
        membership = self._membership
        wanted = self._membership.settings.clock_reference
        chosen = min((agent for agent in self._reports if membership.nodes[agent].name == wanted), default=None)
        is_overdue = membership.now - self._job.began_at > _ROUNDS_BEFORE_WARNING * membership.pace.clock_round_s
        if wanted and not chosen and is_overdue:
            self._warn("reference", f"--clock-reference {wanted} is not in the job, so times are the coordinator's")
        return chosen or membership.coordinator_id

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            say(f"warning: {text}")

    async def _survey(self, round_s: float) -> None:
        membership = self._membership
        reference = self._choose_reference()
        if reference not in self._reports:
            return
        self._surveyed_at = time.monotonic()
        self._has_news = False
        reports = {agent: seen for agent, (seen, _) in self._reports.items()}
        names = self._names()
        now_ns = reports[reference].now_ns + round((self._surveyed_at - self._reports[reference][1]) * 1e9)
        is_mesh = membership.settings.clock_mode == "mesh"
        reading = await in_thread(partial(survey, reports, reference, now_ns, is_mesh, fresh_s=4 * round_s))
        congestion = find_congestion(
            reading.delays, membership.settings.health_policy.one_way_delay_ms * 1e6, names.__getitem__
        )
        for agent, line in reading.lines.items():
            if line and agent in membership.nodes and membership.is_heard(membership.nodes[agent]):
                own_line = None if agent == reference else line
                base = reports[reference].era
                self._send(agent, ClockCorrection(reports[agent].era, base, own_line, tuple(congestion.get(agent, ()))))
        self._missed = Counter({agent: self._missed[agent] + 1 for agent, line in reading.lines.items() if not line})
        unreached = [names[agent] for agent, count in self._missed.items() if count > _ROUNDS_BEFORE_WARNING]
        if unreached:
            self._warn(
                "probes", f"no probes reach node {unreached[0]}, so its faults can't be ordered; let UDP through"
            )
        self.reading = ClockReading(
            names[reference],
            now_ns,
            {names[agent]: reading.lines.get(agent) for agent in sorted(names, key=names.__getitem__)},
            tuple(structs.replace(one, source=names[one.source], target=names[one.target]) for one in reading.delays),
            tuple(map(names.__getitem__, reading.nic_stamped)),
            is_mesh,
        )

    def _names(self) -> dict[str, str]:
        nodes = self._membership.nodes
        uses = Counter(node.name for node in nodes.values())
        return {agent: f"{n.name} ({agent[:6]})" if uses[n.name] > 1 else n.name for agent, n in nodes.items()}


def _fault(incident: int, node: str, rank: int | None, text: str, moment: ClockMoment) -> Fault:
    return Fault(incident, node, rank, text, moment.time_ns, bound_ns=moment.bound_ns, base=f"{moment.base:x}")
