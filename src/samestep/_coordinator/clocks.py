"""The coordinator's part in the job's time base. It reads the core's state, and decides nothing for it."""

import asyncio
import time
from bisect import insort
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import structs

from samestep._clock import tree
from samestep._clock.congestion import find_jams
from samestep._clock.survey import survey
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.recording import EventRecorder, say
from samestep._protocol import messages as m
from samestep._protocol.clock import (
    Bearing,
    ClockLine,
    ClockMoment,
    FromClock,
    Peers,
    Reading,
    Sightings,
    ToClock,
    Witnessed,
)
from samestep._protocol.events import Fault
from samestep._transport.threads import in_thread

_LOOK_EVERY_S = 0.5
_FAULTS_OF_A_KIND = 32  # in one incident; beyond that, only one that may be the first or the second
_PATIENCE_ROUNDS = 15  # before a warning


def _own_time(monotonic_ns: int) -> ClockMoment:
    return ClockMoment(time.time_ns() + monotonic_ns - time.monotonic_ns())


class Clocks:
    def __init__(self, job: JobModel, recorder: EventRecorder, send: Callable[[str, ToClock], None]) -> None:
        self._job, self._membership, self._recorder, self._send = job, job.membership, recorder, send
        self._sightings: dict[str, tuple[Sightings, float]] = {}  # by agent, and when they came
        self._told: dict[str, Peers] = {}
        self._ring: object = None
        self._surveyed_at = float("-inf")
        self._has_news = False
        self._missed: Counter[str] = Counter()  # by agent: surveys in a row that gave it no offset
        self._warnings: set[str] = set()
        self._recorded: tuple[int, tuple[list[int], list[int]]] = -1, ([], [])  # an incident's causes and symptoms
        self.reading: Reading | None = None
        self.moment_at: Callable[[int], ClockMoment] = _own_time  # of a time on this node's monotonic clock
        recorder.now = lambda: self.moment_at(time.monotonic_ns()).time_ns / 1e9
        self._keeping = asyncio.create_task(self._keep()) if self._membership.settings.most_nodes > 1 else None

    def close(self) -> None:
        if self._keeping:
            self._keeping.cancel()

    def answer(self) -> Reading | m.Outcome:
        membership = self._membership
        if membership.settings.most_nodes == 1 and (home := membership.nodes.get(membership.home)):
            return Reading(home.name, now_ns := time.time_ns(), {home.name: ClockLine(now_ns)})
        if membership.settings.clock_mode == "off":
            return m.Outcome(False, "the job does not compare its clocks; start it without --clock-mode off")
        return self.reading or m.Outcome(False, "the job has not compared its clocks yet; try again in a few seconds")

    def hear(self, agent: str, message: FromClock) -> None:
        if isinstance(message, Witnessed):
            self._on_witnessed(agent, message)
            return
        before = self._sightings.get(agent)
        self._has_news |= not before or before[0].era != message.era or len(before[0].edges) < len(message.edges)
        self._sightings[agent] = message, time.monotonic()

    def _on_witnessed(self, agent: str, seen: Witnessed) -> None:
        """It comes just before the report that begins or joins an incident."""
        job, membership = self._job, self._membership
        holds_rank = 0 <= seen.rank < len(membership.rank_slots) and membership.node_of(seen.rank).id == agent
        if holds_rank and not (job.ended or job.released or job.has_left) and self._is_worth_recording(seen):
            fault = _fault(job.incidents + 1, membership.node_of(seen.rank).name, seen.rank, seen.text, seen.moment)
            own = {"lag_ns": seen.lag_ns, "monotonic_ns": seen.monotonic_ns, "is_symptom": seen.is_symptom}
            self._recorder.record(structs.replace(fault, **own))

    def _is_worth_recording(self, seen: Witnessed) -> bool:
        """Every rank sees a collective fail, and writing them all would hold up a large job's recovery."""
        if self._recorded[0] != self._job.incidents:
            self._recorded = self._job.incidents, ([], [])
        times_ns = self._recorded[1][seen.is_symptom]
        if is_worth_it := len(times_ns) < _FAULTS_OF_A_KIND or seen.moment.time_ns < times_ns[1]:
            insort(times_ns, seen.moment.time_ns)
        return is_worth_it

    def record_onsets(self) -> None:
        """Faults that only show as silence began soon after the last sign of life, which a heartbeat may have delayed."""
        membership = self._membership
        while membership.onsets:
            onset = membership.onsets.popleft()
            earliest, latest = (
                onset.since - membership.pace.heartbeat_s,
                min(membership.now, onset.since + membership.pace.quiet_s),
            )
            fault = _fault(onset.incident, onset.node, onset.rank, onset.text, self.moment_at(round(latest * 1e9)))
            self._recorder.record(structs.replace(fault, lag_ns=round((latest - earliest) * 1e9)))

    async def _keep(self) -> None:
        round_s = self._membership.pace.clock_round_s
        try:
            while True:
                await asyncio.sleep(_LOOK_EVERY_S)
                self._sightings = {
                    agent: seen for agent, seen in self._sightings.items() if agent in self._membership.nodes
                }
                self._introduce()
                is_due = time.monotonic() - self._surveyed_at > (round_s / 4 if self._has_news else round_s)
                # In a large job a survey takes long enough to slow a recovery.
                if is_due and (len(self._sightings) <= 64 or not self._job.recovery):
                    await self._survey(round_s)
        except Exception as error:  # the job matters more than its clock
            self.reading = None
            say(f"warning: the nodes' clocks are no longer compared ({error!r})")

    def _introduce(self) -> None:
        membership = self._membership
        ring = [
            (agent, (membership.host_of(membership.nodes[agent]), seen.port))
            for agent, (seen, _) in self._sightings.items()
            if membership.nodes[agent].hosts
        ]
        if ring == self._ring:
            return
        self._ring, told, self._told, ring = ring, self._told, {}, sorted(ring)
        for index, (agent, _) in enumerate(ring):
            self._told[agent] = Peers(dict(ring[other] for other in tree.neighbours(index, len(ring))))
            if told.get(agent) != self._told[agent]:
                self._send(agent, self._told[agent])

    def _choose_reference(self) -> str:
        membership, wanted = self._membership, self._membership.settings.clock_reference
        chosen = min((agent for agent in self._sightings if membership.nodes[agent].name == wanted), default=None)
        if (
            wanted
            and not chosen
            and membership.now - self._job.began_at > _PATIENCE_ROUNDS * membership.pace.clock_round_s
        ):
            self._warn("reference", f"--clock-reference {wanted} is not in the job, so times are the coordinator's")
        return chosen or membership.home

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            say(f"warning: {text}")

    async def _survey(self, round_s: float) -> None:
        membership, reference = self._membership, self._choose_reference()
        if reference not in self._sightings:
            return
        self._surveyed_at, self._has_news = time.monotonic(), False
        sightings, names = {agent: seen for agent, (seen, _) in self._sightings.items()}, self._names()
        now_ns = sightings[reference].now_ns + round((self._surveyed_at - self._sightings[reference][1]) * 1e9)
        is_mesh = membership.settings.clock_mode == "mesh"
        reading = await in_thread(partial(survey, sightings, reference, now_ns, is_mesh, fresh_s=4 * round_s))
        jams = find_jams(reading.delays, membership.settings.care.one_way_delay_ms * 1e6, names.__getitem__)
        for agent, line in reading.lines.items():
            if (
                line
                and agent in membership.nodes
                and membership.now - membership.nodes[agent].heard_at < membership.pace.quiet_s
            ):
                own_line, base = None if agent == reference else line, sightings[reference].era
                self._send(agent, Bearing(sightings[agent].era, base, own_line, tuple(jams.get(agent, ()))))
        self._missed = Counter({agent: self._missed[agent] + 1 for agent, line in reading.lines.items() if not line})
        for agent in [agent for agent, count in self._missed.items() if count > _PATIENCE_ROUNDS][:1]:
            self._warn(
                "probes", f"no probes reach node {names[agent]}, so its faults can't be ordered; let UDP through"
            )
        self.reading = Reading(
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
