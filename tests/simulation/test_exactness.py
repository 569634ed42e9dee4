"""The job's verdict on its own result, --strict, replicas that part after a recovery, and crash loops."""

import signal
from itertools import pairwise

import pytest
from msgspec import structs

from samestep._coordinator.core.causes import WorkerExited, WorkerRaised
from samestep._coordinator.core.crash_loops import MOST_SHORT_LIVES, SHORT_LIFE_STEPS, ShortLives
from samestep._coordinator.core.effects import Record, Say, Send
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.exactness import ExactnessRecord, PastRecovery
from samestep._protocol.points import CHECKSUM_SLICES, Policy, to_spans
from samestep._protocol.settings import History
from samestep._tools.report.cost_estimate import ReportInputs
from samestep._tools.report.history import RunHistory
from samestep._tools.report.page import render_report
from samestep._tools.report.state import state_of
from samestep._tools.report.summary import build_report, summarize
from samestep._worker.machine.votes import is_checked_after_recovery
from tests.simulation.workers import Worker
from tests.simulation.world import CHECKPOINT_STEP, World

TEACHER = "`trainer.teacher` changes each step and is not attached"
UNCARRIED = m.WorkerNotice(f"warning: {TEACHER}", uncarried=True)
OTHER_BATCH = m.WorkerNotice("its batch differs", inexact=True)
GOOD = (0,) * CHECKSUM_SLICES
FLIPPED = (1, *GOOD[1:])
APART = (2,) * CHECKSUM_SLICES
FAR_APART = (3,) * CHECKSUM_SLICES


class WatchedWorld(World):
    def __init__(self, is_strict=False, **options):
        super().__init__(**{"steps": 10**6, "layout": "replicas", "local_spares": 1, **options})
        self.configure(is_strict=is_strict)
        self.effects = []
        self.listeners.append(lambda _, effect: self.effects.append(effect))
        self.weights = {}  # by rank, where they are not GOOD
        self.signs = {}  # of the gradients, by rank, where they are not 0

    @property
    def job(self):
        return self.terms[max(self.terms)].core.job

    @property
    def events(self):
        return [effect.event for effect in self.effects if isinstance(effect, Record)]

    def said(self, text):
        return [effect.text for effect in self.effects if isinstance(effect, Say) and text in effect.text]

    def sent(self, kind):
        messages = [effect.message for effect in self.effects if isinstance(effect, Send)]
        return [one for message in messages if isinstance(one := getattr(message, "order", message), kind)]

    def holder(self, rank):
        return next(node.holders[rank] for node in self.living() if rank in node.holders)

    def train(self, steps):
        last = self.oracle.last_vote[1] + steps
        self.run(30 + steps, until=lambda: self.oracle.last_vote[1] >= last or self.oracle.endings)
        return self

    def lose(self, rank, status=-signal.SIGKILL):
        incidents = len(self.oracle.incidents)
        worker = self.holder(rank)
        worker.node.end_worker(worker, status)
        self.run(20, until=lambda: len(self.oracle.incidents) > incidents or self.oracle.endings)

    def finish(self):
        self.steps = self.oracle.last_vote[1] + 5
        self.run(30)
        return {order.last_line for order in self.sent(m.Shutdown)}

    def part(self, weights):
        self.weights = weights
        worker = self.holder(0)
        self.run(5, until=lambda: worker.is_computing)
        worker.send(m.ReplicasDiffer(worker.at.call))
        self.train(3)

    def inexact_by_incident(self):
        return [incident["inexact"] for incident in summarize(self.events)["incidents"]]


