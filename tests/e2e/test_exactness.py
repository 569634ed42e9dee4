"""Real jobs that lose state, crash again and again, or are busy for long."""

import json

from tests.harness import Job, fault, samestep
from tests.hosts import Cluster, Loopback

TRAIN = "train_forgetful.py"
SPARE = ["--spares", 1]


def last_line(job):
    return job.console.splitlines()[-1]


def test_state_that_is_lost_and_takes_effect_later_is_named_and_blames_no_node(tmp_path):
    late = {"LOST_FROM": "17", "LOST_UNTIL": "18"}
    job = Job(tmp_path, TRAIN, 24, ranks=3, flags=SPARE, plan=[fault("forward", 1, 6)], env=late).wait()
    assert "the result is inexact" in last_line(job) and "before step 6 differ after it" in last_line(job)
    assert job.final()[0] == job.final()[1] == job.final()[2]
    report = job.report()
    (incident,) = report["incidents"]
    assert incident["inexact"] == report["inexact"] != [] and not report["verdicts"]
    assert json.loads(samestep("status", job.run.path, "--json").stdout)["inexact"] == report["inexact"]
    assert "The result is inexact" in samestep("report", job.run.path).stdout


def test_strict_keeps_the_last_exact_step_and_goes_on_from_no_other(oracle, tmp_path):
    flags = [*SPARE, "--strict"]
    variables = {"LOST_FROM": "30"}
    plan = [fault("forward", 1, 6), fault("forward", 1, 13), fault("forward", 1, 26)]
    job = Job(tmp_path / "job", TRAIN, 40, ranks=2, flags=flags, plan=plan, env=variables).wait(status=1)
    assert "The last exact step, 26, is saved" in last_line(job)
    assert (job.run.checkpoints / "step-000000006").exists(), "the first recovery's step was displaced"

    job = Job(tmp_path / "job", TRAIN, 40, ranks=2, flags=["--strict"]).wait()
    assert job.final() == oracle(TRAIN, 40, ranks=2).final()
    assert not job.report()["inexact"] and "inexact" not in job.console


def test_a_replacement_that_keeps_crashing_ends_the_job_with_its_step_saved(tmp_path):
    job = Job(tmp_path, TRAIN, 100, ranks=2, flags=SPARE, plan=[fault("forward", 1, 6)], env={"CRASHES": "1"})
    reason = job.wait(status=1).report()["runs"][0]["reason"]
    assert "rank 1 is in a crash loop" in reason and "SIGSEGV" in reason and "train_forgetful.py" in reason
    assert job.run.checkpoint_step() == job.report()["steps"] > 6


def test_a_busy_rank_is_left_alone_and_a_sleep_or_an_endless_loop_is_not(oracle, tmp_path):
    actions = ["evaluate", "save", "spin", "stick"]
    plan = [fault("loop head", 0, 5 + 2 * index, action) for index, action in enumerate(actions)]
    job = Job(tmp_path, TRAIN, 40, ranks=2, flags=[*SPARE, "--hang-timeout", 2], plan=plan, env={"BUSY_S": "5"}).wait()
    incidents = job.assert_same_as(oracle(TRAIN, 40, ranks=2)).assert_lossless()
    assert [(incident["step"], incident["cause"]) for incident in incidents] == [
        (9, "stuck (between steps)"),
        (11, "stuck (between steps)"),
    ]


def test_strict_keeps_a_sharded_step_on_several_nodes_and_changes_no_bit(oracle, tmp_path):
    flags = ["--strict", "--checkpoint-dir", tmp_path / "checkpoints"]
    options = {"nodes": 2, "flags": flags, "plan": [fault("tail", 1, 5)], "shared": False}
    with Cluster(tmp_path, Loopback("ab"), "train_layout.py", "fsdp", 3, **options) as job:
        job.start("a", "b")
        job.wait()
    job.assert_same_as(oracle("train_layout.py", "fsdp", 3, ranks=2))
    assert [path.name for path in (tmp_path / "checkpoints").glob("step-*")] == ["step-000000006"]
