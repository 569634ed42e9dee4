"""Finds broken links between nodes that all reach the coordinator, and replaces one end of each."""

from collections import Counter
from collections.abc import Iterable

from samestep._coordinator.core import exposure, nodes, placement, wording
from samestep._coordinator.core.causes import BrokenLink, CollectiveBroke, CutOff, LinksBroken
from samestep._coordinator.core.effects import Broadcast
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Node
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.core.recovery import Recovery, Stage
from samestep._protocol import messages as m

PATIENCE_S = 4 * m.LINK_PATIENCE_S
LONGEST_STEP_FACTOR = 3
LONGEST_INTERVAL_S = 120.0

Errors = dict[frozenset[Node], str]  # by the two ends of a broken link


class LinkSurvey:
    """One round in which every node, spares included, tries to connect to every other."""

    def __init__(self, membership: Membership, ticket: int) -> None:
        self._membership = membership
        self.ticket = ticket
        self.asked_at = membership.now
        self._layout = membership.placement, membership.path
        members = [*membership.groups, *placement.spare_nodes(membership, for_failure=True)]
        self._members = {node.id: node for node in members}
        self._answers: dict[str, dict[str, str]] = {}
        peers = {node.id: (membership.host_of(node), node.join.ports.exchange) for node in members if node.join}
        membership.emit(Broadcast(list(peers), m.ProbeLinks(ticket, peers)))

    @property
    def is_over(self) -> bool:
        return len(self._answers) == len(self._members) or self._membership.now - self.asked_at > PATIENCE_S

    @property
    def is_out_of_date(self) -> bool:
        return self._layout != (self._membership.placement, self._membership.path)

    def on_answer(self, node: Node, answer: m.LinksProbed) -> None:
        if node.id in self._members:
            self._answers[node.id] = answer.errors

    def is_steady(self, node: Node) -> bool:
        """If not, the node itself or its own link was down, and that has other cures."""
        is_there = node.id in self._answers and node.gone_at is None and self._membership.is_heard(node)
        return is_there and node.back_at < self.asked_at and node.has_path(self._membership.path)

    def broken(self) -> Errors:
        found: Errors = {}
        for own_id, errors in self._answers.items():
            for peer_id, error in errors.items():
                ends = frozenset((self._members[own_id], self._members[peer_id]))
                if all(map(self.is_steady, ends)):
                    found.setdefault(ends, error)
        return found


