"""State that lies inside data sets, collators, loader workers and the wrappers of loaders."""

from tests.harness import Job, fault


def test_hidden_state_of_the_data_is_carried(oracle, tmp_path):
    plan = [fault("loading", 0, 6)]
    for first in range(0, 48, 12):
        plan += [fault("epoch head", 1, first + 4), fault("forward", 0, first + 10)]
    job = Job(tmp_path, "train_hidden_data.py", ranks=2, flags=["--spares", 1], plan=plan).wait()
    job.assert_same_as(oracle("train_hidden_data.py", ranks=2)).assert_lossless()
    assert "warning" not in job.console


def test_iterators_that_a_step_advances_are_carried(oracle, tmp_path):
    # Each of them begins a new pass in every third step.
    plan = [fault("forward", 1, 0), fault("forward", 0, 9), fault("tail", 1, 12), fault("forward", 1, 13)]
    plan += [fault("epoch head", 0, 16), fault("forward", 1, 21)]
    job = Job(tmp_path, "train_drawing.py", ranks=2, flags=["--spares", 1], plan=plan).wait()
    job.assert_same_as(oracle("train_drawing.py", ranks=2)).assert_lossless()
    assert "warning" not in job.console
