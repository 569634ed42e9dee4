"""Counts the CPU time that samestep's own code takes in a worker, and how long the commit's vote lasts."""

import functools
import json
import threading
import time
from collections import Counter

from samestep._worker import call, driver, loop, session
from samestep._worker.collectives.group import StableGroup, StableWork
from samestep._worker.collectives.ops import Op
from samestep._worker.slot_writer import SlotWriter
from samestep._worker.state import sources

_totals_s = Counter()
_here = threading.local()


def _switch(kind):
    before, since = getattr(_here, "state", (None, 0.0))
    _here.state = kind, time.thread_time()
    _totals_s[before] += _here.state[1] - since
    return before


def _count(owner, name, kind):
    native = getattr(owner, name)

    @functools.wraps(native)
    def counted(*args, **kwargs):
        outer = _switch(kind)
        started = time.monotonic()
        try:
            return native(*args, **kwargs)
        finally:
            _switch(outer)
            if kind == "vote":
                _totals_s["vote_wall"] += time.monotonic() - started

    setattr(owner, name, counted)


def install():
    for owner, name, kind in [
        (session.Session, "run", "state"),
        (call.Call, "before_update", "state"),
        (call.Call, "after_update", "state"),
        (loop.Loop, "_advance", "state"),
        (SlotWriter, "write_here", "backups"),
        (SlotWriter, "write_backup", "backups"),
        (SlotWriter, "write_backup_in_place", "backups"),
        (driver.Driver, "sum_votes", "vote"),
        (StableGroup, "_issue", "collectives"),
        (StableWork, "wait", "collectives"),
        (StableWork, "get_future", "collectives"),
        (call.Call, "_run_body", None),
        (Op, "run", None),
        (sources.Source, "take", None),  # the loader's own work
    ]:
        _count(owner, name, kind)


def restart():
    _totals_s.clear()


def save(path, steps):
    path.write_text(json.dumps({kind: total_s / steps for kind, total_s in _totals_s.items() if kind}))
