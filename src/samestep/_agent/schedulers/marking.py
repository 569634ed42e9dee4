"""Takes a node with a bad verdict out of service, unless too many are out already."""

import os
import random
import socket
import threading
import time
from collections.abc import Callable
from typing import Protocol

from samestep._agent.schedulers import detection
from samestep._agent.schedulers.base import Trouble
from samestep._agent.schedulers.slurm.marks import SlurmMarks
from samestep._coordinator.recording import say
from samestep._protocol.errors import UsageError

LIMIT_VARIABLE = "SAMESTEP_MAX_DRAINS"
_FIRST_RETRY_S, _LAST_RETRY_S = 2.0, 900.0
_LOOK_EVERY_S = 5.0
_LONGEST_REASON = 500


class Marks(Protocol):
    """Calls block, and raise OSError."""

    node: str

    def announce(self, reason: str) -> None: ...

    def take_out(self, reason: str, limit: int) -> bool:
        """False if that would make more than `limit`, however many nodes try at once."""

    def tidy(self) -> bool:
        """Removes our marks once an operator has put the node back. Returns whether none is left."""


class Marker:
    def __init__(self, marks: Marks) -> None:
        text = os.environ.get(LIMIT_VARIABLE, "1").strip()
        if not text.isdecimal():
            raise UsageError(f"{LIMIT_VARIABLE} is {text!r}; give a number of nodes from 0")
        self._marks, self._limit = marks, int(text)
        self._busy = threading.Lock()

    def mark(self, reason: str) -> None:
        """Returns at once."""
        if self._busy.acquire(blocking=False):
            _in_background(lambda: self._mark(" ".join(reason.split())[:_LONGEST_REASON]))

    def _mark(self, reason: str) -> None:
        marks, is_announced, has_told, wait_s = self._marks, False, False, _FIRST_RETRY_S
        trouble = Trouble(f"node {marks.node} stays in service for now")
        while True:
            with trouble.tolerated():
                if not is_announced:
                    marks.announce(reason)
                    is_announced = True
                if not self._limit:
                    break
                if marks.take_out(reason, self._limit):
                    say(f"node {marks.node} is taken out of service: {reason}")
                    break
                if not has_told:
                    say(f"node {marks.node} stays in service: {LIMIT_VARIABLE} allows only {self._limit} out")
                has_told = True
            time.sleep(wait_s * random.uniform(0.5, 1.5))  # nodes that got in each other's way won't again
            wait_s = min(2 * wait_s, _LAST_RETRY_S)
        if self._limit:
            self.await_return()
        self._busy.release()

    def await_return(self) -> None:
        trouble = Trouble(f"any old marks stay on node {self._marks.node} for now")
        while True:
            with trouble.tolerated():
                if self._marks.tidy():
                    return
            time.sleep(_LOOK_EVERY_S)


def for_monitor() -> Callable[[str], None]:
    """Outside a job there is no telling whether the cluster wants this, so the limit must be given."""
    if LIMIT_VARIABLE not in os.environ:
        return lambda reason: None
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return Marker(SlurmMarks(os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0])).mark
    detection.kubernetes_api()
    from samestep._agent.schedulers.kubernetes.api import Api
    from samestep._agent.schedulers.kubernetes.marks import KubernetesMarks

    marker = Marker(KubernetesMarks(Api(), detection.pod_field("NODE_NAME", "spec.nodeName")))
    _in_background(marker.await_return)  # an earlier monitor may have marked it
    return marker.mark


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="samestep-marks", daemon=True).start()
