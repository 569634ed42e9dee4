"""A comparison in words, the same in the terminal and on the page. Every figure comes from the comparison's JSON."""

from typing import Any

from samestep._tools.report import words

Comparison = dict[str, Any]
Sources = dict[str, str]  # by field of Cluster: where a value came from that no flag gave
Table = tuple[list[str], list[list[str]]]

OURS = "migration"
NEVER = "never finishes"
DEFAULT = "default"
ONLY_FAILED_NODES = "only the nodes that failed: give the true size"
LABELS = {
    "cold_restart": "Cold restart",
    "hot_restart": "Hot restart",
    "checkpointless": "Checkpointless",
    "migration": "Migration",
}
MEANINGS = {
    "cold_restart": "Waits for the repair, then restarts from the last checkpoint.",
    "hot_restart": "Restarts from the last checkpoint on other GPUs.",
    "checkpointless": "Goes on from a second copy of the state, which costs time in every step.",
    "migration": "Moves the failed rank to a spare and goes on at the same step. This is samestep.",
}
_PART_LABELS = {
    "spares": "Spares",
    "waiting": "Waiting for repairs",
    "recovering": "Recovering",
    "displaced": "Other work displaced",
    "overhead": "Overhead",
}
_WITHOUT_COST = ("checkpoint_save_s", "run_length_s")  # each is named beside the one finding that it affects


def _percent(share: float) -> str:
    if 0 < share < 0.0001:
        return "<0.01%"
    return ">100%" if share > 1 else f"{share:.2%}"


def share_of(cost: dict[str, Any]) -> str:
    if cost["never_finishes"]:
        return NEVER
    return ">99.99%" if cost["share"] >= 1 else _percent(cost["share"])


def spares_of(count: int) -> str:
    return words.counted(count, "spare GPU") if count else "no spares"


def heading(comparison: Comparison) -> str:
    inputs = comparison["inputs"]
    return (
        f"{words.counted(inputs['gpus'], 'GPU')} in jobs of {inputs['job_gpus']:,}, "
        f"with {spares_of(inputs['spares'])}, at ${comparison['monthly_bill']:,} a month"
    )


def _cost_cells(cost: dict[str, Any]) -> list[str]:
    return [share_of(cost), f"${cost['monthly_cost']:,}"]


def cost_table(comparison: Comparison) -> Table:
    rows = [[LABELS[name], *_cost_cells(cost)] for name, cost in comparison["strategies"].items()]
    return ["", "share of the bill", "a month"], rows


def best_table(comparison: Comparison) -> Table:
    rows = [
        [LABELS[name], "-" if best["never_finishes"] else f"{best['spares']:,}", *_cost_cells(best)]
        for name, best in comparison["best_spares"].items()
    ]
    return ["", "spares", "share", "a month"], rows


def parts_table(comparison: Comparison) -> Table:
    """With a trace, the last row has the formula's total for the trace's mean rate."""
    parts = comparison["parts"].values()
    rows = [
        [label, *(_percent(shares[part]) if shares[part] else "-" for shares in parts)]
        for part, label in _PART_LABELS.items()
        if any(shares[part] for shares in parts)
    ]
    rows.append(["Total", *map(share_of, comparison["strategies"].values())])
    if "trace" in comparison:
        steady = comparison["trace"]["at_a_steady_rate"]["strategies"]
        rows.append(["At a steady rate", *map(share_of, steady.values())])
    return ["", *LABELS.values()], rows


def split_of(comparison: Comparison, strategy: str) -> str:
    """The parts of one strategy's share, on one line."""
    if comparison["strategies"][strategy]["never_finishes"]:
        return ""
    parts = comparison["parts"][strategy]
    return " + ".join(f"{_percent(parts[part])} {label.lower()}" for part, label in _PART_LABELS.items() if parts[part])


def advice(comparison: Comparison) -> tuple[str, str]:
    """What to do, and the figures behind it."""
    inputs = comparison["inputs"]
    best = comparison["best_spares"][OURS]
    given = comparison["strategies"][OURS]
    if best["never_finishes"]:
        return "No number of spares lets this job finish.", "It needs fewer failures, or faster repairs and recoveries."
    reason = f"Migration then loses {share_of(best)} of the bill, ${best['monthly_cost']:,} a month."
    if best["gpus"] != inputs["gpus"]:
        reason += f" The cluster then has {words.counted(best['gpus'], 'GPU')}."
    if best["job_gpus"] != inputs["job_gpus"]:
        reason += f" The job then has {best['job_gpus']:,} of the {words.counted(best['gpus'], 'GPU')}."
    if best["spares"] == inputs["spares"]:
        reason += " That is what you have."
    else:
        outcome = f"the job {NEVER}" if given["never_finishes"] else f"it loses {share_of(given)}"
        reason += f" With {spares_of(inputs['spares'])}, as now, {outcome}."
    other_gpus = best["gpus"] - best["job_gpus"] - best["spares"]
    verdict = f"With samestep, keep {spares_of(best['spares'])}"
    if other_gpus >= inputs["blast_radius"]:
        flag = "--job-gpus" if "trace" in comparison else "--gpus"  # a trace fixes the cluster's size
        verdict += ", if your scheduler gives the job GPUs from other work"
        reason += f" Other work has {other_gpus:,} GPUs. If the job can't take those at once, leave out {flag}."
    return f"{verdict}.", reason


