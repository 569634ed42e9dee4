"""Every control message, grouped by the connection that it travels on.

    worker ── FromWorker ──▶ agent ── FromAgent ──▶ coordinator ◀── Request ── command
           ◀── ToWorker ───        ◀── ToAgent ───              ─── Answer ──▶

A worker speaks only to its own agent, apart from the address exchange. The agent passes a worker's `Report` on to the
coordinator in `Relayed`, and gets the coordinator's `Order` for it in `Tell`.

An agent's channel to the coordinator has one connection on each network path, and outlasts them: each message is kept
until it is acknowledged, and is delivered once and in order. A command opens a connection for one request.

A `generation` is the number of one set of process groups. Each halt begins a new one, and a message of an earlier one
is ignored. A message's tag on the wire is its class name, so all nodes of a job must run the same version.
"""

from enum import IntEnum, StrEnum
from typing import Literal

from msgspec import Struct, field

from samestep._protocol.cluster import Address, Endpoint, Leader, Ports, Routes, Stripe
from samestep._protocol.events import OpenPause, RunOutcome
from samestep._protocol.exactness import ExactnessRecord
from samestep._protocol.health import HealthIssue, HealthVerdict
from samestep._protocol.points import Holdings, Point, Position, Spans
from samestep._protocol.program import Program
from samestep._protocol.stacks import StackGroup, ThreadStack, WorkerStack
from samestep._protocol.urls import without_credentials

PATIENCE_S = 60.0  # a save or a load that makes no progress for this long has failed
STACK_PATIENCE_S = 3.0  # how long an agent waits for a worker's stack
LINK_PATIENCE_S = 3.0  # a link over which no connection can be made for this long is broken


class Message(Struct, tag=True, gc=False):
    """The base of all messages. None is in a reference cycle, and the collector would stall on thousands of them."""


# A worker's reports to the coordinator.


class Region(StrEnum):
    """The part of the script that a worker is in. Each has its own limit for a hang."""

    SETUP = "set-up"
    FIRST_STEPS = "first steps"
    STEP = "step"
    PROTECTED = "protected function"
    BETWEEN = "between steps"
    HELD = "held"
    FINISHED = "finished"


SLOW_REGIONS = (Region.SETUP, Region.FIRST_STEPS, Region.PROTECTED, Region.BETWEEN)  # they compile, evaluate and save


class Work(IntEnum):
    """What an agent sees of a worker that makes no progress."""

    NONE = 0
    BUSY = 1  # it uses the CPU or waits for a disk, as an endless loop or a hung server would also have it do
    ADVANCING = 2  # it reads or writes, or computes in ever other functions


class Activity(Message):
    """A worker's heartbeat to its agent: where it is in the script. The agent passes it on in `Heartbeat`."""

    region: Region = Region.SETUP
    calls: int = 0  # the number of the marked call that it is in, or of the next
    steps: int = 0
    function: str = ""
    ticks: int = 0  # rises with any progress
    waiting: bool = False  # for other ranks
    connecting: bool = False
    ran_out: bool = False  # a loop has ended since the last marked call
    longest_step_s: float = 0.0
    stack_changes: int = 0  # rises while it makes no progress, if the script's Python stacks change


class ProtectionReport(Message):
    """From a worker: how much of its state has a replica or a backup."""

    # `status --json` has these two under their stored names.
    replica_bytes: int = field(name="twin_bytes")
    backup_bytes: int = field(name="shadow_bytes")
    memory_bytes: int  # what the snapshot store takes
    settled: bool = False
    gap: str = ""  # what is not protected, and why
    replica_sets: tuple[Spans, ...] = ()  # it relies on another rank in each
    has_own_units: bool = False  # parameters with no replica, which --backup-every is about


class UsesSamestep(Message):
    """From a worker: its script has attached samestep."""

    after_all: bool = True  # False from a script whose Trainer turns out to be one that we can't protect


class CollectiveFailed(Message):
    """From a worker: a collective failed, or as a replacement it could not copy its state."""

    generation: int
    error: str
    monotonic_ns: int = 0  # when the worker saw it


