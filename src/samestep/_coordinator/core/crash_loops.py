"""Tells a replacement that can't live from a rank that is often struck from outside."""

import signal
from dataclasses import dataclass

from samestep._coordinator.core.causes import RankCause, WorkerExited, WorkerRaised, WorkerStuck

SHORT_LIFE_STEPS = 25
MOST_SHORT_LIVES = 5
MOST_SHORT_LIVES_OF_A_FLAKY_SCRIPT = 20
_MOST_TYPE_CHARACTERS = 100
_SIGNALS_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def is_own_fault(cause: RankCause) -> bool:
    """Whether the process brought its end about, so that another like it may well do the same."""
    if isinstance(cause, WorkerExited):
        return cause.is_out_of_memory or -cause.status not in _SIGNALS_FROM_OUTSIDE
    return isinstance(cause, WorkerStuck) or (isinstance(cause, WorkerRaised) and not cause.is_unfit)


def _exception_type(cause: RankCause | None) -> str:
    return cause.summary.partition(":")[0][:_MOST_TYPE_CHARACTERS] if isinstance(cause, WorkerRaised) else ""


@dataclass
class ShortLives:
    """How many of a rank's replacements in a row have died by their own fault, soon after they joined."""

    count: int = 0
    last_words: str = ""  # the traceback or output of the latest that left any
    first_exception: str = ""  # the type of the one that struck the worker before them, if one did
    _last_cause: RankCause | None = None

    def on_death(self, cause: RankCause, steps_lived: int | None) -> None:
        """`steps_lived` is None for a rank's first worker."""
        self._last_cause = cause
        if steps_lived is not None and steps_lived < SHORT_LIFE_STEPS and is_own_fault(cause):
            self.count += 1
        elif not (isinstance(cause, WorkerRaised) and cause.is_unfit):
            self.count = 0
            self.last_words = ""
            self.first_exception = _exception_type(cause)

    def inherit(self, count: int, first_exception: str) -> None:
        self.count = count
        self.first_exception = first_exception

    def on_last_words(self, text: str) -> None:
        self.last_words = text or self.last_words

    @property
    def is_crash_loop(self) -> bool:
        # An exception that also struck the worker before them is not one of replacements, and a new try may pass.
        raised = _exception_type(self._last_cause)
        is_flaky = raised and raised == self.first_exception
        return self.count >= (MOST_SHORT_LIVES_OF_A_FLAKY_SCRIPT if is_flaky else MOST_SHORT_LIVES)
