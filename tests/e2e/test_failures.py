"""Each kind of failure, and planned moves, with faults that come from outside as well as from within."""

import json
import os
import signal

import pytest

from tests.harness import Job, fault, processes_of, samestep, wait_until

TRAIN = "train_layout.py"
EPOCHS = 7


@pytest.mark.parametrize("layout", ["ddp", "hsdp"])
def test_every_kind_of_failure_and_a_move_of_every_rank(layout, oracle, tmp_path):
    plan = [
        fault("backward", 0, 0, "crash"),
        fault("forward", 1, 3, "freeze"),
        fault("backward", 0, 5, "stick"),
        fault("before mean", 2, 6, "stick"),
        fault("update", 1, 8, "freeze"),
        fault("forward", 2, 9, "exit"),
        fault("backward", 1, 10, "raise"),
        fault("protected", 0, 12, "freeze"),
        fault("backward", 0, 27),
    ]
    with Job(tmp_path, TRAIN, layout, EPOCHS, flags=["--spares", 1, "--hang-timeout", 3], plan=plan, gate=14) as job:
        before = job.await_step(14, spares=1)
        assert job.pids(3) == [before.ranks[3].pid], "a healthy worker was restarted"
        for rank in range(4):
            spare = job.await_step(14 + rank, spares=1).spares[0]
            moved = samestep("migrate", job.run.path, "--rank", rank)
            assert moved.returncode == 0, moved.stderr
            assert job.status().ranks[rank].pid == spare.pid
            job.set_gate(15 + rank)
        job.await_step(18)
        job.set_gate(None)
        job.wait()
    incidents = job.assert_same_as(oracle(TRAIN, layout, EPOCHS)).assert_lossless()
    assert [(i["kind"], i["ranks"], i["cause"].split(" (")[0]) for i in incidents] == [
        ("unplanned", [0], "killed by SIGSEGV"),
        ("unplanned", [1], "frozen"),
        ("unplanned", [0], "stuck"),
        ("unplanned", [2], "stuck"),
        ("unplanned", [1], "frozen"),
        ("unplanned", [2], "exited with status 3"),
        ("unplanned", [1], "raised ValueError: planned failure on rank 1"),
        ("unplanned", [0], "frozen"),
        *[("planned", [rank], "moved on request") for rank in range(4)],
        ("unplanned", [0], "killed by SIGKILL"),
    ]
    assert [line["key"] for line in job.log(3)] == [line["key"] for line in oracle(TRAIN, layout, EPOCHS).log(3)]
    assert json.loads(samestep("status", job.run.path, "--json").stdout)["state"] == "finished"
    assert not processes_of(tmp_path)


def test_a_cut_in_the_middle_of_a_collective_costs_no_healthy_worker(oracle, tmp_path):
    """About one such cut in ten leaves gloo's event loop spinning, and some are first noticed by gloo's own thread."""
    plan = [fault("backward", 1 + step % 2, step, "raise") for step in range(2, 4 * EPOCHS)]
    job = Job(tmp_path, TRAIN, "ddp", EPOCHS, flags=["--spares", 1, "--hang-timeout", 8], plan=plan).wait()
    incidents = job.assert_same_as(oracle(TRAIN, "ddp", EPOCHS)).assert_lossless()
    assert [incident["ranks"] for incident in incidents] == [[planned["rank"]] for planned in plan]


@pytest.mark.parametrize("layout", ["ddp", "hsdp"])
def test_with_no_spare_a_worker_starts_afresh(layout, oracle, tmp_path):
    plan = [fault("before groups", 2), fault("forward", 0, 5), fault("loop head", 1, 10, "move"), fault("tail", 3, 27)]
    with Job(tmp_path, TRAIN, layout, EPOCHS, plan=plan, gate=7) as job:
        job.await_step(7)
        refused = samestep("migrate", job.run.path, "--rank", 1)
        assert (refused.returncode, "--spares 1" in refused.stderr) == (1, True)
        job.set_gate(None)
        job.wait()
    incidents = job.assert_same_as(oracle(TRAIN, layout, EPOCHS)).assert_lossless()
    assert [(i["kind"], i["step"]) for i in incidents] == [
        ("unplanned", 0),
        ("unplanned", 5),
        ("planned", 11),
        ("unplanned", 27),
    ]


def test_a_move_that_fails_and_bad_requests_leave_the_job_as_it_was(oracle, tmp_path):
    plan = [fault(moment, 1) for moment in ("spare set-up", "spare warm-up", "spare copying")]
    with Job(tmp_path, TRAIN, "ddp", EPOCHS, flags=["--spares", 1, "--node-name", "[red]a"], plan=plan, gate=6) as job:
        before = job.await_step(6, spares=1)
        shown = json.loads(samestep("status", job.run.path, "--json").stdout)
        assert [(rank["rank"], rank["node"]) for rank in shown["ranks"]] == [(rank, "[red]a") for rank in range(4)]
        assert (shown["state"], shown["step"], shown["spares"][0]["ready"]) == ("running", 6, True)
        assert "[red]a" in samestep("status", job.run.path).stdout
        for request, cause in [
            (["--rank", 4], "no rank 4"),
            (["--rank", -1], "no rank -1"),
            (["--node", "b"], "no node 'b'"),
            (["--node", "[red]a"], "only node"),
            *[(["--rank", 1], "its spare failed")] * len(plan),
        ]:
            refused = samestep("migrate", job.run.path, *request)
            assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
            assert cause in refused.stderr
        second = samestep("run", "--run-dir", job.run.path, __file__)
        assert (second.returncode, "a job is running" in second.stderr) == (1, True)
        idle = job.await_step(6, spares=1).spares[0].pid
        os.kill(idle, signal.SIGKILL)
        after = job.await_status(lambda now: any(s.ready and s.pid != idle for s in now.spares), "a new spare")
        assert [rank.pid for rank in after.ranks] == [rank.pid for rank in before.ranks]
        job.set_gate(None)
        job.wait()
    assert job.assert_same_as(oracle(TRAIN, "ddp", EPOCHS)).assert_lossless() == []
    assert all(len(job.pids(rank)) == 1 for rank in range(4))


def test_no_process_outlives_a_killed_agent(tmp_path):
    with Job(tmp_path, "train_data.py", ranks=2, flags=["--spares", 1], gate=33) as job:  # with loader workers alive
        status = job.await_step(33, spares=1)
        os.kill(status.ranks[0].pid, signal.SIGSTOP)
        assert len(processes_of(tmp_path)) > 8
        job.process.kill()
        wait_until(lambda: not processes_of(tmp_path), "every process to end")
    assert job.status().state == "failed"
