"""Planned moves, up to the moment when the job has paused between two steps and a recovery takes over."""

import signal
from dataclasses import dataclass, field

from samestep._coordinator.core import placement
from samestep._coordinator.core.causes import MovedAfterSignal, RankCause
from samestep._coordinator.core.effects import Reply
from samestep._coordinator.core.members import Node, RankSlot, Worker
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.core.recovery import Recovery
from samestep._protocol.messages import Adopted, Outcome, Propose, Region, Start, StepRequest
from samestep._protocol.phrases import name_ranks


@dataclass(eq=False)
class PlannedMove:
    """One entry of the queue, which only `Moves` fills in."""

    ranks: tuple[int, ...]
    source: Node | None  # set if all of its ranks go to another node
    cause: RankCause
    asked_at: float
    needs_ready_spare: bool
    clients: list[int] = field(default_factory=list)  # commands that wait for the outcome
    target: Node | None = None
    has_snapshot_stores: bool = False  # the target has a first copy, to warm up from
    successors: list[Worker] = field(default_factory=list)
    stops_first: Worker | None = None  # the old worker, if its GPU has no room for a successor beside it
    proposed_in: int | None = None  # the generation in which rank 0 was asked to pause the job
    is_handing_over: bool = False

    @property
    def is_prepared(self) -> bool:
        if self.stops_first:
            return True
        return bool(self.successors) and all(worker.is_prepared for worker in self.successors)


