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


def test_the_pause_does_not_grow_with_the_position_in_the_data(oracle, tmp_path):
    plan = [fault("forward", 1, 30), fault("forward", 1, 65, "move"), fault("forward", 1, 110)]
    plan += [fault("forward", 1, 155, "stop job")]
    job = Job(tmp_path, "train_far_data.py", ranks=2, flags=["--spares", 1], plan=plan).wait(status=1)
    assert "the DataLoader over `Stateless` is read again from the start of its pass" in job.console
    loaded = [len((tmp_path / f"first-{pid}").read_text()) for pid in job.pids(1)[1:]]
    assert len(loaded) == 3 and max(loaded) <= 6, loaded
    resumed = Job(tmp_path, "train_far_data.py", ranks=2, plan=plan).wait()
    resumed.assert_same_as(oracle("train_far_data.py", ranks=2)).assert_lossless(["live", "disk"])
    assert "replaying the earlier data of rank" in resumed.console and "has no state_dict()" in resumed.console
