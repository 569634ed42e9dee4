"""One recovery, from the first loss until every rank trains again.

    HALTING ──▶ RESTORING ──▶ JOINING ──▶ over
       ├─ the job is ending ──▶ SAVING ──▶ HALTING, for each further try
       │ no live plan
       ▼
    SPILLING ──▶ HALTING, with every rank slot vacant (the `memory` recovery level)
       └─ no plan from memory either ──▶ LOADING (the `disk` recovery level) ──▶ HALTING

Under --strict, or after termination notices, KEEPING comes between HALTING and RESTORING: it saves the step.
With NCCL, HALTING has two parts: every rank hears of the halt, and only then are the ranks told to abort.
HALTING lasts until every group has a node that can be reached, with its snapshot stores filled.
In RESTORING the new groups already connect, so that JOINING has little left to wait for.
A loss in any stage starts HALTING again under a new generation. Survivors stand still until JOINING, so the point
chosen stays the same and a replacement that is under way is kept.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from msgspec import structs

from samestep._coordinator.core import checkpoints, placement
from samestep._coordinator.core.causes import RankCause, RankEvent, RankStateLost
from samestep._coordinator.core.incidents import OpenIncident
from samestep._coordinator.core.members import Node, RankSlot, Worker
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.core.resume import NoPlan, Plan, choose_plan, last_commit
from samestep._protocol import messages as m
from samestep._protocol.points import MOST_DONORS, START, Holdings, Policy, Position, Spans, ranks_in


class Stage(Enum):
    HALTING = auto()
    SPILLING = auto()
    LOADING = auto()
    SAVING = auto()
    KEEPING = auto()
    RESTORING = auto()
    JOINING = auto()


@dataclass(frozen=True)
class AllParked:
    """The survivors' checksums are to be compared, before any is chosen as a donor."""


@dataclass(frozen=True)
class Recovered:
    plan: Plan


@dataclass(frozen=True)
class ReadyToSave:
    plan: Plan | NoPlan
    donors: tuple[m.Donor, ...]


@dataclass(frozen=True)
class ReadyToKeep:
    """Under --strict: the state may be exact for the last time."""

    plan: Plan
    donors: tuple[m.Donor, ...]


@dataclass(frozen=True)
class ReadyToLoad:
    order: m.Load
    leader: str  # a node's id


# Where the coordinator must act before the recovery can go on.
Milestone = AllParked | Recovered | ReadyToSave | ReadyToKeep | ReadyToLoad


@dataclass(frozen=True)
class Handover:
    """A planned move of a whole group. Its old workers stay until all of the new ones have their state."""

    group: int
    target: Node


