"""Scripts and settings that were written for another launcher."""

import json
import os
import subprocess
import sys

import pytest

from tests.harness import SAMESTEP, SCRIPTS, Job, fault, samestep
from tests.hosts import free_port


def test_slurms_variables_describe_the_rank_in_a_worker_and_in_its_replacement(tmp_path):
    library = tmp_path / "site-packages" / "slurm_library.py"  # spares import only what is installed
    library.parent.mkdir()
    library.write_text("import os\nRANK = os.environ.get('SLURM_PROCID', '0')\n")
    of_node = {"SLURM_PROCID": "5", "SLURM_LOCALID": "0", "SLURM_NODEID": "5", "SLURM_NTASKS": "6"}
    options = {"ranks": 2, "env": of_node | {"PYTHONPATH": str(library.parent)}, "plan": [fault("forward", 1, 4)]}
    with Job(tmp_path, "count_under_slurm.py", flags=["--spares", 1], gate=3, **options) as job:
        job.await_step(3, spares=1)
        job.set_gate(None)
        job.wait()
    assert len(job.assert_lossless()) == 1
    assert [line["values"] for line in job.log(0)] == [["'0'", "'0'", "'0'", "'2'", "'0'"]]
    assert [line["values"] for line in job.log(1)] == [["'1'", "'1'", "'0'", "'2'", "'1'"]] * 2


def test_a_script_that_spawns_several_ranks_hears_once_that_it_is_not_protected(tmp_path):
    command = [sys.executable, SCRIPTS / "spawn_ranks.py"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    alone, _, several = done.stderr.partition("ranks: 2")
    assert (alone.count("not protected"), several.count("not protected")) == (0, 1), done.stderr


def test_an_unused_default_config_and_a_changed_seam_are_named(tmp_path):
    config = tmp_path / "accelerate" / "default_config.yaml"
    config.parent.mkdir()
    config.write_text("distributed_type: MULTI_GPU\n")
    script = tmp_path / "train.py"
    script.write_text(
        "import accelerate, samestep\n"
        "accelerate.__version__ = '9.0'\n"
        "del accelerate.Accelerator._do_sync\n"
        "accelerate.Accelerator(cpu=True)\n"
    )
    console = Job(tmp_path, script, ranks=1, env={"HF_HOME": str(tmp_path)}).wait(status=1).console
    assert console.count(f"to apply it, add --accelerate-config {config}") == 1
    assert "accelerate 9.0 has changed where samestep hooks into it" in console and "_do_sync is missing" in console


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("distributed_type: FSDP\nnum_proceses: 2\n", "unknown keys (['num_proceses'])", id="misspelt"),
        pytest.param("", "`accelerate config` writes such a file", id="empty"),
        pytest.param("distributed_type: FSDP\n", "it has no num_processes, so give --nproc-per-node", id="no count"),
        pytest.param("distributed_type: FSDP\nnum_processes: 3\nnum_machines: 2\n", "a multiple of", id="uneven"),
        pytest.param("distributed_type: XLA\nnum_processes: 8\n", "on TPUs", id="tpu"),
    ],
)
def test_a_config_that_cannot_be_used_gets_one_line(text, cause, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    done = samestep("run", "--accelerate-config", "config.yaml", SCRIPTS / "probe.py", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and cause in done.stderr, done.stderr


def test_deepspeeds_settings_reach_the_workers_as_under_accelerate_launch(tmp_path):
    config = tmp_path / "config.yaml"
    text = "distributed_type: DEEPSPEED\nmixed_precision: bf16\nnum_processes: 2\ndeepspeed_config:\n  zero_stage: 3\n"
    config.write_text(text)
    windows_copy = tmp_path / "windows.yaml"
    windows_copy.write_text(text, "utf-16", newline="\r\n")
    theirs = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", str(free_port())]
    seen = []
    for launcher in ([*theirs, "--config_file", config], [*SAMESTEP, "run", "--accelerate-config", windows_copy]):
        env = os.environ | {"OUT": str(tmp_path), "DS_ACCELERATOR": "cpu"}
        subprocess.run([*launcher, SCRIPTS / "probe.py"], cwd=tmp_path, env=env, check=True)
        variables = json.loads((tmp_path / "seen-1.json").read_text())["environment"]
        (tmp_path / "seen-1.json").unlink()
        seen.append({name: variables[name] for name in variables if not name.startswith(("MASTER_", "TORCHELASTIC_"))})
    assert seen[1] == seen[0] and seen[1]["ACCELERATE_DEEPSPEED_ZERO_STAGE"] == "3"
