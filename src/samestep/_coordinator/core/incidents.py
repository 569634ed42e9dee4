"""What is known of an incident while it lasts, and the event and the console line that it ends in."""

from collections.abc import Iterable
from typing import Literal

from samestep._coordinator.core import wording
from samestep._coordinator.core.causes import (
    BrokenLink,
    CollectiveBroke,
    JobCause,
    JobEvent,
    MovedForVerdict,
    Obstacle,
    RankCause,
)
from samestep._protocol.events import Incident, OpenPause, RecoveryLevel
from samestep._protocol.phrases import name_ranks


class OpenIncident:
    """The causes, times and costs of one pause in training.

    Faults that overlap join one incident. It began with the earliest of them, and any failure makes it unplanned.
    """

    def __init__(self, kind: Literal["planned", "unplanned"], now: float, job_cause: JobCause | None = None) -> None:
        self.kind = kind
        self.rank_causes: dict[int, RankCause] = {}
        self.job_cause = job_cause  # shown when no rank is to blame
        self.level: RecoveryLevel = "live"
        self.why_not_live: Obstacle | None = None
        self.new_nodes: list[str] = []
        self.broken_links: tuple[BrokenLink, ...] = ()  # those that the recovery waits for
        self.stacks = ""  # of all ranks, at its first hang
        self.began_at = now
        self.noticed_at = now
        self.prepared_at = 0.0
        self.restored_at = 0.0
        self.is_recorded = False
        self._is_from_periodic_backups = False
        self._copied_bytes = 0
        self._copy_s = 0.0
        self._spare_wait_s = 0.0
        self._spare_awaited_until = 0.0
        self._ending_at: float | None = None
        self._was_failure_before_ending = False

    @property
    def is_planned(self) -> bool:
        return self.kind == "planned"

    @property
    def is_failure(self) -> bool:
        """Workers that die once the job is ending are no failure, and neither is the load of a resumed run."""
        if self._ending_at is not None:
            return self._was_failure_before_ending
        return not self.is_planned and bool(self.rank_causes or self.job_cause != JobEvent.WHOLE_JOB_LOST)

    # Causes.

    def blame(self, ranks: Iterable[int], cause: RankCause) -> None:
        self.rank_causes.update(dict.fromkeys(ranks, cause))

    def blame_unless_explained(self, rank: int, cause: RankCause) -> None:
        self.rank_causes.setdefault(rank, cause)

    def retract(self, ranks: Iterable[int]) -> None:
        """These ranks turn out to need no new worker."""
        for rank in ranks:
            self.rank_causes.pop(rank, None)

    def on_worker_lost(self, rank: int, cause: RankCause, since: float) -> None:
        """A rank's first failure stays its cause, but a failure takes the place of a planned move."""
        if self.is_planned or rank not in self.rank_causes:
            self.rank_causes[rank] = cause
        self.kind = "unplanned"
        self.began_at = min(self.began_at, since)

    def on_node_left(self, ranks: Iterable[int], cause: RankCause) -> None:
        """The node's ranks are named first, and those that failed keep their own cause."""
        self.rank_causes = dict.fromkeys(ranks, cause) | self.rank_causes

    def on_links_probed(self, broken: tuple[BrokenLink, ...]) -> None:
        self.broken_links = broken

    def on_stacks_taken(self, text: str) -> None:
        self.stacks = self.stacks or text

    def on_disruption(self, cause: JobCause | None, since: float, is_ending: bool) -> None:
        if not is_ending:
            self.kind = "unplanned"
        self.job_cause = cause
        self.began_at = min(self.began_at, since)

    def on_collective_broke(self, cause: JobCause) -> None:
        self.job_cause = cause

    def on_replicas_differed(self) -> None:
        if isinstance(self.job_cause, CollectiveBroke):  # the failed vote itself aborted the groups
            self.job_cause = JobEvent.REPLICAS_DIFFERED

    def count_as_planned(self) -> None:
        """The halt turns out not to be a failure. If no rank is moved either, no incident is recorded."""
        self.kind = "planned"

    # Progress.

    def on_pause_began(self, now: float) -> None:
        """For a move that was prepared while the job trained."""
        self.began_at = now
        self.noticed_at = now

    def on_spare_awaited(self, since: float, now: float) -> None:
        self._spare_wait_s += now - max(since, self.noticed_at)
        self._spare_awaited_until = now

    def on_job_ending(self, now: float) -> None:
        """The rest of the pause goes into saving the step."""
        self._was_failure_before_ending = self.is_failure
        self._ending_at = now

    def on_prepared(self, now: float) -> None:
        self.prepared_at = now

    def on_stores_filled(self, copied_bytes: int, copy_s: float) -> None:
        self._copied_bytes += copied_bytes
        self._copy_s += copy_s

    def on_rank_copied(self, copied_bytes: int, copy_s: float) -> None:
        """Ranks copy at the same time, so the slowest counts."""
        self._copied_bytes += copied_bytes
        self._copy_s = max(self._copy_s, copy_s)

    def on_all_restored(self, now: float) -> None:
        self.restored_at = now

    def on_new_node(self, name: str) -> None:
        self.new_nodes.append(name)

    def on_no_plan(self, obstacle: Obstacle | None) -> None:
        self.why_not_live = obstacle

    def fall_back_to(self, level: RecoveryLevel) -> None:
        self.level = level

    def on_periodic_backups_loaded(self) -> None:
        self.level = "memory"
        self._is_from_periodic_backups = True

    # The result.

    def on_recorded(self) -> None:
        self.is_recorded = True

    @property
    def may_lose_steps(self) -> bool:
        return self.level == "disk" or self._is_from_periodic_backups

    def _phases_s(self, now: float) -> dict[str, float]:
        saving_at = now if self._ending_at is None else self._ending_at
        # A job that ended before its ranks were restored never got to copy or to regroup.
        is_cut_short = self._ending_at is not None and not self.restored_at
        started_at = saving_at if is_cut_short else max(self.noticed_at, self._spare_awaited_until)
        restored_at = max(self.restored_at, started_at)
        prepared_at = min(max(self.prepared_at, started_at), restored_at)
        phases_s = {
            "detect": self.noticed_at - self.began_at,
            "start": prepared_at - self.noticed_at,
            "copy": restored_at - prepared_at,
            "regroup": max(0.0, saving_at - restored_at),
        }
        if self._ending_at is not None:
            phases_s["save"] = now - max(saving_at, restored_at)
        return phases_s

    def _cause(self) -> str:
        return "; ".join(wording.describe_rank_causes(self.rank_causes)) or wording.describe_job_cause(self.job_cause)

    def so_far(self, now: float) -> OpenPause:
        ranks = tuple(sorted(self.rank_causes))
        pause_s = round(now - self.began_at, 4)
        return OpenPause(self.is_failure, self._cause(), ranks, pause_s, round(self._spare_wait_s, 4), self.stacks)

    def to_event(self, number: int, step: int, steps_lost: int, now: float) -> Incident:
        reasons = [one.reason for one in self.rank_causes.values() if isinstance(one, MovedForVerdict)]
        return Incident(
            number=number,
            kind=self.kind,
            cause=self._cause(),
            ranks=tuple(sorted(self.rank_causes)),
            step=step,
            recovery=self.level,
            pause_s=round(now - self.began_at, 4),
            steps_lost=steps_lost,
            phases_s={name: round(seconds, 4) for name, seconds in self._phases_s(now).items()},
            copied_bytes=self._copied_bytes,
            copy_bytes_per_s=round(self._copied_bytes / self._copy_s) if self._copy_s else 0,
            verdict_reasons=tuple(dict.fromkeys(reasons)),
            spare_wait_s=round(self._spare_wait_s, 4),
            stacks=self.stacks,
        )

    def describe_causes(self) -> str:
        ranks_by_text = wording.describe_rank_causes(self.rank_causes)
        parts = [f"{name_ranks(ranks)} {text}" for text, ranks in ranks_by_text.items()]
        return "; ".join(parts) or wording.describe_job_cause(self.job_cause)

    def describe(self, event: Incident) -> str:
        if self.level == "live":
            how = f"now on {', '.join(dict.fromkeys(self.new_nodes))}" if self.new_nodes else "going on"
        elif self.level == "memory" and self._is_from_periodic_backups:
            how = "all ranks restarted from their last backup"
        else:
            how = f"all ranks restarted from {self.level}"
            if self.why_not_live:
                how += f" ({wording.describe_obstacle(self.why_not_live)})"
        lost = {0: "no step lost", 1: "1 step lost"}.get(event.steps_lost, f"{event.steps_lost} steps lost")
        return f"{self.describe_causes()} in step {event.step}; {how} after {event.pause_s:.2f} s, {lost}"
