"""The script's own use of the job's TCPStore, which is lost with rank 0's node.

Its clients follow the store to the next node, and each rank writes its keys there again. Snapshots carry what a rank
has written since its set-up, so that a replacement does the same for the lost worker.
"""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec

from samestep._compat import c10d
from samestep._protocol.cluster import Address
from samestep._transport import addresses
from samestep._worker.collectives import gloo
from samestep._worker.collectives.movable_store import MovableStore
from samestep._worker.collectives.places import ScriptPlace, Stretch
from samestep._worker.collectives.store_journal import StoreJournal, StoreWrite, set_in_replay, write_again

_SILENT_S = 2.0
_CALL_TIMEOUT = timedelta(minutes=5)
_GONE_AFTER_S = 1800.0
_RETRY_S = 0.1
_WRITES = ("set", "multi_set", "add", "append", "compare_set", "delete_key")


class JobStore:
    """`pass_failure` is called in each wait. It lets the script's thread take part in a recovery."""

    def __init__(
        self,
        address: Callable[[], Address],
        rank: int,
        locate: Callable[[], ScriptPlace],
        pass_failure: Callable[[], None],
    ) -> None:
        self._address = address
        self._locate = locate
        self._pass_failure = pass_failure
        self._lock = threading.RLock()
        self._client: Any = None
        self._used_address: Address | None = None
        self._stores: list[MovableStore] = []  # torch may hold only their C++ half
        self._of_setup = StoreJournal()
        self._of_training = StoreJournal()
        self._inherited = b""
        self._owed: dict[str, StoreWrite] = {}  # the same, from when this replacement has joined
        self._call_began_at: float | None = None
        self._follower: threading.Thread | None = None
        self._replayed_keys: set[str] = set()
        # A store that lacks one of these keys has yet to get the writes of this process, or those of the rank.
        self._process_mark = f"samestep/process/{secrets.token_hex(8)}"
        self._rank_mark = f"samestep/rank/{rank}"

    def new_store(self, timeout: timedelta) -> MovableStore:
        store = MovableStore(self)
        self._stores.append(store)
        store.set_timeout(timeout)
        return store

    @property
    def address(self) -> Address:
        return self._address()

    def on_wait(self) -> None:
        self._pass_failure()

    def call(self, method: str, *arguments: Any) -> Any:
        began_at = time.monotonic()
        while True:
            with self._lock:
                try:
                    store = self._connected()
                    self._call_began_at = time.monotonic()
                    if method in _WRITES:
                        return self._write(store, method, *arguments)
                    return getattr(store, method)(*arguments)
                except (RuntimeError, OSError) as error:
                    is_lost = not isinstance(error, RuntimeError) or c10d.is_connection_error(error)
                    if not is_lost or time.monotonic() - began_at > _GONE_AFTER_S:
                        raise
                    self._client = None
                finally:
                    self._call_began_at = None
            self.on_wait()
            time.sleep(_RETRY_S)

    def _connected(self) -> Any:
        address = self._address()
        if self._client is None or address != self._used_address:
            self._client = None
            self._client = self._connect(address)
            self._used_address = address
        if self._owed:
            self._write_for_lost_worker(self._client)
        return self._client

    def _connect(self, address: Address) -> Any:
        socket.create_connection(address, _SILENT_S).close()  # torch would go on trying an address that is gone
        store = c10d.connect_to_store(address, _CALL_TIMEOUT)
        if store.add(self._process_mark, 1) == 1:
            write_again(store, self._of_setup.writes)
            if self._of_training.writes and not self._owed:
                write_again(store, self._of_training.writes)
                store.add(self._rank_mark, 1)
        return store

    def _write_for_lost_worker(self, store: Any) -> None:
        if store.add(self._rank_mark, 1) == 1:
            write_again(store, self._owed)
        else:  # the store has them, and only the repeated set-up may have undone some
            for key in self._replayed_keys & self._owed.keys():
                if self._owed[key].added is None and self._owed[key].value is not None:
                    store.set(key, self._owed[key].value)
        store.check([self._rank_mark])  # a set is not acknowledged, but this comes after it
        self._owed = {}

    def _write(self, store: Any, method: str, *arguments: Any) -> Any:
        if method == "multi_set":
            for key, value in zip(*arguments, strict=True):
                self._write(store, "set", key, value)
            return None
        key = arguments[0]
        place = self._locate()
        is_in_setup = place.stretch is Stretch.SETUP
        if place.is_offline and not is_in_setup:  # the lost worker has made this write, and later ones
            return _answer_in_replay(store, method, *arguments)
        if method == "set" and place.is_offline:
            self._replayed_keys.add(key)
            set_in_replay(store, key, _as_bytes(arguments[1]))
            result = None
        else:
            result = getattr(store, method)(*arguments)
        journal = self._of_setup if is_in_setup else self._of_training
        if not (is_in_setup or journal.writes):
            store.set(self._rank_mark, b"1")
        _note(journal, store, method, arguments, result)
        return result

    # For snapshots.

    def capture(self) -> bytes:
        return self._of_training.encode_newest()

    def adopt(self, carried: bytes) -> None:
        self._inherited = carried

    # In a recovery.

    def on_heartbeat(self, is_recovering: bool) -> None:
        """A node without power answers no call. And a replacement's set-up may be waiting for this rank's keys."""
        old = self._used_address
        began_at = self._call_began_at
        has_moved = old != self._address()
        is_silent = is_recovering and began_at is not None and time.monotonic() - began_at > _SILENT_S
        if old and (has_moved or is_silent) and not (self._follower and self._follower.is_alive()):
            self._follower = threading.Thread(target=self._follow, args=[old], name="samestep-store", daemon=True)
            self._follower.start()

    def _follow(self, old: Address) -> None:
        with suppress(OSError):
            host = addresses.resolve(old[0])
            gloo.shut_down_connections({(host, old[1]), (f"::ffff:{host}", old[1])})
        if old != self._address():
            self._try_connecting()

    def _try_connecting(self) -> None:
        """If that store is gone too, the next call or recovery tries again."""
        with self._lock, suppress(RuntimeError, OSError):
            self._connected()

    def rejoin(self) -> None:
        """Before this rank connects its groups, so that all keys are back when any rank goes on."""
        if self._inherited:
            self._owed = msgspec.msgpack.decode(self._inherited, type=dict[str, StoreWrite])
            self._inherited = b""
            self._of_training.adopt(self._owed)
        if self._owed or self._used_address:
            self._try_connecting()


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _note(journal: StoreJournal, store: Any, method: str, arguments: tuple[Any, ...], result: Any) -> None:
    key = arguments[0]
    if method == "add":
        if arguments[1]:
            journal.note_added(key, arguments[1])
    elif method == "delete_key":
        journal.note_value(key, None)
    elif method == "append":
        journal.note_value(key, store.get(key))
    elif method == "set" or result == _as_bytes(arguments[-1]):
        journal.note_value(key, _as_bytes(arguments[-1]))


def _answer_in_replay(store: Any, method: str, key: str, *arguments: Any) -> Any:
    """A key is written only if it is missing, since the script may read it next."""
    if method == "add":
        return store.add(key, 0)
    if method == "delete_key":
        return True
    if not store.check([key]):
        set_in_replay(store, key, _as_bytes(arguments[-1]))
    return store.compare_set(key, b"", arguments[-1]) if method == "compare_set" else None
