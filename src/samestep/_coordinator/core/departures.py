"""Nodes that got a signal or that the cluster's scheduler wants back, and how many others the job needs from it."""

import signal
from dataclasses import dataclass

from samestep._coordinator.core import endings, placement
from samestep._coordinator.core.causes import MovedAfterSignal, MovedForScheduler
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Node
from samestep._protocol.messages import Reclaimed, Shutdown

GONE_S = 0.6  # a closed connection is dialled again sooner than this, if the agent lives
SIGNALS_APART_S = 1.0  # a scheduler's signals reach all nodes within this
_RETRY_S = 10.0  # after a move that failed


@dataclass(frozen=True)
class Census:
    """What a scheduler needs to know of the job's nodes, by their agents' ids."""

    names: dict[str, str]  # of all that are known, lost ones included
    working: frozenset[str]  # they hold ranks, or are about to, and can keep them
    spares: frozenset[str]
    fresh_spares: frozenset[str]  # ready and healthy, and no rank was ever moved off them
    size: int  # how many hold ranks when all is well; 0 before the job has started and while it ends
    is_calm: bool  # every group has a node that can keep it, and no recovery or move is under way


# The scheduler.


def on_reclaim(job: JobModel, node: Node, reclaim: Reclaimed) -> None:
    was_reclaimed = node.reclaim is not None
    node.on_reclaim(reclaim)
    if node.reclaim and not was_reclaimed:
        as_spare = "it is now a spare of last resort" if reclaim.may_stay else "it is no longer a spare"
        outlook = as_spare if node.group is None else "its ranks move as soon as there is a spare node"
        job.membership.notice(f"node {node.name} {reclaim.cause}; {outlook}")
    elif was_reclaimed and not node.reclaim:
        job.membership.notice(f"node {node.name} is in service again")


def pass_on(job: JobModel, agent: str, reclaim: Reclaimed) -> None:
    """For news that only the coordinator gets. The agent keeps it for the next one, which may need a spare at once."""
    node = job.membership.nodes.get(agent)
    if node is None:
        return
    known_cause = node.reclaim.cause if node.reclaim else ""
    if reclaim.cause != known_cause:
        on_reclaim(job, node, reclaim)
        job.membership.send(agent, reclaim)


def on_tick(job: JobModel) -> None:
    """Moves the ranks off reclaimed nodes. Training goes on meanwhile, however long a spare takes to come."""
    membership = job.membership
    queue = job.moves.queue
    if job.ending or job.is_released or job.recovery:
        return
    for move in list(queue):
        if move.target and move.target.reclaim and move.target.reclaim.is_for_good:
            fail_moves_to(job, move.target, f"its spare node {move.target.name} {move.target.reclaim.cause}")
    for node in membership.nodes.values():
        if node.reclaim is None or any(node in (move.source, move.target) for move in queue):
            continue
        if node.group is None:
            if node.reclaim.is_for_good:
                node.on_signal(signal.SIGTERM.value, membership.now)
        elif job.can_move and membership.now - node.move_asked_at > _RETRY_S:
            promised_spares = sum(move.source is not None and move.target is None for move in queue)
            if len(placement.spare_nodes(membership)) > promised_spares:
                node.on_move_asked(membership.now)
                job.moves.request(node, MovedForScheduler(node.name, node.reclaim.cause))


def census(job: JobModel) -> Census:
    membership = job.membership
    # Spares that are quiet just now count too, because a borrowed pod may cost other work its node.
    idle = [node for node in membership.nodes.values() if node.group is None and not node.is_reserved]
    spares = [node for node in idle if not (node.is_leaving or node.is_unfit)]
    ready = [node for node in placement.spare_nodes(membership) if placement.is_ready(membership, node)]
    working = _working_nodes(job)
    is_running = not (job.ending or job.is_released or job.is_over_here)
    # Until its nodes have found a new coordinator, all look lost.
    are_losses_known = not job.is_taking_over or any(node.is_declared_lost for node in membership.groups)
    return Census(
        names={node.id: node.name for node in membership.known_nodes()},
        working=frozenset(node.id for node in working),
        spares=frozenset(node.id for node in spares),
        fresh_spares=frozenset(node.id for node in ready if not (node.is_last_resort or node.is_unhealthy)),
        size=len(membership.groups) if is_running and are_losses_known else 0,
        is_calm=len(working) == len(membership.groups) and not (job.recovery or job.moves.queue),
    )


