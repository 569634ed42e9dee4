"""The job's TCPStore, behind a client that can disconnect, and follow the store to another node."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from samestep._protocol.cluster import Address

_CONNECT_TIMEOUT = timedelta(minutes=2)
_FIRST_POLL_S = 0.001
_LONGEST_POLL_S = 0.05


class StoreClient:
    def __init__(self, address: Callable[[], Address], move_lock: threading.RLock) -> None:
        self._address = address
        self._move_lock = move_lock
        self._client: Any = None
        self._contents: dict[str, bytes] = {}
        self._packed_at: Address | None = None
        self._stores: list[MovableStore] = []  # torch may hold only their C++ half

    def new_store(self, timeout: timedelta) -> "MovableStore":
        store = MovableStore(self)
        self._stores.append(store)
        store.set_timeout(timeout)
        return store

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


class MovableStore(dist.Store):
    timeout: timedelta

    def __init__(self, client: StoreClient) -> None:
        super().__init__()
        self._client = client

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        limit_s = (timeout or self.timeout).total_seconds()
        began_at = time.monotonic()
        pause_s = _FIRST_POLL_S
        while not self._client.call("check", keys):
            if 0 < limit_s < time.monotonic() - began_at:
                raise dist.DistStoreError(f"wait timeout after {limit_s * 1000:.0f}ms, keys: {', '.join(keys)}")
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_POLL_S)

    def get(self, key: str) -> Any:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> Any:
        self.wait(keys)
        return self._client.call("multi_get", keys)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "MovableStore":
        return self._client.new_store(self.timeout)


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._client.call(name, *arguments)


for _name in ("set", "add", "append", "check", "compare_set", "delete_key", "list_keys", "multi_set", "num_keys"):
    setattr(MovableStore, _name, _forward(_name))
