"""One incident, from the first loss until every rank trains again.

    HALTING ──▶ RESTORING ──▶ JOINING ──▶ over
       │ no live plan, or the job is ending
       ▼
    SPILLING ──▶ HALTING, with every rank slot vacant (the `memory` recovery level) ── no plan ──▶ LOADING (the `disk` recovery level)
       └──▶ SAVING

With NCCL, HALTING has two parts: every rank hears of the halt, and only then are the ranks told to abort.
HALTING lasts until every group has a node that can be reached, with its snapshot stores filled.
A loss in any stage starts HALTING again under a new generation. Survivors stand still until JOINING, so the point
chosen stays the same and a replacement that is under way is kept.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from msgspec import structs

from samestep._coordinator.core import placement
from samestep._coordinator.core.effects import Record, Send
from samestep._coordinator.core.membership import Membership, Node, RankSlot, Worker
from samestep._coordinator.core.resume import NoPlan, Plan, choose_plan, last_commit
from samestep._protocol.events import RankAssigned, RecoveryLevel
from samestep._protocol.messages import (
    Abort,
    Adopted,
    CommitDecision,
    Donor,
    Forget,
    Go,
    Halt,
    Load,
    Parked,
    Resume,
    Spill,
    Start,
    Terminate,
)
from samestep._protocol.points import MOST_DONORS, START, Holdings, Position, Spans, ranks_in


class Stage(Enum):
    HALTING = auto()
    SPILLING = auto()
    LOADING = auto()
    SAVING = auto()
    RESTORING = auto()
    JOINING = auto()


@dataclass(frozen=True)
class HaltedWorker:
    """The survivors' checksums are to be compared, before any is chosen as a donor."""


@dataclass(frozen=True)
class Over:
    plan: Plan


@dataclass(frozen=True)
class ReadyToSave:
    plan: Plan | NoPlan


Outcome = HaltedWorker | Over | ReadyToSave | None


@dataclass(frozen=True)
class Handover:
    """A planned move of a whole group. Its old workers stay until all of the new ones have their state."""

    group: int
    target: Node


