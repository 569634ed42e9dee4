"""What is concluded from the time base: first causes, congested links, and the times of printed lines."""

import asyncio
import io
import random
import sys
import time
from types import SimpleNamespace

from msgspec import structs

from samestep._agent import worker_output as agent_lines
from samestep._agent.health.config import Config
from samestep._agent.health.rules import Rules
from samestep._clock.congestion import find_congestion
from samestep._coordinator.clocks import Clocks
from samestep._coordinator.core import losses
from samestep._coordinator.core.causes import RankEvent
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Node, RankSlot, Worker
from samestep._coordinator.core.membership import Membership
from samestep._protocol.clock import ClockMoment, Delay, FaultSeen
from samestep._protocol.events import Fault, RunStarted
from samestep._protocol.settings import History, JobSettings
from samestep._rundir.run_directory import RunDirectory
from samestep._rundir.worker_output import folder_of, read_lines
from samestep._tools.report.causes import first_causes
from samestep._worker import stamps

MS = 1_000_000


def fault(node, time_ns, **more):
    return Fault(1, node, ord(node) - ord("a"), "failed", time_ns, **{"bound_ns": 10_000, "base": "x", **more})


def verdict(*events):
    cause = first_causes(events)[1]
    assert ("can't order" in cause["text"]) != cause["is_certain"]
    return cause["node"], cause["is_certain"]


def test_faults_are_ordered_only_where_their_bounds_allow():
    assert verdict(fault("a", MS), fault("b", 0)) == ("b", True)
    assert first_causes([fault("a", MS), fault("b", 0)])[1]["text"] == (
        "first cause: rank 1 on b failed; 1.00 ms later, rank 0 on a failed"
    )
    for doubt in ({"bound_ns": MS}, {"lag_ns": MS}, {"bound_ns": None}, {"base": "after a step"}):
        assert verdict(fault("a", MS, **doubt), fault("b", 0)) == ("b", False)


def test_one_nodes_faults_need_no_time_base():
    first, second = (fault("a", ns, bound_ns=None, monotonic_ns=ns) for ns in (0, 1))
    assert first_causes([structs.replace(second, rank=5), first])[1]["rank"] == 0
    assert verdict(structs.replace(second, rank=5), first) == ("a", True)


def test_a_failed_collective_is_the_first_cause_only_if_it_surely_came_first():
    assert verdict(fault("a", 0, is_symptom=True), fault("b", MS, lag_ns=200 * MS)) == ("b", True)
    assert verdict(fault("a", 0, is_symptom=True), fault("b", MS)) == ("a", True)
    assert verdict(*(fault(node, ns, is_symptom=True) for node, ns in zip("abc", (2 * MS, 0, MS), strict=True))) == (
        "b",
        True,
    )


def test_a_resumed_run_does_not_inherit_the_faults_that_ended_the_last():
    assert verdict(fault("a", 0), RunStarted(1, (), 2), fault("b", MS)) == ("b", True)


def record_in_a_job(ranks, act):
    """The fault events of a coordinator with that many nodes, each of one rank."""
    membership = Membership(JobSettings(workers=1), 0, "0", 0, time.monotonic())
    recorded = []
    for rank in range(ranks):
        membership.groups.append(Node(str(rank), f"node{rank}", membership.now))
        membership.rank_slots.append(RankSlot(rank, Worker(f"worker{rank}", str(rank), rank, 0, 0)))
    job = JobModel(membership, History(), None)
    job.uses_samestep = True
    act(job, Clocks(job, SimpleNamespace(record=recorded.append, use_clock=lambda now: None), None))
    return recorded


def test_of_thousands_of_failed_collectives_few_are_written_and_the_first_is_among_them():
    times_ns = random.Random(0).sample(range(0, 4096 * MS, MS), 4096)

    def report_all(job, clocks):
        clocks.hear("a node that was replaced", FaultSeen(0, "stale", False, ClockMoment(-MS, 100), 0, 0))
        for rank, time_ns in enumerate(times_ns):
            clocks.hear(str(rank), FaultSeen(rank, "saw a collective fail", True, ClockMoment(time_ns, 100), 0, 0))

    recorded = record_in_a_job(len(times_ns), report_all)
    assert len(recorded) < 64 and verdict(*recorded) == (f"node{times_ns.index(0)}", True)


