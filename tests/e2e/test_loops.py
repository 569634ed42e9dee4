"""Messy steps and every kind of loop, on three ranks: with two, the order of a sum can't show."""

import pytest

from tests.harness import Job, fault

MOMENTS = ["forward", "backward", "update", "tail", "between"]


def run_both(oracle, tmp_path, plan, *command):
    job = Job(tmp_path, *command, ranks=3, flags=["--spares", 1], plan=plan).wait()
    return job.assert_same_as(oracle(*command, ranks=3))


@pytest.mark.parametrize("kind", ["mixed", "gan", "decay"])
def test_messy_steps_end_with_the_same_bits(kind, oracle, tmp_path):
    # Five moments and three ranks, so 15 steps meet every pair; the scaler skips the update of step 9.
    plan = [fault(MOMENTS[step % 5], step % 3, step) for step in range(21)]
    run_both(oracle, tmp_path, plan, "train_messy.py", kind, 22).assert_lossless()


def test_a_kill_at_the_head_of_a_loop_logs_no_step_twice(oracle, tmp_path):
    job = run_both(oracle, tmp_path, [fault("loop head", 0, 5), fault("forward", 0, 8)], "train_messy.py", "plain", 10)
    assert [line["key"] for line in job.log(0)] == [str(step) for step in range(10)]


def test_ranks_that_only_look_like_replicas_get_backups(oracle, tmp_path):
    job = run_both(oracle, tmp_path, [fault("forward", 1, 9), fault("tail", 0, 11)], "train_messy.py", "drifting", 13)
    job.assert_lossless()
    assert "ranks that were replicas now hold different weights" in job.console


def test_every_kind_of_data_goes_on_where_it_was(oracle, tmp_path):
    plan = []
    for loader in range(8):  # the first, a middle and the last batch of later epochs
        first = 15 * loader
        plan += [fault("forward", 0, first + 5), fault("tail", 1, first + 7), fault("between", 2, first + 9)]
        plan += [fault("forward", 1, first + 10), fault("forward", 2, first + 13), fault("tail", 0, first + 14)]
        plan += [fault("loop head", 2, first + 5), fault("loop head", 0, first + 12)]
    plan += [fault("loop head", 1, step) for step in (140, 150, 154, 161, 167)]
    plan += [fault("protected", 1, 30), fault("protected", 2, 75)]
    plan += [fault("forward", step % 3, step) for step in (141, 149, 152, 157, 162, 168, 170, 173)]
    plan += [fault("between", 0, 153), fault("tail", 1, 163), fault("between", 2, 174)]
    run_both(oracle, tmp_path, plan, "train_data.py").assert_lossless()
