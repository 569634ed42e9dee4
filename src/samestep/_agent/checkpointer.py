"""Runs the process that writes or reads a checkpoint, one at a time."""

import os
import signal
import sys
from collections.abc import Callable

import msgspec

from samestep._agent.children import Children, signal_group
from samestep._linux import memfd_create
from samestep._protocol import messages as m


class Checkpointer:
    """A new task starts only once the process of the last has exited, and a cancelled task reports nothing."""

    def __init__(self, children: Children, report: Callable[[m.FromAgent], None]) -> None:
        self._children = children
        self._report = report
        self._pid: int | None = None
        self._next: m.CheckpointTask | None = None
        self._is_wanted = False

    def start(self, task: m.CheckpointTask) -> None:
        """Cancels any task that is under way."""
        self.cancel()
        self._next = task
        if self._pid is None:
            self._start_next()

    def cancel(self) -> None:
        self._is_wanted = False
        self._next = None
        if self._pid:
            signal_group(self._pid, signal.SIGKILL)

    def _start_next(self) -> None:
        task = self._next
        self._next = None
        self._pid = None
        if task is None:
            return
        exchange = memfd_create("samestep-checkpoint-task")  # the process overwrites its task with the result
        os.write(exchange, msgspec.msgpack.encode(task))

        def on_exit(status: int) -> None:
            data = os.pread(exchange, os.fstat(exchange).st_size, 0)
            os.close(exchange)
            if self._is_wanted:
                failure = task.failure(f"its process ended with status {status}")
                self._report(failure if status else msgspec.msgpack.decode(data, type=m.Saved | m.Loaded))
            self._start_next()

        command = [sys.executable, "-P", "-m", "samestep._snapshots.checkpoints", f"/proc/{os.getpid()}/fd/{exchange}"]
        variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        # The process inherits the mask. Slurm sends SIGTERM to every process, and again while the step is being saved.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            self._pid = self._children.start(command, variables, on_exit)
            self._is_wanted = True
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
