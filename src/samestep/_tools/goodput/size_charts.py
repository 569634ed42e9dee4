"""Cost against cluster size, by the formula. Positions are percentages of a plot's width and height."""

import math
from dataclasses import dataclass, replace

from samestep._tools.goodput.model import STRATEGIES, Cluster, SteadyRate
from samestep._tools.goodput.wording import NEVER
from samestep._tools.report import words
from samestep._tools.report.charts import round_step

_POINTS_PER_DOUBLING = 12


@dataclass(frozen=True)
class SizeChart:
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    curves: dict[str, str]
    here: float
    dots: dict[str, float]


def _powers(cluster: Cluster) -> range:
    """The powers of two on the axis. Their number is odd, since every second one is labelled."""
    power = math.log2(cluster.gpus)
    first = min(7, math.floor(power))
    return range(first, first + 2 * math.ceil((max(17, math.ceil(power)) - first) / 2) + 1)


def _shares_at(cluster: Cluster, gpus: int) -> dict[str, float]:
    """The spares and the other work keep their share of the cluster, and the job has the rest."""
    spares = cluster.spares * gpus // cluster.gpus
    other_gpus = cluster.other_gpus * gpus // cluster.gpus
    radius = min(gpus, cluster.blast_radius)
    scaled = replace(cluster, gpus=gpus, job_gpus=gpus - spares - other_gpus, blast_radius=radius, spares=spares)
    return {name: min(1.0, SteadyRate().losses(scaled, name).total) for name in STRATEGIES}


def _short_money(dollars: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if dollars >= pair[0]), (1, ""))
    return f"${dollars / size:g}{suffix}"


def charts(cluster: Cluster) -> list[SizeChart]:
    powers = _powers(cluster)

    def x(gpus: float) -> float:
        return round(100 * (math.log2(gpus) - powers[0]) / (powers[-1] - powers[0]), 2)

    count = (len(powers) - 1) * _POINTS_PER_DOUBLING
    sizes = sorted({cluster.gpus, *(round(2 ** (powers[0] + n / _POINTS_PER_DOUBLING)) for n in range(count + 1))})
    shares = {gpus: _shares_at(cluster, gpus) for gpus in sizes}
    x_ticks = [(x(2**power), f"{2**power:,}") for power in powers[::2]]

    def chart(title: str, heights: dict[int, dict[str, float]], y_ticks: list[tuple[float, str]]) -> SizeChart:
        curves = {name: " ".join(f"{x(g)},{100 * (1 - heights[g][name]):.2f}" for g in sizes) for name in STRATEGIES}
        dots = {name: round(100 * (1 - height), 2) for name, height in heights[cluster.gpus].items()}
        return SizeChart(title, x_ticks, y_ticks, curves, x(cluster.gpus), dots)

    most = max(0.0001, *(share for row in shares.values() for share in row.values()))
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
    low = math.floor(min(min(row.values()) for row in logs.values()))
    span = max(1, math.ceil(max(max(row.values()) for row in logs.values())) - low)
    heights = {gpus: {name: (log - low) / span for name, log in row.items()} for gpus, row in logs.items()}
    y_ticks = [(100 - 100 * n / span, _short_money(10 ** (low + n))) for n in range(span + 1)]
    return [chart("Cost a month", heights, y_ticks), by_share]


def rows(cluster: Cluster) -> list[list[str]]:
    def cell(gpus: int, share: float) -> str:
        cost = share * gpus * cluster.monthly_bill / cluster.gpus
        return NEVER if share >= 1 else f"{words.money(cost)} · {words.share(share)}"

    sizes = [2**power for power in _powers(cluster)]
    return [[f"{gpus:,}", *(cell(gpus, share) for share in _shares_at(cluster, gpus).values())] for gpus in sizes]