class PartitionMonitor:
    """Heartbeats show only the links to the coordinator. The others are probed when the job stands still or fails.

    While a link between two nodes with ranks is broken, the recovery stays halted: until a spare has taken the place of
    one end, the link works again, or --spare-timeout has passed.
    """

    def __init__(self, job: JobModel) -> None:
        self._job = job
        self._membership = job.membership
        self._tickets = 0
        self._survey: LinkSurvey | None = None
        self._checked_from = float("-inf")  # when the last survey that is over began
        self._checked_until = float("-inf")
        self._earlier_breaks: Counter[str] = Counter()  # by node name

    @property
    def _applies(self) -> bool:
        job = self._job
        is_running = not (job.ending or job.is_released or job.is_launching or job.is_taking_over)
        return len(self._membership.groups) > 1 and job.uses_samestep and is_running and not self._membership.missing

    @property
    def _awaits_repair(self) -> bool:
        return bool(self._job.recovery and self._job.recovery.incident.broken_links)

    def are_links_sound(self, since: float) -> bool:
        """Whether probes after that time found nothing. If there have been none, they begin."""
        if not self._applies:
            return True
        if self._checked_from < since:
            self._begin_survey()
        return self._checked_from >= since and not self._awaits_repair

    def holds_back(self, recovery: Recovery) -> bool:
        """After a collective has failed with no rank to blame, new groups are tried only once the links are probed."""
        if recovery.stage != Stage.HALTING or recovery.awaited or not self._applies:
            return False
        if isinstance(recovery.incident.job_cause, CollectiveBroke) and not recovery.incident.rank_causes:
            return not self.are_links_sound(recovery.asked_at)
        return self._awaits_repair

    def on_tick(self) -> None:
        if not self._applies:
            self._survey = None
        elif self._survey:
            self._conclude_if_over(self._survey)
        elif self._is_survey_due():
            self._begin_survey()

    def on_answer(self, node: Node, answer: m.LinksProbed) -> None:
        if self._survey and self._survey.ticket == answer.ticket and self._applies:
            self._survey.on_answer(node, answer)
            self._conclude_if_over(self._survey)

    def _is_survey_due(self) -> bool:
        """The intervals double, since a slow step or a slow replacement looks the same."""
        membership = self._membership
        if self._awaits_repair:
            return membership.now - self._checked_until > membership.pace.quiet_s
        limit_s = membership.pace.silent_s
        if self._job.recovery:
            still_since = max(self._job.recovery.incident.noticed_at, membership.transfers.moved_at)
        elif membership.every("waiting", lambda slot: slot.worker and _waits_for_peers(slot.worker.activity)):
            still_since = self._last_progress_at()
            longest_step_s = max(worker.activity.longest_step_s for worker in membership.holders())
            limit_s = max(limit_s, LONGEST_STEP_FACTOR * longest_step_s)
        else:
            return False
        interval_s = max(limit_s, min(self._checked_until - still_since, LONGEST_INTERVAL_S))
        return membership.now - max(still_since, self._checked_until) > interval_s

    def _last_progress_at(self) -> float:
        return max([self._job.hang_timer_at, *(worker.progress_at for worker in self._membership.holders())])

    def _begin_survey(self) -> None:
        membership = self._membership
        if self._survey is None and all(map(membership.is_heard, membership.groups)):
            self._tickets += 1
            self._survey = LinkSurvey(membership, self._tickets)

    def _conclude_if_over(self, survey: LinkSurvey) -> None:
        if survey.is_out_of_date:
            self._survey = None
            return
        if not survey.is_over:
            return
        job = self._job
        self._survey = None
        self._checked_from = survey.asked_at
        self._checked_until = self._membership.now
        broken = survey.broken()
        in_use = {ends: error for ends, error in broken.items() if all(node.group is not None for node in ends)}
        if in_use and (job.recovery or self._last_progress_at() <= survey.asked_at):
            self._on_broken(survey, broken, in_use)
        elif job.recovery and self._awaits_repair:
            placed = set(_names(self._membership.groups))  # an end may have been lost and replaced meanwhile
            repaired = tuple(link for link in job.recovery.incident.broken_links if placed.issuperset(link.nodes))
            if repaired:
                self._membership.notice(wording.describe_repaired_links(repaired))
            job.recovery.incident.on_links_probed(())

    def _on_broken(self, survey: LinkSurvey, broken: Errors, in_use: Errors) -> None:
        job = self._job
        membership = self._membership
        links = tuple(sorted(BrokenLink(_names(ends), error) for ends, error in in_use.items()))
        cause = LinksBroken(links)
        is_news = not self._awaits_repair
        if is_news:
            since = job.recovery.incident.began_at if job.recovery else self._last_progress_at()
            job.disrupt(cause, since)
        assert job.recovery
        ends = self._choose_ends(broken, in_use)
        spares = self._match_spares(survey, broken, ends)
        if not spares:
            job.recovery.incident.on_links_probed(links)
            if is_news:
                membership.notice(f"{wording.describe_job_cause(cause)}; waiting for a repair or for a spare node")
            return
        job.recovery.incident.on_links_probed(())
        self._earlier_breaks.update(name for link in links for name in link.nodes)
        for group, spare in spares.items():
            old = membership.groups[group]
            own = LinksBroken(tuple(link for link in links if old.name in link.nodes))
            membership.notice(f"{wording.describe_job_cause(own)}, so the ranks of {old.name} go to {spare.name}")
            peers = _names(peer for pair in in_use if old in pair for peer in pair - {old})
            job.recovery.incident.on_node_left(membership.ranks_of(group), CutOff(old.name, peers))
        nodes.hand_to_spares(job, job.recovery, spares)

    def _choose_ends(self, broken: Errors, in_use: Errors) -> list[Node]:
        """Few nodes that include an end of each link. A node that can't reach a spare either is the more suspect."""
        membership = self._membership
        counts = Counter(node for ends in broken for node in ends)
        exposed = {membership.group_of(rank) for rank in exposure.find_unprotected(self._job)}

        def reasons_to_leave(node: Node) -> tuple[int, ...]:
            assert node.group is not None
            has_no_workers = not any(slot.worker for slot in membership.rank_slots_of(node.group))
            return (
                counts[node],
                has_no_workers,  # as a spare that has only just got its group
                node.group not in exposed,  # its state has a copy
                self._earlier_breaks[node.name] + len(node.outages_at),
                node.is_unhealthy or node.is_leaving,
                node.group,  # the first hosts the job's store
            )

        chosen = []
        left = list(in_use)
        while left:
            worst = max({node for ends in left for node in ends}, key=reasons_to_leave)
            chosen.append(worst)
            counts.subtract(node for ends in left if worst in ends for node in ends)
            left = [ends for ends in left if worst not in ends]
        return chosen

    def _match_spares(self, survey: LinkSurvey, broken: Errors, ends: list[Node]) -> dict[int, Node]:
        """By group, or empty unless each of the ends gets a spare that reaches all the nodes that stay."""
        membership = self._membership
        leaving = set(ends)
        cut_off = {node for pair in broken for node in pair if _stays(_other_end(pair, node), leaving)}
        available = placement.spare_nodes(membership, for_failure=True)
        spares = [node for node in available if survey.is_steady(node) and node not in cut_off]
        # As for a lost node, some other must have the job's state and obey this coordinator.
        has_witness = any(node not in leaving and node.group not in membership.unfilled for node in membership.groups)
        if len(spares) < len(ends) or not has_witness:
            return {}
        return placement.match_spares(membership, [node.group for node in ends if node.group is not None], spares)


def _waits_for_peers(activity: m.Activity) -> bool:
    return activity.waiting and activity.region != m.Region.HELD


def _names(some_nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(sorted(node.name for node in some_nodes))


def _other_end(ends: frozenset[Node], node: Node) -> Node:
    (other,) = ends - {node}
    return other


def _stays(node: Node, leaving: set[Node]) -> bool:
    return node.group is not None and node not in leaving
