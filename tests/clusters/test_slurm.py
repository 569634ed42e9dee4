"""Jobs under a real Slurm."""

import shlex

import pytest

from tests.clusters.slurm import EXAMPLES, Batch, Slurm
from tests.harness import SAMESTEP, SCRIPTS, wait_until
from tests.hosts import placement

TRAIN = ("train_layout.py", "fsdp", 14)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm"), "abcde") as cluster:
        yield cluster


def test_a_preemption_and_a_time_limit_save_the_step_for_the_requeued_job(cluster, oracle, tmp_path):
    with Batch(tmp_path, cluster, *TRAIN, nodes=3, gate=8) as job:
        main = job.submit("--nodes=4", "--time=60", EXAMPLES / "train.sbatch", *job.command)
        job.use_run(f"slurm-{main}")
        job.await_start(8, spares=1)

        def go_on():
            wait_until(lambda: not job.is_alive(), "the job's end")
            assert job.endings()[-1].step == job.run.checkpoint_step() >= 8
            cluster.await_state(main, "PENDING")
            job.runs += 1
            cluster.call("scontrol", "update", f"JobId={main}", "TimeLimit=60")
            job.await_notice("resumed from the checkpoint", job.runs - 1)

        job.get_going()
        urgent = cluster.submit("--partition=urgent", "--nodes=5", "--wrap=true")
        go_on()
        assert cluster.field(urgent, "State") == "COMPLETED"

        job.hold(32)
        cluster.call("scontrol", "update", f"JobId={main}", "TimeLimit=3")  # its warning is due
        go_on()
        job.finish()
        cluster.await_state(main, "COMPLETED")
    incidents = job.assert_same_as(oracle(*TRAIN, ranks=3)).assert_lossless(["disk"])
    assert [incident["cause"] for incident in incidents] == ["stopped by SIGTERM"] * 2


def test_a_job_outlives_a_drain_and_its_batch_host(cluster, oracle, tmp_path):
    other_work = cluster.submit("--partition=low", "--nodelist=e", "--wrap=sleep 3600")
    cluster.await_state(other_work, "RUNNING")
    with Batch(tmp_path, cluster, *TRAIN, nodes=3, gate=4) as job:
        job.command.insert(0, SCRIPTS / "talk_at_the_end.py")
        srun = "srun --no-kill --kill-on-bad-exit=0 samestep run --nnodes 3 " + shlex.join(map(str, job.command))
        main = job.submit("--nodelist=a,b,c,d", "--nodes=4", "--no-kill", f"--wrap={srun}")
        job.use_run(f"slurm-{main}.0")
        before = job.await_start(4, spares=1)
        assert {*placement(before), before.spares[0].node} == set("abcd")
        assert placement(before)[0] == cluster.field(main, "BatchHost") == "a"

        gate = job.get_going()
        drained = placement(before)[1]
        cluster.call("scontrol", "update", f"NodeName={drained}", "State=DRAIN", "Reason=a test")
        before = job.await_incident(before)
        assert drained not in placement(before) and not before.spares

        job.submit(
            "--partition=urgent",
            "--nodelist=e",
            EXAMPLES / "lend.sbatch",
            "--run-dir",
            job.run.path,
            "--nnodes=3",
            *job.command,
        )
        before = job.await_step(gate, spares=1)
        assert cluster.field(other_work, "State") == "PREEMPTED"

        cluster.kill("controller")
        wait_until(lambda: "Unable to contact slurm controller" in job.console, "the warning")
        job.hold(gate + 4)
        cluster.start_controller()
        assert (job.run.path / "logs/a.err").read_text().count("warning") == 1

        gate = job.get_going()
        cluster.cut_power("a")
        before = job.await_incident(before)
        assert placement(before)[0] == "e"
        wait_until(lambda: "a" in cluster.nodes("down"), "Slurm to notice", every_s=0.3)

        cluster.call("scontrol", "update", f"NodeName={drained}", "State=RESUME")
        assert job.hold(gate, spares=1).spares[0].node == drained
        job.finish()
        cluster.await_state(job.ids[1], "COMPLETED")
        assert cluster.field(main, "State") in ("COMPLETING", "CANCELLED")
        assert "now on e" in (job.run.path / "logs" / f"{before.coordinator}.err").read_text()
        assert (job.run.path / "logs" / f"{placement(before)[2]}.out").read_text().endswith("\nthe end\n")
    incidents = job.assert_same_as(oracle(*TRAIN, ranks=3)).assert_lossless()
    assert [(incident["kind"], incident["ranks"]) for incident in incidents] == [("planned", [1]), ("unplanned", [0])]


def test_bad_nodes_are_drained_up_to_the_limit_by_those_who_may(cluster, tmp_path):
    (tmp_path / "kernel.log").touch()

    def start_monitor(host, *prefix):
        variables = [f"SLURMD_NODENAME={host}", "SAMESTEP_MAX_DRAINS=1"]
        flags = ["--kernel-log", tmp_path / "kernel.log", "--sysfs", tmp_path]
        cluster.start(f"monitor-{host}", "env", *variables, *prefix, *SAMESTEP, "monitor", *flags)

    def said(text, hosts):
        return sum((cluster.folder / f"monitor-{host}.log").read_text().count(text) for host in hosts)

    start_monitor("b")
    start_monitor("c")
    # An ordinary user, who can still read this checkout.
    rights = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    start_monitor("d", "SAMESTEP_MAX_DRAINS=3", "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *rights)
    wait_until(lambda: said("watching node", "bcd") == 3, "the monitors")
    (tmp_path / "kernel.log").write_text("NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n")
    wait_until(lambda: said("taken out of service", "bc") and said("allows only 1", "bc"), "a drain, and none more")
    wait_until(lambda: said("only Slurm's administrators may", "d"), "the warning")
    [drained] = wait_until(lambda: len(now := cluster.nodes("drain")) == 1 and now, "a drain too many to be undone")
    reason = cluster.call("sinfo", "-h", f"--nodes={drained}", "-o%E")
    assert drained in "bc" and reason.startswith("samestep: ") and "Xid 79" in reason
