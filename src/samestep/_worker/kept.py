"""Small values that pass from one process of a rank to the next, even before torch is imported."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from samestep._snapshots.replay_log import RecordedResult, encode, read_setup_log
from samestep._snapshots.store import SnapshotStore

_PREFIX = "kept:"  # checkpoints store it


class KeptValues:
    """They are in the set-up log, which other nodes and checkpoints get too. A later value takes a key over."""

    def __init__(self, store_paths: Sequence[str], is_first: bool) -> None:
        self._store_paths = store_paths
        self._is_stale = is_first  # the store may still hold an attempt that was given up
        self._lock = threading.RLock()

    def _open(self) -> SnapshotStore:
        store = SnapshotStore.open(self._store_paths)
        if self._is_stale:
            store.setup_log_file.truncate(0)
            self._is_stale = False
        return store

    def _read(self) -> dict[str, bytes]:
        with self._lock:
            return {
                entry.signature.removeprefix(_PREFIX): entry.outputs
                for entry in read_setup_log(self._open())
                if isinstance(entry, RecordedResult) and entry.signature.startswith(_PREFIX) and entry.outputs
            }

    def get(self, key: str) -> bytes | None:
        return self._read().get(key)

    def put(self, key: str, value: bytes) -> None:
        with self._lock:
            self._open().extend_setup_log([encode(RecordedResult(_PREFIX + key, value))])

    @contextmanager
    def outlasting_clear(self) -> Iterator[None]:
        """For a block that empties the snapshot store."""
        values = self._read()
        yield
        for key, value in values.items():
            self.put(key, value)
