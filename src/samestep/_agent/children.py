"""Starts processes, each in a session of its own, sees them exit, and leaves none behind."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

import psutil

_log = logging.getLogger(__name__)

_PR_SET_CHILD_SUBREAPER = 36
_EARLY_EXITS_KEPT = 256
_POLL_S = 0.01

# Ends every listed process group once its standard input closes, which it does even if the agent gets SIGKILL.
_REAPER = """
import os, signal, sys
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    signal.signal(number, signal.SIG_IGN)
groups = set()
for line in sys.stdin:
    if int(line) > 0:
        groups.add(int(line))
    else:
        groups.discard(-int(line))
for group in groups:
    try:
        os.killpg(group, signal.SIGKILL)
    except OSError:
        pass
"""


def signal_group(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def cpu_time_s(pid: int) -> float:
    """0 for a process that is gone."""
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return 0.0
    return times.user + times.system


def _own_children() -> list[int]:
    # `Process.children` fails where /proc denies access to other users' processes.
    return [process.pid for process in psutil.process_iter(["ppid"]) if process.info["ppid"] == os.getpid()]


def _spawn(
    command: Sequence[str], environment: Mapping[str, str], outputs: Mapping[int, str | None], stdin_fd: int | None
) -> int:
    """Uses subprocess, because os.posix_spawn in conda's Python can't start a session."""
    with ExitStack() as stack:
        files = {fd: stack.enter_context(open(path, "ab")) for fd, path in outputs.items() if path}
        child = subprocess.Popen(
            command,
            env=environment,
            stdin=stdin_fd,
            stdout=files.get(1),
            stderr=files.get(2),
            close_fds=False,
            start_new_session=True,
        )
    child.returncode = 0  # or subprocess would try to collect its exit, which is for `Children` to see
    return child.pid


class Children:
    """Reaps every child of this process, so no other code here can wait for an exit status.

    When a child that it watches exits, the rest of that child's process group is killed.
    """

    def __init__(self) -> None:
        # As a subreaper we become the parent of spares, which another process forks, and of a dead worker's orphans.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._watchers: dict[int, Callable[[int], None]] = {}
        self._early_exits: dict[int, int] = {}  # statuses by pid, of children that exited before `adopt`
        reader, self._reaper_pipe = os.pipe()
        command = [sys.executable, "-I", "-S", "-c", _REAPER]
        _spawn(command, os.environ, {}, reader)
        os.close(reader)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_exit: Callable[[int], None],
        outputs: Mapping[int, str | None] | None = None,
        stdin_fd: int | None = None,
    ) -> int:
        pid = _spawn(command, environment, outputs or {}, stdin_fd)
        _log.debug("started pid %d: %s", pid, command[0])  # not the arguments, which may hold a secret
        self._early_exits.pop(pid, None)
        self.adopt(pid, on_exit)
        return pid

    def adopt(self, pid: int, on_exit: Callable[[int], None]) -> None:
        """Calls `on_exit` with the child's status, even if it has already exited."""
        if pid in self._early_exits:
            asyncio.get_running_loop().call_soon(on_exit, self._early_exits.pop(pid))
        else:
            self._watchers[pid] = on_exit
            self._tell_reaper(pid)

    def _tell_reaper(self, group: int) -> None:
        with suppress(BrokenPipeError):
            os.write(self._reaper_pipe, b"%d\n" % group)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                self._on_exit(pid, os.waitstatus_to_exitcode(wait_status))

    def _on_exit(self, pid: int, status: int) -> None:
        _log.debug("pid %d exited with status %d", pid, status)
        watcher = self._watchers.pop(pid, None)
        if watcher:
            signal_group(pid, signal.SIGKILL)  # loader workers would keep a dead rank's sockets open
            self._tell_reaper(-pid)
            watcher(status)
            return
        self._early_exits[pid] = status
        if len(self._early_exits) > _EARLY_EXITS_KEPT:
            oldest = next(iter(self._early_exits))
            del self._early_exits[oldest]

    async def end_all(self, timeout_s: float = 10.0) -> None:
        """Also kills processes that left their worker's process group: as orphans they have become our children."""
        os.close(self._reaper_pipe)
        self._reaper_pipe = os.open(os.devnull, os.O_WRONLY)
        for _ in range(int(timeout_s / _POLL_S)):
            pids = _own_children()
            if not pids:
                return
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            await asyncio.sleep(_POLL_S)
