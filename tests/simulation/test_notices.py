"""What is saved when the scheduler wants nodes back."""

import random

import pytest

from samestep._coordinator.core.effects import Record, Send
from samestep._protocol import events
from samestep._protocol import messages as m
from tests.simulation.world import World

SPOT = m.Reclaimed("has a termination notice", is_for_good=True, within_s=30.0)
CORDON = m.Reclaimed("is cordoned", is_for_good=True)
DRAIN = m.Reclaimed("is being drained", may_stay=True)


class Job:
    def __init__(self, seed=0, **options):
        self.world = World(seed, steps=10_000, **options)
        self.saved = []  # steps
        self.proposals = 0  # of background checkpoints, which the simulated workers never stage
        self.world.listeners.append(self.note)
        self.world.run(60, until=lambda: self.step > 5 and self.world.now > 5)

    def note(self, _, effect):
        if isinstance(effect, Record) and isinstance(effect.event, events.Checkpointed):
            self.saved.append(effect.event.step)
        elif isinstance(effect, Send) and isinstance(effect.message, m.Tell):
            self.proposals += effect.message.order == m.Propose(m.StepRequest.CHECKPOINT)

    @property
    def step(self):
        return self.world.oracle.last_vote[1] + 1

    def notify(self, notice, names):
        for name in names:
            self.world.named(name).report(notice)


@pytest.mark.parametrize("layout", ["backups", "replicas"])
@pytest.mark.parametrize("spares", ["", "d"])
def test_a_notice_on_every_node_saves_the_step_once_and_training_goes_on(layout, spares):
    job = Job(spares=len(spares), layout=layout)
    noticed_in = job.step
    job.notify(SPOT, "abc" + spares)
    job.world.run(3)
    assert job.saved and job.saved[0] >= noticed_in
    job.world.run(27)
    assert len(job.saved) == 1 and job.step > job.saved[0] + 5
    assert not job.world.oracle.incidents and not job.world.oracle.endings


def test_a_later_notice_saves_again():
    job = Job(spares=0)
    job.notify(SPOT, "ab")
    job.world.run(20)
    noticed_in = job.step
    job.notify(SPOT, "c")
    job.world.run(3)
    assert job.saved[0] < noticed_in <= job.saved[1]


@pytest.mark.parametrize(("notice", "names"), [(SPOT, "b"), (CORDON, "abc"), (DRAIN, "abc")])
def test_one_notice_or_no_deadline_asks_for_a_checkpoint_without_a_pause(notice, names):
    job = Job(spares=0)
    generation = job.world.oracle.last_vote[0]
    job.notify(notice, names)
    job.world.run(2)
    assert job.proposals == 1 and job.world.oracle.last_vote[0] == generation


@pytest.mark.parametrize(("is_healthy", "proposals"), [(True, 0), (False, 1)])
def test_only_a_healthy_spare_makes_a_save_needless(is_healthy, proposals):
    job = Job(spares=1)
    if not is_healthy:
        job.world.warn(job.world.named("d"))
        job.world.run(1)
    job.notify(SPOT, "b")
    job.world.run(0.5)
    assert job.proposals == proposals and not job.saved


def test_moves_that_would_miss_the_deadline_do_not_put_off_the_save():
    job = Job(nodes=5, spares=4)
    job.notify(m.Reclaimed(SPOT.cause, is_for_good=True, within_s=1.0), "bcde")
    job.world.run(30)
    assert len(job.saved) == 1 and [incident.kind for incident in job.world.oracle.incidents] == ["planned"] * 4


def test_a_job_that_waits_for_a_spare_saves_and_stops_at_a_notice():
    job = Job(spares=0)
    job.world.cut_power(job.world.named("c"))
    job.world.run(15)
    job.notify(SPOT, "b")
    job.world.run(5)
    assert job.saved[0] >= job.step - 1 and [ending.status for ending in job.world.oracle.endings] == [75]


@pytest.mark.parametrize("seed", range(4))
def test_one_signalled_node_is_not_taken_for_all_by_a_new_coordinator(seed):
    job = Job(seed, spares=3)
    job.world.migrate(job.world.named("a"))
    job.world.run(10)
    job.world.cut_power(job.world.named("a"))  # the coordinator's, which now holds no rank
    for node in job.world.living():
        if node.name != "b":
            job.world.lose_leases(node)  # so that b is elected, and is the first to join
            job.world.after(3.5, lambda node=node: job.world.heal(node))
    job.world.terminate(job.world.named("b"))
    job.world.run(30)
    assert len(job.world.terms) > 1 and not job.world.oracle.endings


@pytest.mark.parametrize("seed", range(12))
def test_notices_in_the_middle_of_a_recovery_or_a_move_lose_nothing(seed):
    chance = random.Random(seed)
    job = Job(seed, spares=1, layout=chance.choice(["backups", "replicas"]), local_spares=chance.randint(0, 1))
    noticed_in = job.step
    fault = chance.choice([job.world.kill, job.world.migrate, job.world.migrate_rank])
    job.world.after(chance.uniform(0, 2), lambda: fault(job.world.named("b")))
    job.world.after(chance.uniform(0, 2), lambda: job.notify(SPOT, "abcd"))
    job.world.run(25)
    assert job.saved[0] >= noticed_in and job.step > job.saved[-1] + 5
    assert not job.world.oracle.went_to_disk
