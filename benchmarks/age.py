"""Times the commands, and a new coordinator's reading, on the event log of a month-long job.

    python -m benchmarks.age

The log is made up, in the form that the first release wrote: a `progress` line each second. For a new coordinator it
times only the reading of the log.
"""

import argparse
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec

from samestep._protocol import events as e
from samestep._protocol.settings import History
from samestep._rundir.compact_writer import CompactEventWriter
from samestep._rundir.event_log import EventReader
from samestep._rundir.run_directory import RunDirectory

DAY_S = 86_400
_NODE_RANKS = 8
_PROGRESS_LINE = b'{"event":"progress","step":%d,"time":%r}\n'


def old_log_parts(seconds: int, incidents: int, ranks: int = 64, ended_at: float | None = None) -> Iterator[bytes]:
    """A job that is killed after so many steps of about a second. It loses nodes, and writes checkpoints hourly."""
    chance = random.Random(0)
    at = (ended_at or time.time()) - 1.01 * seconds - 30 * incidents - 60

    def line(event: e.AnyEvent) -> bytes:
        fields = msgspec.to_builtins(event) | {"time": at}
        released = {key: value for key, value in fields.items() if value is not None}
        return msgspec.json.encode(released) + b"\n"

    yield line(e.RunStarted(1, ("train.py",), ranks))
    yield from (line(e.RankAssigned(rank, f"gpu-{rank // _NODE_RANKS}", 1000 + rank)) for rank in range(ranks))
    at += 40
    numbers = {step: number for number, step in enumerate(sorted(chance.sample(range(1, seconds), incidents)), 1)}
    for step in range(seconds + 1):
        at = round(at + 1 + chance.random() / 100, 6)
        yield _PROGRESS_LINE % (step, at)
        if step % 3600 == 3599:
            yield line(e.Checkpointed(step, f"checkpoints/step-{step:09d}"))
        if step in numbers:
            first = chance.randrange(0, ranks, _NODE_RANKS)
            lost = tuple(range(first, min(ranks, first + _NODE_RANKS)))
            phases_s = {"detect": 6.0, "start": round(chance.uniform(8, 16), 4), "copy": 3.0, "regroup": 2.0}
            pause_s = sum(phases_s.values())
            at += pause_s
            yield from (line(e.RankAssigned(rank, f"spare-{numbers[step]}", step)) for rank in lost)
            yield line(
                e.Incident(numbers[step], "unplanned", "lost with its node", lost, step, "live", pause_s, 0, phases_s)
            )


def write_old_log(folder: Path, seconds: int, incidents: int, ranks: int = 64) -> RunDirectory:
    folder.mkdir(parents=True, exist_ok=True)
    run = RunDirectory(folder)
    with run.log.open("wb") as log:
        log.writelines(old_log_parts(seconds, incidents, ranks))
    return run


def rewrite(old: RunDirectory, folder: Path) -> RunDirectory:
    """The same events, as a coordinator writes them now."""
    folder.mkdir(parents=True)
    run = RunDirectory(folder)
    writer = CompactEventWriter(run.log, History())
    for event in EventReader(old.log).read():
        writer.append(event)
    writer.close()
    return run


def _command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "samestep", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def _first_visit(run: RunDirectory, route: str) -> None:
    """With the start of the page's server, as on a new coordinator's node."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "samestep._tools.status_server", str(listener.fileno()), str(run.path)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]) as server:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://127.0.0.1:{listener.getsockname()[1]}{route}") as answer:
                answer.read()
            server.kill()


def _take_over(run: RunDirectory) -> None:
    run.has_events()
    run.history(known=History())


def _cpu_s() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _measure(action: Callable[[], object], repeats: int) -> str:
    walls_s = []
    cpu_before_s = _cpu_s()
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        walls_s.append(time.perf_counter() - began)
    cpu_s = (_cpu_s() - cpu_before_s) / repeats
    return f"{statistics.median(walls_s):.3f} ({min(walls_s):.3f} to {max(walls_s):.3f}), CPU {cpu_s:.3f}"


def _actions(run: RunDirectory) -> dict[str, Callable[[], object]]:
    return {
        "A new coordinator reads the log": partial(_take_over, run),
        "A resumed job reads the log": run.history,
        "`samestep status`, with no coordinator": partial(_command, "status", run.path),
        "`samestep report`": partial(_command, "report", run.path),
        "`samestep report --json`": partial(_command, "report", run.path, "--json"),
        "`samestep report --html`": partial(_command, "report", run.path, "--html", run.path / "report.html"),
        "The first visit to the live page": partial(_first_visit, run, "/"),
        "The first visit to `/metrics`": partial(_first_visit, run, "/metrics"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=30)
    parser.add_argument("--incidents", type=int, default=300)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        old = write_old_log(Path(folder, "old"), round(options.days * DAY_S), options.incidents, options.ranks)
        runs = (old, rewrite(old, Path(folder, "new")))
        print("| Seconds: median (range) | A `progress` line each second | As written now |\n|---|---|---|")
        print("| Size of the log | " + " | ".join(f"{run.log.stat().st_size / 1e6:.1f} MB" for run in runs) + " |")
        for name in _actions(old):
            cells = [_measure(_actions(run)[name], options.repeats) for run in runs]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
