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
from samestep._tools.report.cost_estimate import ReportInputs
from samestep._tools.report.failures import all_incidents, fatal_failures
from samestep._tools.report.history import IncidentRecord, RunHistory
from samestep._tools.report.observation import observe
from samestep._tools.report.state import RunState, state_of
from samestep._tools.report.time_breakdown import DETAILED_PARTS, PARTS, TimeBreakdown, break_down_time, split_in_detail

NO_LOSS_TARGET = 0.9  # what TorchPass guarantees


def read_history(run: RunDirectory, name: str | None = None) -> RunHistory:
    history = RunHistory(name or run.path.resolve().name)
    history.on_observed(observe(run))
    try:
        history.read_from(EventReader(run.log, thins_progress=True), is_growing=bool(history.live))
    except OSError as error:
        raise SamestepError(f"can't read {run.log} ({error.strerror}); run this as the job's user") from None
    if not history.events and run.log.stat().st_size and not run.is_claimed() and not _is_torn_start(run):
        raise SamestepError(f"{run.log} holds no event that samestep wrote; name another run directory")
    return history


def _is_torn_start(run: RunDirectory) -> bool:
    start = b'{"event":"'
    with run.log.open("rb") as log:
        return start.startswith(log.read(len(start)))


def summarize(events: Sequence[AnyEvent]) -> dict[str, Any]:
    return build_report([RunHistory("", events)], ReportInputs())


def build_report(histories: Sequence[RunHistory], inputs: ReportInputs) -> dict[str, Any]:
    """Its keys and values are released: add keys, and change none."""
    runs = [(history, break_down_time(history)) for history in histories]
    parts_s = {part: round(sum(breakdown.parts_s[part] for _, breakdown in runs), 4) for part in PARTS}
    return {
        **_totals(runs),
        "no_loss_target": NO_LOSS_TARGET,
        "wall_s": round(sum(parts_s.values()), 4),
        "time_s": parts_s,
        "detailed_time_s": {
            part: round(sum(breakdown.detailed_s[part] for _, breakdown in runs), 4) for part in DETAILED_PARTS
        },
        "throughput": cost_estimate.throughput(runs, inputs),
        "restart_estimate": cost_estimate.restart_estimate(runs, inputs),
        "incidents": [describe_incident(history, record) for history in histories for record in history.records],
        "fatal_failures": [
            describe_incident(history, record) for history in histories for record in fatal_failures(history)
        ],
        "verdicts": [
            {"run": history.name, "step": step, **structs.asdict(verdict)}
            for history in histories
            for step, verdict in history.verdicts
        ],
        "runs": [_describe_run(*run) for run in runs],
    }


def _totals(runs: cost_estimate.Runs) -> dict[str, Any]:
    records = [record for history, _ in runs for record in history.records]
    failures = [record for history, _ in runs for record in all_incidents(history) if record.is_failure]
    training_s = sum(breakdown.training_s for _, breakdown in runs)
    useful_s = sum(breakdown.parts_s["useful"] for _, breakdown in runs)
    return {
        "steps": sum(history.current_step for history, _ in runs),
        "steps_lost": sum(record.incident.steps_lost for record in records),
        "goodput": round(useful_s / training_s, 4) if training_s else float(not (records or failures)),
        "no_loss_share": sum(not failure.has_lost_steps for failure in failures) / len(failures) if failures else 1.0,
        "failures": len(failures),
        "failures_survived": sum(not (failure.has_lost_steps or failure.has_ended_job) for failure in failures),
        "failures_that_ended_the_job": sum(failure.has_ended_job for failure in failures),
        "training_s": round(training_s, 3),
        "inexact": list(dict.fromkeys(text for history, _ in runs for text in history.exactness.inexact)),
        "uncarried": list(dict.fromkeys(text for history, _ in runs for text in history.exactness.uncarried)),
    }


def _describe_run(history: RunHistory, breakdown: TimeBreakdown) -> dict[str, Any]:
    state = state_of(history)
    ending = None if history.live else history.ending
    return {
        "name": history.name,
        "script": history.script,
        "world_size": history.world_size,
        "began_at": history.began_at,
        "state": ending.state if ending else None,
        "reason": ending.reason if ending else "",
        "first_cause": state.first_cause,
        "stacks": history.attempts[-1].stacks if history.attempts and state.condition != "finished" else "",
        **describe_state(state),
        "wall_s": round(breakdown.wall_s, 4),
        "torn_lines": history.torn_lines,
        **_totals([(history, breakdown)]),
    }


def describe_state(state: RunState) -> dict[str, Any]:
    """The keys that `status --json` has too."""
    return {
        "condition": state.condition,
        "headline": state.headline,
        "detail": state.detail,
        "last_step_age_s": state.status.last_step_age_s,
        "saved_step": state.saved_step,
        "unprotected_ranks": state.unprotected_ranks,
    }


def _quote(verdict: VerdictLogged) -> list[str]:
    return [f"node {verdict.node}: {verdict.reason} (verdict: {verdict.action})", *verdict.evidence]


def describe_incident(history: RunHistory, record: IncidentRecord) -> dict[str, Any]:
    incident = record.incident
    first_cause = None if record.is_stop else record.faults.first_cause()  # a stop makes collectives fail
    evidence = [first_cause["text"]] if first_cause and first_cause["faults"][1:] else []
    evidence += [line for verdict in record.verdicts for line in _quote(verdict)] + record.notices
    if incident.copied_bytes:
        evidence.append(f"copied {name_bytes(incident.copied_bytes)} at {name_bytes(incident.copy_bytes_per_s)}/s")
    fields = structs.asdict(incident)
    del fields["verdict_reasons"]
    if not incident.stacks:
        del fields["stacks"]
    if record.is_fatal:
        fields |= {"number": None, "recovery": None, "unsaved_steps": record.unsaved_steps}
    return {
        **fields,
        "run": history.name,
        "ranks": list(incident.ranks),
        "spare_wait_s": round(split_in_detail(record).get("spare_wait", 0.0), 4),
        "detailed_phases_s": {phase: round(seconds, 4) for phase, seconds in split_in_detail(record).items()},
        "inexact": record.inexact,
        "first_cause": first_cause,
        "moves": [{"ranks": list(move.ranks), "from": move.old_node, "to": move.new_node} for move in record.moves],
        "evidence": list(dict.fromkeys(evidence)),
    }
