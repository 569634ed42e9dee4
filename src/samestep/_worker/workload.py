"""Tells the coordinator how long this rank works in a step, so that it can find stragglers."""

import time
import zlib
from statistics import median, mode

from samestep._protocol import messages as m
from samestep._worker.driver import Driver
from samestep._worker.state.registry import Registry

_APART_S = 0.1  # of quick steps only some are timed
_LEAST_STEPS = 5
_LEAST_WINDOW_S = 2.0
_REPORTS_PER_S = 200  # from all ranks together


class Workload:
    def __init__(self, driver: Driver, registry: Registry) -> None:
        self._driver = driver
        self._registry = registry
        self._stopwatch = driver.dispatcher.stopwatch
        self._window_s = max(_LEAST_WINDOW_S, driver.assignment.world_size / _REPORTS_PER_S)
        self._began_at = 0.0
        self._reported_at = 0.0
        self._steps: list[tuple[float, int, float]] = []  # work, pattern of collectives, time to the commit
        self.begun_call = -1

    def begin_step(self) -> None:
        self.begun_call = self._driver.progress.at.call
        self._stopwatch.reset()  # the last step may have been dropped
        now = time.monotonic()
        if now - self._began_at >= _APART_S:
            self._began_at = now
            self._stopwatch.start()

    def on_commit(self) -> None:
        timed = self._stopwatch.take()
        if not timed:
            return
        now = time.monotonic()
        self._steps.append((*timed, now - self._began_at))
        if len(self._steps) >= _LEAST_STEPS and now - self._reported_at >= self._window_s:
            # Medians, so that a step that logs or collects garbage counts for nothing.
            work_s, patterns, whole_s = zip(*self._steps, strict=True)
            shapes = " ".join(f"{name}{tuple(unit.param.shape)}" for name, unit in self._registry.units.items())
            role = zlib.crc32(shapes.encode(), mode(patterns))
            self._driver.control.send(m.StepTimed(role, median(work_s), median(whole_s)))
            self._steps = []
            self._reported_at = now