def _working_nodes(job: JobModel) -> set[Node]:
    membership = job.membership
    sources = {move.source for move in job.moves.queue}
    nodes = {node for node in membership.groups if not (node.group in membership.missing or node in sources)}
    nodes |= {node for node in membership.nodes.values() if node.is_reserved}
    # Only one unfit node at a time is written off, since an issue that all nodes have moves none.
    first_unfit = next((node for node in membership.groups if node.is_unfit), None)
    return {node for node in nodes if not (node.is_leaving or node is first_unfit)}


# Signals.


def on_signal(job: JobModel, node: Node, number: int) -> None:
    """The job stops only if all of its nodes get a signal. A node that gets a second one leaves at once."""
    membership = job.membership
    is_second = node.signalled is not None
    node.on_signal(number, membership.now)
    concerns_all = node.group is not None and all(
        other.signalled or other.is_declared_lost for other in membership.groups
    )
    if job.ending:
        if is_second:
            endings.stop_for_signal(job, number)
    elif concerns_all:
        endings.stop_for_signal(job, number)
    elif is_second:
        _dismiss(job, node)


def handle_signalled_nodes(job: JobModel) -> None:
    """Moves a node's ranks off it if there is the time and a spare, and then lets it exit."""
    membership = job.membership
    if job.is_taking_over and not all(membership.groups[group].is_declared_lost for group in membership.missing):
        return  # nodes that are still looking for this coordinator are not lost
    signalled = {node: node.signalled for node in membership.nodes.values() if node.signalled}
    with_ranks = sum(node.group is not None for node in signalled)
    for node, (since, number) in signalled.items():
        waited_s = membership.now - since
        if job.ending or job.ended or waited_s < SIGNALS_APART_S:
            continue
        has_time = job.can_move and waited_s < membership.settings.shutdown_timeout_s * 2 / 3
        may_start_move = has_time and not job.is_released
        if has_time and any(move.source is node for move in job.moves.queue):
            pass  # its move is under way
        elif has_time and node.id == membership.coordinator_id and job.recovery and job.recovery.is_saving_first:
            pass  # it leads the save
        elif node.group is None:
            _dismiss(job, node)
        elif may_start_move and node.reclaim and with_ranks == 1:
            pass  # its scheduler may yet bring a spare
        elif may_start_move and len(placement.spare_nodes(membership)) >= with_ranks - len(job.moves.queue):
            job.moves.request(node, MovedAfterSignal(number))
        elif with_ranks + len(membership.missing) > 1 and job.uses_samestep:
            endings.stop_for_signal(job, number)  # backups cover only one loss at a time
        else:
            _dismiss(job, node)


def _dismiss(job: JobModel, node: Node) -> None:
    membership = job.membership
    assert node.signalled
    _, number = node.signalled
    why = f"since it {node.reclaim.cause}" if node.reclaim else f"after {signal.Signals(number).name}"
    reason = f"node {node.name} leaves the job {why}"
    membership.notice(reason)
    if node.id == membership.coordinator_id:
        membership.send(node.id, Shutdown(1, number))
        job.leave()
    else:
        membership.send(node.id, Shutdown(1, number, reason))
        membership.dismiss(node)
        node.on_disconnected(membership.now - GONE_S)  # so that it counts as lost at once
        fail_moves_to(job, node, reason)


def fail_moves_to(job: JobModel, node: Node, reason: str) -> None:
    for move in [move for move in job.moves.queue if move.target is node and node.group is None]:
        job.fail_move(move, reason)
