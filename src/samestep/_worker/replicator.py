"""Keeps what the snapshot store holds on other nodes too. In a job of one node it does nothing."""

import threading

from samestep._protocol.points import Phase, Point
from samestep._snapshots.backups.sending import Sender
from samestep._snapshots.store import CHECKPOINT_SNAPSHOT, SnapshotStore
from samestep._worker.collectives.dispatcher import Dispatcher
from samestep._worker.runtime import Runtime


class Replicator:
    def __init__(self, snapshot_store: SnapshotStore, dispatcher: Dispatcher, runtime: Runtime) -> None:
        self._snapshot_store, self._dispatcher, self._runtime = snapshot_store, dispatcher, runtime
        self._lock = threading.Lock()
        self._sender: Sender | None = None
        dispatcher.pool.on_cut = self._cut

    @property
    def holders(self) -> int:
        return len(self._runtime.control.routes.holders)

    @property
    def gap(self) -> str:
        return self._sender.gap if self._sender else ""

    def _current(self) -> Sender | None:
        pool, assignment, holders = (
            self._dispatcher.pool,
            self._runtime.assignment,
            self._runtime.control.routes.holders,
        )
        with self._lock:
            if pool.is_cut or not holders:
                return None
            if self._sender is None or self._sender.generation != pool.generation:
                spec, secret = assignment.rank % assignment.node_size, self._runtime.secret
                self._sender = Sender(self._snapshot_store, assignment.rank, spec, holders, secret, pool.generation)
            return self._sender

    def _cut(self) -> None:
        with self._lock:
            if self._sender:
                self._sender.cut()

    def offer_snapshot(self, index: int) -> None:
        if sender := self._current():
            sender.offer_snapshot(index)

    def offer_slot(self, index: int, point: Point) -> None:
        if sender := self._current():
            sender.offer_slot(index, point)

    def renew(self, committed: int) -> None:
        """After a recovery: a holder may be new, so the last commit is sent again."""
        for index, snapshot in enumerate(self._snapshot_store.snapshots[:CHECKPOINT_SNAPSHOT] if self.holders else []):
            label = snapshot.label()
            if label and label.points[0].call == committed and label.points[0].phase != Phase.ENTRY:
                self.offer_snapshot(index)

    def secure(self, index: int) -> None:
        """Returns once the mark and all that it needs are on other nodes, or the groups are cut."""
        dispatcher = self._dispatcher
        if sender := self._current():
            sender.offer_snapshot(index)
            dispatcher.waits += 1
            has_arrived = sender.flush()
            dispatcher.waits -= 1
            if not has_arrived and not dispatcher.pool.is_cut:
                dispatcher.error = sender.error
                dispatcher.pool.cut()
