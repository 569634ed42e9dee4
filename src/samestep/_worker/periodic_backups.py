"""With --backup-every above 1: backups of one step's entry, to which all ranks go back after a failure."""

import msgspec
from msgspec import structs

from samestep._protocol.points import Phase
from samestep._snapshots.replay_log import Called
from samestep._snapshots.store import (
    PERIODIC_LOCAL_SLOT,
    PERIODIC_LOOSE_SLOTS,
    PERIODIC_SLOTS,
    PERIODIC_SNAPSHOTS,
    UNDO_SLOT,
    SlotLabel,
    loose_index,
)
from samestep._worker.backup_thread import BackupThread
from samestep._worker.driver import Driver
from samestep._worker.protection import Protection, sections_of
from samestep._worker.slot_writer import SlotWriter, stream_position
from samestep._worker.snapshot_files import SnapshotFiles
from samestep._worker.state.bulk import extras_of
from samestep._worker.state.registry import Registry


class PeriodicBackups:
    """A vote makes all ranks take one in the same step. It has every unit, since replicas have to go back too.

    The last one is dropped only once that step has committed, which shows that all ranks have the new one. A rank that
    outlives its holder needs its state too, so in a job of several nodes its own node then gets a second copy.
    """

    def __init__(
        self,
        driver: Driver,
        registry: Registry,
        protection: Protection,
        slots: SlotWriter,
        files: SnapshotFiles,
        thread: BackupThread,
    ) -> None:
        self._driver = driver
        self._progress = driver.progress
        self._registry = registry
        self._protection = protection
        self._slots = slots
        self._files = files
        self._thread = thread
        self._last: tuple[int, int] | None = None  # the generation and the step in which it was begun
        self._arrived: tuple[int, SlotLabel, int] | None = None  # until its commit: its turn, its start, the versions

    def is_due(self) -> bool:
        """At the next step. A recovery may have replaced the holder's node, so one follows each recovery."""
        every = self._driver.assignment.backup_every
        if every <= 1 or not self._protection.split.backed_up:
            return False
        if self._last is None or self._last[0] != self._driver.pool.generation:
            return True
        return self._progress.committed_steps + self._driver.machine.call.counts_as_step - self._last[1] >= every

    def begin(self, event: Called) -> None:
        plan = self._driver.machine.plan
        if plan.is_logged:
            return  # it has a backup of its own
        self._thread.finish()
        point = self._progress.at
        turn = self._free_turn()
        units = list(self._registry.units.values())
        sections = sections_of(units)
        blank = SlotLabel(point, self._progress.committed, [], {}, [])
        start = structs.replace(blank, extras=extras_of(units))
        loose_slot = loose_index(Phase.ENTRY, self._progress.counters.turn)
        versions = self._registry.versions()
        after = stream_position()
        label = self._files.label((point,), event.function, ())
        label = structs.replace(label, replica_sets=(), replica_units=msgspec.msgpack.encode([]))
        self._files.rewrite(PERIODIC_SNAPSHOTS[turn], event, label)
        self._driver.replicator.offer_snapshot(PERIODIC_SNAPSHOTS[turn])
        self._last = self._driver.pool.generation, self._progress.committed_steps

        def back_up() -> None:
            self._drop(turn)
            loose = self._slots.label(loose_slot)
            if not self._protection.has_gap:  # or the loose tensors may be missing
                with self._protection.noting_gaps(sections):
                    self._slots.seal(PERIODIC_LOOSE_SLOTS[turn], self._slots.copy_to_holder(loose or blank))
                    written = self._slots.write_backup(start, sections, after)
                    if self._registry.versions() == versions:
                        self._slots.seal(PERIODIC_SLOTS[turn], written)
                        self._arrived = turn, start, versions
            if self._arrived is None:
                self._last = None

        self._arrived = None
        self._thread.submit(back_up)
        if plan.copies_all_state:
            self._thread.await_work()

    def _free_turn(self) -> int:
        """If both have a backup, the newer one's step never committed, so other ranks may have only the older."""
        first, second = (self._slots.label(index) for index in PERIODIC_SLOTS)
        if first and second:
            return int(second.point > first.point)
        return int(first is not None)

    def _drop(self, turn: int) -> None:
        self._slots.clear(PERIODIC_SLOTS[turn])
        self._slots.clear(PERIODIC_LOOSE_SLOTS[turn])

    def on_commit(self) -> None:
        """Before the update, unless the step has an undo copy."""
        arrived = self._arrived
        self._arrived = None
        # A recovery during the step may have cut off another rank's backup.
        if arrived is None or self._last is None or self._last[0] != self._driver.pool.generation:
            return
        turn, start, versions = arrived
        after = stream_position()

        def replace_last() -> None:
            self._drop(1 - turn)
            self._slots.clear(PERIODIC_LOCAL_SLOT)
            if self._driver.replicator.holder is None:
                return
            undo = self._slots.label(UNDO_SLOT)
            sections = sections_of(list(self._registry.units.values()))
            if undo and undo.point == start.point:
                self._slots.seal(PERIODIC_LOCAL_SLOT, structs.replace(undo, is_whole=False))
            elif self._registry.versions() == versions:
                with self._protection.noting_gaps(sections):
                    self._slots.seal(PERIODIC_LOCAL_SLOT, self._slots.write_here(start, sections, after))

        self._thread.run_and_wait(replace_last, copies_chunks=True)