class Moves:
    """The queue of planned moves, of which the first is prepared while the job trains.

    A move leaves the queue with exactly one outcome, which its clients get. If a failure interrupts it before the old
    workers are gone, it starts over after the recovery.
    """

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self.queue: list[PlannedMove] = []
        self._signalled: set[Worker] = set()  # they got SIGTERM, perhaps before they held their rank

    def of(self, successor: Worker) -> PlannedMove | None:
        return next((move for move in self.queue if successor in move.successors), None)

    def request(self, what: int | Node, cause: RankCause, client: int | None = None) -> None:
        """Moves one rank within its node, or all ranks of a node to another."""
        if isinstance(what, Node):
            assert what.group is not None
            ranks = self._membership.ranks_of(what.group)
            source = what
        else:
            ranks = (what,)
            source = None
        move = next((move for move in self.queue if move.ranks == ranks and move.source is source), None)
        if move is None:
            move = PlannedMove(ranks, source, cause, self._membership.now, needs_ready_spare=client is not None)
            self.queue.append(move)
        if client is not None:
            move.clients.append(client)

    def on_worker_signalled(self, worker: Worker) -> None:
        self._signalled.add(worker)

    def advance(self, all_at_boundary: bool) -> PlannedMove | None:
        """Returns the move whose handover can begin."""
        self._request_for_signalled_workers()
        if not self.queue:
            return None
        membership = self._membership
        move = self.queue[0]
        rank_0 = membership.rank_slots[0].worker
        waiting_since = max(move.asked_at, membership.transfers.moved_at)
        if move.source and move.source.group is None:
            self._close(move, Outcome(True, f"{move.source.name} was lost, and its ranks have been replaced"))
        elif membership.now - waiting_since > membership.settings.spare_timeout_s:
            self.fail(move, "no spare was ready at a step boundary within --spare-timeout")
        elif not (move.successors or move.stops_first):
            self._start(move)
        elif move.is_prepared and all_at_boundary:
            self._begin_handover(move, move.successors)
            return move
        elif move.is_prepared and rank_0 and move.proposed_in != membership.generation:
            move.proposed_in = membership.generation
            membership.tell([rank_0], Propose(StepRequest.PAUSE))
        return None

    def _request_for_signalled_workers(self) -> None:
        for worker in sorted(self._signalled, key=lambda worker: worker.rank):
            if self._membership.is_holder(worker):
                self.request(worker.rank, MovedAfterSignal(signal.SIGTERM))
                self._signalled.remove(worker)
            elif worker.name not in self._membership.workers:
                self._signalled.remove(worker)

    def _begin_handover(self, move: PlannedMove, successors: list[Worker]) -> None:
        move.is_handing_over = True
        for worker in successors:
            self._membership.rank_slots[worker.rank].nominate(worker)

    def _start(self, move: PlannedMove) -> None:
        membership = self._membership
        slots = [membership.rank_slots[rank] for rank in move.ranks]
        if not all(map(_is_past_setup, slots)):
            return
        if move.source is None:
            spares = membership.node_of(move.ranks[0]).spares.values()
            if not move.needs_ready_spare or any(spare.is_ready for spare in spares):
                self._start_on_its_node(move, slots[0])
        elif move.has_snapshot_stores:
            move.successors = [membership.launch(slot, Start.FROM_SNAPSHOT, move.target) for slot in slots]
        elif move.target is None:
            target = self._reserve_target(move)
            if target:
                placement.request_snapshot_stores(membership, target, membership.group_of(move.ranks[0]))

    def _reserve_target(self, move: PlannedMove) -> Node | None:
        """With no spare node available just now the move waits, and with none in the job at all it fails."""
        membership = self._membership
        spares = placement.spare_nodes(membership)
        if not spares:
            if not any(node.is_standing_by for node in membership.nodes.values()):
                self.fail(move, "the job has no spare node left; start one more")
            return None
        group = membership.group_of(move.ranks[0])
        move.target = placement.match_spares(membership, [group], spares)[group]
        move.target.reserve()
        placement.send_layout(membership, move.target, group)
        return move.target

    def _start_on_its_node(self, move: PlannedMove, slot: RankSlot) -> None:
        membership = self._membership
        assert slot.worker
        if slot.worker.name not in membership.node_of(slot.rank).health.crowded:
            move.successors = [membership.launch(slot, Start.FROM_SNAPSHOT)]
        elif slot.protection is None or slot.protection.gap:
            self.fail(move, "its GPU has no room for a second worker, and its state would not outlive the first")
        else:
            move.stops_first = slot.worker
            membership.notice(
                f"no GPU has room for another worker, so rank {slot.rank} stops before its successor starts"
            )

    def on_adopted(self, node: Node, adopted: Adopted) -> bool:
        """Returns whether that was a move's first copy."""
        move = next((move for move in self.queue if move.target is node and not move.has_snapshot_stores), None)
        if move is None:
            return False
        if adopted.holdings is None:
            self._reset(move)
        elif adopted.group == self._membership.group_of(move.ranks[0]):
            move.has_snapshot_stores = True
        return True

    def call_off(self, recovery: Recovery, lost_rank: int | None = None) -> None:
        """A move's spare is the best replacement for its own rank. Any other handover waits for the recovery."""
        for move in self.queue:
            if move.source is None and move.ranks == (lost_rank,):
                alive = [worker for worker in move.successors if worker.name in self._membership.workers]
                self._begin_handover(move, alive)
            elif self._is_undoable(move) and (move.is_handing_over or move.source or lost_rank is None):
                self._reset(move)
                recovery.withdraw_move(move.ranks, move.source, move.cause)

    def _is_undoable(self, move: PlannedMove) -> bool:
        if move.source:
            return not (move.target and move.target.group is not None)
        holder = self._membership.rank_slots[move.ranks[0]].worker
        if move.stops_first:
            return holder is move.stops_first
        return holder is not None and bool(move.successors) and holder not in move.successors

    def _reset(self, move: PlannedMove) -> None:
        """Undoes its preparation, and leaves it in the queue."""
        membership = self._membership
        for worker in move.successors:
            if worker.name in membership.workers and not membership.is_holder(worker):
                membership.kill(worker)
        if move.target and move.target.is_reserved:
            move.target.cancel_reservation()
            placement.send_layout(membership, move.target, None)
        move.target = None
        move.successors = []
        move.has_snapshot_stores = False
        move.is_handing_over = False
        move.stops_first = None

    def on_recovered(self, text: str) -> None:
        for move in list(self.queue):
            if move.is_handing_over:
                self._close(move, Outcome(True, text))
            elif move.stops_first or any(worker.name not in self._membership.workers for worker in move.successors):
                self._reset(move)

    def fail(self, move: PlannedMove, reason: str, recovery: Recovery | None = None) -> None:
        self._reset(move)
        if recovery:
            recovery.withdraw_move(move.ranks, move.source, move.cause)
        text = f"{name_ranks(move.ranks)} {'were' if len(move.ranks) > 1 else 'was'} not moved: {reason}"
        self._membership.notice(text)
        self._close(move, Outcome(False, text))

    def fail_all(self, reason: str, recovery: Recovery | None = None) -> None:
        for move in list(self.queue):
            self.fail(move, reason, recovery)

    def _close(self, move: PlannedMove, outcome: Outcome) -> None:
        self.queue.remove(move)
        for client in move.clients:
            self._membership.emit(Reply(client, outcome))


def _is_past_setup(slot: RankSlot) -> bool:
    return slot.worker is not None and (slot.worker.activity.calls > 0 or slot.worker.activity.region == Region.HELD)
