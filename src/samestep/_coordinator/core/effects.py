"""What the core asks its shell to do."""

from dataclasses import dataclass

from samestep._protocol.events import AnyEvent
from samestep._protocol.messages import Answer, ToAgent


@dataclass(frozen=True)
class Send:
    """Send a message to the agent with this id."""

    node: str
    message: ToAgent


@dataclass(frozen=True)
class Broadcast:
    """Send one message to many agents, encoded once."""

    nodes: list[str]
    message: ToAgent


@dataclass(frozen=True)
class Record:
    """Append to the event log."""

    event: AnyEvent


@dataclass(frozen=True)
class Say:
    """Print a line on the console."""

    text: str


@dataclass(frozen=True)
class Reply:
    """Answer a command."""

    client: int
    answer: Answer


@dataclass(frozen=True)
class Drop:
    """Close the node's channel. If it comes back, it must join anew."""

    node: str


@dataclass(frozen=True)
class Persist:
    """Write the job record to the lease now, and confirm it if we still lead."""


Effect = Send | Broadcast | Record | Say | Reply | Drop | Persist
