"""A few hundred seeds. `make simulate` runs 10,000."""

import pytest

from samestep._coordinator.core import nodes, recovery
from samestep._coordinator.core.membership import Membership
from samestep._protocol.messages import Abort
from tests.simulation.seeds import simulate, simulate_broken_links

# In the last two, a new coordinator takes over before a spare node is filled, and while the workers are released.
SEEDS = [*range(400), 3160, 5001]


def test_seeds_are_safe_and_make_progress():
    reached = set().union(*map(simulate, SEEDS))
    assert reached >= {"planned live", "unplanned live", "unplanned disk", "new coordinator", "detour", "failed"}
    assert "stopped first" in reached


def test_seeds_with_broken_links_are_safe_and_make_progress():
    assert "cut off" in set().union(*map(simulate_broken_links, range(60)))


def bump_generation(membership):
    membership.generation += 1


def abort_at_once(self, worker, generation):
    self._membership.tell([worker], Abort())


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (Membership, "begin_generation", bump_generation),
        (recovery, "last_commit", lambda survivors, snapshot_stores: (10**6, 0)),
        (recovery.Recovery, "on_halted", abort_at_once),
        (recovery.Recovery, "_must_copy_own_units", lambda self, worker, position: False),
        (nodes, "_may_replace", lambda job: False),
    ],
)
def test_the_simulator_notices_a_broken_core(owner, name, broken, monkeypatch):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError):
        for seed in SEEDS:
            simulate(seed)
