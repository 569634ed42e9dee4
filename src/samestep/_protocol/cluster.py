"""Where a job's nodes listen, who leads them, and what a new leader must know."""

from dataclasses import dataclass
from itertools import zip_longest

from msgspec import Struct, field

from samestep._protocol.exactness import ExactnessRecord
from samestep._protocol.program import JobProgram
from samestep._protocol.recent_counts import RecentCounts

Address = tuple[str, int]
Stripe = tuple[int, ...]  # groups that keep each other's snapshots; each one's backup goes to the next
MOST_SUCCESSORS = 3


class Ports(Struct, frozen=True):
    """Where one agent listens."""

    endpoint: int  # the coordinator's, whenever this node leads
    snapshot_stores: int
    exchange: int
    store: int


class Endpoint(Struct, frozen=True):
    """Where a node can be reached, and where it serves as the coordinator if it leads."""

    hosts: tuple[str, ...]  # one for each path, or "" where the node has none
    port: int


class Routes(Struct, frozen=True):
    """Where a worker finds the rest of its job."""

    host: str  # its own address on the path in use
    is_failover: bool  # that is not the first path
    exchange: Address
    store: Address
    mates: tuple[Address, ...] = ()  # the other nodes of its stripe, which keep copies of its snapshots
    stripe: Stripe = ()


class JobRecord(Struct, frozen=True):
    """What a coordinator can't learn from the agents."""

    placement: tuple[tuple[str, str], ...]  # by group rank: the agent's id and the node's name
    home: str  # the coordinator's own agent
    entropy: int
    attempt: int = 0
    incidents: int = 0
    step: int = 0
    has_committed: bool = False
    path: int = 0
    gate: int | None = None  # the step that the ranks wait before, for a drill
    strikes: dict[str, int] = {}  # by node name: how often it had to be replaced
    exactness: ExactnessRecord = ExactnessRecord()
    recent: RecentCounts = field(default_factory=RecentCounts)
    domains: dict[str, tuple[int, ...]] = {}  # the groups in each that is known
    stripes: tuple[Stripe, ...] = ()  # empty if they follow from the number of groups alone
    program: JobProgram | None = None


class Leader(Struct, frozen=True):
    """The coordinator of one term."""

    job: str  # random, and the same in every term of one start of the job
    term: int
    endpoint: Endpoint = field(name="door")
    run_name: str


class Lease(Struct, frozen=True):
    """The record that nodes compare and set."""

    leader: Leader
    beat: int = 0  # rises with each renewal
    is_weak: bool = False  # the leader hears less than half of the job, or has left it
    job_record: JobRecord | None = field(default=None, name="ledger")
    status: int | None = None  # set once the job has ended


@dataclass(frozen=True)
class Pace:
    """How often agents report, and what their silence means."""

    nodes: int
    hang_timeout_s: float | None = None

    @property
    def heartbeat_s(self) -> float:
        return max(0.2, self.nodes / 2000)

    @property
    def quiet_s(self) -> float:
        """A node that is not heard for this long is not relied on."""
        return 1.0 + 2 * self.heartbeat_s

    @property
    def clock_round_s(self) -> float:
        return min(max(2.0, self.nodes / 64), 30.0)

    @property
    def silent_s(self) -> float:
        """A node that is not heard for this long is lost."""
        if self.hang_timeout_s is None:
            return 5.6 + 2 * self.heartbeat_s
        return max(self.hang_timeout_s, self.quiet_s + 1.0)


def merge_hosts(now: tuple[str, ...], before: tuple[str, ...]) -> tuple[str, ...]:
    """A node's address on each path, whether or not the path is up."""
    return tuple(host or earlier for host, earlier in zip_longest(now, before, fillvalue=""))


def stripe_mates(group: int, stripe: Stripe) -> list[int]:
    """The groups whose nodes keep this group's snapshots."""
    return sorted(other for other in stripe if other != group)


def holder_of(rank: int, workers: int, stripe: Stripe) -> int | None:
    """The rank that keeps this rank's backup: the same local rank on the next node of its stripe."""
    if len(stripe) < 2:
        return None
    group, local_rank = divmod(rank, workers)
    return stripe[(stripe.index(group) + 1) % len(stripe)] * workers + local_rank
