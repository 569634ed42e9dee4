"""Tells a rank that holds up the others from one that is busy, and both from ranks that disagree."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from samestep._coordinator.core import causes, wording
from samestep._coordinator.core.members import RankSlot, Worker
from samestep._protocol.messages import Activity, Region

FROZEN_DEFAULT_S = 5.0
STEP_DEFAULT_S = 20.0
BETWEEN_DEFAULT_S = 120.0
SLOW_WORK_DEFAULT_S = 600.0
SLOW_WORK_FACTOR = 10  # set-up, first steps and protected functions compile, evaluate and save
SHORTEST_LIMIT_S = 0.5  # heartbeats come five times a second, so a shorter silence says nothing
SHORTEST_SETUP_LIMIT_S = 60.0  # starting Python alone can take tens of seconds on a busy file system
LONGEST_STEP_FACTOR = 10
BUSY_FACTOR = 10  # for a worker that only uses the CPU, as an endless loop does too
ADVANCING_FACTOR = 100


@dataclass(frozen=True)
class Hang:
    worker: Worker
    cause: causes.RankCause
    since: float


@dataclass(frozen=True)
class Deadlock:
    """Every rank waits for others."""

    by_rank: dict[int, Activity]


@dataclass(frozen=True)
class Standstill:
    """No rank makes progress, and none waits for another. So none is to blame."""

    since: float


Finding = list[Hang] | Deadlock | Standstill


@dataclass(frozen=True)
class HangLimits:
    """How long a worker may be stopped or make no progress."""

    hang_timeout_s: float | None
    longest_step_s: float = 0.0
    rank_slots: Sequence[RankSlot] = ()
    at_most_s: float = float("inf")

    def frozen_s(self) -> float:
        return FROZEN_DEFAULT_S if self.hang_timeout_s is None else max(self.hang_timeout_s, SHORTEST_LIMIT_S)

    def silent_s(self, region: Region) -> float:
        is_slow_work = region in (Region.SETUP, Region.FIRST_STEPS, Region.PROTECTED)
        if self.hang_timeout_s is not None:
            floor_s = SHORTEST_SETUP_LIMIT_S if region == Region.SETUP else SHORTEST_LIMIT_S
            return max(self.hang_timeout_s * (SLOW_WORK_FACTOR if is_slow_work else 1), floor_s)
        if is_slow_work:
            floor_s = SLOW_WORK_DEFAULT_S
        else:
            floor_s = BETWEEN_DEFAULT_S if region == Region.BETWEEN else STEP_DEFAULT_S
        return max(floor_s, LONGEST_STEP_FACTOR * self.longest_step_s)

    def stuck_s(self, worker: Worker) -> float:
        """It doubles with each new try, since what looked stuck may only be slow."""
        deaths = self.rank_slots[worker.rank].deaths
        return min(self.silent_s(worker.region) * 2.0**deaths, self.at_most_s)

    def deadline(self, worker: Worker, quiet_since: float) -> float:
        """A sign of work starts the limit anew, up to a bound that depends on the kind of sign."""
        limit_s = self.stuck_s(worker)
        return min(
            max(quiet_since, worker.busy_at) + limit_s,
            max(quiet_since, worker.advancing_at) + BUSY_FACTOR * limit_s,
            quiet_since + min(ADVANCING_FACTOR * limit_s, self.at_most_s),
        )


def find_frozen(workers: Sequence[Worker], ranks: int, limits: HangLimits, now: float) -> list[Hang]:
    """The workers that are stopped, or send nothing at all."""
    if len(workers) >= ranks > 1 and all(worker.is_stopped for worker in workers):
        return []  # someone has suspended the whole job
    found = []
    for worker in workers:
        limit_s = limits.frozen_s() if worker.is_stopped else limits.silent_s(worker.region)
        if now - worker.alive_at > limit_s and (worker.is_stopped or len(workers) > 1):
            found.append(Hang(worker, causes.RankEvent.FROZEN, worker.alive_at))
    return found


def find_stuck(suspects: Iterable[Worker], quiet_since: float, limits: HangLimits, now: float) -> list[Hang]:
    """The workers that are alive, but make no progress, and show no sign of work or have shown it for too long."""
    return [
        Hang(worker, causes.WorkerStuck(worker.region), worker.progress_at)
        for worker in suspects
        if now > limits.deadline(worker, max(quiet_since, worker.progress_at))
    ]


def find_gil_holders(workers: Sequence[Worker], limits: HangLimits) -> list[Hang]:
    """For when all seem to wait. A worker that holds the GIL sends no heartbeat, so its last may be out of date."""
    mute = [worker for worker in workers if worker.unheard_s > max(limits.stuck_s(worker) / 2, SHORTEST_LIMIT_S)]
    if len(mute) == len(workers):
        return []
    return [Hang(worker, causes.WorkerStuck(worker.region), worker.progress_at) for worker in mute]


def find_disagreement(by_rank: dict[int, Activity]) -> causes.Disagreement | None:
    """A difference between the ranks' marked calls that no waiting can repair."""
    functions_by_call = defaultdict(set)
    for activity in by_rank.values():
        if activity.function:
            functions_by_call[activity.calls].add(activity.function)
    calls_at_end = [activity.calls for activity in by_rank.values() if activity.region == Region.FINISHED]
    functions_differ = any(len(names) > 1 for names in functions_by_call.values())
    some_go_further = calls_at_end and max(functions_by_call, default=-1) >= min(calls_at_end)
    return diagnose(by_rank) if functions_differ or some_go_further else None


def diagnose(by_rank: dict[int, Activity]) -> causes.Disagreement:
    stepping = {rank for rank, activity in by_rank.items() if activity.region in (Region.STEP, Region.FIRST_STEPS)}
    ran_out = [rank for rank, activity in by_rank.items() if activity.ran_out and rank not in stepping]
    if stepping and ran_out:
        return causes.BatchesRanOut(tuple(sorted(ran_out)), by_rank[ran_out[0]].steps, tuple(sorted(stepping)))
    return causes.CallsDiffer(_group_by_location(by_rank))


def describe_workers(workers: Iterable[Worker]) -> str:
    """Where each of them stands in the script."""
    return wording.describe_locations(_group_by_location({worker.rank: worker.activity for worker in workers}))


def _group_by_location(by_rank: dict[int, Activity]) -> causes.RanksByLocation:
    ranks_at = defaultdict(list)
    for rank, activity in by_rank.items():
        ranks_at[_locate(activity)].append(rank)
    return tuple((location, tuple(sorted(ranks))) for location, ranks in ranks_at.items())


def _locate(activity: Activity) -> causes.ScriptLocation:
    if activity.region == Region.FINISHED:
        return causes.ScriptLocation(activity.steps, region=Region.FINISHED)
    if activity.function:
        return causes.ScriptLocation(activity.steps, function=activity.function)
    return causes.ScriptLocation(activity.steps, region=activity.region, is_waiting=activity.waiting)