class Checksums(Struct, frozen=True, gc=False):
    """Of what a worker shares with each set of its replicas."""

    sets: tuple[tuple[Spans, tuple[int, ...]], ...]
    unchecked_steps: int | None  # since it last saw all replicas agree
    is_replacement: bool = False
    has_tried: bool = False  # it has run this step's body, and dropped it
    # The call of its last update, and for each set a checksum of the signs of some gradients then.
    gradient_signs: tuple[int, tuple[tuple[Spans, int], ...]] | None = None


class Halted(Message):
    """From a worker that uses NCCL: it trusts no result any more, and needs an Abort before it can park."""

    generation: int


class Parked(Message):
    """From a worker: it has stopped for a recovery at this position, and waits for orders."""

    generation: int
    position: Position
    checksums: Checksums | None = None


class ReplicasDiffer(Message):
    """From a worker: a vote showed that replicas differ, so the call was not committed."""

    call: int


class StepTimed(Message):
    """From a worker: how long its own work takes in a step, for finding stragglers."""

    role: int  # the same on ranks that have the same parameters and collectives
    work_s: float
    step_s: float


class BackupCost(Message):
    """From a worker, once: its steps wait long for their backups."""

    wait_s: float  # in each step
    step_s: float  # with that wait


class Prepared(Message):
    """From a replacement: it has run the set-up and its warm-up, and waits for `Resume`."""


class Restored(Message):
    """From a replacement: it has its rank's state, and waits for `Go`."""

    copied_bytes: int = 0
    copy_s: float = 0.0


class Running(Message):
    """From a worker: it has connected the groups of this generation, and trains again."""

    generation: int


class AtBoundary(Message):
    """From a worker: it waits between two steps, before this call."""

    call: int
    paused: bool  # for a move, and not only for `HoldAtStep`


class Spilled(Message):
    """From a worker, in answer to `Spill`: what its snapshot store holds."""

    holdings: Holdings


class CheckpointStaged(Message):
    """From a worker: its part of a background checkpoint is in its snapshot store."""

    point: Point | None  # None if there was no room
    steps: int


class Finished(Message):
    """From a worker: it has reached the end of the script, and waits for `Release`."""

    calls: int
    steps: int


class Raised(Message):
    """From a worker about to exit. A `bug` is tried once more, a `misuse` is not, and `unfit` is no one's fault."""

    kind: Literal["bug", "misuse", "unfit"]
    summary: str
    committed: int
    traceback: str = ""
    monotonic_ns: int = 0  # when it was raised


class WantsMove(Message):
    """From a worker that got SIGTERM: it asks for its rank to be moved to a spare."""


class WorkerNotice(Message):
    """From a worker: a line for the console and the event log."""

    text: str
    inexact: bool = False  # it says why the recovery under way, or else the latest, is inexact
    uncarried: bool = False  # it names state that changes and that a replacement would not get
    is_repeat: bool = False  # its agent has kept it for a new coordinator, and the last one may have had it


class DataReplay(Message):
    """From a worker that passes over earlier items of its data, and takes long. The last one has `done == total`."""

    done: int
    total: int
    left_s: float
    obstacle: str = ""  # why it can't jump, and the cure


# Under --transparent. An answer has its order's ticket.


class CollectiveCount(Struct, frozen=True, gc=False):
    """How many collectives a worker has issued on one channel, or must issue before it stops."""

    channel: str
    ranks: Spans
    count: int  # of the collectives issued on it


class CollectivesCounted(Message):
    """From a worker that is being held: how many collectives it has issued."""

    counts: tuple[CollectiveCount, ...]


class Acknowledged(Message):
    """From a worker: it has carried out the order with this ticket."""

    ticket: int | None  # None: the script has ended
    steps: int


class Declined(Message):
    """From a worker or its sandbox: the order can't be carried out, so the move fails."""

    ticket: int | None
    reason: str


class ReadyForDump(Message):
    """From an empty sandbox: it waits for a dump on this port."""

    port: int


class ProcessRestored(Message):
    """From a sandbox: it has restored the worker from its dump."""

    copied_bytes: int
    copy_s: float


