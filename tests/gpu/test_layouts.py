"""Every layout, and every collective, on CUDA and NCCL. One GPU is enough: the ranks share it."""

import re

import pytest

from benchmarks.soak import soak
from tests.e2e.test_layouts import EPOCHS, every_moment
from tests.e2e.test_scripts import COLLECTIVE_FAULTS
from tests.gpu import machine
from tests.harness import ROOT, Job, fault, samestep

SPARE = ["--spares", 1]


@pytest.mark.parametrize("layout", machine.LAYOUTS)
def test_every_moment_ends_with_the_same_bits(layout, oracle, tmp_path):
    env = machine.environment(gpus=5)
    job = Job(tmp_path, "train_layout.py", layout, EPOCHS, flags=SPARE, plan=every_moment(layout), env=env).wait()
    job.assert_same_as(oracle("train_layout.py", layout, EPOCHS, env=env)).assert_lossless()
    machine.assert_each_rank_kept_to_its_gpu(job)


@pytest.mark.parametrize("layout", ["hsdp", "pp"])
def test_random_faults_lose_nothing(layout, tmp_path):
    kinds, _ = soak(layout, faults=12, seed=1, scratch=tmp_path, env=machine.environment(gpus=6))
    assert kinds.keys() == {"kill", "freeze", "move"}


def test_exceptions_on_one_rank_and_on_all_lose_no_step(oracle, tmp_path):
    """A rank that raises must have its kernels aborted before it can copy its state off the GPU."""
    env = machine.environment(gpus=5)
    command = ["train_layout.py", "hsdp", EPOCHS]
    plan = [fault("forward", 1, 5, "raise"), *(fault("backward", rank, 9, "raise") for rank in range(4))]
    job = Job(tmp_path, *command, flags=SPARE, plan=plan, env=env).wait()
    incidents = job.assert_same_as(oracle(*command, env=env)).assert_lossless(["live", "memory"])
    assert (incidents[0]["ranks"], incidents[0]["recovery"]) == ([1], "live")
    assert "planned failure on rank 1" in incidents[0]["cause"]


def test_every_collective(oracle, tmp_path):
    env = machine.environment(gpus=4)
    job = Job(tmp_path, "collectives.py", ranks=3, flags=SPARE, plan=COLLECTIVE_FAULTS, env=env).wait()
    job.assert_same_as(oracle("collectives.py", ranks=3, env=env)).assert_lossless()


@pytest.mark.parametrize("layout", ["ddp:scaler:bf16:device_id", "fsdp:bf16:fused"])
def test_a_stopped_job_goes_on_exactly(layout, oracle, tmp_path):
    env = machine.environment(gpus=5)
    command = ["train_layout.py", layout, EPOCHS]
    stopped = Job(tmp_path, *command, plan=[fault("forward", 1, 9, "stop job")], env=env).wait(status=1)
    assert stopped.run.checkpoint_step() == 9
    resumed = Job(tmp_path, *command, env=env).wait().assert_same_as(oracle(*command, env=env))
    assert "resumed from the checkpoint of step 9" in resumed.console


def test_the_example_learns_real_text_in_a_drill(tmp_path, monkeypatch):
    for name, value in machine.environment(gpus=5).items():
        monkeypatch.setenv(name, value)
    example = [ROOT / "examples" / "train_gpt.py", "--steps", 40, "--device", "cuda"]
    done = samestep("drill", "--nproc-per-node", 4, "--faults", 4, *example, cwd=tmp_path)
    assert done.stdout.splitlines()[-1].startswith("SAME BITS"), done.stdout + done.stderr
    (output,) = tmp_path.glob("samestep-runs/*/drill/faults/output.log")
    assert "on cuda with nccl" in output.read_text()
    losses = [float(loss) for loss in re.findall(r"loss (\d\S+)", output.read_text())]
    assert losses[-1] < 0.7 * losses[0]
