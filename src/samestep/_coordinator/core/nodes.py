"""Nodes that go silent, come back, or keep failing, and the spares that replace them."""

from samestep._coordinator.core import departures, endings, placement, wording
from samestep._coordinator.core.causes import LostWithNode, NodesLost, RankEvent
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.joining import GRACE_S
from samestep._coordinator.core.members import Node
from samestep._coordinator.core.recovery import Recovery
from samestep._protocol import messages as m

WEAK_AFTER_S = 4.0
MAJORITY_WAIT_S = 30.0
DEATHS_BEFORE_LEAVING = 3


def is_weak(job: JobModel) -> bool:
    """Whether another node would probably make a better coordinator."""
    membership = job.membership
    leading_s = membership.now - job.began_at
    if not membership.groups and job.takeover:
        return leading_s > 2 * GRACE_S
    known = membership.known_nodes()
    limit_s = max(WEAK_AFTER_S, 2 * membership.pace.quiet_s)
    unheard = sum(node.gone_at is None and membership.now - node.heard_at > limit_s for node in known)
    return 2 * unheard > len(known) and leading_s > GRACE_S


def on_heartbeat(job: JobModel, node: Node, heartbeat: m.Heartbeat) -> None:
    membership = job.membership
    now = membership.now
    if node.group is not None and now - node.heard_at > membership.pace.quiet_s:
        job.restart_hang_timer(now)  # all ranks have had to wait for this node
    node.on_heartbeat(heartbeat.hosts, now, membership.pace)
    if node.group is not None and node.group in membership.missing:
        _on_back(job, node, node.group)
    for seen in heartbeat.activities:
        worker = membership.workers.get(seen.worker)
        if worker:
            worker.on_heartbeat(seen, now)


def _on_back(job: JobModel, node: Node, group: int) -> None:
    """No spare had taken its place, so its workers and its state still count."""
    membership = job.membership
    membership.stop_missing(group)
    node.on_back()
    if job.recovery:
        job.recovery.incident.retract(slot.rank for slot in membership.rank_slots_of(group) if slot.worker)
    membership.notice(f"node {node.name} is back")
    job.finish_takeover_if_complete()


def on_tick(job: JobModel) -> None:
    membership = job.membership
    for node in [node for node in membership.nodes.values() if node.group is None and _is_lost(job, node)]:
        membership.evict(node)
        membership.notice(f"the spare node {node.name} is gone")
        departures.fail_moves_to(job, node, f"its spare node {node.name} was lost; the job trains on")
    departures.handle_signalled_nodes(job)
    lost = [group for group, node in enumerate(membership.groups) if _is_lost(job, node)]
    newly_lost = [group for group in lost if not _is_loss_handled(job, group)]
    if job.is_released:
        _on_lost_after_script(job, newly_lost)
    elif newly_lost:
        _on_lost(job, newly_lost)
    if membership.missing and len(lost) >= len(membership.missing) and not (job.ended or job.is_released):
        _replace_missing(job)
    elif job.recovery and not membership.missing:
        _leave_failing_node(job, job.recovery)


def _is_lost(job: JobModel, node: Node) -> bool:
    membership = job.membership
    if node.id == membership.coordinator_id and node.join:
        return False
    if node.join is None:  # it may still be looking for this coordinator
        grace_s = GRACE_S if node.gone_at is None else departures.GONE_S
        if membership.now - job.began_at < grace_s:
            return False
    if node.gone_at is not None and membership.now - node.gone_at >= departures.GONE_S:
        return True
    return membership.now - node.heard_at > membership.pace.silent_s


def _is_loss_handled(job: JobModel, group: int) -> bool:
    membership = job.membership
    return membership.groups[group].is_declared_lost or all(slot.is_done for slot in membership.rank_slots_of(group))


def _on_lost_after_script(job: JobModel, groups: list[int]) -> None:
    membership = job.membership
    for group in groups:
        membership.vacate(group)
        membership.stop_missing(group)
        for slot in membership.rank_slots_of(group):
            slot.finish()
        membership.notice(f"node {membership.groups[group].name} was lost after its script had ended")


def _on_lost(job: JobModel, groups: list[int]) -> None:
    membership = job.membership
    for group in groups:
        membership.declare_lost(group)
    if job.is_launching:
        return
    lost = [membership.groups[group] for group in groups]
    cause = NodesLost(tuple(LostWithNode(node.name, is_silent=node.gone_at is None) for node in lost))
    if not job.uses_samestep:
        endings.restart(job, wording.describe_job_cause(cause))
        return
    recovery = job.disrupt(cause, min(node.heard_at for node in lost))
    for group, node, loss in zip(groups, lost, cause.nodes, strict=True):
        job.note_silent_fault(node, "fell silent" if loss.is_silent else "lost its agent", node.heard_at)
        recovery.incident.blame(membership.ranks_of(group), loss)
    if len(placement.spare_nodes(membership, for_failure=True)) < len(membership.missing) and not job.ending:
        membership.notice(f"lost {wording.describe_job_cause(cause)}; waiting for it or for a spare node")


