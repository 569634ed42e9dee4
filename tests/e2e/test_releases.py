"""What depends on the release of torch. `make test-torch` runs this file on any other."""

import json
import os
import re
import sys

import pytest
import torch

from samestep._compat import probe, process
from samestep._compat.c10d import PythonGroup
from samestep._worker.collectives.group import StableGroup
from tests.harness import Job, fault

SPARE = ["--spares", 1]


def test_this_release_is_a_tested_one_and_has_every_private_name():
    assert probe.is_tested(torch.__version__)
    assert probe.find_missing(torch.__version__) == []


def test_every_collective_of_this_release_goes_through_our_groups():
    methods = vars(torch.distributed.ProcessGroup)
    collectives = {name for name in methods if "Work" in "".join(re.findall("-> .*", methods[name].__doc__ or ""))}
    assert "allreduce" in collectives
    ours = vars(StableGroup).keys() | vars(PythonGroup).keys()
    assert collectives - ours <= {"reconfigure"}  # which moves no tensor


def test_a_kill_in_a_batch_of_sends_and_receives(oracle, tmp_path):
    plan = [fault("ring", 1, 5, once_waiting=[0, 2]), fault("rare pair", 0, 9)]
    job = Job(tmp_path, "nccl_traps.py", ranks=3, flags=SPARE, plan=plan).wait()
    job.assert_same_as(oracle("nccl_traps.py", ranks=3)).assert_lossless()


def test_fsdp_is_left_clean_by_an_evaluation_and_by_a_dropped_step(oracle, tmp_path):
    plan = [
        fault("forward", 1, 4),
        fault("protected", 2, 8),
        fault("backward", 0, 9),
        fault("loop head", 3, 10, "move"),
    ]
    job = Job(tmp_path, "train_layout.py", "fsdp", 4, flags=SPARE, plan=plan).wait()
    job.assert_same_as(oracle("train_layout.py", "fsdp", 4)).assert_lossless()


def test_numa_binding_reaches_torch(monkeypatch):
    """Only the topology is made up: this machine has no GPU to be near to."""
    from torch.numa import binding

    bound = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(binding, "_get_validated_logical_cpus_to_bind_to", lambda **given: set(given.values()))
    monkeypatch.setattr(
        binding, "_bind_all_threads_in_current_process_to_logical_cpus", lambda **cpus: bound.append(cpus)
    )
    monkeypatch.setattr(binding, "_get_ranges_str_from_ints", str)
    process.bind_to_numa_node("socket")
    assert bound == [{"logical_cpu_indices": {3, binding.NumaOptions(binding.AffinityMode.SOCKET)}}]


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, though no GPU")
def test_nccl_has_the_names_that_the_simulated_one_stands_in_for():
    options = torch.distributed.ProcessGroupNCCL.Options()
    assert all(hasattr(options, name) for name in ("_timeout", "global_ranks_in_group", "group_name"))
    assert hasattr(options.config, "blocking")
    assert all(hasattr(torch.distributed.ProcessGroupNCCL, name) for name in ("abort", "allreduce", "get_error"))
    assert torch._C._distributed_c10d.ErrorType.SUCCESS.name == "SUCCESS"


def as_another_release(folder, change):
    """Variables under which torch calls itself 9.1, and has had that change."""
    (folder / "site").mkdir()
    lines = [
        "from samestep._import_hooks import after_import",
        "def change(torch):",
        "    torch.__version__ = '9.1.0'",
        f"    {change}",
        "after_import('torch', change)",
    ]
    (folder / "site" / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": os.pathsep.join([str(folder / "site"), *sys.path])}


def test_an_untested_release_that_lacks_a_private_name_is_refused_before_training(tmp_path):
    env = as_another_release(tmp_path, "del torch.amp.GradScaler._maybe_opt_step")
    job = Job(tmp_path, "nccl_traps.py", ranks=3, env=env).wait(status=1)
    last = job.console.splitlines()[-1]
    assert re.search(r"torch 9.1.0, which lacks .*GradScaler._maybe_opt_step.*; use torch 2.11 to 2.14", last)
    assert not list(tmp_path.glob("log-*")) and not job.report()["incidents"]
    unmarked = Job(tmp_path / "unmarked", "probe.py", "--fail-once", ranks=1, env=env).wait()
    assert json.loads((unmarked.out / "seen-0.json").read_text())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="a newer release has names that this one lacks")
def test_an_untested_release_that_has_them_all_trains_and_says_so_once(tmp_path):
    job = Job(tmp_path, "nccl_traps.py", ranks=3, env=as_another_release(tmp_path, "pass")).wait()
    assert job.console.count("torch 9.1.0 has every private name that samestep uses") == 1
