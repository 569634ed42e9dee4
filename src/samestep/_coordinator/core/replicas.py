"""What replicas' checksums mean when they differ: lost state, corruption, or a script that trains them apart."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from samestep._coordinator.core import endings, losses, lost_state
from samestep._coordinator.core.causes import Ending, JobEvent
from samestep._coordinator.core.health_policy import record_verdict
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import RankSlot
from samestep._coordinator.core.recovery import Recovery
from samestep._protocol import messages as m
from samestep._protocol.exactness import PastRecovery
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.phrases import name_ranks
from samestep._protocol.points import CHECKSUM_SLICES, Point, Policy, Spans

REPAIRS_BEFORE_A_MOVE = 2
MOST_REPAIRS = 3  # of one rank
_MOST_REPAIR_ROUNDS = 3  # in one recovery
MOST_REPAIRS_AFTER_LOST_STATE = 2  # for one recovery; state that is still wrong parts the replicas again and again
_LOST = "a recovery lost state that the update depends on. Attach that state, or derive it from job.steps_done"
_DIVERGED = "ranks that were replicas now hold different weights, so each has a backup from here on"
_IF_MEANT = "If the script does this on purpose, set repair_replicas = false under [job] in the --health file"

Slices = tuple[int, ...]  # one checksum for each slice of the tensors


@dataclass(frozen=True)
class Mismatch:
    """How the replicas of one set differ."""

    by_rank: Mapping[int, Slices]
    majority: list[int]  # empty if there is none
    others: list[int]
    is_narrow: bool  # most of every tensor is the same on all, which is not what training apart looks like

    @property
    def is_in_one_slice(self) -> bool:
        """As after one flipped bit, also once it has gone from the optimizer's state into its weight."""
        return sum(len(set(column)) > 1 for column in zip(*set(self.by_rank.values()), strict=True)) == 1

    def evidence(self) -> tuple[str, ...]:
        shown = {rank: self.by_rank[rank] for rank in sorted([*self.majority[:2], *self.others[:4]])}
        part = next(part for part in range(CHECKSUM_SLICES) if len({slices[part] for slices in shown.values()}) > 1)
        return tuple(f"rank {rank}: checksum {slices[part]:016x} of part {part}" for rank, slices in shown.items())


def compare(by_rank: Mapping[int, Slices]) -> Mismatch | None:
    ranks_by_value = defaultdict(list)
    for rank, slices in by_rank.items():
        ranks_by_value[slices].append(rank)
    if len(ranks_by_value) < 2:
        return None
    largest = max(ranks_by_value.values(), key=len)
    majority = largest if 2 * len(largest) > len(by_rank) else []
    differing = sum(len(set(column)) > 1 for column in zip(*ranks_by_value, strict=True))
    return Mismatch(by_rank, majority, sorted(by_rank.keys() - majority), 4 * differing <= CHECKSUM_SLICES)


