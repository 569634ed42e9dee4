"""Optimizers, modules and comm hooks with state of their own, on GPUs."""

import pytest

from tests.gpu import machine
from tests.harness import Job, fault


@pytest.mark.thorough
def test_own_state_on_a_gpu_ends_with_the_same_bits(oracle, tmp_path):
    options = {"ranks": 2, "env": machine.environment(gpus=3)}
    plan = [fault("update", 0, 4), fault("backward", 1, 6), fault("inner update", 1, 8)]
    job = Job(tmp_path, "train_optimizers.py", "own", 11, flags=["--spares", 1], plan=plan, **options).wait()
    job.assert_same_as(oracle("train_optimizers.py", "own", 11, **options)).assert_lossless()
