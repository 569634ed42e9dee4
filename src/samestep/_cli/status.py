"""`samestep status`."""

import json
import time

import msgspec
from rich.console import Console, RenderableType
from rich.live import Live

from samestep._cli.parsing import Parser
from samestep._protocol import messages as m
from samestep._rundir.event_log import EventReader
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report.cost_estimate import ReportInputs
from samestep._tools.report.history import RunHistory
from samestep._tools.report.observation import observe
from samestep._tools.report.state import RunState, state_of
from samestep._tools.report.summary import build_report, describe_state
from samestep._tools.report.views import show_status

_REFRESH_S = 1.0
_PROTECTION_KEYS = ("twin_bytes", "shadow_bytes", "memory_bytes")  # released keys of --json


def _read_state(run: RunDirectory, history: RunHistory, reader: EventReader, needs_log: bool) -> RunState:
    """While the job runs, its coordinator's answer will do without the log."""
    history.on_observed(observe(run, must_answer=True))
    if (needs_log or not history.live) and run.log.exists():
        history.read_from(reader, is_growing=bool(history.observation.is_claimed))
    return state_of(history)


def read_status(run: RunDirectory) -> m.Status:
    """The coordinator's answer, or what the event log says if there is none."""
    return _read_state(run, RunHistory(), EventReader(run.log, thins_progress=True), needs_log=False).status


def _as_json(state: RunState) -> str:
    fields = msgspec.to_builtins(state.status) | describe_state(state)
    for private in ("type", "reason", "pause", "spares_wanted", "spare_nodes_wanted", "checkpoint_every_s", "time"):
        del fields[private]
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
    reader = EventReader(run.log, thins_progress=True)
    history = RunHistory()

    def show(state: RunState) -> RenderableType:
        return show_status(state, build_report([history], ReportInputs()) if options.watch else None)

    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        while True:
            state = _read_state(run, history, reader, needs_log=options.watch and not options.json)
            is_last = not options.watch or state.status.state in ("finished", "failed")
            if options.json:
                print(_as_json(state), flush=True)
            elif is_last or not console.is_terminal:
                console.print(show(state))
            else:
                live.update(show(state), refresh=True)
            if is_last:
                return 0
            time.sleep(_REFRESH_S)
