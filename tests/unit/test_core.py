"""The coordinator's decisions, with no process or clock."""

import logging

import pytest
from hypothesis import given, strategies

from samestep._agent.devices import Devices, GpuView
from samestep._coordinator.core import hangs, wording
from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.effects import Send
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.core.resume import NoPlan, choose_plan
from samestep._coordinator.trace import DecisionTrace
from samestep._protocol import messages as m
from samestep._protocol.cluster import Ports
from samestep._protocol.points import Holdings, Phase, Point, Policy, Position, Resumable, ranks_in, to_spans
from samestep._protocol.settings import History, JobSettings
from tests.simulation.world import World

ENTRY = Point(6, Phase.ENTRY)
COMMIT = Point(5, Phase.COMMIT)
RETURN = Point(5, Phase.RETURN)


def position(at=ENTRY, repeats_from=COMMIT, donates=True, committed=5, undecided=False, policy=Policy.SETTLED):
    return Position(
        at, "step", committed, committed + 1, policy, undecided, repeats_from, 1 if donates else None, Holdings()
    )


def snapshot_store(*points, committed=5, whole_after=()):
    snapshots = tuple(Resumable(point, 6, "step", (to_spans((0, 1)),)) for point in points)
    return Holdings(committed, committed + 1, Policy.SETTLED, snapshots, whole_after)


@pytest.mark.parametrize(
    ("survivor", "lost", "expected"),
    [
        (position(), snapshot_store(COMMIT, RETURN, ENTRY), ENTRY),
        (position(), snapshot_store(COMMIT, RETURN), RETURN),
        (position(), snapshot_store(COMMIT, committed=4), COMMIT),
        (position(at=RETURN), snapshot_store(COMMIT, RETURN, ENTRY), RETURN),
        (position(at=COMMIT), snapshot_store(COMMIT, RETURN, ENTRY), COMMIT),
        (position(donates=False), snapshot_store(ENTRY, COMMIT, whole_after=(5,)), ENTRY),
        (position(repeats_from=ENTRY), snapshot_store(COMMIT, RETURN), "rank 0 can't repeat"),
        (position(donates=False), snapshot_store(ENTRY, COMMIT), "the weights that ranks 0-1 shared"),
        (position(policy=Policy.REPLICAS_DIFFER), snapshot_store(ENTRY, COMMIT), "the weights that ranks 0-1 shared"),
        (position(), snapshot_store(), "the state of rank 1"),
    ],
)
def test_the_latest_point_that_all_can_reach(survivor, lost, expected):
    plan = choose_plan({0: survivor}, {1: lost})
    if isinstance(plan, NoPlan):
        assert expected in wording.describe_obstacle(plan.obstacle)
    else:
        assert plan.point == expected


@given(strategies.sets(strategies.integers(0, 40)))
def test_any_set_of_replicas_survives_its_short_form(ranks):
    assert list(ranks_in(to_spans(tuple(ranks)))) == sorted(ranks)
    assert len(to_spans(tuple(range(3, 16384, 8)))) == 1


class OneNodeJob:
    def __init__(self, **settings):
        self.core = Coordinator(Membership(JobSettings(3, **settings), 0, "a", 0, 0.0), History())
        self.now = 0.0
        is_transparent = settings.get("is_transparent", False)
        options = {"spares": 1, "uses_samestep": not is_transparent, "is_transparent": is_transparent}
        self.send(m.Join("a", "a", 3, Ports(0, 0, 0, 0), ("host",), **options))
        self.core.on_persisted(1, 0.0)

    def send(self, message):
        return [effect.message for effect in self.core.from_agent("a", message, self.now) if isinstance(effect, Send)]

    def heartbeat(self, seconds, activity, stopped=()):
        """Returns who is killed within that time."""
        killed = []
        began = self.now
        while self.now < began + seconds and not killed:
            self.now += 0.2
            workers = [
                m.WorkerActivity(f"worker-{rank + 1}", v, self.now - began if rank in stopped else 0.0, rank in stopped)
                for rank, v in enumerate(activity)
            ]
            self.send(m.Heartbeat(tuple(workers)))
            sent = [effect.message for effect in self.core.tick(self.now) if isinstance(effect, Send)]
            for order in [order for order in sent if isinstance(order, m.TakeStacks)]:
                sent += self.send(m.StacksTaken(order.ticket, ()))
            killed = [order.worker for order in sent if isinstance(order, m.Kill)]
        return killed


def in_region(region, waiting):
    return m.Activity(region, calls=5, steps=5, ticks=1, waiting=waiting)


@pytest.mark.parametrize(
    ("region", "timeout_s", "limit_s"),
    [
        (m.Region.STEP, None, hangs.STEP_DEFAULT_S),
        (m.Region.FIRST_STEPS, None, hangs.SLOW_WORK_DEFAULT_S),  # a cold compile cache is not a hang
        (m.Region.STEP, 3, 3),
        (m.Region.PROTECTED, 3, 30),
    ],
)
def test_only_the_rank_that_holds_up_the_others_is_replaced(region, timeout_s, limit_s):
    job = OneNodeJob(hang_timeout_s=timeout_s)
    activity = [in_region(region, waiting=rank != 1) for rank in range(3)]
    assert job.heartbeat(limit_s - 1, activity) == []
    assert job.heartbeat(2, activity) == ["worker-2"]


