"""Scripts that keep changing state in random places. SCRIPT_SEEDS asks for more of them."""

import os
import random

import pytest

from tests import places
from tests.harness import SCRIPTS, Job, fault

MOMENTS = ["loop head", "forward", "update", "between"]
CARRIED = [name for name, value in places.VALUES.items() if value.is_carried]
SEEDS = range(int(os.environ.get("SCRIPT_SEEDS", 2)))


def run_both(tmp_path, source, plan):
    (tmp_path / "train.py").write_text(source)
    options = {"ranks": 2, "env": {"PYTHONPATH": str(SCRIPTS)}}
    plain = Job(tmp_path / "plain", tmp_path / "train.py", plain=True, **options).wait()
    return Job(tmp_path / "ours", tmp_path / "train.py", flags=["--spares", 1], plan=plan, **options).wait(), plain


@pytest.mark.parametrize("seed", SEEDS)
def test_every_kind_of_value_in_random_places_ends_with_the_same_bits(seed, tmp_path):
    chance = random.Random(seed)
    is_while_loop = seed % 2
    steps = 90 if is_while_loop else 30  # a while loop's log is shortened after 64 calls
    struck = [1, 10, *chance.sample(range(11, 29), 3), *(range(70, 86, 4) if is_while_loop else [29])]
    plan = [fault(MOMENTS[(index + seed) % 4], chance.randrange(2), step) for index, step in enumerate(struck)]
    source = places.training_script(places.draw(seed, len(CARRIED), CARRIED), is_while_loop, steps)
    job, plain = run_both(tmp_path, source, plan)
    assert len(job.assert_same_as(plain).assert_lossless()) == len(plan)
    assert "warning" not in job.console


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_what_can_not_be_carried_is_named_and_the_result_called_inexact(seed, tmp_path):
    pieces = places.draw(seed, 4, [name for name in places.VALUES if name not in CARRIED])
    job, plain = run_both(tmp_path, places.training_script(pieces, False, 20), [fault("forward", 1, 13)])
    assert job.final() != plain.final()
    (incident,) = job.report()["incidents"]
    said = " ".join(incident["inexact"])
    assert [piece for piece in pieces if piece.name not in said] == [], job.console
    assert "inexact" in job.console.splitlines()[-1]


def test_large_variables_outlive_their_loop_and_a_stop(oracle, tmp_path):
    plan = [fault("tail", 1, 6), fault("backward", 0, 8, "stop job"), fault("loop end", 1), fault("evaluation", 0, 1)]
    job = Job(tmp_path, "train_best.py", ranks=2, flags=["--spares", 1], plan=plan).wait(status=1)
    job = Job(tmp_path, "train_best.py", ranks=2, flags=["--spares", 1], plan=plan).wait()
    job.assert_same_as(oracle("train_best.py", ranks=2))
    assert "resumed from the checkpoint of step" in job.console and job.report()["steps_lost"] == 0
    said = [text for incident in job.report()["incidents"] for text in incident["inexact"]]
    assert len(said) == 1 and "reads `outputs` after its update" in said[0], job.console


def test_a_replacement_with_other_data_is_found_out_wherever_the_kill_fell(tmp_path):
    plan = [*(fault("backward", 1, step) for step in (3, 7, 11, 15, 18)), fault("loop head", 1, 22)]
    job = Job(tmp_path, "unseen_data.py", ranks=2, flags=["--spares", 1], plan=plan).wait()
    said = [" ".join(incident["inexact"]) for incident in job.report()["incidents"]]
    assert ["got other arguments" in text for text in said[:4]] == [True] * 4, job.console
    assert ["gave another item" in text for text in said[4:]] == [True] * 2, job.console
