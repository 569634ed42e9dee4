"""How long a rank that makes no progress is left alone, by the signs of work that it shows."""

import pytest

from samestep._agent.work_signs import Usage, judge
from samestep._coordinator.core.hangs import BETWEEN_DEFAULT_S, HangLimits, find_stuck
from samestep._coordinator.core.members import RankSlot, Worker
from samestep._protocol.messages import Activity, Region, Work, WorkerActivity


@pytest.mark.parametrize(
    ("usage", "work"),
    [
        (Usage(1), Work.NONE),
        (Usage(1, cpu_s=1.0), Work.NONE),  # a thread of NCCL's spins while the script sleeps
        (Usage(1, stack_changes=3, cpu_s=0.005, own_cpu_s=0.005), Work.NONE),  # it polls
        (Usage(1, bytes=5000), Work.NONE),  # a logger's thread writes
        (Usage(1, cpu_s=1.0, own_cpu_s=1.0), Work.BUSY),
        (Usage(1, awaits_disk=True), Work.BUSY),
        (Usage(1, stack_changes=1, cpu_s=0.5), Work.ADVANCING),
        (Usage(1, own_bytes=5000, bytes=5000), Work.ADVANCING),
        (Usage(1, bytes=1 << 20), Work.ADVANCING),
    ],
)
def test_what_counts_as_work(usage, work):
    assert judge(Usage(0), usage) == work


@pytest.mark.parametrize(
    ("work", "works_for", "stuck_after"),
    [(Work.NONE, 1000, 1), (Work.BUSY, 1000, 10), (Work.ADVANCING, 1000, 100), (Work.ADVANCING, 30, 31)],
)
def test_every_kind_of_work_has_a_bound(work, works_for, stuck_after):
    """Both figures are in multiples of the limit."""
    worker = Worker("worker", "node", 0, progress_at=0.0, alive_at=0.0)
    limits = HangLimits(None, rank_slots=[RankSlot(0)])
    now = 0.0
    while not find_stuck([worker], 0.0, limits, now):
        now += BETWEEN_DEFAULT_S / 4
        seen = work if now <= works_for * BETWEEN_DEFAULT_S else Work.NONE
        worker.on_heartbeat(WorkerActivity("worker", Activity(Region.BETWEEN), 0.0, False, seen), now)
    assert int(now / BETWEEN_DEFAULT_S) == stuck_after