class Recovery:
    """The state machine of the diagram above. Reports come in through `on_...`, and `advance` takes the next steps.

    A stage ends when no rank is `awaited`. Reports of an earlier generation or another stage are ignored.
    """

    def __init__(
        self, membership: Membership, incident: OpenIncident, steps_before: int = 0, stops_first: Worker | None = None
    ) -> None:
        self._membership = membership
        self.incident = incident
        self.stage = Stage.HALTING
        self.is_for_saving = False  # the job is ending: gather its state, and replace no worker
        self.steps_before = steps_before  # the most that the job is known to have done
        self.loaded_from = ""  # a checkpoint's path
        self.handover: Handover | None = None
        self.stops_first = stops_first  # it is moved on a GPU that has no room for two workers
        self.awaited: set[int] = set()
        self.asked_at = 0.0  # when the awaited ranks got their order; until then they may have waited for long
        self.policy = 0  # what the coordinator has learned, and no vote yet
        self.repair_rounds = 0
        self.repaired: dict[int, int | None] = {}  # by rank: the steps since its replicas last agreed, if known
        self.trained_workers: set[str] = (
            set()
        )  # the names of those that were told to go on, also if another loss followed
        self.planned_steps = 0  # done at the point that they were first told to go on from
        self._keep_ticket: int | None = None
        self._has_kept = not membership.settings.is_strict
        self._is_asked_to_save = False
        self._plan: Plan | None = None
        self._unaware: set[int] = set()  # ranks that may not have heard of the halt yet
        self._copying_own_units: set[int] = set()
        self._owes_abort = False  # some ranks can't park until their NCCL kernels are aborted
        self._failed_vote_call: int | None = None  # the call whose vote showed that replicas differ
        self._are_checksums_compared = False
        self._is_loading = False
        self._excused_until = float("-inf")
        self._shared_positions: dict[Position, Position] = {}
        self._donors: dict[Spans, tuple[list[int], bool]] = {}

    @property
    def holding_up(self) -> set[int]:
        """The ranks that the recovery waits for, without those that wait for it in turn."""
        return self._unaware if self._owes_abort and self.stage == Stage.HALTING else self.awaited

    @property
    def has_let_ranks_go(self) -> bool:
        return bool(self.trained_workers)

    @property
    def is_saving_first(self) -> bool:
        return self._is_asked_to_save and not self._has_kept

    @property
    def waiting_since(self) -> float:
        """What --spare-timeout counts from. Loading, saving or copying state is not a wait for a spare."""
        if self.stage == Stage.KEEPING:
            return self._membership.now
        return max(self.incident.noticed_at, self._excused_until, self._membership.transfers.moved_at)

    def copying_workers(self) -> list[Worker]:
        """The replacements that are fetching their state, and the survivors that are copying theirs to their node."""
        slots = self._membership.rank_slots
        spilling = self.awaited if self.stage == Stage.SPILLING else self.awaited & self._copying_own_units
        survivors = [worker for rank in spilling if (worker := slots[rank].worker)]
        return survivors + [slot.successor for slot in slots if slot.successor and slot.successor.is_resuming]

    def donor(self, rank: int, is_live: bool) -> m.Donor:
        node = self._membership.node_of(rank)
        worker = self._membership.rank_slots[rank].worker
        if is_live and worker:
            return m.Donor(rank, (self._membership.host_of(node), worker.donor_port), True)
        return m.Donor(rank, self._membership.store_address_of(node), False)

    # The coordinator's decisions.

    def halt(self, is_node_lost: bool = False) -> None:
        if self.stage in (Stage.LOADING, Stage.SAVING) and not is_node_lost:
            return  # a load needs no worker, and a save that misses one fails and is tried again
        self._halt()

    def _halt(self) -> None:
        membership = self._membership
        if self.stage in (Stage.LOADING, Stage.KEEPING):
            self._excused_until = membership.now
        membership.begin_generation()
        self.stage = Stage.HALTING
        self._plan = None
        self._is_loading = False
        self._copying_own_units = set()
        membership.tell_holders(m.Halt(membership.generation))
        ranks = []
        for slot in membership.rank_slots:
            if slot.is_done:
                slot.reopen()  # the others may need its part in the last collectives again
            if slot.worker:
                slot.worker.on_halt_sent()
                ranks.append(slot.rank)
        self._await(ranks)
        self._unaware = set(self.awaited)

    def halt_latecomers(self, workers: list[Worker]) -> None:
        """For a node that has only now found a new coordinator."""
        self.awaited.update(worker.rank for worker in workers)
        self._unaware.update(worker.rank for worker in workers)
        self._membership.tell(workers, m.Halt(self._membership.generation))

    def halt_to_save(self) -> None:
        self.is_for_saving = True
        self.halt()

    def save_first(self) -> None:
        """The step is saved after the next halt, before the ranks go on."""
        self._is_asked_to_save = True
        self._has_kept = False

    def save_again(self) -> None:
        """It starts with a halt, because a worker may have been lost since the last try."""
        self._halt()

    def load_checkpoint(self) -> None:
        self.incident.fall_back_to("disk")
        self.stage = Stage.LOADING
        self.awaited = set()

    def await_keeping(self, ticket: int) -> None:
        self._keep_ticket = ticket

    def skip_keeping(self) -> None:
        self._has_kept = True
        self._excused_until = self._membership.now
        self.stage = Stage.HALTING

    def on_saved(self, ticket: int) -> None:
        """The recovery goes on even if the save failed, since the state is still exact and only here."""
        if self.stage == Stage.KEEPING and ticket == self._keep_ticket:
            self.skip_keeping()

    def on_rank_busy(self) -> None:
        """It can't halt before its evaluation or save is over."""
        self._excused_until = self._membership.now

    def hand_group_to(self, group: int, target: Node) -> None:
        self.handover = Handover(group, target)
        self._membership.require_fill(group)

    def withdraw_move(self, ranks: tuple[int, ...], source: Node | None, cause: RankCause) -> None:
        if self.stops_first and self.stops_first.rank in ranks:
            self.stops_first = None
        if source and self.handover and self.handover.group == source.group:
            self._membership.end_fill(self.handover.group)
            self.handover = None
        self.incident.retract([rank for rank in ranks if self.incident.rank_causes.get(rank) == cause])

    def _await(self, ranks: Iterable[int]) -> None:
        self.awaited = set(ranks)
        self.asked_at = self._membership.now

    # Replicas that differ.

    def on_vote_failed(self, call: int) -> None:
        self._failed_vote_call = call
        self.incident.on_replicas_differed()

    def take_failed_vote(self) -> int | None:
        call = self._failed_vote_call
        self._failed_vote_call = None
        return call

    def stop_treating_as_replicas(self) -> None:
        if not self.is_for_saving:
            self.policy |= Policy.REPLICAS_DIFFER

    def begin_repair_round(self) -> None:
        self.repair_rounds += 1

    def on_corruption_found(self, rank: int, unchecked_steps: int | None) -> None:
        self.incident.blame_unless_explained(rank, RankEvent.CORRUPTION_REPAIRED)
        self.repaired[rank] = unchecked_steps

    def await_repairs(self, ranks: Iterable[int]) -> None:
        """Each parks again once it is repaired."""
        self._await(ranks)

    # Reports.

    def on_halted(self, worker: Worker, generation: int) -> None:
        if self.stage == Stage.HALTING and generation == self._membership.generation:
            self._owes_abort = True
            self._unaware.discard(worker.rank)

    def on_parked(self, worker: Worker, parked: m.Parked) -> None:
        if self.stage != Stage.HALTING or parked.generation != self._membership.generation:
            return
        donor_port = parked.position.donor_port
        # Most ranks differ only in their port. One object for them all keeps the plan, which reads every position, in
        # the CPU's cache. The plan only asks whether there is a port.
        shared = structs.replace(parked.position, donor_port=1) if donor_port else parked.position
        worker.on_parked(self._shared_positions.setdefault(shared, shared), donor_port or 0, parked.checksums)
        self._are_checksums_compared = False
        self._unaware.discard(worker.rank)
        if self._must_copy_own_units(worker, parked.position):
            self._copying_own_units.add(worker.rank)
            self._membership.tell([worker], m.Spill(with_replicas=False))  # it parks again
        else:
            self.awaited.discard(worker.rank)

    def _must_copy_own_units(self, worker: Worker, position: Position) -> bool:
        """A worker whose backup is gone copies its state to its own node. So does one that is moved without one."""
        if worker.rank in self._copying_own_units or self.is_for_saving:
            return False
        if position.undecided or not position.live_points:
            return False
        is_moved = worker is self.stops_first or self._membership.rank_slots[worker.rank].successor
        usable = {snapshot.point for snapshot in position.holdings.points}
        lacks_backup = max(snapshot.point for snapshot in position.live_points) not in usable
        return bool(is_moved and lacks_backup) or self._has_lost_backup(worker.rank)

    def _has_lost_backup(self, rank: int) -> bool:
        """Whether the rank's state may now be in its worker alone."""
        membership = self._membership
        holder = membership.backup_holder_of(rank)
        if holder is None or membership.settings.backup_every != 1:
            return False
        # The last case is for a worker with an open vote, which parks again only after the stores are filled.
        group = membership.group_of(holder)
        return group in membership.missing or group in membership.unfilled or group in membership.groups_without_backups

    def on_spilled(self, worker: Worker, holdings: Holdings) -> None:
        if self.stage == Stage.SPILLING:
            self._membership.rank_slots[worker.rank].on_holdings(holdings)
            self.awaited.discard(worker.rank)

    def on_prepared(self, worker: Worker) -> None:
        self.incident.on_prepared(self._membership.now)
        if self.stage == Stage.RESTORING:
            self._send_resume(worker)

    def on_restored(self, worker: Worker, report: m.Restored) -> None:
        self._membership.transfers.on_complete()
        self.incident.on_rank_copied(report.copied_bytes, report.copy_s)
        if not self.handover:
            self._membership.promote(worker)
        if self.stage == Stage.RESTORING:
            self.awaited.discard(worker.rank)
        else:
            self.halt()  # it has not heard of the later loss

    def on_adopted(self, adopted: m.Adopted) -> None:
        membership = self._membership
        if membership.unfilled.get(adopted.group) != adopted.generation or adopted.generation != membership.generation:
            return
        if adopted.holdings is None:
            self.halt()  # which waits for the peer that failed, or for its replacement
            return
        membership.end_fill(adopted.group)
        for slot, holdings in zip(membership.rank_slots_of(adopted.group), adopted.holdings, strict=True):
            slot.on_holdings(holdings)
        self.incident.on_stores_filled(adopted.copied_bytes, adopted.copy_s)

    def on_running(self, worker: Worker, generation: int) -> None:
        if self.stage == Stage.JOINING and generation == self._membership.generation:
            self.awaited.discard(worker.rank)

    def on_loaded(self, by_rank: tuple[Holdings, ...], path: str) -> None:
        for slot, holdings in zip(self._membership.rank_slots, by_rank, strict=True):
            slot.on_holdings(holdings)
        self.stage = Stage.HALTING
        self.loaded_from = path
        self._has_kept = True
        self._excused_until = self._membership.now
        self._is_loading = False

    # The stages.

    def advance(self) -> Milestone | None:
        self._abort_if_all_know()
        if self.stage == Stage.HALTING and not self.is_for_saving:
            self._start_successors_early()
        if self.awaited:
            return None
        match self.stage:
            case Stage.HALTING:
                return self._after_halt()
            case Stage.SPILLING:
                return self._after_spill()
            case Stage.LOADING if not (self._is_loading or self._membership.leaving):
                return self._start_loading()
            case Stage.RESTORING:
                self._after_restore()
            case Stage.JOINING:
                assert self._plan
                return Recovered(self._plan)
        return None

    def _abort_if_all_know(self) -> None:
        """A rank that has not heard would take the garbage of a peer's aborted kernel for a result."""
        if self._owes_abort and not (self._unaware or self._membership.missing):
            self._owes_abort = False
            self.asked_at = self._membership.now
            self._membership.tell_holders(m.Abort())

    def _start_successors_early(self) -> None:
        """Set-up and warm-up overlap with the survivors' halt, unless the job may not have left its own set-up."""
        membership = self._membership
        if membership.missing or membership.unfilled:
            return
        for rank in self.incident.rank_causes:
            slot = membership.rank_slots[rank]
            is_vacant = not (slot.worker or slot.successor or rank in membership.leaving.values())
            if is_vacant and slot.holdings.committed >= 0:
                slot.nominate(membership.launch(slot, m.Start.FROM_SNAPSHOT))

    def _after_halt(self) -> Milestone | None:
        membership = self._membership
        if membership.leaving or membership.missing:
            return None
        if membership.unfilled:
            self._fill_snapshot_stores()
            return None
        survivors, snapshot_stores = self._positions_and_holdings()
        committed, steps = last_commit(survivors, snapshot_stores)
        self.steps_before = max(self.steps_before, steps)
        if committed >= 0:
            membership.on_commit_seen()
        if self._settle_open_votes(committed):
            return None
        if not self._are_checksums_compared:
            self._are_checksums_compared = True
            return AllParked()
        if self._stop_to_make_room():
            return None
        if self.is_for_saving:
            return self._start_saving()
        plan = self._choose(survivors, snapshot_stores)
        if isinstance(plan, NoPlan):
            self._start_spilling(plan)
        elif not (self._has_kept or self.has_let_ranks_go) and (keep := self._start_keeping()):
            return keep
        else:
            self._start_restoring(plan, snapshot_stores.keys(), has_survivors=bool(survivors))
        return self.advance()

    def _fill_snapshot_stores(self) -> None:
        """This waits for the halt, because the survivors' snapshot stores must stand still."""
        membership = self._membership
        for group, ordered_in in list(membership.unfilled.items()):
            if ordered_in != membership.generation:
                membership.on_fill_ordered(group)
                node = self.handover.target if self.handover else membership.groups[group]
                placement.request_snapshot_stores(membership, node, group)

    def _positions_and_holdings(self) -> tuple[dict[int, Position], dict[int, Holdings]]:
        """Where each survivor stands, and what is stored for each rank that gets a new worker."""
        survivors = {}
        snapshot_stores = {}
        for slot in self._membership.rank_slots:
            position = slot.worker.position if slot.worker else None
            if position is None:
                snapshot_stores[slot.rank] = slot.holdings
            elif slot.successor:  # a planned move: the old worker stays until the new one has its state
                snapshot_stores[slot.rank] = position.holdings
            else:
                survivors[slot.rank] = position
        return survivors, snapshot_stores

    def _settle_open_votes(self, committed: int) -> bool:
        """Tells the ranks that voted and never heard the result. Returns whether there are any: they park again."""
        membership = self._membership
        calls = {w: w.position.at.call for w in membership.holders() if w.position and w.position.undecided}
        if not calls:
            return False
        membership.tell([worker for worker, call in calls.items() if call <= committed], m.CommitDecision(True))
        membership.tell([worker for worker, call in calls.items() if call > committed], m.CommitDecision(False))
        self._await(worker.rank for worker in calls)
        return True

    def _stop_to_make_room(self) -> bool:
        """This waits until the worker has parked, because only then is its snapshot store complete."""
        worker = self.stops_first
        self.stops_first = None
        if worker is None or not self._membership.is_holder(worker):
            return False
        self._membership.tell([worker], m.Terminate(0))
        self._membership.release(worker)
        return True

    def _choose(self, survivors: dict[int, Position], snapshot_stores: dict[int, Holdings]) -> Plan | NoPlan:
        plan = choose_plan(survivors, snapshot_stores, self.policy, self._membership.backup_holder_of)
        if isinstance(plan, Plan) and plan.point == START and self._membership.has_committed:
            return NoPlan(RankStateLost(None))
        return plan

    def _start_restoring(self, plan: Plan, ranks: Iterable[int], has_survivors: bool) -> None:
        slots = self._membership.rank_slots
        replaces_all = not has_survivors and len(slots) > 1
        if replaces_all and not self.incident.is_planned and self.incident.level == "live":
            self.incident.fall_back_to("memory")
        self.stage = Stage.RESTORING
        self._plan = plan
        self._donors = {}
        for rank in ranks:
            self.awaited.add(rank)
            self._provide_successor(slots[rank], plan)
        if self.awaited and has_survivors and self._connects_ahead(plan):
            self._connect_survivors()

    def _connects_ahead(self, plan: Plan) -> bool:
        """Not if the node is being moved at which the members of a group find each other."""
        return plan.point != START and not (self.handover and self.handover.group == 0)

    def _connect_survivors(self) -> None:
        membership = self._membership
        order = m.Connect(membership.generation)
        if any(membership.rank_slots[rank].worker for rank in self.awaited):  # it is moved, and its successor connects
            membership.tell([worker for worker in membership.holders() if worker.rank not in self.awaited], order)
        else:
            membership.tell_holders(order)

    def _provide_successor(self, slot: RankSlot, plan: Plan) -> None:
        start = m.Start.FROM_TOP if plan.point == START else m.Start.FROM_SNAPSHOT
        if slot.successor and slot.successor.start != start:
            self._membership.kill(slot.successor)
        if slot.successor is None:
            slot.nominate(self._membership.launch(slot, start))
        elif slot.successor.is_prepared:
            self._send_resume(slot.successor)

    def _send_resume(self, worker: Worker) -> None:
        plan = self._plan
        assert plan
        worker.on_resume_sent()
        donors: list[m.Donor] = []
        for replicas in plan.replica_sets.get(worker.rank, ()):
            able, are_live = self._able_donors(replicas, plan)
            # Each replacement starts at another donor, so that all of a node's ranks copy at once.
            first = worker.rank * MOST_DONORS
            count = min(MOST_DONORS, len(able))
            donors += [self.donor(able[(first + offset) % len(able)], are_live) for offset in range(count)]
        resume = m.Resume(
            self._membership.generation, plan.point, plan.committed, tuple(donors), self._backup_holder(worker.rank)
        )
        if self._connects_ahead(plan):
            self._membership.tell([worker], m.Connect(self._membership.generation))
        self._membership.tell([worker], resume)

    def _backup_holder(self, rank: int) -> m.Donor | None:
        holder = self._membership.backup_holder_of(rank)
        if holder is None:
            return None
        slot = self._membership.rank_slots[holder]
        return self.donor(holder, is_live=bool(slot.worker and slot.worker.donor_port and not slot.successor))

    def _able_donors(self, replicas: Spans, plan: Plan) -> tuple[list[int], bool]:
        """Live workers if there are any, else snapshot stores; and whether they are live."""
        if replicas not in self._donors:
            ranks = set(ranks_in(replicas))
            live = [rank for rank in plan.live_donors if rank in ranks]
            able = live or [rank for rank in plan.stored_donors if rank in ranks]
            self._donors[replicas] = (able, bool(live))
        return self._donors[replicas]

    def _after_restore(self) -> None:
        membership = self._membership
        if self.handover:
            self._complete_handover(self.handover)
        if membership.is_persisted:
            assert self._plan
            self.stage = Stage.JOINING
            self.incident.on_all_restored(membership.now)
            self._await(range(len(membership.rank_slots)))
            if not self.trained_workers:
                self.planned_steps = self._plan.steps
            self.trained_workers.update(worker.name for worker in membership.holders())
            membership.tell_holders(m.Go(membership.generation, self._plan.point, self._plan.policy))

    def _complete_handover(self, handover: Handover) -> None:
        for slot in self._membership.rank_slots_of(handover.group):
            assert slot.successor
            self._membership.promote(slot.successor)
        self.handover = None
        self.incident.on_new_node(handover.target.name)
        placement.hand_over(self._membership, handover.group, handover.target)

    def _start_saving(self) -> ReadyToSave:
        self.stage = Stage.SAVING
        return self._plan_save()

    def _start_keeping(self) -> ReadyToKeep | None:
        ready = self._plan_save()
        if isinstance(ready.plan, NoPlan) or ready.plan.point == START:
            return None
        self.stage = Stage.KEEPING
        return ReadyToKeep(ready.plan, ready.donors)

    def _plan_save(self) -> ReadyToSave:
        """A halted worker gives its units straight from its tensors, as if its snapshot store had them."""
        by_rank = {}
        live = {}  # by rank: the commit that its weights are of
        for slot in self._membership.rank_slots:
            position = slot.worker.position if slot.worker else None
            holdings = position.holdings if position else slot.holdings
            if position and position.donor_port:
                live[slot.rank] = position.committed
                holdings = structs.replace(
                    holdings,
                    points=holdings.points + position.live_points,
                    whole_after=(*holdings.whole_after, position.committed),
                )
            by_rank[slot.rank] = holdings
        plan = self._choose({}, by_rank)
        if isinstance(plan, NoPlan):
            return ReadyToSave(plan, ())
        able = {rank for rank, committed in live.items() if committed == plan.committed}
        return ReadyToSave(plan, tuple(self.donor(rank, rank in able) for rank in sorted({*able, *plan.stored_donors})))

    def _start_spilling(self, no_plan: NoPlan) -> None:
        self.incident.on_no_plan(no_plan.obstacle)
        self.stage = Stage.SPILLING
        # Without a backup of every step, a lost rank's state is gone, and a copy of the others' would be of no use.
        if self._membership.settings.backup_every == 1 or not isinstance(no_plan.obstacle, RankStateLost):
            self.awaited = {worker.rank for worker in self._membership.holders()}
            self._membership.tell_holders(m.Spill())

    def _after_spill(self) -> Milestone | None:
        membership = self._membership
        plan = self._choose({}, {slot.rank: slot.holdings for slot in membership.rank_slots})
        for worker in list(membership.workers.values()):
            if isinstance(plan, NoPlan) or worker.is_resuming or membership.is_holder(worker):
                membership.kill(worker)
        if isinstance(plan, Plan):
            self.incident.fall_back_to("memory")
            self.halt()
        else:
            self.incident.on_no_plan(plan.obstacle)
            self.load_checkpoint()
        return self.advance()

    def _start_loading(self) -> ReadyToLoad:
        membership = self._membership
        self._is_loading = True
        membership.begin_generation()
        membership.forget_backups()
        leader = membership.node_with_newest_checkpoint().id
        load = m.Load(membership.generation, membership.store_addresses(), checkpoints.groups_on(membership, leader))
        load = structs.replace(load, stripes=tuple(membership.stripes))
        return ReadyToLoad(structs.replace(load, tries_backups=membership.settings.backup_every > 1), leader)
