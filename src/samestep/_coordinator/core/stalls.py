"""Notices when the whole job stands still, and times its waits for a spare. Both are only reported."""

from samestep._coordinator.core.hangs import SLOW_WORK_FACTOR
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Worker
from samestep._coordinator.core.membership import Membership
from samestep._protocol.events import Stall
from samestep._protocol.messages import Region

DEFAULT_LIMIT_S = 10.0  # or --hang-timeout, if that is shorter
SHORTEST_LIMIT_S = 2.0  # an agent takes a second to see that a worker is busy
LONGEST_STEP_FACTOR = 3


def awaits_spare(job: JobModel) -> bool:
    """Whether a lost or cut-off node has no other in its place, or a rank has no process to go to."""
    membership = job.membership
    if any(membership.groups[group].is_declared_lost for group in membership.missing):
        return True
    if job.recovery is None:
        return False
    if job.recovery.incident.broken_links:
        return True
    return any(slot.successor and slot.successor.pid is None for slot in membership.rank_slots)


class StallMonitor:
    """The watchdog acts on a rank that holds up others. When all wait for their data, none does, so this says so.

    A job is stalled while no rank makes progress or shows work that gets somewhere, as an evaluation or a save does.
    """

    def __init__(self, job: JobModel) -> None:
        self._job = job
        self._membership = job.membership
        self.stalled_since: float | None = None
        self.stepped_at: float | None = None  # None until this coordinator has seen a step
        self._step: int | None = None
        self._longest_step_s = 0.0
        self._excused_until = job.membership.now
        self._awaited_spare_at: float | None = None  # the last tick, if the job waited then

    def on_tick(self) -> None:
        self._time_steps()
        self._time_spare_wait()
        self._watch_for_stall()

    def _time_steps(self) -> None:
        membership = self._membership
        if not self._job.has_trained:
            return
        if self._step is None:
            self._step = membership.step if self._job.takeover or membership.is_resumed else 0
        if membership.step > self._step:
            self.stepped_at = membership.now
        self._step = membership.step

    def _time_spare_wait(self) -> None:
        job = self._job
        if job.recovery is None or job.ending or not awaits_spare(job):
            self._awaited_spare_at = None
            return
        if self._awaited_spare_at is not None:
            job.recovery.incident.on_spare_awaited(self._awaited_spare_at, self._membership.now)
        self._awaited_spare_at = self._membership.now

    def _watch_for_stall(self) -> None:
        job = self._job
        membership = self._membership
        now = membership.now
        if self.stalled_since is None and self.stepped_at is not None and now - self.stepped_at < SHORTEST_LIMIT_S:
            return  # this spares a large job a pass over its ranks
        holders = membership.holders()
        is_training = job.uses_samestep and job.has_trained and not (job.is_released or job.is_launching)
        if not (is_training and holders) or job.recovery or job.is_taking_over or _is_held(membership):
            self._excused_until = now
        worked_at = (max(worker.progress_at, worker.advancing_at) for worker in holders)
        quiet_since = max(self._excused_until, job.hang_timer_at, *worked_at)
        if self.stalled_since is None:
            if now - quiet_since > SHORTEST_LIMIT_S and now - quiet_since > self._limit_s(holders):
                self.stalled_since = quiet_since
                membership.record(Stall(membership.step, round(now - quiet_since, 3), is_over=False))
        elif quiet_since > self.stalled_since:
            membership.record(Stall(membership.step, round(now - self.stalled_since, 3), is_over=True))
            self.stalled_since = None

    def _limit_s(self, holders: list[Worker]) -> float:
        self._longest_step_s = max(self._longest_step_s, *(worker.activity.longest_step_s for worker in holders))
        limit_s = min(DEFAULT_LIMIT_S, self._membership.settings.hang_timeout_s or DEFAULT_LIMIT_S)
        slow_regions = {Region.SETUP, Region.FIRST_STEPS, Region.PROTECTED}
        if not self._longest_step_s:
            slow_regions.add(Region.STEP)  # how long one takes is not known yet
        if any(worker.activity.region in slow_regions for worker in holders):
            limit_s *= SLOW_WORK_FACTOR
        return max(limit_s, LONGEST_STEP_FACTOR * self._longest_step_s)


def _is_held(membership: Membership) -> bool:
    """Every rank waits because it was told to."""
    return membership.every("held", lambda slot: slot.worker and slot.worker.activity.region == Region.HELD)