def test_a_job_that_is_slow_or_suspended_as_a_whole_replaces_no_one():
    busy = [in_region(m.Region.STEP, waiting=False)] * 3
    assert OneNodeJob(hang_timeout_s=1).heartbeat(60, busy) == []
    assert OneNodeJob(hang_timeout_s=1).heartbeat(60, busy, stopped=[0, 1, 2]) == []
    assert OneNodeJob(hang_timeout_s=1).heartbeat(60, busy, stopped=[2]) == ["worker-3"]


@pytest.mark.parametrize(("lost_committed", "forward"), [(5, False), (6, True)])
def test_one_witness_of_a_commit_takes_all_forward(lost_committed, forward):
    job = OneNodeJob()
    job.send(m.Exited("worker-3", -9, snapshot_store(ENTRY, committed=lost_committed)))
    job.send(m.Relayed("worker-1", m.Parked(1, position(undecided=True))))
    assert job.send(m.Relayed("worker-2", m.Parked(0, position(undecided=True)))) == [], "a stale report counted"
    sent = job.send(m.Relayed("worker-2", m.Parked(1, position(undecided=True))))
    assert sent == [m.Tell(("worker-1", "worker-2"), m.CommitDecision(forward))]


def test_the_trace_shows_a_recovery_but_no_heartbeat_or_variable(caplog):
    caplog.set_level(logging.DEBUG, "samestep")
    core = OneNodeJob().core
    trace = DecisionTrace(core.job)
    for message in (m.Heartbeat(()), m.Imports(("numpy",), {"TOKEN": "hunter2"}, True), m.Exited("worker-3", -9, None)):
        trace.on_agent_message("a", message)
        trace.on_decided(core.from_agent("a", message, 0.0))
    assert [record.message for record in caplog.records if record.levelno == logging.INFO] == [
        "recovery HALTING in generation 1 (unplanned, live): rank 2 killed by SIGKILL; waiting for ranks 0-1"
    ]
    assert "Halt(generation=1)" in caplog.text and "Imports" in caplog.text
    assert "Heartbeat" not in caplog.text and "hunter2" not in caplog.text


def test_ranks_that_disagree_for_a_while_end_the_job():
    job = OneNodeJob()
    activity = [m.Activity(m.Region.STEP, 5, 5, function) for function in ("train", "train", "evaluate")]
    job.heartbeat(0.3, activity)
    assert job.core.job.ending is None
    job.heartbeat(1, activity)
    assert "ranks 0-1 called train() at step 5; rank 2 called evaluate() at step 5" in job.core.job.ending.reason


def test_a_transparent_move_goes_through_its_stages():
    job = OneNodeJob(is_transparent=True)
    old = ("worker-1", "worker-2", "worker-3")
    new = ("worker-1", "worker-4", "worker-3")

    def report(workers, message):
        return [sent for worker in workers for sent in job.send(m.Relayed(worker, message))]

    job.heartbeat(0.1, [in_region(m.Region.STEP, waiting=False)] * 3)
    job.core.from_client(0, m.AskMove(1), job.now)
    assert report(["worker-4"], m.ReadyForDump(7)) == [m.Tell(old, m.Hold(1, ()))]
    counts = (m.CollectiveCount("default", to_spans((0, 1, 2)), 9),)
    assert report(old, m.CollectivesCounted(counts)) == [m.Tell(old, m.Hold(2, counts))]
    assert report(old, m.Acknowledged(2, 5)) == [m.Tell(old, m.Disconnect(3))]
    assert report(old, m.Acknowledged(3, 5)) == [m.Tell(("worker-2",), m.Dump(3, ("host", 7), False))]
    assert report(["worker-4"], m.ProcessRestored(1, 1.0)) == [
        m.Tell(("worker-2",), m.Terminate(0)),
        m.Tell(new, m.Reconnect(1)),
    ]
    report(new, m.Running(1))
    assert job.core.job.incidents == 1 and not job.core.job.moves.queue


def test_sigterm_to_a_replacement_moves_its_rank_once_it_has_it():
    world = World()
    world.run(3)
    world.kill(node := world.named("b"))
    world.run(5, until=lambda: node.workers)
    next(iter(node.workers.values())).send(m.WantsMove())
    world.run(5)
    assert [(i.kind, i.ranks) for i in world.oracle.incidents] == [("unplanned", (1,)), ("planned", (1,))]


@pytest.mark.parametrize("seed", range(5))
def test_survivors_of_a_long_wait_are_not_taken_for_stuck(seed):
    world = World(seed, spares=0)
    world.run(3)
    world.cut_power(world.named("b"))
    world.run(3 * hangs.STEP_DEFAULT_S)
    world.add("d")
    world.run(10)
    assert [(i.ranks, i.recovery) for i in world.oracle.incidents] == [((1,), "live")]


def test_a_replacement_gets_a_free_gpu_at_its_local_rank():
    devices = Devices(["a", "b", "c"], workers=2)
    first = [devices.assign(f"first{rank}", rank, is_first=True) for rank in range(2)]
    assert first == [GpuView("a", 0, None), GpuView("b", 1, None)]
    assert devices.upcoming_views(1) == {GpuView("c", 0, "c,b,a"), GpuView("c", 1, "a,c,b")}
    devices.release("first0")
    assert devices.assign("spare", 0, is_first=False) == GpuView("c", 0, "c,b,a")
    assert devices.assign("mover", 1, is_first=False) == GpuView("a", 1, "b,a,c")
    assert devices.assign("with none free", 0, is_first=False).gpu == "c"
