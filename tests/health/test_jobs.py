"""Signs of trouble in running jobs, which no one asks to move anything."""

import json
import subprocess

from samestep._protocol.events import VerdictLogged
from tests.harness import SAMESTEP, Job, fault
from tests.health.hardware import Hardware, address, put
from tests.hosts import Cluster, Loopback, placement

TRAIN = "train_ailing.py"
ENDLESS = 10**6
STEPS = 40


def verdicts(job):
    return [event for event in job.run.events() if isinstance(event, VerdictLogged)]


def await_incidents(job, count):
    return job.await_status(lambda now: now.state == "running" and now.incidents >= count, f"incident {count}")


def finish(job):
    """Returns how many steps it did."""
    job.set_gate(0)
    last = job.status().step + 50
    put(job.out / "last-step", last)
    job.set_gate(None)
    job.wait()
    return last + 1


def test_each_sign_on_a_gpu_and_a_slow_worker_lead_to_one_planned_move(oracle, tmp_path):
    # Four GPUs to start on, one for each move, and one that is hot while it is free.
    node = Hardware(tmp_path / "node", gpus=10, settings="[limits]\nsustained_s = 0.5\n[job]\nslow_for_s = 2")
    node.log_xid(0, 79)  # before the job
    node.set_gpu(0, corrected=50_000)
    flags = ["--spares", 1, "--health", node.config]
    variables = {**node.variables, "WORK_S": "0.08"}
    with Job(tmp_path, TRAIN, ENDLESS, flags=flags, env=variables) as job:
        job.await_step(3, spares=1)
        node.set_gpu(1, corrected=150)
        await_incidents(job, 1)
        node.set_gpu(5, temperature=93)  # a free GPU, which the next move must pass over
        node.set_gpu(2, temperature=91)
        await_incidents(job, 2)
        node.log_xid(20, 79)  # another job's GPU
        node.log_xid(3, 999)
        node.send_xid(3, 48)  # as a job that can't read the kernel log gets it
        status = await_incidents(job, 3)
        put(tmp_path / "slow.json", json.dumps({f"pid {status.ranks[1].pid}": 1.3, "rank 2": 1.5}))
        await_incidents(job, 5)
        job.await_status(lambda _: any("after its move" in v.reason for v in verdicts(job)), "the end of rank 2's case")
        steps = finish(job)
    incidents = job.assert_same_as(oracle(TRAIN, steps)).assert_lossless()
    assert {incident["kind"] for incident in incidents} == {"planned"}
    assert [incident["ranks"] for incident in incidents] in ([[1], [2], [3], [1], [2]], [[1], [2], [3], [2], [1]])
    causes = ["150 corrected ECC errors", f"{address(2)} is at 91 C", "Xid 48", "works", "works"]
    assert all(cause in incident["cause"] for cause, incident in zip(causes, incidents, strict=True)), incidents
    found = verdicts(job)
    assert all(verdict.evidence for verdict in found)
    assert not [verdict for verdict in found if address(0) in verdict.subject]
    assert any("Xid 999 (unknown" in verdict.reason for verdict in found)
    assert [v.subject for v in found if v.sign == "straggler" and v.action == "ignore"] == ["rank 2"]


