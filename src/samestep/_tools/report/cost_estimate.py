"""What the time was worth: throughput, and an estimate of the same incidents under checkpoint restart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samestep._tools.report.history import RunHistory
from samestep._tools.report.timesheet import Timesheet, split_pause

H100_FLOPS = 989e12  # dense BF16

Runs = Sequence[tuple[RunHistory, Timesheet]]


@dataclass(frozen=True)
class Givens:
    """What the log can't know."""

    tokens_per_step: float | None = None
    flops_per_step: float | None = None
    peak_flops: float = H100_FLOPS
    price: float | None = None
    checkpoint_interval_s: float = 3600.0
    init_s: float | None = None  # None: as long as the run's own first set-up


def throughput(runs: Runs, givens: Givens) -> dict[str, Any]:
    steps = sum(sheet.steps_gained for _, sheet in runs)

    def rates(times_s: list[float]) -> dict[str, float | None]:
        gpu_s = sum(seconds * story.world_size for seconds, (story, _) in zip(times_s, runs, strict=True))
        tokens, flops = givens.tokens_per_step, givens.flops_per_step
        return {
            "steps_per_s": steps / sum(times_s) if sum(times_s) else None,
            "tokens_per_s_per_gpu": steps * tokens / gpu_s if tokens and gpu_s else None,
            "mfu": steps * flops / gpu_s / givens.peak_flops if flops and gpu_s else None,
        }

    return {
        "with_pauses": rates([sheet.training_s for _, sheet in runs]),
        "without_pauses": rates([sheet.parts_s["useful"] for _, sheet in runs]),
        "inputs": {name: getattr(givens, name) for name in ("tokens_per_step", "flops_per_step", "peak_flops")},
    }


def _first_setup_s(story: RunHistory) -> float:
    trained = (launch.training_at - launch.began_at for launch in story.launches if launch.training_at is not None)
    return next(trained, 0.0)


def restart_estimate(runs: Runs, givens: Givens) -> dict[str, Any]:
    """It errs in restart's favour: the same detection, free checkpoints, and a spare at hand."""
    seconds, gpu_s = {"restart": 0.0, "actual": 0.0}, {"restart": 0.0, "actual": 0.0}
    inits_s = []
    for story, sheet in runs:
        init_s = _first_setup_s(story) if givens.init_s is None else givens.init_s
        for case in (case for case in story.cases if not case.is_stop):
            lost_s = case.incident.steps_lost * sheet.step_s
            # Before a planned move, the job would save.
            redo_s = max(lost_s, min(givens.checkpoint_interval_s / 2, case.trained_s)) if case.is_failure else 0.0
            costs_s = {
                "restart": split_pause(case).get("detect", 0.0) + init_s + redo_s,
                "actual": case.pause_s + lost_s,
            }
            inits_s.append(init_s)
            for way, cost_s in costs_s.items():
                seconds[way] += cost_s
                gpu_s[way] += cost_s * story.world_size
    for costs in (seconds, gpu_s):
        costs["saved"] = costs["restart"] - costs["actual"]
    return {
        "is_estimate": True,
        "incidents": len(inits_s),
        **{
            way: {
                "time_s": round(seconds[way], 3),
                "gpu_hours": round(gpu_s[way] / 3600, 6),
                "cost": None if givens.price is None else round(gpu_s[way] / 3600 * givens.price, 2),
            }
            for way in seconds
        },
        "inputs": {
            "checkpoint_interval_s": givens.checkpoint_interval_s,
            "init_s": round(sum(inits_s) / len(inits_s), 3) if inits_s else givens.init_s,
            "is_init_measured": givens.init_s is None,
            "price": givens.price,
        },
    }
