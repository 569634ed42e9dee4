"""`samestep report`."""

import json
from dataclasses import asdict, fields

from rich.console import Console

from samestep._cli.parsing import Parser, amount, delay, price, write_page
from samestep._protocol.errors import UsageError
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report.cost_estimate import ReportInputs
from samestep._tools.report.history import RunHistory
from samestep._tools.report.page import render_report
from samestep._tools.report.summary import build_report, read_history
from samestep._tools.report.views import show_report

_PREFIXES = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15, "E": 1e18}


def _make_parser() -> Parser:
    parser = Parser(
        "report",
        "Shows a run's incidents, where its time went and what was saved, during or after the run.",
        "samestep report --html report.html --tokens-per-step 4M --flops-per-step 2e17 --price 2.50",
    )
    parser.take_negative_values()
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help="run directories, to be summed (default: the newest in ./samestep-runs)"
    )
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print JSON")
    form("--html", metavar="FILE", help="write a page that needs no other file")
    add = parser.add_argument_group("throughput (numbers are 4096, 4M, 989T or 2e17)").add_argument
    add("--tokens-per-step", type=amount(1, 1e13, "a number such as 4194304 or 4M", _PREFIXES), metavar="N",
        help="over all ranks")  # fmt: skip
    add("--flops-per-step", type=amount(1, 1e26, "a number such as 2e17", _PREFIXES), metavar="N",
        help="over all ranks, forward and backward")  # fmt: skip
    add("--peak-flops", type=amount(1e6, 1e19, "FLOPs a second, such as 989T or 9.89e14", _PREFIXES), metavar="N",
        help="of one GPU, a second (default: 989T, an H100's in BF16)")  # fmt: skip
    add = parser.add_argument_group("the estimate for checkpoint restart").add_argument
    add("--checkpoint-interval", dest="checkpoint_interval_s", type=delay, metavar="T", help="(default: 1h)")
    add("--init", dest="init_s", type=delay, metavar="T", help="to start the job again (default: its measured set-up)")
    add("--price", type=price, metavar="DOLLARS", help="of one GPU-hour")
    parser.set_defaults(**asdict(ReportInputs()))
    return parser


def _read_histories(names: list[str]) -> list[RunHistory]:
    runs = [RunDirectory.find(name) for name in names] or [RunDirectory.find(None)]
    paths = [run.path.resolve() for run in runs]
    for path in paths:
        if paths.count(path) > 1:
            raise UsageError(f"{path} is named twice; name each run once")
    has_distinct_names = len({path.name for path in paths}) == len(paths)
    return [read_history(run, None if has_distinct_names else str(run.path)) for run in runs]


def main(arguments: list[str]) -> int:
    options = _make_parser().parse_intermixed_args(arguments)
    histories = _read_histories(options.runs)
    inputs = ReportInputs(**{field.name: getattr(options, field.name) for field in fields(ReportInputs)})
    report = build_report(histories, inputs)
    if options.json:
        print(json.dumps(report))
    elif options.html is not None:
        write_page(options.html, render_report(report, histories))
    else:
        Console().print(show_report(report))
    return 0
