"""Outages that pass: a link that flaps, and a network path that fails while another holds."""

from samestep._coordinator.core import placement, wording
from samestep._coordinator.core.causes import JobCause, JobEvent, MovedForFlapping, PathLost
from samestep._coordinator.core.health_policy import HealthPolicy, record_verdict
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Node
from samestep._coordinator.core.recovery import Recovery
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.messages import Outage

FLAPS_BEFORE_A_MOVE = 3
FLAP_WINDOW_S = 600.0
SAME_OUTAGE_S = 2.0
FIRST_HOLD_DOWN_S = 5.0  # doubles with each failover, so that a path that flaps is left alone
LONGEST_HOLD_DOWN_S = 600.0


class LinkMonitor:
    """Finds the node to blame for each outage, and keeps all nodes on one network path that works."""

    def __init__(self, job: JobModel, health_policy: HealthPolicy) -> None:
        self._job = job
        self._membership = job.membership
        self._health_policy = health_policy
        self._outages_s: dict[Node, float] = {}  # not yet blamed on anyone: how long each lasted
        self._first_outage_at = 0.0  # when the first of those was reported
        self._first_path_down_at = job.membership.now
        self.failovers = 0

    def inherit_failovers(self, failovers: int) -> None:
        self.failovers = failovers

    def on_outage(self, node: Node, outage: Outage) -> None:
        if not self._outages_s:
            self._first_outage_at = self._membership.now
        self._outages_s.setdefault(node, outage.lasted_s)

    def on_tick(self) -> None:
        job = self._job
        if len(self._membership.groups) > 1 and not (job.is_released or job.ending or job.is_taking_over):
            self._blame_outages()
            self._choose_path()

    def _blame_outages(self) -> None:
        """Agents see only their channel to the coordinator. If most lost it at once, its link is the bad one."""
        membership = self._membership
        if not self._outages_s or membership.now - self._first_outage_at < SAME_OUTAGE_S:
            return
        outages_s = self._outages_s
        self._outages_s = {}
        own_node = membership.nodes.get(membership.coordinator_id)
        if own_node and len(outages_s) > 1 and 2 * len(outages_s) > len(membership.nodes) - 1:
            outages_s = {own_node: max(outages_s.values())}
        for node, lasted_s in outages_s.items():
            node.on_outage(membership.now, FLAP_WINDOW_S)
            membership.notice(f"node {node.name}'s link was down for {lasted_s:.1f} s")
            if len(node.outages_at) >= FLAPS_BEFORE_A_MOVE:
                self._on_flapping(node)

    def _on_flapping(self, node: Node) -> None:
        job = self._job
        membership = self._membership
        node.make_last_resort()
        evidence = tuple(f"an outage ended {membership.now - at:.0f} s ago" for at in node.outages_at[-8:])
        verdict = HealthVerdict(node.name, Action.MOVE, "outages", "its link keeps flapping", evidence)
        record_verdict(job, verdict, say=False)
        if node.group is None or not job.supports_moves:
            return
        better = sum(not (spare.is_last_resort or spare.is_unhealthy) for spare in placement.spare_nodes(membership))
        if better > membership.settings.health_policy.reserved_spares and self._health_policy.is_within_budget():
            self._health_policy.request_move(node, MovedForFlapping(node.name))

    def _choose_path(self) -> None:
        """All nodes use the same one: a node that has lost a network can't reach the others' addresses on it."""
        job = self._job
        membership = self._membership
        nodes = membership.groups
        if not all(node.join and membership.is_heard(node) for node in nodes):
            return
        if any(membership.now - node.back_at < 2 * membership.pace.quiet_s for node in nodes):
            return  # after an outage of all its paths, a node's come back one by one
        working = [path for path in range(len(nodes[0].paths_up)) if all(node.has_path(path) for node in nodes)]
        if 0 not in working:
            self._first_path_down_at = membership.now
        if not working or not job.uses_samestep or job.is_launching:
            return
        if membership.path not in working:
            self._fail_over(working[0])
        elif membership.path != 0 and self._is_hold_down_over() and not (job.recovery or job.moves.queue):
            recovery = self._switch(0, JobEvent.FIRST_PATH_BACK, membership.now)
            recovery.incident.count_as_planned()

    def _is_hold_down_over(self) -> bool:
        hold_down_s = min(FIRST_HOLD_DOWN_S * 2.0 ** min(self.failovers - 1, 10), LONGEST_HOLD_DOWN_S)
        return self._membership.now - self._first_path_down_at > hold_down_s

    def _fail_over(self, path: int) -> None:
        membership = self._membership
        cut_off = [node for node in membership.groups if not node.has_path(membership.path)]
        blamed = cut_off[0] if len(cut_off) == 1 else membership.nodes[membership.coordinator_id]
        since = membership.now - membership.pace.quiet_s
        self.failovers += 1
        self._job.note_silent_fault(blamed, wording.describe_path_loss(membership.path), since)
        self._switch(path, PathLost(blamed.name, membership.path), since)

    def _switch(self, path: int, cause: JobCause, since: float) -> Recovery:
        self._membership.switch_path(path)
        self._membership.notice(f"{wording.describe_job_cause(cause)}; traffic moves to path {path + 1}")
        recovery = self._job.disrupt(cause, since)
        placement.reroute(self._membership)
        return recovery