@pytest.fixture(autouse=True)
def checksums(monkeypatch):
    send = Worker.send
    obey = Worker.obey

    def send_with_checksums(self, report):
        if isinstance(report, m.Parked) and self.replicas:
            replicas = to_spans(self.replicas)
            sets = ((replicas, self.world.weights.get(self.rank, GOOD)),)
            signs = 0, ((replicas, self.world.signs.get(self.rank, 0)),)
            report = structs.replace(report, checksums=m.Checksums(sets, 1, gradient_signs=signs))
        send(self, report)

    def obey_repair(self, order):
        if isinstance(order, m.Repair):
            self.world.weights[self.rank] = self.world.weights.get(order.donors[0][1].rank, GOOD)
        obey(self, order)

    monkeypatch.setattr(Worker, "send", send_with_checksums)
    monkeypatch.setattr(Worker, "obey", obey_repair)


# The verdict.


def test_state_that_cannot_be_carried_is_one_warning_until_there_is_a_recovery():
    world = WatchedWorld(nodes=8).train(3)
    for rank in range(8):
        world.holder(rank).send(UNCARRIED)
    assert world.finish() == {""}
    assert world.said(TEACHER) == [f"warning: {TEACHER}"]
    assert (summarize(world.events)["inexact"], summarize(world.events)["uncarried"]) == ([], [TEACHER])


def test_it_makes_every_recovery_inexact_before_and_after_it_is_found_in_every_view():
    world = WatchedWorld().train(3)
    world.lose(1)
    world.train(3).migrate(world.named("b"))
    world.train(10).holder(0).send(UNCARRIED)
    world.train(2).lose(2)
    world.terms[0].decide(world.terms[0].core.from_client, 0, m.AskStatus())
    assert world.effects[-1].answer.inexact == (TEACHER,)
    (last_line,) = world.finish()
    assert "inexact" in last_line and TEACHER in last_line
    assert world.inexact_by_incident() == [[TEACHER]] * 3
    history = RunHistory("run", world.events)
    assert state_of(history).status.inexact == (TEACHER,)
    page = render_report(build_report([history], ReportInputs()), [history])
    assert f"The result is inexact: {TEACHER}" in page


def test_a_new_coordinator_has_the_verdict_and_what_was_found_while_there_was_none():
    world = WatchedWorld().train(3)
    world.lose(1)
    world.holder(1).send(OTHER_BATCH)
    world.train(10).kill_agent(world.named("a"))
    world.holder(2).send(UNCARRIED)
    (last_line,) = world.train(10).finish()
    assert len(world.terms) == 2 and OTHER_BATCH.text in last_line and TEACHER in last_line
    assert world.inexact_by_incident() == [["on rank 1, its batch differs", TEACHER], [TEACHER]]


@pytest.mark.parametrize(
    ("earlier", "has_checkpoint", "reasons"),
    [
        (ExactnessRecord(uncarried=(TEACHER,)), True, (TEACHER,)),
        (ExactnessRecord(inexact=("why",), recoveries=(PastRecovery(0, 2),)), True, ("why",)),
        (ExactnessRecord(("why",), (TEACHER,), (PastRecovery(0, 2),)), False, ()),
        (ExactnessRecord(), True, ()),
    ],
)
def test_a_resumed_run_keeps_the_verdict_unless_it_starts_from_scratch(earlier, has_checkpoint, reasons):
    world = WatchedWorld()
    world.history = History(CHECKPOINT_STEP, 0, earlier)
    world.checkpoint = CHECKPOINT_STEP if has_checkpoint else None
    assert world.train(8).job.exactness.record.inexact == reasons


def test_what_a_resumed_rank_or_a_survivor_says_is_not_lost():
    world = WatchedWorld()
    world.checkpoint = CHECKPOINT_STEP
    world.run(10, until=lambda: any(node.workers for node in world.living()))
    next(worker for node in world.living() for worker in node.workers.values()).send(OTHER_BATCH)
    assert len(world.train(8).job.exactness.record.inexact) == 1

    world = WatchedWorld().train(3)
    world.lose(1)
    world.holder(2).send(OTHER_BATCH)
    assert world.train(2).inexact_by_incident() == [["on rank 2, its batch differs"]]


