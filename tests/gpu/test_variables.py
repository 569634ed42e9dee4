"""The script's own variables, where they are on the GPU."""

from tests.gpu import machine
from tests.harness import Job, fault


def test_a_prefetched_batch_is_carried_and_another_argument_is_noticed(oracle, tmp_path):
    options = {"ranks": 2, "env": machine.environment(gpus=3)}
    plan = [fault("backward", 1, 5), fault("update", 0, 8), fault("between", 1, 11), fault("backward", 1, 15)]
    job = Job(tmp_path, "train_prefetching.py", flags=["--spares", 1], plan=plan, **options).wait()
    job.assert_same_as(oracle("train_prefetching.py", **options))
    assert [incident["recovery"] for incident in job.report()["incidents"]] == ["live"] * len(plan)
    said = [" ".join(incident["inexact"]) for incident in job.report()["incidents"]]
    assert said[:3] == [""] * 3 and "got other arguments" in said[3], job.console
