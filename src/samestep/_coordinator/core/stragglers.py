"""Finds a rank that stays slower than its peers, which are the ranks with the same role."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median
from weakref import WeakKeyDictionary

from samestep._coordinator.core.health_policy import record_verdict
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import RankSlot, Worker
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.messages import StepTimed

SYMPTOM = "straggler"
LEAST_WINDOWS = 5
_COMPARE_EVERY_S = 1.0
_LEAST_SHARE_OF_A_STEP = 0.05  # a rank that is late by less holds no one back
_LEAST_DELAY_S = 0.002  # and below this, caches and timers decide


@dataclass(slots=True)
class _WorkerTimes:
    latest: StepTimed
    is_compared: bool = False  # `latest` has gone into `ratios`
    ratios: list[tuple[float, float]] = field(default_factory=list)  # when, and its work over that of its peers


@dataclass(slots=True)
class _RankBaseline:
    fair_ratio: float  # how much longer than its peers it rightly works
    slow_worker: str | None = None  # the straggler, until its successor has been judged


class StragglerDetector:
    """Flags a slow worker for the health policy to move. If its successor is as slow, the rank has more work."""

    def __init__(self, job: JobModel) -> None:
        self._job = job
        self._membership = job.membership
        self._limits = job.membership.settings.health_policy
        self._compared_at = 0.0
        # Each entry goes with its worker, or with its rank slot when the script starts again.
        self._times: WeakKeyDictionary[Worker, _WorkerTimes] = WeakKeyDictionary()
        self._baselines: WeakKeyDictionary[RankSlot, _RankBaseline] = WeakKeyDictionary()

    def fair_ratio(self, slot: RankSlot) -> float:
        baseline = self._baselines.get(slot)
        return baseline.fair_ratio if baseline else 1.0

    def inherit_fair_ratio(self, slot: RankSlot, ratio: float) -> None:
        if ratio != 1:
            self._baselines[slot] = _RankBaseline(ratio)

    def on_step_timed(self, worker: Worker, report: StepTimed) -> None:
        times = self._times.get(worker)
        if times is None:
            self._times[worker] = _WorkerTimes(report)
        else:
            times.latest = report
            times.is_compared = False

    def on_tick(self) -> None:
        membership = self._membership
        if self._job.recovery or membership.now - self._compared_at < _COMPARE_EVERY_S:
            return
        self._compared_at = membership.now
        by_role = defaultdict(list)
        for worker in membership.holders():
            times = self._times.get(worker)
            if times:
                by_role[times.latest.role].append((worker, times))
        for peers in by_role.values():
            if len(peers) > 1:
                self._compare(peers)

    def _compare(self, peers: list[tuple[Worker, _WorkerTimes]]) -> None:
        peers.sort(key=lambda pair: pair[1].latest.work_s)
        others = len(peers) - 1
        middle = others // 2  # the median among the others; of two, the slower
        for index, (worker, times) in enumerate(peers):
            if not times.is_compared:
                _, usual = peers[middle + 1 if index <= middle else middle]
                self._add_ratio(times, usual.latest.work_s)
                if len(times.ratios) >= LEAST_WINDOWS:
                    self._judge(worker, times, usual.latest.work_s, others)

    def _add_ratio(self, times: _WorkerTimes, usual_s: float) -> None:
        now = self._membership.now
        latest = times.latest
        matters = latest.work_s - usual_s >= max(_LEAST_DELAY_S, _LEAST_SHARE_OF_A_STEP * latest.step_s)
        times.is_compared = True
        times.ratios.append((now, latest.work_s / usual_s if matters and usual_s > 0 else 1.0))
        while len(times.ratios) > LEAST_WINDOWS and now - times.ratios[1][0] >= self._limits.slow_for_s:
            del times.ratios[0]

    def _judge(self, worker: Worker, times: _WorkerTimes, usual_s: float, peers: int) -> None:
        slot = self._membership.rank_slots[worker.rank]
        ordered = sorted(ratio for _, ratio in times.ratios)
        ratio = median(ordered)
        baseline = self._baselines.get(slot)
        if baseline is None:
            # Rank 0 often has work of its own, so it counts as slow only once it gets slower.
            baseline = _RankBaseline(ratio if slot.rank == 0 else 1.0)
            self._baselines[slot] = baseline
        observed_s = self._membership.now - times.ratios[0][0]
        if observed_s < self._limits.slow_for_s:
            return

        def verdict(action: Action, reason: str) -> HealthVerdict:
            work_ms = times.latest.work_s * 1000
            evidence = (
                f"its own work takes {work_ms:.1f} ms a step, against {usual_s * 1000:.1f} ms on {peers} like it",
                f"ratios over {observed_s:.0f} s: {' '.join(f'{value:.2f}' for _, value in times.ratios[-20:])}",
            )
            node = self._membership.node_of(slot.rank)
            return HealthVerdict(node.name, action, SYMPTOM, reason, evidence, f"rank {slot.rank}")

        limit = self._limits.slow_ratio * baseline.fair_ratio
        if baseline.slow_worker not in (None, worker.name):  # this is the successor of a straggler
            baseline.slow_worker = None
            # With the whole margin, noise about the limit would move the rank again and again.
            if ratio >= (1 + self._limits.slow_ratio) / 2 * baseline.fair_ratio:
                baseline.fair_ratio = ratio
                what = f"rank {slot.rank} is still {ratio - 1:.0%} slower after its move"
                record_verdict(self._job, verdict(Action.IGNORE, f"{what}, so its own work must be slower"))
        elif ordered[len(ordered) // 5] >= limit and not worker.verdict:  # it was slow in four windows of five
            baseline.slow_worker = worker.name
            slow = verdict(Action.MOVE, f"rank {slot.rank} works {ratio - 1:.0%} longer than ranks like it")
            worker.flag(slow)
            record_verdict(self._job, slow)
        elif ratio < limit and worker.verdict and worker.verdict.sign == SYMPTOM:
            baseline.slow_worker = None
            worker.unflag()
