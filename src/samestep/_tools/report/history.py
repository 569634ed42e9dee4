"""A run's event log, folded into what a report needs, one event at a time: a live page never starts over."""

import math
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from samestep._protocol import events as e
from samestep._protocol import messages as m
from samestep._protocol.exactness import ExactnessRecord
from samestep._rundir.event_log import EventReader, fold_exactness
from samestep._tools.report.causes import first_causes
from samestep._tools.report.observation import Observation

EVIDENCE_S = 600.0  # how long before an incident a verdict on its node still bears on it
_MOST_POINTS = 4000
# These don't show that the job ran: they also come while its nodes gather, and after its end.
_ANNOTATIONS = (e.Notice, e.VerdictLogged, e.Fault, e.Inexact, e.Checkpointed, e.ExactnessChanged, e.LogSummary)


@dataclass(frozen=True)
class RankMove:
    """Ranks that went from one node to another, or to new workers on the same node."""

    ranks: tuple[int, ...]
    old_node: str
    new_node: str


class IncidentFaults:
    """The faults that were logged for one incident. Some are logged after the incident itself."""

    def __init__(self) -> None:
        self._events: list[e.Fault] = []
        self._explained: dict[str, Any] | None = None

    def add(self, fault: e.Fault) -> None:
        self._events.append(fault)
        self._explained = None

    @property
    def has_a_cause(self) -> bool:
        """If not, they are only collectives that failed."""
        return any(not fault.is_symptom for fault in self._events)

    @property
    def ranks(self) -> tuple[int, ...]:
        causes = (fault for fault in self._events if not fault.is_symptom)
        return tuple(sorted({fault.rank for fault in causes if fault.rank is not None}))

    def first_cause(self) -> dict[str, Any] | None:
        if self._events and self._explained is None:
            (self._explained,) = first_causes(self._events).values()
        return self._explained


@dataclass
class IncidentRecord:
    """An incident, with what the lines around it add."""

    incident: e.Incident
    began_at: float  # never before the end of the one before it, so that no second counts twice
    ended_at: float
    trained_s: float  # since the job last had to recover
    moves: list[RankMove]
    nodes: list[str]  # where its ranks were
    verdicts: list[e.VerdictLogged]
    notices: list[str]
    faults: IncidentFaults
    inexact: list[str] = field(default_factory=list)
    outcome: e.RunOutcome | None = None  # set if the job saved its step in it, and ended
    unsaved_steps: int | None = None  # set only for a failure that ended the job, and is not in the log as an incident

    @property
    def is_fatal(self) -> bool:
        return self.unsaved_steps is not None

    @property
    def has_ended_job(self) -> bool:
        return self.is_fatal or self.outcome is not None

    @property
    def has_lost_steps(self) -> bool:
        return bool(self.incident.steps_lost or self.unsaved_steps)

    @property
    def pause_s(self) -> float:
        return self.ended_at - self.began_at

    @property
    def is_failure(self) -> bool:
        return self.incident.kind == "unplanned" or self.incident.steps_lost > 0

    @property
    def is_stop(self) -> bool:
        """The job was told to end, and saved its step."""
        return not self.is_failure and self.incident.recovery == "disk"


@dataclass
class StallSpan:
    began_at: float
    ended_at: float = math.inf


