"""What the process that leads a save or a load asks of each node, and what it gets back."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct

from samestep._protocol.cluster import holder_of
from samestep._protocol.messages import Load, Save
from samestep._protocol.points import Holdings, Spans
from samestep._snapshots.backups.remote import SnapshotClient
from samestep._snapshots.checkpoints.chunks import Tick
from samestep._snapshots.checkpoints.folder import CheckpointManifest, SharedState, StoredTensor

T = TypeVar("T")

_RANKS_AT_ONCE = 4


class PartMessage(Struct, tag=True):
    pass


class Survey(PartMessage):
    """Asks which units the group's ranks leave to their replicas."""

    request: Save


class Surveyed(PartMessage):
    units: list[tuple[Spans, dict[str, bool]]]  # for each set: whether a unit's optimizer state is shared too


class SharedUnit(Struct, array_like=True):
    name: str
    with_state: bool
    writer: int | None  # a rank; None for the one that has staged it


class WritePart(PartMessage):
    request: Save
    draft: str
    mark: str  # a file that a node sees only if it shares the directory
    shared: list[tuple[Spans, list[SharedUnit]]]


class WrittenRank(Struct):
    """Where a rank's tensors are in the draft."""

    rank: int
    file: str
    fingerprint: tuple[int, str]
    image: StoredTensor
    tensors: list[StoredTensor]
    shared: list[tuple[Spans, SharedState]]  # its share
    buffers: list[StoredTensor]  # small ones, for other tools; we load them from the image
    aliases: dict[str, str]


class PartWritten(PartMessage):
    ranks: list[WrittenRank]


class ReadPart(PartMessage):
    request: Load
    place: int
    name: str
    manifest: CheckpointManifest


class PartRead(PartMessage):
    holdings: list[Holdings]
    refusal: str = ""  # why the checkpoint can't be used


PartOrder = Survey | WritePart | ReadPart
PartResult = Surveyed | PartWritten | PartRead


@dataclass(frozen=True)
class PartContext:
    """What a process needs to do any group's part."""

    workers: int
    secret: str
    places: tuple[str, ...]
    tick: Tick

    def holder_of(self, request: Save | Load, rank: int) -> int | None:
        return holder_of(rank, self.workers, request.stripes[rank // self.workers])

    def ranks_of(self, group: int) -> range:
        return range(group * self.workers, (group + 1) * self.workers)

    def connect(self, request: Save | Load, group: int) -> "closing[SnapshotClient]":
        return closing(SnapshotClient(request.store_addresses[group], self.secret, request.generation))

    def for_each_rank(self, group: int, work: Callable[[int], T]) -> list[T]:
        """Starts the ranks in their order. It returns or raises only once no thread is at work."""
        with ThreadPoolExecutor(_RANKS_AT_ONCE) as pool:
            return list(pool.map(work, self.ranks_of(group)))
