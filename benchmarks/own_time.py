"""Counts the CPU time that samestep's own code takes in a worker, and how long the commit's vote lasts."""

import functools
import json
import os
import pkgutil
import threading
import time
from collections import Counter

from samestep._worker import call, driver, loop, session
from samestep._worker.collectives.group import StableGroup, StableWork
from samestep._worker.collectives.ops import Op
from samestep._worker.slot_writer import SlotWriter
from samestep._worker.state import sources

# samestep follows the variables and frames of a script's modules. That work would be counted, so this poses as its own.
__name__ = "samestep._worker.own_time"

_CALIBRATION_CALLS = 2000

_totals_s = Counter()  # of this step, by kind
_switches = Counter()
_steps = []  # the two, for each step that has ended
_here = threading.local()


def _switch(kind):
    before, since = getattr(_here, "state", (None, 0.0))
    _here.state = kind, time.thread_time()
    _totals_s[before] += _here.state[1] - since
    _switches[before] += 1
    return before


def _counted(native, kind):
    @functools.wraps(native)
    def counted(*args, **kwargs):
        outer = _switch(kind)
        started = time.monotonic()
        try:
            return native(*args, **kwargs)
        finally:
            if kind == "vote":
                _totals_s["vote_wall"] += time.monotonic() - started
            _switch(outer)

    return counted


def _count(owner, name, kind):
    setattr(owner, name, _counted(getattr(owner, name), kind))


def _cost_of_a_switch_s():
    """With warm caches, so the figures still err on the high side."""
    nothing = _counted(lambda: None, None)
    began_s = time.thread_time()
    for _ in range(_CALIBRATION_CALLS):
        nothing()
    return (time.thread_time() - began_s) / (2 * _CALIBRATION_CALLS)


def _end_a_step_at(owner, name):
    native = getattr(owner, name)

    def noting(*args, **kwargs):
        outer = _switch(None)
        _steps.append((_totals_s.copy(), _switches.copy()))
        _totals_s.clear()
        _switches.clear()
        _switch(outer)
        return native(*args, **kwargs)

    setattr(owner, name, noting)


def install():
    for owner, name, kind in [
        (session.Session, "run", "state"),
        (call.Call, "before_update", "state"),
        (call.Call, "after_update", "state"),
        (loop.Loop, "__next__", "state"),
        (SlotWriter, "write_here", "backups"),
        (SlotWriter, "write_backup", "backups"),
        (SlotWriter, "write_backup_in_place", "backups"),
        (driver.Driver, "sum_votes", "vote"),
        (StableGroup, "_issue", "collectives"),
        (StableWork, "wait", "collectives"),
        (StableWork, "get_future", "collectives"),
        (call.Call, "_run_body", None),
        (Op, "run", None),  # this and the next two are the backend's own calls, which plain torch makes too
        (Op, "run_directly", None),
        (Op, "finishes_soon", None),
        (sources.Source, "take", None),  # the loader's own work
    ]:
        _count(owner, name, kind)
    for dotted in os.environ.get("OWN_TIME_PARTS", "").split():
        owner, _, name = dotted.rpartition(".")
        _count(pkgutil.resolve_name(f"samestep.{owner}"), name, ".".join(dotted.split(".")[-2:]))
    _end_a_step_at(call.Call, "leave")


def restart():
    _steps.clear()


def save(path, step_count):
    """For each of the last steps, the seconds of each kind."""
    switch_s = _cost_of_a_switch_s()
    steps = [
        {kind: total_s - switch_s * switches[kind] for kind, total_s in totals_s.items() if kind}
        for totals_s, switches in _steps[-step_count:]
    ]
    path.write_text(json.dumps(steps))