def test_a_frozen_rank_counts_from_its_last_sign_of_life_and_not_from_its_discovery():
    def freeze(job, clocks):
        moment = structs.replace(clocks.moment_at(time.monotonic_ns() - 2000 * MS), bound_ns=0)
        clocks.hear("0", FaultSeen(0, "raised", False, moment, 0, 0))
        clocks.moment_at = lambda at_ns, own=clocks.moment_at: structs.replace(own(at_ns), bound_ns=0)
        losses.lose(job, job.membership.rank_slots[1].worker, RankEvent.FROZEN, job.membership.now - 60)
        clocks.record_silent_faults()

    assert first_causes(record_in_a_job(2, freeze))[1]["text"].startswith("first cause: rank 1 on node1 was frozen; ")


def congested_links(slow, hosts="abcd", bound_ns=10_000):
    delays = [
        Delay(a, b, 20 * MS if a + b in slow else 5000, 90 * MS, bound_ns) for a in hosts for b in hosts if a != b
    ]
    return find_congestion(delays, 5 * MS, str)


def blamed(*arguments, **more):
    return {
        (node, congestion.direction, congestion.peer)
        for node, found in congested_links(*arguments, **more).items()
        for congestion in found
    }


def test_a_link_is_blamed_in_the_direction_in_which_most_of_its_paths_are_slow():
    assert blamed(["ba", "bc", "bd"]) == {("b", "outbound", "")}
    assert blamed(["ab", "cb", "db"]) == {("b", "inbound", "")}
    assert blamed(["ca"]) == {("c", "outbound", "a")}
    assert blamed(["ab"], hosts="ab") == {("a", "outbound", "b")}
    assert blamed([]) == blamed(["ba", "bc", "bd"], bound_ns=16 * MS) == set()


def test_congestion_must_last_and_moves_ranks_only_on_request():
    link = congested_links(["ba", "bc", "bd"])["b"]
    path = congested_links(["ba"])["b"]
    for config, found, action in [
        (Config(), link, "ignore"),
        (Config(move_for_congestion=True), link, "move"),
        (Config(move_for_congestion=True), path, "ignore"),
    ]:
        rules = Rules("b", config)
        assert not [
            v for now, seen in ((0, found), (29, []), (31, found), (60, found)) for v in rules.on_congestion(seen, now)
        ]
        assert [v.action for v in rules.on_congestion(found, 61)] == [action]
        assert len(rules.active_verdicts(61)) == (action == "move")
        rules.on_congestion([], 62)
        assert not rules.active_verdicts(62)


def test_printing_is_unchanged_and_never_waits_and_the_copies_are_bounded(tmp_path, monkeypatch):
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", "surrogateescape", newline="", write_through=True) for _ in "12"]
    monkeypatch.setattr(agent_lines, "_FILE_BYTES", 20_000)
    run = RunDirectory(tmp_path)
    text = "10%\r100%\nhalf of \udcff"

    async def scene():
        lines = agent_lines.OutputCollector(run, "../a node", "abcdef")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", streams[0])
            patch.setattr(sys, "stderr", streams[1])
            stamps.copy_lines(lines.pipe, 3)
        before_ns = time.monotonic_ns()
        assert streams[0].write(text) == len(text)
        print(" a line", file=streams[0])
        print("1 2 1 an error", file=streams[1])
        await lines.close(ClockMoment)
        found = list(read_lines(run))
        assert all(before_ns <= line.time_ns <= time.monotonic_ns() and line.rank == 3 for line in found)
        assert [(line.stream, line.text) for line in found] == [
            ("stdout", "100%"),
            ("stdout", "half of ? a line"),
            ("stderr", "1 2 1 an error"),
        ]
        for _ in range(5):
            streams[1].write(("x" * 9000 + "\n") * 100)  # far more than the pipe holds
            await lines.close(ClockMoment)

    asyncio.run(scene())
    assert streams[0].buffer.getvalue() == b"10%\r100%\nhalf of \xff a line\n"
    assert len(streams[1].buffer.getvalue()) > 4_500_000
    assert 0 < sum(path.stat().st_size for path in folder_of(run).iterdir()) < 200_000
