"""What scripts do with collectives besides training: late groups, other threads, background saves and the store."""

import json
import re

import pytest

from tests.gpu import machine
from tests.harness import Job, fault, wait_until
from tests.hosts import Cluster, Loopback


def environment(backend):
    return machine.environment(gpus=3) if backend == "nccl" else {}


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.thorough)])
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


def read_metrics(job, rank):
    return [json.loads(line) for line in (job.out / f"metrics-{rank}.jsonl").read_text().splitlines()]


def read_save(job, step):
    """None if it has no metadata."""
    import torch
    import torch.distributed.checkpoint as dcp

    if not (job.out / f"save-{step}" / ".metadata").exists():
        return None
    state = {"weight": torch.zeros(4, 4), "of rank 0": torch.tensor(-1), "of rank 1": torch.tensor(-1)}
    dcp.load(state, checkpoint_id=job.out / f"save-{step}", no_dist=True)
    return {key: value.tolist() for key, value in state.items()}


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_other_threads_get_through_recoveries_and_what_is_lost_is_named(oracle, tmp_path, backend):
    plan = [
        fault("before metrics", 1, 3),  # its peer waits for its own thread
        fault("after metrics", 0, 5),  # its peer makes those collectives again
        fault("forward", 1, 7),
        fault("saving", 0, 8),  # the replacement begins that save too
        fault("forward", 1, 11),  # it can't begin the save of step 10
        fault("protected save", 0, 12),
        fault("saving", 1, 14),
        fault("forward", 0, 22),  # with the metrics of two steps in its queue
    ]
    options = {"ranks": 2, "env": environment(backend)}
    job = Job(tmp_path, "background.py", flags=["--spares", 1], plan=plan, **options).wait()
    plain = oracle("background.py", **options)
    incidents = job.assert_same_as(plain).report()["incidents"]
    assert [incident["ranks"] for incident in incidents] == [[planned["rank"]] for planned in plan]

    true_sums = dict(read_metrics(plain, 0))
    for rank, unknown in enumerate([set(), {20, 21}]):
        metrics = read_metrics(job, rank)
        assert {step for step, sums in metrics if sums != true_sums[step]} == unknown
        assert true_sums.keys() - dict(metrics).keys() <= {20, 21}
    (note,) = [note for incident in incidents for note in incident["inexact"]]
    assert re.match("on rank 1, the thread .*add_up_metrics.* got a placeholder", note)

    for step in (8, 12, 14, 16, 23):
        assert read_save(job, step) == read_save(plain, step) is not None
    assert read_save(job, 10) is None
    assert re.findall(r"save-(\d+) is incomplete", job.console) == ["10"]


def test_the_scripts_keys_outlive_the_node_of_rank_0(oracle, tmp_path):
    """The other rank waits for a key each time: once between steps, and once inside a step."""
    plan = [fault("between", 0, 5, "kill node"), fault("forward", 0, 9, "kill node")]
    with Cluster(tmp_path, Loopback("abcd"), "use_store.py", nodes=2, plan=plan) as job:
        job.start("a")
        wait_until(job.run.contact, "a first coordinator")
        job.start(*"bc")
        job.outlive_a_node().start("d")
        job.outlive_a_node().wait()
    job.assert_same_as(oracle("use_store.py", ranks=2)).assert_lossless()
