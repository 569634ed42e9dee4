"""A node with several GPUs: which one a replacement gets, when it starts CUDA, and a GPU that is slow."""

import json

import pytest

from tests.gpu import machine
from tests.harness import Job, processes_of, samestep
from tests.health.hardware import Hardware
from tests.health.test_jobs import await_incidents
from tests.hosts import Cluster, Loopback

pytestmark = pytest.mark.simulator
SCRIPT = "nccl_traps.py"
RANKS = 3


def starts(job, rank):
    return [json.loads(line) for line in (job.out / f"starts-{rank}.jsonl").read_text().splitlines()]


def finish(job, oracle):
    job.set_gate(None)
    plain = oracle(SCRIPT, ranks=RANKS, env=machine.environment(gpus=RANKS + 1))
    incidents = job.wait().assert_same_as(plain).assert_lossless()
    machine.assert_each_rank_kept_to_its_gpu(job)
    return incidents


def move(job, rank):
    done = samestep("migrate", job.run.path, "--rank", rank)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_spare_has_started_cuda_on_the_free_gpu_whichever_rank_fails(oracle, tmp_path):
    env = machine.environment(gpus=RANKS + 1)
    with Job(tmp_path, SCRIPT, ranks=RANKS, flags=["--spares", 1], gate=5, env=env) as job:
        assert len(job.await_step(5, spares=1).spares) == 1
        job.kill(rank=2)
        await_incidents(job, 1)
        assert len(job.await_step(5, spares=1).spares) == 1
        move(job, 0)
        finish(job, oracle)
    seen = {rank: [(start["had_started_cuda"], start["visible"]) for start in starts(job, rank)] for rank in (2, 0)}
    assert seen == {2: [(False, "0,1,2,3"), (True, "0,1,3,2")], 0: [(False, "0,1,2,3"), (True, "2,1,0,3")]}


def test_a_spare_node_has_started_cuda_on_each_gpu(oracle, tmp_path):
    command = ["train_layout.py", "fsdp", 3]
    env = machine.environment(gpus=2)
    with Cluster(tmp_path, Loopback("abc"), *command, nodes=2, workers=2, gate=5, env=env) as job:
        job.agents = {name: job.launch(name) for name in "ab"}
        job.await_step(0)
        job.agents["c"] = job.launch("c")
        plain_spares = {spare.pid for spare in job.await_step(5, spares=2).spares}
        waiting = set(processes_of(job.out))
        job.agents["b"].kill()
        job.agents.pop("b").wait()
        replacements = {rank.pid for rank in await_incidents(job, 1).ranks[2:]}
        job.set_gate(None)
        job.wait()
    job.assert_same_as(oracle(*command, env=machine.environment(gpus=4))).assert_lossless()
    assert replacements <= waiting - plain_spares


def test_with_no_free_gpu_a_move_stops_the_old_worker_first_unless_both_fit(oracle, tmp_path):
    node = Hardware(tmp_path / "node", gpus=RANKS)
    node.set_gpu(0, used_bytes=30 << 30)
    node.set_gpu(1, used_bytes=50 << 30)
    node.set_gpu(2, compute_mode=3)  # one process alone
    flags = ["--spares", 1, "--health", node.config]
    env = machine.environment(RANKS) | node.variables
    with Job(tmp_path, SCRIPT, ranks=RANKS, flags=flags, gate=5, env=env) as job:
        for rank in range(RANKS):
            job.await_step(5, spares=1)
            move(job, rank)
            job.set_gate(6 + rank)
            job.await_step(6 + rank)
        incidents = finish(job, oracle)
    assert [(incident["kind"], incident["ranks"]) for incident in incidents] == [("planned", [r]) for r in range(RANKS)]
    assert [starts(job, rank)[1]["overlaps"] for rank in range(RANKS)] == [True, False, False]
    assert "rank 1 stops before its successor starts" in job.console


def test_a_straggler_is_found_though_fsdp_makes_all_ranks_wait_for_it(tmp_path):
    node = Hardware(tmp_path / "node", settings="[job]\nslow_for_s = 2")
    env = machine.environment(gpus=4) | {"SIMGPU_LAG_MS": "0"}
    with Job(tmp_path, "straggle.py", ranks=3, flags=["--spares", 1, "--health", node.config], env=env) as job:
        slow = job.await_step(3, spares=1).ranks[2].pid
        (tmp_path / f"slow-{slow}").touch()
        await_incidents(job, 1)
    (incident,) = job.report()["incidents"]
    assert (incident["kind"], incident["ranks"]) == ("planned", [2])
    assert "longer than ranks like it" in incident["cause"]