# --strict.


def assert_stopped_with_step(world, step, cause):
    world.run(20)
    (ending,) = world.oracle.endings
    assert ending.status == 1 and cause in ending.reason and "leave out --strict" in ending.reason
    assert {order.last_line for order in world.sent(m.Shutdown)} == {ending.reason}
    assert world.job.exactness.last_exact_checkpoint.step == step


@pytest.mark.parametrize("layout", ["replicas", "backups"])
def test_strict_saves_the_step_at_which_it_finds_state_that_cannot_be_carried(layout):
    world = WatchedWorld(is_strict=True, layout=layout).train(5)
    world.holder(1).send(UNCARRIED)
    world.run(20)
    assert_stopped_with_step(world, world.oracle.last_vote[1] + 1, TEACHER)


@pytest.mark.parametrize("layout", ["replicas", "backups"])
def test_strict_lets_no_rank_go_on_with_a_replacement_that_is_known_to_be_wrong(layout):
    world = WatchedWorld(is_strict=True, layout=layout).train(5)
    node = world.named("b")
    world.run(5, until=lambda: node.holders[1].is_computing)
    node.end_worker(node.holders[1], -signal.SIGKILL)
    world.run(10, until=lambda: node.workers)
    next(iter(node.workers.values())).send(OTHER_BATCH)
    assert_stopped_with_step(world, world.oracle.last_vote[1] + 1, OTHER_BATCH.text)
    assert not world.sent(m.Go)


@pytest.mark.parametrize(("notice", "culprit"), [(OTHER_BATCH, -1), (UNCARRIED, 0)])
def test_strict_goes_back_to_the_step_of_the_recovery_that_turns_out_to_be_inexact(notice, culprit):
    world = WatchedWorld(is_strict=True).train(5)
    steps = []
    for _ in range(12):
        world.lose(1)
        steps.append(world.job.exactness.record.recoveries[-1].step)
        world.train(4)
    saves = world.sent(m.Save)
    assert [save.steps for save in saves] == steps
    assert all(steps[0] in save.kept_steps for save in saves[1:])
    world.holder(1).send(notice)
    assert_stopped_with_step(world, steps[culprit], notice.text.removeprefix("warning: "))
    assert world.sent(m.Save) == saves, "inexact state was saved"
    assert (f"step-{steps[-1]}" in world.job.exactness.inexact_paths()) == (culprit == 0)


def test_strict_knows_the_last_exact_step_after_the_coordinators_node_is_lost():
    world = WatchedWorld(is_strict=True, layout="backups").train(5)
    world.cut_power(world.named("a"))
    world.run(30, until=lambda: world.oracle.incidents)
    (save,) = world.sent(m.Save)
    world.train(5).holder(0).send(OTHER_BATCH)
    assert_stopped_with_step(world, save.steps, OTHER_BATCH.text)


# Replicas that differ after a recovery.


def blamed_nodes(world):
    return [event.node for event in world.events if isinstance(event, events.VerdictLogged)]


@pytest.mark.parametrize(
    ("nodes", "lost", "weights", "steps_later"),
    [
        (2, [1], {1: APART}, 1),
        (2, [0], {0: FLIPPED}, 1),
        (3, [1], {1: APART}, 100),
        (3, [1], {1: FLIPPED}, 2),
        (2, [1], {1: (1, 1, *GOOD[2:])}, 100),
        (3, [0, 1], {0: APART, 1: APART}, 1),  # the majority is wrong
    ],
)
def test_lost_state_blames_no_node_and_is_undone_from_the_older_replicas(nodes, lost, weights, steps_later):
    world = WatchedWorld(nodes=nodes).train(3)
    for rank in lost:
        world.lose(rank)
    world.train(steps_later).part(dict(weights))
    assert set(world.weights.values()) == {GOOD} and world.said("made equal again")
    assert not (blamed_nodes(world) or world.oracle.endings)
    assert len(world.oracle.incidents) == len(lost)
    assert "differ after it" in world.inexact_by_incident()[0][0]


