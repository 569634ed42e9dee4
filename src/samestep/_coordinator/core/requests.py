"""What commands ask of the coordinator."""

from samestep._coordinator.core import exposure, wording
from samestep._coordinator.core.causes import RankEvent
from samestep._coordinator.core.effects import Reply
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Node
from samestep._coordinator.core.membership import Membership
from samestep._protocol import messages as m


def answer(job: JobModel, client: int, request: m.AskStatus | m.AskMove) -> None:
    """A move that is accepted is answered once it is over."""
    membership = job.membership
    match request:
        case m.AskStatus():
            membership.emit(Reply(client, status(job)))
        case m.AskMove():
            what = _what_to_move(job, request)
            if isinstance(what, m.Outcome):
                membership.emit(Reply(client, what))
            else:
                job.moves.request(what, RankEvent.MOVED_ON_REQUEST, client)


def _refusal(text: str) -> m.Outcome:
    return m.Outcome(False, text)


def _find_node(membership: Membership, request: m.AskMove) -> Node | m.Outcome:
    """The node that the request names, or that holds the rank that it names."""
    if request.rank is not None:
        ranks = len(membership.rank_slots)
        if not ranks:
            return _refusal("the job is still waiting for its nodes")
        if not 0 <= request.rank < ranks:
            return _refusal(f"the job has no rank {request.rank}; choose one from 0 to {ranks - 1}")
        return membership.node_of(request.rank)
    named = [node for node in membership.groups if node.name == request.node]
    if not named and any(node.name == request.node for node in membership.nodes.values()):
        return _refusal(f"{request.node} holds no rank; `samestep status` lists the nodes that do")
    if not named:
        return _refusal(f"the job has no node {request.node!r}; `samestep status` lists its nodes")
    if len(membership.groups) == 1:
        return _refusal(f"{request.node} is the job's only node, so there is none to move to; use --rank")
    if len(named) > 1:
        return _refusal(f"several nodes are called {request.node}; use --rank, or give each its own --node-name")
    return named[0]


def _what_to_move(job: JobModel, request: m.AskMove) -> int | Node | m.Outcome:
    """A rank moves alone if its node has a spare, and else with all the ranks of its node."""
    membership = job.membership
    node = _find_node(membership, request)
    if isinstance(node, m.Outcome):
        return node
    if not job.supports_moves:
        return _refusal(
            "the script does not call samestep.attach(), so its ranks can't be moved; start it with --transparent"
        )
    if job.ending or job.is_released or job.ended:
        return _refusal("the job is ending")
    if request.rank is not None and node.join and node.join.spares:
        if not node.has_node_wide_issue:
            return request.rank
        if len(membership.groups) == 1:
            return _refusal(f"{node.name} fails its health checks, so its spares are not ready; see `samestep check`")
    if len(membership.groups) == 1:
        return _refusal("the job has no spare to move to; start it with --spares 1")
    if not any(other.is_standing_by for other in membership.nodes.values()):
        return _refusal("the job has no spare node to move to; start one more with the same command")
    return node


def status(job: JobModel) -> m.Status:
    membership = job.membership
    exposures = exposure.find_unprotected(job)
    ranks = []
    for slot in membership.rank_slots:
        worker = slot.worker or slot.successor
        pid = worker.pid if worker else None
        reason = wording.describe_exposure(exposures[slot.rank]) if slot.rank in exposures else ""
        ranks.append(m.RankStatus(slot.rank, membership.node_of(slot.rank).name, pid, slot.protection, reason))
    if job.uses_samestep:
        protection = wording.describe_protection(membership, exposures, job.checkpoints.trouble)
    else:
        protection = wording.describe_unprotected(membership)
    own_node = membership.nodes.get(membership.coordinator_id)
    return m.Status(
        state=_state(job),
        step=membership.step,
        ranks=tuple(ranks),
        spares=tuple(spare for node in membership.nodes.values() for spare in _spares_on(job, node)),
        generation=membership.generation,
        incidents=job.incidents,
        protection=protection,
        coordinator=own_node.name if own_node else "",
        inexact=job.exactness.record.inexact,
        uncarried=job.exactness.record.uncarried,
    )


def _state(job: JobModel) -> m.JobState:
    membership = job.membership
    if job.ended:
        return "failed" if job.ending else "finished"
    if any(membership.groups[group].is_declared_lost for group in membership.missing):
        return "waiting"
    if job.is_taking_over or (job.takeover and not membership.groups):
        return "recovering"
    if job.recovery and (job.recovery.incident.rank_causes or job.has_trained):
        awaits_spare = any(slot.successor and slot.successor.pid is None for slot in membership.rank_slots)
        return "waiting" if awaits_spare else "recovering"
    return "running" if job.has_trained else "starting"


def _spares_on(job: JobModel, node: Node) -> list[m.SpareStatus]:
    if node.group is None and node.reclaim:
        return []
    spares = [m.SpareStatus(node.name, spare.pid, spare.is_ready) for spare in node.spares.values()]
    if node.join is None:
        return spares
    if job.membership.groups and node.group is None and not (node.spares or node.is_reserved):
        spares.append(m.SpareStatus(node.name, node.join.pid, ready=not job.uses_samestep))
    elif job.membership.settings.is_transparent:  # no process waits: a move starts its own
        spares += [m.SpareStatus(node.name, node.join.pid, not node.has_node_wide_issue)] * node.join.spares
    return spares
