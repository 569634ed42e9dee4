"""A job among callers that say nothing, and nodes of another job."""

import os
import resource
import signal
import socket
from contextlib import ExitStack, contextmanager

from tests.e2e.test_nodes import listening
from tests.harness import SCRIPTS
from tests.hosts import Cluster, Loopback, need

IDLE_CALLERS = 1100


@contextmanager
def descriptor_limit(soft):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_idle_callers_and_a_second_job_change_nothing_and_an_edited_script_resumes(oracle, tmp_path):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    need(most >= 8 * IDLE_CALLERS, "needs a higher `ulimit -Hn`")
    script = tmp_path / "train.py"
    original = (SCRIPTS / "count.py").read_text()
    script.write_text(original)
    network = Loopback("abcx")
    options = {"nodes": 2, "env": {"PYTHONPATH": str(SCRIPTS)}}
    with Cluster(tmp_path, network, script, "--lr", 1, flags=["--spares", 1], gate=3, **options) as job:
        with descriptor_limit(1024):  # as on most machines
            job.start("a", "b")
        job.await_step(3, spares=2)
        script.write_text(original.replace("+= value", "-= value"))  # which the job's own replacement must not run
        with descriptor_limit(most), ExitStack() as callers:
            ports = {port for _, port in listening([job.agents["a"].pid])}
            assert len(ports) == 6  # the coordinator, the workers, the exchange, the snapshots, torch's store, the page
            for port in ports:
                for _ in range(IDLE_CALLERS):
                    callers.enter_context(socket.create_connection(("127.0.0.1", port)))
            job.kill(0)
            job.hold(6)

        assert job.launch("x").wait() == 1
        assert f"node x is refused: its script {script} has other content than the job's" in job.console
        script.write_bytes(b"\xef\xbb\xbf" + original.replace("\n", "\r\n").encode())  # the same, to Python
        job._command[-1] = 2
        assert job.launch("x").wait() == 1
        assert "its script's arguments have `--lr 2` where the job's have `--lr 1`" in job.console
        assert "Traceback" not in job.console and len(job.assert_lossless()) == 1
        for agent in job.agents.values():
            os.kill(agent.pid, signal.SIGTERM)
        job.wait(status=1)

    script.write_text(original + "# edited\n")
    with Cluster(tmp_path, network, script, "--lr", 2, **options) as job:
        job.start("a", "b")
        job.wait()
    assert "resumed from the checkpoint of step 6" in job.console
    assert job.final() == oracle("count.py", ranks=2).final()
