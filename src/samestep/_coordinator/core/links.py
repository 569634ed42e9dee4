"""Outages that pass: a link that flaps, and a path that fails while another holds."""

from samestep._coordinator.core import health_policy, losses, placement
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.membership import Node
from samestep._protocol.cluster import merge_hosts
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.messages import Outage

FLAPS_BEFORE_A_MOVE = 3
FLAP_WINDOW_S = 600.0
SAME_OUTAGE_S = 2.0
FIRST_HOLD_DOWN_S = 5.0  # doubles with each detour, so that a path that flaps is left alone
LONGEST_HOLD_DOWN_S = 600.0


def on_heartbeat(job: JobModel, node: Node, hosts: tuple[str, ...]) -> None:
    if job.membership.now - node.heard_at > job.membership.pace.quiet_s and node.group is not None:
        job.quiet_since = job.membership.now
    if job.membership.now - node.heard_at > job.membership.pace.quiet_s / 2 + job.membership.pace.heartbeat_s:
        node.back_at = job.membership.now
    if any(hosts):
        node.hosts = merge_hosts(hosts, node.hosts)
        node.paths_up = tuple(map(bool, hosts))


def on_outage(job: JobModel, node: Node, outage: Outage) -> None:
    job.outages.setdefault(node, (job.membership.now, outage.lasted_s))


def watch(job: JobModel) -> None:
    if len(job.membership.groups) > 1 and not (job.released or job.ending or job.is_taking_over):
        _blame_outages(job)
        _choose_path(job)


def _blame_outages(job: JobModel) -> None:
    """Agents see only their line to the coordinator. If most of them lost it at once, its link is the bad one."""
    membership = job.membership
    if not job.outages or membership.now - next(iter(job.outages.values()))[0] < SAME_OUTAGE_S:
        return
    outages, job.outages = job.outages, {}
    if len(outages) > 1 and 2 * len(outages) > len(membership.nodes) - 1 and membership.home in membership.nodes:
        outages = {membership.nodes[membership.home]: max(outages.values(), key=lambda outage: outage[1])}
    for node, (_, lasted_s) in outages.items():
        node.outages = [at for at in node.outages if membership.now - at < FLAP_WINDOW_S] + [membership.now]
        membership.notice(f"node {node.name}'s link was down for {lasted_s:.1f} s")
        if len(node.outages) >= FLAPS_BEFORE_A_MOVE:
            node.is_shunned = True
            _on_flapping(job, node)


def _on_flapping(job: JobModel, node: Node) -> None:
    membership = job.membership
    evidence = tuple(f"an outage ended {membership.now - at:.0f} s ago" for at in node.outages[-8:])
    verdict = HealthVerdict(node.name, Action.MOVE, "outages", "its link keeps flapping", evidence)
    health_policy.record(job, verdict, say=False)
    better = sum(not (spare.is_shunned or spare.is_ailing) for spare in placement.spare_nodes(membership))
    can_move = node.group is not None and job.moves.are_possible(job.uses_samestep)
    if not can_move or better <= membership.settings.care.reserved_spares:
        return
    if not health_policy.why_not_now(job):
        job.care.moved_at.append(membership.now)
        job.moves.request(node, f"moved off node {node.name}, whose link keeps flapping")


def _choose_path(job: JobModel) -> None:
    """All nodes use the same one: a node that has lost a network can't reach the others' addresses on it."""
    membership = job.membership
    heard = [
        node for node in membership.groups if node.join and membership.now - node.heard_at < membership.pace.quiet_s
    ]
    # After an outage of all its paths, a node's come back one by one.
    if len(heard) < len(membership.groups) or any(
        membership.now - node.back_at < 2 * membership.pace.quiet_s for node in heard
    ):
        return
    sound = [path for path in range(len(heard[0].paths_up)) if all(node.has_path(path) for node in heard)]
    if 0 not in sound:
        job.first_path_down_at = membership.now
    if not sound or not job.uses_samestep or job.unready is not None:
        return
    hold_down_s = min(FIRST_HOLD_DOWN_S * 2 ** min(job.detours - 1, 10), LONGEST_HOLD_DOWN_S)
    if membership.path not in sound:
        cut_off = [node for node in heard if not node.has_path(membership.path)]
        blamed = cut_off[0] if len(cut_off) == 1 else membership.nodes[membership.home]
        loss, since = f"lost network path {membership.path + 1}", membership.now - membership.pace.quiet_s
        job.detours += 1
        losses.note_onset(job, blamed, loss, since)
        _switch(job, sound[0], f"node {blamed.name} {loss}", since)
    elif (
        membership.path
        and membership.now - job.first_path_down_at > hold_down_s
        and not (job.recovery or job.moves.queue)
    ):
        _switch(job, 0, "network path 1 is sound again", membership.now)
        assert job.recovery
        job.recovery.kind = "planned"


def _switch(job: JobModel, path: int, cause: str, since: float) -> None:
    job.membership.path = path
    job.membership.notice(f"{cause}; traffic moves to path {path + 1}")
    job.disrupt(cause, since)
    placement.reroute(job.membership)
