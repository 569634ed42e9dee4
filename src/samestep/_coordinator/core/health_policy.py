"""Turns health verdicts into planned moves, one at a time, and holds back where a move would do more harm than good."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from samestep._coordinator.core import placement
from samestep._coordinator.core.effects import Record, Say, Send
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.membership import Node
from samestep._protocol import events
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.messages import AvoidGpu, Health

RETRY_S = 60.0
_HOUR_S = 3600.0


@dataclass(frozen=True)
class _Case:
    node: Node
    verdict: HealthVerdict
    rank: int | None  # None: all of the node

    @property
    def key(self) -> tuple[object, ...]:
        return self.node.id, *self.verdict.key, self.rank


def record(job: JobModel, verdict: HealthVerdict, say: bool = True) -> None:
    event = events.VerdictLogged(
        verdict.node, verdict.action, verdict.sign, verdict.subject, verdict.reason, verdict.evidence
    )
    job.membership.effects += [Record(event), Say(verdict.describe())] if say else [Record(event)]


def on_health(job: JobModel, node: Node, health: Health) -> None:
    node.health = health
    for verdict in health.fresh:
        # A fault of the whole cluster is in the log for every node, and on the console for a few.
        job.care.said[verdict.sign] += 1
        record(job, verdict, say=job.care.said[verdict.sign] <= 3 or verdict.action == Action.LEAVE)
    if health.blind_spots:
        job.say_once(f"health checks go without {' and '.join(health.blind_spots)}")


def _cases(job: JobModel) -> Iterator[_Case]:
    membership = job.membership
    for node in membership.nodes.values():
        for issue in node.health.issues:
            workers = filter(None, map(membership.workers.get, issue.workers or ()))
            ranks = [worker.rank for worker in workers if membership.rank_slots[worker.rank].worker is worker]
            yield from (_Case(node, issue.verdict, rank) for rank in ranks)
            if issue.workers is None or (issue.verdict.action == Action.LEAVE and not ranks):
                yield _Case(node, issue.verdict, None)
    for worker in membership.holders():
        if worker.verdict:
            yield _Case(membership.node_of(worker.rank), worker.verdict, worker.rank)


def watch(job: JobModel) -> None:
    membership, state = job.membership, job.care
    cases = sorted(_cases(job), key=lambda case: -case.verdict.action.gravity)
    # Other nodes get the time to show the same sign.
    state.due_at = {
        case.key: state.due_at.get(case.key, membership.now + membership.settings.settle_s) for case in cases
    }
    is_busy = job.recovery or job.moves.queue or job.ending or job.released or job.is_taking_over or membership.missing
    if is_busy or not (cases and job.moves.are_possible(job.uses_samestep) and job.has_trained):
        return
    nodes_by_sign = Counter(
        sign for node in membership.nodes.values() for sign in {issue.verdict.sign for issue in node.health.issues}
    )
    sound_spares = sum(not node.is_ailing for node in placement.spare_nodes(membership))
    for case in cases:
        if case.node.group is None or membership.now < state.due_at[case.key]:
            continue
        what = _what_to_move(job, case, nodes_by_sign[case.verdict.sign], sound_spares)
        if isinstance(what, str):
            who = "no node's ranks are moved" if case.rank is None else "no rank is moved"
            job.say_once(f"{who} for the sign '{case.verdict.sign}': {what}")
            continue
        state.due_at[case.key] = membership.now + RETRY_S
        state.moved_at.append(membership.now)
        if isinstance(what, Node):
            what.is_suspect = True  # idle, it will soon look well
            job.moves.request(what, f"moved off node {what.name} ({case.verdict.reason})")
        else:
            if (worker := membership.rank_slots[what].worker) and worker.verdict is case.verdict:
                membership.effects.append(Send(case.node.id, AvoidGpu(worker.name)))
            job.moves.request(what, f"moved ({case.verdict.reason})")
        return


def _what_to_move(job: JobModel, case: _Case, nodes_with_sign: int, spare_nodes: int) -> int | Node | str:
    """Or why nothing is moved."""
    node, action = case.node, case.verdict.action
    if nodes_with_sign > 1 and 2 * nodes_with_sign > len(job.membership.nodes):
        return "most nodes show it, so its cause is not in any one of them"
    if refusal := action != Action.LEAVE and why_not_now(job):
        return refusal
    if action == Action.RESTART and case.rank is not None:
        return case.rank
    free_gpus = node.health.free_gpus
    local = 0 if case.rank is None or not node.join else node.join.spares if free_gpus is None else free_gpus
    reserved = 0 if action == Action.LEAVE else job.membership.settings.care.reserved_spares
    if spare_nodes > reserved and (action == Action.LEAVE or local <= reserved):
        return node
    if local > reserved and case.rank is not None:
        return case.rank
    return "the spares left are reserved for failures" if local or spare_nodes else "there is no sound spare"


def why_not_now(job: JobModel) -> str:
    state, most = job.care, job.membership.settings.care.moves_per_hour
    state.moved_at = [at for at in state.moved_at if job.membership.now - at < _HOUR_S]
    return f"the limit of {most} moves an hour is reached" if len(state.moved_at) >= most else ""
