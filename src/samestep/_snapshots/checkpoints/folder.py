"""A checkpoint's folder: `torch.distributed.checkpoint`'s files, and a manifest with their checksums."""

import logging
import os
import shutil
from pathlib import Path

import msgspec
import xxhash

from samestep._snapshots.store import SnapshotLabel, TensorRecord
from samestep._text import decode

_log = logging.getLogger(__name__)

FORMAT_VERSION = 2
MANIFEST = "samestep.json"
KEPT = 2


class UnusableCheckpoint(Exception):
    """Says why a checkpoint can't be loaded."""


class CheckpointManifest(msgspec.Struct):
    """Lists a checkpoint's files. It is written last."""

    format: int
    step: int
    world_size: int
    files: dict[str, tuple[int, str]]  # size and xxh3 checksum


class StoredTensor(msgspec.Struct, array_like=True):
    """A tensor of a rank, and its key and offsets in the checkpoint."""

    record: TensorRecord
    key: str
    offsets: tuple[int, ...]


class RankImage(msgspec.Struct):
    """All that one rank's replacement needs, stored as bytes under `rank_key`."""

    setup_log: list[bytes] = msgspec.field(name="prologue")
    snapshot: bytes = msgspec.field(name="mark")
    label: SnapshotLabel
    tensors: list[StoredTensor]
    extras: dict[str, bytes]


def rank_key(rank: int) -> str:
    return f"samestep.rank{rank}"


def newest_first(root: Path) -> list[Path]:
    return sorted(root.glob("step-*"), reverse=True)


def _fingerprint(path: Path) -> tuple[int, str]:
    checksum = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(8 << 20):
            checksum.update(chunk)
    return path.stat().st_size, checksum.hexdigest()


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def new_draft(staging: Path) -> Path:
    """An empty folder to write a checkpoint in. It fails once a later coordinator has removed `staging`."""
    draft = staging / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    return draft


def publish(draft: Path, root: Path, step: int, world_size: int) -> Path:
    """Makes the draft appear whole or not at all, and only then drops older ones."""
    files = {path.name: _fingerprint(path) for path in draft.iterdir()}
    (draft / MANIFEST).write_bytes(msgspec.json.encode(CheckpointManifest(FORMAT_VERSION, step, world_size, files)))
    _sync(draft / MANIFEST)
    _sync(draft)
    name = f"step-{step:09d}"
    # A second save of one step gets a name of its own, so that the first is kept until this one is complete.
    suffixes = [int(path.name.partition(".")[2] or 0) for path in root.glob(f"{name}*")]
    final = draft.rename(root / (f"{name}.{max(suffixes) + 1:03d}" if suffixes else name))
    _sync(root)
    _log.info("published the checkpoint %s", final)
    for stale in [path for path in newest_first(root) if path <= final][KEPT:]:
        shutil.rmtree(stale.rename(draft), ignore_errors=True)
    return final


def verify(folder: Path, world_size: int) -> CheckpointManifest:
    """Checks every file against the manifest. Call it before anything in the folder is unpickled."""
    try:
        manifest = msgspec.json.decode(decode((folder / MANIFEST).read_bytes()), type=CheckpointManifest)
    except (OSError, msgspec.DecodeError):
        raise UnusableCheckpoint(f"its {MANIFEST} is missing or corrupt") from None
    if manifest.format > FORMAT_VERSION:
        raise UnusableCheckpoint(f"it has format {manifest.format}, from a newer samestep; upgrade to read it")
    if manifest.world_size != world_size:
        raise UnusableCheckpoint(
            f"it has world size {manifest.world_size} and this job {world_size}; start the same number of ranks"
        )
    for name, (size, checksum) in manifest.files.items():
        if not (folder / name).is_file():
            raise UnusableCheckpoint(f"{name} is missing")
        found_size, found_checksum = _fingerprint(folder / name)
        if found_size < size:
            raise UnusableCheckpoint(f"{name} is cut short ({found_size} of {size} bytes)")
        if found_checksum != checksum:
            raise UnusableCheckpoint(f"{name} is corrupt")
    return manifest
