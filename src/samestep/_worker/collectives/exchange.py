"""Where the members of a group find each other.

Not the job's TCPStore: a wait there can't be given up, and each new client costs a reverse DNS lookup, which can stall
a recovery for seconds.
"""

from typing import Any

import torch.distributed as dist

from samestep._protocol.messages import AddressesFetched, FetchAddresses, PostAddress
from samestep._transport.blocking import Connection


class ExchangeStore(dist.Store):
    def __init__(self, address: tuple[str, int], secret: str, generation: int, group_name: str) -> None:
        super().__init__()
        self._connection = Connection.open(address, secret, AddressesFetched)
        self._generation = generation
        self._group_name = group_name
        self._known: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._connection.send(PostAddress(self._generation, f"{self._group_name}/{key}", bytes(value)))

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        missing = [key for key in keys if key not in self._known]
        if missing:
            full_keys = tuple(f"{self._group_name}/{key}" for key in missing)
            self._connection.send(FetchAddresses(self._generation, full_keys))
            self._known.update(zip(missing, self._connection.receive().values, strict=True))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._known[key]

    def all_gather(self, topic: str, rank: int, size: int, value: bytes) -> list[bytes]:
        """Returns every member's value, once all have given theirs."""
        keys = [f"{topic}/{member}" for member in range(size)]
        self.set(keys[rank], value)
        self.wait(keys)
        return [self._known[key] for key in keys]

    def give_up(self) -> None:
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()
