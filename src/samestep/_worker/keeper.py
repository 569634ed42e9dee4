"""Keeps this rank's vault up to date: a mark at every point, and a shadow of what has no twin."""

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
from samestep._state import slots, tensors
from samestep._state.bulk import Entry, Unit
from samestep._state.registry import Own, Registry
from samestep._vault.files import frame
from samestep._vault.trail import Advanced, Called, Trail, encode
from samestep._vault.vault import SNAPSHOT_MARK, SNAPSHOT_SLOT, SPILL_SLOT, MarkLabel, mark_index, slot_index
from samestep._worker.member import Member

Needs = tuple[tuple[int, Point], ...]
_LEAST_SHARE_FOR_TWINS = 0.1
_NEVER_MET: Needs = ((SPILL_SLOT, Point(-1, Phase.RETURN)),)
_NO_ROOM = (MemoryError, OSError)
_UNPROTECTED = "state with no twin is not protected, so the loss of a worker falls back to the last checkpoint"


class Keeper:
    def __init__(self, member: Member, registry: Registry, trail: Trail) -> None:
        self._vault, self._progress, self._control = member.vault, member.progress, member.control
        self._mirror, self._seating, self._registry, self._trail = member.mirror, member.seating, registry, trail
        self._written: dict[int, list[bytes]] = {}
        self._shadowing: threading.Thread | None = None
        self._entry_needs: Needs = ()
        self._return_label: MarkLabel | None = None
        self._split_for: tuple[Any, bool] = (None, False)
        self._gap = self._reported_gap = ""
        self._stream: torch.Stream | None = None

    def _split(self) -> None:
        units, trusted = self._registry.units, self._progress.trusts_twins
        if self._split_for[0] is not units or self._split_for[1] != trusted:
            self._split_for = units, trusted
            # Where twins share only a few biases and norms, a shadow of those too is cheap and outlives both twins.
            sizes = {name: tensors.local(unit.param).nbytes for name, unit in units.items()}
            shared = sum(sizes[name] for name, unit in units.items() if self._counts(unit.replicas))
            uses_twins = trusted and shared >= _LEAST_SHARE_FOR_TWINS * sum(sizes.values())
            self._twin_held = [unit for unit in units.values() if uses_twins and self._counts(unit.twins)]
            self._shadowed = [unit for unit in units.values() if not (uses_twins and self._counts(unit.twins))]
            self._twin_sets = tuple(dict.fromkeys(unit.twins for unit in self._twin_held))
            self._twin_units = msgspec.msgpack.encode(
                [
                    [(u.name, bool(u.optimizers)) for u in self._twin_held if u.twins == ranks]
                    for ranks in self._twin_sets
                ]
            )

    def _counts(self, twins: tuple[int, ...]) -> bool:
        """In a job of several nodes, twins on one node are one copy."""
        size = self._seating.node_size
        if size == self._seating.world_size:
            return bool(twins)
        return any(twin // size != self._seating.rank // size for twin in twins)

    @property
    def shadowed(self) -> list[Unit]:
        self._split()
        return self._shadowed

    def _loose(self, own: Own) -> list[Entry]:
        pending = self._progress.counters.gradients_pending
        return own.large + (self._registry.gradients(self._registry.units.values()) if pending else [])

    def enter(self, point: Point, event: Called, own: Own, whole: bool, is_resumed: bool) -> None:
        """With `whole`, every tensor is copied before the call begins, so that it can be undone."""
        self.finish_shadow()
        turn = self._progress.counters.turn
        index = slot_index(Phase.ENTRY, turn)
        units = list(self._registry.units.values()) if whole else self.shadowed
        loose = self._loose(own)
        self._entry_needs = ((index, point),) if self.shadowed or loose else ()
        label = self._vault.slots[index].label() if is_resumed else None
        # What a replacement has just been restored from stays: a second loss could find it half rewritten.
        if not (label and label.point == point and (label.whole_after is not None or not whole)):
            if not units and not loose:
                self._vault.slots[index].clear()
                self._gap = ""
            elif whole or loose:
                self._write_slot(index, units, loose, point)
            else:
                self._shadow_in_background(index, units, point)
        if not (is_resumed and self._vault.find_mark(point)):
            self._write_mark(
                mark_index(Phase.ENTRY, turn), event, self._label((point,), event.function, self._entry_needs)
            )

    def mirror_entry(self) -> None:
        self._mirror.offer_mark(mark_index(Phase.ENTRY, self._progress.counters.turn))

    def secure_commit(self) -> None:
        """A step commits only once other nodes hold what would be lost with this one."""
        self._mirror.secure(mark_index(Phase.COMMIT, self._progress.counters.turn))

    def commit(self, event: Called, own: Own, at_end: bool, weights_changed: bool) -> None:
        """Before the vote: with this, a replacement can finish the call even if this worker never does."""
        self.finish_shadow()
        call, turn = self._progress.at.call, self._progress.counters.turn
        point, index = Point(call, Phase.COMMIT), slot_index(Phase.COMMIT, turn)
        units = self.shadowed if weights_changed else []
        if not at_end:
            loose = own.large + self._registry.gradients(self.shadowed)
        elif event.moment.counters.gradients_pending:
            loose = own.large + self._registry.gradients(self._registry.units.values())
        else:
            loose = own.large
        needs = self._entry_needs if self.shadowed and not weights_changed else ()
        if units or loose:
            self._write_slot(index, units, loose, point, may_be_whole=False)
            needs = ((index, point), *needs)
        else:
            self._vault.slots[index].clear()
        points = (point, Point(call, Phase.RETURN)) if at_end else (point,)
        self._write_mark(mark_index(Phase.COMMIT, turn), event, self._label(points, event.function, needs))

    def leave(self, event: Called, own: Own, is_exact: bool) -> None:
        point = Point(self._progress.committed, Phase.RETURN)
        # A shadow is from before the update, so a replacement must start at the commit. It still uses this result.
        needs = () if is_exact and not self.shadowed and not own.large else _NEVER_MET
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

    def _write_return(self, event: Called | Advanced, label: MarkLabel) -> None:
        self._write_mark(mark_index(Phase.RETURN, label.turn), event, label)
        self._mirror.offer_mark(mark_index(Phase.RETURN, label.turn))

    def undo_shelf(self, point: Point) -> slots.Shelf | None:
        self.finish_shadow()
        slot = self._vault.slots[slot_index(Phase.ENTRY, self._progress.counters.turn)]
        label = slot.label()
        return slots.Shelf([(slot, label)]) if label and label.point == point else None

    def spill(self) -> None:
        """Leaves what twins share in the vault too, for when no twin may be left alive."""
        self._split()
        if self._twin_held and not self._vault.find_whole_slot(self._progress.committed):
            self._write_slot(SPILL_SLOT, list(self._registry.units.values()), [], self._progress.at)

    def drop_spill(self) -> None:
        self._vault.slots[SPILL_SLOT].clear()

    @contextmanager
    def stashed(self) -> Iterator[None]:
        """Puts everything back as it was when the block ends."""
        own, slot = self._registry.capture(), self._vault.slots[SPILL_SLOT]
        units = self._registry.units
        entries = self._registry.entries(units.values()) + self._loose(own)
        shelf = slots.Shelf(
            [(slot, slots.write(slot, entries, slots.extras_of(units.values()), self._progress.at, None))]
        )
        yield
        self._registry.restore_all(own.blob, shelf, units)
        slot.clear()

    def snapshot(self, event: Called, own: Own, rank: int) -> None:
        """Stages this rank's part of a checkpoint. Of a set of twins, only the first stages what they share."""
        self._split()
        point = self._progress.at
        units = self._shadowed + [unit for unit in self._twin_held if unit.twins[0] == rank]
        is_staged = self._write_slot(SNAPSHOT_SLOT, units, self._loose(own), point, is_needed=False)
        self._written.pop(SNAPSHOT_MARK, None)
        self._write_mark(SNAPSHOT_MARK, event, self._label((point,), event.function, ((SNAPSHOT_SLOT, point),)))
        self._control.send(m.Snapshotted(point if is_staged else None, self._progress.committed_steps))

    def finish_shadow(self) -> None:
        if self._shadowing:
            self._shadowing.join()
            self._shadowing = None

    def report(self) -> None:
        def size(units: list[Unit]) -> int:
            return sum(tensors.local(entry.tensor).nbytes for entry in self._registry.entries(units))

        self._split()
        policy, shadow_bytes = self._progress.policy, size(self._shadowed)
        large_bytes = sum(entry.tensor.nbytes for entry in self._registry.capture().large)
        gradient_bytes = sum(tensors.local(unit.param).nbytes for unit in self._shadowed if unit.param.requires_grad)
        twin_bytes = size(self._twin_held)
        turn_bytes = (
            2 * large_bytes + shadow_bytes + (shadow_bytes + twin_bytes if policy & Policy.UNDO else gradient_bytes)
        )
        mark_bytes, holders = 3 * max(mark.size() for mark in self._vault.marks), self._mirror.holders
        turn_bytes += mark_bytes * (1 + holders) + (turn_bytes // holders if holders else 0)
        self._reported_gap = gap = self._whole_gap()
        settled = bool(policy & Policy.SETTLED)
        self._control.send(m.Protection(twin_bytes, shadow_bytes + large_bytes, 2 * turn_bytes, settled, gap))

    def report_if_changed(self) -> None:
        if bool(self._whole_gap()) != bool(self._reported_gap):
            self.report()

    def _whole_gap(self) -> str:
        if self._mirror.gap and not self._gap:
            return f"{self._mirror.gap}; state with no twin is not protected against the loss of its node"
        return self._gap

    def _label(self, points: tuple[Point, ...], function: str, needs: Needs) -> MarkLabel:
        progress = self._progress
        self._split()
        turn = progress.counters.turn if points[0].call > progress.committed else 1 - progress.counters.turn
        steps = progress.committed_steps
        return MarkLabel(
            points, function, progress.committed, steps, progress.policy, turn, needs, self._twin_sets, self._twin_units
        )

    def _write_mark(self, index: int, event: Called | Advanced, label: MarkLabel) -> None:
        mark, frames = self._vault.marks[index], self._trail.frames()
        if not (self._trail.events and self._trail.events[-1] is event):
            frames.append(frame(encode(event)))
        written, kept = self._written.pop(index, []), 0
        while kept < min(len(written), len(frames)) and written[kept] is frames[kept]:
            kept += 1
        offset, fresh = sum(map(len, frames[:kept])), b"".join(frames[kept:])
        try:
            mark.unseal()
            mark.seal(label, offset + len(fresh), fresh)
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
        slot, entries = self._vault.slots[index], self._registry.entries(units) + loose
        is_whole = may_be_whole and len(units) == len(self._registry.units)
        versions = self._registry.versions()
        try:
            label = slots.write(
                slot, entries, slots.extras_of(units), point, self._progress.committed if is_whole else None
            )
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
        if self._twin_sets and not self._shadowed and needed_bytes and self._progress.trusts_twins:
            lost = "a step that changes weights early can't be undone"
        else:
            lost = _UNPROTECTED
        self._gap = f"there is too little memory for a shadow of {name_bytes(needed_bytes)} ({error}); {lost}"

    def _shadow_in_background(self, index: int, units: list[Unit], point: Point) -> None:
        """Weights and optimizer state stand still through forward and backward."""
        versions = self._registry.versions()
        if accelerator.is_in_use():
            self._stream = self._stream or torch.Stream(accelerator.device())
            self._stream.wait_stream(accelerator.current_stream())
        self._vault.slots[index].unseal()

        def copy() -> None:
            try:
                accelerator.use_in_this_thread(self._stream)
                if self._registry.versions() == versions:
                    self._write_slot(index, units, [], point)
                    self._mirror.offer_slot(index, point)
            except Exception as error:  # no one joins this thread for its result, so the job must be told
                self._gap = f"the copy of a shadow failed ({name_error(error)}); {_UNPROTECTED}"

        self._shadowing = threading.Thread(target=copy, name="samestep-shadow", daemon=True)
        self._shadowing.start()