class ReplicaChecker:
    """Compares the survivors' checksums in each recovery, so that no replacement copies from a corrupt donor."""

    def __init__(self, job: JobModel) -> None:
        self._job = job
        self._membership = job.membership
        self._doubted_call: int | None = None  # the last at whose entry replicas differed, perhaps harmlessly
        self._redone_call: int | None = None  # the last that was redone because replicas differed only inside it
        self._repairs_after: Counter[PastRecovery] = Counter()  # by the recovery that lost state
        self._halts_of_its_own: set[PastRecovery] = set()

    def on_vote_failed(self, call: int) -> None:
        recovery = losses.on_collective_broke(self._job, JobEvent.REPLICAS_DIFFERED)
        recovery.on_vote_failed(call)

    def compare_survivors(self, recovery: Recovery) -> None:
        """Every survivor stands still, and no one has copied from any yet."""
        if recovery.policy & Policy.REPLICAS_DIFFER:
            return
        point, mismatches = self._find_mismatches()
        tied = [mismatch for mismatch in mismatches.values() if not mismatch.majority]
        failed_vote = recovery.take_failed_vote()
        is_doubtful = bool(tied) and failed_vote is None and all(map(self._may_be_from_forward_pass, tied))
        losses_by_set = self._find_lost_state(recovery, mismatches)
        if not mismatches:
            if failed_vote is not None:
                # What went wrong inside the step was undone with it. If the redo does the same, the script does it.
                if failed_vote == self._redone_call:
                    self._on_difference_inside_step(recovery)
                self._redone_call = failed_vote
        elif not self._membership.settings.health_policy.repair_replicas:
            self._accept_divergence(recovery)
        elif losses_by_set and not is_doubtful:
            self._on_lost_state(recovery, mismatches, losses_by_set)
        elif not (losses_by_set or all(one.is_narrow for one in tied)):
            self._accept_divergence(recovery)
        elif is_doubtful and point:
            self._doubted_call = point.call  # its vote will tell
        elif tied or (failed_vote is not None and failed_vote == self._doubted_call):
            # After a doubted call, a majority may consist of copies of the corrupt rank.
            mismatch = tied[0] if tied else next(iter(mismatches.values()))
            what = f"{name_ranks(mismatch.by_rank)} should hold the same weights, but don't, and none can be trusted"
            self._stop(mismatch.others[0], what, mismatch)
        else:
            self._repair(recovery, mismatches)

    def _find_mismatches(self) -> tuple[Point | None, dict[Spans, Mismatch]]:
        """The latest point that has checksums, and the sets of replicas that differ there."""
        holders = self._membership.holders()
        latest = max((worker.position.at for worker in holders if worker.position and worker.checksums), default=None)
        by_set: dict[Spans, dict[int, Slices]] = defaultdict(dict)
        for worker in holders:
            if worker.position and worker.checksums and worker.position.at == latest:
                for replicas, slices in worker.checksums.sets:
                    by_set[replicas][worker.rank] = slices
        return latest, {replicas: found for replicas, by_rank in by_set.items() if (found := compare(by_rank))}

    def _may_be_from_forward_pass(self, mismatch: Mismatch) -> bool:
        """A forward pass may clamp a weight in place, and only some ranks may have begun theirs."""
        values_by_has_tried = defaultdict(set)
        for rank, slices in mismatch.by_rank.items():
            worker = self._membership.rank_slots[rank].worker
            if worker and worker.checksums:
                values_by_has_tried[worker.checksums.has_tried].add(slices)
        return all(len(values) == 1 for values in values_by_has_tried.values())

    # State that a recovery has lost.

    def on_recovered(self, recovery: Recovery) -> None:
        """A halt for replicas that differed is not what made them differ."""
        recoveries = self._job.exactness.record.recoveries
        self._halts_of_its_own.intersection_update(recoveries)
        if recovery.incident.job_cause == JobEvent.REPLICAS_DIFFERED:
            self._halts_of_its_own.update(one for one in recoveries[-1:] if not one.replaced)

    def _suspects(self) -> list[PastRecovery]:
        return [one for one in self._job.exactness.record.recoveries if one not in self._halts_of_its_own]

    def _find_lost_state(
        self, recovery: Recovery, mismatches: dict[Spans, Mismatch]
    ) -> dict[Spans, lost_state.LostState]:
        found = {}
        for replicas, mismatch in mismatches.items():
            slots = [self._membership.rank_slots[rank] for rank in mismatch.by_rank]
            if mismatch.is_narrow and any(slot.repairs for slot in slots if slot.rank in mismatch.others):
                continue  # it was corrupt before it was replaced, too
            reports = [slot.worker.checksums for slot in slots if slot.worker and slot.worker.checksums]
            unchecked = [report.unchecked_steps for report in reports if report.unchecked_steps is not None]
            agreed_at = recovery.steps_before - min(unchecked) if unchecked else 0
            gradients_agree = _do_gradients_agree(replicas, reports)
            difference = lost_state.Difference(mismatch.by_rank, mismatch.is_in_one_slice, agreed_at, gradients_agree)
            loss = lost_state.explain(difference, self._suspects(), set(self._repairs_after))
            if loss:
                found[replicas] = loss
        return found

    def _on_lost_state(
        self, recovery: Recovery, mismatches: dict[Spans, Mismatch], losses_by_set: dict[Spans, lost_state.LostState]
    ) -> None:
        """No node is to blame. Any other set of replicas is dealt with when the repaired ranks have parked again."""
        culprits = sorted({loss.recovery for loss in losses_by_set.values()}, key=lambda one: one.step)
        for culprit in culprits:
            self._record_lost_state(culprit)
        self._repairs_after.update(culprits)
        _excuse_halt(recovery)
        if self._membership.settings.is_strict:
            return
        is_lasting = any(self._repairs_after[culprit] > MOST_REPAIRS_AFTER_LOST_STATE for culprit in culprits)
        if is_lasting or not all(loss.witnesses for loss in losses_by_set.values()):
            self._accept_divergence(recovery)
            return
        donors_by_rank: dict[int, list[tuple[Spans, m.Donor]]] = defaultdict(list)
        for replicas, loss in losses_by_set.items():
            for rank in mismatches[replicas].by_rank.keys() - loss.witnesses:
                donor = recovery.donor(loss.witnesses[rank % len(loss.witnesses)], is_live=True)
                donors_by_rank[rank].append((replicas, donor))
        for rank, donors in donors_by_rank.items():
            self._membership.tell(filter(None, [self._membership.rank_slots[rank].worker]), m.Repair(tuple(donors)))
        recovery.await_repairs(donors_by_rank)
        self._membership.notice(
            f"the replicas are made equal again in step {recovery.steps_before}, with new weights for "
            f"{name_ranks(donors_by_rank)}; no node is at fault, and training goes on"
        )

    def _record_lost_state(self, culprit: PastRecovery) -> None:
        if culprit not in self._repairs_after:
            text = f"replicas that agreed before step {culprit.step} differ after it, so {_LOST}"
            self._job.exactness.on_inexact(culprit.incident, None, text)

    def _on_difference_inside_step(self, recovery: Recovery) -> None:
        """For a step that commits after its update. There are no checksums of what it did, to say who is right."""
        reports = [worker.checksums for worker in self._membership.holders() if worker.checksums]
        sets = {replicas for report in reports for replicas, _ in report.sets}
        is_meant = any(_do_gradients_agree(replicas, reports) is False for replicas in sets)
        suspects = self._suspects()
        culprit = next((one for one in reversed(suspects) if one.replaced), suspects[-1] if suspects else None)
        if culprit and not is_meant and self._membership.settings.health_policy.repair_replicas:
            self._record_lost_state(culprit)
        self._accept_divergence(recovery)

    # A script that trains its ranks apart, and corruption.

    def _accept_divergence(self, recovery: Recovery) -> None:
        recovery.stop_treating_as_replicas()
        _excuse_halt(recovery)
        replacements = [w for w in self._membership.holders() if w.checksums and w.checksums.is_replacement]
        for worker in replacements:
            self._job.note_inexact(worker, _DIVERGED)
        if not replacements:
            self._job.say_once(f"warning: {_DIVERGED}")

    def _record_verdict(self, rank: int, action: Action, what: str, mismatch: Mismatch) -> HealthVerdict:
        node = self._membership.node_of(rank)
        verdict = HealthVerdict(node.name, action, "silent corruption", what, mismatch.evidence(), f"rank {rank}")
        record_verdict(self._job, verdict, say=False)
        return verdict

    def _stop(self, rank: int, what: str, mismatch: Mismatch) -> None:
        self._record_verdict(rank, Action.IGNORE, what, mismatch)
        cure = "Run `samestep check` on the nodes, and go on from an earlier checkpoint"
        endings.end(self._job, Ending(1, f"silent corruption: {what}. This step is not saved. {cure}. {_IF_MEANT}"))

    def _repair(self, recovery: Recovery, mismatches: dict[Spans, Mismatch]) -> None:
        recovery.begin_repair_round()
        donors_by_rank: dict[int, list[tuple[Spans, m.Donor]]] = defaultdict(list)
        for replicas, mismatch in mismatches.items():
            for rank in mismatch.others:
                donor = recovery.donor(mismatch.majority[rank % len(mismatch.majority)], is_live=True)
                donors_by_rank[rank].append((replicas, donor))
        for rank, donors in donors_by_rank.items():
            slot = self._membership.rank_slots[rank]
            assert slot.worker
            first_set, _ = donors[0]
            is_new = rank not in recovery.repaired
            if recovery.repair_rounds > _MOST_REPAIR_ROUNDS or (is_new and slot.repairs >= MOST_REPAIRS):
                what = f"rank {rank} differs from its replicas again, however often it is repaired"
                self._stop(rank, what, mismatches[first_set])
                return
            if is_new:
                self._note_corruption(recovery, slot, mismatches[first_set])
            self._membership.tell([slot.worker], m.Repair(tuple(donors)))
        recovery.await_repairs(donors_by_rank)

    def _note_corruption(self, recovery: Recovery, slot: RankSlot, mismatch: Mismatch) -> None:
        assert slot.worker and slot.worker.checksums
        slot.on_repaired()
        what = f"rank {slot.rank}'s weights or optimizer state differed from those of {len(mismatch.majority)} replicas"
        if slot.repairs >= REPAIRS_BEFORE_A_MOVE:
            slot.worker.flag(self._record_verdict(slot.rank, Action.MOVE, what, mismatch))
        else:
            self._record_verdict(slot.rank, Action.IGNORE, what, mismatch)
        recovery.on_corruption_found(slot.rank, slot.worker.checksums.unchecked_steps)


