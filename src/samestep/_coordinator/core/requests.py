"""What commands ask of the coordinator."""

from samestep._coordinator.core import accounts
from samestep._coordinator.core.criu_migration import PLANNED_ONLY
from samestep._coordinator.core.effects import Reply
from samestep._coordinator.core.job import UNPROTECTED, JobModel
from samestep._coordinator.core.membership import Node
from samestep._protocol import messages as m


def answer(job: JobModel, client: int, request: m.Request) -> None:
    membership = job.membership
    match request:
        case m.AskStatus():
            membership.effects.append(Reply(client, status(job)))
        case m.HoldAtStep():
            job.gate = request.step
            for worker in membership.workers.values():
                worker.edge = None
            membership.tell(membership.workers.values(), request)
            membership.effects.append(Reply(client, m.Outcome(True, "")))
        case m.AskMove():
            what = _what_to_move(job, request)
            if isinstance(what, str):
                membership.effects.append(Reply(client, m.Outcome(False, what)))
            else:
                job.moves.request(what, "moved on request", client)


def _what_to_move(job: JobModel, request: m.AskMove) -> int | Node | str:
    """Or why nothing can be."""
    membership = job.membership
    if request.rank is None:
        named = [node for node in membership.groups if node.name == request.node]
        if not named and any(node.name == request.node for node in membership.nodes.values()):
            return f"{request.node} holds no rank; `samestep status` lists the nodes that do"
        if not named:
            return f"the job has no node {request.node!r}; `samestep status` lists its nodes"
        if len(membership.groups) == 1:
            return f"{request.node} is the job's only node, so there is none to move to; use --rank"
        if named[1:]:
            return f"several nodes are called {request.node}; use --rank, or give each its own --node-name"
        node = named[0]
    elif 0 <= request.rank < len(membership.rank_slots):
        node = membership.node_of(request.rank)
    elif not membership.rank_slots:
        return "the job is still waiting for its nodes"
    else:
        return f"the job has no rank {request.rank}; choose one from 0 to {len(membership.rank_slots) - 1}"
    if not job.moves.are_possible(job.uses_samestep):
        return "the script does not call samestep.attach(), so its ranks can't be moved; start it with --transparent"
    if job.ending or job.released or job.ended:
        return "the job is ending"
    if request.rank is not None and node.join and node.join.spares:
        if not node.ails_as_a_whole:
            return request.rank
        if len(membership.groups) == 1:
            return f"{node.name} fails its health checks, so its spares are not ready; see `samestep check`"
    if len(membership.groups) == 1:
        return "the job has no spare to move to; start it with --spares 1"
    if not any(other.stands_by for other in membership.nodes.values()):
        return "the job has no spare node to move to; start one more with the same command"
    return node


def status(job: JobModel) -> m.Status:
    membership, recovery = job.membership, job.recovery
    state: m.JobState = "running" if job.has_trained else "starting"
    if job.ended:
        state = "failed" if job.ending else "finished"
    elif any(membership.groups[group].is_mourned for group in membership.missing):
        state = "waiting"
    elif job.is_taking_over or (job.succession and not membership.groups):
        state = "recovering"
    elif recovery and (recovery.causes or job.has_trained):
        awaits_spare = any(
            rank_slot.successor and rank_slot.successor.pid is None for rank_slot in membership.rank_slots
        )
        state = "waiting" if awaits_spare else "recovering"
    ranks = []
    for rank_slot in membership.rank_slots:
        worker = rank_slot.worker or rank_slot.successor
        ranks.append(
            m.RankStatus(
                rank_slot.rank,
                membership.node_of(rank_slot.rank).name,
                worker.pid if worker else None,
                rank_slot.protection,
            )
        )
    spares = []
    for node in [node for node in membership.nodes.values() if node.group is not None or not node.recalled]:
        spares += [m.SpareStatus(node.name, spare.pid, spare.ready) for spare in node.spares.values()]
        if membership.groups and node.join and node.group is None and not (node.spares or node.is_reserved):
            spares.append(m.SpareStatus(node.name, node.join.pid, ready=not job.uses_samestep))
        elif membership.settings.is_transparent and node.join:  # no process waits: a move starts its own
            spares += [m.SpareStatus(node.name, node.join.pid, not node.ails_as_a_whole)] * node.join.spares
    unprotected = PLANNED_ONLY if membership.settings.is_transparent else UNPROTECTED
    return m.Status(
        state=state,
        step=membership.step,
        ranks=tuple(ranks),
        spares=tuple(spares),
        generation=membership.generation,
        incidents=job.incidents,
        protection=accounts.describe_protection(membership) if job.uses_samestep else unprotected,
        coordinator=membership.nodes[membership.home].name if membership.home in membership.nodes else "",
    )
