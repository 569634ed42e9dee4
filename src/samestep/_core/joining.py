"""Nodes that join: to start the job, to wait as spares, or to find a new coordinator."""

from itertools import count

from msgspec import structs

from samestep._core import endings, placement
from samestep._core.effects import Record, Say, Send
from samestep._core.job import UNPROTECTED, Ending, Job
from samestep._core.recovery import newest_checkpoint
from samestep._core.roster import Node, Seat, Worker
from samestep._core.transplants import PLANNED_ONLY
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.cluster import Ledger

MOST_STRIKES = 3
GRACE_S = 2.0  # for the agents to find a new coordinator
NO_ELECTION = (
    "the coordinator's node was lost, and no other can take over; give all nodes one --run-dir on a shared file "
    "system, or use --rdzv-backend etcd"
)


def on_join(job: Job, join: m.Join) -> None:
    roster = job.roster
    if refusal := _why_not(job, join):
        text = f"node {join.name} is refused: {refusal}"
        roster.effects.append(Send(join.id, m.Shutdown(1, 0, text)))
        job.say_once(text)
        return
    group = _group_of(job, join)
    if group is not None and not roster.groups:
        _inherit(job)
    node = roster.groups[group] if group is not None else Node(join.id, _unique_name(job, join), roster.now)
    if not node.id:
        node.id, node.name = join.id, join.name
    node.join, node.hosts, node.paths_up = join, join.hosts, tuple(map(bool, join.hosts))
    node.heard_at, node.gone_at, node.checkpoint_step, node.spares = roster.now, None, join.checkpoint_step, {}
    roster.nodes[node.id], node.is_mourned = node, False
    job.uses_samestep |= join.uses_samestep
    if group is not None:
        _restore(job, group, join)
    elif roster.groups:
        _stand_by(job, node)
        if join.is_fresh or not job.is_taking_over:
            roster.notice(f"node {node.name} waits as a spare")


def _why_not(job: Job, join: m.Join) -> str:
    settings = job.roster.settings
    for what, theirs, ours in (
        ("samestep version", join.version, settings.version),
        ("--rdzv-id", join.run_id, settings.run_id),
        ("--transparent", "on" if join.is_transparent else "off", "on" if settings.is_transparent else "off"),
        ("--nproc-per-node", join.workers, settings.workers),
        ("--nnodes", "{}:{}".format(*join.nodes), f"{settings.nodes}:{settings.most_nodes}"),
    ):
        if theirs != ours:
            return f"its {what} is {theirs} and the job's is {ours}; give every node the same"
    if job.strikes[join.name] >= MOST_STRIKES and join.id != job.roster.home and _group_of(job, join) is None:
        return f"it has failed {job.strikes[join.name]} times in this job; once mended, give it another --node-name"
    return ""


def _unique_name(job: Job, join: m.Join) -> str:
    """Agents on one host have one default name."""
    if join.is_named:
        return join.name
    roster = job.roster
    taken = {
        n.name for n in roster.nodes.values() if n.gone_at is None and roster.now - n.heard_at < roster.pace.quiet_s
    }
    return next(name for number in count(1) if (name := join.name + f"-{number}" * (number > 1)) not in taken)


def _group_of(job: Job, join: m.Join) -> int | None:
    roster, succession, group = job.roster, job.succession, join.group
    if succession and succession.ledger is None:
        return group if group is not None and not (roster.groups and roster.groups[group].id) else None
    placed = roster.placement or (succession.ledger.placement if succession and succession.ledger else ())
    if group is None or group >= len(placed) or placed[group][0] != join.id:
        group = next((index for index, (agent, _) in enumerate(placed) if agent == join.id), None)
    return group if group is not None and not (roster.groups and roster.groups[group].id != join.id) else None


def _stand_by(job: Job, node: Node) -> None:
    placement.send_layout(job.roster, node, None)
    job.roster.effects += [Send(node.id, imports) for imports in job.imports]


def on_imports(job: Job, imports: m.Imports) -> None:
    """Spare nodes have no workers of their own to learn from."""
    fresh = tuple(name for name in imports.modules if name not in job.imported)
    if fresh or imports.adds_to(job.imports):
        job.imported.update(fresh)
        job.imports.append(structs.replace(imports, modules=fresh))
        job.roster.effects += [
            Send(node.id, job.imports[-1]) for node in job.roster.nodes.values() if node.group is None
        ]


# The start of a job.


def gather(job: Job) -> None:
    roster, settings, waited_s = job.roster, job.roster.settings, job.roster.now - job.began_at
    if job.succession and job.succession.ledger is None:
        _inherit(job)
        return
    if (
        len(roster.nodes) >= settings.nodes
        and roster.home in roster.nodes
        and not (job.succession and waited_s < GRACE_S)
    ):
        # A spare of an earlier coordinator may only be cut off from a job that still runs.
        fresh = [
            n
            for n in roster.nodes.values()
            if n.join and n.join.is_fresh and n.has_path(0) and not n.signalled and n.gone_at is None
        ]
        chosen = _choose_first(sorted(fresh, key=lambda node: node.id != roster.home), settings.most_nodes)
        job.enough_at = None if len(chosen) < settings.nodes else job.enough_at or roster.now
        if len(chosen) == settings.most_nodes or roster.now - (job.enough_at or roster.now) > settings.last_call_s:
            _start(job, chosen)
            return
    if waited_s > settings.join_timeout_s:
        reason = f"{_who_is_lacking(job)} within {settings.join_timeout_s:g} s"
        if job.succession:
            reason = f"no node that holds a rank could be reached within {settings.join_timeout_s:g} s"
        endings.end(job, Ending(endings.EXIT_NO_SPARE, reason))
    elif waited_s > 10 and not job.succession:
        job.say_once(f"{_who_is_lacking(job)} yet")


