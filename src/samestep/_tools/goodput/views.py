"""A comparison for the terminal, and as a page with cost against cluster size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.console import Group, RenderableType

from samestep._tools.goodput.model import STRATEGIES, Cluster, share_lost
from samestep._tools.report import words
from samestep._tools.report.charts import round_step
from samestep._tools.report.page import render
from samestep._tools.report.views import figures, plain, section, table

Comparison = dict[str, Any]
Sources = dict[str, str]  # by field of Cluster: where a value came from that no flag gave

LABELS = {
    "cold_restart": "Cold restart",
    "hot_restart": "Hot restart",
    "checkpointless": "Checkpointless",
    "migration": "Migration",
}
_NEVER = "never finishes"
_POINTS_PER_DOUBLING = 12


def _share(cost: dict[str, Any]) -> str:
    if cost["never_finishes"]:
        return _NEVER
    return "<0.01%" if 0 < cost["share"] < 0.0001 else f"{cost['share']:.2%}"


def _chance(chance: float) -> str:
    if chance > 0.99:
        return "over 99%"
    return f"{chance:.0%}" if chance >= 0.1 else words.share(chance)


def _cost_table(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    heads = ["", "share of the bill", "a month"]
    trace = comparison.get("trace")
    rows = [
        [LABELS[name], _share(cost), f"${cost['monthly_cost']:,}"] for name, cost in comparison["strategies"].items()
    ]
    if trace:
        heads.append("at a steady rate")
        for row, cost in zip(rows, trace["at_a_steady_rate"]["strategies"].values(), strict=True):
            row.append(_share(cost))
    return heads, rows


def _heading(comparison: Comparison) -> str:
    gpus = comparison["inputs"]["gpus"]
    job_gpus = comparison["inputs"]["job_gpus"]
    return f"{words.counted(gpus, 'GPU')} in jobs of {job_gpus:,}, at ${comparison['monthly_bill']:,} a month"


def _findings(comparison: Comparison) -> list[tuple[str, str, str]]:
    inputs = comparison["inputs"]
    chance = comparison["failure_chance"]
    trace = comparison.get("trace")
    spares_note = "for the cluster"
    if trace:
        spares_note = f"{trace['at_a_steady_rate']['spares_for_99_percent']:,} at a steady rate"
    return [
        ("A job fails every", words.seconds(comparison["job_mtbf_s"]), "on average"),
        (
            "Chance of a failure",
            _chance(chance),
            f"within a run of {words.seconds(inputs['run_length_s'])}",
        ),
        (
            "Best checkpoint interval",
            words.seconds(comparison["best_checkpoint_interval_s"]),
            f"if a save takes {words.seconds(inputs['checkpoint_save_s'])}",
        ),
        (
            "Spares for 99% of the time",
            words.counted(comparison["spares_for_99_percent"], "GPU"),
            spares_note,
        ),
    ]


def _notes(comparison: Comparison) -> list[str]:
    notes = []
    trace = comparison.get("trace")
    if trace:
        notes.append(
            f"Replayed: {words.counted(trace['faults'], 'fault')} on {words.counted(trace['nodes'], 'node')} over "
            f"{words.seconds(trace['days'] * 86400)}. Up to {trace['largest_burst']:,} came at once, and up to "
            f"{trace['most_nodes_down']:,} nodes were down. The spares were enough for "
            f"{words.share(trace['covered_by_spares'])} of the time."
        )
    measured = comparison.get("from_run")
    if measured:
        what = words.counted(measured["incidents"], "failure" if measured["are_failures"] else "planned move")
        pause = words.seconds(measured["detect_s"] + measured["failover_s"])
        notes.append(f"Measured in {measured['run']}: a mean pause of {pause}, over {what}.")
    if any(cost["never_finishes"] for cost in comparison["strategies"].values()):
        notes.append("A job never finishes where it would lose over 100% of its time: then the whole bill is lost.")
    return notes


def flag_of(field: str) -> str:
    return "--" + field.removesuffix("_s").replace("_", "-")


def _input_rows(comparison: Comparison, sources: Sources) -> list[list[str]]:
    def spell(field: str, value: float) -> str:
        if field == "gpu_mtbf_s" and value >= 3600:
            return f"{words.number(value / 3600)} h"
        if field.endswith("_s"):
            return words.seconds(value)
        if field == "price":
            return words.money(value)
        return f"{value:.1%}" if "overhead" in field else f"{value:,}"

    return [
        [flag_of(field), spell(field, value), sources.get(field, "")] for field, value in comparison["inputs"].items()
    ]


def _noted_values(rows: Iterable[Sequence[str]]) -> RenderableType:
    shown = table("", "", "")
    shown.show_header = False
    for name, value, note in rows:
        shown.add_row(plain(name), plain(value), plain(note, "dim"))
    return shown


def show_comparison(comparison: Comparison, sources: Sources) -> RenderableType:
    return Group(
        plain(f"What failures cost {_heading(comparison)}", "bold"),
        figures(*_cost_table(comparison)),
        *map(plain, _notes(comparison)),
        plain(""),
        _noted_values(_findings(comparison)),
        section("Inputs, the same for all four", _noted_values(_input_rows(comparison, sources))),
    )


@dataclass(frozen=True)
class _Chart:
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    curves: dict[str, str]
    here: float
    dots: dict[str, float]


def _shares_at(cluster: Cluster, gpus: int) -> dict[str, float]:
    """The jobs and the spares keep their share of the cluster."""
    scale = gpus / cluster.gpus
    job_gpus = max(1, round(cluster.job_gpus * scale))
    radius = min(gpus, cluster.blast_radius)
    scaled = replace(cluster, gpus=gpus, job_gpus=job_gpus, blast_radius=radius, spares=0)
    return {name: min(1.0, share_lost(scaled, name) + cluster.spares / cluster.gpus) for name in STRATEGIES}


def _short_money(dollars: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if dollars >= pair[0]), (1, ""))
    return f"${dollars / size:g}{suffix}"


def _charts(cluster: Cluster, powers: range) -> list[_Chart]:
    def x(gpus: float) -> float:
        return round(100 * (math.log2(gpus) - powers[0]) / (powers[-1] - powers[0]), 2)

    count = (len(powers) - 1) * _POINTS_PER_DOUBLING
    sizes = sorted({cluster.gpus, *(round(2 ** (powers[0] + n / _POINTS_PER_DOUBLING)) for n in range(count + 1))})
    shares = {gpus: _shares_at(cluster, gpus) for gpus in sizes}
    x_ticks = [(x(2**power), f"{2**power:,}") for power in powers[::2]]

    def chart(title: str, heights: dict[int, dict[str, float]], y_ticks: list[tuple[float, str]]) -> _Chart:
        curves = {name: " ".join(f"{x(g)},{100 * (1 - heights[g][name]):.2f}" for g in sizes) for name in STRATEGIES}
        dots = {name: round(100 * (1 - height), 2) for name, height in heights[cluster.gpus].items()}
        return _Chart(title, x_ticks, y_ticks, curves, x(cluster.gpus), dots)

    most = max(0.0001, *shares[sizes[-1]].values())
    tick = round_step(most / 5)
    ticks = math.ceil(most / tick - 1e-9)
    heights = {gpus: {name: share / (tick * ticks) for name, share in row.items()} for gpus, row in shares.items()}
    by_share = chart(
        "Share of the bill", heights, [(100 - 100 * n / ticks, f"{n * tick * 100:g}%") for n in range(ticks + 1)]
    )

    bill = cluster.monthly_bill / cluster.gpus
    logs = {
        g: {name: math.log10(max(1.0, share * g * bill)) for name, share in row.items()} for g, row in shares.items()
    }
    low = math.floor(min(logs[sizes[0]].values()))
    span = max(1, math.ceil(max(logs[sizes[-1]].values())) - low)
    heights = {gpus: {name: (log - low) / span for name, log in row.items()} for gpus, row in logs.items()}
    y_ticks = [(100 - 100 * n / span, _short_money(10 ** (low + n))) for n in range(span + 1)]
    return [chart("Cost a month", heights, y_ticks), by_share]


def render_comparison(comparison: Comparison, sources: Sources) -> str:
    cluster = Cluster(**comparison["inputs"])
    power = math.log2(cluster.gpus)
    first = min(7, math.floor(power))
    powers = range(first, first + 2 * math.ceil((max(17, math.ceil(power)) - first) / 2) + 1)

    def cell(gpus: int, share: float) -> str:
        return (
            _NEVER if share >= 1 else f"{words.money(share * gpus * cluster.monthly_bill / cluster.gpus)} · {share:.1%}"
        )

    sizes = [[f"{2**p:,}", *(cell(2**p, share) for share in _shares_at(cluster, 2**p).values())] for p in powers]
    return render(
        "goodput.html",
        heading=_heading(comparison),
        labels=LABELS,
        costs=_cost_table(comparison),
        findings=_findings(comparison),
        notes=_notes(comparison),
        inputs=_input_rows(comparison, sources),
        charts=_charts(cluster, powers),
        sizes=sizes,
        is_replay="trace" in comparison,
    )
