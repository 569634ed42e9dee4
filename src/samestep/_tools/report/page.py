"""The report as one HTML file that fetches nothing. Jinja escapes every value, and only our own script may run."""

import base64
import hashlib
import html
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from statistics import median
from typing import Any

import jinja2

from samestep._protocol import messages as m
from samestep._protocol.phrases import name_ranks
from samestep._tools.report import words
from samestep._tools.report.charts import Timeline, short_names, tone
from samestep._tools.report.failures import all_incidents
from samestep._tools.report.history import IncidentRecord, RunHistory
from samestep._tools.report.state import state_of
from samestep._tools.report.summary import describe_incident
from samestep._tools.report.time_breakdown import DETAILED_PARTS, PHASES

# What keeps the page small, however much happened: these are shared out among the incidents and the runs.
_DETAIL_BYTES = 1_200_000
_LANE_SHAPES = 12_000
_MOST_STACKS = 20
_STACK_BYTES = 24_000
_MOST_VERDICTS = 200
_MOST_CAUSE_CHARS = 240


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("samestep._tools.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    folder = files("samestep._tools.report") / "templates"
    style = (folder / "page.css").read_text("utf-8")
    script = (folder / "page.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(words=words, style=style, script=script, script_digest=digest)
    return environment


def render(template: str, **values: object) -> str:
    page = _environment().get_template(template).render(values)
    return page.encode(errors="replace").decode()  # a file's name need not be UTF-8


def _size(text: str) -> int:
    return len(html.escape(text).encode(errors="replace"))


def _fit(text: str, budget_bytes: int) -> str:
    """Clips the text to a size in bytes of the page, where one escaped character may take six."""
    while (size := _size(text)) > budget_bytes:
        text = words.clip(text, max(1, len(text) * budget_bytes // size))
    return text


def _row(history: RunHistory, record: IncidentRecord, budget_bytes: int) -> dict[str, Any]:
    incident = describe_incident(history, record)
    ranks = name_ranks(incident["ranks"]).partition(" ")[2]
    lines = [
        *(f"Not exact: {text}" for text in incident["inexact"]),
        *words.few([words.move(move) for move in incident["moves"]], max(2, budget_bytes // 400)),
        *incident["evidence"],
        *([f"In full: {incident['cause']}"] if len(incident["cause"]) > _MOST_CAUSE_CHARS else []),
    ]
    details = []
    left = budget_bytes
    for line in lines:
        details.append(_fit(line, max(left, 40)))
        left -= _size(details[-1]) + 10
        if left <= 0:
            break
    if len(details) < len(lines):
        details.append(f"and {len(lines) - len(details):,} more in --json")
    return incident | {
        "ranks": words.clip(ranks, 200) or "all",
        "cause": _fit(words.clip(incident["cause"], _MOST_CAUSE_CHARS), max(80, budget_bytes // 3)),
        "tone": tone(record),
        "after_s": record.began_at - history.began_at,
        "began_at": record.began_at,
        "phases": {phase: seconds for phase, seconds in incident["detailed_phases_s"].items() if seconds},
        "details": details,
        "lost": record.unsaved_steps or incident["steps_lost"],
        "has_ended_job": record.has_ended_job,
    }


def _fit_stacks(rows: Sequence[dict[str, Any]]) -> None:
    """Only the latest hangs have theirs on the page."""
    for index, row in enumerate(row for row in reversed(rows) if "stacks" in row):
        row["stacks"] = _fit(row["stacks"], _STACK_BYTES) if index < _MOST_STACKS else "They are in --json."


def _incidents_note(records: Sequence[IncidentRecord], status: m.Status | None) -> str:
    pauses_s = [record.incident.pause_s for record in records if not record.is_fatal]
    notes = []
    if pauses_s:
        notes.append(f"median pause {words.seconds(median(pauses_s))}, longest {words.seconds(max(pauses_s))}")
    if len(pauses_s) < len(records):
        notes.append(f"{len(records) - len(pauses_s):,} ended the job")
    if status and status.pause and status.state != "starting":
        notes.append("one more is under way" if records else "the first is under way")
    return "; ".join(notes) or "none"


def _spares_tile(status: m.Status) -> tuple[str, int, str, str]:
    """Its label, number, note and tone."""
    ready = [spare for spare in status.spares if spare.ready]
    nodes_with_ranks = {rank.node for rank in status.ranks}
    if status.condition == "waiting_for_spare" and len(nodes_with_ranks) > 1 and (ready or not status.spares_wanted):
        spare_nodes = {spare.node for spare in ready} - nodes_with_ranks
        return "Spare nodes ready", len(spare_nodes), "a lost node's ranks need a whole node; start one more", "bad"
    is_coming = status.state == "starting" or (status.spares_wanted and not status.incidents)
    return "Spares ready", len(ready), _spares_note(status), "" if ready or is_coming else "bad"


def _spares_note(status: m.Status) -> str:
    if status.spares:
        nodes = list(short_names(dict.fromkeys(spare.node for spare in status.spares)).values())
        note = f"of {len(status.spares):,}, on {words.few_names(nodes, 4)}"
        return note if all(spare.ready for spare in status.spares) else f"{note}; getting ready"
    if status.spares_wanted:
        return f"{status.spares_wanted:,} to come" + (", if a device is free" if status.incidents else "")
    return "none has joined yet" if status.condition == "waiting_for_nodes" else "the job has none"


def render_report(report: dict[str, Any], histories: Sequence[RunHistory], is_live: bool = False) -> str:
    records = [(history, record) for history in histories for record in all_incidents(history)]
    budget_bytes = min(6000, _DETAIL_BYTES // max(1, len(records)))
    status = histories[0].live if len(histories) == 1 else None
    rows = [_row(history, record, budget_bytes) for history, record in records]
    _fit_stacks(rows)
    phases = {*PHASES, *(phase for row in rows for phase in row["phases"])}
    timelines = []
    first_index = 1
    for history, run in zip(histories, report["runs"], strict=True):
        timelines.append(Timeline(history, run["wall_s"], first_index, _LANE_SHAPES // len(histories)))
        first_index += len(timelines[-1].marks)
    nodes = Counter(node for _, record in records if record.is_failure for node in record.nodes)
    return render(
        "report.html",
        report=report,
        status=status,
        spares_tile=_spares_tile(status) if status else None,
        has_ended=all(state_of(history).has_ended for history in histories),
        is_live=is_live,
        timelines=timelines,
        rows=rows,
        phases=[phase for phase in DETAILED_PARTS if phase in phases],
        incidents_note=_incidents_note([record for _, record in records], status),
        unsaved_steps=sum(record.unsaved_steps or 0 for _, record in records),
        has_stops=any(record.is_stop for _, record in records),
        verdicts=report["verdicts"][-_MOST_VERDICTS:],
        failing_nodes=[(node, count) for node, count in nodes.most_common(5) if count > 1],
    )
