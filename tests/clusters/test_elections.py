"""The coordinator's node dies in a job whose nodes share no directory."""

import shutil
import subprocess
from contextlib import contextmanager

from tests.harness import fault, wait_until
from tests.hosts import Cluster, Network, need, placement

TRAIN = "train_layout.py"
EPOCHS = 7


@contextmanager
def etcd(network, folder):
    need(shutil.which("etcd"), "this needs etcd")
    url = f"http://{network.endpoint('switch', 2379)}"
    command = ["etcd", "--data-dir", folder / "etcd", "--listen-client-urls", url, "--advertise-client-urls", url]
    with open(folder / "etcd.log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_etcd_elects_another_and_training_waits_for_neither(oracle, tmp_path):
    network = Network("abcd")
    flags = ["--rdzv-backend", "etcd", "--rdzv-endpoint", network.endpoint("switch", 2379)]
    cluster = Cluster(tmp_path, network, "count.py", nodes=2, flags=flags, gate=3, shared=False)
    with network, etcd(network, tmp_path) as server, cluster as job:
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
        server.kill()
        wait_until(lambda: "no node is replaced" in job.console, "the warning")
        job.set_gate(None)
        job.wait()
    assert job.final() == oracle("count.py", ranks=2).final()


def test_with_no_election_the_survivors_save_the_step_and_stop(oracle, tmp_path):
    network = Network("abcd")
    plan = [fault("update", 0, 9, "stick")]
    with network, Cluster(tmp_path, network, TRAIN, "fsdp", EPOCHS, plan=plan, shared=False) as job:
        job.start(*"abcd")
        wait_until((tmp_path / "fired-0").exists, "the moment")
        job.cut_power("a")
        job.wait(status=75)
        assert job.console.count("no other can take over; give all nodes one --run-dir") == 3
        assert [path.name for path in tmp_path.glob("run-*/checkpoints/step-*")] == ["step-000000010"]
        job.start(*"abcd")  # only b has the checkpoint
        job.wait()
    assert "resumed from the checkpoint of step 10" in job.console
    job.assert_same_as(oracle(TRAIN, "fsdp", EPOCHS))
