"""Four hosts and two spares, with real links to cut."""

import signal
import time

import pytest

from tests.harness import samestep, wait_until
from tests.hosts import Cluster, Network, placement

TRAIN = "train_layout.py"
EPOCHS = 60


@pytest.mark.parametrize(("layout", "ipv6"), [("hsdp", False), ("fsdp", True)])
def test_every_fault_of_a_node_or_a_link_ends_with_the_same_bits(layout, ipv6, oracle, tmp_path):
    network = Network("abcdef", paths=2, ipv6=ipv6)
    with network, Cluster(tmp_path, network, TRAIN, layout, EPOCHS, gate=6) as job:
        job.start(*"abcd")
        job.await_step(0)
        job.start(*"ef")
        status = job.await_step(6, spares=2)
        assert (placement(status), status.coordinator) == (list("abcd"), "a")

        # A flap costs a pause, and no worker or spare.
        gate = job.get_going()
        network.link("down", "c")
        time.sleep(2)  # the length of the outage
        network.link("up", "c")
        job.await_notice("c's link was down")
        after = job.await_step(gate, spares=2)
        assert after.ranks == status.ranks

        # Neither does the loss of one of two paths.
        gate = job.get_going()
        idle_bytes = network.sent_bytes("d", 2)
        returns = sum("traffic moves to path 1" in notice for notice in job.notices())
        network.link("down", "b", paths=[1])
        after = job.await_step(gate, spares=2)
        assert network.sent_bytes("d", 2) - idle_bytes > 1 << 20
        network.link("up", "b", paths=[1])
        job.await_notice("traffic moves to path 1", returns + 1)
        idle_bytes = network.sent_bytes("d", 1)
        after = job.hold(gate + 8, spares=2)
        assert network.sent_bytes("d", 1) - idle_bytes > 1 << 20
        assert [rank.pid for rank in after.ranks] == [rank.pid for rank in status.ranks]

        # A power cut on each node in turn. Each comes back as a spare.
        for rank, host in enumerate("abcd"):
            before = job.status()
            gate = job.get_going()
            job.cut_power(host)
            after = job.await_incident(before)
            assert [now.pid == then.pid for now, then in zip(after.ranks, before.ranks, strict=True)] == [
                other != rank for other in range(4)
            ]
            job.start(host)
            job.hold(gate, spares=2)

        # A partition, with the coordinator and a spare on the smaller side, that heals after the replacement.
        before = job.status()
        cut_off = before.coordinator if before.coordinator in placement(before) else placement(before)[0]
        island = {before.coordinator, cut_off, before.spares[0].node}
        island = island if len(island) < 3 else {before.coordinator, cut_off}
        stale = before.ranks[placement(before).index(cut_off)]
        gate = job.get_going()
        network.split(*island)
        job.await_incident(before)
        after = job.hold(gate)
        assert not island & {after.coordinator, *placement(after)}
        network.split()
        after = job.await_step(gate, spares=2)
        wait_until(lambda: stale.pid not in network.pids(cut_off), "the end of the worker that was cut off")

        # A frozen node that comes back.
        before = after
        gate = job.get_going()
        frozen = placement(before)[1]
        network.signal(frozen, signal.SIGSTOP)
        job.await_incident(before)
        network.signal(frozen, signal.SIGCONT)
        before = job.hold(gate, spares=2)

        moved = samestep("migrate", job.run.path, "--node", placement(before)[0])
        assert moved.returncode == 0, moved.stderr
        before = job.hold(gate + 4, spares=2)

        if layout == "hsdp":  # ranks 0 and 1 hold different shards
            job.get_going()
            job.cut_power(*placement(before)[:2])
            job.await_incident(before)
        job.set_gate(None)
        job.wait()
    incidents = job.assert_same_as(oracle(TRAIN, layout, EPOCHS)).assert_lossless()
    assert [(incident["kind"], incident["ranks"]) for incident in incidents if incident["ranks"]] == [
        *[("unplanned", [rank]) for rank in (0, 1, 2, 3, stale.rank, 1)],
        ("planned", [0]),
        *[("unplanned", [0, 1])] * (layout == "hsdp"),
    ]


