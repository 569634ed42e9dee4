"""The table of layouts by moments. Each layout is one job that meets a fault at every moment."""

import pytest

from tests.harness import Job, fault

LAYOUTS = ["ddp", "hsdp", "fsdp", "zero", "tp", "fsdp+tp", "pp", "pp+fsdp", "ep", "compiled ddp", "compiled tp"]
WITH_REPLICAS = ("ddp", "hsdp", "zero", "compiled ddp")
EPOCHS = 7  # of four steps


def every_moment(layout):
    plan = []

    def add(*args, **kwargs):
        plan.append(fault(*args, **kwargs))
        return len(plan) - 1

    add("set-up", 1)
    add("backward", 0, 0)
    add("forward", 2, 1)
    add("tail", 3, 1)
    add("update", 1, 2)
    add("forward", 0, 3)
    add("protected", 2, 4)
    add("loop head", 3, 4)
    add("backward", 2, 5)
    add("before vote", 0, 6)
    add("after vote", 1, 7)
    add("update", 3, 9)
    add("tail", 0, 10)
    add("before mean", 2, 11)
    add("after mean", 1, 12)
    add("loop head", 2, 14, "move")
    # Faults within a recovery: the spare at each stage, a bystander, and a donor.
    first = add("backward", 3, 15)
    add("spare set-up", 3, after=first)
    add("spare warm-up", 3, after=first)
    add("spare copying", 3, after=first)
    add("halting", 1, after=add("forward", 0, 17))
    add("rejoining", 2, after=add("tail", 3, 18))
    if layout.partition(":")[0] in WITH_REPLICAS and layout != "hsdp":  # there the donor is the only replica
        add("donating", 1, after=add("forward", 0, 19))
    add("backward", 0, 21, **{"with": 1})
    # A worker dies while another is being moved.
    add("halting", 2, after=add("loop head", 1, 22, "move"))
    add("update", 2, 27)
    add("before saving", 0)
    add("end", 3)
    return plan


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_moment_ends_with_the_same_bits(layout, oracle, tmp_path):
    flags = ["--spares", 1]
    job = Job(tmp_path, "train_layout.py", layout, EPOCHS, flags=flags, plan=every_moment(layout)).wait()
    job.assert_same_as(oracle("train_layout.py", layout, EPOCHS))
    incidents = job.assert_lossless()
    assert {"planned", "unplanned"} == {incident["kind"] for incident in incidents}
    assert "protected against" in job.console


def test_an_exception_in_the_background_copy_is_reported(tmp_path):
    plan = [fault("loop head", 1, 5, "break background copies")]
    console = Job(tmp_path, "train_layout.py", "fsdp", 2, ranks=2, plan=plan).wait().console
    assert (
        "warning: the copy of a backup failed (ValueError: planned); state with no replica is not protected" in console
    )
