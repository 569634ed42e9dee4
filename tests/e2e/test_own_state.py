"""State that optimizers, modules and comm hooks keep in places of their own, and steps that are one micro-batch."""

import pytest

from tests.harness import Job, fault


def run_both(oracle, out, plan, *command, ranks=2):
    job = Job(out, *command, ranks=ranks, flags=["--spares", 1], plan=plan).wait()
    job.assert_same_as(oracle(*command, ranks=ranks)).assert_lossless()
    assert "samestep: warning" not in job.console, job.console


@pytest.mark.parametrize("kind", ["own", pytest.param("sharded", marks=pytest.mark.thorough), "parting"])
def test_optimizers_modules_and_hooks_keep_their_own_state(kind, oracle, tmp_path):
    # PowerSGD begins in step 4. Local SGD parts the ranks in step 5, and Lookahead makes slow weights in step 2.
    plan = [fault("backward", 1, 1), fault("update", 0, 4), fault("tail", 1, 5), fault("forward", 1, 6)]
    plan += [fault("update", 0, 7), fault("between", 0, 9), fault("backward", 1, 11)]
    plan += [fault("inner update", 1, 8)] * (kind != "parting")
    run_both(oracle, tmp_path, plan, "train_optimizers.py", kind, 13)


@pytest.mark.parametrize(
    ("kind", "size", "count", "steps"),
    [
        ("accelerate", 3, 8, [1, 2, 3, 4, 6, 7, 8, 10, 13]),  # an epoch ends within an accumulation
        ("ddp", 18, 56, [17, 18, 19, 34, 35, 36]),  # the first update comes after all other first steps
        pytest.param("fsdp", 3, 15, [1, 5, 6, 7, 8, 10], marks=pytest.mark.thorough),
    ],
    ids=["accelerate", "ddp", "fsdp"],
)
def test_a_step_may_be_one_micro_batch(kind, size, count, steps, oracle, tmp_path):
    moments = ["backward", "tail", "forward", "between"]
    plan = [fault(moments[turn % 4], turn % 3, step) for turn, step in enumerate(steps)]
    # Three ranks: with two, the order of a sum can't show.
    run_both(oracle, tmp_path, plan, "train_micro_batches.py", kind, size, count, ranks=3)


@pytest.mark.parametrize("trainer", ["lightning", "hugging face"])
def test_what_hangs_on_a_trainer_is_carried(trainer, oracle, tmp_path):
    # An epoch has four steps. A teacher, an average or a scheduler is made after step 5, and another after 7 or 11.
    plan = [fault("loop head", 1, 6), fault("forward", 0, 8), fault("update", 1, 11), fault("forward", 0, 17)]
    plan += [fault("forward", 1, 22)] * (trainer == "lightning")  # in the extra epoch that SWA adds for batch norms
    run_both(oracle, tmp_path, plan, "train_belongings.py", trainer)
