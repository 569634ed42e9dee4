"""A comparison for the terminal, and as a page."""

from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType

from samestep._tools.goodput import size_charts, wording
from samestep._tools.goodput.model import Cluster
from samestep._tools.goodput.spares_chart import spares_chart, spares_table
from samestep._tools.goodput.wording import LABELS, MEANINGS, Comparison, Sources
from samestep._tools.report.page import render
from samestep._tools.report.views import figures, plain, section, table


def _noted_values(rows: Iterable[Sequence[str]]) -> RenderableType:
    shown = table("", "", "")
    shown.show_header = False
    for name, value, note in rows:
        shown.add_row(plain(name), plain(value), plain(note, "dim"))
    return shown


def show_comparison(comparison: Comparison, sources: Sources) -> RenderableType:
    advice, reason = wording.advice(comparison)
    spares = wording.spares_of(comparison["inputs"]["spares"])
    meanings = table("", "")
    meanings.show_header = False
    for name, label in LABELS.items():
        meanings.add_row(plain(label), plain(MEANINGS[name]))
    return Group(
        plain(f"What failures cost {wording.heading(comparison)}", "bold"),
        figures(*wording.cost_table(comparison)),
        plain(""),
        plain(advice, "bold"),
        plain(reason),
        *(plain(text, "yellow") for text in wording.warnings(comparison, sources)),
        *map(plain, wording.notes(comparison)),
        section("Each strategy with its best number of spares", figures(*wording.best_table(comparison))),
        section(f"Where the bill goes with {spares}", figures(*wording.parts_table(comparison))),
        plain(""),
        _noted_values(wording.findings(comparison)),
        section("The strategies", meanings),
        section("Inputs, the same for all four", _noted_values(wording.input_rows(comparison, sources))),
    )


def render_comparison(comparison: Comparison, sources: Sources) -> str:
    cluster = Cluster(**comparison["inputs"])
    return render(
        "goodput.html",
        comparison=comparison,
        sources=sources,
        wording=wording,
        spares_chart=spares_chart(comparison),
        spares_table=spares_table(comparison),
        size_charts=size_charts.charts(cluster),
        size_rows=size_charts.rows(cluster),
    )
