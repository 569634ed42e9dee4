"""Gets a worker's Python stacks within a bounded time, whether it runs, holds the GIL or is frozen."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from samestep._agent import stack_text
from samestep._agent.children import is_stopped
from samestep._linux import signal_thread
from samestep._protocol import messages as m
from samestep._protocol.stacks import ThreadStack, WorkerStack
from samestep._transport.stack_file import DumpTrigger, StackFile

_POLL_S = 0.01
_QUIET_S = 0.4
_GIL_HELD_AFTER_S = 1.0  # without a message, where five heartbeats are due

HOLDS_GIL = "one of its threads holds the GIL"
FROZEN = "its process is stopped, so it gives no stack"
NO_ANSWER = f"it gave no stack within {m.STACK_PATIENCE_S:g} s"
EXITED = "it has exited"


def _thread_status(pid: int, thread_id: int) -> dict[str, str]:
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/task/{thread_id}/status").read_text(errors="replace").splitlines()
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {}


def _has_signal(status: dict[str, str], mask: str, number: int) -> bool:
    return bool(int(status.get(mask, "0"), 16) >> (number - 1) & 1)


class StackTaker:
    """One for each worker. It asks the worker's control thread, and has faulthandler step in if that can't run."""

    def __init__(self, send: Callable[[m.ToWorker], None]) -> None:
        self._file = StackFile()
        self.path = self._file.path
        self._send = send
        self._answer: tuple[ThreadStack, ...] | None = None
        self._heard_at = time.monotonic()
        self._has_exited = False
        self._taking: asyncio.Task[WorkerStack] | None = None

    @property
    def unheard_s(self) -> float:
        return time.monotonic() - self._heard_at

    def region_if_unheard(self) -> m.Region | None:
        """It may have gone on to another since its last heartbeat."""
        return self._file.region() if self.unheard_s > _QUIET_S and not self._has_exited else None

    def on_heard(self) -> None:
        self._heard_at = time.monotonic()

    def on_answer(self, answer: m.OwnStacks) -> None:
        self._answer = answer.threads

    def on_exit(self) -> None:
        if not self._has_exited:
            self._has_exited = True
            self._file.close()

    async def take(self, pid: int) -> WorkerStack:
        """Requests that overlap get one answer."""
        if self._taking is None or self._taking.done():
            self._taking = asyncio.create_task(self._take(pid))
        return await asyncio.shield(self._taking)

    async def _take(self, pid: int) -> WorkerStack:
        self._answer = None
        self._send(m.AskOwnStacks())
        deadline = time.monotonic() + m.STACK_PATIENCE_S
        sent: DumpTrigger | None = None
        while True:
            await asyncio.sleep(_POLL_S)
            if self._has_exited:
                return WorkerStack(note=EXITED)
            if self._answer is not None:
                return self._result(self._answer)
            if is_stopped(pid):
                return self._result((), FROZEN)
            if sent and self._is_dump_complete(pid, sent):
                threads = stack_text.parse_dump(self._file.read_dump(), sent.main_thread_ident)
                return self._result(tuple(threads), HOLDS_GIL)
            if time.monotonic() > deadline:
                return self._result((), NO_ANSWER)
            if sent is None and self.unheard_s > _GIL_HELD_AFTER_S:
                sent = self._trigger_dump(pid)

    def _result(self, threads: tuple[ThreadStack, ...], note: str = "") -> WorkerStack:
        return WorkerStack(stack_text.tidy(threads), self._file.last_collectives(), note=note)

    def _trigger_dump(self, pid: int) -> DumpTrigger | None:
        """faulthandler reads the stacks with no lock, which is safe only while no thread runs Python code.

        That holds if the control thread sleeps, since such code would hand it the GIL. Otherwise it only lacks a CPU.
        """
        trigger = self._file.trigger()
        status = _thread_status(pid, trigger.native_thread_id)
        is_handled = trigger.signal and _has_signal(status, "SigCgt", trigger.signal)  # else the signal would kill it
        if not (is_handled and status.get("State", "").startswith("S")):
            return None
        self._file.clear_dump()
        return trigger if signal_thread(pid, trigger.native_thread_id, trigger.signal) else None

    def _is_dump_complete(self, pid: int, trigger: DumpTrigger) -> bool:
        """A signal is blocked while its handler runs."""
        if not self._file.read_dump():
            return False
        return not _has_signal(_thread_status(pid, trigger.native_thread_id), "SigBlk", trigger.signal)
