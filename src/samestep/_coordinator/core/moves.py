"""Planned moves, up to the moment when the job has stopped at a step's edge and a recovery takes over."""

from dataclasses import dataclass, field

from samestep._coordinator.core import placement
from samestep._coordinator.core.effects import Reply
from samestep._coordinator.core.membership import Membership, Node, RankSlot, Worker
from samestep._coordinator.core.recovery import Recovery
from samestep._protocol.messages import Adopted, Outcome, Propose, Region, Start, StepRequest
from samestep._protocol.phrases import name_ranks


@dataclass(eq=False)
class Move:
    ranks: tuple[int, ...]
    source: Node | None  # set if all of its ranks go to another node
    cause: str
    asked_at: float
    needs_ready_spare: bool
    clients: list[int] = field(default_factory=list)
    target: Node | None = None
    has_snapshot_stores: bool = False  # the target has a first copy, to rehearse from
    successors: list[Worker] = field(default_factory=list)
    stops_first: Worker | None = None  # the old worker, if its GPU has no room for a successor beside it
    proposed_in: int | None = None  # the generation in which rank 0 was asked to pause the job
    handing_over: bool = False

    @property
    def is_prepared(self) -> bool:
        if self.stops_first:
            return True
        return bool(self.successors) and all(worker.prepared for worker in self.successors)


