"""A request to hold the job at a step, which meets a change of coordinator."""

import pytest

from samestep._coordinator.core.effects import Reply
from samestep._protocol import messages as m
from tests.simulation.world import World

FIRST_STEP = 10
SECOND_STEP = 14


class Client:
    def __init__(self):
        self.world = World(spares=2)
        self.answers = []
        self.world.listeners.append(lambda _, effect: isinstance(effect, Reply) and self.answers.append(effect.answer))
        self.world.run(1, until=lambda: self.world.lease)
        self.ask(FIRST_STEP)
        self.world.run(20)
        assert self.answers.pop().ok and self.steps() == FIRST_STEP

    @property
    def term(self):
        return self.world.terms[self.world.lease.leader.term]

    def ask(self, step):
        self.term.decide(self.term.core.from_client, 0, m.HoldAtStep(step))

    def steps(self):
        return self.term.core.job.membership.step


def test_a_coordinator_that_has_left_confirms_nothing():
    client = Client()
    old = client.term
    client.world.terminate(old.node)
    client.world.run(20, until=lambda: not old.node.is_alive)
    assert old.core.job.has_left
    client.ask(SECOND_STEP)  # a real one still listens after its last write to the lease
    client.world.run(20)
    assert not client.answers


def test_a_confirmed_step_outlives_the_coordinator():
    client = Client()
    old = client.term
    client.ask(SECOND_STEP)
    client.world.run(1, until=lambda: client.answers)
    client.world.cut_power(old.node)
    client.world.run(40)
    assert client.answers[0].ok and client.term is not old
    assert client.steps() == SECOND_STEP


@pytest.mark.parametrize("dies_too", [False, True])
def test_a_new_coordinator_keeps_a_step_that_it_got_before_any_node_had_joined(dies_too):
    client = Client()
    old = client.term
    client.world.terminate(old.node)
    client.world.run(20, until=lambda: client.term is not old)
    client.ask(SECOND_STEP)
    client.term.renew()
    assert client.answers[0].ok and not client.term.core.job.membership.groups
    if dies_too:
        client.world.cut_power(client.term.node)
    client.world.run(40)
    assert client.steps() == SECOND_STEP


def test_without_the_lease_the_ranks_obey_and_recover_and_the_command_is_warned():
    client = Client()
    for node in client.world.living():
        client.world.lose_leases(node)
    client.ask(SECOND_STEP)
    client.world.kill(client.world.named("b"))
    client.world.run(20)
    assert [answer.ok for answer in client.answers] == [False]
    assert client.steps() == SECOND_STEP and len(client.world.oracle.incidents) == 1
