"""One Python process of the node, as its agent knows it."""

import signal
import time
from dataclasses import dataclass, field

from msgspec import structs

from samestep._agent.children import cpu_time_s, is_stopped, signal_group
from samestep._agent.devices import GpuView
from samestep._agent.last_words import LastWords, count_oom_kills
from samestep._agent.stack_taker import StackTaker
from samestep._agent.work_signs import WorkSigns
from samestep._agent.worker_record import WorkerRecord
from samestep._protocol import messages as m
from samestep._protocol.stacks import WorkerStack
from samestep._snapshots.store import SnapshotStore
from samestep._transport.liveness_lock import LivenessLock
from samestep._transport.streams import Stream

_QUIET_S = 0.5  # two heartbeats missed


@dataclass(eq=False)
class Process:
    """A worker, a spare or the fork server. It can be sent messages before it exists: they wait for its connection."""

    name: str
    pid: int | None = None  # None until a forked process has reported it
    gpu_view: GpuView | None = None  # of a spare that starts CUDA before it has a rank
    stream: Stream | None = None
    assignment: m.Assignment | None = None
    worker_record: WorkerRecord | None = None
    activity: m.Activity = field(default_factory=m.Activity)
    heard_at: float = field(default_factory=time.monotonic)
    is_killed: bool = False
    is_dismissed: bool = False  # it has been ordered to exit
    _backlog: list[m.ToWorker] = field(default_factory=list)
    _snapshot_store: SnapshotStore | None = None
    _liveness_lock: LivenessLock | None = None
    _pending_warm_ups: int = 0
    _last_words: LastWords | None = None
    _stack_taker: StackTaker | None = None
    _oom_kills: int = 0  # when it got its rank
    _work_signs: WorkSigns = field(default_factory=WorkSigns)
    _cpu_time_s: float = 0.0  # at the last sample, if it has been silent since

    @property
    def is_warm(self) -> bool:
        return bool(self.stream) and not self._pending_warm_ups

    @property
    def is_holder(self) -> bool:
        return self.worker_record is not None and self.worker_record.is_holder

    @property
    def is_running(self) -> bool:
        """Whether it is training, and not halted or recovering."""
        return self.worker_record is not None and self.worker_record.running_in is not None

    def send(self, message: m.ToWorker) -> None:
        if self.stream:
            self.stream.send(message)
        else:
            self._backlog.append(message)

    def rename(self, name: str) -> None:
        self.name = name

    def warm_up(self, work: m.Imports | m.StartGpu) -> None:
        self.send(work)
        self._pending_warm_ups += 1

    def assign(self, assignment: m.Assignment, snapshot_store: SnapshotStore, gives_stacks: bool) -> None:
        if gives_stacks:
            self._stack_taker = StackTaker(self.send)
            assignment = structs.replace(assignment, stack_file=self._stack_taker.path)
        if assignment.start in (m.Start.FROM_SNAPSHOT, m.Start.FROM_TOP):
            self._last_words = LastWords()
            assignment = structs.replace(assignment, last_words=self._last_words.path)
        self._oom_kills = count_oom_kills()
        self.assignment = assignment
        self._snapshot_store = snapshot_store
        self.heard_at = time.monotonic()
        self.worker_record = WorkerRecord.of(assignment)
        self.send(assignment)

    def pass_order(self, order: m.Order) -> None:
        self.send(order)
        if self.worker_record:
            self.worker_record.on_order(order)
        if isinstance(order, m.Terminate):
            self.is_dismissed = True

    def kill(self) -> None:
        """A process whose pid is not known yet is killed as soon as it is."""
        self.is_killed = True
        if self.pid:
            signal_group(self.pid, signal.SIGKILL)

    def on_started(self, pid: int) -> None:
        self.pid = pid
        if self.is_killed:
            self.kill()

    def on_connected(self, stream: Stream) -> None:
        if self.stream and self.assignment:
            self._backlog = [self.assignment]  # it has started Python afresh
        self.stream = stream
        self._liveness_lock = None
        for message in self._backlog:
            stream.send(message)
        self._backlog = []

    def on_heard(self) -> None:
        self.heard_at = time.monotonic()
        self._cpu_time_s = 0.0
        if self._stack_taker:
            self._stack_taker.on_heard()

    def on_stacks(self, answer: m.OwnStacks) -> None:
        if self._stack_taker:
            self._stack_taker.on_answer(answer)

    async def take_stack(self) -> WorkerStack:
        if self._stack_taker is None:
            return WorkerStack(note="samestep takes no stacks under --transparent, --no-python or PYTHON_EXEC")
        if not (self.pid and self._liveness_lock):  # which comes with its first heartbeat
            return WorkerStack(note="its process is starting")
        stack = await self._stack_taker.take(self.pid)
        return stack if stack.note else structs.replace(stack, is_waiting=self.activity.waiting)

    def on_activity(self, activity: m.Activity) -> None:
        self.activity = activity
        if self.pid and not self._liveness_lock:
            self._liveness_lock = LivenessLock(self.pid)

    def on_warmed(self) -> None:
        self._pending_warm_ups -= 1

    def on_exit(self, status: int) -> m.Exited:
        """Returns the report for the coordinator."""
        dying_s = self._liveness_lock.dying_s(self.heard_at) if self._liveness_lock else 0.0
        holdings = self._snapshot_store.holdings() if self._snapshot_store else None
        is_struck = status == -signal.SIGKILL and not self.is_killed
        is_out_of_memory = is_struck and count_oom_kills() > self._oom_kills
        exited = m.Exited(self.name, status, holdings, dying_s, self._take_last_words(), is_out_of_memory)
        self._snapshot_store = None
        if self._stack_taker:
            self._stack_taker.on_exit()
        if self.worker_record:
            self.worker_record.on_exit(exited)
        return exited

    def _take_last_words(self) -> str:
        last_words = self._last_words
        self._last_words = None
        if not (last_words and self.assignment):
            return ""
        return last_words.take(self.assignment.stderr if self.is_holder else self.assignment.muted_log)

    def sample_activity(self) -> m.WorkerActivity:
        stopped = False
        if self.pid and time.monotonic() - self.heard_at > _QUIET_S:
            # A long call that holds the GIL silences the heartbeat too, but uses the CPU.
            stopped = is_stopped(self.pid)
            before_s = self._cpu_time_s
            self._cpu_time_s = cpu_time_s(self.pid)
            if before_s and before_s != self._cpu_time_s and not stopped:
                self.heard_at = time.monotonic() - _QUIET_S
        now = time.monotonic()
        region = self._stack_taker.region_if_unheard() if self._stack_taker else None
        activity = structs.replace(self.activity, region=region) if region else self.activity
        work = self._work_signs.sample(self.pid, activity, now) if self.pid else m.Work.NONE
        unheard_s = self._stack_taker.unheard_s if self._stack_taker else 0.0
        return m.WorkerActivity(self.name, self.activity, now - self.heard_at, stopped, work, unheard_s, region)
