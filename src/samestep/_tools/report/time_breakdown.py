"""Where a run's wall time went. Every second is in exactly one part."""

from dataclasses import dataclass

from samestep._tools.report.history import IncidentRecord, RunHistory

PHASES = ("detect", "start", "copy", "regroup")
PAUSES = (*PHASES, "other")
PARTS = ("useful", *PAUSES, "redone", "stalled", "setup", "stopped")


@dataclass(frozen=True)
class TimeBreakdown:
    parts_s: dict[str, float]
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


def break_down_time(history: RunHistory, stalled_until: float | None = None) -> TimeBreakdown:
    """`stalled_until` is the present, for a job that is in a pause which the log does not have yet."""
    parts_s: dict[str, float] = dict.fromkeys(PARTS, 0.0)
    running_s = 0.0
    ended_at = history.began_at
    for attempt in history.attempts:
        is_stalled = stalled_until is not None and attempt is history.attempts[-1]
        parts_s["stopped"] += attempt.began_at - ended_at
        ended_at = max(attempt.last_at, stalled_until or 0.0) if is_stalled else attempt.last_at
        if attempt.training_at is None:
            parts_s["setup"] += ended_at - attempt.began_at
            continue
        has_failed = attempt.ending is not None and attempt.ending.state == "failed"
        trained_until = attempt.advanced_at if is_stalled or has_failed else ended_at
        parts_s["setup"] += attempt.training_at - attempt.began_at
        parts_s["stalled"] += ended_at - trained_until
        running_s += trained_until - attempt.training_at
    for record in history.records:
        for phase, seconds in split_pause(record).items():
            parts_s[phase] += seconds
            running_s -= seconds
    running_s = max(0.0, running_s)
    gained = max(0, history.step - (history.first_step or 0))
    redone = history.steps_dropped + sum(record.incident.steps_lost for record in history.records)
    step_s = running_s / (gained + redone) if gained + redone else 0.0
    parts_s["redone"] = min(running_s, redone * step_s)
    parts_s["useful"] = running_s - parts_s["redone"]
    return TimeBreakdown(parts_s, gained, step_s)
