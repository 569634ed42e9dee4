"""Every control message. Workers speak to their agent, which passes most of it on to the coordinator."""

from enum import IntEnum, StrEnum
from typing import Literal

from msgspec import Struct, field

from samestep._protocol.cluster import Address, Endpoint, Leader, Ports, Routes
from samestep._protocol.health import HealthIssue, HealthVerdict
from samestep._protocol.points import Holdings, Point, Position, Spans


class Message(Struct, tag=True, gc=False):
    """No message is part of a cycle. Tracked by the collector, thousands of them would stall the coordinator."""


# A worker's reports to the coordinator.


class Region(StrEnum):
    SETUP = "set-up"
    FIRST_STEPS = "first steps"
    STEP = "step"
    PROTECTED = "protected function"
    BETWEEN = "between steps"
    HELD = "held"
    FINISHED = "finished"


class Activity(Message):
    region: Region = Region.SETUP
    calls: int = 0  # the number of the marked call that it is in, or of the next
    steps: int = 0
    function: str = ""
    ticks: int = 0  # rises with any progress
    waiting: bool = False  # for other ranks
    connecting: bool = False
    ran_out: bool = False  # a loop has ended since the last marked call
    longest_step_s: float = 0.0


class Protection(Message):
    # `status --json` has these two under their stored names.
    replica_bytes: int = field(name="twin_bytes")
    backup_bytes: int = field(name="shadow_bytes")
    memory_bytes: int  # what the snapshot store takes
    settled: bool = False
    gap: str = ""  # what is not protected, and why


class UsesSamestep(Message):
    after_all: bool = True  # False from a script whose Trainer turns out to be one that we can't protect


class CollectiveFailed(Message):
    generation: int
    error: str
    monotonic_ns: int = 0  # when the worker saw it


class Checksums(Struct, frozen=True, gc=False):
    """Of what a worker shares with each set of its replicas."""

    sets: tuple[tuple[Spans, tuple[int, ...]], ...]
    unchecked_steps: int | None  # since it last saw all replicas agree
    is_replacement: bool = False
    has_tried: bool = False  # it has run this step's body, and dropped it


class Halted(Message):
    """From a worker that uses NCCL: it trusts no result any more, and needs an Abort before it can park."""

    generation: int


class Parked(Message):
    generation: int
    position: Position
    checksums: Checksums | None = None


class ReplicasDiffer(Message):
    """A vote showed that replicas differ, so the call was not committed."""

    call: int


class StepTimed(Message):
    role: int  # the same on ranks that have the same parameters and collectives
    work_s: float
    step_s: float


class Prepared(Message):
    """A replacement has run the set-up and its warm-up."""


class Restored(Message):
    copied_bytes: int = 0
    copy_s: float = 0.0


class Running(Message):
    generation: int


class AtBoundary(Message):
    call: int
    paused: bool  # for a move, and not only at a gate


class Spilled(Message):
    holdings: Holdings


class CheckpointStaged(Message):
    point: Point | None  # None if there was no room
    steps: int


class Finished(Message):
    calls: int
    steps: int


class Raised(Message):
    """The worker is about to exit. A `bug` is tried once more, a `misuse` is not, and `unfit` is no one's fault."""

    kind: Literal["bug", "misuse", "unfit"]
    summary: str
    committed: int
    traceback: str = ""
    monotonic_ns: int = 0  # when it was raised


class WantsMove(Message):
    pass


class WorkerNotice(Message):
    text: str
    inexact: bool = False  # it belongs in the record of the incident that seated this worker


# Under --transparent. An answer has its order's ticket.


class CollectiveCount(Struct, frozen=True, gc=False):
    channel: str
    ranks: Spans
    count: int  # of the collectives issued on it


class CollectivesCounted(Message):
    counts: tuple[CollectiveCount, ...]


class Acknowledged(Message):
    ticket: int | None  # None: the script has ended
    steps: int


