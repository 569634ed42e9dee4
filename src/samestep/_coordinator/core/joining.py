"""Nodes that join: to start the job, to wait as spares, or to find a new coordinator."""

from itertools import count

from msgspec import structs

from samestep._coordinator.core import endings, placement
from samestep._coordinator.core.criu_migration import PLANNED_ONLY
from samestep._coordinator.core.effects import Record, Say, Send
from samestep._coordinator.core.job import UNPROTECTED, Ending, JobModel
from samestep._coordinator.core.membership import Node, RankSlot, Worker
from samestep._coordinator.core.recovery import newest_checkpoint
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.cluster import JobRecord

MOST_STRIKES = 3
GRACE_S = 2.0  # for the agents to find a new coordinator
NO_ELECTION = (
    "the coordinator's node was lost, and no other can take over; give all nodes one --run-dir on a shared file "
    "system, or use --rdzv-backend etcd"
)


def on_join(job: JobModel, join: m.Join) -> None:
    membership = job.membership
    if refusal := _why_not(job, join):
        text = f"node {join.name} is refused: {refusal}"
        membership.effects.append(Send(join.id, m.Shutdown(1, 0, text)))
        job.say_once(text)
        return
    group = _group_of(job, join)
    if group is not None and not membership.groups:
        _inherit(job)
    node = membership.groups[group] if group is not None else Node(join.id, _unique_name(job, join), membership.now)
    if not node.id:
        node.id, node.name = join.id, join.name
    node.join, node.hosts, node.paths_up = join, join.hosts, tuple(map(bool, join.hosts))
    node.heard_at, node.gone_at, node.checkpoint_step, node.spares = membership.now, None, join.checkpoint_step, {}
    membership.nodes[node.id], node.is_mourned = node, False
    job.uses_samestep |= join.uses_samestep
    if group is not None:
        _restore(job, group, join)
    elif membership.groups:
        _stand_by(job, node)
        if join.is_fresh or not job.is_taking_over:
            membership.notice(f"node {node.name} waits as a spare")


def _why_not(job: JobModel, join: m.Join) -> str:
    settings = job.membership.settings
    for what, theirs, ours in (
        ("samestep version", join.version, settings.version),
        ("--rdzv-id", join.run_id, settings.run_id),
        ("--transparent", "on" if join.is_transparent else "off", "on" if settings.is_transparent else "off"),
        ("--nproc-per-node", join.workers, settings.workers),
        ("--nnodes", "{}:{}".format(*join.nodes), f"{settings.nodes}:{settings.most_nodes}"),
    ):
        if theirs != ours:
            return f"its {what} is {theirs} and the job's is {ours}; give every node the same"
    if job.strikes[join.name] >= MOST_STRIKES and join.id != job.membership.home and _group_of(job, join) is None:
        return f"it has failed {job.strikes[join.name]} times in this job; once repaired, give it another --node-name"
    return ""


def _unique_name(job: JobModel, join: m.Join) -> str:
    """Agents on one host have one default name."""
    if join.is_named:
        return join.name
    membership = job.membership
    taken = {
        n.name
        for n in membership.nodes.values()
        if n.gone_at is None and membership.now - n.heard_at < membership.pace.quiet_s
    }
    return next(name for number in count(1) if (name := join.name + f"-{number}" * (number > 1)) not in taken)


def _group_of(job: JobModel, join: m.Join) -> int | None:
    membership, succession, group = job.membership, job.succession, join.group
    if succession and succession.job_record is None:
        return group if group is not None and not (membership.groups and membership.groups[group].id) else None
    placed = membership.placement or (succession.job_record.placement if succession and succession.job_record else ())
    if group is None or group >= len(placed) or placed[group][0] != join.id:
        group = next((index for index, (agent, _) in enumerate(placed) if agent == join.id), None)
    return group if group is not None and not (membership.groups and membership.groups[group].id != join.id) else None


def _stand_by(job: JobModel, node: Node) -> None:
    placement.send_layout(job.membership, node, None)
    job.membership.effects += [Send(node.id, imports) for imports in job.imports]


