"""A page is left open on a real job, in each state and through each ending. Every other view must say the same.

With SCREENSHOTS set to a folder, the tests leave a picture of each state there.
"""

import json
import os
import re
import signal
from pathlib import Path

from tests.harness import Job, processes_of, wait_until
from tests.hosts import Cluster, Loopback
from tests.report.test_live import fetch, page_servers, samples
from tests.report.test_pages import SPILLS

SCRIPT = "obey_files.py"
NODES = [f"pretraining-h100-pool-{number:04}.us-west-2.compute.internal" for number in (17, 18, 19)]
HAS_ENDED = {"finished", "failed", "stopped", "timed_out", "killed"}


class OpenPage:
    """It is loaded once, from the address that the job printed."""

    def __init__(self, job, browser, command):
        self._job = job
        self._browser = browser
        self._command = command
        self.url = wait_until(lambda: re.findall(r"the status page is at (\S+)", job.console), "the address")[-1]
        browser.open(self.url)

    def text(self, selector):
        return " ".join(self._browser.texts(selector))

    def tile(self, label):
        (found,) = [text for text in self._browser.texts(".tile") if text.startswith(label)]
        return " ".join(found.removeprefix(label).split())

    def report(self):
        return json.loads(self._command("report", self._job.run.path, "--json"))

    def metrics(self):
        return samples(fetch(self.url, "/metrics")[1])

    def expect(self, condition, headline, state):
        """Returns the report."""
        self._browser.await_text(f".story.{condition} .headline", headline)
        assert self._browser.texts(f"#state.{condition}") and not self._browser.texts("#offline")
        report = self.report()
        status = json.loads(self._command("status", self._job.run.path, "--json"))
        assert status["state"] == state
        for view in (report["runs"][0], status):
            assert (view["condition"], view["headline"]) == (condition, self.text(".headline"))
        assert headline in self._command("report", self._job.run.path)
        assert self.text("#state") in self._command("status", self._job.run.path)
        if condition not in HAS_ENDED:
            metrics = self.metrics()
            assert metrics["samestep_condition", condition] == metrics["samestep_state", state] == 1
            assert metrics["samestep_failures_total",] == report["failures"]
            assert metrics["samestep_unprotected_ranks",] == report["runs"][0]["unprotected_ranks"]
        self.look(condition)
        return report

    def look(self, name):
        for device, width in (("phone", 390), ("desktop", 1200)):
            self._browser.resize(width)
            assert not self._browser.value(SPILLS)
            assert self._browser.value("document.querySelector('.tile').getBoundingClientRect().bottom") < 800
            if "SCREENSHOTS" in os.environ:
                self._browser.screenshot(Path(os.environ["SCREENSHOTS"], f"{name}-{device}.png"))


def test_a_job_stalls_is_stopped_fails_and_finishes(browser, command, tmp_path):
    (tmp_path / "slow set-up").touch()
    (tmp_path / "stuck loader").touch()
    with Job(tmp_path, SCRIPT, flags=["--spares", 1], ranks=2, gate=2) as job:
        page = OpenPage(job, browser, command)
        page.expect("starting", "Starting", "starting")
        assert "has none" not in page.tile("Spares ready")
        (tmp_path / "slow set-up").unlink()
        watch_a_stall(job, page, browser)

        for pid in [*page_servers(job), job.process.pid]:  # a scheduler signals them all
            os.kill(pid, signal.SIGTERM)
        job.wait(status=1)
    report = page.expect("stopped", "Stopped by SIGTERM, saved at step 7", "failed")
    assert (report["failures"], report["runs"][0]["first_cause"], report["incidents"][0]["first_cause"]) == (
        0,
        None,
        None,
    )
    assert "first cause" not in page.text("main").lower() and not browser.texts(".bad")
    assert report["time_s"]["stalled"] >= 10 and report["goodput"] <= 1 - 10 / report["training_s"]
    assert report["detailed_time_s"]["save"] > 0 == report["time_s"]["regroup"]
    assert not browser.errors() and not processes_of(tmp_path)

    with Job(tmp_path, SCRIPT, flags=["--spares", 1], ranks=2, gate=10) as job:
        job.await_step(10)
        page = OpenPage(job, browser, command)
        (tmp_path / "bug").touch()
        job.set_gate(None)
        job.wait(status=1)
    report = page.expect("failed", "Failed, saved at step 10", "failed")
    assert (report["failures"], [failure["ranks"] for failure in report["fatal_failures"]]) == (1, [[1]])
    assert "ValueError: <b>a bug</b> on rank 1" in page.text(".detail")
    assert page.tile("Incidents").startswith("2 ") and "1 ended the job" in page.tile("Incidents")
    assert page.tile("Survived with no loss") == "0.0% of 1 failure; 1 ended the job"
    assert "No failure" not in page.text("main") and not browser.texts("pre")
    browser.click("#traceback1 summary")
    assert "in train_step" in page.text("pre")
    assert "monospace" in browser.value("getComputedStyle(document.querySelector('pre')).fontFamily")

    (tmp_path / "bug").unlink()
    with Job(tmp_path, SCRIPT, ranks=2, gate=11) as job:
        job.await_step(11)
        page = OpenPage(job, browser, command)
        page.expect("running", "Running at step 11", "running")
        browser.value("Object.defineProperty(document, 'hidden', {value: true}) && 0")  # as in a background tab
        job.set_gate(None)
        job.wait()
    assert page.expect("finished", "Finished at step 12", "finished")["failures"] == 1


