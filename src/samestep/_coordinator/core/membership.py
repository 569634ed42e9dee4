"""Who holds which rank, and the few things that can be done to them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain

from samestep._coordinator.core.effects import Broadcast, Effect, Persist, Record, Say, Send
from samestep._protocol.cluster import Address, Pace
from samestep._protocol.events import Notice
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.messages import (
    Activity,
    Checksums,
    Health,
    Join,
    Kill,
    Launch,
    Order,
    Protection,
    Recalled,
    Start,
    StepTimed,
    Tell,
    ToAgent,
)
from samestep._protocol.points import Holdings, Position
from samestep._protocol.settings import JobSettings

GENERATIONS_IN_A_TERM = 1_000_000  # so that no two coordinators use the same number


@dataclass(eq=False)
class Worker:
    name: str
    node: str
    rank: int
    progress_at: float
    alive_at: float
    start: Start = Start.FIRST
    pid: int | None = None
    activity: Activity = field(default_factory=Activity)
    has_pulsed: bool = False
    stopped: bool = False
    is_member: bool = False  # it has got as far as making groups of ours
    prepared: bool = False
    resuming: bool = False  # it has been told where to go on, so it can't wait for another point
    position: Position | None = None
    donor_port: int = 0
    edge: int | None = None  # the call before which it holds
    paused: bool = False
    finished: bool = False
    incident: int = 0  # the one that seated it
    remarks: list[str] = field(default_factory=list)  # for that incident's record
    checksums: Checksums | None = None  # from where it stands
    worked: StepTimed | None = None
    compared: StepTimed | None = None  # the last that went into `ratios`
    ratios: list[tuple[float, float]] = field(default_factory=list)  # when, and its work over that of its like
    verdict: HealthVerdict | None = None  # the coordinator's own


@dataclass(eq=False)
class RankSlot:
    rank: int
    worker: Worker | None = None
    successor: Worker | None = None
    holdings: Holdings = field(default_factory=Holdings)
    done: bool = False  # its worker left after the end of the script
    protection: Protection | None = None
    deaths: int = 0
    first_traceback: str | None = None
    troubled_after: int = -1  # the commit that those two count from
    repairs: int = 0
    fair_ratio: float | None = None  # how much longer than its like it rightly works
    slow_worker: str | None = None  # the straggler, until its successor has been judged


@dataclass
class Spare:
    name: str
    pid: int
    ready: bool


@dataclass(eq=False)
class Node:
    id: str
    name: str
    heard_at: float
    join: Join | None = None  # None until it has found this coordinator
    group: int | None = None
    hosts: tuple[str, ...] = ()  # by path, as last known
    paths_up: tuple[bool, ...] = ()
    spares: dict[str, Spare] = field(default_factory=dict)
    checkpoint_step: int | None = None
    gone_at: float | None = None  # when its agent closed its last connection
    signalled: tuple[float, int] | None = None  # when, and with what
    recalled: Recalled | None = None
    move_asked_at: float = float("-inf")  # because of that
    outages: list[float] = field(default_factory=list)
    back_at: float = float("-inf")  # when it was last heard again after a gap
    is_mourned: bool = False  # the job has been halted for its loss
    is_reserved: bool = False  # for a move
    is_shunned: bool = False  # ranks were moved off it, so it is the last spare to be chosen
    is_suspect: bool = False  # and that was for a health verdict
    health: Health = field(default_factory=Health)

    @property
    def is_unfit(self) -> bool:
        return any(issue.verdict.action == Action.LEAVE for issue in self.health.issues)

    @property
    def is_ailing(self) -> bool:
        """It is a spare for failures, but not for moves."""
        return self.is_suspect or self.is_unfit or self.ails_as_a_whole

    @property
    def ails_as_a_whole(self) -> bool:
        return any(issue.workers is None for issue in self.health.issues)

    @property
    def stands_by(self) -> bool:
        return self.group is None and not (self.recalled or self.is_unfit)

    def has_path(self, path: int) -> bool:
        return path < len(self.paths_up) and self.paths_up[path]


@dataclass(frozen=True)
class Onset:
    """A fault that no agent sees, since it shows only as silence."""

    incident: int
    node: str
    rank: int | None
    text: str
    since: float  # the last sign of life


class Membership:
    def __init__(self, settings: JobSettings, term: int, home: str, entropy: int, now: float) -> None:
        self.settings, self.term, self.home, self.entropy, self.now = settings, term, home, entropy, now
        self.pace = Pace(settings.most_nodes, settings.hang_timeout_s)
        self.generation = self.step = self.attempt = self.path = 0
        self.has_committed = self.is_resumed = False
        self.rank_slots: list[RankSlot] = []
        self.workers: dict[str, Worker] = {}
        self.leaving: dict[str, int] = {}  # former workers that may still be writing to their rank's snapshot store
        self.nodes: dict[str, Node] = {}  # those that have joined, spares included
        self.groups: list[Node] = []  # by group rank: who has its snapshot stores
        self.missing: set[int] = set()  # groups whose node can't be reached
        self.unbuilt: dict[
            int, int | None
        ] = {}  # groups whose snapshot stores are still to be filled, and in what generation
        self.placement: tuple[tuple[str, str], ...] = ()
        self.version = self.persisted = 0  # of the placement
        self.effects: list[Effect] = []
        self.onsets: deque[Onset] = deque(maxlen=64)  # until the shell puts them on the job's time base
        self._launches = 0
        self._first_lacking: dict[str, int] = {}

    def holders(self) -> list[Worker]:
        return [rank_slot.worker for rank_slot in self.rank_slots if rank_slot.worker]

    def group_of(self, rank: int) -> int:
        return rank // self.settings.workers

    def node_of(self, rank: int) -> Node:
        return self.groups[self.group_of(rank)]

    def rank_slots_of(self, group: int) -> list[RankSlot]:
        return self.rank_slots[group * self.settings.workers : (group + 1) * self.settings.workers]

    def host_of(self, node: Node) -> str:
        return node.hosts[self.path if self.path < len(node.hosts) else 0]

    def snapshot_stores_of(self, node: Node) -> Address:
        assert node.join
        return self.host_of(node), node.join.ports.snapshot_stores

    def sites(self) -> tuple[Address, ...]:
        return tuple(map(self.snapshot_stores_of, self.groups))

    def every(self, topic: str, holds: Callable[[RankSlot], object]) -> bool:
        """Goes on from the rank slot that last failed, so that asking after each of many reports takes linear time."""
        start = self._first_lacking.get(topic, 0)
        for rank in chain(range(start, len(self.rank_slots)), range(min(start, len(self.rank_slots)))):
            if not holds(self.rank_slots[rank]):
                self._first_lacking[topic] = rank
                return False
        return True

    def begin_generation(self) -> None:
        self.generation = max(self.generation, self.term * GENERATIONS_IN_A_TERM) + 1

    def persist(self) -> None:
        """No rank trains under a placement that a later coordinator might not know of."""
        self.placement = tuple((node.id, node.name) for node in self.groups)
        self.version += 1
        self.effects.append(Persist())

    def launch(self, rank_slot: RankSlot, start: Start, node: Node | None = None) -> Worker:
        node = node or self.node_of(rank_slot.rank)
        # A spare that is still importing is ahead of a process that has not been started.
        spare = None if start == Start.FIRST else max(node.spares.values(), key=lambda one: one.ready, default=None)
        self._launches += 1
        name = f"worker-{self.term * GENERATIONS_IN_A_TERM + self._launches}"
        if spare:
            name = node.spares.pop(spare.name).name
        worker = self.workers[name] = Worker(name, node.id, rank_slot.rank, self.now, self.now, start)
        self.effects.append(Send(node.id, Launch(name, rank_slot.rank, start, self.generation)))
        return worker

    def kill(self, worker: Worker) -> None:
        self.release(worker)
        self.effects.append(Send(worker.node, Kill(worker.name)))

    def release(self, worker: Worker) -> None:
        """Takes the worker out of its rank slot. Its exit is awaited before the rank slot's snapshot store is trusted."""
        rank_slot = self.rank_slots[worker.rank]
        if rank_slot.worker is worker:
            rank_slot.worker = None
            self.leaving[worker.name] = rank_slot.rank
        elif rank_slot.successor is worker:
            rank_slot.successor = None
        self.workers.pop(worker.name, None)

    def tell(self, workers: Iterable[Worker], order: Order) -> None:
        names = defaultdict(list)
        for worker in workers:
            names[worker.node].append(worker.name)
        self.effects.extend(Send(node, Tell(tuple(on_node), order)) for node, on_node in names.items())

    def tell_holders(self, order: Order) -> None:
        self.effects.append(Broadcast([node.id for node in self.groups if node.join], Tell(None, order)))

    def tell_agents(self, message: ToAgent) -> None:
        self.effects.append(Broadcast(list(self.nodes), message))

    def notice(self, text: str) -> None:
        self.effects += [Say(text), Record(Notice(text))]