def test_with_no_spare_a_cut_off_node_is_awaited_and_a_flapping_one_is_left(oracle, tmp_path):
    network = Network("abc")
    with network, Cluster(tmp_path, network, TRAIN, "ddp", 15, nodes=2, workers=2, gate=4) as job:
        job.start(*"ab")
        before = job.await_step(4)
        gate = job.get_going()
        network.link("down", "b")
        job.await_status(lambda now: now.state == "waiting", "the wait for a spare")
        network.link("up", "b")
        assert job.await_step(gate).ranks == before.ranks
        job.start("c")
        job.await_step(gate, spares=2)
        for count in (2, 3):
            assert placement(job.status()) == list("aabb")
            network.link("down", "b")
            time.sleep(2)  # the length of the outage
            network.link("up", "b")
            job.await_notice("b's link was down", count)
        job.await_status(lambda now: placement(now) == list("aacc") and now.state == "running", "the move")
        job.set_gate(None)
        job.wait()
    incidents = job.assert_same_as(oracle(TRAIN, "ddp", 15)).assert_lossless()
    assert [(i["kind"], i["ranks"], i["cause"]) for i in incidents] == [
        ("unplanned", [], "node b (silent)"),
        ("planned", [2, 3], "moved off node b, whose link keeps flapping"),
    ]
    assert incidents[0]["first_cause"]["text"] == "first cause: node b fell silent"


def test_a_broken_link_between_two_workers_is_named_and_one_end_is_replaced(oracle, tmp_path):
    network = Network("abcd")
    with network, Cluster(tmp_path, network, TRAIN, "fsdp", 5, nodes=3, gate=4) as job:
        job.start(*"abc")
        before = job.await_step(4)

        # With no spare, the job waits for the link.
        network.break_link("b", "c", refuses=True)
        job.set_gate(8)
        job.await_notice("the link between nodes b and c is broken (connection refused); waiting")
        assert job.status().condition == "waiting_for_spare"
        network.repair_links()
        job.await_notice("the link between nodes b and c works again")
        assert job.await_step(8).ranks == before.ranks

        job.start("d")
        job.await_step(8, spares=1)
        network.break_link("b", "c", refuses=False)
        assert placement(job.hold(12, spares=1)) == list("abd")

        # Now b is in two broken links, and c can take its place.
        network.break_link("b", "d", refuses=True)
        assert placement(job.hold(16)) == list("acd")
        job.set_gate(None)
        job.wait()
    incidents = job.assert_same_as(oracle(TRAIN, "fsdp", 5, ranks=3)).assert_lossless()
    assert [(incident["ranks"], incident["cause"]) for incident in incidents] == [
        ([], "the link between nodes b and c is broken (connection refused)"),
        ([2], "left node c, which could not reach node b"),
        ([1], "left node b, which could not reach node d"),
    ]


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_link_that_stays_broken_ends_the_job_with_its_step_saved(layout, oracle, tmp_path):
    network = Network("abc")
    with network, Cluster(tmp_path, network, TRAIN, layout, 5, nodes=3, flags=["--spare-timeout", 5], gate=6) as job:
        job.start(*"abc")
        job.await_step(6)
        network.break_link("b", "c", refuses=False)
        job.set_gate(None)
        job.wait(status=75)
        report = job.report()
        assert "the link between nodes b and c is broken (no answer)" in report["runs"][0]["reason"]
        assert (report["failures"], job.run.checkpoint_step()) == (1, report["steps"])
    with network, Cluster(tmp_path, network, TRAIN, layout, 5, nodes=3) as job:
        job.start(*"abc")
        job.wait()
    job.assert_same_as(oracle(TRAIN, layout, 5, ranks=3))
