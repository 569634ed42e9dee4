"""Tells a rank that holds up the others from one that is busy, and both from ranks that disagree."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from samestep._coordinator.core.membership import Worker
from samestep._protocol.messages import Activity, Region
from samestep._protocol.phrases import name_ranks

FROZEN_DEFAULT_S = 5.0
STEP_DEFAULT_S = 20.0
BETWEEN_DEFAULT_S = 120.0
SLOW_WORK_DEFAULT_S = 600.0
SLOW_WORK_FACTOR = 10  # set-up, first steps and protected functions compile, evaluate and save
# Heartbeats come five times a second; below this, silence says nothing.
SHORTEST_LIMIT_S = 0.5


@dataclass(frozen=True)
class Hang:
    worker: Worker
    cause: str
    since: float


@dataclass(frozen=True)
class Patience:
    hang_timeout_s: float | None
    longest_step_s: float

    def frozen_s(self) -> float:
        return FROZEN_DEFAULT_S if self.hang_timeout_s is None else max(self.hang_timeout_s, SHORTEST_LIMIT_S)

    def stuck_s(self, region: Region) -> float:
        is_slow_work = region in (Region.SETUP, Region.FIRST_STEPS, Region.PROTECTED)
        if self.hang_timeout_s is not None:
            # Starting Python alone can take tens of seconds on a busy file system.
            floor_s = 60.0 if region == Region.SETUP else SHORTEST_LIMIT_S
            return max(self.hang_timeout_s * (SLOW_WORK_FACTOR if is_slow_work else 1), floor_s)
        floor_s = BETWEEN_DEFAULT_S if region == Region.BETWEEN else STEP_DEFAULT_S
        return max(SLOW_WORK_DEFAULT_S if is_slow_work else floor_s, 10 * self.longest_step_s)


def find_frozen(workers: Sequence[Worker], ranks: int, patience: Patience, now: float) -> list[Hang]:
    if len(workers) >= ranks > 1 and all(worker.stopped for worker in workers):
        return []  # someone has suspended the whole job
    return [
        Hang(worker, "frozen", worker.alive_at)
        for worker in workers
        if now - worker.alive_at > (patience.frozen_s() if worker.stopped else patience.stuck_s(worker.activity.region))
        and (worker.stopped or len(workers) > 1)
    ]


def find_stuck(suspects: Iterable[Worker], quiet_since: float, limit_s: "Limit", now: float) -> list[Hang]:
    return [
        Hang(worker, f"stuck ({worker.activity.region})", worker.progress_at)
        for worker in suspects
        if now - max(quiet_since, worker.progress_at) > limit_s.of(worker)
    ]


@dataclass(frozen=True)
class Limit:
    patience: Patience
    deaths: Sequence[int]  # by rank
    at_most_s: float = float("inf")

    def of(self, worker: Worker) -> float:
        # Twice the time for each new try: what looked stuck may only be slow.
        return min(self.patience.stuck_s(worker.activity.region) * 2.0 ** self.deaths[worker.rank], self.at_most_s)


def find_disagreement(activity: dict[int, Activity]) -> str | None:
    """A difference between the ranks' marked calls that no waiting can repair."""
    calling = {rank: v for rank, v in activity.items() if v.function}
    ended = [v.calls for v in activity.values() if v.region == Region.FINISHED]
    functions = defaultdict(set)
    for v in calling.values():
        functions[v.calls].add(v.function)
    if any(len(names) > 1 for names in functions.values()) or (ended and max(functions, default=-1) >= min(ended)):
        return diagnose(activity)
    return None


def diagnose(activity: dict[int, Activity]) -> str:
    stepping = [rank for rank, v in activity.items() if v.region in (Region.STEP, Region.FIRST_STEPS)]
    ran_out = [rank for rank, v in activity.items() if v.ran_out and rank not in stepping]
    if stepping and ran_out:
        return (
            f"{name_ranks(ran_out)} ran out of batches at step {activity[ran_out[0]].steps} while "
            f"{name_ranks(stepping)} went on. Give every rank the same number of batches (DistributedSampler does)."
        )
    return (
        f"the ranks disagree on what to call: {whereabouts(activity)}. "
        "Every rank must make the same marked calls and collectives, in the same order."
    )


def whereabouts(activity: dict[int, Activity]) -> str:
    places = defaultdict(list)
    for rank, v in activity.items():
        if v.region == Region.FINISHED:
            place = "reached the end of the script"
        elif v.function:
            place = f"called {v.function}()"
        else:
            place = f"entered a collective ({v.region})" if v.waiting else f"stood still ({v.region})"
        places[f"{place} at step {v.steps}"].append(rank)
    return "; ".join(f"{name_ranks(ranks)} {place}" for place, ranks in places.items())
