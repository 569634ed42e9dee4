"""A report's figures in words, the same in the terminal and on the page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from samestep._protocol.phrases import name_ranks

Report = dict[str, Any]

PART_LABELS = {
    "useful": "Training",
    "detect": "Pause: detect",
    "spare_wait": "Pause: waiting for a spare",
    "start": "Pause: start",
    "copy": "Pause: copy",
    "regroup": "Pause: regroup",
    "save": "Pause: final save",
    "other": "Pause: other",
    "redone": "Steps done again",
    "stalled": "Stalled",
    "setup": "Set-up",
    "stopped": "Stopped, then resumed",
}
PHASE_LABELS = {"spare_wait": "waiting for a spare"}  # the others go by their names
CONDITION_LABELS = {"waiting_for_spare": "waiting for a spare"}
_ENDED_EARLY = ("failed", "timed_out", "refused", "killed")
RUN_HEADS = ("run", "state", "ranks", "steps", "lost", "failures", "wall time", "goodput")
RATE_HEADS = ("", "with pauses", "without")


def number(value: float) -> str:
    """Three digits, or all that are before the point."""
    return f"{value:,.{min(9, max(0, 2 - math.floor(math.log10(abs(value)))))}f}" if value else "0"


def seconds(value: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if abs(value) >= 2 * size:
            return f"{value / size:,.1f}".removesuffix(".0") + f" {unit}"
    if 0 < abs(value) < 0.0095:
        return f"{value * 1000:.1f} ms"
    return f"{value:.2f} s" if abs(value) < 10 else f"{value:.1f}".removesuffix(".0") + " s"


def share(value: float) -> str:
    """Never rounded to all or nothing."""
    if 0 < value < 0.0001:
        return "<0.01%"
    return f"{min(value, 0.9999):.2%}" if 0 < value < 0.01 or 0.99 < value < 1 else f"{value:.1%}"


def money(value: float) -> str:
    sign = "-" if value < 0 else ""
    decimals = 0 if abs(value) >= 100 else 2
    return f"{sign}${abs(value):,.{decimals}f}"


def round_money(value: float) -> str:
    return f"${number(value / 1e6)}M" if value >= 1e6 else money(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def moment(at: float) -> str:
    try:
        return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    except (ValueError, OverflowError, OSError):
        return "an unknown time"


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def few(lines: Sequence[str], most: int) -> list[str]:
    return list(lines) if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1:,} more in --json"]


def few_names(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def move(way: dict[str, Any]) -> str:
    where = f"a new worker on {way['to']}" if way["from"] == way["to"] else f"from {way['from']} to {way['to']}"
    return f"{name_ranks(way['ranks'])}: {where}"


def condition(name: str) -> str:
    return CONDITION_LABELS.get(name, name.replace("_", " "))


def phase(name: str) -> str:
    return PHASE_LABELS.get(name, name)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?")) else ".") if text else ""


def split_reason(reason: str) -> tuple[str, str]:
    """Its first line, and the traceback or the worker's last output that follows."""
    first, _, rest = reason.partition("\n")
    return first.removesuffix(":"), rest


def no_loss(report: Report) -> str:
    if not report["failures"]:
        conditions = {run["condition"] for run in report["runs"]}
        if conditions & {"recovering", "waiting_for_spare", "stopping"}:
            return "A failure is counted once its pause is over."
        return "No failure so far." if any(run["state"] is None for run in report["runs"]) else "No failure."
    survived = report["failures_survived"]
    kept = survived / report["failures"]
    target = report["no_loss_target"]
    ended = report["failures_that_ended_the_job"]
    return (f"{counted(ended, 'failure')} ended the job. " if ended else "") + (
        f"{survived:,} of {counted(report['failures'], 'failure')} {'let it go on and ' if ended else ''}lost no "
        f"progress: {share(kept)}, {'against' if kept >= target else 'below'} the {target:.0%} that Clockwork "
        "guarantees for TorchPass, a commercial product that also moves ranks to spares."
    )


def exactness(inexact: Sequence[str], uncarried: Sequence[str], subject: str = "The result") -> list[str]:
    texts = [f"{subject} is inexact: {clip(reason, 2000)}" for reason in inexact]
    return texts + [f"A recovery would lose state: {clip(text, 2000)}" for text in uncarried if text not in inexact]