def _chance(chance: float) -> str:
    if chance > 0.99:
        return "over 99%"
    return f"{chance:.0%}" if chance >= 0.1 else words.share(chance)


def _cover_note(comparison: Comparison) -> str:
    """Says what this number costs, so that it is not taken for the advice."""
    spares = comparison["spares_for_99_percent"]
    for choice in comparison["by_spares"]:
        if choice["spares"] == spares and not choice["strategies"][OURS]["never_finishes"]:
            return f"with as many spares, migration loses {share_of(choice['strategies'][OURS])}"
    return "or fewer"


def findings(comparison: Comparison) -> list[tuple[str, str, str]]:
    inputs = comparison["inputs"]
    return [
        ("A job fails every", words.seconds(comparison["job_mtbf_s"]), "on average"),
        (
            "Chance of a failure",
            _chance(comparison["failure_chance"]),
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
            _cover_note(comparison),
        ),
    ]


def warnings(comparison: Comparison, sources: Sources) -> list[str]:
    """Inputs that probably don't mean what the user thinks."""
    inputs = comparison["inputs"]
    radius = inputs["blast_radius"]
    trace = comparison.get("trace")
    texts = []
    if trace and sources.get("gpus") == ONLY_FAILED_NODES:
        texts.append(
            f"A trace does not show the nodes that never failed, so the cluster is taken to have {inputs['gpus']:,} "
            "GPUs. Give --gpus the size of the cluster that the trace comes from."
        )
    elif trace and trace["nodes"] * radius > inputs["gpus"]:
        texts.append(
            f"The trace names {words.counted(trace['nodes'], 'node')} of {words.counted(radius, 'GPU')}, more than "
            f"--gpus {inputs['gpus']} holds, and all of its faults are charged to those GPUs. Give --gpus the size of "
            "the cluster that the trace comes from. For another size, give that run's --gpu-mtbf and --repair in place "
            "of the trace."
        )
    if inputs["spares"] % radius:
        texts.append(
            f"A failure takes out {radius:,} GPUs, so spares help only in multiples of {radius:,}: "
            f"--spares {inputs['spares']} pays for {inputs['spares'] % radius:,} that stand in for nothing."
        )
    return texts


def notes(comparison: Comparison) -> list[str]:
    texts = []
    trace = comparison.get("trace")
    if trace:
        texts.append(
            f"Replayed: {words.counted(trace['faults'], 'fault')} on {words.counted(trace['nodes'], 'node')} over "
            f"{words.seconds(trace['days'] * 86400)}. Up to {trace['largest_burst']:,} came at once, and up to "
            f"{trace['most_nodes_down']:,} nodes were down. The spares were enough for "
            f"{words.share(trace['covered_by_spares'])} of the time."
        )
    measured = comparison.get("from_run")
    if measured:
        what = words.counted(measured["incidents"], "failure" if measured["are_failures"] else "planned move")
        pause = words.seconds(measured["detect_s"] + measured["failover_s"])
        texts.append(f"Measured in {measured['run']}: a mean pause of {pause}, over {what}.")
    if any(cost["never_finishes"] for cost in comparison["strategies"].values()):
        texts.append("A job never finishes where it would lose 100% or more: then the whole bill is lost.")
    return texts


def _flag_of(field: str) -> str:
    return "--" + field.removesuffix("_s").replace("_", "-")


def _spell(field: str, value: float) -> str:
    if field == "gpu_mtbf_s" and value >= 3600:
        return f"{words.number(value / 3600)} h"
    if field.endswith("_s"):
        return words.seconds(value)
    if field == "price":
        return words.money(value)
    return f"{value:.1%}" if "overhead" in field else f"{value:,}"


def assumed(comparison: Comparison, sources: Sources) -> list[tuple[str, str]]:
    """The flags that change the costs and that were neither given nor measured, with the values taken for them."""
    return [
        (_flag_of(field), _spell(field, value))
        for field, value in comparison["inputs"].items()
        if sources.get(field) in (DEFAULT, ONLY_FAILED_NODES) and field not in _WITHOUT_COST
    ]


def input_rows(comparison: Comparison, sources: Sources) -> list[list[str]]:
    inputs = comparison["inputs"]
    return [[_flag_of(field), _spell(field, value), sources.get(field, "")] for field, value in inputs.items()]
