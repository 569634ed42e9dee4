"""Tells an agent when a worker began to die, so that a pause counts from then.

An exit is reported, and sockets are closed, only once the process's memory has been freed, which takes tens of
milliseconds and more. A robust mutex is let go before that. This is for the record only: no recovery waits for it.
"""

import ctypes
import errno
import mmap
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from samestep._linux import memfd_create

_libc = ctypes.CDLL(None)
_PROCESS_SHARED = 1
_ROBUST = 1
_Mutex = ctypes.c_char * 128  # larger than any pthread_mutex_t
_Timespec = ctypes.c_long * 2
_RECHECK_S = 60


def _name(pid: int) -> str:
    return f"samestep-liveness-lock-{pid}"  # a forked process has its parent's too


def hold() -> object:
    """Holds the lock until the calling thread ends. The result must be kept for as long."""
    with suppress(OSError):
        fd = memfd_create(_name(os.getpid()))
        os.ftruncate(fd, mmap.PAGESIZE)
        mutex = _Mutex.from_buffer(mmap.mmap(fd, 0))
        attributes = (ctypes.c_long * 4)()
        os.close(fd)  # the mapping has its own
        _libc.pthread_mutexattr_init(attributes)
        _libc.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED)
        _libc.pthread_mutexattr_setrobust(attributes, _ROBUST)
        _libc.pthread_mutex_init(mutex, attributes)
        _libc.pthread_mutex_lock(mutex)
        return mutex
    return None


def _find(pid: int) -> mmap.mmap | None:
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError, ValueError):
                if os.readlink(link) == f"/memfd:{_name(pid)} (deleted)":
                    with link.open("r+b") as file:
                        return mmap.mmap(file.fileno(), mmap.PAGESIZE)
    return None


class LivenessLock:
    """The agent's end. It learns nothing about a process that does not hold its lock yet."""

    def __init__(self, pid: int) -> None:
        self.released_at: float | None = None  # monotonic
        with suppress(RuntimeError):  # no thread to be had
            threading.Thread(target=self._watch, args=(pid,), name="samestep-liveness-lock", daemon=True).start()

    def _watch(self, pid: int) -> None:
        memory = _find(pid)
        if not memory:
            return
        mutex = _Mutex.from_buffer(memory)
        result = errno.ETIMEDOUT
        while result == errno.ETIMEDOUT and Path(f"/proc/{pid}").exists():
            result = _libc.pthread_mutex_timedlock(mutex, _Timespec(int(time.time()) + _RECHECK_S, 0))
        if result == errno.EOWNERDEAD:
            self.released_at = time.monotonic()
        if result in (0, errno.EOWNERDEAD):
            _libc.pthread_mutex_unlock(mutex)  # or libc's list of this thread's mutexes would point into freed memory

    def dying_s(self, heard_at: float) -> float:
        """How long the process took to exit, at most since its last sign of life."""
        return 0.0 if self.released_at is None else time.monotonic() - max(self.released_at, heard_at)
