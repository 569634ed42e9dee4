"""One rank's snapshot store: memory files that the agent keeps open, so that they outlive the worker.

- The **set-up log** grows during set-up and the first steps. It has what a replacement needs to run them alone.
- A **snapshot** has the rank's own state and its replay log, up to one point in the script.
- A **slot** describes large tensors: a backup, an undo copy, gradients. It lists the chunks that hold their bytes.
- An **arena** holds chunks. The *local* one has this rank's. The *held* one has those of a rank on another node, for
  which this rank is the *holder*.

Snapshots and slots come in pairs that are written alternately, so the old one stays valid until the new one is
complete. The labels are also stored in checkpoints: add fields with defaults, and never change or drop one.
"""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct, field, structs

from samestep._linux import memfd_create
from samestep._protocol.points import Holdings, Phase, Point, Resumable, to_spans
from samestep._snapshots.files import File, MemoryFile, SealedFile, frame, read, unframe

CALL_SNAPSHOTS = range(6)  # of the last two calls' entries, commits and returns
PERIODIC_SNAPSHOTS = range(6, 8)  # for --backup-every
CHECKPOINT_SNAPSHOT = 8
_SNAPSHOTS = 9

LOOSE_SLOTS = range(4)  # for large tensors that belong to no parameter, such as buffers
BACKUP_SLOTS = range(4, 8)  # for parameters with no replica, their optimizer state and their gradients
PERIODIC_SLOTS = range(8, 10)
PERIODIC_LOOSE_SLOTS = range(10, 12)
STRIPE_SLOTS = range(12)  # those above, whose labels the other nodes of the stripe keep too
PERIODIC_LOCAL_SLOT = 12
UNDO_SLOT = 13
SPILL_SLOT = 14
CHECKPOINT_SLOT = 15
_SLOTS = 16

FILES = 4 + _SNAPSHOTS + _SLOTS


class TensorRecord(Struct, array_like=True, gc=False):
    """Describes one tensor in a slot."""

    name: str
    unit: str  # the parameter that it belongs to, or "" for the rank's other state
    dtype: str
    shape: tuple[int, ...]
    on_device: bool
    shard: tuple[tuple[int, ...], tuple[int, ...]] | None  # of a DTensor: the whole shape, and this piece's offset
    nbytes: int
    offset: int = 0  # in the slot's chunks, taken one after the other
    checksum: int = 0  # only in a checkpoint


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """A run of a slot's bytes. Slots that have the same run share it."""

    nbytes: int
    checksum: int
    local: int | None = None  # its offset in the rank's own arena
    held: int | None = None  # its offset in the holder's


class SlotLabel(Struct):
    """What a slot holds."""

    point: Point
    after: int  # the last call that had committed
    records: list[TensorRecord]
    extras: dict[str, bytes]  # by parameter: the optimizer state that is not a tensor
    chunks: list[Chunk]
    epoch: int | None = None  # of the holder's arena, if the chunks are there
    is_whole: bool = False  # it holds the replicas' tensors too
    has_only_weights: bool = False  # and no optimizer state
    is_partial: bool = False  # the rest of this backup is still being written
    updated: list[str] = []  # from a checkpoint of a commit: the parameters that have had that commit's update

    @property
    def is_local(self) -> bool:
        return all(chunk.local is not None for chunk in self.chunks)

    @property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunk in self.chunks)


class SnapshotLabel(Struct):
    """Where in the script a snapshot was taken, and which slots go with it."""

    points: tuple[Point, ...]  # two when a call commits at its end
    function: str
    committed: int
    steps: int
    policy: int
    turn: int  # which file of each pair it uses: 0 or 1
    slots: tuple[tuple[int, Point], ...]  # the slots that it needs, in order of precedence
    replica_sets: tuple[tuple[int, ...], ...] = field(name="twin_sets")
    # Encoded once: for each set, its units as (name, whether this rank has its optimizer state).
    replica_units: bytes = field(name="twin_units")
    replica_checksum: int | None = None  # of those units, if no vote has compared them yet


class Sources(NamedTuple):
    """The slots to restore a snapshot from."""

    newer: SlotLabel | None  # it has parameters from after the snapshot's update, which take precedence
    own: list[SlotLabel]

    @property
    def labels(self) -> list[SlotLabel]:
        return [self.newer, *self.own] if self.newer else self.own

    @property
    def updated_units(self) -> set[str]:
        """For a commit's snapshot: the units that have already had that commit's update."""
        names = {name for label in self.own for name in label.updated}
        return names.union(record.unit for record in (self.newer.records if self.newer else ()))

    @property
    def epoch(self) -> int | None:
        """Of the holder's arena, if that is needed."""
        return min((label.epoch or 0 for label in self.labels if not label.is_local), default=None)


def snapshot_index(phase: Phase, turn: int) -> int:
    return 2 * (phase - Phase.ENTRY) + turn


def loose_index(phase: Phase, turn: int) -> int:
    return LOOSE_SLOTS[snapshot_index(phase, turn)]


def backup_index(phase: Phase, turn: int) -> int:
    return BACKUP_SLOTS[snapshot_index(phase, turn)]