Report = (
    ProtectionReport | UsesSamestep | CollectiveFailed | Halted | Parked | Prepared | Restored | Running | AtBoundary
    | Spilled | CheckpointStaged | Finished | Raised | WantsMove | WorkerNotice | ReplicasDiffer | StepTimed
    | BackupCost | CollectivesCounted | Acknowledged | Declined | ReadyForDump | ProcessRestored | DataReplay
)  # fmt: skip


# The coordinator's orders to a worker.


class Halt(Message):
    """From the coordinator: a recovery begins. Give up the groups, stop, and answer `Parked`."""

    generation: int


class Abort(Message):
    """From the coordinator: all have heard of the halt, so none will take an aborted NCCL kernel's output as valid."""


class CommitDecision(Message):
    """From the coordinator, to a worker that never heard the result of its vote: whether the call committed."""

    committed: bool


class Donor(Struct, frozen=True):
    """A rank that a worker can copy shared weights from."""

    rank: int
    address: Address
    is_live: bool  # else that is its agent's address, for its snapshot store


class Resume(Message):
    """From the coordinator, to a replacement: restore the state of this point, and answer `Restored`."""

    generation: int
    point: Point
    committed: int
    donors: tuple[Donor, ...]
    holder: Donor | None = None  # who keeps its backup, in a job of several nodes


class Repair(Message):
    """From the coordinator: copy what each set of replicas shares from that donor, and park again."""

    donors: tuple[tuple[Spans, Donor], ...]


class Connect(Message):
    """From the coordinator: begin to connect the groups of this generation, but use them only after `Go`."""

    generation: int


class Go(Message):
    """From the coordinator: connect the groups of this generation, answer `Running`, and go on from this point."""

    generation: int
    point: Point
    policy: int


class StepRequest(IntEnum):
    """What all ranks do at the entry of the next step, once a vote has carried it."""

    PAUSE = 1
    CHECKPOINT = 2
    BACKUP = 3  # a periodic one, for --backup-every


class Propose(Message):
    """From the coordinator to rank 0, whose next vote takes the step request to all ranks."""

    step_request: StepRequest


class HoldAtStep(Message):
    """From a drill, through the coordinator: wait before this step, for a fault. None lets the ranks go on."""

    step: int | None


class Unpause(Message):
    """From the coordinator: the move that the job paused for has been called off."""


class Spill(Message):
    """From the coordinator: copy state to the snapshot store on the worker's own node."""

    # If so, all that its store lacks, and then it answers `Spilled`. If not, its state with no replica; it parks again.
    with_replicas: bool = True


class Release(Message):
    """From the coordinator: every rank has finished the script, so the worker may exit."""


class Terminate(Message):
    """From the coordinator or the agent: exit, after flushing files."""

    signal: int  # 0: leave without running the script's handlers


# Under --transparent.


class Hold(Message):
    """From the coordinator: issue collectives only to reach these targets and the earlier ones, then let all finish."""

    ticket: int
    targets: tuple[CollectiveCount, ...]


class Disconnect(Message):
    """From the coordinator: close all connections, which a dump can't hold."""

    ticket: int


class Dump(Message):
    """From the coordinator: dump the worker, and send it to its new sandbox."""

    ticket: int
    address: Address  # of the new sandbox
    takes_store: bool  # the job's store moves too, so its keys go along


class Reconnect(Message):
    """From the coordinator: the move is over or has failed, so make the groups again and train on."""

    generation: int


Order = (
    Halt | Abort | CommitDecision | Resume | Repair | Connect | Go | Propose | HoldAtStep | Unpause | Spill | Release
    | Terminate | Hold | Disconnect | Dump | Reconnect
)  # fmt: skip


# Between a worker and its agent alone.


class Hello(Message):
    """From a new process to its agent: its first message."""

    worker: str
    pid: int


class Parsed(Struct, frozen=True):
    """Texts that a worker has parsed."""

    functions: tuple[tuple[str, int], ...] = ()  # the script's running ones, by file and first line
    patterns: tuple[tuple[str, int], ...] = ()  # regular expressions, with their flags
    traced_files: tuple[str, ...] = ()  # by torch.compile


