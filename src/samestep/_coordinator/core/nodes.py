"""Nodes that go silent, come back, or are told to leave."""

import signal

from samestep._coordinator.core import endings, joining, losses, placement
from samestep._coordinator.core.effects import Send
from samestep._coordinator.core.job import Ending, JobModel
from samestep._coordinator.core.membership import Node
from samestep._protocol import messages as m

GONE_S = 0.6  # a closed connection is dialled again sooner than this, if the agent lives
WEAK_AFTER_S = 4.0
MAJORITY_WAIT_S = 30.0
SIGNALS_APART_S = 1.0  # a scheduler's signals reach all nodes within this
DEATHS_BEFORE_LEAVING = 3


def is_weak(job: JobModel) -> bool:
    """Whether another node would probably make a better coordinator."""
    membership = job.membership
    known = {*membership.groups, *membership.nodes.values()}
    limit_s = max(WEAK_AFTER_S, 2 * membership.pace.quiet_s)
    unheard = sum(node.gone_at is None and membership.now - node.heard_at > limit_s for node in known)
    if not membership.groups and job.succession:
        return membership.now - job.began_at > 2 * joining.GRACE_S
    return 2 * unheard > len(known) and membership.now - job.began_at > joining.GRACE_S


def on_heard(job: JobModel, node: Node) -> None:
    membership = job.membership
    node.heard_at, node.gone_at = membership.now, None
    if node.group in membership.missing and node.group is not None:
        # No spare had taken its place, so its workers and its state still count.
        membership.missing.remove(node.group)
        node.is_mourned = False
        if recovery := job.recovery:
            for rank_slot in membership.rank_slots_of(node.group):
                if rank_slot.worker:
                    recovery.causes.pop(rank_slot.rank, None)
        membership.notice(f"node {node.name} is back")
        joining.settle(job)


def watch(job: JobModel) -> None:
    membership = job.membership
    for node in [node for node in membership.nodes.values() if node.group is None and _is_lost(job, node)]:
        placement.evict(membership, node)
        membership.notice(f"the spare node {node.name} is gone")
        _fail_moves_to(job, node, f"its spare node {node.name} was lost; the job trains on")
    _see_off(job)
    lost = [(group, node) for group, node in enumerate(membership.groups) if _is_lost(job, node)]
    _on_lost(job, [(group, node) for group, node in lost if not _is_counted(job, group, node)])
    if membership.missing and len(lost) >= len(membership.missing) and not (job.ended or job.released):
        _replace(job)
    elif job.recovery and not membership.missing:
        _leave_if_failing(job)


def _is_lost(job: JobModel, node: Node) -> bool:
    membership = job.membership
    if node.id == membership.home and node.join:
        return False
    if node.join is None and membership.now - job.began_at < (GONE_S if node.gone_at is not None else joining.GRACE_S):
        return False
    if node.gone_at is not None and membership.now - node.gone_at >= GONE_S:
        return True
    return membership.now - node.heard_at > membership.pace.silent_s


def _is_counted(job: JobModel, group: int, node: Node) -> bool:
    return node.is_mourned or all(rank_slot.done for rank_slot in job.membership.rank_slots_of(group))


def _on_lost(job: JobModel, lost: list[tuple[int, Node]]) -> None:
    membership = job.membership
    if job.released:
        for group, node in lost:
            placement.unassign(membership, group)
            membership.missing.discard(group)
            for rank_slot in membership.rank_slots_of(group):
                rank_slot.done = True
            membership.notice(f"node {node.name} was lost after its script had ended")
        return
    if not lost:
        return
    for group, node in lost:
        membership.missing.add(group)
        node.is_mourned = True
    cause = "; ".join(_cause(node) for _, node in lost[:3])
    if job.unready is not None:
        return
    if not job.uses_samestep:
        endings.restart(job, cause)
        return
    recovery = job.disrupt(cause, min(node.heard_at for _, node in lost))
    for group, node in lost:
        losses.note_onset(job, node, "fell silent" if node.gone_at is None else "lost its agent", node.heard_at)
        recovery.causes.update(
            {rank_slot.rank: f"lost with {_cause(node)}" for rank_slot in membership.rank_slots_of(group)}
        )
    if len(placement.spare_nodes(membership)) < len(membership.missing) and not job.ending:
        membership.notice(f"lost {cause}; waiting for it or for a spare node")


def _cause(node: Node) -> str:
    return f"node {node.name} ({'silent' if node.gone_at is None else 'its agent is gone'})"


def _replace(job: JobModel) -> None:
    membership, recovery = job.membership, job.recovery
    is_saving = bool(recovery and recovery.to_save)
    missing = sorted(membership.missing)
    successors = (
        [membership.nodes.get(membership.home)] * len(missing) if is_saving else list(placement.spare_nodes(membership))
    )
    if len(successors) < len(missing) or not (is_saving or _may_replace(job)):
        return  # an eviction gives up state, so wait until it repairs the job
    for group, successor in zip(missing, successors, strict=False):
        if successor:
            placement.evict(membership, membership.groups[group])
            _place(job, group, successor, is_guest=is_saving)
    if membership.missing:
        return
    if is_saving:
        assert recovery
        recovery.halt(is_node_lost=True)
        return
    membership.persist()
    if job.is_taking_over:
        joining.settle(job)
    else:
        placement.reroute(membership, missing)
    if recovery:
        if missing[0] == 0:  # its store is gone, so those that have yet to connect to it never will
            for worker in [worker for worker in membership.holders() if not worker.is_member]:
                membership.kill(worker)
                recovery.causes[worker.rank] = "lost the job's store in its set-up"
        job.disrupt(recovery.job_cause, recovery.began_at)


