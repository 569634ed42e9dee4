"""The part that a scheduler plays in a job. Calls block and raise OSError, unless they say otherwise."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from samestep._coordinator.core.departures import Census
from samestep._coordinator.recording import say
from samestep._protocol.messages import Recalled
from samestep._rundir.run_directory import RunDirectory


class Cell(Protocol):
    """One value, with a revision for compare-and-set."""

    name: str

    def get(self) -> tuple[bytes | None, str]: ...

    def put(self, value: bytes, revision: str) -> bool: ...


class Scheduler:
    node: str
    place: str  # by which the scheduler knows this agent
    tend_every_s: float
    lease: Cell | None = None
    restarts_agents = False  # so an exit status must tell a node's end from the job's

    def on_joined(self, run: RunDirectory) -> None:
        """Before any worker is started."""

    async def watch(self, on_change: Callable[[Recalled], None]) -> None:
        """On every node: tells when the scheduler wants this one back. Never raises."""

    def tend(self, census: Census) -> dict[str, Recalled]:
        """On the coordinator: gets the nodes that the job needs. Returns news by agent. Never raises."""
        raise NotImplementedError

    def wind_up(self, census: Census) -> None:
        """On the coordinator, when the job has ended."""

    def on_bad_node(self, reason: str) -> None:
        """Returns at once."""
        raise NotImplementedError


def agent_id(random: str, place: str) -> str:
    return f"{random}@{place}"


def place_of(agent: str) -> str:
    return agent.partition("@")[2]


class Trouble:
    """One warning for each spell of failures."""

    def __init__(self, consequence: str) -> None:
        self._consequence, self._has_warned = consequence, False

    def warn(self, error: OSError) -> None:
        if not self._has_warned:
            say(f"warning: {error}; {self._consequence}")
        self._has_warned = True

    def clear(self) -> None:
        self._has_warned = False

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.warn(error)
        else:
            self.clear()
