"""A copy of state that is moving outlasts --spare-timeout and the hang limit, and one that stands still does not."""

import pytest

from samestep._protocol import messages as m
from tests.simulation.nodes import Node
from tests.simulation.workers import Worker
from tests.simulation.world import World

SLOW_S = 200  # --spare-timeout is 90 s here, and the hang limit 20 s


def slow_down_restoring(monkeypatch, is_moving):
    copy_state = Worker.copy_state

    def slowly(worker):
        for _ in range(SLOW_S if is_moving else 1):
            yield (1, 1) if is_moving else (SLOW_S, SLOW_S)  # each wait ends with a tick
        yield from copy_state(worker)

    monkeypatch.setattr(Worker, "copy_state", slowly)


def slow_down_filling(monkeypatch, is_moving):
    adopt = Node.adopt

    def slowly(node, order):
        for second in range(SLOW_S if is_moving else 0):
            node.after(second, lambda: node.report(m.StillAdopting()))
        node.after(SLOW_S, lambda: adopt(node, order))

    monkeypatch.setattr(Node, "adopt", slowly)


def slow_down_spilling(monkeypatch, is_moving):
    spill = Worker.spill

    def slowly(worker, with_replicas):
        if worker.snapshot_store.spill is None:
            for _ in range(SLOW_S if is_moving else 1):
                yield (1, 1) if is_moving else (SLOW_S, SLOW_S)
        yield from spill(worker, with_replicas)

    monkeypatch.setattr(Worker, "spill", slowly)


def play(fault):
    """Until the first incident or the end of the job."""
    world = World(nodes=2, steps=10_000)
    world.run(4)
    getattr(world, fault)(world.named("b"))
    world.run(3 * SLOW_S, until=lambda: world.oracle.incidents or world.oracle.endings)
    return world


@pytest.mark.parametrize("slow_down", [slow_down_restoring, slow_down_filling, slow_down_spilling])
@pytest.mark.parametrize(("fault", "kind"), [("cut_power", "unplanned"), ("migrate", "planned")])
def test_a_copy_that_moves_takes_as_long_as_it_needs(slow_down, fault, kind, monkeypatch):
    slow_down(monkeypatch, is_moving=True)
    oracle = play(fault).oracle
    assert [(incident.kind, incident.recovery, incident.ranks) for incident in oracle.incidents] == [
        (kind, "live", (1,))
    ]
    assert oracle.incidents[0].pause_s > SLOW_S and not oracle.endings


def ending_of(world):
    return world.terms[max(world.terms)].core.job.ending


@pytest.mark.parametrize("slow_down", [slow_down_restoring, slow_down_filling])
def test_a_copy_that_stands_still_runs_into_the_timeout(slow_down, monkeypatch):
    slow_down(monkeypatch, is_moving=False)
    assert ending_of(play("cut_power")).reason == "no spare was ready within 90 s"


def test_a_survivor_whose_copy_stands_still_is_stuck(monkeypatch):
    slow_down_spilling(monkeypatch, is_moving=False)
    world = World(nodes=2, steps=10_000)
    world.run(4)
    survivor = world.named("a").holders[0]
    world.cut_power(world.named("b"))
    world.run(60, until=lambda: not survivor.is_alive)
    assert not survivor.is_alive


def test_a_copy_that_keeps_breaking_off_does_not_hold_the_job_for_ever(monkeypatch):
    def never_done(worker):
        while True:
            yield from [(1, 1)] * 10
            yield from worker.run(worker.machine.on_copy_failed("connection reset"))

    monkeypatch.setattr(Worker, "copy_state", never_done)
    assert ending_of(play("kill")).reason == "no spare was ready within 90 s"
