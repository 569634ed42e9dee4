"""--transparent: scripts with no line of ours, moved by the real CRIU."""

import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from samestep._agent.criu import self_test
from samestep._agent.criu.criu import find
from samestep._protocol.errors import SamestepError
from tests.harness import ROOT, SAMESTEP, SCRIPTS, Job, processes_of, samestep, wait_until
from tests.hosts import Cluster, Network, need, placement

UNPACKED = ROOT / ".tools" / "criu" / "bin" / "criu"

# Stands in for NVIDIA's tool and driver: one process uses CUDA, and each action needs the right state.
CUDA_CHECKPOINT = """#!/bin/sh
[ "$1" = --get-state ] && grep -qx 'PPid:.1' "/proc/$3/status" && exit 1
state=$(cat "$OUT/cuda-state")
case "$1 $2 $state" in
    --get-state*) echo "$state"; exit ;;
    "--action lock running") next=locked ;;
    "--action checkpoint locked") next=checkpointed ;;
    "--action restore checkpointed") next=locked ;;
    "--action unlock locked") next=running ;;
    *) echo "wrong state" >&2; exit 1 ;;
esac
if rm "$OUT/fail-$2" 2>/dev/null; then echo "out of memory" >&2; exit 1; fi
echo "$2" $([ "$5" = --device-map ] && echo "$6") >>"$OUT/cuda-actions"
echo $next >"$OUT/cuda-state"
"""
STALLING_CRIU = """#!/bin/sh
[ "$1" = restore ] && [ -e "$OUT/stall" ] && touch "$OUT/stalled" && sleep 600
exec {criu} "$@"
"""
STUCK = """import datetime, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.5))
if dist.get_rank() == 1:
    time.sleep(600)
dist.all_reduce(torch.ones(1))
"""
NVIDIA_SMI = "#!/bin/sh\necho '0, GPU-first'; echo '1, GPU-second'\n"


@pytest.fixture
def criu(monkeypatch):
    if UNPACKED.exists() and "SAMESTEP_CRIU" not in os.environ:
        monkeypatch.setenv("SAMESTEP_CRIU", str(UNPACKED))
    try:
        self_test.check()
    except SamestepError as error:
        need(False, f"{error} (.ci/install-criu installs one)")


class Strangers(Network):
    """Hosts that share neither /dev/shm nor, but for the first, the folder `local`."""

    def __init__(self, hosts, local):
        super().__init__(hosts)
        self.local = local

    def inside(self, host):
        own = ["/dev/shm", *[self.local] * (host != self.hosts[0])]
        mounts = "".join(f"mount -t tmpfs none {path} && " for path in own)
        return [*super().inside(host), "sh", "-c", f'{mounts}exec "$@"', "-"]


def migrate(job, *what, status=0):
    done = samestep("migrate", job.run.path, *what)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def train_on(job):
    step = job.status().step
    return job.await_step(step + 10)


def script_has(job, name, text=""):
    (job.out / "want").write_text(text)
    (job.out / "want").rename(job.out / f"want-{name}")
    wait_until((job.out / f"has-{name}").exists, name)


def script_drops(job, name):
    (job.out / f"want-{name}").unlink()
    wait_until(lambda: not (job.out / f"has-{name}").exists(), f"no {name}")


