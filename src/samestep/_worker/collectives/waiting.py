"""Waits on gloo that an abort always ends.

When a connection closes, gloo wakes every operation but the one whose bytes were on the wire. That one sleeps until
its timeout. So we never wait on gloo without a way out, and leave such an operation behind once it writes no more.
"""

import queue
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

import torch

from samestep._compat.c10d import unseen_by_autograd
from samestep._worker.collectives import gloo
from samestep._worker.collectives.link import Link

_SLICE_S = 0.05
SLICE = timedelta(seconds=_SLICE_S)
_NO_TIMEOUT = timedelta(0)


class LeftBehind(RuntimeError):
    """The operation will never finish, because its group was aborted."""


class _Waiter:
    """A thread that waits in our place."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[RuntimeError | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="samestep-wait", daemon=True).start()

    def wait_for(self, work: Any, link: Link, timeout: timedelta) -> None:
        # With the backend, since dropping that elsewhere would wait for the work too.
        self._jobs.put((work, link.native, timeout, torch.is_inference_mode_enabled()))

    def exit_when_done(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while self._do(self._jobs.get()):
            pass

    def _do(self, job: Any) -> bool:
        if job is None:
            return False
        work, _native, timeout, is_inference = job
        try:
            with unseen_by_autograd(is_inference):
                work.wait(timeout)
            self.results.put(None)
        except RuntimeError as error:
            self.results.put(error.with_traceback(None))
        return True


_idle: list[_Waiter] = []


class PolledWork:
    """A Work that a thread waits for, so that `is_completed` can become true without a blocking call."""

    def __init__(self, work: Any, link: Link) -> None:
        self.work = work
        self._waiter = _Waiter()
        self._waiter.wait_for(work, link, _NO_TIMEOUT)
        self._waiter.exit_when_done()

    @classmethod
    def of(cls, work: Any, link: Link) -> "PolledWork":
        return work if isinstance(work, cls) else cls(work, link)

    @classmethod
    def unwrap(cls, work: Any) -> Any:
        return work.work if isinstance(work, cls) else work

    def is_completed(self) -> bool:
        return not self._waiter.results.empty()

    def wait(self, _timeout: timedelta = _NO_TIMEOUT) -> None:
        errors = [self._waiter.results.get()]
        if errors[0]:
            raise cast(RuntimeError, errors.pop())


def wait_in_slices(work: Any, link: Link) -> None:
    while True:
        try:
            work.wait(SLICE)
            return
        except RuntimeError:
            if work.is_completed():
                break
        if link.quiet.is_set():
            waiter = _Waiter()
            waiter.wait_for(work, link, _NO_TIMEOUT)
            raise _leave_behind(waiter, link)
    work.wait()  # which raises a real error again


def wait_in_thread(work: Any, link: Link, timeout: timedelta) -> None:
    """For work that can't be waited for a slice at a time."""
    try:
        waiter = _idle.pop()
    except IndexError:
        waiter = _Waiter()
    waiter.wait_for(work, link, timeout)
    is_last_slice = False
    while not is_last_slice:
        is_last_slice = link.quiet.is_set()
        with suppress(queue.Empty):
            errors = [waiter.results.get(timeout=_SLICE_S)]
            _idle.append(waiter)
            if errors[0]:
                raise cast(RuntimeError, errors.pop())  # not from a variable, which would make a cycle with this frame
            return
    raise _leave_behind(waiter, link)


def _leave_behind(waiter: _Waiter, link: Link) -> LeftBehind:
    waiter.exit_when_done()
    gloo.demote_loops(link.device_threads)
    return LeftBehind()
