"""`samestep goodput`."""

import json
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from samestep._cli.parsing import Parser, amount, delay, price, span, write_page
from samestep._protocol.errors import UsageError
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.goodput.comparison import Measured, compare, measure
from samestep._tools.goodput.model import YEAR_S, Cluster
from samestep._tools.goodput.replay import Trace
from samestep._tools.goodput.traces import read_trace
from samestep._tools.goodput.views import render_comparison, show_comparison
from samestep._tools.goodput.wording import DEFAULT, ONLY_FAILED_NODES, Sources, warnings
from samestep._tools.report.summary import read_history

_GPUS = 1024
_BLAST_RADIUS = 8
_MOST_GPUS = 10_000_000


def _gpus(least: int) -> Callable[[str], int]:
    example = f"a whole number of GPUs from {least} to {_MOST_GPUS:,}"

    def parse(text: str) -> int:
        value = amount(least, _MOST_GPUS, example)(text)
        if not value.is_integer() or "." in text:
            raise ArgumentTypeError(f"can't read {text!r}; give {example}")
        return int(value)

    return parse


def _share(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = amount(least, most, f"a share up to {most:.0%}, such as 1% or 0.01", {"": 1, "%": 0.01})(text)
        if value >= 1 and "%" not in text:
            raise ArgumentTypeError(f"{text!r} may mean {value:g}% or {value:.0%}; write it with its percent sign")
        return value

    return parse


def _mtbf(text: str) -> float:
    value = span(1, 1e6 * YEAR_S, "a duration such as 25000h or 7.9h")(text)
    if text.strip()[-1].isdigit():
        print(f"samestep: an MTBF of {text} is read as seconds; for hours, write {text}h", file=sys.stderr)
    return value


def _make_parser() -> Parser:
    parser = Parser(
        "goodput",
        "Works out what failures cost a cluster under each way of recovering, on equal inputs.\n"
        "Durations are 90, 90s, 15m, 2h or 30d; a bare number is seconds.",
        "samestep goodput --gpus 5184 --job-gpus 4096 --blast-radius 64 --gpu-mtbf 25000h --spares 32",
    )
    parser.take_negative_values()

    def adder(group: Any) -> Callable[..., None]:
        def add(flag: str, kind: Callable[[str], Any], metavar: str, text: str) -> None:
            name = flag.removeprefix("--").replace("-", "_") + ("_s" if metavar == "T" else "")
            group.add_argument(flag, dest=name, type=kind, metavar=metavar, help=text.replace("%", "%%"))

        return add

    add = adder(parser.add_argument_group("the cluster"))
    add(
        "--gpus",
        _gpus(1),
        "N",
        f"that you pay for, and that a trace comes from (default: the job's and the spares, or {_GPUS})",
    )
    add("--job-gpus", _gpus(1), "N", "in one job (default: all but the spares)")
    add("--blast-radius", _gpus(1), "N", f"GPUs that one failure takes out (default: {_BLAST_RADIUS})")
    add("--spares", _gpus(0), "N", "GPUs kept to stand in for broken ones (default: 0)")
    add("--price", price, "DOLLARS", "of one GPU-hour (default: 4)")
    group = parser.add_argument_group("how often it fails (one of the first four)")
    add = adder(group.add_mutually_exclusive_group())
    add("--gpu-mtbf", _mtbf, "T", "one GPU's mean time between failures (default: 25000h)")
    add("--job-mtbf", _mtbf, "T", "the job's")
    add("--annual-failure-rate", _share(1e-6, 100), "SHARE", "of one GPU, as 1% or 0.01")
    add("--trace", Path, "FILE", "replay the cluster's own failures, from CSV or JSON")
    group.add_argument("--date-order", choices=("dmy", "mdy"), help="for a trace with dates such as 01/02/2025")
    group = parser.add_argument_group("how long things take")
    add = adder(group)
    add("--detect", delay, "T", "to notice a failure (default: 15m)")
    add("--repair", delay, "T", "to bring the failed GPUs back (default: 15m, or as in the trace)")
    add("--init", delay, "T", "to start the job again (default: 10m)")
    add("--checkpoint-interval", delay, "T", "(default: 1h)")
    add("--checkpoint-save", delay, "T", "that one save holds the job up, for the best interval (default: 1m)")
    add(
        "--run-length",
        span(1, 100 * YEAR_S, "a duration such as 30d"),
        "T",
        "for the chance of a failure (default: 30d)",
    )
    add("--checkpointless-overhead", _share(0, 1), "SHARE", "its cost when nothing fails (default: 5%)")
    add("--migration-overhead", _share(0, 1), "SHARE", "its cost when nothing fails (default: 0%)")
    add = adder(group.add_mutually_exclusive_group())
    add("--failover", delay, "T", "to go on with a spare, once the failure is noticed (default: 5m)")
    add("--from-run", str, "RUN", "take that, and --detect unless given, from a run's measured pauses")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print JSON")
    form("--html", metavar="FILE", help="write a page that plots cost against spares and cluster size")
    return parser


def _sizes(options: Namespace, trace: Trace | None) -> dict[str, int]:
    spares = options.spares or 0
    radius = options.blast_radius or _BLAST_RADIUS
    least = (options.job_gpus or 0) + spares
    default_gpus = least if options.job_gpus else _GPUS
    if trace:
        default_gpus = max(least, trace.nodes * radius)
    gpus = options.gpus or default_gpus
    if spares >= gpus:
        raise UsageError(f"--spares {spares} leaves none of --gpus {gpus} for the job; give fewer, or a larger cluster")
    job_gpus = options.job_gpus or gpus - spares
    if job_gpus > gpus:
        raise UsageError(
            f"--job-gpus {job_gpus} is larger than the cluster, --gpus {gpus}; lower one or raise the other"
        )
    if job_gpus + spares > gpus:
        raise UsageError(f"--job-gpus {job_gpus} and --spares {spares} do not fit in --gpus {gpus}; raise that")
    if (options.blast_radius or 0) > gpus:
        raise UsageError(
            f"--blast-radius {radius} is larger than the cluster, --gpus {gpus}; give a node's or a rack's"
        )
    return {"gpus": gpus, "job_gpus": job_gpus, "blast_radius": min(radius, gpus)}


def _resolve_inputs(options: Namespace, trace: Trace | None, measured: Measured | None) -> tuple[Cluster, Sources]:
    """The model's inputs, and the source of each that no flag gave. A flag overrides any derived value."""
    sizes = _sizes(options, trace)
    derived: dict[str, tuple[Any, str]] = {name: (value, DEFAULT) for name, value in sizes.items()}
    if options.job_mtbf_s:
        derived["gpu_mtbf_s"] = options.job_mtbf_s * sizes["job_gpus"], "from --job-mtbf"
    if options.annual_failure_rate:
        derived["gpu_mtbf_s"] = YEAR_S / options.annual_failure_rate, "from --annual-failure-rate"
    if trace:
        derived["gpus"] = sizes["gpus"], ONLY_FAILED_NODES
        derived["gpu_mtbf_s"] = sizes["gpus"] * trace.span_s / len(trace.outages), "the trace's mean"
        if trace.mean_repair_s is not None:
            derived["repair_s"] = trace.mean_repair_s, "the trace's mean"
    if measured:
        derived |= {"detect_s": (measured.detect_s, "measured"), "failover_s": (measured.failover_s, "measured")}
    names = [field.name for field in fields(Cluster)]
    given = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    cluster = Cluster(**{name: value for name, (value, _) in derived.items()} | given)
    return cluster, {name: derived[name][1] if name in derived else DEFAULT for name in names if name not in given}


def _with_spares(
    options: Namespace, trace: Trace | None, measured: Measured | None, cluster: Cluster, spares: int
) -> Cluster | None:
    """What the same command would work with if it had `--spares`, and a job that fits beside them."""
    if spares > _MOST_GPUS:
        return None
    changed = Namespace(**vars(options) | {"spares": spares})
    if options.gpus and options.job_gpus:
        # A job that fills the cluster goes on filling it. Otherwise the other work makes room first.
        room = options.gpus - spares
        changed.job_gpus = min(options.job_gpus, room) if cluster.other_gpus else room
    try:
        return _resolve_inputs(changed, trace, measured)[0]
    except UsageError:
        return None


def main(arguments: list[str]) -> int:
    options = _make_parser().parse_args(arguments)
    trace = read_trace(options.trace, options.date_order) if options.trace else None
    measured = None if options.from_run is None else measure(read_history(RunDirectory.find(options.from_run)))
    cluster, sources = _resolve_inputs(options, trace, measured)
    with_spares = partial(_with_spares, options, trace, measured, cluster)
    comparison = compare(cluster, with_spares, trace, has_own_repairs=options.repair_s is None)
    if measured:
        comparison["from_run"] = asdict(measured)
    if options.json:
        print(json.dumps(comparison | {"sources": sources, "warnings": warnings(comparison, sources)}))
    elif options.html is not None:
        write_page(options.html, render_comparison(comparison, sources))
    else:
        Console().print(show_comparison(comparison, sources))
    return 0
