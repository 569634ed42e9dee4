"""Checkpoints: when to take one in the background, where a final save tries next, and what to say if they fail."""

import math
from dataclasses import dataclass

from samestep._coordinator.core.exactness import Exactness
from samestep._coordinator.core.members import Node
from samestep._coordinator.core.membership import Membership
from samestep._protocol import messages as m
from samestep._protocol.events import Checkpointed
from samestep._protocol.points import Point

# For `auto`. Meta saw a failure every 7.9 h on 1,024 GPUs (arXiv 2410.21680).
RANK_MTBF_S = 7.9 * 3600 * 1024
FIRST_AUTO_INTERVAL_S = 60.0
SILENCE_S = 30.0  # after which a proposal or a save counts as lost
RETRY_S = 1.0
LEAST_PATIENCE_S = 10.0
# Backups take the most memory in a job's first steps, so a checkpoint's copy waits until they have given it back.
_STEPS_BEFORE_FIRST = 3
_STEPS_TO_STAGE = 5  # a proposal takes two, and the rest allows for heartbeats that lag
_UNPROTECTED = "the steps since the last checkpoint are not protected against the loss of the whole job"


def best_interval_s(save_s: float, ranks: int) -> float:
    """Young's optimum."""
    return math.sqrt(2 * save_s * RANK_MTBF_S / ranks)


def groups_on(membership: Membership, node_id: str) -> tuple[int, ...]:
    return tuple(group for group, node in enumerate(membership.groups) if node.id == node_id)


def call_helpers(membership: Membership, leader: Node, port: int) -> None:
    for group, node in enumerate(membership.groups):
        if node is not leader:
            membership.send(node.id, m.Help((membership.host_of(leader), port), group))


@dataclass
class FinalSave:
    """The tries to save a job that is ending. Each round goes through the places, and the last is a temporary one.

    A copy there may go with its node, so the other places are tried again until the deadline.
    """

    deadline: float
    place: int = 0
    rounds: int = 0
    retry_at: float | None = None
    steps: int = 0
    path: str = ""  # of the best copy so far
    is_temporary: bool = False
    error: str = ""  # from the first place

    def on_answer(self, steps: int, saved: m.Saved, now: float) -> None:
        """Sets `retry_at` if there is to be another try."""
        self.steps = steps
        if saved.path:
            self.path = saved.path
            self.is_temporary = saved.is_last_place
        elif self.place == 0:
            self.error = saved.error
        if saved.is_deposed or (saved.path and not saved.is_last_place):
            return
        if not (saved.is_last_place or self.path):
            self.place += 1
            self.retry_at = now
            return
        self.place = 0
        self.rounds += 1
        # The first round gives up quickly on a slow place, so a second is due even after the deadline.
        if now + RETRY_S < self.deadline or (self.rounds == 1 and not self.path):
            self.retry_at = now + RETRY_S

    def take_retry(self, now: float) -> bool:
        if self.retry_at is None or now < self.retry_at:
            return False
        self.retry_at = None
        return True

    def on_try(self) -> None:
        self.retry_at = None


