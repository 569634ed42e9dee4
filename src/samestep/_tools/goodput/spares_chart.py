"""Cost against the number of spares. Positions are percentages of the plot's width and height."""

import math
from dataclasses import dataclass

from samestep._tools.goodput.wording import LABELS, OURS, Comparison, Table, share_of
from samestep._tools.report.charts import round_step

_LEAST_SHARE = 1e-5  # the axis is logarithmic, so that a job that mostly waits does not flatten the rest
_MOST_Y_TICKS = 9


@dataclass(frozen=True)
class ChartPoint:
    x: float
    y: float


@dataclass(frozen=True)
class SparesChart:
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    curves: dict[str, str]
    given_x: float
    best: dict[str, ChartPoint]  # without the strategies that never finish


def _share_ticks(least: float, most: float) -> list[float]:
    """Round shares that enclose the range, as many as fit."""
    ticks: list[float] = []
    for factors in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,)):
        rounds = [factor / 10**power for power in range(6, -1, -1) for factor in factors]
        first = max(share for share in rounds if share < least * 0.9)
        last = min(share for share in rounds if share >= most)
        ticks = [share for share in rounds if first <= share <= last]
        if len(ticks) <= _MOST_Y_TICKS:
            break
    return ticks


def spares_chart(comparison: Comparison) -> SparesChart:
    choices = comparison["by_spares"]
    shares = [max(_LEAST_SHARE, cost["share"]) for choice in choices for cost in choice["strategies"].values()]
    share_ticks = _share_ticks(min(shares), max(shares))
    radius = comparison["inputs"]["blast_radius"]
    most_spares: int = max(radius, choices[-1]["spares"])
    step = radius * round(round_step(max(1, most_spares / radius / 10)))

    def x(spares: int) -> float:
        return round(100 * spares / most_spares, 2)

    def y(share: float) -> float:
        below_top = math.log(share_ticks[-1] / max(_LEAST_SHARE, share))
        return round(100 * below_top / math.log(share_ticks[-1] / share_ticks[0]), 2)

    def curve(name: str) -> str:
        return " ".join(f"{x(choice['spares'])},{y(choice['strategies'][name]['share'])}" for choice in choices)

    return SparesChart(
        x_ticks=[(x(spares), f"{spares:,}") for spares in range(0, most_spares + 1, step)],
        y_ticks=[(max(0.0, y(share)), f"{share * 100:g}%") for share in share_ticks if share >= _LEAST_SHARE],
        curves={name: curve(name) for name in LABELS},
        given_x=x(comparison["inputs"]["spares"]),
        best={
            name: ChartPoint(x(best["spares"]), y(best["share"]))
            for name, best in comparison["best_spares"].items()
            if not best["never_finishes"]
        },
    )


def spares_table(comparison: Comparison) -> Table:
    """The plot's figures."""
    best = comparison["best_spares"][OURS]
    marks = {"yours": comparison["inputs"]["spares"], "best": None if best["never_finishes"] else best["spares"]}
    rows = []
    for choice in comparison["by_spares"]:
        marked = ", ".join(mark for mark, spares in marks.items() if spares == choice["spares"])
        spares = f"{choice['spares']:,} ({marked})" if marked else f"{choice['spares']:,}"
        rows.append([spares, f"{choice['job_gpus']:,}", *map(share_of, choice["strategies"].values())])
    return ["Spare GPUs", "Job's GPUs", *LABELS.values()], rows
