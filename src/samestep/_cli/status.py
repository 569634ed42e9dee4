"""`samestep status`."""

import json
import time

import msgspec
from rich.console import Console, RenderableType
from rich.live import Live

from samestep._cli.parsing import Parser
from samestep._coordinator.client import ask
from samestep._protocol import messages as m
from samestep._rundir.event_log import EventReader
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report.cost_estimate import ReportInputs
from samestep._tools.report.history import RunHistory
from samestep._tools.report.last_known import final_status
from samestep._tools.report.summary import build_report
from samestep._tools.report.views import show_status

_REFRESH_S = 1.0
_PROTECTION_KEYS = ("twin_bytes", "shadow_bytes", "memory_bytes")  # released keys of --json


def read_status(run: RunDirectory) -> m.Status:
    """The coordinator's answer, or what the event log says if there is none."""
    answer = ask(run, m.AskStatus())
    if isinstance(answer, m.Status):
        return answer
    is_claimed = run.is_claimed()  # first: a job that ends between the two has then written its last event
    return final_status(run.events(), is_claimed)


def _as_json(status: m.Status) -> str:
    fields = msgspec.to_builtins(status)
    del fields["type"]
    for rank in fields["ranks"]:
        protection = rank.pop("protection")
        if protection:
            rank.update({key: protection[key] for key in _PROTECTION_KEYS})
    return json.dumps(fields)


def main(arguments: list[str]) -> int:
    parser = Parser(
        "status", "Shows who holds which rank, the spares, the step and what is protected.", "samestep status --watch"
    )
    parser.add_run()
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, a line each second")
    parser.add_argument(
        "--watch", action="store_true", help="keep showing it, with the goodput and the latest incidents"
    )
    options = parser.parse_args(arguments)
    run = RunDirectory.find(options.run)
    console = Console()
    reader = EventReader(run.log)
    history = RunHistory()

    def show(status: m.Status) -> RenderableType:
        if not options.watch:
            return show_status(status)
        history.read_from(reader, is_growing=True)
        return show_status(status, build_report([history], ReportInputs()))

    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        while True:
            status = read_status(run)
            is_last = not options.watch or status.state in ("finished", "failed")
            if options.json:
                print(_as_json(status), flush=True)
            elif is_last or not console.is_terminal:
                console.print(show(status))
            else:
                live.update(show(status), refresh=True)
            if is_last:
                return 0
            time.sleep(_REFRESH_S)
