"""The coordinator's view of one worker, one rank and one node. Fields are read freely, and changed only by methods."""

from dataclasses import dataclass, field

from samestep._coordinator.core.crash_loops import ShortLives
from samestep._protocol import messages as m
from samestep._protocol.cluster import Pace, merge_hosts
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.points import Holdings, Position
from samestep._protocol.recent_counts import NodeCounts, RankCounts


@dataclass(eq=False, slots=True, weakref_slot=True)
class Worker:
    """A process that holds a rank, or is being prepared to."""

    name: str
    node: str
    rank: int
    progress_at: float
    alive_at: float
    start: m.Start = m.Start.FIRST
    pid: int | None = None
    activity: m.Activity = field(default_factory=m.Activity)
    ticked_at: float = float("-inf")  # as `progress_at`, but a report does not count
    has_sent_heartbeat: bool = False
    is_stopped: bool = False
    unheard_s: float = 0.0  # the age of `activity` at its agent's last heartbeat
    region: m.Region = m.Region.SETUP  # for the limits of a hang. It may be newer than that of `activity`
    is_attached: bool = False  # it has got as far as making groups of ours
    is_prepared: bool = False
    is_resuming: bool = False  # it has been told where to go on, so it can't wait for another point
    position: Position | None = None  # where it has parked for the current recovery
    checksums: m.Checksums | None = None  # at that position
    donor_port: int = 0
    boundary_call: int | None = None  # the call before which it waits
    is_paused: bool = False  # it waits there for a move
    is_finished: bool = False
    incident: int | None = None  # the number of the one in which it got its rank, once that is over
    joined_at_step: int | None = None
    busy_at: float = float("-inf")  # when its agent last saw it use the CPU or wait for a disk
    advancing_at: float = float("-inf")  # when that last looked like work that gets somewhere
    verdict: HealthVerdict | None = None  # the coordinator's own, and not its agent's

    def on_started(self, pid: int) -> None:
        self.pid = pid

    def on_heartbeat(self, seen: m.WorkerActivity, now: float) -> None:
        heard_at = now - seen.silent_s
        if seen.activity.ticks != self.activity.ticks:
            self.progress_at = heard_at
            self.ticked_at = heard_at
        if heard_at > self.alive_at:
            self.alive_at = heard_at
        if seen.work != m.Work.NONE:
            self.busy_at = now
        if seen.work == m.Work.ADVANCING:
            self.advancing_at = now
        self.activity = seen.activity
        self.is_stopped = seen.stopped
        self.unheard_s = seen.unheard_s
        self.region = seen.region or seen.activity.region
        self.has_sent_heartbeat = True

    def on_report(self, now: float) -> None:
        self.progress_at = now
        self.alive_at = now

    def excuse_silence(self, now: float) -> None:
        self.alive_at = now

    def on_uses_samestep(self, report: m.UsesSamestep) -> None:
        self.is_attached = report.after_all

    def on_prepared(self) -> None:
        self.is_prepared = True

    def on_resume_sent(self) -> None:
        self.is_resuming = True

    def on_halt_sent(self) -> None:
        self.position = None
        self.boundary_call = None

    def on_parked(self, position: Position, donor_port: int, checksums: m.Checksums | None) -> None:
        self.position = position
        self.donor_port = donor_port
        self.checksums = checksums

    def on_boundary(self, report: m.AtBoundary) -> None:
        self.boundary_call = report.call
        self.is_paused = report.paused

    def leave_boundary(self) -> None:
        self.boundary_call = None

    def unpause(self) -> None:
        self.boundary_call = None
        self.is_paused = False

    def on_finished(self) -> None:
        self.is_finished = True

    def continue_from(self, dumped: "Worker") -> None:
        """This is the same process, restored by CRIU."""
        self.activity = dumped.activity

    def on_incident_recorded(self, number: int, step: int | None = None) -> None:
        self.incident = number
        self.joined_at_step = step

    def flag(self, verdict: HealthVerdict) -> None:
        """The health policy will try to move its rank."""
        self.verdict = verdict

    def unflag(self) -> None:
        self.verdict = None


