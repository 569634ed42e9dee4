"""Turns health verdicts into planned moves, one at a time, and holds back where a move would do more harm than good."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from samestep._coordinator.core import placement
from samestep._coordinator.core.causes import MovedForVerdict, RankCause
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Node
from samestep._protocol import events
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.messages import AvoidGpu, Health

RETRY_S = 60.0
_HOUR_S = 3600.0
_MOST_CONSOLE_LINES = 3  # for one symptom


class _NoMove(Enum):
    """Why nothing is moved. The value is for the console."""

    WIDESPREAD = "most nodes show it, so its cause is not in any one of them"
    OVER_BUDGET = "the limit of {moves_per_hour} moves an hour is reached"
    SPARES_RESERVED = "the spares left are reserved for failures"
    NO_SPARE = "there is no healthy spare"


@dataclass(frozen=True)
class _MoveCandidate:
    node: Node
    verdict: HealthVerdict
    rank: int | None  # None: all of the node

    @property
    def key(self) -> tuple[object, ...]:
        return self.node.id, *self.verdict.key, self.rank


def record_verdict(job: JobModel, verdict: HealthVerdict, say: bool = True) -> None:
    event = events.VerdictLogged(
        verdict.node, verdict.action, verdict.sign, verdict.subject, verdict.reason, verdict.evidence
    )
    job.membership.record(event)
    if say:
        job.membership.say(verdict.describe())


class HealthPolicy:
    """Acts on the gravest verdict that has held for a while, and only when the job is otherwise at rest.

    A move on a mere warning counts against an hourly budget, and never takes a spare that is reserved for failures.
    """

    def __init__(self, job: JobModel) -> None:
        self._job = job
        self._membership = job.membership
        self._limits = job.membership.settings.health_policy
        self._due_at: dict[tuple[object, ...], float] = {}  # by candidate
        self._moved_at: list[float] = []
        self._verdicts_by_symptom: Counter[str] = Counter()

    def on_health(self, node: Node, health: Health) -> None:
        node.on_health(health)
        for verdict in health.fresh:
            # A fault of the whole cluster is in the log for every node, and on the console for a few.
            self._verdicts_by_symptom[verdict.sign] += 1
            is_news = self._verdicts_by_symptom[verdict.sign] <= _MOST_CONSOLE_LINES
            record_verdict(self._job, verdict, say=is_news or verdict.action == Action.LEAVE)
        if health.blind_spots:
            self._job.say_once(f"health checks run without {' and '.join(health.blind_spots)}")

    def recent_moves(self) -> list[float]:
        """The times of those that count against the budget."""
        return [at for at in self._moved_at if self._membership.now - at < _HOUR_S]

    def inherit_moves(self, moved_at: list[float]) -> None:
        self._moved_at = moved_at

    def is_within_budget(self) -> bool:
        return len(self.recent_moves()) < self._limits.moves_per_hour

    def request_move(self, what: int | Node, cause: RankCause) -> None:
        """Counts it against the budget."""
        self._moved_at = [*self.recent_moves(), self._membership.now]
        self._job.moves.request(what, cause)

    def on_tick(self) -> None:
        job = self._job
        membership = self._membership
        candidates = sorted(self._candidates(), key=lambda candidate: -candidate.verdict.action.severity)
        settled_at = membership.now + membership.settings.settle_s  # other nodes get the time to show the same symptom
        self._due_at = {candidate.key: self._due_at.get(candidate.key, settled_at) for candidate in candidates}
        is_busy = job.recovery or job.moves.queue or job.is_taking_over or membership.missing
        if not candidates or is_busy or job.ending or job.is_released or not job.can_move:
            return
        nodes_by_symptom: Counter[str] = Counter()
        for node in membership.nodes.values():
            nodes_by_symptom.update({issue.verdict.sign for issue in node.health.issues})
        healthy_spare_nodes = sum(not node.is_unhealthy for node in placement.spare_nodes(membership))
        for candidate in candidates:
            if candidate.node.group is None or membership.now < self._due_at[candidate.key]:
                continue
            what = self._what_to_move(candidate, nodes_by_symptom[candidate.verdict.sign], healthy_spare_nodes)
            if isinstance(what, _NoMove):
                self._explain(candidate, what)
            else:
                self._move(candidate, what)
                return

    def _candidates(self) -> Iterator[_MoveCandidate]:
        membership = self._membership
        for node in membership.nodes.values():
            for issue in node.health.issues:
                workers = filter(None, map(membership.workers.get, issue.workers or ()))
                ranks = [worker.rank for worker in workers if membership.is_holder(worker)]
                yield from (_MoveCandidate(node, issue.verdict, rank) for rank in ranks)
                if issue.workers is None or (issue.verdict.action == Action.LEAVE and not ranks):
                    yield _MoveCandidate(node, issue.verdict, None)
        for worker in membership.holders():
            if worker.verdict:
                yield _MoveCandidate(membership.node_of(worker.rank), worker.verdict, worker.rank)

    def _what_to_move(self, candidate: _MoveCandidate, nodes_affected: int, spare_nodes: int) -> int | Node | _NoMove:
        must_leave = candidate.verdict.action == Action.LEAVE
        if nodes_affected > 1 and 2 * nodes_affected > len(self._membership.nodes):
            return _NoMove.WIDESPREAD
        if not must_leave and not self.is_within_budget():
            return _NoMove.OVER_BUDGET
        if candidate.verdict.action == Action.RESTART and candidate.rank is not None:
            return candidate.rank
        local_spares = _count_local_spares(candidate)
        reserved = 0 if must_leave else self._limits.reserved_spares
        if spare_nodes > reserved and (must_leave or local_spares <= reserved):
            return candidate.node
        if local_spares > reserved and candidate.rank is not None:
            return candidate.rank
        return _NoMove.SPARES_RESERVED if local_spares or spare_nodes else _NoMove.NO_SPARE

    def _explain(self, candidate: _MoveCandidate, why: _NoMove) -> None:
        who = "no node's ranks are moved" if candidate.rank is None else "no rank is moved"
        reason = why.value.format(moves_per_hour=self._limits.moves_per_hour)
        self._job.say_once(f"{who} for the symptom '{candidate.verdict.sign}': {reason}")

    def _move(self, candidate: _MoveCandidate, what: int | Node) -> None:
        verdict = candidate.verdict
        self._due_at[candidate.key] = self._membership.now + RETRY_S
        if isinstance(what, Node):
            what.suspect()  # once it is idle, its checks will soon pass again
            self.request_move(what, MovedForVerdict(verdict.reason, what.name))
            return
        worker = self._membership.rank_slots[what].worker
        if worker and worker.verdict is verdict:  # its agent does not know of the coordinator's own verdicts
            self._membership.send(candidate.node.id, AvoidGpu(worker.name))
        self.request_move(what, MovedForVerdict(verdict.reason))


def _count_local_spares(candidate: _MoveCandidate) -> int:
    node = candidate.node
    if candidate.rank is None or node.join is None:
        return 0
    return node.join.spares if node.health.free_gpus is None else node.health.free_gpus
