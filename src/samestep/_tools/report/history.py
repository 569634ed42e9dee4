"""A run's event log, folded into what a report needs, one event at a time: a live page never starts over."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from samestep._protocol import events as e
from samestep._tools.report.causes import first_causes

EVIDENCE_S = 600.0  # how long before an incident a verdict on its node still bears on it
_MOST_POINTS = 4000
# These don't show that the job ran: they also come while its nodes gather, and after its end.
_REMARKS = (e.Notice, e.VerdictLogged, e.Fault, e.Inexact, e.Checkpointed)


@dataclass(frozen=True)
class Move:
    ranks: tuple[int, ...]
    old_node: str
    new_node: str


class Faults:
    """The signs of one incident. Some come after its own line."""

    def __init__(self) -> None:
        self._events: list[e.Fault] = []
        self._explained: dict[str, Any] | None = None

    def add(self, fault: e.Fault) -> None:
        self._events.append(fault)
        self._explained = None

    def first_cause(self) -> dict[str, Any] | None:
        if self._events and self._explained is None:
            (self._explained,) = first_causes(self._events).values()
        return self._explained


@dataclass
class Case:
    """An incident, with what the lines around it add."""

    incident: e.Incident
    began_at: float  # never before the end of the one before it, so that no second counts twice
    ended_at: float
    trained_s: float  # since the job last had to recover
    moves: list[Move]
    nodes: list[str]  # where its ranks were
    verdicts: list[e.VerdictLogged]
    notices: list[str]
    faults: Faults
    inexact: list[str] = field(default_factory=list)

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
class Launch:
    """One start of the job. A resumed run has several."""

    began_at: float
    last_at: float
    training_at: float | None = None
    advanced_at: float = 0.0  # when it was last seen to train
    ending: e.RunEnded | None = None


class RunHistory:
    def __init__(self, name: str = "", events: Iterable[e.AnyEvent] = ()) -> None:
        self.name, self.script = name, ""
        self.world_size = self.step = self.events = self.torn_lines = 0
        self.first_step: int | None = None
        self.steps_dropped = 0  # by a resumed run that began behind, with no incident to say so
        self.launches: list[Launch] = []
        self.cases: list[Case] = []
        self.points: list[tuple[float, int]] = []  # when, and the step
        self.rank_slots: dict[int, list[tuple[float, str]]] = defaultdict(list)  # by rank: since when, on which node
        self.verdicts: list[tuple[int, e.VerdictLogged]] = []  # each with its step
        self.verdict_counts: Counter[str] = Counter()
        self.checkpoints: list[tuple[float, int]] = []
        self._faults: dict[int, Faults] = defaultdict(Faults)  # by incident, in this launch
        self._assigned: set[int] = set()  # in this launch
        self._left: dict[int, str] = {}  # since the last incident: by rank, the node that it was on
        self._notices: deque[tuple[float, str]] = deque(maxlen=20)
        self._verdicts_used = 0
        self._apart_s = self._trained_s = 0.0
        self.extend(events)

    @property
    def began_at(self) -> float:
        return self.launches[0].began_at if self.launches else 0.0

    @property
    def last_at(self) -> float:
        return self.launches[-1].last_at if self.launches else 0.0

    @property
    def ending(self) -> e.RunEnded | None:
        return self.launches[-1].ending if self.launches else None

    @property
    def open_faults(self) -> Faults:
        """Those of no incident: the job has not recovered from them."""
        return self._faults[self.cases[-1].incident.number + 1 if self.cases else 1]

    def extend(self, events: Iterable[e.AnyEvent]) -> None:
        for event in events:
            # A clock may be stepped, and the next coordinator has another: time here only goes on.
            at = max(self.last_at, event.time if math.isfinite(event.time) else 0.0)
            self.events += 1
            if isinstance(event, _REMARKS):
                self._add_remark(event, at)
                continue
            if isinstance(event, e.RunStarted) or not self.launches or self.ending:
                self.launches.append(Launch(at, at))
                self._assigned, self._left, self._faults = set(), {}, defaultdict(Faults)
            self.launches[-1].last_at = at
            self._add(event, at)

    def _add(self, event: e.AnyEvent, at: float) -> None:
        launch = self.launches[-1]
        match event:
            case e.Progress(step):
                if launch.training_at is None:
                    self.steps_dropped += max(0, self.step - step)
                self._advance(at, at, step, step)
                self._plot(at, step)
            case e.RankAssigned(rank, node):
                if rank in self._assigned:
                    self._left.setdefault(rank, self.rank_slots[rank][-1][1])
                self._assigned.add(rank)
                self.rank_slots[rank].append((at, node))
                self.world_size = max(self.world_size, rank + 1)
            case e.Incident():
                self._add_incident(event, at)
            case e.RunStarted(_, command, world_size):
                self.script, self.world_size = "".join(command[:1]), world_size  # its arguments may hold a secret
            case e.RunEnded():
                launch.ending = event
                self.step = max(self.step, event.step) if launch.training_at is None else event.step
                self.points.append((at, self.step))

    def _add_remark(self, event: e.AnyEvent, at: float) -> None:
        match event:
            case e.Inexact(number, text):
                if case := next((case for case in reversed(self.cases) if case.incident.number == number), None):
                    case.inexact.append(text)
            case e.Fault():
                self._faults[event.incident].add(event)
            case e.VerdictLogged():
                self.verdicts.append((self.step, event))
                self.verdict_counts[event.action] += 1
            case e.Notice(text):
                self._notices.append((at, text))
            case e.Checkpointed(step):
                self.checkpoints.append((at, step))

    def _advance(self, began_at: float, at: float, step_before: int, step: int) -> None:
        launch = self.launches[-1]
        if launch.training_at is not None:
            self._trained_s += began_at - launch.advanced_at
        launch.began_at = min(launch.began_at, began_at)
        launch.training_at = began_at if launch.training_at is None else min(launch.training_at, began_at)
        launch.advanced_at, self.step = at, step
        if self.first_step is None:
            self.first_step = step_before

    def _plot(self, at: float, step: int) -> None:
        if self.points and at - self.points[-1][0] < self._apart_s:
            return
        self.points.append((at, step))
        if len(self.points) > _MOST_POINTS:
            self.points = self.points[:-1:2] + self.points[-1:]
            self._apart_s = (at - self.began_at) / _MOST_POINTS

    def _add_incident(self, incident: e.Incident, at: float) -> None:
        earlier = [case.ended_at for case in self.cases[-1:]] + [launch.last_at for launch in self.launches[-2:-1]]
        began_at = max([at - max(0.0, incident.pause_s), *earlier])
        step = incident.step - incident.steps_lost if incident.steps_lost else max(self.step, incident.step)
        self._advance(began_at, at, incident.step, step)
        while self.points and self.points[-1][0] > began_at:
            self.points.pop()
        self.points += [(began_at, max(step, incident.step)), (at, max(step, incident.step)), (at, step)]
        nodes = {
            self._left.get(rank, self.rank_slots[rank][-1][1]) for rank in incident.ranks if rank in self.rank_slots
        }
        verdicts = self._verdicts_on(incident, nodes, began_at)
        notices = [text for said_at, text in self._notices if said_at >= began_at]
        trained_s = max(0.0, self._trained_s)
        moves, faults = self._take_moves(at), self._faults[incident.number]
        self.cases.append(Case(incident, began_at, at, trained_s, moves, sorted(nodes), verdicts, notices, faults))
        self._notices.clear()
        self._trained_s = 0.0

    def _take_moves(self, at: float) -> list[Move]:
        ranks_by_way = defaultdict(list)
        for rank, old_node in sorted(self._left.items()):
            _, new_node = self.rank_slots[rank][-1]
            self.rank_slots[rank][-1] = (at, new_node)  # it trains there only from the end of the pause
            ranks_by_way[old_node, new_node].append(rank)
        self._left = {}
        return [Move(tuple(ranks), *way) for way, ranks in ranks_by_way.items()]

    def _verdicts_on(self, incident: e.Incident, nodes: set[str], began_at: float) -> list[e.VerdictLogged]:
        """The recent ones on a node that lost a rank, and the one that its cause quotes."""
        verdicts = self.verdicts
        while self._verdicts_used < len(verdicts) and verdicts[self._verdicts_used][1].time < began_at - EVIDENCE_S:
            self._verdicts_used += 1
        recent = [verdict for _, verdict in verdicts[self._verdicts_used :]]
        if not nodes:
            return [v for v in recent if v.time >= began_at or v.reason in incident.cause]
        found = [verdict for verdict in recent if verdict.node in nodes]
        if incident.kind == "planned" and not any(verdict.reason in incident.cause for verdict in found):
            # A move may have waited long for its spare.
            quoted = (v for _, v in reversed(verdicts) if v.node in nodes and f"({v.reason})" in incident.cause)
            found = [*filter(None, [next(quoted, None)]), *found]
        return found