class Imports(Message):
    """From a worker, passed on to all spares: the installed modules that the script loaded, and its variables."""

    modules: tuple[str, ...]
    environment: dict[str, str]
    attached: bool
    uses_gpu: bool = False
    parsed: Parsed = Parsed()

    def adds_to(self, earlier: "list[Imports]") -> bool:
        """Whether it says anything new, its modules apart."""
        has_attached = any(known.attached for known in earlier)
        has_used_gpu = any(known.uses_gpu for known in earlier)
        return (self.attached and not has_attached) or (self.uses_gpu and not has_used_gpu)


class StartGpu(Message):
    """From an agent to a spare, which answers `Warmed`. It can then serve only a rank that has these variables."""

    variables: dict[str, str]
    index: int
    script_variables: dict[str, str]  # the script's own, which may configure CUDA


class Warmed(Message):
    """From a spare to its agent: it has done the imports, or started its GPU."""


class Dumpable(Message):
    """From a worker to its sandbox: it is ready to be dumped."""


class Fork(Message):
    """From an agent to the process that has done the imports: fork a spare with this name."""

    worker: str


class Forked(Message):
    """To the agent, in answer to `Fork`."""

    worker: str
    pid: int


class PostAddress(Message):
    """From a worker to the address exchange, at rank 0's agent: where its peers in a group can reach it."""

    generation: int
    key: str
    value: bytes


class FetchAddresses(Message):
    """From a worker to the address exchange. It is answered once every key has been posted."""

    generation: int
    keys: tuple[str, ...]


class AddressesFetched(Message):
    """From the address exchange: the values, in the order of the keys."""

    values: tuple[bytes, ...]


class Reroute(Message):
    """From an agent to its workers: the job's addresses have changed."""

    routes: Routes


class AskOwnStacks(Message):
    """From an agent to a worker, which answers `OwnStacks`."""


class OwnStacks(Message):
    """From a worker to its agent: the Python stacks of the script's threads."""

    threads: tuple[ThreadStack, ...]


class Start(StrEnum):
    """Where a new worker gets its state."""

    FIRST = "first"
    FROM_TOP = "from the top"  # a replacement while the job is still in its set-up
    FROM_SNAPSHOT = "from the snapshot store"
    FROM_DUMP = "from a dump"  # under --transparent


class Assignment(Message):
    """From an agent to a new process or a spare: run the script as this rank."""

    rank: int
    world_size: int
    node_size: int
    start: Start
    is_rerun: bool  # the script is starting again from scratch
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
    last_words: str = ""  # where a replacement leaves its stack for the agent
    stack_file: str = ""  # where the agent reads its last collectives, and its stacks while it holds the GIL
    backup_every: int = 1
    source: bytes | None = None  # of the script, as the agent found it at its start


FromWorker = Report | Activity | Hello | Imports | Warmed | Forked | Dumpable | OwnStacks
ToWorker = Order | Assignment | Imports | StartGpu | Fork | Reroute | AskOwnStacks


# Between an agent and the coordinator.


class WorkerInfo(Struct, frozen=True):
    """The holder of a rank, as an agent describes it to a new coordinator."""

    worker: str
    pid: int | None
    start: Start
    running_in: int | None  # the generation, or None if it has been halted since


class RankReport(Struct, frozen=True):
    """What an agent has of one rank, for a new coordinator."""

    holdings: Holdings
    worker_info: WorkerInfo | None = None
    leaving: tuple[str, ...] = ()


class Join(Message):
    """An agent's first message to each coordinator, with all that one needs to take over a running job."""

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
    is_strict: bool = False
    checkpoint_step: int | None = None  # of the newest in its run directory
    is_fresh: bool = True  # it has never been in a job that had started
    group: int | None = None  # whose snapshot stores it has
    rank_slots: tuple[RankReport, ...] = ()
    released: bool = False
    domain: str = ""  # its NVLink domain or rack, if that is known
    stripe: Stripe = ()  # of its group
    program: Program = Program()


class Ready(Message):
    """From an agent, in answer to `NewAttempt`: the workers and state of the last attempt are gone."""

    attempt: int


class Outage(Message):
    """From an agent: its first path to the coordinator was down, and is up again."""

    lasted_s: float


