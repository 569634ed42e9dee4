"""Looks from outside at a worker that makes no progress, for signs that it is busy and not stuck."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from samestep._protocol.messages import SLOW_REGIONS, Activity, Work

_WINDOW_S = 0.5
_LEAST_CPU_SHARE = 0.03
_LEAST_OWN_BYTES_PER_S = 1 << 10
_LEAST_BYTES_PER_S = 256 << 10  # more than a logger's thread writes
_MOST_PROCESSES = 64


@dataclass(frozen=True)
class Usage:
    """What a worker has used so far."""

    at: float
    stack_changes: int = 0
    own_cpu_s: float = 0.0  # of its main thread and its child processes; gloo's and NCCL's threads may spin
    cpu_s: float = 0.0  # of all its threads and children
    own_bytes: int = 0  # read or written by its main thread
    bytes: int = 0
    awaits_disk: bool = False


def judge(before: Usage, after: Usage) -> Work:
    seconds = after.at - before.at
    moves_data = (
        after.own_bytes - before.own_bytes >= _LEAST_OWN_BYTES_PER_S * seconds
        or after.bytes - before.bytes >= _LEAST_BYTES_PER_S * seconds
    )
    computes = after.cpu_s - before.cpu_s >= _LEAST_CPU_SHARE * seconds
    if moves_data or (computes and after.stack_changes != before.stack_changes):
        return Work.ADVANCING
    is_busy = after.own_cpu_s - before.own_cpu_s >= _LEAST_CPU_SHARE * seconds
    return Work.BUSY if is_busy or after.awaits_disk else Work.NONE


def measure(pid: int, activity: Activity, now: float) -> Usage:
    cpu_s = 0.0
    own_cpu_s = 0.0
    moved_bytes = 0
    awaits_disk = False
    for member in _family(pid):
        with suppress(psutil.Error, OSError):
            process = psutil.Process(member)
            times = process.cpu_times()
            ended_children_s = times.children_user + times.children_system
            cpu_s += times.user + times.system + ended_children_s
            threads = [thread for thread in process.threads() if member != pid or thread.id == pid]
            own_cpu_s += sum(thread.user_time + thread.system_time for thread in threads) + ended_children_s
            awaits_disk |= process.status() == psutil.STATUS_DISK_SLEEP
        moved_bytes += _bytes_moved(f"/proc/{member}/io")
    own_bytes = _bytes_moved(f"/proc/{pid}/task/{pid}/io")
    return Usage(now, activity.stack_changes, own_cpu_s, cpu_s, own_bytes, moved_bytes, awaits_disk)


def _family(pid: int) -> list[int]:
    """The process, and those that its main thread has started, and so on. psutil would read every process's entry."""
    found = [pid]
    for parent in found:
        with suppress(OSError):
            children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
            found += map(int, children[: _MOST_PROCESSES - len(found)])
    return found


def _bytes_moved(path: str) -> int:
    with suppress(OSError, KeyError, ValueError):
        fields = dict(map(str.split, Path(path).read_text().splitlines()))
        return int(fields["rchar:"]) + int(fields["wchar:"])
    return 0


class WorkSigns:
    """It reads /proc only while the worker stands still outside a step, and waits for no other rank."""

    def __init__(self) -> None:
        self._ticks = -1
        self._usage: Usage | None = None
        self._work = Work.NONE

    def sample(self, pid: int, activity: Activity, now: float) -> Work:
        if activity.ticks != self._ticks or activity.waiting or activity.region not in SLOW_REGIONS:
            self._ticks = activity.ticks
            self._usage = None
            self._work = Work.NONE
        elif self._usage is None or now - self._usage.at >= _WINDOW_S:
            before = self._usage
            self._usage = measure(pid, activity, now)
            self._work = judge(before, self._usage) if before else Work.NONE
        return self._work
