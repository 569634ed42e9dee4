"""Spares that have started CUDA, which would otherwise take seconds of a pause.

A script finds its GPU at `cuda:LOCAL_RANK`, and a process can't reorder its GPUs once it has started CUDA. So a free
GPU has one such spare for each local rank. One of them takes the rank, and the others are ended to free their memory.
The coordinator knows only the plain spares, which count as ready once these are.
"""

import math
import time
from collections.abc import Callable

from samestep._agent.devices import GpuView
from samestep._agent.process import Process

_LONGEST_START_S = 120.0


class GpuSpares:
    """Keeps one spare for each wanted view of the GPUs."""

    def __init__(self, start: Callable[[GpuView], Process], kill: Callable[[Process], None]) -> None:
        self._start = start
        self._kill = kill
        self._processes: dict[GpuView, Process] = {}
        self._deadlines: dict[GpuView, float] = {}  # a bad GPU can hang whoever starts it
        self._failed: set[GpuView] = set()  # not tried again while it is wanted; a plain spare serves there
        self.are_ready = True

    def update(self, wanted: set[GpuView], may_start: bool) -> bool:
        """Starts and kills spares to match `wanted`. Returns whether `are_ready` has changed."""
        self._failed &= wanted
        for view, process in list(self._processes.items()):
            if process.is_warm:
                self._deadlines[view] = math.inf
            if time.monotonic() > self._deadlines[view]:
                self._failed.add(view)
            if view not in wanted - self._failed:
                self._kill(self._processes.pop(view))
        missing = wanted - self._failed - self._processes.keys()
        if may_start:
            for view in missing:
                self._processes[view] = self._start(view)
                self._deadlines[view] = time.monotonic() + _LONGEST_START_S
        were_ready = self.are_ready
        self.are_ready = not missing and all(process.is_warm for process in self._processes.values())
        return self.are_ready != were_ready

    def take(self, view: GpuView) -> Process | None:
        process = self._processes.get(view)
        return self._processes.pop(view) if process and process.is_warm else None

    def on_exit(self, process: Process) -> None:
        if process.gpu_view and self._processes.get(process.gpu_view) is process:
            del self._processes[process.gpu_view]
            self._failed.add(process.gpu_view)