def _who_is_lacking(job: Job) -> str:
    nodes, least = job.roster.nodes.values(), job.roster.settings.nodes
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


def _start(job: Job, chosen: list[Node]) -> None:
    roster, settings = job.roster, job.roster.settings
    job.succession, roster.groups = None, chosen
    roster.seats = [Seat(rank) for rank in range(len(chosen) * settings.workers)]
    roster.effects.append(Record(events.RunStarted(events.FORMAT_VERSION, settings.command, len(roster.seats))))
    if settings.most_nodes > settings.nodes:
        roster.effects.append(Say(f"the job keeps the size that it starts with, {len(chosen)} nodes"))
    for group, node in enumerate(chosen):
        node.group = group
    if roster.term:
        roster.begin_generation()
    roster.has_committed = newest_checkpoint(roster).checkpoint_step is not None
    roster.is_resumed |= roster.has_committed
    roster.persist()
    placement.reroute(roster)
    for node in roster.nodes.values():
        if node.group is None:
            _stand_by(job, node)
    if roster.has_committed:
        job.recovery = job.new_recovery()
        job.recovery.job_cause = "the whole job was lost"
        job.recovery.steps_before = roster.step = job.history.steps
        job.recovery.load()
        return
    if job.history.steps:
        roster.notice(f"the earlier run saved nothing, so its {job.history.steps} steps are done again")
    if not job.uses_samestep:
        job.tell_protection(PLANNED_ONLY if settings.is_transparent else UNPROTECTED)
    job.unready, job.unready_since = set(), roster.now


# Taking over a running job.


def _inherit(job: Job) -> None:
    roster, succession = job.roster, job.succession
    assert succession
    ledger = succession.ledger or Ledger((("", "?"),) * succession.nodes, "", 0, has_committed=True)
    last_heard_at = job.began_at - succession.orphaned_s
    roster.groups = [Node(*names, last_heard_at, group=group) for group, names in enumerate(ledger.placement)]
    for node in roster.groups:
        if node.id == ledger.home and succession.is_predecessor_gone:
            node.gone_at = last_heard_at
    roster.seats = [Seat(rank) for rank in range(len(roster.groups) * roster.settings.workers)]
    roster.missing, job.is_taking_over = set(range(len(roster.groups))), True
    roster.entropy, roster.attempt, roster.path = ledger.entropy, ledger.attempt, ledger.path
    roster.step, roster.has_committed, roster.is_resumed = ledger.step, ledger.has_committed, False
    job.incidents, job.gate = max(job.incidents, ledger.incidents), ledger.gate
    job.has_trained = job.told_protection = ledger.has_committed
    job.strikes.update(ledger.strikes)
    roster.persist()
    for node in roster.nodes.values():
        _stand_by(job, node)
    if succession.ledger:
        home = roster.nodes.get(roster.home) or next((node for node in roster.groups if node.id == roster.home), None)
        roster.notice(f"the coordinator was lost; {f'node {home.name}' if home else 'another node'} has taken over")
    else:
        job.uses_samestep = True
        endings.begin_ending(job, Ending(endings.EXIT_NO_SPARE, NO_ELECTION, is_incident=True))


def _restore(job: Job, group: int, join: m.Join) -> None:
    """If every worker is still running in one generation, training never notices the change."""
    roster = job.roster
    placement.unseat(roster, group)
    roster.missing.discard(group)
    job.released |= join.released
    is_first, generations = not roster.workers, set()
    if join.group != group:
        roster.unbuilt[group] = None
    for seat, report in zip(roster.seats_of(group), join.seats if join.group == group else (), strict=False):
        seat.holdings = report.holdings
        roster.leaving.update(dict.fromkeys(report.leaving, seat.rank))
        if tenant := report.tenant:
            worker = Worker(tenant.worker, join.id, seat.rank, roster.now, roster.now, tenant.start, tenant.pid)
            seat.worker = roster.workers[worker.name] = worker
            worker.prepared, worker.incident = True, job.incidents if tenant.running_in is not None else 0
            generations.add(tenant.running_in)
    holders = [seat.worker for seat in roster.seats_of(group) if seat.worker]
    if job.gate is not None or holders:
        roster.tell(holders, m.Gate(job.gate))
    vacant = [seat.rank for seat in roster.seats_of(group) if not seat.worker]
    if is_first and not job.recovery and job.unready is None and len(generations) == 1:
        roster.generation = next(iter(generations)) or roster.generation
    if job.released:
        for rank in vacant:
            roster.seats[rank].done = True
        roster.tell(holders, m.Release())
    elif job.unready is not None:
        placement.unseat(roster, group)
        job.unready.add(join.id)
        roster.effects.append(Send(join.id, m.NewAttempt(roster.attempt)))
    elif not job.uses_samestep:
        if vacant:
            endings.restart(job, "the coordinator was lost while the script was being started or moved")
    elif job.recovery and job.is_taking_over:
        job.recovery.halt_latecomers(holders)
    elif job.recovery or vacant or generations != {roster.generation}:
        job.disrupt("the coordinator was lost", job.began_at - (job.succession.orphaned_s if job.succession else 0))
    if job.recovery:
        job.recovery.causes = {
            **{rank: cause for rank, cause in job.recovery.causes.items() if roster.group_of(rank) != group},
            **dict.fromkeys(vacant, "was being replaced when the coordinator was lost"),
        }
    settle(job)


def settle(job: Job) -> None:
    """Once every group has a node again, all learn who their peers and the heirs are."""
    roster = job.roster
    if job.is_taking_over and not roster.missing:
        job.is_taking_over, job.quiet_since = False, roster.now
        if job.succession and job.succession.ledger and not job.released:
            placement.reroute(roster)
