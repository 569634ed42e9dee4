"""What the command line says about the job's other nodes, and which of this host's addresses lead to them."""

import os
import socket
from dataclasses import dataclass
from typing import Literal

from samestep._agent.cluster.etcd import EtcdClient
from samestep._agent.schedulers.base import Scheduler
from samestep._protocol.cluster import Address
from samestep._protocol.errors import SamestepError
from samestep._transport import addresses

_BEYOND_THE_DEFAULT_ROUTE = "192.0.2.1"  # reserved for examples; only looked up in the routing table


@dataclass(frozen=True)
class Rendezvous:
    """Where the job's nodes meet: at one node's endpoint, in etcd, in Kubernetes or in a shared directory."""

    endpoint: Address  # with no node there, it only shows which network is the job's
    meets_at: Literal["endpoint", "etcd", "kubernetes", "directory"] = "endpoint"
    may_host: bool = True
    local_addr: str | None = None
    patience_s: float = 60.0  # for the endpoint
    etcd: EtcdClient | None = None
    scheduler: Scheduler | None = None

    @property
    def has_node(self) -> bool:
        return self.meets_at == "endpoint"

    @property
    def is_loopback(self) -> bool:
        """Whether all of the job is on this host. A local etcd may only be a proxy."""
        return addresses.is_loopback(self.local_addr or (self.endpoint[0] if self.has_node else ""))

    @property
    def _named_host(self) -> str:
        """The host from the command line that shows which network is the job's."""
        return self.local_addr or self.endpoint[0]

    @property
    def listen_on(self) -> str:
        return addresses.resolve(self._named_host) if self.is_loopback else addresses.EVERYWHERE

    def bind_endpoint(self) -> socket.socket | None:
        """Succeeds on one node at most, which is the first coordinator."""
        try:
            if self.may_host and self.has_node and addresses.is_local(addresses.resolve(self.endpoint[0])):
                return addresses.bind(self.listen_on, self.endpoint[1])
        except OSError:
            pass
        return None

    def own_hosts(self) -> tuple[str, ...]:
        """A first coordinator's addresses. They name the job's paths, and the first is the one for training."""
        if self.is_loopback:
            return (self.listen_on,)
        try:
            first = addresses.resolve(self._named_host)
        except OSError as error:
            raise SamestepError(f"can't resolve {self._named_host} ({error}); check it") from None
        known = addresses.interfaces(is_ipv6=":" in first)
        if not self.local_addr:
            named = (os.environ.get("GLOO_SOCKET_IFNAME") or os.environ.get("NCCL_SOCKET_IFNAME", "")).split(",")[0]
            first = known.get(named.removeprefix("=")) or addresses.source_towards(first) or first
        if addresses.is_loopback(first) and known:  # Debian maps a host's own name to 127.0.1.1
            first = addresses.source_towards(_BEYOND_THE_DEFAULT_ROUTE) or next(iter(known.values()))
        return tuple(dict.fromkeys([first, *known.values()]))