class Health(Message):
    """From an agent: what its health checks have found."""

    issues: tuple[HealthIssue, ...] = ()
    free_gpus: int | None = None  # healthy ones; None on a node with no GPU
    fresh: tuple[HealthVerdict, ...] = ()  # for the event log
    blind_spots: tuple[str, ...] = ()  # sources that can't be read
    crowded: tuple[str, ...] = ()  # workers whose successor would find no GPU with room for it


class Adopted(Message):
    """From an agent, in answer to `Adopt`: what the group's snapshot stores hold."""

    generation: int
    group: int
    holdings: tuple[Holdings, ...] | None  # None if a peer could not be read
    copied_bytes: int = 0
    copy_s: float = 0.0


class StillAdopting(Message):
    """From an agent, while it carries out an `Adopt`: more bytes have arrived."""


class Started(Message):
    """From an agent: the worker of a `Launch` has this process."""

    worker: str
    pid: int


class SpareSeen(Message):
    """From an agent: it has this spare process."""

    worker: str
    pid: int
    ready: bool


class Exited(Message):
    """From an agent: a worker or a spare has exited, and left this in its rank's snapshot store."""

    worker: str
    status: int
    holdings: Holdings | None
    dying_s: float = 0.0  # how long before this its exit began
    last_words: str = ""  # of a replacement: its last output and stack
    is_out_of_memory: bool = False  # it got SIGKILL, and the kernel has killed for lack of memory since it started


class WorkerActivity(Struct, frozen=True, gc=False):
    """A worker's last heartbeat, and how long ago its agent got it."""

    worker: str
    activity: Activity
    silent_s: float
    stopped: bool
    work: Work = Work.NONE
    unheard_s: float = 0.0  # as `silent_s`, but use of the CPU is no sign of life
    region: Region | None = None  # where it is now, if `activity` is old


class Heartbeat(Message):
    """From an agent, at regular intervals: it is alive, and this is what its workers are doing."""

    activities: tuple[WorkerActivity, ...]
    hosts: tuple[str, ...] = ()  # its address on each path, or "" where that is down


class Relayed(Message):
    """From an agent: a report of one of its workers."""

    worker: str
    report: Report


class Signalled(Message):
    """From an agent: it got a signal that asks it to exit."""

    signal: int


class Reclaimed(Message):
    """Between an agent and the coordinator: the scheduler wants the node back or, with no cause, has relented."""

    cause: str  # as in "is cordoned"
    is_for_good: bool = False  # its agent is to exit once it holds no rank
    may_stay: bool = False  # the job may finish on it, so it still replaces a lost node if no other spare can
    within_s: float | None = None  # the node may lose its power this soon after the notice


class Saved(Message):
    """From an agent, in answer to `Save`. With no path, the checkpoint was not written."""

    ticket: int
    path: str | None
    error: str = ""
    took_s: float = 0.0
    is_last_place: bool = False  # it is about the node's temporary folder, after which no other place is left
    is_deposed: bool = False  # a later coordinator has the directory


class StillSaving(Message):
    """From an agent, every few seconds while it leads a save."""

    ticket: int


class HelpWanted(Message):
    """From an agent that leads a save or a load: its process waits on this port for those of the other nodes."""

    port: int


class Loaded(Message):
    """From an agent, in answer to `Load`. With no holdings, no checkpoint could be used."""

    generation: int
    holdings: tuple[Holdings, ...] | None
    refusals: tuple[str, ...]
    path: str = ""
    lost_a_node: bool = False
    is_unreadable: bool = False  # there may be a good checkpoint, which could not be read
    is_from_backup: bool = False  # the ranks go back to their periodic backups, and no checkpoint was read
    exactness: ExactnessRecord = ExactnessRecord()  # from the manifest


class EqualWorkers(Struct, frozen=True):
    """Workers of one node that stand at the same place. The stack is that of the first."""

    workers: tuple[str, ...]
    digests: tuple[int, int]  # of the place in the code and of the last collectives, to compare with other nodes
    stack: WorkerStack


class StacksTaken(Message):
    """From an agent, in answer to `TakeStacks`."""

    ticket: int
    found: tuple[EqualWorkers, ...]


