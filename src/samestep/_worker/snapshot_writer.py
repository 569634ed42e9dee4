"""Keeps this rank's snapshot store up to date, so that a replacement can take over wherever this worker dies."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from msgspec import Struct, structs

from samestep._protocol import messages as m
from samestep._protocol.points import Phase, Point, Policy
from samestep._snapshots import digests
from samestep._snapshots.replay_log import Advanced, Called, ReplayLog, Returned
from samestep._snapshots.slots import SlotReader
from samestep._snapshots.store import (
    BACKUP_SLOTS,
    CHECKPOINT_SLOT,
    CHECKPOINT_SNAPSHOT,
    SPILL_SLOT,
    UNDO_SLOT,
    SlotLabel,
    SnapshotLabel,
    backup_index,
    loose_index,
    snapshot_index,
)
from samestep._snapshots.tensor_records import Entry
from samestep._worker.backup_thread import BackupThread
from samestep._worker.driver import Driver
from samestep._worker.gradient_backups import GradientBackups
from samestep._worker.periodic_backups import PeriodicBackups
from samestep._worker.protection import Protection, sections_of
from samestep._worker.slot_writer import SlotWriter, stream_position
from samestep._worker.snapshot_files import Needs, SnapshotFiles
from samestep._worker.state.bulk import Unit, comparable, extras_of, own_share
from samestep._worker.state.own_state import Surroundings
from samestep._worker.state.parts import start_own_states
from samestep._worker.state.registry import Registry, SmallState

_NEVER_MET: Needs = ((SPILL_SLOT, Point(-1, Phase.RETURN)),)


class _Commit(Struct, frozen=True):
    event: Called
    small: SmallState
    at_end: bool
    weights_changed: bool


class SnapshotWriter:
    """Writes a snapshot of the small state at each call's entry, commit and return, and backs up large tensors.

    A unit (a parameter with its optimizer state) that has a replica elsewhere is not backed up. A snapshot names the
    slots that it needs, and counts only while those are sealed, so a death at any moment leaves a consistent store.
    A lack of memory never stops training: it becomes a reported gap in the protection.
    """

    def __init__(self, driver: Driver, registry: Registry, replay_log: ReplayLog) -> None:
        self._driver = driver
        self._snapshot_store = driver.snapshot_store
        self._progress = driver.progress
        self._replicator = driver.replicator
        self._registry = registry
        self.start_own_states()
        self.slots = SlotWriter(driver.snapshot_store, driver.replicator, driver.progress.tick)
        self.protection = Protection(driver, registry)
        self.thread = BackupThread(driver, self.protection)
        self._files = SnapshotFiles(driver, self.protection, replay_log)
        self._gradients = GradientBackups(driver, registry, self.protection, self.slots, self.thread)
        self.periodic = PeriodicBackups(driver, registry, self.protection, self.slots, self._files, self.thread)
        self._return_label: SnapshotLabel | None = None
        self._commit: _Commit | None = None
        self._weights_stand_still = True  # from this call's entry until its commit
        self._large_checksum = 0  # of the last entry's loose tensors
        # The generation and the policy under which this call's copies were begun, and under which they arrived.
        self._entry_begun: tuple[int, bool] | None = None
        self._entry_arrived: tuple[int, bool] | None = None
        self._commit_arrived: tuple[int, bool] | None = None

    def start_own_states(self) -> None:
        """For the objects that are attached now."""
        driver = self._driver
        control = driver.control
        surroundings = Surroundings(
            lambda: driver.dispatcher.issued_count, control.report_uncarried, control.report_inexact
        )
        start_own_states(self._registry.parts.values(), surroundings)

    @property
    def _conditions(self) -> tuple[int, bool]:
        return self._driver.pool.generation, Policy.REPLICAS_DIFFER in self._progress.policy

    @property
    def _turn(self) -> int:
        return self._progress.counters.turn

    def _loose(self, small: SmallState) -> list[list[Entry]]:
        """The large tensors that belong to no unit: buffers, and gradients that wait for a later step."""
        pending = self._progress.counters.gradients_pending
        return _nonempty(small.large, self._registry.gradients(self._registry.units.values()) if pending else [])

    def _blank(self, point: Point, units: list[Unit] | None = None, **fields: Any) -> SlotLabel:
        return SlotLabel(point, self._progress.committed, [], extras_of(units or []), [], **fields)

    # The entry.

    def save_entry(self, event: Called, small: SmallState, whole: bool, is_resumed: bool) -> None:
        """With `whole`, the weights are copied before the call begins, because it may change them at any time."""
        self.thread.finish()
        point = self._progress.at
        split = self.protection.split
        self._weights_stand_still = not whole
        self._entry_begun = None
        self._entry_arrived = None
        self._drop_stale_slots()
        needs: Needs = ()
        if self._save_loose(small, point):
            needs += ((loose_index(Phase.ENTRY, self._turn), point),)
        if split.backed_up:
            needs += ((backup_index(Phase.ENTRY, self._turn), point),)
        if not (is_resumed and self._snapshot_store.find_snapshot(point)):
            label = self._files.label((point,), event.function, needs)
            if split.replica_held and not self._progress.is_settled:
                entries = self._registry.entries(comparable(split.replica_held))
                label.replica_checksum = digests.digest(entry.tensor for entry in entries)
            self._files.write(snapshot_index(Phase.ENTRY, self._turn), event, label)
        undo = self.slots.label(UNDO_SLOT)
        # What a replacement has just been restored from stays: a second loss could find it half rewritten.
        if not (is_resumed and undo and undo.point == point):
            self.slots.clear(UNDO_SLOT, keeps_memory=whole and self._driver.machine.call.is_step)

    def _drop_stale_slots(self) -> None:
        """No recovery goes back beyond the last commit."""
        self._gradients.forget()
        if self.slots.is_empty:
            return
        self._drop_commit_slots()
        for index in (*BACKUP_SLOTS, SPILL_SLOT):
            label = self.slots.label(index)
            if label and label.point.call < self._progress.committed:
                self.slots.clear(index)
        entry = self.slots.label(backup_index(Phase.ENTRY, self._turn))
        if entry and entry.after != self._progress.committed:
            self.slots.clear(backup_index(Phase.ENTRY, self._turn))

    def _drop_commit_slots(self) -> None:
        self.slots.clear(loose_index(Phase.COMMIT, self._turn))
        self.slots.clear(backup_index(Phase.COMMIT, self._turn))

    def _save_loose(self, small: SmallState, point: Point) -> bool:
        """The forward pass may change them, so they are copied first. Returns whether there are any."""
        if self.slots.is_empty and not (small.large or self._progress.counters.gradients_pending):
            self._large_checksum = 0
            return False
        index = loose_index(Phase.ENTRY, self._turn)
        sections = self._loose(small)
        last = self.slots.label(loose_index(Phase.ENTRY, 1 - self._turn))
        is_unchanged = len(sections) == 1 and self._is_as_at_last_entry(small)
        self._large_checksum = 0
        if not sections:
            self.slots.clear(index)
            return False
        with self.protection.noting_gaps(sections):
            if last and is_unchanged:
                self.slots.seal(index, structs.replace(last, point=point, after=self._progress.committed))
            else:
                self.slots.seal(index, self.slots.write_here(self._blank(point), sections, stream_position()))
            self._large_checksum = small.large_checksum if len(sections) == 1 else 0
        return True

    def _is_as_at_last_entry(self, small: SmallState) -> bool:
        """Whether its large tensors are. A constant buffer, such as a rotary cache, then needs no copy and no wait."""
        return bool(small.large_checksum) and small.large_checksum == self._large_checksum

    def send_entry(self) -> None:
        """Begins the backup, again after each recovery. The call may go on meanwhile if its weights stand still."""
        self._replicator.offer_snapshot(snapshot_index(Phase.ENTRY, self._turn))
        if self._entry_begun != self._conditions:
            self._begin_entry_backup()
        if not self._weights_stand_still:
            self.thread.await_work()
            self._save_undo_copy()
        elif self.protection.split.backed_up and self.protection.backs_up_this_step:
            self._gradients.begin_step(self._blank(self._progress.at))

    def _begin_entry_backup(self) -> None:
        conditions = self._entry_begun = self._conditions
        units = self.protection.split.backed_up
        if not units and self.slots.is_empty:
            self._entry_arrived = conditions
            return
        if not self.protection.backs_up_this_step:
            return
        point = self._progress.at
        turn = self._turn
        versions = self._registry.versions() if units else None
        after = stream_position() if units else None

        def is_valid() -> bool:
            return self._registry.versions() == versions  # or the step has changed a weight under the copy

        def back_up() -> None:
            self._send_loose(loose_index(Phase.ENTRY, turn), point)
            if not units or self._back_up_units(backup_index(Phase.ENTRY, turn), point, units, after, is_valid):
                self._entry_arrived = conditions

        if units or (self._replicator.holder is not None and self.slots.label(loose_index(Phase.ENTRY, turn))):
            self.thread.submit(back_up)
        else:
            self._entry_arrived = conditions
        if not units:
            self._drop_backups_before(point)

    def _send_loose(self, index: int, point: Point) -> None:
        label = self.slots.label(index)
        if label and label.point == point and self._replicator.holder is not None:
            with self.protection.noting_gaps(label.nbytes):
                self.slots.seal(index, self.slots.copy_to_holder(label))

    def _back_up_units(
        self, index: int, point: Point, units: list[Unit], after: Any, is_valid: Callable[[], bool]
    ) -> bool:
        sections = sections_of(units)
        start = self._blank(point, units)
        earlier = self.slots.label(index)
        with self.protection.noting_gaps(sections):
            if self.protection.can_overwrite_backup() and (earlier is None or earlier.is_partial):
                label = self.slots.write_backup_in_place(index, start, sections, after, is_valid)
            else:
                label = self.slots.write_backup(start, sections, after)
            if is_valid():
                self.slots.seal(index, label)
                self._replicator.flush()
                self._drop_backups_before(point)
                self.slots.clear(SPILL_SLOT)
                return True
        return False

    def _drop_backups_before(self, point: Point) -> None:
        """A replacement that has to start at the last commit takes this entry's units, as it would a replica's."""
        for index in BACKUP_SLOTS:
            label = self.slots.label(index)
            if label and label.point < point:
                self.slots.clear(index)

    def _save_undo_copy(self) -> None:
        point = self._progress.at
        machine = self._driver.machine
        split = self.protection.split
        undo = self.slots.label(UNDO_SLOT)
        if undo and undo.point == point:
            return
        if not machine.call.is_step:  # which can't reach the optimizer
            start = self._blank(point, has_only_weights=True)
            sections = [[Entry(unit.name, unit.name, unit.param) for unit in self._registry.units.values()]]
        else:
            # One of the first steps is never undone. Its replicas' units are copied for a replacement.
            # Under ZeRO, the replicas also take from this rank the weights that it alone updates.
            weights = [Unit(unit.name, unit.param) for unit in split.backed_up if unit.is_zero]
            own = weights if machine.plan.is_logged else split.backed_up
            start = self._blank(point, own + split.replica_held, is_whole=bool(split.replica_held))
            sections = sections_of(own) + sections_of(split.replica_held)
        with self.protection.noting_gaps(sections, is_for_undo=True):
            self.slots.seal(UNDO_SLOT, self.slots.write_here(start, sections, stream_position()))

    def saved_entry(self) -> SlotReader | None:
        """The large tensors that were saved at this call's entry. None if there was no room for them."""
        self.thread.finish()
        loose = self.slots.label(loose_index(Phase.ENTRY, self._turn))
        labels: list[SlotLabel | None] = [loose] if loose else []
        if not self._weights_stand_still:
            labels.append(self.slots.label(UNDO_SLOT))
        if not labels or not all(label and label.point == self._progress.at for label in labels):
            return None
        return SlotReader(self.slots.open(label) for label in labels if label)

    # The commit.

    def save_commit(self, event: Called, small: SmallState, at_end: bool, weights_changed: bool) -> None:
        """Before the vote: with this, a replacement can finish the call even if this worker never does."""
        self._commit = _Commit(event, small, at_end, weights_changed)
        self._commit_arrived = None
        self._gradients.stop()

    def send_commit(self) -> None:
        """Returns once all that would be lost with this worker or its node is elsewhere, or the groups are aborted."""
        assert self._commit
        conditions = self._conditions
        if self._commit_arrived == conditions:
            return
        if self._entry_begun != conditions and not self._commit.weights_changed:
            self._begin_entry_backup()
        commit = self._commit
        has_new_large = commit.small.large and not self._is_as_at_last_entry(commit.small)
        has_chunks = bool(
            self.protection.split.backed_up or has_new_large or commit.event.moment.counters.gradients_pending
        )
        if not has_chunks and self._replicator.holder is None:
            self.thread.await_work()
            self._write_commit(commit, None)
            self._commit_arrived = conditions
            return
        after = stream_position() if has_chunks else None

        def write() -> None:
            self._write_commit(commit, after)
            self._replicator.flush()
            self._commit_arrived = conditions

        self.thread.run_and_wait(write, has_chunks)

    def _write_commit(self, commit: _Commit, after: Any) -> None:
        point = Point(self._progress.at.call, Phase.COMMIT)
        if not self.slots.is_empty:
            self._drop_commit_slots()  # of a try that did not commit
        needs = self._save_commit_loose(commit, point, after) + self._back_up_commit(commit, point, after)
        points = (point, Point(point.call, Phase.RETURN)) if commit.at_end else (point,)
        index = snapshot_index(Phase.COMMIT, self._turn)
        self._files.write(index, commit.event, self._files.label(points, commit.event.function, needs))
        self._replicator.offer_snapshot(index)

    def _save_commit_loose(self, commit: _Commit, point: Point, after: Any) -> Needs:
        is_pending = commit.at_end and commit.event.moment.counters.gradients_pending
        gradients = self._registry.gradients(self._registry.units.values()) if is_pending else []
        sections = _nonempty(commit.small.large, gradients)
        if not sections:
            return ()
        index = loose_index(Phase.COMMIT, self._turn)
        at_entry = self.slots.label(loose_index(Phase.ENTRY, self._turn))
        with self.protection.noting_gaps(sections):
            if at_entry and not gradients and self._is_as_at_last_entry(commit.small):
                self.slots.seal(index, structs.replace(at_entry, point=point))
            else:
                self.slots.seal(index, self.slots.write_here(self._blank(point), sections, after))
        if self.protection.backs_up_this_step:
            self._send_loose(index, point)
        return ((index, point),)

    def _back_up_commit(self, commit: _Commit, point: Point, after: Any) -> Needs:
        """The units again if they have changed since the entry, and their gradients if the update is still to come."""
        units = self.protection.split.backed_up
        if not units:
            return ()
        index = backup_index(Phase.COMMIT, self._turn)
        gradients = _nonempty([] if commit.at_end else self._registry.gradients(units))
        if commit.weights_changed:
            sections = sections_of(units) + gradients
            if self.protection.backs_up_this_step:
                with self.protection.noting_gaps(sections):
                    self.slots.seal(index, self.slots.write_backup(self._blank(point, units), sections, after))
            return ((index, point),)
        at_entry = backup_index(Phase.ENTRY, self._turn), self._progress.at
        if gradients and self._entry_arrived:  # alone they are of no use
            with self.protection.noting_gaps(gradients):
                self.slots.seal(index, self._gradients.write(self._blank(point), after))
            self._gradients.forget()
        return ((index, point), at_entry) if gradients else (at_entry,)

    # The return.

    def save_return(self, event: Returned, small: SmallState) -> None:
        point = Point(self._progress.committed, Phase.RETURN)
        # A backup is from before the update, so a replacement must start at the commit. It still uses this result.
        needs = () if event.is_exact and not self.protection.split.backed_up and not small.large else _NEVER_MET
        label = self._files.label((point,), event.function, needs)
        self._return_label = None if needs else label
        self._write_return(event, label)

    def save_loop_head(self, event: Advanced) -> None:
        """Moves the last return's snapshot on, so that a replacement does not log that step a second time.

        Only while no collective lies between the two: the other ranks can't tell them apart.
        """
        label = self._return_label
        if label and label.points[0] == self._progress.at:
            self._write_return(event, label)

    def _write_return(self, event: Called | Advanced, label: SnapshotLabel) -> None:
        self._files.write(snapshot_index(Phase.RETURN, label.turn), event, label)
        self._replicator.offer_snapshot(snapshot_index(Phase.RETURN, label.turn))

    # Other copies.

    def spill(self, with_replicas: bool) -> None:
        """Copies to this node's memory what would otherwise be lost with this worker."""
        self.thread.finish()
        point = self._progress.at
        split = self.protection.split
        has_backup = self._entry_arrived and (point.phase == Phase.ENTRY or self._commit_arrived)
        own = [] if has_backup and with_replicas else split.backed_up
        has_shared = not with_replicas or self._snapshot_store.find_whole_slot(self._progress.committed)
        earlier = self.slots.label(SPILL_SLOT)
        spilled = {record.unit for record in earlier.records} if earlier and earlier.point == point else set()
        shared = [] if has_shared else split.replica_held
        if spilled.issuperset(unit.name for unit in own + shared):
            return
        # A snapshot takes a spill for its backup, so that must have all of those units too.
        own = split.backed_up
        shared = split.replica_held if shared or (earlier and earlier.is_whole) else []
        sections = sections_of(own) + sections_of(shared)
        if not spilled:
            self.slots.clear(SPILL_SLOT, keeps_memory=True)
        with self.protection.noting_gaps(None):
            start = self._blank(point, own + shared, is_whole=bool(shared))
            self.slots.seal(SPILL_SLOT, self.slots.write_here(start, sections, stream_position()))

    def drop_spill(self) -> None:
        """One that stands in for a backup is kept until the next backup is complete."""
        if not self.protection.split.backed_up:
            self.slots.clear(SPILL_SLOT)

    @contextmanager
    def stashed(self) -> Iterator[None]:
        """Puts everything back as it was when the block ends."""
        self.thread.finish()
        small = self._registry.capture()
        units = self._registry.units
        start = self._blank(self._progress.at, list(units.values()))
        label = self.slots.write_here(start, sections_of(list(units.values())) + self._loose(small), stream_position())
        yield
        with closing(SlotReader([self.slots.open(label)])) as reader:
            self._registry.restore_all(small.blob, reader, units)
        self.slots.release(label)

    def stage_checkpoint(self, event: Called, small: SmallState) -> None:
        """Stages this rank's part of a checkpoint. Each replica stages only its share of what they all have."""
        point = self._progress.at
        steps = self._progress.committed_steps
        split = self.protection.split
        shared = own_share(split.replica_held, self._driver.assignment.rank)
        loose_slot = loose_index(Phase.ENTRY, self._turn)
        has_loose = bool(self._loose(small))
        versions = self._registry.versions()
        after = stream_position()
        label = self._files.label((point,), event.function, ((CHECKPOINT_SLOT, point),))
        self._files.rewrite(CHECKPOINT_SNAPSHOT, event, label)

        def stage() -> None:
            self.slots.clear(CHECKPOINT_SLOT)
            start = self._blank(point, split.backed_up + shared)
            loose = self.slots.label(loose_slot)
            if loose:
                start = structs.replace(start, records=loose.records, chunks=loose.chunks)
            with self.protection.noting_gaps(None):
                staged = self.slots.write_here(start, sections_of(split.backed_up) + sections_of(shared), after)
                if self._registry.versions() == versions and (not has_loose or (loose and loose.point == point)):
                    self.slots.seal(CHECKPOINT_SLOT, staged)
            self._driver.control.send(m.CheckpointStaged(point if self.slots.label(CHECKPOINT_SLOT) else None, steps))

        self.thread.submit(stage)
        if not self._weights_stand_still:
            self.thread.await_work()

    def report(self) -> None:
        self.protection.report()

    def report_if_changed(self) -> None:
        self.protection.report_if_changed()


def _nonempty(*sections: list[Entry]) -> list[list[Entry]]:
    return [section for section in sections if section]
