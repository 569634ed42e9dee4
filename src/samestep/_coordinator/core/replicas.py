"""What replicas' checksums mean when they differ: corruption to repair, a stop, or a script that trains them apart."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from samestep._coordinator.core import endings, health_policy, losses
from samestep._coordinator.core.job import Ending, JobModel
from samestep._coordinator.core.membership import Worker
from samestep._coordinator.core.recovery import Recovery
from samestep._protocol import messages as m
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.phrases import name_ranks
from samestep._protocol.points import CHECKSUM_SLICES, Policy, Spans

OBJECTION = "replicas differed in a step"
REPAIRS_BEFORE_A_MOVE = 2
MOST_REPAIRS = 3  # of one rank
_MOST_TRIES = 3  # in one recovery
_PARTED = "ranks that were replicas now hold different weights, so each has a backup from here on"
_IF_MEANT = "If the script does this on purpose, set mend_twins = false under [job] in the --health file"

Slices = tuple[int, ...]


@dataclass(frozen=True)
class Split:
    majority: list[int]  # empty if there is none
    others: list[int]
    is_narrow: bool  # most of every tensor is the same on all: not what training apart looks like


def compare(by_rank: Mapping[int, Slices]) -> Split | None:
    camps = defaultdict(list)
    for rank, slices in by_rank.items():
        camps[slices].append(rank)
    if len(camps) < 2:
        return None
    largest = max(camps.values(), key=len)
    majority = largest if 2 * len(largest) > len(by_rank) else []
    differing = sum(len(set(column)) > 1 for column in zip(*camps, strict=True))
    return Split(majority, sorted(by_rank.keys() - majority), 4 * differing <= CHECKSUM_SLICES)


def on_objected(job: JobModel, call: int) -> None:
    losses.on_broken(job, OBJECTION)
    assert job.recovery
    job.recovery.objected = call
    if job.recovery.job_cause.startswith(losses.BROKEN):  # by the objection itself, which cuts the groups
        job.recovery.job_cause = OBJECTION


def review(job: JobModel, recovery: Recovery) -> None:
    """Every survivor stands still, and no one has copied from any yet."""
    if recovery.policy & Policy.REPLICAS_DIFFER:
        return
    sets: dict[Spans, dict[int, Slices]] = defaultdict(dict)
    stands = [(worker, worker.position, worker.checksums) for worker in job.membership.holders()]
    latest = max((position.at for _, position, checksums in stands if position and checksums), default=None)
    for worker, position, checksums in stands:
        for replicas, slices in checksums.sets if position and checksums and position.at == latest else ():
            sets[replicas][worker.rank] = slices
    splits = {replicas: split for replicas, by_rank in sets.items() if (split := compare(by_rank))}
    tied = [(replicas, split) for replicas, split in splits.items() if not split.majority]
    objected, recovery.objected = recovery.objected, None
    if not splits:
        # What went wrong inside the step was undone with it. If the redo does the same, the script does it.
        if objected is not None and objected == job.objected:
            _part_ways(job, recovery)
        job.objected = job.objected if objected is None else objected
    elif not job.membership.settings.care.repair_replicas or any(not split.is_narrow for _, split in tied):
        _part_ways(job, recovery)
    elif tied and latest and objected is None and all(_goes_with_trying(job, sets[replicas]) for replicas, _ in tied):
        job.doubted = latest.call  # its vote will tell
    elif tied or (objected is not None and objected == job.doubted):  # then a majority may be of copies
        replicas, split = (tied or list(splits.items()))[0]
        what = f"{name_ranks(sets[replicas])} should hold the same weights, but don't, and none can be trusted"
        _stop(job, split.others[0], what, _evidence(sets[replicas], split))
    else:
        _repair(job, recovery, splits, sets)


def _goes_with_trying(job: JobModel, by_rank: Mapping[int, Slices]) -> bool:
    """A forward pass may clamp a weight behind our back, and only some ranks may have begun theirs."""
    workers = [job.membership.rank_slots[rank].worker for rank in by_rank]
    kinds = {(w.checksums.has_tried, by_rank[w.rank]) for w in workers if w and w.checksums}
    return len(kinds) == len({has_tried for has_tried, _ in kinds})


def _part_ways(job: JobModel, recovery: Recovery) -> None:
    if not recovery.to_save:
        recovery.policy |= Policy.REPLICAS_DIFFER
    if recovery.job_cause == OBJECTION and not recovery.causes:
        recovery.kind = "planned"  # and so no incident
    newcomers = [worker for worker in job.membership.holders() if worker.checksums and worker.checksums.is_replacement]
    for worker in newcomers:
        job.note_inexact(worker, _PARTED)
    if not newcomers:
        job.say_once(f"warning: {_PARTED}")


def _evidence(by_rank: Mapping[int, Slices], split: Split) -> tuple[str, ...]:
    shown = [*split.majority[:2], *split.others[:4]]
    part = next(index for index in range(CHECKSUM_SLICES) if len({by_rank[rank][index] for rank in shown}) > 1)
    return tuple(f"rank {rank}: checksum {by_rank[rank][part]:016x} of part {part}" for rank in sorted(shown))


def _verdict(job: JobModel, rank: int, action: Action, what: str, evidence: tuple[str, ...]) -> HealthVerdict:
    return HealthVerdict(job.membership.node_of(rank).name, action, "silent corruption", what, evidence, f"rank {rank}")


def _stop(job: JobModel, rank: int, what: str, evidence: tuple[str, ...]) -> None:
    health_policy.record(job, _verdict(job, rank, Action.IGNORE, what, evidence), say=False)
    cure = "Run `samestep check` on the nodes, and go on from an earlier checkpoint"
    endings.end(job, Ending(1, f"silent corruption: {what}. This step is not saved. {cure}. {_IF_MEANT}"))


def _repair(
    job: JobModel, recovery: Recovery, splits: dict[Spans, Split], sets: dict[Spans, dict[int, Slices]]
) -> None:
    membership, recovery.repairs = job.membership, recovery.repairs + 1
    donors: dict[int, list[tuple[Spans, m.Donor]]] = defaultdict(list)
    for replicas, split in splits.items():
        for rank in split.others:
            donors[rank].append((replicas, recovery.donor(split.majority[rank % len(split.majority)], is_live=True)))
    for rank, sources in donors.items():
        rank_slot, replicas = membership.rank_slots[rank], sources[0][0]
        evidence = _evidence(sets[replicas], splits[replicas])
        assert rank_slot.worker
        if recovery.repairs > _MOST_TRIES or (rank_slot.repairs >= MOST_REPAIRS and rank not in recovery.repaired):
            _stop(job, rank, f"rank {rank} differs from its replicas again, however often it is repaired", evidence)
            return
        if rank not in recovery.repaired:
            rank_slot.repairs += 1
            _note_repair(job, recovery, rank_slot.worker, len(splits[replicas].majority), evidence)
        membership.tell([rank_slot.worker], m.Repair(tuple(sources)))
    recovery.awaited, recovery.asked_at = set(donors), membership.now


def _note_repair(job: JobModel, recovery: Recovery, worker: Worker, witnesses: int, evidence: tuple[str, ...]) -> None:
    is_again = job.membership.rank_slots[worker.rank].repairs >= REPAIRS_BEFORE_A_MOVE
    what = f"rank {worker.rank}'s weights or optimizer state differed from those of {witnesses} replicas"
    verdict = _verdict(job, worker.rank, Action.MOVE if is_again else Action.IGNORE, what, evidence)
    health_policy.record(job, verdict, say=False)
    if is_again:
        worker.verdict = verdict
    recovery.causes.setdefault(worker.rank, "had silent corruption, repaired from its replicas")
    assert worker.checksums
    steps, doubt = worker.checksums.unchecked_steps, "may have gone into the gradients of"
    if steps is None:
        recovery.repaired[worker.rank] = f"the corruption {doubt} the steps since it took its rank"
    else:
        recovery.repaired[worker.rank] = f"the corruption {doubt} the last {steps} step{'s' * (steps > 1)}" * bool(
            steps
        )
