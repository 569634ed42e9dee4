"""The four ways of recovering side by side: the JSON of `samestep goodput`, from which its other views are made."""

import math
from dataclasses import asdict, dataclass
from statistics import mean
from typing import Any

from samestep._protocol.errors import SamestepError
from samestep._tools.goodput import model
from samestep._tools.goodput.model import STRATEGIES, Cluster, Failures, Losses, SteadyRate
from samestep._tools.goodput.replay import Replay, Trace
from samestep._tools.goodput.spares import WithSpares, cheapest, evaluate, try_spares
from samestep._tools.report.cost_estimate import recoveries, wait_s
from samestep._tools.report.history import RunHistory
from samestep._tools.report.time_breakdown import break_down_time, split_pause


@dataclass(frozen=True)
class Measured:
    """The means over a run's failures, or over its planned moves if it had no failure."""

    run: str
    incidents: int
    are_failures: bool
    detect_s: float
    failover_s: float  # the rest of the pause, and steps done again, but no wait for a spare: the model adds that


def measure(history: RunHistory) -> Measured:
    records = [record for record in recoveries(history) if record.is_failure] or recoveries(history)
    if not records:
        raise SamestepError(f"the run {history.name} had no pause to measure; `samestep drill` makes some")
    step_s = break_down_time(history).step_s
    detect_s = mean(split_pause(record).get("detect", 0.0) for record in records)
    delay_s = mean(record.pause_s - wait_s(record) + record.incident.steps_lost * step_s for record in records)
    return Measured(history.name, len(records), records[0].is_failure, round(detect_s, 4), round(delay_s - detect_s, 4))


def _rounded(share: float) -> float:
    """To four places, or to three digits."""
    return round(share, max(4, 2 - math.floor(math.log10(share)))) if share > 0 else 0.0


def _cost(losses: Losses, cluster: Cluster) -> dict[str, Any]:
    capped = min(1.0, losses.total)
    return {
        "share": _rounded(capped),
        "monthly_cost": round(capped * cluster.monthly_bill),
        "never_finishes": losses.total >= 1,
    }


def _costs(losses: dict[str, Losses], cluster: Cluster) -> dict[str, Any]:
    return {name: _cost(losses[name], cluster) for name in STRATEGIES}


def _parts(losses: Losses) -> dict[str, float]:
    return {name: _rounded(round(share, 12)) for name, share in asdict(losses).items()}


def _sizes(cluster: Cluster) -> dict[str, int]:
    return {"spares": cluster.spares, "job_gpus": cluster.job_gpus, "gpus": cluster.gpus}


def _describe_trace(trace: Trace, cluster: Cluster, replay: Failures) -> dict[str, Any]:
    down = replay.nodes_down(cluster)
    steady = SteadyRate()
    return {
        "faults": len(trace.outages),
        "nodes": trace.nodes,
        "days": round(trace.span_s / 86400, 3),
        "largest_burst": trace.largest_burst,
        "most_nodes_down": int(down.counts[-1]),
        "covered_by_spares": _rounded(round(1 - down.share_over(cluster.spare_nodes), 12)),
        "at_a_steady_rate": {
            "strategies": _costs(evaluate(cluster, steady).losses, cluster),
            "spares_for_99_percent": model.spares_to_cover(cluster, steady),
        },
    }


def compare(
    cluster: Cluster, with_spares: WithSpares, trace: Trace | None = None, has_own_repairs: bool = True
) -> dict[str, Any]:
    failures: Failures = SteadyRate() if trace is None else Replay(trace, cluster.repair_s, has_own_repairs)
    given = evaluate(cluster, failures)
    choices = try_spares(given, with_spares, failures)
    best = {name: cheapest(choices, name) for name in STRATEGIES}
    comparison = {
        "strategies": _costs(given.losses, cluster),
        "parts": {name: _parts(losses) for name, losses in given.losses.items()},
        "monthly_bill": round(cluster.monthly_bill),
        "job_mtbf_s": round(cluster.job_mtbf_s, 3),
        "failure_chance": _rounded(model.failure_chance(cluster)),
        "best_checkpoint_interval_s": round(model.best_interval_s(cluster), 1),
        "spares_for_99_percent": model.spares_to_cover(cluster, failures),
        "best_spares": {
            name: _sizes(choice.cluster) | _cost(choice.losses[name], choice.cluster) for name, choice in best.items()
        },
        "by_spares": [
            _sizes(choice.cluster) | {"strategies": _costs(choice.losses, choice.cluster)} for choice in choices
        ],
        "inputs": asdict(cluster),
    }
    if trace is not None:
        comparison["trace"] = _describe_trace(trace, cluster, failures)
    return comparison
