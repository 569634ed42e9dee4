"""The coordinator's node dies in a job whose nodes share no directory."""

import time

from samestep._coordinator.core.election import RENEW_S
from tests.clusters.etcd import PASSWORD, Etcd
from tests.harness import fault, wait_until
from tests.hosts import Cluster, Network, placement

TRAIN = "train_layout.py"
EPOCHS = 7


def has_stopped_growing(etcd):
    before = etcd.revision()
    time.sleep(4 * RENEW_S)
    return etcd.revision() == before


def test_etcd_elects_another_and_training_waits_for_neither(oracle, tmp_path):
    network = Network("abcd")
    etcd = Etcd(tmp_path / "etcd", network.address("switch"), has_tls=True, has_users=True)
    members = f"{network.endpoint('switch', 1)},{etcd.endpoints}"  # the first is down
    flags = ["--rdzv-backend", "etcd", "--rdzv-endpoint", members, "--rdzv-conf", etcd.conf]
    options = {"nodes": 2, "flags": flags, "gate": 3, "shared": False, "env": {"SAMESTEP_ETCD_PASSWORD": PASSWORD}}
    with network, etcd, Cluster(tmp_path, network, "count.py", **options) as job:
        job.start("a")
        wait_until(job.run.contact, "a first coordinator")
        job.start(*"bc")
        before = job.await_step(3, spares=1)
        job.hold(5)
        job.cut_power("a")
        job.run = job.run_of("c")
        after = job.await_incident(before)
        assert sorted(placement(after)) == ["b", "c"]
        job.start("d")  # finds the job through etcd alone
        job.hold(7, spares=1)
        wait_until(lambda: has_stopped_growing(etcd), "renewals that add no history")
        etcd.kill(0)
        wait_until(lambda: "no node is replaced" in job.console, "the warning")
        job.set_gate(None)
        job.wait()
    assert job.final() == oracle("count.py", ranks=2).final()


def test_with_no_election_the_survivors_save_the_step_and_stop(oracle, tmp_path):
    network = Network("abcd")
    plan = [fault("update", 0, 9, "stick")]
    with network, Cluster(tmp_path, network, TRAIN, "fsdp", EPOCHS, plan=plan, shared=False) as job:
        # The domains change who holds each backup, and the survivors have no job record to tell them.
        job.agents = {host: job.launch(host, "--node-domain", rack) for host, rack in zip("abcd", "xxyy", strict=True)}
        wait_until((tmp_path / "fired-0").exists, "the moment")
        job.cut_power("a")
        job.wait(status=75)
        assert job.console.count("no other can take over; give all nodes one --run-dir") == 3
        assert [path.name for path in tmp_path.glob("run-*/checkpoints/step-*")] == ["step-000000010"]
        job.start(*"abcd")  # only b has the checkpoint
        job.wait()
    assert "resumed from the checkpoint of step 10" in job.console
    job.assert_same_as(oracle(TRAIN, "fsdp", EPOCHS))