def _excuse_halt(recovery: Recovery) -> None:
    if recovery.incident.job_cause == JobEvent.REPLICAS_DIFFERED and not recovery.incident.rank_causes:
        recovery.incident.count_as_planned()


def _do_gradients_agree(replicas: Spans, reports: list[m.Checksums]) -> bool | None:
    """At the latest update that at least two of these replicas have reached."""
    signs_by_call: dict[int, list[int]] = defaultdict(list)
    for report in reports:
        if report.gradient_signs:
            call, by_set = report.gradient_signs
            signs_by_call[call] += [signs for spans, signs in by_set if spans == replicas]
    latest = max((call for call, signs in signs_by_call.items() if len(signs) > 1), default=None)
    return None if latest is None else len(set(signs_by_call[latest])) == 1


def record_possible_damage(job: JobModel, recovery: Recovery) -> None:
    """Warns of the steps that a repaired rank took while it may have been corrupt. Its incident is recorded by now."""
    for rank, steps in recovery.repaired.items():
        if steps == 0:
            continue
        if steps is None:
            which = "the steps since it took its rank"
        else:
            which = "the last 1 step" if steps == 1 else f"the last {steps} steps"
        text = f"the corruption may have gone into the gradients of {which}"
        job.exactness.on_inexact(job.incidents, rank, text, steps_earlier=steps or recovery.steps_before)
