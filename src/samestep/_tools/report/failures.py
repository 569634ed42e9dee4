"""The failures that ended a job. The log has one as an incident only if the job saved its step in it."""

from itertools import zip_longest

from samestep._protocol import events as e
from samestep._tools.report import words
from samestep._tools.report.history import IncidentFaults, IncidentRecord, RunAttempt, RunHistory

KILLED = "`samestep run` was killed, or its nodes were lost"


def fatal_failures(history: RunHistory) -> list[IncidentRecord]:
    """At most one for each start of the job."""
    found = []
    for attempt, following in zip_longest(history.attempts, history.attempts[1:]):
        is_over = following is not None or attempt.ending is not None or history.was_killed
        # A resumed run that has to redo steps records the loss of the job as an incident.
        is_recorded = following is not None and following.began_with_a_loss
        if is_over and not is_recorded and _ended_in_a_failure(attempt):
            found.append(_as_record(attempt))
    return found


def all_incidents(history: RunHistory) -> list[IncidentRecord]:
    """With the failures that ended the job, in the order in which they ended."""
    return sorted([*history.records, *fatal_failures(history)], key=lambda record: record.ended_at)


def _ended_in_a_failure(attempt: RunAttempt) -> bool:
    ending = attempt.ending
    if ending is None:
        return True
    if attempt.last_incident and attempt.last_incident.is_failure:
        return False  # counted already
    if attempt.outcome == "timed_out":
        return attempt.has_started
    return attempt.outcome == "failed" or bool(ending.pause and ending.pause.is_failure)


def _as_record(attempt: RunAttempt) -> IncidentRecord:
    ending = attempt.ending
    pause = ending.pause if ending else None
    faults = attempt.open_faults
    if pause is None or not pause.is_failure:
        cause = words.split_reason(ending.reason)[0] if ending else KILLED
        pause_s = pause.pause_s if pause else attempt.last_at - (attempt.advanced_at or attempt.last_at)
        pause = e.OpenPause(True, cause, faults.ranks, pause_s, stacks=pause.stacks if pause else "")
        if not faults.has_a_cause:
            faults = IncidentFaults()  # the end of the job itself makes collectives fail
    incident = e.Incident(
        number=0,
        kind="unplanned",
        cause=pause.cause,
        ranks=pause.ranks,
        step=attempt.step,
        recovery="disk",
        pause_s=round(pause.pause_s, 4),
        steps_lost=0,
        spare_wait_s=pause.spare_wait_s,
        stacks=pause.stacks,
        time=attempt.last_at,
    )
    began_at = max(attempt.began_at, attempt.last_at - pause.pause_s)
    nodes = sorted({attempt.holders[rank].node for rank in pause.ranks if rank in attempt.holders})
    unsaved = max(0, attempt.step - (attempt.saved_step or 0))
    return IncidentRecord(incident, began_at, attempt.last_at, 0.0, [], nodes, [], [], faults, unsaved_steps=unsaved)
