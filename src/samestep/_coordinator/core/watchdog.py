"""What the passing of time reveals: progress, hangs, and a replacement that does not come."""

from samestep._coordinator.core import endings, hangs, losses, wording
from samestep._coordinator.core.causes import CollectiveBroke, Disagreement, Ending, LinksBroken, RankEvent
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Worker
from samestep._coordinator.core.partitions import PartitionMonitor
from samestep._coordinator.core.recovery import Recovery, Stage
from samestep._coordinator.core.stacks import StackSurveys
from samestep._coordinator.core.stalls import StallMonitor
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.points import Holdings
from samestep._protocol.stacks import BRIEF, STORED, StackGroup, describe_stacks

PROGRESS_EVERY_S = 1.0
BUSY_LATELY_S = 2.0


class JobWatchdog:
    """Reads the workers' last heartbeats on each tick. It replaces a worker only if that holds up the others.

    Before it acts on a hang, it rules out a broken link and takes every worker's stack. Both have a time limit.
    """

    def __init__(self, job: JobModel, partitions: PartitionMonitor, stalls: StallMonitor) -> None:
        self._job = job
        self._membership = job.membership
        self._partitions = partitions
        self._stalls = stalls
        self.stacks = StackSurveys(job.membership, self._handle_hangs)
        self._found_at: float | None = None  # when the hang that it has yet to act on was found
        self._told_standstill: hangs.Standstill | None = None
        self._least_standstill_s = hangs.SHORTEST_LIMIT_S  # it doubles, so that slow data does not flood the log
        self._logged_step = -1
        self._logged_at = float("-inf")
        self._disagreement: Disagreement | None = None
        self._disagreement_since = 0.0

    def on_tick(self) -> None:
        job = self._job
        membership = self._membership
        spare_timeout_s = membership.settings.spare_timeout_s
        holders = membership.holders()
        is_training = holders and not (job.recovery or job.is_released or job.is_taking_over)
        if is_training and all(worker.has_sent_heartbeat for worker in holders):
            self._track_progress(holders)
        if job.is_launching:
            if membership.missing and membership.now - job.launching_since > spare_timeout_s:
                endings.stop_for_lack_of_spares(job)
        elif job.is_released:
            self._kill_stopped(holders)
        elif job.uses_samestep:
            self._handle_hangs()
            recovery = job.recovery
            if recovery:
                for worker in recovery.copying_workers():
                    membership.transfers.on_moved(worker.ticked_at)
            if recovery and not job.ending and membership.now - recovery.waiting_since > spare_timeout_s:
                self._on_spare_timeout(recovery)

    def on_data_replay(self, worker: Worker, report: m.DataReplay) -> None:
        membership = self._membership
        replays = membership.transfers.data_replays
        line = replays.on_report(worker.name, worker.rank, report, membership.workers, membership.now)
        if line:
            membership.notice(line)

    def _track_progress(self, holders: list[Worker]) -> None:
        job = self._job
        membership = self._membership
        if any(worker.activity.calls and worker.activity.steps for worker in holders):
            membership.on_commit_seen()
        is_setup_over = all(worker.activity.region != m.Region.SETUP for worker in holders)
        # A replacement's last heartbeat may still be of its warm-up.
        if is_setup_over or not membership.has_committed:
            job.on_progress(min(worker.activity.steps for worker in holders))
        if is_setup_over or not job.uses_samestep:
            job.on_setup_over()
        is_due = membership.step != self._logged_step and membership.now - self._logged_at >= PROGRESS_EVERY_S
        if job.has_trained and is_due:
            self._logged_step = membership.step
            self._logged_at = membership.now
            membership.record(events.Progress(membership.step))

    def _kill_stopped(self, holders: list[Worker]) -> None:
        """Their script is over, and they can't exit."""
        membership = self._membership
        limit_s = hangs.HangLimits(membership.settings.hang_timeout_s).frozen_s()
        for worker in holders:
            if worker.is_stopped and membership.now - worker.alive_at > limit_s:
                membership.send(worker.node, m.Kill(worker.name))

    def _handle_hangs(self) -> None:
        job = self._job
        membership = self._membership
        is_watched = not (membership.missing or job.is_launching or job.is_released or job.is_over_here)
        finding = self._find_hang() if is_watched else []
        if not finding or (isinstance(finding, hangs.Standstill) and not self._is_worth_telling(finding)):
            self._forget_hang()
            return
        if self._found_at is None:
            self._found_at = membership.now
        hung = finding if isinstance(finding, list) else []
        is_frozen = any(hang.cause == RankEvent.FROZEN for hang in hung)
        if not (is_frozen or self._partitions.are_links_sound(self._found_at)):
            return
        survey = self.stacks.explain({hang.worker.name: wording.describe_rank_cause(hang.cause) for hang in hung})
        if survey.is_over:
            self._forget_hang()
            self._act_on(finding, survey.groups())

    def _is_worth_telling(self, standstill: hangs.Standstill) -> bool:
        is_stalled = self._stalls.stalled_since is not None or not self._job.has_trained  # and not in a long step
        is_long = self._membership.now - standstill.since > self._least_standstill_s
        return is_stalled and is_long and standstill != self._told_standstill

    def _forget_hang(self) -> None:
        self._found_at = None
        self.stacks.forget_hang()

    def _act_on(self, finding: hangs.Finding, groups: tuple[StackGroup, ...]) -> None:
        job = self._job
        membership = self._membership
        stored = describe_stacks(groups, STORED)
        text = f"{self._headline(finding)}:\n{describe_stacks(groups, BRIEF)}"
        if isinstance(finding, hangs.Standstill):
            self._told_standstill = finding
            self._least_standstill_s = min(2 * self._least_standstill_s, hangs.SLOW_WORK_DEFAULT_S)
            stalled_s = round(membership.now - finding.since, 3)
            membership.record(events.Stall(membership.step, stalled_s, is_over=False, stacks=stored))
        elif isinstance(finding, hangs.Deadlock) and _are_at_different_calls(finding.by_rank):
            job.begin_ending(Ending(1, wording.describe_disagreement(hangs.diagnose(finding.by_rank))))
        elif isinstance(finding, hangs.Deadlock):
            losses.on_collective_broke(job, CollectiveBroke(None))
        else:
            for hang in finding:
                if hang.worker.name in membership.workers:
                    losses.lose(job, hang.worker, hang.cause, hang.since)
        if job.recovery:
            job.recovery.incident.on_stacks_taken(stored)
        membership.say(text)

    def _headline(self, finding: hangs.Finding) -> str:
        membership = self._membership
        step = max((worker.activity.steps for worker in membership.holders()), default=membership.step)
        if isinstance(finding, hangs.Standstill):
            return (
                f"no rank has made progress for {membership.now - finding.since:.0f} s at step {step}. "
                "They all stopped together, so none is replaced. Their stacks"
            )
        if isinstance(finding, hangs.Deadlock):
            return f"every rank waits for others at step {step}, and none makes progress. Their stacks"
        return f"a hang at step {step}. The ranks' stacks, with the odd ones first"

    def _find_hang(self) -> hangs.Finding:
        job = self._job
        membership = self._membership
        holders = membership.holders()
        workers = list(membership.workers.values())
        limits = hangs.HangLimits(
            membership.settings.hang_timeout_s,
            longest_step_s=max((worker.activity.longest_step_s for worker in workers), default=0.0),
            rank_slots=membership.rank_slots,
            at_most_s=membership.settings.shutdown_timeout_s / 3 if job.ending else float("inf"),
        )
        # Hangs are judged as of the node heard least recently, because a quiet node's workers are not to blame.
        nodes = membership.nodes
        now = min((nodes[worker.node].heard_at for worker in workers if worker.node in nodes), default=0.0)
        found = hangs.find_frozen(workers, len(membership.rank_slots), limits, now)
        if found:
            return found
        if job.recovery:
            return self._find_stuck_in_recovery(job.recovery, holders, limits, now)
        return self._find_stuck_in_training(holders, limits, now)

    def _find_stuck_in_recovery(
        self, recovery: Recovery, holders: list[Worker], limits: hangs.HangLimits, now: float
    ) -> list[hangs.Hang]:
        if recovery.stage not in (Stage.HALTING, Stage.JOINING):
            return []
        awaited = recovery.holding_up
        late = [w for w in holders if w.rank in awaited and not (w.activity.connecting or w.is_stopped)]
        if recovery.stage == Stage.HALTING and any(now - worker.busy_at < BUSY_LATELY_S for worker in late):
            recovery.on_rank_busy()
        return hangs.find_stuck(late, max(self._job.hang_timer_at, recovery.asked_at), limits, now)

    def _find_stuck_in_training(self, holders: list[Worker], limits: hangs.HangLimits, now: float) -> hangs.Finding:
        """If the ranks disagree in a way that needs no time limit to see, this ends the job."""
        job = self._job
        by_rank = self._activity_by_rank(holders)
        disagreement = self._lasting_disagreement(by_rank, now)
        if disagreement:
            job.begin_ending(Ending(1, wording.describe_disagreement(disagreement)))
            return []
        active = [worker for worker in holders if worker.activity.region not in (m.Region.HELD, m.Region.FINISHED)]
        if not active or any(worker.is_stopped for worker in holders):
            return []
        if any(worker.activity.connecting and worker.unheard_s < hangs.SLOW_WORK_DEFAULT_S for worker in active):
            job.restart_hang_timer(now)  # NCCL can take minutes in a large job, and has a time limit of its own
        progress_at = max(worker.progress_at for worker in holders)
        quiet_since = max(job.hang_timer_at, progress_at)
        not_waiting = [worker for worker in active if not worker.activity.waiting]
        if not not_waiting:
            if len(hangs.find_stuck(active, quiet_since, limits, now)) == len(active):
                return hangs.find_gil_holders(holders, limits) or hangs.Deadlock(by_rank)
        elif len(not_waiting) < len(active) or any(activity.region == m.Region.HELD for activity in by_rank.values()):
            return hangs.find_stuck(not_waiting, quiet_since, limits, now)
        elif len(active) == len(by_rank) and all(now > limits.deadline(worker, quiet_since) for worker in active):
            return hangs.Standstill(progress_at)
        return []

    def _activity_by_rank(self, holders: list[Worker]) -> dict[int, m.Activity]:
        by_rank = {worker.rank: worker.activity for worker in holders}
        for slot in self._membership.rank_slots:
            if slot.is_done and slot.holdings != Holdings():
                by_rank[slot.rank] = m.Activity(m.Region.FINISHED, slot.holdings.committed + 1, slot.holdings.steps)
        return by_rank

    def _lasting_disagreement(self, by_rank: dict[int, m.Activity], now: float) -> Disagreement | None:
        """It must stay the same for a while: heartbeats lag, and the message must say where every rank stands."""
        disagreement = hangs.find_disagreement(by_rank)
        if disagreement != self._disagreement:
            self._disagreement = disagreement
            self._disagreement_since = now
        return disagreement if now - self._disagreement_since > hangs.SHORTEST_LIMIT_S else None

    def _on_spare_timeout(self, recovery: Recovery) -> None:
        membership = self._membership
        if recovery.incident.is_planned:
            for worker in [slot.successor for slot in membership.rank_slots if slot.successor]:
                if worker.name in membership.workers:
                    losses.lose(self._job, worker, RankEvent.SUCCESSOR_LATE, membership.now)
            return
        has_vacancy = membership.missing or any(slot.worker is None for slot in membership.rank_slots)
        if recovery.incident.broken_links:
            endings.stop_for_lack_of_spares(self._job, LinksBroken(recovery.incident.broken_links))
        elif has_vacancy and recovery.stage != Stage.LOADING:
            endings.stop_for_lack_of_spares(self._job)


def _are_at_different_calls(by_rank: dict[int, m.Activity]) -> bool:
    return len({(activity.calls, activity.function, activity.region) for activity in by_rank.values()}) > 1
