"""Runs the processes that write and read checkpoints on this node."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from samestep._agent.children import Children, signal_group
from samestep._linux import memfd_create
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._protocol.phrases import name_exit
from samestep._protocol.urls import without_credentials
from samestep._snapshots.checkpoints.places import describe_error, newest_step
from samestep._transport import addresses
from samestep._transport.threads import in_thread

_START_S = 120.0  # for importing torch from a slow file system
_REPORT_EVERY_S = 5.0
_LISTING_S = 30.0


async def find_newest_step(places: tuple[str, ...]) -> int | None:
    """A job that can't tell whether it has a checkpoint must not start from scratch."""
    try:
        async with asyncio.timeout(_LISTING_S):
            return await in_thread(lambda: newest_step(places))
    except Exception as error:  # the libraries behind fsspec have errors of their own
        cause = "no answer" if isinstance(error, TimeoutError) else describe_error(error, places)
        raise SamestepError(
            f"can't list the checkpoints in {without_credentials(places[0])} ({cause}); "
            "check --checkpoint-dir, its server and your credentials"
        ) from None


@dataclass(eq=False)
class _Leading:
    """A save or a load that this node leads."""

    task: m.CheckpointTask
    request: m.Save | m.Load
    exchange: int
    touched_ns: int
    due_at: float  # of its next sign of progress
    reported_at: float
    pid: int = 0


class Checkpointer:
    """Leads one task at a time, and helps another node with one at a time.

    Every task that it leads gets exactly one answer, also if its process is replaced, dies or hangs. A killed process
    is not waited for, because one that is stuck in a file system may never exit.
    """

    def __init__(self, children: Children, listen_on: str, report: Callable[[m.FromAgent], None]) -> None:
        self._children = children
        self._listen_on = listen_on
        self._report = report
        self._leading: _Leading | None = None
        self._helper_pids: set[int] = set()
        self.saved_step: int | None = None  # of the last checkpoint that it published

    def start(self, task: m.CheckpointTask) -> None:
        if isinstance(task.request, m.Help):
            self._help(task)
            return
        self._give_up("another save or load took its place")
        try:
            self._lead(task, task.request)
        except OSError as error:
            self._report(task.failure(f"its process could not be started ({error.strerror})"))

    def cancel(self) -> None:
        """For a new coordinator, which expects no answer."""
        self._stop_helping()
        if self._leading:
            signal_group(self._leading.pid, signal.SIGKILL)
            self._leading = None

    def watch(self) -> None:
        leading = self._leading
        if leading is None:
            return
        now = time.monotonic()
        touched_ns = os.fstat(leading.exchange).st_mtime_ns
        if touched_ns != leading.touched_ns:
            leading.touched_ns = touched_ns
            leading.due_at = now + leading.request.patience_s
        if now > leading.due_at:
            self._give_up(f"it made no progress for {leading.request.patience_s:g} s")
        elif isinstance(leading.request, m.Save) and now - leading.reported_at > _REPORT_EVERY_S:
            leading.reported_at = now
            self._report(m.StillSaving(leading.request.ticket))

    def _give_up(self, cause: str) -> None:
        leading = self._leading
        if leading:
            self._leading = None
            signal_group(leading.pid, signal.SIGKILL)
            self._report(leading.task.failure(cause))

    def _lead(self, task: m.CheckpointTask, request: m.Save | m.Load) -> None:
        def on_exit(status: int) -> None:
            if self._leading is not leading:
                return
            self._leading = None
            if status:
                self._report(task.failure(f"its process ended: {name_exit(status)}"))
                return
            answer = msgspec.msgpack.decode(os.pread(exchange, os.fstat(exchange).st_size, 0), type=m.Saved | m.Loaded)
            if isinstance(request, m.Save) and answer.path:
                self.saved_step = request.steps
            self._report(answer)

        with addresses.bind(self._listen_on) as listener:
            exchange = _write_task(task)
            now = time.monotonic()
            leading = _Leading(task, request, exchange, os.fstat(exchange).st_mtime_ns, now + _START_S, now)
            leading.pid = self._spawn(exchange, on_exit, listener.fileno())
            self._leading = leading
            if len(request.own_groups) < len(request.store_addresses):
                self._report(m.HelpWanted(addresses.port_of(listener)))

    def _help(self, task: m.CheckpointTask) -> None:
        self._stop_helping()
        try:
            pid = self._spawn(_write_task(task), lambda _: self._helper_pids.discard(pid))
        except OSError:
            return  # the leader does this node's part
        self._helper_pids.add(pid)

    def _stop_helping(self) -> None:
        for pid in self._helper_pids:
            signal_group(pid, signal.SIGKILL)

    def _spawn(self, exchange: int, on_exit: Callable[[int], None], stdin_fd: int | None = None) -> int:
        """Closes `exchange` after `on_exit`."""

        def finish(status: int) -> None:
            on_exit(status)
            os.close(exchange)

        command = [sys.executable, "-P", "-m", "samestep._snapshots.checkpoints", f"/proc/{os.getpid()}/fd/{exchange}"]
        variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        # The process inherits the mask. Slurm sends SIGTERM to every process, and again while the step is being saved.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            return self._children.start(command, variables, finish, stdin_fd=stdin_fd)
        except OSError:
            os.close(exchange)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _write_task(task: m.CheckpointTask) -> int:
    exchange = memfd_create("samestep-checkpoint-task")
    os.write(exchange, msgspec.msgpack.encode(task))
    return exchange
