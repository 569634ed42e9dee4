"""Hands the recent counts from one coordinator to the next, so that a takeover does not reset any limit."""

from itertools import islice

from samestep._coordinator.core.crash_loops import SHORT_LIFE_STEPS
from samestep._coordinator.core.health_policy import HealthPolicy
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.links import FLAP_WINDOW_S, FLAPS_BEFORE_A_MOVE, LinkMonitor
from samestep._coordinator.core.members import Node, RankSlot
from samestep._coordinator.core.stragglers import StragglerDetector
from samestep._protocol.recent_counts import NodeCounts, RankCounts, RecentCounts

MOST_ENTRIES = 100  # of each kind, since Kubernetes limits a Lease to 256 KiB
_NO_COUNTS = RankCounts()


class CountKeeper:
    """Collects the counts for the lease. After a takeover, it gives each to its owner as soon as that exists."""

    def __init__(
        self, job: JobModel, health_policy: HealthPolicy, links: LinkMonitor, stragglers: StragglerDetector
    ) -> None:
        self._job = job
        self._membership = job.membership
        self._health_policy = health_policy
        self._links = links
        self._stragglers = stragglers
        takeover = job.takeover
        inherited = takeover.job_record.recent if takeover and takeover.job_record else RecentCounts()
        self._counted_at = job.began_at - (takeover.orphaned_s if takeover else 0.0)
        self._awaited_nodes = dict(inherited.nodes)
        self._inherited_ranks = inherited.ranks
        self._has_restored_ranks = False
        health_policy.inherit_moves([self._counted_at - age_s for age_s in inherited.move_ages_s])
        links.inherit_failovers(inherited.failovers)

    def on_join(self, node_id: str) -> None:
        node = self._membership.nodes.get(node_id)
        if node is None:
            return
        counts = self._awaited_nodes.pop(node_id, None)
        if counts:
            node.inherit_counts(counts, self._counted_at)
        if self._job.is_taking_over or node.group is not None:
            self._restore_ranks(node)

    def _restore_ranks(self, node: Node) -> None:
        if self._job.takeover is None:
            return  # the job has started anew
        slots = self._membership.rank_slots
        for rank, counts in self._inherited_ranks.items():
            slot = slots[rank]
            if not self._has_restored_ranks:
                slot.inherit_counts(counts)
                self._stragglers.inherit_fair_ratio(slot, counts.fair_ratio)
            worker = slot.worker
            if worker and worker.node == node.id and worker.incident is not None and worker.joined_at_step is None:
                worker.on_incident_recorded(worker.incident, counts.joined_at_step)
        self._has_restored_ranks = True

    def collect(self) -> RecentCounts:
        membership = self._membership
        nodes = {node.id: self._of_node(node) for node in membership.nodes.values()}
        if membership.now - self._counted_at < FLAP_WINDOW_S:  # they may yet find this coordinator, or the next
            nodes |= self._awaited_nodes
        ranks = {slot.rank: self._of_rank(slot) for slot in membership.rank_slots} or self._inherited_ranks
        counted = [item for item in ranks.items() if item[1] != _NO_COUNTS]
        counted.sort(key=lambda item: -(item[1].deaths + item[1].short_lives + item[1].repairs))
        moved_at = self._health_policy.recent_moves()[-MOST_ENTRIES:]
        return RecentCounts(
            move_ages_s=tuple(round(membership.now - at, 1) for at in moved_at),
            failovers=self._links.failovers,
            nodes=dict(islice(((key, counts) for key, counts in nodes.items() if counts), MOST_ENTRIES)),
            ranks=dict(counted[:MOST_ENTRIES]),
        )

    def _of_node(self, node: Node) -> NodeCounts | None:
        ages_s = (self._membership.now - at for at in node.outages_at[-FLAPS_BEFORE_A_MOVE:])
        recent_s = tuple(round(age_s, 1) for age_s in ages_s if age_s < FLAP_WINDOW_S)
        has_counts = recent_s or node.is_last_resort or node.is_suspect
        return NodeCounts(recent_s, node.is_last_resort, node.is_suspect) if has_counts else None

    def _of_rank(self, slot: RankSlot) -> RankCounts:
        """Without the counts that the rank's next death would reset."""
        fair_ratio = self._stragglers.fair_ratio(slot)
        if not (slot.deaths or slot.short_lives.count or slot.repairs) and fair_ratio == 1:
            return _NO_COUNTS
        worker = slot.worker
        is_stuck = worker is None or worker.activity.calls - 1 <= slot.failing_since_call
        joined_at_step = worker.joined_at_step if worker else None
        is_young = joined_at_step is None or self._membership.step - joined_at_step < SHORT_LIFE_STEPS
        return RankCounts(
            deaths=slot.deaths if is_stuck else 0,
            failing_since_call=slot.failing_since_call if is_stuck else -1,
            short_lives=slot.short_lives.count if is_young else 0,
            first_exception=slot.short_lives.first_exception if is_young else "",
            joined_at_step=joined_at_step if is_young else None,
            repairs=slot.repairs,
            fair_ratio=round(fair_ratio, 3),
        )
