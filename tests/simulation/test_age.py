"""What a new coordinator is handed, and that neither this nor a coordinator's memory grows with the job's age."""

import asyncio
import gc
import signal
import sys
import time
from types import FunctionType, ModuleType

import msgspec
import pytest

from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.count_keeper import MOST_ENTRIES
from samestep._coordinator.core.crash_loops import MOST_SHORT_LIVES
from samestep._coordinator.core.job import Takeover
from samestep._coordinator.core.members import Node
from samestep._coordinator.core.membership import MOST_FAILED_NAMES, Membership
from samestep._coordinator.recording import EventRecorder
from samestep._coordinator.server import DEPARTED_AFTER_S, CoordinatorServer, _AgentChannel
from samestep._protocol import messages as m
from samestep._protocol.cluster import JobRecord
from samestep._protocol.recent_counts import RecentCounts
from samestep._protocol.settings import History, JobSettings
from samestep._rundir.event_log import EventWriter
from tests.simulation.test_exactness import WatchedWorld


def lose_node(world, node):
    incidents = len(world.oracle.incidents)
    world.kill_agent(node)
    world.run(20, until=lambda: len(world.oracle.incidents) > incidents)


def lose_coordinator(world):
    """It runs on a node that holds ranks, so that costs a spare."""
    term = world.terms[max(world.terms)]
    world.run(1)
    world.kill_agent(term.node)
    world.run(20)
    assert max(world.terms) > term.leader.term


def planned_moves(world):
    return [incident.ranks for incident in world.oracle.incidents if incident.kind == "planned"]


def test_the_hourly_limit_of_moves_holds_through_two_takeovers():
    world = WatchedWorld(nodes=7, spares=4, moves_per_hour=1).train(3)
    world.warn(world.named("f"))
    world.run(20)
    lose_coordinator(world)
    lose_coordinator(world)
    world.warn(world.named("g"))
    world.run(30)
    assert (planned_moves(world), len(world.said("limit of 1 moves"))) == ([(5,)], 1)
    (age_s,) = world.lease.job_record.recent.move_ages_s
    assert 80 < age_s < 92


@pytest.mark.parametrize(("age_s", "is_counted"), [(3580.0, True), (3595.0, False)])
def test_a_move_is_forgotten_after_an_hour_that_includes_the_time_with_no_coordinator(age_s, is_counted):
    record = JobRecord((("a0", "a"),), "a0", 0, recent=RecentCounts(move_ages_s=(age_s,)))
    core = Coordinator(Membership(JobSettings(1), 1, "b1", 0, 50.0), History(), Takeover(record, 1, orphaned_s=10.0))
    assert core.job_record().recent.move_ages_s == (age_s + 10,) * is_counted


def test_a_node_that_was_left_for_its_health_is_not_moved_to_after_a_takeover():
    world = WatchedWorld(nodes=5, spares=2).train(3)
    world.warn(world.named("e"))
    world.run(20)
    world.heal()
    lose_coordinator(world)
    assert world.named("e").group is None
    world.warn(world.named("d"))
    world.run(30)
    assert (planned_moves(world), len(world.said("no healthy spare"))) == ([(4,)], 1)


def test_outages_before_and_after_a_takeover_add_up_to_flapping():
    world = WatchedWorld(nodes=5, spares=2).train(3)
    for is_last in (False, False, True):
        if is_last:
            lose_coordinator(world)
        assert not planned_moves(world)
        world.named("e").report(m.Outage(1.5))
        world.run(10)
    assert planned_moves(world) == [(4,)]


def test_a_rank_with_more_work_is_not_moved_again_after_a_takeover():
    world = WatchedWorld(nodes=5, spares=3).train(3)

    def work():
        for _ in range(50):
            for worker in [worker for node in world.living() for worker in node.holders.values()]:
                worker.send(m.StepTimed(0, 0.7 if worker.rank == 4 else 0.5, 1.0))
            world.run(2)

    work()
    lose_coordinator(world)
    work()
    assert planned_moves(world) == [(4,)]


