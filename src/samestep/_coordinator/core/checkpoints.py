"""Background checkpoints: when to take one, and when every rank's part of it is in its snapshot store."""

import math

from samestep._coordinator.core.membership import Membership
from samestep._protocol.events import Checkpointed
from samestep._protocol.messages import CheckpointStaged, Propose, Save, Saved, StepRequest
from samestep._protocol.points import Point

# For `auto`. Meta saw a failure every 7.9 h on 1,024 GPUs (arXiv 2410.21680).
RANK_MTBF_S = 7.9 * 3600 * 1024
FIRST_AUTO_INTERVAL_S = 60.0


def best_interval_s(save_s: float, ranks: int) -> float:
    """Young's optimum."""
    return math.sqrt(2 * save_s * RANK_MTBF_S / ranks)


class BackgroundCheckpoints:
    """Has the ranks stage a checkpoint when one is due, and then has the coordinator's node write it.

    One is written at a time. The save of a job that is ending goes through here too, and takes the place of any other.
    """

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._last_at: float | None = None
        self._save_s: float | None = None  # how long the last one took
        self._proposed_in: int | None = None  # the generation in which rank 0 was asked for one
        self._staged: dict[int, CheckpointStaged] = {}
        self._has_warned = False
        self._ticket = 0
        self._saving: Save | None = None

    def advance(self) -> None:
        membership = self._membership
        every_s = self._membership.settings.checkpoint_every_s
        rank_0 = membership.rank_slots[0].worker
        if every_s is None or rank_0 is None or self._saving or self._proposed_in == membership.generation:
            return
        if self._last_at is None:
            self._last_at = membership.now
        if every_s == "auto":
            every_s = (
                best_interval_s(self._save_s, len(membership.rank_slots)) if self._save_s else FIRST_AUTO_INTERVAL_S
            )
        if membership.now - self._last_at >= every_s:
            self._proposed_in = membership.generation
            self._staged = {}
            membership.tell([rank_0], Propose(StepRequest.CHECKPOINT))

    def on_staged(self, rank: int, report: CheckpointStaged) -> None:
        if self._proposed_in != self._membership.generation:
            return
        self._staged[rank] = report
        if len(self._staged) < len(self._membership.rank_slots):
            return
        self._proposed_in = None
        self._last_at = self._membership.now
        points = {staged.point for staged in self._staged.values()}
        if None in points:
            self._warn("there was too little memory to stage it")
        elif len(points) == 1 and report.point:
            self.save(report.point, report.point.call - 1, report.steps, is_background=True)

    def save(self, point: Point, committed: int, steps: int, is_background: bool) -> None:
        self._ticket += 1
        membership = self._membership
        addresses = membership.store_addresses()
        self._saving = Save(self._ticket, point, committed, steps, is_background, membership.generation, addresses)
        membership.send(membership.coordinator_id, self._saving)

    def abandon_save(self) -> None:
        """A node that it reads from may be lost, so its answer is ignored."""
        self._saving = None

    def on_saved(self, saved: Saved) -> Save | None:
        """Returns the request that this answers, unless a later one has taken its place."""
        request = self._saving
        if request is None or request.ticket != saved.ticket:
            return None
        self._saving = None
        self._last_at = self._membership.now
        if saved.path:
            self._save_s = saved.took_s
            self._has_warned = False
            self._membership.nodes[self._membership.coordinator_id].on_checkpoint_written(request.steps)
            self._membership.record(Checkpointed(request.steps, saved.path))
        elif request.is_background:
            self._warn(saved.error)
        return request

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._membership.notice(
                f"warning: a checkpoint was not written ({cause}). Training goes on, but the steps since the last "
                "checkpoint are not protected against the loss of the whole job."
            )