def on_imports(job: JobModel, imports: m.Imports) -> None:
    """Spare nodes have no workers of their own to learn from."""
    fresh = tuple(name for name in imports.modules if name not in job.imported)
    if fresh or imports.adds_to(job.imports):
        job.imported.update(fresh)
        job.imports.append(structs.replace(imports, modules=fresh))
        job.membership.effects += [
            Send(node.id, job.imports[-1]) for node in job.membership.nodes.values() if node.group is None
        ]


# The start of a job.


def gather(job: JobModel) -> None:
    membership, settings, waited_s = job.membership, job.membership.settings, job.membership.now - job.began_at
    if job.succession and job.succession.job_record is None:
        _inherit(job)
        return
    if (
        len(membership.nodes) >= settings.nodes
        and membership.home in membership.nodes
        and not (job.succession and waited_s < GRACE_S)
    ):
        # A spare of an earlier coordinator may only be cut off from a job that still runs.
        fresh = [
            n
            for n in membership.nodes.values()
            if n.join and n.join.is_fresh and n.has_path(0) and not n.signalled and n.gone_at is None
        ]
        chosen = _choose_first(sorted(fresh, key=lambda node: node.id != membership.home), settings.most_nodes)
        job.enough_at = None if len(chosen) < settings.nodes else job.enough_at or membership.now
        if (
            len(chosen) == settings.most_nodes
            or membership.now - (job.enough_at or membership.now) > settings.last_call_s
        ):
            _start(job, chosen)
            return
    if waited_s > settings.join_timeout_s:
        reason = f"{_who_is_lacking(job)} within {settings.join_timeout_s:g} s"
        if job.succession:
            reason = f"no node that holds a rank could be reached within {settings.join_timeout_s:g} s"
        endings.end(job, Ending(endings.EXIT_NO_SPARE, reason))
    elif waited_s > 10 and not job.succession:
        job.say_once(f"{_who_is_lacking(job)} yet")


def _who_is_lacking(job: JobModel) -> str:
    nodes, least = job.membership.nodes.values(), job.membership.settings.nodes
    node_ranks = {node.join.node_rank for node in nodes if node.join}
    if None in node_ranks:
        return f"the job's {least} nodes have not all joined"
    return f"no node with --node-rank {next(rank for rank in count() if rank not in node_ranks)} has joined"


def _choose_first(nodes: list[Node], most: int) -> list[Node]:
    asked = [(node.join.node_rank, node) for node in reversed(nodes) if node.join and node.join.node_rank is not None]
    if not asked:
        return sorted(nodes[:most], key=lambda node: node.name)
    by_rank = dict(asked)
    return [by_rank[rank] for rank in range(next(rank for rank in count() if rank not in by_rank or rank == most))]


def _start(job: JobModel, chosen: list[Node]) -> None:
    membership, settings = job.membership, job.membership.settings
    job.succession, membership.groups = None, chosen
    membership.rank_slots = [RankSlot(rank) for rank in range(len(chosen) * settings.workers)]
    membership.effects.append(
        Record(events.RunStarted(events.FORMAT_VERSION, settings.command, len(membership.rank_slots)))
    )
    if settings.most_nodes > settings.nodes:
        membership.effects.append(Say(f"the job keeps the size that it starts with, {len(chosen)} nodes"))
    for group, node in enumerate(chosen):
        node.group = group
    if membership.term:
        membership.begin_generation()
    membership.has_committed = newest_checkpoint(membership).checkpoint_step is not None
    membership.is_resumed |= membership.has_committed
    membership.persist()
    placement.reroute(membership)
    for node in membership.nodes.values():
        if node.group is None:
            _stand_by(job, node)
    if membership.has_committed:
        job.recovery = job.new_recovery()
        job.recovery.job_cause = "the whole job was lost"
        job.recovery.steps_before = membership.step = job.history.steps
        job.recovery.load()
        return
    if job.history.steps:
        membership.notice(f"the earlier run saved nothing, so its {job.history.steps} steps are done again")
    if not job.uses_samestep:
        job.tell_protection(PLANNED_ONLY if settings.is_transparent else UNPROTECTED)
    job.unready, job.unready_since = set(), membership.now


# Taking over a running job.


