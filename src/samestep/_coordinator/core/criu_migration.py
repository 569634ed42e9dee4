"""Planned moves under --transparent, where CRIU moves the process itself.

PREPARING      an empty sandbox starts on the spare for each rank, while the job trains
HOLDING        all ranks come to rest between collectives
DISCONNECTING  all drop their connections
COPYING        the old sandboxes dump their workers, and the new ones restore them
PERSISTING     the new sandboxes hold the ranks; up to here the old workers could still go on
CONNECTING     all ranks make their groups again
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from samestep._coordinator.core import placement
from samestep._coordinator.core.incidents import OpenIncident
from samestep._coordinator.core.members import Worker
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.core.moves import Moves, PlannedMove
from samestep._protocol import messages as m
from samestep._protocol.phrases import name_ranks
from samestep._protocol.points import Spans

_ChannelKey = tuple[str, Spans]


class MigrationStage(Enum):
    PREPARING = auto()
    HOLDING = auto()
    DISCONNECTING = auto()
    COPYING = auto()
    PERSISTING = auto()
    CONNECTING = auto()


_IRREVERSIBLE = (MigrationStage.PERSISTING, MigrationStage.CONNECTING)
_ACKNOWLEDGED = (MigrationStage.HOLDING, MigrationStage.DISCONNECTING)


@dataclass
class _Migration:
    """The move under way, which only `CriuMigrations` fills in."""

    move: PlannedMove
    incident: OpenIncident
    awaited: set[int]
    stage: MigrationStage = MigrationStage.PREPARING
    first_ticket: int = 0
    ports: dict[int, int] = field(default_factory=dict)  # of the new sandboxes, by rank
    targets: dict[_ChannelKey, int] = field(default_factory=dict)  # the most collectives that any rank has issued
    unsent_targets: set[_ChannelKey] = field(default_factory=set)
    uncounted: set[int] = field(default_factory=set)  # ranks that have yet to report their counts
    steps: dict[int, int] = field(default_factory=dict)  # by rank


class CriuMigrations(Moves):
    """The queue of moves for a script that knows nothing of samestep. It runs a move to its end, with no recovery."""

    def __init__(self, membership: Membership, record_incident: Callable[[OpenIncident, int, int], str]) -> None:
        super().__init__(membership)
        self._record_incident = record_incident
        self._migration: _Migration | None = None
        self._ticket = 0

    @property
    def stage(self) -> MigrationStage | None:
        return self._migration.stage if self._migration else None

    def advance(self, all_at_boundary: bool) -> None:
        membership = self._membership
        while self.queue:
            move = self.queue[0]
            migration = self._migration
            if migration and migration.stage in _IRREVERSIBLE:
                self._go_on(migration)
            elif any(slot.is_done for slot in membership.rank_slots):
                self.fail(move, "the job is finishing")
            elif membership.now - move.asked_at > membership.settings.spare_timeout_s:
                self.fail(move, f"{_describe_delay(migration)} within --spare-timeout; the job trains on")
            elif migration:
                self._go_on(migration)
            else:
                self._start(move)
            if move in self.queue:
                return

    def _start(self, move: PlannedMove) -> None:
        membership = self._membership
        if not all(slot.worker and slot.worker.activity != m.Activity() for slot in membership.rank_slots):
            return
        if move.source and move.source.group is None:
            self._close(move, m.Outcome(True, f"{move.source.name} holds no rank any more"))
            return
        if move.source and not self._reserve_target(move):
            return
        slots = [membership.rank_slots[rank] for rank in move.ranks]
        move.successors = [membership.launch(slot, m.Start.FROM_DUMP, move.target) for slot in slots]
        incident = OpenIncident("planned", membership.now)
        incident.blame(move.ranks, move.cause)
        self._migration = _Migration(move, incident, set(move.ranks))

    def _go_on(self, migration: _Migration) -> None:
        membership = self._membership
        if migration.stage == MigrationStage.HOLDING and migration.unsent_targets and not migration.uncounted:
            self._send_targets(migration)
        if migration.awaited:
            return
        match migration.stage:
            case MigrationStage.PREPARING:
                membership.begin_generation()
                migration.incident.on_pause_began(membership.now)
                migration.first_ticket = self._next_ticket()
                migration.uncounted = set(range(len(membership.rank_slots)))
                self._order_all(migration, MigrationStage.HOLDING, m.Hold(self._ticket, ()))
            case MigrationStage.HOLDING:
                self._order_all(migration, MigrationStage.DISCONNECTING, m.Disconnect(self._next_ticket()))
            case MigrationStage.DISCONNECTING:
                self._start_copying(migration)
            case MigrationStage.COPYING:
                self._hand_over(migration)
                self._go_on(migration)
            case MigrationStage.PERSISTING if membership.is_persisted:
                self._order_all(migration, MigrationStage.CONNECTING, m.Reconnect(membership.generation))
            case MigrationStage.CONNECTING:
                self._migration = None
                text = self._record_incident(migration.incident, min(migration.steps.values()), 0)
                self._close(migration.move, m.Outcome(True, text))

    def _next_ticket(self) -> int:
        self._ticket += 1
        return self._ticket

    def _order_all(self, migration: _Migration, stage: MigrationStage, order: m.Order) -> None:
        holders = self._membership.holders()
        migration.stage = stage
        migration.awaited = {worker.rank for worker in holders}
        self._membership.tell(holders, order)

    def _send_targets(self, migration: _Migration) -> None:
        targets = tuple(m.CollectiveCount(*key, migration.targets[key]) for key in sorted(migration.unsent_targets))
        migration.unsent_targets = set()
        self._order_all(migration, MigrationStage.HOLDING, m.Hold(self._next_ticket(), targets))

    def _start_copying(self, migration: _Migration) -> None:
        membership = self._membership
        move = migration.move
        migration.stage = MigrationStage.COPYING
        migration.awaited = set(move.ranks)
        migration.incident.on_prepared(membership.now)
        host = membership.host_of(move.target or membership.node_of(move.ranks[0]))
        for worker in filter(None, (membership.rank_slots[rank].worker for rank in move.ranks)):
            takes_store = worker.rank == 0 and move.target is not None
            membership.tell([worker], m.Dump(self._ticket, (host, migration.ports[worker.rank]), takes_store))

    def _hand_over(self, migration: _Migration) -> None:
        membership = self._membership
        move = migration.move
        migration.stage = MigrationStage.PERSISTING
        migration.incident.on_all_restored(membership.now)
        for worker in move.successors:
            dumped = membership.rank_slots[worker.rank].worker
            assert dumped
            worker.continue_from(dumped)
            membership.promote(worker)
        if move.target:
            migration.incident.on_new_node(move.target.name)
            placement.hand_over(membership, membership.group_of(move.ranks[0]), move.target)

    def on_report(self, worker: Worker, report: m.Report) -> None:
        membership = self._membership
        migration = self._migration
        if isinstance(report, m.Acknowledged) and report.ticket is None:
            membership.on_rank_ended_at(report.steps)
        if migration is None:
            return
        stage = migration.stage
        is_new = worker in migration.move.successors
        match report:
            case m.ReadyForDump() if is_new:
                migration.ports[worker.rank] = report.port
                migration.awaited.discard(worker.rank)
            case m.CollectivesCounted() if stage == MigrationStage.HOLDING:
                migration.uncounted.discard(worker.rank)
                for counted in report.counts:
                    key = (counted.channel, counted.ranks)
                    if counted.count > migration.targets.get(key, 0):
                        migration.targets[key] = counted.count
                        migration.unsent_targets.add(key)
            case m.Acknowledged() if report.ticket == self._ticket and stage in _ACKNOWLEDGED:
                migration.steps[worker.rank] = report.steps
                migration.awaited.discard(worker.rank)
            case m.ProcessRestored() if is_new:
                migration.incident.on_rank_copied(report.copied_bytes, report.copy_s)
                migration.awaited.discard(worker.rank)
            case m.Running() if stage == MigrationStage.CONNECTING and report.generation == membership.generation:
                migration.awaited.discard(worker.rank)
            case m.Declined() if stage not in _IRREVERSIBLE:
                answers_this_move = 0 < migration.first_ticket <= (report.ticket or 0)
                if is_new or answers_this_move:
                    where = f"on {membership.nodes[worker.node].name}" if is_new else f"on rank {worker.rank}"
                    self.fail(migration.move, f"{where}, {report.reason}; the job trains on")

    def _reset(self, move: PlannedMove) -> None:
        super()._reset(move)
        migration = self._migration
        if migration and migration.move is move:
            self._migration = None
            if migration.stage not in (MigrationStage.PREPARING, MigrationStage.CONNECTING):
                self._membership.tell(self._membership.holders(), m.Reconnect(self._membership.generation))


def _describe_delay(migration: _Migration | None) -> str:
    if migration is None or migration.stage == MigrationStage.PREPARING:
        return "no spare was ready"
    if migration.stage == MigrationStage.COPYING:
        return f"{name_ranks(migration.awaited)} could not be copied"
    return f"{name_ranks(migration.awaited)} did not stop between collectives"
