"""Keeps this rank's snapshot store up to date, so that a replacement can take over wherever this worker dies."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import torch

from samestep import _accelerator as accelerator
from samestep._protocol import messages as m
from samestep._protocol.phrases import name_bytes, name_error
from samestep._protocol.points import Phase, Point, Policy
from samestep._snapshots import slots, tensors
from samestep._snapshots.files import frame
from samestep._snapshots.replay_log import Advanced, Called, ReplayLog, Returned, encode
from samestep._snapshots.store import (
    CHECKPOINT_SLOT,
    CHECKPOINT_SNAPSHOT,
    SPILL_SLOT,
    SnapshotLabel,
    slot_index,
    snapshot_index,
)
from samestep._snapshots.tensor_records import Entry
from samestep._worker.driver import Driver
from samestep._worker.state.bulk import Unit, extras_of, own_share
from samestep._worker.state.registry import Registry, SmallState

Needs = tuple[tuple[int, Point], ...]
_LEAST_SHARE_FOR_REPLICAS = 0.1
_NEVER_MET: Needs = ((SPILL_SLOT, Point(-1, Phase.RETURN)),)
_NO_ROOM = (MemoryError, OSError)
_UNPROTECTED = "state with no replica is not protected, so the loss of a worker falls back to the last checkpoint"


class SnapshotWriter:
    """Writes a snapshot of the small state at each call's entry, commit and return, and backs up large tensors.

    A unit (a parameter with its optimizer state) that has a replica elsewhere is not backed up. A snapshot names the
    slots that it needs, and counts only while those are sealed, so a death at any moment leaves a consistent store.
    A lack of memory never stops training: it becomes a reported gap in the protection.
    """

    def __init__(self, driver: Driver, registry: Registry, replay_log: ReplayLog) -> None:
        self._snapshot_store = driver.snapshot_store
        self._progress = driver.progress
        self._control = driver.control
        self._replicator = driver.replicator
        self._assignment = driver.assignment
        self._registry = registry
        self._replay_log = replay_log
        self._written: dict[int, list[bytes]] = {}  # by snapshot: its frames, of which a prefix often stays
        self._backup_thread: threading.Thread | None = None
        self._entry_needs: Needs = ()
        self._return_label: SnapshotLabel | None = None
        self._split_for: tuple[Any, bool] = (None, False)
        self._gap = ""
        self._reported_gap = ""
        self._stream: torch.Stream | None = None

    def _split(self) -> None:
        """Sorts the units into those that replicas hold and those that need a backup."""
        units = self._registry.units
        trusted = self._progress.trusts_replicas
        if self._split_for[0] is units and self._split_for[1] == trusted:
            return
        self._split_for = units, trusted
        # Where replicas share only a few biases and norms, a backup of those too is cheap and outlives them all.
        sizes = {name: tensors.local(unit.param).nbytes for name, unit in units.items()}
        shared = sum(sizes[name] for name, unit in units.items() if self._protects(unit.param_replicas))
        uses_replicas = trusted and shared >= _LEAST_SHARE_FOR_REPLICAS * sum(sizes.values())
        self._replica_held = [unit for unit in units.values() if uses_replicas and self._protects(unit.replicas)]
        self._backed_up = [unit for unit in units.values() if not (uses_replicas and self._protects(unit.replicas))]
        self._replica_sets = tuple(dict.fromkeys(unit.replicas for unit in self._replica_held))
        self._replica_units = msgspec.msgpack.encode(
            [
                [(unit.name, bool(unit.optimizers)) for unit in self._replica_held if unit.replicas == ranks]
                for ranks in self._replica_sets
            ]
        )

    def _protects(self, replicas: tuple[int, ...]) -> bool:
        """In a job of several nodes, replicas on one node are one copy."""
        size = self._assignment.node_size
        if size == self._assignment.world_size:
            return bool(replicas)
        return any(replica // size != self._assignment.rank // size for replica in replicas)

    @property
    def backed_up(self) -> list[Unit]:
        self._split()
        return self._backed_up

    def _loose(self, small: SmallState) -> list[Entry]:
        """The large tensors that belong to no unit: buffers, and gradients that wait for a later step."""
        pending = self._progress.counters.gradients_pending
        return small.large + (self._registry.gradients(self._registry.units.values()) if pending else [])

    def save_entry(self, event: Called, small: SmallState, whole: bool, is_resumed: bool) -> None:
        """With `whole`, every tensor is copied before the call begins, so that it can be undone."""
        self.finish_backup()
        point = self._progress.at
        turn = self._progress.counters.turn
        index = slot_index(Phase.ENTRY, turn)
        units = list(self._registry.units.values()) if whole else self.backed_up
        loose = self._loose(small)
        self._entry_needs = ((index, point),) if self.backed_up or loose else ()
        label = self._snapshot_store.slots[index].label() if is_resumed else None
        # What a replacement has just been restored from stays: a second loss could find it half rewritten.
        if not (label and label.point == point and (label.whole_after is not None or not whole)):
            if not units and not loose:
                self._snapshot_store.slots[index].clear()
                self._gap = ""
            elif whole or loose:
                self._write_slot(index, units, loose, point)
            else:
                self._backup_in_background(index, units, point)
        if not (is_resumed and self._snapshot_store.find_snapshot(point)):
            self._write_snapshot(
                snapshot_index(Phase.ENTRY, turn), event, self._label((point,), event.function, self._entry_needs)
            )

    def send_entry(self) -> None:
        self._replicator.offer_snapshot(snapshot_index(Phase.ENTRY, self._progress.counters.turn))

    def send_commit(self) -> None:
        """A step commits only once other nodes hold what would be lost with this one."""
        self._replicator.send_and_wait(snapshot_index(Phase.COMMIT, self._progress.counters.turn))

    def save_commit(self, event: Called, small: SmallState, at_end: bool, weights_changed: bool) -> None:
        """Before the vote: with this, a replacement can finish the call even if this worker never does."""
        self.finish_backup()
        call = self._progress.at.call
        turn = self._progress.counters.turn
        point = Point(call, Phase.COMMIT)
        index = slot_index(Phase.COMMIT, turn)
        units = self.backed_up if weights_changed else []
        if not at_end:
            loose = small.large + self._registry.gradients(self.backed_up)
        elif event.moment.counters.gradients_pending:
            loose = small.large + self._registry.gradients(self._registry.units.values())
        else:
            loose = small.large
        needs = self._entry_needs if self.backed_up and not weights_changed else ()
        if units or loose:
            self._write_slot(index, units, loose, point, may_be_whole=False)
            needs = ((index, point), *needs)
        else:
            self._snapshot_store.slots[index].clear()
        points = (point, Point(call, Phase.RETURN)) if at_end else (point,)
        self._write_snapshot(snapshot_index(Phase.COMMIT, turn), event, self._label(points, event.function, needs))

    def save_return(self, event: Returned, small: SmallState) -> None:
        point = Point(self._progress.committed, Phase.RETURN)
        # A backup is from before the update, so a replacement must start at the commit. It still uses this result.
        needs = () if event.is_exact and not self.backed_up and not small.large else _NEVER_MET
        label = self._label((point,), event.function, needs)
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
        self._write_snapshot(snapshot_index(Phase.RETURN, label.turn), event, label)
        self._replicator.offer_snapshot(snapshot_index(Phase.RETURN, label.turn))

    def saved_entry(self) -> slots.SlotReader | None:
        """The large tensors that were saved at this call's entry."""
        self.finish_backup()
        slot = self._snapshot_store.slots[slot_index(Phase.ENTRY, self._progress.counters.turn)]
        label = slot.label()
        return slots.SlotReader([(slot, label)]) if label and label.point == self._progress.at else None

    def spill(self) -> None:
        """Copies replicated state to the snapshot store, so that it survives a restart of every worker."""
        self._split()
        if self._replica_held and not self._snapshot_store.find_whole_slot(self._progress.committed):
            self._write_slot(SPILL_SLOT, list(self._registry.units.values()), [], self._progress.at)

    def drop_spill(self) -> None:
        self._snapshot_store.slots[SPILL_SLOT].clear()

    @contextmanager
    def stashed(self) -> Iterator[None]:
        """Puts everything back as it was when the block ends."""
        small = self._registry.capture()
        slot = self._snapshot_store.slots[SPILL_SLOT]
        units = self._registry.units
        entries = self._registry.entries(units.values()) + self._loose(small)
        reader = slots.SlotReader(
            [(slot, slots.write(slot, entries, extras_of(units.values()), self._progress.at, None))]
        )
        yield
        self._registry.restore_all(small.blob, reader, units)
        slot.clear()

    def stage_checkpoint(self, event: Called, small: SmallState) -> None:
        """Stages this rank's part of a checkpoint. Each replica stages only its share of what they all have."""
        self._split()
        point = self._progress.at
        units = self._backed_up + own_share(self._replica_held, self._assignment.rank)
        is_staged = self._write_slot(CHECKPOINT_SLOT, units, self._loose(small), point, is_needed=False)
        self._written.pop(CHECKPOINT_SNAPSHOT, None)
        self._write_snapshot(
            CHECKPOINT_SNAPSHOT, event, self._label((point,), event.function, ((CHECKPOINT_SLOT, point),))
        )
        self._control.send(m.CheckpointStaged(point if is_staged else None, self._progress.committed_steps))

    def finish_backup(self) -> None:
        if self._backup_thread:
            self._backup_thread.join()
            self._backup_thread = None

    def report(self) -> None:
        """Tells the coordinator what is protected, and how much host memory that takes."""

        def size(units: list[Unit]) -> int:
            return sum(tensors.local(entry.tensor).nbytes for entry in self._registry.entries(units))

        self._split()
        policy = self._progress.policy
        backup_bytes = size(self._backed_up)
        large_bytes = sum(entry.tensor.nbytes for entry in self._registry.capture().large)
        gradient_bytes = sum(tensors.local(unit.param).nbytes for unit in self._backed_up if unit.param.requires_grad)
        replica_bytes = size(self._replica_held)
        turn_bytes = (
            2 * large_bytes + backup_bytes + (backup_bytes + replica_bytes if policy & Policy.UNDO else gradient_bytes)
        )
        snapshot_bytes = 3 * max(snapshot.size() for snapshot in self._snapshot_store.snapshots)
        holders = self._replicator.holder_count
        turn_bytes += snapshot_bytes * (1 + holders) + (turn_bytes // holders if holders else 0)
        gap = self._describe_gap()
        self._reported_gap = gap
        settled = bool(policy & Policy.SETTLED)
        self._control.send(m.Protection(replica_bytes, backup_bytes + large_bytes, 2 * turn_bytes, settled, gap))

    def report_if_changed(self) -> None:
        if bool(self._describe_gap()) != bool(self._reported_gap):
            self.report()

    def _describe_gap(self) -> str:
        if self._replicator.refusal and not self._gap:
            return f"{self._replicator.refusal}; state with no replica is not protected against the loss of its node"
        return self._gap

    def _label(self, points: tuple[Point, ...], function: str, needs: Needs) -> SnapshotLabel:
        progress = self._progress
        self._split()
        turn = progress.counters.turn if points[0].call > progress.committed else 1 - progress.counters.turn
        steps = progress.committed_steps
        return SnapshotLabel(
            points,
            function,
            progress.committed,
            steps,
            progress.policy,
            turn,
            needs,
            self._replica_sets,
            self._replica_units,
        )

    def _write_snapshot(self, index: int, event: Called | Advanced, label: SnapshotLabel) -> None:
        snapshot = self._snapshot_store.snapshots[index]
        frames = self._replay_log.frames()
        if not (self._replay_log.events and self._replay_log.events[-1] is event):
            frames.append(frame(encode(event)))
        written = self._written.pop(index, [])
        kept = 0
        while kept < min(len(written), len(frames)) and written[kept] is frames[kept]:
            kept += 1
        offset = sum(map(len, frames[:kept]))
        fresh = b"".join(frames[kept:])
        try:
            snapshot.unseal()
            snapshot.seal(label, offset + len(fresh), fresh)
            self._written[index] = frames
        except _NO_ROOM as error:
            self._note_gap(error, len(fresh))

    def _write_slot(
        self,
        index: int,
        units: list[Unit],
        loose: list[Entry],
        point: Point,
        may_be_whole: bool = True,
        is_needed: bool = True,
    ) -> bool:
        slot = self._snapshot_store.slots[index]
        entries = self._registry.entries(units) + loose
        is_whole = may_be_whole and len(units) == len(self._registry.units)
        versions = self._registry.versions()
        try:
            label = slots.write(slot, entries, extras_of(units), point, self._progress.committed if is_whole else None)
            if self._registry.versions() == versions:  # or the step changed a weight under a background copy
                slots.seal(slot, label)
        except _NO_ROOM as error:
            with suppress(OSError):
                slot.clear()
            if is_needed:
                self._note_gap(error, sum(tensors.local(entry.tensor).nbytes for entry in entries))
            return False
        if point.phase == Phase.ENTRY and index < SPILL_SLOT:
            self._gap = ""
        return True

    def _note_gap(self, error: Exception, needed_bytes: int) -> None:
        self._split()
        if self._replica_sets and not self._backed_up and needed_bytes and self._progress.trusts_replicas:
            lost = "a step that changes weights early can't be undone"
        else:
            lost = _UNPROTECTED
        self._gap = f"there is too little memory for a backup of {name_bytes(needed_bytes)} ({error}); {lost}"

    def _backup_in_background(self, index: int, units: list[Unit], point: Point) -> None:
        """Weights and optimizer state stand still through forward and backward."""
        versions = self._registry.versions()
        if accelerator.is_in_use():
            self._stream = self._stream or torch.Stream(accelerator.device())
            self._stream.wait_stream(accelerator.current_stream())
        self._snapshot_store.slots[index].unseal()

        def copy() -> None:
            try:
                accelerator.use_in_this_thread(self._stream)
                if self._registry.versions() == versions:
                    self._write_slot(index, units, [], point)
                    self._replicator.offer_slot(index, point)
            except Exception as error:  # no one joins this thread for its result, so the job must be told
                self._gap = f"the copy of a backup failed ({name_error(error)}); {_UNPROTECTED}"

        self._backup_thread = threading.Thread(target=copy, name="samestep-backup", daemon=True)
        self._backup_thread.start()
