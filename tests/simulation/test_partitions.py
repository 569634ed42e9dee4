"""Links that break between nodes which all still reach the coordinator, on node a."""

import pytest

from samestep._coordinator.core.effects import Record, Send
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._tools.report.summary import summarize
from tests.simulation.world import World

BOTH_KINDS = pytest.mark.parametrize("fault", ["drop_packets", "refuse_packets"])


class Partitioned(World):
    def __init__(self, seed=0, **options):
        super().__init__(seed, **{"nodes": 4, "spares": 1, "steps": 10**6, **options})
        self.events = []
        self.probes = 0
        self.listeners.append(self._note)
        self.run(6)

    def _note(self, _, effect):
        if isinstance(effect, Record):
            self.events.append(effect.event)
        self.probes += isinstance(effect, Send) and isinstance(effect.message, m.ProbeLinks)

    def cut(self, fault, node, peers):
        getattr(self, fault)(self.named(node), *map(self.named, peers))

    def placement(self):
        return "".join(node.name for node in self.terms[max(self.terms)].core.job.membership.groups)

    def notices(self):
        return [event.text for event in self.events if isinstance(event, events.Notice)]

    def assert_trains(self):
        _, call = self.oracle.last_vote
        self.run(5)
        assert self.oracle.last_vote[1] > call + 2 and not (self.oracle.went_to_disk or self.oracle.endings)


@BOTH_KINDS
@pytest.mark.parametrize("layout", ["backups", "replicas"])
@pytest.mark.parametrize("seed", range(4))
def test_one_end_is_replaced_and_both_are_named(fault, layout, seed):
    world = Partitioned(seed, layout=layout, workers=2)
    world.uses_nccl = seed % 2 == 1
    world.cut(fault, "b", "c")
    world.run(15)
    (incident,) = world.oracle.incidents
    assert (incident.cause, incident.ranks) == ("left node c, which could not reach node b", (4, 5))
    assert (world.placement(), incident.recovery, incident.steps_lost) == ("abed", "live", 0)
    world.assert_trains()


@pytest.mark.parametrize(("spares", "peers", "expected"), [(1, "cd", "aecd"), (2, "cf", "aecd")])
def test_the_node_in_several_broken_links_is_the_one_to_go(spares, peers, expected):
    world = Partitioned(spares=spares)
    world.cut("drop_packets", "b", peers)
    world.run(15)
    assert world.placement() == expected and len(world.oracle.incidents) == 1
    world.assert_trains()


def test_a_node_that_was_in_an_earlier_broken_link_goes_the_next_time():
    world = Partitioned(spares=2)
    world.cut("drop_packets", "b", "c")
    world.run(15)
    world.heal()
    world.cut("drop_packets", "b", "d")
    world.run(15)
    assert world.placement() == "afed"


def test_a_spare_that_cannot_reach_a_node_that_stays_is_passed_over():
    world = Partitioned(spares=2)
    world.cut("drop_packets", "d", "e")
    world.cut("drop_packets", "b", "c")
    world.run(15)
    assert world.placement() == "abfd"


def test_a_spare_that_cannot_reach_the_holder_of_a_lost_nodes_backup_makes_way_for_another():
    world = Partitioned(spares=2)
    world.cut("drop_packets", "c", "e")
    world.cut_power(world.named("b"))
    world.run(30)
    assert world.placement() == "afcd"
    world.assert_trains()


@BOTH_KINDS
@pytest.mark.parametrize("cure", ["repair", "spare"])
def test_with_no_spare_the_link_is_named_and_the_job_waits(fault, cure):
    world = Partitioned(spares=0)
    world.cut(fault, "b", "d")
    world.run(60)
    assert world.notices()[-1].startswith("the link between nodes b and d is broken (no answer); waiting for")
    assert not world.oracle.incidents
    if cure == "repair":
        world.heal()
    else:
        world.add("e")
    world.run(12)
    (incident,) = world.oracle.incidents
    assert (world.placement(), incident.ranks) == (("abcd", ()) if cure == "repair" else ("abce", (3,)))
    assert incident.spare_wait_s > 45 and incident.pause_s > 59
    world.assert_trains()


@BOTH_KINDS
def test_with_no_cure_the_job_saves_its_step_and_counts_one_failure(fault):
    world = Partitioned(spares=0)
    world.cut(fault, "b", "d")
    world.run(150)
    (ending,) = world.oracle.endings
    assert ending.status == 75 and "the link between nodes b and d is broken" in ending.reason
    assert any("is saved in" in notice for notice in world.notices())
    assert summarize(world.events)["failures"] == 1


@BOTH_KINDS
def test_a_short_break_costs_no_worker(fault):
    world = Partitioned()
    world.cut(fault, "b", "c")
    world.run(2)
    world.heal()
    world.run(20)
    assert world.placement() == "abcd" and not any(incident.ranks for incident in world.oracle.incidents)
    world.assert_trains()


def test_a_link_to_a_spare_and_an_ordinary_failure_cause_no_probe():
    world = Partitioned()
    world.cut("drop_packets", "b", "e")
    world.run(20)
    world.kill(world.named("c"))
    world.run(20)
    assert (world.probes, len(world.oracle.incidents)) == (0, 1)


def test_a_new_coordinator_finds_the_link_again():
    world = Partitioned(spares=0, nodes=5, layout="replicas")
    world.cut("drop_packets", "b", "d")
    world.run(20)
    ends = [world.named(name) for name in "bd"]
    for node in ends:
        node.has_leases = False  # so that neither is elected
    world.cut_power(world.named("a"))
    world.run(20, until=lambda: len(world.terms) > 1)
    for node in ends:
        node.has_leases = True
    world.add("x")
    world.add("y")
    world.run(40)
    assert world.placement() == "xbcye"
    world.assert_trains()


def test_a_link_is_not_called_repaired_because_one_end_was_lost():
    world = Partitioned(spares=0)
    world.cut("drop_packets", "b", "d")
    world.run(20)
    world.cut_power(world.named("d"))
    world.run(10)
    world.add("e")
    world.run(15)
    assert world.placement() == "abce" and not any("works again" in notice for notice in world.notices())
    world.assert_trains()