def warnings(report: Report) -> list[str]:
    texts = []
    for run in report["runs"]:
        subject = f"The result of {run['name']}" if len(report["runs"]) > 1 else "The result"
        texts += exactness(run["inexact"], run["uncarried"], subject)
        if run["torn_lines"]:
            texts.append(f"The log of {run['name']} has {counted(run['torn_lines'], 'torn line')}, left out here.")
    return texts


def why(run: dict[str, Any]) -> str:
    """For the terminal, where several runs are told apart by their names."""
    if run["condition"] in _ENDED_EARLY:
        return f"The run {run['name']} did not finish: {run['detail']}"
    return sentence(run["detail"])


@dataclass(frozen=True)
class TimeShare:
    name: str
    label: str
    seconds: float
    share: float


def parts(report: Report) -> list[TimeShare]:
    times_s = report["detailed_time_s"]
    return [
        TimeShare(name, PART_LABELS[name], value, value / report["wall_s"]) for name, value in times_s.items() if value
    ]


def run_row(run: dict[str, Any]) -> list[str]:
    counts = (f"{run[name]:,}" for name in ("world_size", "steps", "steps_lost", "failures"))
    return [run["name"], condition(run["condition"]), *counts, seconds(run["wall_s"]), share(run["goodput"])]


def rate_rows(report: Report) -> list[list[str]]:
    columns = [report["throughput"][name] for name in ("with_pauses", "without_pauses")]
    rows = [("Steps a second", "steps_per_s", number), ("Tokens a second per GPU", "tokens_per_s_per_gpu", number)]
    return [
        [label, *("-" if rates[name] is None else spell(rates[name]) for rates in columns)]
        for label, name, spell in [*rows, ("MFU", "mfu", share)]
        if name == "steps_per_s" or columns[0][name] is not None
    ]


def rate_notes(report: Report, is_live: bool = False) -> list[str]:
    inputs = report["throughput"]["inputs"]
    mfu = report["throughput"]["without_pauses"]["mfu"]
    notes = []
    if inputs["flops_per_step"]:
        notes.append(f"MFU is of a peak of {number(inputs['peak_flops'] / 1e12)} TFLOP/s a GPU (--peak-flops).")
    if mfu and mfu > 1:
        notes.append("No GPU exceeds its peak: check --flops-per-step and --peak-flops.")
    if not (inputs["tokens_per_step"] or inputs["flops_per_step"]):
        query = "add ?tokens-per-step=4e6&flops-per-step=2e17, with your own figures, to this page's address"
        notes.append(
            f"For tokens a second and MFU, {query if is_live else 'give --tokens-per-step and --flops-per-step'}."
        )
    return notes


def estimate_table(report: Report) -> tuple[list[str], list[list[str]]]:
    estimate = report["restart_estimate"]
    width = 3 if estimate["inputs"]["price"] is None else 4
    labels = {"restart": "Checkpoint restart (estimate)", "actual": "samestep (measured)", "saved": "Saved (estimate)"}
    costs = {label: estimate[way] for way, label in labels.items()}
    rows = [[name, seconds(c["time_s"]), number(c["gpu_hours"]), money(c["cost"] or 0)] for name, c in costs.items()]
    return ["", "time", "GPU-hours", "cost"][:width], [row[:width] for row in rows]


def estimate_inputs(report: Report) -> str:
    inputs = report["restart_estimate"]["inputs"]
    source = "the measured set-up; --init" if inputs["is_init_measured"] else "--init"
    init = f"{seconds(inputs['init_s'])} to start again ({source})"
    price = "no price" if inputs["price"] is None else f"{money(inputs['price'])} a GPU-hour"
    return (
        f"Inputs: a checkpoint every {seconds(inputs['checkpoint_interval_s'])} (--checkpoint-interval), {init}, "
        f"{price} (--price), one GPU a rank. A failure costs its detection, any wait for a spare, a start, and "
        "half an interval or the time trained since the last incident, whichever is less. A planned move "
        "costs a start."
    )
