"""`samestep run` beside torchrun itself, on a script with no line of ours."""

import json
import re
import signal
import socket

import pytest
from torch.distributed.run import get_args_parser

from tests.harness import Job, wait_until
from tests.hosts import free_port


def observe(job, logs):
    seen = [json.loads((job.out / f"seen-{rank}.json").read_text()) for rank in range(2)]
    for rank in seen:
        environment = rank["environment"]
        assert re.search(r"attempt_0/\d/error.json$", environment.pop("TORCHELASTIC_ERROR_FILE"))
        assert int(environment.pop("MASTER_PORT")) > 0
        del environment["OUT"]
        environment["TORCHELASTIC_RUN_ID"] = re.sub(r"^[\da-f-]{36}$", "a UUID", environment["TORCHELASTIC_RUN_ID"])
    files = {"/".join(path.parts[len(logs.parts) + 1 :]): path.read_text() for path in logs.rglob("*.log")}
    return seen, files, sorted(re.findall(r"^.*(?:out|error) of \d$", job.console, re.MULTILINE))


@pytest.mark.parametrize(
    "flags",
    [
        ["--standalone", "--tee", "3", "--role", "trainer", "--duplicate-stdout-filters", "of 1"],
        ["--master_port", "PORT", "-r", "0:1", "--local-ranks-filter", "0", "--rdzv-id", "mine", "--max_restarts=2"],
        ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "-t", "1:2", "--virtual-local-rank"],
    ],
)
def test_environment_logs_and_console_match(flags, tmp_path):
    observed = []
    for name, plain in (("theirs", True), ("ours", False)):
        logs = tmp_path / name / "logs"
        given = [*(free_port() if flag == "PORT" else flag for flag in flags), "--log-dir", logs]
        job = Job(tmp_path / name, "probe.py", "--lr", "3", "${local_rank}", flags=given, ranks=2, plain=plain).wait()
        observed.append(observe(job, logs))
    assert observed[1] == observed[0]
    assert job.console.count("not protected") == 1


def test_the_prefix_of_teed_lines_can_name_the_host(tmp_path):
    flags = ["--tee", 3, "--log-line-prefix-template", "${hostname}/${rank}/${role_name}: "]
    job = Job(tmp_path, "probe.py", flags=flags, ranks=2, env={"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "?"}).wait()
    assert f"{socket.gethostname()}/1/default: out of 1" in job.console.splitlines()


def test_a_failure_ends_the_job_or_starts_it_again(tmp_path):
    failed = Job(tmp_path / "a", "probe.py", "--fail-once", ranks=2).wait(status=1)
    assert failed.console.count('KeyError: "the script\'s own"') == 1
    assert "bootstrap" not in failed.console
    restarted = Job(tmp_path / "b", "probe.py", "--fail-once", ranks=2, env={"PET_MAX_RESTARTS": "1"}).wait()
    assert json.loads((restarted.out / "seen-0.json").read_text())["environment"]["TORCHELASTIC_RESTART_COUNT"] == "1"


@pytest.mark.parametrize("plain", [True, False])
def test_a_handled_signal_is_passed_on_and_the_timeout_ends_the_rest(plain, tmp_path):
    if plain and "--shutdown-timeout" not in get_args_parser().format_help():
        pytest.skip("this torchrun has no --shutdown-timeout")
    flags = ["--signals-to-handle", "SIGTERM,SIGUSR1", "--shutdown-timeout", 1]
    with Job(tmp_path, "probe.py", "--wait", ranks=2, flags=flags, plain=plain) as job:
        wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2, "the workers")
        job.process.send_signal(signal.SIGUSR1)
        job.wait(status=1)
    assert len(list(tmp_path.glob("signalled-*"))) == 2