class Declined(Message):
    ticket: int | None
    reason: str


class ReadyForDump(Message):
    """An empty cell waits there for a dump."""

    port: int


class ProcessRestored(Message):
    copied_bytes: int
    copy_s: float


Report = (
    Protection | UsesSamestep | CollectiveFailed | Parked | Prepared | Restored | Running | AtBoundary | Spilled | CheckpointStaged
    | Finished | Raised | WantsMove | WorkerNotice | ReplicasDiffer | StepTimed | CollectivesCounted | Acknowledged | Declined | ReadyForDump | ProcessRestored
    | Halted
)  # fmt: skip


# The coordinator's orders to a worker.


class Halt(Message):
    generation: int


class Abort(Message):
    """Every rank has heard of the halt, so none will take an aborted NCCL kernel's garbage for a result."""


class CommitDecision(Message):
    committed: bool


class Donor(Struct, frozen=True):
    rank: int
    address: Address
    is_live: bool  # else that is its agent's address, for its snapshot store


class Resume(Message):
    generation: int
    point: Point
    committed: int
    donors: tuple[Donor, ...]


class Repair(Message):
    """Copy what each set of replicas shares from that donor."""

    donors: tuple[tuple[Spans, Donor], ...]


class Go(Message):
    generation: int
    point: Point
    policy: int


class StepRequest(IntEnum):
    PAUSE = 1
    CHECKPOINT = 2


class Propose(Message):
    """To rank 0, whose next vote tells all ranks to run the step request at the entry of the next step."""

    step_request: StepRequest


class HoldAtStep(Message):
    """Hold before this step. Drills use it to place their faults."""

    step: int | None


class Unpause(Message):
    pass


class Spill(Message):
    pass


class Release(Message):
    """Every rank has finished the script."""


class Terminate(Message):
    signal: int  # 0: leave without running the script's handlers


# Under --transparent.


class Hold(Message):
    """Issue collectives only to reach these targets and the earlier ones, then let all finish."""

    ticket: int
    targets: tuple[CollectiveCount, ...]


class Disconnect(Message):
    ticket: int


class Dump(Message):
    ticket: int
    address: Address  # of the new cell
    takes_store: bool  # the job's store moves too, so its keys go along


class Reconnect(Message):
    generation: int


Order = (
    Halt | Abort | CommitDecision | Resume | Repair | Go | Propose | HoldAtStep | Unpause | Spill | Release | Terminate
    | Hold | Disconnect | Dump | Reconnect
)  # fmt: skip


# Between a worker and its agent alone.


class Hello(Message):
    worker: str
    pid: int


class Imports(Message):
    """Installed modules that the script has loaded, and the variables that it had set by then."""

    modules: tuple[str, ...]
    environment: dict[str, str]
    attached: bool
    uses_gpu: bool = False

    def adds_to(self, earlier: "list[Imports]") -> bool:
        """Whether it says anything new, its modules apart."""
        has_attached = any(known.attached for known in earlier)
        return self.attached > has_attached or self.uses_gpu > any(known.uses_gpu for known in earlier)


class StartGpu(Message):
    """To a spare, which answers Warmed. From here on it can serve only a rank that has these variables."""

    variables: dict[str, str]
    index: int
    script_variables: dict[str, str]  # the script's own, which may configure CUDA


class Warmed(Message):
    pass


class Dumpable(Message):
    """To its cell: a worker is ready to be dumped."""


class Fork(Message):
    worker: str


class Forked(Message):
    worker: str
    pid: int


class PostAddress(Message):
    generation: int
    key: str
    value: bytes


class FetchAddresses(Message):
    """Answered once every key has been posted."""

    generation: int
    keys: tuple[str, ...]


class AddressesFetched(Message):
    values: tuple[bytes, ...]


class Reroute(Message):
    routes: Routes


