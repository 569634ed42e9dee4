"""Makes docs/report.png from a real job: `python -m tests.report.screenshot`, on a machine that is otherwise idle."""

import tempfile
from pathlib import Path

from tests.harness import ROOT, samestep
from tests.hosts import Cluster, Loopback
from tests.report.browser import Browser

NODES = ["node-a", "node-b", "node-c"]
STEPS = 600


def train(out):
    """Two workers are killed, a rank is moved, and a node is lost."""
    command = [ROOT / "examples" / "train_gpt.py", "--steps", STEPS]
    with Cluster(out, Loopback(NODES), *command, nodes=2, workers=2, flags=["--spares", 1]) as job:
        job.start(*NODES)
        status = job.await_step(STEPS // 6, spares=4)
        job.kill(1)
        job.await_incident(status)
        job.await_step(2 * STEPS // 6, spares=4)
        assert samestep("migrate", job.run.path, "--rank", 2).returncode == 0
        status = job.await_step(3 * STEPS // 6, spares=4)
        job.kill(3)
        job.await_incident(status)
        status = job.await_step(4 * STEPS // 6, spares=4)
        job.agents.pop(next(rank.node for rank in status.ranks if rank.node != status.coordinator)).kill()
        job.wait()
    return job.run.path.rename(out / "gpt-demo")


def main():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        out = Path(folder)
        page = out / "report.html"
        assert samestep("report", train(out), "--html", page, "--tokens-per-step", 4 * 8 * 64).returncode == 0
        page.write_text(page.read_text().replace(f"{ROOT}/", ""))
        browser = Browser(out / "chromium")
        try:
            browser.open(page.as_uri())
            browser.screenshot(ROOT / "docs" / "report.png")
        finally:
            browser.close()


if __name__ == "__main__":
    main()
