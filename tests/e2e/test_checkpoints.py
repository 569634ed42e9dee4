"""Saves that go wrong: a lost writer or node, a directory that can't be written, and an S3 server that stops."""

import hashlib
import resource
import shutil
import signal
import time
from contextlib import suppress

import psutil
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from samestep._protocol.events import Checkpointed
from tests.harness import Job, checkpoint_process_of, fault, wait_until
from tests.hosts import Cluster, Loopback
from tests.s3 import BUCKET, SECRET, S3Server

MEBIBYTES = 40  # two tensors of three chunks each
LARGE = ("train_large.py", "ddp", MEBIBYTES, 40)
OFTEN = ["--checkpoint-every", "0.01"]


def saves(job):
    return [event for event in job.run.events() if isinstance(event, Checkpointed)]


def step_until(job, condition, what):
    """A checkpoint is staged only in a step, so the gate moves on whenever no save is under way."""
    agents = list(job.agents.values()) if isinstance(job, Cluster) else [job.process]

    def check():
        if not (condition() or any(map(checkpoint_process_of, agents))):
            step = job.status().step + 1
            job.set_gate(step)
            job.await_step(step)
        return condition()

    return wait_until(check, what)


def weights_in(folder, job):
    """As torch's own reader finds them."""
    dcp_to_torch_save(folder, job.out / "plain.pt")
    return torch.load(job.out / "plain.pt")["model"]


def describe(tensor):
    return f"{tensor.dtype}{list(tensor.shape)}:{hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16]}"


def assert_has_the_frozen_weights(folder, job):
    assert describe(weights_in(folder, job)["frozen"]) == job.final()[0]["model"]["module.frozen"]


def test_a_sharded_job_is_saved_when_it_is_stopped_and_when_a_node_is_lost_with_no_spare(oracle, tmp_path):
    plan = [fault("backward", 1, 9, "kill node"), fault("update", 1, 14, "kill node")]
    options = {"plan": plan, "gate": 4, "flags": ["--rdzv-backend", "static"], "env": {"SAMESTEP_LOG_LEVEL": "info"}}
    with Cluster(tmp_path, Loopback("ab"), "train_layout.py", "fsdp", 5, nodes=2, **options) as job:

        def start():
            job.agents = {host: job.launch(host, "--node-rank", rank) for rank, host in enumerate("ab")}

        start()
        job.await_step(4)
        for agent in job.agents.values():
            agent.terminate()
        job.wait(status=1)
        weights = weights_in(job.run.checkpoints / "step-000000004", job)
        for rank, state in enumerate(oracle("train_layout.py", "fsdp", 1, ranks=2).final()):
            assert {name: describe(whole.chunk(2)[rank]) for name, whole in weights.items()} == state["model"]

        # Rank 1's state is then only in its backup on node a, and rank 0's only in its worker.
        del job.variables["SAMESTEP_GATE"]
        for losses in (1, 2):
            start()
            job.await_notice("waiting for it or for a spare node", losses)
            job.agents.pop("b").wait()
            job.agents["a"].terminate()  # a --spare-timeout would also have to cover the start of the workers
            job.wait(status=1)
        start()
        job.wait()
    assert [event.step for event in saves(job)] == [4, 9, 15]
    assert "is done from here" not in job.console, "each node does its own part"
    job.assert_same_as(oracle("train_layout.py", "fsdp", 5, ranks=2)).assert_lossless(["disk"])


