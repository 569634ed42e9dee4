"""One incident, from the first loss until every rank trains again.

    HALTING ──▶ RESTORING ──▶ JOINING ──▶ over
       │ no live plan, or the job is ending
       ▼
    SPILLING ──▶ HALTING, with every seat vacant (the `memory` rung) ── no plan ──▶ LOADING (the `disk` rung)
       └──▶ SAVING

With NCCL, HALTING has two parts: every rank hears of the halt, and only then are the ranks told to abort.
HALTING lasts until every group has a node that can be reached, with its vaults filled.
A loss in any stage starts HALTING again under a new generation. Survivors stand still until JOINING, so the point
chosen stays the same and a replacement that is under way is kept.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from msgspec import structs

from samestep._core import placement
from samestep._core.effects import Record, Send
from samestep._core.resume import NoPlan, Plan, choose_plan, last_commit
from samestep._core.roster import Node, Roster, Seat, Worker
from samestep._protocol.events import Rung, Seated
from samestep._protocol.messages import (
    Abort,
    Adopted,
    Dismiss,
    Donor,
    Forget,
    Go,
    Halt,
    Load,
    Parked,
    Resume,
    Spill,
    Start,
    Verdict,
)
from samestep._protocol.points import MOST_DONORS, START, Holdings, Spans, Standing, ranks_in


class Stage(Enum):
    HALTING = auto()
    SPILLING = auto()
    LOADING = auto()
    SAVING = auto()
    RESTORING = auto()
    JOINING = auto()


@dataclass(frozen=True)
class Halted:
    """The survivors' checksums are to be compared, before any is chosen as a donor."""


@dataclass(frozen=True)
class Over:
    plan: Plan


@dataclass(frozen=True)
class ReadyToSave:
    plan: Plan | NoPlan


Outcome = Halted | Over | ReadyToSave | None


@dataclass(frozen=True)
class Handover:
    """A planned move of a whole group. Its old workers stay until all of the new ones have their state."""

    group: int
    target: Node


