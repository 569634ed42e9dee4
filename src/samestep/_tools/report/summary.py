"""What one or several runs add up to: the JSON of `samestep report`, from which every other view is made."""

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from samestep._protocol.errors import SamestepError
from samestep._protocol.events import AnyEvent, VerdictLogged
from samestep._protocol.phrases import name_bytes
from samestep._rundir.event_log import EventReader
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report import cost_estimate
from samestep._tools.report.cost_estimate import Givens
from samestep._tools.report.history import Case, RunHistory
from samestep._tools.report.timesheet import PARTS, Timesheet, draw_up

NO_LOSS_TARGET = 0.9  # what TorchPass guarantees


def read_history(run: RunDirectory) -> RunHistory:
    reader = EventReader(run.log)
    try:
        story = RunHistory(run.path.resolve().name, reader.read())
    except OSError as error:
        raise SamestepError(f"can't read {run.log} ({error.strerror}); run this as the job's user") from None
    story.torn_lines = reader.torn_lines
    if not story.events and run.log.stat().st_size and not run.is_claimed() and not _is_torn_start(run):
        raise SamestepError(f"{run.log} holds no event that samestep wrote; name another run directory")
    return story


def _is_torn_start(run: RunDirectory) -> bool:
    start = b'{"event":"'
    with run.log.open("rb") as log:
        return start.startswith(log.read(len(start)))


def summarize(events: Sequence[AnyEvent]) -> dict[str, Any]:
    return add_up([RunHistory("", events)], Givens())


def add_up(stories: Sequence[RunHistory], givens: Givens, stalled_until: float | None = None) -> dict[str, Any]:
    runs = [(story, draw_up(story, stalled_until)) for story in stories]
    parts_s = {part: round(sum(sheet.parts_s[part] for _, sheet in runs), 4) for part in PARTS}
    return {
        **_totals(runs),
        "no_loss_target": NO_LOSS_TARGET,
        "wall_s": round(sum(parts_s.values()), 4),
        "time_s": parts_s,
        "throughput": cost_estimate.throughput(runs, givens),
        "restart_estimate": cost_estimate.restart_estimate(runs, givens),
        "incidents": [_describe(story, case) for story in stories for case in story.cases],
        "verdicts": [
            {"run": story.name, "step": step, **structs.asdict(verdict)}
            for story in stories
            for step, verdict in story.verdicts
        ],
        "runs": [_describe_run(*run) for run in runs],
    }


def _totals(runs: cost_estimate.Runs) -> dict[str, Any]:
    cases = [case for story, _ in runs for case in story.cases]
    failures = [case.incident for case in cases if case.is_failure]
    training_s = sum(sheet.training_s for _, sheet in runs)
    useful_s = sum(sheet.parts_s["useful"] for _, sheet in runs)
    return {
        "steps": sum(story.step for story, _ in runs),
        "steps_lost": sum(case.incident.steps_lost for case in cases),
        "goodput": round(useful_s / training_s, 4) if training_s else float(not cases),
        "no_loss_share": sum(not failure.steps_lost for failure in failures) / len(failures) if failures else 1.0,
        "failures": len(failures),
        "training_s": round(training_s, 3),
    }


def _describe_run(story: RunHistory, sheet: Timesheet) -> dict[str, Any]:
    return {
        "name": story.name,
        "script": story.script,
        "world_size": story.world_size,
        "began_at": story.began_at,
        "state": story.ending.state if story.ending else None,
        "reason": story.ending.reason if story.ending else "",
        "first_cause": story.open_faults.first_cause(),
        "wall_s": round(sheet.wall_s, 4),
        "torn_lines": story.torn_lines,
        **_totals([(story, sheet)]),
    }


def _quote(verdict: VerdictLogged) -> list[str]:
    return [f"node {verdict.node}: {verdict.reason} (verdict: {verdict.action})", *verdict.evidence]


def _describe(story: RunHistory, case: Case) -> dict[str, Any]:
    incident = case.incident
    first_cause = case.faults.first_cause()
    evidence = [first_cause["text"]] if first_cause and first_cause["faults"][1:] else []
    evidence += [line for verdict in case.verdicts for line in _quote(verdict)] + case.notices
    if incident.copied_bytes:
        evidence.append(f"copied {name_bytes(incident.copied_bytes)} at {name_bytes(incident.copy_bytes_per_s)}/s")
    return {
        **structs.asdict(incident),
        "run": story.name,
        "ranks": list(incident.ranks),
        "inexact": case.inexact,
        "first_cause": first_cause,
        "moves": [{"ranks": list(move.ranks), "from": move.old_node, "to": move.new_node} for move in case.moves],
        "evidence": list(dict.fromkeys(evidence)),
    }