def test_checkpoints_go_on_after_a_save_is_lost_and_a_removed_directory_loses_nothing(oracle, tmp_path):
    with Job(tmp_path, *LARGE, ranks=2, flags=OFTEN, gate=3) as job:
        job.await_step(3)
        step_until(job, lambda: saves(job), "a checkpoint")
        step_until(job, lambda: checkpoint_process_of(job.process), "a save").suspend()
        workers = [psutil.Process(rank.pid) for rank in job.status().ranks]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for worker in workers:
                worker.send_signal(number)
        job.await_status(lambda now: now.incidents and now.state == "running", "the recovery")
        (incident,) = job.report()["incidents"]
        assert incident["recovery"] == "disk"
        assert incident["step"] - incident["steps_lost"] >= saves(job)[0].step > 0, "it goes on from a checkpoint"
        assert "the last checkpoint was not written" in job.status().protection
        count = len(saves(job))
        step_until(job, lambda: len(saves(job)) > count, "another checkpoint")
        assert "checkpoints cover" in job.status().protection
        step = job.status().step

        def has_missed_its_directory():
            with suppress(FileNotFoundError):  # a save that was already staged makes it again
                gone = job.run.path.rename(tmp_path / f"gone-{time.monotonic_ns()}")
                shutil.rmtree(gone, ignore_errors=True)
            return "can't be written" in job.console

        wait_until(has_missed_its_directory, "the warning")
        job.process.terminate()
        job.wait(status=1)
    assert job.run.checkpoint_step() >= step
    (folder,) = job.run.checkpoints.glob(f"step-{job.run.checkpoint_step():09d}")
    sizes = [path.stat().st_size >> 20 for path in folder.glob("*.distcp")]
    assert sizes == [MEBIBYTES // 2] * 2, "the replicas share the writing"
    resumed = Job(tmp_path, *LARGE, ranks=2).wait().assert_same_as(oracle(*LARGE, ranks=2))
    assert "resumed from the checkpoint" in resumed.console
    assert_has_the_frozen_weights(folder, resumed)


def test_a_final_save_needs_no_copy_in_memory_and_has_a_second_place(oracle, tmp_path):
    options = {"ranks": 2, "flags": ["--shutdown-timeout", 1], "env": {"TMPDIR": str(tmp_path)}}
    with Job(tmp_path, *LARGE, gate=5, **options) as job:
        for rank in job.await_step(5).ranks:
            resource.prlimit(rank.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))  # applies to memory files too
        job.run.checkpoints.rename(tmp_path / "gone")
        job.run.checkpoints.touch()  # unlike a mode, this stops root too
        wait_until(lambda: "can't be written" in job.console, "the warning")
        job.process.terminate()
        job.wait(status=1)
    (folder,) = tmp_path.glob("samestep-*/*/step-000000005")
    assert f"step 5 is saved in {folder}, a temporary folder" in job.console
    job.run.checkpoints.unlink()
    resumed = Job(tmp_path, *LARGE, **options).wait().assert_same_as(oracle(*LARGE, ranks=2))
    assert "resumed from the checkpoint of step 5" in resumed.console
    assert not folder.exists()


def test_nodes_save_to_s3_and_outlast_a_server_that_stops_in_mid_save(oracle, tmp_path):
    def folders(name):
        return sorted(path.rpartition("/")[0] for path in server.files.glob(f"{BUCKET}/job/step-*/{name}"))

    with S3Server(tmp_path / "s3") as server:
        flags = ["--checkpoint-dir", f"s3://{BUCKET}/job", "--shutdown-timeout", 1]
        env = server.variables | {"TMPDIR": str(tmp_path), "SAMESTEP_LOG_LEVEL": "info"}
        with Cluster(tmp_path, Loopback("ab"), *LARGE, nodes=2, flags=flags, gate=3, env=env) as job:

            def stop_agents():
                for agent in job.agents.values():
                    agent.terminate()

            job.start(*"ab")
            job.await_step(3)
            stop_agents()
            job.wait(status=1)
            assert saves(job)[-1].path == f"s3://{BUCKET}/job/step-000000003"
            (first,) = folders("samestep.json")

            job.start(*"ab")
            job.await_step(3)
            (follower,) = set("ab") - {job.hold(6).coordinator}
            stop_agents()
            # The other node's writer is held back, so that the save can't end before the server has stopped.
            helper = wait_until(lambda: checkpoint_process_of(job.agents[follower]), "a helper", every_s=0.005)
            helper.suspend()
            wait_until(lambda: folders(".draft-*"), "a draft")
            server.process.send_signal(signal.SIGSTOP)
            helper.resume()
            job.wait(status=1)
            server.process.send_signal(signal.SIGCONT)
            assert "a try to save step 6 failed" in job.console
            assert saves(job)[-1].path == str(job.run.checkpoints / "step-000000006")
            assert folders("samestep.json") == [first]

            job.start(*"ab")
            job.await_step(6)
            job.hold(8)
            stop_agents()
            job.wait(status=1)
            first, last = folders("samestep.json")
            assert not folders(".draft-*")

            job.start(*"ab")
            job.await_step(8)
            job.set_gate(None)
            job.wait()
        server.files.get(last, str(tmp_path / "copy"), recursive=True)
    assert [job.console.count(f"resumed from the checkpoint of step {step}") for step in (3, 6, 8)] == [1, 1, 1]
    assert "is done from here" not in job.console, "each node does its own part"
    assert SECRET not in job.console
    job.assert_same_as(oracle(*LARGE, ranks=2))
    assert_has_the_frozen_weights(tmp_path / "copy", job)
