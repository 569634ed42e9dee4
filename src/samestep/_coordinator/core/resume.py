"""Where a job goes on from: the latest point that every rank can reach."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_

from samestep._coordinator.core.causes import CannotRepeatCollectives, Obstacle, RankStateLost, SharedWeightsLost
from samestep._protocol.points import START, Holdings, Phase, Point, Policy, Position, Resumable, Spans, ranks_in


@dataclass(frozen=True)
class Plan:
    """The point to go on from, and who can give each replacement its weights."""

    point: Point
    committed: int
    steps: int
    policy: int
    live_donors: tuple[int, ...]
    stored_donors: tuple[int, ...]
    replica_sets: dict[int, tuple[Spans, ...]]  # by replaced rank: it needs a donor from each


@dataclass(frozen=True)
class NoPlan:
    obstacle: Obstacle | None  # to the earliest point; None if no plan was looked for


def last_commit(survivors: Mapping[int, Position], snapshot_stores: Mapping[int, Holdings]) -> tuple[int, int]:
    """The last call that any rank got through, and the steps done with it.

    A rank gets through a commit only once all have voted, so one witness is enough for all to go forward.
    """
    return max((report.committed, report.steps) for report in _distinct(survivors, snapshot_stores))


def _distinct(survivors: Mapping[int, Position], snapshot_stores: Mapping[int, Holdings]) -> list[Position | Holdings]:
    """Survivors that stand alike share one Position, which is read once."""
    return [*{id(position): position for position in survivors.values()}.values(), *snapshot_stores.values()]


def choose_plan(
    survivors: Mapping[int, Position],
    snapshot_stores: Mapping[int, Holdings],
    policy: int = 0,
    holder_of: Callable[[int], int | None] = lambda _: None,
) -> Plan | NoPlan:
    """`survivors` go on from where they stand; every rank in `snapshot_stores` gets a replacement."""
    committed, steps = last_commit(survivors, snapshot_stores)
    live = tuple(rank for rank, position in survivors.items() if position.donor_port)
    stored = tuple(rank for rank, position in survivors.items() if committed in position.holdings.whole_after)
    stored += tuple(rank for rank, holdings in snapshot_stores.items() if committed in holdings.whole_after)
    reports = _distinct(survivors, snapshot_stores)
    policy = reduce(or_, {report.policy for report in reports}, policy)

    if policy & Policy.REPLICAS_DIFFER:
        live = ()
        stored = ()

    entries = {report.at for report in reports if isinstance(report, Position)}
    entries |= {resumable.point for holdings in snapshot_stores.values() for resumable in holdings.points}
    candidates = sorted((p for p in entries if p.phase == Phase.ENTRY and p.call > committed), reverse=True)
    candidates += [Point(committed, Phase.RETURN), Point(committed, Phase.COMMIT)] if committed >= 0 else [START]

    def held_epoch(rank: int) -> int | None:
        holder = holder_of(rank)
        if holder is None:
            return None
        return (survivors[holder].holdings if holder in survivors else snapshot_stores[holder]).held_epoch

    self_sufficient = {rank for rank, holdings in snapshot_stores.items() if committed in holdings.whole_after}
    obstacle = None
    for point in candidates:
        snapshots = {
            rank: _snapshot_at(point, holdings, held_epoch(rank)) for rank, holdings in snapshot_stores.items()
        }
        obstacle = _find_lost_state(point, snapshots, {*live, *stored}, self_sufficient) or _find_ranks_behind(
            point, survivors
        )
        if obstacle is None:
            replica_sets = {rank: snapshot.replica_sets for rank, snapshot in snapshots.items() if snapshot}
            return Plan(point, committed, steps, policy, live, stored, replica_sets)
    return NoPlan(obstacle)


def _snapshot_at(point: Point, holdings: Holdings, held_epoch: int | None) -> Resumable | None:
    """A snapshot is of no use if its backup was lost with the holder's node."""
    usable = (snapshot for snapshot in holdings.points if snapshot.held_epoch in (None, held_epoch))
    return next((snapshot for snapshot in usable if snapshot.point == point), None)


def _find_lost_state(
    point: Point, snapshots: Mapping[int, Resumable | None], donors: set[int], self_sufficient: set[int]
) -> Obstacle | None:
    if point == START:
        return None
    missing = tuple(rank for rank, snapshot in snapshots.items() if snapshot is None)
    if missing:
        return RankStateLost(missing)
    needy = [snapshot for rank, snapshot in snapshots.items() if snapshot and rank not in self_sufficient]
    for replicas in {replicas for snapshot in needy for replicas in snapshot.replica_sets}:
        if donors.isdisjoint(ranks_in(replicas)):
            return SharedWeightsLost(replicas)
    return None


def _find_ranks_behind(point: Point, survivors: Mapping[int, Position]) -> Obstacle | None:
    behind = tuple(
        rank
        for rank, position in survivors.items()
        if position.at < point or position.repeats_from is None or position.repeats_from > point
    )
    return CannotRepeatCollectives(behind) if behind else None
