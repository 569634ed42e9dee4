"""DeepSpeed's ZeRO in a loop of one's own. Each layout is one job that meets a fault at every moment."""

import json
import os
import shutil

import pytest
import torch

from benchmarks.titan.launch import python_path
from tests.e2e.test_stored_runs import assert_resumed
from tests.harness import ROOT, SCRIPTS, Job, fault, samestep
from tests.hosts import Cluster, Loopback
from tests.stored_runs import SAMPLES

TRAIN = "train_zero.py"
EPOCHS = 7  # of four marked steps
ON_CPUS = {"DS_ACCELERATOR": "cpu"}
SPARE = ["--spares", 1]
# With "micro", each micro-batch is a marked step, and the odd ones update. In fp16, steps 9 and 19 overflow.
LAYOUTS = [
    *("1:bf16:micro", "1:fp32:own optimizer"),
    *("2:fp16:micro", "2:fp32:timers", "2:bf16:fp32 sums:micro"),
    *("3:bf16", "3:fp32:micro:own optimizer"),
]
EVERY_MOMENT = [
    fault("update", 1, 1),
    fault("saving", 0, 4),  # in a protected function
    fault("forward", 1, 5),
    fault("backward", 0, 6),
    fault("evaluation", 1, 8),
    fault("after vote", 0, 9),
    fault("update", 1, 11),
    fault("tail", 0, 13),
    fault("saving", 1, 16),  # between two steps
    fault("forward", 0, 16),  # while ZeRO 3 traces the modules again
    fault("loop head", 1, 18, "move"),
    fault("before vote", 0, 21),
    fault("backward", 1, 23, "freeze"),
    fault("update", 0, 27),
    fault("before saving", 1),
]


def saved_tensors(run):
    """What DeepSpeed's own checkpoints hold, by file."""

    def tensors_in(value):
        if isinstance(value, dict | list | tuple):
            return [
                found for item in (value.values() if isinstance(value, dict) else value) for found in tensors_in(item)
            ]
        return [value.tolist()] if isinstance(value, torch.Tensor) else []

    files = sorted(run.out.glob("saved/*/*.pt"))
    return {path.relative_to(run.out): tensors_in(torch.load(path, weights_only=False)) for path in files}


def check_every_moment(layout, oracle, out, env):
    plain = oracle(TRAIN, layout, EPOCHS, ranks=2, env=env)
    job = Job(out, TRAIN, layout, EPOCHS, ranks=2, flags=SPARE, plan=EVERY_MOMENT, env=env).wait()
    incidents = job.assert_same_as(plain).assert_lossless()
    assert [incident["kind"] for incident in incidents].count("planned") == 1
    assert "samestep: warning" not in job.console, job.console
    skipped_steps = int(job.final()[0]["counters"][-1])
    assert (skipped_steps > 0) == ("fp16" in layout)
    return job, plain


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_moment_ends_with_the_same_bits(layout, oracle, tmp_path):
    job, plain = check_every_moment(layout, oracle, tmp_path, ON_CPUS)
    saved = saved_tensors(job)
    assert len(saved) >= 3 * EPOCHS
    assert saved == saved_tensors(plain)


def test_a_lost_node_and_a_job_that_resumes_from_deepspeeds_checkpoint(oracle, tmp_path):
    layout = "3:bf16"
    first = oracle(TRAIN, layout, EPOCHS, ranks=2, env=ON_CPUS)
    for out in (tmp_path, tmp_path / "plain"):
        shutil.copytree(first.out / "saved" / "epoch-3", out / "saved" / "epoch-3")
        (out / "saved" / "latest").write_text("epoch-3")
    plain = Job(tmp_path / "plain", TRAIN, layout, EPOCHS, ranks=2, plain=True, env=ON_CPUS).wait()
    plan = [fault("update", 1, 5, "kill node"), fault("backward", 0, 9)]  # the job has saved newer ones by then
    with Cluster(tmp_path, Loopback("abc"), TRAIN, layout, EPOCHS, nodes=2, plan=plan, env=ON_CPUS) as job:
        job.start(*"abc")
        job.outlive_a_node().wait()
    assert len(job.assert_same_as(plain).assert_lossless()) == len(plan)
    assert job.report()["steps"] == 12