@dataclass
class RunAttempt:
    """One start of the job. A resumed run has several."""

    began_at: float
    last_at: float
    training_at: float | None = None
    advanced_at: float = 0.0  # when it was last seen to train
    ending: e.RunEnded | None = None
    has_started: bool = False  # its nodes had gathered
    began_with_a_loss: bool = False  # its first incident is the loss of the whole job
    step: int = 0
    saved_step: int | None = None  # of the newest checkpoint, which may be an earlier attempt's
    holders: dict[int, e.RankAssigned] = field(default_factory=dict)
    stalls: list[StallSpan] = field(default_factory=list)  # they overlap neither each other nor an incident
    stacks: str = ""  # of all ranks, if they have stopped together and have not got further since
    open_faults: IncidentFaults = field(default_factory=IncidentFaults)  # the job has not recovered from them
    last_incident: IncidentRecord | None = None  # the one in which it saved its step and ended

    @property
    def outcome(self) -> e.RunOutcome | None:
        ending = self.ending
        if ending is None or ending.outcome:
            return ending.outcome if ending else None
        # The logs of older releases have only the status and the reason.
        if ending.state == "finished":
            return "finished"
        if re.fullmatch(r"stopped by SIG\w+", ending.reason):
            return "stopped"
        return "timed_out" if ending.status == os.EX_TEMPFAIL else "failed"

    def end_stall(self, at: float) -> None:
        """None lasts beyond that time."""
        while self.stalls and self.stalls[-1].began_at >= at:
            self.stalls.pop()
        if self.stalls:
            self.stalls[-1].ended_at = min(self.stalls[-1].ended_at, at)


