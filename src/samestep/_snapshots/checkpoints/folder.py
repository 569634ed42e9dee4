"""What a checkpoint's folder holds beside `torch.distributed.checkpoint`'s metadata: the records that we load from."""

import msgspec

from samestep._protocol.exactness import ExactnessRecord
from samestep._protocol.points import Spans
from samestep._snapshots.checkpoints.directory import MANIFEST, CheckpointDirectory
from samestep._snapshots.store import SnapshotLabel, TensorRecord
from samestep._text import decode

FORMAT_VERSION = 2
METADATA = ".metadata"


class UnusableCheckpoint(Exception):
    """Says why a checkpoint can't be loaded."""


class Extent(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Where one `torch.save` of a tensor lies."""

    file: str
    offset: int
    length: int
    checksum: int | None  # xxh3; None if only the whole file has one


class CheckpointManifest(msgspec.Struct):
    """Lists a checkpoint's files. It is written last."""

    format: int
    step: int
    world_size: int
    files: dict[str, tuple[int, str]]  # size and xxh3 checksum
    # These let a node read its own part without the metadata. A checkpoint that one process wrote has neither.
    images: list[list[Extent]] = []  # by rank: its RankImage
    shared: list[tuple[Spans, list[Extent]]] = []  # for each set of replicas: its SharedState
    exactness: ExactnessRecord = ExactnessRecord()  # as far as it was known when this was written


class StoredTensor(msgspec.Struct, array_like=True):
    """A tensor of a rank. It has its chunks in row-major order, or else its key and offsets in the metadata."""

    record: TensorRecord
    key: str = ""
    offsets: tuple[int, ...] = ()
    chunks: list[Extent] = []


class StoredUnit(msgspec.Struct, array_like=True):
    """A parameter, and then its optimizer state."""

    tensors: list[StoredTensor]
    extras: bytes


SharedState = dict[str, StoredUnit]


class RankImage(msgspec.Struct):
    """All that one rank's replacement needs beside the SharedState of its replicas. It is stored under `rank_key`."""

    setup_log: list[bytes] = msgspec.field(name="prologue")
    snapshot: bytes = msgspec.field(name="mark")
    label: SnapshotLabel
    tensors: list[StoredTensor]
    extras: dict[str, bytes]
    updated: list[str] = []  # if the snapshot is of a commit: the units that have already had its update


def rank_key(rank: int) -> str:
    return f"samestep.rank{rank}"


def replicated_units(label: SnapshotLabel) -> list[tuple[tuple[int, ...], dict[str, bool]]]:
    """For each set of replicas: its units, and whether this rank has their optimizer state."""
    return list(zip(label.replica_sets, map(dict, msgspec.msgpack.decode(label.replica_units)), strict=True))


def read_manifest(directory: CheckpointDirectory, name: str) -> CheckpointManifest:
    try:
        return msgspec.json.decode(decode(directory.read(f"{name}/{MANIFEST}")), type=CheckpointManifest)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        raise UnusableCheckpoint(f"its {MANIFEST} is missing or corrupt") from None


def check_sizes(directory: CheckpointDirectory, name: str, manifest: CheckpointManifest) -> None:
    sizes = directory.sizes(name)
    for file, (size, _) in manifest.files.items():
        if file not in sizes:
            raise UnusableCheckpoint(f"{file} is missing")
        if sizes[file] < size:
            raise UnusableCheckpoint(f"{file} is cut short ({sizes[file]} of {size} bytes)")
        if sizes[file] > size:
            raise UnusableCheckpoint(f"{file} is corrupt")