def sandboxes_of(job):
    found = set()
    for pid in processes_of(job.out):
        with suppress(OSError):
            is_child = f"PPid:\t{job.process.pid}\n" in Path(f"/proc/{pid}/status").read_text()
            found.update([pid] * (is_child and b".sandbox" in Path(f"/proc/{pid}/cmdline").read_bytes()))
    return found


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_plain_ddp_moves_between_hosts_with_the_same_bits(criu, tmp_path, oracle):
    expected = oracle("train_plain.py").final()
    (tmp_path / "local").mkdir()
    (tmp_path / "local" / "data").write_text("only on a")
    (tmp_path / "go-on").touch()
    flags = ["--transparent", "--tee", "1", "--shutdown-timeout", "600", "--hang-timeout", "60"]
    with (
        Strangers(["a", "b", "c"], tmp_path / "local") as network,
        Cluster(tmp_path, network, "train_plain.py", nodes=2, workers=2, flags=flags) as job,
        socket.create_server((network.address("switch"), 0)) as server,
    ):
        job.agents = {host: job.launch(host, "--log-dir", tmp_path / f"logs-{host}") for host in "ab"}
        job.await_status(lambda status: status.ranks, "a start")
        job.agents["c"] = job.launch("c", "--log-dir", tmp_path / "logs-c", "--spares", 1)
        first = job.await_step(10, spares=1)
        assert placement(first) == list("aabb")

        host, port = server.getsockname()
        script_has(job, "socket", f"{host} {port}")
        assert f"on rank 0, it has a TCP connection of its own, to {host}:{port}" in migrate(job, "--rank", 0, status=1)
        script_drops(job, "socket")
        script_has(job, "file")
        refusal = migrate(job, "--node", "a", status=1)
        assert "on c, criu restore failed" in refusal and "local/data" in refusal
        script_drops(job, "file")
        assert train_on(job).ranks == first.ranks

        assert "now on c" in migrate(job, "--node", "a")
        moved = train_on(job)
        assert placement(moved) == list("ccbb") and moved.ranks[2:] == first.ranks[2:]
        assert {rank.pid for rank in moved.ranks[:2]} <= set(network.pids("c"))
        wait_until(lambda: not any(Path(f"/proc/{rank.pid}").exists() for rank in first.ranks[:2]), "the old to end")

        migrate(job, "--rank", 1)  # to the spare on its own node
        again = train_on(job)
        assert [now == before for now, before in zip(again.ranks, moved.ranks, strict=True)] == [1, 0, 1, 1]

        job.agents["b"].terminate()
        assert job.agents.pop("b").wait(300) == 1
        assert placement(train_on(job)) == list("ccaa")
        (tmp_path / "go-on").unlink()
        job.wait()

    assert job.final() == expected
    assert "covers planned moves only" in job.console
    rounds = (tmp_path / "rounds-0.txt").read_text().split()
    assert rounds == [str(number) for number in range(len(rounds))]
    for rank, hosts in enumerate(["ac", "ac", "ba", "ba"]):
        assert (tmp_path / f"rounds-{rank}.txt").read_text().split() == rounds
        lines = [f"rank {rank} round {number}" for number in rounds]
        logs = [next(tmp_path.glob(f"logs-{host}/*/attempt_0/{rank % 2}/stdout.log")).read_text() for host in hosts]
        assert [line for log in logs for line in log.splitlines() if line.startswith(f"rank {rank}")] == lines
        assert f"round {rounds[-1]}\n" in logs[-1]
        assert all(job.console.count(f"{line}\n") == 1 for line in lines)
    incidents = job.assert_lossless()
    assert [(incident["kind"], incident["cause"], incident["ranks"]) for incident in incidents] == [
        ("planned", "moved on request", [0, 1]),
        ("planned", "moved on request", [1]),
        ("planned", "moved after SIGTERM", [2, 3]),
    ]
    assert first.step < incidents[0]["step"] < incidents[1]["step"] < incidents[2]["step"] < job.report()["steps"]
    assert all(incident["copied_bytes"] > 1 << 20 and incident["pause_s"] > 0 for incident in incidents)
    assert not processes_of(tmp_path)


def test_a_failure_after_a_move_is_handled_as_under_torchrun(criu, tmp_path):
    flags = ["--transparent", "--spares", 1, "--max-restarts", 1]
    with Job(tmp_path, "probe.py", "--wait", ranks=2, flags=flags) as job:
        wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2, "the script")
        migrate(job, "--rank", 1)
        pid = job.status().ranks[1].pid
        os.kill(pid, signal.SIGUSR1)
        wait_until((tmp_path / "signalled-1").exists, "the script's handler")
        os.kill(pid, signal.SIGTERM)
        job.wait()
    assert "rank 1 killed by SIGTERM; starting the script again (1 of 1)" in job.console
    assert json.loads((tmp_path / "seen-0.json").read_text())["environment"]["TORCHELASTIC_RESTART_COUNT"] == "1"
    assert not processes_of(tmp_path)


