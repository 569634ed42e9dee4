"""A run's throughput, and an estimate of what the same incidents would have cost under checkpoint restart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samestep._tools.recovery_delay import CHECKPOINT_INTERVAL_S, redone_s, restart_delay_s
from samestep._tools.report.history import IncidentRecord, RunHistory
from samestep._tools.report.time_breakdown import TimeBreakdown, split_in_detail, split_pause

H100_FLOPS = 989e12  # dense BF16

Runs = Sequence[tuple[RunHistory, TimeBreakdown]]


@dataclass(frozen=True)
class ReportInputs:
    """The figures that the log does not have, which the user may give."""

    tokens_per_step: float | None = None
    flops_per_step: float | None = None
    peak_flops: float = H100_FLOPS
    price: float | None = None
    checkpoint_interval_s: float = CHECKPOINT_INTERVAL_S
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


@dataclass
class _Cost:
    """The time that incidents take from a job, and from all of its GPUs together."""

    time_s: float = 0.0
    gpu_s: float = 0.0

    def add(self, time_s: float, gpus: int) -> None:
        self.time_s += time_s
        self.gpu_s += time_s * gpus

    def describe(self, price: float | None) -> dict[str, float | None]:
        return {
            "time_s": round(self.time_s, 3),
            "gpu_hours": round(self.gpu_s / 3600, 6),
            "cost": None if price is None else round(self.gpu_s / 3600 * price, 2),
        }


def recoveries(history: RunHistory) -> list[IncidentRecord]:
    """The incidents after which the job went on. One in which it ended saved no restart, and measures no failover."""
    return [record for record in history.records if not record.is_stop and record.outcome is None]


def wait_s(record: IncidentRecord) -> float:
    """The part of a pause in which the job had nowhere to move. No way of recovering avoids it."""
    return split_in_detail(record).get("spare_wait", 0.0)


def restart_estimate(runs: Runs, inputs: ReportInputs) -> dict[str, Any]:
    """It errs in restart's favour: the same detection, the same wait for a spare, and free checkpoints."""
    restart = _Cost()
    actual = _Cost()
    inits_s = []
    for history, breakdown in runs:
        init_s = _first_setup_s(history) if inputs.init_s is None else inputs.init_s
        for record in recoveries(history):
            lost_s = record.incident.steps_lost * breakdown.step_s
            # Before a planned move, the job would save.
            redo_s = max(lost_s, redone_s(inputs.checkpoint_interval_s, record.trained_s)) if record.is_failure else 0.0
            detect_s = split_pause(record).get("detect", 0.0)
            restart.add(restart_delay_s(detect_s, wait_s(record), init_s, redo_s), history.world_size)
            actual.add(record.pause_s + lost_s, history.world_size)
            inits_s.append(init_s)
    saved = _Cost(restart.time_s - actual.time_s, restart.gpu_s - actual.gpu_s)
    return {
        "is_estimate": True,
        "incidents": len(inits_s),
        "restart": restart.describe(inputs.price),
        "actual": actual.describe(inputs.price),
        "saved": saved.describe(inputs.price),
        "inputs": {
            "checkpoint_interval_s": inputs.checkpoint_interval_s,
            "init_s": round(sum(inits_s) / len(inits_s), 3) if inits_s else inputs.init_s,
            "is_init_measured": inputs.init_s is None,
            "price": inputs.price,
        },
    }