class Start(StrEnum):
    FIRST = "first"
    FROM_TOP = "from the top"  # a replacement while the job is still in its set-up
    FROM_SNAPSHOT = "from the snapshot store"
    FROM_DUMP = "from a dump"  # under --transparent


class Assignment(Message):
    rank: int
    world_size: int
    node_size: int
    start: Start
    is_rerun: bool  # the script is starting again with no state of ours
    generation: int
    command: tuple[str, ...]  # the script or module, and its arguments
    is_module: bool
    uses_samestep: bool
    environment: dict[str, str]
    stdout: str | None
    stderr: str | None
    muted_log: str
    entropy: int
    routes: Routes
    snapshot_store: tuple[str, ...]
    numa_binding: str | None
    line_pipe: str = ""  # where the agent takes stamped copies of what the script prints


FromWorker = Report | Activity | Hello | Imports | Warmed | Forked | Dumpable
ToWorker = Order | Assignment | Imports | StartGpu | Fork | Reroute


# Between an agent and the coordinator.


class WorkerInfo(Struct, frozen=True):
    worker: str
    pid: int | None
    start: Start
    running_in: int | None  # the generation, or None if it has been halted since


class RankReport(Struct, frozen=True):
    holdings: Holdings
    worker_info: WorkerInfo | None = None
    leaving: tuple[str, ...] = ()


class Join(Message):
    """An agent's first words to each coordinator. All that one needs to take over a running job is in here."""

    id: str  # new with each start of the agent
    name: str
    workers: int
    ports: Ports
    hosts: tuple[str, ...]
    pid: int = 0
    run_id: str = ""
    version: str = ""
    nodes: tuple[int, int] = (1, 1)
    node_rank: int | None = None
    is_named: bool = True  # by --node-name, and not after its host
    spares: int = 0
    uses_samestep: bool = True
    is_transparent: bool = False
    checkpoint_step: int | None = None  # of the newest in its run directory
    is_fresh: bool = True  # it has never been in a job that had started
    group: int | None = None  # whose snapshot stores it has
    rank_slots: tuple[RankReport, ...] = ()
    released: bool = False


class Ready(Message):
    attempt: int


class Outage(Message):
    """The first path to the coordinator was down, and is up again."""

    lasted_s: float


class Health(Message):
    issues: tuple[HealthIssue, ...] = ()
    free_gpus: int | None = None  # sound ones; None on a node with no GPU
    fresh: tuple[HealthVerdict, ...] = ()  # for the event log
    blind_spots: tuple[str, ...] = ()  # sources that can't be read
    crowded: tuple[str, ...] = ()  # workers whose successor would find no GPU with room for it


class Adopted(Message):
    generation: int
    group: int
    holdings: tuple[Holdings, ...] | None  # None if a peer could not be read
    copied_bytes: int = 0
    copy_s: float = 0.0


class Started(Message):
    worker: str
    pid: int


class SpareSeen(Message):
    worker: str
    pid: int
    ready: bool


class Exited(Message):
    worker: str
    status: int
    holdings: Holdings | None
    dying_s: float = 0.0  # how long before this its exit began


class WorkerActivity(Struct, frozen=True, gc=False):
    worker: str
    activity: Activity
    silent_s: float
    stopped: bool


class Heartbeat(Message):
    signs: tuple[WorkerActivity, ...]
    hosts: tuple[str, ...] = ()  # its address on each path, or "" where that is down


class Relayed(Message):
    worker: str
    report: Report


class Signalled(Message):
    signal: int


class Recalled(Message):
    """The cluster's scheduler wants the node back. With no cause, it no longer does."""

    cause: str  # as in "is cordoned"
    is_for_good: bool = False  # its agent is to exit once it holds no rank


class Saved(Message):
    ticket: int
    path: str | None
    error: str = ""
    took_s: float = 0.0


class Loaded(Message):
    generation: int
    holdings: tuple[Holdings, ...] | None
    refusals: tuple[str, ...]
    path: str = ""
    lost_a_node: bool = False


