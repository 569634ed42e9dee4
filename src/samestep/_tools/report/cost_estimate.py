"""A run's throughput, and an estimate of what the same incidents would have cost under checkpoint restart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samestep._tools.report.history import RunHistory
from samestep._tools.report.time_breakdown import TimeBreakdown, split_pause

H100_FLOPS = 989e12  # dense BF16

Runs = Sequence[tuple[RunHistory, TimeBreakdown]]


@dataclass(frozen=True)
class ReportInputs:
    """The figures that the log does not have, which the user may give."""

    tokens_per_step: float | None = None
    flops_per_step: float | None = None
    peak_flops: float = H100_FLOPS
    price: float | None = None
    checkpoint_interval_s: float = 3600.0
    init_s: float | None = None  # None: as long as the run's own first set-up


def throughput(runs: Runs, inputs: ReportInputs) -> dict[str, Any]:
    steps = sum(breakdown.steps_gained for _, breakdown in runs)

    def rates(times_s: list[float]) -> dict[str, float | None]:
        gpu_s = sum(seconds * history.world_size for seconds, (history, _) in zip(times_s, runs, strict=True))
        tokens = inputs.tokens_per_step
        flops = inputs.flops_per_step
        return {
            "steps_per_s": steps / sum(times_s) if sum(times_s) else None,
            "tokens_per_s_per_gpu": steps * tokens / gpu_s if tokens and gpu_s else None,
            "mfu": steps * flops / gpu_s / inputs.peak_flops if flops and gpu_s else None,
        }

    return {
        "with_pauses": rates([breakdown.training_s for _, breakdown in runs]),
        "without_pauses": rates([breakdown.parts_s["useful"] for _, breakdown in runs]),
        "inputs": {name: getattr(inputs, name) for name in ("tokens_per_step", "flops_per_step", "peak_flops")},
    }


def _first_setup_s(history: RunHistory) -> float:
    trained = (
        attempt.training_at - attempt.began_at for attempt in history.attempts if attempt.training_at is not None
    )
    return next(trained, 0.0)


def restart_estimate(runs: Runs, inputs: ReportInputs) -> dict[str, Any]:
    """It errs in restart's favour: the same detection, free checkpoints, and a spare at hand."""
    seconds = {"restart": 0.0, "actual": 0.0}
    gpu_s = {"restart": 0.0, "actual": 0.0}
    inits_s = []
    for history, breakdown in runs:
        init_s = _first_setup_s(history) if inputs.init_s is None else inputs.init_s
        for record in (record for record in history.records if not record.is_stop):
            lost_s = record.incident.steps_lost * breakdown.step_s
            # Before a planned move, the job would save.
            redo_s = max(lost_s, min(inputs.checkpoint_interval_s / 2, record.trained_s)) if record.is_failure else 0.0
            costs_s = {
                "restart": split_pause(record).get("detect", 0.0) + init_s + redo_s,
                "actual": record.pause_s + lost_s,
            }
            inits_s.append(init_s)
            for way, cost_s in costs_s.items():
                seconds[way] += cost_s
                gpu_s[way] += cost_s * history.world_size
    for costs in (seconds, gpu_s):
        costs["saved"] = costs["restart"] - costs["actual"]
    return {
        "is_estimate": True,
        "incidents": len(inits_s),
        **{
            way: {
                "time_s": round(seconds[way], 3),
                "gpu_hours": round(gpu_s[way] / 3600, 6),
                "cost": None if inputs.price is None else round(gpu_s[way] / 3600 * inputs.price, 2),
            }
            for way in seconds
        },
        "inputs": {
            "checkpoint_interval_s": inputs.checkpoint_interval_s,
            "init_s": round(sum(inits_s) / len(inits_s), 3) if inits_s else inputs.init_s,
            "is_init_measured": inputs.init_s is None,
            "price": inputs.price,
        },
    }
