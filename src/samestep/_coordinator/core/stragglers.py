"""Finds a rank that stays slower than those with the same role."""

from collections import defaultdict
from statistics import median

from samestep._coordinator.core import health_policy
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.membership import RankSlot, Worker
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.messages import StepTimed

SIGN = "straggler"
LEAST_WINDOWS = 5
_LOOK_EVERY_S = 1.0
_LEAST_SHARE_OF_A_STEP = 0.05  # a rank that is late by less holds no one back
_LEAST_DELAY_S = 0.002  # and below this, caches and timers decide


def watch(job: JobModel) -> None:
    membership = job.membership
    if job.recovery or membership.now - job.care.compared_at < _LOOK_EVERY_S:
        return
    job.care.compared_at = membership.now
    roles: dict[int, list[tuple[Worker, StepTimed]]] = defaultdict(list)
    for worker in membership.holders():
        if worker.worked:
            roles[worker.worked.role].append((worker, worker.worked))
    for alike in [alike for alike in roles.values() if len(alike) > 1]:
        alike.sort(key=lambda pair: pair[1].work_s)
        for place, (worker, worked) in enumerate(alike):
            if worked is not worker.compared:
                middle = (len(alike) - 1) // 2  # among the others; of two, the slower
                usual_s = alike[middle + (place <= middle)][1].work_s
                _compare(job, worker, worked, usual_s, len(alike) - 1)


def _compare(job: JobModel, worker: Worker, worked: StepTimed, usual_s: float, peers: int) -> None:
    membership, rank_slot, limits = job.membership, job.membership.rank_slots[worker.rank], job.membership.settings.care
    matters = worked.work_s - usual_s >= max(_LEAST_DELAY_S, _LEAST_SHARE_OF_A_STEP * worked.step_s)
    worker.compared, ratios = worked, worker.ratios
    ratios.append((membership.now, worked.work_s / usual_s if matters and usual_s > 0 else 1.0))
    while len(ratios) > LEAST_WINDOWS and membership.now - ratios[1][0] >= limits.slow_for_s:
        del ratios[0]
    if len(ratios) < LEAST_WINDOWS:
        return
    ordered = sorted(ratio for _, ratio in ratios)
    if rank_slot.fair_ratio is None:  # rank 0 often has work of its own, so it counts as slow only once it gets slower
        rank_slot.fair_ratio = median(ordered) if rank_slot.rank == 0 else 1.0
    if membership.now - ratios[0][0] < limits.slow_for_s:
        return
    limit, ratio = limits.slow_ratio * rank_slot.fair_ratio, median(ordered)
    evidence = (
        f"its own work takes {worked.work_s * 1000:.1f} ms a step, against {usual_s * 1000:.1f} ms on {peers} like it",
        f"ratios over {membership.now - ratios[0][0]:.0f} s: {' '.join(f'{value:.2f}' for _, value in ratios[-20:])}",
    )
    if rank_slot.slow_worker not in (None, worker.name):
        _review_move(job, rank_slot, ratio, evidence)
    elif ordered[len(ordered) // 5] >= limit and not worker.verdict:
        reason = f"rank {rank_slot.rank} works {ratio - 1:.0%} longer than ranks like it"
        rank_slot.slow_worker, worker.verdict = worker.name, _verdict(job, rank_slot, Action.MOVE, reason, evidence)
        health_policy.record(job, worker.verdict)
    elif ratio < limit and worker.verdict and worker.verdict.sign == SIGN:
        rank_slot.slow_worker = worker.verdict = None


def _review_move(job: JobModel, rank_slot: RankSlot, ratio: float, evidence: tuple[str, ...]) -> None:
    rank_slot.slow_worker = None
    # Half the usual margin, or noise about the limit would move it again and again.
    if ratio >= (1 + job.membership.settings.care.slow_ratio) / 2 * (rank_slot.fair_ratio or 1.0):
        rank_slot.fair_ratio = ratio
        reason = (
            f"rank {rank_slot.rank} is still {ratio - 1:.0%} slower after its move, so that is taken for its own work"
        )
        health_policy.record(job, _verdict(job, rank_slot, Action.IGNORE, reason, evidence))


def _verdict(
    job: JobModel, rank_slot: RankSlot, action: Action, reason: str, evidence: tuple[str, ...]
) -> HealthVerdict:
    return HealthVerdict(
        job.membership.node_of(rank_slot.rank).name, action, SIGN, reason, evidence, f"rank {rank_slot.rank}"
    )
