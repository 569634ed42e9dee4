"""What scripts do besides training, and what they get wrong."""

import re

import pytest

from tests.harness import Job, fault

COLLECTIVE_FAULTS = [
    fault("forward", 1, 1),
    fault("between", 0, 2),
    fault("forward", 2, 3),
    fault("loop head", 1, 4),
    fault("forward", 0, 5),
]


def test_every_collective_goes_through_our_groups_and_survives_a_kill(oracle, tmp_path):
    job = Job(tmp_path, "collectives.py", ranks=3, flags=["--spares", 1], plan=COLLECTIVE_FAULTS).wait()
    job.assert_same_as(oracle("collectives.py", ranks=3)).assert_lossless()


def test_a_script_with_its_own_checkpoints(oracle, tmp_path):
    plan = [fault("forward", 0, 103), fault("protected", 1, 104), fault("forward", 2, 107), fault("forward", 1, 110)]
    job = Job(tmp_path, "resume_itself.py", ranks=3, flags=["--spares", 1], plan=plan).wait()
    job.assert_same_as(oracle("resume_itself.py", ranks=3)).assert_lossless()
    for rank in range(3):
        assert job.console.count(f"set-up of rank {rank}") == 1
        assert [line["key"] for line in job.log(rank)].count("tracker opened") == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("attach", "TypeError: samestep.attach(extra=...): an object of type int can't be restored in place"),
        ("backend", "can't protect the 'xccl' backend"),
        ("set-up", "KeyError: 'in set-up'"),
        ("enumerate", "write job.iterate(enumerate(...)) instead"),
        ("outside", "an attached optimizer stepped outside @job.step"),
        ("join", "can't protect DDP's join()"),
        ("changed loop", "no longer matches the job: it had 8 items and now has 9"),
        ("uneven", "rank 1 ran out of batches at step 5 while ranks 0, 2 went on"),
        ("uneven with barrier", "rank 1 ran out of batches at step 5 while ranks 0, 2 went on"),
        ("disagree", "rank 0 called evaluate() at step 4; ranks 1-2 called train_step() at step 4"),
    ],
)
def test_a_mistake_ends_in_a_diagnosis(mistake, message, tmp_path):
    job = Job(tmp_path, "misuse.py", mistake, ranks=3, flags=["--hang-timeout", 3]).wait(status=1)
    assert message in job.console.splitlines()[-1], job.console
    assert len(job.report()["incidents"]) <= (mistake == "set-up"), "only an exception is tried again"


def test_namesake_steps_timeouts_and_the_debug_trace(oracle, tmp_path):
    plan = [fault("forward", 1, 8), fault("forward", 2, 11)]
    env = {"SAMESTEP_LOG_LEVEL": "debug"}
    job = Job(tmp_path, "namesakes.py", ranks=3, flags=["--spares", 1], plan=plan, env=env).wait()
    job.assert_same_as(oracle("namesakes.py", ranks=3)).assert_lossless()
    assert len(list(tmp_path.glob("timed-out-*"))) == 2
    assert re.search(r"\[rank 0 pid \d+\].*HALTED -> RECONNECTING", job.console)
    assert re.search(r"\[rank 1 pid \d+\].*AWAITING_PLAN -> RESTORING", job.console)
    assert re.search(r"samestep._coordinator.*JOINING", job.console, re.IGNORECASE)