def test_a_flapping_port_moves_its_node_once_a_sound_spare_is_ready(oracle, tmp_path):
    check = "[[check]]\nname = 'disk'\ncommand = ['test', '!', '-e', '{}']\naction = 'leave'\nevery_s = 0.1"
    nodes = {name: Hardware(tmp_path / name, settings=check.format(tmp_path / f"{name}-broken")) for name in "abc"}
    (tmp_path / "c-broken").touch()
    with Cluster(tmp_path, Loopback("abc"), TRAIN, STEPS, nodes=2, workers=2, gate=5) as job:
        job.agents = {name: job.launch(name, "--health", nodes[name].config) for name in "ab"}
        job.await_step(0)
        job.agents["c"] = job.launch("c", "--health", nodes["c"].config)
        job.await_status(lambda now: now.step == 5 and len(now.spares) == 2, "the spares")
        nodes["b"].set_port("counters/link_downed", 203)
        job.await_notice("'link flaps': there is no healthy spare")
        assert not any(spare.ready for spare in job.status().spares)
        (tmp_path / "c-broken").unlink()
        assert placement(await_incidents(job, 1)) == list("aacc")
        job.set_gate(None)
        job.wait()
    (incident,) = job.assert_same_as(oracle(TRAIN, STEPS)).assert_lossless()
    assert (incident["kind"], incident["cause"]) == ("planned", "moved off node b (mlx5_0/1 has had 3 link flaps)")
    assert [(v.node, v.action, v.subject) for v in verdicts(job)] == [("c", "leave", "disk"), ("b", "move", "mlx5_0/1")]


def test_a_job_moves_for_a_warning_that_only_its_nodes_monitor_can_see(oracle, tmp_path):
    shared = f"verdict_file = '{tmp_path}/run-of-the-node/verdicts.json'"
    seen_by_job = Hardware(tmp_path / "job", gpus=3, settings=shared)
    seen_by_monitor = Hardware(tmp_path / "monitor", settings=shared)
    command = [*SAMESTEP, "monitor", "--publish", "--health", seen_by_monitor.config]
    options = {"flags": ["--spares", 1, "--health", seen_by_job.config], "env": seen_by_job.variables, "gate": 3}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as monitor:
        try:
            assert "watching node" in monitor.stderr.readline()
            with Job(tmp_path, "count.py", ranks=2, **options) as job:
                job.await_step(3, spares=1)
                seen_by_monitor.log_xid(1, 63)
                await_incidents(job, 1)
                job.set_gate(None)
                job.wait()
        finally:
            monitor.terminate()
    assert job.final() == oracle("count.py", ranks=2).final()
    (incident,) = job.assert_lossless()
    assert (incident["kind"], incident["ranks"]) == ("planned", [1]) and "Xid 63" in incident["cause"]
    assert [(verdict.action, verdict.sign) for verdict in verdicts(job)] == [("move", "Xid 63")]


def test_a_flipped_bit_is_repaired_from_the_majority_and_never_copied(oracle, tmp_path):
    plan = [
        fault("loop head", 1, 8, "flip a weight"),  # calls 8 and 16 compare everything
        fault("loop head", 2, 16, "flip a moment"),
        fault("loop head", 0, 21, "flip a weight"),  # one of three replicas, from which rank 3 is about to be replaced
        fault("forward", 3, 21),
    ]
    job = Job(tmp_path, TRAIN, STEPS, plan=plan, flags=["--spares", 1]).wait()
    incidents = job.assert_same_as(oracle(TRAIN, STEPS)).report()["incidents"]
    assert [(i["ranks"], i["step"], i["recovery"]) for i in incidents] == [
        ([1], 8, "live"),
        ([2], 16, "live"),
        ([0, 3], 21, "live"),
    ]
    assert [(v.subject, len(v.evidence)) for v in verdicts(job)] == [("rank 1", 3), ("rank 2", 3), ("rank 0", 3)]
    assert [len(job.pids(rank)) for rank in range(4)] == [1, 1, 1, 2]


def test_a_flip_at_any_step_is_found_and_with_two_replicas_left_the_job_stops(tmp_path):
    plan = [
        fault("loop head", 1, 33, "flip a moment"),
        fault("loop head", 0, 70, "flip a weight"),
        fault("forward", 2, 70),
    ]
    job = Job(tmp_path, TRAIN, 100, ranks=3, plan=plan).wait(status=1)
    (repaired,) = job.report()["incidents"]
    assert repaired["ranks"] == [1] and 33 <= repaired["step"] <= 64
    assert bool(repaired["inexact"]) or repaired["step"] <= 34
    assert "should hold the same weights, but don't" in job.console
    assert job.run.checkpoint_step() is None, "state in doubt was saved"
