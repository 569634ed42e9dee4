"""What scripts do with collectives besides training: late groups, other threads, background saves and the store."""

import pytest

from tests.gpu import machine
from tests.harness import Job, fault

BACKENDS = pytest.mark.parametrize("backend", ["gloo", "nccl"])


def environment(backend):
    return machine.environment(gpus=3) if backend == "nccl" else {}


@BACKENDS
def test_groups_that_are_made_in_mid_run_outlive_their_makers(oracle, tmp_path, backend):
    plan = [
        fault("backward", 1, 4),
        fault("backward", 0, 7),
        fault("protected", 1, 9),
        fault("made", 0, 14),
        fault("updated", 1, 16),
    ]
    options = {"ranks": 2, "env": environment(backend)}
    job = Job(tmp_path, "late_groups.py", flags=["--spares", 1], plan=plan, **options).wait()
    incidents = job.assert_same_as(oracle("late_groups.py", **options)).assert_lossless()
    assert [incident["ranks"] for incident in incidents] == [[1], [0], [1], [0], [1]]