@dataclass(eq=False, slots=True, weakref_slot=True)
class RankSlot:
    """A rank, which outlives the workers that hold it. Only in a planned move does it have both of its workers."""

    rank: int
    worker: Worker | None = None
    successor: Worker | None = None
    holdings: Holdings = field(default_factory=Holdings)  # of its snapshot store
    is_done: bool = False  # its worker left after the end of the script
    protection: m.ProtectionReport | None = None
    deaths: int = 0
    first_traceback: str | None = None
    failing_since_call: int = -1  # the commit that those two count from
    repairs: int = 0
    short_lives: ShortLives = field(default_factory=ShortLives)

    @property
    def is_finished(self) -> bool:
        return self.is_done or (self.worker is not None and self.worker.is_finished)

    def nominate(self, successor: Worker) -> None:
        self.successor = successor

    def assign(self, worker: Worker) -> None:
        self.worker = worker
        if self.successor is worker:
            self.successor = None

    def release(self, worker: Worker) -> None:
        if self.worker is worker:
            self.worker = None
        elif self.successor is worker:
            self.successor = None

    def on_holdings(self, holdings: Holdings) -> None:
        self.holdings = holdings

    def on_store_lost(self) -> None:
        self.holdings = Holdings()
        self.is_done = False

    def on_protection(self, report: m.ProtectionReport) -> None:
        self.protection = report

    def finish(self) -> None:
        self.is_done = True

    def reopen(self) -> None:
        self.is_done = False

    def forget_failures_before(self, committed: int) -> None:
        """Failures count towards giving up only while the rank gets no further."""
        if committed > self.failing_since_call:
            self.failing_since_call = committed
            self.deaths = 0
            self.first_traceback = None

    def on_death(self, committed: int) -> None:
        self.forget_failures_before(committed)
        self.deaths += 1

    def on_first_exception(self, traceback: str) -> None:
        self.first_traceback = traceback

    def on_repaired(self) -> None:
        self.repairs += 1

    def inherit_counts(self, counts: RankCounts) -> None:
        self.deaths = counts.deaths
        self.failing_since_call = counts.failing_since_call
        self.repairs = counts.repairs
        self.short_lives.inherit(counts.short_lives, counts.first_exception)


@dataclass(frozen=True)
class Spare:
    """A process that waits on a node to be given a rank."""

    name: str
    pid: int
    is_ready: bool


