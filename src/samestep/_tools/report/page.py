"""The report as one HTML file that fetches nothing. Jinja escapes every value, and only our own script may run."""

import base64
import hashlib
import html
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from samestep._protocol import messages as m
from samestep._protocol.phrases import name_ranks
from samestep._tools.report import words
from samestep._tools.report.charts import Timeline, tone
from samestep._tools.report.history import Case, RunHistory
from samestep._tools.report.timesheet import split_pause

# What keeps the page small, however much happened: these are shared out among the incidents and the runs.
_DETAIL_BYTES = 1_200_000
_LANE_SHAPES = 12_000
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
    style, script = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(words=words, style=style, script=script, script_digest=digest)
    return environment


def render(template: str, **values: object) -> str:
    page = _environment().get_template(template).render(values)
    return page.encode(errors="replace").decode()  # a file's name need not be UTF-8


def _size(text: str) -> int:
    return len(html.escape(text).encode(errors="replace"))


def _fit(text: str, room: int) -> str:
    """In bytes of the page, where one character may take six."""
    while (size := _size(text)) > room:
        text = words.clip(text, max(1, len(text) * room // size))
    return text


def _row(incident: dict[str, Any], story: RunHistory, case: Case, room: int) -> dict[str, Any]:
    ranks = name_ranks(incident["ranks"]).partition(" ")[2]
    lines = [
        *(f"Not exact: {text}" for text in incident["inexact"]),
        *words.few([words.move(move) for move in incident["moves"]], max(2, room // 400)),
        *incident["evidence"],
        *([f"In full: {incident['cause']}"] if len(incident["cause"]) > _MOST_CAUSE_CHARS else []),
    ]
    details, left = [], room
    for line in lines:
        details.append(_fit(line, max(left, 40)))
        if (left := left - _size(details[-1]) - 10) <= 0:
            break
    details += [f"and {len(lines) - len(details):,} more in --json"] * (len(details) < len(lines))
    return incident | {
        "ranks": words.clip(ranks, 200) or "all",
        "cause": _fit(words.clip(incident["cause"], _MOST_CAUSE_CHARS), max(80, room // 3)),
        "tone": tone(case),
        "after_s": case.began_at - story.began_at,
        "began_at": case.began_at,
        "phases": {phase: seconds for phase, seconds in split_pause(case).items() if seconds},
        "details": details,
    }


def render_report(
    report: dict[str, Any], stories: Sequence[RunHistory], status: m.Status | None = None, is_live: bool = False
) -> str:
    cases = [(story, case) for story in stories for case in story.cases]
    room = min(6000, _DETAIL_BYTES // max(1, len(cases)))
    timelines, first_index = [], 1
    for story, run in zip(stories, report["runs"], strict=True):
        timelines.append(Timeline(story, run["wall_s"], first_index, _LANE_SHAPES // len(stories)))
        first_index += len(story.cases)
    nodes = Counter(node for _, case in cases if case.is_failure for node in case.nodes)
    return render(
        "report.html",
        report=report,
        status=status,
        is_live=is_live,
        timelines=timelines,
        rows=[_row(incident, *pair, room) for incident, pair in zip(report["incidents"], cases, strict=True)],
        pauses_s=sorted(case.incident.pause_s for _, case in cases),
        verdicts=report["verdicts"][-_MOST_VERDICTS:],
        repeaters=[(node, count) for node, count in nodes.most_common(5) if count > 1],
    )
