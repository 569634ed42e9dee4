"""The clock's error on eight test hosts beside chrony's, its share of a core in a job, and a simulation of 256 hosts.

The first two need root. The comparison needs chronyd and chronyc on the PATH; with -x, chronyd sets no clock.
"""

import argparse
import asyncio
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.figures import print_table, spread
from samestep._clock.standalone import TEMPO, Measurement, MeasurementSettings
from samestep._clock.wall import Skew, SystemClock
from samestep._coordinator.client import ask
from samestep._protocol.clock import AskClock, ClockReading
from tests.clock import truth
from tests.clock.simulated import simulate
from tests.harness import ROOT, wait_until
from tests.hosts import Cluster, Network

HOSTS = "abcdefgh"
PORT = 7400
WARM_UP_S = 15
PORT_MBIT_S = 50
LOAD = 0.4
HEADS = ["Samples", "Median error, ns", "p99, ns", "Median bound, ns", "Outside the bound"]


def describe(found):
    error_ns, bound_ns = np.array(found, dtype=float).T
    median, p99 = np.percentile(error_ns, [50, 99])
    bounds = ["", ""] if np.isnan(bound_ns).all() else [f"{np.median(bound_ns):,.0f}", (error_ns > bound_ns).sum()]
    return [len(found), f"{median:,.0f}", f"{p99:,.0f}", *bounds]


async def be_a_host(own, seconds, addresses):
    """What `samestep clock --listen` runs. The reference prints a reading twice a second."""
    peers = {host: (address, PORT) for host, address in zip(HOSTS, addresses, strict=True)}
    measurement = Measurement(
        MeasurementSettings(peers, own, peers[own], HOSTS[0], "benchmark"), SystemClock(Skew.from_environment())
    )
    running = asyncio.create_task(measurement.run(float(seconds)))
    await asyncio.sleep(WARM_UP_S)
    while not running.done():
        if own == HOSTS[0]:
            print(msgspec.json.encode(measurement.reading).decode())
        await asyncio.sleep(TEMPO.report_s)
    running.result()


@contextmanager
def chrony(network, folder):
    """With the fast polling that its FAQ suggests. Its hosts have no offset or drift to find."""
    with ExitStack() as stack:
        for host in HOSTS:
            source = f"server {network.address(HOSTS[0])} minpoll -6 maxpoll -6 filter 15 xleave"
            role = ["local stratum 1", "allow"] if host == HOSTS[0] else [source]
            own = ["cmdport 0", f"pidfile {folder}/{host}.pid", f"bindcmdaddress {folder}/{host}.sock"]
            command = [*network.inside(host), "chronyd", "-x", "-d", "-u", "root", *role, *own]
            stack.callback(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).terminate)
        yield


def chrony_error_ns(folder, host):
    asked = ["chronyc", "-n", "-c", "-h", f"{folder}/{host}.sock", "tracking"]
    fields = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.split(",")
    assert fields[2] == "2", f"chronyd on {host} follows no server"
    return abs(float(fields[4])) * 1e9  # the correction that it would make to a clock that needs none