class BackgroundCheckpoints:
    """Has the ranks stage a checkpoint when one is due, and then has the coordinator's node lead the save.

    One is written at a time. The save of a job that is ending goes through here too, and takes the place of any other.
    No wait here is without a limit, so a lost message delays the next checkpoint and does not prevent it.
    """

    def __init__(self, membership: Membership, exactness: Exactness) -> None:
        self._membership = membership
        self._exactness = exactness
        self._last_at: float | None = None  # when the last try ended
        self._covered_at: float | None = None  # when the newest was written, or else when the first was wanted
        self._save_s = 0.0  # how long the last one took
        self._proposed_in: int | None = None  # the generation in which rank 0 was asked for one
        self._heard_at = 0.0  # of the proposal or the save that is under way
        self._heard_at_step = 0
        self._staged: dict[int, m.CheckpointStaged] = {}
        self._failure = ""  # of the last try
        self._unwritable = ""
        self._is_overdue = False
        self._ticket = 0
        self._asked_after: int | None = None  # a ticket: one more try is wanted at once, whatever the interval
        self._saving: m.Save | None = None
        self.final: FinalSave | None = None

    @property
    def trouble(self) -> str:
        """Why checkpoints do not cover the job just now, if they don't."""
        if self._failure:
            return f"the last checkpoint was not written ({self._failure})"
        return self._unwritable or ("a checkpoint is overdue" if self._is_overdue else "")

    def _interval_s(self) -> float | None:
        """None while no checkpoint is wanted."""
        return None if self._membership.step < _STEPS_BEFORE_FIRST else self.planned_interval_s

    @property
    def planned_interval_s(self) -> float | None:
        every_s = self._membership.settings.checkpoint_every_s
        if every_s != "auto":
            return every_s
        if not self._save_s:
            return FIRST_AUTO_INTERVAL_S
        return best_interval_s(self._save_s, len(self._membership.rank_slots))

    def _on_news(self) -> None:
        self._heard_at = self._membership.now
        self._heard_at_step = self._membership.step

    def ask(self) -> None:
        self._asked_after = self._ticket

    def advance(self) -> None:
        membership = self._membership
        is_asked = self._asked_after is not None and membership.step >= _STEPS_BEFORE_FIRST
        every_s = 0.0 if is_asked else self._interval_s()
        rank_0 = membership.rank_slots[0].worker
        if every_s is None or rank_0 is None or self._saving or self._proposed_in == membership.generation:
            return
        if self._last_at is None:
            self._last_at = membership.now
        if membership.now - self._last_at >= every_s:
            self._proposed_in = membership.generation
            self._staged = {}
            self._on_news()
            membership.tell([rank_0], m.Propose(m.StepRequest.CHECKPOINT))

    def watch(self, is_training: bool) -> m.Saved | None:
        """Returns a failure in place of an answer that has not come."""
        membership = self._membership
        if is_training:
            self._warn_if_overdue()
        if membership.now - self._heard_at < SILENCE_S:
            return None
        if membership.step - self._heard_at_step > _STEPS_TO_STAGE:
            self._proposed_in = None
        return (
            m.Saved(self._saving.ticket, None, "its node gave no answer", is_last_place=True) if self._saving else None
        )

    def _warn_if_overdue(self) -> None:
        membership = self._membership
        every_s = self._interval_s()
        if every_s is None or self._is_overdue:
            return
        if self._covered_at is None:
            self._covered_at = membership.now
        age_s = membership.now - self._covered_at
        step_s = max((worker.activity.longest_step_s for worker in membership.holders()), default=0.0)
        if age_s > every_s + max(every_s, SILENCE_S, 3 * step_s) + 2 * self._save_s:
            self._is_overdue = True
            membership.notice(
                f"warning: a checkpoint is overdue: none was written in {age_s:.0f} s, and one is due every "
                f"{every_s:g} s. Until one is, {_UNPROTECTED}."
            )

    def on_probed(self, trouble: str) -> None:
        self._unwritable = trouble
        if trouble:
            self._membership.notice(f"warning: {trouble}. If the job is stopped now, its step may be saved elsewhere.")
        else:
            self._membership.notice("the checkpoint directory can be written again")

    def on_staged(self, rank: int, report: m.CheckpointStaged) -> None:
        if self._proposed_in != self._membership.generation:
            return
        self._staged[rank] = report
        self._on_news()
        if len(self._staged) < len(self._membership.rank_slots):
            return
        self._proposed_in = None
        self._last_at = self._membership.now
        points = {staged.point for staged in self._staged.values()}
        if None in points:
            self._asked_after = None
            self._on_failure("there was too little memory to stage it")
        elif len(points) == 1 and report.point:
            self._save(report.point, report.point.call - 1, report.steps)

    def save_finally(self, point: Point, committed: int, steps: int, donors: tuple[m.Donor, ...]) -> None:
        timeout_s = self._membership.settings.shutdown_timeout_s
        self.final = self.final or FinalSave(self._membership.now + timeout_s)
        self.final.on_try()
        is_hurried = self.final.rounds == 0 or self.final.path
        patience_s = max(LEAST_PATIENCE_S, timeout_s / 3) if is_hurried else m.PATIENCE_S
        self._save(point, committed, steps, donors, patience_s, is_background=False)

    def save_before_recovery(self, point: Point, committed: int, steps: int, donors: tuple[m.Donor, ...]) -> int:
        """For --strict or a notice. It reads from the halted workers, as a final save does. Returns its ticket."""
        self._save(point, committed, steps, donors, is_background=False)
        return self._ticket

    def _save(
        self,
        point: Point,
        committed: int,
        steps: int,
        donors: tuple[m.Donor, ...] = (),
        patience_s: float = m.PATIENCE_S,
        is_background: bool = True,
    ) -> None:
        membership = self._membership
        self._ticket += 1
        self._on_news()
        self._saving = m.Save(
            self._ticket,
            point,
            committed,
            steps,
            is_background=is_background,
            generation=membership.generation,
            store_addresses=membership.store_addresses(),
            stripes=tuple(membership.stripes),
            own_groups=groups_on(membership, membership.coordinator_id),
            donors=donors,
            place=self.final.place if self.final else 0,
            patience_s=patience_s,
            exactness=self._exactness.record,
            kept_steps=self._exactness.kept_steps(),
        )
        membership.send(membership.coordinator_id, self._saving)

    @property
    def step_being_saved(self) -> int | None:
        return self._saving.steps if self._saving else None

    def abandon_save(self) -> None:
        """A node that it reads from may be lost, so its answer is ignored."""
        self._saving = None
        if self.final:
            self.final.on_try()  # the recovery leads to the next one

    def on_still_saving(self, ticket: int) -> None:
        if self._saving and self._saving.ticket == ticket:
            self._on_news()

    def on_saved(self, saved: m.Saved) -> m.Save | None:
        """Returns the request that this answers, unless a later one has taken its place."""
        membership = self._membership
        request = self._saving
        if request is None or request.ticket != saved.ticket:
            return None
        self._saving = None
        self._last_at = membership.now
        was_asked_for = self._asked_after is not None and request.ticket > self._asked_after
        if was_asked_for:
            self._asked_after = None
        if saved.path:
            if self._is_overdue or self._failure:
                membership.notice(f"checkpoints are written again: step {request.steps} is in {saved.path}")
            elif was_asked_for and not self.final:
                membership.notice(f"step {request.steps} is saved in {saved.path}; training goes on")
            self._save_s = saved.took_s
            self._covered_at = membership.now
            self._failure = ""
            self._is_overdue = False
            membership.nodes[membership.coordinator_id].on_checkpoint_written(request.steps)
            membership.record(Checkpointed(request.steps, saved.path))
            self._exactness.on_checkpoint_written(request.steps, saved.path)
        elif request.is_background or not self.final:
            self._on_failure(saved.error)
        if self.final and not request.is_background:
            self.final.on_answer(request.steps, saved, membership.now)
        return request

    def _on_failure(self, cause: str) -> None:
        if not self._failure:
            self._membership.notice(
                f"warning: a checkpoint was not written ({cause}). Training goes on, but {_UNPROTECTED}."
            )
        self._failure = cause
