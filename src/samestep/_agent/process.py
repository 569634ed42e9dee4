"""One Python process of the node, as its agent knows it."""

import time
from dataclasses import dataclass, field

from samestep._agent.children import cpu_ticks, is_stopped
from samestep._agent.devices import GpuView
from samestep._agent.worker_record import WorkerRecord
from samestep._protocol import messages as m
from samestep._snapshots.store import SnapshotStore
from samestep._transport.liveness_lock import LivenessLock
from samestep._transport.streams import Stream

_QUIET_S = 0.5  # two heartbeats missed


@dataclass(eq=False)
class Process:
    name: str
    pid: int | None = None
    stream: Stream | None = None
    backlog: list[m.ToWorker] = field(default_factory=list)
    assignment: m.Assignment | None = None
    snapshot_store: SnapshotStore | None = None
    worker_record: WorkerRecord | None = None
    liveness_lock: LivenessLock | None = None
    gpu_view: GpuView | None = None  # of a spare that starts CUDA before it has a rank
    unwarmed: int = 0  # lists of imports that it has yet to get through
    activity: m.Activity = field(default_factory=m.Activity)
    heard_at: float = field(default_factory=time.monotonic)
    cpu_ticks: int = 0
    is_doomed: bool = False
    is_dismissed: bool = False

    @property
    def is_warm(self) -> bool:
        return bool(self.stream) and not self.unwarmed

    def send(self, message: m.ToWorker) -> None:
        if self.stream:
            self.stream.send(message)
        else:
            self.backlog.append(message)

    def sign(self) -> m.WorkerActivity:
        stopped = False
        if self.pid and time.monotonic() - self.heard_at > _QUIET_S:
            # A long call that holds the GIL silences the heartbeat too, but uses the CPU.
            stopped, before, self.cpu_ticks = is_stopped(self.pid), self.cpu_ticks, cpu_ticks(self.pid)
            if before and before != self.cpu_ticks and not stopped:
                self.heard_at = time.monotonic() - _QUIET_S
        return m.WorkerActivity(self.name, self.activity, time.monotonic() - self.heard_at, stopped)