def test_a_timeout_of_the_scripts_own_ends_the_job_with_its_traceback(criu, tmp_path):
    script = tmp_path / "stuck.py"
    script.write_text(STUCK)
    job = Job(tmp_path, script, ranks=2, flags=["--transparent"]).wait(1)
    assert f'File "{script}", line 7' in job.console and "Timed out waiting 500ms" in job.console
    assert "rank 0 exited with status 1" in job.console
    assert not processes_of(tmp_path)


def test_a_spare_that_dies_in_the_restore_leaves_the_old_process_running(criu, tmp_path):
    stalling = write_program(tmp_path / "criu", STALLING_CRIU.format(criu=find()))
    flags = ["--transparent", "--spares", 1]
    variables = {"SAMESTEP_CRIU": str(stalling)}
    with Job(tmp_path, "probe.py", "--wait", ranks=1, flags=flags, env=variables) as job, ThreadPoolExecutor() as pool:
        wait_until((tmp_path / "waiting-0").exists, "the script")
        old = job.status().ranks[0].pid
        (tmp_path / "stall").touch()
        refusal = pool.submit(migrate, job, "--rank", 0, status=1)
        wait_until((tmp_path / "stalled").exists, "the restore")
        (new,) = sandboxes_of(job) - {old}
        os.kill(new, signal.SIGKILL)
        assert "its spare failed (killed by SIGKILL); the job trains on" in refusal.result()
        os.kill(old, signal.SIGUSR1)
        wait_until((tmp_path / "signalled-0").exists, "the script's handler")


def test_cuda_state_goes_to_the_spare_gpu_or_back_to_its_own(criu, tmp_path):
    write_program(tmp_path / "cuda-checkpoint", CUDA_CHECKPOINT)
    write_program(tmp_path / "nvidia-smi", NVIDIA_SMI)
    (tmp_path / "cuda-state").write_text("running")
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}
    with Job(tmp_path, "probe.py", "--wait", ranks=1, flags=["--transparent", "--spares", 1], env=variables) as job:
        wait_until((tmp_path / "waiting-0").exists, "the script")
        for action in ("checkpoint", "restore"):
            (tmp_path / f"fail-{action}").touch()
            assert f"--action {action} failed: out of memory" in migrate(job, "--rank", 0, status=1)
        migrate(job, "--rank", 0)
    assert (tmp_path / "cuda-actions").read_text().splitlines() == [
        *("lock", "unlock"),
        *("lock", "checkpoint", "restore", "unlock"),
        *("lock", "checkpoint", "restore GPU-first=GPU-second,GPU-second=GPU-first", "unlock"),
    ]


def refusal_at_start(tmp_path, *flags, before=(), status=1, **variables):
    command = [*before, *SAMESTEP, "run", "--transparent", *flags, SCRIPTS / "probe.py"]
    done = subprocess.run(command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status and len(done.stderr.splitlines()) == 1, done.stderr
    assert not (tmp_path / "samestep-runs").exists()
    return done.stderr


def test_the_start_says_what_is_missing(tmp_path):
    assert "there is no `criu` on the PATH" in refusal_at_start(tmp_path, SAMESTEP_CRIU="", PATH=str(tmp_path))
    assert "'nowhere', which is no program" in refusal_at_start(tmp_path, SAMESTEP_CRIU="nowhere")
    assert "leave out --no-python" in refusal_at_start(tmp_path, "--no-python", "true", status=2)
    assert "leave out --checkpoint-every" in refusal_at_start(tmp_path, "--checkpoint-every", "1m", status=2)


def test_the_start_tries_criu(criu, tmp_path):
    assert "criu dump failed" in refusal_at_start(tmp_path, SAMESTEP_CRIU=shutil.which("false"))
    assert "run as root" in refusal_at_start(tmp_path, before=["setpriv", "--bounding-set=-sys_admin"])
