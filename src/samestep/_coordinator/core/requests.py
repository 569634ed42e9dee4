"""What commands ask of the coordinator."""

from samestep._coordinator.core import endings, exposure, hangs, wording
from samestep._coordinator.core.causes import RankEvent
from samestep._coordinator.core.effects import Reply
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Node
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.core.stalls import StallMonitor, awaits_spare
from samestep._protocol import messages as m


def answer(job: JobModel, stalls: StallMonitor, client: int, request: m.AskStatus | m.AskMove) -> None:
    """A move that is accepted is answered once it is over."""
    membership = job.membership
    match request:
        case m.AskStatus():
            membership.emit(Reply(client, status(job, stalls)))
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


def status(job: JobModel, stalls: StallMonitor) -> m.Status:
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
    state = _state(job)
    condition, reason = _condition(job, stalls, state)
    replay = "" if job.ending else membership.transfers.data_replays.describe(membership.workers)
    return m.Status(
        state=state,
        step=membership.step,
        ranks=tuple(ranks),
        spares=tuple(spare for node in membership.nodes.values() for spare in _spares_on(job, node)),
        generation=membership.generation,
        incidents=job.incidents,
        protection=protection,
        coordinator=own_node.name if own_node else "",
        inexact=job.exactness.record.inexact,
        uncarried=job.exactness.record.uncarried,
        condition=condition,
        reason="; ".join(filter(None, [reason, replay])),
        pause=endings.open_pause(job),
        last_step_age_s=None if stalls.stepped_at is None else round(membership.now - stalls.stepped_at, 3),
        spares_wanted=sum(node.join.spares for node in membership.nodes.values() if node.join),
        spare_nodes_wanted=membership.settings.spare_nodes,
        checkpoint_every_s=job.checkpoints.planned_interval_s or 0.0,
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
        return "waiting" if awaits_spare(job) else "recovering"
    return "running" if job.has_trained else "starting"


def _condition(job: JobModel, stalls: StallMonitor, state: m.JobState) -> tuple[m.Condition, str]:
    """With the reason for it."""
    membership = job.membership
    settings = membership.settings
    if job.ended:
        return endings.outcome(job), job.ending.reason if job.ending else ""
    if job.ending:
        return "stopping", job.ending.reason
    causes = job.recovery.incident.describe_causes() if job.recovery else ""
    if state == "waiting":
        limit = f"the job gives up after {settings.spare_timeout_s:g} s without a spare (--spare-timeout)"
        return "waiting_for_spare", f"{causes}; {limit}" if causes else limit
    if state == "recovering" and job.recovery:
        is_move = job.recovery.incident.is_planned and job.recovery.incident.rank_causes
        return "moving" if is_move else "recovering", causes
    if state == "recovering":
        return "recovering", "the coordinator was lost, and the nodes are joining its successor"
    if not membership.groups:
        return "waiting_for_nodes", f"{len(membership.nodes)} of {settings.nodes} nodes have joined"
    if state == "starting":
        return "starting", "the job resumes from a checkpoint" if job.recovery else "the script is in its set-up"
    if stalls.stalled_since is not None:
        quiet = f"no rank has made progress for {membership.now - stalls.stalled_since:.0f} s"
        return "stalled", f"{quiet}: {hangs.describe_workers(membership.holders())}"
    return "running", ""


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
