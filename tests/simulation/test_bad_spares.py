"""A spare node on which the script can't start, as when it lacks a mount."""

import pytest

from samestep._protocol import messages as m
from tests.simulation.workers import Worker
from tests.simulation.world import World


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("bad", "status"), [("d", 0), ("de", 1)])
def test_a_script_that_raises_on_a_new_node_is_tried_on_another(monkeypatch, workers, bad, status):
    script = Worker.script

    def raise_on_bad_nodes(self):
        if self.node.name in bad:
            yield 0.5, 0.6
            self.send(m.Raised("bug", "FileNotFoundError", -1, "a traceback"))
            yield 1000, 1000
        yield from script(self)

    monkeypatch.setattr(Worker, "script", raise_on_bad_nodes)
    world = World(spares=2, workers=workers, steps=60)
    world.run(30, until=lambda: world.oracle.last_vote[1] > 10 and world.now > 4)
    world.cut_power(world.named("b"))
    world.run(200, until=lambda: world.oracle.endings)
    assert [ending.status for ending in world.oracle.endings] == [status]
    assert not world.oracle.went_to_disk