class LinksProbed(Message):
    """From an agent, in answer to `ProbeLinks`."""

    ticket: int
    errors: dict[str, str]  # by the id of each peer that it could not connect to


FromAgent = (
    Join | Ready | Outage | Adopted | Started | SpareSeen | Exited | Heartbeat | Relayed | Signalled | Saved | Loaded
    | Health | Imports | Reclaimed | StillSaving | HelpWanted | StillAdopting | StacksTaken | LinksProbed
)  # fmt: skip


class Layout(Message):
    """From the coordinator: a node's part in the job. With no group it is a spare, and drops its workers and state."""

    nodes: int
    attempt: int
    entropy: int
    is_resumed: bool
    successors: tuple[Endpoint, ...]  # who saves the step if the coordinator is lost and no election can be held
    group: int | None = None
    routes: Routes | None = None
    is_placed: bool = False  # false while the group is still being moved here


class Adopt(Message):
    """From the coordinator: fill a group's snapshot stores, from its old node if that is listed, or its backups."""

    generation: int
    group: int
    store_addresses: dict[int, Address]  # by group


class Forget(Message):
    """From the coordinator: the job goes back to a checkpoint, so drop the backups held for other nodes."""

    generation: int


class Launch(Message):
    """From the coordinator: start a worker for this rank."""

    worker: str  # a spare's name, or a new one
    rank: int
    start: Start
    generation: int
    backup_every: int = 1


class Kill(Message):
    """From the coordinator: kill this worker."""

    worker: str


class AvoidGpu(Message):
    """From the coordinator: the worker's GPU is a last resort from here on."""

    worker: str


class Tell(Message):
    """From the coordinator: pass this order on to workers."""

    workers: tuple[str, ...] | None  # None: all that hold a rank
    order: Order


class Save(Message):
    """From the coordinator: lead the writing of a checkpoint from every node's snapshot stores."""

    ticket: int
    point: Point
    committed: int
    steps: int
    is_background: bool
    generation: int
    store_addresses: tuple[Address, ...]  # by group
    own_groups: tuple[int, ...] = ()  # those on the node that leads; each other group has a helper
    donors: tuple[Donor, ...] = ()  # for a final save: the ranks that can give replicated state, or their own
    place: int = 0  # in the node's list of places
    patience_s: float = PATIENCE_S
    exactness: ExactnessRecord = ExactnessRecord()  # for the manifest
    kept_steps: tuple[int, ...] = ()  # their checkpoints are not deleted to make room
    stripes: tuple[Stripe, ...] = ()  # by group


class Load(Message):
    """From the coordinator: lead the reading of the newest usable checkpoint into every node's snapshot stores."""

    generation: int
    store_addresses: tuple[Address, ...]
    own_groups: tuple[int, ...] = ()
    patience_s: float = PATIENCE_S
    tries_backups: bool = False  # periodic ones, which come before any checkpoint
    inexact_paths: tuple[str, ...] = ()  # checkpoints that --strict passes over
    stripes: tuple[Stripe, ...] = ()  # by group


class Help(Message):
    """From the coordinator: do this group's part of the save or load that another node leads."""

    leader: Address
    group: int


class TakeStacks(Message):
    """From the coordinator: say where each worker stands."""

    ticket: int
    suspects: tuple[str, ...] = ()  # workers that are not to share an entry with the others


class ProbeLinks(Message):
    """From the coordinator: try to connect to each of these agents."""

    ticket: int
    peers: dict[str, Address]  # by id


class NewAttempt(Message):
    """From the coordinator: the script starts again, so end all workers, drop their state, and answer `Ready`."""

    attempt: int


class Shutdown(Message):
    """From the coordinator: end the workers and exit."""

    status: int
    signal: int
    reason: str = ""  # for this node's console
    is_final: bool = False  # the job is over, and starting it again would not help
    last_line: str = ""  # for the console, once the workers can print no more


ToAgent = (
    Reclaimed
    | Layout
    | Adopt
    | Forget
    | Imports
    | Launch
    | Kill
    | AvoidGpu
    | Tell
    | Save
    | Load
    | Help
    | TakeStacks
    | ProbeLinks
    | NewAttempt
    | Shutdown
)


