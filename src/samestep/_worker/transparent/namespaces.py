"""The namespaces that let a copy of a process tree come up beside the original, or on a host with other clocks."""

import ctypes
import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from samestep._protocol.errors import SamestepError

PRIVATE = Path("/run/samestep")  # in each sandbox a file system of its own, which vanishes with it
FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_NEW_TIME = 0x80
_NEW_MOUNTS = 0x20000
_NEW_PIDS = 0x20000000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_RESERVED_PIDS = 300  # the kernel never wraps around to these, so they stay free for the sandbox's threads and CRIU

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result:
        raise SamestepError(f"can't {what} ({os.strerror(ctypes.get_errno())})")


def run_as_init(main: Callable[[int], int]) -> NoReturn:
    """Runs `main` as the first process of new pid and mount namespaces, and gives it our pid.

    This process represents it outside: it gets our signals, and we end with the status that it returns. The kernel
    would not let it die of a signal of its own.
    """
    outer_pid = os.getpid()
    _check(_libc.unshare(_NEW_PIDS | _NEW_MOUNTS), "make pid and mount namespaces")
    reader, writer = os.pipe()
    init = _fork_session()
    if init == 0:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        _mount()
        os.write(writer, b"%d" % main(outer_pid))
        os._exit(0)
    os.close(writer)
    own_status = _forward_signals(init)
    _end_with(int(os.read(reader, 16) or own_status))


def fork_under_reaper() -> None:
    """Returns in a child. Its parent takes in all orphans, so that a daemon stays in the tree that is dumped."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = _fork_session()
    if child:
        _end_with(_forward_signals(child))


def _fork_session() -> int:
    """The parent's signals stay blocked, for `_forward_signals`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    child = os.fork()
    if child == 0:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return child


def _forward_signals(child: int) -> int:
    """Passes signals on to the child's group until it exits, and returns its status."""
    while True:
        number = signal.sigwaitinfo(signal.valid_signals()).si_signo
        if number != signal.SIGCHLD:
            with suppress(ProcessLookupError):
                send = os.killpg if os.getpgid(child) == child else os.kill
                send(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])


def _end_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    os._exit(status)


def _mount() -> None:
    _check(_libc.mount(None, b"/", None, _MS_REC | _MS_SLAVE, None), "keep its mounts to itself")
    _check(_libc.mount(b"proc", b"/proc", b"proc", 0, None), "mount /proc")
    PRIVATE.mkdir(mode=0o700, exist_ok=True)
    _check(_libc.mount(b"tmpfs", bytes(PRIVATE), b"tmpfs", 0, b"mode=700,size=90%"), f"mount {PRIVATE}")


def number_pids_from(pid: int) -> None:
    """Scripts name files after their pid, so ranks must not all get the same."""
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(max(pid, _RESERVED_PIDS) - 1))


def take_own_clocks() -> None:
    """CRIU carries the monotonic clocks along only for a process in a time namespace. It must have one thread."""
    _check(_libc.unshare(_NEW_TIME), "make a time namespace")
    with open("/proc/self/ns/time_for_children") as namespace:
        _check(_libc.setns(namespace.fileno(), _NEW_TIME), "enter a time namespace")
