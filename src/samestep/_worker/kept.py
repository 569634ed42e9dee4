"""Small values that pass from one process of a rank to the next, even before torch is imported."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from samestep._snapshots.files import frame
from samestep._snapshots.replay_log import RecordedResult, RecordedStep, encode, read_setup_log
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
        """A value as long as the key's last takes its place, so one that each replacement renews adds nothing."""
        body = encode(RecordedResult(_PREFIX + key, value))
        with self._lock:
            store = self._open()
            entries = read_setup_log(store)
            bodies = store.setup_log()
            earlier = [index for index, entry in enumerate(entries) if _key_of(entry) == key]
            if earlier and len(bodies[earlier[-1]]) == len(body):
                offset = sum(len(frame(before)) for before in bodies[: earlier[-1]])
                store.setup_log_file.write(frame(body), offset)
            else:
                store.extend_setup_log([body])

    @contextmanager
    def outlasting_clear(self) -> Iterator[None]:
        """For a block that empties the snapshot store."""
        values = self._read()
        yield
        for key, value in values.items():
            self.put(key, value)


def _key_of(entry: RecordedResult | RecordedStep) -> str | None:
    if isinstance(entry, RecordedResult) and entry.signature.startswith(_PREFIX):
        return entry.signature.removeprefix(_PREFIX)
    return None