class RunHistory:
    """All that the reports know of one run: its event log, and what was last observed of its job.

    Time never goes back in it, and no two pauses overlap, whatever the log says. The progress curve is thinned to a
    bounded number of points.
    """

    def __init__(self, name: str = "", events: Iterable[e.AnyEvent] = ()) -> None:
        self.name = name
        self.script = ""
        self.world_size = 0
        self.step = 0
        self.events = 0
        self.torn_lines = 0
        self.first_step: int | None = None
        self.steps_dropped = 0  # by a resumed run that began behind, with no incident to say so
        self.exactness = ExactnessRecord()
        self.observation = Observation()
        self.attempts: list[RunAttempt] = []
        self.records: list[IncidentRecord] = []
        self.points: list[tuple[float, int]] = []  # when, and the step
        self.placements: dict[int, list[tuple[float, str]]] = defaultdict(list)  # by rank: since when, on which node
        self.verdicts: list[tuple[int, e.VerdictLogged]] = []  # each with its step
        self.verdict_counts: Counter[str] = Counter()
        self.checkpoints: list[tuple[float, int]] = []
        self._faults: dict[int, IncidentFaults] = defaultdict(IncidentFaults)  # by incident, in this attempt
        self._old_nodes: dict[int, str] = {}  # since the last incident: by rank, the node that it was on
        self._notices: deque[tuple[float, str]] = deque(maxlen=20)
        self._first_recent_verdict = 0
        self._point_spacing_s = 0.0
        self._trained_s = 0.0
        self._is_after_incident = False
        self.extend(events)

    @property
    def began_at(self) -> float:
        return self.attempts[0].began_at if self.attempts else 0.0

    @property
    def last_at(self) -> float:
        return self.attempts[-1].last_at if self.attempts else 0.0

    @property
    def ending(self) -> e.RunEnded | None:
        return self.attempts[-1].ending if self.attempts else None

    @property
    def live(self) -> m.Status | None:
        """The coordinator's answer, unless the job has ended. An ending from before the answer is an earlier run's."""
        observation = self.observation
        if observation.has_ended or (self.ending and self.ending.time >= observation.now):
            return None
        return observation.answer

    @property
    def current_step(self) -> int:
        """The log lags behind a job that trains, and a resumed job may not know its step yet."""
        live = self.live
        return live.step if live and live.state != "starting" else self.step

    @property
    def was_killed(self) -> bool:
        """The job is gone, and did not write its end."""
        return self.observation.is_claimed is False and bool(self.attempts) and self.ending is None

    def on_observed(self, observation: Observation) -> None:
        self.observation = observation

    def read_from(self, reader: EventReader, is_growing: bool = False) -> None:
        """Adds the events that the reader has not given yet."""
        self.extend(reader.read(is_growing))
        self.torn_lines = reader.torn_lines

    def extend(self, events: Iterable[e.AnyEvent]) -> None:
        for event in events:
            # A clock may be stepped, and the next coordinator has another: time here never goes back.
            at = max(self.last_at, event.time if math.isfinite(event.time) else 0.0)
            self.events += 1
            if isinstance(event, _ANNOTATIONS):
                self._add_annotation(event, at)
                continue
            if isinstance(event, e.RunStarted) or not self.attempts or self.ending:
                self.attempts.append(RunAttempt(at, at))
                self._old_nodes = {}
                self._faults = defaultdict(IncidentFaults)
            attempt = self.attempts[-1]
            attempt.last_at = at
            self._add(event, at)
            self._is_after_incident = isinstance(event, e.Incident)
            attempt.step = self.step
            attempt.saved_step = self.checkpoints[-1][1] if self.checkpoints else None
            attempt.open_faults = self._faults[self.records[-1].incident.number + 1 if self.records else 1]

    def _add(self, event: e.AnyEvent, at: float) -> None:
        attempt = self.attempts[-1]
        match event:
            case e.Progress(step):
                if attempt.training_at is None:
                    self.steps_dropped += max(0, self.step - step)
                    self.points += [(at, self.step)] if self.points else []  # nothing was done since the last run
                attempt.end_stall(at)  # the coordinator that noticed it may be gone
                if step != self.step:
                    attempt.stacks = ""
                self._advance(at, at, step, step)
                self._plot(at, step)
            case e.Stall():
                self._add_stall(event, at)
            case e.RankAssigned(rank, node):
                if rank in attempt.holders:
                    self._old_nodes.setdefault(rank, self.placements[rank][-1][1])
                attempt.holders[rank] = event
                self.placements[rank].append((at, node))
                self.world_size = max(self.world_size, rank + 1)
            case e.Incident():
                self._add_incident(event, at)
            case e.RunStarted(_, command, world_size):
                self.script = "".join(command[:1])  # its arguments may hold a secret
                self.world_size = world_size
                attempt.has_started = True
            case e.RunEnded():
                attempt.ending = event
                self.step = max(self.step, event.step) if attempt.training_at is None else event.step
                self.points.append((at, self.step))
                self._link_last_incident(attempt)

    def _link_last_incident(self, attempt: RunAttempt) -> None:
        if not self._is_after_incident or attempt.outcome == "finished":
            return
        record = self.records[-1]
        if record.incident.recovery == "disk" and not record.incident.steps_lost:
            record.outcome = attempt.outcome
            attempt.last_incident = record

    def _add_stall(self, stall: e.Stall, at: float) -> None:
        attempt = self.attempts[-1]
        attempt.stacks = stall.stacks or attempt.stacks
        if attempt.training_at is None:
            return
        if stall.is_over:
            attempt.end_stall(at)
        elif not attempt.stalls or attempt.stalls[-1].ended_at <= at:
            earlier = [one.ended_at for one in self.records[-1:]] + [one.ended_at for one in attempt.stalls[-1:]]
            attempt.stalls.append(StallSpan(max(at - max(0.0, stall.stalled_s), attempt.training_at, *earlier)))
        self.points.append((at, self.step))

    def _add_annotation(self, event: e.AnyEvent, at: float) -> None:
        self.exactness = fold_exactness(self.exactness, event)
        match event:
            case e.Inexact(number, text):
                for record in reversed(self.records):
                    if record.incident.number == number:
                        record.inexact += [] if text in record.inexact else [text]
                        break
            case e.Fault():
                self._faults[event.incident].add(event)
            case e.VerdictLogged():
                self.verdicts.append((self.step, event))
                self.verdict_counts[event.action] += 1
            case e.Notice(text):
                self._notices.append((at, text))
            case e.Checkpointed(step):
                self.checkpoints.append((at, step))
                if self.attempts:
                    self.attempts[-1].saved_step = step

    def _advance(self, began_at: float, at: float, step_before: int, step: int) -> None:
        attempt = self.attempts[-1]
        if attempt.training_at is None:
            attempt.training_at = began_at
        else:
            self._trained_s += began_at - attempt.advanced_at
            attempt.training_at = min(attempt.training_at, began_at)
        attempt.began_at = min(attempt.began_at, began_at)
        attempt.advanced_at = at
        self.step = step
        if self.first_step is None:
            self.first_step = step_before

    def _plot(self, at: float, step: int) -> None:
        if self.points and at - self.points[-1][0] < self._point_spacing_s:
            return
        self.points.append((at, step))
        if len(self.points) > _MOST_POINTS:
            self.points = self.points[:-1:2] + self.points[-1:]
            self._point_spacing_s = (at - self.began_at) / _MOST_POINTS

    def _add_incident(self, incident: e.Incident, at: float) -> None:
        earlier = [record.ended_at for record in self.records[-1:]] + [
            attempt.last_at for attempt in self.attempts[-2:-1]
        ]
        began_at = max([at - max(0.0, incident.pause_s), *earlier])
        step = incident.step - incident.steps_lost if incident.steps_lost else max(self.step, incident.step)
        attempt = self.attempts[-1]
        attempt.end_stall(began_at)  # a stall that is found to be a hang is part of its pause
        attempt.began_with_a_loss |= attempt.training_at is None and not incident.ranks and incident.steps_lost > 0
        self._advance(began_at, at, incident.step, step)
        while self.points and self.points[-1][0] > began_at:
            self.points.pop()
        self.points += [(began_at, max(step, incident.step)), (at, max(step, incident.step)), (at, step)]
        nodes = {
            self._old_nodes.get(rank, self.placements[rank][-1][1])
            for rank in incident.ranks
            if rank in self.placements
        }
        verdicts = self._verdicts_on(incident, nodes, began_at)
        notices = [text for said_at, text in self._notices if said_at >= began_at]
        trained_s = max(0.0, self._trained_s)
        moves = self._take_moves(at)
        faults = self._faults[incident.number]
        self.records.append(
            IncidentRecord(incident, began_at, at, trained_s, moves, sorted(nodes), verdicts, notices, faults)
        )
        self._notices.clear()
        self._trained_s = 0.0

    def _take_moves(self, at: float) -> list[RankMove]:
        ranks_by_way = defaultdict(list)
        for rank, old_node in sorted(self._old_nodes.items()):
            _, new_node = self.placements[rank][-1]
            self.placements[rank][-1] = (at, new_node)  # it trains there only from the end of the pause
            ranks_by_way[old_node, new_node].append(rank)
        self._old_nodes = {}
        return [RankMove(tuple(ranks), *way) for way, ranks in ranks_by_way.items()]

    def _verdicts_on(self, incident: e.Incident, nodes: set[str], began_at: float) -> list[e.VerdictLogged]:
        """The recent verdicts on a node that lost a rank, and the one that the incident names as its cause."""
        verdicts = self.verdicts
        while (
            self._first_recent_verdict < len(verdicts)
            and verdicts[self._first_recent_verdict][1].time < began_at - EVIDENCE_S
        ):
            self._first_recent_verdict += 1
        recent = [verdict for _, verdict in verdicts[self._first_recent_verdict :]]
        if not nodes:
            return [verdict for verdict in recent if verdict.time >= began_at or _cites(incident, verdict)]
        found = [verdict for verdict in recent if verdict.node in nodes]
        if incident.kind == "planned" and not any(_cites(incident, verdict) for verdict in found):
            # A move may have waited long for its spare.
            for _, verdict in reversed(verdicts):
                if verdict.node in nodes and _cites(incident, verdict, in_full=True):
                    return [verdict, *found]
        return found


def _cites(incident: e.Incident, verdict: e.VerdictLogged, in_full: bool = False) -> bool:
    """Whether the incident names the verdict as its cause.

    A log that lacks `verdict_reasons` only quotes the reason in the cause's text. With `in_full`, the reason must be
    all that stands in a pair of brackets there.
    """
    if incident.verdict_reasons is not None:
        return verdict.reason in incident.verdict_reasons
    quotation = f"({verdict.reason})" if in_full else verdict.reason
    return quotation in incident.cause
