"""Passes what torch worked out in a rank's set-up and first steps to the rank's later processes."""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import msgspec
import torch
import xxhash

from samestep._compat.compile_cache import Artifact, artifacts_in_use, write_artifacts
from samestep._compat.sharding import ShardingCache
from samestep._import_hooks import after_import
from samestep._snapshots.replay_log import RecordedResult, encode, read_setup_log
from samestep._snapshots.store import SnapshotStore

MOST_COMPILED_BYTES = 128 << 20  # before compression
# Checkpoints store this signature. A run that resumes on another build of torch passes those entries by.
_SIGNATURE = f"caches of torch {torch.__version__} {torch.version.git_version}"

current: "TorchCaches | None" = None  # once the driver has started


class _CacheEntries(msgspec.Struct):
    shardings: dict[bytes, bytes]
    compiled: list[Artifact]


class TorchCaches:
    """DTensor's sharding decisions, and torch.compile's graphs and autotuned choices.

    They are kept for each rank, since ranks differ in their shards, their pipeline stages and what their autotuners
    measured. They hold pickles. So they are in the set-up log, which reaches only the job's own nodes and checkpoints.
    """

    def __init__(self, snapshot_store: SnapshotStore, unguarded: Callable[[], AbstractContextManager[None]]) -> None:
        self._unguarded = unguarded  # a replacement's changes to files would otherwise be held back
        self._snapshot_store = snapshot_store
        self._shardings = ShardingCache()
        self._unwritten: list[Artifact] = []
        self._stored: set[tuple[str, int]] = set()
        self._stored_bytes = 0

    def start(self, is_replacement: bool) -> None:
        """Before the script's first process group, and so before its first DTensor."""
        after_import("torch.distributed.tensor", self._shardings.install)
        if not is_replacement:
            self.begin_recording()
            return
        for entry in read_setup_log(self._snapshot_store):
            if isinstance(entry, RecordedResult) and entry.signature == _SIGNATURE and entry.outputs:
                found = msgspec.msgpack.decode(zlib.decompress(entry.outputs), type=_CacheEntries)
                self._shardings.add(found.shardings)
                self._unwritten += filter(self._admit, found.compiled)

    def write_compiled(self) -> None:
        """In a replacement, once the script's set-up has chosen the folder of the caches."""
        with self._unguarded():
            write_artifacts(self._unwritten)
        self._unwritten = []

    def begin_recording(self) -> None:
        self._shardings.begin_recording()

    def end_recording(self) -> None:
        new = _CacheEntries(self._shardings.end_recording(), list(filter(self._admit, artifacts_in_use())))
        if new.shardings or new.compiled:
            entry = RecordedResult(_SIGNATURE, zlib.compress(msgspec.msgpack.encode(new), 1))
            with suppress(OSError):  # with no memory left, a replacement works them out again
                self._snapshot_store.extend_setup_log([encode(entry)])

    def _admit(self, artifact: Artifact) -> bool:
        """Counts it as stored, if it is new and there is room."""
        identity = artifact.key, xxhash.xxh3_64_intdigest(artifact.content)
        if identity in self._stored or self._stored_bytes + len(artifact.content) > MOST_COMPILED_BYTES:
            return False
        self._stored.add(identity)
        self._stored_bytes += len(artifact.content)
        return True
