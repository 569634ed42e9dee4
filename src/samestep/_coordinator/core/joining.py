"""Nodes that join: to start the job, to wait as spares, or to find a new coordinator."""

from collections.abc import Callable, Container
from itertools import count

from msgspec import structs

from samestep._coordinator.core import endings, placement, programs, wording
from samestep._coordinator.core.causes import Ending, JobEvent, RankEvent
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Node
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.cluster import JobRecord

MOST_NODE_FAILURES = 3
GRACE_S = 2.0  # for the agents to find a new coordinator
SAY_WAITING_AFTER_S = 10.0
NO_ELECTION = (
    "the coordinator's node was lost, and no other can take over; give all nodes one --run-dir on a shared file "
    "system, or use --rdzv-backend etcd"
)


class Admission:
    """Gives each node that joins its part. It starts the job once there are enough, or takes over a running one."""

    def __init__(self, job: JobModel) -> None:
        self._job = job
        self._membership = job.membership
        self._enough_at: float | None = None  # when the least number of nodes had gathered
        self._imports: list[m.Imports] = []
        self._imported: set[str] = set()
        self._own_refusal: str | None = None  # why this coordinator's node is no part of the job that it was to lead

    def on_join(self, join: m.Join) -> None:
        job = self._job
        membership = self._membership
        group = self._group_held_by(join)
        if group is not None and not membership.groups:
            self._own_refusal = self._own_refusal or self._why_own_node_refused(member=join)
        if self._own_refusal:
            if membership.coordinator_id in (join.id, *membership.nodes):  # else it would not hear yet
                text = f"this node is refused: {self._own_refusal}"
                membership.send(membership.coordinator_id, m.Shutdown(1, 0, text))
                job.leave()
            return
        refusal = self._why_refused(join, holds_group=group is not None)
        if refusal:
            self._refuse(join, refusal)
            return
        if group is not None and not membership.groups:
            self._take_over()
        node = Node(join.id, self._unique_name(join), membership.now) if group is None else membership.groups[group]
        membership.admit(node, join)
        job.on_node_joined(join, holds_group=group is not None)
        if group is not None:
            self._take_over_group(group, join)
        elif membership.groups:
            self._make_spare(node)
            if join.is_fresh or not job.is_taking_over:
                membership.notice(f"node {node.name} waits as a spare")

    def on_imports(self, imports: m.Imports) -> None:
        """Passes them on to the spare nodes, which have no workers of their own to learn from."""
        new_modules = tuple(name for name in imports.modules if name not in self._imported)
        if not (new_modules or imports.adds_to(self._imports)):
            return
        news = structs.replace(imports, modules=new_modules)
        self._imported.update(new_modules)
        self._imports.append(news)
        for node in self._membership.nodes.values():
            if node.group is None:
                self._membership.send(node.id, news)

    def _why_refused(self, join: m.Join, holds_group: bool) -> str | None:
        for what, theirs, ours in self._differing_options(join):
            return _describe_option(what, theirs, ours)
        if holds_group:
            return None
        failures = self._membership.node_failures[join.name]
        if failures >= MOST_NODE_FAILURES and join.id != self._membership.coordinator_id:
            return f"it has failed {failures} times in this job; once repaired, give it another --node-name"
        return self._why_other_program(join)

    def _differing_options(self, join: m.Join) -> list[tuple[str, object, object]]:
        """Each with that node's value and the coordinator's."""
        settings = self._membership.settings
        options: list[tuple[str, object, object]] = [
            ("samestep version", join.version, settings.version),
            ("--rdzv-id", join.run_id, settings.run_id),
            ("--transparent", "on" if join.is_transparent else "off", "on" if settings.is_transparent else "off"),
            ("--strict", "on" if join.is_strict else "off", "on" if settings.is_strict else "off"),
            ("--nproc-per-node", join.workers, settings.workers),
            ("--nnodes", "{}:{}".format(*join.nodes), f"{settings.nodes}:{settings.most_nodes}"),
        ]
        return [(what, theirs, ours) for what, theirs, ours in options if theirs != ours]

    def _why_other_program(self, join: m.Join) -> str | None:
        own = self._membership.settings.program
        if self._job.program:
            return programs.why_different(join.program, self._job.program, example=own)
        if self._job.takeover:
            return None  # the job in the lease may have stopped, and its script may have been edited since
        return programs.why_other_script(join.program, own)

    def _why_own_node_refused(self, member: m.Join) -> str | None:
        """Any node may win an election, also one of a second job. A node with ranks shows that the job still runs."""
        for what, members, own in self._differing_options(member):
            return _describe_option(what, own, members)
        record = self._job.takeover.job_record if self._job.takeover else None
        if record is None or record.program is None:
            return None
        return programs.why_different(self._membership.settings.program, record.program, example=member.program)

    def _refuse(self, join: m.Join, why: str) -> None:
        text = f"node {join.name} is refused: {why}"
        self._membership.send(join.id, m.Shutdown(1, 0, text))
        self._job.say_once(text)

    def _refuse_early_nodes(self, why_refused: Callable[[m.Join], str | None]) -> None:
        """Those that joined before it was known what the job runs."""
        for node in list(self._membership.nodes.values()):
            why = why_refused(node.join) if node.join else None
            if node.join and why:
                self._refuse(node.join, why)
                self._membership.dismiss(node)

    def _unique_name(self, join: m.Join) -> str:
        """Agents on one host have the same default name."""
        if join.is_named:
            return join.name
        membership = self._membership
        taken = {node.name for node in membership.nodes.values() if node.gone_at is None and membership.is_heard(node)}
        if join.name not in taken:
            return join.name
        return next(f"{join.name}-{number}" for number in count(2) if f"{join.name}-{number}" not in taken)

    def _group_held_by(self, join: m.Join) -> int | None:
        """The group that an earlier coordinator gave this agent, unless another has it by now."""
        groups = self._membership.groups
        takeover = self._job.takeover
        if takeover and takeover.job_record is None:  # with no record, the first agent to claim a group is believed
            if join.group is None or (groups and groups[join.group].id):
                return None
            return join.group
        placed = self._membership.placement
        if not placed and takeover and takeover.job_record:
            placed = takeover.job_record.placement
        group = join.group
        if group is None or group >= len(placed) or placed[group][0] != join.id:
            group = next((index for index, (agent, _) in enumerate(placed) if agent == join.id), None)
        if group is None or (groups and groups[group].id != join.id):
            return None
        return group

    def _make_spare(self, node: Node) -> None:
        placement.send_layout(self._membership, node, None)
        for imports in self._imports:
            self._membership.send(node.id, imports)

    # The start of a job.

    def start_if_gathered(self) -> None:
        job = self._job
        membership = self._membership
        settings = membership.settings
        if job.takeover and job.takeover.job_record is None:
            self._take_over()
            return
        waited_s = membership.now - job.began_at
        has_enough = len(membership.nodes) >= settings.nodes and membership.coordinator_id in membership.nodes
        if has_enough and not (job.takeover and waited_s < GRACE_S):
            if job.takeover:
                self._refuse_early_nodes(self._why_unfit_to_start)
            chosen = self._choose_first_nodes()
            self._enough_at = None if len(chosen) < settings.nodes else self._enough_at or membership.now
            has_waited_for_more = self._enough_at and membership.now - self._enough_at > settings.last_call_s
            if len(chosen) == settings.most_nodes or has_waited_for_more:
                self._start(chosen)
                return
        if waited_s > settings.join_timeout_s:
            lack = "no node that holds a rank could be reached" if job.takeover else self._describe_lack()
            endings.end(job, Ending(endings.EXIT_NO_SPARE, f"{lack} within {settings.join_timeout_s:g} s"))
        elif waited_s > SAY_WAITING_AFTER_S and not job.takeover:
            job.say_once(f"{self._describe_lack()} yet")

    def _why_unfit_to_start(self, join: m.Join) -> str | None:
        return programs.why_other_script(join.program, self._membership.settings.program) if join.is_fresh else None

    def _describe_lack(self) -> str:
        node_ranks = {node.join.node_rank for node in self._membership.nodes.values() if node.join}
        if None in node_ranks:
            return f"the job's {self._membership.settings.nodes} nodes have not all joined"
        return f"no node with --node-rank {_first_gap(node_ranks)} has joined"

    def _choose_first_nodes(self) -> list[Node]:
        """In the order of their groups: by --node-rank if any node has one, else by domain and name."""
        membership = self._membership
        most = membership.settings.most_nodes
        eligible = [node for node in membership.nodes.values() if _may_start_a_job(node)]
        eligible.sort(key=lambda node: node.id != membership.coordinator_id)
        by_node_rank: dict[int, Node] = {}
        for node in eligible:
            if node.join and node.join.node_rank is not None:
                by_node_rank.setdefault(node.join.node_rank, node)
        if not by_node_rank:
            return placement.in_rank_order(eligible[:most])
        return [by_node_rank[rank] for rank in range(min(_first_gap(by_node_rank), most))]

    def _start(self, chosen: list[Node]) -> None:
        job = self._job
        membership = self._membership
        settings = membership.settings
        membership.record(events.RunStarted(events.FORMAT_VERSION, settings.command, len(chosen) * settings.workers))
        if settings.most_nodes > settings.nodes:
            membership.say(f"the job keeps the size that it starts with, {len(chosen)} nodes")
        job.start(chosen, programs.common_to([settings.program, *(node.join.program for node in chosen if node.join)]))
        self._refuse_early_nodes(self._why_other_program)
        placement.announce_domains(membership)
        placement.reroute(membership)
        for node in membership.nodes.values():
            if node.group is None:
                self._make_spare(node)
        if membership.has_committed:
            job.resume_from_checkpoint()
            return
        job.exactness.start_over(keeps_uncarried=False)
        if job.history.steps:
            membership.notice(f"the earlier run saved nothing, so its {job.history.steps} steps are done again")
        if not job.uses_samestep:
            job.announce_protection(wording.describe_unprotected(membership))
        job.begin_launch(unready_nodes=set())

    # Taking over a running job.

    def _take_over(self) -> None:
        job = self._job
        membership = self._membership
        takeover = job.takeover
        assert takeover
        unknown_nodes = (("", "?"),) * takeover.nodes
        job.take_over(takeover.job_record or JobRecord(unknown_nodes, "", 0, has_committed=True))
        self._refuse_early_nodes(self._why_other_program)
        for node in membership.nodes.values():
            self._make_spare(node)
        if takeover.job_record is None:
            job.begin_ending(Ending(endings.EXIT_NO_SPARE, NO_ELECTION, is_incident=True))
            return
        known = [*membership.nodes.values(), *membership.groups]
        who = next((f"node {node.name}" for node in known if node.id == membership.coordinator_id), "another node")
        membership.notice(f"the coordinator was lost; {who} has taken over")

    def _take_over_group(self, group: int, join: m.Join) -> None:
        """If every worker is still running in one generation, training never notices the change."""
        job = self._job
        membership = self._membership
        if job.takeover and job.takeover.job_record is None:
            membership.learn_stripe(join.stripe)
        generations = self._take_over_workers(group, join)
        slots = membership.rank_slots_of(group)
        holders = [slot.worker for slot in slots if slot.worker]
        vacant = [slot for slot in slots if not slot.worker]
        membership.tell(holders, m.HoldAtStep(job.hold_step))
        if job.is_released:
            for slot in vacant:
                slot.finish()
            membership.tell(holders, m.Release())
        elif job.is_launching:
            membership.vacate(group)
            job.await_cleanup(join.id)
        elif not job.uses_samestep:
            if vacant:
                endings.restart(job, "the coordinator was lost while the script was being started or moved")
        elif job.recovery and job.is_taking_over:
            job.recovery.halt_latecomers(holders)
        elif job.recovery or vacant or generations != {membership.generation}:
            orphaned_s = job.takeover.orphaned_s if job.takeover else 0
            job.disrupt(JobEvent.COORDINATOR_LOST, job.began_at - orphaned_s)
        if job.recovery:
            job.recovery.incident.retract(membership.ranks_of(group))
            job.recovery.incident.blame([slot.rank for slot in vacant], RankEvent.VACANT_AT_TAKEOVER)
        job.finish_takeover_if_complete()

    def _take_over_workers(self, group: int, join: m.Join) -> set[int | None]:
        """Returns the generations that they run in, with None for one that is halted."""
        job = self._job
        membership = self._membership
        membership.vacate(group)
        membership.stop_missing(group)
        if join.group != group:
            membership.inherit_unfilled(group)
            return set()
        are_first_workers = not membership.workers
        generations = set()
        for slot, report in zip(membership.rank_slots_of(group), join.rank_slots, strict=False):
            membership.inherit_rank(slot, join.id, report, job.incidents)
            if report.worker_info:
                generations.add(report.worker_info.running_in)
        if are_first_workers and not (job.recovery or job.is_launching) and len(generations) == 1:
            (generation,) = generations
            if generation:
                membership.adopt_generation(generation)
        return generations


def _describe_option(what: str, nodes_value: object, jobs_value: object) -> str:
    return f"its {what} is {nodes_value} and the job's is {jobs_value}; give every node the same"


def _may_start_a_job(node: Node) -> bool:
    # A spare of an earlier coordinator may only be cut off from a job that still runs.
    is_fresh = node.join is not None and node.join.is_fresh
    return is_fresh and node.has_path(0) and not node.signalled and node.gone_at is None


def _first_gap(node_ranks: Container[int | None]) -> int:
    return next(rank for rank in count() if rank not in node_ranks)
