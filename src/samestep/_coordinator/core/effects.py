"""What the core asks its shell to do."""

from dataclasses import dataclass

from samestep._protocol.events import AnyEvent
from samestep._protocol.messages import Answer, ToAgent


@dataclass(frozen=True)
class Send:
    node: str
    message: ToAgent


@dataclass(frozen=True)
class Broadcast:
    nodes: list[str]
    message: ToAgent


@dataclass(frozen=True)
class Record:
    event: AnyEvent


@dataclass(frozen=True)
class Say:
    text: str


@dataclass(frozen=True)
class Reply:
    client: int
    answer: Answer


@dataclass(frozen=True)
class Drop:
    """Close the node's line. If it comes back, it must join anew."""

    node: str


@dataclass(frozen=True)
class Persist:
    """Write the ledger to the lease now, and confirm it if we still lead."""


Effect = Send | Broadcast | Record | Say | Reply | Drop | Persist
