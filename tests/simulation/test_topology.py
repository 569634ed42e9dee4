"""Where ranks, backups and spares go when the nodes' domains are known."""

from collections import Counter
from string import ascii_lowercase

import pytest

from samestep._coordinator.core.effects import Record
from samestep._coordinator.core.stripes import form_stripes
from samestep._protocol import events
from samestep._protocol import messages as m
from tests.simulation.world import World


class Cluster(World):
    """Each letter of `working` and `spares` is the domain of one node. The nodes are named a, b, c and so on."""

    def __init__(self, working, spares=""):
        super().__init__(nodes=len(working), spares=len(spares), steps=10_000)
        self.domains = {name: domain.strip() for name, domain in zip(ascii_lowercase, working + spares, strict=False)}
        self.notices = []
        self.listeners.append(self._note)
        self.run(8)

    def _note(self, term, effect):
        if isinstance(effect, Record) and isinstance(effect.event, events.Notice) and "domain" in effect.event.text:
            self.notices.append(effect.event.text)

    @property
    def placement(self):
        return "".join(name for _, name in self.lease.job_record.placement)

    def lose(self, names):
        for name in names:
            self.cut_power(self.named(name))
        self.run_until_recovered()

    def run_until_recovered(self):
        incidents = len(self.oracle.incidents)
        self.run(60, until=lambda: len(self.oracle.incidents) > incidents)
        self.run(2)

    @property
    def recoveries(self):
        return [(incident.recovery, incident.steps_lost) for incident in self.oracle.incidents]


def partitions(total, largest):
    if total == 0:
        yield ()
    for first in range(min(total, largest), 0, -1):
        for rest in partitions(total - first, first):
            yield first, *rest


@pytest.mark.parametrize("nodes", range(2, 22))
def test_as_few_backups_stay_in_their_domain_as_the_sizes_of_the_domains_allow(nodes):
    for sizes in partitions(nodes, nodes):
        domains = [f"rack-{rack}" for rack, size in enumerate(reversed(sizes)) for _ in range(size)]
        stripes = form_stripes(domains)
        assert Counter(group for stripe in stripes for group in stripe) == Counter(range(nodes))
        assert all(min(4, nodes) <= len(stripe) <= 7 for stripe in stripes)
        inside = sum(domains[group] == domains[stripe[i - 1]] for stripe in stripes for i, group in enumerate(stripe))
        # A node holds the backups of one other, so those outside the largest domain can hold only so many.
        assert inside == max(0, sizes[0] - (nodes - sizes[0])), sizes


@pytest.mark.parametrize("domain", ["", "one"])
def test_with_no_domains_to_choose_from_a_stripe_s_nodes_lie_far_apart(domain):
    assert form_stripes([domain] * 9) == [(0, 2, 4, 6, 8), (1, 3, 5, 7)]


def test_the_ranks_of_a_domain_are_neighbours_whatever_the_names():
    cluster = Cluster("yxyxxy")
    assert cluster.placement == "acfbde"
    assert cluster.notices == ["the nodes are in 2 domains"]


@pytest.mark.parametrize("lost", ["ab", "cd"], ids=["with the coordinator", "without"])
def test_the_loss_of_a_whole_domain_costs_no_step(lost):
    cluster = Cluster("xxyy", spares="zz")
    cluster.lose(lost)
    assert cluster.recoveries == [("live", 0)] and not cluster.oracle.went_to_disk


def test_the_same_loss_costs_steps_if_the_domains_are_not_known():
    cluster = Cluster("    ", spares="  ")
    cluster.lose("cd")
    assert cluster.oracle.went_to_disk
    assert not cluster.notices


@pytest.mark.parametrize(("lost", "placement"), [("b", "agcd"), ("c", "abfd"), ("a", "gbcd")])
def test_a_spare_of_the_lost_node_s_domain_is_preferred_also_by_a_new_coordinator(lost, placement):
    cluster = Cluster("xxyy", spares="zyx")
    cluster.lose(lost)
    assert cluster.placement == placement and cluster.recoveries == [("live", 0)]


def test_a_planned_move_stays_in_the_domain():
    cluster = Cluster("xxyy", spares="xy")
    cluster.migrate(cluster.named("d"))
    cluster.run_until_recovered()
    assert cluster.placement == "abcf"


def test_a_group_with_no_spare_in_its_domain_leaves_another_group_s_alone():
    cluster = Cluster("wwxxyyzz", spares="yv")
    cluster.lose("bf")
    assert cluster.placement == "ajcdeigh"


def test_a_sick_spare_in_the_domain_is_passed_over():
    cluster = Cluster("xxyy", spares="yz")
    cluster.warn(cluster.named("e"))
    cluster.lose("d")
    assert cluster.placement == "abcf"


def test_a_spare_from_another_domain_keeps_the_backups_apart_or_the_job_says_that_it_does_not():
    cluster = Cluster("xxyy", spares="xz")
    cluster.lose("c")
    assert cluster.placement == "abfd" and not any("backups" in notice for notice in cluster.notices)
    cluster.lose("d")
    assert cluster.placement == "abfe"
    assert "the backups of nodes b, e are in the same domain, and would be lost with it" in cluster.notices


def test_the_job_names_nodes_with_no_domain_and_backups_that_must_stay_in_theirs():
    assert Cluster("xxx ").notices == [
        "the nodes are in domain x, but none is known for node d",
        "the backups of nodes a, c are in the same domain, and would be lost with it",
    ]
    assert Cluster("xxxx").notices == ["the nodes are in domain x"]


def drain(cluster, name, may_stay=True):
    cluster.named(name).report(m.Reclaimed("is being drained", may_stay=may_stay))
    cluster.run(1)


def test_a_drained_spare_is_the_last_resort_for_a_failure_and_is_left_again():
    cluster = Cluster("xxx", spares="xy")
    drain(cluster, "d")
    cluster.lose("b")
    assert cluster.placement == "aec"
    cluster.lose("c")
    assert cluster.placement == "aed" and cluster.recoveries == [("live", 0)] * 2
    cluster.add("f")
    cluster.run_until_recovered()
    assert cluster.placement == "aef"


def test_a_drained_spare_takes_no_planned_move_and_one_that_must_go_takes_nothing():
    cluster = Cluster("xxx", spares="x")
    drain(cluster, "d")
    drain(cluster, "b")
    cluster.run(20)
    assert cluster.placement == "abc"
    drain(cluster, "d", may_stay=False)
    cluster.lose("c")
    assert cluster.placement == "abc" and not cluster.recoveries
