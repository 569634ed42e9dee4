"""A run's timeline in the JSON trace format that Perfetto opens: a process for each node, a thread for each rank."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from samestep._protocol import events as e
from samestep._protocol.errors import SamestepError
from samestep._rundir.event_log import EventReader
from samestep._rundir.run_directory import RunDirectory
from samestep._rundir.worker_output import OutputLine, read_lines
from samestep._tools.report.causes import first_causes

_LONGEST_NAME = 120


class _TraceEvent(NamedTuple):
    time_ns: int
    node: str | None  # None for the job as a whole
    track: str
    name: str
    details: dict[str, Any]
    phase: str = "i"  # an instant; "X" has a length, and "C" is a counter
    length_ns: int = 0


def export(run: RunDirectory, path: Path) -> None:
    try:
        if path.exists() and path.samefile(run.log):
            raise SamestepError(f"{path} is the run's event log; choose another file for --perfetto")
        events = list(EventReader(run.log, thins_progress=True).read()) if run.log.exists() else []
        path.write_bytes(msgspec.json.encode(trace(events, list(read_lines(run)))))
    except OSError as error:
        raise SamestepError(f"can't export to {path} ({error.filename}: {error.strerror}); check --perfetto") from None


def trace(events: Sequence[e.AnyEvent], lines: Sequence[OutputLine]) -> dict[str, Any]:
    causes = first_causes(events)
    items = [item for event in events for item in _trace_events(event, causes)]
    for line in lines:
        items.append(_TraceEvent(line.time_ns, line.node, f"rank {line.rank}", line.text, msgspec.structs.asdict(line)))
    items.sort(key=lambda item: (item.time_ns, -item.length_ns))
    # Times are microseconds in a float, which can't hold a Unix time to the nanosecond.
    zero_ns = items[0].time_ns if items else 0
    processes: dict[str | None, int] = {None: 1}
    threads: dict[tuple[int, str], int] = {}
    found = []
    for item in items:
        pid = processes.setdefault(item.node, len(processes) + 1)
        tid = threads.setdefault((pid, item.track), 1_000_000 + len(threads))
        extra = {"dur": item.length_ns / 1e3} if item.phase == "X" else {}
        position = {"ph": item.phase, "ts": (item.time_ns - zero_ns) / 1e3, "pid": pid, "tid": tid}
        found.append({"name": item.name[:_LONGEST_NAME], **position, **extra, "args": item.details})
    names = [_label("process_name", "job" if node is None else f"node {node}", pid) for node, pid in processes.items()]
    names += [_label("thread_name", track, pid, tid) for (pid, track), tid in threads.items()]
    return {"traceEvents": names + found, "displayTimeUnit": "ns", "otherData": {"zero_unix_ns": str(zero_ns)}}


def _label(kind: str, name: str, pid: int, tid: int = 0) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}


def _trace_events(event: e.AnyEvent, causes: dict[int, dict[str, Any]]) -> Iterator[_TraceEvent]:
    time_ns = round(event.time * 1e9)
    details = msgspec.to_builtins(event)
    match event:
        case e.LogSummary():
            pass
        case e.Progress():
            yield _TraceEvent(time_ns, None, "events", "progress", {"step": event.step}, "C")
        case e.Incident():
            pause_ns = round(event.pause_s * 1e9)
            details["first_cause"] = causes.get(event.number, {}).get("text", "")
            # Each has its own track where they overlap, which a pause that began before the last one ended can.
            yield _TraceEvent(
                time_ns - pause_ns, None, f"incidents {event.number % 2 + 1}", event.cause, details, "X", pause_ns
            )
        case e.Fault():
            track = "faults" if event.rank is None else f"rank {event.rank}"
            yield _TraceEvent(event.time_ns, event.node, track, f"fault: {event.text}", details)
        case e.RankAssigned():
            yield _TraceEvent(time_ns, event.node, f"rank {event.rank}", f"seated, pid {event.pid}", details)
        case e.VerdictLogged():
            yield _TraceEvent(time_ns, event.node, "health", event.reason, details)
        case _:
            yield _TraceEvent(time_ns, None, "events", details.get("text") or details["event"], details)
