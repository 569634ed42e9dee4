"""Where the members of a group find each other.

Not the job's TCPStore: a wait there can't be given up, and each new client costs a reverse DNS lookup, which can stall
a recovery for seconds.
"""

from typing import Any

import torch.distributed as dist

from samestep._net.blocking import Connection
from samestep._protocol.messages import Fetch, Fetched, Post


class Meeting(dist.Store):
    def __init__(self, address: tuple[str, int], secret: str, generation: int, lane: str) -> None:
        super().__init__()
        self._connection = Connection.open(address, secret, Fetched)
        self._generation, self._lane = generation, lane
        self._known: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._connection.send(Post(self._generation, f"{self._lane}/{key}", bytes(value)))

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        if missing := [key for key in keys if key not in self._known]:
            self._connection.send(Fetch(self._generation, tuple(f"{self._lane}/{key}" for key in missing)))
            self._known.update(zip(missing, self._connection.receive().values, strict=True))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._known[key]

    def exchange(self, topic: str, rank: int, size: int, value: bytes) -> list[bytes]:
        """Returns every member's value, once all have given theirs."""
        keys = [f"{topic}/{member}" for member in range(size)]
        self.set(keys[rank], value)
        self.wait(keys)
        return [self._known[key] for key in keys]

    def give_up(self) -> None:
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()