def _replace_missing(job: JobModel) -> None:
    membership = job.membership
    recovery = job.recovery
    missing = sorted(membership.missing)
    if recovery and recovery.is_for_saving:
        _host_missing_stores(job, recovery, missing)
        return
    spares = placement.spare_nodes(membership, for_failure=True)
    if len(spares) < len(missing) or not _may_replace(job):
        return  # an eviction gives up state, so wait until it repairs the job
    for group, spare in placement.match_spares(membership, missing, spares).items():
        membership.evict(membership.groups[group])
        _replace(job, group, spare)
    membership.persist()
    placement.warn_of_shared_domains(membership, missing)
    if job.is_taking_over:
        job.finish_takeover_if_complete()
    else:
        placement.reroute(membership, missing)
    if recovery is None:
        return
    if missing[0] == 0:
        _kill_workers_without_store(job, recovery)
    job.disrupt(recovery.incident.job_cause, recovery.incident.began_at)


def _kill_workers_without_store(job: JobModel, recovery: Recovery) -> None:
    """The job's store is gone, so the workers that have yet to connect to it never will."""
    for worker in job.membership.holders():
        if not worker.is_attached:
            job.membership.kill(worker)
            recovery.incident.blame([worker.rank], RankEvent.STORE_LOST_IN_SETUP)


def _host_missing_stores(job: JobModel, recovery: Recovery, missing: list[int]) -> None:
    """The job is ending, so the coordinator's node rebuilds the lost snapshot stores only to save them."""
    membership = job.membership
    own_node = membership.nodes.get(membership.coordinator_id)
    if own_node is None:
        return
    for group in missing:
        membership.evict(membership.groups[group])
        _replace(job, group, own_node, only_to_save=True)
    recovery.halt(is_node_lost=True)


def _may_replace(job: JobModel) -> bool:
    """Fencing: the old workers can't train on as long as another node of their placement obeys this coordinator.

    If most nodes are silent they are more likely cut off than dead, so they get more time.
    """
    membership = job.membership
    witnesses = set(range(len(membership.groups))) - membership.missing - membership.unfilled.keys()
    if not any(membership.is_heard(membership.groups[group]) for group in witnesses):
        return False
    missing_nodes = [membership.groups[group] for group in membership.missing]
    silent_since = [node.heard_at for node in missing_nodes if node.gone_at is None]
    return 2 * len(silent_since) <= len(membership.groups) or membership.now - max(silent_since) > MAJORITY_WAIT_S


def _replace(job: JobModel, group: int, node: Node, only_to_save: bool = False) -> None:
    membership = job.membership
    if job.is_launching:
        job.stop_awaiting(membership.groups[group].id)
    else:
        membership.require_fill(group)
    membership.replace_failed_node(group, node, only_to_save)
    if job.recovery and not only_to_save:
        job.recovery.incident.on_new_node(node.name)


def _leave_failing_node(job: JobModel, recovery: Recovery) -> None:
    """A rank that dies again and again in one step may have a bad node, and not a bug."""
    membership = job.membership
    incident = recovery.incident
    is_changing_nodes = recovery.handover or membership.unfilled
    if recovery.is_for_saving or is_changing_nodes or len(membership.groups) == 1:
        return
    is_to_blame = _has_raised_on_first_new_node if incident.new_nodes else _is_node_to_blame
    failing = {membership.group_of(rank) for rank in incident.rank_causes if is_to_blame(job, rank)}
    if len(failing) != 1:
        return
    spares = placement.spare_nodes(membership, for_failure=True)
    if not spares:
        return
    group = failing.pop()
    spare = placement.match_spares(membership, [group], spares)[group]
    old = membership.groups[group]
    why = "a worker died on the unhealthy node" if old.is_unfit else "workers keep dying on node"
    if incident.new_nodes:
        why = "the script raised on the new node"
    membership.notice(f"{why} {old.name}, so its ranks go to {spare.name}")
    job.moves.call_off(recovery)
    incident.on_node_left(membership.ranks_of(group), RankEvent.LEFT_FAILING_NODE)
    hand_to_spares(job, recovery, {group: spare})


def hand_to_spares(job: JobModel, recovery: Recovery, spares: dict[int, Node]) -> None:
    """For groups whose nodes still obey. Their state comes from its copies, and the nodes become spares."""
    membership = job.membership
    for group, spare in spares.items():
        old = membership.groups[group]
        membership.vacate(group)
        _replace(job, group, spare)
        old.make_last_resort()
        placement.send_layout(membership, old, None)
    membership.persist()
    placement.warn_of_shared_domains(membership, spares)
    placement.reroute(membership, spares)
    if 0 in spares:
        _kill_workers_without_store(job, recovery)
    job.disrupt(recovery.incident.job_cause, recovery.incident.began_at)


def _has_raised_on_first_new_node(job: JobModel, rank: int) -> bool:
    """That node may lack a mount or a driver. So the one further try, which tells a bug, is made on another."""
    assert job.recovery
    slot = job.membership.rank_slots[rank]
    is_there = job.recovery.incident.new_nodes == [job.membership.node_of(rank).name]
    return is_there and slot.worker is None and slot.first_traceback is not None


def _is_node_to_blame(job: JobModel, rank: int) -> bool:
    slot = job.membership.rank_slots[rank]
    if slot.deaths >= DEATHS_BEFORE_LEAVING:
        return True
    return slot.worker is None and slot.deaths > 0 and job.membership.node_of(rank).is_unfit
