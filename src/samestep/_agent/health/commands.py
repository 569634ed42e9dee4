"""Runs a check that is a program, and gives up on one that hangs."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from samestep._linux import memfd_create
from samestep._protocol.phrases import printable

_KEPT_BYTES = 1 << 14


class StartProcess(Protocol):
    """Starts a process in a group of its own. The agent reaps every child, so `subprocess` would see no status."""

    def __call__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_exit: Callable[[int], None],
        outputs: Mapping[int, str | None] | None = None,
        stdin_fd: int | None = None,
    ) -> int: ...


@dataclass(frozen=True)
class CommandResult:
    """How a program ended, and the last that it printed."""

    status: int | None  # None if it hung
    last_lines: tuple[str, ...]


async def ends_within(future: asyncio.Future[Any], limit_s: float) -> bool:
    """Counts in slices, so that a time when we were suspended ourselves is not held against it."""
    for _ in range(10):
        await asyncio.wait([future], timeout=limit_s / 10)
    return future.done()


async def run(
    start: StartProcess, command: Sequence[str], limit_s: float, variables: Mapping[str, str]
) -> CommandResult:
    exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
    with open(memfd_create("samestep-check"), "rb") as output, open(os.devnull) as nothing:
        outputs = dict.fromkeys((1, 2), f"/proc/self/fd/{output.fileno()}")
        pid = start(command, {**os.environ, **variables}, exited.set_result, outputs, nothing.fileno())
        try:
            await ends_within(exited, limit_s)
        finally:
            if not exited.done():
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
        output.seek(max(0, os.fstat(output.fileno()).st_size - _KEPT_BYTES))
        lines = output.read(_KEPT_BYTES).decode(errors="replace").splitlines()
    shown = [printable(line).strip()[:400] for line in lines]
    return CommandResult(exited.result() if exited.done() else None, tuple(filter(None, shown))[-4:])
