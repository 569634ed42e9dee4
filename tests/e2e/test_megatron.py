"""Megatron-Core. Each layout is one job that meets a fault at every moment; see scripts/megatron_layouts.py."""

import json
import re

import pytest

from benchmarks.megatron import launch
from tests.gpu import machine
from tests.harness import ROOT, Job, fault, samestep
from tests.hosts import Cluster, Loopback

SCRIPT = "train_megatron.py"
STEPS = 20
SPARE = ["--spares", 1]
# With their ranks. `zero` is the distributed optimizer. Ranks that no other word takes are data parallel.
ON_CPUS = {
    "zero unattached": 2,
    "tp pp interleaved fp16 recompute": 4,
    "fp32": 2,
    "bf16 overlap": 2,
    "accumulate": 2,
    "tp zero bf16 save": 4,
    "pp ep bf16 save": 4,
    "zero bf16 instances": 2,
}
ON_GPUS = {"ep zero bf16 overlap gather save": 2, "zero overlap": 2}
ACROSS_NODES = "ep zero bf16 overlap gather save"


def on_gpus():
    return machine.environment(gpus=5) | launch.UNCOMPILED


def unexpected_warnings(console):
    warnings = re.findall("samestep: warning: (.*)", console)
    return [text for text in warnings if not text.startswith(("Megatron's asynchronous saves", "backups slow the job"))]


def every_moment(layout, ranks):
    last = ranks - 1
    saves = [fault("written", 0, 8), fault("saving", last, 8), fault("loading", last)]
    return [
        fault("backward", last, 0),
        fault("update", 0, 2),
        fault("forward", 0, 3),  # the other ranks may get this far before they hear of the last kill
        fault("update", last, 4),
        fault("protected", 0, 6),
        fault("backward", 0, 7),  # in fp16 it overflows
        fault("after vote", 0, 8),
        fault("tail", last, 10),
        fault("backward", last, 12, "freeze"),
        fault("loop head", last, 14, "move"),
        fault("update", 0, STEPS - 2),
        *(saves if "save" in layout else []),
    ]


def assert_survives_every_moment(layout, ranks, env, oracle, out):
    job = Job(out, SCRIPT, layout, STEPS, ranks=ranks, flags=SPARE, plan=every_moment(layout, ranks), env=env).wait()
    incidents = job.assert_same_as(oracle(SCRIPT, layout, STEPS, ranks=ranks, env=env)).assert_lossless()
    assert {incident["kind"] for incident in incidents} == {"planned", "unplanned"}
    assert unexpected_warnings(job.console) == []
    return job


@pytest.mark.parametrize("layout", ON_CPUS)
def test_every_moment_ends_with_the_same_bits(layout, oracle, tmp_path):
    assert_survives_every_moment(layout, ON_CPUS[layout], launch.on_cpus(), oracle, tmp_path)


@pytest.mark.parametrize("layout", ON_GPUS)
def test_every_moment_on_gpus(layout, oracle, tmp_path):
    job = assert_survives_every_moment(layout, ON_GPUS[layout], on_gpus(), oracle, tmp_path)
    machine.assert_each_rank_kept_to_its_gpu(job)


def test_a_job_on_gpus_loses_a_node_then_stops_and_resumes(oracle, tmp_path):
    command = [SCRIPT, ACROSS_NODES, STEPS]
    with Cluster(
        tmp_path, Loopback("abc"), *command, nodes=2, plan=[fault("update", 1, 4, "kill node")], gate=7, env=on_gpus()
    ) as job:
        job.start(*"abc")
        job.outlive_a_node().await_step(7)
        for agent in job.agents.values():
            agent.terminate()
        job.wait(status=1)
        job.agents = {}
        del job.variables["SAMESTEP_GATE"]
        job.start(*"ab")
        job.wait()
    incidents = job.assert_same_as(oracle(*command, ranks=2, env=on_gpus())).assert_lossless(["live", "disk"])
    assert (incidents[0]["ranks"], incidents[0]["recovery"]) == ([1], "live")
    assert "resumed from the checkpoint of step 7" in job.console


def test_what_cannot_be_protected_is_refused_by_name(tmp_path):
    Job(tmp_path, "misuse_megatron.py", ranks=1, plain=True, env=launch.on_cpus()).wait()
    errors = json.loads((tmp_path / "errors.json").read_text())
    assert len(errors) > 20
    assert {name: error for name, error in errors.items() if name not in error} == {}


def test_the_example_learns_real_text_in_a_drill(tmp_path, monkeypatch):
    for name, value in launch.on_cpus().items():
        monkeypatch.setenv(name, value)
    example = [ROOT / "examples" / "train_megatron.py", "--steps", 40, "--save", "weights"]
    done = samestep("drill", "--nproc-per-node", 2, "--faults", 3, *example, cwd=tmp_path)
    assert done.stdout.splitlines()[-1].startswith("SAME BITS"), done.stdout + done.stderr
    (output,) = tmp_path.glob("samestep-runs/*/drill/faults/output.log")
    losses = [float(loss) for loss in re.findall(r"loss (\d\S+)", output.read_text())]
    assert losses[-1] < 0.7 * losses[0]
    assert unexpected_warnings(output.read_text()) == []
