"""A healthy job on a noisy machine: whether anything is moved, and what comparing replicas costs."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import spread
from samestep._protocol.events import VerdictLogged
from tests.harness import Job

WORKLOAD = Path(__file__).parent / "audited.py"


def make_noise(job, seconds, most_hogs):
    chance = random.Random(0)
    end = time.monotonic() + seconds
    while (left_s := end - time.monotonic()) > 0 and job.is_alive():
        hogs = [
            subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(chance.randint(0, most_hogs))
        ]
        try:
            time.sleep(min(left_s, chance.uniform(1, 45)))
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--hogs", type=int, default=3, help="the most busy loops at once")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rest-s", type=float, default=0, help="between steps")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as out,
        Job(out, WORKLOAD, options.batch, options.rest_s, flags=["--spares", 1]) as job,
    ):
        job.await_step(1, spares=1)
        make_noise(job, 60 * options.minutes, options.hogs)
        (job.out / "stop").touch()
        report = job.wait().report()
        verdicts = [event.reason for event in job.run.events() if isinstance(event, VerdictLogged)]
        costs = [json.loads(path.read_text()) for path in job.out.glob("cost-*.json")]
    print(
        f"{report['training_s']:.0f} s, {report['steps']} steps, {len(report['incidents'])} moves, verdicts: {verdicts}"
    )
    print(f"full comparisons: {costs[0]['surveys']}; over ranks, per cent of the training time:")
    for part in ("survey", "sample"):
        print(f"  {part}: {spread([100 * cost[part] / cost['training_s'] for cost in costs])}")
    sys.exit(bool(report["incidents"]))


if __name__ == "__main__":
    main()