@dataclass(eq=False)
class Recovery:
    roster: Roster
    kind: Literal["planned", "unplanned"]
    began_at: float
    noticed_at: float
    causes: dict[int, str] = field(default_factory=dict)  # by rank
    job_cause: str = ""  # when no rank is to blame
    rung: Rung = "live"
    stage: Stage = Stage.HALTING
    to_save: bool = False  # the job is ending: gather its state and seat no one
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
    objected: int | None = None  # the call whose vote showed that twins differ
    policy: int = 0  # what the coordinator has learned, and no vote yet
    mends: int = 0
    mended: dict[int, str] = field(default_factory=dict)  # by rank: what may be inexact
    _is_reviewed: bool = False
    _is_loading: bool = False
    _alike: dict[Standing, Standing] = field(default_factory=dict)
    _donors: dict[Spans, tuple[list[int], bool]] = field(default_factory=dict)

    def halt(self, is_node_lost: bool = False) -> None:
        roster = self.roster
        if self.stage in (Stage.LOADING, Stage.SAVING) and not is_node_lost:
            return  # these need no worker
        roster.begin_generation()
        self.stage, self.plan, self._is_loading = Stage.HALTING, None, False
        holders = roster.holders()
        roster.tell_holders(Halt(roster.generation))
        for seat in roster.seats:
            seat.done = False  # the others may need its part in the last collectives again
        for worker in holders:
            worker.standing = worker.edge = None
        self.awaited, self.asked_at = {worker.rank for worker in holders}, roster.now
        self.unaware = set(self.awaited)

    def halt_latecomers(self, workers: list[Worker]) -> None:
        """For a node that has only now found a new coordinator."""
        self.awaited.update(worker.rank for worker in workers)
        self.unaware.update(worker.rank for worker in workers)
        self.roster.tell(workers, Halt(self.roster.generation))

    def on_halted(self, worker: Worker, generation: int) -> None:
        if self.stage == Stage.HALTING and generation == self.roster.generation:
            self.owes_abort = True
            self.unaware.discard(worker.rank)

    def _abort_if_all_know(self) -> None:
        """A rank that has not heard would take the garbage of a peer's aborted kernel for a result."""
        if self.owes_abort and not (self.unaware or self.roster.missing):
            self.owes_abort = False
            self.asked_at = self.roster.now
            self.roster.tell_holders(Abort())

    @property
    def holding_up(self) -> set[int]:
        """The ranks that the recovery waits for, without those that wait for it in turn."""
        return self.unaware if self.owes_abort and self.stage == Stage.HALTING else self.awaited

    def on_parked(self, worker: Worker, parked: Parked) -> None:
        if self.stage == Stage.HALTING and parked.generation == self.roster.generation:
            standing, worker.checksums, self._is_reviewed = parked.standing, parked.checksums, False
            # Most ranks stand alike. One object for them all keeps the plan, which reads every one, in the CPU's cache.
            bare = structs.replace(standing, donor_port=standing.donor_port and 1)
            worker.standing, worker.donor_port = self._alike.setdefault(bare, bare), standing.donor_port or 0
            self.unaware.discard(worker.rank)
            self.awaited.discard(worker.rank)

    def on_spilled(self, worker: Worker, holdings: Holdings) -> None:
        if self.stage == Stage.SPILLING:
            self.roster.seats[worker.rank].holdings = holdings
            self.awaited.discard(worker.rank)

    def on_prepared(self, worker: Worker) -> None:
        self.prepared_at = self.roster.now
        if self.stage == Stage.RESTORING:
            self._send_resume(worker)

    def on_restored(self, worker: Worker) -> None:
        if not self.handover:
            self._seat(worker)
        if self.stage == Stage.RESTORING:
            self.awaited.discard(worker.rank)
        else:
            self.halt()  # it has not heard of the later loss

    def _seat(self, worker: Worker) -> None:
        roster, seat = self.roster, self.roster.seats[worker.rank]
        if old := seat.worker:
            # Not killed, so that it can flush its files. It has stopped writing to the vault.
            roster.tell([old], Dismiss(0))
            del roster.workers[old.name]
        seat.worker, seat.successor = worker, None
        roster.effects.append(Record(Seated(worker.rank, roster.nodes[worker.node].name, worker.pid or 0)))

    def _hand_over(self, handover: Handover) -> None:
        roster, old, new = self.roster, self.roster.groups[handover.group], handover.target
        for seat in roster.seats_of(handover.group):
            assert seat.successor
            self._seat(seat.successor)
        roster.groups[handover.group], self.handover = new, None
        old.group, old.is_shunned, new.group, new.is_reserved = None, True, handover.group, False
        self.new_nodes.append(new.name)
        roster.persist()
        placement.send_layout(roster, old, None)
        placement.reroute(roster, [handover.group])

    def on_adopted(self, adopted: Adopted) -> None:
        roster = self.roster
        if roster.unbuilt.get(adopted.group) != adopted.generation or adopted.generation != roster.generation:
            return
        if adopted.holdings is None:
            self.halt()  # which waits for the peer that failed, or for its replacement
            return
        del roster.unbuilt[adopted.group]
        for seat, held in zip(roster.seats_of(adopted.group), adopted.holdings, strict=True):
            seat.holdings = held
        self.copied_bytes += adopted.copied_bytes
        self.copy_s += adopted.copy_s

    def on_running(self, worker: Worker, generation: int) -> None:
        if self.stage == Stage.JOINING and generation == self.roster.generation:
            self.awaited.discard(worker.rank)

    def on_loaded(self, holdings: tuple[Holdings, ...]) -> None:
        for seat, held in zip(self.roster.seats, holdings, strict=True):
            seat.holdings = held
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
        if self.stage == Stage.LOADING and not (self._is_loading or self.roster.leaving):
            self._start_loading()
        if self.stage == Stage.RESTORING and self.handover:
            self._hand_over(self.handover)
        if self.stage == Stage.RESTORING and self.roster.persisted == self.roster.version:
            assert self.plan
            self.stage, self.restored_at = Stage.JOINING, self.roster.now
            self.awaited, self.asked_at = set(range(len(self.roster.seats))), self.roster.now
            self.roster.tell_holders(Go(self.roster.generation, self.plan.point, self.plan.policy))
        elif self.stage == Stage.JOINING:
            assert self.plan
            return Over(self.plan)
        return None

    def _start_successors_early(self) -> None:
        """Set-up and rehearsal overlap with the survivors' halt, unless the job may not have left its own set-up."""
        roster = self.roster
        for rank in () if roster.missing or roster.unbuilt else self.causes:
            seat = roster.seats[rank]
            if not (seat.worker or seat.successor or rank in roster.leaving.values()) and seat.holdings.committed >= 0:
                seat.successor = roster.launch(seat, Start.FROM_VAULT)

    def _decide(self) -> Outcome:
        roster = self.roster
        if roster.leaving or roster.missing:
            return None
        if roster.unbuilt:  # only now, when the survivors' vaults stand still
            for group in [group for group, asked_in in roster.unbuilt.items() if asked_in != roster.generation]:
                roster.unbuilt[group] = roster.generation
                placement.request_vaults(roster, self.handover.target if self.handover else roster.groups[group], group)
            return None
        survivors, vaults = self._reports()
        committed, steps = last_commit(survivors, vaults)
        self.steps_before = max(self.steps_before, steps)
        roster.has_committed |= committed >= 0
        if undecided := [worker for worker in roster.holders() if worker.standing and worker.standing.undecided]:
            for verdict in (True, False):
                told = [w for w in undecided if w.standing and (committed >= w.standing.at.call) == verdict]
                roster.tell(told, Verdict(verdict))
            self.awaited, self.asked_at = {worker.rank for worker in undecided}, roster.now
            return None
        if not self._is_reviewed:
            self._is_reviewed = True
            return Halted()
        if self._stop_to_make_room():
            return None
        plan = NoPlan("") if self.to_save else self._choose(survivors, vaults)
        if isinstance(plan, NoPlan):
            self.why_not_live = plan.reason
            self.stage, self.awaited = Stage.SPILLING, {worker.rank for worker in roster.holders()}
            roster.tell_holders(Spill())
            return self.advance()
        if not survivors and self.kind == "unplanned" and self.rung == "live" and len(roster.seats) > 1:
            self.rung = "memory"
        self.stage, self.plan, self.awaited, self._donors = Stage.RESTORING, plan, set(vaults), {}
        for rank in vaults:
            self._seat_successor(roster.seats[rank], plan)
        return self.advance()

    def _stop_to_make_room(self) -> bool:
        """Only now, when the worker has parked and its vault is complete."""
        worker = self.stops_first
        self.stops_first = None
        if worker is None or self.roster.seats[worker.rank].worker is not worker:
            return False
        self.roster.tell([worker], Dismiss(0))
        self.roster.release(worker)
        return True

    def _choose(self, survivors: dict[int, Standing], vaults: dict[int, Holdings]) -> Plan | NoPlan:
        plan = choose_plan(survivors, vaults, self.policy)
        if isinstance(plan, Plan) and plan.point == START and self.roster.has_committed:
            return NoPlan("no copy is left of any rank's state")
        return plan

    def _reports(self) -> tuple[dict[int, Standing], dict[int, Holdings]]:
        survivors, vaults = {}, {}
        for seat in self.roster.seats:
            standing = seat.worker.standing if seat.worker else None
            if standing is None:
                vaults[seat.rank] = seat.holdings
            elif seat.successor:  # a planned move: the old worker stays until the new one has its state
                vaults[seat.rank] = standing.holdings
            else:
                survivors[seat.rank] = standing
        return survivors, vaults

    def _seat_successor(self, seat: Seat, plan: Plan) -> None:
        start = Start.FROM_TOP if plan.point == START else Start.FROM_VAULT
        if seat.successor and seat.successor.start != start:
            self.roster.kill(seat.successor)
        if seat.successor is None:
            seat.successor = self.roster.launch(seat, start)
        elif seat.successor.prepared:
            self._send_resume(seat.successor)

    def _send_resume(self, worker: Worker) -> None:
        assert self.plan
        worker.resuming = True
        donors: list[Donor] = []
        for twins in self.plan.twin_sets.get(worker.rank, ()):
            able, are_live = self._able_donors(twins, self.plan)
            # Each replacement starts at another donor, so that all of a node's ranks copy at once.
            first, count = worker.rank * MOST_DONORS, min(MOST_DONORS, len(able))
            donors += [self.donor(able[(first + offset) % len(able)], are_live) for offset in range(count)]
        self.roster.tell([worker], Resume(self.roster.generation, self.plan.point, self.plan.committed, tuple(donors)))

    def _able_donors(self, twins: Spans, plan: Plan) -> tuple[list[int], bool]:
        if twins not in self._donors:
            ranks = set(ranks_in(twins))
            live = [rank for rank in plan.live_donors if rank in ranks]
            self._donors[twins] = (live, True) if live else ([r for r in plan.vault_donors if r in ranks], False)
        return self._donors[twins]

    def donor(self, rank: int, is_live: bool) -> Donor:
        node, worker = self.roster.node_of(rank), self.roster.seats[rank].worker
        if is_live and worker:
            return Donor(rank, (self.roster.host_of(node), worker.donor_port), True)
        return Donor(rank, self.roster.vaults_of(node), False)

    def _after_spill(self) -> Outcome:
        roster = self.roster
        plan = self._choose({}, {seat.rank: seat.holdings for seat in roster.seats})
        if self.to_save:
            self.stage = Stage.SAVING
            return ReadyToSave(plan)
        for worker in list(roster.workers.values()):
            if isinstance(plan, NoPlan) or worker.resuming or roster.seats[worker.rank].worker is worker:
                roster.kill(worker)
        if isinstance(plan, Plan):
            self.rung = "memory"
            self.halt()
            return self.advance()
        self.why_not_live = plan.reason
        self.load()
        return self.advance()

    def load(self) -> None:
        self.rung, self.stage, self.awaited = "disk", Stage.LOADING, set()

    def _start_loading(self) -> None:
        roster, self._is_loading = self.roster, True
        roster.begin_generation()
        roster.tell_agents(Forget(roster.generation))
        roster.effects.append(Send(newest_checkpoint(roster).id, Load(roster.generation, roster.sites())))


def newest_checkpoint(roster: Roster) -> Node:
    """The node that has it. With a shared run directory that is any, and so the coordinator's."""
    return max(
        roster.nodes.values(),
        key=lambda node: (-1 if node.checkpoint_step is None else node.checkpoint_step, node.id == roster.home),
    )
