"""Status and reports for a terminal. Names and causes come from users, so they are always Text, never markup."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from samestep._protocol import messages as m
from samestep._protocol.phrases import name_ranks, printable
from samestep._tools.report import words
from samestep._tools.report.state import RunState

_COLOURS = {"running": "green", "finished": "green", "failed": "red", "killed": "red", "stopped": ""}
_MOST_RANK_SLOTS = 64  # a larger job has a row for each node
_LATEST = 5
_MOST_VERDICTS = 20
_MOST_TRACEBACK_LINES = 20
_MOST_STACK_LINES = 24


def plain(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def table(*heads: str | Column) -> Table:
    columns = (Column(head, overflow="fold") if isinstance(head, str) else head for head in heads)
    return Table(*columns, box=None, header_style="dim", pad_edge=False)


def _style(condition: str) -> str:
    return f"bold {_COLOURS.get(condition, 'yellow')}"


def _all_incidents(report: dict[str, Any]) -> list[dict[str, Any]]:
    order = {run["name"]: index for index, run in enumerate(report["runs"])}
    return sorted(report["incidents"] + report["fatal_failures"], key=lambda one: (order[one["run"]], one["time"]))


def _show_rank_slots(status: m.Status) -> Table:
    if len(status.ranks) + len(status.spares) > _MOST_RANK_SLOTS:
        return _show_nodes(status)
    shown = table("rank", "node", "pid", "")
    for rank in status.ranks:
        shown.add_row(*map(plain, (rank.rank, rank.node, rank.pid or "-", rank.unprotected and "not protected")))
    for spare in status.spares:
        shown.add_row(*map(plain, ("spare", spare.node, spare.pid, "ready" if spare.ready else "getting ready")))
    return shown


def _show_nodes(status: m.Status) -> Table:
    ranks: dict[str, list[m.RankStatus]] = defaultdict(list)
    for rank in status.ranks:
        ranks[rank.node].append(rank)
    spares = Counter(s.node for s in status.spares)
    ready = Counter(s.node for s in status.spares if s.ready)
    shown = table("node", "ranks", "spares ready", "")
    for node in dict.fromkeys([*ranks, *spares]):
        vacant = [rank.rank for rank in ranks[node] if rank.pid is None]
        held = name_ranks(rank.rank for rank in ranks[node]).partition(" ")[2]
        cells = (spares[node] and f"{ready[node]} of {spares[node]}", vacant and f"no worker for {name_ranks(vacant)}")
        shown.add_row(*(plain(cell or "") for cell in (node, held, *cells)))
    return shown


def show_status(state: RunState, report: dict[str, Any] | None = None) -> RenderableType:
    """The ranks come last, since a terminal cuts off what does not fit."""
    status = state.status
    heading = Text.assemble(plain(words.condition(state.condition), _style(state.condition)), f" at step {status.step}")
    if report:
        heading.append(f", goodput {words.share(report['goodput'])}" if report["training_s"] else "")
        heading.append(f", {words.counted(len(_all_incidents(report)), 'incident')}")
    is_as_usual = state.condition in ("running", "finished") and not status.inexact
    story = [] if is_as_usual else [plain(state.headline, "bold")]
    protection = plain(status.protection, "yellow" if any(rank.unprotected for rank in status.ranks) else "")
    doubts = [plain(text, "yellow") for text in words.exactness(status.inexact, status.uncarried)]
    notes = [
        *story,
        plain(words.sentence(state.detail)),
        *doubts,
        protection,
        plain(status.page and f"status page on {status.coordinator}: {status.page}"),
    ]
    incidents = _all_incidents(report) if report else []
    latest = [show_incidents(incidents[-_LATEST:]), Text()] if incidents else []
    return Group(heading, *filter(None, notes), *latest, _show_rank_slots(status))


def show_incidents(incidents: list[dict[str, Any]]) -> RenderableType:
    shown = table("step", "ranks", "cause", "kind", "recovery", "pause", "steps lost")
    notes = []
    for incident in incidents:
        ranks = name_ranks(incident["ranks"]).partition(" ")[2] or "all"
        cells = (incident["step"], ranks, incident["cause"], incident["kind"], incident["recovery"] or "none")
        lost = incident.get("unsaved_steps", incident["steps_lost"])
        shown.add_row(*map(plain, (*cells, f"{incident['pause_s']:.2f} s", lost)))
        notes += [plain(f"step {incident['step']}: {text}", "yellow") for text in incident["inexact"]]
    return Group(shown, *notes) if incidents else Text("no incidents", "dim")


def show_outline(report: dict[str, Any]) -> RenderableType:
    heading = f"{report['steps']} steps, {report['steps_lost']} lost, goodput {words.share(report['goodput'])}"
    return Group(Text(heading, "bold"), show_incidents(_all_incidents(report)))


def section(title: str, *parts: RenderableType) -> RenderableType:
    return Group(Text(), Text(title, "bold"), *parts)


def figures(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A name, and numbers that line up."""
    shown = table(heads[0], *(Column(head, justify="right", overflow="fold") for head in heads[1:]))
    shown.show_header = any(heads)
    for row in rows:
        shown.add_row(*map(plain, row))
    return shown


