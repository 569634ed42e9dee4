"""Jobs of four hosts and two spares, with default settings. Needs root, for the hosts' network namespaces."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.figures import spread
from benchmarks.soak import finish_and_compare
from tests.harness import wait_until
from tests.hosts import Cluster, Network, placement


@contextmanager
def training(layout):
    scratch = Path(tempfile.mkdtemp(prefix="samestep-nodes-"))
    network = Network("abcdef")
    print(f"{layout}: the logs are in {scratch}", flush=True)
    with network, Cluster(scratch / "faults", network, "train_layout.py", layout, 10**6) as job:
        job.start(*network.hosts)
        job.await_step(10, spares=2)
        yield job
        incidents = finish_and_compare(job, layout, scratch)
        print(f"{layout}: {dict(Counter(i['recovery'] for i in incidents))}; no step lost, same bits", flush=True)


def silence(layout, _options):
    """From a power cut, timed from outside, until the lost rank's replacement has finished a step."""
    with training(layout) as job:
        pauses_s = []
        for rank in range(4):
            before = job.await_step(job.status().step + 10, spares=2)
            host = placement(before)[rank]
            cut_at = time.monotonic()
            job.cut_power(host)
            log = job.out / f"log-{rank}.jsonl"
            known = f'"pid": {before.ranks[rank].pid},'
            wait_until(lambda log=log, known=known: known not in log.read_text().splitlines()[-1], "a step")
            pauses_s.append(time.monotonic() - cut_at)
            print(f"  {host}{' (the coordinator)' * (host == before.coordinator)}: {pauses_s[-1]:.2f} s", flush=True)
            job.await_incident(before)
            job.start(host)
        print(f"{layout}: a silent node is replaced after {spread(pauses_s, 2)} s")


def overload(layout, options):
    with training(layout) as job:
        before = job.status()
        burners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
        try:
            time.sleep(options.minutes * 60)
            load = os.getloadavg()[2]
        finally:
            for burner in burners:
                burner.kill()
                burner.wait()
        after = job.await_step(before.step + 1)
        print(
            f"{layout}: {after.step - before.step} steps in {options.minutes} min at load {load:.0f}; {job.notices()}"
        )
        assert [rank.pid for rank in after.ranks] == [rank.pid for rank in before.ranks], "a worker was replaced"
        print(f"{layout}: no one was replaced; incidents: {after.incidents}")


def soak(layout, options):
    """Agents are killed or told to leave at random moments, and half the time a worker dies in the recovery."""
    chance = random.Random(f"{options.seed} {layout}")
    with training(layout) as job:
        for number in range(options.faults):
            before = job.await_step(job.status().step + 2, spares=1)
            name = chance.choice(placement(before))
            agent = job.agents.pop(name[0])
            time.sleep(chance.uniform(0, 0.2))
            agent.send_signal(chance.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
            if chance.random() < 0.5:
                time.sleep(chance.uniform(0, 2))
                with suppress(ProcessLookupError):
                    os.kill(chance.choice([rank.pid for rank in before.ranks if rank.node != name]), signal.SIGKILL)
            agent.wait()
            job.await_status(lambda now, name=name: now.state == "running" and name not in placement(now), "a spare")
            job.agents[name[0]] = job.launch(name[0], "--node-name", f"{name[0]}{number}")


def main():
    benchmarks = {benchmark.__name__: benchmark for benchmark in (silence, overload, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--layouts", nargs="+", default=["hsdp", "fsdp"])
    parser.add_argument("--minutes", type=float, default=30, help="of overload")
    parser.add_argument("--faults", type=int, default=20, help="in each layout's soak")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for layout in options.layouts:
        benchmarks[options.benchmark](layout, options)


if __name__ == "__main__":
    main()
