"""The four ways of recovering side by side: the JSON of `samestep goodput`, from which its other views are made."""

import math
from dataclasses import asdict, dataclass
from statistics import mean
from typing import Any

from samestep._protocol.errors import SamestepError
from samestep._tools.goodput import model
from samestep._tools.goodput.model import STRATEGIES, Cluster
from samestep._tools.goodput.replay import Replay, Trace
from samestep._tools.report.history import RunHistory
from samestep._tools.report.time_breakdown import break_down_time, split_pause


@dataclass(frozen=True)
class Measured:
    """The means over a run's failures, or over its planned moves if it had no failure."""

    run: str
    incidents: int
    are_failures: bool
    detect_s: float
    failover_s: float  # the rest of the pause, and steps done again


def measure(history: RunHistory) -> Measured:
    records = [record for record in history.records if record.is_failure] or [
        record for record in history.records if not record.is_stop
    ]
    if not records:
        raise SamestepError(f"the run {history.name} had no pause to measure; `samestep drill` makes some")
    step_s = break_down_time(history).step_s
    detect_s = mean(split_pause(record).get("detect", 0.0) for record in records)
    delay_s = mean(record.pause_s + record.incident.steps_lost * step_s for record in records)
    return Measured(history.name, len(records), records[0].is_failure, round(detect_s, 4), round(delay_s - detect_s, 4))


def _rounded(share: float) -> float:
    """To four places, or to three digits."""
    return round(share, max(4, 2 - math.floor(math.log10(share)))) if share > 0 else 0.0


def _cost(share: float, cluster: Cluster) -> dict[str, Any]:
    capped = min(1.0, share)
    return {
        "share": _rounded(capped),
        "monthly_cost": round(capped * cluster.monthly_bill),
        "never_finishes": share >= 1,
    }


def compare(cluster: Cluster, trace: Trace | None = None, has_own_repairs: bool = True) -> dict[str, Any]:
    steady = {name: _cost(model.share_lost(cluster, name), cluster) for name in STRATEGIES}
    comparison = {
        "strategies": steady,
        "monthly_bill": round(cluster.monthly_bill),
        "job_mtbf_s": round(cluster.job_mtbf_s, 3),
        "failure_chance": _rounded(model.failure_chance(cluster)),
        "best_checkpoint_interval_s": round(model.best_interval_s(cluster), 1),
        "spares_for_99_percent": model.spares_to_cover(cluster),
        "inputs": asdict(cluster),
    }
    if trace is None:
        return comparison
    replay = Replay(trace, cluster, has_own_repairs)
    return comparison | {
        "strategies": {name: _cost(replay.share_lost(name), cluster) for name in STRATEGIES},
        "spares_for_99_percent": replay.spares_to_cover(),
        "trace": {
            "faults": len(trace.outages),
            "nodes": trace.nodes,
            "days": round(trace.span_s / 86400, 3),
            "largest_burst": replay.largest_burst(),
            "most_nodes_down": replay.most_down(),
            "covered_by_spares": _rounded(replay.covered_by(cluster.spares)),
            "at_a_steady_rate": {"strategies": steady, "spares_for_99_percent": comparison["spares_for_99_percent"]},
        },
    }