def test_a_stopped_job_goes_on_from_our_checkpoint(oracle, tmp_path):
    layout = "3:bf16"
    plan = [fault("update", 1, 3, "stop job"), fault("backward", 0, 15, "stop job")]
    for _ in plan:
        stopped = Job(tmp_path, TRAIN, layout, EPOCHS, ranks=2, plan=plan, env=ON_CPUS).wait(status=1)
        assert "is saved in" in stopped.console, stopped.console
    job = Job(tmp_path, TRAIN, layout, EPOCHS, ranks=2, plan=plan, env=ON_CPUS).wait()
    job.assert_same_as(oracle(TRAIN, layout, EPOCHS, ranks=2, env=ON_CPUS)).assert_lossless(("live", "disk"))


def check_trainer(command, plan, oracle, out, env):
    job = Job(out, *command, ranks=2, flags=SPARE, plan=plan, env=env).wait()
    incidents = job.assert_same_as(oracle(*command, ranks=2, env=env)).assert_lossless()
    assert len(incidents) == len(plan)
    assert "samestep: warning" not in job.console, job.console


@pytest.mark.parametrize("stage", [2, 3])
def test_accelerate_needs_no_further_change(stage, oracle, tmp_path):
    plan = [
        fault("forward", 1, 3),
        fault("update", 0, 5),
        fault("saving", 1, 8),
        fault("backward", 0, 10),
        fault("loop head", 1, 12, "move"),
        fault("forward", 0, 14, "freeze"),
    ]
    check_trainer(["train_zero_accelerate.py", stage], plan, oracle, tmp_path, ON_CPUS)


def test_what_is_not_protected_is_refused_by_name(tmp_path):
    job = Job(tmp_path, "misuse_zero.py", ranks=1, env=ON_CPUS).wait()
    said = json.loads((tmp_path / "said.json").read_text())
    expected = {
        "pipeline": "pipeline parallelism",
        "experts": "MoE layers",
        "stage 0": "without ZeRO",
        "config": "take `flops_profiler` out of its config",
        "model alone": "attach the engine itself",
        "optimizer alone": "attach the engine that deepspeed.initialize() returns",
        "second engine": "a second model under DeepSpeed's ZeRO 3",
        "offload": "offload_states()",
        "outside a step": "stepped outside @job.step",
    }
    assert {case: words in said.get(case, "") for case, words in expected.items()} == dict.fromkeys(expected, True), (
        said
    )
    assert "inference_all_reduce() uses the process group and not shared memory" in job.console


def test_the_example_passes_a_drill(tmp_path):
    flags = ["--nproc-per-node", 2, "--faults", 4, "--kinds", "kill"]
    example = [ROOT / "examples" / "train_deepspeed.py", "--stage", 3, "--steps", 40, "--save-dir", "saved"]
    result = samestep("drill", *flags, *example, cwd=tmp_path, env=os.environ | ON_CPUS)
    assert result.returncode == 0, result.stdout + result.stderr
    (output,) = tmp_path.glob("samestep-runs/*/drill/faults/output.log")
    assert output.read_text().count("killed by SIGKILL") == 4 and "samestep: warning" not in output.read_text()


def test_a_stored_run_resumes_to_the_same_bits(tmp_path):
    samples = sorted(SAMPLES.glob("run-*-deepspeed"))
    assert samples
    options = {"ranks": 2, "env": ON_CPUS | {"PYTHONPATH": python_path(SCRIPTS)}}
    for sample in samples:
        out = tmp_path / sample.name
        shutil.copytree(sample, out / "run")
        job = Job(out, SAMPLES / "scripts" / "zero_loop.py", **options).wait()
        assert_resumed(job, Job(out / "plain", "zero_from_sample.py", sample, plain=True, **options).wait())
