"""What a drill shows while it runs."""

import time
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from samestep._protocol.phrases import name_ranks
from samestep._tools.report.views import plain, show_incidents

_REDRAW_S = 0.2


class DrillView:
    """Redraws in place on a terminal. Anywhere else it prints a line for each thing that happens."""

    def __init__(self, console: Console, live: Live) -> None:
        self._console = console
        self._live = live
        self._drawn_at = 0.0
        self._incidents_printed = 0

    def begin(self, title: str) -> None:
        self._console.print(plain(title, "bold"))

    def is_due(self) -> bool:
        return time.monotonic() - self._drawn_at >= _REDRAW_S

    def draw(self, output: list[str], state: str = "", step: int = 0, steps: int = 0, incidents: Any = ()) -> None:
        self._drawn_at = time.monotonic()
        if not self._console.is_terminal:
            for incident in incidents[self._incidents_printed :]:
                what = f"{name_ranks(incident['ranks'])} {incident['cause']}"
                self._console.print(plain(f"  step {incident['step']}: {what}; paused {incident['pause_s']:.2f} s"))
            self._incidents_printed = len(incidents)
            return
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            ProgressBar(steps or None, step, width=40), plain(f"step {step} of {steps}, {state}" if steps else "")
        )
        parts = [bar, *([show_incidents(incidents)] if incidents else []), *(plain(line, "dim") for line in output)]
        self._live.update(Group(*parts), refresh=True)
