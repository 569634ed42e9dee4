"""Restart from memory, checkpoints, and the ways that a job ends early."""

import os
import resource
import shutil
import signal

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from samestep._protocol.events import Checkpointed
from tests.harness import Job, fault, processes_of, samestep, wait_until

TRAIN = "train_layout.py"
EPOCHS = 7
SPARE = ["--spares", 1]


def on_all(moment, step, action, **more):
    return [fault(moment, rank, step, action, **more) for rank in range(4)]


def resume(job, *command, **options):
    return Job(job.out, *command, **options)


def checkpoints(job):
    return sorted(job.run.checkpoints.glob("step-*"))


def test_all_ranks_restart_from_memory_and_a_bug_ends_the_job_saved(oracle, tmp_path):
    plan = [*on_all("backward", 5, "raise"), fault("forward", 2, 13, "raise", always=True)]
    job = Job(tmp_path, TRAIN, "hsdp", EPOCHS, flags=SPARE, plan=plan).wait(status=1)
    assert [(i["recovery"], i["step"]) for i in job.report()["incidents"]][:1] == [("memory", 5)]
    assert job.console.count("Traceback") == 1
    assert job.console.rstrip().endswith("ValueError: planned failure on rank 2")
    assert [path.name for path in checkpoints(job)] == ["step-000000013"]

    for fired in tmp_path.glob("fired-*"):
        fired.unlink()
    plan = [fault("tail", 1, 20, always=True)]
    dying = resume(job, TRAIN, "hsdp", EPOCHS, flags=SPARE, plan=plan).wait(status=1)
    assert "rank 1 died 5 times in a row in one step" in dying.console

    repaired = resume(job, TRAIN, "hsdp", EPOCHS).wait()
    repaired.assert_same_as(oracle(TRAIN, "hsdp", EPOCHS)).assert_lossless(["live", "memory"])
    refused = samestep("run", "--run-dir", job.run.path, __file__)
    assert (refused.returncode, "has finished" in refused.stderr) == (1, True)


def test_a_survivor_that_cannot_repeat_its_collectives_restarts_from_memory(oracle, tmp_path):
    plan = [fault("before mean", 1, 6)]
    job = Job(tmp_path, TRAIN, "ddp", EPOCHS, flags=SPARE, plan=plan, env={"LOG_BYTES": "0"}).wait()
    (incident,) = job.assert_same_as(oracle(TRAIN, "ddp", EPOCHS)).assert_lossless(["memory"])
    assert incident["ranks"] == [1]


def test_backups_outlive_every_worker(oracle, tmp_path):
    job = Job(tmp_path, TRAIN, "fsdp", EPOCHS, flags=SPARE, plan=on_all("update", 6, "kill")).wait()
    job.assert_same_as(oracle(TRAIN, "fsdp", EPOCHS)).assert_lossless(["live", "memory"])


def test_with_every_copy_gone_and_no_checkpoint_the_script_starts_again(oracle, tmp_path):
    plan = [fault("forward", 0, 5, **{"with": 1})]
    job = Job(tmp_path, "count.py", ranks=2, flags=["--max-restarts", 1], plan=plan).wait()
    assert job.final() == oracle("count.py", ranks=2).final()
    assert [(i["recovery"], i["steps_lost"]) for i in job.report()["incidents"]] == [("disk", 5)]


def test_a_job_of_one_rank_is_protected_too(oracle, tmp_path):
    job = Job(tmp_path, "count.py", ranks=1, plan=[fault("forward", 0, 5)]).wait()
    assert job.final() == oracle("count.py", ranks=1).final()
    assert len(job.assert_lossless()) == 1


@pytest.mark.parametrize("layout", ["zero", "fsdp+tp"])
def test_a_stopped_job_goes_on_exactly(layout, oracle, tmp_path):
    job = Job(tmp_path, TRAIN, layout, EPOCHS, plan=[fault("forward", 1, 9, "stop job")]).wait(status=1)
    assert [(i["recovery"], i["step"], i["steps_lost"]) for i in job.report()["incidents"]] == [("disk", 9, 0)]
    resumed = resume(job, TRAIN, layout, EPOCHS).wait()
    resumed.assert_same_as(oracle(TRAIN, layout, EPOCHS)).assert_lossless(["disk"])


