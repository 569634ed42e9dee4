"""What a step that meets no failure waits for on a GPU."""

import json

import pytest

from tests.gpu import machine
from tests.harness import Job, fault

pytestmark = pytest.mark.simulator

RANKS = 2
BUFFER_ELEMENTS = 8
STEADY_STEPS = range(20, 35)  # step 32 compares the replicas in full


@pytest.fixture(scope="module")
def jobs(oracle, tmp_path_factory):
    """With such a lag, a kernel runs only when something waits for it."""
    env = machine.environment(gpus=RANKS + 1) | {"SIMGPU_LAG_MS": "600000"}
    command = ["count_waits.py", BUFFER_ELEMENTS]
    plan = [fault("loop head", 0, 10, once_waiting=[1])]  # rank 1 then gets garbage for its batch norms' counters
    job = Job(tmp_path_factory.mktemp("waits"), *command, ranks=RANKS, flags=["--spares", 1], plan=plan, env=env)
    return job.wait(), oracle(*command, ranks=RANKS, env=env)


def notes(job, rank):
    return json.loads((job.out / f"waits-{rank}.json").read_text())


def counts_by_step(job, rank, name):
    counters = notes(job, rank)["counters"]
    return [counters[str(step + 1)].get(name, 0) - counters[str(step)].get(name, 0) for step in STEADY_STEPS]


@pytest.mark.parametrize(("name", "most"), [("device waits", 0), ("pinned allocations", 0), ("host waits", 4)])
def test_what_a_steady_step_adds(name, most, jobs):
    for rank in range(RANKS):
        ours, plain = (counts_by_step(job, rank, name) for job in jobs)
        added = [count - plain_count for count, plain_count in zip(ours, plain, strict=True)]
        assert max(added) <= most, added


def test_the_commit_waits_for_collectives_that_the_update_does_not_need(jobs):
    for rank in range(RANKS):
        ours, plain = (notes(job, rank)["finished at the update"] for job in jobs)
        assert [ours[str(step)] for step in STEADY_STEPS] == [[True, True]] * len(STEADY_STEPS)
        assert [plain[str(step)] for step in STEADY_STEPS] == [[False, False]] * len(STEADY_STEPS)


def test_the_state_that_is_read_in_batches_is_exact(jobs):
    job, plain = jobs
    job.assert_same_as(plain).assert_lossless()