def find_sources(snapshot: SnapshotLabel, slots: Sequence[SlotLabel | None]) -> Sources | None:
    """None if a slot that the snapshot needs is gone, and no newer one can take its place."""
    found = {index: label for index, point in snapshot.slots if (label := slots[index]) and label.point == point}
    needed = {index for index, _ in snapshot.slots}
    newer = _find_newer(snapshot, slots) if _needs_backup(snapshot) else None
    if newer and not newer.is_partial:
        needed.difference_update(BACKUP_SLOTS)
    if not all(index in found and not found[index].is_partial for index in needed):
        return None
    return Sources(newer, [label for index, label in found.items() if index in needed])


def find_loose_sources(snapshot: SnapshotLabel, slots: Sequence[SlotLabel | None]) -> Sources | None:
    """For a rank whose units come from its live worker."""
    others = tuple(need for need in snapshot.slots if need[0] not in BACKUP_SLOTS)
    return find_sources(structs.replace(snapshot, slots=others), slots)


def _needs_backup(snapshot: SnapshotLabel) -> bool:
    return any(index in BACKUP_SLOTS for index, _ in snapshot.slots)


def _find_newer(snapshot: SnapshotLabel, slots: Sequence[SlotLabel | None]) -> SlotLabel | None:
    """A spill comes first, since it needs no other node."""
    point = snapshot.points[0]
    for index in (SPILL_SLOT, backup_index(Phase.ENTRY, 1 - snapshot.turn)):
        label = slots[index]
        if label and (label.point == point if point.phase == Phase.ENTRY else label.after == point.call):
            return label
    return None


class SnapshotStore:
    """The files of one rank, which may be on this node or on another. It keeps no state outside them."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = tuple(files)
        self.setup_log_file, self.local_arena, self.held_arena, epoch_file, *rest = files
        # The generation in which the held arena was first used. It tells this arena from one that was lost.
        self.held_epoch = SealedFile(epoch_file, int)
        self.snapshots = [SealedFile(file, SnapshotLabel) for file in rest[:_SNAPSHOTS]]
        self.slots = [SealedFile(file, SlotLabel) for file in rest[_SNAPSHOTS:]]

    @classmethod
    def create(cls, rank: int) -> "SnapshotStore":
        # Anonymous files: the kernel frees them with their last holder, however the job ends.
        return cls([MemoryFile(memfd_create(f"samestep-rank{rank}")) for _ in range(FILES)])

    @classmethod
    def open(cls, paths: Sequence[str]) -> "SnapshotStore":
        return cls([MemoryFile(os.open(path, os.O_RDWR)) for path in paths])

    def paths(self) -> tuple[str, ...]:
        return tuple(f"/proc/{os.getpid()}/fd/{file.fd}" for file in self.files if isinstance(file, MemoryFile))

    def clear(self) -> None:
        for file in self.files:
            file.truncate(0)

    def setup_log(self) -> list[bytes]:
        return list(unframe(read(self.setup_log_file, self.setup_log_file.size())))

    def extend_setup_log(self, bodies: Sequence[bytes]) -> None:
        end = sum(len(frame(body)) for body in self.setup_log())  # not the file's end: that may be torn
        self.setup_log_file.truncate(end)
        self.setup_log_file.write(b"".join(map(frame, bodies)), end)

    def slot_labels(self) -> list[SlotLabel | None]:
        return [slot.label() for slot in self.slots]

    def find_snapshot(self, point: Point) -> tuple[SealedFile[SnapshotLabel], SnapshotLabel] | None:
        for snapshot in self.snapshots[: len(CALL_SNAPSHOTS)]:
            label = snapshot.label()
            if label is not None and point in label.points:
                return snapshot, label
        return None

    def find_whole_slot(self, after_call: int) -> SlotLabel | None:
        """The slot that also has the replicated tensors, as they stood after that call."""
        return next((label for label in _whole(self.slot_labels()) if label.after == after_call), None)

    def holdings(self) -> Holdings:
        """What a replacement could resume from. A snapshot counts only if the slots that it needs are complete."""
        slots = self.slot_labels()
        snapshots = [label for snapshot in self.snapshots[: len(CALL_SNAPSHOTS)] if (label := snapshot.label())]
        if not snapshots:
            return Holdings(held_epoch=self.held_epoch.label())
        newest = max(snapshots, key=lambda label: (label.committed, -label.points[0].call))
        return Holdings(
            committed=newest.committed,
            steps=newest.steps,
            policy=max(snapshots, key=lambda label: label.points[0]).policy,
            points=_resumable((label, find_sources(label, slots)) for label in snapshots),
            whole_after=tuple(label.after for label in _whole(slots)),
            held_epoch=self.held_epoch.label(),
            with_live_units=_resumable(
                (label, find_loose_sources(label, slots)) for label in snapshots if _needs_backup(label)
            ),
        )


def _resumable(snapshots: Iterable[tuple[SnapshotLabel, Sources | None]]) -> tuple[Resumable, ...]:
    return tuple(
        Resumable(point, label.steps, label.function, tuple(map(to_spans, label.replica_sets)), sources.epoch)
        for label, sources in snapshots
        if sources
        for point in label.points
    )


def _whole(slots: Sequence[SlotLabel | None]) -> list[SlotLabel]:
    return [label for label in slots[:CHECKPOINT_SLOT] if label and label.is_whole and label.is_local]