class CheckpointTask(Message):
    """From an agent to the process that does a Save, a Load or a Help for it."""

    request: Save | Load | Help
    workers: int
    secret: str
    places: tuple[str, ...]  # they may hold credentials, so they never leave the node
    term: int

    @property
    def is_for_last_place(self) -> bool:
        return isinstance(self.request, Save) and self.request.place == len(self.places) - 1

    def failure(self, cause: str, lost_a_node: bool = False, is_deposed: bool = False) -> Saved | Loaded:
        if isinstance(self.request, Save):
            return Saved(self.request.ticket, None, cause, is_last_place=self.is_for_last_place, is_deposed=is_deposed)
        assert isinstance(self.request, Load)
        refusal = f"the checkpoints in {without_credentials(self.places[0])} could not be read: {cause}"
        return Loaded(self.request.generation, None, (refusal,), lost_a_node=lost_a_node, is_unreadable=True)


# How an agent's channel to the coordinator outlasts its connections.


class AskLeader(Message):
    """From a node that looks for the coordinator, to any other."""


class LeaderInfo(Message):
    """From a node, in answer to `AskLeader`."""

    leader: Leader | None  # None while the node asked has no coordinator itself


class Attach(Message):
    """From an agent, first on each connection: the channel and the path that the connection serves."""

    line: str
    path: int
    is_new: bool


class Rewind(Message):
    """From either end of a channel: what follows on this connection starts after that many messages."""

    sent: int


class Ack(Message):
    """From either end of a channel: how many messages have arrived. An agent's carries its heartbeat."""

    received: int
    heartbeat: Heartbeat | None = None


class UnknownChannel(Message):
    """From the coordinator: it has given up on this channel, so the agent must join anew."""


# Between a command and the coordinator.


class AskStatus(Message):
    """From a command, which gets `Status`."""


class AskMove(Message):
    """From a command: move this rank, or all ranks of this node. It gets `Outcome` once the move is over."""

    rank: int | None = None
    node: str | None = None


class AskStacks(Message):
    """From a command, which gets `Stacks`."""


class Stacks(Message):
    """From the coordinator, in answer to `AskStacks`."""

    step: int
    groups: tuple[StackGroup, ...]  # the odd ones first


class RankStatus(Struct, frozen=True):
    """One rank in `Status`."""

    rank: int
    node: str
    pid: int | None
    protection: ProtectionReport | None = None
    unprotected: str = ""  # why it is not protected just now


class SpareStatus(Struct, frozen=True):
    """One spare in `Status`."""

    node: str
    pid: int
    ready: bool


JobState = Literal["starting", "running", "recovering", "waiting", "finished", "failed"]
# Finer than `JobState`, whose values are released. The last three are for a job whose coordinator can't be asked.
Condition = Literal[
    "waiting_for_nodes", "starting", "running", "stalled", "moving", "recovering", "waiting_for_spare", "stopping",
    RunOutcome, "no_answer", "killed", "not_ended",
]  # fmt: skip


class Status(Message):
    """From the coordinator, in answer to `AskStatus`."""

    state: JobState
    step: int
    ranks: tuple[RankStatus, ...]
    spares: tuple[SpareStatus, ...] = ()
    generation: int = 0
    incidents: int = 0
    protection: str = ""
    coordinator: str = ""
    page: str = ""  # its address on the coordinator's node
    inexact: tuple[str, ...] = ()  # why the result may differ from an undisturbed run's
    uncarried: tuple[str, ...] = ()  # state that a recovery would lose
    condition: Condition = "not_ended"
    reason: str = ""  # for the condition
    pause: OpenPause | None = None
    last_step_age_s: float | None = None
    spares_wanted: int = 0  # by --spares, on all nodes
    spare_nodes_wanted: int | None = None  # None if the job has not been told
    checkpoint_every_s: float = 0.0  # 0 for never
    time: float = 0.0  # of the answer, on the event log's time base


class Outcome(Message):
    """From the coordinator: whether a request succeeded, and a line for the user."""

    ok: bool
    text: str


Request = AskStatus | AskStacks | AskMove | HoldAtStep
Answer = Status | Stacks | Outcome