@dataclass(eq=False)
class Recovery:
    membership: Membership
    kind: Literal["planned", "unplanned"]
    began_at: float
    noticed_at: float
    causes: dict[int, str] = field(default_factory=dict)  # by rank
    job_cause: str = ""  # when no rank is to blame
    recovery_level: RecoveryLevel = "live"
    stage: Stage = Stage.HALTING
    to_save: bool = False  # the job is ending: gather its state and rank slot no one
    awaited: set[int] = field(default_factory=set)
    unaware: set[int] = field(default_factory=set)  # ranks that may not have heard of the halt yet
    owes_abort: bool = False  # some ranks can't park until their NCCL kernels are aborted
    plan: Plan | None = None
    steps_before: int = 0
    why_not_live: str = ""
    loaded_from: str = ""
    copied_bytes: int = 0
    copy_s: float = 0.0
    asked_at: float = 0.0  # when the awaited ranks got their order; until then they may have waited for long
    prepared_at: float = 0.0
    restored_at: float = 0.0
    handover: Handover | None = None
    stops_first: Worker | None = None  # it is moved on a GPU that has no room for two workers
    new_nodes: list[str] = field(default_factory=list)
    objected: int | None = None  # the call whose vote showed that replicas differ
    policy: int = 0  # what the coordinator has learned, and no vote yet
    repairs: int = 0
    repaired: dict[int, str] = field(default_factory=dict)  # by rank: what may be inexact
    _is_reviewed: bool = False
    _is_loading: bool = False
    _alike: dict[Position, Position] = field(default_factory=dict)
    _donors: dict[Spans, tuple[list[int], bool]] = field(default_factory=dict)

    def halt(self, is_node_lost: bool = False) -> None:
        membership = self.membership
        if self.stage in (Stage.LOADING, Stage.SAVING) and not is_node_lost:
            return  # these need no worker
        membership.begin_generation()
        self.stage, self.plan, self._is_loading = Stage.HALTING, None, False
        holders = membership.holders()
        membership.tell_holders(Halt(membership.generation))
        for rank_slot in membership.rank_slots:
            rank_slot.done = False  # the others may need its part in the last collectives again
        for worker in holders:
            worker.position = worker.edge = None
        self.awaited, self.asked_at = {worker.rank for worker in holders}, membership.now
        self.unaware = set(self.awaited)

    def halt_latecomers(self, workers: list[Worker]) -> None:
        """For a node that has only now found a new coordinator."""
        self.awaited.update(worker.rank for worker in workers)
        self.unaware.update(worker.rank for worker in workers)
        self.membership.tell(workers, Halt(self.membership.generation))

    def on_halted(self, worker: Worker, generation: int) -> None:
        if self.stage == Stage.HALTING and generation == self.membership.generation:
            self.owes_abort = True
            self.unaware.discard(worker.rank)

    def _abort_if_all_know(self) -> None:
        """A rank that has not heard would take the garbage of a peer's aborted kernel for a result."""
        if self.owes_abort and not (self.unaware or self.membership.missing):
            self.owes_abort = False
            self.asked_at = self.membership.now
            self.membership.tell_holders(Abort())

    @property
    def holding_up(self) -> set[int]:
        """The ranks that the recovery waits for, without those that wait for it in turn."""
        return self.unaware if self.owes_abort and self.stage == Stage.HALTING else self.awaited

    def on_parked(self, worker: Worker, parked: Parked) -> None:
        if self.stage == Stage.HALTING and parked.generation == self.membership.generation:
            position, worker.checksums, self._is_reviewed = parked.position, parked.checksums, False
            # Most ranks stand alike. One object for them all keeps the plan, which reads every one, in the CPU's cache.
            bare = structs.replace(position, donor_port=position.donor_port and 1)
            worker.position, worker.donor_port = self._alike.setdefault(bare, bare), position.donor_port or 0
            self.unaware.discard(worker.rank)
            self.awaited.discard(worker.rank)

    def on_spilled(self, worker: Worker, holdings: Holdings) -> None:
        if self.stage == Stage.SPILLING:
            self.membership.rank_slots[worker.rank].holdings = holdings
            self.awaited.discard(worker.rank)

    def on_prepared(self, worker: Worker) -> None:
        self.prepared_at = self.membership.now
        if self.stage == Stage.RESTORING:
            self._send_resume(worker)

    def on_restored(self, worker: Worker) -> None:
        if not self.handover:
            self._assign(worker)
        if self.stage == Stage.RESTORING:
            self.awaited.discard(worker.rank)
        else:
            self.halt()  # it has not heard of the later loss

    def _assign(self, worker: Worker) -> None:
        membership, rank_slot = self.membership, self.membership.rank_slots[worker.rank]
        if old := rank_slot.worker:
            # Not killed, so that it can flush its files. It has stopped writing to the snapshot store.
            membership.tell([old], Terminate(0))
            del membership.workers[old.name]
        rank_slot.worker, rank_slot.successor = worker, None
        membership.effects.append(
            Record(RankAssigned(worker.rank, membership.nodes[worker.node].name, worker.pid or 0))
        )

    def _hand_over(self, handover: Handover) -> None:
        membership, old, new = self.membership, self.membership.groups[handover.group], handover.target
        for rank_slot in membership.rank_slots_of(handover.group):
            assert rank_slot.successor
            self._assign(rank_slot.successor)
        membership.groups[handover.group], self.handover = new, None
        old.group, old.is_shunned, new.group, new.is_reserved = None, True, handover.group, False
        self.new_nodes.append(new.name)
        membership.persist()
        placement.send_layout(membership, old, None)
        placement.reroute(membership, [handover.group])

    def on_adopted(self, adopted: Adopted) -> None:
        membership = self.membership
        if membership.unbuilt.get(adopted.group) != adopted.generation or adopted.generation != membership.generation:
            return
        if adopted.holdings is None:
            self.halt()  # which waits for the peer that failed, or for its replacement
            return
        del membership.unbuilt[adopted.group]
        for rank_slot, held in zip(membership.rank_slots_of(adopted.group), adopted.holdings, strict=True):
            rank_slot.holdings = held
        self.copied_bytes += adopted.copied_bytes
        self.copy_s += adopted.copy_s

    def on_running(self, worker: Worker, generation: int) -> None:
        if self.stage == Stage.JOINING and generation == self.membership.generation:
            self.awaited.discard(worker.rank)

    def on_loaded(self, holdings: tuple[Holdings, ...]) -> None:
        for rank_slot, held in zip(self.membership.rank_slots, holdings, strict=True):
            rank_slot.holdings = held
        self.stage, self._is_loading = Stage.HALTING, False

    def advance(self) -> Outcome:
        self._abort_if_all_know()
        if self.stage == Stage.HALTING and not self.to_save:
            self._start_successors_early()
        if self.awaited:
            return None
        if self.stage == Stage.HALTING:
            return self._decide()
        if self.stage == Stage.SPILLING:
            return self._after_spill()
        if self.stage == Stage.LOADING and not (self._is_loading or self.membership.leaving):
            self._start_loading()
        if self.stage == Stage.RESTORING and self.handover:
            self._hand_over(self.handover)
        if self.stage == Stage.RESTORING and self.membership.persisted == self.membership.version:
            assert self.plan
            self.stage, self.restored_at = Stage.JOINING, self.membership.now
            self.awaited, self.asked_at = set(range(len(self.membership.rank_slots))), self.membership.now
            self.membership.tell_holders(Go(self.membership.generation, self.plan.point, self.plan.policy))
        elif self.stage == Stage.JOINING:
            assert self.plan
            return Over(self.plan)
        return None

    def _start_successors_early(self) -> None:
        """Set-up and warm-up overlap with the survivors' halt, unless the job may not have left its own set-up."""
        membership = self.membership
        for rank in () if membership.missing or membership.unbuilt else self.causes:
            rank_slot = membership.rank_slots[rank]
            if (
                not (rank_slot.worker or rank_slot.successor or rank in membership.leaving.values())
                and rank_slot.holdings.committed >= 0
            ):
                rank_slot.successor = membership.launch(rank_slot, Start.FROM_SNAPSHOT)

    def _decide(self) -> Outcome:
        membership = self.membership
        if membership.leaving or membership.missing:
            return None
        if membership.unbuilt:  # only now, when the survivors' snapshot stores stand still
            for group in [group for group, asked_in in membership.unbuilt.items() if asked_in != membership.generation]:
                membership.unbuilt[group] = membership.generation
                placement.request_snapshot_stores(
                    membership, self.handover.target if self.handover else membership.groups[group], group
                )
            return None
        survivors, snapshot_stores = self._reports()
        committed, steps = last_commit(survivors, snapshot_stores)
        self.steps_before = max(self.steps_before, steps)
        membership.has_committed |= committed >= 0
        if undecided := [worker for worker in membership.holders() if worker.position and worker.position.undecided]:
            for verdict in (True, False):
                told = [w for w in undecided if w.position and (committed >= w.position.at.call) == verdict]
                membership.tell(told, CommitDecision(verdict))
            self.awaited, self.asked_at = {worker.rank for worker in undecided}, membership.now
            return None
        if not self._is_reviewed:
            self._is_reviewed = True
            return HaltedWorker()
        if self._stop_to_make_room():
            return None
        plan = NoPlan("") if self.to_save else self._choose(survivors, snapshot_stores)
        if isinstance(plan, NoPlan):
            self.why_not_live = plan.reason
            self.stage, self.awaited = Stage.SPILLING, {worker.rank for worker in membership.holders()}
            membership.tell_holders(Spill())
            return self.advance()
        if (
            not survivors
            and self.kind == "unplanned"
            and self.recovery_level == "live"
            and len(membership.rank_slots) > 1
        ):
            self.recovery_level = "memory"
        self.stage, self.plan, self.awaited, self._donors = Stage.RESTORING, plan, set(snapshot_stores), {}
        for rank in snapshot_stores:
            self._assign_successor(membership.rank_slots[rank], plan)
        return self.advance()

    def _stop_to_make_room(self) -> bool:
        """Only now, when the worker has parked and its snapshot store is complete."""
        worker = self.stops_first
        self.stops_first = None
        if worker is None or self.membership.rank_slots[worker.rank].worker is not worker:
            return False
        self.membership.tell([worker], Terminate(0))
        self.membership.release(worker)
        return True

    def _choose(self, survivors: dict[int, Position], snapshot_stores: dict[int, Holdings]) -> Plan | NoPlan:
        plan = choose_plan(survivors, snapshot_stores, self.policy)
        if isinstance(plan, Plan) and plan.point == START and self.membership.has_committed:
            return NoPlan("no copy is left of any rank's state")
        return plan

    def _reports(self) -> tuple[dict[int, Position], dict[int, Holdings]]:
        survivors, snapshot_stores = {}, {}
        for rank_slot in self.membership.rank_slots:
            position = rank_slot.worker.position if rank_slot.worker else None
            if position is None:
                snapshot_stores[rank_slot.rank] = rank_slot.holdings
            elif rank_slot.successor:  # a planned move: the old worker stays until the new one has its state
                snapshot_stores[rank_slot.rank] = position.holdings
            else:
                survivors[rank_slot.rank] = position
        return survivors, snapshot_stores

    def _assign_successor(self, rank_slot: RankSlot, plan: Plan) -> None:
        start = Start.FROM_TOP if plan.point == START else Start.FROM_SNAPSHOT
        if rank_slot.successor and rank_slot.successor.start != start:
            self.membership.kill(rank_slot.successor)
        if rank_slot.successor is None:
            rank_slot.successor = self.membership.launch(rank_slot, start)
        elif rank_slot.successor.prepared:
            self._send_resume(rank_slot.successor)

    def _send_resume(self, worker: Worker) -> None:
        assert self.plan
        worker.resuming = True
        donors: list[Donor] = []
        for replicas in self.plan.replica_sets.get(worker.rank, ()):
            able, are_live = self._able_donors(replicas, self.plan)
            # Each replacement starts at another donor, so that all of a node's ranks copy at once.
            first, count = worker.rank * MOST_DONORS, min(MOST_DONORS, len(able))
            donors += [self.donor(able[(first + offset) % len(able)], are_live) for offset in range(count)]
        self.membership.tell(
            [worker], Resume(self.membership.generation, self.plan.point, self.plan.committed, tuple(donors))
        )

    def _able_donors(self, replicas: Spans, plan: Plan) -> tuple[list[int], bool]:
        if replicas not in self._donors:
            ranks = set(ranks_in(replicas))
            live = [rank for rank in plan.live_donors if rank in ranks]
            self._donors[replicas] = (live, True) if live else ([r for r in plan.stored_donors if r in ranks], False)
        return self._donors[replicas]

    def donor(self, rank: int, is_live: bool) -> Donor:
        node, worker = self.membership.node_of(rank), self.membership.rank_slots[rank].worker
        if is_live and worker:
            return Donor(rank, (self.membership.host_of(node), worker.donor_port), True)
        return Donor(rank, self.membership.snapshot_stores_of(node), False)

    def _after_spill(self) -> Outcome:
        membership = self.membership
        plan = self._choose({}, {rank_slot.rank: rank_slot.holdings for rank_slot in membership.rank_slots})
        if self.to_save:
            self.stage = Stage.SAVING
            return ReadyToSave(plan)
        for worker in list(membership.workers.values()):
            if isinstance(plan, NoPlan) or worker.resuming or membership.rank_slots[worker.rank].worker is worker:
                membership.kill(worker)
        if isinstance(plan, Plan):
            self.recovery_level = "memory"
            self.halt()
            return self.advance()
        self.why_not_live = plan.reason
        self.load()
        return self.advance()

    def load(self) -> None:
        self.recovery_level, self.stage, self.awaited = "disk", Stage.LOADING, set()

    def _start_loading(self) -> None:
        membership, self._is_loading = self.membership, True
        membership.begin_generation()
        membership.tell_agents(Forget(membership.generation))
        membership.effects.append(
            Send(newest_checkpoint(membership).id, Load(membership.generation, membership.sites()))
        )


def newest_checkpoint(membership: Membership) -> Node:
    """The node that has it. With a shared run directory that is any, and so the coordinator's."""
    return max(
        membership.nodes.values(),
        key=lambda node: (-1 if node.checkpoint_step is None else node.checkpoint_step, node.id == membership.home),
    )
