"""The job's TCPStore, behind a client that can disconnect, and follow the store to another node."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from samestep._protocol.cluster import Address
from samestep._worker.collectives.movable_store import MovableStore

_CONNECT_TIMEOUT = timedelta(minutes=2)


class StoreClient:
    def __init__(self, address: Callable[[], Address], move_lock: threading.RLock) -> None:
        self._address = address
        self._move_lock = move_lock
        self._client: Any = None
        self._contents: dict[str, bytes] = {}
        self._packed_at: Address | None = None
        self._stores: list[MovableStore] = []  # torch may hold only their C++ half

    def new_store(self, timeout: timedelta) -> MovableStore:
        store = MovableStore(self)
        self._stores.append(store)
        store.set_timeout(timeout)
        return store

    @property
    def address(self) -> Address:
        return self._address()

    def on_wait(self) -> None:
        """A move needs nothing of a thread that waits for a key."""

    def call(self, method: str, *arguments: Any) -> Any:
        """None of these may wait for another rank, since a move waits for them."""
        with self._move_lock:
            if self._client is None:
                self._client = dist.TCPStore(*self._address(), timeout=_CONNECT_TIMEOUT)
            return getattr(self._client, method)(*arguments)

    def disconnect(self) -> None:
        if self._client is not None:
            self._client.num_keys()  # a set is not acknowledged, but this comes after it
        self._client = None

    def pack(self) -> None:
        try:
            keys = self.call("list_keys")
            self._contents = dict(zip(keys, self.call("multi_get", keys) if keys else [], strict=True))
            self._packed_at = self._address()
        finally:
            self._client = None

    def unpack(self) -> None:
        if self._contents and self._packed_at != self._address():
            self.call("multi_set", list(self._contents), list(self._contents.values()))
            self.disconnect()
        self._contents = {}
