"""How a job is doing, or how it ended. The page, the terminal, the JSON and the metrics all take that from here."""

from dataclasses import dataclass
from typing import Any, get_args

from msgspec import structs

from samestep._protocol import messages as m
from samestep._protocol.events import RunOutcome
from samestep._tools.report import words
from samestep._tools.report.failures import KILLED, fatal_failures
from samestep._tools.report.history import RunHistory

_FRESH_S = 2.0
_HEADLINES: dict[m.Condition, str] = {
    "waiting_for_nodes": "Waiting for nodes",
    "starting": "Starting",
    "running": "Running at step {step}",
    "stalled": "Stalled at step {step}",
    "moving": "Paused for a planned move at step {step}",
    "recovering": "Recovering at step {step}",
    "waiting_for_spare": "Waiting for a spare at step {step}",
    "stopping": "Saving step {step} before the job ends",
    "finished": "Finished at step {step}",
    "failed": "Failed{where}",
    "stopped": "{reason}{where}",
    "timed_out": "Timed out waiting for a spare{where}",
    "refused": "Stopped by --strict at step {step}",  # its reason says which step is saved
    "no_answer": "No answer from the coordinator, last seen at step {step}",
    "killed": "Killed{where}",
    "not_ended": "The event log stops at step {step}",
}
_NO_ANSWER = (
    "it is gone, suspended or out of this host's reach. If another node has taken over, the page has moved there, "
    "and `samestep status` gives its address"
)


@dataclass(frozen=True)
class RunState:
    status: m.Status  # the coordinator's answer, or else what the event log says
    is_answered: bool
    headline: str
    detail: str  # why; it may be empty
    saved_step: int | None  # for a job that has ended
    first_cause: dict[str, Any] | None  # of a failure that the job has not recovered from

    @property
    def condition(self) -> m.Condition:
        return self.status.condition

    @property
    def has_ended(self) -> bool:
        return self.condition in (*get_args(RunOutcome), "killed")

    @property
    def unprotected_ranks(self) -> int:
        return 0 if self.has_ended else sum(bool(rank.unprotected) for rank in self.status.ranks)


def state_of(history: RunHistory) -> RunState:
    observation = history.observation
    status = history.live or (observation.answer if observation.has_ended else None) or _last_known(history)
    if not history.live:
        reason = history.ending.reason if history.ending and observation.has_ended else status.reason  # the fuller one
        status = structs.replace(status, reason=reason, last_step_age_s=None)
    saved_step = history.attempts[-1].saved_step if history.attempts and not history.live else None
    return RunState(
        status,
        is_answered=observation.answer is not None,
        headline=_headline(status, saved_step),
        detail=_detail(history, status),
        saved_step=saved_step,
        first_cause=_first_cause(history),
    )


def _last_known(history: RunHistory) -> m.Status:
    observation = history.observation
    attempt = history.attempts[-1] if history.attempts else None
    holders = attempt.holders if attempt else {}
    state: m.JobState = "failed"
    condition: m.Condition = "killed" if history.was_killed else "not_ended"
    reason = KILLED if history.was_killed else ""
    if history.was_killed and len({holder.node for holder in holders.values()}) > 1:
        reason += ". If the nodes don't share this run directory, another may have taken over"
    # An ending with no ranks may be an earlier run's, while this one has yet to find its coordinator.
    if attempt and attempt.ending and attempt.outcome and (holders or not observation.is_claimed):
        state = attempt.ending.state
        condition = attempt.outcome
        reason = attempt.ending.reason
    elif observation.is_claimed and (attempt is None or attempt.ending):
        state = "starting"
        condition = "starting"
    elif observation.is_claimed and attempt:
        state = "running" if observation.now - attempt.advanced_at < _FRESH_S else "recovering"
        state = "starting" if attempt.training_at is None else state
        condition = "no_answer"
        reason = _NO_ANSWER
    return m.Status(
        state,
        history.step,
        tuple(m.RankStatus(rank, holders[rank].node, holders[rank].pid) for rank in sorted(holders)),
        incidents=len(history.records),
        inexact=history.exactness.inexact,
        uncarried=history.exactness.uncarried,
        condition=condition,
        reason=reason,
    )


def _headline(status: m.Status, saved_step: int | None) -> str:
    if status.condition == "timed_out" and not status.ranks:
        return "Timed out waiting for nodes"
    if saved_step is None:
        where = f" at step {status.step:,}, which samestep has not saved" if status.step else ""
    elif saved_step >= status.step:
        where = f", saved at step {saved_step:,}"
    else:
        where = f" at step {status.step:,}, last saved at step {saved_step:,}"
    reason = words.sentence(status.reason).removesuffix(".")
    headline = _HEADLINES[status.condition].format(step=f"{status.step:,}", where=where, reason=reason)
    if status.inexact and status.condition != "refused":
        headline += ". The result is not exact: its bits may differ from an undisturbed run's"
    return headline


def _detail(history: RunHistory, status: m.Status) -> str:
    reason, traceback = words.split_reason(status.reason)
    if status.condition == "stopped":
        return ""
    parts = [reason, traceback.rstrip().rpartition("\n")[2].strip()]
    if status.condition == "timed_out":
        parts = [f"{reason}, so the job exited with status 75"]
    elif history.live and status.last_step_age_s is not None:
        return f"{reason}. The last step was {_age(status.last_step_age_s)} ago".removeprefix(". ")
    return ": ".join(filter(None, parts))


def _age(seconds: float) -> str:
    return "less than a second" if seconds < 1 else words.seconds(seconds) if seconds >= 120 else f"{seconds:.0f} s"


def _first_cause(history: RunHistory) -> dict[str, Any] | None:
    if not history.attempts:
        return None
    attempt = history.attempts[-1]
    if history.live:
        is_failing = history.live.pause and history.live.pause.is_failure
        return attempt.open_faults.first_cause() if is_failing else None
    if attempt.ending is None:
        return attempt.open_faults.first_cause()
    fatal = [record for record in fatal_failures(history) if record.ended_at == attempt.last_at]
    return fatal[-1].faults.first_cause() if fatal else None
