"""`--accelerate-config` beside `accelerate launch`. Accelerate shards only on GPUs."""

import sys

import pytest

from tests.gpu import machine
from tests.harness import SAMESTEP, SCRIPTS, Job, fault
from tests.hosts import free_port

pytestmark = pytest.mark.simulator

CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: SIZE_BASED_WRAP
  fsdp_min_num_params: 100
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
"""


def launch(out, launcher, env, plan=()):
    """With no --nproc-per-node."""
    job = Job.finished(out, ranks=2)
    job.prepare(out, 2, plan, None, env)
    job.process = job.spawn([*launcher, SCRIPTS / "train_configured.py"])
    return job.wait()


def test_the_files_settings_give_the_same_bits_as_under_accelerate_launch(tmp_path):
    config = tmp_path / "accelerate" / "default_config.yaml"
    config.parent.mkdir()
    config.write_text(CONFIG)
    env = machine.environment(gpus=3) | {"HF_HOME": str(tmp_path)}
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", free_port()]
    plain = launch(tmp_path / "plain", [*accelerate, "--config_file", config], env)
    assert plain.final()[0]["setting"] == ["'FSDP'", "'bf16'", "2"]
    assert plain.console.count("this job is not protected, because another launcher has started its ranks") == 1

    ours = [*SAMESTEP, "run", "--run-dir", "run", "--spares", 1, "--accelerate-config", config]
    job = launch(tmp_path / "ours", ours, env, plan=[fault("backward", 1, 4)])
    job.assert_same_as(plain).assert_lossless()
    assert "not protected" not in job.console and "--accelerate-config" not in job.console
