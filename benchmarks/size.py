"""Memory, the step's time and a recovery's copy, at about 200 MB and 2 GB a rank. Two nodes need root."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.figures import print_table, spread
from tests.harness import TORCHRUN, Job, processes_of
from tests.hosts import Cluster, Network

WORKLOAD = Path(__file__).with_name("sized_workload.py")
TINY_MB = 0.1
FIRST_STEPS = 4
FAST_LINK_MBIT_S = 5000
# So that a freed tensor goes back to the system at once, and peaks can be compared.
EXACT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536"}


class PlainCluster(Cluster):
    def launch(self, host):
        flags = ["--nnodes", 2, "--node-rank", self.network.hosts.index(host), "--master-addr"]
        command = [*TORCHRUN, *flags, self.network.address(self.network.hosts[0]), *self._command]
        return self.spawn([*self.network.inside(host), *command], {"GLOO_SOCKET_IFNAME": "eth1"})


@contextmanager
def two_ranks(*arguments, nodes, plain=False, flags=(), mbit_s=None, env=None):
    with ExitStack() as stack:
        out = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="samestep-size-")))
        if nodes == 1:
            yield stack.enter_context(Job(out, WORKLOAD, *arguments, ranks=2, plain=plain, flags=flags, env=env))
            return
        network = stack.enter_context(Network("ab"))
        for host in network.hosts if mbit_s else ():
            limit = ["tbf", "rate", f"{mbit_s}mbit", "burst", "128kb", "latency", "20ms"]
            subprocess.run([*network.inside(host), "tc", "qdisc", "add", "dev", "eth1", "root", *limit], check=True)
        kind = PlainCluster if plain else Cluster
        job = stack.enter_context(kind(out, network, WORKLOAD, *arguments, nodes=2, flags=flags, env=env))
        job.start(*network.hosts)
        yield job


def result_of(job, rank=0):
    while job.is_alive():  # for longer than a test would wait
        time.sleep(0.5)
    return json.loads((job.wait().out / f"result-{rank}.json").read_text())


# Memory.


def memory_files_bytes(pids):
    sizes = {}
    for fd in [fd for pid in pids for fd in Path(f"/proc/{pid}/fd").glob("*")]:
        with suppress(OSError):
            if os.readlink(fd).startswith("/memfd:"):
                sizes[fd.stat().st_ino] = fd.stat().st_blocks * 512
    return sum(sizes.values())


def peak_bytes_for_a_rank(job):
    """Each process at its peak, whenever that was, and the memory files at theirs. So it errs on the high side."""
    by_command = {}
    files_bytes = 0
    while job.is_alive():
        pids = processes_of(job.out)
        for pid in pids:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{pid}/status").read_text()
                # A node has one process for checkpoints at a time.
                is_saving = b"_snapshots.checkpoints" in Path(f"/proc/{pid}/cmdline").read_bytes()
                key = ("saving", status.split("PPid:")[1].split()[0]) if is_saving else pid
                by_command[key] = max(by_command.get(key, 0), int(status.split("VmHWM:")[1].split()[0]) * 1024)
        files_bytes = max(files_bytes, memory_files_bytes(pids))
        time.sleep(0.1)
    job.wait()
    return (sum(by_command.values()) + files_bytes) / 2


def extra_memory(layout, nodes, megabytes):
    arguments = layout, megabytes, 8, "--sleep", 2
    with two_ranks(*arguments, nodes=nodes, plain=True, env=EXACT_MALLOC) as plain:
        plain_bytes = peak_bytes_for_a_rank(plain)
    with two_ranks(*arguments, nodes=nodes, flags=["--checkpoint-every", 0.1], env=EXACT_MALLOC) as job:
        peak_bytes = peak_bytes_for_a_rank(job)
        assert list(job.run.checkpoints.glob("step*")), "no checkpoint was saved"
    return peak_bytes - plain_bytes


def memory(options):
    def row(layout, nodes):
        fixed_bytes = extra_memory(layout, nodes, TINY_MB)
        shares = [(extra_memory(layout, nodes, size) - fixed_bytes) / (size * 1e6) for size in options.megabytes]
        return layout, nodes, f"{fixed_bytes / 1e6:.0f} MB", *(f"{share:.2f} S" for share in shares)

    heads = ["Layout", "Nodes", "With next to no state", *(f"More at {size:g} MB" for size in options.megabytes)]
    print_table(heads, (row(layout, nodes) for layout in options.layouts or ["ddp", "fsdp"] for nodes in options.nodes))


# The step.


def step_times(job):
    return [later - earlier for earlier, later in pairwise(result_of(job)["ends"][FIRST_STEPS - 1 :])]


def step(options):
    def row(layout, megabytes):
        sleep_s = 2 * megabytes * 8 / options.mbit  # so that sending the state takes half of it
        name, *flags = layout.split()
        arguments = name, megabytes, FIRST_STEPS + options.steps, "--sleep", sleep_s, *flags
        with two_ranks(*arguments, nodes=2, plain=True, mbit_s=options.mbit) as plain:
            plain_s = step_times(plain)
        with two_ranks(*arguments, nodes=2, mbit_s=options.mbit) as job:
            ratios = [seconds / median(plain_s) for seconds in step_times(job)]
            job.assert_lossless(())
        return layout, f"{megabytes:g} MB", f"{sleep_s:.3g} s", spread(plain_s, 2), spread(ratios)

    layouts = options.layouts or ["own", "fsdp", "fsdp --clip"]
    heads = ["Layout", "State", "Sleep", "Plain step, s", "Ours over it"]
    print_table(heads, (row(layout, size) for layout in layouts for size in options.megabytes))


# A recovery's copy.


def copy(options):
    def row(layout, megabytes, mbit_s):
        arguments = layout, megabytes, 4
        with two_ranks("own", megabytes, 1, "--time-sends", nodes=2, plain=True, mbit_s=mbit_s) as plain:
            rates = result_of(plain, rank=1)["rates"]
        with two_ranks(*arguments, "--kill-at", 3, nodes=2, mbit_s=mbit_s) as job:
            (incident,) = job.wait().assert_lossless()
        link = f"{mbit_s:g} Mbit/s" if mbit_s else "not throttled"
        share = incident["copy_bytes_per_s"] / median(rates)
        return layout, f"{megabytes:g} MB", link, spread([rate / 1e6 for rate in rates], 0), f"{share:.2f}"

    cases = [(layout, size) for layout in options.layouts or ["ddp", "own"] for size in options.megabytes]
    heads = ["Layout", "State", "Link", "gloo's send, MB/s", "The copy over it"]
    print_table(heads, (row(*case, mbit_s) for case in cases for mbit_s in (FAST_LINK_MBIT_S, None)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", choices=["memory", "step", "copy"], help="(default: all)")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[200, 2000])
    parser.add_argument("--layouts", nargs="+")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2], help="for memory")
    parser.add_argument("--mbit", type=float, default=800, help="for step: each node's link, in Mbit/s")
    parser.add_argument("--steps", type=int, default=5, help="that are timed")
    options = parser.parse_args()
    for figure in (memory, step, copy):
        if options.figure in (None, figure.__name__):
            figure(options)


if __name__ == "__main__":
    main()
