"""What the coordinator does about verdicts, working times and checksums, in simulated time."""

import random
import signal

import pytest
from msgspec import structs

from samestep._agent.devices import Devices
from samestep._coordinator.core.effects import Record
from samestep._coordinator.core.replicas import compare
from samestep._protocol import messages as m
from samestep._protocol.events import Notice, VerdictLogged
from samestep._protocol.health import Action, HealthIssue, HealthVerdict
from samestep._protocol.points import CHECKSUM_SLICES, Policy, to_spans
from tests.simulation.workers import Worker
from tests.simulation.world import World


def running(**options):
    world = World(steps=10**6, **options)
    world.events = []
    world.listeners.append(lambda _, effect: isinstance(effect, Record) and world.events.append(effect.event))
    world.run(4)
    return world


def moves(world):
    assert all(incident.kind == "planned" for incident in world.oracle.incidents)
    return [incident.ranks for incident in world.oracle.incidents]


def notices(world, text):
    return [event for event in world.events if isinstance(event, Notice) and text in event.text]


def test_a_reserved_spare_is_not_spent_on_a_warning():
    world = running(reserved_spares=1)
    world.warn(world.named("b"))
    world.run(30)
    assert (moves(world), len(notices(world, "reserved for failures"))) == ([], 1)
    world.condemn(world.named("b"))
    world.run(10)
    assert moves(world) == [(1,)]


def test_a_symptom_that_most_nodes_show_moves_no_one():
    world = running(nodes=4, spares=2)
    for name in "abcd":
        world.warn(world.named(name))
        world.run(0.6)
    world.run(30)
    assert (moves(world), len(notices(world, "most nodes show it"))) == ([], 1)
    world.heal(*map(world.named, "abc"))
    world.run(10)
    assert moves(world) == [(3,)]


def test_an_incident_names_the_verdict_that_its_cause_quotes():
    world = running(spares=2)
    node = world.named("b")
    node.set_health(HealthIssue(HealthVerdict("b", Action.MOVE, "heat", "it is too hot"), None))
    world.run(10)
    world.cut_power(world.named("c"))
    world.run(20)
    assert [(incident.cause, incident.verdict_reasons) for incident in world.oracle.incidents] == [
        ("moved off node b (it is too hot)", ("it is too hot",)),
        ("lost with node c (silent)", ()),
    ]


def test_warnings_have_a_budget_and_never_move_a_rank_back():
    world = running(nodes=6, spares=2, moves_per_hour=1)
    world.warn(*map(world.named, "bc"))
    world.run(30)
    assert (len(moves(world)), len(notices(world, "limit of 1 moves"))) == (1, 1)

    world = running()
    world.warn(world.named("b"))
    world.run(10)
    world.heal()
    world.warn(world.named("d"))
    world.run(30)
    assert (moves(world), len(notices(world, "no healthy spare"))) == ([(1,)], 1)


@pytest.mark.parametrize(("fault", "is_used"), [("warn", True), ("condemn", False)])
def test_an_unhealthy_spare_is_better_than_none_but_an_unfit_one_is_not(fault, is_used):
    world = running()
    getattr(world, fault)(world.named("d"))
    world.cut_power(world.named("b"))
    world.run(30)
    assert len(world.oracle.incidents) == is_used


def test_a_worker_that_dies_on_an_unfit_node_is_not_started_there_again():
    world = running()
    world.condemn(node := world.named("b"))
    node.end_worker(node.holders[1], -signal.SIGABRT)
    world.run(10)
    assert (world.named("d").group, len(world.oracle.incidents)) == (1, 1)


def test_a_restart_needs_no_spare_and_a_verdict_outlives_the_coordinator():
    world = running(spares=0)
    node = world.named("b")
    node.set_health(HealthIssue(HealthVerdict("b", Action.RESTART, "Xid 31", ""), (node.holders[1].name,)))
    world.run(100)
    assert moves(world) == [(1,)]
    world.warn(node)
    world.kill_agent(world.named("a"))
    world.add("x")
    world.add("y")
    world.run(30)
    assert node.group is None and world.oracle.incidents[-1].kind == "planned"


def test_a_shunned_gpu_is_a_last_resort():
    devices = Devices(["a", "b", "c"], workers=1)
    devices.suspect |= {"a", "b"}
    assert (devices.count_free(), devices.assign("first", 0, is_first=True).gpu) == (1, "c")
    assert (devices.count_free(), devices.assign("second", 0, is_first=False).gpu) == (0, "b")


