"""The part that a scheduler plays in a job. Calls block and raise OSError, unless they say otherwise."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from samestep._coordinator.core.departures import Census
from samestep._coordinator.recording import say
from samestep._protocol.messages import Reclaimed
from samestep._rundir.run_directory import RunDirectory


class VersionedValue(Protocol):
    """One value, with a revision for compare-and-set."""

    name: str

    def get(self) -> tuple[bytes | None, str]: ...

    def put(self, value: bytes, revision: str) -> bool: ...


class Scheduler:
    """What Slurm and Kubernetes each implement. `SchedulerBridge` calls it, and training never waits for it."""

    node: str
    location: str  # how the scheduler knows this agent: a pod's name, or a node and a job
    reconcile_every_s: float
    lease: VersionedValue | None = None
    monitor_report = b""  # what the node's `samestep monitor` has published, as `watch` last saw it
    restarts_agents = False  # so an exit status must tell a node's end from the job's

    def find_token(self, patience_s: float) -> str | None:
        """The job's secret, if the scheduler keeps it. Raises SamestepError once it has tried for that long."""
        return None

    def find_domain(self) -> str:
        """This node's NVLink domain or rack, or "" if the cluster does not say. Nodes of one domain get the same name.

        It is called once, in a thread, before the node joins. After an OSError the node warns, and joins with none.
        """
        return ""

    def on_joined(self, run: RunDirectory) -> None:
        """Before any worker is started."""

    def on_exit(self, status: int) -> None:
        """This agent has been in the job, and is about to exit. Never raises."""

    async def watch(self, on_change: Callable[[Reclaimed], None]) -> None:
        """On every node: tells when the scheduler wants this one back. Never raises."""

    def reconcile(self, census: Census) -> dict[str, Reclaimed]:
        """On the coordinator: gets the nodes that the job needs. Returns drain notices by agent. Never raises."""
        raise NotImplementedError

    def release_nodes(self, census: Census) -> None:
        """On the coordinator: frees what the job still holds once it has ended."""

    def on_bad_node(self, reason: str) -> None:
        """Starts to take this node out of service, and returns at once."""
        raise NotImplementedError


def agent_id(random: str, location: str) -> str:
    return f"{random}@{location}"


def location_of(agent: str) -> str:
    return agent.partition("@")[2]


class FailureWarning:
    """Prints one warning for each run of consecutive failures."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._has_warned = False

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
