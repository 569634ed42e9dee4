"""Keeps what the snapshot store holds on other nodes too. In a job of one node it does nothing."""

import threading

from samestep._protocol.messages import Assignment
from samestep._protocol.points import Phase, Point
from samestep._snapshots.backups.sending import Sender
from samestep._snapshots.store import CHECKPOINT_SNAPSHOT, SnapshotStore
from samestep._worker.collectives.dispatcher import Dispatcher
from samestep._worker.control import Control


class Replicator:
    """Holds one Sender for each generation, which is aborted together with the groups."""

    def __init__(
        self, store: SnapshotStore, dispatcher: Dispatcher, assignment: Assignment, control: Control, secret: str
    ) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._pool = dispatcher.pool
        self._assignment = assignment
        self._control = control
        self._secret = secret
        self._lock = threading.Lock()
        self._sender: Sender | None = None
        self._pool.call_on_abort(self._abort)

    @property
    def holder_count(self) -> int:
        return len(self._control.routes.holders)

    @property
    def refusal(self) -> str:
        """Why a holder did not keep the last backup."""
        return self._sender.refusal if self._sender else ""

    def _current(self) -> Sender | None:
        holders = self._control.routes.holders
        with self._lock:
            if self._pool.is_aborted or not holders:
                return None
            if self._sender is None or self._sender.generation != self._pool.generation:
                rank = self._assignment.rank
                local_rank = rank % self._assignment.node_size
                self._sender = Sender(self._store, rank, local_rank, holders, self._secret, self._pool.generation)
            return self._sender

    def _abort(self) -> None:
        with self._lock:
            if self._sender:
                self._sender.abort()

    def offer_snapshot(self, index: int) -> None:
        sender = self._current()
        if sender:
            sender.offer_snapshot(index)

    def offer_slot(self, index: int, point: Point) -> None:
        sender = self._current()
        if sender:
            sender.offer_slot(index, point)

    def resend(self, committed: int) -> None:
        """After a recovery a holder may be new, so the last commit is sent again."""
        if not self.holder_count:
            return
        for index, snapshot in enumerate(self._store.snapshots[:CHECKPOINT_SNAPSHOT]):
            label = snapshot.label()
            if label and label.points[0].call == committed and label.points[0].phase != Phase.ENTRY:
                self.offer_snapshot(index)

    def send_and_wait(self, index: int) -> None:
        """Returns once the snapshot and all that it needs are on other nodes, or the groups are aborted."""
        sender = self._current()
        if not sender:
            return
        sender.offer_snapshot(index)
        with self._dispatcher.waiting():
            has_arrived = sender.flush()
        if not has_arrived and not self._pool.is_aborted:
            self._dispatcher.fail(sender.error)