class Moves:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self.queue: list[Move] = []
        self.proposers: set[Worker] = set()  # they got SIGTERM, perhaps before they held their rank

    def are_possible(self, uses_samestep: bool) -> bool:
        return uses_samestep or self._membership.settings.is_transparent

    def request(self, what: int | Node, cause: str, client: int | None = None) -> None:
        if isinstance(what, Node):
            assert what.group is not None
            ranks, source = tuple(rank_slot.rank for rank_slot in self._membership.rank_slots_of(what.group)), what
        else:
            ranks, source = (what,), None
        move = next((move for move in self.queue if (move.ranks, move.source) == (ranks, source)), None)
        if move is None:
            move = Move(ranks, source, cause, self._membership.now, needs_ready_spare=client is not None)
            self.queue.append(move)
        if client is not None:
            move.clients.append(client)

    def advance(self, all_at_boundary: bool) -> Move | None:
        """Returns the move whose handover can begin."""
        for worker in sorted(self.proposers, key=lambda proposer: proposer.rank):
            if self._membership.rank_slots[worker.rank].worker is worker:
                self.request(worker.rank, "moved after SIGTERM")
            elif worker.name in self._membership.workers:
                continue
            self.proposers.remove(worker)
        if not self.queue:
            return None
        membership, move, leader = self._membership, self.queue[0], self._membership.rank_slots[0].worker
        if move.source and move.source.group is None:
            self._close(move, Outcome(True, f"{move.source.name} was lost, and its ranks have been replaced"))
        elif membership.now - move.asked_at > membership.settings.spare_timeout_s:
            self.fail(move, "no spare was ready at a step's edge within --spare-timeout")
        elif not (move.successors or move.stops_first):
            self._start(move)
        elif move.is_prepared and all_at_boundary:
            move.handing_over = True
            for worker in move.successors:
                membership.rank_slots[worker.rank].successor = worker
            return move
        elif move.is_prepared and leader and move.proposed_in != membership.generation:
            move.proposed_in = membership.generation
            membership.tell([leader], Propose(StepRequest.PAUSE))
        return None

    def _start(self, move: Move) -> None:
        membership, rank_slots = self._membership, [self._membership.rank_slots[rank] for rank in move.ranks]
        if not all(
            s.worker and (s.worker.activity.calls or s.worker.activity.region == Region.HELD) for s in rank_slots
        ):
            return
        if move.source is None:
            if not move.needs_ready_spare or any(s.ready for s in membership.node_of(move.ranks[0]).spares.values()):
                self._start_on_its_node(move, rank_slots[0])
        elif move.has_snapshot_stores:
            move.successors = [
                membership.launch(rank_slot, Start.FROM_SNAPSHOT, move.target) for rank_slot in rank_slots
            ]
        elif move.target is None and (spares := placement.spare_nodes(membership)):
            move.target, group = spares[0], membership.group_of(move.ranks[0])
            move.target.is_reserved = True
            placement.send_layout(membership, move.target, group)
            placement.request_snapshot_stores(membership, move.target, group)
        elif move.target is None and not any(node.stands_by for node in membership.nodes.values()):
            self.fail(move, "the job has no spare node left; start one more")

    def _start_on_its_node(self, move: Move, rank_slot: RankSlot) -> None:
        membership = self._membership
        assert rank_slot.worker
        if rank_slot.worker.name not in membership.node_of(rank_slot.rank).health.crowded:
            move.successors = [membership.launch(rank_slot, Start.FROM_SNAPSHOT)]
        elif rank_slot.protection is None or rank_slot.protection.gap:
            self.fail(move, "its GPU has no room for a second worker, and its state would not outlive the first")
        else:
            move.stops_first = rank_slot.worker
            membership.notice(
                f"no GPU has room for another worker, so rank {rank_slot.rank} stops before its successor starts"
            )

    def on_adopted(self, node: Node, adopted: Adopted) -> bool:
        """Returns whether that was a move's first copy."""
        move = next((move for move in self.queue if move.target is node and not move.has_snapshot_stores), None)
        if move and adopted.holdings is None:
            self._reset(move)
        elif move and adopted.group == self._membership.group_of(move.ranks[0]):
            move.has_snapshot_stores = True
        return move is not None

    def of(self, successor: Worker) -> Move | None:
        return next((move for move in self.queue if successor in move.successors), None)

    def call_off(self, recovery: Recovery | None, lost_rank: int | None = None) -> None:
        """A move's spare is the best replacement for its own rank. Any other handover waits for the recovery."""
        for move in self.queue:
            if move.source is None and move.ranks == (lost_rank,):
                for worker in move.successors:
                    if worker.name in self._membership.workers:
                        self._membership.rank_slots[worker.rank].successor = worker
                move.handing_over = True
            elif self._is_undoable(move) and (move.handing_over or move.source or lost_rank is None):
                self._reset(move)
                self.withdraw(move, recovery)

    def _is_undoable(self, move: Move) -> bool:
        if move.source:
            return not (move.target and move.target.group is not None)
        holder = self._membership.rank_slots[move.ranks[0]].worker
        if move.stops_first:
            return holder is move.stops_first
        return holder is not None and bool(move.successors) and holder not in move.successors

    def withdraw(self, move: Move, recovery: Recovery | None) -> None:
        if recovery:
            if recovery.stops_first and recovery.stops_first.rank in move.ranks:
                recovery.stops_first = None
            if move.source and recovery.handover and recovery.handover.group == move.source.group:
                self._membership.unbuilt.pop(recovery.handover.group, None)
                recovery.handover = None
            for rank in move.ranks:
                if recovery.causes.get(rank) == move.cause:
                    del recovery.causes[rank]

    def _reset(self, move: Move) -> None:
        membership = self._membership
        for worker in move.successors:
            if worker.name in membership.workers and membership.rank_slots[worker.rank].worker is not worker:
                membership.kill(worker)
        if move.target and move.target.is_reserved:
            move.target.is_reserved = False
            placement.send_layout(membership, move.target, None)
        move.target, move.successors, move.has_snapshot_stores, move.handing_over = None, [], False, False
        move.stops_first = None

    def on_recovered(self, text: str) -> None:
        for move in list(self.queue):
            if move.handing_over:
                self._close(move, Outcome(True, text))
            elif move.stops_first or any(worker.name not in self._membership.workers for worker in move.successors):
                self._reset(move)

    def fail(self, move: Move, reason: str, recovery: Recovery | None = None) -> None:
        self._reset(move)
        self.withdraw(move, recovery)
        text = f"{name_ranks(move.ranks)} {'were' if move.ranks[1:] else 'was'} not moved: {reason}"
        self._membership.notice(text)
        self._close(move, Outcome(False, text))

    def fail_all(self, reason: str, recovery: Recovery | None = None) -> None:
        for move in list(self.queue):
            self.fail(move, reason, recovery)

    def _close(self, move: Move, outcome: Outcome) -> None:
        self.queue.remove(move)
        self._membership.effects.extend(Reply(client, outcome) for client in move.clients)
