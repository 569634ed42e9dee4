"""The coordinator's decisions, with no process or clock."""

import pytest
from hypothesis import given, strategies

from samestep._agent.devices import Devices, GpuView
from samestep._coordinator.core import hangs
from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.effects import Send
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.core.resume import NoPlan, choose_plan
from samestep._protocol import messages as m
from samestep._protocol.cluster import Ports
from samestep._protocol.points import Holdings, Phase, Point, Policy, Position, Resumable, ranks_in, to_spans
from samestep._protocol.settings import History, JobSettings
from tests.simulation.world import World

ENTRY, COMMIT, RETURN = Point(6, Phase.ENTRY), Point(5, Phase.COMMIT), Point(5, Phase.RETURN)


def position(at=ENTRY, repeats_from=COMMIT, donates=True, committed=5, undecided=False, policy=Policy.SETTLED):
    return Position(
        at, "step", committed, committed + 1, policy, undecided, repeats_from, 1 if donates else None, Holdings()
    )


def snapshot_store(*points, committed=5, whole_after=()):
    marks = tuple(Resumable(point, 6, "step", (to_spans((0, 1)),)) for point in points)
    return Holdings(committed, committed + 1, Policy.SETTLED, marks, whole_after)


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
    assert expected in plan.reason if isinstance(plan, NoPlan) else plan.point == expected


@given(strategies.sets(strategies.integers(0, 40)))
def test_any_set_of_replicas_survives_its_short_form(ranks):
    assert list(ranks_in(to_spans(tuple(ranks)))) == sorted(ranks)
    assert len(to_spans(tuple(range(3, 16384, 8)))) == 1


class Stage:
    def __init__(self, **settings):
        self.core, self.now = Coordinator(Membership(JobSettings(3, **settings), 0, "a", 0, 0.0), History()), 0.0
        self.send(m.Join("a", "a", 3, Ports(0, 0, 0, 0), ("host",)))
        self.core.on_persisted(1, 0.0)

    def send(self, message):
        return [effect.message for effect in self.core.from_agent("a", message, self.now) if isinstance(effect, Send)]

    def heartbeat(self, seconds, activity, stopped=()):
        """Returns who is killed within that time."""
        killed, began = [], self.now
        while self.now < began + seconds and not killed:
            self.now += 0.2
            signs = [
                m.WorkerActivity(f"worker-{rank + 1}", v, self.now - began if rank in stopped else 0.0, rank in stopped)
                for rank, v in enumerate(activity)
            ]
            self.send(m.Heartbeat(tuple(signs)))
            sent = [effect.message for effect in self.core.tick(self.now) if isinstance(effect, Send)]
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
    stage, activity = Stage(hang_timeout_s=timeout_s), [in_region(region, waiting=rank != 1) for rank in range(3)]
    assert stage.heartbeat(limit_s - 1, activity) == []
    assert stage.heartbeat(2, activity) == ["worker-2"]


def test_a_job_that_is_slow_or_suspended_as_a_whole_replaces_no_one():
    busy = [in_region(m.Region.STEP, waiting=False)] * 3
    assert Stage(hang_timeout_s=1).heartbeat(60, busy) == []
    assert Stage(hang_timeout_s=1).heartbeat(60, busy, stopped=[0, 1, 2]) == []
    assert Stage(hang_timeout_s=1).heartbeat(60, busy, stopped=[2]) == ["worker-3"]


@pytest.mark.parametrize(("lost_committed", "forward"), [(5, False), (6, True)])
def test_one_witness_of_a_commit_takes_all_forward(lost_committed, forward):
    stage = Stage()
    stage.send(m.Exited("worker-3", -9, snapshot_store(ENTRY, committed=lost_committed)))
    stage.send(m.Relayed("worker-1", m.Parked(1, position(undecided=True))))
    assert stage.send(m.Relayed("worker-2", m.Parked(0, position(undecided=True)))) == [], "a stale report counted"
    sent = stage.send(m.Relayed("worker-2", m.Parked(1, position(undecided=True))))
    assert sent == [m.Tell(("worker-1", "worker-2"), m.CommitDecision(forward))]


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