def test_a_crash_loop_is_found_although_the_coordinator_changes_in_it():
    world = WatchedWorld(nodes=4).train(3)
    world.lose(3)
    for number in range(MOST_SHORT_LIVES):
        assert not world.oracle.endings
        if number == 3:
            world.run(0.6)
            lose_node(world, world.named("a"))
        world.train(2).lose(3, -signal.SIGSEGV)
    assert ["crash loop" in ending.reason for ending in world.oracle.endings] == [True]


def deep_size(root):
    """The bytes of all objects that it leads to."""
    seen = {id(root): root}
    waiting = [root]
    while waiting:
        for found in gc.get_referents(waiting.pop()):
            if id(found) not in seen and not isinstance(found, type | ModuleType | FunctionType):
                seen[id(found)] = found
                waiting.append(found)
    return sum(map(sys.getsizeof, seen.values()))


def test_neither_the_coordinator_nor_its_lease_grows_with_recoveries(monkeypatch):
    monkeypatch.setattr("samestep._coordinator.core.membership.MOST_FAILED_NAMES", 4)
    monkeypatch.setattr("samestep._coordinator.core.exactness._MOST_REASONS_COUNTED", 4)
    world = WatchedWorld().train(3)

    def sizes_after(rounds):
        for number in rounds:
            world.lose(1)
            world.holder(1).send(m.WorkerNotice("its batch differs", inexact=True))
            world.train(2)
            world.add(f"pod-{number}")
            lose_node(world, world.holder(2).node)
            world.train(2)
        world.run(1)
        while world.job.take_silent_fault():  # as its network shell would
            pass
        return deep_size(world.terms[0].core), len(msgspec.json.encode(world.lease))

    core_bytes, lease_bytes = sizes_after(range(100, 120))
    later_core_bytes, later_lease_bytes = sizes_after(range(120, 220))
    assert len(world.oracle.incidents) == 240
    assert later_core_bytes < core_bytes + 2000
    assert later_lease_bytes < lease_bytes + 100


def test_the_counts_of_a_large_job_in_which_everything_has_failed_take_little_of_the_lease():
    membership = Membership(JobSettings(8, 1000, 1000), 0, "0", 0, 0.0)
    core = Coordinator(membership, History())
    nodes = [Node(f"{number:032}", f"pod-{number:036}", 0.0) for number in range(2000)]
    membership.nodes = {node.id: node for node in nodes}
    membership.start(nodes[:1000])
    for group, spare in enumerate(nodes[1000:]):
        membership.replace_failed_node(group, spare, only_to_save=False)
        spare.on_outage(0.0, 600.0)
        membership.rank_slots[group].on_death(committed=1000)
    record = core.job_record()
    assert (len(record.strikes), len(record.recent.nodes)) == (MOST_FAILED_NAMES, MOST_ENTRIES)
    assert len(msgspec.json.encode([record.strikes, record.recent])) < 32_000


def test_the_channel_of_an_agent_that_was_refused_is_forgotten(tmp_path):
    async def count_channels():
        core = Coordinator(Membership(JobSettings(1), 0, "a", 0, time.monotonic()), History())
        server = CoordinatorServer(core, EventRecorder(EventWriter(tmp_path / "log")), lambda: None)
        core.job.membership.nodes["member"] = Node("member", "member", time.monotonic())
        for name in ("member", "refused"):
            server._channels[name] = server._agents[name] = _AgentChannel(name, node=name)
        counts = []
        for later_s in (DEPARTED_AFTER_S - 60, DEPARTED_AFTER_S + 60):
            server.forget_departed(time.monotonic() + later_s)
            counts.append((list(server._channels), list(server._agents)))
        server.close()
        return counts

    assert asyncio.run(count_channels()) == [(["member", "refused"],) * 2, (["member"],) * 2]