@dataclass(eq=False, slots=True)
class Node:
    """One run of an agent. It holds a group of ranks, or waits as a spare."""

    id: str
    name: str
    heard_at: float
    join: m.Join | None = None  # None until it has found this coordinator
    group: int | None = None
    domain: str = ""  # its NVLink domain or rack, if that is known
    hosts: tuple[str, ...] = ()  # by path, as last known
    paths_up: tuple[bool, ...] = ()
    spares: dict[str, Spare] = field(default_factory=dict)
    checkpoint_step: int | None = None
    gone_at: float | None = None  # when its agent closed its last connection
    back_at: float = float("-inf")  # when it was last heard again after a gap
    signalled: tuple[float, int] | None = None  # when, and with what
    reclaim: m.Reclaimed | None = None  # set while its scheduler wants it back
    move_asked_at: float = float("-inf")  # because of that
    outages_at: list[float] = field(default_factory=list)
    is_declared_lost: bool = False  # the job has been halted for its loss
    is_reserved: bool = False  # for a move
    is_last_resort: bool = False  # ranks were moved off it or its link flaps, so it is the last spare to be chosen
    is_suspect: bool = False  # ranks were moved off it for a health verdict
    health: m.Health = field(default_factory=m.Health)

    @property
    def is_unfit(self) -> bool:
        return any(issue.verdict.action == Action.LEAVE for issue in self.health.issues)

    @property
    def is_unhealthy(self) -> bool:
        """Unless it is unfit too, it is a spare for failures, but not for moves."""
        return self.is_suspect or self.is_unfit or self.has_node_wide_issue

    @property
    def has_node_wide_issue(self) -> bool:
        return any(issue.workers is None for issue in self.health.issues)

    @property
    def is_standing_by(self) -> bool:
        return self.group is None and not (self.reclaim or self.is_unfit)

    @property
    def is_leaving(self) -> bool:
        return bool(self.reclaim or self.signalled)

    def has_path(self, path: int) -> bool:
        return path < len(self.paths_up) and self.paths_up[path]

    # Its connection.

    def on_joined(self, join: m.Join, now: float) -> None:
        if not self.id:  # a placeholder of a coordinator that took over with no job record
            self.id = join.id
            self.name = join.name
        self.join = join
        self.domain = join.domain
        self.hosts = join.hosts
        self.paths_up = tuple(map(bool, join.hosts))
        self.heard_at = now
        self.gone_at = None
        self.checkpoint_step = join.checkpoint_step
        self.spares = {}
        self.is_declared_lost = False

    def on_heartbeat(self, hosts: tuple[str, ...], now: float, pace: Pace) -> None:
        if now - self.heard_at > pace.quiet_s / 2 + pace.heartbeat_s:
            self.back_at = now
        if any(hosts):
            self.hosts = merge_hosts(hosts, self.hosts)
            self.paths_up = tuple(map(bool, hosts))
        self.heard_at = now
        self.gone_at = None

    def on_disconnected(self, at: float) -> None:
        self.gone_at = at

    def inherit_domain(self, domain: str) -> None:
        self.domain = domain

    def excuse_silence(self, seconds: float) -> None:
        self.heard_at += seconds

    def on_outage(self, now: float, window_s: float) -> None:
        self.outages_at = [at for at in self.outages_at if now - at < window_s] + [now]

    def declare_lost(self) -> None:
        self.is_declared_lost = True

    def on_back(self) -> None:
        self.is_declared_lost = False

    # What its agent reports.

    def on_spare_seen(self, seen: m.SpareSeen) -> None:
        self.spares[seen.worker] = Spare(seen.worker, seen.pid, seen.ready)

    def on_process_exited(self, name: str) -> None:
        self.spares.pop(name, None)

    def on_health(self, health: m.Health) -> None:
        self.health = health

    def on_checkpoint_written(self, step: int) -> None:
        self.checkpoint_step = step

    def on_signal(self, number: int, now: float) -> None:
        """The first signal counts."""
        self.signalled = self.signalled or (now, number)

    def on_reclaim(self, reclaim: m.Reclaimed) -> None:
        self.reclaim = reclaim if reclaim.cause else None

    # Its part in the job.

    def take_spare(self) -> Spare | None:
        """A ready one if there is any. One that is still importing is ahead of a process that has not been started."""
        best = max(self.spares.values(), key=lambda spare: spare.is_ready, default=None)
        return self.spares.pop(best.name) if best else None

    def reserve(self) -> None:
        self.is_reserved = True

    def cancel_reservation(self) -> None:
        self.is_reserved = False

    def take_group(self, group: int) -> None:
        self.group = group
        self.is_reserved = False

    def give_up_group(self) -> None:
        self.group = None

    def on_move_asked(self, now: float) -> None:
        self.move_asked_at = now

    def make_last_resort(self) -> None:
        self.is_last_resort = True

    def suspect(self) -> None:
        self.is_suspect = True

    def inherit_counts(self, counts: NodeCounts, counted_at: float) -> None:
        self.outages_at = [counted_at - age_s for age_s in counts.outage_ages_s]
        self.is_last_resort = counts.is_last_resort
        self.is_suspect = counts.is_suspect
