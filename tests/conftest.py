import fcntl
import hashlib
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.harness import Job

# What `make test` runs: it takes minutes, needs no root, and has real kills on CPUs and on the simulated GPU.
QUICK = (
    "tests/unit/",
    "tests/simulation/",
    "tests/clock/test_estimates.py",
    "tests/clock/test_findings.py",
    "tests/health/test_decisions.py",
    "tests/health/test_rules.py",
    "tests/health/test_spares.py",
    "tests/report/test_figures.py",
    "tests/e2e/test_layouts.py::test_every_moment_ends_with_the_same_bits[ddp]",
    "tests/e2e/test_layouts.py::test_every_moment_ends_with_the_same_bits[fsdp]",
    "tests/e2e/test_scripts.py::test_every_collective",
    "tests/gpu/test_simulator.py",
    "tests/gpu/test_digests.py",
    "tests/gpu/test_traps.py::test_a_kill",
    "tests/gpu/test_traps.py::test_garbage",
)

# Further variants of tests that CI runs, which would take it too long. Only `make test-all` has them.
THOROUGH = {
    "gpu/test_layouts.py": [
        *("[ddp:scaler:fused]", "[hsdp]", "[tp]", "[pp+fsdp]", "[ep]"),
        "test_random_faults_lose_nothing[pp]",
        "test_the_example_learns_real_text_in_a_drill",
        "goes_on_exactly[ddp:scaler:bf16:device_id]",
    ],
    "gpu/test_trainers.py": [
        "[deepseek fsdp+pp]",
        "test_hugging_face_ends_with_the_same_bits[ddp]",
        "test_hugging_face_ends_with_the_same_bits[accelerate fsdp]",
        "test_lightning_ends_with_the_same_bits[fsdp]",
    ],
    "gpu/test_check.py": ["[tp-## Drills]"],
    "e2e/test_backups.py": ["its_cost_is_told_once"],
    "e2e/test_later_trainings.py": ["test_lightning"],
    "e2e/test_loops.py": ["[decay]"],
    "e2e/test_own_state.py": ["is_carried[lightning]"],
    "e2e/test_recovery_levels.py": ["[ddp-before mean]", "goes_on_exactly[zero]"],
    "e2e/test_launchers.py": ["[empty]", "[no count]", "[uneven]", "[tpu]", "as_under_accelerate_launch"],
    "gpu/test_deepspeed.py": ["[2:bf16:overlap]", "[3:fp16:micro]", "[2]", "test_lightning_needs_no_change[3]"],
    "e2e/test_deepspeed.py": [
        *("own optimizer]", "[2:fp32:timers]", "[2:bf16:fp32 sums:micro]"),
        *("our_checkpoint", "further_change[2]", "further_change[3]", "passes_a_drill"),
    ],
    "e2e/test_releases.py": ["by_a_dropped_step"],
    "e2e/test_failures.py": ["test_every_kind_of_failure_and_a_move_of_every_rank[hsdp]", "starts_afresh[hsdp]"],
    "clusters/test_hosts.py": ["[hsdp-False]", "its_step_saved[ddp]", "its_step_saved[fsdp]"],
    "e2e/test_age.py": ["[long]"],
    "e2e/test_install.py": ["[git]"],
    "e2e/test_layouts.py": ["[hsdp]", "[tp]", "[pp]", "[fsdp+tp]", "[compiled tp]"],
    "e2e/test_megatron.py": [
        *("[fp32]", "[bf16 overlap]", "[accumulate]", "[tp zero bf16 save]", "[pp ep bf16 save]"),
        *("[zero bf16 instances]", "[zero overlap]", "in_a_drill"),
    ],
    "e2e/test_soak.py": ["[pp+fsdp]"],
    "e2e/test_titan.py": ["[deepseek fsdp+tp+ep]", "test_fsdp_alone_is_protected"],
    "e2e/test_trainers.py": [
        "test_hugging_face_ends_with_the_same_bits[fsdp]",
        "test_hugging_face_with_a_stream_that_rank_0_deals_out",
        "goes_on_from_our_checkpoint[train_hf.py]",
        "goes_on_from_our_checkpoint[train_lightning.py]",
        "test_lightning_ends_with_the_same_bits[fsdp]",
        "test_lightning_ends_with_the_same_bits[manual]",
        "test_hugging_face_resumes_from_its_own_checkpoint_in_the_middle_of_an_epoch",
        "test_lightning_resumes_from_its_own_checkpoint_in_the_middle_of_an_epoch",
    ],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(QUICK):
            item.add_marker("quick")
        if item.name.endswith(tuple(THOROUGH.get(f"{item.path.parent.name}/{item.path.name}", ()))):
            item.add_marker("thorough")


def pytest_runtest_setup(item):
    if time.time() > float(os.environ.get("TESTS_BEGIN_BY", "inf")):
        pytest.skip("NOT RUN: this machine is too slow to reach it within CI's 75 minutes")


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    """The same script under plain torchrun, with no fault. pytest's processes share these runs."""
    base = tmp_path_factory.getbasetemp()
    shared = Path(os.environ.get("ORACLES") or (base.parent if base.name.startswith("popen-") else base))

    def run(*command, **options):
        out = shared / f"oracle-{hashlib.sha256(repr((command, options)).encode()).hexdigest()[:12]}"
        with open(out.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (out / "done").exists():
                shutil.rmtree(out, ignore_errors=True)  # of a run that was stopped half way
                Job(out, *command, plain=True, **options).wait()
                (out / "done").touch()
        return Job.finished(out, options.get("ranks", 4))

    return run
