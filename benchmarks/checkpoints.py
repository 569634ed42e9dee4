"""How a checkpoint's time and memory change with the size of the state, and with the number of nodes that write it."""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.figures import print_table, spread
from benchmarks.memory import mebibytes
from samestep._protocol.events import Checkpointed
from tests.harness import Job, checkpoint_process_of, wait_until
from tests.hosts import Cluster, Network
from tests.s3 import BUCKET, S3Server

STEP = 4  # at which each job is stopped
HOSTS = "abcd"
UNHURRIED = ["--shutdown-timeout", 3600]


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float


def command(size_mib):
    return "train_large.py", "own", size_mib, 2 * STEP


def watch_checkpoint_process(job):
    """From the start of the job's next one to its exit, so the import of torch counts."""
    process = wait_until(lambda: checkpoint_process_of(job.process), "a save or a load", every_s=0.02)
    began_at = time.monotonic()
    with suppress(psutil.NoSuchProcess, OSError, TypeError):  # a process that has exited has no VmHWM
        while True:
            usage = Usage(time.monotonic() - began_at, sum(process.cpu_times()[:2]), mebibytes(process.pid, "VmHWM"))
            time.sleep(0.02)
    return usage


def save_and_load(size_mib):
    with tempfile.TemporaryDirectory() as scratch:
        with Job(scratch, *command(size_mib), ranks=2, flags=UNHURRIED, gate=STEP) as job:
            job.await_step(STEP)
            job.process.terminate()
            saving = watch_checkpoint_process(job)
            job.wait(status=1)
        assert sum(path.stat().st_size for path in job.run.checkpoints.glob("step-*/*")) > 2 * size_mib * 2**20
        with Job(scratch, *command(size_mib), ranks=2, gate=STEP) as job:
            loading = watch_checkpoint_process(job)
            wait_until(lambda: f"resumed from the checkpoint of step {STEP}" in job.console, "the workers")
    return saving, loading


def sizes(options):
    """Two ranks with no replica on one node, and its disk. The smallest size shows the cost of the process itself."""
    rows = []
    for size_mib in options.mebibytes or [2, 200, 2000]:
        runs = [save_and_load(size_mib) for _ in range(options.repeats)]
        for task, usages in zip(("save", "load"), zip(*runs, strict=True), strict=True):
            rows.append([size_mib, task, *(spread(values, 1) for values in zip(*usages, strict=True))])
    print_table(["MiB a rank", "Task", "Wall time, s", "CPU time, s", "Peak memory, MiB"], rows)


def save_over_links(network, server, hosts, size_mib, mbit_s):
    """The seconds from SIGTERM until the checkpoint of four ranks on these hosts is complete."""
    with tempfile.TemporaryDirectory() as scratch:
        url = f"s3://{BUCKET}/{Path(scratch).name}"
        layout = {"nodes": len(hosts), "workers": len(HOSTS) // len(hosts)}
        options = {"flags": ["--checkpoint-dir", url, *UNHURRIED], "gate": STEP, "env": server.variables}
        with Cluster(scratch, network, *command(size_mib), **layout, **options) as job:
            job.start(*hosts)
            job.await_step(STEP)
            for host in hosts:
                network.throttle(host, mbit_s, outbound=True)
            stopped_at = time.time()
            for agent in job.agents.values():
                agent.terminate()
            job.wait(status=1)
            (saved,) = [event for event in job.run.events() if isinstance(event, Checkpointed)]
            assert saved.path.startswith(url)
    assert server.files.du(url) > len(HOSTS) * size_mib * 2**20
    server.files.rm(url, recursive=True)
    for host in hosts:
        network.throttle(host, 0, outbound=True)
    return saved.time - stopped_at


def links(options):
    """The same four ranks save to S3 from four nodes, and from one. Every node has a link of the same rate."""
    (size_mib,) = options.mebibytes or [100]
    times_s = {HOSTS: [], HOSTS[0]: []}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Network(HOSTS) as network,
        S3Server(Path(scratch, "s3"), network.address("switch")) as server,
    ):
        for _ in range(options.repeats):
            for hosts, times in times_s.items():
                times.append(save_over_links(network, server, hosts, size_mib, options.mbit_s))
    one_link_s = len(HOSTS) * size_mib * 2**20 * 8 / (options.mbit_s * 1e6)
    rows = [[len(hosts), spread(times, 1), f"{one_link_s / len(hosts):.1f}"] for hosts, times in times_s.items()]
    print_table(["Nodes", "SIGTERM to checkpoint, s", "The bytes at the links' rate, s"], rows)
    ratios = [one / four for four, one in zip(*times_s.values(), strict=True)]
    print(f"four nodes save {spread(ratios, 2)} times as fast as one; the target is 3")


def main():
    benchmarks = {benchmark.__name__: benchmark for benchmark in (sizes, links)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--mebibytes", type=int, nargs="+", help="of state for each rank")
    parser.add_argument("--mbit-s", type=int, default=16, help="slow enough that the links are the limit, not the CPU")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    benchmarks[options.benchmark](options)


if __name__ == "__main__":
    main()
