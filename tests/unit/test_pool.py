"""Which links a worker keeps when the next generation connects ahead. The links are stand-ins."""

from types import SimpleNamespace

import pytest
import torch

from samestep._protocol.messages import Start
from samestep._worker.collectives import pool as pools
from samestep._worker.collectives.link import Aborted
from samestep._worker.collectives.specs import GroupSpec


@pytest.fixture
def links(monkeypatch):
    made = []

    class Link:
        listeners = frozenset()
        is_ended = False

        def __init__(self, spec, generation, _settings):
            self.name = spec.name.partition(".")[0]
            self.generation = generation
            made.append(self)

        def abort_kernels(self):
            self.is_ended = True

        def wait(self):
            pass

        await_kernel_abort = wait

    monkeypatch.setattr(pools, "Link", Link)
    return made


@pytest.fixture
def pool(links, monkeypatch):
    """A replacement's, which has connected ahead for generation 1."""
    monkeypatch.setattr(pools.nccl, "prepare_environment", lambda: None)
    assignment = SimpleNamespace(generation=1, start=Start.FROM_SNAPSHOT, node_size=2, world_size=2, stack_file="")
    pool = pools.CommunicatorPool(assignment, "secret", None)
    pool.add(GroupSpec("gloo", (0, 1), 0, {"cpu": "gloo"}))
    pool.add(GroupSpec("used", (0, 1), 0, {"cuda": "nccl"}, gpu=torch.device("cuda", 0)))
    pool.add(GroupSpec("unused", (0, 1), 0, {"cuda": "nccl"}))
    pool.add(GroupSpec("vote", (0, 1), 0, {}))
    pool.connect_ahead(1)
    return pool


def living(links):
    return [(link.name, link.generation) for link in links if not link.is_ended]


def test_links_that_connect_ahead_are_used_only_after_the_order_to_go_on(pool, links):
    spec = pool.groups_of_setup()[0]
    assert living(links) == [("gloo", 1), ("used", 1)]
    with pytest.raises(Aborted):
        pool.connected(spec)
    assert pool.reconnect(1)
    assert pool.connected(spec) is links[0]
    assert living(links) == [("gloo", 1), ("used", 1), ("unused", 1), ("vote", 1)]


def test_a_further_halt_ends_them_and_makes_their_order_void(pool, links):
    pool.abort(2)
    pool.connect_ahead(1)
    assert living(links) == []
    assert not pool.reconnect(1)


def test_a_replacement_that_missed_a_halt_ends_them_at_its_next_order(pool, links):
    pool.connect_ahead(2)
    assert living(links) == [("gloo", 2), ("used", 2)]
    assert pool.reconnect(3)
    assert living(links) == [("gloo", 3), ("used", 3), ("unused", 3), ("vote", 3)]
