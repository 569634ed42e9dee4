"""Jobs under a real Slurm."""

import shlex
from contextlib import suppress

import psutil
import pytest

from tests.clusters.slurm import EXAMPLES, Batch, Slurm, stand_in_for_pyxis
from tests.harness import SAMESTEP, SCRIPTS, wait_until
from tests.hosts import placement

TRAIN = ("train_layout.py", "fsdp", 14)
RACKS = {"rack1": "a", "rack2": "bc", "rack3": "de"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm"), RACKS) as cluster:
        yield cluster


def kill_agents(cluster, *hosts):
    """Their nodes stay up, so srun hears that the tasks were killed."""
    agents = []
    for pid in [pid for host in hosts for pid in cluster.network.pids(host)]:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if process.parent().name() == "slurmstepd" and "run" in process.cmdline():
                agents.append(process)
    assert len(agents) == len(hosts)
    for agent in agents:
        agent.kill()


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


def test_a_job_in_containers_loses_a_rack_and_is_requeued_after_status_75(cluster, oracle, tmp_path):
    train = ("train_layout.py", "fsdp", 7)
    # Only the first run is impatient, since --spare-timeout must cover the start of the workers in a resume.
    impatience = '\n[[ $SLURM_RESTART_COUNT ]] || set -- --spare-timeout=2 --rdzv-conf=join_timeout=400 "$@"\n\n'
    script = tmp_path / "train.sbatch"
    script.write_text((EXAMPLES / "train.sbatch").read_text().replace("\n\n", impatience, 1))
    with Batch(tmp_path, cluster, *train, nodes=4, gate=6) as job:
        job.variables |= {"PATH": stand_in_for_pyxis(tmp_path), "SAMESTEP_IMAGE": "ours", "SAMESTEP_MOUNTS": "/a:/b"}
        main = job.submit("--nodes=5", "--time=60", script, *job.command)
        job.use_run(f"slurm-{main}")
        before = job.await_start(6, spares=1)
        working = [set(hosts) & set(placement(before)) for hosts in RACKS.values()]
        assert "the nodes are in 3 domains" in job.notices()
        assert (tmp_path / "container-options").read_text().split() == [
            "--container-image=ours",
            f"--container-mounts={tmp_path}:{tmp_path},{job.run.path}:{job.run.path},/a:/b",
            f"--container-workdir={tmp_path}",
        ]

        spare = before.spares[0].node
        cluster.call("scontrol", "update", f"NodeName={spare}", "State=DRAIN", "Reason=a test")
        job.await_notice(f"node {spare} is being drained")
        cluster.call("scontrol", "update", f"NodeName={spare}", "State=RESUME")
        job.await_notice(f"node {spare} is in service again")

        # One spare is too few for a rack of two. The step can be saved only if their backups are outside it.
        kill_agents(cluster, *max(working, key=len))
        wait_until(lambda: not job.is_alive(), "the job's end")
        assert (job.endings()[-1].status, job.run.checkpoint_step()) == (75, 6)
        job.runs += 1
        wait_until(
            lambda: cluster.field(main, "RestartCnt") == "1" or cluster.field(main, "State") == "FAILED",
            "the script's end",
            every_s=0.3,
        )
        assert "Killed" in job.console and cluster.field(main, "RestartCnt") == "1"
        job.await_notice("resumed from the checkpoint")
        job.finish()
        cluster.await_state(main, "COMPLETED")
        assert "sinfo" not in job.console
    job.assert_same_as(oracle(*train)).assert_lossless(["disk"])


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
        assert "now on e" in (job.run.path / "logs" / f"{before.coordinator}.err").read_text()

        # A drained node is better than none.
        cluster.call("scontrol", "update", f"NodeName={drained}", "State=DRAIN", "Reason=a test")
        job.await_notice(f"node {drained} is being drained", 2)
        kill_agents(cluster, placement(before)[2])
        before = job.await_incident(before)
        assert placement(before)[2] == drained
        job.finish()
        cluster.call("scontrol", "update", f"NodeName={drained}", "State=RESUME")
        cluster.await_state(job.ids[1], "COMPLETED")
        assert cluster.field(main, "State") in ("COMPLETING", "CANCELLED")
        assert (job.run.path / "logs" / f"{placement(before)[2]}.out").read_text().endswith("\nthe end\n")
    incidents = job.assert_same_as(oracle(*TRAIN, ranks=3)).assert_lossless()
    assert [incident["kind"] for incident in incidents] == ["planned", "unplanned", "unplanned"]
    assert [incident["ranks"] for incident in incidents] == [[1], [0], [2]]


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
