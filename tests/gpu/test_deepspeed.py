"""DeepSpeed with a GPU for every rank. Neither Lightning's nor Hugging Face's trainer runs it on several CPUs."""

import pytest

from tests.e2e.test_deepspeed import check_every_moment, check_trainer
from tests.gpu import machine
from tests.harness import fault

pytestmark = pytest.mark.simulator


def environment():
    return machine.environment(gpus=3) | {"DS_ACCELERATOR": "cuda"}


@pytest.mark.parametrize("layout", ["2:bf16:overlap", "3:fp16:micro"])
def test_every_moment_ends_with_the_same_bits(layout, oracle, tmp_path):
    job, _ = check_every_moment(layout, oracle, tmp_path, environment())
    machine.assert_each_rank_kept_to_its_gpu(job)


@pytest.mark.parametrize("stage", [2, 3])
def test_lightning_needs_no_change(stage, oracle, tmp_path):
    plan = [
        fault("accumulating", 1, 0),
        fault("forward", 0, 3),
        fault("saving", 1, 5),
        fault("backward", 1, 7),
        fault("update", 0, 9),
        fault("forward", 0, 11, "freeze"),
        fault("evaluation", 1, 13),
        fault("loop head", 1, 16, "move"),
        fault("end", 0),
    ]
    check_trainer(["train_lightning.py", "zero", stage], plan, oracle, tmp_path, environment())


@pytest.mark.parametrize("stage", [2, 3])
def test_hugging_face_needs_no_change(stage, oracle, tmp_path):
    plan = [
        fault("accumulating", 1, 0),
        fault("forward", 0, 3),
        fault("evaluation", 1, 5),
        fault("in backward", 0, 6),
        fault("saving", 0, 10),
        fault("in update", 1, 14),
        fault("loop head", 1, 16, "move"),
        fault("forward", 1, 18, "freeze"),
        fault("update", 0, 21),
        fault("end", 0),  # after it has loaded the best checkpoint
    ]
    check_trainer(["train_hf.py", "zero", stage], plan, oracle, tmp_path, environment())