def measure_accuracy(is_busy, seconds):
    skews = truth.draw_skews(HOSTS)
    theirs = []
    with Network(HOSTS) as network, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if is_busy:
            for host in HOSTS:
                network.throttle(host, PORT_MBIT_S)
            flows = list(itertools.permutations(HOSTS, 2))
            stack.enter_context(truth.cross_traffic(network, flows, LOAD * PORT_MBIT_S / (len(HOSTS) - 1)))
        has_chrony = shutil.which("chronyd") and shutil.which("chronyc")
        if has_chrony:
            stack.enter_context(chrony(network, folder))
        output = Path(folder, "readings")
        hosts = []
        for host in HOSTS:
            arguments = ["--host", host, str(WARM_UP_S + seconds), *map(network.address, HOSTS)]
            command = [*network.inside(host), sys.executable, "-m", "benchmarks.clock", *arguments]
            environment = os.environ | truth.variables(skews[host])
            log = stack.enter_context(output.open("a"))
            hosts.append(subprocess.Popen(command, env=environment, stdout=log, cwd=ROOT))
        time.sleep(WARM_UP_S + 2)
        while hosts[0].poll() is None:
            theirs += [(chrony_error_ns(folder, host), None) for host in HOSTS[1:] if has_chrony]
            time.sleep(TEMPO.report_s)
        assert not any(host.wait() for host in hosts)
        readings = [msgspec.json.decode(line, type=ClockReading) for line in output.read_text().splitlines()]
    ours = [error for reading in readings for error in truth.errors(reading, skews)]
    assert len(ours) == len(readings) * (len(HOSTS) - 1), "an offset was not known"
    delays_ns = [np.median([getattr(d, of) for r in readings for d in r.delays]) for of in ("median_ns", "most_ns")]
    print(f"one-way delay: {delays_ns[0]:,.0f} ns, and {delays_ns[1]:,.0f} for a path's slowest probe", file=sys.stderr)
    links = "Cross traffic" if is_busy else "Idle"
    return [[links, name, *describe(found)] for name, found in (("samestep", ours), ("`chronyd -x`", theirs)) if found]


def cpu_s(pid):
    return time.clock_gettime((~pid << 3) | 2)  # the kernel's clock of a process's CPU time, in all its threads


def measure_job(mode, hosts, seconds):
    """Each agent's share of a core, and the errors of `samestep clock RUN`. The workers sleep."""
    skews = truth.draw_skews(hosts)
    flags = ["--clock-mode", mode, "--no-python"]
    with (
        Network(hosts) as network,
        tempfile.TemporaryDirectory() as out,
        Cluster(out, network, shutil.which("sleep"), 3600, nodes=len(hosts), flags=flags) as job,
    ):
        job.agents = {host: job.launch(host, env=truth.variables(skews[host])) for host in hosts}
        wait_until(lambda: job.run.log.exists() and job.status().state == "running", "the job", every_s=1)
        time.sleep(WARM_UP_S)
        before = [cpu_s(agent.pid) for agent in job.agents.values()]
        began = time.monotonic()
        found = []
        while (took_s := time.monotonic() - began) < seconds:
            reading = ask(job.run, AskClock())
            found += truth.errors(reading, skews) if mode != "off" else []
            time.sleep(4)
        used_s = [cpu_s(agent.pid) - then for agent, then in zip(job.agents.values(), before, strict=True)]
    return 100 * np.array(used_s) / took_s, found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "job", "simulation"])
    parser.add_argument("--seconds", type=float, default=75, help="of each measurement")
    parser.add_argument("--host", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.host:
        return asyncio.run(be_a_host(*options.host[:2], options.host[2:]))
    if options.only in (None, "accuracy"):
        rows = [row for is_busy in (False, True) for row in measure_accuracy(is_busy, options.seconds)]
        print_table(["Links", "Method", *HEADS], rows)
    if options.only in (None, "job"):
        hosts = "abcdefghijk"  # so that each has the most peers that a node ever has
        (without, _), (shares, found) = (measure_job(mode, hosts, options.seconds) for mode in ("off", "mesh"))
        print(f"\nper cent of a core without the clock: coordinator {without[0]:.2f}, others {spread(without[1:], 2)}")
        print(f"added by it: coordinator {shares[0] - without[0]:.2f}, others {spread((shares - without)[1:], 2)}\n")
        print_table(HEADS, [describe(found)])
    if options.only in (None, "simulation"):
        runs = [simulate(seed) for seed in range(10)]
        rows = [
            [name, *describe([e for run in runs for e in run[i]])] for i, name in enumerate(["Pairs alone", "Mesh"])
        ]
        print()
        print_table(["256 simulated hosts, 10 seeds", *HEADS], rows)


if __name__ == "__main__":
    main()
