"""The page and the metrics of a real job."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from samestep._protocol.clock import ClockLine, ClockReading, Delay
from samestep._tools.report.history import RunHistory
from samestep._tools.report.metrics import render_metrics
from tests.harness import PATIENCE_S, ROOT, SAMESTEP, Job, processes_of, samestep, wait_until
from tests.hosts import need

RULES = ROOT / "deploy" / "prometheus" / "alerts.yml"
NODE = '<i>"a"'


def promtool(*arguments, text=None):
    need(shutil.which("promtool"), "promtool is not installed; it comes with Prometheus")
    done = subprocess.run(["promtool", *map(str, arguments)], input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def fetch(url, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_S)) as connection:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def samples(text):
    families = text_string_to_metric_families(text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def page_servers(job):
    found = []
    for pid in processes_of(job.out):
        with suppress(OSError):
            found += [pid] * (b"samestep._tools.status_server" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return found


def test_the_rules_fire_when_they_should():
    promtool("check", "rules", "--lint-fatal", RULES)
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_clocks_in_the_metrics():
    lines = {NODE: ClockLine(0, -2_000_000, bound_ns=500), "b": None}
    reading = ClockReading("c", 0, lines, (Delay(NODE, "c", 30_000, 90_000, 500),))
    text = render_metrics(RunHistory(), reading).decode()
    promtool("check", "metrics", text=text)
    assert samples(text)["samestep_one_way_delay_seconds", NODE, "c"] == 30e-6
    assert samples(text)["samestep_clock_offset_seconds", NODE] == -0.002
    assert samples(text)["samestep_coordinator_up",] == 0


def test_a_job_needs_none_of_the_pages_libraries():
    code = "import sys, samestep._cli.run; print({'jinja2', 'prometheus_client', 'dateutil'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_job_is_watched_through_a_failure(browser, oracle, tmp_path):
    expected = oracle("count.py", ranks=2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--spares", 1, "--node-name", NODE, "--status-page", taken.getsockname()[1], "--hang-timeout", "5m"]
        job = Job(tmp_path, "count.py", flags=flags, ranks=2, gate=3)
        watch = None
        try:
            with job:
                status = job.await_step(3, spares=1)
                watch = subprocess.Popen([*SAMESTEP, "status", job.run.path, "--watch"], stdout=subprocess.PIPE)
                assert watch.stdout.readline().startswith(b"running at step 3")
                watch_a_failure(job, status, browser)
                job.wait()
            shown = watch.communicate(timeout=PATIENCE_S)[0]
            assert b"finished at step 12, goodput" in shown
            assert b"killed by SIGKILL" in shown
        finally:
            if watch:
                watch.kill()
                watch.communicate()
    assert job.final() == expected.final()
    wait_until(lambda: not processes_of(job.out), "the page's server to end")
    browser.await_text("#offline", "no longer answers")


def watch_a_failure(job, status, browser):
    url = status.page
    assert url.startswith("http://127.0.0.1:") and "Address already in use); training goes on" in job.console
    assert url in samestep("status", job.run.path).stdout
    assert not page_servers(job)

    browser.open(url + "?tokens-per-step=4e6")
    browser.await_text("#state", "running")
    assert browser.texts(".value")[1:3] == ["3", "0"]
    struck_at = time.time()
    os.kill(status.ranks[1].pid, signal.SIGKILL)
    job.await_status(lambda now: now.incidents and now.state == "running", "the recovery")
    (incident,) = wait_until(lambda: job.report()["incidents"], "the incident's line")
    assert 0 < incident["pause_s"] <= time.time() - struck_at
    assert sum(incident["phases_s"].values()) == pytest.approx(incident["pause_s"], abs=0.001)
    browser.await_text("#i1", f"rank 1: a new worker on {NODE}")  # with no reload
    assert "Tokens a second per GPU" in browser.texts("#throughput td")
    assert not browser.errors()

    text = fetch(url, "/metrics")[1]
    promtool("check", "metrics", text=text)
    found = samples(text)
    assert (found["samestep_incidents_total", "unplanned", "live"], found["samestep_ranks",]) == (1, 2)
    assert found["samestep_pause_seconds_sum", "unplanned"] == incident["pause_s"]
    assert set(re.findall(r"samestep_\w+", RULES.read_text())) <= {name for name, *_ in found}
    assert json.loads(fetch(url, "/report.json")[1])["incidents"][0]["ranks"] == [1]
    refused = [fetch(url, "/", "POST"), fetch(url, "/contact.json"), fetch(url, "/?price=x"), fetch(url, "/", Host="x")]
    assert [code for code, _ in refused] == [501, 404, 400, 403]

    # Training needs neither a server that lives, nor one that answers.
    (server,) = page_servers(job)
    os.kill(server, signal.SIGKILL)
    wait_until(lambda: "the status page's server ended" in job.console, "the warning")
    wait_until(lambda: answers(url), "another server")
    (server,) = page_servers(job)
    os.kill(server, signal.SIGSTOP)
    job.set_gate(None)


def answers(url):
    with suppress(OSError):
        return fetch(url, "/metrics")[0] == 200
