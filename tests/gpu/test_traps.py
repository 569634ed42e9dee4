"""Each way in which NCCL can turn one failure into a hang, a lost job or a wrong value. One GPU is enough."""

import json

import pytest

from tests.gpu import machine
from tests.harness import Job, fault

SCRIPT = "nccl_traps.py"
RANKS = 3


@pytest.fixture
def survive(oracle, tmp_path):
    """Runs the script with those faults. Returns the job and its incidents, once it has ended as a plain run does."""

    def run(*plan, flags=(), **variables):
        env = machine.environment(gpus=RANKS + 1)
        flags = ["--spares", 1, *flags]
        job = Job(tmp_path, SCRIPT, ranks=RANKS, flags=flags, plan=plan, env=env | variables).wait()
        incidents = job.assert_same_as(oracle(SCRIPT, ranks=RANKS, env=env)).assert_lossless()
        machine.assert_each_rank_kept_to_its_gpu(job)
        return job, incidents

    return run


def kill(moment, rank, step, **more):
    """It dies once the others are inside the collective that follows that moment."""
    return fault(moment, rank, step, **{"once_waiting": [peer for peer in range(RANKS) if peer != rank], **more})


def ranks_of(incidents):
    return [incident["ranks"] for incident in incidents]


def test_a_kill_in_a_batch_of_sends_and_receives(survive):
    """After the second, two ranks use a group that the third has not touched since the recovery."""
    _, incidents = survive(kill("ring", 1, 2), kill("ring", 2, 5))
    assert ranks_of(incidents) == [[1], [2]]


def test_garbage_never_reaches_a_protected_functions_file(survive):
    job, _ = survive(kill("protected", 1, 4), kill("protected future", 2, 8))
    assert set((job.out / "scores.txt").read_text().split()) == {"3.0"}


def test_garbage_is_never_used_as_an_index(survive):
    job, incidents = survive(kill("gathering labels", 1, 5), kill("summing labels", 1, 7))
    assert ranks_of(incidents) == [[1], [1]]
    assert [len(job.pids(rank)) for rank in range(RANKS)] == [1, 3, 1]


def test_a_kill_before_the_first_use_of_a_group_and_of_a_pair(survive):
    _, incidents = survive(kill("rare group", 1, 6), kill("rare pair", 0, 8, once_waiting=[2]))
    assert ranks_of(incidents) == [[1], [0]]


def test_a_kill_while_nccl_connects(survive):
    """For a group's first use, for a pair's, and in a recovery."""
    plan = [kill("connecting", 1, 7), kill("connecting", 0, 9, once_waiting=[2], after=0), fault("backward", 1, 10)]
    _, incidents = survive(*plan, fault("connecting", 2, 10, after=2))
    assert ranks_of(incidents)[-1] == [1, 2]


def test_no_rank_aborts_before_all_have_heard_of_the_failure(survive):
    """Or rank 1's aborted kernel would end rank 0's too, which would take the garbage for the sum."""
    _, incidents = survive(fault("loop head", 0, 4, "hear halts late"), kill("between", 2, 5))
    assert ranks_of(incidents) == [[2]]


def test_a_stuck_rank_is_told_from_those_whose_gpus_wait_for_it(survive):
    job, incidents = survive(fault("backward", 1, 5, "stick"), flags=["--hang-timeout", 3])
    assert [(incident["ranks"], incident["cause"]) for incident in incidents] == [([1], "stuck (step)")]
    if not machine.is_real():
        asked = [notes.get("completion queries") for notes in machine.simulator_notes(job)]
        assert asked == [None] * RANKS, "asking a Work holds the GIL while it waits for an abort's lock"


def test_another_threads_collective_gives_its_true_result(survive):
    sums = [fault("loop head", rank, 4, "sum in a thread") for rank in range(RANKS)]
    sums += [fault("between", rank, 6, "sum in a thread") for rank in range(RANKS)]
    job, _ = survive(fault("between", 1, 6, "freeze"), *sums, flags=["--hang-timeout", 3])
    assert (job.out / "thread-0.txt").read_text().splitlines() == ["3.0", "3.0"]


def test_nccl_is_set_up_to_survive_whatever_the_launcher_set(survive):
    job, _ = survive(TORCH_NCCL_ASYNC_ERROR_HANDLING="1", TORCH_NCCL_DESYNC_DEBUG="1", NCCL_RUNTIME_CONNECT="1")
    seen = json.loads((job.out / "environment-0.json").read_text())
    names = ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_DESYNC_DEBUG", "NCCL_NVLS_ENABLE", "NCCL_RUNTIME_CONNECT"]
    assert [seen[name] for name in names] == ["0", "0", "0", "1"]
    if not machine.is_real():  # the world, three groups and a pair; none for the groups that are never used
        assert [notes["communicators"] for notes in machine.simulator_notes(job)] == [4, 4, 5]


@pytest.mark.simulator
@pytest.mark.parametrize(("how", "gpus"), [("bound", [1, 2, 3]), ("unbound", [0, 1, 2])])
def test_a_barrier_runs_on_the_ranks_own_gpu(how, gpus, tmp_path):
    plan = [fault("loop head", 2, 3)]
    env = machine.environment(gpus=4)
    job = Job(tmp_path, "barrier_first.py", how, ranks=RANKS, plan=plan, env=env).wait()
    assert ranks_of(job.assert_lossless()) == [[2]]
    assert [notes["contexts"] for notes in machine.simulator_notes(job)] == [[gpu] for gpu in gpus]


@pytest.mark.simulator
def test_an_error_inside_a_batch_leaves_nccl_usable(survive):
    job, incidents = survive(fault("loop head", 0, 4, "send a wrong tensor"), flags=["--hang-timeout", 3])
    assert (job.out / "refused").exists()
    assert not incidents


@pytest.mark.simulator
def test_a_broken_connection_is_found_with_no_timeout(survive):
    job, (incident,) = survive(fault("backward", 1, 5, "cut nccl"), flags=["--hang-timeout", "1h"])
    assert "NCCL reported a failed connection" in incident["cause"]
    assert [len(job.pids(rank)) for rank in range(RANKS)] == [1] * RANKS


@pytest.mark.simulator
def test_a_slow_connection_is_not_taken_for_a_hang(survive):
    job, incidents = survive(fault("backward", 1, 5), flags=["--hang-timeout", 2], SIMGPU_CONNECT_MS="3000")
    assert ranks_of(incidents) == [[1]]
    assert [len(job.pids(rank)) for rank in range(RANKS)] == [1, 2, 1]
    for notes in machine.simulator_notes(job):  # rank 1's are its replacement's, which connected in the recovery
        assert notes["slow connections"] == notes["communicators"] > 0


@pytest.mark.parametrize(("blocking_wait", "recoveries"), [("0", ["live", "memory"]), ("1", ["live"])])
def test_floating_point_garbage_that_trips_a_device_assert_loses_no_step(blocking_wait, recoveries, oracle, tmp_path):
    env = machine.environment(gpus=3)
    command = ["train_layout.py", "fsdp:indexing", 2]
    plan = [fault("loop head", 1, 5, once_waiting=[0])]
    variables = env | {"TORCH_NCCL_BLOCKING_WAIT": blocking_wait}
    job = Job(tmp_path, *command, ranks=2, flags=["--spares", 1], plan=plan, env=variables).wait()
    (incident,) = job.assert_same_as(oracle(*command, ranks=2, env=env)).assert_lossless(recoveries)
    machine.assert_each_rank_kept_to_its_gpu(job)
    if not machine.is_real():
        assert ("lost its GPU" in incident["cause"]) == (blocking_wait == "0")
