"""One rank's snapshot store: memory files that the agent keeps open, so that they outlive the worker.

- The **set-up log** grows during set-up and the first steps. It has what a replacement needs to run them alone.
- A **snapshot** has the rank's own state and its replay log, up to one point in the script.
- A **slot** holds large tensors: a backup, an undo copy, gradients.

Snapshots and slots come in pairs that are written alternately, so the old one stays valid until the new one is
complete. The labels are also stored in checkpoints: add fields with defaults, and never change or drop one.
"""

import os
from collections.abc import Sequence

from msgspec import Struct, field

from samestep._linux import memfd_create
from samestep._protocol.points import Holdings, Phase, Point, Resumable, to_spans
from samestep._snapshots.files import File, MemoryFile, SealedFile, frame, read, unframe

CHECKPOINT_SNAPSHOT = 6
SPILL_SLOT = 4
CHECKPOINT_SLOT = 5
_SNAPSHOTS = 7
_SLOTS = 6
FILES = 1 + _SNAPSHOTS + _SLOTS


class TensorRecord(Struct, array_like=True):
    """Describes one tensor in a slot."""

    name: str
    unit: str  # the parameter that it belongs to, or "" for the rank's other state
    dtype: str
    shape: tuple[int, ...]
    on_device: bool
    shard: tuple[tuple[int, ...], tuple[int, ...]] | None  # of a DTensor: the whole shape, and this piece's offset
    nbytes: int
    offset: int = 0
    checksum: int = 0


class SlotLabel(Struct):
    """What a slot holds."""

    point: Point
    whole_after: int | None  # it holds the replicas' tensors too, as they stood after this call
    records: list[TensorRecord]
    extras: dict[str, bytes]  # by parameter: the optimizer state that is not a tensor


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


def snapshot_index(phase: Phase, turn: int) -> int:
    return 2 * (phase - Phase.ENTRY) + turn


def slot_index(phase: Phase, turn: int) -> int:
    return (0 if phase == Phase.ENTRY else 2) + turn


class SnapshotStore:
    """The files of one rank, which may be on this node or on another. It keeps no state outside them."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = tuple(files)
        self.setup_log_file = files[0]
        self.snapshots = [SealedFile(file, SnapshotLabel) for file in files[1 : 1 + _SNAPSHOTS]]
        self.slots = [SealedFile(file, SlotLabel) for file in files[1 + _SNAPSHOTS :]]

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

    def find_snapshot(self, point: Point) -> tuple[SealedFile[SnapshotLabel], SnapshotLabel] | None:
        for snapshot in self.snapshots[:CHECKPOINT_SNAPSHOT]:
            label = snapshot.label()
            if label is not None and point in label.points:
                return snapshot, label
        return None

    def find_whole_slot(self, after_call: int) -> tuple[SealedFile[SlotLabel], SlotLabel] | None:
        """The slot that also has the replicated tensors, as they stood after that call."""
        for slot in self.slots[:CHECKPOINT_SLOT]:
            label = slot.label()
            if label is not None and label.whole_after == after_call:
                return slot, label
        return None

    def holdings(self) -> Holdings:
        """What a replacement could resume from. A snapshot counts only if the slots that it needs are complete."""
        slots = [slot.label() for slot in self.slots[:CHECKPOINT_SLOT]]
        filled = {(index, label.point) for index, label in enumerate(slots) if label}
        snapshots = [label for snapshot in self.snapshots[:CHECKPOINT_SNAPSHOT] if (label := snapshot.label())]
        if not snapshots:
            return Holdings()
        newest = max(snapshots, key=lambda label: (label.committed, -label.points[0].call))
        return Holdings(
            committed=newest.committed,
            steps=newest.steps,
            policy=max(snapshots, key=lambda label: label.points[0]).policy,
            points=tuple(
                Resumable(point, label.steps, label.function, tuple(map(to_spans, label.replica_sets)))
                for label in snapshots
                if filled.issuperset(label.slots)
                for point in label.points
            ),
            whole_after=tuple(label.whole_after for label in slots if label and label.whole_after is not None),
        )
