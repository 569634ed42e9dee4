"""Nodes that the cluster's scheduler wants back, and how many others the job needs from it."""

import signal
from dataclasses import dataclass

from samestep._coordinator.core import placement
from samestep._coordinator.core.effects import Send
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.membership import Node
from samestep._protocol.messages import Recalled

_RETRY_S = 10.0  # after a move that failed


@dataclass(frozen=True)
class Census:
    """Nodes by their agents' ids."""

    names: dict[str, str]  # of all that are known, lost ones included
    working: frozenset[str]  # they hold ranks, or are about to, and can keep them
    spares: frozenset[str]
    fresh_spares: frozenset[str]  # ready and sound, and no rank was ever moved off them
    size: int  # how many hold ranks when all is well; 0 before the job has started and while it ends
    is_calm: bool


def on_recalled(job: JobModel, node: Node, recalled: Recalled) -> None:
    before, node.recalled = node.recalled, recalled if recalled.cause else None
    if node.recalled and not before:
        outlook = "it is no longer a spare" if node.group is None else "its ranks move as soon as there is a spare node"
        job.membership.notice(f"node {node.name} {recalled.cause}; {outlook}")
    elif before and not node.recalled:
        job.membership.notice(f"node {node.name} is in service again")


def pass_on(job: JobModel, agent: str, recalled: Recalled) -> None:
    """For news that only the coordinator gets. The agent keeps it for the next one, which may need a spare at once."""
    node = job.membership.nodes.get(agent)
    if node and recalled.cause != (node.recalled.cause if node.recalled else ""):
        on_recalled(job, node, recalled)
        job.membership.effects.append(Send(agent, recalled))


def watch(job: JobModel) -> None:
    """Training goes on meanwhile, however long a spare takes to come."""
    membership, queue = job.membership, job.moves.queue
    if job.ending or job.released or job.recovery:
        return
    can_move = job.moves.are_possible(job.uses_samestep) and job.has_trained
    for node in membership.nodes.values():
        if node.recalled is None or any(node in (move.source, move.target) for move in queue):
            continue
        if node.group is None:
            if node.recalled.is_for_good:
                node.signalled = node.signalled or (membership.now, signal.SIGTERM.value)
        elif can_move and membership.now - node.move_asked_at > _RETRY_S:
            promised = sum(move.source is not None and move.target is None for move in queue)
            if len(placement.spare_nodes(membership)) > promised:
                node.move_asked_at = membership.now
                job.moves.request(node, f"moved off node {node.name}, which {node.recalled.cause}")


def census(job: JobModel) -> Census:
    membership = job.membership
    known = {*membership.nodes.values(), *membership.groups}
    # Also those that are quiet just now: a borrowed pod may cost other work its node.
    spares = [
        n for n in membership.nodes.values() if n.group is None and not (n.is_reserved or n.recalled or n.signalled)
    ]
    spares = [node for node in spares if not node.is_unfit]
    sources = {move.source for move in job.moves.queue}
    working = {node for node in membership.groups if not (node.group in membership.missing or node in sources)}
    working |= {node for node in membership.nodes.values() if node.is_reserved}
    working = {node for node in working if not (node.recalled or node.signalled)}
    # One at a time, since a sign that all nodes show moves none.
    working -= set([node for node in membership.groups if node.is_unfit][:1])
    is_on = not (job.ending or job.ended or job.released or job.has_left)
    # Until its nodes have found a new coordinator, all look lost.
    is_known = not job.is_taking_over or any(node.is_mourned for node in membership.groups)
    return Census(
        names={node.id: node.name for node in known},
        working=frozenset(node.id for node in working),
        spares=frozenset(node.id for node in spares),
        fresh_spares=frozenset(
            node.id
            for node in placement.spare_nodes(membership)
            if placement.is_ready(membership, node) and not (node.is_shunned or node.is_ailing)
        ),
        size=len(membership.groups) if is_on and is_known else 0,
        is_calm=len(working) == len(membership.groups) and not (job.recovery or job.moves.queue),
    )