def _inherit(job: JobModel) -> None:
    membership, succession = job.membership, job.succession
    assert succession
    job_record = succession.job_record or JobRecord((("", "?"),) * succession.nodes, "", 0, has_committed=True)
    last_heard_at = job.began_at - succession.orphaned_s
    membership.groups = [Node(*names, last_heard_at, group=group) for group, names in enumerate(job_record.placement)]
    for node in membership.groups:
        if node.id == job_record.home and succession.is_predecessor_gone:
            node.gone_at = last_heard_at
    membership.rank_slots = [RankSlot(rank) for rank in range(len(membership.groups) * membership.settings.workers)]
    membership.missing, job.is_taking_over = set(range(len(membership.groups))), True
    membership.entropy, membership.attempt, membership.path = job_record.entropy, job_record.attempt, job_record.path
    membership.step, membership.has_committed, membership.is_resumed = job_record.step, job_record.has_committed, False
    job.incidents, job.gate = max(job.incidents, job_record.incidents), job_record.gate
    job.has_trained = job.told_protection = job_record.has_committed
    job.strikes.update(job_record.strikes)
    membership.persist()
    for node in membership.nodes.values():
        _stand_by(job, node)
    if succession.job_record:
        home = membership.nodes.get(membership.home) or next(
            (node for node in membership.groups if node.id == membership.home), None
        )
        membership.notice(f"the coordinator was lost; {f'node {home.name}' if home else 'another node'} has taken over")
    else:
        job.uses_samestep = True
        endings.begin_ending(job, Ending(endings.EXIT_NO_SPARE, NO_ELECTION, is_incident=True))


def _restore(job: JobModel, group: int, join: m.Join) -> None:
    """If every worker is still running in one generation, training never notices the change."""
    membership = job.membership
    placement.unassign(membership, group)
    membership.missing.discard(group)
    job.released |= join.released
    is_first, generations = not membership.workers, set()
    if join.group != group:
        membership.unbuilt[group] = None
    for rank_slot, report in zip(
        membership.rank_slots_of(group), join.rank_slots if join.group == group else (), strict=False
    ):
        rank_slot.holdings = report.holdings
        membership.leaving.update(dict.fromkeys(report.leaving, rank_slot.rank))
        if worker_info := report.worker_info:
            worker = Worker(
                worker_info.worker,
                join.id,
                rank_slot.rank,
                membership.now,
                membership.now,
                worker_info.start,
                worker_info.pid,
            )
            rank_slot.worker = membership.workers[worker.name] = worker
            worker.prepared, worker.incident = True, job.incidents if worker_info.running_in is not None else 0
            generations.add(worker_info.running_in)
    holders = [rank_slot.worker for rank_slot in membership.rank_slots_of(group) if rank_slot.worker]
    if job.gate is not None or holders:
        membership.tell(holders, m.HoldAtStep(job.gate))
    vacant = [rank_slot.rank for rank_slot in membership.rank_slots_of(group) if not rank_slot.worker]
    if is_first and not job.recovery and job.unready is None and len(generations) == 1:
        membership.generation = next(iter(generations)) or membership.generation
    if job.released:
        for rank in vacant:
            membership.rank_slots[rank].done = True
        membership.tell(holders, m.Release())
    elif job.unready is not None:
        placement.unassign(membership, group)
        job.unready.add(join.id)
        membership.effects.append(Send(join.id, m.NewAttempt(membership.attempt)))
    elif not job.uses_samestep:
        if vacant:
            endings.restart(job, "the coordinator was lost while the script was being started or moved")
    elif job.recovery and job.is_taking_over:
        job.recovery.halt_latecomers(holders)
    elif job.recovery or vacant or generations != {membership.generation}:
        job.disrupt("the coordinator was lost", job.began_at - (job.succession.orphaned_s if job.succession else 0))
    if job.recovery:
        job.recovery.causes = {
            **{rank: cause for rank, cause in job.recovery.causes.items() if membership.group_of(rank) != group},
            **dict.fromkeys(vacant, "was being replaced when the coordinator was lost"),
        }
    settle(job)


def settle(job: JobModel) -> None:
    """Once every group has a node again, all learn who their peers and the successors are."""
    membership = job.membership
    if job.is_taking_over and not membership.missing:
        job.is_taking_over, job.quiet_since = False, membership.now
        if job.succession and job.succession.job_record and not job.released:
            placement.reroute(membership)