def watch_a_stall(job, page, browser):
    job.await_step(2)
    browser.await_text(".headline", "Running at step 2")
    job.set_gate(7)
    browser.value("getSelection().selectAllChildren(document.querySelector('header code'))")
    before = page.expect("stalled", "Stalled at step 5", "running")
    assert re.search(
        r"ranks 0-1 stood still \(between steps\) at step 5. The last step was \d+ s", page.text(".detail")
    )
    assert page.metrics()["samestep_last_step_age_seconds",] > 9

    shown = page.tile("Goodput"), page.text("#time-stalled")
    wait_until(lambda: page.text("#time-stalled") != shown[1], "the page's time to go on", 0.2)
    after = page.report()
    assert after["goodput"] < before["goodput"] < 1 and after["wall_s"] > before["wall_s"]
    assert float(page.tile("Goodput").partition("%")[0]) <= float(shown[0].partition("%")[0]) < 100
    assert browser.value("getSelection().toString()").endswith(SCRIPT)

    (job.out / "stuck loader").unlink()
    browser.value("getSelection().empty()")
    page.expect("running", "Running at step 7", "running")


def test_nodes_are_awaited_lost_and_not_replaced(browser, command, tmp_path):
    first, second, third = NODES
    with Cluster(tmp_path, Loopback(NODES), SCRIPT, nodes=2, gate=4) as job:
        job.start(first)
        page = OpenPage(job, browser, command)
        page.expect("waiting_for_nodes", "Waiting for nodes", "starting")
        browser.await_text(".detail", "1 of 2 nodes have joined")
        job.start(second)
        before = job.await_step(4)

        job.agents.pop(second).kill()
        page.expect("waiting_for_spare", "Waiting for a spare at step 4", "waiting")
        assert page.metrics()["samestep_unprotected_ranks",] == 2
        assert page.text("#exposed") == "reduced protection" and "ank 0 not protected" in page.text("#exposure")
        browser.await_text("#time-spare_wait", "waiting for a spare")
        waited_s = page.report()["detailed_time_s"]["spare_wait"]

        job.start(third)
        job.await_incident(before)
        (incident,) = wait_until(lambda: page.report()["incidents"], "the incident's line")
        assert 0 < waited_s <= incident["spare_wait_s"] <= incident["phases_s"]["start"]
        browser.await_text("#i1", "waiting for a spare")
        assert {"…0017…", "…0018…"} <= set(browser.texts(".track span"))

        # The focus outlasts the updates, and a page whose server is gone says that it is out of date.
        browser.value("document.querySelector('#i1 summary').focus()")
        job.hold(6)
        page.expect("running", "Running at step 6", "running")
        (server,) = page_servers(job)
        os.kill(server, signal.SIGKILL)
        browser.await_text("#offline", "no longer answers")
        assert page.text("#state") == "no answer"
        browser.await_text("#state", "running")
        assert browser.value("document.activeElement.parentElement.id") == "i1"

        # The coordinator's node dies, and the page moves to the other.
        job.agents.pop(first).kill()
        browser.await_text("#state", "no answer")
        page.look("no_answer")
        wait_until(lambda: job.console.count("the status page is at") == 2, "the new address")
        page = OpenPage(job, browser, command)
        page.expect("waiting_for_spare", "Waiting for a spare at step 6", "waiting")
        assert page.tile("Spare nodes ready").startswith("0 ")
        job.agents.pop(third).kill()
    report = page.expect("killed", "Killed at step 6, which samestep has not saved", "failed")
    assert (report["failures"], report["no_loss_share"]) == (2, 0.5)


def test_no_spare_comes(browser, command, tmp_path):
    flags = ["--spare-timeout", 2, "--rdzv-conf", "join_timeout=600"]
    with Cluster(tmp_path, Loopback("ab"), SCRIPT, nodes=2, gate=4, flags=flags) as job:
        job.start("a")
        page = OpenPage(job, browser, command)
        job.start("b")
        job.await_step(4)
        job.agents.pop("b").kill()
        job.wait(status=75)
    report = page.expect("timed_out", "Timed out waiting for a spare, saved at step 4", "failed")
    assert page.tile("Survived with no loss").startswith("0.0%") and report["failures_survived"] == 0
    assert "No spare was ready within 2 s" in page.text(".detail")
    assert report["failures"] == 1 and report["time_s"]["regroup"] == 0 < report["detailed_time_s"]["spare_wait"]
    assert "waiting for a spare" in page.text("#time") and "regroup" not in page.text("#time")