def test_sigterm_to_every_process_saves_the_step(oracle, tmp_path):
    with Job(tmp_path, "train_data.py", ranks=3, flags=SPARE, gate=52) as job:
        job.await_step(52, spares=1)
        for pid in sorted(processes_of(tmp_path), reverse=True):  # loader workers first
            os.kill(pid, signal.SIGTERM)
        job.wait(status=1)
    assert [path.name for path in checkpoints(job)] == ["step-000000052"]
    resume(job, "train_data.py", ranks=3).wait().assert_same_as(oracle("train_data.py", ranks=3))


@pytest.mark.parametrize(("layout", "moment"), [("fsdp", "update"), ("ddp", "before mean")])
def test_when_no_spare_comes_the_job_saves_and_exits_75(layout, moment, oracle, tmp_path):
    plan = [fault(moment, 2, 6), fault("spare set-up", 2, action="stick")]
    job = Job(tmp_path, TRAIN, layout, EPOCHS, flags=["--spare-timeout", 2], plan=plan).wait(status=75)
    assert job.report()["incidents"][0]["recovery"] == "disk"
    resume(job, TRAIN, layout, EPOCHS).wait().assert_same_as(oracle(TRAIN, layout, EPOCHS))


def test_background_checkpoints_cover_the_loss_of_all_replicas_and_bad_ones_are_refused(oracle, tmp_path):
    def saved_steps():
        return [event.step for event in job.run.events() if isinstance(event, Checkpointed)]

    def step_until_saved(step):
        count = len(saved_steps())
        job.set_gate(step)
        job.await_step(step)
        wait_until(lambda: len(saved_steps()) > count, "a checkpoint")

    flags = [*SPARE, "--checkpoint-every", "0.01"]
    with Job(tmp_path, TRAIN, "hsdp", EPOCHS, flags=flags, gate=3, env={"AWAIT_PROPOSAL_AT": "4,9"}) as job:
        job.await_step(3, spares=1)
        step_until_saved(7)
        step_until_saved(12)
        ranks = job.status().ranks
        for rank in (0, 2):
            os.kill(ranks[rank].pid, signal.SIGSTOP)
        for rank in (0, 2):
            os.kill(ranks[rank].pid, signal.SIGKILL)
        job.await_status(lambda now: now.incidents and now.state == "running", "the recovery")
    wait_until(lambda: not processes_of(tmp_path), "the killed job to end")
    (incident,) = job.report()["incidents"]
    assert (incident["recovery"], incident["ranks"]) == ("disk", [0, 2])
    assert incident["steps_lost"] == 12 - max(step for step in saved_steps() if step <= 12 - incident["steps_lost"]) > 0

    older, newer = checkpoints(job)
    dcp_to_torch_save(older, tmp_path / "plain.pt")
    assert torch.load(tmp_path / "plain.pt")["model"]["1.0.weight"].shape == (96, 48)

    other_size = resume(job, TRAIN, "hsdp", EPOCHS, ranks=2).wait(status=1)
    assert f"{newer} is refused: it has world size 4 and this job 2" in other_size.console
    other_model = resume(job, TRAIN, "hsdp", EPOCHS, env={"WIDTH": "32"}).wait(status=1)
    assert f"can't resume from {newer}: the saved state is from another model" in other_model.console
    assert checkpoints(job) == [older, newer]

    corrupt = shutil.copytree(newer, newer.with_name("step-000000020"))
    with (corrupt / "__0_0.distcp").open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, 5000)[0] ^ 1]), 5000)
    os.truncate(newer / "__0_0.distcp", 1000)
    resumed = resume(job, TRAIN, "hsdp", EPOCHS).wait()
    assert f"{corrupt} is refused: __0_0.distcp is corrupt" in resumed.console
    assert f"{newer} is refused: __0_0.distcp is cut short" in resumed.console
    resumed.assert_same_as(oracle(TRAIN, "hsdp", EPOCHS))


def test_no_room_for_backups_or_checkpoints_is_a_warning(oracle, tmp_path):
    def limit_files():  # applies to memory files too
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    flags = ["--checkpoint-every", "0.01"]
    job = Job(
        tmp_path, TRAIN, "fsdp", EPOCHS, flags=flags, env={"AWAIT_PROPOSAL_AT": "4"}, preexec_fn=limit_files
    ).wait()
    job.assert_same_as(oracle(TRAIN, "fsdp", EPOCHS))
    assert "too little memory for a backup" in job.console
    assert "state with no replica is not protected" in job.console
    assert "a checkpoint was not written" in job.console
