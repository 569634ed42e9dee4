"""Where a run's wall time went. Every second is in exactly one part."""

from dataclasses import dataclass

from samestep._tools.report.history import Case, RunHistory

PHASES = ("detect", "start", "copy", "regroup")
PAUSES = (*PHASES, "other")
PARTS = ("useful", *PAUSES, "redone", "stalled", "setup", "stopped")


@dataclass(frozen=True)
class Timesheet:
    parts_s: dict[str, float]
    steps_gained: int
    step_s: float  # without pauses

    @property
    def wall_s(self) -> float:
        return sum(self.parts_s.values())

    @property
    def training_s(self) -> float:
        return sum(seconds for part, seconds in self.parts_s.items() if part not in ("setup", "stopped"))


def split_pause(case: Case) -> dict[str, float]:
    known = {phase: max(0.0, case.incident.phases_s.get(phase, 0.0)) for phase in PHASES}
    total_s = sum(known.values())
    if total_s < case.pause_s - 0.001:  # more than the log's rounding
        return known | {"other": case.pause_s - total_s}
    return {phase: seconds * case.pause_s / total_s for phase, seconds in known.items()} if total_s else {}


def draw_up(story: RunHistory, stalled_until: float | None = None) -> Timesheet:
    """`stalled_until` is the present, for a job that is in a pause which the log does not have yet."""
    parts_s: dict[str, float] = dict.fromkeys(PARTS, 0.0)
    running_s, ended_at = 0.0, story.began_at
    for launch in story.launches:
        is_stalled = stalled_until is not None and launch is story.launches[-1]
        parts_s["stopped"] += launch.began_at - ended_at
        ended_at = max(launch.last_at, stalled_until or 0.0) if is_stalled else launch.last_at
        if launch.training_at is None:
            parts_s["setup"] += ended_at - launch.began_at
            continue
        has_failed = launch.ending is not None and launch.ending.state == "failed"
        trained_until = launch.advanced_at if is_stalled or has_failed else ended_at
        parts_s["setup"] += launch.training_at - launch.began_at
        parts_s["stalled"] += ended_at - trained_until
        running_s += trained_until - launch.training_at
    for case in story.cases:
        for phase, seconds in split_pause(case).items():
            parts_s[phase] += seconds
            running_s -= seconds
    running_s = max(0.0, running_s)
    gained = max(0, story.step - (story.first_step or 0))
    redone = story.steps_dropped + sum(case.incident.steps_lost for case in story.cases)
    step_s = running_s / (gained + redone) if gained + redone else 0.0
    parts_s["redone"] = min(running_s, redone * step_s)
    parts_s["useful"] = running_s - parts_s["redone"]
    return Timesheet(parts_s, gained, step_s)
