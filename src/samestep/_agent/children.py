"""Starts processes, each in a session of its own, sees them exit, and leaves none behind."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_EARLY_EXITS_KEPT = 256

# Ends every listed process group once its standard input closes, which it does even if the agent gets SIGKILL.
_REAPER = """
import os, signal, sys
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    signal.signal(number, signal.SIG_IGN)
groups = set()
for line in sys.stdin:
    (groups.add if int(line) > 0 else groups.discard)(abs(int(line)))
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
    return _stat(pid)[:1] in (["T"], ["t"])


def cpu_ticks(pid: int) -> int:
    return sum(map(int, _stat(pid)[11:13]))


def _stat(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def _spawn(
    command: Sequence[str], environment: Mapping[str, str], outputs: Mapping[int, str | None], stdin_fd: int | None
) -> int:
    """Not os.posix_spawn, which in conda's Python can't start a session."""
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
    def __init__(self) -> None:
        # Spares are forked by another process and handed up to us. So are the orphans of a dead worker.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._watchers: dict[int, Callable[[int], None]] = {}
        self._early_exits: dict[int, int] = {}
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
        self._early_exits.pop(pid, None)
        self.adopt(pid, on_exit)
        return pid

    def adopt(self, pid: int, on_exit: Callable[[int], None]) -> None:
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
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = found[0], os.waitstatus_to_exitcode(found[1])
                if on_exit := self._watchers.pop(pid, None):
                    signal_group(pid, signal.SIGKILL)  # loader workers would keep a dead rank's sockets open
                    self._tell_reaper(-pid)
                    on_exit(status)
                else:
                    self._early_exits = dict([*self._early_exits.items(), (pid, status)][-_EARLY_EXITS_KEPT:])

    async def end_all(self, patience_s: float = 10.0) -> None:
        """Also those that left their worker's process group: as orphans they have become our children."""
        os.close(self._reaper_pipe)
        self._reaper_pipe = os.open(os.devnull, os.O_WRONLY)
        for _ in range(int(patience_s / 0.01)):
            pids = [int(entry) for entry in os.listdir("/proc") if entry.isdigit()]
            if not (ours := [pid for pid in pids if _stat(pid)[1:2] == [str(os.getpid())]]):
                return
            for pid in ours:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            await asyncio.sleep(0.01)