def test_state_that_stays_wrong_ends_the_repairs_and_not_the_job():
    world = WatchedWorld().train(3)
    world.lose(1)
    for _ in range(3):
        world.train(10).part({1: APART})
    assert len(world.sent(m.Repair)) == 2 and not (blamed_nodes(world) or world.oracle.endings)
    assert Policy.REPLICAS_DIFFER in world.holder(0).progress.policy


@pytest.mark.parametrize(("rank", "steps_later"), [(1, 40), (2, 1)])
def test_a_flipped_bit_long_after_a_recovery_or_on_a_survivor_is_corruption(rank, steps_later):
    world = WatchedWorld().train(3)
    world.lose(1)
    world.train(steps_later).part({rank: FLIPPED})
    assert blamed_nodes(world) == ["abc"[rank]]
    assert world.inexact_by_incident()[0] == []


@pytest.mark.parametrize("nodes", [2, 3])
def test_ranks_that_stop_averaging_their_gradients_after_a_recovery_are_left_alone(nodes):
    world = WatchedWorld(nodes=nodes).train(3)
    world.lose(1)
    world.signs = {1: 1, 2: 2}
    world.train(4).part({1: APART, 2: FAR_APART})
    assert not world.sent(m.Repair) and world.finish() == {""}


def test_strict_stops_when_replicas_part_after_a_recovery():
    world = WatchedWorld(is_strict=True).train(3)
    world.lose(1)
    world.train(5).part({1: APART})
    (save,) = world.sent(m.Save)
    assert_stopped_with_step(world, save.steps, "differ after it")


def test_replicas_are_compared_soon_after_lost_state_takes_effect_and_rarely_in_all():
    checked = [calls for calls in range(1, 10**5) if is_checked_after_recovery(calls)]
    assert all(later - earlier <= max(1, earlier / 16) for earlier, later in pairwise(checked))
    assert len(checked) < 250


# Crash loops and busy ranks.


def test_an_exception_that_the_first_worker_had_too_gets_more_tries():
    def count_tries(first_cause):
        lives = ShortLives()
        lives.on_death(first_cause, None)
        while not lives.is_crash_loop:
            lives.on_death(WorkerRaised(f"raised OSError: sample {lives.count}"), 1)
        return lives.count

    assert (count_tries(WorkerExited(-signal.SIGKILL)), count_tries(WorkerRaised("raised OSError: x"))) == (5, 20)


def test_a_recovery_waits_beyond_the_spare_timeout_for_a_rank_that_is_busy():
    world = WatchedWorld().train(3)
    busy = world.holder(0)
    world.run(5, until=lambda: busy.is_computing)
    busy.work = m.Work.ADVANCING
    busy.wake = lambda: None
    world.lose(1)
    world.run(2 * world.settings.spare_timeout_s)
    del busy.wake
    busy.wake()
    world.train(3)
    assert [incident.ranks for incident in world.oracle.incidents] == [(1,)] and not world.oracle.endings


@pytest.mark.parametrize(
    ("status", "steps_lived", "ends"),
    [(-signal.SIGSEGV, 2, True), (3, 10, True), (-signal.SIGKILL, 1, False), (3, SHORT_LIFE_STEPS + 3, False)],
)
def test_only_replacements_that_keep_dying_young_by_their_own_fault_end_the_job(status, steps_lived, ends):
    world = WatchedWorld(spares=0).train(3)
    world.lose(1)
    for _ in range(MOST_SHORT_LIVES if ends else 3 * MOST_SHORT_LIVES):
        assert not world.oracle.endings
        world.train(steps_lived).lose(1, status)
    assert ["crash loop" in ending.reason for ending in world.oracle.endings] == [True] * ends
    assert len(world.sent(m.Save)) == ends
