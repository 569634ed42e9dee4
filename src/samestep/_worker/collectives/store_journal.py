"""What one rank has written to the job's store, so that it can write it again to a new one.

A counter gets each rank's own sum again. Of several values for one key the latest wins, and a value that the script
has written to the new store wins over all.
"""

import threading
import time
from collections import OrderedDict
from typing import Any

import msgspec

KEPT_BYTES = 16 << 20
CARRIED_BYTES = 32 << 10  # they are in every snapshot
_ENTRY_BYTES = 16


class StoreWrite(msgspec.Struct, array_like=True, frozen=True):
    """Checkpoints hold it."""

    time_ns: int
    value: bytes | None = None  # None if the key was deleted, or only added to
    added: int | None = None

    def size(self, key: str) -> int:
        return len(key) + len(self.value or b"") + _ENTRY_BYTES


class StoreJournal:
    def __init__(self) -> None:
        # Oldest first. A plain dict would take ever longer to find its first key, once it is full.
        self.writes: OrderedDict[str, StoreWrite] = OrderedDict()
        self._bytes = 0
        self._encoded: bytes | None = b""  # None if it is out of date
        self._lock = threading.Lock()  # a snapshot must not wait for another thread's call to the store

    def note_value(self, key: str, value: bytes | None) -> None:
        self._put(key, StoreWrite(time.time_ns(), value))

    def note_added(self, key: str, amount: int) -> None:
        before = self.writes.get(key, StoreWrite(0))
        self._put(key, StoreWrite(time.time_ns(), before.value, (before.added or 0) + amount))

    def adopt(self, writes: dict[str, StoreWrite]) -> None:
        for key, write in writes.items():
            self._put(key, write)

    def _put(self, key: str, write: StoreWrite) -> None:
        with self._lock:
            self._encoded = None
            self._drop(key)
            self.writes[key] = write
            self._bytes += write.size(key)
            while self._bytes > KEPT_BYTES:
                self._drop(next(iter(self.writes)))

    def _drop(self, key: str) -> None:
        if key in self.writes:
            self._bytes -= self.writes.pop(key).size(key)

    def encode_newest(self) -> bytes:
        """As many writes as a snapshot has room for."""
        with self._lock:
            if self._encoded is None:
                self._encoded = msgspec.msgpack.encode(self._newest())
            return self._encoded

    def _newest(self) -> dict[str, StoreWrite]:
        kept = []
        room = CARRIED_BYTES
        for key, write in reversed(self.writes.items()):
            if write.size(key) <= CARRIED_BYTES:
                room -= write.size(key)
                if room < 0:
                    break
                kept.append((key, write))
        return dict(reversed(kept))


def write_again(store: Any, writes: dict[str, StoreWrite]) -> None:
    for key, write in writes.items():
        earlier = _claim(store, key, write)
        expected = earlier.value if earlier and earlier.value else b""
        if earlier and write.value is not None:
            store.compare_set(key, expected, write.value)
        elif earlier and write.added is None and store.check([key]) and store.get(key) == expected:
            store.delete_key(key)
        if write.added is not None:
            store.add(key, write.added)


def set_in_replay(store: Any, key: str, value: bytes) -> None:
    """A replacement repeats an old write, which must not undo what a peer has written again."""
    stamp = store.compare_set(_stamp_key(key), b"", msgspec.msgpack.encode(StoreWrite(0, value)))
    if not msgspec.msgpack.decode(stamp, type=StoreWrite).time_ns:
        store.set(key, value)


def _claim(store: Any, key: str, write: StoreWrite) -> StoreWrite | None:
    """Returns the write that this one replaces, or None if a later one has been written again already."""
    own = msgspec.msgpack.encode(write)
    seen = b""
    earlier = StoreWrite(0)
    while (seen := store.compare_set(_stamp_key(key), seen, own)) != own:
        earlier = msgspec.msgpack.decode(seen, type=StoreWrite)
        if earlier.time_ns > write.time_ns:
            return None
    return earlier


def _stamp_key(key: str) -> str:
    return f"samestep/written/{key}"
