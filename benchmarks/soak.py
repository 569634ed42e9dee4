"""Kills, freezes and moves ranks at random moments, in every layout, and compares each job with plain torchrun."""

import argparse
import math
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests.e2e.test_layouts import LAYOUTS
from tests.gpu import machine
from tests.harness import Job

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "move": signal.SIGTERM}
WEIGHTS = {"kill": 7, "freeze": 1, "move": 2}
STEPS_IN_EPOCH = 4
HSDP_REPLICA = 2  # ranks this far apart hold the same shard


def strike(job, chance, rank, struck):
    kind = chance.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
    pid = job.status().ranks[rank].pid
    with suppress(ProcessLookupError):
        if pid and pid not in struck:
            os.kill(pid, SIGNALS[kind])
            struck[pid] = kind


def burst(job, chance, layout):
    """One fault, and one time in four a second: at once, or somewhere in the recovery from the first."""
    time.sleep(chance.uniform(0, 0.15))
    first = chance.randrange(4)
    struck = {}
    strike(job, chance, first, struck)
    if chance.random() < 0.25:
        time.sleep(chance.choice([0, chance.uniform(0, 0.2)]))
        # Losing both replicas of a shard is the one thing that only a checkpoint covers.
        others = [rank for rank in range(4) if layout != "hsdp" or abs(rank - first) != HSDP_REPLICA]
        strike(job, chance, chance.choice(others), struck)
    healed = job.await_status(
        lambda now: now.state == "running" and not {rank.pid for rank in now.ranks} & struck.keys(), "the recovery"
    )
    job.await_step(healed.step + 1)
    return list(struck.values())


def soak(layout, faults, seed, scratch, env=None):
    """Returns the faults by kind and the incidents. Raises if the job hangs, loses a step or differs by a bit."""
    chance = random.Random(f"{seed} {layout}")
    kinds = Counter()
    flags = ["--spares", 2, "--hang-timeout", 2]
    with Job(scratch / "faults", "train_layout.py", layout, 10**6, flags=flags, env=env) as job:
        job.await_step(0, spares=1)
        while kinds.total() < faults:
            kinds.update(burst(job, chance, layout))
        return kinds, finish_and_compare(job, layout, scratch, env)


def finish_and_compare(job, layout, scratch, env=None):
    job.set_gate(0)
    held = job.await_status(lambda now: now.state == "running", "the last recovery")
    epochs = held.step // STEPS_IN_EPOCH + 20  # beyond wherever it has stopped
    (job.out / "last-epoch").write_text(str(epochs - 1))
    job.set_gate(None)
    job.wait().assert_same_as(Job(scratch / "plain", "train_layout.py", layout, epochs, plain=True, env=env).wait())
    return job.assert_lossless(["live", "memory"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1001, help="in all")
    parser.add_argument("--jobs", type=int, default=3, help="how many run at once")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layouts", nargs="+", choices=sorted({*LAYOUTS, *machine.LAYOUTS}))
    parser.add_argument("--gpu", action="store_true", help="on CUDA and NCCL; simulated if there is no GPU")
    options = parser.parse_args()
    options.layouts = options.layouts or (machine.LAYOUTS if options.gpu else LAYOUTS)
    env = machine.environment(gpus=6) if options.gpu else None
    scratch = Path(tempfile.mkdtemp(prefix="samestep-soak-"))
    kinds = Counter()
    recoveries = Counter()
    print(f"The jobs' logs are in {scratch}", flush=True)
    # A compiled replacement takes ten times as long to get ready, so those layouts get a third as many faults.
    shares = {layout: 1 if layout.startswith("compiled") else 3 for layout in options.layouts}

    def run(layout):
        faults = math.ceil(options.faults * shares[layout] / sum(shares.values()))
        struck, incidents = soak(layout, faults, options.seed, scratch / layout, env)
        recovery_levels = Counter(incident["recovery"] for incident in incidents)
        print(f"{layout}: {dict(struck)} -> {dict(recovery_levels)}; no step lost, same bits", flush=True)
        return struck, recovery_levels

    with ThreadPoolExecutor(options.jobs) as pool:
        for struck, recovery_levels in [
            job.result() for job in [pool.submit(run, layout) for layout in options.layouts]
        ]:
            kinds = kinds + struck
            recoveries = recoveries + recovery_levels
    live = recoveries["live"] / recoveries.total()
    print(f"{kinds.total()} faults {dict(kinds)}, {recoveries.total()} incidents, {live:.1%} live")
    sys.exit(live < 0.99)


if __name__ == "__main__":
    main()