FromAgent = (
    Join | Ready | Outage | Adopted | Started | SpareSeen | Exited | Heartbeat | Relayed | Signalled | Saved | Loaded
    | Health | Imports | Recalled
)  # fmt: skip


class Layout(Message):
    """A node's part in the job. With no group it is a spare, and gives up any workers and state that it has."""

    nodes: int
    attempt: int
    entropy: int
    is_resumed: bool
    successors: tuple[Endpoint, ...]  # who saves the step if the coordinator is lost and no election can be held
    group: int | None = None
    routes: Routes | None = None
    is_placed: bool = False  # false while the group is still being moved here


class Adopt(Message):
    """Fill a group's snapshot stores: from its old node if that is among `sites`, else from its backups."""

    generation: int
    group: int
    sites: dict[int, Address]  # by group


class Forget(Message):
    """The job goes back in time, so the backups held for other nodes are wrong."""

    generation: int


class Launch(Message):
    worker: str  # a spare's name, or a new one
    rank: int
    start: Start
    generation: int


class Kill(Message):
    worker: str


class AvoidGpu(Message):
    """The worker's GPU is a last resort from here on."""

    worker: str


class Tell(Message):
    workers: tuple[str, ...] | None  # None: all that hold a rank
    order: Order


class Save(Message):
    ticket: int
    point: Point
    committed: int
    steps: int
    is_background: bool
    generation: int
    sites: tuple[Address, ...]  # by group


class Load(Message):
    generation: int
    sites: tuple[Address, ...]


class NewAttempt(Message):
    attempt: int


class Shutdown(Message):
    status: int
    signal: int
    reason: str = ""  # for this node's console
    is_final: bool = False  # the job is over, and starting it again would not help


ToAgent = (
    Recalled | Layout | Adopt | Forget | Imports | Launch | Kill | AvoidGpu | Tell | Save | Load | NewAttempt | Shutdown
)


class CheckpointTask(Message):
    """From an agent to the process that does a Save or a Load for it."""

    request: Save | Load
    workers: int
    secret: str
    root: str
    staging: str

    def failure(self, cause: str, lost_a_node: bool = False) -> Saved | Loaded:
        if isinstance(self.request, Save):
            return Saved(self.request.ticket, None, cause)
        refusal = f"the checkpoints in {self.root} could not be read: {cause}"
        return Loaded(self.request.generation, None, (refusal,), lost_a_node=lost_a_node)


# How an agent's line to the coordinator outlasts its connections.


class AskLeader(Message):
    pass


class LeaderInfo(Message):
    leader: Leader | None  # None while the node asked has no coordinator itself


class Attach(Message):
    line: str
    path: int
    is_new: bool


class Rewind(Message):
    """What follows on this connection starts after that many messages."""

    sent: int


class Ack(Message):
    received: int
    heartbeat: Heartbeat | None = None


class UnknownChannel(Message):
    """The coordinator has given up on this line."""


# Between a command and the coordinator.


class AskStatus(Message):
    pass


class AskMove(Message):
    rank: int | None = None
    node: str | None = None


class RankStatus(Struct, frozen=True):
    rank: int
    node: str
    pid: int | None
    protection: Protection | None = None


class SpareStatus(Struct, frozen=True):
    node: str
    pid: int
    ready: bool


JobState = Literal["starting", "running", "recovering", "waiting", "finished", "failed"]


class Status(Message):
    state: JobState
    step: int
    ranks: tuple[RankStatus, ...]
    spares: tuple[SpareStatus, ...] = ()
    generation: int = 0
    incidents: int = 0
    protection: str = ""
    coordinator: str = ""
    page: str = ""  # its address on the coordinator's node


class Outcome(Message):
    ok: bool
    text: str


Request = AskStatus | AskMove | HoldAtStep
Answer = Status | Outcome