def _show_evidence(incident: dict[str, Any]) -> RenderableType:
    phases_s = incident["detailed_phases_s"]
    phases = ", ".join(f"{words.phase(name)} {words.seconds(seconds)}" for name, seconds in phases_s.items() if seconds)
    lines = [words.move(move) for move in incident["moves"]] + incident["evidence"]
    head = f"step {incident['step']}: {phases or words.seconds(incident['pause_s'])}"
    lines = [*words.few(lines, 8), *_first_stack_lines(incident.get("stacks", ""))]
    return Group(plain(head), *(Padding(plain(line, "dim"), (0, 2), expand=False) for line in lines))


def _first_stack_lines(stacks: str) -> list[str]:
    """The odd ranks come first."""
    lines = stacks.splitlines()
    return lines if len(lines) <= _MOST_STACK_LINES else [*lines[:_MOST_STACK_LINES], "--json has all of the stacks"]


def _show_verdicts(verdicts: list[dict[str, Any]]) -> RenderableType:
    shown = table("step", "node", "verdict", "reason")
    for verdict in verdicts[-_MOST_VERDICTS:]:
        reason = Text("\n").join([plain(verdict["reason"]), *(plain(line, "dim") for line in verdict["evidence"][:3])])
        shown.add_row(*map(plain, (verdict["step"], verdict["node"], verdict["action"])), reason)
    more = f"the last {_MOST_VERDICTS} of {len(verdicts):,}; --json has them all"
    return Group(shown, *([Text(more, "dim")] if len(verdicts) > _MOST_VERDICTS else []))


def _show_state(run: dict[str, Any], is_one_of_several: bool) -> RenderableType:
    headline = f"{run['name']}: {run['headline']}" if is_one_of_several else run["headline"]
    lines = [plain(headline, _style(run["condition"])), plain(words.why(run))]
    if run["first_cause"]:
        lines.append(plain(words.sentence(run["first_cause"]["text"])))
    _, traceback = words.split_reason(run["reason"])
    lines += [plain(line, "dim") for line in traceback.splitlines()[-_MOST_TRACEBACK_LINES:]]
    lines += [plain(line, "dim") for line in _first_stack_lines(run["stacks"])]
    return Group(*filter(None, lines))


def show_report(report: dict[str, Any]) -> RenderableType:
    parts = [_show_state(run, len(report["runs"]) > 1) for run in report["runs"]]
    parts += [Text(), show_outline(report), Text(), plain(words.no_loss(report))]
    parts += [plain(text, "yellow") for text in words.warnings(report)]
    if len(report["runs"]) > 1:
        parts.append(section("Runs", figures(words.RUN_HEADS, map(words.run_row, report["runs"]))))
    if report["incidents"]:
        parts.append(section("Pauses by phase, and evidence", *map(_show_evidence, report["incidents"])))
    if report["verdicts"]:
        parts.append(section("Health verdicts", _show_verdicts(report["verdicts"])))
    times = [(part.label, words.seconds(part.seconds), words.share(part.share)) for part in words.parts(report)]
    times.append(("Wall time", words.seconds(report["wall_s"]), "100.0%"))
    parts.append(section("Where the time went", figures(("", "", ""), times)))
    parts.append(section("Throughput", figures(words.RATE_HEADS, words.rate_rows(report))))
    parts += [plain(note, "dim") for note in words.rate_notes(report)]
    if report["restart_estimate"]["incidents"]:
        costs = figures(*words.estimate_table(report))
        parts.append(section("Estimate: the same incidents under checkpoint restart", costs))
        parts.append(plain(words.estimate_inputs(report), "dim"))
    return Group(*parts)
