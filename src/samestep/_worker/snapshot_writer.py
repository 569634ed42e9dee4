"""Keeps this rank's snapshot store up to date: a mark at every point, and a backup of what has no replica."""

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
from samestep._snapshots.replay_log import Advanced, Called, ReplayLog, encode
from samestep._snapshots.store import (
    CHECKPOINT_SLOT,
    CHECKPOINT_SNAPSHOT,
    SPILL_SLOT,
    SnapshotLabel,
    slot_index,
    snapshot_index,
)
from samestep._snapshots.tensor_records import Entry
from samestep._worker.recovery_client import RecoveryClient
from samestep._worker.state.bulk import Unit, extras_of
from samestep._worker.state.registry import Own, Registry

Needs = tuple[tuple[int, Point], ...]
_LEAST_SHARE_FOR_REPLICAS = 0.1
_NEVER_MET: Needs = ((SPILL_SLOT, Point(-1, Phase.RETURN)),)
_NO_ROOM = (MemoryError, OSError)
_UNPROTECTED = "state with no replica is not protected, so the loss of a worker falls back to the last checkpoint"


class SnapshotWriter:
    def __init__(self, client: RecoveryClient, registry: Registry, replay_log: ReplayLog) -> None:
        self._snapshot_store, self._progress, self._control = client.snapshot_store, client.progress, client.control
        self._replicator, self._assignment, self._registry, self._replay_log = (
            client.replicator,
            client.assignment,
            registry,
            replay_log,
        )
        self._written: dict[int, list[bytes]] = {}
        self._backing_up: threading.Thread | None = None
        self._entry_needs: Needs = ()
        self._return_label: SnapshotLabel | None = None
        self._split_for: tuple[Any, bool] = (None, False)
        self._gap = self._reported_gap = ""
        self._stream: torch.Stream | None = None

    def _split(self) -> None:
        units, trusted = self._registry.units, self._progress.trusts_replicas
        if self._split_for[0] is not units or self._split_for[1] != trusted:
            self._split_for = units, trusted
            # Where replicas share only a few biases and norms, a backup of those too is cheap and outlives both replicas.
            sizes = {name: tensors.local(unit.param).nbytes for name, unit in units.items()}
            shared = sum(sizes[name] for name, unit in units.items() if self._counts(unit.param_replicas))
            uses_replicas = trusted and shared >= _LEAST_SHARE_FOR_REPLICAS * sum(sizes.values())
            self._replica_held = [unit for unit in units.values() if uses_replicas and self._counts(unit.replicas)]
            self._backed_up = [unit for unit in units.values() if not (uses_replicas and self._counts(unit.replicas))]
            self._replica_sets = tuple(dict.fromkeys(unit.replicas for unit in self._replica_held))
            self._replica_units = msgspec.msgpack.encode(
                [
                    [(u.name, bool(u.optimizers)) for u in self._replica_held if u.replicas == ranks]
                    for ranks in self._replica_sets
                ]
            )

    def _counts(self, replicas: tuple[int, ...]) -> bool:
        """In a job of several nodes, replicas on one node are one copy."""
        size = self._assignment.node_size
        if size == self._assignment.world_size:
            return bool(replicas)
        return any(replica // size != self._assignment.rank // size for replica in replicas)

    @property
    def backed_up(self) -> list[Unit]:
        self._split()
        return self._backed_up

    def _loose(self, own: Own) -> list[Entry]:
        pending = self._progress.counters.gradients_pending
        return own.large + (self._registry.gradients(self._registry.units.values()) if pending else [])

    def enter(self, point: Point, event: Called, own: Own, whole: bool, is_resumed: bool) -> None:
        """With `whole`, every tensor is copied before the call begins, so that it can be undone."""
        self.finish_backup()
        turn = self._progress.counters.turn
        index = slot_index(Phase.ENTRY, turn)
        units = list(self._registry.units.values()) if whole else self.backed_up
        loose = self._loose(own)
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

    def mirror_entry(self) -> None:
        self._replicator.offer_snapshot(snapshot_index(Phase.ENTRY, self._progress.counters.turn))

    def secure_commit(self) -> None:
        """A step commits only once other nodes hold what would be lost with this one."""
        self._replicator.secure(snapshot_index(Phase.COMMIT, self._progress.counters.turn))

    def commit(self, event: Called, own: Own, at_end: bool, weights_changed: bool) -> None:
        """Before the vote: with this, a replacement can finish the call even if this worker never does."""
        self.finish_backup()
        call, turn = self._progress.at.call, self._progress.counters.turn
        point, index = Point(call, Phase.COMMIT), slot_index(Phase.COMMIT, turn)
        units = self.backed_up if weights_changed else []
        if not at_end:
            loose = own.large + self._registry.gradients(self.backed_up)
        elif event.moment.counters.gradients_pending:
            loose = own.large + self._registry.gradients(self._registry.units.values())
        else:
            loose = own.large
        needs = self._entry_needs if self.backed_up and not weights_changed else ()
        if units or loose:
            self._write_slot(index, units, loose, point, may_be_whole=False)
            needs = ((index, point), *needs)
        else:
            self._snapshot_store.slots[index].clear()
        points = (point, Point(call, Phase.RETURN)) if at_end else (point,)
        self._write_snapshot(snapshot_index(Phase.COMMIT, turn), event, self._label(points, event.function, needs))

    def leave(self, event: Called, own: Own, is_exact: bool) -> None:
        point = Point(self._progress.committed, Phase.RETURN)
        # A backup is from before the update, so a replacement must start at the commit. It still uses this result.
        needs = () if is_exact and not self.backed_up and not own.large else _NEVER_MET
        label = self._label((point,), event.function, needs)
        self._return_label = None if needs else label
        self._write_return(event, label)

    def pass_loop_head(self, event: Advanced) -> None:
        """Moves the last return's mark on, so that a replacement does not log that step a second time.

        Only while no collective lies between the two: the other ranks can't tell them apart.
        """
        label = self._return_label
        if label and label.points[0] == self._progress.at:
            self._write_return(event, label)

    def _write_return(self, event: Called | Advanced, label: SnapshotLabel) -> None:
        self._write_snapshot(snapshot_index(Phase.RETURN, label.turn), event, label)
        self._replicator.offer_snapshot(snapshot_index(Phase.RETURN, label.turn))

    def undo_shelf(self, point: Point) -> slots.Shelf | None:
        self.finish_backup()
        slot = self._snapshot_store.slots[slot_index(Phase.ENTRY, self._progress.counters.turn)]
        label = slot.label()
        return slots.Shelf([(slot, label)]) if label and label.point == point else None

    def spill(self) -> None:
        """Leaves what replicas share in the snapshot store too, for when no replica may be left alive."""
        self._split()
        if self._replica_held and not self._snapshot_store.find_whole_slot(self._progress.committed):
            self._write_slot(SPILL_SLOT, list(self._registry.units.values()), [], self._progress.at)

    def drop_spill(self) -> None:
        self._snapshot_store.slots[SPILL_SLOT].clear()

    @contextmanager
    def stashed(self) -> Iterator[None]:
        """Puts everything back as it was when the block ends."""
        own, slot = self._registry.capture(), self._snapshot_store.slots[SPILL_SLOT]
        units = self._registry.units
        entries = self._registry.entries(units.values()) + self._loose(own)
        shelf = slots.Shelf([(slot, slots.write(slot, entries, extras_of(units.values()), self._progress.at, None))])
        yield
        self._registry.restore_all(own.blob, shelf, units)
        slot.clear()

    def stage_checkpoint(self, event: Called, own: Own, rank: int) -> None:
        """Stages this rank's part of a checkpoint. Of a set of replicas, only the first stages what they share."""
        self._split()
        point = self._progress.at
        units = self._backed_up + [unit for unit in self._replica_held if unit.replicas[0] == rank]
        is_staged = self._write_slot(CHECKPOINT_SLOT, units, self._loose(own), point, is_needed=False)
        self._written.pop(CHECKPOINT_SNAPSHOT, None)
        self._write_snapshot(
            CHECKPOINT_SNAPSHOT, event, self._label((point,), event.function, ((CHECKPOINT_SLOT, point),))
        )
        self._control.send(m.CheckpointStaged(point if is_staged else None, self._progress.committed_steps))

    def finish_backup(self) -> None:
        if self._backing_up:
            self._backing_up.join()
            self._backing_up = None

    def report(self) -> None:
        def size(units: list[Unit]) -> int:
            return sum(tensors.local(entry.tensor).nbytes for entry in self._registry.entries(units))

        self._split()
        policy, backup_bytes = self._progress.policy, size(self._backed_up)
        large_bytes = sum(entry.tensor.nbytes for entry in self._registry.capture().large)
        gradient_bytes = sum(tensors.local(unit.param).nbytes for unit in self._backed_up if unit.param.requires_grad)
        replica_bytes = size(self._replica_held)
        turn_bytes = (
            2 * large_bytes + backup_bytes + (backup_bytes + replica_bytes if policy & Policy.UNDO else gradient_bytes)
        )
        snapshot_bytes, holders = (
            3 * max(snapshot.size() for snapshot in self._snapshot_store.snapshots),
            self._replicator.holders,
        )
        turn_bytes += snapshot_bytes * (1 + holders) + (turn_bytes // holders if holders else 0)
        self._reported_gap = gap = self._whole_gap()
        settled = bool(policy & Policy.SETTLED)
        self._control.send(m.Protection(replica_bytes, backup_bytes + large_bytes, 2 * turn_bytes, settled, gap))

    def report_if_changed(self) -> None:
        if bool(self._whole_gap()) != bool(self._reported_gap):
            self.report()

    def _whole_gap(self) -> str:
        if self._replicator.gap and not self._gap:
            return f"{self._replicator.gap}; state with no replica is not protected against the loss of its node"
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
        snapshot, frames = self._snapshot_store.snapshots[index], self._replay_log.frames()
        if not (self._replay_log.events and self._replay_log.events[-1] is event):
            frames.append(frame(encode(event)))
        written, kept = self._written.pop(index, []), 0
        while kept < min(len(written), len(frames)) and written[kept] is frames[kept]:
            kept += 1
        offset, fresh = sum(map(len, frames[:kept])), b"".join(frames[kept:])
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
        slot, entries = self._snapshot_store.slots[index], self._registry.entries(units) + loose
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

        self._backing_up = threading.Thread(target=copy, name="samestep-backup", daemon=True)
        self._backing_up.start()
