"""Waits on gloo that a cut always ends.

When a connection closes, gloo wakes every operation but the one whose bytes were on the wire. That one sleeps until
its timeout. So we never wait on gloo without a way out, and leave such an operation behind once it has come to rest.
"""

import queue
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

import torch

from samestep._worker.collectives import gloo
from samestep._worker.collectives.specs import Link

_SLICE_S = 0.05
_SLICE = timedelta(seconds=_SLICE_S)


class LeftBehind(RuntimeError):
    pass


class _Waiter:
    """A thread that waits in our place, for work that can't be waited on a slice at a time."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[RuntimeError | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="samestep-wait", daemon=True).start()

    def _serve(self) -> None:
        while self._wait_for(self.jobs.get()):
            pass

    def _wait_for(self, job: Any) -> bool:
        if job is None:
            return False
        work, _native, timeout, is_inference = job
        try:
            # A reduce-scatter copies its result here. Activation checkpointing must not take that for a change.
            with torch.inference_mode(is_inference), torch._C._AutoDispatchBelowADInplaceOrView():
                work.wait(timeout)
            self.results.put(None)
        except RuntimeError as error:
            self.results.put(error.with_traceback(None))
        return True


_idle: list[_Waiter] = []


def wait(work: Any, link: Link, timeout: timedelta, can_slice: bool) -> None:
    """A timeout closes the connection under a send or a receive, and a reduce-scatter ignores it: those can't slice."""
    if can_slice:
        while True:
            try:
                work.wait(_SLICE)
                return
            except RuntimeError:
                if work.is_completed():
                    break
            if link.at_rest.is_set():
                leave_behind(work, link)
                raise LeftBehind
        work.wait()  # which raises a real error again
        return
    waiter = _idle.pop() if _idle else _Waiter()
    waiter.jobs.put((work, link.native, timeout, torch.is_inference_mode_enabled()))
    gave_up = False
    while not gave_up:
        gave_up = link.at_rest.is_set()
        with suppress(queue.Empty):
            errors = [waiter.results.get(timeout=_SLICE_S)]
            _idle.append(waiter)
            if errors[0]:
                raise cast(RuntimeError, errors.pop())  # not from a variable, which would make a cycle with this frame
            return
    waiter.jobs.put(None)
    gloo.demote_loops(link.device_threads)
    raise LeftBehind


def leave_behind(work: Any, link: Link) -> None:
    """Dropping the backend would wait for the work too, so a thread keeps it until gloo gives up."""
    waiter = _Waiter()
    waiter.jobs.put((work, link.native, timedelta(0), False))
    waiter.jobs.put(None)
    gloo.demote_loops(link.device_threads)
