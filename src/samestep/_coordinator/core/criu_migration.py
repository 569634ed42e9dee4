"""Planned moves under --transparent, where the process itself is moved.

PREPARING    an empty cell starts on the spare for each rank, while the job trains
HOLDING      all ranks come to rest between collectives (`_transparent/gate.py`)
UNPLUGGING   all drop their connections
COPYING      the old cells dump their workers, and the new ones restore them
PLACING      the new cells hold the ranks; up to here the old workers could still go on
CONNECTING   all ranks make their groups again
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from samestep._coordinator.core import placement
from samestep._coordinator.core.effects import Record
from samestep._coordinator.core.membership import Membership, Worker
from samestep._coordinator.core.moves import Move, Moves
from samestep._coordinator.core.recovery import Recovery
from samestep._protocol import messages as m
from samestep._protocol.events import RankAssigned
from samestep._protocol.phrases import name_ranks
from samestep._protocol.points import Spans

PLANNED_ONLY = "--transparent covers planned moves only: a failure ends or restarts the job, as under torchrun"


class MigrationStage(Enum):
    PREPARING = auto()
    HOLDING = auto()
    UNPLUGGING = auto()
    COPYING = auto()
    PLACING = auto()
    CONNECTING = auto()


@dataclass
class _Operation:
    move: Move
    record: Recovery  # only its account is used
    awaited: set[int]
    stage: MigrationStage = MigrationStage.PREPARING
    first_ticket: int = 0
    ports: dict[int, int] = field(default_factory=dict)  # of the new cells, by rank
    targets: dict[tuple[str, Spans], int] = field(default_factory=dict)
    raised: set[tuple[str, Spans]] = field(default_factory=set)  # targets that the ranks have yet to hear of
    uncounted: set[int] = field(default_factory=set)
    steps: dict[int, int] = field(default_factory=dict)


class CriuMigrations(Moves):
    def __init__(self, membership: Membership, record: Callable[[Recovery, int, int], str]) -> None:
        super().__init__(membership)
        self._record = record
        self._operation: _Operation | None = None
        self._ticket = 0

    def advance(self, all_at_boundary: bool) -> None:
        membership = self._membership
        while self.queue:
            move, operation = self.queue[0], self._operation
            if operation and operation.stage in (MigrationStage.PLACING, MigrationStage.CONNECTING):
                self._go_on(operation)
            elif any(rank_slot.done for rank_slot in membership.rank_slots):
                self.fail(move, "the job is finishing")
            elif membership.now - move.asked_at > membership.settings.spare_timeout_s:
                self.fail(move, f"{_describe_delay(operation)} within --spare-timeout; the job trains on")
            elif operation:
                self._go_on(operation)
            else:
                self._start(move)
            if move in self.queue:
                return

    def _start(self, move: Move) -> None:
        membership = self._membership
        if not all(
            rank_slot.worker and rank_slot.worker.activity != m.Activity() for rank_slot in membership.rank_slots
        ):
            return
        if move.source:
            if move.source.group is None:
                self._close(move, m.Outcome(True, f"{move.source.name} holds no rank any more"))
                return
            if not (spares := placement.spare_nodes(membership)):
                if not any(node.stands_by for node in membership.nodes.values()):
                    self.fail(move, "the job has no spare node left; start one more")
                return
            move.target, spares[0].is_reserved = spares[0], True
            placement.send_layout(membership, move.target, move.source.group)
        move.successors = [
            membership.launch(membership.rank_slots[rank], m.Start.FROM_DUMP, move.target) for rank in move.ranks
        ]
        record = Recovery(membership, "planned", membership.now, membership.now, dict.fromkeys(move.ranks, move.cause))
        self._operation = _Operation(move, record, set(move.ranks))

    def _go_on(self, operation: _Operation) -> None:
        membership, move, record = self._membership, operation.move, operation.record
        if operation.stage == MigrationStage.HOLDING and operation.raised and not operation.uncounted:
            targets = tuple(
                m.CollectiveCount(*channel, operation.targets[channel]) for channel in sorted(operation.raised)
            )
            operation.raised = set()
            self._order_all(operation, MigrationStage.HOLDING, m.Hold(self._next_ticket(), targets))
        if operation.awaited:
            return
        match operation.stage:
            case MigrationStage.PREPARING:
                membership.begin_generation()
                record.began_at = record.noticed_at = membership.now
                operation.first_ticket, operation.uncounted = (
                    self._next_ticket(),
                    set(range(len(membership.rank_slots))),
                )
                self._order_all(operation, MigrationStage.HOLDING, m.Hold(self._ticket, ()))
            case MigrationStage.HOLDING:
                self._order_all(operation, MigrationStage.UNPLUGGING, m.Disconnect(self._next_ticket()))
            case MigrationStage.UNPLUGGING:
                operation.stage, operation.awaited, record.prepared_at = (
                    MigrationStage.COPYING,
                    set(move.ranks),
                    membership.now,
                )
                host = membership.host_of(move.target or membership.node_of(move.ranks[0]))
                for worker in filter(None, (membership.rank_slots[rank].worker for rank in move.ranks)):
                    takes_store = worker.rank == 0 and move.target is not None
                    membership.tell([worker], m.Dump(self._ticket, (host, operation.ports[worker.rank]), takes_store))
            case MigrationStage.COPYING:
                operation.stage, record.restored_at = MigrationStage.PLACING, membership.now
                self._hand_over(move, record)
                self._go_on(operation)
            case MigrationStage.PLACING if membership.persisted == membership.version:
                self._order_all(operation, MigrationStage.CONNECTING, m.Reconnect(membership.generation))
            case MigrationStage.CONNECTING:
                self._operation = None
                self._close(move, m.Outcome(True, self._record(record, min(operation.steps.values()), 0)))

    def _next_ticket(self) -> int:
        self._ticket += 1
        return self._ticket

    def _order_all(self, operation: _Operation, stage: MigrationStage, order: m.Order) -> None:
        holders = self._membership.holders()
        operation.stage, operation.awaited = stage, {worker.rank for worker in holders}
        self._membership.tell(holders, order)

    def _hand_over(self, move: Move, record: Recovery) -> None:
        membership = self._membership
        for worker in move.successors:
            rank_slot = membership.rank_slots[worker.rank]
            assert rank_slot.worker
            membership.tell([rank_slot.worker], m.Terminate(0))
            worker.activity = membership.workers.pop(rank_slot.worker.name).activity
            rank_slot.worker = worker
            membership.effects.append(
                Record(RankAssigned(worker.rank, membership.nodes[worker.node].name, worker.pid or 0))
            )
        if (old := move.source) and (new := move.target):
            group = membership.group_of(move.ranks[0])
            membership.groups[group] = new
            old.group, old.is_shunned, new.group, new.is_reserved = None, True, group, False
            record.new_nodes.append(new.name)
            membership.persist()
            placement.send_layout(membership, old, None)
            placement.reroute(membership, [group])

    def on_report(self, worker: Worker, report: m.Report) -> None:
        operation, membership = self._operation, self._membership
        if isinstance(report, m.Acknowledged) and report.ticket is None:
            membership.step = max(membership.step, report.steps)
        if operation is None:
            return
        is_new = worker in operation.move.successors
        match report:
            case m.ReadyForDump() if is_new:
                operation.ports[worker.rank] = report.port
                operation.awaited.discard(worker.rank)
            case m.CollectivesCounted() if operation.stage == MigrationStage.HOLDING:
                operation.uncounted.discard(worker.rank)
                for tally in report.counts:
                    if tally.count > operation.targets.get(channel := (tally.channel, tally.ranks), 0):
                        operation.targets[channel] = tally.count
                        operation.raised.add(channel)
            case m.Acknowledged() if report.ticket == self._ticket and operation.stage in (
                MigrationStage.HOLDING,
                MigrationStage.UNPLUGGING,
            ):
                operation.steps[worker.rank] = report.steps
                operation.awaited.discard(worker.rank)
            case m.ProcessRestored() if is_new:
                operation.record.copied_bytes += report.copied_bytes
                operation.record.copy_s = max(operation.record.copy_s, report.copy_s)
                operation.awaited.discard(worker.rank)
            case m.Running() if (
                operation.stage == MigrationStage.CONNECTING and report.generation == membership.generation
            ):
                operation.awaited.discard(worker.rank)
            case m.Declined() if operation.stage not in (MigrationStage.PLACING, MigrationStage.CONNECTING):
                if is_new or 0 < operation.first_ticket <= (report.ticket or 0):
                    where = f"on {membership.nodes[worker.node].name}" if is_new else f"on rank {worker.rank}"
                    self.fail(operation.move, f"{where}, {report.reason}; the job trains on")

    def _reset(self, move: Move) -> None:
        super()._reset(move)
        if (operation := self._operation) and operation.move is move:
            self._operation = None
            if operation.stage not in (MigrationStage.PREPARING, MigrationStage.CONNECTING):
                self._membership.tell(self._membership.holders(), m.Reconnect(self._membership.generation))


def _describe_delay(operation: _Operation | None) -> str:
    if operation is None or operation.stage == MigrationStage.PREPARING:
        return "no spare was ready"
    if operation.stage == MigrationStage.COPYING:
        return f"{name_ranks(operation.awaited)} could not be copied"
    return f"{name_ranks(operation.awaited)} did not stop between collectives"
