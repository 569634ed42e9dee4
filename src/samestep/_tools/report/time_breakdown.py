"""Where a run's wall time went. Every second is in exactly one part."""

from dataclasses import dataclass

from samestep._protocol.events import OpenPause
from samestep._tools.report.history import IncidentRecord, RunAttempt, RunHistory

PHASES = ("detect", "start", "copy", "regroup")
PAUSES = (*PHASES, "other")
PARTS = ("useful", *PAUSES, "redone", "stalled", "setup", "stopped")
# `PARTS` are released. These divide the same time, with the wait for a spare and the final save taken out of them.
DETAILED_PARTS = ("useful", "detect", "spare_wait", "start", "copy", "regroup", "save", *PARTS[-5:])


@dataclass(frozen=True)
class TimeBreakdown:
    parts_s: dict[str, float]
    detailed_s: dict[str, float]
    stalls: list[tuple[float, float]]  # the spans of the part `stalled`
    steps_gained: int
    step_s: float  # without pauses

    @property
    def wall_s(self) -> float:
        return sum(self.parts_s.values())

    @property
    def training_s(self) -> float:
        return sum(seconds for part, seconds in self.parts_s.items() if part not in ("setup", "stopped"))


def split_pause(record: IncidentRecord) -> dict[str, float]:
    known = {phase: max(0.0, record.incident.phases_s.get(phase, 0.0)) for phase in PHASES}
    total_s = sum(known.values())
    if total_s < record.pause_s - 0.001:  # more than the log's rounding
        return known | {"other": record.pause_s - total_s}
    return {phase: seconds * record.pause_s / total_s for phase, seconds in known.items()} if total_s else {}


def split_in_detail(record: IncidentRecord) -> dict[str, float]:
    incident = record.incident
    phases_s = {"stalled": record.pause_s} if record.is_fatal else split_pause(record)

    def take(source: str, target: str, most_s: float) -> None:
        seconds = min(phases_s.get(source, 0.0), most_s)
        if seconds > 0:
            phases_s[source] -= seconds
            phases_s[target] = seconds

    if incident.spare_wait_s is not None:
        take("stalled" if record.is_fatal else "start", "spare_wait", incident.spare_wait_s)
        take("other", "save", record.pause_s if "save" in incident.phases_s else 0.0)
    elif record.outcome in ("stopped", "timed_out"):
        # Older releases logged all of a job's last pause as a regroup.
        take("regroup", "spare_wait" if record.is_failure else "save", record.pause_s)
    return {phase: phases_s[phase] for phase in DETAILED_PARTS if phase in phases_s}


def _end_of_training(history: RunHistory, attempt: RunAttempt) -> tuple[float, float, OpenPause | None]:
    """When the attempt ended, which is now if it is running; until when it trained; and the pause in between."""
    ending = attempt.ending
    if ending is None and attempt is history.attempts[-1] and history.live:
        ended_at = max(attempt.last_at, history.observation.now)
        pause = history.live.pause
    elif ending and ending.state == "failed" and ending.outcome not in ("stopped", "refused"):
        return attempt.last_at, attempt.advanced_at, ending.pause
    else:
        ended_at = attempt.last_at
        pause = ending.pause if ending else None
    return ended_at, max(attempt.advanced_at, ended_at - max(0.0, pause.pause_s if pause else 0.0)), pause


def break_down_time(history: RunHistory) -> TimeBreakdown:
    parts_s: dict[str, float] = dict.fromkeys(PARTS, 0.0)
    stalls: list[tuple[float, float]] = []
    open_wait_s = 0.0  # for a spare, in pauses that no incident has recorded
    running_s = 0.0
    ended_at = history.began_at
    for attempt in history.attempts:
        parts_s["stopped"] += attempt.began_at - ended_at
        ended_at, trained_until, pause = _end_of_training(history, attempt)
        if attempt.training_at is None:
            parts_s["setup"] += ended_at - attempt.began_at
            continue
        parts_s["setup"] += attempt.training_at - attempt.began_at
        spans = [(stall.began_at, min(stall.ended_at, trained_until)) for stall in attempt.stalls]
        stalls += [(start, end) for start, end in [*spans, (trained_until, ended_at)] if start < end]
        running_s += ended_at - attempt.training_at
        open_wait_s += min(max(0.0, pause.spare_wait_s), ended_at - trained_until) if pause else 0.0
    parts_s["stalled"] = sum((end - start for start, end in stalls), 0.0)
    running_s -= parts_s["stalled"]
    for record in history.records:
        for phase, seconds in split_pause(record).items():
            parts_s[phase] += seconds
            running_s -= seconds
    running_s = max(0.0, running_s)
    gained = max(0, history.current_step - (history.first_step or 0))
    redone = history.steps_dropped + sum(record.incident.steps_lost for record in history.records)
    step_s = running_s / (gained + redone) if gained + redone else 0.0
    parts_s["redone"] = min(running_s, redone * step_s)
    parts_s["useful"] = running_s - parts_s["redone"]
    return TimeBreakdown(parts_s, _in_detail(history, parts_s, open_wait_s), stalls, gained, step_s)


def _in_detail(history: RunHistory, parts_s: dict[str, float], open_wait_s: float) -> dict[str, float]:
    detailed_s = {part: 0.0 if part in PAUSES else parts_s.get(part, 0.0) for part in DETAILED_PARTS}
    detailed_s["stalled"] = max(0.0, detailed_s["stalled"] - open_wait_s)
    detailed_s["spare_wait"] = open_wait_s
    for record in history.records:
        for phase, seconds in split_in_detail(record).items():
            detailed_s[phase] += seconds
    return detailed_s
