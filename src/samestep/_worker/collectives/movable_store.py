"""A store whose client may change while the script holds it. No call waits in the server, so none holds up a change."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist

from samestep._protocol.cluster import Address

_FIRST_POLL_S = 0.001
_LONGEST_POLL_S = 0.05
_FORWARDED = (
    "set", "add", "append", "check", "compare_set", "delete_key", "list_keys", "multi_set", "num_keys", "queue_push",
    "queue_len",
)  # fmt: skip


class ChangingClient(Protocol):
    @property
    def address(self) -> Address: ...
    def new_store(self, timeout: timedelta) -> "MovableStore": ...
    def call(self, method: str, *arguments: Any) -> Any: ...
    def on_wait(self) -> None: ...


class MovableStore(dist.Store):
    timeout: timedelta

    def __init__(self, client: ChangingClient) -> None:
        super().__init__()
        self._client = client

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        limit_s = (timeout or self.timeout).total_seconds()
        began_at = time.monotonic()
        pause_s = _FIRST_POLL_S
        while not self._client.call("check", keys):
            if 0 < limit_s < time.monotonic() - began_at:
                raise dist.DistStoreError(f"wait timeout after {limit_s * 1000:.0f}ms, keys: {', '.join(keys)}")
            self._client.on_wait()
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_POLL_S)

    def get(self, key: str) -> Any:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> Any:
        self.wait(keys)
        return self._client.call("multi_get", keys)

    @property
    def host(self) -> str:
        return self._client.address[0]

    @property
    def port(self) -> int:
        return self._client.address[1]

    def queue_pop(self, key: str, block: bool = True) -> Any:
        while True:
            if block:
                self.wait([key])
            try:
                return self._client.call("queue_pop", key, False)
            except dist.QueueEmptyError:
                if not block:
                    raise

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "MovableStore":
        return self._client.new_store(self.timeout)


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._client.call(name, *arguments)


for _name in _FORWARDED:
    setattr(MovableStore, _name, _forward(_name))