def _may_replace(job: JobModel) -> bool:
    """The old workers can't train on while one of them answers to us. And most of a job seldom dies: it is cut off."""
    membership = job.membership
    witnesses = set(range(len(membership.groups))) - membership.missing - membership.unbuilt.keys()
    if not any(membership.now - membership.groups[group].heard_at < membership.pace.quiet_s for group in witnesses):
        return False
    silent = [
        membership.groups[group].heard_at for group in membership.missing if membership.groups[group].gone_at is None
    ]
    return 2 * len(silent) <= len(membership.groups) or membership.now - max(silent) > MAJORITY_WAIT_S


def _place(job: JobModel, group: int, node: Node, is_guest: bool = False) -> None:
    """A guest's snapshot stores are filled only to be saved."""
    membership, old = job.membership, job.membership.groups[group]
    if job.unready is not None:
        job.unready.discard(old.id)
    else:
        membership.unbuilt[group] = None
    job.strikes[old.name] += not old.signalled
    old.group, membership.groups[group] = None, node
    membership.missing.discard(group)
    if not is_guest:
        node.group = group
        if job.recovery:
            job.recovery.new_nodes.append(node.name)


def _leave_if_failing(job: JobModel) -> None:
    """A rank that dies again and again in one step may have a bad node, and not a bug."""
    membership, recovery = job.membership, job.recovery
    if recovery is None or recovery.to_save or recovery.new_nodes or membership.unbuilt or len(membership.groups) == 1:
        return
    failing = {
        membership.group_of(rank)
        for rank in recovery.causes
        if membership.rank_slots[rank].deaths >= DEATHS_BEFORE_LEAVING
        or (
            membership.rank_slots[rank].worker is None
            and membership.rank_slots[rank].deaths
            and membership.node_of(rank).is_unfit
        )
    }
    if len(failing) == 1 and (spares := placement.spare_nodes(membership)) and not recovery.handover:
        group = failing.pop()
        old = membership.groups[group]
        job.moves.call_off(recovery)
        placement.unassign(membership, group)
        _place(job, group, spares[0])
        old.is_shunned = True
        placement.send_layout(membership, old, None)
        why = "a worker died on the unfit node" if old.is_unfit else "workers keep dying on node"
        membership.notice(f"{why} {old.name}, so its ranks go to {spares[0].name}")
        recovery.causes = {
            rank_slot.rank: "left a node that keeps failing" for rank_slot in membership.rank_slots_of(group)
        } | recovery.causes
        membership.persist()
        placement.reroute(membership, [group])
        job.disrupt(recovery.job_cause, recovery.began_at)


def on_signal(job: JobModel, node: Node, number: int) -> None:
    """One node's signal is not the job's verdict. Only that of all is."""
    membership, is_second = job.membership, node.signalled is not None
    node.signalled = node.signalled or (membership.now, number)
    concerns_all = node.group is not None and all(
        other.signalled or group in membership.missing for group, other in enumerate(membership.groups)
    )
    if job.ending:
        if is_second:
            endings.on_signal(job, number)
    elif concerns_all:
        endings.on_signal(job, number)
    elif is_second:
        _dismiss(job, node)


def _see_off(job: JobModel) -> None:
    membership = job.membership
    leaving = [(node, node.signalled) for node in membership.nodes.values() if node.signalled]
    active = sum(node.group is not None for node, _ in leaving)
    for node, (since, number) in leaving:
        waited_s, cause = membership.now - since, f"moved after {signal.Signals(number).name}"
        if job.ending or job.ended or waited_s < SIGNALS_APART_S:
            continue
        can_move = job.moves.are_possible(job.uses_samestep) and job.has_trained
        has_time = can_move and waited_s < membership.settings.shutdown_timeout_s * 2 / 3
        if has_time and any(move.source is node for move in job.moves.queue):
            pass
        elif node.group is None:
            _dismiss(job, node)
        elif has_time and node.recalled and active == 1 and not job.released:
            pass  # its scheduler may yet bring a spare
        elif has_time and len(placement.spare_nodes(membership)) >= active - len(job.moves.queue) and not job.released:
            job.moves.request(node, cause)
        elif active + len(membership.missing) > 1 and job.uses_samestep:
            endings.on_signal(job, number)  # backups cover only one loss at a time
        else:
            _dismiss(job, node)


def _dismiss(job: JobModel, node: Node) -> None:
    membership = job.membership
    assert node.signalled
    why = f"since it {node.recalled.cause}" if node.recalled else f"after {signal.Signals(node.signalled[1]).name}"
    reason = f"node {node.name} leaves the job {why}"
    membership.notice(reason)
    membership.effects.append(
        Send(node.id, m.Shutdown(1, node.signalled[1], "" if node.id == membership.home else reason))
    )
    if node.id == membership.home:
        job.has_left = True
    else:
        del membership.nodes[node.id]
        node.gone_at = membership.now - GONE_S
        _fail_moves_to(job, node, reason)


def _fail_moves_to(job: JobModel, node: Node, reason: str) -> None:
    for move in [move for move in job.moves.queue if move.target is node and node.group is None]:
        job.fail_move(move, reason)


def give_up(job: JobModel) -> None:
    reason = f"no spare was ready within {job.membership.settings.spare_timeout_s:g} s"
    ending = Ending(endings.EXIT_NO_SPARE, reason, is_incident=True)
    if job.unready is None:
        endings.begin_ending(job, ending)
    else:
        endings.end(job, ending)
