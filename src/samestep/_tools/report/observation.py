"""What can be learned of a job just now, besides its event log."""

import time
from dataclasses import dataclass

from samestep._coordinator.client import ask
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._rundir.run_directory import RunDirectory


@dataclass(frozen=True)
class Observation:
    answer: m.Status | None = None  # the coordinator's
    is_claimed: bool | None = None  # whether a job holds the run directory. None for a mere copy of a log
    now: float = 0.0  # on the log's time base, if there is an answer

    @property
    def has_ended(self) -> bool:
        return self.answer is not None and self.answer.state in ("finished", "failed")


def observe(run: RunDirectory, must_answer: bool = False) -> Observation:
    """Read the log after this, so that it has the last event of a job that is found to be gone.

    With `must_answer`, a job that is suspended or belongs to another user is an error.
    """
    try:
        answer = ask(run, m.AskStatus())
    except SamestepError:
        if must_answer:
            raise
        answer = None
    if isinstance(answer, m.Status):
        return Observation(answer, is_claimed=True, now=answer.time)
    return observe_lock(run)


def observe_lock(run: RunDirectory) -> Observation:
    try:
        is_claimed = run.is_claimed() if run.lock.exists() else None
    except OSError:
        is_claimed = None
    return Observation(None, is_claimed, time.time())