def work(world, seconds, work_s, role=lambda rank: 0):
    for _ in range(seconds // 2):
        for worker in [worker for node in world.living() for worker in node.holders.values()]:
            worker.send(m.StepTimed(role(worker.rank), work_s(worker), 1.0))
        world.run(2)


def test_a_straggler_is_moved_each_time_that_it_helps():
    world = running(nodes=4, spares=2)
    for name in "be":
        work(world, 28, lambda worker, name=name: 0.65 if worker.node.name == name else 0.5)
        assert len(moves(world)) == (name == "e"), "it was moved too soon"
        work(world, 60, lambda worker, name=name: 0.65 if worker.node.name == name else 0.5)
    assert moves(world) == [(1,), (1,)]


def test_a_rank_that_is_slow_wherever_it_is_moves_once():
    world = running(nodes=4, spares=3)
    work(world, 200, lambda worker: 0.7 if worker.rank == 2 else 0.5)
    assert moves(world) == [(2,)]
    assert [event.action for event in world.events if isinstance(event, VerdictLogged)] == ["move", "ignore"]


def test_ranks_that_rightly_do_more_are_left_alone_until_they_get_slower():
    world = running(nodes=6)
    usual = [0.7, 0.5, 0.5, 0.5, 0.9, 0.9]  # rank 0 logs, and 4 and 5 are the last stage
    work(world, 80, lambda worker: usual[worker.rank], role=lambda rank: rank // 4)
    assert moves(world) == []
    work(world, 50, lambda w: usual[w.rank] * (1.3 if w.node.name == "a" else 1), role=lambda rank: rank // 4)
    assert moves(world) == [(0,)]


def test_noise_and_passing_slowness_move_no_one():
    world = running()
    chance = random.Random(0)
    work(world, 300, lambda _: 0.5 * chance.lognormvariate(0, 0.15))
    work(world, 16, lambda worker: 1.0 if worker.rank == 1 else 0.5)
    work(world, 60, lambda worker: 0.02 if worker.rank == 1 else 0.01)  # too little of a step to matter
    assert moves(world) == []


GOOD = (0,) * CHECKSUM_SLICES
FLIPPED = (1, *GOOD[1:])
OTHER_FLIP = (*GOOD[1:], 1)
APART = (2,) * CHECKSUM_SLICES


@pytest.mark.parametrize(
    ("checksums", "majority", "is_narrow"),
    [
        ([FLIPPED, GOOD, GOOD], [1, 2], True),
        ([GOOD, APART, GOOD], [0, 2], False),
        ([GOOD, FLIPPED], [], True),
        ([GOOD, FLIPPED, OTHER_FLIP], [], True),
        ([GOOD, GOOD, FLIPPED, FLIPPED], [], True),
        ([GOOD, APART], [], False),
    ],
)
def test_only_more_than_half_of_the_replicas_are_a_majority(checksums, majority, is_narrow):
    split = compare(dict(enumerate(checksums)))
    assert (split.majority, split.is_narrow) == (majority, is_narrow)


@pytest.fixture
def replicas(monkeypatch):
    """Model workers whose weights have the checksums in `world.weights`."""
    send = Worker.send
    obey = Worker.obey

    def send_with_checksums(self, report):
        if isinstance(report, m.Parked):
            sets = ((to_spans(self.world.replicas_of(self.rank)), self.world.weights[self.rank]),)
            report = structs.replace(report, checksums=m.Checksums(sets, 0, has_tried=self.rank in self.world.tried))
        send(self, report)

    def obey_repair(self, order):
        if isinstance(order, m.Repair):
            self.world.weights[self.rank] = (
                self.world.weights[order.donors[0][1].rank] if self.world.repairs else FLIPPED
            )
        self.world.policy = getattr(order, "policy", self.world.policy)
        obey(self, order)

    def differ(world, weights, repairs=True, tried=()):
        world.weights = list(weights)
        world.repairs = repairs
        world.tried = tried
        worker = next(node for node in world.living() if node.group == 0).holders[0]
        world.run(5, until=lambda: worker.is_computing)
        worker.send(m.CollectiveFailed(worker.generation, "") if tried else m.ReplicasDiffer(worker.at.call))
        world.run(10)

    monkeypatch.setattr(World, "policy", 0, raising=False)
    monkeypatch.setattr(Worker, "send", send_with_checksums)
    monkeypatch.setattr(Worker, "obey", obey_repair)
    return differ


def test_a_rank_that_goes_wrong_again_is_moved_and_in_the_end_stops_the_job(replicas):
    world = running(layout="replicas")
    for _ in range(4):
        replicas(world, [GOOD, FLIPPED, GOOD])
    assert [incident.kind for incident in world.oracle.incidents] == ["unplanned", "unplanned", "planned", "unplanned"]
    assert "however often it is repaired" in world.oracle.endings[0].reason


@pytest.mark.parametrize(("tried", "stops"), [((0,), False), ((0, 1), True)])
def test_two_replicas_that_differ_stop_the_job_unless_a_forward_pass_may_explain_it(replicas, tried, stops):
    replicas(world := running(nodes=2, layout="replicas"), [GOOD, FLIPPED], tried=tried)
    assert len(world.oracle.endings) == stops


def test_a_repair_that_does_not_take_stops_the_job(replicas):
    replicas(world := running(layout="replicas"), [GOOD, FLIPPED, GOOD], repairs=False)
    assert [ending.status for ending in world.oracle.endings] == [1]


@pytest.mark.parametrize(
    ("weights", "health_policy"), [([GOOD, APART], {}), ([GOOD, FLIPPED], {"repair_replicas": False})]
)
def test_replicas_that_a_script_trains_apart_go_on_with_backups(replicas, weights, health_policy):
    replicas(world := running(nodes=2, layout="replicas", **health_policy), weights)
    assert world.policy & Policy.REPLICAS_DIFFER and notices(world, "now hold different weights")
    assert not (world.oracle.incidents or world.oracle.endings)
