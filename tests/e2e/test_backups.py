"""Backups of state with no replica: cut off half way, taken only now and then, and sent over a slow link."""

from tests.harness import Job, fault
from tests.hosts import Cluster, Loopback, Network

TRAIN = "train_layout.py"
EPOCHS = 7  # of four steps


def test_a_backup_that_is_cut_off_half_way_loses_nothing(oracle, tmp_path):
    plan = [
        fault("overwriting", 0, 6),
        fault("sending gradients", 1, 9),
        fault("overwriting", 1, 13, "kill node"),
        fault("overwriting", 0, 17, **{"with": 1}),
        fault("sending gradients", 0, 21, "kill node"),
    ]
    options = {"nodes": 2, "plan": plan, "env": {"CHUNK_BYTES": "8192"}}
    with Cluster(tmp_path, Loopback("abcd"), TRAIN, "fsdp", EPOCHS, **options) as job:
        job.start(*"abcd")
        job.outlive_a_node().outlive_a_node().wait()
    incidents = job.assert_same_as(oracle(TRAIN, "fsdp", EPOCHS, ranks=2)).assert_lossless(["live", "memory"])
    assert [incident["recovery"] for incident in incidents] == ["live", "live", "live", "memory", "live"]


def test_with_rare_backups_a_failure_redoes_a_few_steps_and_a_move_none(oracle, tmp_path):
    plan = [
        fault("backward", 1, 8),
        fault("loop head", 0, 12, "move"),
        fault("update", 1, 17, "kill node"),
        fault("tail", 0, 25),
    ]
    options = {"nodes": 2, "plan": plan, "flags": ["--backup-every", 4, "--spares", 1]}
    with Cluster(tmp_path, Loopback("abc"), TRAIN, "fsdp", EPOCHS, **options) as job:
        job.start(*"abc")
        job.outlive_a_node().wait()
    incidents = job.assert_same_as(oracle(TRAIN, "fsdp", EPOCHS, ranks=2)).report()["incidents"]
    assert [incident["steps_lost"] for incident in incidents if incident["kind"] == "planned"] == [0]
    lost = [incident["steps_lost"] for incident in incidents if incident["kind"] == "unplanned"]
    assert len(lost) == 3 and 0 < max(lost) <= 4 and sum(lost) == job.report()["steps_lost"], job.console


def test_with_no_backups_a_move_loses_nothing_and_a_failure_starts_the_script_again(oracle, tmp_path):
    plan = [fault("loop head", 0, 5, "move"), fault("backward", 1, 10)]
    flags = ["--backup-every", "off", "--spares", 1, "--max-restarts", 1]
    job = Job(tmp_path, TRAIN, "fsdp", EPOCHS, ranks=2, plan=plan, flags=flags).wait()
    incidents = job.assert_same_as(oracle(TRAIN, "fsdp", EPOCHS, ranks=2)).report()["incidents"]
    assert [(incident["kind"], incident["steps_lost"]) for incident in incidents] == [("planned", 0), ("unplanned", 10)]
    assert "not protected: some state has no replica, and --backup-every is off" in job.console


def test_a_slow_backup_is_no_hang_and_its_cost_is_told_once(oracle, tmp_path):
    """One chunk takes longer than --hang-timeout."""
    command = "train_large.py", "trained", 2, 8
    with Network("ab") as network, Cluster(tmp_path, network, *command, nodes=2, flags=["--hang-timeout", 3]) as job:
        network.throttle("b", 4, outbound=True)
        job.start(*"ab")
        job.wait()
    assert job.assert_same_as(oracle(*command, ranks=2)).assert_lossless() == []
    (warning,) = [notice for notice in job.notices() if "backups slow the job by" in notice]
    assert "replicas" in warning and "--backup-every" in warning
