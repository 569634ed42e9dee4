"""State that lies inside data sets, collators, loader workers and the wrappers of loaders."""

from tests.harness import Job, fault


def test_hidden_state_of_the_data_is_carried(oracle, tmp_path):
    plan = [fault("loading", 0, 6)]
    for first in range(0, 48, 12):
        plan += [fault("epoch head", 1, first + 4), fault("forward", 0, first + 10)]
    job = Job(tmp_path, "train_hidden_data.py", ranks=2, flags=["--spares", 1], plan=plan).wait()
    job.assert_same_as(oracle("train_hidden_data.py", ranks=2)).assert_lossless()
    assert "warning" not in job.console
