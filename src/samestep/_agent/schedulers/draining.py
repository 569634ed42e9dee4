"""Takes a node with a bad verdict out of service, unless too many are out already."""

import os
import random
import threading
import time
from collections.abc import Callable
from typing import Protocol

from samestep._agent.schedulers.base import FailureWarning
from samestep._coordinator.recording import say
from samestep._protocol.errors import UsageError

LIMIT_VARIABLE = "SAMESTEP_MAX_DRAINS"
_FIRST_RETRY_S = 2.0
_LAST_RETRY_S = 900.0
_POLL_S = 5.0
_LONGEST_REASON = 500


class DrainBackend(Protocol):
    """How one scheduler takes a node out of service. Calls block, and raise OSError."""

    node: str

    def announce(self, reason: str) -> None: ...

    def take_out_of_service(self, reason: str, limit: int) -> bool:
        """Returns False if more than `limit` nodes would then be out, however many nodes try at once."""

    def clean_up(self) -> bool:
        """Removes our labels and conditions once an operator has put the node back. Returns whether none is left."""


class Drainer:
    """Retries in a thread until the node is out, then waits for an operator to put it back."""

    def __init__(self, backend: DrainBackend) -> None:
        text = os.environ.get(LIMIT_VARIABLE, "1").strip()
        if not text.isdecimal():
            raise UsageError(f"{LIMIT_VARIABLE} is {text!r}; give a number of nodes from 0")
        self._backend = backend
        self._limit = int(text)
        self._busy = threading.Lock()

    def drain(self, reason: str) -> None:
        """Returns at once."""
        if self._busy.acquire(blocking=False):
            _in_background(lambda: self._drain(" ".join(reason.split())[:_LONGEST_REASON]))

    def _drain(self, reason: str) -> None:
        backend = self._backend
        is_announced = False
        has_told = False
        wait_s = _FIRST_RETRY_S
        warning = FailureWarning(f"node {backend.node} stays in service for now")
        while True:
            with warning.tolerated():
                if not is_announced:
                    backend.announce(reason)
                    is_announced = True
                if not self._limit:
                    break
                if backend.take_out_of_service(reason, self._limit):
                    say(f"node {backend.node} is taken out of service: {reason}")
                    break
                if not has_told:
                    say(f"node {backend.node} stays in service: {LIMIT_VARIABLE} allows only {self._limit} drains")
                has_told = True
            time.sleep(wait_s * random.uniform(0.5, 1.5))  # nodes that got in each other's way won't again
            wait_s = min(2 * wait_s, _LAST_RETRY_S)
        if self._limit:
            self.await_return()
        self._busy.release()

    def await_return_in_background(self) -> None:
        _in_background(self.await_return)

    def await_return(self) -> None:
        warning = FailureWarning(f"any old label and condition stay on node {self._backend.node} for now")
        while True:
            with warning.tolerated():
                if self._backend.clean_up():
                    return
            time.sleep(_POLL_S)


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="samestep-drain", daemon=True).start()
